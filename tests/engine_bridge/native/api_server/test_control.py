"""The contract of the control routes, on our engine."""

from tests.contract.suite import *  # noqa: F403
