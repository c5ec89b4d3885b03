from collections import Counter
from functools import partial

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy, parse_assignments, spell
from engine_bridge.scheduling import shares
from engine_bridge.step.request import NewRequest
from tests.engine_bridge.scheduling import share_cases
from tests.engine_bridge.simulated import SimulatedEngine


class Ours:
    def __init__(self, **policy):
        self._sim = SimulatedEngine(**policy)

    now = property(lambda self: self._sim.clock())
    busy = property(lambda self: not self._sim.engine.idle)

    def add(self, name, prompt, max_tokens, user, priority):
        self._sim.engine.add(NewRequest(name, prompt, max_tokens, user=user, priority=priority))

    def step(self):
        output = Counter(self._sim.engine.step().request_ids)
        spans = (s for e in self._sim.engine.take_events() for s in getattr(e, "prefills", ()))
        return {span.request_id: span.tokens for span in spans}, output


@pytest.mark.parametrize("overlap", [False, True])
def test_a_flood_weights_and_one_tenant(overlap):
    share_cases.check(share_cases.measure(partial(Ours, overlap=overlap)))


def starts(sim):
    sim.run()
    return "".join(event.user or "-" for event in sim.request_events if event.phase == "admission")


def send(sim, users, **keys):
    return [sim.send(100, user=None if user == "-" else user, **keys) for user in users]


def test_idleness_earns_no_credit():
    sim = SimulatedEngine(fair_share=True, max_num_seqs=1)
    send(sim, "a" * 10)
    sim.run(6)
    send(sim, "bbbb")
    assert starts(sim) == "aaaaaa" + "baababab"


def test_a_lift_never_lowers_a_counter():
    sim = SimulatedEngine(fair_share=True, max_num_seqs=1)
    sim.send(350, user="a")
    send(sim, "b" * 6)
    sim.run(1)
    send(sim, "a")
    assert starts(sim) == "abbbbabb"


def test_an_output_token_counts_as_two():
    sim = SimulatedEngine(fair_share=True, max_num_seqs=1)
    sim.send(100, 125, user="a")
    send(sim, "a-----")
    assert starts(sim) == "a----a-"


@pytest.mark.parametrize(("priority", "order"), [(-1, "ababa"), (1, "bbaaa")])
def test_a_priority_may_yield_to_other_tenants_but_not_pass_them(priority, order):
    sim = SimulatedEngine(fair_share=True, max_num_seqs=1)
    send(sim, "bb")
    send(sim, "aaa", priority=priority)
    assert starts(sim) == order


def test_an_urgent_request_passes_its_own_tenants():
    sim = SimulatedEngine(fair_share=True, max_num_seqs=1)
    send(sim, "aab")
    urgent = sim.send(100, user="a", priority=-1)
    sim.run(1)
    assert [span.request_id for span in sim.steps[0].prefills] == [urgent]


def test_a_started_prompt_shares_the_tokens():
    sim = SimulatedEngine(fair_share=True)
    long = sim.send(8192, user="a")
    sim.run(2)
    short = sim.send(100, user="b")
    sim.run(until=short)
    assert long not in sim.endings
    assert len(sim.steps) == 3


def test_a_live_switch_reorders_those_that_wait():
    sim = SimulatedEngine(max_num_seqs=1)
    sim.send(100, 3, user="a")
    send(sim, "aaaabbb")
    sim.run(1)
    policy = sim.engine.policy.merged({"fair_share": True, "tenant_weights": "b:9"})
    sim.engine.switch(policy, 1, live=True)
    assert starts(sim) == "ababbaaa"


def test_idle_tenants_are_forgotten(monkeypatch):
    monkeypatch.setattr(shares, "MOST_IDLE_TENANTS", 20)
    sim = SimulatedEngine(fair_share=True)
    for number in range(5):
        sim.send(100, user=f"alone {number}")
        sim.run()
    assert sim.engine.scheduler.waiting.shares.tenants_remembered == 1
    names = [sim.send(100, user=f"at once {number}") for number in range(100)]
    sim.engine.cancel(names[50])
    sim.run()
    assert sim.engine.scheduler.waiting.shares.tenants_remembered == 20


@pytest.mark.parametrize(
    "name", ["Gold", "a b", "a,b:c=d", "100%", "%41", "$(x)'\x1b[", "团队", "{", "off"]
)
def test_a_tenants_name_survives_spelling(name):
    policy = Policy(tenant_weights={name: 0.5, "z": 3})
    word = spell(policy.tenant_weights)
    assert not set(word) & set(" $'\x1b[{(")
    assert parse_assignments([f"tenant_weights={word}"]) == {"tenant_weights": {name: 0.5, "z": 3}}
    assert {policy} == {Policy(tenant_weights=word)}


@pytest.mark.parametrize(
    "text", ["a", "a:0", "a:-1", "a:nan", ":2", "a:1,a:2", "{a", '{"a": true}', 3]
)
def test_bad_weights_are_refused(text):
    with pytest.raises(BadInput, match="tenant_weights: "):
        Policy.parse({"tenant_weights": text})
