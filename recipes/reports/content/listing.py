"""A stored run in a few words, as lists of runs show it."""

import time

from storage.db.records import Run


def started(run: Run) -> str:
    return time.strftime("%m-%d %H:%M", time.localtime(run.started_unix))


def took_ms(run: Run) -> float:
    """So far, for a run that has not ended."""
    return ((run.ended_unix or time.time()) - run.started_unix) * 1000


def model_name(run: Run) -> str:
    return "simulated" if run.simulated else (run.model or "-").rstrip("/").rpartition("/")[2]


def outcome(run: Run) -> str:
    """A finished run's verdict, or else its state."""
    return (run.state == "finished" and run.verdict) or run.state
