"""A request as the front door knows it."""

import asyncio
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_bridge.native.worker.wire import Submit
from engine_bridge.protocol.events import Outcome, RequestEvent
from engine_bridge.step.request import Ending, token_hash


@dataclass(slots=True, eq=False)
class RequestStream:
    submit: Submit
    changed: asyncio.Event  # set at its ending and, if it streams, at each token
    streams: bool
    tokens: list[int] = field(default_factory=list)
    ending: Ending | None = None
    replica: int | None = None  # none while it is held at the door
    announced: bool = False  # its arrival is on record
    cancelled: bool = False
    lost: bool = False  # it ended with its replica, so it may well succeed elsewhere

    @property
    def request_id(self) -> str:
        return self.submit.request_id

    def end(self, ending: Ending) -> None:
        self.ending = ending
        self.changed.set()

    def end_at_door(
        self, outcome: Outcome, error: str | None, now: float, step: int
    ) -> list[RequestEvent]:
        """End it where no replica will, and return the events that a replica would have made."""
        submit = self.submit
        self.end(Ending(self.request_id, outcome, len(submit.prompt), len(self.tokens), 0, error))
        arrival = RequestEvent(
            time=submit.arrived_at,
            phase="arrival",
            request_id=self.request_id,
            client_id=submit.client_id,
            replica=self.replica or 0,
            step=step,
            prompt_tokens=len(submit.prompt),
            max_tokens=submit.max_tokens,
        )
        end = replace(
            arrival,
            time=now,
            phase="end",
            output_tokens=len(self.tokens),
            outcome=outcome,
            error=error,
            prompt_hash=token_hash(submit.prompt),
            output_hash=token_hash(self.tokens),
        )
        return [end] if self.announced else [arrival, end]
