"""Fast-forwards the scheduler through identical decode steps, as if each had been planned."""

from itertools import accumulate

from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.scheduler import Scheduler

_NOTHING_TO_START = frozenset({Reason.NO_PROMPT.value, Reason.NO_SEAT.value})


class RepeatingScheduler(Scheduler):
    """A repeat commits the oldest step in flight, and plans one more with the same decodes."""

    def repeats_left(self) -> int:
        """How many repeats are certain while no request arrives or is cancelled.

        Call just after a step was planned. None of them ends a request or decides anything.
        """
        # A window frees pages in every step, and the order of that decides what is evicted.
        if self.drafter.most or self.allocator.windows:
            return 0
        newest = self._in_flight[-1]
        for step in self._in_flight:
            if step.prefill_tokens or step.preempted or step.to_free:
                return 0
            if step.decodes != newest.decodes:
                return 0
        estimated = self.admission.estimated(self.running)
        # Estimates shrink with each step, and so may let a waiter in.
        if newest.reason not in _NOTHING_TO_START and (
            estimated or newest.reason != Reason.NO_MEMORY
        ):
            return 0
        # Decodes move their tenants' counters, and the waiter whose turn comes may fit.
        shares = self.waiting.shares
        if newest.reason == Reason.NO_MEMORY and shares and shares.tenants_waiting > 1:
            return 0
        left = min([request.earliest_end - request.computed for request in self._decoding]) - 1
        if estimated:
            layout = self.allocator.layout
            pages_each = self.allocator.available // (len(estimated) * len(layout.groups))
            left = min(left, pages_each * layout.page_tokens)
        return max(0, left)

    def repeat(self, times: int) -> list[list[int]]:
        """Advance by that many steps. Returns, for each, the blocks in use by cache group."""
        used = self._blocks_in_use(times)
        for step in self._in_flight:
            step.decode_context_tokens += times * step.decodes
            for span in step.spans:
                span.start += times
        for request in self._decoding:
            request.computed += times
            if request.computed > request.paged:
                self._grow(request, request.computed)
        self.admission.decoded(times)
        assert self.step_counter is not None
        self.step_counter += times
        return used

    def _blocks_in_use(self, steps: int) -> list[list[int]]:
        """The blocks in use by cache group, after each of the next steps. Only a request that was
        admitted by estimate takes blocks beyond its promise."""
        used, layout = self.allocator.used_by_group(), self.allocator.layout
        if not (estimated := self.admission.estimated(self.running)):
            return [used] * steps
        new_pages = [0] * steps
        for request in estimated:
            for step in range(request.paged - request.computed, steps, layout.page_tokens):
                new_pages[step] += 1
        by_group = [
            accumulate(new_pages if group.kind == "full" else [0] * steps, initial=blocks)
            for group, blocks in zip(layout.groups, used, strict=True)
        ]
        return list(map(list, zip(*by_group, strict=True)))[1:]
