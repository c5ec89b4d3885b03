"""A history that is deleted, moved, on a full or read-only disk, or on the network."""

import json
import re
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from console.commands.doctor import _history as doctors_check
from engine_bridge.protocol.errors import BadInput, Unavailable
from storage.db.faults import HistoryMoved
from storage.history import History
from tests.storage.made import boot, record, rows, steps


def test_a_run_stops_when_its_file_moves_and_the_moved_file_is_whole(history, tmp_path):
    run_id = history.runs.create("recipe", "cut short")
    history.events.store(run_id, boot(), steps(1, 10), after=0)
    with History(history.path, create=False) as reader:
        history.path.rename(moved := tmp_path / "moved.db")
        for _ in range(2):
            with pytest.raises(HistoryMoved, match="deleted or moved"):
                history.events.store(run_id, boot(), steps(11, 20), after=10)
        assert reader.runs.list() == []
        history.abandon_runs()
        record(history, steps(1, 3))
        assert rows(reader, "SELECT count(*) FROM steps") == [(3,)]
    with History(moved) as old:
        assert rows(old, "SELECT count(*) FROM steps") == [(10,)]
        assert old.runs.get(1).state == "interrupted"


@pytest.mark.parametrize(
    ("spoil", "way_out"),
    [
        ("cat /dev/zero > disk/filler", "disk is full.*first free 32 MiB"),
        ("mount -o remount,ro,bind disk", "read-only; copy it"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_byte_can_be_read_and_prune_names_a_way_out(tmp_path, spoil, way_out):
    if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
        pytest.skip("this user cannot have mounts of its own")
    with History(tmp_path / "h.db") as history:
        record(history, steps(1, 10))
    stepdeck = f"{shlex.quote(sys.executable)} -m console"
    script = f"""mkdir disk && mount -t tmpfs -o size=1m none disk && cp h.db disk; {spoil}
        {stepdeck} runs --json --db disk/h.db; {stepdeck} prune 1 --db disk/h.db"""
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert [run["run_id"] for run in json.loads(done.stdout)] == [1]
    assert done.returncode in (2, 4) and re.search(way_out, done.stderr)


def test_a_history_on_a_network_file_system_is_read_and_never_written(tmp_path, monkeypatch):
    remote, local = tmp_path / "shared" / "h.db", tmp_path / "shared-not" / "h.db"
    History(remote).close()
    mounts = [("/", "ext4"), (str(remote.parent), "nfs4")]
    listed = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    (link := tmp_path / "link").symlink_to(remote.parent)
    before, refused = set(remote.parent.iterdir()), r"network file system \(nfs4\)"
    for path in (remote, remote.with_name("new.db"), link / "h.db"):
        with pytest.raises(BadInput, match=refused):
            History(path)
    with History(remote, create=False) as history:
        assert history.runs.list() == []
        with pytest.raises(BadInput, match=refused):
            history.runs.label(1, "kept")
        assert set(remote.parent.iterdir()) == before
    Path(f"{remote}-wal").write_bytes(b"another machine is writing")
    with pytest.raises(BadInput, match=refused):
        History(remote, create=False)
    History(local).close()
    assert [doctors_check(path).state for path in (remote, local)] == ["fail", "ok"]


def test_an_old_sqlite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(Unavailable, match=r"SQLite 3\.34\.1.*needs 3\.35"):
        History(tmp_path / "h.db")
    assert "needs 3.35" in doctors_check(tmp_path / "h.db").detail
