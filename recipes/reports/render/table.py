"""Tables for a terminal: those of reports and those of commands."""

from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from engine_bridge.support.display import printable
from recipes.reports.document import Phrase, Table
from recipes.reports.render.palette import TONE_COLOURS

_GAP = 2
_FOLDED = 12  # the least width that a name is folded to


def phrase_text(phrase: Phrase) -> Text:
    return Text(printable(phrase.text), TONE_COLOURS[phrase.tone])


@dataclass
class FittedTable:
    """A rich table that drops spare columns and folds names, and so never cuts a figure."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = self.table.columns
        titles = [Text(printable(column.title)) for column in columns]
        rows = [[phrase_text(phrase) for phrase in row] for row in self.table.phrases()]
        widths = self._widths(titles, rows, options.max_width)
        first, *rest = widths
        # What is still too wide goes on in another table, under the same row names.
        while True:
            page, room = [first], options.max_width - widths[first]
            while rest and (len(page) == 1 or widths[rest[0]] + _GAP <= room):
                room -= widths[rest[0]] + _GAP
                page.append(rest.pop(0))
            drawn = RichTable(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
            )
            for i in page:
                side: JustifyMethod = "right" if columns[i].numeric else "left"
                drawn.add_column(titles[i], justify=side, overflow="fold", width=widths[i])
            for row in rows:
                drawn.add_row(*(row[i] for i in page))
            yield drawn
            if not rest:
                return
            yield ""

    def _widths(self, titles: list[Text], rows: list[list[Text]], room: int) -> dict[int, int]:
        """The width of each column that stays. Titles fold first, then cells, then long words."""
        columns, places = self.table.columns, range(len(titles))
        cells = [[row[i].plain for row in rows] for i in places]
        heads = [min(_longest_word([title.plain]), _FOLDED) for title in titles]
        whole = [max([heads[i], *map(cell_len, cells[i])]) for i in places]
        words = [
            whole[i] if columns[i].numeric else max(heads[i], _longest_word(cells[i]))
            for i in places
        ]
        least = [words[i] if columns[i].numeric else min(words[i], 2 * _FOLDED) for i in places]
        widths = {i: max(whole[i], titles[i].cell_len) for i in places}

        def too_wide() -> bool:
            return sum(widths.values()) + _GAP * (len(widths) - 1) > room

        for i in reversed(places):
            if columns[i].spare and sum(whole[k] + _GAP for k in widths) - _GAP > room:
                del widths[i]
        for floors in (
            whole,
            [max(w, min(n, _FOLDED)) for w, n in zip(words, whole, strict=True)],
            least,
        ):
            while too_wide() and (
                slack := {i: w - floors[i] for i, w in widths.items() if w > floors[i]}
            ):
                widths[max(slack, key=slack.__getitem__)] -= 1
        return widths


def _longest_word(texts: list[str]) -> int:
    return max((cell_len(word) for text in texts for word in text.split()), default=1)
