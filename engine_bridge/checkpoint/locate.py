"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import re
from collections.abc import Callable
from pathlib import Path

from engine_bridge.checkpoint.shards import shard_names
from engine_bridge.protocol.errors import BadInput

Progress = Callable[[str, float | None], None]

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def locate(model: str, weights: bool = True, progress: Progress | None = None) -> Path:
    """The folder with the model's config and tokenizer, and with `weights` its safetensors too.

    A complete cached copy is used as it is, with no call to the hub.
    """
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        if not (folder / "config.json").is_file():
            raise BadInput(f"{folder} has no config.json, so it is not a model's folder")
        return folder
    if folder.is_file():
        raise BadInput(f"{model} is a file; name the folder with config.json and the safetensors")
    if not _HUB_NAME.fullmatch(model):
        raise BadInput(f"the model {model!r} is neither a folder nor a hub name like owner/name")
    from engine_bridge.checkpoint import hub  # its client takes a while to import

    report = progress or (lambda text, fraction: None)
    cached = hub.cached_folder(model)
    if cached and _is_complete(cached, weights):
        return cached
    return hub.download(model, weights, report)


def locate_config(model: str) -> Path:
    """As `locate`, but a cached config.json is enough."""
    if _HUB_NAME.fullmatch(model) and not Path(model).exists():
        from engine_bridge.checkpoint import hub

        return hub.cached_folder(model) or hub.download_config(model)
    return locate(model, weights=False)


def _is_complete(folder: Path, weights: bool) -> bool:
    if not any((folder / name).is_file() for name in _TOKENIZERS):
        return False
    return not weights or all((folder / name).is_file() for name in shard_names(folder))
