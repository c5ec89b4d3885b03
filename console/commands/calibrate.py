"""`stepdeck calibrate`"""

from console.commands.common.flags import DbFlag, JsonFlag, RangeArgument, ServerFlag
from console.commands.common.output import err, note, out, print_json
from console.commands.common.progress import working
from console.session.settings import load_settings
from engine_bridge.support.times import on_server
from recipes.kinds.tuning.checking import calibrate_and_check
from recipes.reports.content.tuning import calibration_report
from recipes.reports.render.terminal import render_report
from recipes.stored import StoredRun
from storage.history import History


def command(
    run: RangeArgument = "last",
    server: ServerFlag = None,
    db: DbFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit the simulator's cost model to a run's steps. --json prints it as --simulate takes it."""
    with History(load_settings(db=db).db, create=False) as history, working("Fitting costs"):
        calibration = calibrate_and_check(
            stored := StoredRun(history, on_server(run, server), observed=True)
        )
    (err if as_json else out).print(render_report(calibration_report(calibration)))
    if as_json:
        print_json(calibration.cost)
    else:
        save = f"stepdeck calibrate {stored.pinned} --json > cost.json"
        note(f"\nTo use it: {save}, then --simulate cost.json", "muted")
