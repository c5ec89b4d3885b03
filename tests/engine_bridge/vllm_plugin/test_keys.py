"""Which policy keys the plug-in claims. No vLLM is needed."""

from itertools import chain
from unittest.mock import Mock

from engine_bridge.vllm_plugin import proof, stock


def test_every_supported_key_has_a_trial():
    assert sorted(chain(*proof.TRIALS)) == sorted(stock.SUPPORTED_KEYS)


def test_a_key_that_is_not_listed_is_fixed(monkeypatch):
    monkeypatch.setattr(stock, "SUPPORTED_KEYS", ("chunk", "max_num_seqs", *stock.PACING_KEYS))
    sizes = {"max_num_scheduled_tokens": 64, "max_num_active_reqs": 4, "max_num_running_reqs": 4}
    scheduler = Mock(cache_aware_window=0, **sizes)
    scheduler.scheduler_config = Mock(prefill_schedule_interval=1, enable_prefill_hold=False)
    scheduler.vllm_config.parallel_config.data_parallel_size = 1
    can = stock.describe(scheduler, {}).capabilities
    assert set(can.fixed_keys) == {*stock.ORDER_KEYS, *stock.ALWAYS_FIXED}
    assert can.why_fixed["short_first"] == "the plug-in for vLLM does not support it"
