import html
import json
from urllib.parse import quote

import pytest

from engine_bridge.client.engine import EngineClient
from engine_bridge.client.following import follow
from engine_bridge.client.http import HttpClient
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, StepdeckError
from tests.recipes.mock_server import mock_server

KEY = 'sk-0a1b2c3d4e/5f+6<7"8=='
ECHOES = {
    "as it is": KEY,
    "in JSON": json.dumps(KEY)[1:-1].replace("/", "\\/").replace("<", "\\u003C"),
    "in JSON twice": json.dumps(json.dumps(KEY)[1:-1])[1:-1],
    "in a URL": quote(KEY, safe=""),
    "in HTML": html.escape(KEY),
    "cut short": KEY[:15],
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
def test_a_key_is_removed_however_it_is_quoted(echo):
    assert Keys("other", KEY).removed_from(f"bad {echo} here".encode()) == b"bad [key] here"


def test_a_key_that_is_a_word_spoils_no_reply():
    assert Keys("k").removed_from(b"bad key k") == b"bad key [key]"
    assert Keys("model").removed_from(b'{"model": 1}', is_data=True) == b'{"model": 1}'


@pytest.mark.parametrize("status", [400, 401, 409, 500])
def test_no_refusal_shows_either_key(status):
    def refuse(_):
        return status, {"error": {"message": f"{KEY} and admin-key-1 are wrong"}}

    with mock_server(status=refuse, policy=refuse, metrics=refuse) as server:
        client = EngineClient(server.url, KEY, "admin-key-1")
        scraper = EngineClient(f"{server.url}/metrics", KEY, "admin-key-1")
        for call in (client.status, client.policy, lambda: follow(scraper)):
            with pytest.raises(StepdeckError, match=r"\[key\] and \[key\]|needs a valid key"):
                call()


def test_a_metrics_address_may_have_a_query_and_never_shows_the_key():
    with mock_server() as server:
        page = 'ray_vllm:num_requests_running{model_name="for sk-live-123456"} 3'
        server.routes = {"/metrics?model=small": lambda _: page}
        follower = follow(EngineClient(f"{server.url}/metrics?model=small", "sk-live-123456"))
        assert (follower.poll(1).events[0].running, follower.boot.model) == (3, "for [key]")


@pytest.fixture
def proxies(monkeypatch):
    for name in ("all", "http", "https", "no"):
        monkeypatch.setenv(f"{name}_proxy", "")
    return monkeypatch.setenv


@pytest.mark.parametrize("proxy", ["socks5://me:hush@127.0.0.1:1", "socks://127.0.0.1:1", "a:b"])
def test_a_proxy_that_cannot_be_used_is_named_only_where_it_would_be(proxies, proxy):
    """Nothing is sent: a client is only made."""
    proxies("all_proxy", proxy)
    with pytest.raises(BadInput, match=r"ALL_PROXY.*NO_PROXY") as refusal:
        HttpClient("http://engine.invalid", Keys(), 1)
    assert "hush" not in str(refusal.value)
    HttpClient("http://127.0.0.1", Keys(), 1)
    proxies("no_proxy", "engine.invalid")
    HttpClient("http://engine.invalid", Keys(), 1)
