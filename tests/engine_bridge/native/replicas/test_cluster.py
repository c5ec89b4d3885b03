import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from engine_bridge.native.replicas.cluster import from_environment, gather_ranks, join
from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.launch import Cluster
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from tests.engine_bridge.calls import (
    DEADLINE_S,
    Caller,
    eventually,
    finish,
    free_port,
    stream_events,
)

KEY = "a-secret-for-this-test"
OPTIONS = EngineOptions(simulate="rtx5090-qwen35", replicas=2)


def test_two_torchrun_nodes_serve_in_lockstep_and_drain(fast_cost, tmp_path):
    store, link, port = free_port(), free_port(), free_port()
    engine = Caller(f"http://127.0.0.1:{port}")
    with ExitStack() as stack:
        nodes = []
        for rank in (0, 1):
            command = (
                f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank {rank} "
                f"--master-addr 127.0.0.1 --master-port {store} -m console serve --lockstep "
                f"--port {port} --link-port {link} --simulate"
            )
            environment = os.environ | {"STEPDECK_CLUSTER_KEY": KEY}
            arguments = [sys.executable, *command.split(), fast_cost]
            nodes.append(subprocess.Popen(arguments, env=environment, cwd=tmp_path))
            stack.callback(nodes[-1].wait, DEADLINE_S)
            stack.callback(nodes[-1].terminate)
        while True:
            assert [node.poll() for node in nodes] == [None, None]
            try:
                began = engine.status().time
                break
            except Unavailable:
                time.sleep(0.1)
        assert engine.client.set_policy({"chunk": 8}).applied
        assert engine.complete([[1] * 16, [2] * 16]).json()["usage"]["completion_tokens"] == 8
        steps = engine.events(StepEvent)
        assert {(s.replica, s.prefill_tokens) for s in steps} == {(0, 8), (0, 0), (1, 8), (1, 0)}
        assert all(began - 5 < step.time < engine.status().time for step in steps)
        streams = [engine.open(max_tokens=300) for _ in nodes]
        eventually(lambda: sum(getattr(e, "phase", "") == "arrival" for e in engine.events()) == 4)
        for node in nodes:
            node.terminate()
        assert [len(stream_events(finish(stream)[1])) for stream in streams] == [300, 300]


async def test_only_the_shared_secret_joins_and_settings_must_agree(caplog):
    first = Cluster(0, 2, 0, 1, "127.0.0.1", 1, free_port(), KEY.encode())
    second = replace(first, rank=1)
    gathering = asyncio.create_task(gather_ranks(first, OPTIONS, Policy(), time.monotonic))
    with pytest.raises(BadInput, match="STEPDECK_CLUSTER_KEY the same"):
        await asyncio.to_thread(join, replace(second, key=b"another"), OPTIONS, Policy())
    assert "failed authentication" in caplog.text
    assert not gathering.done()
    with pytest.raises(BadInput, match="rank 1 and rank 0 differ in chunk"):
        await asyncio.to_thread(join, second, OPTIONS, Policy(chunk=8))
    with pytest.raises(BadInput, match="differ in chunk"):
        await gathering


def test_a_job_needs_a_secret_and_sets_the_number_of_replicas(monkeypatch):
    with pytest.raises(BadInput, match="only under torchrun"):
        from_environment(OPTIONS, ServerOptions(link_port=9))
    job = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "4", "MASTER_PORT": "29500"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match="--replicas is 2, but torchrun started 4"):
        from_environment(OPTIONS, ServerOptions(cluster_key=KEY))
    with pytest.raises(BadInput, match="set STEPDECK_CLUSTER_KEY"):
        from_environment(EngineOptions(), ServerOptions(cluster_key="short"))
