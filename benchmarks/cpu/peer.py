"""Starts llama.cpp in an interpreter of its own, and sends it one run at a time."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.cpu.cells import Cell


@dataclass(frozen=True)
class Setting:
    weights: str
    flash: bool
    ubatch: int

    def __str__(self) -> str:
        return f"{self.weights}, flash {'on' if self.flash else 'off'}, ubatch {self.ubatch}"


def settings_for(cell: Cell) -> list[Setting]:
    ubatches = (128, 512) if cell.kind == "prefill" else (512,)
    return [Setting(*values) for values in product(("bf16", "f16"), (True, False), ubatches)]


class Peer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.about: str = self._reply()

    def tokens_per_s(self, cell: Cell, setting: Setting) -> float:
        return float(self._call(cell, setting))

    def next_token(self, prompt: list[int]) -> int:
        cell = Cell("prefill", 1, len(prompt), target=0)
        return int(self._call(cell, settings_for(cell)[0], prompt=prompt))

    def _call(self, cell: Cell, setting: Setting, **more: object) -> Any:
        request = {"cell": asdict(cell), "setting": asdict(setting), **more}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise SystemExit(
            "the peer stopped; its interpreter needs llama-cpp-python, gguf, safetensors"
        )


@contextmanager
def start_peer(python: Path, model: Path, threads: int) -> Iterator[Peer]:
    with TemporaryDirectory() as scratch:
        command = [python.absolute(), "-m", "benchmarks.cpu.peer_process", model, scratch, threads]
        with subprocess.Popen(
            list(map(str, command)),
            cwd=Path(__file__).parents[2],
            env={"OMP_PROC_BIND": "true"} | os.environ,  # as our threads are bound
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            yield Peer(process)
