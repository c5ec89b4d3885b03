"""The console over a fleet of real simulated servers."""

import json
import re
import socket
from contextlib import ExitStack

import pytest

from console.session.settings import load_settings
from engine_bridge.client import EngineClient
from engine_bridge.protocol.boot import host_and_port
from engine_bridge.protocol.errors import BadInput
from storage.history import History
from tests.engine_bridge.client.metrics_server import metrics_server


def row(url, rest=""):
    return rf"(?m)^[▸ ]{re.escape(host_and_port(url))} +{rest}"


def policy_of(url):
    with EngineClient(url) as client:
        return client.status().policy


async def choose(operator, url):
    await operator.press("/")
    await operator.answer(host_and_port(url))
    await operator.press("enter", then=f"filter: {host_and_port(url)}")


async def test_from_the_table_to_one_server_and_back_live_and_in_a_replay(
    console, start_engine, fast_cost, clients, db
):
    one, other = sorted(start_engine(simulate=fast_cost) for _ in range(2))
    with socket.create_server(("127.0.0.1", 0)) as mute:  # it accepts, and never answers
        hung = f"http://127.0.0.1:{mute.getsockname()[1]}"
        clients.complete(one, "first", user="ann")
        clients.complete(other, "second", user="bob")
        async with console([one, other, hung]) as operator:
            await operator.sees("Servers · 2 up")
            await operator.sees(row(hung, "(joining|dead) +- +-"))
            await operator.press("8", then=r"(?s)every server(?=.*ann)(?=.*bob)")
            await operator.press("1")
            await choose(operator, other)
            await operator.press("2", then="second")
            assert "first" not in operator.text
            await operator.press("8", then=r"Clients · (?s:.*)bob")
            assert "ann" not in operator.text
            await operator.press("4", "enter")
            await operator.answer("256")
            await operator.press("enter", then="→ 256")
            await operator.press("escape", then="No edits")
            await operator.press("escape", then="Servers · ")
            await choose(operator, one)
            await operator.press("enter", then=rf"{host_and_port(one)} · .*LIVE")
            await operator.press("2", then="first")
            mute.close()
    with History(db) as history:
        (run,) = history.runs.list()
        assert len(history.events.servers(run.run_id)) == 2

    async with console(run="last") as operator:
        await operator.sees("STORED")
        await operator.sees(row(one, "up"))
        assert "roll out" not in operator.text
        await choose(operator, other)
        await operator.press("enter", then=rf"{host_and_port(other)} · .*REPLAY 1")
        await operator.press("8", then="bob")
        assert "ann" not in operator.text
        await operator.press("escape", then="Servers · ")
        await operator.press("6", then="recording")
        await operator.press("p", then=r"(?s)Servers · .*end replay")
        await operator.press("escape", then="Runs · 1")
    async with console(run="last", at="second") as operator:
        await operator.sees(rf"{host_and_port(other)} · .*REPLAY 1")
    with pytest.raises(BadInput, match="--server"):
        async with console(run="last", at="14:03"):
            pass


async def test_the_slow_server_is_found_and_a_policy_rolls_out_to_all_or_none(
    console, launch_engine, clients, tmp_path, db
):
    engines = []
    for number, ms in enumerate((10, 10, 30)):
        cost = {"base_ms": ms, "decode_ms": 0.1, "prefill_base_ms": 1, "prefill_token_ms": 0.01}
        (path := tmp_path / f"{number}.json").write_text(json.dumps(cost))
        chunk = {"chunk": 256} if number == 1 else {}
        engines.append(launch_engine(simulate=path, live_switch=True, **chunk))
    urls = usual, odd, slow = [engine.url for engine in engines]
    with ExitStack() as busy:
        for url in urls:
            busy.enter_context(clients.decoding(url, "long", 30_000))
        async with console(urls, size=(120, 30)) as operator:
            await operator.sees(row(slow, "slow .*▲ slow"))
            await operator.sees(row(odd, "up .*▲ .*policy"))
            assert "policy" not in re.search(row(usual, ".*"), operator.text)[0]

            await choose(operator, odd)
            await operator.press("r", then=f"The change: chunk={policy_of(usual)['chunk']}")
            await operator.press("e")
            await operator.answer("step_ms=50")
            await operator.press("enter", then="The change: step_ms=50")
            await operator.press("a", then="No server was switched: 3 of 3 failed the check")
            await operator.sees("To switch busy servers: v live, i when idle or w drain")
            assert all(policy_of(url)["step_ms"] != 50 for url in urls)
            await operator.press("v", then="In force on 3 servers")
            assert all(policy_of(url)["step_ms"] == 50 for url in urls)
            await operator.sees(row(slow, "step_ms=50 +switched"))
            await operator.press("s", then="Saved to")
            assert load_settings().policy.step_ms == 50

            await operator.press("c")
            await operator.answer("step_ms=90 --canary 1 --minutes 5 --slice 2")
            await operator.press("enter", then="Canary: step_ms=90")
            await operator.until(lambda: 90 in [policy_of(url)["step_ms"] for url in urls])
            await operator.press("1", "escape", then="Servers · .*in test")
            await operator.press("4", "x", then="Cancelled")
            assert all(policy_of(url)["step_ms"] == 50 for url in urls)

            await operator.press("1")
            busy.close()
            engines[0].stop()
            await operator.sees(row(usual, "dead +- +-"))
            await operator.sees(row(odd, "up"))
            launch_engine(simulate=tmp_path / "0.json", port=int(usual.rpartition(":")[2]))
            await operator.sees(row(usual, "up .*chunk"))
    with History(db) as history:
        alerts = set(history.database.rows("SELECT server, title FROM alerts"))
    assert (host_and_port(odd), "Policy differs") in alerts
    assert {server for server, title in alerts if title.startswith("Slower")} == {
        host_and_port(slow)
    }


async def test_plain_metrics_neither_blanks_the_total_nor_troubles_another_row(
    console, start_engine, fast_cost, clients
):
    ours = start_engine(simulate=fast_cost)
    page = "vllm:num_requests_running 0\nvllm:generation_tokens_total 5\n"
    with metrics_server({"/metrics": page}) as plain:
        async with console([ours, plain], size=(120, 30), slo="ITL p99 under 1 h") as operator:
            await operator.sees(row(plain, "metrics"))
            clients.complete(ours, "first")
            await operator.sees(r"(?m)^ all .*\d m?s")
            await choose(operator, plain)
            await operator.sees("cannot watch ITL p99")
            await choose(operator, ours)
            await operator.loses("cannot watch")
