import os
import signal
import threading
import time

import httpx
import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import BadInput, Busy, Unavailable
from recipes.kinds.recipe import resume_run
from recipes.runner import engine_testbed
from recipes.runner.demo import demo_cell
from recipes.runner.testbed import RunConfig
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.shortcuts import closed, compared, gates, inject, recipe, run

CHUNKS = {"small": {"chunk": 64}, "large": {"chunk": 256}}


@pytest.fixture(scope="module")
def url(start_module_engine, fast_cost):
    return start_module_engine(simulate=fast_cost, max_num_seqs=7, max_chunk=4096)


@pytest.fixture
def client(url):
    """Every test leaves the engine as it found it."""
    with EngineClient(url) as client:
        found = client.policy().config
        yield client
        assert client.policy().config == found
        assert client.status().lease is None


def test_an_ab_run_alternates_reads_back_and_stores_every_step(tmp_path, client):
    chosen = recipe(closed(256, 8, 3), arms=CHUNKS, repeats=3)
    result = run(tmp_path, chosen, url=client.url)
    assert result.simulated
    assert {(t.arm, t.policy["chunk"], t.policy["max_num_seqs"]) for t in result.trials} == {
        ("small", 64, 7),
        ("large", 256, 7),
    }
    assert compared(result, "prefill_steps").change == pytest.approx(-0.75)
    assert len({trial.output_hash for trial in result.trials}) == 1
    with History(tmp_path / "history.db") as history:
        stored = history.database.rows(
            "SELECT arm, sum(prefill_tokens), sum(output_tokens) FROM steps"
            " WHERE run_id = ? GROUP BY trial_id ORDER BY trial_id",
            result.run_id,
        )
        switches = history.database.rows("SELECT count(*) FROM policy_changes")
        assert (switches, history.events.event_gaps(result.run_id)) == ([(6 + 1,)], [])
    order = ["small", "large", "large", "small", "small", "large"]
    assert stored == [(arm, 3 * 256, 3 * 8) for arm in order]


def test_identical_arms_find_the_cache_equally_cold(tmp_path, client):
    cell = closed(512, 2, 20, shared_prefix_tokens=256)
    result = run(tmp_path, recipe(cell, arms={"a": {}, "b": {}}, repeats=2), url=client.url)
    assert [trial.metrics["cached_tokens"] for trial in result.trials] == [19 * 256] * 4
    assert compared(result, "prefill_steps").outcome == "same"


def test_an_injection_is_measured_over_its_own_steps(tmp_path, client):
    cell = inject(3, 1024, background_output_tokens=100_000, count=2, policy={"chunk": 256})
    [trial] = run(tmp_path, recipe(cell), url=client.url).trials
    assert trial.metrics["stall_steps"] == trial.metrics["prefill_steps"] == 8
    assert (trial.metrics["cancelled"], trial.metrics["completed"]) == (3, 2)
    assert not {"no true overlap", "foreign traffic"} & set(gates(trial))


def test_early_stops_turns_and_real_text(tmp_path, client):
    (tmp_path / "lines.txt").write_text("One line.\nAnother line.\n")
    text = {"kind": "prompts", "path": str(tmp_path / "lines.txt"), "max_tokens": 5, "turns": 2}
    chosen = recipe(closed(64, 17, 1, max_tokens=4096, turns=2, temperature=0.7), text)
    stopped, spoken = (trial.metrics for trial in run(tmp_path, chosen, url=client.url).trials)
    assert (stopped["output_tokens"], stopped["cached_tokens"]) == (34, 80)
    assert (spoken["completed"], spoken["output_tokens"]) == (4, 20)


def test_a_stored_run_replays_as_a_trace(tmp_path, client):
    first = run(tmp_path, recipe(closed(40, 3, 4, max_tokens=99)), url=client.url)
    again = run(tmp_path, recipe({"kind": "trace", "run": "last"}), url=client.url)
    for name in ("completed", "prompt_tokens", "output_tokens"):
        assert again.trials[0].metrics[name] == first.trials[0].metrics[name]


def test_what_cannot_run_is_refused_before_any_trial(tmp_path, client):
    with pytest.raises(BadInput, match="largest that fits is 4096"):
        run(tmp_path, recipe(closed(), arms={"a": {}, "b": {"chunk": 9000}}), url=client.url)
    with pytest.raises(BadInput, match="kv_tokens = 64 is fixed when an engine starts"):
        run(tmp_path, recipe(closed(), engine={"kv_tokens": 64}), url=client.url)
    with History(tmp_path / "history.db") as history:
        assert history.runs.list() == []


def during_a_trial(client, act):
    """Runs `act` in a thread as soon as the engine has a long request of the trial's."""

    def wait():
        while not client.status().running:
            time.sleep(0.005)
        act()

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    return thread


def test_foreign_traffic_invalidates_a_trial_and_resume_repeats_it(tmp_path, client):
    body = {"prompt": [5], "max_tokens": 1}
    with httpx.Client(trust_env=False, verify=False, timeout=60) as other:
        thread = during_a_trial(
            client, lambda: other.post(f"{client.url}/v1/completions", json=body)
        )
        result = run(tmp_path, recipe(closed(8, 1500, 1), warmup=False), url=client.url)
        thread.join()
    assert (result.verdict, gates(result.trials[0])[0]) == ("invalid", "foreign traffic")
    with History(tmp_path / "history.db") as history:
        assert resume_run("last", history, RunConfig()).verdict is None


