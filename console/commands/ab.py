"""`stepdeck ab`: the current policy against a change, with no file to write."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from console.commands.common.consent import ask_before_loading
from console.commands.common.flags import DbFlag, JsonFlag, ServerFlag, UrlFlag
from console.commands.common.output import note
from console.commands.common.running import (
    KEYS,
    DecideByFlag,
    Job,
    ProgressJsonFlag,
    RepeatsFlag,
    UntilSettledFlag,
    deciding,
    overridden,
    run_and_report,
    run_config,
    with_run_flags,
)
from console.session.live import engine_answers
from console.session.settings import Settings, flag_name, load_settings
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.policy import parse_assignments
from engine_bridge.support.times import on_server
from recipes.judge.goals import parse_limits
from recipes.kinds.recipe import run_recipe
from recipes.load.schema import Recipe, load_recipe
from recipes.load.schema.loading import default_load
from recipes.results.notes import Gate
from recipes.results.runs import RunResult
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import RunConfig
from storage.history import History

_WHILE_BUSY = (
    "A recipe needs the engine to itself. While it serves others, test on their traffic with "
    "--live, or on a recording of it with --replay RANGE."
)


def _option(text: str, default: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, show_default=default or False, metavar=metavar)


@with_run_flags
def command(
    flags: dict[str, Any],
    change: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", show_default=False)],
    recipe: Annotated[
        str | None,
        _option("Whose cells and criteria to use.", "everyday or everyday-gpu, as suits"),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Take turns with the current policy on live traffic.")
    ] = False,
    minutes: Annotated[float | None, _option("With --live: how long to test.", "10")] = None,
    slice: Annotated[float | None, _option("With --live: each turn.", "10", "SECONDS")] = None,
    slo: Annotated[str | None, _option("With --live: stop if an arm breaks these limits.")] = None,
    replay: Annotated[
        str | None, _option("Simulate this recorded traffic; send nothing.", metavar="RANGE")
    ] = None,
    url: UrlFlag = None,
    repeats: RepeatsFlag = None,
    until_settled: UntilSettledFlag = False,
    decide_by: DecideByFlag = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Test a change against the current policy, on a running local engine if you agree."""
    of_live = {"minutes": minutes, "slice": slice, "slo": slo}
    of_recipe = {"recipe": recipe, "repeats": repeats}
    of_recipe |= {key: value for key, value in flags.items() if key not in KEYS}
    if not live:
        _refuse(of_live, "applies only with --live")
    if replay is None:
        _refuse({"server": server}, "applies only with --replay")
    settings, changed = load_settings(**flags, db=db, url=url), parse_assignments(change)
    if live:
        _refuse(of_recipe | {"replay": replay}, "does not apply with --live")
        job = _switchback(
            settings, changed, minutes, slice, slo, deciding(decide_by), until_settled
        )
    elif replay is not None:
        from recipes.kinds.replay import run_replay

        of_recipe |= {"url": url, "until_settled": until_settled or None}
        _refuse(of_recipe, "does not apply with --replay")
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


def _switchback(
    settings: Settings,
    change: dict[str, Any],
    minutes: float | None,
    slice_s: float | None,
    slo: str | None,
    decide_by: list[str],
    until_settled: bool,
) -> Job:
    from recipes.kinds.switchback.live import plan_switchback, run_switchback

    plan = plan_switchback(
        change,
        10 if minutes is None else minutes,
        10 if slice_s is None else slice_s,
        () if slo is None else parse_limits(slo),
        decide_by,
    )
    plan.until_settled = until_settled

    def job(history: History, progress: ProgressReporter) -> RunResult:
        with EngineClient(settings.url, settings.api_key, settings.admin_key) as client:
            return run_switchback(plan, history, client, progress)

    return job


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
