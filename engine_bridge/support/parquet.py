"""Parquet, which needs the optional pyarrow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import msgspec

from engine_bridge.protocol.errors import BadInput

_BATCH_ROWS = 1024


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise BadInput("Parquet needs pyarrow: pip install 'stepdeck[parquet]'")


def is_parquet(path: Path) -> bool:
    """False for a pipe, which a look would drain, and for a file that cannot be read."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


@contextmanager
def open_as_json_lines(path: Path) -> Iterator[IO[str]]:
    """The file's rows as JSON Lines, a row to a line, read a batch at a time."""
    require_pyarrow()
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            batches = map(_json_lines, file.iter_batches(_BATCH_ROWS, use_threads=False))
            yield io.TextIOWrapper(io.BufferedReader(_Joined(batches)), "utf-8")
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path} is a damaged or cut Parquet file: {error}") from None


def _json_lines(batch: Any) -> bytes:
    import pyarrow as pa

    # Python's dates hold no nanoseconds, which pandas writes by default.
    fields = [
        f.with_type(pa.string()) if pa.types.is_timestamp(f.type) else f for f in batch.schema
    ]
    return msgspec.json.Encoder().encode_lines(batch.cast(pa.schema(fields)).to_pylist())


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size
