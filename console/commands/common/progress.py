"""A sign of life from a command that is slow to answer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from console.commands.common.output import err

_QUIET_S = 1.0


@contextmanager
def working(doing: str = "Reading the history") -> Iterator[None]:
    """On a terminal, show what is being done and for how long, once that has taken a second.
    Print the result after the block."""
    columns = SpinnerColumn(), TextColumn(doing, markup=False), TimeElapsedColumn()
    shown = Progress(*columns, console=err, transient=True, redirect_stdout=False)
    shown.add_task(doing, total=None)
    timer = threading.Timer(_QUIET_S, shown.start)
    if err.is_terminal:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if shown.live.is_started:
            shown.stop()
