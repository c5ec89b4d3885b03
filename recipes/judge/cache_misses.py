"""Plays recorded requests through a model of each prefix cache, to tell why tokens were missed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from engine_bridge.support.progress import stage
from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS, computed_blocks
from recipes.judge.recency import Lineages, RecencyStack, TokenRun
from recipes.results.cache import MissCause
from storage.inspect.prefixes import AdmittedRequest, Share

# A missed prefix that was used within this share of the pool cannot have been evicted.
_SURELY_CACHED = 0.5
_MOMENTS_A_REPORT = 2000
_END, _FIRST_TOKEN, _ADMISSION = range(3)  # their order within one moment


class Pool(NamedTuple):
    """The KV pool of each of a boot's replicas. Sizes are in tokens of full attention."""

    server: str
    tokens: int
    block_tokens: int
    keeps_partial_blocks: bool = False  # a prompt's last stays cached, as on our engine
    state_tokens: int = 0  # the room that one recurrent state takes
    window_ratio: float = 0.0  # the room that a token takes in sliding windows


class Eviction(NamedTuple):
    tokens: int
    by: int  # the request that needed the room
    after_s: float
    wanted_after_s: float


@dataclass(slots=True)
class Explained:
    """One request's misses, and what it would have hit in another pool."""

    misses: dict[MissCause, int] = field(default_factory=dict)
    evictions: list[Eviction] = field(default_factory=list)
    # Its hits grow by so many tokens as the pool grows from one multiple of itself to another.
    ramps: list[tuple[int, float, float]] = field(default_factory=list)
    older_tokens: int = 0

    def miss(self, cause: MissCause, tokens: int) -> None:
        if tokens > 0:
            self.misses[cause] = self.misses.get(cause, 0) + tokens


def hit_tokens(explained: Sequence[Explained], factors: Sequence[float]) -> list[float]:
    """The tokens that these requests would have hit at each multiple of their pools."""
    ramps = np.array([ramp for each in explained for ramp in each.ramps]).reshape(-1, 3)
    tokens, low, high = ramps.T
    width = np.maximum(high - low, 1e-12)
    return [float(tokens @ np.clip((factor - low) / width, 0, 1)) for factor in factors]


