"""The switchback itself, on any clock: the arms take turns on each server of a fleet."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import get_args

from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.telemetry.limits import Limit
from recipes.judge.criteria import limit_check
from recipes.judge.slices import Slice
from recipes.kinds.switchback.lane import BusyServer, Lane, ScheduledSlice
from recipes.results.runs import Check, Verdict
from recipes.results.switchback import CELL, Participation, Switchback

_PATIENCE_S = 1.0  # for the last server to end a slice, after the first has
_SWITCHING_S = 0.02  # between looks at a server that is being switched

# Lets a little time pass, not much more than the seconds given, and returns the runner's time.
Wait = Callable[[float], float]


class PolicyAlternator:
    """Alternates the two policies, and passes each slice to `on_slice` once all of the slice's
    requests have their first tokens. It goes on while any server is left, and waits for none."""

    def __init__(
        self,
        plan: Switchback,
        servers: Mapping[str, BusyServer],
        wait: Wait,
        on_slice: Callable[[Slice], None],
    ) -> None:
        self._plan = plan
        self._wait = wait
        plan.servers = {name: Participation() for name in servers}
        self._lanes = [Lane(plan, name, server, on_slice) for name, server in servers.items()]
        self._present = list(self._lanes)
        self._groups: tuple[list[str], list[str]] = [], []
        self._taken = 0

    @property
    def turns_stored(self) -> int:
        """How many turns have no open slice on any server."""
        return self._taken - max(lane.turns_open for lane in self._present)

    def take(self, on_reading: Callable[[int, str, float], None] = lambda *_: None) -> list[Check]:
        """Run the turns left, or stop at a broken limit and give only the checks that failed.

        `on_reading` gets the pair, the arm that leads this turn, and how many turns' time is past.
        """
        for place, (pair, arm) in islice(enumerate(self._plan.order()), self._taken, None):
            self._begin_turn(pair, arm)
            deadline = math.inf
            while True:
                self._switch_on()
                now, fresh = self._read(self._next_look_s())
                if broken := [check for check in self._checks(fresh) if check.verdict == "fail"]:
                    return broken
                for lane in fresh:
                    lane.hand_over_complete(turns_over=False)
                left_s = [lane.left_s for lane in self._present]
                on_reading(pair, arm, place + 1 - max(0, min(left_s)) / self._plan.slice_s)
                if min(left_s) <= 0:
                    deadline = min(deadline, now + _PATIENCE_S)
                if max(left_s) <= 0 or now >= deadline:
                    break
            for lane in self._present:
                lane.end_turn()
        return self._checks(self._lanes)

    def end_round(self) -> None:
        """Hand over every slice, under the current policy, so that all can be judged."""
        for lane in self._present:
            lane.switch_off()
        self.await_first_tokens()
        self.close()

    def await_first_tokens(self) -> None:
        """Wait for outstanding first tokens: up to one slice's time, or one reading if the test was
        stopped early."""
        stopped_early = any([lane.cut_short() for lane in self._present])  # noqa: C419 - cuts all
        now, _ = self._read(0.0)
        deadline = now + (0 if stopped_early else self._plan.slice_s)
        while now < deadline and any(lane.turns_open for lane in self._present):
            for lane in self._present:
                lane.hand_over_complete(turns_over=True)
            now, _ = self._read(deadline - now)

    def close(self) -> None:
        """Hand over the slices that are still open, as they stand."""
        for lane in self._present:
            lane.close()

    def _begin_turn(self, pair: int, arm: str) -> None:
        plan = self._plan
        if self._taken % 2 == 0:
            self._groups = plan.groups(pair, [lane.name for lane in self._present])
            for name in (*self._groups[0], *self._groups[1]):
                plan.servers[name].pairs += 1
        self._taken += 1
        [other] = (each for each in plan.arms if each != arm)
        arms = dict.fromkeys(self._groups[0], arm) | dict.fromkeys(self._groups[1], other)
        for lane in self._present:
            lane.begin_turn(
                ScheduledSlice(pair, arms.get(lane.name, plan.arms[0]), lane.name in arms)
            )

    def _switch_on(self) -> None:
        """A server gets the change only once another has surely given it up."""
        room = self._plan.most_exposed - sum(lane.may_carry_change for lane in self._lanes)
        for lane in self._present:
            if lane.awaits_change and room > 0:
                room -= not lane.may_carry_change
                lane.switch_on()

    def _next_look_s(self) -> float:
        if any(lane.is_between_slices for lane in self._present):
            return _SWITCHING_S
        return max(_SWITCHING_S, min(lane.left_s for lane in self._present))

    def _read(self, wait_s: float) -> tuple[float, list[Lane]]:
        """The runner's time, and the lanes that had news. Raises the error of the last to fail."""
        now, fresh = self._wait(wait_s), []
        for lane in list(self._present):
            try:
                reading = lane.server.read()
            except StepdeckError as error:
                if len(self._present) == 1:
                    raise
                self._present.remove(lane)
                lane.drop_out(f"in pair {(self._taken + 1) // 2}: {error}".partition("\n")[0])
                continue
            if reading:
                lane.take_in(reading)
                fresh.append(lane)
        return now, fresh

    def _checks(self, lanes: list[Lane]) -> list[Check]:
        """Each server is held to each limit by itself, and the worst speaks for the fleet. One that
        had no turn or no traffic speaks only if no other can."""
        alike: dict[tuple[str, Limit], list[tuple[bool, int, Check]]] = defaultdict(list)
        for lane in lanes:
            for arm, standing in lane.standings():
                check, is_measured = limit_check(CELL, arm, standing), standing.met is not None
                if is_measured and len(self._lanes) > 1:
                    check.reason += f" on {lane.name}"
                severity = get_args(Verdict).index(check.verdict)
                alike[arm, standing.limit].append((is_measured, severity, check))
        return [max(found, key=lambda each: each[:2])[2] for found in alike.values()]
