from concurrent.futures import ThreadPoolExecutor

from engine_bridge.protocol.events import StepEvent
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
