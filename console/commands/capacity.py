"""`stepdeck capacity`"""

from typing import Annotated, Any

import typer

from console.commands.common.flags import DbFlag, JsonFlag, ServerFlag, UrlFlag
from console.commands.common.running import (
    ProgressJsonFlag,
    WorkloadArgument,
    policy_flags,
    run_and_report,
    run_config,
    with_run_flags,
)
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from recipes.judge.goals import EXAMPLE_LIMITS, parse_limits
from recipes.kinds.capacity.planner import CapacityOptions, plan_capacity
from recipes.kinds.capacity.workload import MOST_CHECKED
from recipes.kinds.tuning.traffic import load_traffic


@with_run_flags
def command(
    flags: dict[str, Any],
    workload: WorkloadArgument,
    slo: Annotated[
        str | None,
        typer.Option(
            help=f'The SLO to meet, such as "{EXAMPLE_LIMITS}".',
            show_default="that example, or the recipe's own SLO",
        ),
    ] = None,
    qps: Annotated[
        float | None,
        typer.Option(
            help="Count replicas for this many requests a second.",
            show_default="the workload's own",
        ),
    ] = None,
    speed: Annotated[
        float | None,
        typer.Option(help="Run the workload at this many times its own rate.", show_default="1"),
    ] = None,
    cell: Annotated[
        str | None,
        typer.Option(help="Which workload (cell) of a recipe.", show_default="the busiest"),
    ] = None,
    url: UrlFlag = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
    progress_json: ProgressJsonFlag = False,
) -> None:
    """Find the highest request rate within an SLO, its policy, and the replicas needed."""
    if "replicas" in flags:
        raise BadInput("capacity counts the replicas itself, so --replicas does not apply")
    if qps is not None and not 1e-3 <= qps <= 1e6:
        raise BadInput(f"--qps must be from 0.001 to a million, not {qps:g}")
    if speed is not None and not 1e-3 <= speed <= 1e6:
        raise BadInput(f"--speed must be from 0.001 to a million, not {speed:g}")
    if qps and speed:
        raise BadInput("give --qps or --speed, not both")
    settings = load_settings(**flags, db=db, url=url)
    config = run_config(settings, flags, url)
    options = CapacityOptions(
        limits=None if slo is None else parse_limits(slo),
        cell=cell,
        offered_qps=qps,
        speed=speed,
        policy=policy_flags(flags),
    )
    run_and_report(
        lambda history, progress: plan_capacity(
            load_traffic(workload, history, server, MOST_CHECKED),
            history,
            config,
            options,
            progress,
        ),
        settings.db,
        as_json=as_json,
        progress_json=progress_json,
    )
