"""Trials on any OpenAI-compatible server, measured from the client's side."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import httpx

from engine_bridge.client.foreign import MetricsReader
from engine_bridge.client.http import base_url, bearer, http_client
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import PACING_OFF, Policy, spell
from engine_bridge.protocol.samples import Sample
from recipes.analysis.observation import Observation
from recipes.runner.engine_testbed import when_free
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import IDLE_WAIT_S, Changes, Identity, RunConfig
from recipes.targets.dialect import FALLBACKS, Dialect
from recipes.targets.http import run_over_http
from recipes.targets.replies import error_message
from recipes.workloads.calls import OnFraction
from recipes.workloads.load import Load
from recipes.workloads.prompts import Renderer

SHARE = "prefill_compute_share"

_FAIRNESS = "/prefill_fairness"
_CACHE_RESETS = {"sglang": "/flush_cache"}  # by who serves the model; others may have vLLM's
_TIMEOUT_S = 5.0
_QUIET_WAIT_S, _QUIET_POLL_S = 5.0, 0.2


class ForeignTestbed:
    def __init__(
        self, url: str, model: str | None, config: RunConfig, progress: ProgressReporter
    ) -> None:
        self._url = base_url(url)
        self._progress = progress
        self._http = http_client(self._url, config.admin_key or config.api_key, _TIMEOUT_S)
        headers = bearer(config.api_key or config.admin_key)
        listed = self._listed_model(model, headers)
        meta = listed["meta"] if isinstance(listed.get("meta"), dict) else {}
        name = model or listed.get("id")
        self._dialect = Dialect(url=self._url, headers=headers, model=name and str(name))
        if vocab_size := _count(meta.get("n_vocab")):
            self._dialect = replace(self._dialect, renderer=Renderer(vocab_size))
        self._reset: str | None = _CACHE_RESETS.get(
            str(listed.get("owned_by")), "/reset_prefix_cache"
        )
        self._switched = False
        self._metrics = MetricsReader(self._url, config.api_key or config.admin_key)
        self._has_metrics = True
        self.identity = Identity(
            model=self._dialect.model,
            url=self._url,
            max_model_len=_count(listed.get("max_model_len") or meta.get("n_ctx")),
            policy=self._policy(),
            notes=[f"{self._url} is not a stepdeck engine, so the step metrics are missing"],
        )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the compute share back however the run ends."""
        with closing(self._http), closing(self._metrics):
            try:
                yield
            finally:
                if self._switched and self.identity.policy:
                    self._restore(self.identity.policy[SHARE])

    def check(self, policy: Policy, changes: Changes) -> None:
        switchable = self.identity.policy is not None
        for key, value in (pair for change in changes for pair in change.items()):
            if not (switchable and (key == SHARE or PACING_OFF.get(key, ...) == value)):
                reach = f"only its {SHARE}" if switchable else "none of its policy"
                raise BadInput(
                    f"{key} cannot be set: {self._url} is not a stepdeck engine, and {reach} can "
                    "be switched; start a server for each setting, and give each arm its url"
                )

    def warm_up(self, load: Load, on_fraction: OnFraction) -> None:
        """The warm-up also finds the first form of request that the server accepts."""
        warmup = load.warmup()
        for form, extensions in FALLBACKS:
            dialect = replace(self._dialect, form=form, extensions=extensions)
            workload = warmup.workload()
            run_over_http(dialect, workload, warmup.cell.timeout_s, on_fraction)
            if any(call.ending not in ("unsupported", "failed") for call in workload.calls):
                self._dialect = dialect
                break
        if self._dialect.form != "tokens":
            self._note("takes no token ids, so prompts are words and their lengths approximate")
        if not self._dialect.extensions:
            self._note("does not take ignore_eos, so outputs may stop early")

    def run_trial(
        self, load: Load, policy: Policy, noise_key: str, on_fraction: OnFraction
    ) -> Observation:
        before, in_force = self._when_quiet(), None
        if self.identity.policy:
            self._switch(policy.prefill_compute_share, self._progress)
            in_force = self._policy()
        dialect = replace(
            self._dialect,
            renderer=replace(self._dialect.renderer, salt=self._cleared_or_salt()),
            tag=f"{secrets.token_hex(4)}-",
            temperature=load.cell.temperature,
            seed=load.seed,
        )
        workload = load.workload()
        run_over_http(dialect, workload, load.cell.timeout_s, on_fraction)
        observed = Observation(
            cell=load.cell, calls=workload.calls, tag=dialect.tag, policy=in_force
        )
        observed.policy_changed = in_force is not None and (self._policy() or in_force) != in_force
        observed.samples = (before, after) if before and (after := self._sample()) else None
        return observed

    def _sample(self) -> Sample | None:
        try:
            return self._metrics.read() if self._has_metrics else None
        except StepdeckError:
            self._has_metrics = False
            return None

    def _when_quiet(self) -> Sample | None:
        """Wait for an idle server, but briefly: some servers' gauges go stale when idle."""
        deadline = time.monotonic() + _QUIET_WAIT_S
        while (sample := self._sample()) and (sample.running or sample.waiting):
            if time.monotonic() > deadline:
                break
            self._progress.announce("Waiting for an idle server")
            time.sleep(_QUIET_POLL_S)
        return sample

    def _request(self, method: str, path: str, **arguments: Any) -> httpx.Response | None:
        try:
            return self._http.request(method, self._url + path, **arguments)
        except httpx.HTTPError:
            return None

    def _listed_model(self, model: str | None, headers: dict[str, str]) -> dict[str, Any]:
        reply = self._request("GET", "/v1/models", headers=headers)
        if reply is not None and reply.status_code in (401, 403):
            said = error_message(reply.content)
            raise BadInput(f"{self._url} refused access ({said}); a key is given as --api-key")
        listed = _json(reply).get("data")
        entries = [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []
        return next((entry for entry in entries if model in (None, entry.get("id"))), {})

    def _policy(self) -> dict[str, Any] | None:
        fairness = _json(self._request("GET", _FAIRNESS))
        return {SHARE: fairness[SHARE]} if SHARE in fairness else None

    def _switch(self, share: object, progress: ProgressReporter) -> None:
        def attempt() -> None:
            reply = self._request("POST", _FAIRNESS, json={} if share is None else {SHARE: share})
            if reply is None or reply.status_code >= 500:
                raise Unavailable(f"{self._url} did not answer {_FAIRNESS}")
            if reply.status_code == 409 or _json(reply).get("applied") is False:
                raise Busy(f"{self._url} is busy")
            if not reply.is_success:
                raise BadInput(
                    f"{self._url} refused {SHARE} {spell(share)}: {error_message(reply.content)}"
                )

        if self._policy() != {SHARE: share}:
            self._switched = True
            when_free(attempt, IDLE_WAIT_S, progress, "an idle server")
            if (found := self._policy()) != {SHARE: share}:
                raise Unavailable(f"{self._url} took {SHARE} {spell(share)} but reports {found}")

    def _restore(self, share: object) -> None:
        try:
            self._switch(share, ProgressReporter())  # the run's own may be cancelled
        except StepdeckError as error:
            raise Unavailable(f"{error}\nIts {SHARE} was not restored to {spell(share)}.") from None

    def _cleared_or_salt(self) -> int:
        """Clear the server's prefix cache and return 0, or else a salt that defeats the cache."""
        reply = self._request("POST", self._reset) if self._reset else None
        if reply is not None and reply.is_success and _json(reply).get("success") is not False:
            return 0
        if reply is None or reply.status_code != 400:  # 400 is SGLang's "busy"
            self._reset = None
        self._note("cannot have its cache reset, so every trial's prompts are salted")
        return 1 + secrets.randbits(32)

    def _note(self, finding: str) -> None:
        if (note := f"{self._url} {finding}") not in self.identity.notes:
            self.identity.notes.append(note)


def _json(reply: httpx.Response | None) -> dict[str, Any]:
    try:
        body = reply.json() if reply is not None and reply.is_success else None
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 1 else None
