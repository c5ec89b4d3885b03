"""What this install can do: the checks behind `stepdeck doctor`. None downloads anything."""

import platform
import shutil
from typing import Literal

from msgspec import Struct

from engine_bridge.checkpoint.config import read_shape, shape_of
from engine_bridge.checkpoint.eos import read_eos_tokens
from engine_bridge.checkpoint.locate import files_to_fetch, locate_offline
from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.shards import find_tensors
from engine_bridge.protocol.errors import StepdeckError
from engine_bridge.protocol.options import EngineOptions, precision_text
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.sizing.budget import plan_memory
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.sizing.host import free_memory, usable_cores
from engine_bridge.sizing.placement import Placement
from engine_bridge.sizing.probe import NoTorch, ProbeResult, probe
from engine_bridge.support.display import byte_size
from engine_bridge.support.version import VERSION

# Lets the kernels be checked before any model is at hand.
_STAND_IN = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class InstallCheck(Struct):
    name: str
    state: Literal["ok", "warn", "fail"]
    detail: str


class Diagnosis(Struct):
    """`device`, `dtype` and `kernels` are what an engine would report, or None if none starts."""

    checks: list[InstallCheck]
    device: str | None = None
    dtype: str | None = None
    kernels: str | None = None


def diagnose(options: EngineOptions, policy: Policy) -> Diagnosis:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    host = f"{usable_cores()} usable cores, {byte_size(free_memory())} of memory free"
    model, shape = _model(options.model)
    checks = [
        InstallCheck("stepdeck", "ok", f"{VERSION}, {system}"),
        InstallCheck("cpu", "ok", host),
    ]
    try:
        probed = probe(shape or shape_of(_STAND_IN), options)
    except NoTorch:
        detail = (
            "not installed, so all works but stepdeck's own engine; `pip install torch` adds it"
        )
        return Diagnosis([*checks, InstallCheck("torch", "warn", detail)])
    except StepdeckError as error:
        return Diagnosis([*checks, InstallCheck("torch", "fail", str(error)), model])
    checks += [InstallCheck("torch", "ok", probed.torch), _gpus(probed), _kernels(probed), model]
    if (placement := probed.placement) is None:
        return Diagnosis(checks)
    if shape:
        checks.append(_memory(shape, placement, options, policy))
    return Diagnosis(checks, placement.device, placement.dtype, placement.kernels)


def _model(model: str) -> tuple[InstallCheck, ModelShape | None]:
    try:
        folder = locate_offline(model, weights=True)
        if folder is None:
            return InstallCheck("model", "warn", f"{model} is not here; a start downloads it"), None
        shape = read_shape(folder)
        read_eos_tokens(folder)
        find_tensors(folder, shape)
        lacking = files_to_fetch(model, folder)
    except StepdeckError as error:
        return InstallCheck("model", "fail", str(error)), None
    detail = f"{model}: {shape.family}, {len(shape.layers)} layers, context {shape.max_positions}"
    if lacking:
        detail += f"; a start needs the hub, to ask for {' and '.join(lacking)}"
    return InstallCheck("model", "warn" if lacking else "ok", detail), shape


def _gpus(probed: ProbeResult) -> InstallCheck:
    if probed.gpus:
        listed = ", ".join(f"{gpu.name} ({byte_size(gpu.memory_bytes)})" for gpu in probed.gpus)
        return InstallCheck("gpu", "ok", f"{listed}; CUDA {probed.cuda}")
    if not shutil.which("nvidia-smi"):
        return InstallCheck("gpu", "ok", "none")
    if probed.cuda:
        detail = f"torch sees none; check that the driver runs CUDA {probed.cuda}"
    else:
        detail = "there is an NVIDIA driver, but this torch has no CUDA; install a CUDA build"
    return InstallCheck("gpu", "warn", detail)


def _kernels(probed: ProbeResult) -> InstallCheck:
    if (placement := probed.placement) is None:
        return InstallCheck("kernels", "fail", probed.refusal)
    variant = f" ({probed.instructions})" if probed.instructions else ""
    precision = precision_text(placement.dtype, placement.quantize)
    detail = f"{placement.kernels}{variant} in {precision} on {placement.device}"
    state: Literal["ok", "warn"] = "warn" if placement.kernels == "reference" else "ok"
    return InstallCheck("kernels", state, "; ".join([detail, *placement.notices]))


def _memory(
    shape: ModelShape, placement: Placement, options: EngineOptions, policy: Policy
) -> InstallCheck:
    try:
        plan = plan_memory(shape, placement, options, policy)
    except StepdeckError as error:
        return InstallCheck("memory", "fail", str(error))
    start = policy.over(plan.defaults).model_dump(include=set(GPU_DEFAULTS))
    detail = (
        f"weights {byte_size(plan.weights_bytes)}, workspace {byte_size(plan.workspace_bytes)}, "
        f"KV pool {byte_size(plan.pool_bytes)}; starts with {spell_assignments(start)}"
    )
    return InstallCheck(
        "memory", "warn" if plan.notices else "ok", "; ".join([detail, *plan.notices])
    )
