"""The engine core's side of the grammar workers: one for each grammar, shared by its requests."""

import itertools
import selectors
import threading
from collections import deque
from collections.abc import Sequence, Set
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter

from msgspec import msgpack
from tokenizers import Tokenizer

from engine_bridge.native.grammar.jobs import (
    Allowed,
    Answer,
    Ask,
    Compiled,
    CompileGrammar,
    ForkServerConfig,
    Refused,
    Round,
)
from engine_bridge.native.grammar.workers import Done, Workers
from engine_bridge.step.guide import GrammarFailed, Guide, Mask, allows
from engine_bridge.step.request import Grammar, NewRequest
from engine_bridge.support.arithmetic import ceil_div

ALL_WORKERS_BYTES = 2**31  # beyond this, a new grammar waits for requests to end

_KEPT_GRAMMARS = 16
_KEPT_BYTES = 2**28
_PROCESS_BYTES = 2**22  # what a worker takes besides its grammar
_ROOM_CHECK_S = 0.1
_WORKER_DIED = "it needs too much time or memory"
_decode_answer = msgpack.Decoder(Answer).decode


class _Worker:
    """One grammar's worker. It gets a round only when it has answered the last, so that sending
    never blocks the step loop."""

    def __init__(self, compiling: Future[Done]) -> None:
        self.compiling = compiling
        self.guides: set[int] = set()  # of the open requests
        self.followed: set[int] = set()  # those of them that the worker has heard of
        self.unsent = Round([], [])
        self.unanswered: deque[WorkerGuide] = deque()  # those in `unsent` too
        self.dead = False
        self.grown_bytes = 0

    @property
    def link(self) -> Connection | None:
        done = self.compiling
        compiled = done.done() and not done.cancelled() and not done.exception()
        return done.result().link if compiled else None

    @property
    def memory_bytes(self) -> int:
        if self.link and isinstance(result := self.compiling.result().result, Compiled):
            return _PROCESS_BYTES + max(result.memory_bytes, self.grown_bytes)
        return 0

    def gone(self) -> bool:
        """A worker that owes no answer has something to read only if it was killed."""
        return self.dead or bool(self.link and not self.unanswered and self.link.poll())

    def close(self) -> None:
        self.compiling.cancel()
        self.compiling.add_done_callback(self._hang_up)

    def _hang_up(self, _: object) -> None:
        if link := self.link:
            link.close()


class GuideMaker:
    """Compiles each grammar once, in a worker, and trades each step's masks with the workers.
    Only the step loop's thread may call it and its guides."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Set[int]) -> None:
        self.mask_bytes = 4 * ceil_div(vocab_size, 32)
        size = max(vocab_size, tokenizer.get_vocab_size())
        config = ForkServerConfig(-1, tokenizer.to_str(), size, sorted(eos_tokens))
        self._workers: dict[Grammar, _Worker] = {}  # the least recently used first
        self._asking: set[_Worker] = set()  # those with unsent asks
        self._answering = selectors.DefaultSelector()
        self._numbers = itertools.count()
        self._freed = threading.Event()
        self._forks = Workers(config, self._wait_for_room)
        self._forks.start_server()

    def start(self, request: NewRequest) -> Future[Guide]:
        """The request's guide. Cancel the future, or else close the guide."""
        grammar = request.sampling.grammar
        assert grammar
        worker = self._workers.pop(grammar, None)
        if worker is None or worker.gone():
            worker = _Worker(self._forks.submit(CompileGrammar(grammar), len(grammar)))
        self._workers[grammar] = worker
        worker.guides.add(number := next(self._numbers))
        guide: Future[Guide] = Future()
        guide.add_done_callback(partial(self._release_if_cancelled, worker, number))
        worker.compiling.add_done_callback(partial(self._hand_out, request, worker, number, guide))
        return guide

    def ask(self, worker: _Worker, guide: "WorkerGuide", ask: Ask) -> None:
        worker.followed.add(ask.guide)
        worker.unsent.asks.append(ask)
        worker.unanswered.append(guide)
        self._asking.add(worker)

    def exchange(self, seconds: float) -> None:
        """Send what was asked of any worker, and take in the first answers to come."""
        for worker in [w for w in self._asking if len(w.unsent.asks) == len(w.unanswered)]:
            self._asking.remove(worker)
            link = worker.link
            assert link
            step, worker.unsent = worker.unsent, Round([], [])
            with suppress(OSError):  # reading finds that it died
                link.send_bytes(msgpack.encode(step))
            self._answering.register(link, selectors.EVENT_READ, worker)
        for key, _ in self._answering.select(seconds):
            self._receive(key.data)

    def release(self, worker: _Worker, number: int) -> None:
        worker.guides.discard(number)
        if number in worker.followed:
            worker.followed.remove(number)
            worker.unsent.closed.append(number)
        if not worker.guides:
            self._stop_waiting(worker)
            self._evict()

    def _release_if_cancelled(self, worker: _Worker, number: int, guide: Future[Guide]) -> None:
        if guide.cancelled():
            self.release(worker, number)

    def _hand_out(
        self,
        request: NewRequest,
        worker: _Worker,
        number: int,
        guide: Future[Guide],
        compiling: Future[Done],
    ) -> None:
        if compiling.cancelled():
            return
        error = compiling.exception()
        result = Refused(f"no worker started: {error}") if error else compiling.result().result
        with suppress(InvalidStateError):  # the request was cancelled
            if isinstance(result, Compiled):
                guide.set_result(WorkerGuide(self, worker, number, request, result))
            else:
                assert isinstance(result, Refused)
                worker.dead = True
                worker.guides.discard(number)
                guide.set_exception(GrammarFailed(result.cause))
                self._forget(request.sampling.grammar, worker)

    def _forget(self, grammar: Grammar | None, worker: _Worker) -> None:
        if grammar and self._workers.get(grammar) is worker:
            self._workers.pop(grammar, None)

    def _receive(self, worker: _Worker) -> None:
        link = worker.link
        assert link
        try:
            answer = _decode_answer(link.recv_bytes())
        except (EOFError, OSError):
            self._stop_waiting(worker)
            return
        worker.grown_bytes = answer.memory_bytes
        worker.unanswered.popleft().answer = answer
        if len(worker.unanswered) == len(worker.unsent.asks):
            self._answering.unregister(link)

    def _stop_waiting(self, worker: _Worker) -> None:
        """Give up a worker that owes answers: it has died, or no request is left to want them."""
        if not worker.unanswered:
            return
        link = worker.link
        assert link
        if len(worker.unanswered) > len(worker.unsent.asks):
            self._answering.unregister(link)
        self._asking.discard(worker)
        worker.unanswered.clear()
        worker.dead = True
        worker.close()

    def _evict(self) -> None:
        """Of the workers that no request uses, keep the latest few that are small."""
        kept = kept_bytes = 0
        for grammar, worker in reversed(self._workers.copy().items()):
            if worker.guides:
                continue
            size = worker.memory_bytes
            if (
                size
                and not worker.dead
                and kept < _KEPT_GRAMMARS
                and kept_bytes + size < _KEPT_BYTES
            ):
                kept, kept_bytes = kept + 1, kept_bytes + size
            else:
                self._forget(grammar, worker)
                worker.close()
        self._freed.set()

    def _wait_for_room(self) -> None:
        while sum(each.memory_bytes for each in self._workers.copy().values()) > ALL_WORKERS_BYTES:
            self._freed.wait(_ROOM_CHECK_S)
            self._freed.clear()


