"""What the API server makes of its engine cores' answers, for set-ups that need a cluster."""

from types import SimpleNamespace as Object

import pytest

from engine_bridge.protocol.errors import BadInput, Unavailable
from engine_bridge.protocol.policy import Ceilings, Policy
from engine_bridge.protocol.status import Capabilities, Fairness, ReplicaStatus
from engine_bridge.support.hash_key import HashKey
from engine_bridge.vllm_plugin import SCHEDULER, wire
from engine_bridge.vllm_plugin.engine import VllmEngine


def core(**why_fixed):
    def answer(command):
        if isinstance(command, wire.Attach):
            return wire.RankDescription(
                stock_policy=Policy(),
                ceilings=Ceilings(max_chunk=4096, max_seats=64, decode_priorities=("off",)),
                capabilities=Capabilities(why_fixed=why_fixed),
                block_tokens=16,
                notices=[],
            )
        if isinstance(command, wire.Poll):
            counts = dict.fromkeys(("running", "waiting", "kv_used_blocks", "kv_total_blocks"), 0)
            idle = ReplicaStatus(replica=0, idle=True, kv_groups=[], fairness=Fairness(), **counts)
            return wire.RankReport([], idle, None, {})
        return None

    return answer


def stock_core(command):
    raise Exception("no attribute 'stepdeck_call'")


async def started(cores, size=2, experts=False, elastic=False):
    """`cores` are those that this API server has, by data-parallel rank."""

    async def call(utility, text, engine):
        return wire.as_text(cores[engine](wire.read_command(text)))

    client = Object(
        engine_core=Object(
            core_engines=list(cores),
            engine_ranks_managed=list(cores),
            _call_utility_async=call,
            add_request_async=None,
        ),
        output_processor=Object(process_outputs=None),
    )
    model = dict.fromkeys(("served_model_name", "dtype", "model"), "")
    config = Object(
        parallel_config=Object(data_parallel_size=size, enable_elastic_ep=elastic),
        scheduler_config=Object(scheduler_cls=SCHEDULER),
        device_config=Object(device_type="cpu"),
        model_config=Object(is_moe=experts, max_model_len=8, get_vocab_size=int, **model),
    )
    await (engine := VllmEngine(client, config, "0", HashKey())).start()
    return engine


def switch(engine):
    return engine.switch(lambda policy: policy.merged({"chunk": 64}), 0.0, None)


async def test_under_hybrid_load_balancing_independent_ranks_switch_and_say_which():
    reply = await switch(await started({2: core(), 3: core()}, size=4))
    assert reply.applied and "only data-parallel rank 2, 3 of 4" in reply.notices[0]


async def test_coupled_ranks_switch_only_where_one_api_server_has_them_all():
    assert (await switch(await started({0: core(), 1: core()}, experts=True))).notices == []
    with pytest.raises(BadInput, match="external or hybrid load balancing"):
        await switch(await started({2: core(), 3: core()}, size=4, experts=True))


async def test_a_key_that_one_rank_cannot_change_is_fixed_on_all():
    with pytest.raises(BadInput, match="chunk is fixed at 1024: a cause"):
        await switch(await started({0: core(chunk="a cause"), 1: core()}))


async def test_ranks_that_lack_the_plug_in_or_may_come_and_go_are_named():
    with pytest.raises(Unavailable, match=r"rank 1 does not answer.*--headless.*--scheduler-cls"):
        await started({0: core(), 1: stock_core})
    with pytest.raises(Unavailable, match="--enable-elastic-ep"):
        await started({0: core(), 1: core()}, elastic=True)
