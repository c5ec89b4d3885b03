"""Compiles grammars beside the step loop, and computes allowed-token masks, with llguidance."""

from collections.abc import Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from time import thread_time

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from engine_bridge.native.grammar.constraints import LIMITS, one_line_error
from engine_bridge.step.guide import GrammarFailed, Guide, Mask
from engine_bridge.step.request import Grammar, NewRequest
from engine_bridge.support.arithmetic import ceil_div

# Every request in a step waits for a mask, and an ambiguous grammar slows down with each token.
MASK_LIMIT_S = 0.25

_KEPT_GRAMMARS = 16
_THREADS = 2  # so that one slow grammar holds up no other


class GuideMaker:
    """Compiles each request's grammar in a thread. Make this before serving starts, since
    llguidance holds the GIL while it indexes the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Set[int]) -> None:
        self._mask_bytes = 4 * ceil_div(vocab_size, 32)
        self._threads = ThreadPoolExecutor(_THREADS, "grammars")
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._vocabulary: LLTokenizer | ValueError
        try:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self._vocabulary = LLTokenizer(tokenizer.to_str(), size, sorted(eos_tokens) or None)
        except ValueError as error:  # the model still serves every other request
            self._vocabulary = error

    def start(self, request: NewRequest) -> Future[Guide]:
        return self._threads.submit(self._make, request)

    def _make(self, request: NewRequest) -> Guide:
        if isinstance(vocabulary := self._vocabulary, ValueError):
            cause = one_line_error(str(vocabulary))
            raise GrammarFailed(f"structured output cannot read this model's tokenizer: {cause}")
        matcher = self._compiled(vocabulary, request.sampling.grammar).deep_copy()
        return MatcherGuide(matcher, request, frozenset(vocabulary.eos_tokens), self._mask_bytes)

    def _compile(self, vocabulary: LLTokenizer, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first is the slowest, and shows if nothing can match
        if matcher.get_error().startswith("NoExtension"):
            raise GrammarFailed("the grammar cannot be used: nothing matches it")
        if matcher.is_error():
            raise GrammarFailed(
                f"the grammar cannot be used: {one_line_error(matcher.get_error())}"
            )
        return matcher


class MatcherGuide:
    """One request's grammar state, kept in an llguidance matcher. It implements `Guide`."""

    def __init__(
        self, matcher: LLMatcher, request: NewRequest, end_tokens: frozenset[int], mask_bytes: int
    ) -> None:
        self.end_tokens = end_tokens
        self._matcher = matcher
        self._mask_bytes = mask_bytes
        self._ignore_eos = request.ignore_eos
        self._consumed = len(request.prompt)  # request tokens that the matcher is past
        self._stop_tokens = end_tokens | request.sampling.stop_tokens
        self._may_stop_at = len(request.prompt) + request.sampling.min_tokens

    def masks(self, tokens: list[int], drafts: Sequence[int]) -> list[Mask]:
        """Allowed-token masks: for the next token, and after each draft the grammar accepts."""
        matcher, fresh = self._matcher, tokens[self._consumed :]
        self._consumed, deadline = len(tokens), thread_time() + MASK_LIMIT_S
        masks = [self._mask(matcher, fresh, len(tokens), deadline)]
        for position, draft in enumerate(drafts, len(tokens) + 1):
            if draft in self.end_tokens or not _allows(masks[-1], draft):
                break
            if matcher is self._matcher:  # some grammars cannot be rolled back
                matcher = matcher.deep_copy()
            masks.append(self._mask(matcher, [draft], position, deadline))
        return masks

    def _mask(self, matcher: LLMatcher, fresh: list[int], position: int, deadline: float) -> Mask:
        """The mask after the `fresh` tokens. Under min_tokens or ignore_eos it leaves the stop
        tokens out, unless the grammar allows nothing else."""
        mask = _advance(matcher, fresh, deadline)[: self._mask_bytes]
        if position < self._may_stop_at:
            return _without(mask, self._stop_tokens)
        if self._ignore_eos or not matcher.is_accepting():  # an end token may also spell text
            return _without(mask, self.end_tokens)
        return mask


def _advance(matcher: LLMatcher, tokens: list[int], deadline: float) -> Mask:
    mask = matcher.compute_bitmask() if matcher.consume_tokens(tokens) else b""
    if matcher.is_error():
        raise GrammarFailed(
            f"the grammar cannot be followed: {one_line_error(matcher.get_error())}"
        )
    if thread_time() > deadline:
        raise GrammarFailed(
            f"the grammar took over {MASK_LIMIT_S:g} s in one step; make it less ambiguous"
        )
    return mask


def _allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _without(mask: Mask, tokens: Set[int]) -> Mask:
    """The mask with these tokens forbidden, or unchanged if that would leave no token."""
    rest = bytearray(mask)
    for token in tokens:
        rest[token >> 3] &= ~(1 << (token & 7))
    return mask if rest == mask or rest.count(0) == len(rest) else bytes(rest)
