import os
import signal
from contextlib import contextmanager

import httpx
import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.keys import Keys
from recipes.monitor.enforcer import Enforcer
from storage.capture.recorder import Recorder
from storage.history import History
from tests.storage.made import rows, wait_for


@pytest.fixture
def enforcing(tmp_path, monkeypatch):
    monkeypatch.setattr("storage.capture.feeds._STATUS_EVERY_S", 0.1)

    @contextmanager
    def enforce(url, wanted, **how):
        told, pages = [], []
        enforcer = Enforcer(lambda: wanted, Keys(), lambda text, _: told.append(text), **how)

        def listen(page):
            enforcer.on_page(page)
            pages.append(page)

        def said(words):
            """Waits for the words, and then for a few more chances to act."""
            wait_for(lambda: words in " ".join(told))
            told.clear()
            pages.clear()
            wait_for(lambda: sum(bool(page.status) for page in pages) > 2)

        with (
            History(tmp_path / "history.db") as history,
            Recorder(history, UrlFleet([url]), listener=listen),
        ):
            yield said
        enforcer.close()

    return enforce


@contextmanager
def busy(url):
    body = {"prompt": [1], "max_tokens": 4000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120) as reply:
        next(lines := reply.iter_lines())
        yield lines


def test_it_waits_for_a_lease_and_for_idleness_and_acts_once_for_each_boot(
    enforcing, launch_engine, tmp_path
):
    engine, wanted = launch_engine(), {"chunk": 128}
    with EngineClient(engine.url) as client:
        (lease := client.lease("a runner", 60)).__enter__()
        with enforcing(engine.url, wanted) as said:
            said("a runner has a lease")
            with busy(engine.url):
                lease.__exit__(None, None, None)
                said("does not have the policy yet")
                assert client.status().policy_version == 0
            said("Put the policy on")
            client.set_policy({"chunk": 64})
            said("")
            assert client.status().policy["chunk"] == 64  # an operator's own switch stays
            wanted["chunk"] = 256
            os.killpg(engine.pid, signal.SIGKILL)
            launch_engine(port=httpx.URL(engine.url).port)
            said("chunk=256")
    with History(tmp_path / "history.db") as history:
        sql = "SELECT json_extract(after, '$.chunk') FROM policy_changes ORDER BY unix_time"
        assert [chunk for (chunk,) in rows(history, sql)] == [128, 64, 256]


def test_live_switches_a_busy_server_and_a_refusal_is_told(enforcing, start_engine):
    url = start_engine(live_switch=True)
    with busy(url), enforcing(url, {"chunk": 128}, live=True) as said:
        said("chunk=128")
    with enforcing(url, {"chunk": 128}) as said:
        said("has the policy already")
    with enforcing(url, {"max_num_seqs": 100_000}) as said:
        said("Cannot put the policy on")
