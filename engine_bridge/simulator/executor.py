"""An executor that computes nothing and takes as long as its cost model says."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from random import Random

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.scheduling.drafts import LONGEST_MATCH
from engine_bridge.simulator.cost import CostModel
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.guide import Masks
from engine_bridge.step.hashes import token_array
from engine_bridge.step.layout import CacheGroup, CacheLayout
from engine_bridge.step.pipeline import StepPipeline
from engine_bridge.step.plan import Plan, Span, StepResult, kept_count
from engine_bridge.step.request import DraftProposer, Guess, Request, Token
from engine_bridge.step.work import StepWork
from engine_bridge.support.clocks import Clock

VOCAB_SIZE = 32_000
_LAYOUT = CacheLayout(page_tokens=16, block_bytes=0, groups=(CacheGroup("full", (0,), 0),))
_CEILINGS = 131_072, 4096  # of the chunk and the batch slots
# Made once, because a simulation yields tokens by the million.
_ONE_TOKEN = [(Token(token),) for token in range(VOCAB_SIZE)]
_MOST_REPEATS = 4096
_IDS = token_array([*range(VOCAB_SIZE), *range(_MOST_REPEATS)])


def token_at(request: Request, position: int) -> int:
    return (request.tokens[0] + position - 1) % VOCAB_SIZE


def reply_to(prompt: Sequence[int], length: int) -> "array[int]":
    """The first `length` tokens that `token_at` gives after this prompt."""
    first = (prompt[0] + len(prompt) - 1) % VOCAB_SIZE
    reply = _IDS[first : min(VOCAB_SIZE, first + length)]
    while len(reply) < length:
        reply += _IDS[: min(VOCAB_SIZE, length - len(reply))]
    return reply


class ChanceGuesser:
    """Proposes draft tokens that are right as often as the cost model says."""

    def __init__(self, cost: CostModel, request: Request) -> None:
        self._share, self._acceptance = cost.draft_share, cost.draft_acceptance or 0.0
        self._request = request
        self._draw = Random(hash(tuple(request.tokens))).random

    def __call__(self, count: int) -> Guess | None:
        request, draw, first = self._request, self._draw, len(self._request.tokens)
        if draw() >= self._share:
            return None
        tokens = [
            token_at(request, position + (draw() >= self._acceptance))
            for position in range(first, first + count)
        ]
        return Guess(first, tokens, LONGEST_MATCH)


class SimulatedExecutor:
    """`speed_factor` multiplies every time. A token depends on its prompt and position alone."""

    def __init__(
        self,
        cost: CostModel,
        options: EngineOptions,
        policy: Policy,
        clock: Clock,
        speed_factor: float = 1.0,
    ) -> None:
        if (options.max_model_len or 0) > cost.max_model_len:
            raise BadInput(
                f"max_model_len {options.max_model_len} is more than the cost model's "
                f"{cost.max_model_len}; raise max_model_len in its file"
            )
        if options.draft_tokens and cost.draft_acceptance is None and cost.estimate:
            raise BadInput(
                "no config says how many drafts are kept, so draft_tokens on an estimated GPU "
                "needs draft_acceptance in a recipe's [cost]"
            )
        if options.draft_tokens and cost.draft_acceptance is None:
            raise BadInput(
                "draft_tokens needs a cost model with draft_acceptance and draft_token_ms: add "
                "them to its file, or fit them to a run that had drafts with `stepdeck calibrate`"
            )
        self.speed_factor = speed_factor
        self._pipeline = StepPipeline(cost.curve())
        self.info = _info(cost, options, policy)
        self._cost = cost
        self._has_gaps = bool(cost.gap_ms or cost.gap_context_ms)
        self._clock = clock
        self._plans: deque[Plan] = deque()  # in flight
        self._timings: deque[tuple[float, float]] = deque()  # when each ends, and its ms

    def guesser(self, request: Request) -> DraftProposer:
        return ChanceGuesser(self._cost, request)

    def forward(self, plan: Plan) -> None:
        work, now = StepWork.of_plan(plan), self._clock()
        if self._has_gaps:
            now += self.speed_factor * self._cost.host_ms(work) / 1000
        self._timings.append(self._pipeline.launch(work, now, self.speed_factor))
        self._plans.append(plan)

    def sample(self, masks: Masks | None = None) -> None:
        """Tokens depend on no earlier step, so `collect` can make them."""

    def collect(self) -> StepResult:
        plan, (ends_at, time) = self._plans.popleft(), self._timings.popleft()
        decodes = plan.spans[: plan.decodes]
        tokens: list[Sequence[Token]]
        if plan.draft_tokens:
            tokens = list(map(_verified, decodes))
        else:  # `token_at`, without a call for each token
            tokens = [_ONE_TOKEN[(s.request.tokens[0] + s.start) % VOCAB_SIZE] for s in decodes]
        for span in plan.spans[plan.decodes :]:
            token = token_at(span.request, span.start + span.count)
            tokens.append(_ONE_TOKEN[token] if span.samples else ())
        self._clock.wait_until(max(ends_at, self._pipeline.launched_at))
        return StepResult(tokens, time)

    def least_s(self, repeats: int) -> float:
        """A lower bound on the time of that many repeats: as contexts grow, steps only get
        longer."""
        return repeats * self._timings[0][1] / 1000

    def repeat(self, most: int, in_time: Callable[[float], bool]) -> list[tuple[float, float]]:
        work, timings, done = StepWork.of_plan(self._plans[-1]), self._timings, []
        factor, replay = self.speed_factor, self._pipeline.replay
        for time_ms in islice(self._pipeline.curve.decoding_ms(work), min(most, _MOST_REPEATS)):
            if not in_time(now := timings[0][0]):
                break
            done.append(timings.popleft())
            if self._has_gaps:
                now += factor * self._cost.host_ms(work) / 1000
            timings.append(replay(factor * time_ms, now))
        if done:
            self._clock.wait_until(done[-1][0])
        return done

    def tokens_ahead(self, plan: Plan, steps: int) -> list[Sequence[int]]:
        return [
            _IDS[(first := (span.request.tokens[0] + span.start) % VOCAB_SIZE) : first + steps]
            for span in plan.spans
        ]


def _info(cost: CostModel, options: EngineOptions, policy: Policy) -> ExecutorInfo:
    model = f"simulated:{options.simulate}" if options.simulate else "simulated"
    estimate = cost.estimate
    defaults = estimate.defaults if estimate else Policy()
    policy = policy.over(defaults) if estimate else policy
    layout = estimate.layout if estimate else _LAYOUT
    blocks = layout.pool_blocks(options.kv_tokens or cost.kv_tokens, policy.max_num_seqs)
    chunk, slots = (estimate.max_chunk, estimate.max_seats) if estimate else _CEILINGS
    return ExecutorInfo(
        model=estimate.model if estimate else model,
        device=estimate.device if estimate else "simulated",
        dtype="none",
        kernels="simulated",
        simulated=True,
        vocab_size=VOCAB_SIZE,
        eos_tokens=frozenset(),
        max_model_len=options.max_model_len or cost.max_model_len,
        max_chunk=options.max_chunk or max(policy.chunk, chunk),
        max_seats=options.max_seats or max(policy.max_num_seqs, slots),
        draft_tokens=options.draft_tokens,
        chunk_block_tokens=cost.chunk_block_tokens,
        layout=layout,
        blocks=estimate.blocks if estimate and not options.kv_tokens else blocks,
        notices=estimate.notices if estimate else (),
        defaults=defaults,
    )


def _verified(span: Span) -> list[Token]:
    drawn = [token_at(span.request, span.start + 1 + row) for row in range(span.count)]
    return [_ONE_TOKEN[token][0] for token in drawn[: kept_count(drawn, span.drafts)]]
