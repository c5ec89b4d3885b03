import re
import socket
import time

import psutil
import pytest
from starlette.datastructures import Headers

from engine_bridge.client import EngineClient
from engine_bridge.client.keys import Keys
from engine_bridge.control.access import Guard, Level
from engine_bridge.control.errors import ApiError
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.private import secrets_folder
from tests.contract.tenants import assert_only_the_header_names_the_tenant
from tests.engine_bridge.calls import Caller, finish, refusal

API, ADMIN = "key-for-inference", "key-for-operators"
JSON = {"Content-Type": "application/json"}
CHUNKED = (
    b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
)

OPEN_ROUTES = ["GET /health", "GET /metrics"]
INFERENCE_ROUTES = ["POST /v1/completions", "POST /v1/chat/completions", "GET /v1/models"]
INFERENCE_ROUTES += ["POST /tokenize", "POST /detokenize", "GET /status"]
ADMIN_ROUTES = ["GET /policy", "POST /policy", "GET /prefill_fairness", "POST /prefill_fairness"]
ADMIN_ROUTES += ["GET /telemetry", "POST /reset_prefix_cache", "POST /lease", "DELETE /lease"]


def test_each_key_opens_its_routes_and_shows_nowhere(launch_engine, capsys):
    local = launch_engine(api_key=API, admin_key=ADMIN)
    engine, seen = Caller(local.url), []

    def opened_by(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        routes = OPEN_ROUTES + INFERENCE_ROUTES + ADMIN_ROUTES
        replies = [engine.http.request(*r.split(), json={}, headers=headers) for r in routes]
        seen.extend(reply.text for reply in replies)
        return [r for r, reply in zip(routes, replies, strict=True) if reply.status_code != 401]

    assert opened_by(None) == opened_by(API[:-1]) == OPEN_ROUTES
    assert opened_by(API) == OPEN_ROUTES + INFERENCE_ROUTES
    assert opened_by(ADMIN) == OPEN_ROUTES + INFERENCE_ROUTES + ADMIN_ROUTES
    with pytest.raises(BadInput, match=r"/policy refused .* admin key .* --admin-key"):
        EngineClient(local.url, api_key=API).policy()
    api_server = psutil.Process(local.pid)
    seen += [f"{each.cmdline()} {each.environ()}" for each in (api_server, *api_server.children())]
    assert "key-for-" not in "".join(seen) + capsys.readouterr().out


def test_with_only_an_api_key_the_operator_alone_gets_an_admin_key(launch_engine):
    local = launch_engine(api_key=API)
    engine, port = Caller(local.url, api_key=API), local.url.rpartition(":")[2]
    assert {engine.http.request(*r.split(), json={}).status_code for r in ADMIN_ROUTES} == {401}
    assert EngineClient(f"localhost:{port}", API).set_policy({"chunk": 64}).applied
    admin = engine.client.keys.headers(admin=True)
    assert "twice" in engine.get("/telemetry?after=1&after=2", headers=admin).text
    assert (secrets_folder() / f"admin-key-127.0.0.1-{port}").stat().st_mode & 0o777 == 0o600
    clients = {"Authorization": f"Bearer {API}"}
    assert Keys(API, url=f"http://llm.example:{port}").headers(admin=True) == clients
    local.stop()
    assert engine.client.keys.headers(admin=True) == clients


def test_the_two_keys_must_differ():
    with pytest.raises(BadInput, match="the admin key is the API key"):
        ServerOptions(api_key=API, admin_key=API).check_exposure()


def passes(options, level, **headers):
    try:
        Guard(ServerOptions(**options), 0).check(Headers(headers), level)
    except ApiError:
        return False
    return True


def test_one_key_alone_leaves_no_admin_route_open():
    assert not passes({"api_key": API}, Level.ADMIN)
    assert not passes({"api_key": API}, Level.ADMIN, authorization=f"bearer {API}")
    assert passes({"api_key": API}, Level.INFERENCE, authorization=f"bearer {API}")
    assert not passes({"admin_key": ADMIN}, Level.ADMIN)
    assert passes({"admin_key": ADMIN}, Level.INFERENCE)


@pytest.mark.parametrize(
    ("options", "host", "allowed"),
    [
        ({}, "localhost:8470", True),
        ({}, "[::1]:8470", True),
        ({}, "localhost.site.example", False),
        ({}, "127.0.0.1.site.example:8470", False),
        ({}, "[", False),
        ({"allow_hosts": "a.example, LLM.example"}, "llm.example:443", True),
        ({"host": "0.0.0.0", "allow_open": True}, "llm.example", True),
        ({"host": "0.0.0.0", "allow_open": True, "allow_hosts": "a.example"}, "b.example", False),
    ],
)
def test_which_host_names_are_answered(options, host, allowed):
    assert passes(options, Level.OPEN, host=host) == allowed


@pytest.mark.parametrize("keys", [{}, {"admin_key": ADMIN}])
def test_binding_beyond_loopback_needs_a_key_or_consent(keys):
    with pytest.raises(BadInput, match=r"--api-key.*--allow-open") as raised:
        ServerOptions.parse({"host": "0.0.0.0"} | keys).check_exposure()
    assert ADMIN not in str(raised.value)


@pytest.mark.parametrize("key", ["hush hush", "hushé", 314159, ["hush"], ""])
def test_an_unusable_key_is_refused_without_being_quoted(key):
    with pytest.raises(BadInput) as raised:
        ServerOptions.parse({"api_key": key})
    assert str(raised.value).startswith("api_key: must be text")
    assert not {"hush", "314159"} & set(re.findall(r"[a-z0-9]+", str(raised.value)))


def test_only_the_engines_own_address_passes_as_an_origin():
    assert passes({}, Level.ADMIN, host="127.0.0.1:8470", origin="http://127.0.0.1:8470")
    anywhere = {"host": "0.0.0.0", "allow_open": True}
    assert not passes(anywhere, Level.ADMIN, host="site.example", origin="http://site.example")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": "\xff"}', "not valid UTF-8"),
        (b'{"user":' + b"[" * 32 + b"]" * 32 + b"}", "deeper than the limit of 32"),
        (b"[" * 10**6, "deeper than the limit of 32"),
        (b'{"seed": ' + b"9" * 10**5 + b"}", "not valid JSON"),
        (b'"' + b"[" * 40 + b'"', "must be a JSON object"),
        (b'{"user": [' + b"{}," * 2**18 + b"1]}", "over 262144 arrays and objects"),
        (b'{"user": "' + b'\\"[' * 2**18 + b'"}', "missing required field prompt"),
    ],
    ids=range(9),
)
def test_a_broken_body_gets_400(engine, content, cause):
    reply = engine.post("/v1/completions", content=content, headers=JSON)
    assert cause in refusal(reply, 400)["message"]


