"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from engine_bridge.checkpoint import hub
from engine_bridge.checkpoint.shards import shard_names
from engine_bridge.checkpoint.vocabulary import TOKENIZER
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.launch import OnLoading

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def locate(model: str, weights: bool = True, progress: OnLoading | None = None) -> Path:
    """The folder with the model's config and tokenizer, and with `weights` its safetensors too."""
    report = progress or (lambda text, fraction: None)
    if (folder := locate_offline(model, weights)) is None:
        return hub.download(model, weights, report)
    if lacking := files_to_fetch(model, folder):
        try:
            hub.download(model, False, report)
        except StepdeckError as error:
            cause = f" ({error})" if isinstance(error, BadInput) else ""
            raise Unavailable(
                f"the cached {model} lacks {' and '.join(lacking)}, which the hub did not give"
                f"{cause}. Without them, replies could be worded or ended wrongly: start once "
                f"with the hub in reach, or, if the model has no such files, give --model {folder}"
            ) from None
    return folder


def files_to_fetch(model: str, folder: Path) -> list[str]:
    """The files that a start must still ask the hub for, although `folder` has the weights."""
    return [] if _named_folder(model) else hub.never_asked_for(model, folder)


def locate_offline(model: str, weights: bool) -> Path | None:
    """A folder, or a copy in the cache that can be served, found with no call to the hub."""
    if folder := _named_folder(model):
        return folder
    cached = hub.cached_folder(model)
    if cached is None or not (cached / TOKENIZER).is_file():
        return None
    needed = shard_names(cached) if weights else []
    return cached if all((cached / name).is_file() for name in needed) else None


def locate_config(model: str) -> Path:
    """A model's config.json alone. `model` may also name that file."""
    path = os.path.expanduser(model)  # noqa: PTH111 (Path's raises for an unknown user)
    if path.lower().endswith(".json") and not _is(Path.is_dir, path):
        return Path(path)
    folder = _named_folder(model) or hub.cached_folder(model) or hub.download_config(model)
    return folder / "config.json"


def _named_folder(model: str) -> Path | None:
    """The local folder that `model` names, or None for a hub name."""
    path = os.path.expanduser(model)  # noqa: PTH111
    if model and _is(Path.is_dir, path):
        if not _is(Path.is_file, f"{path}/config.json"):
            raise BadInput(f"{path} has no readable config.json, so it is not a model's folder")
        return Path(path)
    if _is(Path.is_file, path):
        raise BadInput(f"{path} is a file; name the folder with config.json and the safetensors")
    if not _HUB_NAME.fullmatch(model):
        raise BadInput(f"the model {model!r} is neither a folder nor a hub name like owner/name")
    return None


def _is(test: Callable[[Path], bool], path: str) -> bool:
    try:
        return test(Path(path))
    except OSError:  # a name too long, or a folder that may not be entered
        return False
