"""Store a vLLM iteration log as a run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, pairwise
from operator import attrgetter
from pathlib import Path
from uuid import uuid4

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import STEP_PLACEHOLDERS, StepEvent
from storage.capture.prune import delete_runs
from storage.exchange.vllm_log import Iteration, VllmLog
from storage.history import History

_LOGGED = (
    *("seq", "time", "step", "replica", "started_at", "duration_ms"),
    *("decode_reqs", "decode_tokens", "prefill_reqs", "prefill_tokens"),
)
# A field that may be None needs no placeholder.
_PLACEHOLDERS = {name: empty for name, empty in STEP_PLACEHOLDERS.items() if name not in _LOGGED}
_MOST_PRINTED_LATE = 3  # more than the steps that asynchronous scheduling has in flight


@dataclass
class Imported:
    run_id: int
    steps: int = 0
    boots: int = 0
    notes: list[str] = field(default_factory=list)


def import_vllm_log(history: History, path: Path, label: str | None = None) -> Imported:
    """Store the whole log as a new run, or nothing if it cannot be read."""
    log = VllmLog(path)
    iterations = iter(log)
    if (first := next(iterations, None)) is None:
        raise BadInput(f"{path} {_why_no_steps(log)}")
    name = path.name.encode(errors="replace").decode()
    result = Imported(history.runs.create("import", name, model=log.model, label=label))
    timelines = []
    try:
        for of_boot in _boots(chain([first], iterations)):
            start = next(of_boot)
            boot = Boot(
                boot_id=uuid4().hex,
                started_unix=start.logged_unix or history.runs.get(result.run_id).started_unix,
                engine="vllm",
                model=log.model,
                missing=list(_PLACEHOLDERS),
            )
            timelines.append(_Timeline(start.logged_unix))
            writer = history.events.writer(result.run_id, boot)
            writer.add(timelines[-1].steps(chain([start], of_boot)))
            result.steps += writer.flush().last_seq
            result.boots += 1
        _check_coverage(path, timelines)
    except BaseException:
        history.runs.finish(result.run_id, state="failed")
        delete_runs(history, [result.run_id])
        raise
    result.notes = list(_notes(log))
    history.runs.finish(result.run_id, note=" ".join(result.notes) or None)
    return result


def _why_no_steps(log: VllmLog) -> str:
    if log.untimed:
        return (
            f"has {log.untimed:,} iterations but no elapsed time for any. vLLM logs that only on "
            "CUDA, with one API server and without Ray; for steps anywhere, start it with "
            "`stepdeck serve --vllm PATH --record`"
        )
    if log.damaged_lines:
        return f"has iteration lines, but none is whole; the first is line {log.damaged_lines[0]}"
    return (
        "has no iteration lines, such as `Iteration(515): 0 context requests, ...`; start vLLM "
        "with --enable-logging-iteration-details"
    )


def _boots(iterations: Iterable[Iteration]) -> Iterator[Iterator[Iteration]]:
    """The iterations of each boot. A count that starts again marks a restart."""
    counts: dict[int, int] = {}
    restarts = 0

    def boot_of(iteration: Iteration) -> int:
        nonlocal restarts
        if iteration.index < counts.get(iteration.engine, 0):
            restarts += 1
            counts.clear()
        counts[iteration.engine] = iteration.index
        return restarts

    return (group for _, group in groupby(_without_repeats(iterations), boot_of))


def _without_repeats(iterations: Iterable[Iteration]) -> Iterator[Iteration]:
    """The iterations, once each: a logger with two handlers writes each line twice."""
    return (iteration for iteration, _ in groupby(iterations))


def _backdated(iterations: Iterable[Iteration]) -> Iterator[Iteration]:
    """Correct the timestamps of the iterations that vLLM logged late.

    vLLM prints the last iterations before an idle period only when it steps again. They show as
    iterations that follow a silence and are closely followed by one with no decodes.
    """
    before: dict[int, float] = {}  # when each engine last logged
    held: dict[int, list[Iteration]] = defaultdict(list)
    for one in iterations:
        waiting, then = held[one.engine], before.get(one.engine, one.logged_unix)
        if not one.decode_reqs:
            yield from (replace(late, logged_unix=then) for late in waiting)
        elif len(waiting) < _MOST_PRINTED_LATE and (waiting or _follows_silence(one, then)):
            waiting.append(one)
            continue
        else:
            yield from waiting
        waiting.clear()
        before[one.engine] = one.logged_unix
        yield one
    yield from chain.from_iterable(held.values())


def _follows_silence(iteration: Iteration, then: float) -> bool:
    """Whether more time has passed than it took, beyond the second that the clock may hide."""
    return iteration.logged_unix - then - iteration.elapsed_ms / 1000 > 1


class _Timeline:
    """Places steps in time. The log times each one finely, but says only in which second it ended.

    Steps are laid end to end. Time in a second that they leave unfilled counts as one idle pause
    if the second before was silent or a step had no decodes. Otherwise it is spread between them.
    """

    def __init__(self, origin: float) -> None:
        self.timed_s = self.shared_s = 0.0
        self._origin = origin
        self._ends: dict[int, float] = {}
        self._seconds: dict[int, float] = {}  # in which each engine last logged

    def steps(self, iterations: Iterable[Iteration]) -> Iterator[StepEvent]:
        # An idle data-parallel engine logs empty iterations.
        real = (one for one in iterations if one.prefill_tokens or one.decode_reqs)
        by_second = groupby(_backdated(real), attrgetter("logged_unix"))
        seconds = (_by_engine(group) for _, group in by_second)
        for second, following in pairwise(chain(seconds, [{}])):
            placed = [
                step
                for engine, group in second.items()
                for step in self._place(group, following.get(engine, [None])[0])
            ]
            yield from sorted(placed, key=attrgetter("time"))

    def _place(self, group: list[Iteration], following: Iteration | None) -> Iterator[StepEvent]:
        engine, second = group[0].engine, group[0].logged_unix - self._origin
        now = max(self._ends.get(engine, 0.0), second - group[0].elapsed_ms / 1000)
        timed_s = sum(one.elapsed_ms for one in group) / 1000
        pauses = [0.0] * len(group)
        if (
            following
            and following.decode_reqs
            and following.logged_unix - group[0].logged_unix == 1
        ):
            lacking = max(0.0, second + 1 - following.elapsed_ms / 1000 - now - timed_s)
            idle = [index for index, one in enumerate(group) if not one.decode_reqs]
            if idle or self._seconds.get(engine) != second - 1:
                pauses[idle[-1] if idle else 0] = lacking
            else:
                pauses = [lacking / (len(group) + 1)] * len(group)
                self.timed_s += timed_s
                self.shared_s += lacking
        self._seconds[engine] = second
        for one, pause in zip(group, pauses, strict=True):
            started_at = now + pause
            now = self._ends[engine] = started_at + one.elapsed_ms / 1000
            yield StepEvent(
                time=now,
                step=one.index,
                replica=engine,
                started_at=started_at,
                duration_ms=one.elapsed_ms,
                decode_reqs=one.decode_reqs,
                decode_tokens=one.decode_reqs,
                prefill_reqs=one.prefill_reqs,
                prefill_tokens=one.prefill_tokens,
                **_PLACEHOLDERS,
            )


def _by_engine(iterations: Iterable[Iteration]) -> dict[int, list[Iteration]]:
    groups = defaultdict(list)
    for iteration in iterations:
        groups[iteration.engine].append(iteration)
    return groups


def _notes(log: VllmLog) -> Iterator[str]:
    if damaged := log.damaged_lines:
        yield f"Skipped {len(damaged):,} damaged iteration lines, the first at line {damaged[0]}."
    if not log.has_clock:
        yield "The log has no times of day, so no pause between two steps can show."
    if log.untimed:
        yield f"Skipped {log.untimed:,} iterations that have no elapsed time."


def _check_coverage(path: Path, timelines: list[_Timeline]) -> None:
    timed_s = sum(timeline.timed_s for timeline in timelines)
    shared_s = sum(timeline.shared_s for timeline in timelines)
    if shared_s > timed_s:
        raise BadInput(
            f"the step times in {path} cover only {timed_s / (timed_s + shared_s):.0%} of the time "
            "spent decoding, as happens under asynchronous scheduling; start vLLM with "
            "--no-async-scheduling, or record it with `stepdeck serve --vllm PATH --record`"
        )
