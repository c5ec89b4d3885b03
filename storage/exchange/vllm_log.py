"""vLLM's iteration log (`--enable-logging-iteration-details`), read line by line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import open_text

_MAX_LINE_CHARS = 2**16
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ITERATION = re.compile(
    r"Iteration\((\d{1,15})\): (\d{1,9}) context requests, (\d{1,9}) context tokens, "
    r"(\d{1,9}) generation requests, \d+ generation tokens"
    r"(?:, iteration elapsed time: (\d{1,9}(?:\.\d+)?) ms|(?: \(dummy\))?(?=, \w+ KV cache|$))"
)
_ENGINE = re.compile(r"(?:Engine |EngineCore_(?:DP)?)(\d{1,4})\b")
_STAMP = re.compile(r"(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
_MODEL = re.compile(r"with config: model='([^']{1,300})'")


@dataclass(frozen=True, slots=True)
class Iteration:
    engine: int
    index: int
    prefill_reqs: int
    prefill_tokens: int
    decode_reqs: int
    elapsed_ms: float
    logged_unix: float  # to the second; 0 in a log with no clock


class VllmLog:
    """A log's iterations, to be read once. The other attributes fill in meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model: str | None = None
        self.damaged_lines: list[int] = []
        self.untimed = 0  # iterations with no elapsed time, which are left out
        self._stamp: tuple[str, ...] = ()
        self._moment: datetime | None = None
        self._unix = 0.0

    def __iter__(self) -> Iterator[Iteration]:
        for number, line in enumerate(self._lines(), 1):
            if "Iteration(" not in line:
                if self.model is None and (named := _MODEL.search(line)):
                    self.model = named[1]
                continue
            line = " ".join(_COLOUR.sub("", line).split())
            # Two engines that write at once can share a line.
            start = 0
            for match in _ITERATION.finditer(line):
                prefix, start = line[start : match.start()], match.end()
                engines = _ENGINE.findall(prefix)
                index, prefill_reqs, prefill_tokens, decode_reqs = map(int, match.groups()[:4])
                if match[5] is None:
                    self.untimed += bool(prefill_tokens or decode_reqs)
                    continue
                yield Iteration(
                    engine=int(engines[-1]) if engines else 0,
                    index=index,
                    prefill_reqs=prefill_reqs,
                    prefill_tokens=prefill_tokens,
                    decode_reqs=decode_reqs,
                    elapsed_ms=float(match[5]),
                    logged_unix=self._clock(prefix, number),
                )
            if not start:
                self.damaged_lines.append(number)

    def _clock(self, prefix: str, number: int) -> float:
        """The line's Unix time. vLLM logs no year, so the file's last change gives it."""
        stamps = _STAMP.findall(prefix)
        if stamps and stamps[-1] != self._stamp:
            self._stamp = stamps[-1]
            near = self._moment or datetime.fromtimestamp(self.path.stat().st_mtime)
            latest = near + timedelta(days=180 if self._moment else 2)
            self._moment = _latest_before(latest, *map(int, self._stamp))
            if self._moment is None:
                raise BadInput(f"{self.path}, line {number}: its time is not MM-DD HH:MM:SS")
            self._unix = max(self._unix, self._moment.timestamp())
        return self._unix

    def _lines(self) -> Iterator[str]:
        with open_text(self.path, "replace", is_log=True) as text:
            while line := text.readline(_MAX_LINE_CHARS):
                yield line
                while line and not line.endswith("\n"):
                    line = text.readline(_MAX_LINE_CHARS)


def _latest_before(latest: datetime, month: int, day: int, *clock: int) -> datetime | None:
    hour, minute, second = clock
    for year in range(latest.year, latest.year - 9, -1):  # far enough for any 29 February
        try:
            moment = datetime(year, month, day, hour, minute, second)
        except ValueError:
            continue
        if moment <= latest:
            return moment
    return None
