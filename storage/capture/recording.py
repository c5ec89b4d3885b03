"""A live recording: one run for a fleet, across restarts, shared by all who record that fleet."""

import time
from collections.abc import Mapping, Sequence

from engine_bridge.protocol.boot import AnyEvent, Boot
from storage.db.database import to_json
from storage.db.records import RunState, ServerState
from storage.history import History

_TAKE_OVER_S = 5.0  # how long another recorder's scrapes of a server must have stopped

_RUN_TO_JOIN = """
SELECT run_id FROM (
    SELECT *, json_extract(context, '$.fleet') = ?1 AS same_fleet, run_id IN (
        SELECT run_id FROM boot_records JOIN run_ranges USING (boot)
        WHERE boot_id IN (SELECT value FROM json_each(?2))) AS holds_a_boot
    FROM run_records WHERE kind = 'recording')
WHERE same_fleet AND (state = 'running' OR holds_a_boot) OR ?3 AND url NOT NULL AND holds_a_boot
ORDER BY run_id DESC
"""


class Recording:
    """Writes a fleet's run. A method that raises Unavailable may be called again.

    It joins the run of this fleet that is being recorded, or that holds one of the `boots`. `fleet`
    is the fleet's description. A server that was named `alone` has one run under any of its names.
    """

    def __init__(
        self,
        history: History,
        boots: Sequence[Boot],
        label: str | None = None,
        *,
        fleet: str | None = None,
        alone: bool = True,
    ) -> None:
        self._history = history
        self._own_scraped: set[str] = set()  # the boots that this process's scrapes make up
        with history.database.write():
            history.runs.notice_dead_owners()
            boot_ids = to_json([boot.boot_id for boot in boots])
            joined = history.database.value(_RUN_TO_JOIN, fleet, boot_ids, alone)
            self.is_new = joined is None
            self.run_id: int = joined or self._create(boots, fleet, alone)
            history.runs.resume(self.run_id, shared=True)
            if label:
                history.runs.label(self.run_id, label)

    def store(self, boot: Boot, events: Sequence[AnyEvent]) -> None:
        """Extend the run to the last of these events. Any missed before them are an event gap.

        `boot.started_unix` dates these events, even if the wall clock has jumped since the last.
        """
        history = self._history
        with history.database.write():
            first = history.database.value(
                "SELECT min(first_seq) FROM run_ranges WHERE run_id = ?"
                " AND boot = (SELECT boot FROM boot_records WHERE boot_id = ?)",
                *(self.run_id, boot.boot_id),
            )
            if first is None:
                first = 1
                if boot.is_scraped and events:
                    if self._is_scraped_by_another(boot):
                        return
                    self._own_scraped.add(boot.boot_id)
                    first = events[0].seq
                else:
                    self._cut_boot_before(boot)
                history.events.store(self.run_id, boot, [], after=first - 1)
            # What retention has dropped may still be in the engine's ring, and must stay dropped.
            if kept := events[max(first - events[0].seq, 0) :] if events else []:
                history.events.store(self.run_id, boot, kept, after=first - 1)
                history.events.date(boot.boot_id, kept[0].time, boot.started_unix)

    def store_servers(self, servers: Mapping[str, ServerState]) -> None:
        now = time.time()
        with self._history.database.write() as connection:
            connection.executemany(
                "INSERT INTO server_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6)"
                " ON CONFLICT (run_id, server) DO UPDATE SET url = ?3, state = ?4, problem = ?5,"
                " last_seen_unix = iif(state = 'left' AND ?4 = 'left', last_seen_unix, ?6)",
                [
                    (self.run_id, name, server.url, server.condition, server.problem, now)
                    for name, server in servers.items()
                ],
            )

    def cut(self, boot_id: str) -> None:
        """Note that the boot may have made more events, which nobody fetched."""
        self._history.events.mark_cut(self.run_id, boot_id)

    def finish(self, interrupted_by: str | None = None) -> None:
        state: RunState = "interrupted" if interrupted_by else "finished"
        self._history.runs.finish(self.run_id, state=state, note=interrupted_by)

    def _cut_boot_before(self, boot: Boot) -> None:
        """Nobody saw how it ended, even if the server restarted while no recorder ran."""
        for (boot_id,) in self._history.database.rows(
            "SELECT boot_id FROM run_ranges JOIN boot_records USING (boot)"
            " JOIN server_records USING (run_id, server)"
            " WHERE run_id = ? AND server = ? AND state != 'left' ORDER BY boot DESC LIMIT 1",
            *(self.run_id, boot.server),
        ):
            self.cut(boot_id)

    def _is_scraped_by_another(self, boot: Boot) -> bool:
        """Scrapes have no ids that two recorders could share, so one recorder stores a server's."""
        events = self._history.events
        others = self._history.database.rows(
            "SELECT boot_id, time FROM run_ranges r JOIN boot_records b USING (boot)"
            " JOIN sample_events e ON e.boot = r.boot AND e.seq = r.last_seq"
            " WHERE run_id = ? AND server = ?",
            *(self.run_id, boot.server),
        )
        return any(
            time.time() - events.boot(boot_id).unix_time(last_sample) < _TAKE_OVER_S
            for boot_id, last_sample in others
            if boot_id not in self._own_scraped
        )

    def _create(self, boots: Sequence[Boot], fleet: str | None, alone: bool) -> int:
        """The run has those of its servers' traits on which they agree."""
        first = boots[0]
        shared = {
            name: getattr(first, name)
            for name in ("model", "device", "policy")
            if all(getattr(boot, name) == getattr(first, name) for boot in boots)
        }
        versions = sorted({boot.status.version for boot in boots if boot.status})
        return self._history.runs.create(
            "recording",
            "fleet" if not alone else "live" if first.status else first.engine,
            simulated=any(boot.simulated for boot in boots),
            url=first.url if alone else None,
            versions={"engine": ", ".join(versions)} if versions else None,
            context={"fleet": fleet},
            **shared,
        )
