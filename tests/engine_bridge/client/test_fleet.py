"""Finding servers by URL and by DNS name, and telling a balancer from a server."""

import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from ssl import PROTOCOL_TLS_SERVER, SSLContext

import pytest

from engine_bridge.client.balancers import SeveralServers
from engine_bridge.client.dns import DnsFleet
from engine_bridge.client.engine import EngineClient
from engine_bridge.client.fleet import Server, UrlFleet
from engine_bridge.client.following import follow
from engine_bridge.client.http import TlsFailure
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Unavailable
from tests.engine_bridge.client.balancer import balancer
from tests.engine_bridge.client.metrics_server import metrics_server

NAME = "llama.test"


@pytest.fixture
def addresses(monkeypatch):
    """What NAME resolves to."""
    found, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        if host != NAME:
            return resolve(host, *rest, **options)
        if not found:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [each for address in found for each in resolve(address, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return found


@pytest.fixture(scope="module")
def engines(start_module_engine):
    return [start_module_engine() for _ in range(2)]


def names(fleet):
    return [server.name for server in fleet.servers()]


def test_two_urls_under_one_name_are_refused():
    assert names(UrlFleet(["b:1", "http://a:1/v1", "a:1"])) == ["a:1", "b:1"]
    with pytest.raises(BadInput, match="would both be the server gateway:80"):
        UrlFleet(["gateway/a", "gateway/b"])


def test_a_name_gives_its_addresses_as_they_come_and_go(addresses):
    fleet = DnsFleet([f"{NAME}:8000"], Keys())
    with pytest.raises(Unavailable, match=f"cannot find the addresses of {NAME}"):
        fleet.servers()
    addresses += ["127.0.0.3", "127.0.0.2", "127.0.0.3"]
    assert names(fleet) == ["127.0.0.2:8000", "127.0.0.3:8000"]
    addresses[:] = ["::1"]
    assert fleet.servers() == [Server("http://[::1]:8000", hostname=NAME)]
    with pytest.raises(BadInput, match="needs HOST:PORT"):
        DnsFleet([NAME], Keys())


def test_a_server_with_an_address_of_each_family_counts_once(addresses, engines):
    port = engines[0].rpartition(":")[2]
    addresses += ["127.0.0.1", "::ffff:127.0.0.1"]
    assert names(DnsFleet([f"{NAME}:{port}"], Keys())) == [f"127.0.0.1:{port}"]
    addresses[0] = "127.0.0.2"
    assert len(names(DnsFleet([f"{NAME}:{port}"], Keys()))) == 2


def test_a_certificate_is_checked_against_the_dns_name(addresses, tmp_path, monkeypatch):
    class Metrics(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(b"vllm:num_requests_running 3\n")

    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key "
    command += f"-out cert -subj /CN={NAME} -addext subjectAltName=DNS:{NAME}"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    context = SSLContext(PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    addresses.append("127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Metrics) as http:
        http.socket = context.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        [server] = DnsFleet([f"https://{NAME}:{http.server_port}"], Keys()).servers()
        assert follow(server.client(Keys())).poll(1).events[0].running == 3
        with pytest.raises(TlsFailure, match="mismatch"):
            follow(server._replace(hostname="other.test").client(Keys()))
        http.shutdown()


def test_a_balancer_of_connections_is_refused_with_the_remedy(engines):
    with balancer(engines) as url, pytest.raises(SeveralServers, match=r"--dns .* --pods"):
        follow(EngineClient(url))


def test_a_balancer_of_connections_is_noticed_on_plain_metrics():
    with (
        metrics_server({"/metrics": "vllm:generation_tokens_total 5"}) as one,
        metrics_server({"/metrics": "vllm:generation_tokens_total 900"}) as other,
        balancer([one, other]) as url,
        pytest.raises(SeveralServers),
    ):
        follow(EngineClient(url))


def test_a_new_boot_is_a_restart_but_one_that_returns_is_a_balancer(engines):
    with balancer(behind := engines[:1]) as url, EngineClient(url) as client:

        def turn_to(*urls):
            client.status(reconnect=True)
            behind[:] = urls

        follower = follow(client)
        first = follower.boot.boot_id
        turn_to(engines[1])
        assert follower.poll(10).boot.boot_id != first
        turn_to(engines[0])
        with pytest.raises(SeveralServers):
            follower.poll(10)
        turn_to(*engines)
        for _ in range(3):
            with pytest.raises(SeveralServers):
                follower.poll(10)
