"""`stepdeck doctor`."""

import os
from pathlib import Path
from typing import Any

import typer

from console.commands.common.flags import KEYS, DbFlag, JsonFlag, UrlFlag, with_flags
from console.commands.common.output import print_json, print_table
from console.commands.common.progress import working
from console.session.settings import Settings, flag_name, load_settings, settings_path
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import BadInput, ExitCode, StepdeckError
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.sizing.diagnosis import Diagnosis, InstallCheck, diagnose
from engine_bridge.support.display import byte_size
from engine_bridge.vllm_launcher.diagnosis import check_vllm
from recipes.reports.document import Phrase, Tone
from storage.db.faults import network_refusal
from storage.history import History

_TONES: dict[str, Tone] = {"ok": "good", "warn": "warn", "fail": "bad"}


@with_flags(
    EngineOptions,
    ServerOptions,
    only=("model", "device", "dtype", "quantize", "kernels", "vllm", *KEYS),
)
def command(
    flags: dict[str, Any], url: UrlFlag = None, db: DbFlag = None, json: JsonFlag = False
) -> None:
    """Check the install, model, memory, history and server. Exits with 1 if a check fails."""
    settings = load_settings(**flags, url=url, db=db)
    if vllm := settings.engine.vllm:
        if given := flags.keys() - {"vllm", *KEYS}:
            raise BadInput(f"{flag_name(min(given))} does not apply: vLLM is checked with no model")
        with working("Checking the plug-in in that vLLM"):
            diagnosis = Diagnosis([check_vllm(vllm)])
    else:
        with working("Checking the install"):
            diagnosis = diagnose(settings.engine, settings.policy)
    path = settings_path()
    diagnosis.checks += [
        InstallCheck("settings", "ok", str(path) if path.exists() else f"no file at {path}"),
        _history(settings.db),
        _engine(settings),
    ]
    if json:
        print_json(diagnosis)
    else:
        rows = [(c.name, Phrase(c.state, _TONES[c.state]), c.detail) for c in diagnosis.checks]
        print_table(("check", "state", "detail"), rows)
    if any(check.state == "fail" for check in diagnosis.checks):
        raise typer.Exit(ExitCode.FAILED)


def _history(path: Path) -> InstallCheck:
    nearest = next(place for place in (path, *path.parents) if os.access(place, os.F_OK))
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        return InstallCheck(
            "history", "fail", f"cannot write to {nearest}; choose another with --db"
        )
    try:
        History(path, create=False).close()
    except StepdeckError as error:
        return InstallCheck("history", "fail", str(error))
    if refusal := network_refusal(path):
        return InstallCheck("history", "fail", str(refusal))
    if nearest != path:
        return InstallCheck("history", "ok", f"{path} will be made by the first run")
    return InstallCheck("history", "ok", f"{path}, {byte_size(path.stat().st_size)}")


def _engine(settings: Settings) -> InstallCheck:
    try:
        with EngineClient(settings.url, settings.api_key, settings.admin_key, timeout=5) as client:
            status = client.status()
    except StepdeckError as error:
        if settings.names_servers:
            return InstallCheck("engine", "fail", str(error))
        return InstallCheck("engine", "ok", f"none at {settings.url}; `stepdeck serve` starts one")
    runs_on = status.kernels if status.engine == "vllm" else f"{status.kernels} kernels"
    detail = f"{client.url} serves {status.model} with {runs_on}"
    return InstallCheck(
        "engine", "warn" if status.notices else "ok", "; ".join([detail, *status.notices])
    )
