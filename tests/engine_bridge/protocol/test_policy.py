import pytest

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.other_names import RETIRED
from engine_bridge.protocol.policy import Policy, parse_assignments, spell


def test_naming_a_pacing_key_turns_the_others_off_and_keeps_the_rest():
    before = Policy(chunk=64, prefill_schedule_interval=8)
    assert before.merged({"max_num_seqs": 2}).prefill_schedule_interval == 8
    assert before.merged({"decode_priority": "paced"}) == Policy(chunk=64, decode_priority="paced")
    assert before.merged({"prefill_compute_share": "off"}) == Policy(chunk=64)


@pytest.mark.parametrize("share", [0, 1, 1.5, -0.1, True, False, float("nan"), "nan", "half", [1]])
def test_shares_that_are_refused(share):
    with pytest.raises(BadInput, match="prefill_compute_share: must be strictly between 0 and 1"):
        Policy().merged({"prefill_compute_share": share})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"prefill_compute_share": 0.5, "prefill_schedule_interval": 2},
            "prefill_compute_share and prefill_schedule_interval cannot be on together",
        ),
        ({"chunks": 5}, "did you mean 'chunk'"),
        ({"chunk": True}, "chunk: must be a number, not true"),
        ({"chunk": 0}, "chunk: must be greater than or equal to 1, not 0"),
        ({"chunk": None}, "chunk: must be a valid integer"),
        ({"chunk": 1, "Chunk": 2}, "chunk is given twice"),
        ({"stretch": float("inf")}, "stretch: must be a finite number"),
        *(({"step_ms": ms}, "step_ms: must be milliseconds above 0") for ms in (0, True, "inf")),
        *(({"short_first": w}, "short_first: must be at least 0") for w in (-1, True, 1e300)),
        ({"admission": "guess"}, "admission: must be 'reserve' or 'estimate', not 'guess'"),
        *(({key: 1}, f"{key} is retired") for key in RETIRED),
    ],
)
def test_a_refusal_names_its_cause(change, message):
    with pytest.raises(BadInput, match=message):
        Policy().merged(change)


@pytest.mark.parametrize(
    "policy", [Policy(), Policy(prefill_compute_share=0.25, overlap=True, prefix_caching=False)]
)
def test_a_policy_reads_back_as_it_is_spelt(policy):
    assert Policy(**parse_assignments(f"{key}={spell(value)}" for key, value in policy)) == policy


def test_assignments_come_out_typed():
    change = parse_assignments(["Max-Num-Seqs=4", "prefill_schedule_interval=OFF"])
    assert change == {"max_num_seqs": 4, "prefill_schedule_interval": 1}
    with pytest.raises(BadInput, match="expected KEY=VALUE"):
        parse_assignments(["chunk"])


def test_an_engine_option_that_does_not_apply_is_refused_unless_it_is_overridden():
    with pytest.raises(BadInput, match="device does not apply with simulate"):
        EngineOptions.parse({"simulate": "x", "device": "cpu"})
    saved = EngineOptions(model="m", kv_cache_memory_bytes="1GiB", max_model_len=99)
    assert saved.merged({"simulate": "x"}).model_fields_set == {"simulate", "max_model_len"}
    assert saved.merged({"kv_tokens": 5}).kv_cache_memory_bytes is None
