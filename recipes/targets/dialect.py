"""The form of request that one server accepts."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from recipes.workloads.calls import Call
from recipes.workloads.prompts import Renderer

Form = Literal["tokens", "text", "chat"]

# Token ids give exact lengths, and `ignore_eos` exact outputs. Later forms give up one or both.
FALLBACKS: tuple[tuple[Form, bool], ...] = (
    ("tokens", True),
    ("text", True),
    ("chat", True),
    ("text", False),
    ("chat", False),
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    url: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    model: str | None = None
    form: Form = "tokens"  # of made-up prompts; real text always goes as it is
    extensions: bool = True  # the server takes ignore_eos
    names_tokens: bool = False  # the server is known to take return_token_ids
    stops_early: bool = False  # the server takes stop_after; otherwise the client hangs up
    renderer: Renderer = field(default_factory=Renderer)
    tag: str = ""  # goes before each request's name, as its id
    temperature: float = 0.0
    seed: int = 0

    def request(self, call: Call) -> bytes:
        spec, renderer, address = call.spec, self.renderer, urlsplit(self.url)
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        if chat := bool(spec.messages) or self.form == "chat":
            body["messages"] = renderer.messages(spec)
        elif self.form == "text" or spec.prompt_tokens is None:
            body["prompt"] = renderer.text(spec)
        else:
            body["prompt"] = renderer.tokens(spec)
        body |= {"max_tokens": spec.max_tokens, "temperature": self.temperature, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if self.temperature:
            body["seed"] = hash((self.seed, call.conversation, call.turn)) % 2**31
        if self.extensions:
            body |= {"return_token_ids": True} if self.names_tokens else {}
            body |= self._length(call)
        content = msgspec.json.encode(body)
        headers = {
            "Host": address.netloc,
            "Content-Type": "application/json",
            "Accept": "text/event-stream, application/json",
            "Content-Length": str(len(content)),
            "X-Request-Id": self.tag + call.name,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | self.headers).items())
        route = f"{address.path}/v1/{'chat/' if chat else ''}completions"
        return f"POST {route} HTTP/1.1\r\n{lines}\r\n".encode() + content

    def without_keys(self, message: str) -> str:
        """The message with keys masked: a server may quote the key, and errors are stored."""
        for value in self.headers.values():
            message = message.replace(value.removeprefix("Bearer "), "[key]")
        return message

    def hangs_up_at(self, call: Call) -> int | None:
        """The count of tokens at which the client itself ends the request."""
        wanted = call.spec.output_tokens
        return wanted if wanted and wanted < call.spec.max_tokens and not self.stops_early else None

    def _length(self, call: Call) -> dict[str, Any]:
        wanted = call.spec.output_tokens
        if wanted is None:
            return {}
        if self.stops_early and wanted < call.spec.max_tokens:
            # ignore_eos would tell admission that all of max_tokens will be used.
            return {"stop_after": wanted, "min_tokens": wanted}
        return {"ignore_eos": True}
