"""Two stored runs or ranges side by side, or one run before and after a switch."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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
from recipes.results.runs import RunResult, Trial
from recipes.stored import StoredRun

SIDE_S = 3600.0  # the longest period on each side of a switch, unless a range is given
ARMS = ("before", "after")


@dataclass
class Compared:
    before: StoredRun
    after: StoredRun
    title: str = ""
    around: StoredRun | None = None  # for a switch, the range that holds both sides

    @classmethod
    def at_switch(cls, run: StoredRun, which: str) -> "Compared":
        """The periods before and after a policy switch. `which` is the switch's number or `last`.

        The side before is all the earlier time under the old policy, and the side after all the
        later time under the new one, since a switchback leaves only short periods of each. Each
        period cuts requests off at its own end.
        """
        if not (switches := run.switches):
            raise BadInput(f"{run.name} has no policy switch")
        numbers = [str(switch.number) for switch in switches]
        if (word := which.strip().lower()) not in (*numbers, "last"):
            held = " to ".join(dict.fromkeys([numbers[0], numbers[-1]]))
            raise BadInput(f"{run.name} has no switch {which!r:.40}; give {held}, or `last`")
        place = len(switches) - 1 if word == "last" else numbers.index(word)
        switch, (start, end) = switches[place], run.unix_times
        if not run.part:
            start, end = max(start, switch.unix_time - SIDE_S), min(end, switch.unix_time + SIDE_S)
        times = [start, *(min(max(each.unix_time, start), end) for each in switches), end]
        policies = [*(each.before for each in switches), switches[-1].after]
        periods = list(zip(pairwise(times), policies, strict=True))
        before, after = (
            [(since, until) for (since, until), its in side if its == policy and since < until]
            or [(switch.unix_time, switch.unix_time)]
            for side, policy in (
                (periods[: place + 1], switch.before),
                (periods[place + 1 :], switch.after),
            )
        )
        sides = [run.enclosed(*before), run.enclosed(*after)]
        name = f"switch {switch.number} of run {run.run_id}"
        for arm, side in zip(ARMS, sides, strict=True):
            if not (side.part and side.has_steps):
                when = date_and_time(switch.unix_time)
                raise BadInput(f"the engine ran no step {arm} {name} ({when}) to compare")
        title = f"Before and after {name}: {spell_assignments(switch.change)}"
        return cls(sides[0], sides[1], title, run.enclosed((before[0][0], after[-1][1])))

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
            replace(run.as_one_trial(profiled=not of_ranges), cell=cell, arm=arm)
            for arm, run in zip(arms, self.runs, strict=True)
        ]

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
