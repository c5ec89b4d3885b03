"""An engine's requests from arrival to ending: their tokens, and their events."""

from collections.abc import Callable

from engine_bridge.protocol.events import Event, Outcome, RequestEvent, RequestPhase
from engine_bridge.step.hashes import token_hash
from engine_bridge.step.plan import Plan, StepResult
from engine_bridge.step.request import Ending, Request, StepOutput
from engine_bridge.telemetry.prefix_hashes import PrefixHasher


class OpenRequests:
    """The requests that have not ended. They are kept apart from the scheduler, so that all can
    still be ended if a scheduler fails."""

    def __init__(self, replica: int) -> None:
        self.replica = replica
        self.by_id: dict[str, Request] = {}
        self.events: list[Event] = []
        self.output = StepOutput()
        self.records_prefixes = False
        self.index_prefix: Callable[[RequestEvent], None] | None = None
        self._hashers: dict[str, PrefixHasher] = {}

    def record(self, phase: RequestPhase, request: Request, time: float, step: int) -> RequestEvent:
        event = RequestEvent(
            time=time,
            phase=phase,
            request_id=request.request_id,
            client_id=request.given.client_id,
            user=request.given.user,
            priority=request.priority,
            open_ended=request.given.open_ended,
            replica=self.replica,
            step=step,
            prompt_tokens=request.prompt_tokens,
            output_tokens=request.generated,
            cached_tokens=request.cached_tokens,
            max_tokens=request.max_tokens,
        )
        if self.records_prefixes:
            self._hash_prefix(event, request)
        self.events.append(event)
        return event

    def _hash_prefix(self, event: RequestEvent, request: Request) -> None:
        if event.phase == "admission" and request.request_id not in self._hashers:
            hasher = self._hashers[request.request_id] = PrefixHasher()
            event.prefix = hasher.prompt(request.tokens, request.prompt_tokens)
        elif event.phase == "end" and (known := self._hashers.pop(request.request_id, None)):
            event.prefix = known.reply(request.tokens, request.prompt_tokens, request.generated)
        if self.index_prefix:
            self.index_prefix(event)

    def deliver(self, plan: Plan, result: StepResult) -> tuple[int, list[tuple[Request, Outcome]]]:
        """Hand out a step's tokens. Returns how many were kept, and the requests that they end."""
        ids, kept = self.output.request_ids, self.output.tokens
        before, ended = len(kept), []
        if result.scores:
            self.output.prompt_logprobs = {
                request.request_id: scores
                for index, scores in result.scores.items()
                if (request := plan.spans[index].request).running
            }
        for span, tokens in zip(plan.spans, result.tokens, strict=True):
            request = span.request
            if not request.running:  # it ended while this step was in flight
                continue
            known = request.tokens
            for token in tokens:
                known.append(token.id)
                ids.append(request.request_id)
                kept.append(token)
                if len(known) >= request.earliest_end and (outcome := request.outcome()):
                    ended.append((request, outcome))
                    if not request.max_tokens:  # only its prompt was wanted
                        del known[-1], ids[-1], kept[-1]
                    break
        return len(kept) - before, ended

    def end(
        self,
        request: Request,
        outcome: Outcome,
        time: float,
        step: int,
        error: str | None = None,
        fault: Exception | None = None,
    ) -> None:
        """`error` is stored, so it must be our own words. Of the `fault` behind it, whose message
        may quote a request, the event gets only the type."""
        del self.by_id[request.request_id]
        event = self.record("end", request, time, step)
        event.outcome, event.error = outcome, error
        if fault:
            event.error, error = f"{error}: {type(fault).__name__}", f"{error}: {fault!r}"
        event.prompt_hash = token_hash(request.tokens[: request.prompt_tokens])
        event.output_hash = token_hash(request.tokens[request.prompt_tokens :])
        self.output.endings.append(
            Ending(
                request.request_id,
                outcome,
                request.prompt_tokens,
                request.generated,
                request.cached_tokens,
                error,
            )
        )

    def take_output(self) -> StepOutput:
        output, self.output = self.output, StepOutput([], [], [])
        return output

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events
