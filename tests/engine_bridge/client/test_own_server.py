"""A TLS server that stepdeck started is known by its certificate, whatever that names."""

import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from engine_bridge.client.engine import EngineClient, NotStepdeck
from engine_bridge.client.http import TlsFailure, trust_own_server
from engine_bridge.protocol.errors import Unavailable

OPENSSL = "openssl req -x509 -newkey ed25519 -nodes"


def test_only_that_certificate_is_trusted_also_in_a_child_and_once_renewed(tmp_path):
    def issue(name, flags="-CA ca.pem -CAkey ca.pem"):
        command = f"{OPENSSL} -subj /CN={name} -keyout {name}.pem -out {name}.pem {flags}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return str(tmp_path / f"{name}.pem")

    issue("ca", flags="")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(ours := issue("ours"))
    with HTTPServer(("127.0.0.1", 0), NoRoutes) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        trust_own_server(url := f"https://127.0.0.1:{server.server_port}", ours)
        try:
            client = EngineClient(url)
            assert failure(client) is NotStepdeck  # so the handshake passed
            script = f"from engine_bridge.client import *; EngineClient({url!r}).status()"
            child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
            assert "has no /status" in child.stderr
            tls.load_cert_chain(issue("other"))
            assert [failure(client), failure(client)] == [TlsFailure, TlsFailure]
            tls.load_cert_chain(issue("ours"))
            assert [failure(client), failure(client)] == [TlsFailure, NotStepdeck]
        finally:
            trust_own_server(url, None)
        assert failure(EngineClient(url)) is TlsFailure
        server.shutdown()


class NoRoutes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


def failure(client):
    with pytest.raises(Unavailable) as raised:
        client.status()
    return raised.type
