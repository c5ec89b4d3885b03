"""Fair shares on vLLM's real scheduler."""

from tests.engine_bridge.scheduling.share_cases import check
from tests.vllm.programs import run_in_vllm


def test_a_flood_weights_and_one_tenant():
    found = run_in_vllm("tests.vllm.share_cases")
    print({k: v for k, v in found.items() if k != "one tenant"})
    check(found)
