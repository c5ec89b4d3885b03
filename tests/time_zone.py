"""For tests that compare local times."""

import time
from contextlib import contextmanager

import pytest


@contextmanager
def in_utc():
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "UTC")
            time.tzset()
            yield
    finally:
        time.tzset()
