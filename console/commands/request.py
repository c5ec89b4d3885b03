"""`stepdeck request`"""

from typing import Annotated

import typer

from console.commands.common.flags import RANGE_HELP, DbFlag, JsonFlag, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import print_report
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.reports.content.story import story_report
from recipes.stored import StoredRun
from storage.history import History
from storage.inspect.story import request_story


def command(
    name: Annotated[
        str, typer.Argument(metavar="ID", help="The client's X-Request-Id, or the engine's id.")
    ],
    run: Annotated[
        str | None, typer.Option(metavar="RANGE", help=RANGE_HELP, show_default="every run")
    ] = None,
    trial: Annotated[
        str | None, typer.Option(help='Only this trial of a recipe, such as "landing paced #0".')
    ] = None,
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """One request's whole wait, queue included, and what it waited behind."""
    with History(load_settings(db=db).db, create=False) as history, working():
        stored = None if run is None else StoredRun(history, on_server(run, server), observed=True)
        spans = stored.spans if stored and stored.part else None
        run_id = stored.run_id if stored else None
        story = request_story(history, name, run_id, spans, trial, server)
        names_servers = StoredRun(history, story.run_id).names_servers
    if as_json:
        print_json(story)
    else:
        print_report(story_report(story, names_servers=names_servers), everything=True)
