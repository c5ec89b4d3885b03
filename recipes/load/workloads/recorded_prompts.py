"""Prompts that share what a recording's did, and those that were cached before they began."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from engine_bridge.telemetry.prefix_records import BLOCK_TOKENS
from recipes.load.datasets.prefix_tree import PrefixTree
from recipes.load.workloads.draws import Stream
from recipes.load.workloads.prompts import EarlierReply, Filler, RequestSpec


class Placed(NamedTuple):
    node: int
    replica: int | None = None  # that served it, where a load keeps that


class RecordedPrompts:
    def __init__(self, tree: PrefixTree, seed: int, scale: float = 1.0) -> None:
        self._tree, self._seed, self._scale = tree, seed, scale
        self._part = cache(self._new_part)  # a session's turns all hold its earlier parts

    def prompt(self, number: int, length: int) -> list[Filler]:
        """A request's prompt. One that was clipped to `length` still has as many new tokens."""
        node = self._tree.nodes[number]
        new = min(length, self._scaled(node.prompt) - self._scaled(node.shared))
        shared = _first(self.opening(node.parent, node.shared), length - new)
        rest = length - sum(piece.length for piece in shared)
        return [*shared, Filler((self._seed, Stream.PROMPT, number), rest)] if rest else shared

    def warm(self, sent: Iterable[Placed], earlier: Sequence[Placed] = ()) -> list[RequestSpec]:
        """What the caches held before the `sent` requests, least recently used first.

        That is the `earlier` requests, if they are known, and any prefix that a request found
        cached although none before it had it. Of those the first to be needed goes in last, which
        is the order in which all survive if any order lets them.
        """
        tree = self._tree.within_boots()
        nodes, older = tree.nodes, []
        reached: dict[tuple[int | None, int], int] = {}  # on each replica, into each owner's part
        for number, replica in sorted([*earlier, *sent], key=lambda each: each.node):
            node = nodes[number]
            for owner, _ in islice(tree.owners(number, node.cached), 1):
                had = reached.get((replica, owner), nodes[owner].shared)
                if node.cached - had >= BLOCK_TOKENS:
                    older.append(self._warming(number, node.cached, replica))
            for owner, end in tree.owners(number, node.prompt + node.output):
                if reached.get((replica, owner), 0) >= end:
                    break
                reached[replica, owner] = end
        continued = {
            Placed(parent, replica)
            for number, replica in earlier
            if (parent := nodes[number].parent) is not None
            and nodes[number].shared + BLOCK_TOKENS >= nodes[parent].prompt + nodes[parent].output
        }
        return older[::-1] + [
            self._warming(number, nodes[number].prompt + nodes[number].output, replica)
            for number, replica in earlier
            if (number, replica) not in continued
        ]

    def _warming(self, number: int, length: int, replica: int | None) -> RequestSpec:
        return RequestSpec(tuple(self.opening(number, length)), 1, 1, replica=replica)

    def opening(self, number: int | None, length: int) -> list[Filler]:
        """The first `length` tokens of a request's prompt and reply."""
        owners = list(self._tree.owners(number, length))
        return [piece for owner in reversed(owners) for piece in self._part(*owner)]

    def _new_part(self, number: int, end: int) -> list[Filler]:
        node, key = self._tree.nodes[number], (self._seed, Stream.PROMPT, number)
        start, reply, end = map(self._scaled, (node.shared, min(end, node.prompt), end))
        pieces = Filler(key, reply - start), EarlierReply((*key, 0, 1), end - reply)
        return [piece for piece in pieces if piece.length > 0]

    def _scaled(self, position: int) -> int:
        return round(position * self._scale)


def _first(pieces: Iterable[Filler], length: int) -> list[Filler]:
    kept = []
    for piece in pieces:
        if length <= 0:
            break
        kept.append(piece if piece.length <= length else type(piece)(piece.key, length))
        length -= piece.length
    return kept
