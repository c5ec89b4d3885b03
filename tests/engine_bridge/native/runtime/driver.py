"""Feeds known tokens to a backend through real plans, with no scheduler or sampler."""

import random

import torch

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.step.plan import NULL_BLOCK, Plan, Span
from engine_bridge.step.request import Request, Sampling


def random_tokens(count, seed=0, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)


class Driver:
    def __init__(self, backend):
        self.backend = backend
        self.layout = backend.config.layout
        self.free = list(range(1, backend.config.blocks + 1))
        random.Random(0).shuffle(self.free)

    def request(self, slot, tokens, prompt_tokens):
        tables = self.layout.block_tables(len(tokens), iter(self.free.pop, None))
        return Request.in_slot(slot, list(tokens), prompt_tokens, Sampling(), tables)

    @torch.inference_mode()
    def step(self, plan):
        """The step's logits. Pages behind a window are taken away first, as the allocator does."""
        for span in plan.spans:
            request, first = span.request, span.start
            for group, table in zip(self.layout.groups, request.tables, strict=True):
                if group.kind == "window":
                    behind = max(0, first - group.window + 1) // self.layout.page_tokens
                    table[:behind] = [NULL_BLOCK] * behind
        batch = Batch.of(plan, self.layout)
        batch.feed([span.request.tokens[span.start] for span in plan.spans[: plan.decodes]])
        return self.backend.forward(batch).float().cpu().clone()

    def logits(self, sequences, chunk, decodes=4):
        """For each sequence [decodes + 1, vocab]: after its prompt, and after each later token.

        The last `decodes` tokens of each are decoded, beside the prompts that are still to come.
        """
        requests = [self.request(slot, s, len(s) - decodes) for slot, s in enumerate(sequences)]
        done = dict.fromkeys(requests, 0)
        found = {request: [] for request in requests}
        while running := [request for request in requests if done[request] < len(request.tokens)]:
            decoding = [request for request in running if done[request] >= request.prompt_tokens]
            plan, budget = Plan([Span(each, done[each]) for each in decoding], len(decoding)), chunk
            for request in running:
                if request in decoding:
                    done[request] += 1
                elif count := min(budget, left := request.prompt_tokens - done[request]):
                    plan.spans.append(Span(request, done[request], count, samples=count == left))
                    done[request] += count
                    budget -= count
            sampled = [span.request for span in plan.spans if span.samples]
            for request, row in zip(sampled, self.step(plan), strict=True):
                found[request].append(row)
        return [torch.stack(found[request]) for request in requests]
