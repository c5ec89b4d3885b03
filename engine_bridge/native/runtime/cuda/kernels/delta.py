"""The gated delta rule: S = decay * S, then S += beta * (v - S k) k^T, and the output is S q.

A decode applies it as written. A prefill goes by chunks: all that does not depend on the incoming
state is worked out for every chunk at once, which leaves four products a chunk to run in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_bridge.checkpoint.shape import DeltaShape
from engine_bridge.native.runtime.cuda.kernels.common import (
    SEQUENCE_PROGRAMS,
    Chip,
    LayerPages,
    padded,
    table_of,
)
from engine_bridge.native.runtime.cuda.records import (
    CHUNK_FIELDS,
    COUNT,
    DECODES,
    END_CHUNK,
    FIRST_CHUNK,
    ROW,
    SAVE_AFTER,
    SEQUENCE_FIELDS,
    SEQUENCES,
    START,
    DeviceStep,
)
from engine_bridge.support.arithmetic import ceil_div

_LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(1 << _LEVELS.value)
_PART = 32  # value dimensions of a head (rows of its state) that one program holds
# For sm_90, ptxas 12.8 assembles narrower products of _solve_chunks with wrong descriptors.
_LEAST_DIM = 64


@triton.jit
def _gates(gates, decay_rate, decay_bias, head, real, HEADS: tl.constexpr):
    """The write strength and the log of the decay; both 0 where there is no token."""
    beta = 1.0 / (1.0 + tl.exp(-tl.load(gates + head, real, other=0.0).to(tl.float32)))
    a = tl.load(gates + HEADS + head, real, other=0.0).to(tl.float32) + tl.load(decay_bias + head)
    # log(1 + x) loses a small x, and heads with long memories live there.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small, tl.log(1.0 + small))
    return tl.where(real, beta, 0.0), tl.where(real, tl.load(decay_rate + head) * softplus, 0.0)


@triton.jit
def _unit_rows(at, inside):
    """Load rows, and L2-normalise each."""
    x = tl.load(at, inside, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit(do_not_specialize=["group"])
def _decode(
    out, mixed, gates, decay_rate, decay_bias, states, tables, counts,
    gate_stride, block_stride, group,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Advance each decode's state by one token, and write its output."""
    head = tl.program_id(1)
    key = tl.arange(0, KEYS)[None, :]
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    inside = (value < DIM)[:, None] & (key < KEY_DIM)
    for row in range(tl.program_id(2), tl.load(counts + DECODES), tl.num_programs(2)):
        block = tl.load(table_of(tables, counts, group, row)).to(tl.int64)
        at = states + block * block_stride + (head * DIM + value)[:, None] * KEY_DIM + key
        state = tl.load(at, inside, other=0.0)
        token = mixed + row * (2 * KEY_HEADS * KEY_DIM + HEADS * DIM)
        q_at = token + head // (HEADS // KEY_HEADS) * KEY_DIM + key
        q = _unit_rows(q_at, key < KEY_DIM) * KEY_DIM**-0.5
        k = _unit_rows(q_at + KEY_HEADS * KEY_DIM, key < KEY_DIM)
        v = tl.load(token + 2 * KEY_HEADS * KEY_DIM + head * DIM + value, value < DIM, other=0.0)
        beta, log_decay = _gates(
            gates + row * gate_stride, decay_rate, decay_bias, head, row >= 0, HEADS
        )
        state *= tl.exp(log_decay)
        state += (beta * (v.to(tl.float32) - tl.sum(state * k, 1)))[:, None] * k
        tl.store(at, state, inside)
        result = tl.sum(state * q, 1).to(out.dtype.element_ty)
        tl.store(out + (row * HEADS + head) * DIM + value, result, value < DIM)


