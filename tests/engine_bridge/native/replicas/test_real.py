from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.options import DEFAULT_MODEL
from tests.engine_bridge.calls import Caller
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint


def test_two_real_replicas_give_the_single_engines_greedy_output(start_engine, tmp_path):
    model = str(save_checkpoint(tmp_path, CONFIGS["llama"]))
    prompts = [list(range(n, 9 * n)) for n in range(1, 9)]
    outputs = []
    for replicas in (1, 2):
        flags = {"dtype": "float32", "device": "cpu", "kv_tokens": 2048, "chunk": 16}
        engine = Caller(start_engine(model=model, replicas=replicas, **flags))
        with ThreadPoolExecutor(replicas**2) as pool:
            asked = [pool.submit(engine.tokens, p, max_tokens=12, ignore_eos=True) for p in prompts]
        outputs.append([each.result() for each in asked])
    assert outputs[0] == outputs[1]
    assert len({token for tokens in outputs[0] for token in tokens}) > 8
    assert {step.replica for step in engine.events(StepEvent)} == {0, 1}


@pytest.mark.real_model
def test_the_default_model_answers_the_official_client(start_engine):
    url = start_engine(model=DEFAULT_MODEL, kv_tokens=2048, max_model_len=512)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def ask(**more):
        return client.chat.completions.create(model=DEFAULT_MODEL, messages=question, **more)

    whole = ask(temperature=0).choices[0]
    text = whole.message.content
    assert ("Paris" in text, "<|" in text, whole.finish_reason) == (True, False, "stop")
    chunks = ask(temperature=0, stream=True, stop="aris")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text.partition("aris")[0]
    drawn = [ask(seed=5, temperature=2, max_tokens=6, n=2).choices for _ in range(2)]
    assert drawn[0] == drawn[1]
    assert drawn[0][0].message != drawn[0][1].message
