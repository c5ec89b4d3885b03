"""`stepdeck stalls`"""

import time
from typing import Annotated, Any

import msgspec
import typer

from console.commands.common.flags import RANGE_HELP, DbFlag, JsonFlag
from console.commands.common.output import note, out, print_json, print_table
from console.session.settings import load_settings
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import milliseconds, printable
from engine_bridge.support.times import BootTime, parse_moment
from engine_bridge.telemetry.gaps import TokenGap
from recipes.stored import StoredRun
from storage.db.records import Range
from storage.history import History
from storage.inspect.gaps import live_ranges, longest_gaps, request_ids, run_with_request
from storage.inspect.story import trial_name

_TIME_HELP = "15m (ago), 14:05, yesterday 14:05, a date, or seconds on the engine's clock."
_STEP_FIELDS = {"prompts": "prefills"}  # where a token gap's field has another name in a step


def command(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RANGE",
            help=f"{RANGE_HELP} By default the last run, the one that holds --request, or all "
            "that was recorded between --since and --until.",
            show_default=False,
        ),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="T", help=_TIME_HELP)] = None,
    until: Annotated[str | None, typer.Option(metavar="T", help="Likewise.")] = None,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="The engine's id, or the X-Request-Id.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show.")] = 10,
    db: DbFlag = None,
    json: JsonFlag = False,
) -> None:
    """The longest token gaps and what filled each: a prompt, a preemption or time between steps."""
    start, end = (None if text is None else parse_moment(text) for text in (since, until))
    if start is not None and end is not None and type(start) is type(end) and start >= end:
        raise BadInput(f"--since {since} is not before --until {until}")
    by_wall_clock = any(t is not None and not isinstance(t, BootTime) for t in (start, end))
    with History(load_settings(db=db).db, create=False) as history:
        title, spans = _where(history, run, request, by_wall_clock)
        gaps = longest_gaps(history, spans, start, end, request, limit)
        boots = {gap.boot_id: history.events.boot(gap.boot_id) for gap in gaps}
        places = [trial_name(history, gap.boot_id, gap.seq) for gap in gaps]
    rows = [
        _facts(gap, boots[gap.boot_id]) | {"trial": place}
        for gap, place in zip(gaps, places, strict=True)
    ]
    if json:
        print_json(rows)
    elif rows:
        simulated = any(boot.simulated for boot in boots.values())
        _print_gaps(f"Longest token gaps {title}{' (simulated)' if simulated else ''}", rows, boots)
    else:
        note(f"No token gaps {title}{' in that time' if since or until else ''}: no step decoded.")


def _where(
    history: History, run: str | None, request: str | None, by_wall_clock: bool
) -> tuple[str, list[Range]]:
    if run is None and request is None and by_wall_clock:
        return "in the recordings", live_ranges(history)
    found = run_with_request(history, request) if request and not run else None
    stored = StoredRun(history, found.run_id if found else run or "last", observed=True)
    spans = stored.spans
    if request is None:
        return f"in {stored.name}", spans
    if not any(request_ids(history, span, request) for span in spans):
        raise BadInput(f"{stored.name} holds no request {request!r}")
    return f"of request {request} in {stored.name}", spans


def _facts(gap: TokenGap, boot: Boot) -> dict[str, Any]:
    facts = msgspec.structs.asdict(gap)
    absent = [name for name in facts if _STEP_FIELDS.get(name, name) in boot.missing]
    derived = {"unix_time": boot.unix_time(gap.time), "filled_by": gap.filled_by}
    return facts | dict.fromkeys(absent) | derived


def _print_gaps(title: str, rows: list[dict[str, Any]], boots: dict[str, Boot]) -> None:
    columns: dict[str, list[Any]] = {
        "gap": [milliseconds(row["gap_ms"]) for row in rows],
        "ended": [_when(row, boots[row["boot_id"]]) for row in rows],
        "trial": [row["trial"] for row in rows],
        "filled by": [row["filled_by"] for row in rows],
        "passed": [row["passed_name"] for row in rows],
        "delayed": [row["delayed_count"] for row in rows],
        "budget": [row["prefill_budget"] for row in rows],
        "reason": [row["reason"] for row in rows],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {None}}
    cells = zip(*columns.values(), strict=True)
    print_table(list(columns), cells, right={"gap", "ended", "delayed", "budget"}, title=title)
    for reason in dict.fromkeys(columns.get("reason", [])):
        if reason and meaning(reason) != reason:
            out.print(printable(f"{reason}: {meaning(reason)}"), style="muted")


def _when(row: dict[str, Any], boot: Boot) -> str:
    if boot.simulated and boot.url is None:  # virtual time
        return f"{row['time']:.2f} s"
    today = time.localtime()[:3] == (moment := time.localtime(row["unix_time"]))[:3]
    return time.strftime("%H:%M:%S" if today else "%m-%d %H:%M:%S", moment)
