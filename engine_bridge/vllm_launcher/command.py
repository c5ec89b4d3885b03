"""The command and environment that start a vLLM with the plug-in, which installs nothing."""

import importlib.util
import os
import shutil
import ssl
from importlib.metadata import entry_points
from pathlib import Path

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.launch import ApiServerConfig
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, policy_variables
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.scheduling.pacing.registry import ENTRY_POINT_GROUP
from engine_bridge.vllm_launcher.flags import Flags
from engine_bridge.vllm_plugin import ELASTIC_RANKS, MIDDLEWARE, ONE_API_SERVER, SCHEDULER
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
DEVICE_TIMING = "--enable-logging-iteration-details"
_BY_HAND = "start vLLM itself with the plug-in, as docs/vllm.md shows for Docker"
_NO_MIDDLEWARE = "takes no middleware, so it cannot serve stepdeck's routes"
_WHY_REFUSED = {
    "--scheduler-cls": (
        "vLLM takes one scheduler class, which is the plug-in, so no other can be given, "
        "such as Dynamo's"
    ),
    "--uds": f"its clients speak only TCP; use --host and --port, or {_BY_HAND}",
    "--headless": f"such a node has no API server to record or switch; on it, {_BY_HAND}",
    "--data-parallel-multi-port-external-lb": (
        f"it starts an API server for each rank; {_BY_HAND}, and record each port"
    ),
    "--enable-elastic-ep": ELASTIC_RANKS,
    "--grpc": f"vLLM's gRPC server {_NO_MIDDLEWARE}",
    "--grpc-port": f"it needs vLLM's Rust API server, which {_NO_MIDDLEWARE}",
    "--omni": "vLLM-Omni has schedulers of its own",
}
_RUST_VARIABLE = "VLLM_USE_RUST_FRONTEND"
_OUR_API_SERVER_ONLY = (
    *("max_queue", "max_queued_tokens", "max_body_bytes"),
    *("client_timeout", "step_timeout", "link_port"),
)


def executable(vllm: str) -> Path:
    """The program that --vllm names: a path, a name on PATH, or the folder of an environment."""
    path = Path(vllm).expanduser()
    named = path / "bin" / "vllm" if path.is_dir() else path.absolute() if "/" in vllm else vllm
    if not (found := shutil.which(named)):
        raise BadInput(f"--vllm {vllm} is no executable; name the `vllm` of vLLM's environment")
    return Path(found).absolute()


def check_setup(config: ApiServerConfig, flags: Flags) -> None:
    """Raise BadInput for a setting that cannot apply, or a vLLM that stepdeck could not reach."""
    policy, server = config.policy, config.server
    ours = {"--model": config.options.model, "--host": server.host, "--port": str(server.port)}
    for name in (*ours, "--api-key"):
        if flags.get(name) not in (None, ours.get(name)):
            raise BadInput(
                f"give {name} to stepdeck, before `--` and in no --config, "
                "and it is passed on to vLLM"
            )
    for name in filter(flags.__contains__, _WHY_REFUSED):
        raise BadInput(f"stepdeck cannot start vLLM with {name}: {_WHY_REFUSED[name]}")
    if os.environ.get(_RUST_VARIABLE, "").strip().lower() not in ("", "0", "auto"):
        raise BadInput(f"unset {_RUST_VARIABLE}: vLLM's Rust API server {_NO_MIDDLEWARE}")
    if flags.get("--api-server-count", "1") != "1":
        raise BadInput(ONE_API_SERVER)
    if "--ssl-keyfile" in flags and "--ssl-certfile" not in flags:
        raise BadInput("--ssl-keyfile needs --ssl-certfile too")
    if flags.get("--ssl-cert-reqs") == str(ssl.CERT_REQUIRED.value):
        raise BadInput(
            "--ssl-cert-reqs 2 demands a client certificate, and stepdeck's clients have none; "
            "guard the server with --api-key, or demand certificates in a proxy"
        )
    if unused := server.model_fields_set.intersection(_OUR_API_SERVER_ONLY):
        raise BadInput(f"{min(unused)} does not apply with vllm; give vLLM's own flag after --")
    if "admission" in policy.model_fields_set and policy.admission != "estimate":
        raise BadInput(f"admission is fixed at estimate: {ALWAYS_FIXED['admission']}")


def should_add_device_timing(flags: Flags) -> bool:
    """Whether the user has neither chosen, nor turned off the statistics that carry the times."""
    deciding = {DEVICE_TIMING, DEVICE_TIMING.replace("--", "--no-"), "--disable-log-stats"}
    return deciding.isdisjoint(flags)


def command(config: ApiServerConfig, flags: Flags, port: int, *, device_timing: bool) -> list[str]:
    """The `vllm serve` command. The user's own flags come last, so that they win."""
    options, policy = config.options, config.policy
    words = [str(executable(options.vllm or "")), "serve", options.model]
    words += ["--host", config.server.host, "--port", str(port), "--scheduler-cls", SCHEDULER]
    if flags.get("--middleware") != MIDDLEWARE:  # vLLM would run it twice
        words += ["--middleware", MIDDLEWARE]
    if device_timing:
        words.append(DEVICE_TIMING)
    words += ["--api-server-count", "1"]  # data parallelism would start one for each rank
    return [*words, *engine_flags(options, policy), *options.vllm_args]


def engine_flags(options: EngineOptions, policy: Policy) -> list[str]:
    """vLLM's own flags for the options and the policy's switches that are set."""
    words, values = [], options.model_dump(mode="json", exclude_unset=True)
    for key, flag in _FLAG_OF.items():
        if values.get(key) is not None:
            words += [flag, str(values[key])]
    for key, switch in _SWITCH_OF.items():
        if key in policy.model_fields_set:
            words.append(f"--{'' if getattr(policy, key) else 'no-'}{switch}")
    return words


def environment(folder: Path, policy: Policy, server: ServerOptions) -> dict[str, str]:
    """vLLM's variables: ours, the plug-in's settings, and `folder`, filled, on the Python path."""
    _link_packages(folder)
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("STEPDECK_")
    }
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, (str(folder), os.environ.get("PYTHONPATH")))
    )
    variables |= policy_variables(policy.model_dump(exclude_unset=True))
    settings = {
        key: str(getattr(server, key)) for key in ("allow_open", "allow_hosts", "live_switch")
    }
    if server.tenant_header:
        settings["tenant_header"] = server.tenant_header
    for name, key in (("admin_key", server.admin_key), ("hash_key", server.hash_key)):
        if key:
            settings[name] = key.get_secret_value()
    if server.api_key:
        variables["VLLM_API_KEY"] = server.api_key.get_secret_value()
    if variables.get(_RUST_VARIABLE):  # `auto` may choose the Rust API server
        variables[_RUST_VARIABLE] = "0"
    return variables | {f"STEPDECK_{key.upper()}": value for key, value in settings.items()}


def _link_packages(folder: Path) -> None:
    """Link engine_bridge and the installed pacing rules into `folder`. Our other packages could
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
