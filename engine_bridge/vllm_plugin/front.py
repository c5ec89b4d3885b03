"""Requests on their way from vLLM's API server to its engine cores.

Only the API server knows which HTTP request an engine request belongs to, and whether an abort was
a stop string. It is also where a drain holds new requests.
"""

import asyncio
import re
import secrets
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from engine_bridge.control.bodies import MAX_CLIENT_ID
from engine_bridge.control.ring import Ring
from engine_bridge.protocol.events import Event, RequestEvent, StepEvent
from engine_bridge.vllm_plugin import TENANT_FIELD

_NAMES_KEPT = 200_000  # a request that an engine core turns away has no end event
# vLLM names a completion's first prompt by the reply's id and `-0`.
_FIRST_PROMPT = re.compile(r"(?<=^cmpl-)(.*)-0$")

_RANDOM_ID = re.compile(r"[a-z_-]+[0-9a-f]{16,32}(-\d+)?")


@dataclass
class HttpCall:
    client_id: str | None
    arrived_at: float
    user: str | None = None
    may_be_urgent: bool = True
    names: set[str] = field(default_factory=set)  # given to its engine requests so far


current_call: ContextVar[HttpCall | None] = ContextVar("stepdeck_call", default=None)


@dataclass(slots=True)
class _KnownRequest:
    name: str
    call: HttpCall
    hit_stop_string: bool = False


class Front:
    """Wraps the API server's calls that send requests to engine cores and read their outputs."""

    def __init__(self, engine_client: Any, clock: Callable[[], float], ring: Ring) -> None:
        self.held = 0
        self.sent = 0  # so that a report can be known to be older than a request
        self.admitting = asyncio.Event()
        self.admitting.set()
        self._clock = clock
        self._ring = ring
        self._known: dict[str, _KnownRequest] = {}  # by vLLM's own id
        core, outputs = engine_client.engine_core, engine_client.output_processor
        self._send, core.add_request_async = core.add_request_async, self._add_request
        self._process, outputs.process_outputs = outputs.process_outputs, self._process_outputs

    def name(self, events: Iterable[Event]) -> None:
        """Give an engine core's events the ids that clients know."""
        for event in events:
            if isinstance(event, StepEvent):
                for span in event.prefills:
                    if known := self._known.get(span.request_id):
                        span.request_id = known.name
                if event.passed_id and (known := self._known.get(event.passed_id)):
                    event.passed_id = known.name
            elif isinstance(event, RequestEvent) and (known := self._known.get(event.request_id)):
                if event.phase == "arrival":
                    event.time = known.call.arrived_at
                elif event.phase == "end":
                    del self._known[event.request_id]
                    if known.hit_stop_string:
                        event.outcome = "stop"
                event.request_id, event.client_id = known.name, known.call.client_id
                event.user = known.call.user

    async def _add_request(self, request: Any) -> None:
        call = current_call.get() or HttpCall(None, self._clock())
        known = _KnownRequest(_name(request, call), call)
        if call.user:
            request.trace_headers = {**(request.trace_headers or {}), TENANT_FIELD: call.user}
        if not call.may_be_urgent:  # the middleware refuses what it can see, but not in a form
            request.priority = max(0, request.priority)
        self.held += 1
        try:
            while not self.admitting.is_set():
                await self.admitting.wait()
        except asyncio.CancelledError:
            self._record_giving_up(request, known)
            raise
        finally:
            self.held -= 1
        self.sent += 1
        self._known.setdefault(request.request_id, known)  # a streaming input repeats its id
        if len(self._known) > _NAMES_KEPT:
            del self._known[next(iter(self._known))]
        await self._send(request)

    def _record_giving_up(self, request: Any, known: _KnownRequest) -> None:
        """The client left while a drain held its request, so no engine core will tell of it."""
        arrival = RequestEvent(
            time=known.call.arrived_at,
            phase="arrival",
            request_id=known.name,
            client_id=known.call.client_id,
            user=known.call.user,
            step=0,
            prompt_tokens=len(request.prompt_token_ids or ()),
            max_tokens=getattr(request.sampling_params, "max_tokens", None) or 1,
        )
        end = replace(arrival, time=self._clock(), phase="end", outcome="cancelled")
        self._ring.extend([arrival, end])

    def _process_outputs(self, *arguments: Any, **options: Any) -> Any:
        processed = self._process(*arguments, **options)
        for name in processed.reqs_to_abort:
            if known := self._known.get(name):
                known.hit_stop_string = True
        return processed


def _name(request: Any, call: HttpCall) -> str:
    """The reply's id, with a suffix where that would not be unique."""
    name = _FIRST_PROMPT.sub(r"\1", request.external_req_id or request.request_id)
    # A client may choose the id, by its header or in the body, and may use that again.
    if call.client_id or name in call.names or not _RANDOM_ID.fullmatch(name):
        name = f"{name[:MAX_CLIENT_ID]}-{secrets.token_hex(4)}"
    call.names.add(name)
    return name
