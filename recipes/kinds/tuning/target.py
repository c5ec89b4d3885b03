"""The target of `tune` and `capacity`: the engine whose defaults and flags are meant."""

from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.options import EngineOptions, Target
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.vllm_memory import vllm_defaults
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.step.work import StepWork
from engine_bridge.vllm_plugin.stock import ALWAYS_FIXED

# The keys that vLLM's own flags can set. Any other needs the plug-in.
STOCK_KEYS = ("chunk", "max_num_seqs", "overlap", "prefix_caching")
_OUR_OPTIONS = ("lockstep", "scheduler_cls", "cache_groups")
_PROMPT = StepWork(0, 0, 1, 1024, 1024**2 / 2)
_SLOWEST_GPU_MS = 250  # for that prompt. A CPU takes longer, even for a small model


def choose_target(options: EngineOptions, policy: Policy) -> Target:
    """The target for a simulated engine: vLLM on a named GPU, unless a setting is ours alone."""
    asked = options.target or ("vllm" if options.vllm_estimate_flag else None)
    ours = [name for name in _OUR_OPTIONS if name in options.model_fields_set]
    if "admission" in policy.model_fields_set and policy.admission != "estimate":
        if asked == "vllm":
            raise BadInput(f"admission is fixed at estimate: {ALWAYS_FIXED['admission']}")
        ours.append("admission")
    if ours and asked == "vllm":
        raise BadInput(f"{ours[0]} does not apply with --target vllm")
    return asked or ("vllm" if _card(options) and not ours else "stepdeck")


def target_defaults(target: Target, options: EngineOptions) -> Policy:
    """The policy that the target would start with on the simulated device."""
    card = _card(options)
    if target == "vllm":
        return vllm_defaults(card)
    if is_gpu(options.simulate):
        return Policy()  # the estimate finds those that fit its memory
    on_gpu = card or load_cost(options.simulate or "").step_ms(_PROMPT) < _SLOWEST_GPU_MS
    return Policy.parse(GPU_DEFAULTS) if on_gpu else Policy()


def _card(options: EngineOptions) -> str | None:
    """The GPU that is estimated, or that a bundled cost model is named after."""
    name = options.simulate or ""
    card = name.lower().partition("-")[0]
    return card if card in GPUS and not Path(name).is_file() else None


def plug_in_keys(policy: Policy) -> list[str]:
    """The keys of the policy that stock vLLM has no flag for."""
    changed = policy.changes_from(Policy(admission=policy.admission))
    keys = [key for key in changed if key not in STOCK_KEYS]
    # vLLM refuses a token budget that is below its batch slots.
    return ["chunk", *keys] if policy.chunk < policy.max_num_seqs else keys
