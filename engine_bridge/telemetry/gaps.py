"""The longest token gaps and what filled each, from events alone, whether live or stored."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Literal

from msgspec import Struct

from engine_bridge.protocol.events import PrefillSpan, RequestEvent, StepEvent
from engine_bridge.support.display import milliseconds

Cause = Literal["prompt", "retraction", "between_steps", "decode"]


class TokenGap(Struct, kw_only=True):
    """A wait for a token. The step's fields are those of the step that ended the wait."""

    gap_ms: float
    cause: Cause
    boot_id: str = ""
    seq: int
    replica: int
    step: int
    time: float  # when it ended, on the boot's clock
    step_ms: float
    prefill_tokens: int
    prompts: list[PrefillSpan]
    delayed_count: int
    delayed: list[str]  # those of them whose earlier events are known
    prefill_budget: int
    reason: str  # why the step got that budget
    policy_version: int

    @property
    def started_at(self) -> float:
        return self.time - self.gap_ms / 1000

    @property
    def filled_by(self) -> str:
        """The cause in plain words."""
        before_step = milliseconds(self.gap_ms - self.step_ms)
        if self.cause == "retraction":
            return f"a retraction: {before_step} out of its seat or recomputing"
        if self.cause == "between_steps":
            return f"{before_step} between steps"
        if self.cause == "decode":
            return "a decode-only step"
        names = [prompt.request_id for prompt in self.prompts]
        whose = names[0] if len(names) == 1 else f"{len(names)} prompts"
        return f"{self.prefill_tokens:,} prompt tokens" + (f" of {whose}" if names else "")


def token_gap_ms(previous: StepEvent | None, step: StepEvent) -> float | None:
    """How long the step's decodes waited for their token, given the replica's step before."""
    if not step.decode_reqs:
        return None
    if previous is None or previous.step + 1 != step.step:
        return step.duration_ms
    return step.duration_ms + max(0.0, step.started_at - previous.time) * 1000


@dataclass(slots=True)
class _Retracted:
    last_token_at: float
    tokens: int  # its prompt and its output: what must be computed again
    seated_from_step: int | None = None


class LongestGaps:
    """Fed one boot's events in order, it keeps the `limit` longest gaps, or one request's.

    Memory follows the open requests, not the events.
    """

    def __init__(self, limit: int = 20, request_id: str | None = None, boot_id: str = "") -> None:
        self._limit = limit
        self._request_id = request_id
        self._boot_id = boot_id
        self._worst: list[tuple[float, int, TokenGap]] = []
        self._order = count(0, -1)  # of equal gaps, the earlier stays
        self._last_steps: dict[int, StepEvent] = {}
        self._decoding: dict[str, int] = {}  # each request's replica
        self._retracted: dict[str, _Retracted] = {}

    def feed(self, events: Iterable[object]) -> None:
        for event in events:
            if type(event) is StepEvent:
                self._step(event)
            elif type(event) is RequestEvent and self._request_id in (None, event.request_id):
                self._turn(event)

    def worst(self) -> list[TokenGap]:
        """The longest first."""
        return [stall for *_, stall in sorted(self._worst, reverse=True)]

    def forget_before(self, moment: float) -> None:
        """Drop the gaps that ended earlier, so that a live list shows the recent ones."""
        self._worst = sorted(entry for entry in self._worst if entry[2].time >= moment)

    def _turn(self, event: RequestEvent) -> None:
        name = event.request_id
        if event.phase == "first_token":
            self._decoding[name] = event.replica
        elif event.phase == "end":
            self._decoding.pop(name, None)
            self._retracted.pop(name, None)
        elif event.phase == "admission" and name in self._retracted:
            self._retracted[name].seated_from_step = event.step
        elif event.phase == "retraction" and event.output_tokens:
            self._decoding.pop(name, None)
            last = self._last_steps.get(event.replica)
            away = _Retracted(
                last.time if last else event.time, event.prompt_tokens + event.output_tokens
            )
            self._retracted.setdefault(name, away).seated_from_step = None

    def _step(self, step: StepEvent) -> None:
        gap_ms = token_gap_ms(self._last_steps.get(step.replica), step)
        self._last_steps[step.replica] = step
        if gap_ms is None:
            # Nobody decodes here, so a request still listed ended among events that were lost.
            self._decoding = {name: at for name, at in self._decoding.items() if at != step.replica}
        elif self._counts(gap_ms):
            delayed = [name for name, at in self._decoding.items() if at == step.replica]
            if delayed or self._request_id is None:
                self._keep(step, gap_ms, _cause(step, gap_ms), delayed)
        if self._retracted:
            self._resume(step)

    def _resume(self, step: StepEvent) -> None:
        for prompt in step.prefills:
            away = self._retracted.get(prompt.request_id)
            if away is None or prompt.start + prompt.tokens < away.tokens:
                continue
            if away.seated_from_step is None or step.step < away.seated_from_step:
                continue  # it was in flight at another retraction, and its token was dropped
            del self._retracted[prompt.request_id]
            self._decoding[prompt.request_id] = step.replica
            gap_ms = (step.time - away.last_token_at) * 1000
            if self._counts(gap_ms):
                self._keep(step, gap_ms, "retraction", [prompt.request_id])

    def _counts(self, gap_ms: float) -> bool:
        return len(self._worst) < self._limit or gap_ms > self._worst[0][0]

    def _keep(self, step: StepEvent, gap_ms: float, cause: Cause, delayed: list[str]) -> None:
        stall = TokenGap(
            gap_ms=gap_ms,
            cause=cause,
            boot_id=self._boot_id,
            seq=step.seq,
            replica=step.replica,
            step=step.step,
            time=step.time,
            step_ms=step.duration_ms,
            prefill_tokens=step.prefill_tokens,
            prompts=step.prefills,
            delayed_count=1 if cause == "retraction" else step.decode_reqs,
            delayed=delayed,
            prefill_budget=step.prefill_budget,
            reason=step.reason,
            policy_version=step.policy_version,
        )
        push = heapq.heappush if len(self._worst) < self._limit else heapq.heapreplace
        push(self._worst, (gap_ms, next(self._order), stall))


def _cause(step: StepEvent, gap_ms: float) -> Cause:
    if gap_ms > 2 * step.duration_ms:
        return "between_steps"
    return "prompt" if step.prefill_tokens else "decode"