def test_a_switch_inside_a_trial_invalidates_it(tmp_path, client):
    thread = during_a_trial(client, lambda: client.set_policy({"chunk": 99}, drain=100))
    [trial] = run(tmp_path, recipe(closed(8, 500, 3), warmup=False), url=client.url).trials
    thread.join()
    assert (trial.valid, gates(trial)[0]) == (False, "policy change")


def test_an_engine_that_dies_leaves_an_invalid_trial_and_a_run_to_resume(
    tmp_path, launch_engine, fast_cost
):
    engine = launch_engine(simulate=fast_cost)
    with EngineClient(engine.url) as client, pytest.raises(Unavailable, match="--resume 1"):
        during_a_trial(client, lambda: os.kill(engine.pid, signal.SIGKILL))
        run(tmp_path, recipe(closed(8, 100_000, 1), warmup=False), url=engine.url)
    with History(tmp_path / "history.db") as history:
        result = StoredRun(history, 1).result()
    assert (result.status, result.verdict) == ("interrupted", "invalid")
    assert gates(result.trials[0])[0] == "restart"


def test_a_run_belongs_to_the_engine_that_it_began_on(tmp_path, launch_engine, fast_cost):
    first = launch_engine(simulate=fast_cost)
    replaced = []

    def replace_engine(progress):
        if progress.trials_done and not replaced:
            first.stop()
            port = httpx.URL(first.url).port
            replaced.append(launch_engine(simulate=fast_cost, port=port, kv_tokens=400, chunk=99))

    with pytest.raises(Unavailable, match=r"has restarted \(.*kv_tokens was not set and is 400"):
        run(tmp_path, recipe(closed(), arms=CHUNKS), replace_engine, url=first.url)
    status = EngineClient(first.url).status()
    assert (status.policy["chunk"], status.policy_version, status.lease) == (99, 0, None)
    with History(tmp_path / "history.db") as history:
        for context in ({}, {"traits": {}}):  # the second as an earlier release stored it
            history.runs.update_context(1, **context)
            with pytest.raises(BadInput, match=r"began on another engine: .*kv_tokens was"):
                resume_run(1, history, RunConfig())
        assert (history.runs.get(1).state, len(history.trials.of(1))) == ("interrupted", 1)


def test_an_error_restores_the_policy(tmp_path, client):
    def fail(progress):
        if progress.trials_done:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, recipe(closed(), arms=CHUNKS), fail, url=client.url)


def test_a_runner_whose_lease_was_taken_over_stops_and_leaves_the_policy(tmp_path, client):
    found, taken = client.policy().config, []

    def take_over(progress):
        if progress.trials_done and not taken:
            # The engine's state once a stopped runner's lease has run out and another has come.
            params = {"holder": client.status().lease.holder}
            httpx.delete(f"{client.url}/lease", params=params)
            taken.append(httpx.post(f"{client.url}/lease", json={"holder": "next", "ttl_s": 60}))
            client.set_policy({"chunk": 99})

    with pytest.raises(Unavailable, match=r"lease ran out.* next has taken it"):
        run(tmp_path, recipe(closed(), arms=CHUNKS, repeats=2), take_over, url=client.url)
    assert client.policy().config["chunk"] == 99
    client.set_policy(found)
    httpx.delete(f"{client.url}/lease", params={"holder": "next"})


def test_a_second_runner_is_kept_out(tmp_path, client, monkeypatch):
    monkeypatch.setattr(engine_testbed, "LEASE_WAIT_S", 0.1)
    refusals = []

    def intrude(progress):
        if progress.trials_done and not refusals:
            with pytest.raises(Busy, match="another runner") as refusal:
                run(tmp_path, recipe(closed()), url=client.url)
            refusals.append(refusal)

    result = run(tmp_path, recipe(closed(), arms=CHUNKS, repeats=1), intrude, url=client.url)
    assert refusals
    assert not any("foreign traffic" in gates(trial) for trial in result.trials)


def test_arms_with_engine_flags_get_engines_of_their_own(tmp_path, fast_cost):
    arms = {"fits": {"engine": {"max_model_len": 128}}, "not": {"engine": {"max_model_len": 127}}}
    chosen = recipe(closed(120, 8, 1), engine={"simulate": fast_cost}, arms=arms, repeats=1)
    fits, too_long = (trial.metrics for trial in run(tmp_path, chosen).trials)
    assert (fits["prompt_tokens"], fits["output_tokens"], too_long["unsupported"]) == (120, 8, 1)


def test_demo_traffic_fits_a_small_engine(tmp_path, start_engine, fast_cost):
    url = start_engine(simulate=fast_cost, max_model_len=128, kv_tokens=256, max_num_seqs=2)
    with EngineClient(url) as client:
        cell = demo_cell(client.status()).model_copy(update={"qps": None})
    [trial] = run(tmp_path, recipe(cell), url=url).trials
    assert trial.metrics["completed"] == trial.metrics["requests"] == 3
