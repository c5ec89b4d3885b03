"""A request on its way through an engine: as it is sent, as it runs, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NewType, Self

from msgspec import Struct

from engine_bridge.protocol.events import Outcome
from engine_bridge.step.guide import Guide
from engine_bridge.step.hashes import PageKeys

# What a reply must match, in llguidance's format. `native/grammar/constraints.py` makes one.
Grammar = NewType("Grammar", str)

MAX_LOGPROBS = 20  # of the likeliest tokens, at one position


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request's tokens are drawn. A draw depends on `seed` and the position alone."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0
    seed: int = 0  # 0 <= seed < 2**63
    stop_tokens: frozenset[int] = frozenset()  # empty under ignore_eos
    min_tokens: int = 0  # stop tokens cannot be drawn among the first min_tokens of output
    min_p: float = 0.0  # against the likeliest token's probability, after temperature
    presence_penalty: float = 0.0  # this and frequency_penalty count only output tokens
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    # Only a stop token can follow a complete match, even under ignore_eos or min_tokens.
    grammar: Grammar | None = None
    # How many of the likeliest tokens to report beside each output token, or each prompt token.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def needs_model(self) -> list[str]:
        """The fields in use that a simulated engine refuses. Its tokens are certain and never
        repeat, so no other field could change them."""
        names = ("grammar", "logit_bias", "logprobs", "prompt_logprobs")
        return [name for name in names if getattr(self, name) not in (None, ())]


@dataclass(frozen=True, slots=True)
class Detokenizing:
    """How a request's output becomes text."""

    continues_prompt: bool = True  # or starts a text, whose first space some tokenizers drop
    skip_special_tokens: bool = True
    include_stop: bool = False  # the text of the stop string or stop token
    kept_tokens: frozenset[int] = frozenset()  # special, but markers that a chat's parser needs
    # The markers around reasoning, to which stop strings do not apply. The first is empty if the
    # prompt has opened it.
    reasoning: tuple[str, str] | None = None


class NewRequest(Struct, tag=True, array_like=True):
    """A request as it is given to an engine, in process or over the wire."""

    request_id: str
    prompt: list[int]  # in process, a `token_array` will do as well
    max_tokens: int  # with 0 it computes its prompt, and ends with "length"
    sampling: Sampling = Sampling()
    ignore_eos: bool = False  # the request will use all of max_tokens, so admission counts on that
    client_id: str | None = None
    arrived_at: float | None = None  # on the engine's clock; now, if not given
    # Ends the request with "stop" after this many tokens, unknown to admission and pacing: how a
    # benchmark imitates a natural stop.
    stop_after: int | None = None
    stop: tuple[str, ...] = ()  # stop strings, which need a `stop_check`
    detokenizing: Detokenizing = Detokenizing()
    user: str | None = None
    priority: int = 0  # lower goes first
    open_ended: bool = False  # the client gave no max_tokens, so that is only what the engine fits


_TOKEN_IDS: list[int] = []


def interned(tokens: list[int]) -> list[int]:
    """The same ids as shared objects, so that a waiting token takes 8 bytes and not 40."""
    _TOKEN_IDS.extend(range(len(_TOKEN_IDS), max(tokens, default=0) + 1))
    return [_TOKEN_IDS[token] for token in tokens]


# Called with each output token in turn; true ends the request with "stop".
StopCheck = Callable[[int], bool]


class Guess(Struct, gc=False):
    """Proposed draft tokens for speculative decoding, from `position` on."""

    position: int
    tokens: Sequence[int]
    matched: int  # the length of the n-gram match that the guess rests on


# A request's draft proposer: given a count, it guesses that many next tokens, if it can.
DraftProposer = Callable[[int], Guess | None]


