import os
import subprocess
import sys

from benchmarks.console.terminal import Terminal
from benchmarks.history.long_run import make_recording
from engine_bridge.support.progress import listening
from storage.history import History
from storage.inspect.windows import StoredWindows

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def test_a_slow_command_shows_progress_on_a_terminal(tmp_path):
    History(db := tmp_path / "history.db").close()
    with Terminal("query", ENDLESS, "--db", db) as terminal:
        terminal.wait_for(r"Running the query 0:00:\d\d")


def test_progress_stays_out_of_a_pipe_even_with_colour_forced(tmp_path):
    History(db := tmp_path / "history.db").close()
    done = subprocess.run(
        [sys.executable, "-m", "console", "query", ENDLESS, "--timeout", "1.3", "--db", db],
        capture_output=True,
        text=True,
        env=os.environ | {"FORCE_COLOR": "1"},
    )
    assert done.stdout == "" and done.stderr.startswith("stepdeck: ")
    assert done.stderr.count("\n") == 1


def test_the_first_question_of_a_migrated_run_tells_how_far_it_has_got(tmp_path):

    with History(tmp_path / "history.db") as history:
        make_recording(history, 40_000)
        with history.database.write() as connection:
            count = connection.execute("UPDATE step_blocks SET digest = NULL").rowcount

        def fractions_told():
            told = []
            with listening(lambda doing, done: told.append(done)):
                assert StoredWindows(history, 1).whole.completed >= 800
            return [done for done in told if done is not None]

        first = fractions_told()
        assert 1 < len(first) <= count and first == [n / len(first) for n in range(len(first))]
        assert fractions_told() == []
