"""Builds HTTP requests with the endpoint and optional fields that a given server accepts."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from engine_bridge.client.keys import Keys
from recipes.load.workloads.calls import Call
from recipes.load.workloads.prompts import Renderer

Form = Literal["tokens", "text", "chat"]
LimitField = Literal["max_tokens", "max_completion_tokens"]
Option = Literal[
    "stream_options",
    "temperature",
    "ignore_eos",
    "stop_after",
    "return_token_ids",
    "continuous_usage_stats",
]

USUAL_OPTIONS: frozenset[Option] = frozenset({"stream_options", "temperature", "ignore_eos"})
# With either, each chunk says how many tokens it carries.
COUNTING_OPTIONS: tuple[Option, ...] = ("return_token_ids", "continuous_usage_stats")


@dataclass(frozen=True, kw_only=True)
class RequestFormat:
    url: str
    api_prefix: str = "/v1"
    keys: Keys = field(default_factory=Keys)
    tenant_header: str | None = None  # by which this server tells tenants apart
    model: str | None = None
    form: Form = "tokens"  # of made-up prompts; real text always goes as it is
    limit_field: LimitField = "max_tokens"
    options: frozenset[Option] = USUAL_OPTIONS  # the fields that not every server takes
    one_token_per_chunk: bool = (
        False  # the server was seen to send each token in a chunk of its own
    )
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
            body["prompt"] = renderer.tokens(spec).tolist()
        body |= {self.limit_field: self.limit(call), "stream": True} | self._optional(call)
        content = msgspec.json.encode(body)
        headers = {
            "Host": address.netloc,
            "User-Agent": "stepdeck",
            "Content-Type": "application/json",
            "Accept": "text/event-stream, application/json",
            "Accept-Encoding": "identity",
            "Content-Length": str(len(content)),
            "X-Request-Id": self.tag + call.name,
        } | self.keys.headers()
        if self.tenant_header and spec.user:  # a trace's tenant may hold any character
            headers[self.tenant_header] = re.sub(r"[\x00-\x1f\x7f]", "?", spec.user).strip()
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        target = address.path + self.route(chat) + (f"?{address.query}" if address.query else "")
        return f"POST {target} HTTP/1.1\r\n{lines}\r\n".encode() + content

    def route(self, chat: bool) -> str:
        return f"{self.api_prefix}/{'chat/' if chat else ''}completions"

    @property
    def stops_early(self) -> bool:
        """Whether a request can end before the limit that the server is told."""
        return not self.options.isdisjoint(("stop_after", *COUNTING_OPTIONS))

    def limit(self, call: Call) -> int:
        spec = call.spec
        return spec.max_tokens if self.stops_early else spec.output_tokens or spec.max_tokens

    def hangs_up_at(self, call: Call) -> int | None:
        """The count of tokens at which the client itself ends the request."""
        wanted = call.spec.output_tokens
        early = wanted and wanted < self.limit(call)
        return wanted if early and "stop_after" not in self.options else None

    def _optional(self, call: Call) -> dict[str, Any]:
        options, wanted = self.options, call.spec.output_tokens
        fields: dict[str, Any] = {"priority": call.spec.priority} if call.spec.priority else {}
        if call.spec.user:
            fields["user"] = call.spec.user
        if "stream_options" in options:
            fields["stream_options"] = {"include_usage": True}
            if "continuous_usage_stats" in options:
                fields["stream_options"]["continuous_usage_stats"] = True
        if "temperature" in options:
            fields["temperature"] = self.temperature
            if self.temperature:
                fields["seed"] = hash((self.seed, call.conversation, call.turn)) % 2**31
        if "return_token_ids" in options:
            fields["return_token_ids"] = True
        if wanted and wanted < call.spec.max_tokens and "stop_after" in options:
            # ignore_eos would tell admission that all of max_tokens will be used.
            fields |= {"stop_after": wanted, "min_tokens": wanted}
        elif wanted and "ignore_eos" in options:
            fields["ignore_eos"] = True
        return fields
