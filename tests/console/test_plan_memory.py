import json

import pytest

from console.cli import main

GLM = {
    "align": 1,
    "buckets": [
        {"layers": 34, "page_bytes": 1_122_304, "blocks": 6},
        {"layers": 12, "page_bytes": 692_736, "blocks": 25},
    ],
}
HYBRID = {"model_type": "gemma3_text", "sliding_window": 512, "max_position_embeddings": 4096}


@pytest.fixture
def stepdeck(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in (("glm.json", GLM), ("config.json", HYBRID)):
        (tmp_path / name).write_text(json.dumps(value))
    (tmp_path / "stepdeck.toml").touch()

    def run(line):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("flag", ["", "--json"])
def test_a_geometry(stepdeck, flag):
    code, out, _ = stepdeck(f"plan-memory --geometry glm.json {flag}")
    assert code == 0
    assert json.loads(out) == {
        "uniform": {"cost_bytes": 579_108_864, "groups": [3, 1]},
        "weighted": {"cost_bytes": 457_205_760, "groups": [5, 1]},
    }


@pytest.mark.parametrize(("pages", "cost"), [("fp8", 592_846_848), ("nvfp4", 457_205_760)])
def test_a_bundled_geometry_is_priced_beside_the_published_bytes(stepdeck, pages, cost):
    _, out, err = stepdeck(f"plan-memory --geometry glm-5.3-{pages}")
    assert json.loads(out)["weighted"]["cost_bytes"] == cost
    [line] = [line for line in err.splitlines() if line.startswith("weighted  ")]
    assert line.count(f"{cost:,}") == 2


def test_another_machine_from_a_config_alone(stepdeck):
    line = "plan-memory --model config.json --device cuda --memory 24GiB --request-tokens 160"
    code, out, _ = stepdeck(f"{line} --kv-cache-memory-bytes 1GiB --json")
    report = json.loads(out)
    assert (code, report["kernels"], report["free_bytes"]) == (0, "triton", 24 * 2**30)
    # 22 window layers and 4 full ones make 7 groups of up to 4, with pages of 64 KiB.
    uniform = report["uniform"]
    assert (uniform["groups"], uniform["block_bytes"]) == ([1, 6], 4 * 2**16)
    assert (uniform["cost_bytes"], uniform["waste_bytes"]) == (28 * 10 * 2**16, 2 * 10 * 2**16)
    assert uniform["requests"] == 2**30 // uniform["cost_bytes"]
    assert "a 160-token request" in stepdeck(line)[1]


def test_quantised_weights_leave_more_for_the_pool(stepdeck):
    line = "plan-memory --model config.json --device cpu --memory 8GiB"
    whole, int4 = (
        json.loads(stepdeck(f"{line} --json {flag}")[1]) for flag in ("", "--quantize int4")
    )
    assert (whole["quantize"], int4["quantize"]) == (None, "int4")
    assert int4["weighted"]["weights_bytes"] < 0.37 * whole["weighted"]["weights_bytes"]
    assert int4["weighted"]["pool_bytes"] > whole["weighted"]["pool_bytes"]
    assert "bfloat16 with int4 weights on cpu" in stepdeck(f"{line} --quantize int4")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--geometry glm.json --model x", "--model does not apply with --geometry"),
        ("--geometry config.json", "unknown key 'model_type'"),
        ("--geometry absent.json", "cannot read absent.json"),
        ("--model glm.json", "is not supported"),
        ("--model . --device cpu --memory 1GiB", "leave no room"),
        ("--model . --device cpu --memory 64GiB --request-tokens 5000", "context of 4096"),
        ("--model . --device cpu --memory 1GiB", "choose --quantize int8 or a smaller model"),
        ("--model . --device cuda --memory 80GiB --quantize int4", "checkpoint with --vllm"),
        ("--model . --device cpu --memory 64GiB --quantize int8 --dtype float32", "tuned CPU"),
        ("--model . --quantize int3", "int8"),
        ("--model . --memory plenty", "memory: "),
    ],
)
def test_refusals(stepdeck, line, cause):
    code, out, err = stepdeck(f"plan-memory {line}")
    assert (code, out) == (2, "")
    assert cause in err


def test_a_gpu_is_planned_by_parallel_size_and_cache_precision(stepdeck, tmp_path):
    llama = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
    llama |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    llama |= {"vocab_size": 128_256, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(llama))
    line = "plan-memory --model ./config.json --simulate h100"
    one, two, *_ = json.loads(stepdeck(f"{line} --json")[1])["sizes"]
    assert one["weights_bytes"] == pytest.approx(16.06e9, rel=0.01)
    assert one["requests"] == one["pool_bytes"] // 2**30  # 128 KiB a token
    (small,) = json.loads(stepdeck(f"{line} -tp 2 --kv-cache-dtype fp8 --json")[1])["sizes"]
    assert small["requests"] == pytest.approx(2 * two["requests"], abs=1)
    assert "vLLM on h100: estimated" in stepdeck(line)[1]


@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        ("--simulate h100-dense", "must name a GPU"),
        ("--kv-cache-dtype fp8", "simulate"),
        ("-dp 2", "use --replicas"),
        ("-pp=2", "go after `--`"),
    ],
)
def test_flags_that_do_not_apply_get_an_answer(stepdeck, flags, answer):
    code, _, err = stepdeck(f"plan-memory {flags}")
    assert code == 2 and answer in err
