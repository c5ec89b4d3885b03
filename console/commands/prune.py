"""`stepdeck prune`"""

from typing import Annotated, get_args

import typer

from console.commands.common.flags import DbFlag, JsonFlag
from console.commands.common.output import out, print_json
from console.commands.common.progress import working
from console.session.settings import load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.display import byte_size
from engine_bridge.support.times import parse_age
from storage.capture.prune import delete_runs, old_runs, retention_cutoffs, trim_recordings
from storage.db.records import RunKind
from storage.history import History


def command(
    runs: Annotated[
        list[str] | None, typer.Argument(help="Runs to delete, of any kind.", show_default=False)
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE",
            help="Delete data older than this, such as 12h or 30d. By default, retention_days.",
        ),
    ] = None,
    include_recipes: Annotated[
        bool, typer.Option("--include-recipes", help="Delete old recipe runs and imports too.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be deleted.")
    ] = False,
    db: DbFlag = None,
    json: JsonFlag = False,
) -> None:
    """Delete the named runs, or the old data of recordings that have no label."""
    settings = load_settings(db=db)
    if runs and (older_than or include_recipes):
        raise BadInput("name runs, or give --older-than, but not both")
    days = settings.client.retention_days
    age_s = None if runs else parse_age(older_than) if older_than else days and days * 86_400
    if not runs and age_s is None:
        raise BadInput("say what to delete: run ids, or an age as in `--older-than 30d`")
    with History(settings.db, create=False) as history, working("Pruning"):
        before = history.size_bytes()
        if age_s is None:
            to_delete, first_seqs = sorted({history.runs.get(run).run_id for run in runs or ()}), {}
        else:
            kinds = get_args(RunKind) if include_recipes else ("recording",)
            to_delete = sorted(run.run_id for run in old_runs(history, age_s, kinds))
            first_seqs = retention_cutoffs(history, age_s)
        if not dry_run:
            trim_recordings(history, first_seqs)
            delete_runs(history, to_delete)
        freed = max(0, before - history.size_bytes())
    trimmed = sorted(first_seqs.keys() - to_delete)
    if json:
        print_json(
            {"deleted": to_delete, "trimmed": trimmed, "freed_bytes": freed, "dry_run": dry_run}
        )
        return
    if to_delete:
        out.print(f"{'Would delete' if dry_run else 'Deleted'} {_named(to_delete)}.")
    if trimmed:
        out.print(f"{'Would drop' if dry_run else 'Dropped'} the old part of {_named(trimmed)}.")
    if freed:
        out.print(f"Freed {byte_size(freed)}.")
    if not to_delete and not trimmed:
        out.print("Nothing to prune.")


def _named(run_ids: list[int]) -> str:
    return f"run{'s' if len(run_ids) > 1 else ''} {', '.join(map(str, run_ids))}"
