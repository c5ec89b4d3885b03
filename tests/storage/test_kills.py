"""After `kill -9` the file is sound, and each step is stored exactly once or lies in a gap.

Each test leaves the rig as it found it: the `kills` benchmark repeats them at random on one.
"""

import pytest

from tests.storage.kill_rig import PATIENCE_S, Rig, wait_until

REPEATS = 4
RECIPE = f"""
name = "doomed"
repeats = {REPEATS}
arms = {{ small = {{ chunk = 16 }}, large = {{ chunk = 32 }} }}
[[cells]]
name = "short"
kind = "closed"
prompt_tokens = 40
output_tokens = 60
concurrency = 2
count = 2
"""


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, seed=0) as rig:
        rig.start()
        yield rig


def assert_nothing_is_lost(rig):
    present_boot_id = rig.status().boot_id
    with rig.reading() as rows:
        assert rows("PRAGMA integrity_check") == [("ok",)]
        assert rows("PRAGMA foreign_key_check") == []
        assert (
            rows("SELECT run_id, seq FROM steps GROUP BY 1, 2, boot_id HAVING count(*) > 1") == []
        )
        parts = rows(
            "SELECT run_id, trial_id, boot_id, kind, state FROM steps JOIN runs USING (run_id)"
            " WHERE kind = 'recording' OR trial_id NOT NULL GROUP BY 1, 2, 3"
        )
        assert parts
        for run_id, trial_id, boot_id, kind, state in parts:
            select = "SELECT seq, step, duration_ms FROM steps WHERE run_id = ? AND trial_id IS ?"
            held = rows(f"{select} AND boot_id = ?", run_id, trial_id, boot_id)
            stored = {seq: (step, ms) for seq, step, ms in held}
            select = "SELECT first_seq, last_seq FROM gaps WHERE run_id = ? AND boot_id = ?"
            gaps = rows(select, run_id, boot_id)
            # A recording answers for its boot from the start, and once it is cut, to the end.
            first = 1 if kind == "recording" else min(stored)
            whole = kind == "recording" and (state == "interrupted" or boot_id != present_boot_id)
            for seq, step in rig.witnessed(boot_id).items():
                if seq >= first and (whole or seq <= max(stored)):
                    in_a_gap = any(low <= seq <= (high or seq) for low, high in gaps)
                    assert stored.get(seq) == (None if in_a_gap else step), f"run {run_id}, {seq}"


def recording_of(rig, boot_id):
    [(run_id,)] = rig.rows(
        "SELECT DISTINCT run_id FROM steps JOIN runs USING (run_id)"
        " WHERE boot_id = ? AND kind = 'recording'",
        boot_id,
    )
    return run_id


def gaps_of(rig, boot_id):
    select = "SELECT cause, last_seq FROM gaps WHERE run_id = ? AND boot_id = ?"
    return rig.rows(select, recording_of(rig, boot_id), boot_id)


def test_a_killed_recorder_leaves_a_gap_that_the_next_one_fills(rig):
    boot_id = rig.status().boot_id
    run_id = recording_of(rig, boot_id)

    rig.kill(rig.recorder)
    killed_at = rig.status().last_seq
    wait_until(lambda: max(rig.witnessed(boot_id)) > killed_at, "a step goes unrecorded")
    assert rig.states()[run_id] == "interrupted"
    assert gaps_of(rig, boot_id) == [("interrupted", None)]
    assert_nothing_is_lost(rig)

    rig.start_recorder()
    assert recording_of(rig, boot_id) == run_id
    assert rig.states()[run_id] == "running"
    assert gaps_of(rig, boot_id) == []
    assert_nothing_is_lost(rig)


def test_a_killed_engine_ends_its_boot_in_a_gap_and_the_run_goes_on(rig):
    before = rig.status().boot_id

    rig.kill_and_restart_engine()
    after = rig.status().boot_id
    assert (run_id := recording_of(rig, before)) == recording_of(rig, after)
    assert rig.states()[run_id] == "running"
    assert (gaps_of(rig, before), gaps_of(rig, after)) == ([("interrupted", None)], [])
    assert_nothing_is_lost(rig)


def test_a_killed_runner_resumes_with_each_trial_once_and_the_policy_put_back(rig):
    def trials():
        select = "SELECT arm, repeat, trial_id FROM trials WHERE run_id = ? ORDER BY 1, 2"
        return rig.rows(select, run_id)

    def lease_is_free():
        return (lease := rig.status().lease) is None or lease.expired

    (rig.folder / "recipe.toml").write_text(RECIPE)
    with rig.quiet:
        wait_until(lambda: rig.status().idle, "the engine falls idle")
        policy, newest = rig.status().policy, max(rig.states())
        runner = rig.stepdeck("run", "recipe.toml", "--url", rig.url)
        started = "SELECT run_id FROM runs WHERE run_id > ?"
        [(run_id,)] = wait_until(lambda: rig.rows(started, newest), "the runner starts")
        wanted = rig.draw.randrange(REPEATS)
        wait_until(lambda: len(trials()) >= wanted, "trials are stored")

        rig.kill(runner, within_s=0.3)
        assert rig.states()[run_id] == "interrupted"
        assert_nothing_is_lost(rig)
        valid = rig.rows("SELECT trial_id FROM trials WHERE run_id = ? AND valid", run_id)

        wait_until(lease_is_free, "the engine notices that its runner died")
        rig.stepdeck("run", "--resume", str(run_id)).wait(PATIENCE_S)
        assert rig.states()[run_id] == "finished"
        assert rig.status().policy == policy

    each_once = [(arm, repeat) for arm in ("large", "small") for repeat in range(REPEATS)]
    assert [trial[:2] for trial in trials()] == each_once
    assert set(valid) <= {trial[2:] for trial in trials()}
    sums = (
        "SELECT sum(prefill_tokens + cached_tokens - recomputed_tokens), sum(output_tokens)"
        " FROM steps WHERE run_id = ? AND trial_id NOT NULL GROUP BY trial_id"
    )
    assert rig.rows(sums, run_id) == [(2 * 40, 2 * 60)] * len(each_once)
    rig.catch_up()
    assert_nothing_is_lost(rig)
