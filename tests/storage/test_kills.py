from benchmarks.history.kills import VICTIMS, run_kills


def test_nothing_is_lost_when_each_process_is_killed(tmp_path):
    assert "steps witnessed" in run_kills(tmp_path, kills=len(VICTIMS), seed=0)
