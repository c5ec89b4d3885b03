"""Text, JSON and TOML files as people save them."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from engine_bridge.protocol.errors import BadInput

MAX_SETTINGS_BYTES = 16 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """The file's text with `\\n` line ends, from UTF-8, marked UTF-16 or -32, or Windows-1252."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")
    marked = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ("utf-8-sig", "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise BadInput(f"{path} is not a text file; save it as UTF-8")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values


def read_json(path: Path, max_bytes: int = MAX_SETTINGS_BYTES) -> Any:
    try:
        return json.loads(read_text(path, max_bytes), object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except ValueError as error:
        raise BadInput(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}: nested too deeply") from None
