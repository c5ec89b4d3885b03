import pytest

from engine_bridge.scheduling.routing import Router

KNOWN = list(range(320))

# Replica 1 has seen KNOWN, and there are 16 batch slots.
CASES = {
    "a new prompt goes to the least loaded": ({0: 3, 1: 2, 2: 1}, [9] * 320, 2),
    "a known prompt is worth some load": ({0: 0, 1: 3, 2: 0}, KNOWN, 1),
    "but not much": ({0: 0, 1: 5, 2: 1}, KNOWN, 0),
    "a short shared start is worth less": ({0: 0, 1: 1, 2: 1}, KNOWN[:32] + [9] * 288, 0),
    "the same blocks after another start are new": ({0: 0, 1: 1}, [9] * 32 + KNOWN[32:], 0),
    "nothing is worth queueing beside a free slot": ({0: 15, 1: 16}, KNOWN, 0),
    "a closed replica gets nothing": ({2: 9}, KNOWN, 2),
}


@pytest.mark.parametrize(("loads", "prompt", "expected"), CASES.values(), ids=CASES)
def test_choice(loads, prompt, expected):
    router = Router(pool_tokens=4096)
    router.choose({1: 0}, KNOWN, 16)
    assert router.choose(loads, prompt, 16) == expected


def test_equals_take_turns():
    router = Router(pool_tokens=4096)
    assert [router.choose({0: 0, 1: 0, 2: 0}, [n], 16) for n in range(6)] == [0, 1, 2, 0, 1, 2]


def test_what_the_pool_cannot_hold_is_forgotten():
    router = Router(pool_tokens=320)
    router.choose({1: 0}, KNOWN, 16)
    router.choose({1: 0}, [9] * 320, 16)
    assert router.choose({0: 0, 1: 1}, KNOWN, 16) == 0
