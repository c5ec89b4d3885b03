"""Ways to deploy vLLM: with TLS, a root path and its development routes; as ranks apart."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from engine_bridge.client import EngineClient
from engine_bridge.client.http import NoAnswer, TlsFailure, tls_context
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import StepEvent
from engine_bridge.protocol.policy import Policy
from tests.console.app.conftest import console, db  # noqa: F401
from tests.engine_bridge.calls import Caller, eventually, free_port
from tests.engine_bridge.client.test_versions import RECIPE, exit_code
from tests.vllm.environment import ROOT, VLLM_ENV

KEY = "the-admin-key"
EXPERTS = '{"architectures": ["MixtralForCausalLM"], "num_local_experts": 4}'
# Like most certificates, it does not name the address at which `serve` reaches its own vLLM.
MAKE_CERTIFICATE = (
    "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=DNS:localhost "
    "-keyout key.pem -out cert.pem"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    subprocess.run(MAKE_CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
    (folder / "vllm.yaml").write_text("ssl_certfile: cert.pem\nroot-path: /llm\nheadless: false")
    flags = f"--vllm {VLLM_ENV} --port {port} --admin-key {KEY} --record --db history.db"
    flags += " -- --enforce-eager --config vllm.yaml --ssl-keyf=key.pem"
    words = [sys.executable, "-c", "from console.cli import main; main()", "serve", *flags.split()]
    variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "STAND_IN_MS": "2,0.02,0.01"}
    variables["PYTHONPATH"] += os.pathsep + str(ROOT)
    with subprocess.Popen(
        words, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True
    ) as serve:
        try:
            log = []
            for line in serve.stderr:
                log.append(line)
                if line.startswith("Serving"):
                    break
            assert f"https://127.0.0.1:{port}" in log[-1], "".join(log)
            threading.Thread(target=log.extend, args=[serve.stderr], daemon=True).start()
            yield SimpleNamespace(folder=folder, url=f"https://localhost:{port}", log=log)
        finally:
            serve.send_signal(signal.SIGTERM)
        assert serve.wait(60) == 0


@pytest.fixture
def http(served, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(served.folder / "cert.pem"))
    with httpx.Client(base_url=served.url, verify=tls_context(served.url), trust_env=False) as http:
        yield http


def test_serve_records_over_tls_and_logs_no_line_for_a_step(served, http):
    http.post("/llm/v1/completions", json={"prompt": [1, 2], "max_tokens": 3}).raise_for_status()
    with closing(sqlite3.connect(served.folder / "history.db")) as history:
        eventually(
            lambda: history.execute("SELECT 1 FROM requests WHERE output_tokens = 3").fetchall()
        )
    log = "".join(served.log)
    assert "'enable_logging_iteration_details': True" in log and "Iteration(" not in log


def test_a_recipe_runs_over_tls_and_under_the_root_path(served, http, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(RECIPE)
    flags = "--url", f"{served.url}/llm", "--admin-key", KEY, "--db", tmp_path / "history.db"
    assert exit_code("run", recipe, *flags) == 0
    with closing(sqlite3.connect(tmp_path / "history.db")) as history:
        assert history.execute("SELECT min(completed) FROM trials").fetchone() == (2,)
        assert history.execute("SELECT 1 FROM steps").fetchone()


async def test_the_console_attaches_and_switches_over_tls(served, http, console):  # noqa: F811
    async with console(served.url, admin_key=KEY) as operator:
        await operator.press("4", then="vllm · cpu")
        await operator.press("home", "enter", "ctrl+u", *"256", "enter", "a", then="Applied")
    assert http.get("/llm/status").json()["policy"]["chunk"] == 256


def test_a_wrong_scheme_or_name_says_what_to_change(served, http):
    with pytest.raises(NoAnswer, match=r"is its address https://\?"):
        EngineClient(served.url.replace("https", "http")).status()
    with pytest.raises(TlsFailure, match="by a name that its certificate holds"):
        EngineClient(served.url.replace("localhost", "127.0.0.1")).status()


@pytest.mark.parametrize("root", ["", "/llm"])
def test_vllms_own_reset_takes_its_parameters_behind_our_key(http, root):
    def reset(value, **options):
        return http.post(f"{root}/reset_prefix_cache?reset_running_requests={value}", **options)

    admin = {"Authorization": f"Bearer {KEY}"}
    assert reset("true").status_code == 401
    assert reset("true", headers=admin).json() == {"success": True}
    assert "bool" in reset("perhaps", headers=admin).text  # vLLM's own complaint


def test_coupled_ranks_with_api_servers_of_their_own_record_and_refuse_a_switch(launch_engine):
    flags = f"--enforce-eager --hf-overrides '{EXPERTS}' -dp 2 -dpp {free_port()}"

    def start(rank):
        return launch_engine(vllm=str(VLLM_ENV), vllm_args=f"{flags} --data-parallel-rank {rank}")

    with ThreadPoolExecutor() as pool:
        engines = [Caller(each.url) for each in pool.map(start, (0, 1))]
    for rank, engine in enumerate(engines):
        status = engine.status()
        assert [each.data_parallel_rank for each in status.replicas] == [rank]
        assert set(status.capabilities.fixed_keys) == set(Policy.model_fields)
        assert f"only data-parallel rank {rank} of 2" in " ".join(status.notices)
        with pytest.raises(BadInput, match=r"chunk is fixed .* external or hybrid load balancing"):
            engine.client.set_policy({"chunk": 64})
        engine.complete().raise_for_status()
        eventually(lambda engine=engine: engine.events(StepEvent))
