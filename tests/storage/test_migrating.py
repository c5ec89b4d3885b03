import fcntl
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from engine_bridge.protocol.errors import Unavailable
from storage.db import blocks, migrating, schema
from storage.db.privacy import mode_of
from storage.history import History
from tests.storage.made import rows

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def old_file(folder, version, name="h[1].db"):
    path = shutil.copyfile(FIXTURES / f"v{version}.db", folder / name)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")  # as the releases left it
    return path


def version_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return schema.version_of(connection, path)


@pytest.mark.parametrize("version", [1, 2])
def test_no_migration_under_a_run_that_is_being_written(tmp_path, version):
    path = old_file(tmp_path, version)
    with Path(f"{path}-run1.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with pytest.raises(Unavailable, match=f"from format {version} .* has it open"):
            History(path, create=False)
        assert version_of(path) == version
    History(path).close()
    assert version_of(path) == len(schema.MIGRATIONS)


def test_no_migration_under_a_recorder_that_has_no_run_yet(tmp_path):
    path = old_file(tmp_path, 2)
    idle = (
        "import sqlite3, sys; held = sqlite3.connect(sys.argv[1])\n"
        "print(held.execute('PRAGMA user_version').fetchall(), flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", idle, path], **pipes) as recorder:
        recorder.stdout.readline()
        with pytest.raises(Unavailable, match=f"pid {recorder.pid}"):
            History(path, lock_wait_s=0.2)
    assert version_of(path) == 2
    assert not list(tmp_path.glob("*.backup"))


def test_many_may_migrate_the_file_at_once(tmp_path):
    def count_runs(path):
        with History(path) as history:
            return len(history.runs.list())

    with ThreadPoolExecutor(5) as pool:
        [runs] = set(pool.map(count_runs, [old_file(tmp_path, 1)] * 5))
    assert runs > 0


def test_steps_that_format_1_wrote_into_format_2_are_mended(tmp_path):
    whole, damaged = old_file(tmp_path, 1, "whole.db"), old_file(tmp_path, 1, "damaged.db")
    with closing(sqlite3.connect(damaged)) as connection:
        # With no UPDATE, every row is as if it had been written after the migration.
        script = "".join(path.read_text() for path in schema.MIGRATIONS[1])
        for statement in schema._statements(script):
            if "UPDATE" not in statement:
                connection.execute(statement)
        connection.execute("PRAGMA user_version = 2")
    with History(whole) as expected, History(damaged) as mended:
        assert rows(mended, "SELECT count(*) > 0, sum(decode_tokens IS NULL) FROM steps") == [
            (1, 0)
        ]
        for table in ("step_events", "boot_records"):
            assert rows(mended, f"SELECT * FROM {table}") == rows(
                expected, f"SELECT * FROM {table}"
            )


def test_the_totals_of_mended_steps_are_summed_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_EVENTS", 4)
    path = old_file(tmp_path, 2)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE step_events SET decode_tokens = NULL")
        connection.execute("DELETE FROM step_blocks")
    with History(path) as history:
        totals = "SELECT sum(json_extract(totals, '$.sums.decode_tokens')) FROM step_blocks"
        assert rows(history, totals)[0][0] > 0


def test_a_long_migration_tells_its_stage(tmp_path, monkeypatch, caplog):
    def finish(connection, version, on_stage):
        on_stage("half way")
        deadline = time.monotonic() + 20
        while "half way" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(migrating, "PROGRESS_EVERY_S", 0.01)
    assert migrating.migrate_alone(old_file(tmp_path, 2), finish)
    assert "so far: half way" in caplog.text


def modes(folder):
    return {path.name: mode_of(path) for path in folder.iterdir()}


def test_a_new_history_and_all_beside_it_are_private(tmp_path):
    with History(tmp_path / "new" / "h.db") as history:
        history.runs.create("recording", "one")
        names = ("h.db", "h.db-wal", "h.db-shm", "h.db-run1.lock")
        assert modes(tmp_path / "new") == dict.fromkeys(names, 0o600)
    assert mode_of(tmp_path / "new") == 0o700


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o600, 0o600), (0o640, 0o640)])
def test_a_migration_widens_nothing_and_keeps_a_chosen_mode(tmp_path, before, after):
    (path := old_file(tmp_path, 2)).chmod(before)
    with History(path) as history:
        history.runs.create("recording", "one")
        found = modes(tmp_path)
    assert found.pop(f"{path.name}.v2.backup") == 0o600
    assert (len(found), set(found.values())) == (4, {after})
