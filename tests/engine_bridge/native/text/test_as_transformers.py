"""Text in and out, against transformers' AutoTokenizer on the same folder."""

import random

import pytest
from transformers import AutoTokenizer

from engine_bridge.native.text.detokenizer import Detokenizer
from tests.engine_bridge.native.text.kinds import byte_level, llama_2, saved, unigram

PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
LISTED = {
    "260": {"content": "<s>", "special": True, "normalized": False},
    "261": {"content": "</s>", "special": False, "normalized": False},
    "262": {"content": "<think>", "special": False, "lstrip": True, "normalized": False},
    "263": {"content": "<x>", "special": True, "rstrip": True, "normalized": False},
}
ADDED = {"added_tokens_decoder": LISTED, "eos_token": "</s>"}
NAMED = {"eos_token": "</s>", "bos_token": "<s>", "additional_special_tokens": ["<x>"]}
# The tokenizer, its model's type, tokenizer_config.json and any other files.
FOLDERS = {
    "byte-level": (byte_level, "llama", PLAIN | ADDED, {}),
    "byte-level under Llama's class": (byte_level, "llama", LLAMA | ADDED, {}),
    "tokens that are only named": (byte_level, "llama", PLAIN | NAMED, {}),
    "the older layout": (
        byte_level,
        "llama",
        PLAIN | {"eos_token": "<s>"},
        {"added_tokens": {"<think>": 260, "</s>": 261}, "special_tokens_map": NAMED},
    ),
    "split special tokens": (
        byte_level,
        "llama",
        PLAIN | ADDED | {"split_special_tokens": True},
        {},
    ),
    "Llama 2": (llama_2, "llama", LLAMA | ADDED | {"legacy": False}, {}),
    "Llama 2, legacy": (llama_2, "llama", LLAMA | ADDED | {"legacy": True}, {}),
    "Llama 2, no first space": (llama_2, "llama", LLAMA | {"add_prefix_space": False}, {}),
    "Llama 2, add_bos_token off": (llama_2, "llama", LLAMA | {"add_bos_token": False}, {}),
    "Mistral": (llama_2, "mistral", LLAMA | ADDED | {"legacy": False}, {}),
    "unigram": (unigram, "llama", PLAIN | NAMED, {}),
}
WORDS = ["a", "b", " a", " ", "  ", "\n", "é", "世", "🙂", "<s>", "</s>", "<think>", "<x>", "<unk>"]


@pytest.fixture(scope="module", params=FOLDERS)
def pair(request, tmp_path_factory):
    make, model_type, settings, files = FOLDERS[request.param]
    folder, config = tmp_path_factory.mktemp("tokenizer"), {"model_type": model_type}
    ours = saved(folder, make(), tokenizer_config=settings, config=config, **files)
    return ours, AutoTokenizer.from_pretrained(folder)


def texts(count=150):
    draw = random.Random(0)
    return ["".join(draw.choices(WORDS, k=draw.randint(0, 7))) for _ in range(count)]


def streamed(tokenizer, context, tokens, special=False):
    detokenizer = Detokenizer(tokenizer, context, () if special else None)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("special", [True, False])
def test_text_is_encoded_and_decoded_alike(pair, special):
    ours, theirs = pair
    for text in texts():
        tokens = ours.encode(text, special)
        assert tokens == theirs.encode(text, add_special_tokens=special), text
        assert ours.decode(tokens, special) == theirs.decode(tokens, not special)


@pytest.mark.parametrize("special", [True, False])
def test_a_reply_starts_a_text_or_continues_its_prompt(pair, special):
    ours, theirs = pair
    for start, text in zip(texts()[::-1], texts(), strict=True):
        prompt, output = ours.encode(start + "</s>" * (len(text) % 12)), ours.encode(text, False)
        assert streamed(ours, [], output, special) == theirs.decode(output, not special)
        before, whole = (theirs.decode(each, not special) for each in (prompt, prompt + output))
        assert before + streamed(ours, prompt, output, special) == whole


def test_any_byte_level_tokens_decode_alike_however_broken(tmp_path):
    ours = saved(tmp_path, byte_level(), tokenizer_config=PLAIN | ADDED)
    theirs, draw = AutoTokenizer.from_pretrained(tmp_path), random.Random(0)
    likely = [*ours.encode("é世🙂\ufffd"), *range(256, 266)]  # the last ids have no token
    for _ in range(500):
        tokens = draw.choices(draw.choice([likely, range(266)]), k=draw.randint(1, 30))
        assert streamed(ours, [], tokens) == theirs.decode(tokens, skip_special_tokens=True)
