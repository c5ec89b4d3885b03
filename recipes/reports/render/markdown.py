"""Reports as GitHub's Markdown, ready for a pull request."""

import html
import re
from collections.abc import Iterator

from engine_bridge.support.display import printable
from recipes.reports.document import SIMULATED, Block, Bullets, Command, Phrase, Plot, Report, Table
from recipes.reports.render.lines import plain
from recipes.reports.render.text_charts import chart_lines

# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 64_000
_LONGEST_OPEN = 30  # lines of a section
_MOST_FOLDS = 6  # that show at first; the last holds any others

_MARKUP = re.compile(
    r"[\\`*\[\]|~$<>&]|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?=[\s#=-])|(?<=^\d)[.)](?=\s)"
)
# GitHub would turn these into a mention, a reference, an emoji or a link even when escaped.
_LIVE = re.compile(r"(@|#(?=\d)|:(?=//|[\w+-]+:)|www(?=\.))", re.IGNORECASE)
_WORD_JOINER = "\u2060"


def render_markdown(report: Report) -> str:
    top = [f"## {_escaped(report.title)}"]
    if report.facts:
        top.append(_escaped(" · ".join(report.facts)))
    if report.simulated:
        top.append(f"> **{SIMULATED}**")
    opened, folded = [*top, *_blocks(report.conclusion)], list[str]()
    room, left_out = MAX_CHARACTERS - sum(map(_size, opened)), 0
    for section in sorted(report.sections, key=lambda each: (each.detail, each.supporting)):
        if not (body := "\n\n".join(_blocks(section.blocks))):
            continue
        folds = section.detail or section.supporting or body.count("\n") > _LONGEST_OPEN
        part = _folded(section.title, body) if folds else f"### {_escaped(section.title)}\n\n{body}"
        if _size(part) > room:
            left_out += 1
            continue
        room -= _size(part)
        (folded if folds else opened).append(part)
    if len(folded) > _MOST_FOLDS:
        rest = folded[_MOST_FOLDS - 1 :]
        folded[-len(rest) :] = [_folded(f"{len(rest)} more sections", "\n\n".join(rest))]
    if left_out:
        folded.append(
            f"{left_out} more sections would not fit in a comment; the HTML report has all."
        )
    return "\n\n".join(opened + folded) + "\n"


def _size(part: str) -> int:
    """In bytes, which are never fewer than characters, with the empty line after it."""
    return len(part.encode()) + 2


def _folded(title: str, body: str) -> str:
    summary = _inert(html.escape(printable(title), quote=False))
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _inert(text: str) -> str:
    return _LIVE.sub(rf"\1{_WORD_JOINER}", text)


def _escaped(text: str) -> str:
    return _inert(_MARKUP.sub(r"\\\g<0>", printable(text).strip(" ")))


def _phrase(phrase: Phrase) -> str:
    text = _escaped(phrase.text)
    return f"**{text}**" if phrase.tone == "bad" and text else text


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _blocks(blocks: list[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Phrase():
                yield _phrase(block)
            case Command():
                yield _fenced(printable(block.text))
            case Bullets():
                yield "\n".join(f"- {_phrase(item)}" for item in block.items)
            case Table():
                rows = [
                    [_escaped(column.title) for column in block.columns],
                    ["--:" if column.numeric else "---" for column in block.columns],
                    *([_phrase(cell) for cell in row] for row in block.phrases()),
                ]
                yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
            case Plot(essential=True):
                yield _fenced("\n".join(plain(line).rstrip() for line in chart_lines(block, 78)))
