"""Schema versions and migration. Files in `migrations/` are added, never edited."""

import re
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepEvent

APPLICATION_ID = int.from_bytes(b"stpd")
_SCRIPTS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
# For each version, the scripts whose names start with its number.
MIGRATIONS = [list(same) for _, same in groupby(_SCRIPTS, key=lambda path: path.name[:4])]
_VIEWS = Path(__file__).with_name("views.sql")


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """The file's schema version, 0 if it is empty. Refuses a file that this release cannot use."""
    application, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (objects or application or version):
        raise BadInput(f"{path} is not a stepdeck history; name another file with --db")
    if version > len(MIGRATIONS):
        raise BadInput(
            f"{path} has schema version {version}, and this stepdeck reads up to "
            f"{len(MIGRATIONS)}; upgrade stepdeck, or name another file with --db"
        )
    return int(version)


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring the file up to date, inside the caller's write transaction."""
    version = version_of(connection, path)
    if version == len(MIGRATIONS):
        return  # another process was quicker
    for view in _view_names():
        connection.execute(f"DROP VIEW IF EXISTS {view}")
    scripts = [path.read_text(encoding="utf-8") for each in MIGRATIONS[version:] for path in each]
    for script in (*scripts, _views()):
        for statement in _statements(script):
            connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def unix_time(boot: str, time: str) -> str:
    """SQL for `Boot.unix_time`, of a row that has `boot` and `started_unix`. views.sql calls it as
    UNIX_TIME."""
    return (
        f"({time} + coalesce((SELECT j.origin FROM clock_jumps j WHERE j.boot = {boot}.boot"
        f" AND j.since <= {time} ORDER BY j.since DESC LIMIT 1), {boot}.started_unix))"
    )


def _views() -> str:
    fields = StepEvent.__struct_fields__
    rest = ", ".join(fields[fields.index("decode_reqs") :])
    script = _VIEWS.read_text(encoding="utf-8").format(step_fields=rest)
    return re.sub(r"UNIX_TIME\((\w+), ([\w.]+)\)", lambda call: unix_time(*call.groups()), script)


def _view_names() -> list[str]:
    lines = _VIEWS.read_text(encoding="utf-8").splitlines()
    return [line.split()[2] for line in lines if line.startswith("CREATE VIEW")]


def _statements(script: str) -> Iterator[str]:
    """The script's statements, to run one at a time, since `executescript` would commit."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