class CacheModel:
    """`local` has what each request shares within its boot, and `fleet` with any other too."""

    def __init__(
        self,
        requests: Sequence[AdmittedRequest],
        local: Sequence[Share],
        fleet: Sequence[Share],
        pools: Mapping[str, Pool],
    ) -> None:
        self._requests, self._local, self._fleet, self._pools = requests, local, fleet, pools
        lineages = Lineages(local)
        self._stacks = {
            (boot_id, replica): RecencyStack(lineages, pools[boot_id].tokens)
            for boot_id, replica in {(each.boot_id, each.replica) for each in requests}
        }
        self._runs: dict[int, TokenRun] = {}
        self._states: dict[int, TokenRun] = {}  # each request's, at the end of its prompt

    def explain(self, caching: Sequence[bool]) -> list[Explained]:
        """Each request's misses. `caching` says for each whether prefix caching was on."""
        moments = []
        for index, request in enumerate(self._requests):
            began = request.admitted_at
            after = math.nextafter(began, math.inf)
            moments.append((began, _ADMISSION, index))
            moments.append((max(request.ended_at, after), _END, index))
            pool = self._pools[request.boot_id]
            if pool.state_tokens or pool.window_ratio:
                moments.append((max(request.first_token_at, after), _FIRST_TOKEN, index))
        with stage("Replaying the prefix cache") as progress:
            return self._play(sorted(moments), caching, progress)

    def _play(
        self,
        moments: Sequence[tuple[float, int, int]],
        caching: Sequence[bool],
        progress: Callable[[float], None],
    ) -> list[Explained]:
        found = []
        for place, (now, what, index) in enumerate(moments):
            if now == math.inf:
                break
            if place % _MOMENTS_A_REPORT == 0:
                progress(place / len(moments))
            request = self._requests[index]
            stack, pool = (
                self._stacks[request.boot_id, request.replica],
                self._pools[request.boot_id],
            )
            # On average as it decodes: half of its reply, and a block that is not full.
            beside = request.output_tokens // 2 + pool.block_tokens + pool.state_tokens
            if what == _ADMISSION:
                found.append(self._admit(index, stack, pool, caching[index]))
                self._runs[index] = stack.hold(
                    index, _whole(request.prompt_tokens, pool.block_tokens)
                )
                stack.hold_unshared(beside)
            elif what == _FIRST_TOKEN:
                windows = (request.prompt_tokens - request.cached_tokens) * pool.window_ratio
                room = pool.state_tokens + round(windows)
                self._states[index] = stack.release_unshared(index, room, now)
            else:
                length = computed_blocks(request.prompt_tokens, request.output_tokens)
                length = _whole(length * BLOCK_TOKENS, pool.block_tokens)
                stack.hold_unshared(-beside)
                if pool.keeps_partial_blocks and length < request.prompt_tokens:
                    stack.release_unshared(index, pool.block_tokens, now)
                self._runs[index] = stack.release(index, length, now)
            stack.make_room(index, now)
        return found

    def _admit(self, index: int, stack: RecencyStack, pool: Pool, caching: bool) -> Explained:
        request, found = self._requests[index], Explained()
        cached, now = request.cached_tokens, request.admitted_at
        most = _whole(request.prompt_tokens - 1, pool.block_tokens)
        reusable = max(_whole(request.reusable_tokens or 0, pool.block_tokens), cached)
        matches = stack.matches(index, most)
        here = _whole(matches[-1][2], pool.block_tokens) if matches else 0
        restorable = min(here, reusable)
        if pool.state_tokens and matches:
            restorable = min(restorable, max(cached, self._last_state(*matches[-1][::2], pool)))

        for run, start, end, distance in matches:
            if (usable := min(end, restorable) - start) > 0:
                near, far = distance, distance + usable
                # A hybrid model's hit needs what was cached at its end, so it is all or nothing.
                if state := self._states.get(run.request):
                    whole_prompt = self._last_state(run, run.end, pool) <= end
                    near = far = max(far, stack.distance(state) + state.end if whole_prompt else 0)
                span = (0.0, 0.0) if run.place is None else (near / pool.tokens, far / pool.tokens)
                found.ramps.append((usable, *span))
            start, end = max(start, cached), min(end, here)
            if end <= start:
                continue
            if not caching:
                found.miss("caching_off", end - start)
            elif run.place is None and self._requests[run.request].first_token_at > now:
                found.miss("computing", end - start)
            else:
                lost = max(0, min(end, restorable) - start)
                if distance + run.end - run.start < _SURELY_CACHED * pool.tokens:
                    lost = 0
                found.miss("evicted", lost)
                found.miss("unusable", min(end, reusable) - start - lost)
                if lost and run.evicted_at is not None and run.evicted_by is not None:
                    times = run.evicted_at - run.released_at, now - run.released_at
                    found.evictions.append(Eviction(lost, run.evicted_by, *times))

        if cached - here >= pool.block_tokens:  # last used before the first request that was read
            found.ramps.append((cached - here, min(stack.tokens / pool.tokens, 0.99), 1.0))
        elif cached > here:  # a part of a block, which is kept as long as the block before it
            _, low, high = found.ramps[-1] if found.ramps else (0, 0.0, 0.0)
            found.ramps.append((cached - here, low, high))
        source = next((run.request for run, _, end, _ in matches if end >= cached), None)
        if pool.state_tokens and cached and source in self._states:
            self._states[source] = stack.reuse_unshared(self._states[source], now)
        known = max(here, cached)
        on_boot = min(self._local[index].tokens, most)
        found.older_tokens = _whole(max(0, reusable - max(here, on_boot)), pool.block_tokens)
        if caching:
            found.miss("elsewhere", _whole(on_boot, pool.block_tokens) - known)  # another replica
            known = max(known, _whole(on_boot, pool.block_tokens))
            found.miss("evicted", reusable - known)
            known = max(known, reusable)
            beyond = _whole(min(self._fleet[index].tokens, most), pool.block_tokens) - known
            if beyond > 0:
                found.miss(self._fate_elsewhere(index), beyond)
        else:
            found.miss("caching_off", reusable - known)
        found.miss("new", request.prompt_tokens - cached - sum(found.misses.values()))
        return found

    def _last_state(self, run: TokenRun, end: int, pool: Pool) -> int:
        """Where a recurrent state can have been saved: never within a reply."""
        prompt = self._requests[run.request].prompt_tokens
        return _whole(min(end, prompt - 1), pool.block_tokens)

    def _fate_elsewhere(self, index: int) -> MissCause:
        """What had become of a prefix that only another boot had computed."""
        share, request = self._fleet[index], self._requests[index]
        assert share.parent is not None
        other, run = self._requests[share.parent], self._runs[share.parent]
        if other.boot_id != request.boot_id and (
            self._pools[other.boot_id].server == self._pools[request.boot_id].server
        ):
            return "unusable"  # the server has restarted since
        stack = self._stacks[other.boot_id, other.replica]
        return "evicted" if run.start < share.tokens and stack.is_evicted(run) else "elsewhere"


def _whole(tokens: int, block_tokens: int) -> int:
    return tokens - tokens % block_tokens
