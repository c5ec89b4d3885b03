"""A live recording: one run for each boot of an engine, shared by all who record that boot."""

from collections.abc import Sequence

from engine_bridge.protocol.boot import AnyEvent, Boot
from storage.db.records import Range, RunState
from storage.history import History


class Recording:
    """Writes one boot's run. A method that raises Unavailable may be called again."""

    def __init__(self, history: History, boot: Boot, label: str | None = None) -> None:
        self.boot = boot
        self._history = history
        with history.database.write():
            self.run_id: int = (
                history.database.value(
                    "SELECT run_id FROM boot_records JOIN run_ranges USING (boot)"
                    " JOIN run_records USING (run_id) WHERE boot_id = ? AND kind = 'recording'",
                    boot.boot_id,
                )
                or self._create()
            )
            history.runs.resume(self.run_id, shared=True)
            if label:
                history.runs.label(self.run_id, label)

    def store(self, events: Sequence[AnyEvent], origin: float | None = None) -> None:
        """Extend the run to the last of these events. Any missed before them are an event gap.

        `origin` is the Unix time from which their times count, if the wall clock may have jumped.
        """
        with self._history.database.write():
            # What retention has dropped may still be in the engine's ring, and must stay dropped.
            first = self._history.events.ranges(self.run_id)[0].first_seq
            if kept := [event for event in events if event.seq >= first]:
                self._history.events.store(self.run_id, self.boot, kept, after=first - 1)
                if origin is not None:
                    self._history.events.date(self.boot.boot_id, kept[0].time, origin)
        if kept:
            self._history.digests.keep(Range(self.boot.boot_id, kept[0].seq, kept[-1].seq))

    def finish(self, cut_by: str | None = None) -> None:
        """End the run. `cut_by` says why the engine may have made events that nobody fetched."""
        with self._history.database.write():
            if cut_by:
                self._history.events.mark_cut(self.run_id, self.boot.boot_id)
            state: RunState = "interrupted" if cut_by else "finished"
            self._history.runs.finish(self.run_id, state=state, note=cut_by)

    def _create(self) -> int:
        boot = self.boot
        run_id = self._history.runs.create(
            "recording",
            "live" if boot.status else boot.engine,
            model=boot.model,
            device=boot.device,
            simulated=boot.simulated,
            url=boot.url,
            policy=boot.policy,
            versions={"engine": boot.status.version} if boot.status else None,
        )
        self._history.events.store(run_id, boot, [], after=0)
        return run_id
