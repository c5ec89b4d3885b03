import socket

import pytest

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.http import base_url
from engine_bridge.protocol.errors import BadInput, Unavailable
from tests.engine_bridge.calls import Caller, free_port, refusal


@pytest.mark.parametrize(
    "typed", ["localhost:8470", " http://LOCALHOST:8470/", "localhost:8470/v1/"]
)
def test_a_url_may_be_typed_as_people_do(typed):
    assert base_url(typed) == "http://localhost:8470"


@pytest.mark.parametrize("typed", ["", "ftp://a", "a:port", "a:70000", "me:hush@a", "a/?key=hush"])
def test_a_bad_url_is_refused_without_repeating_a_secret(typed):
    with pytest.raises(BadInput, match="URL") as raised:
        base_url(typed)
    assert "hush" not in str(raised.value)


def test_no_engine_and_a_mute_one_are_unavailable():
    with pytest.raises(Unavailable, match="start one with `stepdeck serve`"):
        EngineClient(f"127.0.0.1:{free_port()}").status()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        client = EngineClient(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.05)
        with pytest.raises(Unavailable, match="did not answer /status in time"):
            client.status()


def test_a_reset_refuses_the_parameters_that_only_vllms_own_route_takes(start_engine):
    engine = Caller(start_engine())
    error = refusal(engine.post("/reset_prefix_cache?reset_external=true"), 422)
    assert error["param"] == "reset_external"
    assert engine.post("/reset_prefix_cache?reset_external=false").json() == {"success": True}


def test_a_users_modules_do_not_shadow_ours(start_engine, tmp_path, monkeypatch):
    for name in ("engine_bridge", "storage", "msgspec"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    url = start_engine()
    assert EngineClient(url).status().idle
    with pytest.raises(NotStepdeck):
        EngineClient(f"{url}/elsewhere").status()


def test_what_keeps_an_engine_from_starting_is_the_error(start_engine):
    with pytest.raises(BadInput, match="rtx5090-qwen35"):
        start_engine(simulate="rtx5090-qwen36")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(BadInput, match="already in use; choose another"),
    ):
        start_engine(port=taken.getsockname()[1])
