"""Probes an OpenAI-compatible server for the request options that it accepts and honours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from recipes.load.targets.dialect import (
    COUNTING_OPTIONS,
    USUAL_OPTIONS,
    Form,
    LimitField,
    RequestFormat,
)
from recipes.load.targets.http import run_over_http
from recipes.load.workloads.calls import Call, OnFraction
from recipes.load.workloads.draws import Stream
from recipes.load.workloads.load import Load
from recipes.load.workloads.machines import Arrivals, Conversation
from recipes.load.workloads.prompts import Filler, RequestSpec, new_salt

# Token ids give exact lengths. Later forms give that up.
_FORMS: tuple[tuple[Form, LimitField], ...] = (
    ("tokens", "max_tokens"),
    ("text", "max_tokens"),
    ("chat", "max_tokens"),
    ("chat", "max_completion_tokens"),
)
_NO_ROUTE = ("HTTP 404", "HTTP 405")
_VARIED_FIELDS = (*USUAL_OPTIONS, "max_tokens", "max_completion_tokens")
_ENDS_AT_ONCE = "Question: Is snow white? Say only yes or no, then stop.\nAnswer:"
_SHORT_TOKENS, _LONGEST_PROBE_TOKENS = 8, 128
_CACHE_PROMPTS, _CACHE_PROMPT_TOKENS = 6, 640  # an outside cache may keep only runs of 256 tokens

IGNORES_EOS = "accepts ignore_eos but ignores it, so outputs may stop early"


@dataclass
class Probe:
    """Sends test requests. `findings` are notes on the server, to be prefixed with its URL."""

    load: Load
    on_fraction: OnFraction
    findings: list[str] = field(default_factory=list)
    served: bool = False  # the server answered some form of request

    def dialect(self, start: RequestFormat) -> RequestFormat:
        """The most exact form of request that the server takes."""
        refusals: list[tuple[RequestFormat, str]] = []
        unlimited = None
        for candidate in self._candidates(start):
            dialect, call = self._with_options(candidate, refusals)
            if dialect is None:
                continue
            if call.ending not in ("completed", "zero_output"):  # busy or silent: no more to learn
                return dialect
            if dialect.form != "chat" or call.output_tokens <= call.spec.max_tokens:
                return self._examined(dialect)
            unlimited = unlimited or dialect  # it may heed the limit's other name
        return self._examined(unlimited) if unlimited else self._best_refused(refusals)

    def reset_empties_cache(
        self, dialect: RequestFormat, reset: Callable[[], bool], max_model_len: int | None
    ) -> bool:
        """Whether prompts that the server has had are cold after a reset, by its own usage.

        A reset may leave an outside cache warm, or reach only one of several servers.
        """
        length = min(_CACHE_PROMPT_TOKENS, (max_model_len or 2**31) * 3 // 4)
        dialect = replace(dialect, renderer=replace(dialect.renderer, salt=new_salt()))
        specs = [
            RequestSpec((Filler((Stream.WARMUP, n), length),), 1, 1) for n in range(_CACHE_PROMPTS)
        ]
        # Each goes twice, so that it reaches two servers if they take turns.
        if self._send(dialect, specs[0], specs[0])[-1].cached_tokens is None:
            return False
        self._send(dialect, *(spec for spec in specs[1:] for _ in range(2)))
        # A chat template's own tokens are shared by all prompts, however cold.
        return reset() and all(
            call.prompt_tokens and (call.cached_tokens or 0) < length / 4
            for call in self._send(dialect, *specs)
        )

    def _candidates(self, start: RequestFormat) -> Iterator[RequestFormat]:
        for prefix in (start.api_prefix, "" if start.api_prefix else "/v1"):
            for form, limit_field in _FORMS:
                if form == "chat" or not self.load.chats:
                    yield replace(start, api_prefix=prefix, form=form, limit_field=limit_field)

    def _with_options(
        self, dialect: RequestFormat, refusals: list[tuple[RequestFormat, str]]
    ) -> tuple[RequestFormat | None, Call]:
        """The dialect with as many of the usual options as are taken; None if it is refused."""
        for tried in (dialect, replace(dialect, options=frozenset())):
            if not _refused(call := self._short(tried)):
                break
            refusals.append((tried, call.error or ""))
            if tried is not dialect or refusals[-1][1].startswith(_NO_ROUTE):
                return None, call
        for option in sorted(dialect.options - tried.options):
            if not _refused(self._short(more := replace(tried, options=tried.options | {option}))):
                tried = more
        return tried, call

    def _examined(self, dialect: RequestFormat) -> RequestFormat:
        self.served = True
        for option in COUNTING_OPTIONS:
            more = replace(dialect, options=dialect.options | {option})
            if (call := self._short(more)).ending == "completed" and call.counted_per_chunk:
                dialect = more
                break
        if dialect.form != "tokens" and not self.load.chats:
            self.findings.append(
                "takes no token ids, so prompts are words and their lengths approximate"
            )
        if "temperature" not in dialect.options:
            self.findings.append("does not take temperature, so it samples as it likes")
        length = min(max(self.load.longest_output, _SHORT_TOKENS), _LONGEST_PROBE_TOKENS)
        calls = [c for c in self._round(dialect, length, _ENDS_AT_ONCE) if c.ending == "completed"]
        if self.load.longest_output and "ignore_eos" not in dialect.options:
            self.findings.append("does not take ignore_eos, so outputs may stop early")
        elif self.load.longest_output and any(map(stopped_short, calls)):
            self.findings.append(IGNORES_EOS)
        one_each = all(c.counted and 1 < len(c.chunk_times) == c.output_tokens for c in calls)
        return replace(dialect, one_token_per_chunk=bool(calls) and one_each)

    def _best_refused(self, refusals: list[tuple[RequestFormat, str]]) -> RequestFormat:
        """The dialect whose refusal is the server's real complaint, for the trials to quote."""

        def telling(refusal: str) -> tuple[bool, bool]:
            about_us = any(name in refusal for name in _VARIED_FIELDS)
            return not refusal.startswith(_NO_ROUTE), not about_us

        said = [refusal for _, refusal in refusals]
        if all(refusal.startswith(_NO_ROUTE) for refusal in said):
            best = max(said, key=len)  # such as an unknown model, beside a plain "Not Found"
        else:
            best = max(reversed(said), key=telling)
        dialect = refusals[said.index(best)][0]
        route = dialect.route(dialect.form == "chat")
        self.findings.append(f"refused every form of request, at {route} with: {best}")
        return dialect

    def _short(self, dialect: RequestFormat) -> Call:
        """Send a round of short requests, and return the one that fared best."""
        calls = self._round(dialect, _SHORT_TOKENS)
        return min(calls, key=lambda call: (call.ending != "completed", _refused(call)))

    def _round(self, dialect: RequestFormat, length: int, text: str = "") -> list[Call]:
        """Send as many requests at once as the load opens with, since a busy server merges
        chunks."""
        prompts = (Filler((Stream.WARMUP, n), _SHORT_TOKENS) for n in range(self.load.opens_with))
        specs = [RequestSpec((text or prompt,), length, length) for prompt in prompts]
        return self._send(dialect, *specs, clients=None)

    def _send(
        self, dialect: RequestFormat, *specs: RequestSpec, clients: int | None = 1
    ) -> list[Call]:
        workload = Arrivals([Conversation((spec,)) for spec in specs], clients)
        run_over_http(dialect, workload, self.load.warmup_timeout_s, self.on_fraction)
        return workload.calls


def stopped_short(call: Call) -> bool:
    """Whether the model ended a request whose length was fixed."""
    wanted = call.spec.output_tokens
    return call.finish_reason == "stop" and bool(wanted and call.output_tokens < wanted)


def _refused(call: Call) -> bool:
    return call.ending in ("unsupported", "failed")
