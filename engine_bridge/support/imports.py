"""Quick imports for a program that starts often."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected_imports() -> Iterator[None]:
    """What imports make lives for ever. Collections that walk it delay starts, keys and exits."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
