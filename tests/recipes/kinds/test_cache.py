"""`stepdeck cache`, and what else tells of the prefix cache, on simulated engines."""

import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace
from pydantic import SecretStr

from console.cli import main
from engine_bridge.client.engine import EngineClient
from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import RequestEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex
from recipes.kinds.cache import cache_analysis
from recipes.monitor.findings import findings
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from recipes.reports.content.cache import cache_summary
from recipes.stored import StoredRun
from storage.capture.recording import Recording
from storage.history import History
from tests.storage.made import boot

SESSIONS = """
name = "sessions"
[arms.on]
prefix_caching = true
[[cells]]
name = "agents"
kind = "rate"
system_tokens = 1024
prompt_tokens = {min = 32, p50 = 400, p90 = 900, max = 1500}
output_tokens = {min = 16, p50 = 64, max = 256}
turns = 8
think_s = 8
tenants = 4
qps = 0.4
count = 50
"""


def assert_forecasts_hold(half, real, twice):
    assert twice.hit_rate - half.hit_rate >= 0.2
    for each in (half, real, twice):
        assert each.hit_rate_at(1) == pytest.approx(each.hit_rate, abs=0.02)
    assert real.hit_rate_at(0.5) == pytest.approx(half.hit_rate, abs=0.03)
    assert real.hit_rate_at(2) == pytest.approx(twice.hit_rate, abs=0.03)


@pytest.fixture
def history(tmp_path):
    with History(tmp_path / "history.db") as opened:
        yield opened


@pytest.fixture
def stepdeck(capsys, monkeypatch, tmp_path, history):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", str(history.path))

    def run(command):
        with pytest.raises(SystemExit) as end:
            main(command.split())
        printed = capsys.readouterr()
        assert end.value.code == 0, printed.err
        return json.loads(printed.out) if "--json" in command else " ".join(printed.out.split())

    return run


class Server:
    def __init__(self, name="a", kv_tokens=4096, secret=None, recording=True, **policy):
        self.clock, policy, self.names = VirtualClock(), Policy(**policy), iter(range(10**6))
        options = EngineOptions(kv_tokens=kv_tokens)
        executor = SimulatedExecutor(load_cost("h100-dense"), options, policy, self.clock)
        self.engine = Engine(executor, policy, self.clock)
        if recording:
            self.engine.record_prefixes(PrefixIndex(HashKey(secret and SecretStr(secret))).add)
        sizes = {"kv_total_blocks": executor.info.blocks, "kv_block_tokens": 16}
        self.boot = boot(f"{name}{id(self)}", pod=name, policy=policy.model_dump(), **sizes)

    def add(self, prompt, user=None, max_tokens=1):
        self.engine.add(NewRequest(f"r{next(self.names)}", prompt, max_tokens, user=user))

    def serve(self, at, *prompts, user=None):
        self.clock.wait_until(at)
        for prompt in prompts:
            self.add(prompt, user)
        while not self.engine.idle:
            self.engine.step()


def text(seed, blocks):
    """Whole blocks, and the one token that is always computed."""
    return random.Random(seed).choices(range(1000), k=16 * blocks + 1)


def analysed(history, *servers, part=""):
    recording = Recording(history, [each.boot for each in servers], fleet="test", alone=False)
    for each in servers:
        events = each.engine.take_events()
        for seq, event in enumerate(events, 1):
            event.seq = seq
        history.events.store(recording.run_id, each.boot, events, after=0)
    recording.finish()
    return cache_analysis(StoredRun(history, f"{recording.run_id}{part}"))


def test_the_curve_foretells_half_and_twice_the_pool(stepdeck, history, tmp_path):
    (tmp_path / "sessions.toml").write_text(SESSIONS)
    for pool in (30_000, 60_000, 120_000):
        stepdeck(f"run sessions.toml --simulate h100-dense --kv-tokens {pool} --repeats 1")
    assert_forecasts_hold(*(cache_analysis(StoredRun(history, run)) for run in (1, 2, 3)))

    found = stepdeck("cache 2 --json")
    sizes = [point["kv_tokens"] for point in found["curve"]]
    assert (sizes[0], sizes[-1]) == (3750, 240_000)
    assert all(1 < larger / smaller <= 1.5 for smaller, larger in pairwise(sizes))
    assert sum(found["misses"].values()) == found["prompt_tokens"] - found["cached_tokens"]
    assert found["reusable_rate"] == pytest.approx(found["curve"][-1]["hit_rate"], abs=0.001)
    assert len(found["tenants"]) == 4
    assert "had been evicted, typically" in stepdeck("cache 2")


@pytest.mark.parametrize("part", ["", "@1000000050..1000000070"])
def test_an_eviction_is_timed_and_blamed(history, part):
    server = Server()
    server.serve(10, text(0, 100), user="agent")
    server.serve(30, text(1, 255), user="batch")
    server.serve(60, text(0, 100), user="agent")
    found = analysed(history, server, part=part)
    assert (found.misses["evicted"], found.requests) == (1600, 1 if part else 3)
    assert (found.evicted_after_s, found.wanted_after_s) == pytest.approx((20, 50), abs=0.5)
    assert {each.user: each.evicted_by_it for each in found.tenants} == {"agent": 0, "batch": 1600}
    hits = [found.hit_rate_at(factor) * found.prompt_tokens for factor in (1, 2)]
    assert hits == pytest.approx([0, 1600], abs=17)


