"""Third parties' pacing rules."""

from engine_bridge.scheduling.pacing import Allowance, PacingRule


class Sixteen(PacingRule):
    def allowance(self, load):
        return Allowance(16, "sixteen")


class Raises(PacingRule):
    def allowance(self, load):
        raise RuntimeError("a planted fault")
