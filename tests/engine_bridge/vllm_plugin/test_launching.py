"""What is passed to vLLM, and what is refused before it starts. These need no vLLM."""

import json
import sys

import pytest

from console.cli import main
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from recipes.schema import Recipe

# It fails as vLLM does: a worker's error, and then the API server's, which only points at it.
FAILS = """
import json, os, pathlib, sys
seen = {"words": sys.argv[1:], "variables": dict(os.environ)}
seen["path"] = os.listdir(os.environ["PYTHONPATH"].split(os.pathsep)[0])
pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
print("ModuleNotFoundError: No module named 'optional'")
print("(EngineCore pid=1) INFO Loading safetensors checkpoint shards:  50% Completed | 1/2")
print("(EngineCore pid=1) ERROR 01-01 [core.py:9] ValueError: the weights do not fit")
print("RuntimeError: Engine core initialization failed. See root cause above.")
sys.exit(1)
"""


@pytest.fixture
def vllm(tmp_path):
    (path := tmp_path / "vllm").write_text(f"#!{sys.executable}\n{FAILS}")
    path.chmod(0o755)
    return path


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    assert exit.value.code == 2
    return capsys.readouterr().err


def test_flags_and_keys_reach_vllm_and_its_progress_and_error_come_back(vllm):
    options = EngineOptions(
        vllm=str(vllm), model="a/b", max_chunk=4096, vllm_args="-tp 2 --x '{ }'"
    )
    policy = Policy().merged({"decode_priority": "paced", "overlap": False})
    server, stages = ServerOptions(port=0, api_key="api-secret", admin_key="admin-secret"), []
    with pytest.raises(BadInput, match=r"code 1\nValueError: the weights do not fit\nRuntime"):
        LocalEngine(options, policy, lambda *stage: stages.append(stage), server).__enter__()
    assert stages[-1] == ("vLLM is loading the weights", 0.5)
    seen = json.loads(vllm.with_name("seen.json").read_text())
    line, variables = " ".join(seen["words"]), seen["variables"]
    assert seen["words"][:2] + seen["words"][-4:] == ["serve", "a/b", "-tp", "2", "--x", "{ }"]
    assert "--max-num-batched-tokens 4096" in line and "--no-async-scheduling" in line
    assert "secret" not in line and "STEPDECK_CHUNK" not in variables
    assert (variables["VLLM_API_KEY"], variables["STEPDECK_ADMIN_KEY"]) == (
        "api-secret",
        "admin-secret",
    )
    assert variables["STEPDECK_DECODE_PRIORITY"] == "paced"
    assert sorted(seen["path"]) == ["engine_bridge", "stepdeck_rules-0.dist-info"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-tokens 99", "kv_tokens does not apply with vllm"),
        ("--simulate rtx5090-qwen35", "vllm does not apply with simulate"),
        ("--max-queue 5", "max_queue does not apply with vllm"),
        ("--admission reserve", "admission is fixed"),
        ("-- --port=1", "give --port to stepdeck"),
        ("-- --scheduler-cls a.B", "no other can be given"),
        ("-- --api-server-count 2", "--api-server-count 1"),
    ],
)
def test_what_cannot_apply_is_refused_before_vllm_starts(capsys, vllm, flags, cause):
    assert cause in refusal(capsys, "serve", "--port", 0, "--vllm", vllm, *flags.split())
    assert not vllm.with_name("seen.json").exists()


def test_vllms_flags_need_a_vllm(capsys, tmp_path):
    assert "name one with --vllm" in refusal(capsys, "serve", "--port", 0, "--", "--enforce-eager")
    assert "is no executable" in refusal(capsys, "serve", "--port", 0, "--vllm", tmp_path)


def test_a_recipe_may_give_flags_but_no_executable():
    recipe = {
        "name": "r",
        "cells": [{"kind": "closed", "count": 1, "prompt_tokens": 8, "output_tokens": 2}],
    }
    assert Recipe.parse(recipe | {"engine": {"vllm_args": ["--enforce-eager"]}}).engine
    for table in ({"engine": {"vllm": "sh"}}, {"arms": {"a": {"engine": {"vllm": "sh"}}}}):
        with pytest.raises(BadInput, match="cannot name an executable"):
            Recipe.parse(recipe | table)
