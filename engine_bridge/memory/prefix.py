"""The longest cached prefix that every cache group can restore."""

from dataclasses import dataclass

from engine_bridge.step.hashes import PageKeys
from engine_bridge.step.layout import CacheGroup, CacheLayout
from engine_bridge.step.plan import NULL_BLOCK

Index = list[dict[bytes, int]]


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """Cached state for the first `tokens` tokens, by group."""

    tokens: int
    shared: list[list[int]]  # the first entries of each group's block table
    to_copy: dict[int, int]  # blocks that the request will write to, so it needs its own


def first_visible_page(group: CacheGroup, position: int, page_tokens: int) -> int:
    """The earliest page that the token at `position` attends to."""
    return max(0, position - group.window + 1) // page_tokens if group.kind == "window" else 0


def miss(layout: CacheLayout) -> PrefixHit:
    return PrefixHit(0, [[] for _ in layout.groups], {})


def find_hit(
    layout: CacheLayout, index: Index, keys: PageKeys, length: int, copy: bool
) -> PrefixHit:
    """The longest hit that leaves at least the last token to compute, for its logits."""
    size = layout.page_tokens
    recurrent = [i for i, group in enumerate(layout.groups) if group.kind == "recurrent"]
    if recurrent and not copy:
        return miss(layout)
    most = (length - 1) // size
    page_keys = keys.pages(most)
    pages = _restorable_pages(layout, index, page_keys, most)
    shared: list[list[int]] = []
    for group, blocks in zip(layout.groups, index, strict=True):
        first = first_visible_page(group, pages * size, size)
        visible = [] if group.kind == "recurrent" else page_keys[first:pages]
        shared.append([NULL_BLOCK] * first + [blocks[key] for key in visible])
    if recurrent:
        states = {i: index[i][page_keys[pages - 1]] for i in recurrent if pages}
        return PrefixHit(pages * size, shared, states)
    if copy and pages == most and length - 1 > pages * size:
        last = keys.ending_at(length)
        if all(last in blocks for blocks in index):
            return PrefixHit(
                length - 1, shared, {i: blocks[last] for i, blocks in enumerate(index)}
            )
    return PrefixHit(pages * size, shared, {})


def shared_tokens(layout: CacheLayout, index: Index, keys: PageKeys, length: int) -> int:
    """The end of the last page that a prompt shares with an earlier one, restorable or not."""
    pages = (length - 1) // layout.page_tokens
    page_keys = keys.pages(pages)
    while pages and not any(page_keys[pages - 1] in blocks for blocks in index):
        pages -= 1
    return pages * layout.page_tokens


def _restorable_pages(layout: CacheLayout, index: Index, keys: list[bytes], pages: int) -> int:
    """Shorten the prefix for each group in turn, until all of them agree."""
    size = layout.page_tokens
    while True:
        agreed = pages
        for group, blocks in zip(layout.groups, index, strict=True):
            if group.kind == "recurrent":
                while pages and keys[pages - 1] not in blocks:
                    pages -= 1
            else:
                needed = range(first_visible_page(group, pages * size, size), pages)
                pages = next((page for page in needed if keys[page] not in blocks), pages)
        if pages == agreed:
            return pages
