"""Finds the least whole number that passes a slow test, in few tries from a guess."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Boundary:
    """Strides away from its guess, and then bisects. The caller makes each try, so that several
    searches can share the cores."""

    guess: int
    most: int
    too_few: int = 0
    enough: int | None = None
    room: int = 0  # how far below `enough` the answer seems to lie
    _tries: int = 0
    _has_failed: bool = False

    @property
    def next_try(self) -> int | None:
        """None once `enough` is the answer, which is None if not even `most` passes."""
        stride: int = 2 ** max(0, self._tries - 1)
        if self.enough is None:
            rising = (
                self.too_few + stride if self._has_failed else max(self.guess, self.too_few + 1)
            )
            return min(rising, self.most) if self.too_few < self.most else None
        if self.enough - self.too_few <= 1:
            return None
        middle = (self.too_few + self.enough) // 2
        return middle if self._has_failed else max(self.enough - max(stride, self.room), middle)

    def record(self, number: int, passes: bool) -> None:
        self._tries += 1
        if passes:
            self.enough = number
        else:
            self.too_few, self._has_failed = number, True
