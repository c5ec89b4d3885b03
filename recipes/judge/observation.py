"""All that one trial's clients and engine recorded."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from engine_bridge.protocol.boot import AnyEvent, Boot
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.samples import Sample
from recipes.judge.steps import injection_window
from recipes.load.schema.cells import Cell, InjectCell
from recipes.load.workloads.calls import Call


@dataclass(kw_only=True)
class Observation:
    cell: Cell
    calls: list[Call]
    tag: str = ""  # a request's id is this and its name
    policy: dict[str, Any] | None = None  # as the server reported it
    events: list[AnyEvent] = field(default_factory=list)  # none from another kind of server
    boot: Boot | None = None  # whose events those are
    after_seq: int = 0  # the boot's last event before the trial
    dropped_events: int = 0
    restarted: bool = False
    policy_changed: bool = False
    extrapolation: str | None = None  # of a simulation that went beyond its costs' range
    samples: tuple[Sample, Sample] | None = None  # another server's /metrics, before and after

    @cached_property
    def request_events(self) -> list[RequestEvent]:
        return [event for event in self.events if type(event) is RequestEvent]

    @cached_property
    def all_steps(self) -> list[StepEvent]:
        return [event for event in self.events if type(event) is StepEvent]

    @cached_property
    def injection_steps(self) -> list[StepEvent]:
        injected = {self.tag + call.name for call in self.calls if call.role == "injected"}
        events_of_injected = [event for event in self.request_events if event.client_id in injected]
        return injection_window(self.all_steps, events_of_injected)

    @property
    def steps(self) -> list[StepEvent]:
        """The steps that the step metrics cover."""
        windowed = isinstance(self.cell, InjectCell) and self.cell.window == "injection"
        return self.injection_steps if windowed else self.all_steps
