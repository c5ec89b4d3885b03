"""The digest of a stretch of a run."""

import math

from engine_bridge.telemetry.digests import Digest
from storage.db.records import Range
from storage.history import History
from storage.inspect.stretches import Stretch, to_last_end


def digest_of(
    history: History, run_id: int, stretch: Stretch, *, compact: bool, enclosed: bool = False
) -> Digest:
    """Its steps, with the stall time in them, and the requests that arrived in it, each followed to
    its end. If `enclosed`, only those that both arrived and ended in it."""
    span = stretch.span
    parts = list(history.digests.of(span, compact=compact))
    last_seq = span.last_seq if enclosed else to_last_end(history, run_id, span).last_seq
    for tail in history.digests.of(Range(span.boot_id, span.last_seq + 1, last_seq), compact=True):
        ended = tail.requests[tail.requests["outcome"] > 0]
        ended["caused_ms"] = ended["suffered_ms"] = 0
        parts.append(Digest(tail.steps[:0], tail.gaps[:0], ended, tail.users))
    whole = Digest.joined(parts)
    requests, seqs = whole.requests, whole.requests["arrival_seq"]
    others = (seqs > span.last_seq) | ((seqs > 0) & (seqs < span.first_seq))
    if enclosed:
        others |= requests["time"] < stretch.start  # an engine tells late of one that it held
    for name in ("arrives", "outcome", "output_tokens"):
        requests[name][others] = 0
    for name in ("queue", "ttft", "tpot", "e2e"):
        requests[name][others] = math.nan
    return whole
