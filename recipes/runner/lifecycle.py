"""The lifecycle of a run with trials: it is created, stores its trials, may add rounds, and ends as
finished, interrupted or failed. Each kind of run supplies only the work."""

from collections.abc import Callable, Iterable, Sequence

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import StepdeckError, Unavailable
from engine_bridge.protocol.events import PolicyEvent
from recipes.judge.rounds import next_round
from recipes.load.schema import Recipe
from recipes.results.notes import as_note, to_plain
from recipes.results.runs import RunResult, Trial
from recipes.runner.progress import Cancelled, ProgressReporter
from recipes.runner.storing import TrialRecord, store_events, stored_trial
from recipes.runner.testbed import ServerInfo
from recipes.stored import RESUMABLE_KINDS, RunContext, StoredRun
from storage.db.records import ClientRequest, Range, RunKind, RunState
from storage.history import History


class ActiveRun:
    """A run that this process is carrying out. Nothing is stored until `create` or `resume`."""

    def __init__(
        self, kind: RunKind, history: History, context: RunContext, progress: ProgressReporter
    ) -> None:
        self.kind = progress.kind = kind
        self.history = history
        self.context = context
        self.progress = progress
        self.run_id = 0
        self.trials: dict[tuple[str, str, int], Trial] = {}  # by cell, arm and repeat

    def carry_out(self, work: Callable[[], object]) -> RunResult:
        """Call `work` and record how the run ended. A cancelled run ends as interrupted, or raises
        Cancelled if it was not yet stored. Any other error is stored as the cause, and raised."""
        try:
            work()
        except BaseException as error:
            if not self.run_id:
                raise
            if isinstance(error, Cancelled):
                return self._finish("interrupted", str(error) or "it was cancelled")
            interrupted = isinstance(error, Unavailable | KeyboardInterrupt)
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._finish("interrupted" if interrupted else "failed", cause)
            if isinstance(error, StepdeckError) and self.kind in RESUMABLE_KINDS:
                hint = f"Its trials so far are kept: `stepdeck run --resume {self.run_id}`"
                raise type(error)(f"{error}\n{hint}") from None
            raise
        return self._finish("finished", None)

    def create(self, recipe: Recipe, server: ServerInfo) -> None:
        self.run_id = self.progress.run_id = self.history.runs.create(
            self.kind,
            recipe.name,
            model=server.model,
            device=server.device,
            simulated=server.simulated,
            url=server.url,
            seed=recipe.seed,
            recipe=None if self.context.switchback else recipe.dump(),  # its plan stands for one
            policy=server.policy,
            versions=server.versions,
            context=to_plain(self.context),
        )

    def resume(self, run_id: int) -> None:
        self.history.runs.resume(run_id)
        self.run_id = self.progress.run_id = run_id
        self.save_context()

    def save_context(self) -> None:
        if self.run_id:
            self.history.runs.update_context(self.run_id, **to_plain(self.context))

    def note(self, notes: Iterable[str]) -> None:
        """Add notes to the run, without duplicates."""
        known = self.context.notes
        if new := [as_note(note) for note in dict.fromkeys(notes) if note not in known]:
            known += new
            self.save_context()

    def store(self, record: TrialRecord) -> None:
        """Store a trial with its events and its client's requests."""
        self.add(record.trial, store_events(self.history, self.run_id, record), record.requests)

    def add(
        self, trial: Trial, ranges: list[Range], requests: Sequence[ClientRequest] = ()
    ) -> None:
        """Store a trial whose events are stored already."""
        self.history.trials.add(self.run_id, stored_trial(trial, ranges), requests)
        self.trials[trial.cell, trial.arm, trial.repeat] = trial

    def store_switch(self, boot: Boot, event: PolicyEvent) -> None:
        if self.run_id:
            self.history.events.store(self.run_id, boot, [event], event.seq - 1)

    def result_so_far(self, *, round_ended: bool = False) -> RunResult:
        stored = StoredRun(self.history, self.run_id)
        return stored.result_of(list(self.trials.values()), round_ended=round_ended)

    def add_round(self, most_repeats: float = float("inf")) -> bool:
        """Raise the context's repeats to the next round's. False if the answer is settled, or the
        run can go no further."""
        context, result = self.context, self.result_so_far(round_ended=True)
        repeats = next_round(result, context.planned_repeats or context.repeats, context.repeats)
        if repeats is None or repeats > most_repeats:
            return False
        context.planned_repeats = context.planned_repeats or context.repeats
        context.repeats = repeats
        self.save_context()
        return True

    def _finish(self, state: RunState, cause: str | None) -> RunResult:
        self.history.runs.finish(self.run_id, state=state, note=cause)
        result = StoredRun(self.history, self.run_id).result()
        self.history.runs.set_verdict(self.run_id, result.verdict)
        self.progress.finish_run(result)
        return result
