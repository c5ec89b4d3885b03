"""Ways to read history.db.xz, through the command line and sqlite3 alone.

Run as a script by the Python of release 0.1.0, it writes expected.jsonl.
"""

import csv
import html
import io
import json
import lzma
import math
import os
import re
import shlex
import sqlite3
import tempfile
import time
import zlib
from collections import defaultdict
from contextlib import closing, redirect_stdout
from pathlib import Path

from console.cli import main

HISTORY = Path(__file__).with_name("history.db.xz")
EXPECTED = Path(__file__).with_name("expected.jsonl")

RUNS = RECIPE, SLOWER, LIVE, IMPORT, SAMPLES, TUNING, LONG = range(1, 8)
VIEWS = ("runs", "trials", "steps", "requests", "policy_changes", "gaps", "samples")
COMMANDS = (
    "runs --json",
    "runs --kind recording --search fix --json",
    *(f"show {run} --json" for run in RUNS if run != SLOWER),
    f"compare {RECIPE} {SLOWER} --json",
    f"compare {LIVE} {LONG} --json",
    *(f"stalls {run} --json" for run in RUNS if run != SLOWER),
    "stalls --request reader --limit 3 --json",
    f"stalls {LONG} --since 4 --until 5 --limit 3 --json",
    *(f"calibrate {run} --json" for run in (RECIPE, LIVE, IMPORT, LONG)),
    "query 'SELECT run_id, step_class, count(*), avg(gap_ms) FROM steps GROUP BY 1, 2' --json",
    f"query 'SELECT * FROM requests WHERE run_id = {LIVE}' --json",
    "query 'SELECT * FROM gaps' --csv",
    *(f"export {run} -f {form}" for run in (LIVE, IMPORT, SAMPLES) for form in ("csv", "jsonl")),
    *(f"export {LIVE} -f csv --view {view}" for view in ("requests", "policy_changes")),
    *(f"export {RECIPE} -f jsonl --view {view}" for view in ("runs", "trials", "requests")),
    *(f"export {run} -f perfetto" for run in (RECIPE, LIVE, IMPORT, SAMPLES)),
    *(f"export {run} -f markdown" for run in RUNS if run != SLOWER),
    *(f"export {run} -f html" for run in (RECIPE, LIVE, SAMPLES, TUNING)),
)

_WHOLE_ROWS = 10
_FIGURE = re.compile(
    r"(?<![\w.])[-+]?\d+(?:[,.:-]\d+)*k?(?:%|×| (?:ms|s|min|tok/s|req/s)\b)?(?!\w)"
)


def unpack(folder):
    """A copy that the code under test has opened, and so migrated."""
    path = Path(folder) / "history.db"
    path.write_bytes(lzma.decompress(HISTORY.read_bytes()))
    stepdeck(path, "runs --json")
    return path


def stepdeck(db, command):
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main([*shlex.split(command), "--db", str(db)])
        except SystemExit as end:
            assert not end.code, f"stepdeck {command} exited with {end.code}"
    return printed.getvalue()


def read_view(db, view):
    with closing(sqlite3.connect(db)) as connection:
        cursor = connection.execute(f"SELECT * FROM {view}")
        columns = [column[0] for column in cursor.description]
        rows = [dict(zip(columns, row, strict=True)) for row in cursor]
    # SQL promises no order.
    order = [name for name in ("trial_id", "seq", "first_seq", "client_id") if name in columns]
    rows.sort(key=lambda row: [(row[name] is None, row[name]) for name in order])
    by_run = {f"run {run}": [row for row in rows if row["run_id"] == run] for run in RUNS}
    return {"columns": columns} | {run: _abridged(found, 2) for run, found in by_run.items()}


def read_command(db, command):
    """Needs TZ=UTC, since reports give local times."""
    text = stepdeck(db, command)
    match re.search(r"(?:--|-f )(json|jsonl|csv|perfetto|markdown|html)\b", command)[1]:
        case "json" | "perfetto":
            return _abridged(json.loads(text))
        case "jsonl":
            return _abridged([json.loads(line) for line in text.splitlines()], 2)
        case "csv":
            reader = csv.DictReader(io.StringIO(text))
            rows = [{name: _number(cell) for name, cell in row.items()} for row in reader]
            return {"columns": reader.fieldnames, "rows": _abridged(rows, 2)}
        case "markdown":
            return _figures(re.sub(r"(?s)```.*?```", "", text), text.count("```") // 2)
        case "html":
            prose = re.sub(r"(?s)<(style|svg)\b.*?</\1>|<[^>]*>", " ", text)
            return _figures(html.unescape(prose), text.count("<svg"))


def _figures(text, charts):
    """A report's words and the axes of its charts may change, but not the figures that it gives."""
    figures = _FIGURE.findall(text.replace("\N{WORD JOINER}", ""))
    return {"charts": charts, "figures": dict.fromkeys(figures, True)}


def _number(cell):
    return float(cell) if re.fullmatch(r"-?\d+\.\d+(e-\d+)?", cell) else cell


def _abridged(value, whole_rows=_WHOLE_ROWS):
    """A long list of objects becomes its length, a few of them, and a total of every field."""
    if isinstance(value, dict):
        return {key: _abridged(item) for key, item in value.items()}
    if not isinstance(value, list) or len(value) <= whole_rows or not isinstance(value[0], dict):
        return value
    fields = defaultdict(list)
    for row in value:
        for path, leaf in _leaves(row):
            fields[path].append(leaf)
    last = len(value) - 1
    return {
        "count": len(value),
        "some": {f"row {n}": value[n] for n in (0, last // 2, last)},
        "totals": {path: _total(leaves) for path, leaves in fields.items()},
    }


def _leaves(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{path}[]")
    else:
        yield path, value


def _total(leaves):
    """The sum of the numbers, and a checksum of all else, nulls and their places included."""
    numbers = [leaf for leaf in leaves if type(leaf) in (int, float)]
    rest = [0 if type(leaf) in (int, float) else leaf for leaf in leaves]
    return [math.fsum(numbers), f"{zlib.crc32(json.dumps(rest).encode()):08x}"]


if __name__ == "__main__":
    os.environ["TZ"] = "UTC"
    time.tzset()
    with tempfile.TemporaryDirectory() as folder, EXPECTED.open("w", encoding="utf-8") as file:
        db = unpack(folder)
        readings = {view: read_view(db, view) for view in VIEWS}
        readings |= {command: read_command(db, command) for command in COMMANDS}
        for pair in readings.items():
            print(json.dumps(pair, separators=(",", ":"), ensure_ascii=False), file=file)
