"""What a settings file may set when it was only found in the working folder.

Such a file may have come with a download, so it cannot act for the user.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions, is_loopback

CHOSEN_FILE_VARIABLE = "STEPDECK_CONFIG"

# A setting that is not listed, a new one too, needs a file that the user chose.
_HARMLESS = {
    *Policy.model_fields,
    *("model", "served_model_name", "device", "dtype", "quantize", "kernels", "threads"),
    *("simulate", "max_model_len", "kv_cache_memory_bytes", "kv_tokens", "cache_groups"),
    *("target", "tensor_parallel_size", "kv_cache_dtype"),
    *("max_chunk", "max_seats", "draft_tokens", "replicas", "lockstep", "share_timings"),
    *("port", "live_switch", "max_queue", "max_queued_tokens", "max_body_bytes"),
    *("client_timeout", "step_timeout", "shutdown_timeout", "slo"),
}


def check_found_file(
    path: Path, values: Mapping[str, Any], engine: EngineOptions, server: ServerOptions
) -> None:
    """Raise BadInput for a setting that could run code, write or drop data, open the server,
    or send keys elsewhere. `engine` and `server` are the options in force."""
    refused = [key for key, value in values.items() if not _is_harmless(key, value, engine, server)]
    if refused:
        raise BadInput(
            f"{path} was only found in this folder, so it may not set {', '.join(refused)}; "
            f"if you trust it, choose it with `export {CHOSEN_FILE_VARIABLE}=$PWD/{path.name}`"
        )


def _is_harmless(key: str, value: Any, engine: EngineOptions, server: ServerOptions) -> bool:
    if key in ("api_key", "admin_key", "host"):  # the file's author knows its keys
        return is_loopback(server.host)
    if engine.vllm and key in ("model", "served_model_name"):
        # vLLM would read the name as a flag, or may have been told to run the model's code.
        runs_code = any(word.startswith(("--trust", "--config")) for word in engine.vllm_args)
        return not (runs_code or str(value).startswith("-"))
    if key == "url" and isinstance(value, list):
        return all(_is_harmless(key, each, engine, server) for each in value)
    if key == "url" and isinstance(value, str):
        with suppress(ValueError):
            parts = urlsplit(value if "://" in value else f"//{value}")
            return is_loopback(parts.hostname or "") and not re.search(r"[@,\s]", value)
    return key in _HARMLESS
