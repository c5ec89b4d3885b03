"""For tests that compare local times."""

import time
from contextlib import contextmanager

import pytest


@contextmanager
def in_zone(zone):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            yield
    finally:
        time.tzset()


def in_utc():
    return in_zone("UTC")
