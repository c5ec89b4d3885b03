"""The checks of a start, with no model and no device. `stepdeck doctor --vllm` runs this module in
vLLM's Python, and reads the last line that it prints."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from engine_bridge.vllm_plugin import seams

# vLLM makes no scheduler without a model's configuration. No weights are read.
_MODEL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


class Checkup(msgspec.Struct):
    version: str
    cannot_record: str | None
    why_unproven: dict[str, str]  # by policy key


def check() -> Checkup:
    found = seams.check(seams.RECORDING, seams.FRONT_END)
    if found.cannot_record:
        return Checkup(found.version, found.cannot_record, {})
    from engine_bridge.vllm_plugin.scheduler import prove_steering

    with TemporaryDirectory(prefix="stepdeck-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL), encoding="utf-8")
        return Checkup(found.version, None, prove_steering(_scheduler_arguments(folder)))


def _scheduler_arguments(model: str) -> dict[str, Any]:
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.v1.structured_output import StructuredOutputManager

    config = VllmConfig(device_config=DeviceConfig(device="cpu"))
    config.model_config = ModelConfig(model=model, skip_tokenizer_init=True, enforce_eager=True)
    config.scheduler_config.async_scheduling = True  # as on a GPU
    return {"vllm_config": config, "structured_output_manager": StructuredOutputManager(config)}


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(check()).decode())
