"""Where a tune's cost model comes from."""

from contextlib import suppress
from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.status import Status
from engine_bridge.simulator.cost import CostModel, load_cost
from recipes.results.tuning import Calibration
from recipes.runner.loads import Loads
from recipes.schema import Recipe, load_recipe
from recipes.schema.loading import BUNDLED
from recipes.tuning.calibration import calibrate, engine_sizes
from recipes.tuning.engine import TunedEngine
from recipes.tuning.stages import CALIBRATION
from recipes.tuning.workload import Traffic
from storage.history import History

# Without these, a change of chunk or seats cannot be predicted at all.
_VITAL_TERMS = {"decode_ms", "prefill_base_ms", "prefill_token_ms"}
_CALIBRATION_CONTEXT = 1600  # tokens that the bundled recipe needs


def cost_model(
    workload: Traffic,
    subject: TunedEngine,
    history: History,
    given: CostModel | None,
    proving: bool,
) -> tuple[CostModel, Calibration | None]:
    """The one given, or else from the stored run's own steps, or else from a run made now."""
    if subject.simulate:
        return given or load_cost(subject.simulate), None
    fit = None if given else _own_fit(workload, subject, history)
    if proving or not (given or fit):
        subject.start()
        assert subject.status
        for cell in workload.cells:  # a mistake in one should not wait for the calibration
            Loads(subject.status.max_model_len, history).of(cell, workload.recipe.seed)
        if not given and (fit is None or fit.unidentified.keys() & _VITAL_TERMS):
            made = subject.run(_calibration_recipe(subject.status), CALIBRATION, "Calibrating")
            fit = calibrate(history, made.run_id or 0)
    values = fit.cost if fit else given.model_dump(exclude_unset=True) if given else {}
    return CostModel.parse(values | (engine_sizes(subject.status) if subject.status else {})), fit


def _own_fit(workload: Traffic, subject: TunedEngine, history: History) -> Calibration | None:
    run, status = workload.run, subject.status
    if run and status and (run.model, run.device) == (status.model, status.device):
        subject.stages.say(CALIBRATION, f"Fitting a cost model to run {run.run_id}")
        with suppress(BadInput):  # it has too few steps
            return calibrate(history, run.run_id)
    return None


def _calibration_recipe(status: Status) -> Recipe:
    """The bundled one, made to fit an engine with a short context or low ceilings."""
    scale = min(1.0, min(engine_sizes(status).values()) / _CALIBRATION_CONTEXT)
    most = {"chunk": status.ceilings["max_chunk"], "max_num_seqs": status.ceilings["max_seats"]}

    def scaled(length: Any) -> Any:
        if isinstance(length, dict):
            return {level: scaled(each) for level, each in length.items()}
        return max(1, int(length * scale))

    recipe = load_recipe(BUNDLED / "calibration.toml").dump()
    for table in (recipe, *recipe["cells"]):
        table["policy"] |= {k: min(v, most[k]) for k, v in table["policy"].items() if k in most}
        table |= {
            k: scaled(v) for k, v in table.items() if k.endswith(("prompt_tokens", "output_tokens"))
        }
    return Recipe.parse(recipe)
