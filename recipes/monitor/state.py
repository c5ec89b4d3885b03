"""The reducer: updates in, running figures out, for a live engine and a replay alike."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.control import PolicyReply
from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent, policy_changes
from engine_bridge.protocol.policy import spell
from engine_bridge.protocol.samples import Sample
from engine_bridge.protocol.status import Status, StepInProgress
from engine_bridge.telemetry.launches import as_worked
from engine_bridge.telemetry.lives import RequestLives
from engine_bridge.telemetry.window import Coverage
from recipes.monitor.buckets import Occupancy, TimeBucket
from recipes.monitor.costs import WatchedCosts
from recipes.monitor.queue_time import QueueTimes
from recipes.monitor.series import COLUMNS_KEPT, TimeSeries
from recipes.monitor.totals import ServerTotals
from recipes.monitor.updates import Begin, Fresh, Link, Mark, Page, Rewind, Skipped, Tick, Update

ENDED_KEPT = 2000
STALL_STEPS_KEPT = 10_000
_BRIEF_QUEUE_SECONDS = 64
MARKS_KEPT = 500
SAMPLES_KEPT = 3600
STALE_S = 3.0  # older figures show their age
_QUIET_S = 3.0
_NOW_S = 1.0  # a moment this near the present has the same open requests

Figure = TypeVar("Figure")


@dataclass
class ReplicaState:
    series: TimeSeries | None  # None for a lone replica, whose series is the total
    total_blocks: int
    running: int = 0
    waiting: int = 0
    group_blocks: list[int] = field(default_factory=list)
    used_blocks: int = 0
    error: str | None = None  # why the replica is down
    begun: StepInProgress | None = None  # the last step seen in progress; it may have ended
    occupancy: Occupancy = field(default_factory=Occupancy)  # of a lone replica, when last asked
    last_work: StepEvent | None = None  # its last step, as the series hold it
    costs: WatchedCosts = field(default_factory=WatchedCosts)


class State:
    """The monitor's model of a server, built from updates by `apply`.

    Times are on the feed's axis, which is continuous across server restarts. With `brief` its
    series reach back only a minute, and so take a few hundred kilobytes and not tens of megabytes.
    """

    def __init__(self, *, brief: bool = False) -> None:
        self._brief = brief
        self.link = Link("connecting")
        self.seeks_done = 0  # how many of a replay's seeks are complete
        self.as_of: float | None = None  # when a live server last had nothing newer; see Fresh
        self.is_live = False  # `status` is kept up to date
        self._clear()

    def _clear(self) -> None:
        self.boot: Boot | None = None
        self.status: Status | None = None  # in a replay, as it was when the recording began
        self.policy: dict[str, Any] = {}
        self._own_switch: PolicyReply | None = None  # our latest policy switch in this boot
        self.now = 0.0
        self.earliest: float | None = None  # the first event's time
        self.idle_at: float | None = None  # when it was last known to be idle
        self.steps = 0
        self.total = self._new_series(COLUMNS_KEPT)
        self.replicas: list[ReplicaState] = []
        self.requests = RequestLives(ENDED_KEPT, 0 if self._brief else STALL_STEPS_KEPT)
        self.queue_times = QueueTimes(_BRIEF_QUEUE_SECONDS if self._brief else COLUMNS_KEPT)
        self._totals: ServerTotals | None = None
        self.marks: deque[Mark] = deque(maxlen=MARKS_KEPT)
        self.samples: deque[tuple[float, Sample]] = deque(maxlen=SAMPLES_KEPT)
        # Each earlier policy, after the time at which it ended.
        self._earlier: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MARKS_KEPT)
        self._progress_at = 0.0  # when another server was last seen idle, or to have moved on
        self._origin = 0.0  # where the boot's clock starts on our time axis
        self._latest = 0.0  # the last event's time; `now` runs ahead of it while a replay seeks

    def apply(self, update: Update) -> None:
        match update:
            case Page():
                self._on_page(update)
            case Status():
                self._on_status(update)
            case Begin():
                self._on_begin(*update)
            case Skipped():
                self.requests.catch_up(update.events, update.steps)
                self.queue_times.catch_up(update.events, self.policy)
            case Mark():
                self.marks.append(update)
            case Tick():
                self.now, self.seeks_done = update.now, update.seeks_done or self.seeks_done
                begun = {step.replica: step for step in update.unfinished}
                for index, replica in enumerate(self.replicas):
                    replica.begun = begun.get(index)
            case Fresh():
                self.as_of = update.moment
            case Link():
                self.link = update
            case Rewind():
                self._clear()

    def count_into(self, totals: ServerTotals) -> None:
        """From now on, add what happens to these too."""
        self._totals = totals
        self.queue_times.on_caused = totals.add_queue_caused
        self.queue_times.on_suffered = totals.add_queue_suffered

    def switched(self, reply: PolicyReply) -> None:
        """Show our own switch without waiting for the next poll."""
        self._own_switch = reply
        if self.status:
            self._on_status(self.status)

    @property
    def sampled(self) -> bool:
        """Whether this is another kind of server, known only by its /metrics."""
        return bool(self.samples)

    def lacks(self, field: str) -> bool:
        """Whether the server has made tokens, and yet no sample of its /metrics has this field."""
        samples = [sample for _, sample in self.samples]
        worked = any(sample.output_tokens_per_s or sample.running for sample in samples)
        return worked and all(getattr(sample, field) is None for sample in samples)

    def time_of(self, step: StepEvent | StepInProgress) -> float:
        """When a step of the latest boot began."""
        return self._origin + step.started_at

    def step_in_progress(self, replica: int | None = None) -> StepInProgress | None:
        """The longest-running unfinished step, of that replica or of all."""
        running = [
            step.at(self.now - self._origin)
            for index, each in enumerate(self.replicas)
            if (step := each.begun) and replica in (None, index) and not each.error
            if not (last := self.requests.last_step(index)) or last.started_at < step.started_at
        ]
        return max(running, key=lambda step: step.elapsed_ms, default=None)

    def series(self, replica: int | None) -> TimeSeries:
        known = replica is not None and replica < len(self.replicas)
        return (self.replicas[replica or 0].series if known else None) or self.total

    def window(self, moment: float, seconds: float, replica: int | None = None) -> TimeBucket:
        """The metrics of the `seconds` before `moment`, with the open requests if that is now."""
        window = TimeBucket.of([self.series(replica).window(moment, seconds)])
        replicas = len(self.replicas) if replica is None else 1
        window.covered = (Coverage(moment - seconds, moment, replicas=replicas or 1),)
        if moment < self.now - _NOW_S:
            return window
        live = self.requests.live.values()
        window.add_open((r for r in live if replica in (None, r.replica)), self.requests, moment)
        if self.samples:
            time, sample = self.samples[-1]
            if open_requests := (sample.running or 0) + (sample.waiting or 0):
                window.add_outcome("unfinished", open_requests)
                window.add_peak("no_progress_ms", 1000 * (time - self._progress_at))
        return window

    def reports(self, field: str) -> bool:
        """Whether the server gives this step field. If not, its steps hold a placeholder."""
        return self.boot is None or field not in self.boot.missing

    def measured(self, field: str, figure: Figure) -> Figure | None:
        """A figure that comes from this step field, or None if the server does not give it."""
        return figure if self.reports(field) else None

    def occupancy(self, replica: int | None = None) -> Occupancy:
        if self.samples:
            sample = self.samples[-1][1]
            return Occupancy(sample.running, sample.waiting, sample.kv_usage)
        own = [] if replica is None else self.replicas[replica : replica + 1]
        running = waiting = used = total = 0
        for each in own or self.replicas:
            running, waiting = running + each.running, waiting + each.waiting
            used, total = used + each.used_blocks, total + each.total_blocks
        return Occupancy(
            self.measured("running", running),
            self.measured("waiting", waiting),
            self.measured("kv_used_blocks", used / total if total else None),
        )

    def policy_at(self, moment: float) -> dict[str, Any]:
        return next((policy for until, policy in self._earlier if moment < until), self.policy)

    def slots(self, moment: float, replica: int | None = None) -> int | None:
        slots: int | None = self.policy_at(moment).get("max_num_seqs")
        up = sum(each.error is None for each in self.replicas) if replica is None else 1
        return None if slots is None else slots * up

    def _on_begin(self, boot: Boot, origin: float) -> None:
        self.requests.lose_track(self._latest)
        if self.policy:
            self._earlier.append((self._latest, self.policy))
        self.boot, self.status, self.policy = boot, boot.status, boot.policy or {}
        self._origin = self.requests.origin = origin
        self.queue_times.start_afresh(origin)
        self._own_switch = None
        self.samples.clear()
        told = boot.status.replicas if boot.status else []
        pools = [each.kv_total_blocks for each in told] or [boot.kv_total_blocks or 0]
        before, self.replicas = self.replicas, [ReplicaState(None, blocks) for blocks in pools]
        if len(self.replicas) > 1:
            for replica, earlier in zip(self.replicas, before, strict=False):
                replica.series = earlier.series
            self._add_replicas(len(self.replicas))

    def _add_replicas(self, replicas: int) -> None:
        """Add replicas up to that count. An imported log shows each only by its first step."""
        self.replicas += [ReplicaState(None, 0) for _ in range(len(self.replicas), replicas)]
        for replica in self.replicas:
            replica.series = replica.series or self._new_series(COLUMNS_KEPT // 3)

    def _new_series(self, columns: int) -> TimeSeries:
        return TimeSeries.of_last_minute() if self._brief else TimeSeries(columns)

    def _on_status(self, status: Status) -> None:
        # A status that was asked for before our switch may arrive after its reply.
        if (own := self._own_switch) and status.policy_version < own.policy_version:
            version = own.policy_version
            status = replace(status, policy=own.config, policy_version=version, lease=None)
        since, self.now = self.now, max(self.now, self._origin + status.time)
        # Between two idle reports the engine was idle too, so the charts get no hole.
        quiet = status.idle and self.status and self.status.idle and self.now - since < _QUIET_S
        self.status, self.policy, self.is_live = status, status.policy, True
        self.idle_at = self.now if status.idle else self.idle_at
        for index, (replica, told) in enumerate(zip(self.replicas, status.replicas, strict=True)):
            replica.running, replica.waiting = told.running, told.waiting
            replica.used_blocks, replica.begun = told.kv_used_blocks, told.step_in_progress
            replica.group_blocks = [group.used_blocks for group in told.kv_groups]
            replica.error = None if told.up else told.error or "it stopped answering"
            for series, occupancy in self._occupancies(index):
                for bucket, _ in series.across(since if quiet else self.now, self.now):
                    bucket.occupancy = bucket.occupancy.peak_with(occupancy)

    def _on_page(self, page: Page) -> None:
        if not page.events:
            return
        first = self._origin + page.events[0].time
        if self.earliest is None:
            self.earliest = first
        elif page.missed:
            self.marks.append(Mark(first, "gap", f"{page.missed:,} events were missed"))
            self.requests.lose_track(first)
            self.queue_times.start_afresh(self._origin)
        for event in page.events:
            if isinstance(event, StepEvent):
                self._on_step(event)
            elif isinstance(event, RequestEvent):
                self._on_request(event)
            elif isinstance(event, PolicyEvent):
                self._on_policy(event)
            elif isinstance(event, Sample):
                self._on_sample(event)
        self._latest = self._origin + page.events[-1].time
        self.now = max(self.now, self._latest)

    def _on_step(self, step: StepEvent) -> None:
        self.steps += 1
        self.queue_times.add(step, self.policy)
        if step.replica >= len(self.replicas):
            self._add_replicas(step.replica + 1)
        replica = self.replicas[step.replica]
        replica.running, replica.waiting = step.running, step.waiting
        replica.used_blocks, replica.group_blocks = step.kv_used_blocks, step.kv_group_blocks
        waits, work = self.requests.on_step(step), as_worked(step)
        start, end = self._origin + work.started_at, self._origin + work.time
        for series, occupancy in self._occupancies(step.replica):
            if (shortened := waits.shortened) and replica.last_work:
                series.retime(replica.last_work, as_worked(shortened), self._origin)
                series.at(self._origin + shortened.time).shorten_step(shortened)
            for bucket, part in series.across(start, end):
                bucket.add_work(work, part)
                if bucket.occupancy is not occupancy:
                    bucket.occupancy = bucket.occupancy.peak_with(occupancy)
            if work.time != step.time:
                bucket = series.at(self._origin + step.time)
            bucket.add_step(step, waits)
        replica.last_work = work
        replica.costs.add(step)
        if self._totals:
            self._totals.add_step(step, waits, self.requests)

    def _on_request(self, event: RequestEvent) -> None:
        request = self.requests.on_event(event)
        if self._totals:
            self._totals.add_request(event, request)
        self.queue_times.add(event, self.policy)
        if request.outcome:
            self._note_if_idle(event.replica, self._origin + event.time)
        own = self.replicas[event.replica].series if event.replica < len(self.replicas) else None
        for series in (self.total, own) if own else (self.total,):
            bucket = series.at(self._origin + event.time)
            bucket.add_request(event, request)
            if event.phase == "admission" and not request.retractions:
                bucket.add_admission(request)
                ahead = self.requests.live.get(request.counters.last_prompt)
                bucket.add_wait_behind(ahead, self.requests.behind_long_prompt_ms(request))

    def _note_if_idle(self, index: int, time: float) -> None:
        """Zero a replica's occupancy when its last request ends, since no later step reports it."""
        for request in self.requests.live.values():
            if request.replica == index:
                return
        for replica in self.replicas[index : index + 1]:
            replica.running = replica.waiting = replica.used_blocks = 0
            replica.group_blocks = []
        self.idle_at = self.idle_at if self.requests.live else time

    def _on_policy(self, event: PolicyEvent) -> None:
        self._earlier.append((self._origin + event.time, event.before))
        self.policy = event.after
        changes = [
            f"{key} {spell(event.before.get(key))} → {spell(value)}"
            for key, value in policy_changes(event.before, event.after).items()
        ]
        if changes:
            self.marks.append(Mark(self._origin + event.time, "policy", ", ".join(changes)))

    def _on_sample(self, sample: Sample) -> None:
        end = self._origin + sample.time
        start, before = self.samples[-1] if self.samples else (end, Sample(time=0))
        self.samples.append((end, sample))
        if _progress(sample) != _progress(before) or not (before.running or before.waiting):
            self._progress_at = end
        for bucket, part in self.total.across(start, end):
            bucket.occupancy = bucket.occupancy.peak_with(self.occupancy())
            bucket.add_rates(sample, (end - start) * part)
            bucket.sample = sample
        self.total.at(end).add_sample(sample, before if len(self.samples) > 1 else sample)

    def _occupancies(self, index: int) -> list[tuple[TimeSeries, Occupancy]]:
        """Each series that a replica's figures belong in, with the occupancy to note there."""
        replica = self.replicas[index]
        if replica.series:
            return [(self.total, self.occupancy()), (replica.series, self.occupancy(index))]
        if self.boot and self.boot.missing:
            return [(self.total, self.occupancy())]
        # A lone replica is the usual case, and this is asked at every step.
        kv_use = replica.used_blocks / replica.total_blocks if replica.total_blocks else None
        now: tuple[float | None, ...] = replica.running, replica.waiting, kv_use
        if now != replica.occupancy:
            replica.occupancy = Occupancy(replica.running, replica.waiting, kv_use)
        return [(self.total, replica.occupancy)]


def _progress(sample: Sample) -> tuple[object, ...]:
    """The fields that show progress. During a long prefill only the KV usage moves."""
    return sample.prompt_tokens_total, sample.output_tokens_total, sample.kv_usage
