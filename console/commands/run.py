"""`stepdeck run`: run a recipe, or finish an interrupted run."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from console.commands.common.flags import KEYS, DbFlag, JsonFlag, UrlFlag
from console.commands.common.running import (
    DecideByFlag,
    ProgressJsonFlag,
    RepeatsFlag,
    UntilSettledFlag,
    overridden,
    run_and_report,
    run_config,
    with_run_flags,
)
from console.session.settings import flag_name, load_settings
from engine_bridge.protocol.errors import BadInput
from recipes.kinds.recipe import resume_run, run_recipe
from recipes.load.schema import load_recipe
from recipes.runner.testbed import RunConfig
from recipes.stored import read_result


@with_run_flags
def command(
    flags: dict[str, Any],
    recipe: Annotated[
        str | None,
        typer.Argument(
            help="A TOML file, or a name that `stepdeck recipes` lists.", show_default=False
        ),
    ] = None,
    url: UrlFlag = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            help="Judge against an earlier run: a file that holds its --json output.",
            show_default=False,
        ),
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Finish this interrupted run.", show_default=False),
    ] = None,
    cell: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="Only the workloads (cells) whose names match. Repeatable.",
            show_default=False,
        ),
    ] = None,
    repeats: RepeatsFlag = None,
    until_settled: UntilSettledFlag = False,
    decide_by: DecideByFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Run a recipe: a benchmark of policies (arms) on workloads (cells), with criteria to pass.

    It runs on the server at --url, in virtual time with --simulate, or else on a new engine.
    """
    settings = load_settings(**flags, db=db, url=url)
    output = {"as_json": as_json, "progress_json": progress_json}
    if resume is not None:
        fixed: dict[str, object] = {
            "a recipe": recipe,
            "--baseline": baseline,
            "--repeats": repeats,
        }
        fixed |= {"--decide-by": decide_by, "--cell": cell or None}
        fixed |= {flag_name(key): True for key in flags if key not in KEYS}
        if given := [name for name, value in fixed.items() if value is not None]:
            raise BadInput(f"{given[0]} does not apply with --resume: the run keeps its own")
        keys = RunConfig(url=url, api_key=settings.api_key, admin_key=settings.admin_key)
        keys = replace(keys, until_settled=until_settled, named_urls=settings.client.url)
        run_and_report(
            lambda history, progress: resume_run(resume, history, keys, progress),
            settings.db,
            **output,
        )
    if recipe is None:
        raise BadInput("name a recipe: a file, or one from `stepdeck recipes`")
    chosen = overridden(load_recipe(recipe), repeats, decide_by)
    config = run_config(settings, flags, url, arm_urls=[arm.url for arm in chosen.arms.values()])
    config = replace(config, until_settled=until_settled)
    earlier = read_result(baseline) if baseline else None
    run_and_report(
        lambda history, progress: run_recipe(
            chosen, history, config, progress, earlier, cell or ()
        ),
        settings.db,
        **output,
    )
