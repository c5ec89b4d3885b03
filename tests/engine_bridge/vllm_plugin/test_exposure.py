"""A vLLM that is started by hand, as in Docker. No vLLM is needed."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from engine_bridge.vllm_plugin.middleware import VllmMiddleware


@pytest.mark.parametrize("admin_key", ["", "for-operators"])
async def test_it_does_not_start_on_all_interfaces_with_no_api_key(admin_key, monkeypatch):
    monkeypatch.setenv("STEPDECK_ADMIN_KEY", admin_key)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    app, sent = Mock(), AsyncMock()
    app.state.args = SimpleNamespace(uds=None, host=None, port=8000, api_key=None)
    app.state.vllm_config.parallel_config._api_process_count = 1

    async def vllm(scope, receive, send):
        await send({"type": "lifespan.startup.complete"})

    await VllmMiddleware(vllm)({"type": "lifespan", "app": app}, None, sent)
    (message,) = sent.call_args.args
    assert message["type"] == "lifespan.startup.failed" and "STEPDECK_API_KEY" in message["message"]
