"""Times every command, console screen and control route, and prints a Markdown table.

    python -m benchmarks.everything [--recordings FOLDER] [--keep FOLDER] [--only TEXT] [--on NAME]

`--recordings` is a folder of gzipped histories, of which the largest becomes a column. `--keep`
holds the other inputs for another time. It fails if a command works for two seconds in silence.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.console.traffic import busy_engine
from benchmarks.everything import inputs, timing
from benchmarks.everything.timing import Timed
from recipes.stored import StoredRun
from storage.history import History

_HISTORIES: dict[str, Callable[[Path], None]] = {
    "small": partial(inputs.record_chats, requests=1000),
    "busy": partial(inputs.record_chats, requests=10_000, speed=16),
    "fleet": partial(inputs.record_chats, requests=3000, servers=8),
    "long": partial(inputs.record_chats, requests=100_000),
}
_QUESTIONS = (
    "runs",
    "show",
    "servers",
    "stalls",
    "request {id}",
    "clients",
    "cache",
    "findings",
    "findings {ten_minutes} --slo ttft_p99<2s",
    "compare {earlier} {later}",
    "calibrate 1",
    "query {sql}",
    "export 1 -f html",
    "export 1 -f csv --view requests",
    "export {ten_minutes} -f parquet",
    "export {ten_minutes} -f perfetto",
    "prune --older-than 1d --dry-run",
)
_SQL = "SELECT user, count(*), avg(ttft_ms) FROM requests GROUP BY user"
_SIMULATE = "--simulate h100-dense"
_WITHOUT_HISTORY = ("--help", "recipes", "plan-memory --geometry glm-5.3-fp8")
_EXPERIMENTS = (f"run quickstart {_SIMULATE}", f"ab chunk=256 {_SIMULATE}")
_OF_A_SERVER = ("doctor", "policy show", "policy set chunk=512 --live")

Cell = tuple[str, str, Timed]  # a row's name, a column's, and the time


def _of_history(column: str, db: Path, wanted: Callable[[str], bool]) -> Iterator[Cell]:
    if column == "H100":
        yield "migration from format 2, by `runs`", column, timing.command("runs", "--db", db)
    with History(db, create=False) as history:
        start, end = StoredRun(history, 1).unix_times
        ((name,),) = history.database.rows(
            "SELECT request_id FROM request_events WHERE phase = 'end' ORDER BY seq DESC LIMIT 1"
        )
    middle = _time_of_day((start + end) / 2)
    blanks = {"id": name, "earlier": f"1@..{middle}", "later": f"1@{middle}..", "sql": _SQL}
    blanks["ten_minutes"] = f"1@{_time_of_day(end - 600)}.." if end - start > 601 else "1"
    if wanted(row := "the first `show` after a migration"):
        inputs.without_digests(db, bare := db.with_name("bare.db"))
        yield row, column, timing.command("show", "--db", bare)
        bare.unlink()
    for question in filter(wanted, _QUESTIONS):
        words = [word.format(**blanks) for word in question.split()]
        words += ["--server", "pod-0"] if (column, words[0]) == ("fleet", "request") else []
        row = " ".join(word for word in question.split() if "{" not in word)
        part = ", of the last 10 minutes" if "{ten_minutes}" in question else ""
        yield f"`{row}`{part}", column, timing.command(*words, "--db", db)
    if wanted("console"):
        at = None if column == "fleet" else middle  # a fleet opens on its table of servers
        yield from ((row, column, timed) for row, timed in timing.screens(db, at))


def _time_of_day(unix_time: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_time))


def _of_the_rest(db: Path, wanted: Callable[[str], bool]) -> Iterator[Cell]:
    for words in filter(wanted, _WITHOUT_HISTORY):
        yield f"`{words}`", "small", timing.command(*words.split())
    for words in filter(wanted, _EXPERIMENTS):
        yield f"`{words}`", "small", timing.command(*words.split(), "--db", db)
    if wanted("import"):
        for column, steps in (("small", 6000), ("long", 200_000)):
            inputs.write_vllm_log(log := db.with_name("vllm.log"), steps)
            yield "`import`", column, timing.command("import", log, "--db", db)
    if wanted("routes"):
        for column, step_ms, clients in (("small", 10, 1), ("busy", 1, 64)):
            with busy_engine(step_ms, clients, live_switch=True) as engine:
                for words in _OF_A_SERVER:
                    yield f"`{words}`", column, timing.command(*words.split(), "--url", engine.url)
                for row, seconds in timing.routes(engine.url):
                    yield row, column, Timed(seconds)


def _cells(given: argparse.Namespace, scratch: Path) -> Iterator[Cell]:
    def wanted(row: str) -> bool:
        return given.only in row

    if not given.on:
        yield from _of_the_rest(scratch / "experiments.db", wanted)
    if given.recordings:
        largest = max(given.recordings.glob("*.db.gz"), key=lambda path: path.stat().st_size)
        inputs.unpacked(largest, scratch / "H100.db")
        yield from _of_history("H100", scratch / "H100.db", wanted)
    for column in given.on or _HISTORIES:
        if not (db := (given.keep or scratch) / f"{column}.db").exists():
            _HISTORIES[column](draft := scratch / "draft.db")
            shutil.move(draft, db)
        yield from _of_history(column, db, wanted)


def _spelt(timed: Timed | None) -> str:
    if timed is None:
        return ""
    seconds = (
        "<0.01" if timed.seconds < 0.0095 else f"{timed.seconds:.{2 if timed.seconds < 1 else 1}f}"
    )
    return f"{seconds}, **no progress**" if timed.silent else seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=Path)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--only", default="", help="a command, `console` or `routes`")
    parser.add_argument("--on", nargs="+", choices=_HISTORIES, help="only these histories")
    given = parser.parse_args()
    table: defaultdict[str, dict[str, Timed]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as scratch:
        for row, column, timed in _cells(given, Path(scratch)):
            table[row][column] = timed
            print(f"{column:6}{_spelt(timed):>7}  {row}", file=sys.stderr)
    columns = [*(["H100"] if given.recordings else []), *_HISTORIES]
    print(f"| seconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(_spelt(cells.get(column)) for column in columns)} |")
    return int(any(timed.silent for cells in table.values() for timed in cells.values()))


if __name__ == "__main__":
    sys.exit(main())
