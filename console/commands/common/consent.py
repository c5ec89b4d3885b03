"""Asks before a command loads a running server that its command line did not name."""

import sys

from console.commands.common.output import err, note
from engine_bridge.protocol.errors import BadInput


def ask_before_loading(url: str, *, named_in_settings: bool) -> None:
    """Raise BadInput unless the user agrees. A script agrees by naming the server."""
    effect = f"This sends load to the server at {url}, switches its policy and clears its cache"
    if sys.stdin and sys.stdin.isatty() and err.is_terminal:
        note(f"{effect}. Go on? [y/N]", "pressure")
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    elif named_in_settings:
        return
    raise BadInput(
        f"nothing was sent. {effect}; to agree, give --url {url}. "
        "`ab --live` and `ab --replay RANGE` test a change with no load of their own"
    )
