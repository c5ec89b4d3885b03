"""Whose work filled a step's time, under async scheduling.

There the host launches step n+1 before it collects step n. A prompt step too large for a CUDA graph
is launched kernel by kernel, and step n's tokens wait for that. So the time lies in step n's
`duration_ms` and token gap, but is the prompt's work. Booking notes this in `launch_ms` and
`lent_ms`, and leaves the recorded times alone, since they say when the tokens came.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from statistics import median_low

from msgspec.structs import replace

from engine_bridge.protocol.events import StepEvent
from engine_bridge.telemetry.steps import token_gap_ms

_ALIKE = 1.25  # two times within this ratio may be the same work
_TOO_SHORT = 0.25  # of its likely time: most of such a step ran before the last was collected
_DECODES_KEPT = 5
_LAUNCHES_KEPT = 32
_LATEST_LAUNCHES = 5


class Launches:
    """Books one replica's steps, given in order. A step that is booked already stays as it is."""

    def __init__(self) -> None:
        self.last: StepEvent | None = None
        self.gap_ms: float | None = None  # the token gap that `last` ended
        self._before_last: StepEvent | None = None
        self._device_timed = False  # `execute_ms` is the executor's own, not a copy of the host's
        self._decode_ms: deque[float] = deque(maxlen=_DECODES_KEPT)  # with no prompt after them
        # Of the launches that held up a decode-only step: that step's gap, and the step launched.
        self._launch_gaps_ms: deque[float] = deque(maxlen=_LATEST_LAUNCHES)
        self._launched: deque[StepEvent] = deque(maxlen=_LAUNCHES_KEPT)

    def book(self, step: StepEvent) -> StepEvent | None:
        """Set the step's `launch_ms`. Returns the step before, if this one's launch held it up."""
        earlier, before, gap_ms = self._before_last, self.last, self.gap_ms
        self._before_last, self.last, self.gap_ms = before, step, token_gap_ms(before, step)
        if not self._device_timed:
            self._device_timed = step.execute_ms not in (step.duration_ms, None)
        if not step.prefill_tokens:
            step.launch_ms = 0.0
            if before and not before.prefill_tokens:
                self._decode_ms.append(before.duration_ms)
            return None
        if not before or not _overlapped(earlier, before, step):
            step.launch_ms = step.launch_ms or 0.0
            return None
        gap_ms = gap_ms or before.duration_ms
        if step.launch_ms is None:
            masks_ms = (before.mask_ms or 0) + (step.mask_ms or 0)
            own_ms = self._own_ms(before, step, gap_ms) + masks_ms
            step.launch_ms = gap_ms - own_ms if gap_ms > _ALIKE * own_ms else 0.0
        if not step.launch_ms:
            return None
        if before.lent_ms is None:  # any more of the launch lay in a pause before that step
            before.lent_ms = max(0.0, before.duration_ms - (gap_ms - step.launch_ms))
        if not before.prefill_tokens:
            self._launch_gaps_ms.append(gap_ms)
            self._launched.append(step)
        return before

    def _own_ms(self, step: StepEvent, following: StepEvent, gap_ms: float) -> float:
        """What the step's gap would have been, had the following step cost nothing to launch."""
        ahead_ms = step.launch_ms or 0  # the device worked on it while it was launched
        if self._device_timed and step.execute_ms is not None:
            return max(step.execute_ms - ahead_ms, 0.0)
        if not self._decode_ms or (step.prefill_tokens and not self._is_launch(following, gap_ms)):
            return step.duration_ms
        usual_ms = median_low(self._decode_ms)
        if not step.prefill_tokens:
            return usual_ms
        return max(usual_ms, self._device_ms(step) - ahead_ms)

    def _is_launch(self, following: StepEvent, gap_ms: float) -> bool:
        """Whether a prompt step's gap may be the following one's launch, by host times alone."""
        if not self._launched or _tokens(following) < min(map(_tokens, self._launched)):
            return False  # no step so small is known to be slow to launch
        if following.duration_ms < _TOO_SHORT * self._device_ms(following):
            return True
        # A launch takes about as long whatever the step's size.
        return 1 / _ALIKE <= gap_ms / median_low(self._launch_gaps_ms) <= _ALIKE

    def _device_ms(self, step: StepEvent) -> float:
        """A prefill step's likely device time, scaled from the largest one seen."""
        largest = max(self._launched, key=_tokens)
        return largest.work_ms * _tokens(step) / _tokens(largest)


def _overlapped(earlier: StepEvent | None, step: StepEvent, following: StepEvent) -> bool:
    """Whether the following step was planned before this one was collected."""
    if following.step != step.step + 1 or step.decode_wait_ms is not None:
        return False  # events were lost, or this is a pipeline, whose gaps span several steps
    if step.execute_ms == 0:  # an imported log, whose steps are merely laid end to end
        return False
    if following.started_at == step.time:
        return True
    # The plug-in moves the start of a step that was collected along with the one after it.
    moved = following.execute_ms is None or (
        earlier is not None and step.started_at == earlier.time
    )
    return moved and following.decode_reqs > 0


def _tokens(step: StepEvent) -> int:
    return step.prefill_tokens + step.decode_reqs


def as_worked(step: StepEvent) -> StepEvent:
    """A booked step, timed by its own work: from its launch, and without the next step's."""
    if not (step.launch_ms or step.lent_ms):
        return step
    return replace(
        step,
        started_at=step.started_at - (step.launch_ms or 0) / 1000,
        time=step.time - (step.lent_ms or 0) / 1000,
        duration_ms=step.work_ms,
        launch_ms=0.0,
        lent_ms=None,
    )


def book_all(steps: Iterable[StepEvent]) -> None:
    """Books a boot's steps, given in order."""
    replicas: defaultdict[int, Launches] = defaultdict(Launches)
    for step in steps:
        replicas[step.replica].book(step)
