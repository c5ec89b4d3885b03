"""vLLM's iteration log (`--enable-logging-iteration-details`), read line by line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import open_text, read_json

_MAX_LINE_CHARS = 2**16
_MAX_ARRAY_BYTES = 2**28
_DECODER = json.JSONDecoder(strict=False)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ITERATION = re.compile(
    r"Iteration\((\d{1,15})\): (\d{1,9}) context requests, (\d{1,9}) context tokens, "
    r"(\d{1,9}) generation requests, \d+ generation tokens"
    r"(?:, iteration elapsed time: (\d{1,9}(?:\.\d+)?) ms|(?: \(dummy\))?(?=, \w+ KV cache|$))"
)
_ENGINE = re.compile(r"(?:Engine |EngineCore_(?:DP)?)(\d{1,4})\b")
_STAMP = re.compile(r"(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
_DATED = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?: ?(Z|UTC|[+-]\d\d:?\d\d)\b)?")
_UNIX = re.compile(r"(\d{10})(?:\d{3}){0,3}(?:\.\d*)?")  # in any unit from seconds to nanoseconds
# The keys of Python's JSON formatters, and of the programs that collect a container's output.
_MESSAGE_KEYS = ("message", "msg", "log", "textpayload", "text", "line", "event", "body")
_TIME_KEY = re.compile(
    r"[@_]*(?:asc|date|event|log|realtime)?_?(?:time(?:_?stamp)?|ts|date|created)"
)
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

    @property
    def has_clock(self) -> bool:
        return bool(self._unix)

    def __iter__(self) -> Iterator[Iteration]:
        for number, line in enumerate(self._lines(), 1):
            if "Iteration(" not in line:
                if self.model is None and (named := _MODEL.search(line)):
                    self.model = named[1]
                continue
            line = " ".join(_COLOUR.sub("", self._as_text(line, number)).split())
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

    def _as_text(self, line: str, number: int) -> str:
        """A JSON record as a line of text: its times and its process, and then its message."""
        lead, brace, rest = line.partition("{")
        record = None
        if "Iteration(" in rest:
            with suppress(ValueError, RecursionError):
                record, _ = _DECODER.raw_decode(brace + rest)
        if not record:
            return line
        fields = {key.lower(): value for key, value in record.items()}
        holders = (fields.get(key) for key in (*_MESSAGE_KEYS, *fields))
        message = next((held for held in holders if "Iteration(" in str(held)), "")
        times = [
            _dated(value) for key, value in fields.items() if _TIME_KEY.fullmatch(key) and value
        ]
        names = [str(value) for key, value in fields.items() if "process" in key]
        inner = self._as_text(message if type(message) is str else json.dumps(message), number)
        text = " ".join([lead, *times, *names, inner])
        if times and not (_DATED.search(text) or _STAMP.search(text)):
            cause = f"its time {times[0]!r:.40} is neither ISO 8601 nor a Unix time"
            raise BadInput(f"{self.path}, line {number}: {cause}")
        return text

    def _clock(self, prefix: str, number: int) -> float:
        """The line's Unix time, by the fullest of its clocks. vLLM's own has no year, so the
        file's last change gives that."""
        if dated := max(_DATED.finditer(prefix), key=lambda found: bool(found[1]), default=None):
            try:
                moment = datetime.fromisoformat(dated[0].replace(" UTC", "Z").replace("UTC", "Z"))
                self._unix = max(self._unix, moment.replace(microsecond=0).timestamp())
            except (ValueError, OverflowError):
                raise BadInput(f"{self.path}, line {number}: {dated[0]} is no date") from None
            return self._unix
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
            start = text.read(256)
        if re.match(r'\s*\[\s*\{\s*"', start):  # as clouds export their logs
            yield from map(json.dumps, read_json(self.path, _MAX_ARRAY_BYTES))
            return
        if re.match(r'\s*\{\n\s*"', start):
            raise BadInput(f"{self.path} has records of several lines; join them with `jq -c .`")
        with open_text(self.path, "replace", is_log=True) as text:
            while line := text.readline(_MAX_LINE_CHARS):
                yield line
                while line and not line.endswith("\n"):
                    line = text.readline(_MAX_LINE_CHARS)


def _dated(time: Any) -> str:
    """A record's time as text, with a Unix time as a date."""
    unix = _UNIX.fullmatch(str(time))
    return datetime.fromtimestamp(int(unix[1]), UTC).isoformat() if unix else str(time)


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
