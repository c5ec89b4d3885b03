"""A stand-in for another server: it answers what the test puts in `pages`."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def metrics_server(pages, key=None):
    """Gives its URL. A page is its text, or a status code."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path, 404)
            if key and self.headers["Authorization"] != f"Bearer {key}":
                page = 401
            self.send_response(page if isinstance(page, int) else 200)
            self.end_headers()
            self.wfile.write(str(page).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
