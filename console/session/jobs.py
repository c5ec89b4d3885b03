"""Recipes, tuning and demo traffic run as child processes, so load never shares our event loop."""

import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence

import msgspec

from console.session.settings import PREFIX, Settings
from engine_bridge.support.children import Child, read_config, when_parent_leaves

STOP_SECONDS = 60  # a cancelled run first puts the engine's policy back


class _Command(msgspec.Struct):
    module: str
    arguments: list[str]
    environment: dict[str, str]


class Job(Child):
    """Runs `python -m module arguments`. It is interrupted, as by Ctrl-C, when the console ends."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        settings: Settings,
        on_line: Callable[[bytes], object] = lambda line: None,
    ) -> None:
        self.cancelled = False
        keys = {"API_KEY": settings.api_key, "ADMIN_KEY": settings.admin_key}
        environment = {PREFIX + name: key for name, key in keys.items() if key}
        super().__init__(__name__, _Command(module, list(arguments), environment), on_line)

    @property
    def running(self) -> bool:
        return self.exit_code is None

    @property
    def complaint(self) -> str:
        """Why the job failed, from the end of its standard error."""
        return "\n".join(self.last_lines).rpartition("stepdeck: ")[2] or f"it {self.how_it_ended}"

    def cancel(self) -> None:
        self.cancelled = True
        self.hang_up()

    def stop(self, patience_s: float = STOP_SECONDS) -> None:
        self.cancelled = True
        super().stop(patience_s)


def _run_command() -> None:
    command = read_config(_Command)
    os.environ.update(command.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    when_parent_leaves(lambda: os.kill(os.getpid(), signal.SIGINT))
    sys.argv[1:] = command.arguments
    runpy.run_module(command.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_command()
