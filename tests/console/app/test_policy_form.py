import pytest

from console.screens.policy import allowed, choices
from console.session.settings import load_settings
from engine_bridge.client import EngineClient
from engine_bridge.protocol.policy import Ceilings, Policy


@pytest.fixture(scope="module")
def shared(start_module_engine):
    return EngineClient(start_module_engine(max_chunk=2048))


@pytest.fixture
def engine(shared):
    shared.set_policy(Policy().model_dump(), drain=60)
    return shared


def test_the_form_follows_the_definition_and_the_engines_plug_ins():
    ceilings = Ceilings(max_chunk=4096, max_seats=8, decode_priorities=("off", "mine"))
    assert choices("decode_priority", ceilings) == ["off", "mine"]
    assert choices("admission", ceilings) == ["reserve", "estimate"]
    assert allowed("max_num_seqs", ceilings) == "1 to 8"
    assert all(allowed(key, ceilings) for key in Policy.model_fields)


async def test_edit_check_apply_undo_and_save(console, engine, clients):
    clients.complete(engine.url, "first")
    async with console(engine.url) as operator:
        await operator.press("4", then="prefix_caching")
        assert all(key in operator.text for key in Policy.model_fields)
        await operator.press("enter", *"9999", then="largest that fits is[ │\n]+2048")
        await operator.press("enter", "ctrl+u", "x", then="must be a valid integer")
        await operator.press("ctrl+u", *"256", "enter", then=r"chunk  1024 → 256")
        await operator.press("j", "j", "j", "enter", "8", "enter", then="interval  1 → 8")
        await operator.press("j", "left", then="decode_priority  off → paced")
        assert "→ 8" not in operator.text  # one pacing key at a time
        assert engine.policy().config == Policy().model_dump()

        await operator.press("a", then=r"priority paced · chunk 256[\s\S]*Applied")
        assert engine.policy().config == Policy(chunk=256, decode_priority="paced").model_dump()
        await operator.press("s", then="Saved to")
        assert load_settings().policy == Policy(chunk=256, decode_priority="paced")
        await operator.press("1", then="◆")
        await operator.press("4", "u", then=r"chunk 1024 · 16 slots · no pacing")
        assert engine.policy().config == Policy().model_dump()
        await operator.loses("u undo")


async def test_a_busy_engine_refuses_and_a_drain_waits(console, engine, clients):
    async with console(engine.url) as operator:
        with clients.decoding(engine.url, "long"):
            await operator.press("4", then="BUSY[\\s\\S]*prefix_caching")
            await operator.press("end", "right", "a", then=r"Switch refused: .*busy \(1 running")
            assert engine.policy().config["prefix_caching"]
            await operator.press("i", then="Waiting for an idle moment")
            assert not engine.status().held
            await operator.press("escape", then="Given up")
            await operator.press("w", then="Draining")
        await operator.sees("Applied")
        assert not engine.policy().config["prefix_caching"]


async def test_read_only_has_no_key_that_changes_the_engine(console, engine):
    async with console(engine.url, read_only=True) as operator:
        await operator.press("4", then="No switch here: read-only")
        await operator.press("end", "right", "a", "d", "5", "s", then="runs on the simulator")
        assert operator.workspace.demo is None
    assert engine.policy().config == Policy().model_dump()


async def test_saving_under_a_lease_keeps_the_edit_and_not_the_runners_keys(console, start_engine):
    engine = EngineClient(start_engine(live_switch=True))
    with engine.lease("switchback", restores=True):
        engine.set_policy({"step_ms": 50}, holder="switchback")
        async with console(engine.url) as operator:
            await operator.press("4", then=r"step_ms +50")
            await operator.press("enter", *"256", "enter", then="chunk  1024 → 256")
            await operator.press("s", then="Saved to")
    assert load_settings().policy == Policy(chunk=256)