class WorkerGuide:
    """One request's place in its grammar, which a worker keeps. It implements `Guide`."""

    def __init__(
        self, maker: GuideMaker, worker: _Worker, number: int, request: NewRequest, start: Compiled
    ) -> None:
        self.end_tokens = start.end_tokens
        self.answer: Answer | None = Answer([start.first], 0)
        self._maker, self._worker, self._number = maker, worker, number
        self._ignore_eos = request.ignore_eos
        self._consumed = len(request.prompt)  # request tokens that the worker has been told
        self._drafts: Sequence[int] = ()
        self._stop_tokens = self.end_tokens | request.sampling.stop_tokens
        self._may_stop_at = len(request.prompt) + request.sampling.min_tokens

    def ask(self, tokens: list[int], drafts: Sequence[int]) -> None:
        fresh, self._consumed, self._drafts = tokens[self._consumed :], len(tokens), drafts
        if fresh or drafts:
            self.answer = None
            if not self._worker.dead:
                self._maker.ask(self._worker, self, Ask(self._number, fresh, list(drafts)))

    def wait(self, deadline: float) -> bool:
        while not (self.answer or self._worker.dead):
            left = deadline - perf_counter()
            self._maker.exchange(max(0.0, left))
            if left <= 0:
                break
        return self.answer is not None or self._worker.dead

    def masks(self) -> list[Mask]:
        if self.answer is None or self.answer.error:
            raise GrammarFailed(self.answer.error if self.answer else _WORKER_DIED)
        first, *later = self.answer.allowed
        masks = [self._mask(first, self._consumed)]
        for draft, allowed in zip(self._drafts, later, strict=False):
            if not allows(masks[-1], draft):
                break
            masks.append(self._mask(allowed, self._consumed + len(masks)))
        return masks

    def close(self) -> None:
        self._maker.release(self._worker, self._number)

    def _mask(self, allowed: Allowed, position: int) -> Mask:
        """Under min_tokens or ignore_eos a mask leaves the stop tokens out, unless the grammar
        allows nothing else."""
        mask = allowed.mask[: self._maker.mask_bytes]
        if position < self._may_stop_at:
            return _without(mask, self._stop_tokens)
        if self._ignore_eos or not allowed.may_end:  # an end token may also spell text
            return _without(mask, self.end_tokens)
        return mask


def _without(mask: Mask, tokens: Set[int]) -> Mask:
    """The mask with these tokens forbidden, or unchanged if that would leave no token."""
    rest = bytearray(mask)
    for token in tokens:
        rest[token >> 3] &= ~(1 << (token & 7))
    return mask if rest == mask or rest.count(0) == len(rest) else bytes(rest)
