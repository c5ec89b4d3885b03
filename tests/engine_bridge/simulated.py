"""An engine on the bundled cost model, in virtual time."""

from itertools import count

from engine_bridge.core.engine import Engine
from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.simulator.cost import load_cost
from engine_bridge.simulator.executor import SimulatedExecutor
from engine_bridge.step.request import NewRequest
from engine_bridge.support.clocks import VirtualClock


class SimulatedEngine:
    def __init__(self, cost=None, scheduler_cls=None, executor=None, draft_tokens=0, **policy):
        self.clock, policy = VirtualClock(), Policy(**policy)
        cost = load_cost("rtx5090-qwen35").model_copy(update=cost or {})
        self.executor = (
            executor(self.clock)
            if executor
            else SimulatedExecutor(
                cost, EngineOptions(draft_tokens=draft_tokens), policy, self.clock
            )
        )
        self.engine = Engine(self.executor, policy, self.clock, scheduler_cls=scheduler_cls)
        self.steps, self.request_events, self.endings, self.outputs = [], [], {}, {}
        self._numbers = count()

    def send(self, prompt, max_tokens=1, stop_check=None, **keys):
        """`prompt` is its tokens, or the length of a cold one."""
        number = next(self._numbers)
        tokens = [number] * prompt if isinstance(prompt, int) else prompt
        self.engine.add(NewRequest(f"r{number}", tokens, max_tokens, **keys), stop_check)
        return f"r{number}"

    def start_decodes(self, streams, max_tokens=4000):
        names = [self.send(16, max_tokens) for _ in range(streams)]
        self.run(8)
        return names

    def run(self, steps=100_000, until=None):
        """The steps that it ran."""
        before = len(self.steps)
        for _ in range(steps):
            if self.engine.idle or until in self.endings:
                break
            output = self.engine.step()
            for name, token in zip(output.request_ids, output.tokens, strict=True):
                self.outputs.setdefault(name, []).append(token.id)
            self.endings |= {ending.request_id: ending for ending in output.endings}
            for event in self.engine.take_events():
                (self.steps if isinstance(event, StepEvent) else self.request_events).append(event)
        return self.steps[before:]

    def event(self, name, phase) -> RequestEvent:
        return next(e for e in self.request_events if (e.request_id, e.phase) == (name, phase))

    def ttft_ms(self, name):
        return (self.event(name, "first_token").time - self.event(name, "arrival").time) * 1000
