"""Messages by which a screen hands work to another tab, through the app."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from textual.message import Message

if TYPE_CHECKING:
    from recipes.monitor.findings import Finding
    from recipes.monitor.places import Place
    from recipes.reports.content.runs import Unsettled


@dataclass
class TryChange(Message):
    """Offer the ways to test a change. `place` is when the finding held; by default, now."""

    change: dict[str, Any]
    finding: "Finding | None" = None
    place: "Place | None" = None


@dataclass
class EditPolicy(Message):
    """Put this change into the policy form, or on a fleet's table into the rollout screen."""

    change: dict[str, Any]


@dataclass
class WhatIf(Message):
    """Offer to tune the policy for a stored run's traffic."""

    run_id: int


@dataclass
class RunOn(Message):
    """Offer to add repeats to a run until it is settled."""

    run: "Unsettled"


@dataclass
class EnterServer(Message):
    """Open one of the fleet's servers, on that tab."""

    name: str
    tab: str


@dataclass
class Replay(Message):
    run_id: int


@dataclass
class GoTo(Message):
    """Show that moment on the timeline: in a replay, if the screens no longer hold it."""

    place: "Place"


@dataclass
class FindRequests(Message):
    user: str


class ShowCache(Message):
    """Open the prefix cache's screen over the one in front."""
