"""An executor whose tokens depend on every cache entry that it reads, so that a page wrongly
shared, freed or copied changes the output. `expected_output` gives the same with no cache."""

from collections import deque
from copy import deepcopy
from itertools import pairwise
from random import Random

from engine_bridge.step.executor import ExecutorInfo
from engine_bridge.step.layout import CacheGroup, CacheLayout
from engine_bridge.step.plan import NULL_BLOCK, StepResult, logit_rows
from engine_bridge.step.request import Guess, Logprobs, Token

PAGE = 16
WINDOW = 24
VOCAB = 1000

FULL = CacheGroup("full", (0,), 64)
SLIDING = CacheGroup("window", (1,), 64, WINDOW)
RECURRENT = CacheGroup("recurrent", (2,), 48)
LAYOUTS = {
    name: CacheLayout(PAGE, 64, groups)
    for name, groups in {
        "full": (FULL,),
        "window": (SLIDING,),
        "window and full": (SLIDING, SLIDING, FULL),
        "recurrent and full": (RECURRENT, RECURRENT, FULL),
        "all three": (FULL, SLIDING, RECURRENT),
    }.items()
}


def first_visible(group, position):
    return max(0, position - WINDOW + 1) if group.kind == "window" else 0


def chain(state, token):
    return hash((state, token))


def expected_output(prompt, count):
    state, output = 0, []
    for token in prompt:
        state = chain(state, token)
    for _ in range(count):
        output.append(state % VOCAB)
        state = chain(state, output[-1])
    return output


class LedgerExecutor:
    """Each position's entry is a hash of all tokens up to it. Steps run when they are collected."""

    def __init__(self, layout, blocks, clock, draft_tokens=0, right=0.8):
        """`right` is the chance of each guessed token."""
        self.info = ExecutorInfo(
            model="ledger",
            device="none",
            dtype="none",
            kernels="none",
            vocab_size=VOCAB,
            eos_tokens=frozenset(),
            max_model_len=512,
            max_chunk=1024,
            max_seats=16,
            draft_tokens=draft_tokens,
            layout=layout,
            blocks=blocks,
        )
        self.clock, self.right, self.rng = clock, right, Random(0)
        self.checking = False  # the start-up profile reads pages that it never wrote
        self.fail_next = None
        self.lost = set()  # requests of a failed step, whose next may already be in flight
        self.before = None
        self.faults = []  # an assertion here would only fail the step's requests
        self.pool, self.last, self.queue = {}, {}, deque()

    def guesser(self, request):
        def guess(count):
            truth = expected_output(request.tokens, count)
            tokens = [token + (self.rng.random() >= self.right) for token in truth]
            return Guess(len(request.tokens), tokens, 8)

        return guess

    def forward(self, plan):
        rows = []
        for place, span in enumerate(plan.spans):
            request, chunk = span.request, slice(span.start, span.start + span.count)
            tokens = [None, *span.drafts] if place < plan.decodes else request.tokens[chunk]
            tables = deepcopy(request.tables)
            rows.append((request, tables, span.start, tokens, span.samples, span.checkpoint))
        self.expect(rows, "an empty step")
        self.expect(len({row[0].slot for row in rows}) == len(rows), "a batch slot used twice")
        others = [row for earlier, *_ in self.queue for row in earlier] + rows
        read = [(row[0], self.touched(*row[1:4], reading=True)) for row in others]
        for row in rows:
            written = self.touched(*row[1:4], reading=False)
            clash = any(written & blocks for request, blocks in read if request is not row[0])
            self.expect(not clash, "a write to a block that another request is using")
        logits = sum(len(span.scored) + len(span.drafts) + span.samples for span in plan.spans)
        most = logit_rows(self.info.max_seats, self.info.draft_tokens)
        self.expect(logits <= most, "more rows of logits than there is room for")
        self.queue.append((rows, list(plan.copies), [span.scored for span in plan.spans]))

    def sample(self):
        pass

    def collect(self):
        rows, copies, scored = self.queue.popleft()
        time = 5 + 0.2 * sum(len(row[3]) for row in rows)
        self.clock.wait_until(self.clock() + time / 1000)
        if self.fail_next:
            error, self.fail_next = self.fail_next, None
            self.lost = {row[0] for row in rows}
            raise error
        for source, target in copies:
            self.pool[target] = dict(self.pool[source])
        sampled, scores = [], {}
        for place, (request, tables, start, tokens, samples, checkpoint) in enumerate(rows):
            state = None if request in self.lost else self.read(tables, start)
            decodes, drawn, missed = tokens[0] is None, [], False
            for at, token in enumerate(tokens, start):
                state = chain(state, self.last.get(request.slot) if token is None else token)
                missed = missed or bool(drawn and token != drawn[-1])
                if not missed and (decodes or (samples and at + 1 == start + len(tokens))):
                    drawn.append(state % VOCAB)
                if at in scored[place]:  # its rank is what the position would draw
                    scores.setdefault(place, []).append(Logprobs(0.0, state % VOCAB, ()))
                self.write(tables, at, state)
                if checkpoint and checkpoint.position == at + 1:
                    self.pool |= {block: {"state": state} for block in checkpoint.blocks.values()}
            if drawn:
                self.last[request.slot] = drawn[-1]
            sampled.append(list(map(Token, drawn)))
        return StepResult(sampled, time, scores=scores)

    def expect(self, condition, fault):
        if self.checking and not condition:
            self.faults.append(fault)

    def touched(self, tables, start, tokens, reading):
        blocks, last = set(), (start + len(tokens) - 1) // PAGE
        for group, table in zip(self.info.layout.groups, tables, strict=True):
            first = (first_visible(group, start) if reading else start) // PAGE
            blocks.update(table if group.kind == "recurrent" else table[first : last + 1])
        return blocks

    def read(self, tables, start):
        """The state before `start`, which every group must agree on."""
        states = set() if start else {0}
        for group, table in zip(self.info.layout.groups, tables, strict=True):
            if start and group.kind == "recurrent":
                states.add(self.pool.get(table[0], {}).get("state"))
            elif start:
                first = first_visible(group, start)
                seen = [self.pool.get(table[at // PAGE], {}).get(at) for at in range(first, start)]
                self.expect(None not in seen, "a visible position is missing")
                if None not in seen:
                    links = pairwise(seen)
                    self.expect(all(a[1] == b[0] for a, b in links), "pages of unlike prefixes")
                    states.add(seen[-1][1])
        self.expect(len(states) == 1, "the groups disagree")
        self.before = min(states, key=str, default=None)
        return self.before

    def write(self, tables, at, state):
        for group, table in zip(self.info.layout.groups, tables, strict=True):
            block = table[0 if group.kind == "recurrent" else at // PAGE]
            self.expect(NULL_BLOCK < block <= self.info.blocks, "a block outside the pool")
            if group.kind == "recurrent":
                self.pool[block] = {"state": state}
            else:
                if at % PAGE == 0 or block not in self.pool:
                    self.pool[block] = {}
                self.pool[block][at] = (self.before, state)
        self.before = state
