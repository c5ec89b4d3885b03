"""Trials on any OpenAI-compatible server, measured from the client's side."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from engine_bridge.client.balancers import SeveralServers
from engine_bridge.client.foreign import MetricsReader
from engine_bridge.client.http import (
    HttpClient,
    NoAnswer,
    Reply,
    api_prefixes,
    base_url,
    error_message,
)
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError, Unavailable
from engine_bridge.protocol.policy import PACING_OFF, Policy, spell
from engine_bridge.protocol.samples import Sample
from recipes.judge.observation import Observation
from recipes.load.targets.dialect import RequestFormat
from recipes.load.targets.http import run_over_http
from recipes.load.workloads.calls import OnFraction
from recipes.load.workloads.load import Load
from recipes.load.workloads.prompts import Renderer, new_salt
from recipes.runner.engine_testbed import when_free
from recipes.runner.probing import IGNORES_EOS, Probe, stopped_short
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import IDLE_WAIT_S, Changes, RunConfig, ServerInfo
from recipes.runner.traits import Traits, changed_traits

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
        keys = Keys(config.api_key, config.admin_key)
        self._http = HttpClient(self._url, keys, _TIMEOUT_S)
        self._asked = self._model = model
        self._api_prefix, listed = self._first_listing(api_prefixes(url))
        traits = self._traits(listed)
        self._model = traits["model"]  # a list of several may come in any order
        self._plain = RequestFormat(
            url=self._url,
            api_prefix=self._api_prefix,
            keys=keys,
            model=traits["model"],
            renderer=Renderer(traits["vocabulary"]) if traits["vocabulary"] else Renderer(),
        )
        self._probed: dict[bool, RequestFormat] = {}  # by whether a load is all chats
        self._reset_route = _CACHE_RESETS.get(traits["server"], "/reset_prefix_cache")
        self._resets = False  # until a reset is seen to leave the cache cold
        self._switched = self._replaced = False
        self._metrics = MetricsReader(self._url, keys)
        self._has_metrics = True
        self._latest: Sample | None = None
        self.identity = ServerInfo(
            model=traits["model"],
            url=self._url,
            max_model_len=traits["max_model_len"],
            policy=self._policy(),
            traits=traits,
            notes=[f"{self._url} is not a stepdeck engine, so the step metrics are missing"],
        )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the compute share back however the run ends, unless the server is a new one."""
        with closing(self._http), closing(self._metrics):
            try:
                yield
            finally:
                if self._switched and self.identity.policy and not self._server_change():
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
        """Probe which request options the server accepts, and whether its cache can be emptied."""
        probe = Probe(load, on_fraction)
        dialect = self._probe(probe)
        if probe.served and self._reset():
            context = self.identity.max_model_len
            self._resets = probe.reset_empties_cache(dialect, self._reset, context)

    def run_trial(
        self, load: Load, policy: Policy, noise_key: str, on_fraction: OnFraction
    ) -> Observation:
        if replacement := self._server_change():
            raise Unavailable(f"the server at {self._url} {replacement}, so the run stops")
        if self._probed and load.chats not in self._probed:
            self._probe(Probe(load, lambda _: on_fraction(0.0)))
        before, in_force = self._when_quiet(), None
        if self.identity.policy:
            self._switch(policy.prefill_compute_share, self._progress)
            in_force = self._policy()
        found = self._probed.get(load.chats, self._plain)
        dialect = replace(
            found,
            renderer=replace(found.renderer, salt=self._cleared_or_salt()),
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
        observed.restarted = bool(self._server_change())
        if any(dialect.limit(call) < call.spec.max_tokens for call in workload.calls):
            self._note("does not count tokens as it streams, so max_tokens is the output's length")
        if "ignore_eos" in dialect.options and any(map(stopped_short, workload.calls)):
            self._note(IGNORES_EOS)
        return observed

    def _probe(self, probe: Probe) -> RequestFormat:
        dialect = self._probed[probe.load.chats] = probe.dialect(self._plain)
        for finding in probe.findings:
            self._note(finding)
        return dialect

    def _server_change(self) -> str:
        """How the server has changed since the run began, in words; empty if it has not."""
        self._sample()
        with suppress(BadInput):
            listed = self._listing(self._api_prefix)
            if listed and (changes := changed_traits(self.identity.traits, self._traits(listed))):
                return f"has changed: {changes}"
        return "has restarted" if self._replaced else ""

    def _sample(self) -> Sample | None:
        if not self._has_metrics:
            return None
        try:
            sample = self._metrics.read()
        except SeveralServers as error:
            self.identity.notes.append(str(error))
            self._has_metrics = self._resets = self._replaced = False
            return None
        except StepdeckError:
            self._has_metrics = self._latest is not None  # one that had them may be restarting
            return None
        self._replaced |= self._latest is not None and sample.seq <= self._latest.seq
        self._latest = sample
        return sample

    def _when_quiet(self) -> Sample | None:
        """Wait for an idle server, but briefly: some servers' gauges go stale when idle."""
        deadline = time.monotonic() + _QUIET_WAIT_S
        while (sample := self._sample()) and (sample.running or sample.waiting):
            if time.monotonic() > deadline:
                break
            self._progress.announce("Waiting for an idle server")
            time.sleep(_QUIET_POLL_S)
        return sample

    def _request(self, method: str, route: str, body: object = None, admin: bool = True) -> Reply:
        try:
            return self._http.request(method, route, body=body, admin=admin)
        except NoAnswer:
            return Reply(HTTPStatus.SERVICE_UNAVAILABLE, b"")

    def _first_listing(self, prefixes: tuple[str, str]) -> tuple[str, dict[str, Any]]:
        """The first API prefix under which the server lists the model, and the model's entry."""
        if listed := self._listing(prefixes[0]):
            return prefixes[0], listed
        with suppress(BadInput):
            # Many a server lists its models at its root too, where nothing else is.
            if self._url.count("/") > 2 and (listed := self._listing(prefixes[1])):
                return prefixes[1], listed
        return prefixes[0], {}

    def _listing(self, prefix: str) -> dict[str, Any]:
        reply = self._request("GET", f"{prefix}/models", admin=False)
        if reply.status in (401, 403):
            said = error_message(reply.body)
            raise BadInput(f"{self._url} refused access ({said}); a key is given as --api-key")
        listed = reply.fields().get("data")
        entries = [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []
        named = [entry for entry in entries if entry.get("id") == self._model]
        return next(iter(named or ([] if self._asked else entries)), {})

    def _traits(self, listed: dict[str, Any]) -> Traits:
        meta = listed["meta"] if isinstance(listed.get("meta"), dict) else {}
        name = self._asked or listed.get("id")
        return {
            "engine": "another server",
            "server": str(listed.get("owned_by") or ""),
            "model": name and str(name),
            "weights": str(listed.get("root") or meta.get("size") or ""),
            "max_model_len": _count(listed.get("max_model_len") or meta.get("n_ctx")),
            "vocabulary": _count(meta.get("n_vocab")),
        }

    def _policy(self) -> dict[str, Any] | None:
        fairness = self._request("GET", _FAIRNESS).fields()
        return {SHARE: fairness[SHARE]} if SHARE in fairness else None

    def _switch(self, share: object, progress: ProgressReporter) -> None:
        def attempt() -> None:
            reply = self._request("POST", _FAIRNESS, {} if share is None else {SHARE: share})
            if reply.status >= 500:
                raise Unavailable(f"{self._url} did not answer {_FAIRNESS}")
            if reply.status == 409 or reply.fields().get("applied") is False:
                raise Busy(f"{self._url} is busy")
            if not reply.ok:
                raise BadInput(
                    f"{self._url} refused {SHARE} {spell(share)}: {error_message(reply.body)}"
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

    def _reset(self) -> bool:
        reply = self._request("POST", self._reset_route)
        return reply.ok and reply.fields().get("success") is not False

    def _cleared_or_salt(self) -> int:
        """Clear the server's prefix cache and return 0, or else a salt that defeats the cache."""
        if self._reset() and self._resets:  # even a reset in doubt frees the blocks alike for all
            return 0
        self._note("was not seen to empty its cache, so every trial's prompts are salted")
        return new_salt()

    def _note(self, finding: str) -> None:
        if (note := f"{self._url} {finding}") not in self.identity.notes:
            self.identity.notes.append(note)


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 1 else None
