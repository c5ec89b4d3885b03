"""The command and environment that start a vLLM with the plug-in, which installs nothing."""

import importlib.util
import os
import re
import shutil
from importlib.metadata import entry_points
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.scheduling.pacing.registry import ENTRY_POINT_GROUP
from engine_bridge.vllm_plugin import MIDDLEWARE, ONE_API_SERVER, SCHEDULER
from engine_bridge.vllm_plugin.stock import ALWAYS_FIXED

_FLAG_OF = {
    "served_model_name": "--served-model-name",
    "dtype": "--dtype",
    "max_model_len": "--max-model-len",
    "kv_cache_memory_bytes": "--kv-cache-memory-bytes",
    "max_chunk": "--max-num-batched-tokens",
    "max_seats": "--max-num-seqs",
    "replicas": "--data-parallel-size",
}
_SWITCH_OF = {"overlap": "async-scheduling", "prefix_caching": "enable-prefix-caching"}
# stepdeck must know these, so it takes them as its own flags.
_OURS = ("--model", "--host", "--port", "--api-key")
_OUR_EDGE_ONLY = (
    *("max_queue", "max_queued_tokens", "max_body_bytes"),
    *("client_timeout", "step_timeout", "link_port"),
)


def executable(vllm: str) -> Path:
    """`vllm` is a path, a name on PATH, or the folder of an environment."""
    path = Path(vllm).expanduser()
    named = path / "bin" / "vllm" if path.is_dir() else path.absolute() if "/" in vllm else vllm
    if not (found := shutil.which(named)):
        raise BadInput(f"--vllm {vllm} is no executable; name the `vllm` of vLLM's environment")
    return Path(found).absolute()


def command(options: EngineOptions, policy: Policy, server: ServerOptions, port: int) -> list[str]:
    """The user's own flags come last, so that they win."""
    given = {word.partition("=")[0].replace("_", "-") for word in options.vllm_args}
    if clash := given.intersection(_OURS):
        raise BadInput(f"give {min(clash)} to stepdeck, before `--`, and it is passed on to vLLM")
    if "--scheduler-cls" in given:
        raise BadInput("the plug-in is vLLM's --scheduler-cls, so no other can be given")
    if ours := server.model_fields_set.intersection(_OUR_EDGE_ONLY):
        raise BadInput(f"{min(ours)} does not apply with vllm; give vLLM's own flag after --")
    if "admission" in policy.model_fields_set and policy.admission != "estimate":
        raise BadInput(f"admission is fixed at estimate: {ALWAYS_FIXED['admission']}")
    if re.search(r"(--api[-_]server[-_]count|-asc)[ =](?!1\b)", " ".join(options.vllm_args)):
        raise BadInput(ONE_API_SERVER)
    words = [str(executable(options.vllm or "")), "serve", options.model]
    words += ["--host", server.host, "--port", str(port)]
    words += ["--scheduler-cls", SCHEDULER, "--middleware", MIDDLEWARE]
    words += ["--api-server-count", "1"]  # data parallelism would start one for each rank
    for key in options.model_fields_set.intersection(_FLAG_OF):
        words += [_FLAG_OF[key], str(options.model_dump(mode="json")[key])]
    for key in policy.model_fields_set.intersection(_SWITCH_OF):
        words.append(f"--{'' if getattr(policy, key) else 'no-'}{_SWITCH_OF[key]}")
    return [*words, *options.vllm_args]


def environment(folder: Path, policy: Policy, server: ServerOptions) -> dict[str, str]:
    """Ours, with the settings that the middleware reads, and `folder` filled and on the path."""
    _link_packages(folder)
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("STEPDECK_")
    }
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, (str(folder), os.environ.get("PYTHONPATH")))
    )
    settings = {key: spell(getattr(policy, key)) for key in policy.model_fields_set}
    settings |= {
        key: str(getattr(server, key)) for key in ("allow_open", "allow_hosts", "live_switch")
    }
    if server.admin_key:
        settings["admin_key"] = server.admin_key.get_secret_value()
    if server.api_key:
        variables["VLLM_API_KEY"] = server.api_key.get_secret_value()
    return variables | {f"STEPDECK_{key.upper()}": value for key, value in settings.items()}


def _link_packages(folder: Path) -> None:
    """engine_bridge and the installed pacing rules, and none of our other packages, which could
    shadow vLLM's own versions."""
    rules = entry_points(group=ENTRY_POINT_GROUP)
    for name in {"engine_bridge", *(rule.module.partition(".")[0] for rule in rules)}:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            source = Path(spec.origin)
            source = source.parent if spec.submodule_search_locations else source
            (folder / source.name).symlink_to(source.absolute())
    (metadata := folder / "stepdeck_rules-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: stepdeck-rules\nVersion: 0\n", encoding="utf-8")
    listed = "".join(f"{rule.name} = {rule.value}\n" for rule in rules)
    (metadata / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\n{listed}", encoding="utf-8")
