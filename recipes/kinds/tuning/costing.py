"""Where a tuning's cost model comes from."""

from contextlib import suppress

from engine_bridge.protocol.errors import BadInput
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.estimate import simulated_cost
from recipes.kinds.tuning.calibration import engine_sizes
from recipes.kinds.tuning.checking import calibrate_and_check
from recipes.kinds.tuning.engine import TunedEngine
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import load_recipe
from recipes.load.schema.loading import BUNDLED
from recipes.results.tuning import Calibration
from recipes.runner.loads import Loads
from recipes.runner.progress import Stage
from recipes.stored import StoredRun
from storage.history import History

_CALIBRATION = Stage(0.0, 0.2, "Calibrating")

# Without these, a change of chunk or batch slots cannot be predicted at all.
VITAL_TERMS = {"decode_ms", "prefill_base_ms", "prefill_token_ms"}


def cost_model(
    traffic: Traffic,
    engine: TunedEngine,
    history: History,
    given: CostModel | None,
    proving: bool,
) -> tuple[CostModel, Calibration | None]:
    """The model given, or else a fit to the stored run's steps, or else to a run made now."""
    if engine.simulate:
        if traffic.run and "simulate" not in engine.flags:
            return _stored_run_cost(traffic.run, engine, given, proving)
        return given or simulated_cost(engine.options, engine.found), None
    fit = None if given else _own_fit(traffic, engine)
    if proving or not (given or fit):
        engine.start()
        assert engine.status
        for cell in traffic.cells:  # a mistake in one should not wait for the calibration
            Loads(engine.status.max_model_len, history).of(cell, traffic.recipe.seed)
        if not given and (fit is None or fit.unidentified.keys() & VITAL_TERMS):
            made = engine.run(load_recipe(BUNDLED / "calibration.toml"), _CALIBRATION)
            fit = calibrate_and_check(StoredRun(history, made.run_id or 0))
    values = fit.cost if fit else given.model_dump(exclude_unset=True) if given else {}
    return CostModel.parse(values | (engine_sizes(engine.status) if engine.status else {})), fit


def _stored_run_cost(
    run: StoredRun, engine: TunedEngine, given: CostModel | None, proving: bool
) -> tuple[CostModel, Calibration | None]:
    """The cost model of a stored simulated run. Its file may have moved since, which matters only
    if an A/B run is to follow."""
    try:
        named = simulated_cost(engine.options, engine.found)
    except BadInput as error:
        if proving:
            raise BadInput(
                f"run {run.run_id} simulated a cost model that cannot be read now: {error}. "
                "The A/B run needs it: give its place with --simulate, or give --no-prove"
            ) from None
        if given or run.context.cost:
            return given or CostModel.parse(run.context.cost), None
        fit = calibrate_and_check(run)
        return CostModel.parse(fit.cost), fit
    return given or named, None


def _own_fit(traffic: Traffic, engine: TunedEngine) -> Calibration | None:
    run, status = traffic.run, engine.status
    if run and status and (run.record.model, run.record.device) == (status.model, status.device):
        engine.progress.announce(f"Fitting a cost model to {run.name}")
        with suppress(BadInput):  # it has too few steps
            return calibrate_and_check(run)
    return None
