"""What a costly grammar or body costs its own client, and spares the others."""

import json

import pytest

from engine_bridge.native.grammar import workers
from engine_bridge.native.grammar.constraints import BadConstraint, Constraint, grammar_of
from tests.engine_bridge.calls import Caller, eventually, refusal
from tests.engine_bridge.native.costly import CRASHING, wide
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint
from tests.engine_bridge.native.text.families import family_tokenizer

HI = [{"role": "user", "content": "Hi"}]
PAIR = {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "required": ["a", "b"]}


@pytest.fixture(scope="module")
def engine(start_module_engine, tmp_path_factory):
    config = CONFIGS["qwen3"] | {"vocab_size": 288, "num_hidden_layers": 1, "eos_token_id": 260}
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), config)
    family_tokenizer(folder, "qwen3")
    flags = {"kv_tokens": 4096, "threads": 1, "device": "cpu", "max_queued_tokens": 200_000}
    return Caller(start_module_engine(model=str(folder), **flags))


def complete(engine, **body):
    return engine.post("/v1/completions", json={"prompt": "a", "max_tokens": 200} | body)


@pytest.mark.parametrize("name", CRASHING)
def test_a_grammar_that_crashes_llguidance_gets_400(engine, name):
    error = refusal(complete(engine, structured_outputs=CRASHING[name]), 400)
    assert "cannot be used" in error["message"]
    reply = complete(engine, structured_outputs={"choice": ["fine"]})
    assert reply.json()["choices"][0]["text"] == "fine"


def test_a_stream_whose_grammar_the_engine_core_refuses_gets_400(engine):
    unknown_token = {"grammar": "start: <no_such_token>"}
    refusal(complete(engine, structured_outputs=unknown_token, stream=True, n=2), 400)
    reply = complete(engine, structured_outputs={"choice": ["fine"]}, stream=True)
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line[6:7] == "{"]
    assert "".join(event["choices"][0]["text"] for event in events) == "fine"


def test_a_check_that_outlasts_its_time_is_refused(monkeypatch):
    monkeypatch.setattr(workers, "QUICK_SECONDS", 0.001)
    assert grammar_of(Constraint.json_schema(wide(3000)["json"]))  # at the second try
    monkeypatch.setattr(workers, "SLOW_SECONDS", 0.002)
    with pytest.raises(BadConstraint, match="needs over"):
        grammar_of(Constraint.json_schema(wide(3001)["json"]))


def test_no_event_quotes_a_grammar(engine):
    error = refusal(complete(engine, structured_outputs={"grammar": "start: <my_pin_4821>"}), 400)
    assert "my_pin_4821" in error["message"]
    assert engine.endings()[-1].error == "the grammar cannot be used"


def test_each_choices_grammar_counts_against_the_queue(engine):
    longest = engine.status().max_model_len - 1
    with engine.open(prompt=[1], max_tokens=longest, ignore_eos=True, n=100):
        eventually(lambda: not engine.status().idle)
        reply = complete(engine, structured_outputs=wide(1000), n=128, max_tokens=1)
        assert "max_queued_tokens" in refusal(reply, 429)["message"]
    engine.until(idle=True)


def test_a_schema_beside_json_object_binds_each_choice_to_its_keys(engine):
    response_format = {"type": "json_object", "schema": PAIR | {"type": "object"}}
    reply = complete(engine, response_format=response_format, n=5, seed=1)
    assert [json.loads(each["text"]) for each in reply.json()["choices"]] == [{"a": 1, "b": 2}] * 5


def test_a_look_ahead_refuses_only_a_strict_tool_and_names_it(engine):
    def chat(strict):
        parameters = {"properties": {"a": {"type": "string", "pattern": "^(?!x)a"}}}
        function = {"name": "f", "parameters": parameters, "strict": strict}
        tools = [{"function": {"name": "e"}}, {"function": function}]
        body = {"messages": HI, "tools": tools, "tool_choice": "required", "max_tokens": 1}
        return engine.post("/v1/chat/completions", json=body)

    assert chat(strict=False).status_code == 200
    assert "in function 'f'" in refusal(chat(strict=True), 400)["message"]


def test_a_body_of_too_many_strings_is_refused_before_it_is_parsed(engine):
    assert "keys and strings" in refusal(complete(engine, stop=[""] * 600_000), 400)["message"]


def test_a_flood_of_unknown_parameters_is_refused_by_its_count(engine):
    reply = complete(engine, **dict.fromkeys(map(str, range(20_000)), 1))
    assert "20002 parameters" in refusal(reply, 400)["message"]
