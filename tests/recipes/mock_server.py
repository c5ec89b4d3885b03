"""An OpenAI-style server on loopback, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(text=None, finish=None, **more):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    return b"data: " + json.dumps({"choices": choices} | more).encode() + b"\n\n"


def tokens(body):
    """As many as were asked for."""
    return [event("a")] * (body["max_tokens"] - 1) + [event("a", "length"), DONE]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(
            json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        )

    def _answer(self, body):
        self.server.received.append((self.path, body))
        route = self.server.routes.get(self.path, lambda _: (404, {"detail": "Not Found"}))
        reply = route(body)
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        whole = isinstance(content, dict | str)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if whole else "text/event-stream")
            self.end_headers()
            if whole:
                content = [(content if isinstance(content, str) else json.dumps(content)).encode()]
            for part in content:
                self.wfile.write(part)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 2048

    def __init__(self, routes, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.routes = routes
        self.received = []

    def bodies(self, path="/v1/completions"):
        return [body for asked, body in self.received if asked == path and body is not None]


@contextmanager
def mock_server(complete=tokens, tls=None, **routes):
    """A route takes the request's body and gives chunks, a dict, text, or one with its status."""
    paths = {f"/{name.replace('__', '/')}": route for name, route in routes.items()}
    with MockServer({"/v1/completions": complete} | paths, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
