"""The tokens that end a reply. Releases list them in any of three files, and seldom in all."""

from pathlib import Path

import msgspec

from engine_bridge.checkpoint.config import read_object
from engine_bridge.protocol.errors import BadInput


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def read_eos_tokens(folder: Path) -> frozenset[int]:
    tokens = _tokenizer_eos(folder)
    for path in filter(Path.is_file, (folder / "config.json", folder / "generation_config.json")):
        config = read_object(path)
        for part in (config, config.get("text_config")):
            given = part.get("eos_token_id") if isinstance(part, dict) else None
            listed = given if isinstance(given, list) else [] if given is None else [given]
            if any(type(token) is not int for token in listed):
                raise BadInput(f"{path}: eos_token_id must be token ids, not {given!r:.40}")
            tokens.update(listed)
    return frozenset(tokens)


def _tokenizer_eos(folder: Path) -> set[int]:
    settings, vocabulary = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (settings.is_file() and vocabulary.is_file()):
        return set()
    eos = read_object(settings).get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    try:
        added = msgspec.json.decode(vocabulary.read_bytes(), type=_Tokenizer).added_tokens
    except (msgspec.DecodeError, OSError) as error:
        raise BadInput(f"cannot read {vocabulary}: {error}") from None
    return {token.id for token in added if token.content == text}
