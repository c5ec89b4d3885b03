"""A sign of life from a command that is slow to answer."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from console.commands.common.output import err
from engine_bridge.support.display import printable
from engine_bridge.support.progress import listening

_QUIET_S = 1.0


@contextmanager
def working(doing: str = "Reading the history") -> Iterator[None]:
    """On a terminal, show what is being done and for how long, once that has taken a second. Work
    that reports a `stage` shows that instead, with its percentage. Print the result after the
    block."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    shown = Progress(*columns, console=err, transient=True, redirect_stdout=False)
    task = shown.add_task(printable(doing), total=None)

    def show_stage(stage: str | None, done: float | None) -> None:
        shown.update(task, description=printable(f"{stage}, {done:.0%}" if stage else doing))

    timer = threading.Timer(_QUIET_S, shown.start)
    if sys.stderr.isatty():  # under FORCE_COLOR, rich takes a pipe for a terminal
        timer.start()
    try:
        with listening(show_stage):
            yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        if shown.live.is_started:
            shown.stop()
