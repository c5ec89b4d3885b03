"""Messages by which a screen hands work to another tab, through the app."""

from dataclasses import dataclass
from typing import Any

from textual.message import Message


@dataclass
class TryChange(Message):
    """Offer an A/B of this policy change."""

    assignments: str


@dataclass
class EditPolicy(Message):
    """Put this change into the policy form."""

    change: dict[str, Any]


@dataclass
class WhatIf(Message):
    """Offer to tune the policy for a stored run's traffic."""

    run_id: int


@dataclass
class Replay(Message):
    run_id: int
