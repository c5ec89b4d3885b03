"""`run`, `ab` and `recipes`, as processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from engine_bridge.client.engine import EngineClient
from storage.history import History

SIMULATE = ("--simulate", "rtx5090-qwen35")
RECIPE = """
[arms.small]
chunk = 64
[arms.large]
chunk = 256
[[cells]]
kind = "closed"
prompt_tokens = 256
output_tokens = 150
count = 1
[[criteria]]
metric = "ttft_p50_ms"
expect = "no_worse"
"""


@pytest.fixture
def spawn(tmp_path):
    (tmp_path / "mine.toml").write_text(RECIPE)
    (tmp_path / "stepdeck.toml").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("STEPDECK_")}
    environment |= {"STEPDECK_DB": "history.db", "PYTHONPATH": str(Path(__file__).parents[2])}
    return lambda *words: subprocess.Popen(
        [sys.executable, "-P", "-m", "console", *words],
        cwd=tmp_path,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


@pytest.fixture
def stepdeck(spawn):
    def finished(*words, codes=(0,)):
        process = spawn(*words)
        out, err = process.communicate()
        assert process.returncode in codes, err
        assert "Traceback" not in err
        return json.loads(out) if "--json" in words else out + err

    return finished


@pytest.fixture(scope="module")
def client(start_module_engine, fast_cost):
    with EngineClient(start_module_engine(simulate=fast_cost, chunk=777)) as client:
        yield client


def test_the_json_has_the_promised_keys_and_repeats_exactly(stepdeck):
    first, second = (stepdeck("run", "mine.toml", *SIMULATE, "--json") for _ in range(2))
    assert first.keys() >= {"format_version", "run_id", "trials", "comparisons", "explanations"}
    assert (first["simulated"], first["verdict"]) == (True, "pass")
    assert first["verdicts"] == {"large": "pass"}
    trial_keys = {"cell", "arm", "repeat", "valid", "problems", "output_hash", "metrics"}
    assert first["trials"][0].keys() >= trial_keys
    figures = {"cell", "arm", "metric", "baseline", "value", "change", "low", "high", "outcome"}
    assert first["comparisons"][0].keys() >= figures
    for trial in first["trials"] + second["trials"]:
        assert trial["metrics"].pop("schedule_p99_ms") > 0
    assert first["trials"] == second["trials"]


def test_a_baseline_gates_a_change(stepdeck, tmp_path):
    slower = {"base_ms": 12, "decode_ms": 0.27, "prefill_base_ms": 3.5, "prefill_token_ms": 0.0613}
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    (tmp_path / "main.json").write_text(
        json.dumps(stepdeck("run", "mine.toml", *SIMULATE, "--json"))
    )
    gate = ("run", "mine.toml", "--baseline", "main.json")
    assert stepdeck(*gate, *SIMULATE, "--json")["verdicts"] == {"small": "pass", "large": "pass"}
    assert "FAIL" in stepdeck(*gate, "--simulate", "slower.json", codes=[1])


def test_ab_needs_no_file(stepdeck):
    result = stepdeck("ab", "decode_priority=paced", *SIMULATE, "--chunk", "512", "--json")
    policies = {(t["policy"]["decode_priority"], t["policy"]["chunk"]) for t in result["trials"]}
    assert policies == {("off", 512), ("paced", 512)}


def test_recipes_are_listed_and_printed(stepdeck):
    names = {recipe["name"] for recipe in stepdeck("recipes", "--json")}
    assert names >= {"quickstart", "acceptance", "cadence", "compute-share", "chunk-sweep"}
    assert names >= {"admission", "percentile-trap", "noise", "cache-groups"}
    assert "[[cells]]" in stepdeck("recipes", "noise")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("run", "mine.toml", "--url", "127.0.0.1:1", *SIMULATE), "not both"),
        (("run", "mine.toml", "--url", "127.0.0.1:1", "--chunk", "8"), "policy set"),
        (("run", "mine.toml", "--resume", "last"), "does not apply with --resume"),
        (("run", "mine.toml", *SIMULATE, "--baseline", "mine.toml"), "not valid JSON"),
        (("ab", "chunck=8"), "did you mean 'chunk'"),
    ],
)
def test_mistakes_exit_with_2(stepdeck, words, cause):
    assert cause in stepdeck(*words, codes=[2])


def running(spawn, client, trials_done):
    """A runner on the engine, once it has stored that many trials."""
    process = spawn("run", "mine.toml", "--url", client.url, "--repeats", "6", "--progress-json")
    assert any(json.loads(line)["trials_done"] >= trials_done for line in process.stdout)
    return process


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_restores_the_policy_and_keeps_the_trials(spawn, client, stop):
    process = running(spawn, client, 1)
    process.send_signal(stop)
    last = json.loads(process.communicate()[0].splitlines()[-1])
    assert (process.returncode, last["result"]["status"]) == (3, "interrupted")
    assert 1 <= len(last["result"]["trials"]) < 12
    assert (client.policy().config["chunk"], client.status().lease) == (777, None)


def test_a_killed_run_resumes_and_its_policy_is_restored(spawn, stepdeck, client, tmp_path):
    process = running(spawn, client, 2)
    process.kill()
    process.communicate()
    assert client.policy().config["chunk"] != 777
    with History(tmp_path / "history.db") as history:
        assert history.runs.get("last").state == "interrupted"
        kept = [trial for trial in history.trials.of(1) if trial.valid]
        result = stepdeck("run", "--resume", "last", "--json", codes=[0, 1, 3])
        assert history.trials.of(1)[: len(kept)] == kept
    assert (result["run_id"], result["status"], len(result["trials"])) == (1, "finished", 12)
    assert any("died and left its policy" in note for note in result["notes"])
    assert client.policy().config["chunk"] == 777
