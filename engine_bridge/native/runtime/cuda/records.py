"""The layout of a step's inputs in device memory, as the kernels read them.

A record is a row of int32 unless stated, and the constants below are its field offsets. Unused
records are all zero. A draw is one row of logits to sample (see runtime/batch.py).
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import triton.language as tl

from engine_bridge.step.request import MAX_LOGPROBS

A = TypeVar("A")  # a numpy array while the host fills it in, a tensor on the device

# DeviceStep.counts. DECODES counts rows, which on a recurrent model are one for each decode.
TOKENS, DECODES, SEQUENCES, DRAWS, TABLE_WIDTH, COUNT_FIELDS = map(tl.constexpr, range(6))

# DeviceStep.sequences: COUNT tokens from ROW of the batch, the first at position START. The
# recurrent state after SAVE_AFTER of them is a checkpoint. Its chunks run from FIRST_CHUNK to
# END_CHUNK.
ROW, COUNT, START, SAVE_AFTER, FIRST_CHUNK, END_CHUNK, SEQUENCE_FIELDS = map(tl.constexpr, range(7))

# DeviceStep.chunks: ROW and COUNT.
CHUNK_FIELDS = tl.constexpr(2)

# Work.pieces: the queries ROW, COUNT, START of a SEQUENCE against the keys from KEYS_FROM up to
# KEYS_TO. With SLOT 0 the result is final; otherwise it is a partial one, kept in that slot.
SEQUENCE, KEYS_FROM, KEYS_TO, SLOT, PIECE_FIELDS = map(tl.constexpr, range(3, 8))

# Work.merges: the queries ROW, COUNT have partial results from FIRST_SLOT up to END_SLOT.
FIRST_SLOT, END_SLOT, MERGE_FIELDS = map(tl.constexpr, range(2, 5))

# DeviceStep.draws, in float64. TEMPERATURE 0 is greedy, and TOP_K 0 keeps every token. LOGPROBS
# counts the likeliest tokens to report, and KNOWN is a prompt's token to score; -1 is none. MASK
# numbers the step's masks from 1.
TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTY, PRESENCE, FREQUENCY = map(tl.constexpr, range(7))
BIASED, MAY_STOP, LOGPROBS, KNOWN, MASK, UNIFORM, DRAW_FIELDS = map(tl.constexpr, range(7, 14))

# A draw's logprobs, in float32. From TOP on come pairs of a token and its logprob.
LOGPROB, RANK, TOP = map(tl.constexpr, range(3))
LOGPROB_FIELDS = tl.constexpr(TOP.value + 2 * MAX_LOGPROBS)


@dataclass(frozen=True, order=True)
class CaptureSize:
    """A CUDA graph capture size. Steps are padded to a tier, and then make the same launches."""

    tokens: int
    sequences: int  # room for sequences, and for draws: a draft or scored token adds one
    prefills: bool


@dataclass(frozen=True)
class Work(Generic[A]):
    """The work list of one attention launch: its KV splits, and the merges of their results."""

    pieces: A
    merges: A


@dataclass(frozen=True, kw_only=True)
class DeviceStep(Generic[A]):
    """A step's inputs, with the decodes before the prefills. The first draws are decodes' rows."""

    tier: CaptureSize
    counts: A
    token_ids: A  # [tokens]; a decode's first is on the device already
    positions: A  # [tokens]
    owners: A  # [tokens], each token's sequence index
    sequences: A
    chunks: A  # of the prefills, for the delta rule
    checkpoints: A  # [sequences, groups], the block that takes a checkpoint
    decode_work: dict[int, Work[A]]  # by window
    prefill_work: dict[int, Work[A]]
    draws: A
    draw_rows: A  # [sequences]
    draw_slots: A  # [sequences]
    draw_depths: A | None  # [sequences]; None without speculative decoding
    tables: A  # flat: [groups, counts[SEQUENCES], counts[TABLE_WIDTH]]
