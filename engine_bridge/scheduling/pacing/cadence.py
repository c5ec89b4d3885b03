"""The pacing rule behind `prefill_schedule_interval`."""

from engine_bridge.protocol.reasons import Reason
from engine_bridge.scheduling.pacing.rule import Allowance, PacingRule, StepLoad


class Cadence(PacingRule):
    """Prefill on every Nth step, unless that keeps the queue from draining."""

    def allowance(self, load: StepLoad) -> Allowance:
        if load.step_counter % self.policy.prefill_schedule_interval == 0:
            return Allowance(self.policy.chunk, Reason.CADENCE_OPEN)
        if load.left_unstarted:
            return Allowance(self.policy.chunk, Reason.QUEUE_NOT_DRAINING)
        return Allowance(0, Reason.CADENCE_CLOSED)
