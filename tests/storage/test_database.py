import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from engine_bridge.protocol.errors import BadInput, Unavailable
from recipes.stored import StoredRun
from storage.db import schema, tables
from storage.db.database import WAL_CAP_BYTES
from storage.db.event_rows import EVENT_TABLES, STEPS
from storage.history import History
from storage.inspect.query import VIEWS, columns_of
from tests.storage.made import boot, record, rows, step, steps, stored_metrics

FIXTURES = Path(__file__).with_name("fixtures")


def layout(path):
    with closing(sqlite3.connect(path)) as connection:
        listing = "SELECT m.name, p.* FROM sqlite_master m, pragma_{}(m.name) p WHERE m.type = '{}'"
        parts = [("table_info", "table"), ("foreign_key_list", "table"), ("index_xinfo", "index")]
        return [set(connection.execute(listing.format(*part))) for part in parts]


def test_the_migrations_make_the_tables_that_the_models_describe(history, tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path / 'models.db'}")
    tables.SQLModel.metadata.create_all(engine)
    engine.dispose()
    described = layout(tmp_path / "models.db")
    names = {row[0] for part in described for row in part}
    assert [{row for row in part if row[0] in names} for part in layout(history.path)] == described


@pytest.mark.parametrize("table", EVENT_TABLES, ids=lambda table: table.name)
def test_the_migrations_give_each_field_of_an_event_a_column(history, table):
    derived = {"gap_ms"} if table is STEPS else set()
    assert set(columns_of(history, table.name)) == {"boot", *table.fields, *derived}


def test_step_fields_land_by_name_and_reach_the_view(history):
    """A migration adds its column after `gap_ms`, though the event has no such field."""
    run_id, span = record(history, [step(ms=7, decodes=2, decode_tokens=5)])
    assert rows(history, "SELECT gap_ms, decode_reqs, decode_tokens FROM steps") == [(7, 2, 5)]
    assert set(columns_of(history, "steps")) >= set(STEPS.fields)
    assert [event.decode_tokens for event in history.events.steps([span])] == [5]
    assert stored_metrics(history, run_id)["decode_tokens_per_s"] == pytest.approx(5 / 0.007)


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS)))
def test_a_file_of_each_earlier_version_opens_whole(history, tmp_path, version):
    path = shutil.copy(FIXTURES / f"v{version}.db", tmp_path)
    with History(path) as old:
        assert layout(path) == layout(history.path)
        assert [columns_of(old, view) for view in VIEWS] == [columns_of(history, v) for v in VIEWS]
        of_then = set(VIEWS) - {"alerts", "thinned"}
        assert all(rows(old, f"SELECT * FROM {view}") for view in of_then)
        assert rows(old, "SELECT 1 FROM steps WHERE ifnull(server, '') = ''") == []
        for run in old.runs.list():
            spans = old.events.ranges(run.run_id)
            assert all(old.events.read(span) for span in spans)
            steps_read = len(list(old.events.steps(spans)))
            assert (stored_metrics(old, run.run_id)["steps"] or 0) == steps_read
            assert StoredRun(old, run.run_id).result().trials
        assert {run.kind for run in old.runs.list()} == {"recipe", "recording", "import"}


def next_release(monkeypatch, tmp_path, sql):
    (script := tmp_path / "next.sql").write_text(sql)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, [script]])


def test_a_migration_backs_up_first(history, tmp_path, monkeypatch):
    record(history, steps(1, 3))
    version, before = len(schema.MIGRATIONS), layout(history.path)
    history.close()
    next_release(monkeypatch, tmp_path, "ALTER TABLE run_records ADD COLUMN mood TEXT;\n")
    with History(history.path) as upgraded:
        assert rows(upgraded, "SELECT count(*), max(mood) FROM steps, run_records") == [(3, None)]
    monkeypatch.undo()
    with History(f"{history.path}.v{version}.backup") as backup:
        assert layout(backup.path) == before
        assert rows(backup, "SELECT count(*) FROM steps") == [(3,)]


def test_a_migration_that_fails_changes_nothing(history, tmp_path, monkeypatch):
    record(history, steps(1, 3))
    next_release(monkeypatch, tmp_path, "DELETE FROM step_events;\nSELECT nothing_here;\n")
    history.close()
    with pytest.raises(sqlite3.Error):
        History(history.path)
    assert rows(history, "SELECT count(*) FROM steps") == [(3,)]


