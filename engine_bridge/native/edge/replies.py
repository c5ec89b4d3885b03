"""Tickets as OpenAI's replies, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_bridge.control.bodies import disconnection
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.native.edge.schemas import Chat, Generation
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.stream import TextStream
from engine_bridge.native.text.tokenizer import Tokenizer

# A long whole reply is decoded in slices, with other clients served between them.
_SLICE_TOKENS = 256
_DONE = "data: [DONE]\n\n"


def _compact(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _failure(ticket: RequestStream) -> ApiError | None:
    ending = ticket.ending
    if ending is None or ending.outcome in ("stop", "length"):
        return None
    status = 503 if ticket.lost else 400 if ending.outcome == "rejected" else 500
    return ApiError(status, ending.error or "the request was cancelled", code=ending.outcome)


class _Choice:
    def __init__(self, index: int, ticket: RequestStream, tokenizer: Tokenizer) -> None:
        submit = ticket.submit
        self.index = index
        self.ticket = ticket
        self.read = 0
        self.finish_reason: str | None = None
        self._text = TextStream(tokenizer, submit.prompt, submit.stop, submit.sampling.min_tokens)

    def next_text(self) -> str:
        """The text of the next token. The last one also sets `finish_reason`."""
        ticket = self.ticket
        token = ticket.tokens[self.read]
        self.read += 1
        if self.read < len(ticket.tokens) or not ticket.ending or _failure(ticket):
            return self._text.push(token)
        self.finish_reason = ticket.ending.outcome
        text = "" if token in ticket.submit.sampling.stop_tokens else self._text.push(token)
        return text + self._text.flush()


class GenerationResponse(Response):
    """Waits for its tickets, and cancels whichever are open when it ends, however it ends."""

    def __init__(
        self,
        reply_id: str,
        model: str,
        asked: Generation,
        tickets: Sequence[RequestStream],
        tokenizer: Tokenizer,
        cancel: Callable[[RequestStream], None],
    ) -> None:
        self._asked = asked
        self._chat = isinstance(asked, Chat)
        self._tickets = tickets
        self._choices = [_Choice(i, ticket, tokenizer) for i, ticket in enumerate(tickets)]
        self._changed = tickets[0].changed
        self._cancel = cancel
        self._request_id = tickets[0].submit.client_id or reply_id
        chat_kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": reply_id,
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._event_head = f"data: {_compact(self._head)[:-1]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        left = asyncio.create_task(disconnection(Request(scope, receive)))
        left.add_done_callback(self._cancel_open)
        try:
            if self._asked.stream:
                await self._stream(send)
            else:
                response = await self._whole()
                response.headers["x-request-id"] = self._request_id
                await response(scope, receive, send)
        finally:
            left.cancel()

    def _cancel_open(self, _: object) -> None:
        for ticket in self._tickets:
            self._cancel(ticket)

    def _first_failure(self) -> ApiError | None:
        return next(filter(None, map(_failure, self._tickets)), None)

    async def _whole(self) -> Response:
        while not (failure := self._first_failure()):
            if all(ticket.ending for ticket in self._tickets):
                choices = [await self._whole_choice(choice) for choice in self._choices]
                body = self._head | {"choices": choices, "usage": self._usage(self._choices)}
                if self._chat and self._asked.return_token_ids:
                    body["prompt_token_ids"] = self._tickets[0].submit.prompt
                return json_response(body)
            await self._changed.wait()
            self._changed.clear()
        return failure.response()

    async def _whole_choice(self, choice: _Choice) -> dict[str, Any]:
        pieces = []
        while choice.read < len(choice.ticket.tokens):
            pieces.append(choice.next_text())
            if choice.read % _SLICE_TOKENS == 0:
                await asyncio.sleep(0)
        text = "".join(pieces)
        body: dict[str, Any] = {"index": choice.index}
        body |= (
            {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        )
        body |= {"logprobs": None, "finish_reason": choice.finish_reason}
        if self._asked.return_token_ids:
            body["token_ids"] = choice.ticket.tokens
            if not self._chat:
                body["prompt_token_ids"] = choice.ticket.submit.prompt
        return body

    async def _stream(self, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._request_id.encode("latin-1")),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        changed, more = self._changed, True
        while more:
            await changed.wait()
            changed.clear()
            events, ended = "", 0
            for choice in self._choices:
                while choice.read < len(choice.ticket.tokens):
                    events += self._token_event(choice)
                ended += choice.ticket.ending is not None
            if ended and (failure := self._first_failure()):
                events += f"data: {_compact(failure.body())}\n\n{_DONE}"
                more = False
            elif ended == len(self._choices):
                if self._asked.stream_options.include_usage:
                    usage = _compact(self._usage(self._choices))
                    events += f'{self._event_head},"choices":[],"usage":{usage}}}\n\n'
                events += _DONE
                more = False
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

    def _token_event(self, choice: _Choice) -> str:
        """One event for each token, written out by hand because this is the edge's hot path."""
        first = choice.read == 0
        # ASCII only: some clients also split lines at U+0085 and U+2028.
        text = quoted(choice.next_text())
        if not self._chat:
            inner = f'"text":{text}'
        elif first:
            inner = f'"delta":{{"role":"assistant","content":{text}}}'
        else:
            inner = f'"delta":{{"content":{text}}}'
        outer = ""
        if self._asked.return_token_ids:
            inner += f',"token_ids":[{choice.ticket.tokens[choice.read - 1]}]'
            if first:
                prompt = f',"prompt_token_ids":{_compact(choice.ticket.submit.prompt)}'
                inner, outer = (inner, prompt) if self._chat else (inner + prompt, "")
        if self._asked.stream_options.continuous_usage_stats:
            outer += f',"usage":{_compact(self._usage([choice]))}'
        finish = f'"{choice.finish_reason}"' if choice.finish_reason else "null"
        return (
            f'{self._event_head},"choices":[{{"index":{choice.index},{inner},"logprobs":null,'
            f'"finish_reason":{finish}}}]{outer}}}\n\n'
        )

    @staticmethod
    def _usage(choices: Sequence[_Choice]) -> dict[str, Any]:
        prompt = sum(len(choice.ticket.submit.prompt) for choice in choices)
        output = sum(choice.read for choice in choices)
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
        if endings := [choice.ticket.ending for choice in choices if choice.ticket.ending]:
            cached = sum(ending.cached_tokens for ending in endings)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage
