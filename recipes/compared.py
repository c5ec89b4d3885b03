"""Two stored runs or ranges side by side, or one run before and after a switch."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import spell_assignments
from engine_bridge.support.display import date_and_time
from recipes.analysis.advice import Question
from recipes.analysis.before_after import Side, latency_comparisons, load_warning, traffic_advice
from recipes.analysis.result import compare_results, differences
from recipes.results.runs import RunResult
from recipes.stored import StoredRun

SIDE_S = 3600.0  # of a switch, at most, unless a range says how far to look
_SHORTEST_EARLIER_S = 60.0  # a shorter stretch holds too few long requests from start to end
ARMS = ("before", "after")


@dataclass
class Compared:
    before: StoredRun
    after: StoredRun
    title: str = ""
    around: StoredRun | None = None  # for a switch, the range that holds both sides

    @classmethod
    def at_switch(cls, run: StoredRun, which: str) -> "Compared":
        """`which` is a switch's number in the whole run, or `last`. Each side reaches to the
        neighbouring switch, and leaves out the requests that were open at a switch. The side before
        also has the earlier stretches under its policy: a switchback may have only just ended."""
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
        windows = list(pairwise(times))
        earlier = [
            (since, until)
            for (since, until), ending in zip(windows, switches[:place], strict=False)
            if ending.before == switch.before and until - since >= _SHORTEST_EARLIER_S
        ]
        before, after = [*earlier, windows[place]], windows[place + 1]
        sides = [run.enclosed(*before), run.enclosed(after)]
        name = f"switch {switch.number} of run {run.run_id}"
        for arm, side in zip(ARMS, sides, strict=True):
            if not (side.part and side.summary.metrics["steps"]):
                when = date_and_time(switch.unix_time)
                raise BadInput(f"the engine ran no step {arm} {name} ({when}) to compare")
        title = f"Before and after {name}: {spell_assignments(switch.change)}"
        return cls(sides[0], sides[1], title, run.enclosed((before[0][0], after[1])))

    @property
    def runs(self) -> tuple[StoredRun, StoredRun]:
        return self.before, self.after

    @property
    def is_of_ranges(self) -> bool:
        return any(run.part for run in self.runs)

    @cached_property
    def sides(self) -> tuple[Side, Side] | None:
        """None where trials are compared, or a side has no steps."""
        by_trials = not self.is_of_ranges and any(run.has_trials for run in self.runs)
        if by_trials or not all(run.summary.metrics["steps"] for run in self.runs):
            return None
        return Side(self.before.periods, self.before.replicas), Side(
            self.after.periods, self.after.replicas
        )

    @cached_property
    def load_warning(self) -> str | None:
        return self.sides and load_warning(*self.sides)

    @cached_property
    def result(self) -> RunResult:
        result = self._of_ranges() if self.is_of_ranges else self._of_whole_runs()
        if self.sides:
            last = result.trials[-1]
            found = list(latency_comparisons(*self.sides, last.cell, last.arm))
            replaced = {each.metric for each in found}
            result.comparisons = [c for c in result.comparisons if c.metric not in replaced] + found
            result.notes += filter(None, [self.load_warning])
            if any(side.metrics["requests"] for side in self.sides) or not result.advice:
                advice = traffic_advice(*self.sides, last.cell, last.arm, self._question())
                result.advice = {last.arm: advice}
        return result

    def _question(self) -> Question:
        if self.around:
            return Question("the new policy", "the old policy")
        return Question("the setup after", "the setup before")

    def _of_whole_runs(self) -> RunResult:
        recipe = self.after.recipe if self.after.has_trials else None
        return compare_results(self.before.result(), self.after.result(), recipe)

    def _of_ranges(self) -> RunResult:
        """Counts of steps say nothing where the traffic is not the same, so none is compared."""
        trials = [
            replace(run.as_one_trial(profiled=False), cell="recording", arm=arm)
            for arm, run in zip(ARMS, self.runs, strict=True)
        ]
        return RunResult(
            run_id=None,
            name=self.title or f"{self.after.name} against {self.before.name}",
            simulated=any(run.record.simulated for run in self.runs),
            baseline_arm=ARMS[0],
            verdict=None,
            verdicts={},
            notes=differences(self.before.record, self.after.record),
            trials=trials,
            comparisons=[],
            explanations=[],
        )
