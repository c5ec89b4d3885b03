"""Prompt files, recognised by their content: ShareGPT, OpenAI batch, JSON or CSV, plain text."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine_bridge.protocol.errors import BadInput, unknown
from recipes.datasets.counts import parse_count
from recipes.datasets.json_items import is_json, json_items
from recipes.datasets.layouts import find_layout
from recipes.datasets.rows import Message, PromptFile, PromptRow
from recipes.datasets.tables import possible_headers, table_rows
from recipes.datasets.text import TextFile, open_dataset, plain_name, refusal

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "observation"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "functioncall"), "assistant"
    ),
}
_CONVERSATION_KEYS = ("conversations", "conversation", "messages")
_TEXT_KEYS = ("prompt", "text")
_LIMIT_KEYS = ("maxtokens", "maxcompletiontokens", "maxoutputtokens")
_IS_A_TRACE = 'this is a trace, with lengths but no text; use a cell of kind "trace"'


def read_prompts(path: Path, count: int | None = None) -> PromptFile:
    """The file's prompts in order; with `count`, no more of it is read than that many need."""
    prompts: list[PromptRow] = []
    skipped, format_name = 0, ""
    with open_dataset(path) as file:
        container, items = _items(file)
        for number, (line, item) in enumerate(items, 1):
            # A minified array has every item on its first line.
            place = f"line {line}" if line >= number else f"line {line}, item {number}"
            try:
                known_format, prompt = _prompt(place, item)
            except ValueError as error:
                raise BadInput(f"{path}, {place}: {error}") from None
            format_name = format_name or known_format or container
            if (prompt.text or "").strip() or prompt.turns():
                prompts.append(prompt)
            else:
                skipped += 1
            if len(prompts) == count:
                break
    if not prompts:
        raise BadInput(f"{path} has no prompts")
    return PromptFile(str(path), format_name, prompts, skipped)


def _items(file: TextFile) -> tuple[str, Iterator[tuple[int, Any]]]:
    if is_json(file):
        return "JSON", json_items(file)
    for header in possible_headers(file):
        names = header.names
        if "prompt" in names and all(len(cell.split()) < 4 for cell in header.cells):
            rows = table_rows(file, header)
            return "CSV", ((line, dict(zip(names, cells, strict=False))) for line, cells in rows)
        if find_layout(names):
            raise refusal(file.path, header.line, _IS_A_TRACE)
    lines = enumerate(map(str.strip, file.lines()), 1)
    return "plain text", ((number, line) for number, line in lines if line)


def _prompt(place: str, item: object) -> tuple[str | None, PromptRow]:
    """The item as a prompt, with the name of its format if it has one."""
    if isinstance(item, str):
        return None, PromptRow(place, text=_text(item, "a prompt"))
    record = _record(item, "a prompt")
    batch = "body" in record
    if batch:
        if "embeddings" in str(record.get("url")).lower():
            raise ValueError("this request asks for embeddings, which generate no text")
        record = _record(record["body"], "body")
        if (given := record.get("input")) is not None:  # the Responses API
            said = given if isinstance(given, list) else [{"role": "user", "content": given}]
            system = {"role": "system", "content": record.get("instructions")}
            record["messages"] = [system, *said]
    format_name = "OpenAI batch" if batch else None
    limit = next((record[key] for key in _LIMIT_KEYS if record.get(key) not in (None, "")), None)
    max_tokens = None if limit is None else parse_count(limit, "max_tokens")
    if max_tokens == 0:
        raise ValueError("max_tokens must be at least 1")
    if key := _first_key(record, _CONVERSATION_KEYS):
        messages = _messages(record[key], key)
        prompt = PromptRow(place, messages=messages, max_tokens=max_tokens, one_request=batch)
        return format_name or (None if key == "messages" else "ShareGPT"), prompt
    if key := _first_key(record, _TEXT_KEYS):
        return format_name, PromptRow(place, text=_text(record[key], key), max_tokens=max_tokens)
    if find_layout(list(record)):
        raise ValueError(_IS_A_TRACE)
    found = ", ".join(record) or "nothing"
    raise ValueError(f"expected conversations, messages, prompt, text or body; found {found:.80}")


def _record(item: object, what: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError(f"{what} must be an object, not {item!r:.40}")
    return {plain_name(key): value for key, value in item.items()}


def _first_key(record: dict[str, Any], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in record), None)


def _messages(items: object, key: str) -> tuple[Message, ...]:
    if not isinstance(items, list):
        raise ValueError(f"{key} must be a list, not {items!r:.40}")
    messages = []
    asked = False
    for number, item in enumerate(items, 1):
        record = _record(item, f"message {number}")
        if (speaker := record.get("from", record.get("role"))) is None:
            raise ValueError(f"message {number} has neither `from` nor `role`")
        if not (role := _ROLES.get(plain_name(str(speaker)))):
            raise ValueError(f"message {number}: {unknown('role', f'{speaker!s:.40}', _ROLES)}")
        content = record.get("value", record.get("content"))
        if content is None and role != "user":
            continue  # a tool call
        text = _text(content, f"message {number}")
        asked = asked or (role == "user" and bool(text.strip()))
        # ShareGPT's long conversations are cut in pieces, and many a piece begins with a reply.
        if asked or role == "system":
            messages.append(Message(role, text))
    return tuple(messages)


def _text(content: object, what: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [part.get("text") for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise ValueError(f"{what} has a part that is not text, such as an image")
        content = "\n".join(parts)
    if not isinstance(content, str):
        raise ValueError(
            f"{what} must be text, not {'null' if content is None else repr(content):.40}"
        )
    # JSON can spell half of a surrogate pair, which no request could carry.
    return content if content.isascii() else content.encode(errors="replace").decode()
