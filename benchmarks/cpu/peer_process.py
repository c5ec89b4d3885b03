"""llama.cpp through its batch calls. Runs in the peer's interpreter and answers JSON lines."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from benchmarks.cpu.cells import Cell, random_prompt

BATCH = 2048


class Context:
    """Each stream has a KV cache of its own, llama.cpp's default."""

    def __init__(self, model: Any, cell: Cell, threads: int, flash: bool, ubatch: int) -> None:
        options = llama.llama_context_default_params()
        options.n_ctx = cell.streams * -(-(cell.prompt + cell.output + 1) // 256) * 256
        options.n_seq_max, options.n_batch, options.n_ubatch = cell.streams, BATCH, ubatch
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self.handle = llama.llama_init_from_model(model, options)
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def run(self, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        """Rows of stream, position, token and whether to sample. Gives the greedy tokens."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for row, (stream, position, token, samples) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, samples
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
        if code := llama.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        sampled = [row for row, entry in enumerate(rows) if entry[3]]
        return [int(self.logits(row).argmax()) for row in sampled]

    def logits(self, row: int) -> Any:
        found = llama.llama_get_logits_ith(self.handle, row)
        return np.ctypeslib.as_array(found, (self.vocab_size,))

    def all_logits(self, prompt: list[int]) -> Any:
        self.run([(0, position, token, True) for position, token in enumerate(prompt)])
        return np.stack([self.logits(row) for row in range(len(prompt))])

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        rows = [
            (stream, position, token, position == len(prompt) - 1)
            for stream, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        return [t for at in range(0, len(rows), BATCH) for t in self.run(rows[at : at + BATCH])]

    def decode(self, tokens: list[int], first: int, steps: int) -> None:
        for position in range(first, first + steps):
            tokens = self.run([(stream, position, t, True) for stream, t in enumerate(tokens)])

    def tokens_per_s(self, cell: Cell) -> float:
        prompts = [random_prompt(cell.prompt) for _ in range(cell.streams)]
        if cell.kind == "decode":
            tokens = self.prefill(prompts[:1]) * cell.streams
            for stream in range(1, cell.streams):
                llama.llama_memory_seq_cp(llama.llama_get_memory(self.handle), 0, stream, -1, -1)
            self.decode(tokens, cell.prompt, 1)  # makes the copies
            started = time.perf_counter()
            self.decode(tokens, cell.prompt + 1, cell.output)
        else:
            # The first call pays for page faults in the buffers.
            self.prefill([random_prompt(min(cell.prompt, llama.llama_n_ubatch(self.handle)))])
            llama.llama_memory_clear(llama.llama_get_memory(self.handle), True)
            started = time.perf_counter()
            self.decode(self.prefill(prompts), cell.prompt, cell.output - 1)
        return cell.streams * (cell.output or cell.prompt) / (time.perf_counter() - started)


class Peer:
    def __init__(self, threads: int, files: list[Path]) -> None:
        self.threads = threads
        options = llama.llama_model_default_params()
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # mapped, repacked weights would count twice
        self.models = {
            file.stem: llama.llama_model_load_from_file(bytes(file), options) for file in files
        }

    @contextmanager
    def context(self, cell: Cell, weights: str, flash: bool, ubatch: int) -> Iterator[Context]:
        context = Context(self.models[weights], cell, self.threads, flash, ubatch)
        yield context
        llama.llama_batch_free(context.batch)
        llama.llama_free(context.handle)

    def run(self, request: dict[str, Any]) -> object:
        cell = Cell(**request["cell"])
        with self.context(cell, **request["setting"]) as context:
            if "logits_file" in request:
                np.save(request["logits_file"], context.all_logits(request["prompt"]))
                return True
            if "prompt" in request:
                return context.prefill([request["prompt"]])[0]
            return context.tokens_per_s(cell)


def main() -> None:
    quiet = llama.llama_log_callback(lambda level, text, data: None)
    llama.llama_log_set(quiet, None)
    llama.llama_backend_init()
    peer = Peer(int(sys.argv[1]), [Path(file) for file in sys.argv[2:]])
    about = f"{llama.__version__}, {llama.llama_print_system_info().decode()}"
    print(json.dumps(about), flush=True)
    for line in sys.stdin:
        print(json.dumps(peer.run(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
