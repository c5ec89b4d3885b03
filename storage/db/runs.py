"""Run records: create, resume, finish, list and delete."""

import platform
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from storage.db.database import Database, with_json
from storage.db.owners import Owners
from storage.db.records import Run, RunKind, RunState

if TYPE_CHECKING:
    from storage.db.tables import RunRow

_COLUMNS = Run.__struct_fields__
_JSON_COLUMNS = ("recipe", "policy", "versions", "context")
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM run_records"
_NEXT_TURN = "SELECT coalesce(max(turn), 0) + 1 FROM run_records"
_REPLAYS_A_RUN = (
    "(kind = 'replay' OR kind IN ('tune', 'capacity')"
    " AND json_extract(recipe, '$.cells[0].run') NOT NULL)"
)
# The newest recording that has gone on past the end of the last run, if that is a switchback.
_OUTLASTS_A_SWITCHBACK = """
WITH ends AS (
    SELECT boot, max(last_seq) AS seq FROM run_ranges JOIN run_records USING (run_id)
    WHERE kind = 'switchback' AND turn = (SELECT max(turn) FROM run_records) GROUP BY boot)
SELECT run_id FROM ends JOIN run_ranges USING (boot) JOIN run_records USING (run_id)
WHERE kind = 'recording' AND last_seq > ends.seq ORDER BY turn DESC LIMIT 1
"""
_NOTICE_WAIT_S = 0.5
_OWNER_DIED = "its process ended without finishing it"


