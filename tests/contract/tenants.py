"""What both engines do when they are started with `tenant_header="X-Tenant"`."""

from engine_bridge.protocol.events import RequestEvent
from tests.engine_bridge.calls import eventually

_BODY = {"prompt": [2000] * 8, "max_tokens": 2, "user": "gold"}


def assert_only_the_header_names_the_tenant(engine):
    def send(headers, **body):
        return engine.post("/v1/completions", json=_BODY | body, headers=headers)

    def users():
        return [event.user for event in engine.events(RequestEvent, start) if event.phase == "end"]

    start = engine.status().last_seq
    assert send({"X-Tenant": "équipe".encode()}, priority=1).status_code == 200
    assert send({}).status_code == 200
    eventually(lambda: len(users()) == 2)
    assert users() == ["équipe", None]
    for stream in (False, True):
        urgent = send({"X-Tenant": "free"}, priority=-1, stream=stream)
        assert urgent.status_code == 400 and "--tenant-header" in urgent.text
    twice = send([("X-Tenant", "gold"), ("X-Tenant", "free")])
    assert twice.status_code == 400 and "given twice" in twice.text
