"""The command that starts a server under an advised policy."""

import shlex
from collections.abc import Sequence

from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, policy_variables, spell
from engine_bridge.vllm_launcher.command import engine_flags
from engine_bridge.vllm_plugin import MIDDLEWARE, SCHEDULER
from recipes.kinds.tuning.target import plug_in_keys
from recipes.results.tuning import UNKNOWN_MODEL, Launch

# These belong to the simulation, or to how many servers are started and by what.
_NOT_OF_A_SERVER = {"simulate", "target", "tensor_parallel_size", "model", "vllm", "vllm_args"}


def vllm_launch(
    options: EngineOptions,
    policy: Policy,
    budget: int,
    setup: Sequence[str] = (),
    *,
    exact_chunk: bool = False,
) -> Launch:
    """`vllm serve`, with the plug-in only if the policy needs it. `setup` has an estimate's
    own flags.

    vLLM's token budget counts decodes too. With `exact_chunk` it stays at `budget`, and the plug-in
    limits the prompt tokens alone.
    """
    keys = plug_in_keys(policy)
    if keys or exact_chunk:
        budget = max(budget, policy.chunk, policy.max_num_seqs)
        keys = list(dict.fromkeys([*(["chunk"] if policy.chunk < budget else []), *keys]))
    else:
        budget = policy.chunk
    sizes = {"max_chunk": budget, "max_seats": policy.max_num_seqs}
    switches = Policy(overlap=policy.overlap, prefix_caching=policy.prefix_caching)
    stated = options.merged(sizes | ({"max_model_len": None} if "--max-model-len" in setup else {}))
    words = ["vllm", "serve", _model(options), *setup, *engine_flags(stated, switches)]
    if keys:  # without an API key the plug-in starts only on loopback
        words += ["--host", "127.0.0.1", "--scheduler-cls", SCHEDULER, "--middleware", MIDDLEWARE]
        words += ["--api-server-count", "1"] if options.replicas > 1 else []
    variables = policy_variables({key: getattr(policy, key) for key in keys})
    return Launch(shlex.join([*words, *options.vllm_args]), variables)


def stepdeck_launch(options: EngineOptions, policy: Policy) -> Launch:
    """`stepdeck serve`. It states each key whose default depends on the device."""
    stated = {"chunk", "max_num_seqs", "admission", "overlap", *policy.changes_from(Policy())}
    values = options.model_dump(mode="json", exclude_unset=True, exclude=_NOT_OF_A_SERVER)
    words = ["stepdeck", "serve", "--model", _model(options)]
    for key, value in (values | policy.model_dump(include=stated)).items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}", spell(value)]
    return Launch(shlex.join(words), {})


def _model(options: EngineOptions) -> str:
    if options.simulate and not is_gpu(options.simulate):
        return UNKNOWN_MODEL
    # A recording names its model, and that name must not be read as a flag.
    return f"./{options.model}" if options.model.startswith("-") else options.model
