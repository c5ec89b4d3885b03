"""Random arrivals, cancels, faults, and idle and live switches, under every policy and layout."""

from collections import Counter, defaultdict
from itertools import accumulate

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.errors import BadInput, Busy
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.policy import LIVE_KEYS, Policy
from engine_bridge.step.executor import StepOutOfMemory
from engine_bridge.step.request import NewRequest, Sampling
from engine_bridge.support.clocks import VirtualClock
from tests.engine_bridge.ledger import (
    LAYOUTS,
    RECURRENT,
    VOCAB,
    LedgerExecutor,
    chain,
    expected_output,
)

PACINGS = [
    {},
    {"prefill_schedule_interval": 3},
    {"prefill_compute_share": 0.3},
    {"prefill_compute_share": "auto"},
    {"decode_priority": "auto"},
    {"decode_priority": "paced", "stretch": 2},
    {"step_ms": 10},
    {"step_ms": "auto"},
]
policies = st.builds(
    lambda pacing, **keys: Policy(**keys, **pacing),
    st.sampled_from(PACINGS),
    chunk=st.sampled_from([5, 16, 40, 256]),
    max_num_seqs=st.sampled_from([8, 4, 2, 1]),
    admission=st.sampled_from(["estimate", "reserve"]),
    short_first=st.sampled_from([3, 0, 0.5]),
    fair_share=st.booleans(),
    tenant_weights=st.sampled_from([{}, {"a": 3}]),
    overlap=st.booleans(),
    prefix_caching=st.sampled_from([True, True, False]),
)


