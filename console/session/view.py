"""Which part of the past the operator is looking at."""

from dataclasses import dataclass

from recipes.monitor.series import ZOOMS, column_of


@dataclass
class View:
    zoom: int = 1
    replica: int | None = None  # None is the total
    cursor: float | None = None  # None follows the newest moment
    width: int = 72  # columns on screen
    _edge: float = 0.0  # the time of the last column, while there is a cursor

    @property
    def column_s(self) -> float:
        return ZOOMS[self.zoom]

    @property
    def span_s(self) -> float:
        return self.column_s * self.width

    def moment(self, now: float) -> float:
        return now if self.cursor is None else self.cursor

    def last_column(self, now: float) -> int:
        return column_of(now if self.cursor is None else self._edge, self.zoom)

    def place(self, time: float, now: float, earliest: float) -> None:
        """Put the cursor at `time`, scrolling no more than it takes to show it."""
        edge = now if self.cursor is None else self._edge
        self.cursor = min(max(time, earliest), now)
        self._edge = min(max(edge, self.cursor), self.cursor + self.span_s - self.column_s * 2)

    def centre(self, time: float, now: float) -> None:
        self.cursor, self._edge = time, max(time, min(now, time + self.span_s / 2))

    def zoom_by(self, levels: int, now: float) -> None:
        self.zoom = min(max(self.zoom + levels, 0), len(ZOOMS) - 1)
        if self.cursor is not None:
            self.centre(self.cursor, now)

    def follow(self) -> None:
        self.cursor = None
