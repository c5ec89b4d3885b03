"""A run in the Trace Event format, which ui.perfetto.dev opens."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import msgspec

from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent, policy_changes
from engine_bridge.telemetry.lives import RequestLife, RequestLives
from storage.db.records import Range, StoredTrial
from storage.history import History
from storage.inspect.servers import is_of_fleet
from storage.inspect.timed_ranges import Part, spans_of, timed_ranges

Mark = dict[str, Any]

_TRIALS_TRACK = 0  # replica n has track n + 1
_STEP_COUNTERS = ("running", "waiting", "kv_used_blocks")
_SAMPLE_COUNTERS = [
    *("running", "waiting", "kv_usage", "prompt_tokens_per_s", "output_tokens_per_s"),
    *("requests_per_s", "cache_hit_rate", "ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms"),
]


def write_trace(history: History, run_id: int, file: TextIO, part: Part = None) -> None:
    """Each of the run's ranges is a process. A fleet's lie side by side on the common clock, and
    any other run's follow one another."""
    run, trials = history.runs.get(run_id), history.trials.of(run_id)
    file.write('{"displayTimeUnit":"ms","traceEvents":[')
    separator, elapsed = "\n", 0.0
    if of_fleet := is_of_fleet(history, run):
        part = part or timed_ranges(history, history.events.ranges(run_id))
    spans = {
        span: ends for span in spans_of(history, run_id, part) if (ends := _ends(history, span))
    }
    starts = {e.span: e.origin + spans[e.span][0] for e in part or () if e.span in spans}
    for process, (span, ends) in enumerate(spans.items(), 1):
        name = run.name
        if of_fleet:
            name = history.events.boot(span.boot_id).server
            elapsed = starts[span] - min(starts.values())
        marks = chain(
            _trial_marks(history, name, span, trials), _event_marks(history, span, ends[1])
        )
        for mark in marks:
            mark["pid"] = process
            mark.setdefault("tid", _TRIALS_TRACK)
            mark["ts"] = round((mark.get("ts", ends[0]) - ends[0] + elapsed) * 1e6)
            if "until" in mark:
                mark["dur"] = round((mark.pop("until") - ends[0] + elapsed) * 1e6) - mark["ts"]
            file.write(separator + msgspec.json.encode(mark).decode())
            separator = ",\n"
        elapsed += ends[1] - ends[0]
    file.write("\n]}\n")


def _ends(history: History, span: Range) -> tuple[float, float] | None:
    """The range's first and last moments. A step starts before the time of its event."""
    ends = history.events.time_span(span)
    first = history.events.read(span, limit=1, kinds=[StepEvent])
    starts = [step.started_at for step in first if isinstance(step, StepEvent)]
    return ends and (min([ends[0], *starts]), ends[1])


def _trial_marks(
    history: History, source: str, span: Range, trials: list[StoredTrial]
) -> Iterator[Mark]:
    inside = [
        (f"{trial.cell} {trial.arm} #{trial.repeat}", part)
        for trial in trials
        for part in trial.ranges
        if part.boot_id == span.boot_id and span.first_seq <= part.first_seq <= span.last_seq
    ]
    name = inside[0][0] if len(inside) == 1 else f"{source} (boot {span.boot_id[:8]})"
    simulated = " (simulated)" if history.events.boot(span.boot_id).simulated else ""
    yield {"ph": "M", "name": "process_name", "args": {"name": name + simulated}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": "trials"}}
    for title, part in inside:
        if ends := _ends(history, part):
            yield {"ph": "X", "cat": "trial", "name": title, "ts": ends[0], "until": ends[1]}


def _event_marks(history: History, span: Range, end: float) -> Iterator[Mark]:
    missing = history.events.boot(span.boot_id).missing
    levels: dict[str, object] = {}
    replicas: set[int] = set()
    lives = RequestLives()
    for event in history.events.scan(span):
        counters: dict[str, object] = {}
        if isinstance(event, StepEvent):
            track = {"tid": event.replica + 1}
            if event.replica not in replicas:
                replicas.add(event.replica)
                title = f"steps of replica {event.replica}"
                yield {"ph": "M", "name": "thread_name", "args": {"name": title}, **track}
            mark: Mark = _step_mark(event, missing) | track
            if event.prefills:
                known = (
                    history.events.known_as(span.boot_id, p.request_id) for p in event.prefills
                )
                mark["args"]["prompt_names"] = [name for name, _ in known]
            yield mark
            suffix = f" of replica {event.replica}" if event.replica else ""
            counters = {n + suffix: getattr(event, n) for n in _STEP_COUNTERS if n not in missing}
        elif isinstance(event, RequestEvent):
            if life := lives.live.get(event.request_id):
                yield from _request_marks(span, life, event.time, event.outcome)
            lives.on_event(event)
        elif isinstance(event, PolicyEvent):
            args = policy_changes(event.before, event.after)
            yield {"ph": "i", "s": "p", "name": "policy change", "ts": event.time, "args": args}
        else:
            counters = {name: getattr(event, name) for name in _SAMPLE_COUNTERS}
        for name, value in counters.items():
            if value is not None and levels.get(name) != value:
                levels[name] = value
                yield {"ph": "C", "name": name, "ts": event.time, "args": {"value": value}}
    for life in lives.live.values():
        yield from _request_marks(span, life, end, None)


def _step_mark(step: StepEvent, missing: list[str]) -> Mark:
    shown = ("step", "decode_reqs", "prefill_tokens", "prefills", "prefill_budget", "reason")
    args = {name: getattr(step, name) for name in shown if name not in missing}
    times = {"ts": step.started_at, "until": step.time}
    return {"ph": "X", "cat": "step", "name": step.step_class, "args": args, **times}


def _request_marks(
    span: Range, life: RequestLife, until: float, outcome: str | None
) -> Iterator[Mark]:
    """The phase that a request is in, on a track of its own."""
    phase, start = life.phases[-1]
    resumed = phase == "prefill" and life.known_tokens
    name = "recompute and decode" if resumed else "queue" if phase == "queued" else phase
    track = {"cat": "request", "name": name, "id2": {"local": f"{span.boot_id}/{life.id}"}}
    args = {
        "request": life.name,
        "user": life.user,
        "request_id": life.id,
        "client_id": life.client_id,
        "prompt_tokens": life.prompt_tokens,
        "outcome": outcome,
    }
    known = {key: value for key, value in args.items() if value is not None}
    yield {"ph": "b", "ts": start, "args": known, **track}
    yield {"ph": "e", "ts": max(until, start), **track}
