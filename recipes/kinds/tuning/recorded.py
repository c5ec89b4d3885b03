"""Reads part of a recording as requests to replay, with the latencies that they really had."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.status import Status
from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.times import on_server
from engine_bridge.telemetry.lives import RequestLife, RequestLives
from engine_bridge.telemetry.window import Metrics
from recipes.kinds.cache import LOOK_BACK_S
from recipes.load.datasets.prefix_tree import PrefixTree
from recipes.load.schema import TraceCell
from recipes.load.workloads.calls import Call
from recipes.load.workloads.draws import Stream
from recipes.load.workloads.load import Load
from recipes.load.workloads.machines import Conversation
from recipes.load.workloads.prompts import Filler, RequestSpec
from recipes.load.workloads.recorded_prompts import Placed, RecordedPrompts
from recipes.runner.traits import changed_traits, engine_traits
from recipes.stored import StoredRun
from storage.db.records import Range
from storage.history import History
from storage.inspect.timed_ranges import TimedRange, timed_ranges

MOST_EVENTS = 1_000_000  # of a range, since a simulation holds as many in memory
LAST_EVENTS = 100_000  # of a whole recording, so that a first answer takes seconds
# Recorded latencies are the engine's own, without the transit to the client.
AS_THE_ENGINE_SEES = {"transit_ms": 0, "transit_stream_ms": 0}
_AFTER_DECODES_S = 1e-6  # a prompt that was under way at the start must find them running
_LOOK_AHEAD_S = 120  # a request that waits at the range's end has its prefix recorded at admission
_STEPS_OF_ALL_REPLICAS = 1000  # events
_HALVINGS = 12
_ALIKE = ("engine", "model", "device", "dtype", "max_model_len", "replicas", "KV pool tokens")


@dataclass(frozen=True)
class Recorded:
    status: Status  # of one of its servers, which are alike
    replicas: int  # of all servers together
    conversations: list[Conversation]  # in order of arrival, with prompts that share nothing yet
    partial: set[int]  # indices of requests whose TTFT is not wholly within the range
    prefixes: PrefixTree
    sent: dict[int, Placed]  # by index, the requests that were admitted within the range
    earlier: list[Placed]  # those before them, in order of their end
    metrics: Metrics
    notes: list[str]

    @cached_property
    def cached_tokens(self) -> dict[int, int]:
        return {place: self.prefixes.nodes[each.node].cached for place, each in self.sent.items()}

    @property
    def hit_rate(self) -> float | None:
        prompts = (self.conversations[place].turns[0].prompt_tokens or 0 for place in self.sent)
        return ratio(sum(self.cached_tokens.values()), sum(prompts))

    def load(self, cell: TraceCell, *, routed: bool = False) -> Load:
        """Each request goes to its recorded replica, or with `routed` to one chosen anew."""
        prompts = RecordedPrompts(self.prefixes if routed else self.prefixes.within_boots(), 0)
        conversations = []
        for place, each in enumerate(self.conversations):
            spec = replace(each.turns[0], replica=None) if routed else each.turns[0]
            if sent := self.sent.get(place):
                pieces = prompts.opening(sent.node, spec.prompt_tokens or 0)
                spec = replace(spec, pieces=tuple(pieces))
            conversations.append(Conversation((spec,), each.at_s))
        warm = prompts.warm(self.sent.values(), self.earlier) if self.prefixes.shares_any else []
        if routed:
            warm = [replace(spec, replica=None) for spec in warm]
        return Load(cell, 0, conversations, warm=warm)

    def leave_out_partial(self, calls: Iterable[Call]) -> None:
        """Of the simulated calls that stand for partial requests, only the token gaps count."""
        for call in calls:
            if call.conversation in self.partial and call.ending == "completed":
                call.ending = "cancelled"


class _Work(NamedTuple):
    """What a request had computed within a range."""

    at_s: float
    boot: Boot
    life: RequestLife
    output: int
    had_tokens: int  # of output, before the range
    computed: int | None  # prompt tokens, if only a part of the prompt lies in the range
    is_begun: bool  # it was admitted before the range
    is_partial: bool


def replayable(run: StoredRun) -> StoredRun:
    """The run or range, or its end if it is too long or a server was set up anew within it."""
    if not (ranges := [each for each in run.timed_ranges if run.boots[each.span.boot_id].status]):
        raise BadInput(
            f"{run.name} has no requests to replay; a recording has them only if traffic reached "
            "our engine, or a vLLM with the plug-in, while it was made"
        )
    start, end = run.unix_times
    since = _since_alike(run, ranges)
    spans, most = [each.span for each in ranges], MOST_EVENTS if run.is_period else LAST_EVENTS

    def fits(moment: float) -> bool:
        rest = timed_ranges(run.history, spans, moment, None)
        return sum(each.span.last_seq - each.span.first_seq for each in rest) <= most

    if not fits(too_early := since or start):
        since = end
        for _ in range(_HALVINGS):
            middle = (too_early + since) / 2
            too_early, since = (too_early, middle) if fits(middle) else (middle, since)
    if since is None:
        return run
    return StoredRun(run.history, on_server(f"{run.run_id}@{since:.6f}..{end:.6f}", run.server))


def _since_alike(run: StoredRun, ranges: list[TimedRange]) -> float | None:
    """From when all boots were set up as the last one, or None if they always were."""

    def traits(each: TimedRange) -> dict[str, object]:
        status = run.boots[each.span.boot_id].status
        assert status
        return {name: value for name, value in engine_traits(status).items() if name in _ALIKE}

    ordered = sorted(ranges, key=lambda each: each.unix_times[1])
    latest = {run.boots[each.span.boot_id].server: each for each in ordered}
    usual, since = traits(ordered[-1]), None
    for each in ordered:
        if difference := changed_traits(traits(each), usual):
            if latest[server := run.boots[each.span.boot_id].server] is each:
                raise BadInput(
                    f"a replay simulates servers that are alike, and from {server} to "
                    f"{run.boots[ordered[-1].span.boot_id].server}, {difference}: add --server NAME"
                )
            since = each.unix_times[1] + 1e-3
    return since


def run_within(run: StoredRun, span: Range) -> StoredRun:
    if not (times := run.history.events.time_span(span)):
        raise BadInput(f"{run.name} has no requests to replay: its last events were never stored")
    since, until = map((boot := run.boots[span.boot_id]).unix_time, times)
    server = boot.server if run.names_servers else None
    return StoredRun(run.history, on_server(f"{run.run_id}@{since:.6f}..{until:.6f}", server))


def read_recorded(run: StoredRun) -> Recorded:
    """The range's requests, each cut down to the work that it caused within the range."""
    ranges = [each for each in run.timed_ranges if run.boots[each.span.boot_id].status]
    works = sorted(
        (work for each in ranges for work in _works(run, each)), key=lambda work: work.at_s
    )
    status = run.boots[ranges[-1].span.boot_id].status
    assert status
    servers = sorted({boot.server for boot in run.boots.values() if boot.status})
    first_replicas = {name: n * len(status.replicas) for n, name in enumerate(servers)}
    start, end = run.unix_times
    whole = run.history.events.ranges(run.run_id, run.server)
    has_records = any(work.life.reusable_tokens is not None for work in works)
    since = start - (LOOK_BACK_S if has_records else 1)
    around = timed_ranges(run.history, whole, since, end + _LOOK_AHEAD_S)
    spans = [each.span for each in around if each.span.boot_id in run.boots]
    tree = run.prefixes(spans)
    conversations: list[Conversation] = []
    partial, sent = set(), {}
    for work in works:
        life, place = work.life, len(conversations)
        replica = first_replicas[work.boot.server] + life.replica
        if work.is_begun:
            length = work.computed or 1
        elif (number := tree.numbers.get((work.boot.boot_id, life.id))) is not None:
            node, sent[place] = tree.nodes[number], Placed(number, replica)
            length = min(node.prompt, node.cached + (work.computed or node.prompt))
        else:
            continue  # it was never admitted
        filler = Filler((0, Stream.BACKGROUND, place), length)
        most = max(work.output, life.max_tokens - work.had_tokens)
        spec = RequestSpec(
            (filler,),
            most,
            work.output,
            priority=life.priority,
            user=life.user,
            replica=replica,
        )
        conversations.append(Conversation((spec,), work.at_s))
        if work.is_partial:
            partial.add(place)
    if not conversations:
        raise BadInput(f"{run.name} has no requests to replay: the engine was idle")
    own = {each.node for each in sent.values()}
    earlier = [
        Placed(number, first_replicas[server] + each.replica)
        for number, each in sorted(enumerate(tree.admitted), key=lambda pair: pair[1].ended_at)
        if each.admitted_at <= start and number not in own and each.boot_id in run.boots
        if (server := run.boots[each.boot_id].server) in first_replicas
    ]
    notes = []
    if any(_lost_seqs(run, each.span) for each in ranges):
        notes.append("some events of this stretch were never stored, so requests may be missing")
    return Recorded(
        status=status,
        replicas=len(servers) * len(status.replicas),
        conversations=conversations,
        partial=partial,
        sent=sent,
        earlier=earlier,
        prefixes=tree,
        metrics=run.as_one_trial(profiled=False).metrics,
        notes=notes,
    )


