"""What a watching recorder is told to do."""

from msgspec import Struct

from engine_bridge.protocol.errors import BadInput
from recipes.monitor.limits import watched_limits


class WatchOptions(Struct, frozen=True):
    slo: str | None = None
    on_alert: str | None = None
    retention_days: float | None = None

    def __post_init__(self) -> None:
        watched_limits(self.slo)
        if self.on_alert is not None and not self.on_alert.strip():
            raise BadInput("--on-alert is empty; give a shell command")
