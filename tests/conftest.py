"""Real engines for tests, as child processes on loopback."""

import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

pytest.register_assert_rewrite("tests.contract")


@contextmanager
def launcher():
    with ExitStack() as stack:

        def launch(**settings):
            def part(model):
                return {key: settings.pop(key) for key in model.model_fields if key in settings}

            if not settings.keys() & {"model", "vllm"}:
                settings["simulate"] = str(settings.get("simulate", "rtx5090-qwen35"))
            options = EngineOptions.parse(part(EngineOptions))
            server = ServerOptions.parse({"port": 0} | part(ServerOptions))
            engine = LocalEngine(options, Policy().merged(settings), server=server, log=print)
            return stack.enter_context(engine)

        yield launch


@pytest.fixture
def launch_engine():
    """Takes engine flags, policy keys and server options, and gives the LocalEngine.

    It is simulated unless `model` is given, and stopped when the test ends.
    """
    with launcher() as launch:
        yield launch


@pytest.fixture
def start_engine(launch_engine):
    """As launch_engine, but gives the URL."""
    return lambda **settings: launch_engine(**settings).url


@pytest.fixture(scope="module")
def start_module_engine():
    """As start_engine, for a fixture that a module's tests share."""
    with launcher() as launch:
        yield lambda **settings: launch(**settings).url


@pytest.fixture(scope="session")
def fast_cost(tmp_path_factory):
    """A cost model whose steps take about a millisecond, for `simulate=`."""
    path = tmp_path_factory.mktemp("cost") / "fast.json"
    path.write_text(
        '{"base_ms": 1, "decode_ms": 0.001, "prefill_base_ms": 0.1, "prefill_token_ms": 0.001,'
        ' "draft_acceptance": 0.7, "draft_share": 0.3}'
    )
    return str(path)


@pytest.fixture(scope="session", autouse=True)
def no_user_files(tmp_path_factory):
    """No test, or process that it starts, may see the user's settings or history."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STEPDECK_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_DATA_HOME", str(home / "data"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        yield


def pytest_configure():
    """Without a GPU, Triton interprets. It must know before its import, which transformers does."""
    if shutil.which("nvidia-smi"):
        import torch

        if torch.cuda.is_available():
            return
    os.environ["TRITON_INTERPRET"] = "1"
