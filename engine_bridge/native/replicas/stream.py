"""A request's state in the API server: what was sent to an engine core, and its output so far."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_bridge.protocol.events import Outcome, RequestEvent
from engine_bridge.step.hashes import token_hash
from engine_bridge.step.request import Ending, Logprobs, NewRequest, Token

_TOKENS_PER_LOGPROB = 3  # a logprob takes as much API server memory as this many tokens
_GRAMMAR_CHARACTERS_PER_TOKEN = 4


def output_size(tokens: Sequence[Token]) -> int:
    """The size of output tokens, with their logprobs, as `max_queued_tokens` counts it."""
    logprobs = sum([1 + len(token.logprobs.top) for token in tokens if token.logprobs])
    return len(tokens) + _TOKENS_PER_LOGPROB * logprobs


@dataclass(slots=True, eq=False)
class RequestStream:
    request: NewRequest
    changed: asyncio.Event  # set at the ending and, if `streamed`, at each token
    streamed: bool  # the client wants server-sent events
    tokens: list[Token] = field(default_factory=list)
    # Entry i is for the prompt's token i + 1, since nothing predicts the first. The list is whole
    # by the first token, or by an ending that is "stop" or "length".
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    ending: Ending | None = None
    replica: int | None = None  # None while a drain holds the request at the API server
    announced: bool = False  # a replica has sent the arrival event
    cancelled: bool = False  # its reply is over, whether sent or not
    lost: bool = False  # the request failed with its replica, so a retry may succeed

    @property
    def request_id(self) -> str:
        return self.request.request_id

    @property
    def prompt_size(self) -> int:
        """The size of the prompt, its logprobs and the grammar, for `max_queued_tokens`."""
        top = self.request.sampling.prompt_logprobs
        logprobs = 0 if top is None else 1 + top
        grammar = len(self.request.sampling.grammar or "") // _GRAMMAR_CHARACTERS_PER_TOKEN
        return len(self.request.prompt) * (1 + _TOKENS_PER_LOGPROB * logprobs) + grammar

    def end(self, ending: Ending) -> None:
        self.ending = ending
        self.changed.set()

    def end_at_api_server(
        self, outcome: Outcome, error: str | None, now: float, step: int, prompt_hash: str
    ) -> list[RequestEvent]:
        """End a request that no replica will end. Returns the events that one would have made."""
        request = self.request
        self.end(Ending(self.request_id, outcome, len(request.prompt), len(self.tokens), 0, error))
        arrival = RequestEvent(
            time=now if request.arrived_at is None else request.arrived_at,
            phase="arrival",
            request_id=self.request_id,
            client_id=request.client_id,
            user=request.user,
            priority=request.priority,
            open_ended=request.open_ended,
            replica=self.replica or 0,
            step=step,
            prompt_tokens=len(request.prompt),
            max_tokens=request.max_tokens,
        )
        end = replace(
            arrival,
            time=now,
            phase="end",
            output_tokens=len(self.tokens),
            outcome=outcome,
            error=error,
            prompt_hash=prompt_hash,
            output_hash=token_hash([token.id for token in self.tokens]),
        )
        return [end] if self.announced else [arrival, end]
