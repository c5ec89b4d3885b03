"""`stepdeck ab`: the current policy against a change, with no file to write."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from console.commands.common.consent import ask_before_loading
from console.commands.common.flags import (
    CHANGE_HELP,
    KEYS,
    DbFlag,
    JsonFlag,
    MinutesFlag,
    ServerFlag,
    duration_minutes,
    with_flags,
)
from console.commands.common.output import note
from console.commands.common.running import (
    DecideByFlag,
    Job,
    ProgressJsonFlag,
    RepeatsFlag,
    UntilSettledFlag,
    deciding,
    overridden,
    run_and_report,
    run_config,
)
from console.session.live import engine_answers
from console.session.settings import FLEET_KEYS, ClientOptions, Settings, flag_name, load_settings
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy, parse_assignments, spell_assignments
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.times import on_server
from recipes.judge.goals import parse_limits
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import Recipe, load_recipe
from recipes.load.schema.loading import default_load
from recipes.results.notes import Gate
from recipes.results.runs import RunResult
from recipes.results.switchback import Switchback
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import RunConfig
from storage.history import History

_WHILE_BUSY = (
    "A recipe needs the engine to itself. While it serves others, test on their traffic with "
    "--live, or on a recording of it with --replay RANGE."
)


def _option(text: str, default: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, show_default=default or False, metavar=metavar)


@with_flags(
    ClientOptions,
    EngineOptions,
    Policy,
    ServerOptions,
    only={*FLEET_KEYS, *EngineOptions.model_fields, *Policy.model_fields, *KEYS},
)
def command(
    flags: dict[str, Any],
    change: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help=CHANGE_HELP, show_default=False)
    ],
    recipe: Annotated[
        str | None,
        _option(
            "The recipe whose workloads and criteria to use.", "everyday or everyday-gpu, as suits"
        ),
    ] = None,
    live: Annotated[
        bool,
        typer.Option(
            "--live",
            help="Alternate the two policies on live traffic. The server needs --live-switch.",
        ),
    ] = False,
    duration: Annotated[str | None, _option("With --live: how long to test.", "10m")] = None,
    minutes: MinutesFlag = None,
    slice: Annotated[
        float | None, _option("With --live: how long a policy has each turn.", "10", "SECONDS")
    ] = None,
    slo: Annotated[
        str | None, _option("With --live: stop if either policy breaks this SLO.")
    ] = None,
    canary: Annotated[
        int | None, _option("With --live: at most N servers have the change at once.", "half", "N")
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="With --live: switch all servers at the same time.")
    ] = False,
    replay: Annotated[
        str | None, _option("Simulate this recorded traffic; send nothing.", metavar="RANGE")
    ] = None,
    repeats: RepeatsFlag = None,
    until_settled: UntilSettledFlag = False,
    decide_by: DecideByFlag = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """A/B test a change against the current policy, and advise whether to apply it.

    --live alternates the two on a server's real traffic, and --replay simulates recorded traffic.
    With neither, a recipe sends test load: to --url, to a running local engine if you agree, or
    else to a new one.
    """
    naming = {key: flags.pop(key) for key in FLEET_KEYS if key in flags}
    urls = list(dict.fromkeys(naming.get("url", ())))
    url = urls[0] if urls else None
    of_live: dict[str, object] = {"minutes": minutes, "slice": slice, "slo": slo, "canary": canary}
    of_live |= {"duration": duration, "together": together or None} | naming | {"url": None}
    of_recipe = {"recipe": recipe, "repeats": repeats}
    of_recipe |= {key: value for key, value in flags.items() if key not in KEYS}
    if not live:
        _refuse(of_live, "applies only with --live")
        _refuse({"url": urls[1:] or None}, "may be given several times only with --live")
    if replay is None:
        _refuse({"server": server}, "applies only with --replay")
    settings = load_settings(**flags, **naming, db=db)
    changed = parse_assignments(change) if replay is None else {}
    if live:
        from recipes.kinds.switchback.live import plan_switchback

        _refuse(of_recipe | {"replay": replay}, "does not apply with --live")
        minutes = duration_minutes(duration, minutes)
        plan = plan_switchback(
            changed,
            10 if minutes is None else minutes,
            10 if slice is None else slice,
            () if slo is None else parse_limits(slo),
            deciding(decide_by),
            canary=canary,
            together=together,
        )
        plan.until_settled, plan.rollout = until_settled, _rollout_command(settings, changed)
        job = _switchback(settings, plan)
    elif replay is not None:
        from recipes.kinds.replay.changes import parse_change
        from recipes.kinds.replay.running import run_replay

        of_recipe |= {"url": url, "until_settled": until_settled or None}
        of_recipe |= {key: flags.get(key) for key in KEYS}
        _refuse(of_recipe, "does not apply with --replay")
        changed = parse_change(change)
        job = partial(run_replay, on_server(replay, server), changed, decide_by=deciding(decide_by))
    else:
        load = load_recipe(recipe) if recipe else default_load("everyday")
        chosen = overridden(load.against(changed), repeats, decide_by)
        is_bare = not (url or settings.names_servers) and flags.keys() <= set(KEYS)
        if is_bare and engine_answers(settings):
            ask_before_loading(settings.url, named_in_settings=False)
            url = settings.url
            note(f"Using the engine at {url}")
        job = _recipe(
            chosen, replace(run_config(settings, flags, url), until_settled=until_settled)
        )
    run_and_report(job, settings.db, as_json=as_json, progress_json=progress_json)


def _refuse(options: Mapping[str, object], why: str) -> None:
    for key, value in options.items():
        if value is not None:
            raise BadInput(f"{flag_name(key)} {why}")


def _switchback(settings: Settings, plan: Switchback) -> Job:
    from recipes.kinds.switchback.live import run_switchback

    def job(history: History, progress: ProgressReporter) -> RunResult:
        with settings.fleet() as fleet:
            return run_switchback(plan, history, fleet, settings.keys, progress)

    return job


def _rollout_command(settings: Settings, change: Mapping[str, Any]) -> str:
    """It names the servers in full, so that it means the same ones from any shell or folder."""
    words = [spell_assignments({key: value}) for key, value in change.items()] + ["--live"]
    named = {key: getattr(settings.client, key) for key in FLEET_KEYS}
    urls = settings.client.url if settings.is_fleet else (settings.url,)
    named["url"] = tuple(map(without_secrets, urls))
    if settings.client.pods is None:
        named["namespace"] = named["pod_port"] = None
    for key, given in named.items():
        for value in given if isinstance(given, tuple) else filter(None, [given]):
            words += [flag_name(key), str(value)]
    return shlex.join(["stepdeck", "policy", "set", *words])


def _recipe(recipe: Recipe, config: RunConfig) -> Job:
    def job(history: History, progress: ProgressReporter) -> RunResult:
        if told := _serves_others(config):
            note(_WHILE_BUSY, "pressure")
        try:
            result = run_recipe(recipe, history, config, progress)
        except Busy as refusal:
            raise Busy(f"{refusal}\n{_WHILE_BUSY}" if _serves_others(config) else refusal) from None
        if not told and any(trial.has(Gate.FOREIGN_TRAFFIC) for trial in result.trials):
            note(_WHILE_BUSY, "pressure")
        return result

    return job


def _serves_others(config: RunConfig) -> bool:
    if config.url:
        with (
            suppress(StepdeckError),
            EngineClient(config.url, config.api_key, config.admin_key) as client,
        ):
            status = client.status()
            return not (status.idle or status.lease)
    return False