def _lost_seqs(run: StoredRun, span: Range) -> list[int]:
    """Where each of the span's event gaps begins."""
    return [
        gap.first_seq
        for gap in run.history.events.event_gaps(run.run_id)
        if gap.boot_id == span.boot_id and span.first_seq <= gap.first_seq <= span.last_seq
    ]


def _works(run: StoredRun, timed: TimedRange) -> Iterator[_Work]:
    """Read from request events, and only the few steps that those leave open."""
    span, history, boot = timed.span, run.history, run.boots[timed.span.boot_id]
    lives = RequestLives(ended_kept=span.last_seq - span.first_seq + 1)
    steps_before: dict[int, int] = {}
    for step in _steps(history, span, span.first_seq, span.first_seq + _STEPS_OF_ALL_REPLICAS):
        steps_before.setdefault(step.replica, step.step)
    lives.catch_up(history.events.open_requests(span, span.first_seq - 1), steps_before)
    begun = {name: life.output_tokens for name, life in lives.live.items() if life.admitted}
    prefills = {name: [span.first_seq, span.last_seq] for name in begun if not begun[name]}
    first_seq = span.first_seq
    for last_seq in [*_lost_seqs(run, span), span.last_seq]:
        events = history.events.scan(Range(span.boot_id, first_seq, last_seq), kinds=[RequestEvent])
        requests = [event for event in events if isinstance(event, RequestEvent)]
        for event in requests:
            if event.phase == "admission":
                prefills.setdefault(event.request_id, [event.seq, span.last_seq])
            elif event.phase in ("first_token", "end") and (seqs := prefills.get(event.request_id)):
                seqs[1] = min(seqs[1], event.seq)
        last_steps = _steps(history, span, last_seq - _STEPS_OF_ALL_REPLICAS, last_seq)
        lives.catch_up(requests, {step.replica: step.step + 1 for step in last_steps})
        if last_seq < span.last_seq:
            lives.lose_track(0.0)
        first_seq = last_seq + 1
    found = [*lives.ended, *lives.live.values()]
    in_part = {life.id for life in found if life.id in begun or not life.output_tokens}
    computed = _computed(history, span, [seqs for n, seqs in prefills.items() if n in in_part])
    origin = run.unix_times[0]
    for life in found:
        had_tokens = begun.get(life.id, 0)
        output = life.output_tokens - had_tokens
        if life.outcome and not (computed[life.id] or output):
            continue
        at_s = max(_AFTER_DECODES_S, boot.unix_time(life.first_seen) - origin)
        yield _Work(
            at_s=0.0 if had_tokens else at_s,
            boot=boot,
            life=life,
            output=max(1, output),
            had_tokens=had_tokens,
            computed=computed[life.id] or None if life.id in in_part and not had_tokens else None,
            is_begun=life.id in begun,
            is_partial=life.ttft_ms is None or life.first_seen < timed.start,
        )


def _steps(history: History, span: Range, first_seq: int, last_seq: int) -> Iterator[StepEvent]:
    part = Range(span.boot_id, max(first_seq, span.first_seq), min(last_seq, span.last_seq))
    return history.events.steps([part])


def _computed(history: History, span: Range, stretches: list[list[int]]) -> Counter[str]:
    """Each request's prompt tokens in the steps between these pairs of seqs."""
    computed: Counter[str] = Counter()
    read_to = 0
    for first_seq, last_seq in sorted(stretches):
        # A step is stored after the first token that it gave.
        for step in _steps(
            history, span, max(first_seq, read_to + 1), last_seq + _STEPS_OF_ALL_REPLICAS
        ):
            computed.update({chunk.request_id: chunk.tokens for chunk in step.prefills})
            read_to = step.seq
    return computed
