"""The start-up profile: a few timed steps of different shapes, which also warm the executor up."""

from collections.abc import Iterator
from itertools import count, cycle, islice

from engine_bridge.scheduling.pacing.costs import MeasuredCosts
from engine_bridge.scheduling.pacing.prompt_cost import ARITHMETIC_BOUND_MS
from engine_bridge.step.executor import Executor, ExecutorInfo
from engine_bridge.step.plan import Plan, Span, decode_span
from engine_bridge.step.request import Request, Sampling
from engine_bridge.step.work import StepWork

_DECODES = 4
_SHORT = 16
_LONG = 128
_DEEP = 1024
_MOST_GROWTH, _MARGIN = 4, 1.25
_TOO_SLOW_TO_REPEAT_MS = 3000


def profile(executor: Executor, chunk: int) -> MeasuredCosts:
    """Time a few steps. Call only before the first request, as this overwrites the KV pool."""
    plans = _plans(executor.info)
    times = [_time(executor, plan) for plan in plans]
    if sum(times) < _TOO_SLOW_TO_REPEAT_MS:  # the first pass was cold
        times = [min(cold, _time(executor, plan)) for cold, plan in zip(times, plans, strict=True)]
    timed = list(zip(plans, times, strict=True))
    if plans:
        timed += _larger_steps(executor, chunk, fastest_ms=min(times), long_ms=times[-2])
    costs = MeasuredCosts()
    for plan, time in timed:
        costs.add(StepWork.of_plan(plan), time, profile=True)
    return costs


def _larger_steps(
    executor: Executor, chunk: int, fastest_ms: float, long_ms: float
) -> Iterator[tuple[Plan, float]]:
    """Time ever larger prefills, until one is a whole chunk or is compute-bound. On a GPU a step of
    _LONG tokens is on the flat part of the curve, and tells nothing of a whole chunk."""
    info = executor.info
    length = _longest_prompt(info, 2 * chunk)
    most, size, step_ms = min(info.max_chunk, chunk, length), _LONG, long_ms
    prompt = _in_slot(info, 0, length, count(1))

    def timed(start: int) -> tuple[Plan, float]:
        plan = Plan([Span(prompt, start, size, samples=False)])
        return plan, min(_time(executor, plan), _time(executor, plan))

    while size < most and (work_ms := step_ms - fastest_ms) < ARITHMETIC_BOUND_MS:
        growth = min(_MOST_GROWTH, _MARGIN * ARITHMETIC_BOUND_MS / max(work_ms, 1))
        size = min(most, round(size * growth))
        plan, step_ms = timed(0)
        yield plan, step_ms
    if size > _DEEP:  # a launch may have hidden what context cost in the small steps
        yield timed(min(size, length - size))


def _time(executor: Executor, plan: Plan) -> float:
    executor.forward(plan)
    executor.sample()
    return executor.collect().execute_ms


def _longest_prompt(info: ExecutorInfo, most: int) -> int:
    length = min(most, info.max_model_len)
    while length and info.layout.peak_blocks(length, length) > info.blocks:
        length //= 2
    return length


def _in_slot(info: ExecutorInfo, slot: int, tokens: int, blocks: Iterator[int]) -> Request:
    prompt = list(islice(cycle(range(info.vocab_size)), tokens))
    tables = info.layout.block_tables(tokens, blocks)
    return Request.in_slot(slot, prompt, tokens, Sampling(), tables)


def _plans(info: ExecutorInfo) -> list[Plan]:
    """As much of the profile as the engine's ceilings and pool can hold."""
    layout, blocks = info.layout, count(1)

    def need(tokens: int) -> int:
        return layout.peak_blocks(tokens, tokens)

    def in_slot(slot: int, tokens: int) -> Request:
        return _in_slot(info, slot, tokens, blocks)

    length = _longest_prompt(info, _DEEP + _LONG)
    if length < 2:
        return []
    plans = []
    # Batches of two sizes give a decode's cost, and a batch at depth that of its context.
    for tokens in (2, length):
        blocks = count(1)
        most = min(_DECODES, info.max_seats, info.max_chunk, info.blocks // need(tokens))
        requests = [in_slot(slot, tokens) for slot in range(most)]
        plans.append(Plan([Span(one, tokens - 2) for one in requests]))  # draws their first tokens
        for size in sorted({1, most}) if tokens == 2 else [most]:
            plans.append(Plan([Span(one, tokens - 1) for one in requests[:size]], size))

    if drafts := min(info.draft_tokens, length - 2):
        blocks = count(1)
        most = min(_DECODES, info.max_seats, info.max_chunk, info.blocks // need(drafts + 2))
        requests = [in_slot(slot, drafts + 2) for slot in range(most)]
        plans.append(Plan([Span(one, 0) for one in requests]))
        spans = [decode_span(one, 1, one.tokens[2:]) for one in requests]
        plans += [Plan(spans[:size], size) for size in sorted({1, most})]

    blocks = count(1)
    prompt = in_slot(0, length)
    small, large = (min(size, info.max_chunk, length) for size in (_SHORT, _LONG))
    for start, size in ((0, small), (0, large), (length - large, large)):
        plans.append(Plan([Span(prompt, start, size, samples=False)]))
    return plans
