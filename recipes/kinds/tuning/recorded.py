"""Reads part of a recording as requests to replay, with the latencies that they really had."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.status import Status
from engine_bridge.support.times import on_server
from engine_bridge.telemetry.lives import RequestLife
from engine_bridge.telemetry.window import Metrics
from recipes.judge.slices import Slice, Slicer
from recipes.load.workloads.calls import Call
from recipes.load.workloads.draws import Stream
from recipes.load.workloads.machines import Conversation
from recipes.load.workloads.prompts import Filler, RequestSpec
from recipes.stored import StoredRun
from storage.db.records import Range

MOST_EVENTS = 100_000  # so that a replay takes seconds
# Recorded latencies are the engine's own, without the transit to the client.
AS_THE_ENGINE_SEES = {"transit_ms": 0, "transit_stream_ms": 0}
_AFTER_DECODES_S = 1e-6  # a prompt that was under way at the start must find them running


@dataclass(frozen=True)
class Recorded:
    status: Status  # of the engine, when the recording began
    conversations: list[Conversation]  # in order of arrival
    partial: set[int]  # indices of requests whose TTFT is not wholly within the range
    metrics: Metrics
    notes: list[str]

    def leave_out_partial(self, calls: Iterable[Call]) -> None:
        """Of the simulated calls that stand for partial requests, only the token gaps count."""
        for call in calls:
            if call.conversation in self.partial and call.ending == "completed":
                call.ending = "cancelled"


def replayable(run: StoredRun) -> StoredRun:
    """The run or range, or its end if it is too long or has several boots."""
    run.require_one_server("a replay")
    if not run.timed_ranges or not (boot := run.boots[run.timed_ranges[-1].span.boot_id]).status:
        raise BadInput(
            f"{run.name} has no requests to replay; a recording has them only if traffic reached "
            "our engine, or a vLLM with the plug-in, while it was made"
        )
    last = run.timed_ranges[-1]
    first_seq = max(last.span.first_seq, last.span.last_seq - MOST_EVENTS)
    if len(run.timed_ranges) == 1 and first_seq == last.span.first_seq:
        return run
    return run_within(run, Range(boot.boot_id, first_seq, last.span.last_seq))


def run_within(run: StoredRun, span: Range) -> StoredRun:
    if not (times := run.history.events.time_span(span)):
        raise BadInput(f"{run.name} has no requests to replay: its last events were never stored")
    since, until = map((boot := run.boots[span.boot_id]).unix_time, times)
    server = boot.server if run.names_servers else None
    return StoredRun(run.history, on_server(f"{run.run_id}@{since:.6f}..{until:.6f}", server))


def read_recorded(run: StoredRun) -> Recorded:
    """The range's requests, each cut down to the work that it caused within the range."""
    (span, start, *_), events = run.timed_ranges[-1], run.history.events
    status = run.boots[span.boot_id].status
    assert status
    slicer = Slicer(ended_kept=2 * MOST_EVENTS)
    slicer.slices.append(whole := Slice("recorded", 0, -math.inf, start, math.inf))
    steps_before: dict[int, int] = {}
    for step in events.read(span, limit=1000, kinds=[StepEvent]):
        assert isinstance(step, StepEvent)
        steps_before.setdefault(step.replica, step.step)
    slicer.lives.catch_up(events.open_requests(span, span.first_seq - 1), steps_before)
    had_tokens = {name: life.output_tokens for name, life in slicer.lives.live.items()}
    computed: Counter[str] = Counter()
    notes, seq = [], span.first_seq - 1
    for event in events.scan(span):
        if event.seq != seq + 1:
            slicer.lives.lose_track(event.time)
            notes = ["some events of this stretch were never stored, so requests may be missing"]
        seq = event.seq
        slicer.feed([event])
        if type(event) is StepEvent:
            for chunk in event.prefills:
                computed[chunk.request_id] += chunk.tokens
    lives = sorted(
        [*slicer.lives.ended, *slicer.lives.live.values()], key=lambda life: life.first_seen
    )
    conversations: list[Conversation] = []
    partial = set()
    for life in lives:
        if spec := _spec(life, len(conversations), computed[life.id], had_tokens.get(life.id, 0)):
            at_s = (
                0.0 if had_tokens.get(life.id) else max(_AFTER_DECODES_S, life.first_seen - start)
            )
            conversations.append(Conversation((spec,), at_s))
            if life.ttft_ms is None or life.first_seen < start:
                partial.add(len(conversations) - 1)
    if not conversations:
        raise BadInput(f"{run.name} has no requests to replay: the engine was idle")
    if cached := sum(life.cached_tokens for life in lives if life.id not in had_tokens):
        notes.append(f"{cached:,} prompt tokens came from the prefix cache, and are left out")
    return Recorded(status, conversations, partial, whole.trial("").metrics, notes)


def _spec(life: RequestLife, place: int, computed: int, had_tokens: int) -> RequestSpec | None:
    """The request to replay, or None if it left without causing any work."""
    output = life.output_tokens - had_tokens
    if life.outcome and not (computed or output):
        return None
    prompt = life.prompt_tokens - life.cached_tokens
    if computed or had_tokens:  # less, if it began before the range or was given up half way
        prompt = min(prompt, computed)
    output = max(1, output)
    filler = Filler((0, Stream.PROMPT, place), max(1, prompt))
    most = max(output, life.max_tokens - had_tokens)
    return RequestSpec((filler,), most, output, priority=life.priority)
