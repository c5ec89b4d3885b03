"""`stepdeck tune`"""

from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, JsonFlag, UrlFlag
from console.commands.common.output import out, print_json
from console.commands.common.running import (
    ProgressJsonFlag,
    cancelled_by_signals,
    progress_display,
    setup_from,
    with_run_flags,
)
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from recipes.reports.content.tuning import tuning_report
from recipes.reports.render.terminal import render_report
from recipes.tuning.goals import DEFAULT_GOAL, parse_goal
from recipes.tuning.tuner import (
    DEFAULT_CANDIDATES,
    DEFAULT_MINUTES,
    DEFAULT_REPEATS,
    TuneOptions,
    tune,
)
from recipes.tuning.workload import load_workload
from storage.history import History


@with_run_flags
def command(
    flags: dict[str, Any],
    workload: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|RUN", help="A recipe, or a run's id or `last`.", show_default=False
        ),
    ],
    goal: Annotated[
        str | None,
        typer.Option(help=f'Such as "{DEFAULT_GOAL}".', show_default="the cells' slo, or that"),
    ] = None,
    cost: Annotated[
        str | None, typer.Option(help="A cost model to search with.", show_default="calibrate one")
    ] = None,
    prove: Annotated[bool, typer.Option(help="Test the best by an A/B run.")] = True,
    candidates: Annotated[
        int, typer.Option(min=1, max=5, help="How many to test.")
    ] = DEFAULT_CANDIDATES,
    repeats: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="Of the A/B run.", show_default=str(DEFAULT_REPEATS)),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="About the longest A/B run.", show_default=f"{DEFAULT_MINUTES:g}"),
    ] = None,
    url: UrlFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Search for the best policy in the simulator, then prove it. Nothing is applied."""
    settings = load_settings(**flags, db=db, url=url)
    setup = setup_from(settings, flags, url)
    if as_json and progress_json:
        raise BadInput("give --json or --progress-json, not both")
    if not prove and (repeats or minutes is not None):
        raise BadInput("--repeats and --minutes are for the A/B run, which --no-prove leaves out")
    if minutes is not None and setup.simulate:
        raise BadInput("--minutes does not apply with --simulate, whose A/B run takes no real time")
    if minutes is not None and not 0 < minutes < 10**6:
        raise BadInput(f"--minutes must be above 0 and below a million, not {minutes:g}")
    options = TuneOptions(
        goal=None if goal is None else parse_goal(goal),
        cost=None if cost is None else load_cost(cost),
        policy={key: value for key, value in flags.items() if key in Policy.model_fields},
        prove=prove,
        candidates=candidates,
        repeats=repeats,
        minutes=minutes or DEFAULT_MINUTES,
    )
    with History(settings.db) as history:
        chosen = load_workload(workload, history)
        with cancelled_by_signals() as cancel, progress_display(progress_json) as show:
            tuning = tune(chosen, history, setup, options, show, cancel)
    if as_json:
        print_json(tuning)
    elif not progress_json:
        out.print(render_report(tuning_report(tuning)))
    raise typer.Exit(tuning.exit_code)
