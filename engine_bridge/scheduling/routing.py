"""Which replica gets a request: the one that holds its prefix, unless that one is overloaded."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Literal

from engine_bridge.step.hashes import pack_tokens, token_array

# A replica set routes by prefix. The others are what a load balancer does, for simulations.
Routing = Literal["round_robin", "least_loaded", "prefix"]
BLOCK_TOKENS = 32
MAX_REMEMBERED_BLOCKS = 2**15


def _block_keys(prompt: Sequence[int]) -> list[int]:
    """A key for each whole block and all before it. A collision costs only a cache miss."""
    keys, key, data = [], 0, pack_tokens(prompt)
    size = BLOCK_TOKENS * token_array().itemsize
    for end in range(size, len(data) + 1, size):
        key = hash((key, data[end - size : end]))
        keys.append(key)
    return keys


class Router:
    """Prefix-aware routing. It remembers the prompts sent to each replica, up to a pool's worth."""

    def __init__(self, pool_tokens: int, routing: Routing = "prefix") -> None:
        self._routing = routing
        self._capacity = min(pool_tokens // BLOCK_TOKENS, MAX_REMEMBERED_BLOCKS)
        self._sent: defaultdict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._last_chosen: dict[int, int] = {}
        self._choices = count(1)
        self._last: tuple[Sequence[int], list[int]] = (), []

    def choose(self, loads: Mapping[int, int], prompt: Sequence[int], slots: int) -> int:
        """The replica for a prompt. `loads` gives the open requests of each candidate."""
        if self._routing != "prefix":
            prompt = ()
        if self._routing == "round_robin":
            loads = dict.fromkeys(loads, 0)
        if prompt is not self._last[0]:  # the choices of one request share their prompt
            self._last = prompt, _block_keys(prompt)
        keys = self._last[1]
        least = min(loads.values())
        # The extra load that a wholly cached prompt is worth.
        worth = max(1.5, slots / 4)

        def cost(replica: int) -> tuple[bool, float, int]:
            cached = sum(1 for _ in takewhile(self._sent[replica].__contains__, keys))
            load = loads[replica]
            queues_needlessly = load >= slots > least
            gain = worth * cached / len(keys) if keys else 0.0
            return queues_needlessly, load - gain, self._last_chosen.get(replica, 0)

        chosen = min(loads, key=cost)
        self._last_chosen[chosen] = next(self._choices)
        sent = self._sent[chosen]
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > self._capacity:
            sent.popitem(last=False)
        return chosen

    def forget(self) -> None:
        self._sent.clear()
