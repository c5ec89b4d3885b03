"""`stepdeck doctor --vllm`: whether the plug-in can record that vLLM, and which keys it obeys."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.sizing.diagnosis import InstallCheck
from engine_bridge.vllm_launcher.command import environment, executable
from engine_bridge.vllm_plugin import checkup
from engine_bridge.vllm_plugin.stock import failure_notices

_IMPORT_S = 300


def check_vllm(vllm: str) -> InstallCheck:
    try:
        found = _report(executable(vllm))
    except BadInput as error:
        return InstallCheck("vllm", "fail", str(error))
    if found.cannot_record:
        return InstallCheck("vllm", "fail", f"cannot be recorded: {found.cannot_record}")
    if found.why_unproven:
        return InstallCheck("vllm", "warn", ". ".join(failure_notices(found.why_unproven)))
    return InstallCheck(
        "vllm", "ok", f"vLLM {found.version} can be recorded, and obeyed a trial of each policy key"
    )


def _report(vllm: Path) -> checkup.Checkup:
    with TemporaryDirectory(prefix="stepdeck-") as folder:
        try:
            done = subprocess.run(
                [_interpreter(vllm), "-P", "-m", checkup.__name__],
                env=environment(Path(folder), Policy(), ServerOptions()),
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_IMPORT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BadInput(f"cannot run the Python of {vllm}: {error}") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"the plug-in (for Python 3.11 or later) fails beside {vllm}: {cause}")
    return msgspec.json.decode(done.stdout.strip().rpartition("\n")[2], type=checkup.Checkup)


def _interpreter(vllm: Path) -> str:
    """The Python that a console script names, or else the one beside it."""
    with vllm.open("rb") as script:
        first = script.readline(1024).decode(errors="replace").strip()
    named = first.removeprefix("#!").split()[-1:] if first.startswith("#!") else []
    return next((w for w in named if "python" in w), str(vllm.resolve().with_name("python")))
