"""Recordings of sessions and tenants, replayed and used as traces."""

import json
from dataclasses import replace

import msgspec
import pytest
from pydantic import SecretStr

from console.cli import main
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.boot import Boot
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex
from recipes.judge.client import ttft_ms
from recipes.kinds.cache import cache_analysis
from recipes.kinds.replay.running import run_replay
from recipes.kinds.tuning.traffic import load_traffic
from recipes.load.schema import RateCell, TraceCell
from recipes.load.targets.virtual import VirtualTarget
from recipes.load.workloads.load import synthetic_load, with_clients
from recipes.runner.early_stop import WatchedLoad
from recipes.runner.loads import Loads
from recipes.runner.progress import ProgressReporter
from recipes.runner.virtual_testbed import VirtualTestbed
from recipes.stored import StoredRun
from storage.capture.recording import Recording
from tests.storage.conftest import history  # noqa: F401
from tests.storage.made import steps

# ruff: noqa: F811
COST = load_cost("h100-dense")
SECRET = "a key that the servers share"


@pytest.fixture(scope="module")
def status(start_module_engine):
    with EngineClient(start_module_engine()) as client:
        return client.status()


def sessions(**keys):
    usual = {
        "name": "agents",
        "system_tokens": 512,
        "prompt_tokens": {"min": 32, "p50": 400, "p90": 900, "max": 1500},
        "output_tokens": {"min": 16, "p50": 40, "max": 96},
        "turns": 6,
        "think_s": 4,
        "tenants": 3,
        "qps": 1,
        "count": 30,
    }
    return with_clients(synthetic_load(RateCell(**usual | keys), 0))


def boot_with(status, name, kv_tokens, secret=SECRET, **policy):
    sized = msgspec.structs.replace(
        status,
        boot_id=name,
        started_unix=1e9,
        kv_total_blocks=kv_tokens // 16,
        max_model_len=COST.max_model_len,
        policy=status.policy | policy,
        hash_key_fingerprint=secret,
    )
    return msgspec.structs.replace(Boot.of(sized, "http://127.0.0.1:1"), pod=name.split()[0])


def recording(history, status, load, kv_tokens=400_000, secrets=(SECRET,), routing="prefix"):
    """One server for each secret. With None for a secret, it records no prefixes."""
    policy = Policy.reported(status.policy)
    options = EngineOptions(kv_tokens=kv_tokens, replicas=len(secrets))
    replicas = VirtualTestbed(COST, options, policy).replicas(policy)
    for replica, secret in zip(replicas, secrets, strict=True):
        if secret:
            replica.engine.record_prefixes(PrefixIndex(HashKey(SecretStr(secret))).add)
    events = VirtualTarget(replicas, load.workload(), None, routing=routing).run(lambda _: None)
    runs = len(history.runs.list())
    boots = [boot_with(status, f"pod-{n} {runs}", kv_tokens, s) for n, s in enumerate(secrets)]
    by_server = [[e for e in events if e.replica == n] for n in range(len(boots))]
    made = Recording(history, boots, fleet="test", alone=False)
    for boot, own in zip(boots, by_server, strict=True):
        for seq, event in enumerate(own, 1):
            event.seq, event.replica = seq, 0
        history.events.store(made.run_id, boot, own, after=0)
    made.finish()
    return str(made.run_id)


def hit_rate(history, source):
    return cache_analysis(StoredRun(history, source)).hit_rate


def replayed(history, source, **change):
    return run_replay(source, change, history, ProgressReporter())


def hit_rates(history, source, **change):
    return [arm.hit_rate for arm in replayed(history, source, **change).replay.arms]


