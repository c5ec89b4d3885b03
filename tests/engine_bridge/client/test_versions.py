"""A real engine behind a proxy that rewrites its replies into those of another version."""

import json
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from console.cli import main
from engine_bridge.client.engine import EngineClient, OtherVersion
from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.following import follow
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Capabilities
from recipes.monitor.state import State
from recipes.monitor.updates import Begin, Page
from storage.capture.recorder import Recorder
from storage.history import History
from tests.console.app.conftest import console, db  # noqa: F401
from tests.engine_bridge.calls import Caller

RECIPE = """
name = "r"
repeats = 1
arms.small.chunk = 64
cells = [{ kind = "closed", count = 2, prompt_tokens = 8, output_tokens = 2 }]
"""


class Proxy(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = body.replace(b',"new_key":"new"', b"")
        headers = {key: value for key, value in self.headers.items() if "length" not in key.lower()}
        reply = self.server.engine.http.request(
            self.command, self.path, content=body, headers=headers
        )
        text = reply.content
        if not self.path.startswith("/v1/"):
            text = json.dumps(json.loads(text, object_hook=self.server.rewrite)).encode()
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers["content-type"])
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def engine(start_module_engine, fast_cost):
    engine = Caller(start_module_engine(simulate=fast_cost))
    engine.complete()
    return engine


@pytest.fixture
def rewritten(engine):
    """Takes a function of each JSON object in a reply, and gives a client."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()

        def client(rewrite):
            proxy.engine, proxy.rewrite = engine, rewrite
            return EngineClient(f"127.0.0.1:{proxy.server_port}")

        yield client
        proxy.shutdown()


def with_new_keys(found):
    return found and found | {"new_key": "new"}


def with_new_values(found):
    newer = {"engine": "new", "step_time": "new", "outcome": "new", "admission": "new"}
    found = found | {key: value for key, value in newer.items() if found.get(key)}
    if found.get("phase") == "admission":
        found["phase"] = "new"
    if found.get("type") == "step" and found["step"] == 1:
        return {"type": "new", "seq": found["seq"], "time": found["time"]}
    return with_new_keys(found)


def without(key, **changed):
    return lambda found: {k: changed.get(k, value) for k, value in found.items() if k != key}


def test_a_newer_engine_is_recorded_and_watched_with_no_gap(engine, rewritten, tmp_path):
    client, path = rewritten(with_new_values), tmp_path / "history.db"
    with (
        History(path) as history,
        Recorder(history, UrlFleet([client.url]), client.keys) as recorder,
    ):
        recorder.flush()
    steps = sum(hasattr(event, "decode_reqs") for event in engine.events())
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("SELECT count(*) FROM steps").fetchone() == (steps - 1,)
        assert file.execute("SELECT * FROM gaps").fetchall() == []
        assert file.execute("SELECT DISTINCT outcome FROM requests").fetchall() == [("unknown",)]
    for command in ("show", "clients", "stalls"):
        assert exit_code(command, 1, "--db", path) == 0
    page, state = follow(client).poll(5000), State()
    state.apply(Begin(page.boot, 0.0))
    state.apply(Page(page.events, page.missed))
    assert (page.missed, state.steps, state.requests.live) == (0, steps - 1, {})


def test_a_recipe_runs_on_an_engine_with_keys_that_we_do_not_know(rewritten, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(RECIPE)
    url, path = rewritten(with_new_keys).url, tmp_path / "history.db"
    assert exit_code("run", recipe, "--url", url, "--db", path) == 0
    with closing(sqlite3.connect(path)) as file:
        assert file.execute("SELECT DISTINCT problems FROM trials").fetchall() == [("[]",)]


async def test_the_console_shows_and_switches_a_newer_engine(engine, rewritten, console):  # noqa: F811
    async with console(rewritten(with_new_keys).url) as operator:
        await operator.press("4", then="chunk +1,?024")
        await operator.press("home", "enter", "ctrl+u", *"256", "enter", "a", then="Applied")
    assert engine.status().policy["chunk"] == 256
    async with console(rewritten(with_new_values).url) as operator:
        await operator.press("2", then="unknown")
        await operator.press("4", then="admission +new")


def test_a_policy_value_that_we_do_not_know_is_not_overwritten(rewritten):
    status = rewritten(with_new_values).status()
    assert Policy.reported(status.policy).chunk == status.policy["chunk"]
    with pytest.raises(BadInput, match=r"admission=new.*upgrade this stepdeck"):
        status.check(Policy())


def test_what_another_version_cannot_do_names_the_side_to_upgrade(rewritten):
    with pytest.raises(BadInput, match="has no step_ms; upgrade the engine"):
        rewritten(without("step_ms")).set_policy({"step_ms": -1})
    with pytest.raises(OtherVersion, match=r"decode_tokens.*upgrade the engine's"):
        follow(rewritten(without("decode_tokens"))).poll(5000)
    with pytest.raises(OtherVersion, match=r"vocab_size.*upgrade this stepdeck .* 99\.0"):
        follow(rewritten(without("vocab_size", version="99.0")))


def test_fixed_keys_are_those_with_a_cause(engine):
    assert Capabilities(why_fixed={"chunk": "cause"}).fixed_keys == ["chunk"]
    assert engine.get("/status").json()["capabilities"]["fixed_keys"] == []


def exit_code(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code or 0
