"""Schedulers that go wrong on request, for `scheduler_cls`."""

import os
import time
from pathlib import Path

from engine_bridge.scheduling.scheduler import Scheduler

RAISES, HANGS = 13, 17  # as a request's max_tokens
ONE_REPLICA_ONLY = 13  # as a chunk


class Faulty(Scheduler):
    def schedule(self, now):
        folder = Path(os.environ["FAULTS_FOLDER"])
        max_tokens = {request.max_tokens for request in self.running}
        if RAISES in max_tokens:
            raise RuntimeError("a planted fault")
        while HANGS in max_tokens and not (folder / "go-on").exists():
            time.sleep(0.01)
        return super().schedule(now)

    def configure(self, policy):
        if policy.chunk == ONE_REPLICA_ONLY:
            (Path(os.environ["FAULTS_FOLDER"]) / "taken").touch(exist_ok=False)
        super().configure(policy)


def install(monkeypatch, folder):
    """The value for `scheduler_cls`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setenv("FAULTS_FOLDER", str(folder))
    return f"{__name__}:Faulty"
