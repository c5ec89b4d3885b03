"""Streams large dataset files as text, within size limits."""

import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import IO

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import open_text
from engine_bridge.support.parquet import is_parquet, open_as_json_lines

MAX_FILE_BYTES = 8 * 2**30  # a week of Azure's chat trace is about 1 GiB
MAX_RECORD_CHARS = 64 * 2**20
MAX_HELD_CHARS = 2**30  # of prompts; all of ShareGPT is about half of it
_CHUNK_CHARS = 2**20


def refusal(path: Path | str, line: int, cause: object) -> BadInput:
    return BadInput(f"{path}, line {line}: {cause}")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A column, key or role with its letter case, spaces and punctuation taken off."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def sendable(text: str) -> str:
    """The text without lone surrogates, which JSON can spell and no request could carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class TextBudget:
    """Counts the prompt text held in memory, and raises ValueError past the limit."""

    def __init__(self) -> None:
        self._characters = 0

    def add(self, *texts: str) -> None:
        self._characters += sum(map(len, texts))
        if self._characters > MAX_HELD_CHARS:
            limit = f"the limit of {MAX_HELD_CHARS:,} characters"
            raise ValueError(f"the prompts up to here pass {limit}; set count, or split the file")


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
def open_dataset(path: Path, errors: str = "strict") -> Iterator[TextFile]:
    with open_as_json_lines(path) if is_parquet(path) else open_text(path, errors) as stream:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _too_large(path)
        yield TextFile(path, stream)
