"""One policy over our engine and vLLM."""

from console.session.settings import load_settings
from engine_bridge.client import EngineClient
from tests.console.test_cli import stepdeck  # noqa: F401

KEY = "the-fleets-admin-key"


def test_vllm_starts_with_our_engines_variables_and_joins_a_rollout(
    start_engine,
    start_vllm,
    stepdeck,  # noqa: F811
    monkeypatch,
):
    chosen = {"chunk": 96, "max_num_seqs": 4, "step_ms": 50, "short_first": 3, "overlap": True}
    url = start_engine(admin_key=KEY, admission="estimate", prefix_caching=False, **chosen)
    ours = EngineClient(url, admin_key=KEY)
    monkeypatch.setenv("STEPDECK_ADMIN_KEY", KEY)
    with monkeypatch.context() as patch:
        for line in stepdeck("policy", "show", "--env", "--url", url)[1].split():
            patch.setenv(*line.split("="))
        from_variables = load_settings().policy.model_dump(exclude_unset=True)
    with start_vllm(admin_key=KEY, **from_variables) as vllm:
        theirs = EngineClient(vllm.url, admin_key=KEY)
        assert theirs.policy().config == ours.policy().config
        both = ["--url", url, "--url", vllm.url]
        code, out, _ = stepdeck("policy", "set", "admission=reserve", *both)
        assert (code, "admission is fixed" in out) == (2, True)
        assert ours.policy().policy_version == 0
        assert stepdeck("policy", "set", "decode_priority=paced", *both)[0] == 0
        ours.set_policy({"admission": "reserve"})
        out = stepdeck("policy", "show", "--env", *both)[1]  # among lines of vLLM's log
    assert "STEPDECK_DECODE_PRIORITY=paced" in out
    assert "STEPDECK_ADMISSION" not in out