class Request:
    """A request inside an engine, from its arrival to its end.

    As in vLLM, two counts cover chunked prefill, prefix hits and preemption alike: the tokens
    that are known, and those that are `computed`.
    """

    __slots__ = (
        "arrived_at",
        "cached_tokens",
        "computed",
        "earliest_end",
        "given",
        "guess",
        "guesser",
        "guide",
        "limit",
        "max_tokens",
        "number",
        "page_keys",
        "paged",
        "preemptions",
        "prefill_end",
        "priority",
        "prompt_tokens",
        "reported",
        "request_id",
        "running",
        "slot",
        "stop_check",
        "tables",
        "ticket",
        "tokens",
        "uncached",
        "unscored",
        "user",
    )

    def __init__(
        self,
        given: NewRequest,
        arrived_at: float,
        page_tokens: int,
        stop_check: StopCheck | None = None,
    ) -> None:
        self.given = given
        self.request_id = given.request_id
        self.arrived_at = arrived_at
        self.stop_check = stop_check
        # The prompt, then the output so far. Under async scheduling the newest token is still
        # missing.
        self.tokens = given.prompt[:]
        self.page_keys = PageKeys(self.tokens, page_tokens)
        self.prompt_tokens = len(self.tokens)
        # How many prompt logprobs are wanted and not yet scheduled. They are the prompt's last.
        self.unscored = 0 if given.sampling.prompt_logprobs is None else self.prompt_tokens - 1
        self.max_tokens = given.max_tokens
        self.limit = self.prompt_tokens + given.max_tokens  # the most that `tokens` can hold
        # `outcome` need not be called below this length, which saves a benchmark most calls.
        self.earliest_end = self.prompt_tokens
        if not (stop_check or given.sampling.stop_tokens or given.sampling.grammar):
            self.earliest_end += min(given.max_tokens, given.stop_after or given.max_tokens)
        self.cached_tokens = 0
        self.reported = 0  # prompt tokens that step events have counted as cached or computed
        self.preemptions = 0
        self.user, self.priority = given.user, given.priority
        self.ticket = self.number = 0  # the waiting queue sets these, and sorts by them
        self.guesser: DraftProposer | None = None  # under speculative decoding
        self.guess: Guess | None = None  # the latest
        self.guide: Guide | None = None  # with a grammar

        # The rest is set at each admission. Tokens in flight for a request that has stopped
        # running are dropped.
        self.running = False
        self.slot = 0  # below max_seats; the executor keeps each batch slot's last sampled token
        # A block table for each cache group. In an attention group, entry i holds positions from
        # i * page_tokens. In a recurrent group, the one entry holds the state, which the executor
        # treats as zero when a prefill starts at position 0. Blocks arrive dirty.
        self.tables: list[list[int]] = []
        self.computed = 0  # vLLM's num_computed_tokens: it counts tokens in flight, but no drafts
        self.prefill_end = 0  # the prompt, with any output that a preemption made part of it
        self.uncached = self.prompt_tokens  # how much of `prefill_end` the prefix cache lacked
        self.paged = 0  # a decode at this position needs a new page, or is past max_tokens

    @classmethod
    def in_slot(
        cls,
        slot: int,
        tokens: list[int],
        prompt_tokens: int,
        sampling: Sampling,
        tables: list[list[int]],
    ) -> Self:
        """A request for plans that are made without a scheduler, as in the start-up profile."""
        request = cls(NewRequest("", tokens[:prompt_tokens], 1, sampling), 0.0, 1)
        request.tokens += tokens[prompt_tokens:]
        request.running, request.slot, request.tables = True, slot, tables
        return request

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def prompt_left(self) -> int:
        return self.prefill_end - self.computed

    @property
    def hit_length(self) -> int:
        """The length to look up in the prefix cache. The cache holds no logits, so the last token
        must be computed, and so must every token whose logits give a wanted prompt logprob."""
        return self.prompt_tokens - self.unscored if self.unscored else len(self.tokens)

    def outcome(self) -> Outcome | None:
        """How the newest token ends the request, if it does. Call once for each token."""
        given, token, generated = self.given, self.tokens[-1], self.generated
        if not self.max_tokens:
            return "length"
        if self.stop_check and self.stop_check(token):
            return "stop"
        if self.guide and token in self.guide.end_tokens:
            return "stop"
        if token in given.sampling.stop_tokens and generated > given.sampling.min_tokens:
            return "stop"
        if generated == self.max_tokens:
            return "length"
        return "stop" if generated == given.stop_after else None

    def report_up_to(self, position: int) -> int:
        """Count the prompt tokens before `position` that no step event has counted yet."""
        fresh = max(0, min(position, self.prompt_tokens) - self.reported)
        self.reported += fresh
        return fresh


class Logprobs(Struct, frozen=True, array_like=True, gc=False):
    """A token's raw logprob: before any bias, penalty, grammar or temperature."""

    logprob: float  # finite
    rank: int  # 1 for the likeliest
    top: tuple[tuple[int, float], ...]  # the likeliest tokens and their logprobs, falling


class Token(Struct, frozen=True, array_like=True, gc=False):
    """One generated token."""

    id: int
    logprobs: Logprobs | None = None  # if its request asked


@dataclass(frozen=True, slots=True)
class Ending:
    request_id: str
    outcome: Outcome
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    error: str | None = None


class StepOutput(Struct):
    """`tokens[i]` belongs to `request_ids[i]`. A request's last token comes with its ending."""

    request_ids: list[str] = []
    tokens: list[Token] = []
    endings: list[Ending] = []
    # The next prompt logprobs, by request id. All come before a request's first token or ending.
    prompt_logprobs: dict[str, list[Logprobs]] | None = None
