"""Starts llama.cpp in an interpreter of its own, and sends it one run at a time."""

import argparse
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

import numpy as np
import torch
from torch import Tensor

from benchmarks.cpu.cells import Cell
from engine_bridge.checkpoint.locate import locate
from engine_bridge.protocol.options import DEFAULT_MODEL
from engine_bridge.sizing.host import usable_cores


@dataclass(frozen=True)
class Setting:
    weights: str
    flash: bool
    ubatch: int

    def __str__(self) -> str:
        return f"{self.weights}, flash {'on' if self.flash else 'off'}, ubatch {self.ubatch}"


def settings_for(cell: Cell, weights: tuple[str, ...]) -> list[Setting]:
    ubatches = (128, 512) if cell.kind == "prefill" else (512,)
    return [Setting(*values) for values in product(weights, (True, False), ubatches)]


class Peer:
    def __init__(self, process: "subprocess.Popen[str]", files: list[Path]) -> None:
        self._process = process
        self.pid, self.files = process.pid, files
        self.weights = tuple(file.stem for file in files)
        self.about: str = self._reply()

    def tokens_per_s(self, cell: Cell, setting: Setting) -> float:
        return float(self._call(cell, setting))

    def next_token(self, prompt: list[int]) -> int:
        cell = Cell("prefill", 1, len(prompt), target=0)
        return int(self._call(cell, settings_for(cell, self.weights)[0], prompt=prompt))

    def all_logits(self, prompt: list[int]) -> Tensor:
        """[tokens, vocabulary]. Flash attention is off, which is the peer's more exact way."""
        cell = Cell("prefill", 1, len(prompt), target=0)
        with TemporaryDirectory() as scratch:
            file = f"{scratch}/logits.npy"
            self._call(cell, Setting(self.weights[0], False, 512), prompt=prompt, logits_file=file)
            return torch.from_numpy(np.load(file))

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
def start_peer(python: Path, model: str, weights: tuple[str, ...], threads: int) -> Iterator[Peer]:
    """Its files take minutes to make, so they are kept in its environment, under gguf/."""
    python, root = python.absolute(), Path(__file__).parents[2]
    folder = python.parents[1] / "gguf" / Path(model).name
    convert = [python, "-m", "benchmarks.cpu.gguf_file", locate(model, weights=True), folder]
    subprocess.run([*map(str, convert), *weights], cwd=root, check=True)
    files = [folder / f"{name}.gguf" for name in weights]
    with subprocess.Popen(
        list(map(str, [python, "-m", "benchmarks.cpu.peer_process", threads, *files])),
        cwd=root,
        env={"OMP_PROC_BIND": "true"} | os.environ,  # as our threads are bound
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Peer(process, files)


def parser_for(prog: str, description: str | None) -> argparse.ArgumentParser:
    """The arguments of every comparison with the peer."""

    def interpreter(text: str) -> Path:
        if not Path(text).is_file():
            raise argparse.ArgumentTypeError(f"there is no interpreter at {text}")
        return Path(text)

    parser = argparse.ArgumentParser(prog=prog, description=description)
    parser.add_argument("peer", type=interpreter, help="a Python with llama-cpp-python and gguf")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama in one safetensors file")
    parser.add_argument("--threads", type=int, default=usable_cores())
    return parser
