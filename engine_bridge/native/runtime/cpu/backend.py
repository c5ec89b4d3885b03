"""Runs each step as one call into the C library."""

import ctypes
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import Role
from engine_bridge.native.runtime.backend import Backend, BackendConfig
from engine_bridge.native.runtime.batch import Batch, Ints
from engine_bridge.native.runtime.cpu import library, structs
from engine_bridge.native.runtime.cpu.binding import address, bind
from engine_bridge.native.runtime.cpu.buffers import Arena, GrowingBuffer, prefer_huge_pages
from engine_bridge.native.runtime.rope import frequencies
from engine_bridge.native.runtime.sources import TensorSource
from engine_bridge.protocol.errors import Unavailable
from engine_bridge.sizing.quantization import BLOCK, quantized_bytes, weight_bits
from engine_bridge.support.arithmetic import ceil_div


class CpuBackend(Backend[structs.CMatrix, Batch]):
    kernels = "cpu"

    @classmethod
    def why_unsupported(
        cls, shape: ModelShape, device: torch.device, dtype: torch.dtype, draft_tokens: int = 0
    ) -> str | None:
        if dtype != torch.bfloat16:
            return "the CPU kernels keep weights and pages in bfloat16: use --dtype auto"
        try:
            library.chosen_variant()
        except Unavailable as error:
            return str(error)
        return None

    def __init__(
        self, config: BackendConfig, source: TensorSource, variant: str | None = None
    ) -> None:
        """`variant` is one of `library.runnable_variants()`; by default the fastest."""
        self.variant = variant or library.chosen_variant()
        self._library = library.load(self.variant)
        self._arena = Arena()
        self._openmp = _torch_openmp()
        super().__init__(config, source)
        prefer_huge_pages(self.pages.data)
        shape = self.shape
        self._ropes = {layer.rope: frequencies(layer.rope) for layer in shape.layers if layer.rope}
        self._model = bind(shape, self.weights, self.pages, self._ropes)
        self.workspace = GrowingBuffer(
            partial(self._library.workspace_bytes, self._model), config.max_chunk + config.max_draws
        )
        self.logits = GrowingBuffer(lambda draws: 4 * draws * shape.vocab_size, config.logit_rows)

    def pack(self, weight: Tensor, bias: Tensor | None, role: Role) -> structs.CMatrix:
        outputs, inputs = weight.shape
        matrix = structs.CMatrix(outputs=outputs, inputs=inputs, gated=role == "gate_up")
        columns = self._library.packed_columns(matrix)
        weight = weight.bfloat16().contiguous()
        if quantize := self.config.quantize:
            matrix.bits = weight_bits(quantize, self.shape, role)
            matrix.panels = self._arena.zeroed(quantized_bytes(columns, inputs, matrix.bits))
            matrix.input_scales = self._arena.zeroed(4 * BLOCK * ceil_div(inputs, BLOCK))
            self._library.quantize(matrix, address(weight), self._openmp, torch.get_num_threads())
        else:
            matrix.panels = self._arena.zeroed(2 * columns * (inputs + inputs % 2))
            self._library.pack(matrix, address(weight))
        if bias is not None:
            matrix.bias = self._arena.zeroed(4 * columns)
            self._library.pack_bias(matrix, address(bias))
        return matrix

    def prepare(self, batch: Batch) -> Batch:
        prompts, limit = batch.tokens[batch.decodes :], self.shape.vocab_size
        # The library would read outside the embedding.
        if len(prompts) and not 0 <= prompts.min() <= prompts.max() < limit:
            raise IndexError(f"a prompt has a token id outside 0 to {limit - 1}")
        return batch

    def run(self, step: Batch) -> Tensor:
        groups, sequences, pages = step.tables.shape
        rows, draws, vocabulary = len(step.tokens), len(step.sample_rows), self.shape.vocab_size
        logits = self.logits.at_least(draws)
        checkpoints = _checkpoint_table(step) if step.checkpoints else None
        batch = structs.CBatch(
            tokens=step.tokens.ctypes.data,
            positions=step.positions.ctypes.data,
            starts=step.starts.ctypes.data,
            tables=step.tables.ctypes.data,
            sample_rows=step.sample_rows.ctypes.data,
            checkpoints=None if checkpoints is None else checkpoints.ctypes.data,
            logits=address(logits),
            workspace=address(self.workspace.at_least(rows)),
            rows=rows,
            sequences=sequences,
            groups=groups,
            pages=pages,
            draws=draws,
        )
        self._library.forward(self._model, batch, self._openmp, torch.get_num_threads())
        return logits.view(torch.float32).as_strided((draws, vocabulary), (vocabulary, 1))


def _checkpoint_table(batch: Batch) -> Ints:
    groups, sequences, _ = batch.tables.shape
    table = np.zeros((sequences, 1 + groups), np.int32)
    for sequence, checkpoint in batch.checkpoints.items():
        table[sequence, 0] = checkpoint.position
        for group, block in checkpoint.blocks.items():
            table[sequence, 1 + group] = block
    return table


def _torch_openmp() -> structs.OpenMP | None:
    """The entry points of torch's OpenMP runtime. GNU's, LLVM's and Intel's all have these."""
    libraries = ctypes.CDLL(torch._C.__file__)  # a lookup searches what it links to
    try:
        functions = libraries.GOMP_parallel, libraries.omp_get_thread_num
    except AttributeError:
        return None
    return structs.OpenMP(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))