def newer(path):
    History(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 999")


def another_programs(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE runs (mine)")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (newer, "schema version 999.*upgrade stepdeck"),
        (another_programs, "not a stepdeck history"),
        (lambda path: path.write_text("my notes\n" * 99), "not a stepdeck history"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_untouched(tmp_path, make, cause):
    make(path := tmp_path / "file.db")
    before = path.read_bytes()
    with pytest.raises(BadInput, match=cause):
        History(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_and_a_damaged_file_are_named_as_such(tmp_path):
    with pytest.raises(BadInput, match="it is a folder"):
        History(tmp_path)
    with History(path := tmp_path / "cut.db") as history:
        record(history, steps(1, 2000))
    path.write_bytes(path.read_bytes()[:150_000])
    with pytest.raises(BadInput, match="is damaged"), History(path) as history:
        rows(history, "SELECT count(*) FROM steps")


def test_reading_a_missing_file_makes_none(tmp_path):
    with History(tmp_path / "a?b#c" / "none.db", create=False) as history:
        assert history.runs.list() == rows(history, "SELECT * FROM steps") == []
    assert not list(tmp_path.iterdir())


def test_many_may_create_the_file_at_once(tmp_path):
    def add_run():
        with History(tmp_path / "new?.db") as history:
            history.runs.finish(history.runs.create("recipe", "racer"))

    threads = [threading.Thread(target=add_run) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with History(tmp_path / "new?.db") as history:
        assert [run.state for run in history.runs.list()] == ["finished"] * 6


def test_a_locked_file_says_so_and_can_still_be_read(history):
    record(history, steps(1, 3))
    with history.database.write(), History(history.path, lock_wait_s=0.05) as other:
        with pytest.raises(Unavailable, match="is locked by another program"):
            other.runs.label(1, "late")
        assert rows(other, "SELECT count(*) FROM steps") == [(3,)]


def test_a_full_disk_says_so_and_loses_nothing(history):
    run_id = history.runs.create("recording", "live")
    history.events.store(run_id, boot(), steps(1, 10), after=0)
    with history.database.connection() as connection:
        connection.execute("PRAGMA max_page_count = 1")  # as many as it has
        with pytest.raises(Unavailable, match="the disk is full"):
            history.events.store(run_id, boot(), steps(11, 3000), after=10)
        assert rows(history, "SELECT count(*) FROM steps") == [(10,)]
        connection.execute("PRAGMA max_page_count = 1000000")
    history.events.store(run_id, boot(), steps(11, 3000), after=10)
    assert rows(history, "SELECT count(*), (SELECT count(*) FROM gaps) FROM steps") == [(3000, 0)]


def test_a_long_reader_never_stalls_writes_and_the_wal_shrinks_after_it(tmp_path):
    with History(tmp_path / "wal.db", lock_wait_s=0) as history:
        run_id, wal = history.runs.create("recording", "live"), Path(f"{history.path}-wal")

        def write(first, last):
            for start in range(first, last, 50):
                history.events.store(run_id, boot(), steps(start + 1, start + 50), after=start)

        with closing(sqlite3.connect(history.path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM runs").fetchall()
            write(0, 50_000)
            assert wal.stat().st_size > WAL_CAP_BYTES
        write(50_000, 55_000)
        assert wal.stat().st_size <= WAL_CAP_BYTES
        assert rows(history, "SELECT count(*) FROM steps") == [(55_000,)]


def test_reading_loads_no_heavy_library():
    modules = "console.commands.runs, console.commands.stalls, console.commands.query"
    script = f"import sys, {modules}; print({{'sqlalchemy', 'httpx', 'numpy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    "url",
    ["http://a:8000", "https://a/v2?x=1:2", "http://[::1]", "http://[::1]:9/m", "http://a?b", None],
)
def test_an_old_boot_gets_the_name_that_a_new_one_would(url):
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE boot_records AS SELECT ? AS url, '{}' AS description", (url,))
    (script,) = (path for path in schema.MIGRATIONS[2] if path.name == "0003_servers.sql")
    connection.executescript(script.read_text())
    assert connection.execute("SELECT server FROM boot_records").fetchone() == (
        boot(url=url).server,
    )
