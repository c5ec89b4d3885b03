"""A GPU's defaults as the commands show them, on an estimated card."""

import json
import tomllib

import pytest

from benchmarks.gpu.models import CONFIGS
from console.cli import main
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.policy import Policy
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
