"""`stepdeck tune`"""

from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, JsonFlag, ServerFlag, UrlFlag
from console.commands.common.running import (
    WORKLOAD_HELP,
    ProgressJsonFlag,
    policy_flags,
    run_and_report,
    run_config,
    with_run_flags,
)
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.simulator.cost import load_cost
from recipes.judge.goals import DEFAULT_GOAL, EXAMPLE_LIMITS, goal_with_limits
from recipes.kinds.tuning.traffic import load_traffic
from recipes.kinds.tuning.tuner import (
    DEFAULT_CANDIDATES,
    DEFAULT_MINUTES,
    TuneOptions,
    tune,
)
from recipes.load.schema.recipe import DEFAULT_REPEATS


@with_run_flags
def command(
    flags: dict[str, Any],
    workload: Annotated[
        str | None,
        typer.Argument(
            metavar="TRACE|RECIPE|RANGE",
            help=WORKLOAD_HELP,
            show_default="mixed or mixed-gpu, as suits",
        ),
    ] = None,
    goal: Annotated[
        str | None,
        typer.Option(help=f'Such as "{DEFAULT_GOAL}".', show_default="the cells' slo, or that"),
    ] = None,
    slo: Annotated[
        str | None,
        typer.Option(help=f'The limits alone, such as "{EXAMPLE_LIMITS}".', show_default=False),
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
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Search for the best policy in the simulator, then prove it. Nothing is applied."""
    settings = load_settings(**flags, db=db, url=url)
    config = run_config(settings, flags, url)
    if not prove and (repeats or minutes is not None):
        raise BadInput("--repeats and --minutes are for the A/B run, which --no-prove leaves out")
    if minutes is not None and config.simulate:
        raise BadInput("--minutes does not apply with --simulate, whose A/B run takes no real time")
    if minutes is not None and not 0 < minutes < 10**6:
        raise BadInput(f"--minutes must be above 0 and below a million, not {minutes:g}")
    options = TuneOptions(
        goal=goal_with_limits(goal, slo),
        cost=None if cost is None else load_cost(cost),
        policy=policy_flags(flags),
        prove=prove,
        candidates=candidates,
        repeats=repeats,
        minutes=minutes or DEFAULT_MINUTES,
    )
    run_and_report(
        lambda history, progress: tune(
            load_traffic(workload, history, server), history, config, options, progress
        ),
        settings.db,
        as_json=as_json,
        progress_json=progress_json,
    )
