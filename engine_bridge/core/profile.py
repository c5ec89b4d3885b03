"""The start-up profile: a few timed steps of different shapes, which also warm the executor up."""

from itertools import count

from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.step.plan import Plan, Span, decode_span
from engine_bridge.step.request import Request, Sampling
from engine_bridge.step.work import StepWork

_DECODES = 4
_SHORT = 16
_LONG = 128
_DEEP = 1024
_TOO_SLOW_TO_REPEAT_MS = 3000


def profile(executor: Executor) -> MeasuredCosts:
    """Call only before the first request: the profile writes over the KV pool."""
    plans = _plans(executor.info)
    times = [_time(executor, plan) for plan in plans]
    if sum(times) < _TOO_SLOW_TO_REPEAT_MS:  # the first pass was cold
        times = [min(cold, _time(executor, plan)) for cold, plan in zip(times, plans, strict=True)]
    costs = MeasuredCosts()
    for plan, time in zip(plans, times, strict=True):
        costs.add(StepWork.of_plan(plan), time, profile=True)
    return costs


def _time(executor: Executor, plan: Plan) -> float:
    executor.forward(plan)
    executor.sample()
    return executor.collect().execute_ms


def _plans(info: ExecutorInfo) -> list[Plan]:
    """As much of the profile as the engine's ceilings and pool can hold."""
    layout, blocks = info.layout, count(1)

    def need(tokens: int) -> int:
        return layout.peak_blocks(tokens, tokens)

    def seated(seat: int, tokens: int) -> Request:
        prompt = [i % info.vocab_size for i in range(tokens)]
        return Request.seated(seat, prompt, tokens, Sampling(), layout.block_tables(tokens, blocks))

    length = min(_DEEP + _LONG, info.max_model_len)
    while length and need(length) > info.blocks:
        length //= 2
    if length < 2:
        return []
    plans = []
    # Batches of two sizes give a decode's cost, and a batch at depth that of its context.
    for tokens in (2, length):
        blocks = count(1)
        most = min(_DECODES, info.max_seats, info.max_chunk, info.blocks // need(tokens))
        requests = [seated(seat, tokens) for seat in range(most)]
        plans.append(Plan([Span(one, tokens - 2) for one in requests]))  # draws their first tokens
        for size in sorted({1, most}) if tokens == 2 else [most]:
            plans.append(Plan([Span(one, tokens - 1) for one in requests[:size]], size))

    if drafts := min(info.draft_tokens, length - 2):
        blocks = count(1)
        most = min(_DECODES, info.max_seats, info.max_chunk, info.blocks // need(drafts + 2))
        requests = [seated(seat, drafts + 2) for seat in range(most)]
        plans.append(Plan([Span(one, 0) for one in requests]))
        spans = [decode_span(one, 1, one.tokens[2:]) for one in requests]
        plans += [Plan(spans[:size], size) for size in sorted({1, most})]

    blocks = count(1)
    prompt = seated(0, length)
    small, large = (min(size, info.max_chunk, length) for size in (_SHORT, _LONG))
    for start, size in ((0, small), (0, large), (length - large, large)):
        plans.append(Plan([Span(prompt, start, size, samples=False)]))
    return plans
