"""Puts a chat's system and developer messages where its template will show them."""

from typing import Any

from engine_bridge.native.text.markup import Markup

_ROLES = ("system", "developer")


def place_system_messages(messages: list[dict[str, Any]], markup: Markup) -> list[dict[str, Any]]:
    """Merge them into one first message if there is a developer's, as vLLM does, or if the template
    would refuse or drop one. If it has no system message at all, they start the first turn."""
    given = [message for message in messages if message["role"] in _ROLES]
    if not given:
        return messages
    only_first = len(given) == 1 and given[0] is messages[0]
    shown = markup.shows_system if only_first else markup.shows_later_system
    if shown and all(message["role"] == "system" for message in given):
        return messages
    text = "\n\n".join(message["content"] for message in given if message["content"])
    rest = [message for message in messages if message["role"] not in _ROLES]
    if markup.shows_system:
        return [{"role": "system", "content": text}, *rest]
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{"role": "user", "content": text}, *rest]
