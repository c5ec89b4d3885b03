"""Tiers: the CUDA graph capture sizes, to which steps are padded."""

from engine_bridge.native.runtime.cuda.records import CaptureSize
from engine_bridge.step.plan import logit_rows
from engine_bridge.support.arithmetic import ceil_div

_TOKEN_STEP = 64  # matrix products work on at least this many rows at a time anyway
_FINE_TOKENS = 2048  # past this, there are 16 tiers to each doubling
_MIXED_SEQUENCES = 64


class Tiers:
    def __init__(self, max_chunk: int, max_seats: int, draft_tokens: int = 0) -> None:
        self._long_chunk_sequences = logit_rows(max_seats, 0)
        self._max_draws = max_seats * (1 + draft_tokens)
        self._logit_rows = logit_rows(max_seats, draft_tokens)
        self._max_tokens = max_chunk + self._max_draws
        self.largest = self.fit(self._max_tokens, self._logit_rows, prefills=True)

    def fit(self, tokens: int, sequences: int, prefills: bool) -> CaptureSize:
        """The smallest tier that fits. Each draft and prompt logprob counts among `sequences`."""
        if not prefills:
            rows = min(_decode_bucket(sequences), self._max_draws)
            return CaptureSize(rows, rows, False)
        # Tiers lie one step past the round numbers, so that a whole chunk has room for decodes.
        chunk = tokens - _TOKEN_STEP
        step = max(_TOKEN_STEP, (1 << (chunk - 1).bit_length()) // (_FINE_TOKENS // _TOKEN_STEP))
        rows = min(ceil_div(chunk, step) * step + _TOKEN_STEP, self._max_tokens)
        slots = _MIXED_SEQUENCES if chunk <= _FINE_TOKENS else self._long_chunk_sequences
        while slots < sequences:
            slots *= 4
        return CaptureSize(rows, min(slots, rows, self._logit_rows), True)

    def all(self) -> list[CaptureSize]:
        """Every tier, the largest first, so that the others' graphs fit in its memory."""
        draws = range(1, self._max_draws + 1)
        tiers = {self.fit(count, count, False) for count in draws}
        counts = [*draws[::_MIXED_SEQUENCES], self._logit_rows]
        for tokens in range(1, self._max_tokens + 1, _TOKEN_STEP):
            tiers |= {self.fit(tokens, count, True) for count in counts}
        return sorted(tiers, reverse=True)


def _decode_bucket(sequences: int) -> int:
    """Round a decode batch size up to 1, 2, 4, 8, 16, 24, 32, 48, 64, or a multiple of 32."""
    if sequences <= 8:
        return 1 << max(sequences - 1, 0).bit_length()
    step = 8 if sequences <= 32 else 16 if sequences <= 64 else 32
    return ceil_div(sequences, step) * step
