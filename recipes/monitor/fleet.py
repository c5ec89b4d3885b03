"""Findings that take several servers to see: a slow one, skewed load, and policies that differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, log, sqrt
from statistics import median, median_high, median_low
from typing import Any, NamedTuple, Self

from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import PACING_OFF, spell_assignments
from engine_bridge.step.work import StepWork
from engine_bridge.support.display import counted, number
from engine_bridge.telemetry.window import Window
from recipes.monitor.costs import fit_steps
from recipes.monitor.findings import Finding
from recipes.monitor.state import State
from recipes.monitor.view import LATENCY_WINDOW_S

SLOW = "Slower than its work explains"
SKEWED = "Load is skewed"
POLICY_DIFFERS = "Policy differs"
FLEET_TITLES = (SLOW, SKEWED, POLICY_DIFFERS)

SLOW_RATIO = 1.3  # of the median step, against the time that the others would need for it
SKEW_RATIO = 2.0  # of tokens a second, against the other servers' median
STARVED_RATIO = 4.0
_SUSPECT_RATIO = 1.1
_MOST_STEPS_RATIO = 1.15  # three steps in four must be this slow, so that a hiccup is not enough
_LIKE_LOAD_RATIO = 1.05  # near saturation, little more load than this makes far larger batches
_USUAL_BATCH_RATIO = 1.5  # of the mean; a larger batch comes from a burst
_ENOUGH_STEPS = 12
_STEPS_JUDGED = 48  # of each kind, for each server
_STEPS_FITTED = 150  # of each kind
_STEPS_AGE_S = 60.0
_ENOUGH_LOAD_S = 15.0
_SIGMAS = 4.5  # chance must not do it, in a fleet that is looked at all day
_TOKENS_SPREAD = 2.5  # the standard deviation of a request's tokens, in means; the tail is long


@dataclass(frozen=True)
class ServerReading:
    """What is known of one server over some time, live or from the history."""

    boot: Boot
    window: Window
    seconds: float  # for which it was watched, within the window
    policy: dict[str, Any]  # its own: under a runner's lease, the one that it will return to
    policy_version: int
    steps: Sequence[StepEvent]  # a sample, with their launches booked

    @classmethod
    def of(cls, state: State) -> Self:
        """The last LATENCY_WINDOW_S seconds of a server that has answered."""
        assert state.boot
        status, now = state.status, state.now
        lease = status.lease if status else None
        first_seen = state.boot.status.time if state.boot.status else now
        since = min(first_seen, now if state.earliest is None else state.earliest)
        seconds = min(max(now - since, 1.0), LATENCY_WINDOW_S)
        steps = (step for replica in state.replicas for step in replica.costs.steps)
        return cls(
            state.boot,
            state.window(now, seconds),
            seconds,
            lease.restore if lease and (lease.restores or not lease.expired) else state.policy,
            status.policy_version if status else 0,
            [step for step in steps if state.time_of(step) >= now - _STEPS_AGE_S],
        )

    @property
    def name(self) -> str:
        return self.boot.server

    @property
    def replicas(self) -> int:
        return len(self.boot.status.replicas) if self.boot.status else 1

    @property
    def requests(self) -> float:
        return self.window.totals.get("arrivals", self.window.completed)

    @property
    def tokens_per_s(self) -> float:
        """For each replica."""
        tokens = (self.window.prompt_tokens() or 0) + (self.window.output_tokens() or 0)
        return tokens / self.seconds / self.replicas


Found = Iterator[tuple[str, Finding]]


def fleet_findings(servers: Sequence[ServerReading]) -> dict[str, list[Finding]]:
    """The findings of each server that has any, by its name."""
    rules: list[tuple[Callable[[list[ServerReading]], Found], Callable[[Boot], Hashable]]] = [
        (_slow, _hardware_and_software),
        (_skewed, lambda boot: (_model(boot), boot.device)),
        (_policies, _hardware_and_software),
        (_pacing_policies, _model),
    ]
    found: defaultdict[str, dict[str, Finding]] = defaultdict(dict)
    for rule, likeness in rules:
        groups: defaultdict[Hashable, list[ServerReading]] = defaultdict(list)
        for server in servers:
            groups[likeness(server.boot)].append(server)
        for group in groups.values():
            for name, finding in rule(group) if len(group) > 1 else ():
                found[name].setdefault(finding.title, finding)
    return {name: list(by_title.values()) for name, by_title in found.items()}


def _model(boot: Boot) -> str | None:
    """A simulator with no model is named after its costs, which are only how fast it is."""
    return None if boot.simulated and (boot.model or "").startswith("simulated") else boot.model


def _hardware_and_software(boot: Boot) -> Hashable:
    """Servers that agree in this should take the same time for the same step."""
    if (status := boot.status) is None:
        return boot.engine, _model(boot), boot.device
    options = [status.options.get(key) for key in ("quantize", "tensor_parallel_size")]
    cards = sorted({gpu.name for gpu in status.gpus})
    return boot.engine, _model(boot), boot.device, status.dtype, *options, *cards


# A slow server


class _Yardstick:
    """The time that some servers would need for a step, from the curve of their own steps.

    A curve says little beyond the work that it was fitted to. So less work is allowed the time of
    the least seen, more decodes are allowed time in proportion, and longer prompts are not judged.
    But a slow server's own batches grow in proportion. So where no more load explains the extra
    decodes, they are allowed only what the curve says.
    """

    def __init__(self, servers: Sequence[ServerReading]) -> None:
        self._loads = [amounts for server in servers if (amounts := _load_amounts(server))]
        kinds = _kinds([step for server in servers for step in server.steps], _STEPS_FITTED)
        self._ranges = {
            kind: [
                (min(amounts), max(amounts)) for amounts in zip(*map(_sizes, steps), strict=True)
            ]
            for kind, steps in kinds.items()
        }
        steps = [step for steps in kinds.values() for step in steps]
        self._curve = fit_steps(steps, thorough=False) if steps else None

    def ratios(self, server: ServerReading) -> dict[str, list[float]]:
        """Each step's time over the time allowed, in order, for each kind that has enough."""
        found, grown = {}, self._batch_without_more_load(server)
        for kind, steps in _kinds(server.steps, _STEPS_JUDGED).items():
            ratios = [s.work_ms / ms for s in steps if (ms := self._allowed_ms(kind, s, grown))]
            if len(ratios) >= _ENOUGH_STEPS:
                found[kind] = sorted(ratios)
        return found

    def _batch_without_more_load(self, server: ServerReading) -> float:
        """Its largest usual batch, or 0 unless one of these servers has all of its load."""
        own, sums = _load_amounts(server), server.window.sums
        if own and any(
            all(mine <= _LIKE_LOAD_RATIO * theirs for mine, theirs in zip(own, load, strict=True))
            for load in self._loads
        ):
            return _USUAL_BATCH_RATIO * sums.output_tokens / sums.steps
        return 0

    def _allowed_ms(self, kind: str, step: StepEvent, grown_batch: float) -> float | None:
        if self._curve is None or kind not in self._ranges:
            return None
        pairs = list(zip(_sizes(step), self._ranges[kind], strict=True))
        over = [size / most if most else (inf if size else 1.0) for size, (_, most) in pairs]
        if max(over[3:]) > 1 or inf in over:
            return None
        decodes, context, drafts, tokens, attended = (min(max(s, a), b) for s, (a, b) in pairs)
        decoding = StepWork(int(decodes), context, draft_tokens=int(drafts))
        work = StepWork(int(decodes), context, int(tokens > 0), int(tokens), attended, int(drafts))
        within_ms = self._curve.step_ms(work)
        in_proportion_ms = within_ms + (max(*over, 1) - 1) * self._curve.step_ms(decoding)
        if step.decode_reqs > grown_batch:
            return in_proportion_ms
        return min(max(self._curve.step_ms(StepWork.of_event(step)), within_ms), in_proportion_ms)


