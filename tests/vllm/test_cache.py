"""`stepdeck cache` and `ab --replay` against vLLM's own cache manager."""

import msgspec
import pytest

from engine_bridge.protocol.boot import AnyEvent
from recipes.kinds.cache import cache_analysis
from recipes.stored import StoredRun
from storage.history import History
from tests.recipes.kinds.test_cache import assert_forecasts_hold
from tests.recipes.kinds.test_replay_prefixes import assert_replay_foretells, boot_with, status  # noqa: F401
from tests.storage.made import boot, record
from tests.vllm.programs import run_in_vllm


@pytest.fixture(scope="module")
def played():
    return run_in_vllm("tests.vllm.sessions")


def test_the_curve_foretells_half_and_twice_the_pool(played, tmp_path):
    found = []
    with History(tmp_path / "history.db") as history:
        for blocks in (200, 400, 800):
            events = msgspec.convert(played[str(blocks)], list[AnyEvent])
            source = boot(str(blocks), kv_total_blocks=blocks, kv_block_tokens=16, engine="vllm")
            run_id, _ = record(history, events, source=source)
            found.append(cache_analysis(StoredRun(history, run_id)))
    assert_forecasts_hold(*found)


def test_a_replay_foretells_half_and_twice_the_pool(played, status, tmp_path):  # noqa: F811
    with History(tmp_path / "history.db") as history:
        for blocks in (200, 400, 800):
            events = msgspec.convert(played[str(blocks)], list[AnyEvent])
            source = boot_with(status, str(blocks), 16 * blocks, chunk=512, max_num_seqs=32)
            record(history, events, source=source)
        assert_replay_foretells(history, 6400)


def test_a_cache_salt_keeps_prefixes_apart(played):
    assert played["salts"] == [[0, 0], [0, 0], [0, 0], [96, 96]]
