"""A GPU's defaults as the commands show them, on an estimated card."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from benchmarks.gpu.models import CONFIGS
from console.cli import main
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.launch import LocalEngine
from engine_bridge.native.replicas.cluster import join
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.launch import Cluster
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.simulator.estimate import simulated_cost
from tests.engine_bridge.calls import Caller, free_port
from tests.recipes.shortcuts import closed, recipe, run

ON_GPU = Policy(chunk=8192, max_num_seqs=256, overlap=True, admission="estimate").model_dump()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", str(tmp_path / "history.db"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama-3.1-8b"]))
    return str(tmp_path / "config.json")


@pytest.fixture
def stepdeck(model, capsys):
    def call(command):
        with pytest.raises(SystemExit) as exited:
            main(command.split())
        out, err = capsys.readouterr()
        assert not exited.value.code, err
        return json.loads(out)

    return call


def test_an_engine_starts_with_them_and_saves_only_what_was_chosen(
    model, start_engine, stepdeck, tmp_path
):
    (saved := tmp_path / "stepdeck.toml").write_text("overlap = true\n")
    url = start_engine(simulate="h100", model=model, max_num_seqs=16)
    with EngineClient(url) as client:
        status = client.status()
    assert (status.policy, status.default_policy) == (ON_GPU | {"max_num_seqs": 16}, ON_GPU)
    stepdeck(f"policy set admission=estimate --save --url {url} --json")
    policy = tomllib.loads(saved.read_text())["policy"]
    assert policy.items() >= {"overlap": True, "max_num_seqs": 16, "admission": "estimate"}.items()
    assert "chunk" not in policy


def test_each_kind_of_setting_wins(model, stepdeck, tmp_path, monkeypatch):
    def starts_with(flags=""):
        plan = stepdeck(f"plan-memory --model {model} --device cuda --memory 80GiB --json {flags}")
        return plan["weighted"]["policy"]

    assert starts_with() == ON_GPU
    (tmp_path / "stepdeck.toml").write_text('chunk = 1024\nadmission = "reserve"\n')
    monkeypatch.setenv("STEPDECK_MAX_NUM_SEQS", "16")
    assert starts_with("--no-overlap") == Policy().model_dump()


@pytest.mark.parametrize("served", [False, True], ids=["virtual time", "a started engine"])
def test_an_arm_that_names_nothing_has_them_whatever_the_others_name(model, tmp_path, served):
    arms = {"found": {}, "small": {"chunk": 1024}, "large": {"max_num_seqs": 512}}
    engine = {"model": model} | ({"simulate": "h100"} if served else {})
    chosen = recipe(closed(count=1), arms=arms, engine=engine, repeats=1)
    result = run(tmp_path, chosen, simulate=None if served else "h100")
    assert {t.arm: t.policy for t in result.trials} == {a: ON_GPU | c for a, c in arms.items()}


def test_replicas_on_unlike_cards_all_run_the_smaller_ones(model):
    first = Cluster(0, 2, 0, 1, "127.0.0.1", 1, free_port(), b"a-secret-for-this-test")
    large, small = (EngineOptions(simulate=g, model=model, replicas=2) for g in ("h100", "rtx4090"))
    modest = simulated_cost(small, Policy()).estimate.defaults
    joining = ThreadPoolExecutor(1).submit(join, replace(first, rank=1), small, Policy())
    with LocalEngine(large, Policy(), server=ServerOptions(port=0), cluster=first) as running:
        engine = Caller(running.url)
        assert engine.status().policy == modest.model_dump() != ON_GPU
        engine.complete([[1] * 8000, [2] * 8000], max_tokens=1)
        steps = engine.events(StepEvent)
        for replica in (0, 1):
            assert max(s.prefill_tokens for s in steps if s.replica == replica) == modest.chunk
    joining.result().communicate()
