"""Feeds known tokens to a backend through real plans, with no scheduler or sampler."""

import random

import torch

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.step.plan import NULL_BLOCK, Lane, Plan, Prefill, Sampling
from engine_bridge.support.arithmetic import ceil_div


def random_tokens(count, seed=0, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)


class Driver:
    def __init__(self, backend):
        self.backend = backend
        self.layout = backend.setup.layout
        self.free = list(range(1, backend.setup.blocks + 1))
        random.Random(0).shuffle(self.free)

    def lane(self, seat, tokens, prompt_tokens):
        pages = ceil_div(len(tokens), self.layout.page_tokens)
        tables = [
            [self.free.pop() for _ in range(1 if group.kind == "recurrent" else pages)]
            for group in self.layout.groups
        ]
        return Lane(seat, list(tokens), prompt_tokens, Sampling(), tables)

    @torch.inference_mode()
    def step(self, plan):
        """The step's logits. Pages behind a window are taken away first, as the allocator does."""
        firsts = [(prefill.lane, prefill.start) for prefill in plan.prefills]
        for lane, first in [*zip(plan.decodes, plan.positions, strict=True), *firsts]:
            for group, table in zip(self.layout.groups, lane.tables, strict=True):
                if group.kind == "window":
                    behind = max(0, first - group.window + 1) // self.layout.page_tokens
                    table[:behind] = [NULL_BLOCK] * behind
        batch = Batch.of(plan, self.layout)
        for row, lane in enumerate(plan.decodes):
            batch.tokens[row] = lane.tokens[plan.positions[row]]
        return self.backend.forward(batch).float().cpu().clone()

    def logits(self, sequences, chunk, decodes=4):
        """For each sequence [decodes + 1, vocab]: after its prompt, and after each later token.

        The last `decodes` tokens of each are decoded, beside the prompts that are still to come.
        """
        lanes = [self.lane(seat, s, len(s) - decodes) for seat, s in enumerate(sequences)]
        done = dict.fromkeys(lanes, 0)
        found = {lane: [] for lane in lanes}
        while running := [lane for lane in lanes if done[lane] < len(lane.tokens)]:
            decoding = [lane for lane in running if done[lane] >= lane.prompt_tokens]
            plan, budget = Plan(decoding, [done[lane] for lane in decoding], []), chunk
            for lane in running:
                if lane in decoding:
                    done[lane] += 1
                elif count := min(budget, left := lane.prompt_tokens - done[lane]):
                    plan.prefills.append(Prefill(lane, done[lane], count, samples=count == left))
                    done[lane] += count
                    budget -= count
            sampled = decoding + [prefill.lane for prefill in plan.prefills if prefill.samples]
            for lane, row in zip(sampled, self.step(plan), strict=True):
                found[lane].append(row)
        return [torch.stack(found[lane]) for lane in lanes]
