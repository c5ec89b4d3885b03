"""Tuning a recording of a server that has a pacing rule which is not installed here."""

import json

import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from storage.capture.recorder import Recorder
from tests.engine_bridge.calls import Caller
from tests.vllm.environment import STAND_IN

COST = {"base_ms": 1, "decode_ms": 0.05, "prefill_base_ms": 0.5, "prefill_token_ms": 0.03}


@pytest.fixture
def record(history, tmp_path, start_engine, monkeypatch):
    (tmp_path / "cost.json").write_text(json.dumps(COST))
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STAND_IN), prepend=":")
        url = start_engine(simulate=tmp_path / "cost.json")

    def record(**policy):
        with EngineClient(url) as client, Recorder(history, UrlFleet([client.url]), client.keys):
            client.set_policy(policy)
            for length in range(20, 220, 20):
                Caller(url).complete([length] * length)

    return record


def test_a_rule_that_only_the_server_has_is_left_out_by_name(record, stepdeck):
    record(decode_priority="off")
    left_out = "leaves out decode_priority raises, sixteen, which only the server has"
    assert left_out in " ".join(stepdeck("tune", "last", "--no-prove").split())
    capacity = stepdeck("capacity", "last", "--slo", "TTFT p99 under 200 ms")
    assert left_out in " ".join(capacity.split())

    record(decode_priority="sixteen")
    refusal = " ".join(stepdeck("tune", "last", "--no-prove", code=2).split())
    assert "runs decode_priority sixteen, whose plug-in is not installed here" in refusal
    assert stepdeck("tune", "last", "--no-prove", "--decode-priority", "off")
