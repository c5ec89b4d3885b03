"""Fair shares on vLLM's real scheduler, in virtual time. It runs in vLLM's Python, and prints what
happened as JSON for test_shares.py."""

import json
from collections import Counter

from tests.vllm.in_process import Core  # isort: skip  (it sets variables that vLLM reads)

from engine_bridge.vllm_plugin import TENANT_FIELD, wire
from tests.engine_bridge.scheduling.share_cases import measure

STEP_S, TOKEN_S = 0.012, 0.00014


class Vllm:
    def __init__(self, core, **policy):
        self._core, self.now = core, 0.0
        core.core.abort_requests(list(core.scheduler.requests))
        while self.busy:
            core.step()
        core.core.reset_prefix_cache()
        assert core.ask(wire.Poll()).fault is None
        core.switch(chunk=1024, **policy)
        self._left = {}

    @property
    def busy(self):
        return bool(self._core.scheduler.has_requests() or self._core.core.batch_queue)

    def add(self, name, prompt, max_tokens, user, priority):
        self._core.add(name, prompt, max_tokens, priority, trace_headers={TENANT_FIELD: user})
        self._left[name] = len(prompt)

    def step(self):
        core = self._core
        core.plans, core.tokens = [], {}
        core.step()
        prompts = Counter()
        for plan in filter(None, core.plans):
            self.now += STEP_S + TOKEN_S * sum(count for _, count in plan)
            for name, count in plan:
                if self._left[name]:
                    prompts[name] += count
                    self._left[name] -= count
        return prompts, {name: count for name, count in core.tokens.items() if count}


def main():
    flags = {"max_model_len": 2048, "max_num_batched_tokens": 2048, "max_num_seqs": 16}
    core = Core(True, async_scheduling=True, num_gpu_blocks_override=4096, **flags)
    found = measure(lambda **policy: Vllm(core, **policy))
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
