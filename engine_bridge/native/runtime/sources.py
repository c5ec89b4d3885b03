"""Weight sources: safetensors files, or seeded random tensors."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import torch
from safetensors import safe_open
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.shards import find_tensors
from engine_bridge.checkpoint.tensors import EMBEDDING, HEAD, tensor_sizes
from engine_bridge.protocol.errors import BadInput

# Gives the tensor for a name in `tensor_sizes`.
TensorSource = Callable[[str], Tensor]


def file_source(folder: Path, shape: ModelShape) -> TensorSource:
    """Weights from safetensors. A tensor may be a view of the mapped file, so copy what is kept."""
    tensors = find_tensors(folder, shape)

    def read(name: str) -> Tensor:
        # Opened each time, so that the pages of tensors already packed leave memory.
        with safe_open(tensors[name].path, "pt") as file:
            tensor: Tensor = file.get_tensor(tensors[name].key)
        return tensor

    return read


def as_stored(folder: Path, shape: ModelShape) -> ModelShape:
    """The shape, untied if the stored head differs from the embedding, as in transformers."""
    if not shape.tied_embeddings:
        return shape
    untied = replace(shape, tied_embeddings=False)
    try:
        source = file_source(folder, untied)
    except BadInput:
        return shape
    return shape if torch.equal(source(HEAD), source(EMBEDDING)) else untied


def random_source(
    shape: ModelShape, seed: int = 0, device: torch.device | str = "cpu"
) -> TensorSource:
    """Weights for tests and benchmarks: exact in bfloat16, and strong enough that state matters."""
    sizes = tensor_sizes(shape)

    def draw(name: str) -> Tensor:
        generator = torch.Generator(device).manual_seed(crc32(name.encode(), seed))
        noise = torch.randn(sizes[name], generator=generator, device=device)
        if name.endswith("A_log"):
            noise = noise * 0.5 - 3
        elif name.endswith("norm.weight"):
            noise = noise * 0.2 + 1 - (0 if "linear_attn" in name else shape.norm_offset)
        elif name.endswith("embed_tokens.weight"):
            noise *= shape.hidden_size**-0.5 * 2 / shape.embedding_scale
        else:
            noise *= noise.shape[-1] ** -0.5 * 1.5
        return noise.bfloat16()

    return draw
