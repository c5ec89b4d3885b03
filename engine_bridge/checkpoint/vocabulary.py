"""A checkpoint's tokenizer: tokenizer.json, and what transformers adds from the other files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from engine_bridge.checkpoint.config import read_object
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_utf8

TOKENIZER = "tokenizer.json"
NO_TOKENIZER = (
    f"has no {TOKENIZER}; make one with transformers' AutoTokenizer.save_pretrained, in a "
    "folder with the model"
)

# In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LLAMA_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized", "special")


def optional_object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.is_file() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json. In the older layout, special_tokens_map.json overrides it."""
    settings = optional_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | optional_object(folder / "special_tokens_map.json")


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of `eos_token` and its like, which a chat template may use."""
    return {name: token.content for name, token in _named(settings).items()}


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (path := folder / TOKENIZER).is_file():
        raise BadInput(f"{folder} {NO_TOKENIZER}")
    source, settings = read_utf8(path), read_settings(folder)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"{path} is not a tokenizer: {error}") from None
    # Some tokenizers were saved with these on, which would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = settings.get("split_special_tokens") is True
    if _uses_llama_spacing(folder, settings, tokenizer):
        settings = _LLAMA_DEFAULTS | settings
        _apply_llama_spacing(tokenizer, settings)
    try:
        _add_tokens(tokenizer, folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadInput(
            f"{folder}: the tokenizer's added tokens cannot be read: {error!r}"
        ) from None
    return tokenizer


def _uses_llama_spacing(folder: Path, settings: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer handles spaces as Llama's does. Mistral's models and some byte-level
    ones name Llama's class too, but follow their own tokenizer.json."""
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return False
    model_type = str(optional_object(folder / "config.json").get("model_type"))
    is_mistral = model_type.startswith(("mistral", "ministral"))
    return not is_mistral and "ByteLevel" not in repr(tokenizer.decoder)


def _apply_llama_spacing(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Handle spaces as the settings say. Older files put one after every special token."""
    prefixed = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed:
        steps.append(decoders.Strip(" ", 1))
    tokenizer.decoder = decoders.Sequence(steps)


def _add_tokens(tokenizer: Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    named = list(_named(settings).values())
    special = [*named, *_extra(settings)]
    listed = tokenizer.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        entries = settings["added_tokens_decoder"].items()
        listed |= {int(number): _token(entry) for number, entry in entries}
    else:
        texts = {token.content for token in special}
        for text, number in optional_object(folder / "added_tokens.json").items():
            listed.setdefault(number, AddedToken(text, special=text in texts))
    tokens = [listed[number] for number in sorted(listed)]
    has_role, known = {token.content for token in named}, {token.content for token in tokens}
    for token in tokens:
        token.special |= token.content in has_role
    # All are added again, since a changed normalizer changes how they are matched.
    tokenizer.add_tokens(tokens + [token for token in special if token.content not in known])


def _token(entry: str | dict[str, Any], **fixed: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **fixed)
    options = {key: entry[key] for key in _MATCHING if key in entry}
    return AddedToken(entry["content"], **options | fixed)


def _named(settings: dict[str, Any]) -> dict[str, AddedToken]:
    entries: dict[str, Any] = dict.fromkeys(_ROLES)
    entries |= {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        entries |= extra
    return {
        name: _token(entry, special=True)
        for name, entry in entries.items()
        if isinstance(entry.get("content") if isinstance(entry, dict) else entry, str)
    }


def _extra(settings: dict[str, Any]) -> Iterator[AddedToken]:
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(entries := settings.get(key), list):
            yield from (_token(entry, special=True) for entry in entries)
