import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.protocol.errors import BadInput

CHAT = [
    {"role": "system", "content": "Be <brief> & {{ kind }}."},
    {"role": "user", "content": " Grüße\n"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "2 + 2?"},
]
TEMPLATE = """{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson(indent=1) }}
        {% continue %}
    {% elif message.role == 'tool' %}
        {{ raise_exception('no tools here') }}
    {% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}{{ seen.turns }} {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}{{ strftime_now('%%') }}{{ thinking | default('on') }}{% endif %}
"""


def save(folder, **config):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
    config |= special | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(str(folder), 0)


def assert_as_transformers(folder, **variables):
    # AutoTokenizer swaps in its class's own pre-tokenizer, and so drops SmolLM2's rule for digits.
    from transformers import PreTrainedTokenizerFast

    ours, theirs = load_tokenizer(str(folder), 0), PreTrainedTokenizerFast.from_pretrained(folder)
    for text in ("Hello, world", " two  spaces\n\n12345 世界🙂", theirs.eos_token + "x"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text), True) == theirs.decode(theirs.encode(text))
    for chat in (CHAT, CHAT[1:2]):
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, **variables)
        assert ours.encode(ours.render_chat(chat, variables), False) == expected["input_ids"]


@pytest.mark.parametrize("place", ["config", "list", "file"])
def test_a_template_renders_as_in_transformers_wherever_it_is_kept(tmp_path, place):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    save(tmp_path, chat_template={"config": TEMPLATE, "list": named, "file": "stale"}[place])
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert_as_transformers(tmp_path, thinking="off")


@pytest.mark.real_model
def test_the_default_model_reads_as_in_transformers():
    from engine_bridge.checkpoint.locate import locate
    from engine_bridge.protocol.options import DEFAULT_MODEL

    assert_as_transformers(locate(DEFAULT_MODEL, weights=False))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template; use /v1/completions"),
        ("{% for %}", "cannot be read"),
        (TEMPLATE, "refused these messages: no tools here"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_serve_says_why(tmp_path, template, cause):
    with pytest.raises(BadInput, match=cause):
        save(tmp_path, chat_template=template).render_chat([{"role": "tool", "content": ""}], {})


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"has no tokenizer\.json"):
        load_tokenizer(str(tmp_path), 0)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(BadInput, match="is not a tokenizer"):
        load_tokenizer(str(tmp_path), 0)
