"""Installs the examples of docs/plug-ins.md as they are printed, and uses them."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import BadInput
from engine_bridge.scheduling.pacing import Allowance, PacingRule
from tests.engine_bridge.simulated import SimulatedEngine

PAGE = Path(__file__).parents[3] / "docs" / "plug-ins.md"

RECIPE = """
[arms.off]
[arms.cap]
decode_priority = "cap"
[[cells]]
name = "long"
kind = "inject"
background = 8
background_prompt_tokens = 64
background_output_tokens = 512
prompt_tokens = 4096
output_tokens = 1
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    files = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.S))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    ((group, points),) = tomllib.loads(files["pyproject.toml"])["project"]["entry-points"].items()
    points["broken"] = "no_such_module:Rule"
    (info := tmp_path / "stall_cap-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stall-cap\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_example_rule_caps_stalls_and_its_reason_is_stored(installed):
    def stepdeck(*arguments):
        command = [sys.executable, "-P", "-m", "console", *arguments, "--json", "--db", "h.db"]
        return json.loads(subprocess.check_output(command, cwd=installed))

    (installed / "cap.toml").write_text(RECIPE)
    result = stepdeck("run", "cap.toml", "--simulate", "rtx5090-qwen35")
    longest = {trial["arm"]: trial["metrics"]["stall_max_ms"] for trial in result["trials"]}
    assert longest == pytest.approx({"off": 79.1, "cap": 50}, abs=0.1)
    assert stepdeck("query", "select count(*) n from steps where reason = 'stall_cap'") == [
        {"n": 8}
    ]


def test_a_broken_plug_in_is_refused_at_the_switch_and_harms_no_other(installed, start_engine):
    with EngineClient(start_engine(decode_priority="cap")) as client:
        with pytest.raises(BadInput, match=r"broken.*no_such_module"):
            client.set_policy({"decode_priority": "broken"})
        assert client.policy().config["decode_priority"] == "cap"
        assert client.set_policy({"decode_priority": "paced"}).policy_version == 1


def test_the_example_scheduler_serves_short_prompts_first(installed):
    sim = SimulatedEngine(scheduler_cls="short_first:ShortFirst")
    long, short = sim.send(4096), sim.send(100)
    sim.run()
    assert list(sim.endings) == [short, long]


def test_the_oldest_wait_is_that_of_the_oldest_request_wherever_it_stands(installed):
    sim = SimulatedEngine(scheduler_cls="short_first:ShortFirst", max_num_seqs=1)
    sim.start_decodes(1)
    sim.send(4096)
    sim.clock.wait_until(sim.clock() + 5.5)
    for _ in range(5):  # each comes and goes ahead of the long prompt
        sim.engine.cancel(sim.send(100))
    sim.send(100)
    assert sim.engine.status().oldest_wait_s == pytest.approx(5.5)


class ReadsEveryPrompt(PacingRule):
    def allowance(self, load):
        self.seen = [(prompt.request_id, prompt.left) for prompt in load.prompts]
        return Allowance(self.policy.chunk, "read_all")


def test_a_rule_sees_every_prompt_and_a_hit_that_it_saw_may_be_evicted_in_that_step():
    sim = SimulatedEngine(cost={"kv_tokens": 46 * 16}, chunk=256)
    sim.engine.scheduler.pacer.rule = rule = ReadsEveryPrompt(sim.engine.policy, None)
    sim.send([7] * 160)
    sim.run()
    sim.send([8] * 240)  # cached later than the sevens, so evicted later
    sim.run()
    sim.send(15, 17)
    sim.run(1)
    long = sim.send(460)
    sim.run(1)
    warm = sim.send([7] * 161)
    [step] = sim.run(1)
    assert rule.seen == [(long, 204), (warm, 1)]
    assert step.cached_tokens < 160
    sim.run()
    assert {ending.outcome for ending in sim.endings.values()} == {"length"}
