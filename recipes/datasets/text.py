"""Large text files, read as a stream however they were saved."""

import codecs
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_text

MAX_FILE_BYTES = 8 * 2**30  # a week of Azure's chat trace is about 1 GiB
MAX_WIDE_FILE_BYTES = 2**30  # UTF-16 and UTF-32 files are read whole
MAX_RECORD_CHARS = 64 * 2**20
_CHUNK_CHARS = 2**20
_PACKED = {b"PK\3\4": "a zip archive or a workbook", b"PAR1": "a Parquet file"}


def _windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("stepdeck-windows-1252", _windows_1252)


def refusal(path: Path | str, line: int, cause: object) -> BadInput:
    return BadInput(f"{path}, line {line}: {cause}")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A column, key or role with its letter case, spaces and punctuation taken off."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


class TextFile:
    """Text with `\\n` line ends. `head` is its beginning, to tell the format by."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self.path = path
        self._stream = stream
        self.head = stream.read(_CHUNK_CHARS)
        if not self.head.strip():
            raise BadInput(f"{path} is empty")

    def chunks(self) -> Iterator[str]:
        size = 0
        for chunk in chain([self.head], iter(lambda: self._stream.read(_CHUNK_CHARS), "")):
            size += len(chunk)
            if size > MAX_FILE_BYTES:
                raise _too_large(self.path)
            yield chunk

    def lines(self) -> Iterator[str]:
        """Each line with its line end."""
        number, unfinished = 1, ""
        for chunk in self.chunks():
            whole, end, unfinished = (unfinished + chunk).rpartition("\n")
            yield from io.StringIO(whole + end, newline="\n")
            number += chunk.count("\n")
            if len(unfinished) > MAX_RECORD_CHARS:
                raise too_long(self.path, number)
        if unfinished:
            yield unfinished


def too_long(path: Path, line: int) -> BadInput:
    return refusal(path, line, f"longer than the limit of {MAX_RECORD_CHARS / 2**20:g} MiB")


def _too_large(path: Path) -> BadInput:
    return BadInput(f"{path} is larger than the limit of {MAX_FILE_BYTES / 2**30:g} GiB; split it")


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(path)
        with path.open("rb") as raw, _decoded(path, raw) as stream:
            yield TextFile(path, stream)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise BadInput(f"{path} is a damaged or cut gzip file") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _decoded(path: Path, raw: io.BufferedReader) -> IO[str]:
    start = raw.peek(1024)[:1024]
    if packed := _PACKED.get(start[:4]):
        raise BadInput(f"{path} is {packed}; save it as CSV or JSON Lines")
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    zipped = start.startswith(b"\x1f\x8b")
    if not zipped and (b"\0" in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))):
        return io.StringIO(read_text(path, MAX_WIDE_FILE_BYTES))
    data = gzip.GzipFile(fileobj=raw) if zipped else raw
    return io.TextIOWrapper(data, encoding="utf-8-sig", errors="stepdeck-windows-1252")
