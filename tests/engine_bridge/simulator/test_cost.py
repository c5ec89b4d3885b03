import json
import random

import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.simulator.cost import CostModel, load_cost
from engine_bridge.step.work import TERMS, StepWork

COST = {"base_ms": 10.7, "decode_ms": 0.27, "prefill_base_ms": 3.5, "prefill_token_ms": 0.0613}
TEXT = json.dumps(COST, indent=2)


def test_a_step_costs_its_terms():
    cost = load_cost("rtx5090-qwen35")
    assert cost.step_ms(StepWork(8, 0)) == pytest.approx(12.86)
    assert cost.step_ms(StepWork(8, 0, 1, 1024)) == pytest.approx(79.13, abs=0.01)


@pytest.mark.parametrize(
    "data",
    [TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.upper().replace("\n", "\r\n").encode()],
)
def test_a_file_may_be_saved_in_any_usual_way(tmp_path, data):
    (path := tmp_path / "cost.json").write_bytes(data)
    assert load_cost(path) == load_cost("rtx5090-qwen35")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("0.27", "0,27"), "line 3: not valid JSON"),
        (TEXT.replace("decode_ms", "decod_ms"), "did you mean 'decode_ms'"),
        (TEXT.replace("decode_ms", "base_ms"), "'base_ms' is given twice"),
        (TEXT.replace("0.27", "NaN"), "decode_ms: must be a finite number"),
        (json.dumps(dict.fromkeys(COST, 0)), "every step must take some time"),
        (json.dumps(COST | {"tokens_ms": [[8, 1], [4, 2]]}), r"tokens_ms: .4, 2. comes after"),
        (json.dumps(COST | {"launch_ms": [[0, 9], [4, 2]]}), "launch_ms: .* no less time"),
        (json.dumps(COST | {"launch_ms": [[0, -1]]}), "launch_ms"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    (path := tmp_path / "cost.json").write_text(text)
    with pytest.raises(BadInput, match=f"cost.json.*{message}"):
        load_cost(path)


def test_a_damaged_file_never_gives_a_traceback(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "cost.json", 0
    for _ in range(300):
        data = bytearray(TEXT.encode())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            load_cost(path)
        except BadInput:
            refused += 1
    assert refused > 200


def test_a_misspelt_name_suggests_the_bundled_one():
    with pytest.raises(BadInput, match="did you mean 'rtx5090-qwen35'"):
        load_cost("rtx5090-qwen")


def test_the_simulator_charges_the_terms_that_the_fits_measure():
    costs = dict(zip(TERMS, (2, 3, 5, 7, 11, 13, 17), strict=True))
    for work in (StepWork(4, 900), StepWork(4, 900, 2, 28, 2232.0, 9)):
        expected = sum(costs[term] * n for term, n in zip(TERMS, work.amounts(), strict=True))
        assert CostModel(**costs).step_ms(work) == expected


def test_slowing_a_cost_model_scales_its_curve_and_its_floors():
    cost = load_cost("h100-hybrid")
    for work in (StepWork(8, 900), StepWork(8, 900, 1, 16), StepWork(8, 900, 1, 6000)):
        assert cost.slowed(1.5).step_ms(work) == pytest.approx(1.5 * cost.step_ms(work))