def test_a_curve_that_misses_its_own_recording_is_left_out(history):
    server = Server()
    server.boot.kv_total_blocks *= 4  # the engine keeps less than its size suggests
    for at, prompt in enumerate([text(0, 100), text(1, 255), text(0, 100)], 10):
        server.serve(at, prompt)
    found = analysed(history, server)
    assert (found.hit_rate, found.curve, found.curve_error) == (0, [], None)
    summary = " ".join(each.text for each in cache_summary(found))
    assert "No other pool size is forecast" in summary and "Twice" not in summary


def test_a_hybrid_models_forecast_is_a_range(history):
    server = Server()
    server.boot.kv_group_kinds = ["full", "recurrent"]
    for at, prompt in enumerate([text(0, 100), text(1, 255), text(0, 100)], 10):
        server.serve(at, prompt)
    found = analysed(history, server)
    assert found.curve_error == 0.1
    assert "Twice the pool would hit 12-32%" in list(cache_summary(found))[1].text


def test_a_prefix_that_another_request_is_computing(history):
    server = Server(chunk=4096)
    server.serve(10, text(0, 50), text(0, 50))
    assert analysed(history, server).misses == {"new": 802, "computing": 800}


@pytest.mark.parametrize(
    ("second", "part", "cause"),
    [
        ({"name": "b"}, "", "elsewhere"),
        ({"name": "b"}, "/b", "elsewhere"),
        ({"name": "b", "secret": "another server's secret"}, "", "new"),
        ({"name": "a"}, "", "unusable"),
    ],
)
def test_a_prefix_of_another_server_or_boot(history, second, part, cause):
    servers = Server(), Server(**second)
    for at, server in enumerate(servers, 10):
        server.serve(at, text(0, 50))
    found = analysed(history, *servers, part=part)
    assert found.misses[cause] == (1602 if cause == "new" else 800)
    assert found.reusable_rate == 0


def test_with_caching_off_the_curve_says_what_it_would_hit(history):
    server = Server(prefix_caching=False)
    for at in (10, 11):
        server.serve(at, text(0, 50))
    found = analysed(history, server)
    assert (found.hit_rate, found.misses["caching_off"]) == (0, 800)
    assert found.hit_rate_at(1) == 800 / 1602


def test_servers_with_different_hash_keys_are_named(history, start_engine, fast_cost):
    status, servers = EngineClient(start_engine(simulate=fast_cost)).status(), []
    for name, fingerprint in (("a", "one"), ("b", "one"), ("c", "other")):
        servers.append(server := Server(name))
        server.serve(10, text(0, 50))
        server.boot.status = replace(status, hash_key_fingerprint=fingerprint)
    found = analysed(history, *servers)
    assert found.hash_key_groups == [["a", "b"], ["c"]]
    assert "a and c have different hash keys" in list(cache_summary(found))[-1].text


def test_a_recording_without_prefixes_gives_its_hits_and_no_more(history, stepdeck):
    server = Server(recording=False)
    for at in (10, 11):
        server.serve(at, text(0, 50), user="agent")
    found = analysed(history, server)
    assert (found.hit_rate, found.tenants[0].cached_tokens) == (800 / 1602, 800)
    assert (found.reusable_rate, found.misses, found.curve) == (None, None, [])
    assert "holds no prefixes" in stepdeck("cache")


def test_a_stall_from_a_recomputed_prefix_says_so(history, stepdeck):
    server = Server(chunk=4096)
    server.serve(10, text(0, 100))
    server.engine.reset_prefix_cache()
    server.add(text(1, 1), max_tokens=50)
    for _ in range(5):
        server.engine.step()
    server.serve(10, text(0, 120))
    assert analysed(history, server).misses["unusable"] == 1600
    told = "1,921 prompt tokens of r2, 1,600 of them a recomputed prefix"
    assert stepdeck("stalls --json")[0]["filled_by"] == told
    assert told in stepdeck("request r1")
    assert "1,600 of them a recomputed prefix" in stepdeck("request r2")


@pytest.mark.parametrize(("sessions", "found"), [(2, False), (12, True)])
def test_a_falling_hit_rate_is_a_finding(sessions, found):
    server, state = Server(), State()
    for second in range(90):
        server.serve(second, text(second % (2 if second < 60 else sessions), 50))
    events = server.engine.take_events()
    state.apply(Begin(server.boot, 0))
    state.apply(Page(events))
    last = max(each.time for each in events if isinstance(each, RequestEvent))
    told = [f"{each.title}: {each.evidence}" for each in findings(state, last)]
    assert [each.startswith("Hit rate falling") and "recomputed" in each for each in told] == (
        [True] if found else []
    )