def assert_replay_foretells(history, pool, part=""):
    """Runs 1 to 3 are of the same sessions on half of that pool, on all of it and on twice it."""
    half, real, twice = (hit_rate(history, f"{run}{part}") for run in "123")
    assert twice - half >= 0.2
    for kv_tokens, truth in ((pool // 2, half), (pool * 2, twice)):
        baseline, forecast = hit_rates(history, f"2{part}", kv_tokens=kv_tokens)
        assert baseline == pytest.approx(real, abs=0.02)
        assert forecast == pytest.approx(truth, abs=0.03)


@pytest.fixture
def stepdeck(capsys, monkeypatch, tmp_path, history):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", str(history.path))

    def run(command, code=0):
        with pytest.raises(SystemExit) as end:
            main(command.split())
        out, err = capsys.readouterr()
        assert end.value.code == code, err
        return json.loads(out) if "--json" in command else " ".join((out + err).split())

    return run


def test_half_and_twice_the_pool_are_foretold_from_a_cold_or_a_warm_start(history, status):
    for pool in (16_000, 32_000, 64_000):
        recording(history, status, sessions(), pool)
    assert_replay_foretells(history, 32_000)
    assert_replay_foretells(history, 32_000, "@22..36")


def test_a_fleet_is_replayed_as_it_was_served_and_with_other_routing(history, status, stepdeck):
    load, fleet = sessions(), (SECRET,) * 3
    for routing in ("round_robin", "prefix"):
        recording(history, status, load, secrets=fleet, routing=routing)
    spread, sticky = hit_rate(history, "1"), hit_rate(history, "2")
    assert sticky - spread > 0.15
    result = stepdeck("ab routing=prefix --replay 1 --json")
    before, after = result["replay"]["arms"]
    assert (before["replicas"], before["routing"], after["routing"]) == (3, None, "prefix")
    assert before["hit_rate"] == pytest.approx(spread, abs=0.02)
    assert after["hit_rate"] == pytest.approx(sticky, abs=0.04)
    assert result["advice"]["routing=prefix"]["evidence"]
    assert hit_rates(history, "2", routing="round_robin")[1] == pytest.approx(spread, abs=0.04)
    assert "the 4 replicas are taken to have routing=prefix" in stepdeck("ab replicas=4 --replay 2")
    assert "routing: " in stepdeck("ab routing=random --replay 2", code=2)


def test_routing_is_refused_where_servers_do_not_share_a_hash_key(history, status):
    recording(
        history, status, sessions(count=6), secrets=(SECRET, SECRET.upper()), routing="round_robin"
    )
    with pytest.raises(BadInput, match="cannot test routing: pod-0 and pod-1 do not share"):
        replayed(history, "1", routing="round_robin")
    assert hit_rates(history, "1", prefix_caching=False) == [
        pytest.approx(hit_rate(history, "1"), abs=0.02),
        0,
    ]


@pytest.mark.parametrize(
    ("keys", "why"),
    [({"kv_tokens": 800}, "KV pool tokens was"), ({"chunk": 77}, "pod-1 ends with chunk=77")],
)
def test_servers_that_differ_are_replayed_one_at_a_time(history, status, keys, why):
    boots = [
        boot_with(status, "pod-0", 8000),
        boot_with(status, "pod-1", **{"kv_tokens": 8000} | keys),
    ]
    made = Recording(history, boots, fleet="test", alone=False)
    for boot in boots:
        history.events.store(made.run_id, boot, steps(1, 20), after=0)
    made.finish()
    with pytest.raises(BadInput, match=f"{why}.*add --server NAME"):
        replayed(history, "1", step_ms=30)


def test_an_older_recording_keeps_its_hit_rate_and_refuses_the_rest(history, status):
    recording(history, status, sessions(), secrets=(None,))
    recording(history, status, sessions(), secrets=(None, None), routing="round_robin")
    for source in ("1", "1@22..36", "2"):
        expected = pytest.approx(hit_rate(history, source), abs=0.02)
        assert hit_rates(history, source, prefix_caching=False) == [expected, 0]
    for change in ({"kv_tokens": 8000}, {"routing": "prefix", "replicas": 2}):
        with pytest.raises(BadInput, match=f"cannot test {next(iter(change))}: its server"):
            replayed(history, "1", **change)


def test_fair_shares_show_the_tenants_apart(history, status, stepdeck):
    calm = sessions(turns=1, think_s=0, tenants=2, qps=4, count=20)
    flood = sessions(turns=1, think_s=0, system_tokens=0, prompt_tokens=3000, qps=500, count=40)
    flooding = [
        replace(each, turns=(replace(each.turns[0], user="batch"),)) for each in flood.conversations
    ]
    recording(history, status, replace(calm, conversations=flooding + calm.conversations))
    result = replayed(history, "1", fair_share=True)
    before, after = (trial.tenants for trial in result.trials)
    for user in ("tenant-1", "tenant-2"):
        assert after[user]["ttft_p99_ms"] < before[user]["ttft_p99_ms"] / 2
    evidence = {each.metric: each.outcome for each in result.advice["fair_share=on"].evidence}
    assert evidence["others_ttft_p99_ms"] == "better"
    report = stepdeck(f"show {result.run_id}")
    assert "tenant-2 current 10" in report
    assert "most tokens computed: batch" in report


@pytest.mark.parametrize("secret", [SECRET, None])
def test_what_one_replica_served_from_its_cache_is_as_light_a_trace(history, status, secret):
    """`capacity` and `tune` size this load. Computed anew, its prompts would need several."""
    load = sessions(system_tokens=24_000, prompt_tokens=300, output_tokens=8, qps=2, count=24)
    recording(history, status, load, secrets=(secret,))
    assert hit_rate(history, "1@6..30") > 0.96
    load = Loads(None, history).of(load_traffic("1@6..30", history).cells[0], 0)
    policy = Policy.reported(status.policy)
    testbed = VirtualTestbed(COST, EngineOptions(kv_tokens=400_000), policy)
    calls = testbed.run_trial(WatchedLoad.of(load, []), policy, "", lambda _: None).calls
    recorded = StoredRun(history, "1@6..30").as_one_trial().metrics["ttft_max_ms"]
    assert max(map(ttft_ms, calls)) < 2 * recorded


def test_a_stored_run_its_export_and_a_window_keep_hits_and_tenants(history, status, stepdeck):
    recording(history, status, sessions())
    stepdeck("export 1 --view requests -o requests.csv")
    policy = Policy.reported(status.policy)
    testbed = VirtualTestbed(COST, EngineOptions(kv_tokens=400_000), policy)
    for keys, truth in [
        ({"run": "1"}, "1"),
        ({"path": "requests.csv"}, "1"),
        ({"run": "1@22..36"}, "1@22..36"),
        ({"run": "1", "since": 22, "until": 36}, "1@22..36"),
    ]:
        load = Loads(None, history).of(TraceCell(name="again", **keys), 0)
        events = testbed.run_trial(load, policy, "", lambda _: None).request_events
        ends = [event for event in events if event.phase == "end"]
        found = sum(e.cached_tokens for e in ends) / sum(e.prompt_tokens for e in ends)
        assert found == pytest.approx(hit_rate(history, truth), abs=0.02), keys
        assert {event.user for event in ends} == {"tenant-1", "tenant-2", "tenant-3"}
