"""Counts and times the tokens of a streamed reply.

A chunk may carry several tokens, and a token may have no text. With token ids or continuous usage
stats, each chunk is counted as it arrives. Otherwise the chunks are reconciled with the final
usage.
"""

from array import array

from recipes.load.workloads.calls import Call


class TokenCounter:
    """Counts one reply's tokens into its `Call`.

    `limit` is the max_tokens sent to the server. `enough` is the count at which the client
    disconnects, if it does. `one_token_per_chunk` says that the server sends one token per chunk.
    """

    def __init__(
        self, call: Call, limit: int, enough: int | None, one_token_per_chunk: bool
    ) -> None:
        self.total: int | None = None  # by the server's latest usage
        self.reasoning_tokens = 0  # those of the total that were never streamed
        self._call = call
        self._limit = limit
        self._enough = enough
        self._token_a_chunk = one_token_per_chunk
        self._blank: list[float] = []  # when chunks came that may be tokens with no text
        self._blank_finish: float | None = None

    @property
    def has_enough(self) -> bool:
        return self._enough is not None and self._call.output_tokens >= self._enough

    def add(
        self, now: float, text: str, ids: list[int] | None, so_far: int | None, finish: str | None
    ) -> None:
        """Count one chunk. `so_far` is its usage's completion_tokens, if it has any."""
        call = self._call
        if self.has_enough:  # more may come in the same packet
            return
        if not call.counted or (finish and not call.chunk_times):
            so_far = None  # a usage that comes only at the end does not count this chunk
        count = len(ids) if ids else so_far and max(so_far - call.output_tokens, bool(text))
        if call.finish_reason and not (text or ids):
            return
        if count or text:
            call.chunk_times.append(now)
            call.text.append(text)
            call.tokens += ids or ()
            call.output_tokens += count or 1
            if not count:
                call.counted = False
        elif finish:
            self._blank_finish = now
        elif so_far is None:
            self._blank.append(now)
        call.finish_reason = call.finish_reason or finish

    def close(self, now: float) -> None:
        """End the reply, and reconcile the chunks with the total token count, if that is known."""
        call = self._call
        call.counted_per_chunk = call.counted and len(call.chunk_times) > 0
        if self._enough and self.has_enough:
            call.output_tokens, call.hung_up = self._enough, True
            del call.tokens[self._enough :]
            return
        candidates, total = self._blanks_by_likelihood(), self._known_total()
        only_stopped = total == 1 and not call.chunk_times and call.finish_reason == "stop"
        if total is None or only_stopped:
            return
        lacking = total - call.output_tokens
        if lacking >= self.reasoning_tokens:  # or else the reasoning came as plain text
            call.unstreamed_tokens = self.reasoning_tokens
            lacking -= self.reasoning_tokens
        if lacking > len(candidates):
            # The chunks do not account for every token, so the last may be as late as the finish.
            if self._blank_finish or not call.finish_reason:
                call.last_token = self._blank_finish or now
            candidates = [at for at in self._blank if not call.text or at >= call.chunk_times[0]]
        if lacking > 0 and candidates:
            call.chunk_times = array("d", sorted([*call.chunk_times, *candidates[:lacking]]))
        if call.chunk_times:
            call.output_tokens, call.counted = total, True

    def _blanks_by_likelihood(self) -> list[float]:
        """The times of the empty chunks, the likeliest to be a token first.

        One that comes before any text may be only a keep-alive.
        """
        call, times = self._call, self._call.chunk_times
        later = [at for at in self._blank if not times or at >= times[0]]
        earlier = self._blank[: len(self._blank) - len(later)][::-1]
        finish = [] if self._blank_finish is None else [self._blank_finish]
        # The token that ends a text has no text itself.
        return later + (finish + earlier if call.finish_reason == "stop" else earlier + finish)

    def _known_total(self) -> int | None:
        call = self._call
        if self.total or call.counted_per_chunk:
            return self.total
        most = call.output_tokens + len(self._blank) + (self._blank_finish is not None)
        if call.finish_reason == "length" and call.output_tokens <= self._limit <= most:
            return self._limit
        if self._token_a_chunk and call.chunk_times and call.finish_reason != "length":
            return call.output_tokens + sum(at >= call.chunk_times[0] for at in self._blank)
        return None
