"""The stand-in's cost model, from the environment.

STAND_IN_COST is a cost file or a bundled name, and STAND_IN_SLOWED multiplies its times. Or else
STAND_IN_MS gives a straight line: the ms of a step, a decode and a prompt token.
"""

import os

from engine_bridge.simulator.cost import CostModel, load_cost


def stand_in_cost():
    if "STAND_IN_COST" in os.environ or "STAND_IN_MS" not in os.environ:
        cost = load_cost(os.environ.get("STAND_IN_COST", "h100-dense"))
        return cost.slowed(float(os.environ.get("STAND_IN_SLOWED", 1)))
    step_ms, decode_ms, token_ms = map(float, os.environ["STAND_IN_MS"].split(","))
    return CostModel.model_construct(  # unchecked, since a test's steps may take no time
        base_ms=step_ms,
        decode_ms=decode_ms,
        prefill_base_ms=0,
        prefill_token_ms=token_ms,
        draft_token_ms=token_ms,
    )
