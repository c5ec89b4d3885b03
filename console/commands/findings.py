"""`stepdeck findings`"""

from typing import Annotated

import typer

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import print_report
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.monitor.limits import watched_limits
from recipes.monitor.past import PastAlerts, past_alerts
from recipes.reports.content.alerts import alert_json, alert_list
from recipes.reports.content.coverage import some_names
from recipes.reports.document import Block, Phrase, Report, Section
from recipes.results.figures import machine
from recipes.stored import StoredRun
from storage.history import History

_SHOWN = 30


def command(
    run: RangeArgument = "last",
    slo: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Judge by this SLO, in place of the one that was watched while recording.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many to show, of the latest.", show_default=f"{_SHOWN}, or all in JSON"
        ),
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """What was wrong, and when: problems such as a full KV cache, and each SLO breach."""
    limits = watched_limits(slo)
    with History(load_settings(db=db).db, create=False) as history:
        stored = StoredRun(history, on_server(run, server), observed=True)
        with working():
            past = past_alerts(stored, limits)
        if as_json:
            print_json([alert_json(alert) for alert in past.alerts[-(limit or 0) :]])
        else:
            print_report(_report(stored, past, limit or _SHOWN), everything=True)


def attainment_lines(past: PastAlerts) -> list[Phrase]:
    lines = [Phrase(each.words) for each in past.attainment]
    if past.unjudged:
        names = some_names(past.unjudged)
        lines.append(Phrase(f"Left out, for lack of what these limits need: {names}.", "warn"))
    return lines


def _report(run: StoredRun, past: PastAlerts, most: int) -> Report:
    conclusion: list[Block] = [*attainment_lines(past)]
    if not run.timed_ranges:
        conclusion.append(Phrase("It holds no events to judge.", "warn"))
    elif not past.alerts:
        conclusion.append(Phrase("No finding lasted, and no watched limit was broken.", "good"))
    return Report(
        title=f"Findings of {run.name}",
        facts=machine(run.record.model, run.record.device),
        simulated=run.record.simulated,
        sections=[Section("Alerts", list(alert_list(run, past.alerts, most, "raise --limit.")))],
        conclusion=conclusion,
    )
