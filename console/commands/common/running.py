"""What the commands that run recipes share: flags, a progress bar, Ctrl-C and the report."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
import typer

from console.commands.common.consent import ask_before_loading
from console.commands.common.flags import KEYS, with_flags
from console.commands.common.output import err, note, out, print_json
from console.commands.common.signals import on_stop_signals
from console.session.settings import Settings, flag_name
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.support.display import milliseconds, printable
from recipes.load.schema import Recipe
from recipes.load.schema.recipe import deciding_metrics
from recipes.results.capacity import CapacityPlan
from recipes.results.notes import to_plain
from recipes.results.progress import Progress
from recipes.results.runs import RunResult
from recipes.results.tuning import Tuning
from recipes.runner.progress import Cancelled, OnProgress, ProgressReporter
from recipes.runner.testbed import RunConfig
from storage.history import History

WORKLOAD_HELP = (
    "The traffic: a trace file, a recipe, or a recording (its id, `last` or RUN@FROM..TO)."
)

RepeatsFlag = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="How many times to run each policy (arm) on each workload (cell).",
        show_default=False,
    ),
]
UntilSettledFlag = Annotated[
    bool,
    typer.Option("--until-settled", help="Add repeats until the result is clear of the noise."),
]
DecideByFlag = Annotated[
    str | None,
    typer.Option(
        metavar="METRIC,...",
        help="The metrics by which to advise for or against the change, such as ttft_p99_ms.",
        show_default=False,
    ),
]
WorkloadArgument = Annotated[
    str,
    typer.Argument(
        metavar="TRACE|RECIPE|RANGE",
        help=WORKLOAD_HELP,
        show_default=False,
    ),
]
ProgressJsonFlag = Annotated[
    bool, typer.Option("--progress-json", help="Print progress and results as JSON lines.")
]
with_run_flags = with_flags(
    EngineOptions,
    Policy,
    ServerOptions,
    only={*EngineOptions.model_fields, *Policy.model_fields, *KEYS},
)

Job = Callable[[History, ProgressReporter], RunResult | Tuning | CapacityPlan]


def policy_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if key in Policy.model_fields}


def run_config(
    settings: Settings,
    flags: Mapping[str, Any],
    url: str | None,
    *,
    arm_urls: Sequence[str | None] = (),
) -> RunConfig:
    """`flags` and `url` are what the command line gave, which wins over the other settings."""
    if url and "simulate" in flags:
        raise BadInput("give --url or --simulate, not both")
    on_command_line = bool(url)
    needs_no_server = "simulate" in flags or (arm_urls and all(arm_urls))
    url = url or (settings.url if settings.names_servers and not needs_no_server else None)
    if url and (keys := list(policy_flags(flags))):
        raise BadInput(
            f"{flag_name(keys[0])} sets the policy of an engine that is started here; for a "
            "running one, use `stepdeck policy set` or the recipe's [policy]"
        )
    if not (url or any(arm_urls)) and (keys := [key for key in KEYS if key in flags]):
        raise BadInput(f"{flag_name(keys[0])} applies only to a running server; name it with --url")
    if url and not on_command_line:
        ask_before_loading(url, named_in_settings=True)
    return RunConfig(
        url=url,
        simulate=None if url else settings.engine.simulate,
        engine=settings.engine,
        flags={key: value for key, value in flags.items() if key in EngineOptions.model_fields},
        policy=settings.policy,
        api_key=settings.api_key,
        admin_key=settings.admin_key,
        named_urls=settings.client.url,
    )


def overridden(recipe: Recipe, repeats: int | None, decide_by: str | None) -> Recipe:
    given = {"repeats": repeats, "decide_by": deciding(decide_by) or None}
    keys = {key: value for key, value in given.items() if value is not None}
    return Recipe.parse(dict(recipe) | keys) if keys else recipe


def deciding(decide_by: str | None) -> list[str]:
    try:
        return [] if decide_by is None else deciding_metrics(decide_by.split(","))
    except ValueError as error:
        raise BadInput(f"--decide-by: {error}") from None


def run_and_report(job: Job, db: Path, *, as_json: bool, progress_json: bool = False) -> NoReturn:
    """Do the job under a progress display, print its result, and exit with the result's code."""
    if as_json and progress_json:
        raise BadInput("give --json or --progress-json, not both")
    with History(db) as history, _progress_display(progress_json) as show:
        progress = ProgressReporter(show)
        with _cancelled_by_signals(progress):
            result = job(history, progress)
    if as_json:
        print_json(result)
    elif not progress_json:
        from recipes.reports.content.capacity import capacity_report
        from recipes.reports.content.tuning import tuning_report
        from recipes.reports.render.terminal import render_report, render_result

        if isinstance(result, Tuning):
            out.print(render_report(tuning_report(result)))
        elif isinstance(result, CapacityPlan):
            out.print(render_report(capacity_report(result)))
        else:
            out.print(render_result(result))
    raise typer.Exit(result.exit_code)


@contextmanager
def _cancelled_by_signals(progress: ProgressReporter) -> Iterator[None]:
    """A signal stops a run at its next safe point, from which it cleans up.

    A third signal does not wait for that. Nor does one that comes outside a run, as a model loads.
    """
    received = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        progress.cancelled = True
        if len(received) > 2 or progress.run_id is None:
            raise KeyboardInterrupt

    try:
        with on_stop_signals(handle):
            yield
    except Cancelled:
        raise KeyboardInterrupt from None


def _progress_display(as_lines: bool) -> AbstractContextManager[OnProgress]:
    if as_lines:
        return nullcontext(_print_line)
    return _bar() if err.is_terminal else nullcontext(_Log())


def _print_line(progress: Progress) -> None:
    sys.stdout.write(msgspec.json.encode(to_plain(progress)).decode() + "\n")
    sys.stdout.flush()


class _Log:
    """Prints a line for each new message, for where there is no terminal."""

    def __init__(self) -> None:
        self._last = ""

    def __call__(self, progress: Progress) -> None:
        if progress.topic != self._last:
            self._last = progress.topic
            note(f"{_count(progress)} {progress.message}".strip())


@contextmanager
def _bar() -> Iterator[OnProgress]:
    from rich import progress as bars
    from rich.table import Column

    columns = (
        bars.BarColumn(20),
        bars.TextColumn("{task.fields[state]}", markup=False),
        bars.TextColumn(
            "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
    )
    # It redraws only when told to: a refresh thread would compete with the load generator.
    with bars.Progress(
        *columns, console=err, auto_refresh=False, transient=True, expand=True
    ) as bar:
        task = bar.add_task("", total=1, state="")

        def show(progress: Progress) -> None:
            state, left = _count(progress), progress.remaining_s
            state += f" {milliseconds(max(1, round(left)) * 1000)} left" if left else ""
            message = printable(progress.message)
            bar.update(task, completed=progress.fraction, description=message, state=state)
            bar.refresh()

        yield show


def _count(progress: Progress) -> str:
    return f"[{progress.trials_done}/{progress.trials_total}]" if progress.trials_total else ""
