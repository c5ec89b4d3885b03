"""A load balancer that gives each connection to the next server, as a Kubernetes service does."""

import itertools
import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


@contextmanager
def balancer(urls):
    """Gives its URL. The test may change `urls` meanwhile."""
    turns = itertools.count()

    class Handler(BaseRequestHandler):
        def handle(self):
            address = urlsplit(urls[next(turns) % len(urls)])
            with (
                suppress(OSError),
                socket.create_connection((address.hostname, address.port)) as to,
            ):
                other = {self.request: to, to: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                    other[ready].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
