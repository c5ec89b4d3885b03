"""Whether a stored run's servers and files are still as they were, so that it can go on."""

from engine_bridge.protocol.errors import BadInput
from recipes.runner.traits import Traits, changed_traits, engine_traits
from recipes.stored import StoredRun

_AGAIN = "put that back, or start a new run"


def check_unchanged(
    run: StoredRun, traits: dict[str, Traits], model: str | None, digests: dict[str, str | None]
) -> None:
    """`traits` are each arm's now, and `digests` those of each cell that has a trial to keep."""
    for arm, then in (run.context.traits or _traits_of_first_boot(run)).items():
        if changes := changed_traits(then, traits[arm]):
            raise BadInput(f"run {run.run_id} began on another engine: {changes}; {_AGAIN}")
    if run.record.model != model:
        raise BadInput(f"run {run.run_id} began on {run.record.model}, not {model}; {_AGAIN}")
    for cell, digest in digests.items():
        if run.context.digests.get(cell, digest) != digest:
            raise BadInput(
                f"the file of cell {cell!r} has changed since run {run.run_id} began; {_AGAIN}"
            )


def _traits_of_first_boot(run: StoredRun) -> dict[str, Traits]:
    """For a run that was stored with no traits, if all of its arms ran on one engine."""
    status = next((boot.status for boot in run.boots.values() if boot.status), None)
    if status is None or any(arm.url or arm.engine for arm in run.recipe.arms.values()):
        return {}
    return dict.fromkeys(run.recipe.arms, engine_traits(status))
