"""The longest token gaps and what filled each, from events alone, whether live or stored."""

import heapq
from collections.abc import Callable, Iterable
from itertools import count
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine_bridge.protocol.events import PrefillSpan, RequestEvent, StepEvent
from engine_bridge.support.display import milliseconds
from engine_bridge.telemetry.lives import RequestLives
from engine_bridge.telemetry.steps import mask_bound

Cause = Literal["prompt", "retraction", "between_steps", "grammar", "decode"]
_NOTABLE_SHARE = 0.1


class TokenGap(Struct, kw_only=True):
    """A wait for a token. `seq`, `step` and `time` are of the step that ended the wait, and the
    prompts and budget of the step whose work filled it."""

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
    delayed: list[str]  # the delayed requests whose earlier events are known
    prefill_budget: int
    reason: str  # why the step got that budget
    policy_version: int
    # What `prompts` and `delayed` are called: the client's own name, where it gave one.
    prompt_names: list[str]
    delayed_names: list[str]
    mask_ms: float | None = None
    slowest_mask_name: str | None = None
    passed_name: str | None = None  # an earlier prompt that these went ahead of
    # Where the launch of the next step filled the wait: its part of the wait, and that step.
    launch_ms: float | None = None
    launched_seq: int | None = None
    reusable_tokens: int = 0  # the part of `prefill_tokens` that the server had computed before

    @property
    def started_at(self) -> float:
        return self.time - self.gap_ms / 1000

    @property
    def by_size(self) -> list[tuple[PrefillSpan, str]]:
        """Each prompt with its name, the largest first."""
        named = zip(self.prompts, self.prompt_names, strict=True)
        return sorted(named, key=lambda pair: -pair[0].tokens)

    @property
    def filled_by(self) -> str:
        """The cause in plain words."""
        before_step = milliseconds(self.gap_ms - self.step_ms)
        if self.cause == "retraction":
            return f"a preemption: {before_step} waiting or recomputing"
        if self.cause == "between_steps":
            return f"{before_step} between steps"
        if self.cause == "grammar":
            return (
                f"{milliseconds(self.mask_ms)} of grammar masks, most for {self.slowest_mask_name}"
            )
        if self.cause == "decode":
            return "a decode-only step"
        names = self.prompt_names
        whose = names[0] if len(names) == 1 else f"{len(names)} prompts"
        tokens = f"{self.prefill_tokens:,} prompt tokens" + (f" of {whose}" if names else "")
        tokens += self.recomputation
        return f"launching {tokens}" if self.launch_ms else tokens

    @property
    def recomputation(self) -> str:
        """Words to follow a count of its prompt tokens, if a cache miss explains many of them."""
        if self.reusable_tokens <= _NOTABLE_SHARE * self.prefill_tokens:
            return ""
        return f", {self.reusable_tokens:,} of them a recomputed prefix"

    def count_reusable(self, reusable_tokens: Callable[[str], int | None]) -> None:
        """Set `reusable_tokens` from that of each request, by id."""
        self.reusable_tokens = sum(
            min(span.tokens, max(0, (reusable_tokens(span.request_id) or 0) - span.start))
            for span in self.prompts
        )


