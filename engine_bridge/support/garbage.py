"""Keeps the garbage collector from walking objects that stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Suspend full garbage collections, for work that keeps nearly all that it allocates. They free
    little, yet slow it by a tenth or more, and in real time show as a gap in every stream."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
