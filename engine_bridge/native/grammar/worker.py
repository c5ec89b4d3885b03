"""The fork server, which indexes the vocabulary once, and the life of each worker that it forks."""

import gc
import os
import resource
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from time import process_time

import psutil
from llguidance import LLMatcher, LLTokenizer
from msgspec import msgpack

from engine_bridge.native.grammar.jobs import (
    Allowed,
    Answer,
    Ask,
    CheckGrammar,
    Compiled,
    ForkServerConfig,
    GrammarJob,
    Refused,
    Round,
)
from engine_bridge.native.grammar.translation import LIMITS, one_line_error, translate_all
from engine_bridge.native.grammar.workers import WORKER_BYTES
from engine_bridge.step.guide import MASK_WAIT_S, GrammarFailed, allows
from engine_bridge.support.children import read_config

# An ambiguous grammar slows down with each token. It fails once this many of its masks have been
# slow, each in a round that made the step wait in vain.
_MOST_SLOW_MASKS = 8
_SLOW_MASK_S = 0.02
_MASK_CPU_S = 5.0  # after which the kernel ends the worker


class _Follower:
    """Follows every reply that uses one grammar."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._process = psutil.Process()
        self._inherited_bytes = self._process.memory_info().vms
        self._end_tokens = frozenset(vocabulary.eos_tokens)
        self._start = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._matchers: dict[int, LLMatcher] = {}
        self._slow_masks: dict[int, int] = {}
        self._memory_bytes = 0

    def compiled(self) -> Compiled | Refused:
        try:
            first = _advance(self._start, [])  # the slowest, and it shows if nothing can match
        except GrammarFailed as error:
            return Refused(str(error))
        self._measure()
        return Compiled(first, self._end_tokens, self._memory_bytes)

    def serve(self, link: Connection) -> None:
        decode = msgpack.Decoder(Round).decode
        while True:
            step = decode(link.recv_bytes())
            for guide in step.closed:
                self._matchers.pop(guide, None)
                self._slow_masks.pop(guide, None)
            late_at = process_time() + MASK_WAIT_S
            for ask in step.asks:
                signal.setitimer(signal.ITIMER_PROF, _MASK_CPU_S)
                try:
                    answer = Answer(self._masks(ask, late_at), self._memory_bytes)
                except GrammarFailed as error:
                    answer = Answer([], self._memory_bytes, str(error))
                link.send_bytes(msgpack.encode(answer))

    def _masks(self, ask: Ask, late_at: float) -> list[Allowed]:
        """Masks for the next token, and after each draft that the grammar accepts."""
        if (matcher := self._matchers.get(ask.guide)) is None:
            matcher = self._matchers[ask.guide] = self._start.deep_copy()
            self._measure()
        began = process_time()
        allowed = [_advance(matcher, ask.fresh)]
        for draft in ask.drafts:
            if draft in self._end_tokens or not allows(allowed[-1].mask, draft):
                break
            if len(allowed) == 1:  # some grammars cannot be rolled back
                matcher = matcher.deep_copy()
            allowed.append(_advance(matcher, [draft]))
        if process_time() > max(late_at, began + _SLOW_MASK_S * len(allowed)):
            self._slow_masks[ask.guide] = count = self._slow_masks.get(ask.guide, 0) + 1
            if count >= _MOST_SLOW_MASKS:
                raise GrammarFailed(
                    f"its masks took over {MASK_WAIT_S:g} s in {count} steps; "
                    "make it less ambiguous"
                )
        return allowed

    def _measure(self) -> None:
        self._memory_bytes = max(0, self._process.memory_info().vms - self._inherited_bytes)


def _advance(matcher: LLMatcher, tokens: list[int]) -> Allowed:
    mask = matcher.compute_bitmask() if matcher.consume_tokens(tokens) else b""
    if matcher.is_error():
        error = matcher.get_error()
        dead_end = error.startswith("NoExtension")
        raise GrammarFailed("nothing matches it" if dead_end else one_line_error(error))
    return Allowed(mask, matcher.is_accepting())


def _confine() -> None:
    os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(nowhere, 2)  # a panic would quote the grammar in the server's log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + WORKER_BYTES
    with suppress(ValueError, OSError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with suppress(OSError):  # in a container that runs out of memory, a worker goes first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _work(link: Connection, vocabulary: LLTokenizer | Refused) -> None:
    _confine()
    job = msgpack.decode(link.recv_bytes(), type=GrammarJob)
    signal.setitimer(signal.ITIMER_PROF, job.cpu_seconds)
    if isinstance(job.work, CheckGrammar):
        link.send_bytes(msgpack.encode(translate_all(job.work.sources)))
    elif isinstance(vocabulary, Refused):
        link.send_bytes(msgpack.encode(vocabulary))
    else:
        follower = _Follower(vocabulary, job.work.grammar)
        link.send_bytes(msgpack.encode(follower.compiled()))
        follower.serve(link)


def _vocabulary(config: ForkServerConfig) -> LLTokenizer | Refused:
    if not config.tokenizer:
        return Refused("there is no tokenizer")
    try:
        return LLTokenizer(config.tokenizer, config.vocab_size, config.eos_tokens or None)
    except ValueError as error:  # the model still serves every other request
        cause = one_line_error(str(error))
        return Refused(f"structured output cannot read this model's tokenizer: {cause}")


def main() -> None:
    # A service manager signals every process, and these must go on while the server drains.
    # Ignoring SIGCHLD has the kernel reap the workers.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    config = read_config(ForkServerConfig)
    control, vocabulary = socket.socket(fileno=config.fd), _vocabulary(config)
    gc.freeze()  # a collection in a worker would copy every page that it inherited
    while fds := socket.recv_fds(control, 1, 1)[1]:
        with Connection(fds[0]) as link, suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    _work(link, vocabulary)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
