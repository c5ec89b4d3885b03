"""Fair shares on vLLM's real scheduler."""

from concurrent.futures import ThreadPoolExecutor

from engine_bridge.protocol.events import RequestEvent
from tests.contract.tenants import assert_only_the_header_names_the_tenant
from tests.engine_bridge.calls import eventually
from tests.engine_bridge.scheduling.share_cases import check
from tests.vllm.programs import run_in_vllm


def test_a_flood_weights_and_one_tenant():
    check(run_in_vllm("tests.vllm.share_cases"))


def test_a_gateways_header_names_the_tenant_that_the_scheduler_shares_by(start_vllm):
    settings = {"fair_share": True, "max_num_seqs": 1, "tenant_weights": {"b c": 2}}
    with start_vllm(tenant_header="X-Tenant", **settings) as engine:
        assert engine.status().policy.items() >= settings.items()
        assert_only_the_header_names_the_tenant(engine)
        body = {"prompt": [[2000] * 8] * 6, "max_tokens": 30, "ignore_eos": True}
        urgent = engine.post("/v1/completions", json=body, headers={"X-Vllm-Priority": "-1"})
        assert urgent.status_code == 400
        start = engine.status().last_seq

        def admitted():
            return [e.user for e in engine.events(RequestEvent, start) if e.phase == "admission"]

        with ThreadPoolExecutor() as pool, engine.open(max_tokens=8000, ignore_eos=True):
            engine.until(running=1)
            for waiting, tenant in ((6, "a"), (12, "b c")):
                pool.submit(engine.post, "/v1/completions", json=body, headers={"X-Tenant": tenant})
                eventually(lambda waiting=waiting: engine.status().waiting == waiting)
        eventually(lambda: len(admitted()) == 13)
        assert admitted()[1:7].count("b c") == 4
