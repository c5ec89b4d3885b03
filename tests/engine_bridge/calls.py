"""A user's calls to a running engine."""

import json
import socket
import time

import httpx
import psutil

from engine_bridge.client import EngineClient

DEADLINE_S = 60
FOR_EVER = 100_000  # output tokens


def eventually(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def engine_cores(engine):
    """In the order of their replicas."""
    return sorted(psutil.Process(engine.pid).children(), key=lambda p: (p.create_time(), p.pid))


def stream_events(text):
    """The events of a whole stream, which must end as OpenAI's do."""
    *events, done = [block.removeprefix("data: ") for block in text.strip().split("\n\n")]
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def refusal(response, status):
    """The error of a reply that must have that status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


class Caller:
    def __init__(self, url, **keys):
        self.url = url
        self.client = EngineClient(url, **keys)
        self.http = httpx.Client(
            base_url=url,
            timeout=DEADLINE_S,
            verify=False,
            trust_env=False,
            headers=self.client.keys.headers(),
        )
        self.get, self.post, self.status = self.http.get, self.http.post, self.client.status

    def complete(self, prompt=(1, 2, 3), **body):
        return self.post("/v1/completions", json={"prompt": prompt, "max_tokens": 4} | body)

    def tokens(self, prompt, **body):
        reply = self.complete(prompt, return_token_ids=True, temperature=0, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def connect(self):
        address = httpx.URL(self.url)
        return socket.create_connection((address.host, address.port), DEADLINE_S)

    def send(self, path, body, name="open", connection=None):
        """A request on a socket of its own, which nothing reads until `finish`."""
        content = json.dumps(body).encode()
        connection = connection or self.connect()
        head = (
            f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"X-Request-Id: {name}\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        connection.sendall(head.encode() + content)
        return connection

    def open(self, name="open", prompt=(1, 2, 3), connection=None, **body):
        body = {"prompt": prompt, "max_tokens": FOR_EVER, "stream": True} | body
        return self.send("/v1/completions", body, name, connection)

    def until(self, **fields):
        """The status, once it has these values."""

        def matching():
            status = self.status()
            return all(getattr(status, key) == value for key, value in fields.items()) and status

        return eventually(matching)

    def events(self, kind=None, after=0):
        events = []
        while page := self.client.telemetry(after).events:
            events, after = events + page, page[-1].seq
        return [event for event in events if kind is None or isinstance(event, kind)]

    def endings(self, after=0):
        return [event for event in self.events(after=after) if getattr(event, "phase", "") == "end"]


def finish(connection):
    """The status and body of the reply on a socket from `send`."""
    with connection, connection.makefile("rb") as reply:
        head, _, body = reply.read().partition(b"\r\n\r\n")
    if b"transfer-encoding: chunked" in head:
        body = b"".join(body.split(b"\r\n")[1::2])
    return int(head.split()[1]), body.decode()
