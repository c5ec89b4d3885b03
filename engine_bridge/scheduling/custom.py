"""Loads and checks the scheduler class that `--scheduler-cls` names."""

import pkgutil

from engine_bridge.protocol.errors import BadInput
from engine_bridge.scheduling.scheduler import Scheduler


def scheduler_class(name: str | None) -> type[Scheduler]:
    if name is None:
        return Scheduler
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise BadInput(
            f"scheduler_cls {name} cannot be imported ({error!r}); "
            f"install it beside stepdeck, or put its folder on PYTHONPATH"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise BadInput(
            f"scheduler_cls {name} is not a subclass of {Scheduler.__module__}.Scheduler"
        )
    return found


def has_step_counter(scheduler: Scheduler) -> bool:
    counter = getattr(scheduler, "step_counter", None)
    return type(counter) is int and counter >= 0
