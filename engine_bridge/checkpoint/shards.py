"""Which safetensors file holds each tensor, checked against the shape before any is read."""

from dataclasses import dataclass
from pathlib import Path

from engine_bridge.checkpoint.config import read_object
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import EMBEDDING, HEAD, tensor_sizes
from engine_bridge.protocol.errors import BadInput

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
NO_SAFETENSORS = (
    f"has no {SINGLE}; pickled (.bin, .pth) and GGUF weights are never loaded, so choose a "
    "safetensors release"
)

# Where transformers 5 and 4 put the text model of a multimodal one, and then a plain model's place.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_HEADS = (HEAD, f"language_model.{HEAD}")
_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    dtype: str
    size: tuple[int, ...]


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    files = read_object(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise BadInput(f"{folder / INDEX} has no weight_map")
    names = sorted(set(map(str, files.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise BadInput(f"{folder / INDEX}: {name!r:.80} is not a safetensors file beside it")
    return names


def find_tensors(folder: Path, shape: ModelShape) -> dict[str, StoredTensor]:
    """Where each tensor of `tensor_sizes` is stored. Others, as a vision tower's, are ignored."""
    stored = {
        tensor.key: tensor for name in shard_names(folder) for tensor in _contents(folder / name)
    }
    prefix = next((prefix for prefix in _PREFIXES if prefix + EMBEDDING in stored), "model.")
    found = {}
    for name, size in tensor_sizes(shape).items():
        keys = _HEADS if name == HEAD else (prefix + name,)
        tensor = next((stored[key] for key in keys if key in stored), None)
        if tensor is None:
            raise BadInput(f"{folder}: the weights lack {keys[0]}, which config.json calls for")
        if tensor.dtype not in _FLOATS:
            raise BadInput(
                f"{tensor.path}: {tensor.key} is {tensor.dtype}; quantised weights are not "
                "supported, so choose this model's bfloat16 or float16 release"
            )
        if tensor.size != size:
            raise BadInput(
                f"{tensor.path}: {tensor.key} is {list(tensor.size)}, but config.json calls for "
                f"{list(size)}"
            )
        found[name] = tensor
    return found


def _contents(path: Path) -> list[StoredTensor]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        if path.name == SINGLE:
            raise BadInput(f"{path.parent} {NO_SAFETENSORS}")
        raise BadInput(f"{path} is missing, though {INDEX} lists it")
    try:
        with safe_open(path, "numpy") as file:
            parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(path, key, part.get_dtype(), tuple(part.get_shape()))
                for key, part in parts.items()
            ]
    except (SafetensorError, OSError) as error:
        raise BadInput(
            f"cannot read {path} ({error}); it may be cut short or a Git LFS pointer, so fetch "
            "it again"
        ) from None
