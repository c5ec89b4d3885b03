"""`stepdeck servers`"""

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import print_json
from console.commands.common.progress import working
from console.commands.common.report_flags import print_report
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.kinds.servers import ServerFinding, server_summaries
from recipes.monitor.server_rows import stored_findings
from recipes.reports.content.servers import servers_report
from recipes.stored import StoredRun
from storage.history import History


def command(
    run: RangeArgument = "last",
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """A row for each server: load, latency, stall time, hit rate, policy and version.

    It also names a server that is slow for its work, has a skewed load, or another policy.
    """
    with History(load_settings(db=db).db, create=False) as history:
        with working():
            stored = StoredRun.recorded(history, on_server(run, server))
            found = server_summaries(stored)
            findings = stored_findings(stored, found) if stored.is_fleet else {}
            for each in found:
                each.findings = [
                    ServerFinding(f.title, f.evidence, f.remedy, f.note)
                    for f in findings.get(each.server, ())
                ]
        if as_json:
            print_json(found)
        else:
            print_report(servers_report(stored, found), everything=True)
