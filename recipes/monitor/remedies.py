"""The one source of remedies, for alerts, the console and `stepdeck findings`.

Each is checked against the user's limits and the engine's measured step costs. That is arithmetic
on the cost curve, cheap enough for an alert; a replay or a switchback tests it on the traffic.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, floor, inf
from typing import Any, NamedTuple

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import PACING_OFF, spell_assignments
from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.prompt_cost import MOST_SLOWDOWN, PromptCost
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.work import StepWork
from engine_bridge.support.display import counted, milliseconds, number
from engine_bridge.telemetry.limits import Limit
from engine_bridge.telemetry.percentiles import percentile
from recipes.results.figures import limit_words

SMALLEST_CHUNK = 64
# `step_ms` as a share of a limit. On an H100, steps of 30 ms gave an ITL p99 of 35 and a max of 44.
_AIM, _AIM_FOR_A_MAXIMUM = 0.8, 2 / 3
_FIT_ERROR = 1.1
# With no limit to meet, a remedy must be a clear gain at a fair price.
_USUAL_GAPS_A_STEP = 3
_FAIR_SLOWDOWN = 2
_CLEARLY_SHORTER = 0.7
_CLEARLY_FASTER = 1.1
_A_PAUSE = 2  # a step this many times its cost was held up by something other than its work
# `step_ms` ran such a step only to time it.
_FOR_TIMING = (Reason.TRYING_SIZE, Reason.NOT_TIMED)

Change = dict[str, Any]


class Remedy(NamedTuple):
    change: Change  # empty if none would do
    note: str = ""  # its price, or else why there is none and what can be had


def gap_limit(limits: Collection[Limit]) -> Limit | None:
    """The tightest of the limits that shorter steps can meet. TPOT comes last: it is a mean, and
    may well be met with longer gaps."""
    of_gaps = [
        limit
        for limit in limits
        if limit.is_ceiling and limit.definition.family in ("itl", "tpot", "stall")
    ]
    return min(
        of_gaps, key=lambda each: (each.definition.family == "tpot", _aim_ms(each)), default=None
    )


def step_ms_of(policy: Mapping[str, Any]) -> float | None:
    """The step time that the policy asks for, if it names one."""
    step_ms = policy.get("step_ms")
    return step_ms if isinstance(step_ms, int | float) else None


def pacing_off(policy: Mapping[str, Any]) -> Change:
    """The change that would turn pacing off; empty if it is off."""
    return {key: off for key, off in PACING_OFF.items() if policy.get(key, off) != off}


def fair_shares(policy: Mapping[str, Any], why_fixed: Mapping[str, str]) -> Remedy:
    """The remedy for a tenant that floods the queue. It changes only the order of prompts."""
    if "fair_share" not in policy:
        return Remedy({}, "This server's stepdeck has no fair_share; a newer one has")
    if cause := why_fixed.get("fair_share"):
        return Remedy({}, f"fair_share would help, but is fixed: {cause}")
    return Remedy(
        {"fair_share": True},
        "Fair shares would let the others pass, and the flood wait a little longer",
    )


def smaller_chunk(policy: Mapping[str, Any], tokens: int | None) -> Change:
    """A quarter of the chunk, if that would cut a step of `tokens`. Whatever steps cost, it makes
    a prompt at most four times slower."""
    chunk = policy.get("chunk")
    if not (chunk and tokens):
        return {}
    smaller = max(ceil(chunk / 4), SMALLEST_CHUNK)
    return {"chunk": smaller} if smaller < min(chunk, tokens) else {}


@dataclass(frozen=True)
class Adviser:
    """Chooses and checks remedies for one replica, by its costs and its recent traffic."""

    curve: StepCurve
    policy: Mapping[str, Any]
    limits: Collection[Limit]
    decodes: StepWork  # that prompts run beside
    prompts: Sequence[int]  # the recent ones' uncached lengths, in rising order; at least one
    depth: int = 0  # that a prompt reached, with its cached tokens
    prompt_tokens_per_s: float = 0.0
    usual_gap_ms: float = 0.0
    long_stall_ms: float = inf  # a high percentile of the recent stalls, if there were enough
    ttft_ms: Mapping[Limit, float] = field(default_factory=dict)  # now, for each limit on TTFT

    def for_stall(self, stall: StepEvent | None) -> Remedy:
        """The remedy for prompts that hold decodes up. `stall` is the worst such step under this
        policy, if one has ended."""
        if stall and stall.reason in _FOR_TIMING:
            return Remedy({})
        limit = gap_limit(self.limits)
        if stall and (why := self._only_a_pause(stall, limit)):
            return Remedy({}, why)
        if limit:
            return self._to_meet(limit, stall)
        return self._to_shorten(stall) if stall else Remedy({})

    def checked(self, change: Change) -> Remedy:
        """The change, unless its longer steps would break a limit or gain nothing."""
        changed = {**self.policy, **change}
        if change.get("chunk", 0) > self._chunk and not self._is_faster(change["chunk"]):
            return Remedy({})
        if limit := gap_limit(self.limits):
            more_slots = changed.get("max_num_seqs", 1) / self.policy.get("max_num_seqs", 1)
            longest_ms = self._longest_step_ms(changed, more_slots)
            if longest_ms > max(limit.value, self._longest_step_ms(self.policy, 1)):
                return Remedy(
                    {},
                    f"With {spell_assignments(change)}, steps would take about "
                    f"{milliseconds(longest_ms)}, too long for {limit_words(limit)}",
                )
        return Remedy(change)

    def beyond_reach(self, limit: Limit) -> str:
        """Why no policy can meet this limit on TTFT; empty if one may."""
        tokens = self.prompt_at(limit)
        alone = PromptCost(self.curve, StepWork(0, 0), tokens)
        if (least_ms := alone.step_ms(0, tokens)) <= _FIT_ERROR * limit.value:
            return ""
        return (
            f"No policy meets {limit_words(limit)}: a prompt of {tokens:,} tokens takes about "
            f"{milliseconds(least_ms)} with the engine to itself"
        )

    def prompt_at(self, limit: Limit) -> int:
        """The length of prompt that sets this percentile of TTFT, if none has to queue."""
        return max(1, round(percentile(self.prompts, limit.definition.quantile or 1)))

    def pacing_breaks(self, limit: Limit) -> bool:
        """Whether this limit on TTFT would be met but for the time that `step_ms` adds."""
        tokens, step_ms = self.prompt_at(limit), step_ms_of(self.policy)
        added_ms = self._prefill_ms(tokens, step_ms) - self._prefill_ms(tokens, None)
        return self.ttft_ms.get(limit, inf) - added_ms <= limit.value

    def _only_a_pause(self, stall: StepEvent, limit: Limit | None) -> str:
        """Says so, if the stall's work does not explain it and no prompt's work is too long."""
        cost_ms = self.curve.step_ms(StepWork.of_event(stall))
        too_long_ms = limit.value if limit else stall.duration_ms / _A_PAUSE
        if stall.duration_ms <= _A_PAUSE * cost_ms:
            return ""
        if max(self._longest_step_ms(self.policy, 1), self.long_stall_ms) > too_long_ms:
            return ""
        return (
            f"No policy would have helped: such a step usually takes {milliseconds(cost_ms)}, so "
            "the host or the device paused in this one"
        )

    def _to_meet(self, limit: Limit, stall: StepEvent | None) -> Remedy:
        step_ms, in_force = floor(_aim_ms(limit)), step_ms_of(self.policy)
        least_ms = self._shortest_ms(MOST_SLOWDOWN)
        if stall and stall.duration_ms <= limit.value:
            return Remedy({})
        if stall and stall.reason == Reason.NO_TIME_LEFT:  # the pacer has tried
            least_ms = max(least_ms, stall.duration_ms / _FIT_ERROR)
        elif stall and in_force and in_force <= step_ms:  # steps run over by more than is usual
            step_ms = floor(in_force * limit.value / stall.duration_ms / _FIT_ERROR)
        if _FIT_ERROR * least_ms >= limit.value:
            return Remedy({}, self._what_can_be_had(limit, _FIT_ERROR * least_ms))
        step_ms = max(step_ms, ceil(least_ms))
        if "step_ms" not in self.policy or (in_force and in_force <= step_ms):
            return Remedy({})
        return self._priced(step_ms)

    def _what_can_be_had(self, limit: Limit, least_ms: float) -> str:
        decodes, decodes_ms = counted(self.decodes.decodes, "decode"), self._cost.decodes_ms
        cannot = f"No policy keeps token gaps under {milliseconds(limit.value)} at this load"
        if limit.definition.family == "tpot":
            cannot = f"Pacing can promise a TPOT only by keeping every gap under it. {cannot}"
        had = f"about {ceil(least_ms):,} ms can be had, with step_ms={ceil(least_ms)}"
        if decodes_ms >= limit.value:
            return f"{cannot}: a step of {decodes} alone takes {milliseconds(decodes_ms)}; {had}"
        return f"{cannot} without starving prompts; beside {decodes}, {had}"

    def _to_shorten(self, stall: StepEvent) -> Remedy:
        if stall.reason == Reason.NO_TIME_LEFT:
            return Remedy({})
        worth_ms = _CLEARLY_SHORTER * stall.duration_ms
        # paced helps only a prompt of several chunks, and only while nothing waits behind it.
        alone = self._fills_a_chunk(stall) and not (stall.waiting or pacing_off(self.policy))
        if alone and self._shortest_ms(self._stretch) <= worth_ms:
            return self._within_ttft({"decode_priority": "paced"}, self._paced_delay_ms)
        if "step_ms" not in self.policy:
            return Remedy(smaller_chunk(self.policy, stall.prefill_tokens))
        usual_ms = self.usual_gap_ms or self._cost.decodes_ms
        step_ms = _round_up(max(_USUAL_GAPS_A_STEP * usual_ms, self._shortest_ms(_FAIR_SLOWDOWN)))
        if step_ms > min(worth_ms, _CLEARLY_SHORTER * (step_ms_of(self.policy) or inf)):
            return Remedy({}, "Steps that are clearly shorter would cost prompts too much")
        return self._priced(step_ms)

    def _priced(self, step_ms: int) -> Remedy:
        """`step_ms` with what it costs prompts, unless that breaks a limit on TTFT."""
        longest, in_force = self.prompts[-1], step_ms_of(self.policy)
        served = 1000 * sum(self.prompts) / self._all_prompts_ms(step_ms)
        spare = 1 - self.prompt_tokens_per_s / served  # of the time; a delay compounds in a queue
        behind = spare <= 0
        remedy = self._within_ttft(
            {"step_ms": step_ms},
            lambda tokens: inf if behind else self._added_ms(tokens, step_ms) / spare,
        )
        if not remedy.change:
            return remedy
        before_ms, added_ms = self._prefill_ms(longest, in_force), self._added_ms(longest, step_ms)
        slower = f"about {1 + added_ms / before_ms:.1f} times as long"
        if before_ms + added_ms < _FIT_ERROR * before_ms:
            slower = "hardly longer"
        price = f"a prompt of {longest:,} tokens takes {slower} to compute"
        if behind:
            price = (
                f"prompts get about {number(served)} of the {number(self.prompt_tokens_per_s)} "
                "tokens a second that they have now, and may queue"
            )
        return Remedy(remedy.change, f"In steps of {step_ms:,} ms, {price}")

    def _within_ttft(self, change: Change, delay_ms: Callable[[int], float]) -> Remedy:
        """The change, unless its delay to a prompt of each length breaks a limit on TTFT."""
        for limit, now_ms in self.ttft_ms.items():
            added_ms = delay_ms(self.prompt_at(limit))
            if added_ms > 0 and now_ms + added_ms > limit.value:
                effect = "let the queue grow without end"
                if added_ms < inf:
                    label = limit.definition.label
                    effect = f"raise {label} to about {milliseconds(now_ms + added_ms)}"
                return Remedy(
                    {},
                    f"No policy both ends these stalls and keeps {limit_words(limit)}: "
                    f"{spell_assignments(change)} would end them, but {effect}",
                )
        return Remedy(change)

    @property
    def _chunk(self) -> int:
        return int(self.policy.get("chunk") or self.prompts[-1])

    @property
    def _whole(self) -> int:
        """A whole chunk, or the largest step that was timed if that is less."""
        return min(self._chunk, self.curve.seen.prefill_tokens) if self.curve.seen else self._chunk

    @property
    def _cost(self) -> PromptCost:
        return PromptCost(self.curve, self.decodes, self._chunk)

    def _shortest_ms(self, slowdown: float) -> float:
        """The shortest step time at which the longest prompt takes at most `slowdown` times as
        long, at both of its ends."""
        cost, chunk = self._cost, self._whole
        return max(
            cost.step_ms(start, cost.fewest_at_rate(rate, 0, start, chunk))
            for start in (0, max(self.depth, self.prompts[-1] - SMALLEST_CHUNK))
            for rate in [cost.whole_chunk_rate(start, chunk) / slowdown]
        )

    def _prefill_ms(self, tokens: int, step_ms: float | None) -> float:
        """A prompt's time beside the decodes, in steps of `step_ms` or else in whole chunks."""
        cost, depth, count = self._cost, tokens // 2, min(self._whole, tokens)
        if step_ms:
            rate = cost.whole_chunk_rate(depth, self._whole) / MOST_SLOWDOWN
            fewest = cost.fewest_at_rate(rate, 0, depth, self._whole)
            count = min(count, max(cost.most_in(step_ms, depth, count), fewest))
        return tokens / count * cost.ms_at_depth(depth, count)

    def _added_ms(self, tokens: int, step_ms: float) -> float:
        return self._prefill_ms(tokens, step_ms) - self._prefill_ms(tokens, step_ms_of(self.policy))

    def _paced_delay_ms(self, tokens: int) -> float:
        return (self._stretch - 1) * self._prefill_ms(tokens, None)

    @property
    def _stretch(self) -> float:
        return float(self.policy.get("stretch", 1))

    def _all_prompts_ms(self, step_ms: float) -> float:
        """The time of the recent prompts, packed into full steps at their mean depth."""
        total = sum(self.prompts)
        typical = max(round(sum(tokens * tokens for tokens in self.prompts) / total), self._whole)
        return total * self._prefill_ms(typical, step_ms) / typical

    def _longest_step_ms(self, policy: Mapping[str, Any], more_slots: float) -> float:
        decodes = self.decodes
        work = StepWork(round(decodes.decodes * more_slots), decodes.decode_context * more_slots)
        cost, chunk = PromptCost(self.curve, work, self._chunk), policy.get("chunk") or self._chunk
        if step_ms := step_ms_of(policy):
            return max(step_ms, cost.step_ms(0, 1))
        tokens = min(chunk, sum(self.prompts) if policy != self.policy else self._whole)
        return cost.step_ms(max(0, self.prompts[-1] - tokens), tokens)

    def _is_faster(self, chunk: int) -> bool:
        """Whether a larger chunk would compute prompts faster. Under pacing it is not reached."""
        now, then = (self._cost.whole_chunk_rate(0, size) for size in (self._chunk, chunk))
        return then >= _CLEARLY_FASTER * now and not pacing_off(self.policy)

    def _fills_a_chunk(self, step: StepEvent) -> bool:
        """Whether the step prefills one full chunk of a longer prompt.

        Over half a chunk counts, since vLLM charges decodes to the token budget and may cut a
        prompt at a KV block boundary.
        """
        chunk = self._chunk
        return step.prefill_reqs == 1 and self.prompts[-1] > chunk < 2 * step.prefill_tokens


def _aim_ms(limit: Limit) -> float:
    return limit.value * (_AIM_FOR_A_MAXIMUM if limit.definition.quantile == 1 else _AIM)


def _round_up(ms: float) -> int:
    """A round figure, so that the remedy does not change with every fit."""
    unit = 10 if ms <= 100 else 50
    return unit * ceil(ms / unit)