@triton.jit
def _solve_chunks(
    reads, erases, writes, updates, inner, decays, mixed, gates, decay_rate, decay_bias, chunks,
    gate_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Precompute the terms of one prefill chunk that do not depend on the incoming state S.

    With N = updates - erases S^T, the chunk's output is reads S^T + inner N, and it adds N^T writes
    to S.
    """
    head = tl.program_id(0)
    chunk = tl.program_id(1)
    count = tl.load(chunks + chunk * CHUNK_FIELDS + COUNT)
    if count == 0:
        return
    dtype = mixed.dtype.element_ty
    index = tl.arange(0, CHUNK)
    late, early = index[:, None], index[None, :]
    real = index < count
    row = tl.load(chunks + chunk * CHUNK_FIELDS + ROW).to(tl.int64) + index
    key = tl.arange(0, KEYS)[None, :]
    value = tl.arange(0, VALUES)[None, :]
    token = mixed + row[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * DIM)
    q_at = token + head // (HEADS // KEY_HEADS) * KEY_DIM + key
    target = (row * HEADS + head)[:, None]

    beta, log_decay = _gates(gates + row * gate_stride, decay_rate, decay_bias, head, real, HEADS)
    so_far = tl.cumsum(log_decay, 0)
    whole = tl.sum(log_decay, 0)
    tl.store(decays + chunk * HEADS + head, tl.exp(whole))
    between = tl.exp(tl.where(late >= early, so_far[:, None] - so_far[None, :], -float("inf")))

    q = _unit_rows(q_at, real[:, None] & (key < KEY_DIM)) * KEY_DIM**-0.5
    k = _unit_rows(q_at + KEY_HEADS * KEY_DIM, real[:, None] & (key < KEY_DIM))
    decayed = q * tl.exp(so_far)[:, None]
    tl.store(reads + target * KEYS + key, decayed.to(dtype), real[:, None])
    decayed = k * tl.exp(whole - so_far)[:, None]
    tl.store(writes + target * KEYS + key, decayed.to(dtype), real[:, None])
    k = k.to(dtype)
    scores = tl.dot(q.to(dtype), tl.trans(k)) * between
    tl.store(inner + target * CHUNK + early, scores.to(dtype), real[:, None])

    # Invert I + lower by doubling the size of its solved diagonal blocks. A power series would
    # overflow where keys repeat.
    lower = tl.where(late > early, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    inverse = tl.where(late == early, 1.0, 0.0) - tl.where(late ^ early == 1, lower, 0.0)
    for level in range(1, _LEVELS):
        corner = tl.where((late ^ early) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner), inverse)

    inverse *= beta[None, :]
    v_at = token + 2 * KEY_HEADS * KEY_DIM + head * DIM + value
    v = tl.load(v_at, real[:, None] & (value < DIM), other=0.0)
    solved = tl.dot(inverse.to(dtype), v)
    tl.store(updates + target * VALUES + value, solved.to(dtype), real[:, None])
    solved = tl.dot((inverse * tl.exp(so_far)[None, :]).to(dtype), k)
    tl.store(erases + target * KEYS + key, solved.to(dtype), real[:, None])


@triton.jit(do_not_specialize=["group"])
def _scan_chunks(
    out, reads, erases, writes, updates, inner, decays, states, sequences, chunks, checkpoints,
    tables, counts, block_stride, group,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, ALL_VALUES: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Carry each prefill's state through its chunks in order, using `_solve_chunks`' terms."""
    head = tl.program_id(1)
    dtype = reads.dtype.element_ty
    index = tl.arange(0, CHUNK)
    key = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    inside = (key < KEY_DIM)[:, None] & (value < DIM)
    states += (head * DIM + value) * KEY_DIM + key[:, None]  # held transposed
    first = tl.load(counts + DECODES) + tl.program_id(2)
    for sequence in range(first, tl.load(counts + SEQUENCES), tl.num_programs(2)):
        record = sequences + sequence * SEQUENCE_FIELDS
        block = tl.load(table_of(tables, counts, group, sequence)).to(tl.int64)
        state = tl.load(states + block * block_stride, inside, other=0.0)
        state = tl.where(tl.load(record + START) > 0, state, 0.0)
        save_at = tl.load(record + ROW) + tl.load(record + SAVE_AFTER)
        saved = tl.load(checkpoints + sequence * GROUPS + group).to(tl.int64)
        for chunk in range(tl.load(record + FIRST_CHUNK), tl.load(record + END_CHUNK)):
            row = tl.load(chunks + chunk * CHUNK_FIELDS + ROW)
            count = tl.load(chunks + chunk * CHUNK_FIELDS + COUNT)
            real = (index < count)[:, None]
            at = ((row + index).to(tl.int64) * HEADS + head)[:, None]
            by_key = at * KEYS + key[None, :]
            rounded = state.to(dtype)
            deltas = tl.load(updates + at * ALL_VALUES + value, real, other=0.0).to(tl.float32)
            deltas = (deltas - tl.dot(tl.load(erases + by_key, real, other=0.0), rounded)).to(dtype)
            result = tl.dot(tl.load(reads + by_key, real, other=0.0), rounded)
            scores = tl.load(inner + at * CHUNK + index[None, :], real, other=0.0)
            result = tl.dot(scores, deltas, result)
            tl.store(out + at * DIM + value, result.to(dtype), real & (value < DIM))
            state *= tl.load(decays + chunk * HEADS + head)
            state = tl.dot(tl.trans(tl.load(writes + by_key, real, other=0.0)), deltas, state)
            if row + count == save_at:
                tl.store(states + saved * block_stride, state, inside)
        tl.store(states + block * block_stride, state, inside)


def delta_rule(
    mixed: Tensor,
    gates: Tensor,
    decay: tuple[Tensor, Tensor],
    states: LayerPages,
    step: DeviceStep[Tensor],
    shape: DeltaShape,
    chip: Chip,
) -> Tensor:
    """Run the gated delta rule, update `states`, and return [tokens, heads, value_dim].

    States are [blocks, heads, value_dim, key_dim]. `mixed` has queries, keys and values; `gates`
    has write strengths and decays; `decay` is the rate and the bias.
    """
    tokens, heads = mixed.shape[0], shape.value_heads
    keys, values = (padded(max(dim, _LEAST_DIM)) for dim in (shape.key_dim, shape.value_dim))
    parts = ceil_div(shape.value_dim, _PART)
    sizes = (shape.key_heads, heads, shape.key_dim, shape.value_dim, keys)
    out = mixed.new_empty((tokens, heads, shape.value_dim))
    _decode[parts, heads, min(step.tier.sequences, SEQUENCE_PROGRAMS)](
        out, mixed, gates, *decay, states.data, step.tables, step.counts,
        gates.stride(0), states.data.stride(0), states.group, *sizes, _PART,
    )  # fmt: skip
    if not step.tier.prefills:
        return out
    chunks = step.chunks.shape[0]
    solved = [mixed.new_empty((tokens, heads, n)) for n in (keys, keys, keys, values, CHUNK.value)]
    solved.append(mixed.new_empty((chunks, heads), dtype=torch.float32))
    _solve_chunks[heads, chunks](
        *solved, mixed, gates, *decay, step.chunks, gates.stride(0), *sizes, values, num_stages=1
    )
    _scan_chunks[parts, heads, ceil_div(2 * chip.processors, parts * heads)](
        out, *solved, states.data, step.sequences, step.chunks, step.checkpoints, step.tables,
        step.counts, states.data.stride(0), states.group,
        step.checkpoints.shape[1], heads, shape.key_dim, shape.value_dim, keys, values, _PART,
        num_stages=3 if chip.roomy else 1,
    )  # fmt: skip
    return out
