"""Which earlier request each recorded prompt repeats, and for how many tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS, computed_blocks
from storage.inspect.prefixes import AdmittedRequest, shared_prefixes

_RECENT_REQUESTS = 128


class Node(NamedTuple):
    """A request. Its prompt is the first `shared` tokens of its parent's prompt and reply, and then
    tokens of its own."""

    parent: int | None
    shared: int
    prompt: int
    output: int
    cached: int  # as the recorded server found them
    user: str | None


class PrefixTree:
    """Nodes are numbered in the order in which they were added, so a parent comes first."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._guesses = 0
        self.numbers: dict[tuple[str, str], int] = {}  # by boot and request id
        self._recent: deque[int] = deque(maxlen=_RECENT_REQUESTS)
        self._ending_at: dict[tuple[str | None, int], int] = {}  # by tenant and block

    @property
    def is_guessed(self) -> bool:
        """Whether most parents were chosen by cached tokens alone, for want of prefix records."""
        return self._guesses > len(self.nodes) / 2

    @property
    def shares_any(self) -> bool:
        return any(node.shared or node.cached for node in self.nodes)

    def add_admitted(self, requests: Sequence[AdmittedRequest]) -> Self:
        """Add requests that may share with each other, and with none that were added before."""
        first = len(self.nodes)
        for request, share in zip(
            requests, shared_prefixes(requests, across_boots=True), strict=True
        ):
            self.numbers[request.boot_id, request.request_id] = len(self.nodes)
            lengths = request.prompt_tokens, request.output_tokens, request.cached_tokens
            if not request.record:
                self.add_guessed(*lengths, request.user)
            elif share.parent is None:
                self.nodes.append(Node(None, 0, *lengths, request.user))
            else:
                # Records count whole blocks, but our engine also reuses a prompt's last part.
                in_part_block = 0 < request.cached_tokens - share.tokens < BLOCK_TOKENS
                shared = request.cached_tokens if in_part_block else share.tokens
                self.nodes.append(Node(first + share.parent, shared, *lengths, request.user))
        return self

    def add_guessed(self, prompt: int, output: int, cached: int, user: str | None) -> int:
        """Add a request of which only the cached tokens are known, and return its number."""
        number, cached = len(self.nodes), min(cached, prompt - 1)
        parent = self._likely_parent(cached, user) if cached else None
        while parent is not None and self.nodes[parent].shared >= cached:
            parent = self.nodes[parent].parent
        self.nodes.append(
            Node(parent, 0 if parent is None else cached, prompt, output, cached, user)
        )
        self._guesses += 1
        self._recent.appendleft(number)
        for blocks in (prompt // BLOCK_TOKENS, computed_blocks(prompt, output)):
            self._ending_at[user, blocks] = number
        return number

    def _likely_parent(self, cached: int, user: str | None) -> int | None:
        """The tenant's request that ended just there, as a session's last turn does, or else the
        recent one that fits best. With neither, the prefix is older than the recording."""
        if (turn := self._ending_at.pop((user, cached // BLOCK_TOKENS), None)) is not None:
            return turn
        nodes = self.nodes
        long_enough = (n for n in self._recent if nodes[n].prompt >= cached)
        return min(
            long_enough, key=lambda n: (nodes[n].user != user, nodes[n].prompt), default=None
        )

    def owners(self, number: int | None, length: int) -> Iterator[tuple[int, int]]:
        """Who first had the first `length` tokens of a prompt and its reply: each owner with the
        position at which its part ends, the last part first."""
        while number is not None:
            node = self.nodes[number]
            if length > node.shared:
                yield number, length
                length = node.shared
            number = node.parent
