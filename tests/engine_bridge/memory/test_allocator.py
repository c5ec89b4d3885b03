import random
from collections import Counter
from dataclasses import replace

import pytest

from engine_bridge.memory.pool import BlockPool, PoolCorrupt
from engine_bridge.protocol.policy import Policy
from tests.engine_bridge.ledger import LAYOUTS, LedgerExecutor, expected_output
from tests.engine_bridge.simulated import SimulatedEngine


def test_100_000_operations_leak_no_block_and_give_none_two_owners():
    rng, pool = random.Random(0), BlockPool(64, groups=2)
    held, contents, evictions = [], {}, 0  # held: a group and a block for each reference
    for _ in range(100_000):
        group, action = rng.randrange(2), rng.random()
        references = Counter(block for _, block in held)
        assert pool.held == len(references)
        assert sum(pool.shares) == len(held) - len(references)
        if action < 0.2:
            for _ in range(min(rng.randint(0, 3), 64 - pool.held)):
                block = pool.take()
                assert 1 <= block <= 64
                assert block not in references
                references[block] += 1
                evictions += bool(contents.pop(block, None))
                held.append((group, block))
        elif action < 0.4 and held:
            (group, block), key = rng.choice(held), b"%d" % rng.randrange(300)
            pool.cache(group, [key], [block])
            contents.setdefault(block, set()).add((group, key))
        elif action < 0.5 and pool.index[group]:
            key, block = rng.choice(list(pool.index[group].items()))
            assert (group, key) in contents[block]
            pool.share(group, [block])
            held.append((group, block))
        elif action > 0.9995:
            pool.clear_cache()
        elif held and rng.random() < len(held) / 60:
            group, block = held.pop(rng.randrange(len(held)))
            pool.release(group, [block])
    for group, block in held:
        pool.release(group, [block])
    assert evictions > 1000
    assert sorted(pool.take() for _ in range(64)) == list(range(1, 65))
    assert pool.index == [{}, {}]


def test_the_least_recently_used_block_is_evicted_first():
    pool = BlockPool(3, groups=1)
    blocks = [pool.take() for _ in range(3)]
    pool.cache(0, [b"a", b"b", b"c"], blocks)
    pool.release(0, blocks)
    pool.share(0, blocks[:1])
    pool.release(0, blocks[:1])
    assert pool.take() == blocks[1]
    assert set(pool.index[0]) == {b"a", b"c"}


def test_a_second_release_is_caught():
    pool = BlockPool(3, groups=1)
    blocks = [pool.take()]
    pool.release(0, blocks)
    with pytest.raises(PoolCorrupt):
        pool.release(0, blocks)


def hybrid(layout, blocks=100, **policy):
    sim = SimulatedEngine(
        executor=lambda clock: LedgerExecutor(LAYOUTS[layout], blocks, clock), **policy
    )
    sim.executor.checking = True
    return sim


def cached(sim, prompt, max_tokens=3):
    name = sim.send(prompt, max_tokens)
    sim.run()
    assert sim.executor.faults == []
    assert sim.outputs[name] == expected_output(prompt, max_tokens)
    return sim.endings[name].cached_tokens


FIRST = list(range(100))


@pytest.mark.parametrize(
    ("layout", "prompt", "hit"),
    [
        ("full", FIRST, 99),
        ("full", FIRST[:96], 95),
        ("full", FIRST[:70] + [0] * 30, 64),
        ("full", [1, *FIRST[1:]], 0),
        ("window and full", FIRST, 99),
        ("window and full", FIRST[:70] + [0] * 30, 64),
        # States were saved at the last page boundary of each 40-token chunk: 32, 80 and 96.
        ("recurrent and full", FIRST, 96),
        ("recurrent and full", FIRST[:70] + [0] * 30, 32),
        ("recurrent and full", FIRST[:30] + [0] * 30, 0),
        ("all three", FIRST[:90], 80),
    ],
)
def test_how_much_of_a_prompt_is_restored(layout, prompt, hit):
    sim = hybrid(layout, chunk=40)
    assert cached(sim, FIRST) == 0
    assert cached(sim, prompt) == hit


@pytest.mark.parametrize("layout", ["recurrent and full", "all three"])
def test_prompts_that_wait_together_reuse_the_state_at_their_fork(layout):
    sim = hybrid(layout, chunk=256)
    prompts = [FIRST[:40] + [100 + n] * 60 for n in range(4)]
    cached(sim, prompts[0])
    names = [sim.send(prompt, 3) for prompt in prompts[1:]]
    assert [step.prefill_tokens for step in sim.run(2)] == [32, 3 * 68]
    sim.run()
    assert [sim.endings[name].cached_tokens for name in names] == [0, 32, 32]
    assert [sim.outputs[name] for name in names] == [expected_output(p, 3) for p in prompts[1:]]
    assert cached(sim, prompts[1]) == 96  # the state at its own end was saved too


def test_a_system_prompt_is_reused_from_the_third_prompt_on(monkeypatch):
    monkeypatch.setattr("tests.engine_bridge.ledger.PAGE", 512)
    layout = replace(LAYOUTS["recurrent and full"], page_tokens=512)

    def executor(clock):
        made = LedgerExecutor(layout, 100, clock)
        made.info = replace(made.info, max_model_len=2048, max_chunk=1024)
        return made

    sim = SimulatedEngine(executor=executor, chunk=1024)
    prompts = [FIRST * 10 + [100 + n] * 300 for n in range(6)]
    assert [cached(sim, prompt) for prompt in prompts] == [0, 0, 512, 512, 512, 512]


def test_the_next_turn_finds_the_output_of_the_last():
    sim = hybrid("window and full")
    cached(sim, FIRST, 60)
    assert cached(sim, FIRST + expected_output(FIRST, 60) + [1, 2, 3]) == 144


def test_the_cache_can_be_reset_and_switched_off():
    sim = hybrid("full")
    cached(sim, FIRST)
    assert sim.engine.status().kv_used_blocks == 0
    sim.engine.reset_prefix_cache()
    assert [cached(sim, FIRST), cached(sim, FIRST)] == [0, 99]
    sim.engine.switch(Policy(prefix_caching=False), 1)
    assert [cached(sim, FIRST), cached(sim, FIRST)] == [0, 0]


def test_a_shared_prefix_is_counted_once():
    sim = hybrid("full", blocks=12)
    cached(sim, FIRST)
    for last in range(5):
        sim.send([*FIRST[:96], last], 15)
    assert [(step.running, step.kv_used_blocks) for step in sim.run(1)] == [(5, 6 + 5)]


def test_a_window_lets_a_request_outgrow_the_pool():
    sim = hybrid("window", blocks=4, chunk=16)
    cached(sim, FIRST * 2, 300)


def test_status_shows_use_and_padding_by_group():
    sim = hybrid("all three", chunk=16, prefix_caching=False)
    sim.send(100, 60)
    sim.run(1)
    groups = [(g.kind, g.used_blocks, g.padding_bytes) for g in sim.engine.status().kv_groups]
    assert groups == [("full", 10, 0), ("window", 4, 0), ("recurrent", 1, 16)]
