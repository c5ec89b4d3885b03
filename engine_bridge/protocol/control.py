"""Replies of the routes that change an engine."""

from typing import Any

from msgspec import Struct


class PolicyReply(Struct, kw_only=True, omit_defaults=True):
    """A reply of `/policy`. `applied` is false on a read."""

    applied: bool
    config: dict[str, Any]
    policy_version: int
    notices: list[str] = []  # what the new policy costs, which /status shows while it is in force


class Lease(Struct, kw_only=True):
    """One runner's claim on an engine. It keeps other runners out, and nobody else.

    A lease that ran out unreleased stays on show until the next switch or lease.
    """

    holder: str
    expired: bool  # its holder stopped renewing it, and may have left its own policy behind
    restore: dict[str, Any]  # the policy from before the holder's switches
    inherited_from: str | None = None  # the dead holder whose `restore` this lease took over
    restores: bool = False  # the engine itself puts `restore` back, live, when the lease ends
    number: int = 0  # new for each claim, so a holder can tell a renewal from a claim after a lapse