class LongestGaps:
    """Keeps the `limit` longest gaps of all requests, or of one, from a boot's events in order.

    Memory follows the open requests, not the events.
    """

    def __init__(self, limit: int = 20, request_id: str | None = None, boot_id: str = "") -> None:
        self._limit = limit
        self._request_id = request_id
        self._boot_id = boot_id
        self._worst: list[tuple[float, int, TokenGap]] = []
        self._order = count(0, -1)  # of equal gaps, the earlier stays
        self._lives = RequestLives()
        self._latest: dict[int, TokenGap] = {}  # by replica, the last kept gap of its decodes

    def feed(self, events: Iterable[object]) -> None:
        for event in events:
            if type(event) is StepEvent:
                self._step(event)
            elif type(event) is RequestEvent and self._request_id in (None, event.request_id):
                self._lives.on_event(event)

    def followed_by(self, step: StepEvent) -> None:
        """Take in a booked step only for what it says of the gap before it."""
        gap = self._latest.pop(step.replica, None)
        if not (gap and step.launch_ms and gap.step + 1 == step.step):
            return
        if gap.cause == "decode" or step.launch_ms > gap.gap_ms / 2:
            gap.cause, gap.launch_ms, gap.launched_seq = "prompt", step.launch_ms, step.seq
            gap.prefill_tokens, gap.prompts = step.prefill_tokens, step.prefills
            gap.prefill_budget, gap.reason = step.prefill_budget, step.reason
            gap.policy_version = step.policy_version
            gap.prompt_names = [self._name(span.request_id) for span in step.prefills]
            gap.passed_name = step.passed_id and self._name(step.passed_id)
            gap.count_reusable(self._reusable)

    def worst(self) -> list[TokenGap]:
        """The kept gaps, longest first."""
        return [gap for *_, gap in sorted(self._worst, reverse=True)]

    def forget_before(self, moment: float) -> None:
        """Drop the gaps that ended earlier, so that a live list shows the recent ones."""
        self._worst = sorted(entry for entry in self._worst if entry[2].time >= moment)

    def _step(self, step: StepEvent) -> None:
        lives = self._lives
        decoding = lives.decoding(step.replica) if step.running <= step.prefill_reqs else None
        before = lives.last_step(step.replica)
        waits = lives.on_step(step)
        gap_ms, resumed = waits.decodes_ms, waits.resumed
        self.followed_by(step)
        if (
            decoding and not step.decode_reqs
        ):  # only prompts run, so these ended among events that were lost
            lives.give_up(decoding, step.time)
        back = [request.id for request, _ in resumed]
        if gap_ms is not None and self._counts(gap_ms):
            delayed = [each.id for each in lives.decoding(step.replica) if each.id not in back]
            if delayed or self._request_id is None:
                self._keep(
                    _with_stalling_work(step, before), gap_ms, _cause(step, before, gap_ms), delayed
                )
        for request, away_ms in resumed:
            if self._counts(away_ms):
                self._keep(step, away_ms, "retraction", [request.id])

    def _name(self, request_id: str) -> str:
        life = self._lives.live.get(request_id)
        return life.name if life else request_id

    def _reusable(self, request_id: str) -> int | None:
        life = self._lives.live.get(request_id)
        return life.reusable_tokens if life else None

    def _counts(self, gap_ms: float) -> bool:
        return len(self._worst) < self._limit or gap_ms > self._worst[0][0]

    def _keep(self, step: StepEvent, gap_ms: float, cause: Cause, delayed: list[str]) -> None:
        gap = TokenGap(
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
            prompt_names=[self._name(span.request_id) for span in step.prefills],
            delayed_names=list(map(self._name, delayed)),
            mask_ms=step.mask_ms,
            slowest_mask_name=step.slowest_mask_id and self._name(step.slowest_mask_id),
            passed_name=step.passed_id and self._name(step.passed_id),
        )
        gap.count_reusable(self._reusable)
        if cause != "retraction":
            self._latest[step.replica] = gap
        push = heapq.heappush if len(self._worst) < self._limit else heapq.heapreplace
        push(self._worst, (gap_ms, next(self._order), gap))


def _with_stalling_work(step: StepEvent, before: StepEvent | None) -> StepEvent:
    """In a pipeline the wait also spans the step before, whose prompts may be what filled it."""
    if step.decode_wait_ms is None or not before or before.prefill_tokens <= step.prefill_tokens:
        return step
    work = ("duration_ms", "prefill_tokens", "prefills", "prefill_budget", "reason", "passed_id")
    return replace(step, **{name: getattr(before, name) for name in work})


def is_between_steps(step: StepEvent, gap_ms: float) -> bool:
    """Whether most of the token gap that this step ended went by before it began."""
    return step.decode_wait_ms is None and gap_ms > 2 * step.duration_ms


def _cause(step: StepEvent, before: StepEvent | None, gap_ms: float) -> Cause:
    if is_between_steps(step, gap_ms):
        return "between_steps"
    if mask_bound(step):
        return "grammar"
    return "prompt" if _with_stalling_work(step, before).prefill_tokens else "decode"
