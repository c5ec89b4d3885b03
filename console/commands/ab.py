"""`stepdeck ab`: the current policy against a change, with no file to write."""

from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, JsonFlag, UrlFlag
from console.commands.common.output import note
from console.commands.common.running import (
    KEYS,
    ProgressJsonFlag,
    RepeatsFlag,
    run_and_report,
    run_config,
    with_repeats,
    with_run_flags,
)
from console.session.live import engine_answers
from console.session.settings import load_settings
from engine_bridge.protocol.policy import parse_assignments
from recipes.runner.run import run_recipe
from recipes.schema import load_recipe


@with_run_flags
def command(
    flags: dict[str, Any],
    change: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", show_default=False)],
    recipe: Annotated[str, typer.Option(help="Whose cells and criteria to use.")] = "everyday",
    url: UrlFlag = None,
    repeats: RepeatsFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Test a change against the current policy, on the local engine if one is running."""
    settings = load_settings(**flags, db=db, url=url)
    chosen = with_repeats(load_recipe(recipe).against(parse_assignments(change)), repeats)
    if not url and flags.keys() <= set(KEYS) and engine_answers(settings):
        url = settings.url
        note(f"Using the engine at {url}")
    config = run_config(settings, flags, url)
    run_and_report(
        lambda history, progress: run_recipe(chosen, history, config, progress),
        settings.db,
        as_json=as_json,
        progress_json=progress_json,
    )
