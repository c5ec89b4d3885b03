"""Fills simulated engines' prefix caches before a trial, for traffic that did not begin cold."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.errors import BadInput
from engine_bridge.scheduling.routing import Router
from engine_bridge.step.request import NewRequest
from recipes.load.workloads.prompts import Renderer, RequestSpec


def warm_caches(
    engines: Sequence[Engine], specs: Sequence[RequestSpec], renderer: Renderer, router: Router
) -> None:
    """Serve the prompts one at a time, and drop their events."""
    if not (specs and engines[0].policy.prefix_caching):
        return
    placed = dict.fromkeys(range(len(engines)), 0)  # as loads, so that the router spreads them
    for number, spec in enumerate(specs):
        prompt, replica = renderer.tokens(spec), spec.replica
        if replica is None:
            replica = router.choose(placed, prompt, engines[0].policy.max_num_seqs)
        placed[replica] += 1
        engine = engines[replica]
        del prompt[engine.executor.info.max_model_len - 1 :]
        with suppress(BadInput):  # one that the pool cannot hold is not cached
            engine.add(NewRequest(f"warm-{number}", cast("list[int]", prompt), 1))
        while not engine.idle:
            engine.step()
        engine.take_events()
