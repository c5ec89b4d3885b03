"""The cases of `benchmarks.growth` that are simulated runs, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import tomlkit

Cost = tuple[float, float]  # seconds of CPU, and MiB of peak memory, that the work added

# A child's peak memory starts at its parent's, so a small process has to start it.
_MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
_CELL = {"kind": "closed", "prompt_tokens": 32, "output_tokens": 32, "concurrency": 8}


def chats(count: int) -> Cost:
    """A file of that many chats of three turns, all played."""
    return _played(count, length=3, turns=3)


def file_turns(length: int) -> Cost:
    """A file of ten chats of that many turns, of which the first ten are played."""
    return _played(10, length, turns=10)


def turns(count: int) -> Cost:
    """40 conversations. Each prompt holds all turns before it, so its tokens grow by the square."""
    return _added(_CELL | {"count": 40, "turns": count})


def cells(count: int) -> Cost:
    """That many cells of 50 requests."""
    return _added(_CELL | {"count": 50, "timeout_s": list(range(100, 100 + count))})


def tuned(count: int) -> Cost:
    """`tune --no-prove` on that many requests of mixed lengths, at 3 a second."""
    lengths = {
        "prompt_tokens": {"p50": 900, "p99": 4000},
        "output_tokens": {"p50": 120, "p99": 600},
    }
    return _added({"kind": "rate", "qps": 3, "count": count} | lengths, ("tune", "--no-prove"))


def _played(count: int, length: int, turns: int) -> Cost:
    with tempfile.NamedTemporaryFile("w") as file:
        for chat in range(count):
            messages = [
                {"role": role, "content": f"Message {place} of chat {chat}, in a few words."}
                for place, role in enumerate(("user", "assistant") * length)
            ]
            print(json.dumps({"messages": messages}), file=file, flush=True)
        return _added({"kind": "prompts", "path": file.name, "turns": turns, "concurrency": 16})


def _added(cell: dict[str, object], words: Sequence[str] = ("run",)) -> Cost:
    (seconds, mib), (least_seconds, least_mib) = _run(cell, words), _one_request()
    return seconds - least_seconds, mib - least_mib


@cache
def _one_request() -> Cost:
    return min(_run(_CELL | {"count": 1}) for _ in range(3))


def _run(cell: dict[str, object], words: Sequence[str] = ("run",)) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipe.toml")).write_text(tomlkit.dumps({"cells": [cell]}))
        flags = ["--simulate", "rtx5090-qwen35", "--db", f"{folder}/history.db"]
        command = [sys.executable, "-m", "console", *words, str(recipe), *flags]
        used = subprocess.check_output([sys.executable, "-c", _MEASURING, *command])
    seconds, kib = map(float, used.split())
    return seconds, kib / 1024
