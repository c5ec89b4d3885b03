"""The command that `capacity` prints, pasted into a shell."""

import json
import os
import shlex
import signal
import socket
import subprocess
import time

import pytest

from console.cli import main
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.options import DEFAULT_MODEL
from tests.vllm.environment import ROOT, STAND_IN, VLLM_ENV

START_TIMEOUT_S = 300


def test_it_starts_vllm_under_the_advised_policy(tmp_path, capsys):
    rows = "".join(f"{n / 4},{4000 if n % 4 == 3 else 100},200\n" for n in range(12))
    (trace := tmp_path / "trace.csv").write_text(f"timestamp_s,input_tokens,output_tokens\n{rows}")
    words = ["capacity", str(trace), "--simulate", "h100-dense", "--db", str(tmp_path / "h.db")]
    with pytest.raises(SystemExit):
        main([*words, "--short-first", "3", "--slo", "ITL max under 60 ms", "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["change"] and plan["launch"]["env"]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = plan["launch"]["command"].replace("MODEL", shlex.quote(DEFAULT_MODEL))
    variables = {
        "PATH": f"{VLLM_ENV / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN}",
        "STAND_IN_MS": "2,0.02,0.01",
        "STAND_IN_POOL_TOKENS": str(2**18),
    }
    with (log := tmp_path / "vllm.log").open("w") as output:
        vllm = subprocess.Popen(
            ["sh", "-c", f"exec {command} --port {port} --enforce-eager"],
            env=os.environ | variables | plan["launch"]["env"],
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not (status := status_at(port)):
            assert vllm.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        assert status.policy == plan["policy"]
    finally:
        if vllm.poll() is None:
            os.killpg(vllm.pid, signal.SIGKILL)
        vllm.wait()


def status_at(port):
    with EngineClient(f"http://127.0.0.1:{port}", timeout=5) as client:
        try:
            return client.status()
        except StepdeckError:
            return None
