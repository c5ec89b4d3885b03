"""Pacing: how many prompt tokens may a contended step carry, and why?"""

from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, Prompt, StepLoad

__all__ = ["Allowance", "PacingRule", "Prompt", "StepLoad"]