def _load_amounts(server: ServerReading) -> list[float]:
    """A replica's requests, prompt and output tokens a second, and a decode's mean context: all
    that makes batches grow, and none of it grows with slowness. Empty if it is not known."""
    window = server.window
    decodes = sum(step.decode_reqs for step in server.steps)
    if server.seconds < _ENOUGH_LOAD_S or not (server.requests and window.sums.steps and decodes):
        return []
    totals = server.requests, window.sums.prefill_tokens, window.sums.output_tokens
    context = sum(step.decode_context_tokens for step in server.steps) / decodes
    return [*(total / server.seconds / server.replicas for total in totals), context]


def _sizes(step: StepEvent) -> tuple[float, ...]:
    """Three amounts of its decodes' work, then two of its prompts'."""
    work = StepWork.of_event(step)
    decoding = work.decodes, work.decode_context, work.draft_tokens
    return *decoding, work.prefill_tokens, work.prefill_context


def _kinds(steps: Sequence[StepEvent], most: int) -> dict[str, list[StepEvent]]:
    """At most so many steps of each kind of which there are enough. Masks are not in the curve."""
    plain = [step for step in steps if step.work_ms > 0 and step.mask_ms is None]
    kinds = {
        "decode": [step for step in plain if step.decode_reqs and not step.prefill_tokens],
        "prompt": [step for step in plain if step.prefill_tokens],
    }
    return {
        kind: found[:: -(-len(found) // most)]
        for kind, found in kinds.items()
        if len(found) >= _ENOUGH_STEPS
    }


def _slow(servers: list[ServerReading]) -> Found:
    """One curve of all finds the suspects, and one of the rest judges them: two fits at most."""
    servers = [server for server in servers if server.steps]
    if len(servers) < 2:
        return
    of_all, suspects = _Yardstick(servers), set[str]()
    ratios = {server.name: of_all.ratios(server) for server in servers}
    for kind in ("decode", "prompt"):
        medians = {name: median(each[kind]) for name, each in ratios.items() if kind in each}
        usual = sorted(medians.values())[(len(medians) - 1) // 4] if medians else inf
        suspects |= {name for name, ratio in medians.items() if ratio > _SUSPECT_RATIO * usual}
    # A slow server's batches grow, and the curve of all may then take its pace for their cost.
    suspects.add(max(servers, key=lambda s: median(step.work_ms for step in s.steps)).name)
    others = [server for server in servers if server.name not in suspects]
    if not others:
        others = [min(servers, key=lambda s: sum(map(median, ratios[s.name].values())))]
    yardstick = _Yardstick(others)
    theirs = [yardstick.ratios(server) for server in others]
    for server in servers:
        if server.name not in suspects:
            continue
        slow = {}
        for kind, own in yardstick.ratios(server).items():
            misfit = max(median([median(each[kind]) for each in theirs if kind in each] or [1]), 1)
            if median(own) >= SLOW_RATIO * misfit and own[len(own) // 4] >= _MOST_STEPS_RATIO:
                slow[kind] = median(own) / misfit
        if slow:
            kind = max(slow, key=slow.__getitem__)
            where = others[0].name if len(others) == 1 else f"{len(others)} like servers"
            evidence = f"{kind} steps take {slow[kind]:.1f}× as long as the same work on {where}"
            note = "No policy mends that: look for a throttled or shared GPU, or a busy host"
            yield server.name, Finding(SLOW, evidence, note=note)


# Skewed load


class _Load(NamedTuple):
    tokens_per_s: float
    requests_per_s: float
    replica_seconds: float

    @classmethod
    def of(cls, server: ServerReading) -> Self:
        replica_seconds = server.seconds * server.replicas
        return cls(server.tokens_per_s, server.requests / replica_seconds, replica_seconds)

    def exceeds(self, other: "_Load", ratio: float) -> bool:
        """Whether it has that many times the tokens, and neither the luck of arrivals nor that of
        their lengths explains it."""
        if not self.tokens_per_s or self.tokens_per_s < ratio * other.tokens_per_s:
            return False
        seconds = min(self.replica_seconds, other.replica_seconds)
        more, fewer = self.requests_per_s * seconds, other.requests_per_s * seconds
        if more - fewer > _SIGMAS * sqrt(more + fewer):
            return True
        if not (more and fewer and other.tokens_per_s):
            return False
        chance = _TOKENS_SPREAD * sqrt(1 / more + 1 / fewer)
        return log(self.tokens_per_s / other.tokens_per_s) > _SIGMAS * chance


def _skewed(servers: list[ServerReading]) -> Found:
    loads = {s.name: _Load.of(s) for s in servers if s.seconds >= _ENOUGH_LOAD_S}
    for name, own in loads.items() if len(loads) > 1 else ():
        others = [load for other, load in loads.items() if other != name]
        if own.exceeds(usual := median_high(others), SKEW_RATIO):
            note = "Look at the balancer: sticky sessions or prefix routing can pin a tenant here"
        elif len(others) > 1 and (usual := median_low(others)).exceeds(own, STARVED_RATIO):
            note = "Look at the balancer: it sends little or nothing here"
        else:
            continue
        evidence = (
            f"{number(own.tokens_per_s)} tok/s in {number(own.requests_per_s)} req/s, against "
            f"{number(usual.tokens_per_s)} in {number(usual.requests_per_s)} on a typical other"
        )
        yield name, Finding(SKEWED, evidence, note=note)


# Policies that differ


def _pacing_policies(servers: list[ServerReading]) -> Found:
    """Another engine or device may well have other sizes, but a pacing rule is meant for all."""
    return _policies(servers, PACING_OFF)


def _policies(servers: list[ServerReading], among: Iterable[str] | None = None) -> Found:
    """The usual policy is that of the most servers, or in a tie one that somebody switched to."""
    if len(servers := [server for server in servers if server.policy]) < 2:
        return
    keys = [key for key in among or servers[0].policy if all(key in s.policy for s in servers)]
    sharing: defaultdict[str, list[ServerReading]] = defaultdict(list)
    for server in servers:
        sharing[repr([server.policy[key] for key in keys])].append(server)
    most = max(sharing.values(), key=lambda same: (len(same), any(s.policy_version for s in same)))
    usual = most[0].policy
    for server in servers:
        if not (differing := [key for key in keys if server.policy[key] != usual[key]]):
            continue
        own, remedy = ({key: each[key] for key in differing} for each in (server.policy, usual))
        evidence = (
            f"{spell_assignments(own)}, against {spell_assignments(remedy)} on "
            f"{counted(len(most), 'server')}"
        )
        fixed = server.boot.status.capabilities.why_fixed if server.boot.status else {}
        if stuck := [key for key in differing if key in fixed]:
            note = f"Only a restart changes its {', '.join(stuck)}"
            yield server.name, Finding(POLICY_DIFFERS, evidence, note=note)
        else:
            yield server.name, Finding(POLICY_DIFFERS, evidence, remedy)


class LastingFindings:
    """Passes on only what two looks in a row have found: a rollout or a burst is over by then."""

    def __init__(self) -> None:
        self._before: set[tuple[str, str]] = set()

    def look(self, servers: Sequence[ServerReading]) -> dict[str, list[Finding]]:
        found, before = fleet_findings(servers), self._before
        self._before = {(name, each.title) for name in found for each in found[name]}
        return {name: [f for f in found[name] if (name, f.title) in before] for name in found}
