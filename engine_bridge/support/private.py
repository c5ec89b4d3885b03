"""Files that only their owner can read: all that stepdeck writes, and its own secrets."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

PRIVATE_MODE = 0o600


def secrets_folder() -> Path:
    """Apart from the history's folder and the settings', both of which people pass on."""
    # platformdirs is not in vLLM's environment, where this runs too.
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path("~/.local/state").expanduser()) / "stepdeck"


@contextmanager
def private_draft(target: Path) -> Iterator[tuple[Path, TextIO]]:
    """A new private file beside `target`, which is removed unless it is renamed."""
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_MODE)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            yield draft, file
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replace_privately(target: Path) -> Iterator[TextIO]:
    """Write `target` whole or not at all. A new file is private; an old one keeps its readers."""
    with private_draft(target) as (draft, file):
        yield file
        file.flush()
        # The old mode under another group would be other readers, so then it stays private.
        with suppress(FileNotFoundError, PermissionError):
            old = target.stat()
            os.chown(draft, -1, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)


def kept_secret(name: str) -> str:
    """This user's secret of that name, made at first use. If no file can keep it, a new one."""
    fresh = secrets.token_urlsafe(32)
    try:
        path = secrets_folder() / name
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with private_draft(path) as (draft, file), suppress(FileExistsError):
                print(fresh, file=file, flush=True)
                os.link(draft, path)  # unlike a rename, it yields to a process that came first
        return path.read_text(encoding="utf-8").strip() or fresh
    except (OSError, RuntimeError, UnicodeError):  # RuntimeError: the user has no home
        return fresh
