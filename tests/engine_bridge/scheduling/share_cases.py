"""Workloads that show fair shares, for any engine in virtual time, and what they must give.

`start(**policy)` makes an engine. That has `now`, `busy`, `add(name, prompt, max_tokens, user,
priority)`, and `step()`, which returns the step's prompt tokens and its output tokens, by name.
"""

import random
from collections import Counter, deque
from statistics import mean


def _play(engine, arrivals, until=lambda served: False):
    """`arrivals` are (time, user, prompt tokens, output tokens, priority), in order of time."""
    draw, due = random.Random(1), deque(enumerate(arrivals))
    ttfts, served, steps, began = {}, Counter(), [], engine.now
    while (due or engine.busy) and not until(served):
        while due and (began + due[0][1][0] <= engine.now or not engine.busy):
            number, (_, user, prompt, output, priority) = due.popleft()
            engine.add(
                str(number), draw.choices(range(2000, 9000), k=prompt), output, user, priority
            )
        steps.append(step := engine.step())
        for cost, tokens in zip((1, 2), step, strict=True):
            for name, count in tokens.items():
                served[arrivals[int(name)][1]] += cost * count
        for name in step[1]:
            ttfts.setdefault(int(name), engine.now - began - arrivals[int(name)][0])
    return ttfts, served, steps, engine.now - began


def _flood(engine, priority=0):
    draw = random.Random(0)
    flood = [
        (0, "flood", draw.randrange(200, 600), draw.randrange(8, 40), priority) for _ in range(400)
    ]
    times = sorted(draw.uniform(0.5, 20) for _ in range(30))
    others = [(at, f"t{n % 3}", draw.randrange(50, 400), 24, 0) for n, at in enumerate(times)]
    ttfts, served, _, seconds = _play(engine, flood + others)
    theirs = [ttft for number, ttft in ttfts.items() if number >= len(flood)]
    return {"mean": mean(theirs), "longest": max(theirs), "rate": served.total() / seconds}


def _weights(engine):
    draw = random.Random(0)
    shapes = {"light": (600, 8), "heavy": (100, 60)}  # so that counting requests would not do
    arrivals = [
        (0, user, *(draw.randrange(size // 2, size * 3 // 2) for size in shapes[user]), 0)
        for user in ["light"] * 100 + ["heavy"] * 400
    ]
    _, served, *_ = _play(engine, arrivals, lambda served: served.total() > 70_000)
    return served["heavy"] / served["light"]


def _one_tenant(engine):
    draw = random.Random(0)
    arrivals = [
        (n * 0.05, "only", draw.choice([20, 200, 1500]), draw.randrange(1, 60), draw.randrange(2))
        for n in range(60)
    ]
    return [[list(part.items()) for part in step] for step in _play(engine, arrivals)[2]]


def measure(start):
    return {
        "arrival": _flood(start()),
        "priority": _flood(start(), priority=1),
        "fair": _flood(start(fair_share=True)),
        "ratio": _weights(start(fair_share=True, tenant_weights={"heavy": 3})),
        "one tenant": [
            [_one_tenant(start(short_first=weight, fair_share=on)) for on in (False, True)]
            for weight in (0, 3)
        ],
    }


def check(found):
    arrival, priority, fair = found["arrival"], found["priority"], found["fair"]
    assert arrival["mean"] > 10 * priority["mean"], "the flood harms nobody"
    assert fair["mean"] <= 1.25 * priority["mean"]
    assert fair["longest"] <= 1.25 * priority["longest"]
    assert abs(fair["rate"] / arrival["rate"] - 1) <= 0.03
    assert abs(found["ratio"] / 3 - 1) <= 0.1
    for off, on in found["one tenant"]:
        assert on == off
