import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_bridge.checkpoint.shards import INDEX, SINGLE, find_tensors
from engine_bridge.protocol.errors import BadInput
from tests.engine_bridge.native.runtime.tiny import CONFIGS, TINY, save_checkpoint

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path, CONFIGS["qwen2"])


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(change(tensors), folder / SINGLE)


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model."])
def test_prefixes(folder, prefix):
    rewrite(folder, lambda all_: {n.replace("model.", prefix): t for n, t in all_.items()})
    assert find_tensors(folder, TINY["qwen2"])["norm.weight"].key == f"{prefix}norm.weight"


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, f"lack {DOWN}"),
        (torch.zeros(64, 127), r"is \[64, 127\], but config.json calls for \[64, 128\]"),
        (torch.zeros(64, 16, dtype=torch.int32), "is I32; quantised"),
        (torch.zeros(64, 128, dtype=torch.float8_e4m3fn), "is F8_E4M3; quantised"),
    ],
    ids=["missing", "another size", "integers", "fp8"],
)
def test_a_tensor_that_does_not_match(folder, tensor, cause):
    rewrite(
        folder, lambda all_: {n: t for n, t in (all_ | {DOWN: tensor}).items() if t is not None}
    )
    with pytest.raises(BadInput, match=cause):
        find_tensors(folder, TINY["qwen2"])


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_file_cut_short(folder, kept):
    (folder / SINGLE).write_bytes((folder / SINGLE).read_bytes()[:kept])
    with pytest.raises(BadInput, match="cut short"):
        find_tensors(folder, TINY["qwen2"])


def test_pickles_are_never_loaded(folder):
    (folder / SINGLE).rename(folder / "pytorch_model.bin")
    with pytest.raises(BadInput, match="never loaded"):
        find_tensors(folder, TINY["qwen2"])


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("part-2.safetensors", "part-2.safetensors is missing"),
        ("../model.safetensors", "not a safetensors file beside it"),
        ("pytorch_model.bin", "not a safetensors file beside it"),
    ],
)
def test_an_index_that_points_elsewhere(folder, file, cause):
    (folder / SINGLE).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": {DOWN: file}}))
    with pytest.raises(BadInput, match=cause):
        find_tensors(folder, TINY["qwen2"])