class Serving(RuleBasedStateMachine):
    engine = None

    @initialize(
        layout=st.sampled_from(list(LAYOUTS)),
        pages=st.integers(8, 24),
        policy=policies,
        drafts=st.sampled_from([7, 0, 20, 1]),
    )
    def start(self, layout, pages, policy, drafts):
        clock, layout = VirtualClock(), LAYOUTS[layout]
        drafts = 0 if RECURRENT in layout.groups else drafts
        self.executor = LedgerExecutor(layout, pages + 2 * len(layout.groups), clock, drafts, 0.9)
        self.engine = Engine(self.executor, policy, clock)
        self.executor.checking = True
        self.policies, self.last_running = {0: policy}, 0
        self.given, self.endings, self.outputs = {}, {}, defaultdict(list)
        self.scores = defaultdict(list)
        self.totals, self.ends, self.faulted = Counter(), Counter(), False

    @rule(
        family=st.integers(0, 2),
        length=st.one_of(st.sampled_from([1, 16, 17, 32, 50]), st.integers(1, 120)),
        max_tokens=st.one_of(st.integers(0, 6), st.integers(30, 90)),
        stop_after=st.one_of(st.none(), st.integers(1, 60)),
        copies=st.integers(1, 4),
        priority=st.sampled_from([0, 0, 1, -1]),
        user=st.sampled_from([None, "a", "b"]),
        open_ended=st.booleans(),
        sampling=st.sampled_from([Sampling(), Sampling(), Sampling(prompt_logprobs=0)]),
    )
    def arrive(self, family, length, max_tokens, copies, **keys):
        for copy in range(copies):
            self.add([(family + copy // 2) * 100 + i for i in range(length)], max_tokens, **keys)

    @precondition(lambda self: self.endings)
    @rule(pick=st.integers(0, 99))
    def follow_up(self, pick):
        earlier = list(self.endings)[pick % len(self.endings)]
        self.add([*self.given[earlier].prompt, *self.outputs[earlier], 7], 10)

    def add(self, prompt, max_tokens, **keys):
        request = NewRequest(f"r{len(self.given)}", prompt, max_tokens, **keys)
        try:
            self.engine.add(request)
        except BadInput:
            self.engine.take_events()
        else:
            self.given[request.request_id] = request

    @rule(steps=st.sampled_from([1, 2, 7, 30]))
    def run(self, steps):
        for _ in range(steps):
            if not self.engine.idle:
                self.step()

    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        if live := [name for name in self.given if name not in self.endings]:
            self.engine.cancel(live[pick % len(live)])

    @precondition(lambda self: not self.faulted and len(self.given) > 8)
    @rule()
    def run_out_of_memory(self):
        self.executor.fail_next, self.faulted = StepOutOfMemory("no workspace"), True

    @rule(policy=policies, drain=st.booleans())
    def switch(self, policy, drain):
        if drain:
            self.finish()
        before, idle = self.engine.policy, self.engine.idle
        try:
            self.engine.switch(policy, self.engine.policy_version + 1)
        except Busy:
            assert not idle
            assert self.engine.policy is before
        else:
            assert idle
            self.policies[self.engine.policy_version] = policy

    @rule(asked=policies, steps=st.sampled_from([0, 1, 3]))
    def switch_live(self, asked, steps):
        engine = self.engine
        before, running = engine.policy, engine.status().running
        policy = before.merged({key: value for key, value in asked if key in LIVE_KEYS})
        try:
            engine.switch(policy, engine.policy_version + 1, live=True)
        except Busy:  # the windows have no room for a larger chunk
            assert engine.scheduler.allocator.windows
            assert engine.policy is before
        else:
            self.policies[engine.policy_version] = policy
        assert engine.status().running == running
        self.run(steps)

    def step(self):
        output = self.engine.step()
        for name, scores in (output.prompt_logprobs or {}).items():
            self.scores[name] += [each.rank for each in scores]
        for name, token in zip(output.request_ids, output.tokens, strict=True):
            assert name not in self.endings
            self.outputs[name].append(token.id)
        for ending in output.endings:
            self.check_ending(ending)
        for event in self.engine.take_events():
            if isinstance(event, StepEvent):
                self.check_step(event, self.policies[event.policy_version])
            elif isinstance(event, RequestEvent) and event.phase == "end":
                self.ends[event.request_id] += 1
            elif isinstance(event, RequestEvent) and event.phase == "retraction":
                assert event.open_ended or self.engine.policy.admission == "estimate"

    def check_step(self, step, policy):
        assert step.decode_reqs or step.prefill_tokens
        assert step.prefill_tokens <= policy.chunk
        assert sum(p.tokens for p in step.prefills if p.tokens > 1) <= step.prefill_budget
        assert step.contended or not step.prefill_tokens or step.prefill_budget == policy.chunk
        assert step.running <= max(policy.max_num_seqs, self.last_running)
        self.last_running = step.running
        assert step.kv_used_blocks <= self.executor.info.blocks
        assert step.passed_id is None or (step.prefills and step.passed_id in self.given)
        most = step.draft_reqs * self.executor.info.draft_tokens
        assert step.decode_tokens - step.decode_reqs == step.accepted_tokens
        assert step.accepted_tokens <= step.draft_tokens <= most
        self.totals["output"] += step.output_tokens
        self.totals["prompt"] += step.prefill_tokens + step.cached_tokens - step.recomputed_tokens

    def check_ending(self, ending):
        assert ending.request_id not in self.endings
        self.endings[ending.request_id] = ending
        request, output = self.given[ending.request_id], self.outputs[ending.request_id]
        assert output == expected_output(request.prompt, ending.output_tokens)
        assert ending.outcome != "failed", ending.error
        if ending.outcome in ("stop", "length"):
            assert len(output) == min(request.max_tokens, request.stop_after or 999)
            scored = request.sampling.prompt_logprobs is not None
            starts = accumulate(request.prompt[:-1] * scored, chain, initial=0)
            assert self.scores[ending.request_id] == [state % VOCAB for state in starts][1:]

    @invariant()
    def pages_are_sound(self):
        assert self.executor.faults == []
        assert self.engine.scheduler.allocator.pool.held <= self.engine.status().kv_used_blocks

    def finish(self):
        for _ in range(20_000):
            if self.engine.idle:
                return
            self.step()
        raise AssertionError("the engine never became idle")

    def teardown(self):
        if self.engine is None:
            return
        self.finish()
        self.pages_are_sound()
        endings = self.endings.values()
        assert self.endings.keys() == self.given.keys()
        assert set(self.ends.values()) <= {1}
        assert self.engine.status().kv_used_blocks == 0
        assert self.totals["output"] == sum(ending.output_tokens for ending in endings)
        if all(ending.output_tokens for ending in endings):
            assert self.totals["prompt"] == sum(ending.prompt_tokens for ending in endings)


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=80,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking a failure takes minutes
    suppress_health_check=list(HealthCheck),
)
