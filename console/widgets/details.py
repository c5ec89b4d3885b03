"""The engine in words and figures: why steps got their budgets, memory, replicas and GPUs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from console.widgets.timeline import MARK_GLYPHS
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.reasons import meaning
from engine_bridge.protocol.status import StepInProgress
from engine_bridge.support.display import byte_size, milliseconds, number, rough_time, whole_percent
from recipes.monitor.findings import step_load
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S, Frame
from recipes.reports.document import FIGURE_COLOURS, STATE_COLOURS
from recipes.reports.render.lines import Line, progress_bar, sized, wrapped

_MARKS_SHOWN = 6
_REASONS_SHOWN = 3
_REQUESTS_SHOWN = 12

Clock = Callable[[float], str]


def step_in_focus(frame: Frame) -> StepEvent | None:
    """The longest step under the cursor, or else in view."""
    columns = frame.columns if frame.cursor is None else [frame.columns[frame.cursor]]
    steps = [column.longest for column in columns if column and column.longest]
    return max(steps, key=lambda step: step.duration_ms, default=None)


def step_pieces(step: StepEvent, state: State) -> list[Line]:
    """What a step carried and why, with the most telling part first."""
    carried = step_load(step)
    if step.draft_tokens:
        carried.append(f"{step.accepted_tokens}/{step.draft_tokens} drafts kept")
    pieces: list[Line] = [
        [(f"{milliseconds(step.duration_ms)} {step.step_class}", f"bold {step.step_class}")],
        [" + ".join(carried)],
    ]
    if step.reason:
        pieces.append(
            [f"budget {step.prefill_budget:,} ", (step.reason.replace("_", " "), "accent")]
        )
    if len(state.replicas) > 1:
        pieces.append([(f"replica {step.replica}", "muted")])
    if step.prefills:
        requests = [(state.requests.find(s.request_id), s.request_id) for s in step.prefills[:3]]
        names = [request.name if request else request_id for request, request_id in requests]
        pieces.append(
            [("from " + ", ".join(names) + (", …" if step.prefill_reqs > 3 else ""), "prefill")]
        )
    return [*pieces, [(meaning(step.reason), "muted")]] if step.reason else pieces


def running_pieces(step: StepInProgress, state: State) -> list[Line]:
    kind = step.step_class
    pieces: list[Line] = [
        [(f"{kind}, {milliseconds(step.elapsed_ms)} so far", f"bold {kind}")],
        [" + ".join(step_load(step))],
    ]
    return pieces + ([[(f"replica {step.replica}", "muted")]] if len(state.replicas) > 1 else [])


def details(frame: Frame, width: int, clock: Clock) -> list[Line]:
    # These figures are not kept over time, so they do not follow the cursor.
    now = " · now" if frame.cursor is not None else ""
    sections = {
        f"Replicas{now}": _replicas(frame),
        f"Why prompts got their budget · {rough_time(LATENCY_WINDOW_S)}": _reasons(frame, width),
        f"KV pool by group{now}": _groups(frame, width),
        f"Drafts · {rough_time(LATENCY_WINDOW_S)}": _drafts(frame),
        f"GPU{now if frame.state.is_live else ' · at the start'}": _gpus(frame.state, width),
        "Changes": _marks(frame.state, width, clock),
        "Engine": _engine(frame.state, width),
        "Requests now": _requests(frame, width),  # last, since its length changes
    }
    lines: list[Line] = []
    for title, section in sections.items():
        if rows := list(section):
            lines += [[(title, "bold")], *rows, ()]
    return lines


def _replicas(frame: Frame) -> Iterator[Line]:
    state = frame.state
    if len(state.replicas) < 2:
        return
    yield [(f"  {'':6}{'tok/s':>7}{'slots':>9}{'wait':>6}{'KV':>6}{'ITL p99':>10}", "muted")]
    for index in (*range(len(state.replicas)), None):
        name = "▸ " if index == frame.view.replica else "  "
        name += ("total" if index is None else str(index)).ljust(6)
        if index is not None and (error := state.replicas[index].error):
            yield [name, (f" ✗ DOWN: {error}", "failure")]
            continue
        own, occupancy = Frame(state, replace(frame.view, replica=index)), state.occupancy(index)
        rate, gap = own.rates[0], own.lately.itl.percentile(0.99)
        slots = f"{number(occupancy.running)}/{number(state.slots(frame.moment, index))}"
        figures = f"{number(rate):>7}{slots:>9}{number(occupancy.waiting):>6}"
        figures += f"{whole_percent(occupancy.kv_use):>6}{milliseconds(gap):>10}"
        yield [(name + figures, "bold" if index is None else "")]


def _reasons(frame: Frame, width: int) -> Iterator[Line]:
    if frame.state.sampled or not frame.state.reports("contended"):
        return
    times, whole = frame.lately.reason_ms, frame.lately.sums.contended_ms
    if not whole:
        yield [("No prompt has competed with a decode.", "muted")]
        return
    for reason in sorted(times, key=times.__getitem__, reverse=True)[:_REASONS_SHOWN]:
        part = (f"{whole_percent(times[reason] / whole):>5} ", "bold")
        yield from wrapped([part, meaning(reason) or "not reported"], width, 6)


def _groups(frame: Frame, width: int) -> Iterator[Line]:
    state, index = frame.state, frame.view.replica
    if state.status is None or not state.reports("kv_group_blocks"):
        return
    replicas = state.replicas if index is None else state.replicas[index : index + 1]
    total = sum(replica.total_blocks for replica in replicas)
    used = [
        sum(blocks)
        for blocks in zip(*(r.group_blocks for r in replicas if r.group_blocks), strict=False)
    ]
    for place, group in enumerate(state.status.kv_groups):
        blocks = used[place] if place < len(used) else 0
        name, count = f"{group.kind} ×{group.layers}".ljust(14), f" {blocks:,}/{total:,} blocks"
        room = min(width - len(name) - len(f" {total:,}/{total:,} blocks"), 40)
        yield [name, *progress_bar(blocks / (total or 1), room, FIGURE_COLOURS["other"]), count]
    waste = sum(group.padding_bytes for group in state.status.kv_groups)
    preemptions = number(state.measured("retracted", frame.lately.sums.retractions))
    text = f"{rough_time(LATENCY_WINDOW_S)}: {whole_percent(frame.cache_hit_rate)} cache hits, "
    text += f"{preemptions} preempted." + (f" Padding wastes {byte_size(waste)}." if waste else "")
    yield from wrapped([(text, "muted")], width)


def _drafts(frame: Frame) -> Iterator[Line]:
    if tokens := (sums := frame.lately.sums).tokens_per_decode:
        kept = f"{whole_percent(sums.acceptance_rate)} of {round(sums.draft_tokens):,} kept"
        yield [(kept, "accent"), f", so {tokens:.2f} tokens a decode"]


def _gpus(state: State, width: int) -> Iterator[Line]:
    for gpu in state.status.gpus if state.status else ():
        memory = f" {byte_size(gpu.memory_used_bytes)}/{byte_size(gpu.memory_total_bytes)}"
        power = "-" if gpu.power_watts is None else f"{gpu.power_watts:.0f} W"
        yield [gpu.name, f"  {whole_percent(gpu.utilization)} busy  {power}"]
        held = gpu.memory_used_bytes / (gpu.memory_total_bytes or 1)
        yield ["memory ", *progress_bar(held, min(width - 28, 40), "ink"), memory]


def _requests(frame: Frame, width: int) -> Iterator[Line]:
    live = frame.state.requests.live.values()
    shown = [request for request in live if frame.view.replica in (None, request.replica)]
    for request in shown[:_REQUESTS_SHOWN]:
        done, whole, style = request.output_tokens, request.max_tokens, "decode"
        if request.state != "decode":
            done = request.cached_tokens + sum(chunk.tokens for chunk in request.chunks)
            whole, style = request.prompt_tokens, "prefill"
        name = sized(request.name, 16, keep_end=True)
        state = (f" {request.state:<9.9}", STATE_COLOURS.get(request.state, "muted"))
        progress = progress_bar(done / (whole or 1), min(width - 39, 40), style)
        yield [name, state, *progress, f" {number(min(done, whole))}/{number(whole)}"]
    if len(shown) > _REQUESTS_SHOWN:
        yield [(f"and {len(shown) - _REQUESTS_SHOWN:,} more", "muted")]


def _marks(state: State, width: int, clock: Clock) -> Iterator[Line]:
    for mark in list(state.marks)[: -_MARKS_SHOWN - 1 : -1]:
        when = (f"{clock(mark.time)} ", "muted")
        line: Line = [when, (MARK_GLYPHS[mark.kind], "accent"), f" {mark.text}"]
        yield from wrapped(line, width, len(when[0]) + 2)


def _engine(state: State, width: int) -> Iterator[Line]:
    if (status := state.status) is None:
        return
    pool = f"{number(status.kv_total_blocks * status.kv_block_tokens)} tokens"
    if status.kv_block_bytes and not status.simulated:
        pool += f", {byte_size(status.kv_total_blocks * status.kv_block_bytes)}"
    facts = {
        "model": status.model,
        "runs on": "a cost model: figures are simulated" if status.simulated else status.runs_on,
        "context": f"{status.max_model_len:,} tokens",
        "KV pool": pool,
        "address": state.boot.url if state.boot else None,
    }
    for name, fact in facts.items():
        if fact:
            yield from wrapped([(name.ljust(9), "muted"), fact], width, 9)
    for notice in status.notices:
        yield from wrapped([(f"! {notice}", "pressure")], width, 2)
