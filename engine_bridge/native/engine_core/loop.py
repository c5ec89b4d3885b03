"""The step loop: take the API server's commands, run a step, report it in one message."""

import logging
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from engine_bridge.core.engine import Engine
from engine_bridge.core.guided import GuidedEngine
from engine_bridge.native.engine_core.channel import ApiServerGone, Channel
from engine_bridge.native.engine_core.wire import (
    Abort,
    Command,
    CommandResult,
    ResetCache,
    StepBegun,
    StepReport,
    Switch,
    Wake,
)
from engine_bridge.native.text.stream import TextStream
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.status import StepInProgress
from engine_bridge.step.guide import Guide
from engine_bridge.step.request import Ending, NewRequest, StepOutput

log = logging.getLogger(__name__)

CompileGuide = Callable[[NewRequest], Future[Guide]]


class Stepping(Protocol):
    """Decides when a replica steps: independently, or in lockstep with the others."""

    @property
    def resting(self) -> bool:
        """Whether nothing will happen until the next command."""

    def wake(self, wave: int) -> None: ...

    def step(self) -> StepOutput: ...


class Independent:
    """The `Stepping` of a replica that never waits for the others."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def resting(self) -> bool:
        return self._engine.idle

    def wake(self, wave: int) -> None:
        pass

    def step(self) -> StepOutput:
        return StepOutput() if self._engine.idle else self._engine.step()


def longest_request(engine: Engine) -> int:
    """The most tokens that one request can hold. The API server refuses more with a 400."""
    info, need = engine.executor.info, engine.scheduler.allocator.blocks_needed
    return bisect_right(range(1, info.max_model_len + 1), info.blocks, key=need)


class StepLoop:
    def __init__(
        self,
        engine: GuidedEngine,
        stepping: Stepping,
        channel: Channel,
        tokenizer: Tokenizer,
        compile_guide: CompileGuide | None,  # None on a simulated engine, which refuses grammars
    ) -> None:
        self._engine = engine
        self._stepping = stepping
        self._channel = channel
        self._tokenizer = tokenizer
        self._compile_guide = compile_guide
        self._commands: deque[Command] = deque()
        self._results: list[CommandResult] = []
        self._refusals: list[Ending] = []
        self._longest = longest_request(engine)
        self._announced_work = 0, 0, 0
        engine.on_wait = self._announce_step

    def run(self) -> None:
        """Run commands and steps until the API server leaves, which raises ApiServerGone."""
        while True:
            self._commands += self._channel.receive(self._stepping.resting and not self._commands)
            self._run_commands()
            if self._results:  # at once, since the next step may be a long one
                self._report(StepOutput(), always=True)
            had_work = not self._engine.idle
            output = StepOutput() if self._stepping.resting else self._stepping.step()
            self._report(output, always=had_work)

    def _report(self, output: StepOutput, *, always: bool) -> None:
        output.endings += self._refusals
        if (events := self._engine.take_events()) or always:
            status = self._engine.status()
            self._channel.send(StepReport(output, events, self._results, status, self._longest))
            self._results, self._refusals = [], []

    def _announce_step(self, step: StepEvent) -> None:
        work = step.decode_reqs, step.prefill_reqs, step.prefill_tokens
        if work != self._announced_work:
            self._announced_work = work
            with suppress(ApiServerGone):  # the engine would take it for a scheduler's fault
                self._channel.send(StepBegun(StepInProgress.of(step)))

    def _run_commands(self) -> None:
        while self._commands:
            # A switch that is not live arrives when only cancelled requests are left.
            # Wait the step or two that they take to end.
            first = self._commands[0]
            if isinstance(first, Switch) and not (first.live or self._engine.idle):
                return
            match command := self._commands.popleft():
                case NewRequest():
                    self._add(command)
                case Abort(request_id):
                    self._engine.cancel(request_id)
                case Wake(wave):
                    self._stepping.wake(wave)
                case Switch() | ResetCache():
                    self._results.append(self._control(command))

    def _add(self, new: NewRequest) -> None:
        stop_check = TextStream(self._tokenizer, new).ends_with if new.stop else None
        try:
            if new.sampling.grammar and self._compile_guide:
                self._engine.add_guided(new, self._compile_guide(new), stop_check)
            else:
                self._engine.add(new, stop_check)
        except BadInput as error:
            refusal = Ending(new.request_id, "rejected", len(new.prompt), 0, 0, str(error))
            self._refusals.append(refusal)

    def _control(self, command: Switch | ResetCache) -> CommandResult:
        try:
            if isinstance(command, Switch):
                self._engine.switch(command.policy, command.version, live=command.live)
                self._longest = longest_request(self._engine)
            else:
                self._engine.reset_prefix_cache()
        except StepdeckError as error:
            return CommandResult(str(error), busy=isinstance(error, Busy))
        except Exception as error:  # raised by a custom scheduler
            log.exception("the scheduler failed")
            return CommandResult(f"the scheduler failed: {error!r}")
        return CommandResult()