def test_a_body_with_a_mark_or_at_the_nesting_limit_passes(engine):
    content = b'\xef\xbb\xbf{"prompt": "[[[", "user":' + b"[" * 31 + b"]" * 31 + b"}"
    assert engine.post("/v1/completions", content=content, headers=JSON).status_code == 200


def test_large_bodies_and_heads_are_refused(engine):
    with engine.connect() as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.0\r\nContent-Type: application/json\r\n"
            b"Content-Length: 16777217\r\n\r\n"
        )
        assert finish(connection)[0] == 413  # without waiting for the body
    unannounced = iter([b" " * 2**20] * 17)
    reply = engine.post("/tokenize", content=unannounced, headers=JSON)
    assert "limit of 16777216 bytes" in refusal(reply, 413)["message"]
    with engine.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(2**16 + 1, b"x"))
        assert finish(connection)[0] == 400
    with engine.connect() as connection:
        connection.sendall(CHUNKED + b"\r\n0\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(2000):
                connection.sendall(b"Trailer: ".ljust(2**15, b"x") + b"\r\n")


@pytest.mark.parametrize("piece", [7, 10_000], ids=["in pieces", "at once"])
def test_an_offer_to_upgrade_is_declined_and_the_connection_goes_on(engine, piece):
    offer = (
        b"Connection: Upgrade, HTTP2-Settings%b\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\n"
    )
    body = b'{"prompt": "a"}'
    sized = CHUNKED.replace(b"Transfer-Encoding: chunked", b"Content-Length: %d" % len(body))
    requests = sized + offer % b"" + body
    requests += CHUNKED + offer % b", close" + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with engine.connect() as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(requests), piece):
            connection.sendall(requests[start : start + piece])
            time.sleep(0.001)
        assert (
            re.findall(rb'HTTP/1.1 \d+|"count":\d', replies.read())
            == [b"HTTP/1.1 200", b'"count":1'] * 2
        )


def test_any_json_type_passes_and_a_compressed_body_is_refused_as_such(engine):
    kind = {"Content-Type": "Application/vnd.api+JSON; charset=UTF-8"}
    assert engine.post("/tokenize", content='{"prompt": ""}', headers=kind).status_code == 200
    reply = engine.post(
        "/tokenize", content=b"\x1f\x8b", headers=JSON | {"Content-Encoding": "gzip"}
    )
    assert "uncompressed" in refusal(reply, 415)["message"]


def test_only_a_gateways_header_names_the_tenant(start_engine):
    assert_only_the_header_names_the_tenant(Caller(start_engine(tenant_header="X-Tenant")))