class Runs:
    def __init__(self, database: Database, owners: Owners) -> None:
        self._database = database
        self._owners = owners

    def create(
        self,
        kind: RunKind,
        name: str,
        *,
        model: str | None = None,
        device: str | None = None,
        simulated: bool = False,
        url: str | None = None,
        seed: int | None = None,
        recipe: dict[str, Any] | None = None,
        policy: dict[str, Any] | None = None,
        versions: Mapping[str, str] | None = None,
        context: dict[str, Any] | None = None,
        label: str | None = None,
    ) -> int:
        """Start a run, which this process owns until `finish`. Installed versions are added."""
        from storage.db.tables import RunRow, session_in

        now, all_versions = time.time(), _installed_versions() | dict(versions or {})
        with session_in(self._database) as session:
            row = RunRow(
                kind=kind,
                name=name,
                label=label,
                started_unix=now,
                active_unix=now,
                turn=self._database.value(_NEXT_TURN),
                model=model,
                device=device,
                simulated=simulated,
                url=url and without_secrets(url),
                seed=seed,
                recipe=recipe,
                policy=policy,
                versions=all_versions,
                context=context or {},
            )
            session.add(row)
            session.flush()
            self._owners.claim(row.run_id)
            return row.run_id

    def resume(self, run_id: int, *, shared: bool = False) -> None:
        """Own a stored run again. Busy while it has a live owner, unless it may be `shared`."""
        self.notice_dead_owners()
        with self._editing(run_id) as row:
            if not shared and self._owners.alive(run_id):
                raise Busy(f"run {run_id} is still being run by another process")
            row.state, row.note, row.ended_unix = "running", None, None
            row.active_unix, row.turn = time.time(), self._database.value(_NEXT_TURN)
            self._owners.claim(run_id)

    def finish(self, run_id: int, *, state: RunState = "finished", note: str | None = None) -> None:
        """End a run. One that has several owners ends with the last of them."""
        with self._editing(run_id) as row:
            if self._owners.release(run_id):
                row.state, row.note, row.ended_unix = state, note, time.time()

    def set_verdict(self, run_id: int, verdict: str | None) -> None:
        with self._editing(run_id) as row:
            row.verdict = verdict

    def update_context(self, run_id: int, **values: object) -> None:
        """Replace these keys of the run's context, and leave the rest."""
        with self._editing(run_id) as row:
            row.context = row.context | values

    def label(self, run_id: int, label: str | None) -> None:
        with self._editing(run_id) as row:
            row.label = label or None

    def delete(self, run_ids: Iterable[int]) -> None:
        """Delete all of these runs or none, with their trials and ranges but not their events."""
        from storage.db.tables import RunRow, session_in

        with session_in(self._database) as session:
            for run_id in run_ids:
                if self.get(run_id).state == "running":
                    raise Busy(f"run {run_id} is still running; stop it first")
                session.delete(session.get_one(RunRow, run_id))
                session.flush()

    def get(self, run: int | str) -> Run:
        """The run with that id, or `last`: the one started or resumed most recently."""
        self.notice_dead_owners()
        word = str(run).strip().lower()
        if word == "last":
            rows = self._database.rows(f"{_SELECT} ORDER BY turn DESC LIMIT 1")
        elif word.isascii() and word.isdigit() and len(word) < 19:
            rows = self._database.rows(f"{_SELECT} WHERE run_id = ?", int(word))
        else:
            raise BadInput(f"there is no run {run!r}; give an id from `stepdeck runs`, or `last`")
        if rows:
            return _run(rows[0])
        if word == "last":
            raise BadInput(
                f"{self._database.path} holds no runs yet; "
                "make one with `stepdeck run quickstart` or `stepdeck record`"
            )
        raise self._no_such(word)

    def observed(self, run: int | str) -> int | str:
        """`run` for a command that studies traffic. There `last` passes over a test that replayed
        a stored run, and means the newest recording, or else the newest other run. It passes over a
        switchback too, for a recording that has later events of its servers."""
        if str(run).strip().lower() != "last":
            return run
        last = f"SELECT {_REPLAYS_A_RUN} FROM run_records ORDER BY turn DESC LIMIT 1"
        if self._database.value(last):
            newest = self._database.value(
                f"SELECT run_id FROM run_records WHERE NOT {_REPLAYS_A_RUN}"
                " ORDER BY kind = 'recording' DESC, turn DESC LIMIT 1"
            )
            return int(newest) if newest else run
        return int(self._database.value(_OUTLASTS_A_SWITCHBACK) or 0) or run

    def list(
        self,
        *,
        kind: RunKind | None = None,
        state: RunState | None = None,
        search: str | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """Runs, the newest first. `search` is looked for in the name, label and model."""
        self.notice_dead_owners()
        rows = self._database.rows(
            f"{_SELECT} WHERE kind = coalesce(?, kind) AND state = coalesce(?, state) AND"
            " instr(lower(name || ' ' || coalesce(label, '') || ' ' || coalesce(model, '')),"
            " lower(?)) ORDER BY turn DESC LIMIT ?",
            *(kind, state, search or "", -1 if limit is None else limit),
        )
        return [_run(row) for row in rows]

    def notice_dead_owners(self) -> None:
        """Mark runs whose owners died as interrupted, unless the file cannot be written now."""
        running = "SELECT run_id FROM run_records WHERE state = 'running'"
        if all(self._owners.alive(run_id) for (run_id,) in self._database.rows(running)):
            return
        with suppress(StepdeckError), self._database.write(_NOTICE_WAIT_S) as connection:
            for (run_id,) in self._database.rows(running):
                if self._owners.alive(run_id):
                    continue
                self._owners.release(run_id)
                with self._editing(run_id) as row:
                    row.state, row.note = "interrupted", _OWNER_DIED
                    row.ended_unix = row.active_unix
                connection.execute(
                    "UPDATE run_ranges SET cut = 1 WHERE range_id IN (SELECT max(range_id)"
                    " FROM run_ranges JOIN boot_records USING (boot)"
                    " WHERE run_id = ?1 AND url NOT NULL AND server NOT IN (SELECT server"
                    " FROM server_records WHERE run_id = ?1 AND state = 'left') GROUP BY boot)",
                    (run_id,),
                )

    @contextmanager
    def _editing(self, run_id: int) -> Iterator["RunRow"]:
        from storage.db.tables import RunRow, session_in

        with session_in(self._database) as session:
            if not (row := session.get(RunRow, run_id)):
                raise self._no_such(run_id)
            yield row

    def _no_such(self, run: int | str) -> BadInput:
        return BadInput(f"there is no run {run} in {self._database.path}; see `stepdeck runs`")


def _run(row: tuple[Any, ...]) -> Run:
    return msgspec.convert(with_json(_COLUMNS, row, *_JSON_COLUMNS), Run, strict=False)


def _installed_versions() -> dict[str, str]:
    from importlib.metadata import PackageNotFoundError, version

    versions = {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    for package in ("stepdeck", "torch"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
