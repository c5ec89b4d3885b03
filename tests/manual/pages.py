"""The commands of a manual's page, and the output that it shows for each."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs" / "guides"

_BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_LINE_END = re.compile(r"(?<!\\)\n")
_RULE = re.compile("──|---")
_FIGURE = re.compile(r"[-+]?\d[\d,.:-]*(k|M|%| ?(ms|s|m|h|[KMG]?i?B)\b)?")
# Advice, alerts and table rows depend on the machine's timing in words as well as in figures.
_TIMED = re.compile(r"•|A trade-off|.* (caused \d|missed before)")


@dataclass
class Example:
    command: str
    shown: str = ""


def examples(page):
    for kind, block in _BLOCK.findall(page.read_text()):
        entries = _LINE_END.split(block) if kind == "sh" else re.split(r"(?m)^\$ ", block)
        for entry in filter(None, entries):
            typed, *shown = _LINE_END.split(entry, maxsplit=1)
            words = typed.replace("\\\n", "").partition(" # ")[0].split()
            yield Example(" ".join(words), *shown)


def missing(shown, output, exact):
    """The shown lines that the output lacks. `...` stands for what a page leaves out.

    Unless the output is `exact`, as in virtual time, figures may differ, and only titles, table
    headings and fixed sentences are compared.
    """

    def plain(text):
        return " ".join((text if exact else _FIGURE.sub("#", text)).split())

    lines = shown.splitlines() if exact else _stable_lines(shown)
    parts = [part for line in lines if not _RULE.match(line) for part in line.split("...")]
    return [part for part in parts if plain(part) not in plain(output)]


def _stable_lines(shown):
    for paragraph in shown.split("\n\n"):
        for line in paragraph.splitlines():
            if _RULE.match(line) or _TIMED.match(line):
                break
            yield line
