import json

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig

from engine_bridge.checkpoint.config import read_shape, shape_of
from engine_bridge.checkpoint.eos import read_eos_tokens
from engine_bridge.protocol.errors import BadInput
from tests.engine_bridge.native.runtime.tiny import CONFIGS, MINISTRALS

FAMILIES = CONFIGS | MINISTRALS
LLAMA = CONFIGS["llama"]
SIZES = {key: LLAMA[key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
SPARSE = SIZES | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 4}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sparse", [False, True], ids=["old spelling", "keys left out"])
def test_a_config_reads_as_it_does_after_transformers_rewrites_it(family, sparse, tmp_path):
    config = SPARSE | {"model_type": FAMILIES[family]["model_type"]} if sparse else FAMILIES[family]
    AutoConfig.for_model(**json.loads(json.dumps(config))).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert read_shape(tmp_path) == shape_of(config)


def test_a_multimodal_gemma_lists_only_what_differs():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    shape = shape_of({"model_type": "gemma3", "text_config": text})
    assert (shape.vocab_size, shape.head_dim, shape.tied_embeddings) == (262_208, 256, True)
    full = [index for index, layer in enumerate(shape.layers) if layer.kind == "full"]
    assert full == [5, 11, 17, 23, 29]
    local, wide = shape.layers[0], shape.layers[5]
    assert (local.window, local.rope.theta, local.rope.factor) == (1024, 1e4, 1)
    assert (wide.window, wide.rope.theta, wide.rope.factor) == (0, 1e6, 8)


@pytest.mark.parametrize("text", MINISTRALS.values(), ids=MINISTRALS)
def test_mistral3_is_served_as_the_model_that_it_wraps(text):
    assert shape_of({"model_type": "mistral3", "text_config": text}) == shape_of(text)


def test_yarn_lengthens_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert shape_of(LLAMA | {"rope_scaling": yarn}).max_positions == 4096


REFUSED = {
    "another family": ({"model_type": "gpt2"}, "'gpt2' is not supported; .* llama, mistral"),
    "experts": ({"model_type": "qwen3_moe"}, "'qwen3_moe' is not supported"),
    "quantised": ({"quantization_config": {"quant_method": "awq"}}, r"quantised weights \(awq\)"),
    "quantised for MLX": ({"quantization": {"bits": 4}}, "quantised weights"),
    "rope": ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
    "rope with no factor": ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
    "rope as text": ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
    "odd heads": ({"head_dim": 7}, "cannot rotate 7"),
    "soft cap": ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is not supported"),
    "an encoder": ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    "activation": ({"hidden_act": "relu"}, "'relu' is not supported"),
    "layer type": ({"layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
    "too few layer types": ({"layer_types": ["full_attention"]}, "all 2 layers"),
    "missing": ({"hidden_size": None}, "hidden_size is missing"),
    "text for a number": ({"hidden_size": "64"}, "hidden_size must be a number"),
    "a fraction": ({"vocab_size": 2.5}, "vocab_size must be a whole number"),
    "zero": ({"num_attention_heads": 0}, "num_attention_heads must be a number above 0"),
    "text for a flag": ({"tie_word_embeddings": "false"}, "must be true or false"),
    "uneven heads": ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
    "endless": ({"num_hidden_layers": 10**12}, "at most 4096"),
}


@pytest.mark.parametrize(("change", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_cause(change, cause):
    with pytest.raises(BadInput, match=f"^config.json: .*{cause}"):
        shape_of(LLAMA | change)


def test_eos_tokens_come_from_every_file(tmp_path):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"eos_token_id": 0, "text_config": {"eos_token_id": 5}}')
    assert read_eos_tokens(tmp_path) == {0, 5}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    assert read_eos_tokens(tmp_path) == {0, 5, 7}
    added = {"added_tokens_decoder": {1: {"content": "<pad>"}, 2: {"content": "<end>"}}}
    for eos in ("<end>", {"content": "<end>"}):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(added | {"eos_token": eos}))
        assert read_eos_tokens(tmp_path) == {0, 5, 7, 2}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(BadInput, match="eos_token_id must be token ids"):
        read_eos_tokens(tmp_path)
