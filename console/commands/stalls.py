"""`stepdeck stalls`"""

import time
from typing import Annotated, Any

import msgspec
import typer

from console.commands.common.flags import RANGE_HELP, DbFlag, JsonFlag, ServerFlag
from console.commands.common.output import note, out, print_json, print_table
from console.commands.common.progress import working
from console.session.settings import load_settings
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.reasons import meaning
from engine_bridge.support.display import milliseconds, printable
from engine_bridge.support.times import BootTime, on_server, parse_moment
from engine_bridge.telemetry.gaps import TokenGap
from recipes.reports.content.coverage import scraped_servers, without_steps
from recipes.stored import StoredRun
from storage.db.records import Range
from storage.history import History
from storage.inspect.gaps import live_ranges, longest_gaps, request_ids, run_with_request
from storage.inspect.story import trial_name
from storage.inspect.timed_ranges import refuse_boot_times

_TIME_HELP = (
    "The start: 15m (ago), 14:05, yesterday 14:05, a date, or seconds on the engine's clock."
)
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
    until: Annotated[
        str | None, typer.Option(metavar="T", help="The end, written like --since.")
    ] = None,
    request: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only this request: its X-Request-Id, or the engine's id."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show.")] = 10,
    server: ServerFlag = None,
    db: DbFlag = None,
    json: JsonFlag = False,
) -> None:
    """The longest gaps between two tokens of a request (ITL), and what caused each.

    The cause is another request's prefill, a preemption, or time between steps.
    """
    start, end = (None if text is None else parse_moment(text) for text in (since, until))
    if start is not None and end is not None and type(start) is type(end) and start >= end:
        raise BadInput(f"--since {since} is not before --until {until}")
    by_wall_clock = any(t is not None and not isinstance(t, BootTime) for t in (start, end))
    with History(load_settings(db=db).db, create=False) as history, working():
        title, spans, names_servers = _where(history, run, server, request, by_wall_clock)
        if names_servers:
            refuse_boot_times([start, end])
        gaps = longest_gaps(history, spans, start, end, request, limit)
        boots = {gap.boot_id: history.events.boot(gap.boot_id) for gap in gaps}
        unseen = scraped_servers(history.events.boot(span.boot_id) for span in spans)
        places = [trial_name(history, gap.boot_id, gap.seq) for gap in gaps]
    rows = [
        _facts(gap, boots[gap.boot_id]) | {"trial": place}
        for gap, place in zip(gaps, places, strict=True)
    ]
    if json:
        print_json(rows)
    elif rows:
        simulated = any(boot.simulated for boot in boots.values())
        title = f"Longest token gaps {title}{' (simulated)' if simulated else ''}"
        _print_gaps(title, rows, boots, names_servers)
    else:
        note(f"No token gaps {title}{' in that time' if since or until else ''}: no step decoded.")
    if unseen and not json:
        note(without_steps(unseen), "muted")


def _where(
    history: History, run: str | None, server: str | None, request: str | None, by_wall_clock: bool
) -> tuple[str, list[Range], bool]:
    """The events to search, in words and as ranges, and whether several servers made them."""
    if run is None and request is None and by_wall_clock:
        spans = live_ranges(history, server)
        several = len({history.events.boot(span.boot_id).server for span in spans}) > 1
        return f"in the recordings{f' of {server}' if server else ''}", spans, several
    if request and not run:
        run = str(run_with_request(history, request, server).run_id)
    stored = StoredRun(history, on_server(run or "last", server), observed=True)
    if request is None:
        return f"in {stored.name}", stored.spans, stored.is_fleet
    if not any(request_ids(history, span, request) for span in stored.spans):
        raise BadInput(f"{stored.name} holds no request {request!r}")
    return f"of request {request} in {stored.name}", stored.spans, stored.is_fleet


def _facts(gap: TokenGap, boot: Boot) -> dict[str, Any]:
    facts = msgspec.structs.asdict(gap)
    absent = [name for name in facts if _STEP_FIELDS.get(name, name) in boot.missing]
    when_and_where = {"unix_time": boot.unix_time(gap.time), "server": boot.server}
    return facts | dict.fromkeys(absent) | when_and_where | {"filled_by": gap.filled_by}


def _print_gaps(
    title: str, rows: list[dict[str, Any]], boots: dict[str, Boot], names_servers: bool
) -> None:
    columns: dict[str, list[Any]] = {
        "gap": [milliseconds(row["gap_ms"]) for row in rows],
        "ended": [_when(row, boots[row["boot_id"]]) for row in rows],
        "server": [row["server"] if names_servers else None for row in rows],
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
