"""What quantising costs and saves, beside llama.cpp. Exits with 1 if we diverge too far."""

import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.cpu.cells import RACES
from benchmarks.cpu.peer import parser_for, start_peer
from console.commands.common.output import out, print_table
from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.locate import locate
from engine_bridge.native.runtime.backend import BackendConfig
from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.loading import executor_info
from engine_bridge.native.runtime.placement import choose_placement
from engine_bridge.native.runtime.sources import file_source
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing.budget import plan_memory
from engine_bridge.step.plan import Plan, Span
from engine_bridge.step.request import Request, Sampling
from engine_bridge.support.display import byte_size

MOST_DIVERGENCE = 1.5  # times the peer's
SHORT_PROMPT = 64


@dataclass(frozen=True)
class Quality:
    logprobs: NDArray[np.float32]  # [tokens, vocabulary]
    weights_bytes: int
    peak_bytes: int  # of the process, through the load and a short prompt

    def divergence(self, exact: "Quality") -> float:
        """Kullback-Leibler, in nats a token."""
        return float((np.exp(exact.logprobs) * (exact.logprobs - self.logprobs)).sum(1).mean())

    def cells(self, exact: "Quality", tokens: list[int]) -> list[str]:
        surprise = -self.logprobs[np.arange(len(tokens) - 1), tokens[1:]].mean()
        sizes = map(byte_size, (self.weights_bytes, self.peak_bytes))
        return [f"{self.divergence(exact):.4f}", f"{np.exp(surprise):.2f}", *sizes]


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])


def read_ours(options: EngineOptions, tokens: list[int]) -> Quality:
    folder = locate(options.model, weights=True)
    shape = read_shape(folder)
    torch.set_num_threads(options.threads or 1)
    placement, backend_class = choose_placement(shape, options)
    plan = plan_memory(shape, placement, options, Policy())
    info = executor_info(options.model, shape, frozenset(), placement, plan)
    backend = backend_class(BackendConfig.of(shape, info), file_source(folder, shape))
    tables = info.layout.block_tables(len(tokens), count(1))
    request = Request.in_slot(0, tokens, len(tokens), Sampling(), tables)
    backend.forward(Batch.of(Plan([Span(request, 0, SHORT_PROMPT, True)]), info.layout))
    peak = peak_bytes(os.getpid())
    batch = Batch.of(Plan([Span(request, 0, len(tokens), True)]), info.layout)
    logits = backend.forward(replace(batch, sample_rows=batch.positions))
    return Quality(logits.log_softmax(1).numpy(), plan.weights_bytes, peak)


def main() -> int:
    arguments = parser_for("python -m benchmarks.cpu.quality", __doc__).parse_args()
    model, threads = arguments.model, arguments.threads
    tokenizer = Tokenizer.from_file(str(locate(model, weights=True) / "tokenizer.json"))
    tokens = tokenizer.encode(Path(__file__).with_name("text.txt").read_text()).ids
    rows, ratios, exact = [], [], None
    for quantize, race in RACES.items():
        options = EngineOptions(
            model=model, device="cpu", quantize=quantize, threads=threads, kv_tokens=1024
        )
        # A process for each, so that its peak is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ours = pool.submit(read_ours, options, tokens).result()
        with start_peer(arguments.peer, model, race.peer_weights[:1], threads) as peer:
            peer.next_token(tokens[:SHORT_PROMPT])
            peak = peak_bytes(peer.pid)
            logprobs = peer.all_logits(tokens).log_softmax(1).numpy()
            theirs = Quality(logprobs, peer.files[0].stat().st_size, peak)
        exact = exact or (ours, theirs)
        if quantize:
            ratios.append(ours.divergence(exact[0]) / theirs.divergence(exact[1]))
        ratio = f"{ratios[-1]:.2f}" if quantize else ""
        rows.append([quantize or "bfloat16", *ours.cells(exact[0], tokens), ratio])
        rows.append([f"llama.cpp {peer.weights[0]}", *theirs.cells(exact[1], tokens), ""])
    out.print(f"{model}, {len(tokens)} tokens; each engine against its own 16-bit logits")
    print_table(["weights", "divergence", "perplexity", "size", "peak memory", "ratio"], rows)
    return int(max(ratios) > MOST_DIVERGENCE)


if __name__ == "__main__":
    sys.exit(main())
