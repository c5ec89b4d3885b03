"""The admin key that a server makes when it is given only an API key.

It lies in a private file, named by the server's address, where the same user's commands find it.
The server locks the file while it lives, so a dead server's key goes to no later one.
"""

import fcntl
import logging
import os
import secrets
from pathlib import Path

from engine_bridge.support.private import private_draft, secrets_folder

_SAME_AS = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def _path(host: str, port: int) -> Path:
    return secrets_folder() / f"admin-key-{_SAME_AS.get(host.lower(), host.lower())}-{port}"


def make_admin_key(host: str, port: int) -> str:
    """A new key for this process's server."""
    key = secrets.token_urlsafe(32)
    try:
        path = _path(host, port)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with private_draft(path) as (draft, file):
            print(key, file=file, flush=True)
            fcntl.flock(os.dup(file.fileno()), fcntl.LOCK_EX)  # the copy stays open until exit
            draft.replace(path)
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home
        logging.getLogger(__name__).warning(
            "The admin routes are closed, as no file can keep a key for them (%s); "
            "set STEPDECK_ADMIN_KEY",
            error,
        )
    return key


def local_admin_key(host: str, port: int) -> str | None:
    """The key that this user's running server at that address has made, if there is one."""
    try:
        with _path(host, port).open(encoding="utf-8") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip()
    except (OSError, RuntimeError, ValueError):
        pass
    return None
