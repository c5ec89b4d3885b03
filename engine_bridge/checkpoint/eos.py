"""The tokens that end a reply. Releases list them in any of three files, and seldom in all."""

from pathlib import Path

from engine_bridge.checkpoint.config import read_object
from engine_bridge.checkpoint.vocabulary import named_tokens, read_settings, read_tokenizer
from engine_bridge.protocol.errors import BadInput


def read_eos_tokens(folder: Path) -> frozenset[int]:
    """The EOS token ids. This also refuses an unusable tokenizer, so call it before loading."""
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
    tokenizer = read_tokenizer(folder)
    text = named_tokens(read_settings(folder)).get("eos_token")
    token = tokenizer.token_to_id(text) if text else None
    return set() if token is None else {token}
