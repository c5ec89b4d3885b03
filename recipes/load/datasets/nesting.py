"""The rows of a JSON file, out of the objects that some tools wrap them in."""

from collections.abc import Iterator
from typing import Any

from recipes.load.datasets.json_items import json_items
from recipes.load.datasets.text import TextFile, plain_name, refusal

_WRAPPERS = {"data", "rows", "records", "items", "examples", "questions"}
_WRAPPERS |= {"prompts", "payloads", "requests"}
# An object with one of these is itself a row, whatever lists it has.
_ROW_KEYS = {"prompt", "text", "textinput", "messages", "conversation", "conversations", "body"}
_ROW_KEYS |= {"timestamp", "arrivedat", "unixtime", "question", "instruction"}
_MAX_DEPTH = 8


def json_rows(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, (line, item) in enumerate(json_items(file)):
        try:
            for row in _unwrapped(item, number, _MAX_DEPTH):
                yield line, row
        except (TypeError, KeyError):
            cause = "in a WEKA trace, t must be a number and hash_ids a list of whole numbers"
            raise refusal(file.path, line, cause) from None


def _unwrapped(item: Any, number: int, depth: int) -> Iterator[Any]:
    lists = []
    if type(item) is dict and depth:
        lists = [key for key, held in item.items() if type(held) is list]
        lists = [key for key in lists if plain_name(key) in _WRAPPERS]
    if len(lists) != 1 or not _ROW_KEYS.isdisjoint(map(plain_name, item)):
        yield item
        return
    key, rows = plain_name(lists[0]), item[lists[0]]
    for inner in rows:
        if key == "requests" and type(inner) is dict and "t" in inner:
            for row in _unwrapped(inner, number, depth - 1):
                yield _within(row, item, rows[0], number)
        else:
            whole = {"payload": inner} if key == "payloads" else inner
            yield from _unwrapped(whole, number, depth - 1)


def _within(row: dict[str, Any], group: dict[str, Any], first: Any, number: int) -> dict[str, Any]:
    """A nested WEKA request, with its time and hash ids made global to the file."""
    if "t" in group and first["t"] < group["t"]:  # the subagent's times count from its own start
        row = row | {"t": row["t"] + group["t"]}
    if group.get("hash_id_scope") == "local":
        row = row | {"hash_ids": [(number << 32) + each for each in row.get("hash_ids") or ()]}
    return row
