"""Text, JSON and TOML files as people save them."""

import gzip
import io
import json
import re
import tomllib
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from engine_bridge.protocol.errors import BadInput

MAX_SETTINGS_BYTES = 16 * 2**20

_START_BYTES = 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or a workbook; save it as CSV or JSON Lines",
    b"PAR1": "a Parquet file; save it as CSV or JSON Lines",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


@contextmanager
def open_text(path: Path, errors: str = "strict", *, is_log: bool = False) -> Iterator[IO[str]]:
    """Open a text file, gzipped or not, in the encoding of its start. Lines end in `\\n`.

    A log may hold any bytes between its lines, so it is never refused as not being text.
    """
    try:
        with io.BufferedReader(io.FileIO(path), _START_BYTES) as raw:
            zipped = raw.peek(2).startswith(b"\x1f\x8b")
            data = io.BufferedReader(gzip.GzipFile(fileobj=raw), _START_BYTES) if zipped else raw
            start = data.peek(_START_BYTES)
            for mark, kind in _NOT_TEXT.items():
                if start.startswith(mark):
                    raise BadInput(f"{path} is {kind}")
            encoding = _encoding_of(start)
            if encoding is None and not is_log:
                raise BadInput(f"{path} is not a text file; save it as UTF-8")
            yield io.TextIOWrapper(data, encoding or "utf-8", errors)
    except UnicodeError:
        raise BadInput(f"{path} changes its encoding part way; save it as UTF-8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise BadInput(f"{path} is a damaged or cut gzip file") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _encoding_of(start: bytes) -> str | None:
    """The encoding of a file's first bytes, or None if they are not text."""
    if start.isascii() and b"\0" not in start:
        return "utf-8"  # ASCII leaves nothing to detect, and chardet takes 60 ms to load
    import chardet

    return chardet.detect(start, max_bytes=_START_BYTES, include_encodings=_ENCODINGS)["encoding"]


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    with open_text(path) as stream:
        text = stream.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")
    return text


def read_utf8(path: Path) -> str:
    """The text of one of a model's own files. Programs write those, always in UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values


def read_json(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), path)


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        odd = _odd_character(text, error.lineno, error.colno)
        raise BadInput(f"{path}, line {error.lineno}: not valid JSON: {error.msg}{odd}") from None
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+), column (\d+)", str(error))
        odd = _odd_character(text, int(place[1]), int(place[2])) if place else ""
        raise BadInput(f"{path}: not valid TOML: {error}{odd}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None


def _odd_character(text: str, line: int, column: int) -> str:
    """Names the character at a syntax error unless it is ASCII: pasted ones only look like it."""
    found = "".join(text.split("\n")[line - 1 : line])[column - 1 : column]
    if found.isascii():
        return ""
    return (
        f"; the character there is U+{ord(found):04X} {unicodedata.name(found, '')}, so retype it"
    )
