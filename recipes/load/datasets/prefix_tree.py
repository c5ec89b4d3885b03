"""Which earlier request each recorded prompt repeats, and for how many tokens."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS, computed_blocks, prompt_marks
from storage.inspect.prefixes import AdmittedRequest, Share, shared_prefixes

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
        self._within_boots: list[Node] = []
        self._guesses = 0
        self.admitted: list[AdmittedRequest] = []  # those of the first nodes
        self.numbers: dict[tuple[str, str], int] = {}  # by boot and request id
        self._recent = defaultdict[Hashable, deque[int]](lambda: deque(maxlen=_RECENT_REQUESTS))
        self._ending_at: dict[tuple[Hashable, str | None, int], int] = {}  # cache, tenant, block

    @property
    def is_guessed(self) -> bool:
        """Whether most parents were chosen by cached tokens alone, for want of prefix records."""
        return self._guesses > len(self.nodes) / 2

    @property
    def shares_any(self) -> bool:
        return any(node.shared or node.cached for node in self.nodes)

    def within_boots(self) -> Self:
        """The tree without what was shared between servers or across restarts, which is exact."""
        tree = copy(self)
        tree.nodes = self._within_boots
        return tree

    def add_admitted(self, requests: Sequence[AdmittedRequest]) -> None:
        """Add requests that may share with each other, and with none that were added before."""
        first = len(self.nodes)
        self.admitted += requests
        local = across = shared_prefixes(requests, across_boots=False)
        if len({request.boot_id for request in requests}) > 1:
            across = shared_prefixes(requests, across_boots=True)
        for request, exact, share in zip(requests, local, across, strict=True):
            self.numbers[request.boot_id, request.request_id] = len(self.nodes)
            if not request.record:
                lengths = request.prompt_tokens, request.output_tokens, request.cached_tokens
                self.add_guessed(*lengths, request.user, (first, request.boot_id, request.replica))
                continue
            if share.parent is not None and share.tokens > exact.tokens:
                share = Share(share.parent, _up_to_reply(request, requests[share.parent], share))
            self._within_boots.append(_node(request, exact, first))
            self.nodes.append(_node(request, share, first))

    def add_guessed(
        self, prompt: int, output: int, cached: int, user: str | None, cache: Hashable = None
    ) -> int:
        """Add a request of which only the tokens that it found in `cache` are known, and return its
        number."""
        number, cached = len(self.nodes), min(cached, prompt - 1)
        parent = self._likely_parent(cached, user, cache) if cached else None
        while parent is not None and self.nodes[parent].shared >= cached:
            parent = self.nodes[parent].parent
        self.nodes.append(
            Node(parent, 0 if parent is None else cached, prompt, output, cached, user)
        )
        self._within_boots.append(self.nodes[-1])
        self._guesses += 1
        self._recent[cache].appendleft(number)
        for blocks in (prompt // BLOCK_TOKENS, computed_blocks(prompt, output)):
            self._ending_at[cache, user, blocks] = number
        return number

    def _likely_parent(self, cached: int, user: str | None, cache: Hashable) -> int | None:
        """The tenant's request that ended just there, as a session's last turn does, or else the
        recent one that fits best. With neither, the prefix is older than the recording."""
        if (turn := self._ending_at.pop((cache, user, cached // BLOCK_TOKENS), None)) is not None:
            return turn
        nodes = self.nodes
        long_enough = (n for n in self._recent[cache] if nodes[n].prompt >= cached)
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


def _node(request: AdmittedRequest, share: Share, first: int) -> Node:
    lengths = request.prompt_tokens, request.output_tokens, request.cached_tokens
    if share.parent is None:
        return Node(None, 0, *lengths, request.user)
    # Records count whole blocks, but our engine also reuses a prompt's last part.
    in_part_block = 0 < request.cached_tokens - share.tokens < BLOCK_TOKENS
    shared = request.cached_tokens if in_part_block else share.tokens
    return Node(first + share.parent, shared, *lengths, request.user)


def _up_to_reply(request: AdmittedRequest, parent: AdmittedRequest, share: Share) -> int:
    """Between boots, a share is known only at the prompt's marks. If the parent's reply ends before
    the next mark, the prompt is taken to be its next turn, which repeats all of it."""
    end = computed_blocks(parent.prompt_tokens, parent.output_tokens) * BLOCK_TOKENS
    marks = (
        blocks * BLOCK_TOKENS for blocks in prompt_marks(request.prompt_tokens // BLOCK_TOKENS)
    )
    next_mark = min((mark for mark in marks if mark > share.tokens), default=0)
    return end if share.tokens < end < next_mark else share.tokens
