"""`stepdeck tune`"""

from typing import Annotated, Any

import typer

from console.commands.common.flags import (
    DbFlag,
    JsonFlag,
    MinutesFlag,
    ServerFlag,
    UrlFlag,
    duration_minutes,
)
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
            show_default="the bundled mixed or mixed-gpu",
        ),
    ] = None,
    goal: Annotated[
        str | None,
        typer.Option(
            help=f'What to optimise, such as "{DEFAULT_GOAL}".',
            show_default="that example, or the recipe's own SLO",
        ),
    ] = None,
    slo: Annotated[
        str | None,
        typer.Option(help=f'The SLO to meet, such as "{EXAMPLE_LIMITS}".', show_default=False),
    ] = None,
    cost: Annotated[
        str | None,
        typer.Option(
            help="A step cost model (from `calibrate --json`) for the search.",
            show_default="fit one",
        ),
    ] = None,
    prove: Annotated[
        bool, typer.Option(help="Confirm the best policies by a real A/B run.")
    ] = True,
    candidates: Annotated[
        int, typer.Option(min=1, max=5, help="How many policies the A/B run tests.")
    ] = DEFAULT_CANDIDATES,
    repeats: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, help="Repeats of the A/B run.", show_default=str(DEFAULT_REPEATS)
        ),
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(
            help="About how long the A/B run may take.", show_default=f"{DEFAULT_MINUTES:g}m"
        ),
    ] = None,
    minutes: MinutesFlag = None,
    url: UrlFlag = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Search for the best policy in the simulator, then prove it. Nothing is applied."""
    settings = load_settings(**flags, db=db, url=url)
    config = run_config(settings, flags, url)
    minutes, length = duration_minutes(duration, minutes), "--duration" if duration else "--minutes"
    if not prove and (repeats or minutes is not None):
        raise BadInput(f"--repeats and {length} are for the A/B run, which --no-prove leaves out")
    if minutes is not None and config.simulate:
        raise BadInput(f"{length} does not apply with --simulate, whose A/B run takes no real time")
    if minutes is not None and not 0 < minutes < 10**6:
        raise BadInput(f"{length} must be above 0 and below a million minutes")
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
