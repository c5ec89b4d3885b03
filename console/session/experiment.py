"""A recipe, an A/B or a tuning that the console started, and how far it has got."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from console.session.jobs import Job
from console.session.settings import Settings
from recipes.results.notes import from_plain
from recipes.results.progress import Progress
from recipes.results.runs import RunResult
from recipes.results.tuning import Tuning
from storage.db.records import RunKind


class Experiment:
    def __init__(
        self, title: str, arguments: Sequence[str], settings: Settings, kind: RunKind = "recipe"
    ) -> None:
        """`arguments` are those of the `stepdeck` command that does the work."""
        self.title = title
        self._expected_kind = kind  # typed flags may make it another
        self.progress: Progress | None = None
        self.result: RunResult | None = None  # so far
        self.tuning: Tuning | None = None
        self.announced = False  # the operator has been told that it ended
        command = [*arguments, "--db", str(settings.db), "--progress-json"]
        self.job = Job("console", command, settings, self._take)

    @property
    def kind(self) -> str:
        return (self.progress and self.progress.kind) or self._expected_kind

    @property
    def is_switchback(self) -> bool:
        return self.kind == "switchback"

    @property
    def on_real_traffic(self) -> bool:
        """Whether it sends no load of its own."""
        return self.kind in ("switchback", "replay")

    @property
    def fraction(self) -> float:
        return self.progress.fraction if self.progress else 0.0

    @property
    def run_id(self) -> int | None:
        return self.progress.run_id if self.progress else None

    @property
    def complete(self) -> bool:
        """Whether the job ended by itself, with something to report."""
        if self.job.running or self.job.cancelled:
            return False
        return bool(self.tuning or (self.result and self.result.status == "finished"))

    def _take(self, line: bytes) -> None:
        with suppress(msgspec.DecodeError):  # a plug-in may print
            self.progress = progress = from_plain(msgspec.json.decode(line), Progress)
            self.result = progress.result or self.result
            self.tuning = progress.tuning or self.tuning
