"""Turns SQLite errors into messages that name the cause and the fix."""

import shutil
import sqlite3
from pathlib import Path

from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable

OLDEST_SQLITE = (3, 35)
UNWRITABLE = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM),
)
_ROOM_TO_PRUNE_MIB = 32
# WAL mode shares memory between the processes that use a file, which these cannot promise.
# 9p is not among them, since a sandbox such as gVisor shows its local disks as that.
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.gcsfuse", "fuse.s3fs", "fuse.rclone", "fuse.juicefs"),
)


class HistoryMoved(Unavailable):
    """The file was deleted, moved or replaced while this process was writing a run into it."""


def primary_code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def check_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        found, needed = (
            ".".join(map(str, v)) for v in (sqlite3.sqlite_version_info, OLDEST_SQLITE)
        )
        raise Unavailable(
            f"this Python has SQLite {found}, and the history needs {needed} or later; "
            "install stepdeck under a newer Python build, such as uv's or conda's"
        )


def network_refusal(path: Path) -> BadInput | None:
    """None unless `path` is on a network file system, where writing could corrupt it."""
    import psutil

    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind not in _NETWORK_FILE_SYSTEMS:
        return None
    return BadInput(
        f"{path} is on a network file system ({kind}), where SQLite could corrupt it; name a file "
        "on a local disk with --db or STEPDECK_DB. To keep its runs, copy it there, with any -wal "
        "file beside it"
    )


def explain(error: sqlite3.Error, path: Path) -> StepdeckError | None:
    """None for an error that is no fault of the file."""
    code = primary_code(error)
    if code == sqlite3.SQLITE_NOTADB:
        return BadInput(f"{path} is not a stepdeck history; name another file with --db")
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return Unavailable(f"{path} is locked by another program; end its transaction or close it")
    if code == sqlite3.SQLITE_CORRUPT:
        return BadInput(f"{path} is damaged; restore a copy, or name another file with --db")
    if code not in UNWRITABLE:
        return None
    if path.is_dir():
        return BadInput(f"cannot use {path} as history: it is a folder")
    if code == sqlite3.SQLITE_FULL or (code != sqlite3.SQLITE_READONLY and _has_no_room(path)):
        return Unavailable(
            f"cannot write {path}: the disk is full. Deleting runs takes room too, so first free "
            f"{_ROOM_TO_PRUNE_MIB} MiB by other means, or move the history to another disk and "
            "name it with --db"
        )
    if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL):
        return Unavailable(
            f"cannot use {path}: the disk is failing or remote, or a quota is reached ({error})"
        )
    return BadInput(
        f"cannot write {path}: it or its folder is read-only; copy it, with any -wal file beside "
        "it, to a folder that you can write, and name the copy with --db"
    )


def _has_no_room(path: Path) -> bool:
    return path.parent.is_dir() and shutil.disk_usage(path.parent).free < 2**16
