"""Prompt files, recognised by their content: JSON, a table or plain text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.parquet import is_parquet
from recipes.load.datasets.json_items import is_json
from recipes.load.datasets.nesting import json_rows
from recipes.load.datasets.prompt_items import ItemReader
from recipes.load.datasets.prompt_tables import prompt_header
from recipes.load.datasets.reading import NO_FORMAT_OPTIONS, FormatOptions, Reading
from recipes.load.datasets.rows import PromptFile, PromptRow
from recipes.load.datasets.tables import TOTALS, TableRows
from recipes.load.datasets.text import TextBudget, TextFile, open_dataset, refusal

_LINES = "plain text, a prompt on each line"

Items = Iterator[tuple[int, Any]]


def read_prompts(
    path: Path, count: int | None = None, stated: FormatOptions = NO_FORMAT_OPTIONS
) -> PromptFile:
    """The file's prompts in order; with `count`, no more of it is read than that many need."""
    prompts: list[PromptRow] = []
    skipped_at: list[int] = []
    held = TextBudget()
    with open_dataset(path) as file:
        container, items, table = _items(file, stated)
        reader = ItemReader(stated.prompt_column, table.header.separator if table else ",")
        for number, (line, item) in enumerate(items, 1):
            try:
                for prompt in reader.prompts(item):
                    held.add(*prompt.texts)
                    if prompt.is_empty:
                        skipped_at.append(len(prompts))
                    else:
                        prompts.append(prompt)
            except ValueError as error:
                # A minified array has every item on its first line.
                place = f"line {line}" if line >= number else f"line {line}, item {number}"
                raise BadInput(f"{path}, {place}: {error}") from None
            if count and len(prompts) >= count:
                break
    if not prompts:
        raise BadInput(f"{path} has no prompts")
    names = reader.spellings
    reading = Reading(
        " and ".join(reader.formats),
        container,
        tuple(names[key] for key in reader.used if key in names),
        tuple(name for key, name in names.items() if key not in reader.used),
    )
    return PromptFile(
        source=str(path),
        reading=reading if container else Reading(_LINES),
        prompts=prompts,
        skipped_at=skipped_at,
        passed_over=table.passed_over if table else 0,
        whole=not count or len(prompts) < count,
    ).first(count)


def _items(file: TextFile, stated: FormatOptions) -> tuple[str, Items, TableRows | None]:
    if stated.format == "json" or (not stated.format and is_json(file)):
        return "Parquet" if is_parquet(file.path) else "JSON", json_rows(file), None
    if stated.format != "text":
        _refuse_json_under_a_title(file)
        if header := prompt_header(file, stated):
            table = TableRows(file, header)
            return header.container, _records(table), table
    lines = enumerate(map(str.strip, file.lines()), 1)
    return "", ((number, line) for number, line in lines if line), None


def _records(table: TableRows) -> Items:
    names = table.header.cells
    for line, cells in table:
        # A first cell such as `sum` may as well be a row's category, beside its prompt.
        if len(cells) > 1 and cells[0] in TOTALS and not "".join(cells[1:]).strip(" .,0123456789"):
            table.passed_over += 1
        elif "".join(cells).strip(" :-"):  # not the rule under a Markdown table's header
            yield line, dict(zip(names, cells, strict=False))


def _refuse_json_under_a_title(file: TextFile) -> None:
    lines = [line.strip() for line in file.head.split("\n", 100)[:100] if line.strip()]
    if sum(line.startswith('{"') for line in lines) > len(lines) / 2 or lines[1:3] == ["[", "{"]:
        advice = 'remove it, or set format = "text" if each line is a prompt'
        raise refusal(file.path, 1, f"there is text above the JSON; {advice}")
