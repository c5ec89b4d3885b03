"""Two stored runs or ranges side by side, or one run before and after a switch."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import date_and_time
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import LOSSES
from recipes.judge.advice import Question
from recipes.judge.before_after import Side, TrafficPairing
from recipes.judge.deciders import COMPLETION, deciders
from recipes.judge.result import compare_results, differences, judge, names_as_arms
from recipes.kinds.rollout import sides_of
from recipes.results.runs import RunResult, Trial
from recipes.stored import StoredRun
from storage.inspect.switches import PolicySwitch, change_of, rollouts
from storage.inspect.windows import StoredWindows

SIDE_S = 3600.0  # the longest period on each side of a switch, unless a range is given
ARMS = ("before", "after")


@dataclass
class Compared:
    before: StoredRun
    after: StoredRun
    title: str = ""
    around: StoredRun | None = None  # for a switch, the range that holds both sides
    rollout: Sequence[PolicySwitch] = ()  # that switch, on each server that made it
    unswitched: Sequence[str] = ()  # the servers that it never reached, which are left out

    @classmethod
    def at_switch(cls, run: StoredRun, which: str) -> "Compared":
        """The periods before and after a policy switch. `which` is the switch's number or `last`.

        The side before is all the earlier time under the old policy, and the side after all the
        later time under the new one, since a switchback leaves only short periods of each. Each
        period cuts requests off at its own end. Over a fleet each server has periods of its own.
        """
        if not (by_number := rollouts(run.switches)):
            raise BadInput(f"{run.name} has no policy switch")
        numbers = list(map(str, by_number))
        if (word := which.strip().lower()) not in (*numbers, "last"):
            held = " to ".join(dict.fromkeys([numbers[0], numbers[-1]]))
            raise BadInput(f"{run.name} has no switch {which!r:.40}; give {held}, or `last`")
        rollout = by_number[int(numbers[-1] if word == "last" else word)]
        start, end = run.unix_times
        if not run.is_period:
            start = max(start, rollout[0].unix_time - SIDE_S)
            end = min(end, rollout[-1].unix_time + SIDE_S)
        parts = sides_of(run, rollout, start, end)
        before, after = run.enclosed_in(parts.before), run.enclosed_in(parts.after)
        where = f" on {run.server}" if run.server else ""
        name = f"switch {rollout[0].number} of run {run.run_id}{where}"
        for arm, side in zip(ARMS, (before, after), strict=True):
            if not (side.part and side.has_steps):
                when = date_and_time(rollout[0].unix_time)
                raise BadInput(f"the engine ran no step {arm} {name} ({when}) to compare")
        title = f"Before and after {name}: {spell_assignments(change_of(rollout))}"
        times = [*before.unix_times, *after.unix_times]
        around = run.enclosed((min(times), max(times)))
        return cls(before, after, title, around, rollout, parts.unswitched)

    @property
    def runs(self) -> tuple[StoredRun, StoredRun]:
        return self.before, self.after

    @property
    def is_of_ranges(self) -> bool:
        return any(run.part for run in self.runs)

    @cached_property
    def traffic(self) -> TrafficPairing | None:
        """The comparison of two periods of traffic. None if trials are compared, or a side has no
        steps."""
        by_trials = not self.is_of_ranges and any(run.has_trials for run in self.runs)
        if by_trials or not all(run.has_steps for run in self.runs):
            return None
        old, new = self._trials
        before, after = (Side(run.windows) for run in self.runs)
        # The sides differ in length, so their counts of lost requests would not compare.
        named = [d for d in deciders(None, new.cell, new.arm, [old, new]) if d.metric not in LOSSES]
        if before.whole.requests or after.whole.requests:  # the traffic sets its own throughput
            named = [d for d in named if METRICS[d.metric].family or d.metric == COMPLETION]
        return TrafficPairing(
            *(new.cell, new.arm, old.arm, [old], [new], named),
            same_work=not self.is_of_ranges,
            before=before,
            after=after,
        )

    @cached_property
    def result(self) -> RunResult:
        if pairing := self.traffic:
            result = judge(self._trials, [pairing], {pairing.arm: self._question(pairing)})
            result.notes += [*filter(None, [pairing.load_warning]), *pairing.loss_warnings()]
        elif self.is_of_ranges:
            result = RunResult(trials=self._trials)
        else:
            recipe = self.after.recipe if self.after.has_trials else None
            return compare_results(self.before.result(), self.after.result(), recipe)
        result.name = self.title or f"{self.after.name} against {self.before.name}"
        result.simulated = any(run.record.simulated for run in self.runs)
        result.baseline_arm = self._trials[0].arm
        result.notes[:0] = differences(self.before.record, self.after.record)
        return result

    @cached_property
    def _trials(self) -> list[Trial]:
        of_ranges = self.is_of_ranges
        arms = ARMS if of_ranges else names_as_arms(self.before.run_id, self.after.run_id)
        cell = "recording" if of_ranges else self.after.record.kind
        return [
            replace(_as_trial(run, profiled=not of_ranges), cell=cell, arm=arm)
            for arm, run in zip(arms, self.runs, strict=True)
        ]

    def _of_part(self, before: StoredWindows, after: StoredWindows) -> TrafficPairing:
        assert self.traffic
        return dataclasses.replace(
            self.traffic, before=Side(before), after=Side(after), same_work=False, _changes={}
        )

    def by_server(self) -> dict[str, TrafficPairing]:
        """The comparison of each server that has steps on both sides."""
        old, new = (run.by_server for run in self.runs)
        return {
            name: self._of_part(old[name].windows, new[name].windows)
            for name in old
            if name in new and old[name].has_steps and new[name].has_steps
        }

    def of_tenant(self, user: str | None) -> TrafficPairing:
        return self._of_part(*(run.windows.of_user(user) for run in self.runs))

    def _question(self, pairing: TrafficPairing) -> Question:
        def longer(samples: int, so_far: int) -> str:
            return f"on about {math.ceil(samples / so_far):,} times as much traffic"

        obstacle = ""
        if self.before.record.simulated != self.after.record.simulated:
            obstacle = "Rerun one: only one of the two is simulated"
        elif pairing.load_warning:
            obstacle = "Rerun under like loads, or with ab --live: the load changed too"
        sides = ("the new policy", "the old policy")
        sides = sides if self.around else ("the setup after", "the setup before")
        return Question(*sides, longer, obstacle, repeatable=False)


def _as_trial(run: StoredRun, *, profiled: bool) -> Trial:
    """A side of a rollout has only some servers for some of its time, which is no fall in rate."""
    trial = run.as_one_trial(profiled=profiled)
    if run.is_fleet:
        for name in ("output_tokens_per_s", "requests_per_s"):
            trial.metrics[name] = run.windows.whole.as_if_all_at_once(trial.metrics[name])
    return trial
