"""The makers' vLLM on a stand-in worker, started as `stepdeck serve --vllm` starts it."""

from contextlib import contextmanager

import pytest

from tests.conftest import launcher
from tests.engine_bridge.calls import Caller
from tests.vllm.environment import VARIABLES, VLLM_ENV


@pytest.fixture(scope="session", autouse=True)
def stand_in():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        yield


@contextmanager
def running_vllm(flags="", pool_tokens=2**18, cost=None, slowed=1, **settings):
    """`cost` names a cost model. `settings` are engine flags, policy keys and server options."""
    with launcher() as launch:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STAND_IN_MS", "2,0.02,0.01")
            if cost:
                patch.setenv("STAND_IN_COST", cost)
                patch.setenv("STAND_IN_SLOWED", str(slowed))
            patch.setenv("STAND_IN_POOL_TOKENS", str(pool_tokens))
            patch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
            engine = launch(vllm=str(VLLM_ENV), vllm_args=f"--enforce-eager {flags}", **settings)
        yield Caller(engine.url, api_key=settings.get("api_key"))


@pytest.fixture(scope="session")
def start_vllm():
    return running_vllm
