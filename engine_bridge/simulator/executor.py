"""An executor that computes nothing and takes as long as its cost model says."""

from collections import deque
from collections.abc import Sequence

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.guesses import VOCAB_SIZE, ChanceGuesser, token_at
from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.layout import CacheGroup, CacheLayout
from engine_bridge.step.plan import Plan, Span, StepResult, kept_count
from engine_bridge.step.request import Guesser, Request, Token
from engine_bridge.step.work import StepWork
from engine_bridge.support.arithmetic import ceil_div
from engine_bridge.support.clocks import Clock

_LAYOUT = CacheLayout(page_tokens=16, block_bytes=0, groups=(CacheGroup("full", (0,), 0),))
_MAX_CHUNK = 131_072
_MAX_SEATS = 4096
# Made once, because a simulation yields tokens by the million.
_ONE_TOKEN = [(Token(token),) for token in range(VOCAB_SIZE)]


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
        if options.draft_tokens and cost.draft_acceptance is None:
            raise BadInput(
                "draft_tokens needs a cost model with draft_acceptance and draft_token_ms: add "
                "them to its file, or fit them to a run that had drafts with `stepdeck calibrate`"
            )
        self.speed_factor = speed_factor
        self.info = ExecutorInfo(
            model=f"simulated:{options.simulate}" if options.simulate else "simulated",
            device="simulated",
            dtype="none",
            kernels="simulated",
            simulated=True,
            vocab_size=VOCAB_SIZE,
            eos_tokens=frozenset(),
            max_model_len=options.max_model_len or cost.max_model_len,
            max_chunk=options.max_chunk or max(policy.chunk, _MAX_CHUNK),
            max_seats=options.max_seats or max(policy.max_num_seqs, _MAX_SEATS),
            draft_tokens=options.draft_tokens,
            layout=_LAYOUT,
            blocks=ceil_div(options.kv_tokens or cost.kv_tokens, _LAYOUT.page_tokens),
        )
        self._cost = cost
        self._clock = clock
        self._busy_until = 0.0
        self._in_flight: deque[tuple[float, StepResult]] = deque()

    def guesser(self, request: Request) -> Guesser:
        return ChanceGuesser(self._cost, request)

    def forward(self, plan: Plan) -> None:
        cost, factor = self._cost, self.speed_factor
        time = factor * cost.step_ms(StepWork.of_plan(plan))
        start = max(self._clock() + factor * cost.gap_ms / 1000, self._busy_until)
        self._busy_until = start + time / 1000
        self._newest = plan, time

    def sample(self) -> None:
        plan, time = self._newest
        decodes = plan.spans[: plan.decodes]
        tokens: list[Sequence[Token]]
        if plan.draft_tokens:
            tokens = list(map(_verified, decodes))
        else:  # `token_at`, without a call for each token
            tokens = [_ONE_TOKEN[(s.request.tokens[0] + s.start) % VOCAB_SIZE] for s in decodes]
        for span in plan.spans[plan.decodes :]:
            token = token_at(span.request, span.start + span.count)
            tokens.append(_ONE_TOKEN[token] if span.samples else ())
        self._in_flight.append((self._busy_until, StepResult(tokens, time)))

    def collect(self) -> StepResult:
        ends_at, result = self._in_flight.popleft()
        self._clock.wait_until(ends_at)
        return result


def _verified(span: Span) -> list[Token]:
    drawn = [token_at(span.request, span.start + 1 + row) for row in range(span.count)]
    return [_ONE_TOKEN[token][0] for token in drawn[: kept_count(drawn, span.drafts)]]
