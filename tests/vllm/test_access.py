"""Our keys on all of vLLM's routes, with only an API key given."""

import re
import socket

import httpx
import pytest

from engine_bridge.protocol.events import RequestEvent
from engine_bridge.step.hashes import token_hash
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_records import read_admission
from tests.engine_bridge.calls import eventually

KEY = "the-clients-key"
FOR_OPERATORS = ["/policy", "/telemetry", "/lease", "/reset_prefix_cache", "/collective_rpc"]
FOR_OPERATORS += ["/server_info", "/sleep", "/pause", "/abort_requests", "/v1/load_lora_adapter"]


@pytest.fixture(scope="module")
def engine(start_vllm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        with start_vllm(api_key=KEY) as one:
            yield one


def test_without_a_key_only_health_and_metrics_answer(engine):
    routes = [
        (method, re.sub(r"\{.*?\}", "a", path))
        for path, methods in engine.get("/openapi.json").json()["paths"].items()
        for method in methods
    ]
    assert {("post", "/invocations"), ("post", "/tokenize"), ("post", "/sleep")} <= set(routes)
    odd = ["/metrics", "/status", "/docs", "/tokenize/", "/%74okenize", "/metricsx", "/health%0A"]
    routes += [("get", path) for path in odd] + [("options", "/tokenize")]
    with httpx.Client(base_url=engine.url, trust_env=False) as http:
        answered = {
            path for method, path in routes if http.request(method, path).status_code != 401
        }
        asking = {"Origin": "http://site.example", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-methods" in http.options("/tokenize", headers=asking).headers
    assert answered == {"/health", "/metrics"}


def test_a_websocket_needs_the_key_too(engine):
    url = httpx.URL(engine.url)
    with socket.create_connection((url.host, url.port), 30) as connection:
        connection.sendall(
            b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            b"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_the_clients_key_opens_no_operators_route(engine):
    for path in FOR_OPERATORS:
        statuses = {engine.get(path).status_code, engine.post(path, json={}).status_code}
        assert statuses - {405} == {401}, path
    assert engine.post("/invocations", json={"prompt": [1], "max_tokens": 1}).status_code == 200
    admin = engine.client.keys.headers(admin=True)  # the key that the server made
    assert engine.get("/is_paused", headers=admin).status_code == 200
    assert engine.get("/v1/models", headers=admin).status_code == 200
    assert engine.client.set_policy({"chunk": 64}, drain=30).applied


def test_prefixes_are_served_as_records(engine):
    for _ in range(2):
        engine.complete(list(range(500, 803))).raise_for_status()

    def admissions():
        events = engine.events(RequestEvent)
        return [each for each in events if (each.phase, each.prompt_tokens) == ("admission", 303)]

    eventually(lambda: len(admissions()) == 2)
    first, second = admissions()
    assert (first.reusable_tokens, second.reusable_tokens) == (0, 288)
    assert read_admission(second.prefix)[1:3] == (read_admission(first.prefix)[0], 18)


def test_hashes_are_keyed(engine):
    engine.complete([4, 8, 2, 1]).raise_for_status()
    keyed = HashKey().keyed(token_hash([4, 8, 2, 1]))
    eventually(lambda: keyed in [event.prompt_hash for event in engine.events(RequestEvent)])
    assert engine.status().hash_key_fingerprint == HashKey().fingerprint
