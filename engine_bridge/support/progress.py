"""Lets slow work, however deep in a call, tell whoever waits for it how far it has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Takes what is being done and the fraction that is done, or None and None once that is over.
Listener = Callable[[str | None, float | None], None]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda doing, done: None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def stage(doing: str) -> Iterator[Callable[[float], None]]:
    """Yields the function to call with the fraction done. Nothing is told before its first call."""
    listener = _listener.get()
    try:
        yield lambda done: listener(doing, done)
    finally:
        listener(None, None)
