"""What is passed to vLLM, and what is refused before it starts. These need no vLLM."""

import json
import sys

import pytest

from console.cli import main
from engine_bridge.client import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.vllm_launcher import __main__ as launcher
from engine_bridge.vllm_launcher.command import DEVICE_TIMING
from engine_bridge.vllm_launcher.flags import read_flags
from engine_bridge.vllm_plugin import QUIET_VARIABLE
from recipes.load.schema import Recipe
from tests.engine_bridge.calls import eventually, free_port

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
LACKS_THE_FLAG = f"""
import argparse, sys
argparse.ArgumentParser().parse_args([word for word in sys.argv if word == "{DEVICE_TIMING}"])
"""
SERVES_NO_ROUTES = """
import http.server, os, sys
os.chdir(os.path.dirname(__file__))
address = "127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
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
        ("-- -asc=0", "--api-server-count 1"),
        ("-- --api_server_c=10", "--api-server-count 1"),
        ("-- --api_k secret", "give --api-key to stepdeck"),
        ("-- --uds=vllm.sock", "with --uds: its clients speak only TCP"),
        ("-- --headl", "with --headless: such a node has no API server"),
        ("-- -dpm", "with --data-parallel-multi-port-external-lb"),
        ("-- --enable_elastic_ep", "ranks come and go"),
        ("-- --grpc", "with --grpc: "),
        ("-- --grpc-port 5", "with --grpc-port: "),
        ("-- --ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("-- --ssl-cert-reqs=2", "demands a client certificate"),
        ("-- --ssl-certfile no.pem", "no.pem: [Errno 2]"),
        ("-- --config=vllm.yaml", "vLLM would ignore its config file"),
        ("-- --config no.yaml", "cannot read vLLM's --config no.yaml: No such file"),
    ],
)
def test_what_cannot_apply_is_refused_before_vllm_starts(capsys, vllm, flags, cause):
    assert cause in refusal(capsys, "serve", "--port", 0, "--vllm", vllm, *flags.split())
    assert not vllm.with_name("seen.json").exists()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("headless: true", "with --headless"),
        ("scheduler_cls: dynamo.Scheduler", "no other can be given"),
        ("port: 8000", "give --port to stepdeck"),
        ("api-key: [secret]", "give --api-key to stepdeck"),
        ("api-key: [secret", "not valid YAML"),
        ("- headless", "must hold `flag: value` lines"),
    ],
)
def test_vllms_config_file_is_checked_like_its_flags(capsys, vllm, lines, cause):
    (config := vllm.with_name("vllm.yaml")).write_text(lines)
    error = refusal(capsys, "serve", "--port", 0, "--vllm", vllm, "--", "--config", config)
    assert cause in error and "secret" not in error


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("enable-elastic-ep: true\nssl_certfile: a")
    flags = read_flags(["--no-enable-elastic-ep", "--ssl-certf", "b", "--config", str(config)])
    assert "--enable-elastic-ep" not in flags and flags["--ssl-certfile"] == "b"


def test_vllms_rust_api_server_is_refused(capsys, vllm, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    assert "unset VLLM_USE_RUST_FRONTEND" in refusal(capsys, "serve", "--port", 0, "--vllm", vllm)


def failed_start(vllm, flags=""):
    """The words and variables of the last start."""
    with pytest.raises(BadInput, match="the weights do not fit"):
        LocalEngine(EngineOptions(vllm=str(vllm), vllm_args=flags), Policy()).__enter__()
    seen = json.loads(vllm.with_name("seen.json").read_text())
    return seen["words"], seen["variables"]


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ("", True),
        ("--enable_logging_iteration_details", False),
        ("--no-enable-logging-iter", False),
        ("--disable-log-stats", False),
    ],
)
def test_device_timing_is_on_and_quiet_unless_the_user_has_chosen(vllm, flags, added):
    words, variables = failed_start(vllm, flags)
    assert (DEVICE_TIMING in words, QUIET_VARIABLE in variables) == (added, added)


def test_a_vllm_without_device_timing_is_started_without_the_flag(vllm):
    vllm.write_text(f"#!{sys.executable}\n{LACKS_THE_FLAG}\n{FAILS}")
    assert DEVICE_TIMING not in failed_start(vllm)[0]


def test_a_server_without_the_plug_in_ends_the_wait(capsys, vllm):
    vllm.write_text(f"#!{sys.executable}\n{SERVES_NO_ROUTES}")
    assert "has no /status" in refusal(capsys, "serve", "--port", 0, "--vllm", vllm)


@pytest.mark.parametrize("log", ["Starting to load model", "Application startup complete"])
def test_a_wait_is_told_of_and_ends_once_the_server_should_answer(monkeypatch, log):
    monkeypatch.setattr(launcher, "_REMIND_S", 0.05)
    monkeypatch.setattr(launcher, "_ANSWER_S", 0.05)
    notices, client = [], EngineClient(f"127.0.0.1:{free_port()}")
    script = f"import time; print({log!r}, flush=True); time.sleep(60)"
    vllm = launcher._Vllm([sys.executable, "-c", script], {}, notices.append)
    try:
        if "load" in log:
            eventually(lambda: vllm.answers(client) or "weights (" in notices[-1].text)
            assert notices[-1].text.endswith("s so far)")
        else:
            with pytest.raises(BadInput, match=r"its /status failed .* no engine answers"):
                eventually(lambda: vllm.answers(client))
    finally:
        vllm.stop()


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
