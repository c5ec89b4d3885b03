from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.native.runtime.sampler import sample_rows
from engine_bridge.step.plan import Plan, Span, decode_span
from engine_bridge.step.request import Request, Sampling
from tests.engine_bridge.native.runtime.cuda.devices import DEVICE, DTYPE
from tests.engine_bridge.native.runtime.tiny import TINY, make_backend

VOCABULARY = 17_001  # two spans and part of a third
FAVOURITES = [3, 9000, 17_000]

CASES = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=0.9),
    "top-k": Sampling(temperature=3.0, top_k=5),
    "top-p": Sampling(temperature=1.2, top_p=0.8),
    "top-k, then top-p": Sampling(temperature=2.0, top_k=40, top_p=0.5),
    "top-p of almost nothing": Sampling(temperature=1.0, top_p=1e-300),
    "top-k past the vocabulary": Sampling(temperature=1.0, top_k=10**30),
    "min-p, then top-p": Sampling(temperature=4.0, min_p=0.2, top_p=0.9),
    "a penalty": Sampling(repetition_penalty=50.0),
    "presence": Sampling(presence_penalty=0.7),
    "a bias and frequency": Sampling(frequency_penalty=2.0, logit_bias=((17_000, 3.5), (3, -1.0))),
    "min_tokens": Sampling(stop_tokens=frozenset(FAVOURITES), min_tokens=2),
}


@pytest.fixture(scope="module")
def model():
    shape = replace(TINY["llama"], vocab_size=VOCABULARY)
    return make_backend(shape, TritonModel, DTYPE, DEVICE, max_seats=2)


def draw(model, plan, logits, masks=None):
    batch = Batch.of(plan, model.config.layout)
    step = model.prepare(batch, batch.by_draw(masks))
    model.sampler.send(batch, batch.by_draw(masks))
    padded = torch.full((step.tier.sequences, VOCABULARY), torch.nan, device=DEVICE)
    padded[: len(logits)] = logits
    model.sampler.sample(padded, step)
    return model.sampler.drawn[: len(logits)].tolist(), batch


def ending(requests):
    return Plan([Span(request, 0, len(request.tokens), True) for request in requests])


@pytest.mark.parametrize("sampling", CASES.values(), ids=CASES)
def test_draws_what_the_reference_draws(model, sampling):
    requests = [
        Request.in_slot(1 - n, [9000], 1, replace(sampling, seed=2**62 + n), [[1]])
        for n in range(2)
    ]
    plan = ending(requests)
    # Only the greedy cases carry anything from one draw to the next.
    for position in range(1, 2 if sampling.temperature else 4):
        logits = 3 * torch.randn(2, VOCABULARY, generator=torch.Generator().manual_seed(position))
        logits[:, FAVOURITES] = torch.tensor([14.5, 15.0, 14.0])
        found, batch = draw(model, plan, logits)
        fed = [request.tokens[-1] for request in requests]
        assert found == sample_rows(logits.numpy(), batch.draws, fed, {})[0]
        assert model.sampler.last_tokens.tolist() == found[::-1]
        for request, token in zip(requests, found, strict=True):
            request.tokens.append(token)
        plan = Plan([Span(request, position) for request in requests], decodes=2)


def test_drafts_are_drawn_as_if_given_and_only_the_kept_ones_are_remembered():
    shape = replace(TINY["llama"], vocab_size=VOCABULARY)
    model = make_backend(shape, TritonModel, DTYPE, DEVICE, max_seats=2, draft_tokens=3)
    sampling = Sampling(repetition_penalty=100.0, stop_tokens=frozenset({10}), min_tokens=3)
    requests = [Request.in_slot(1 - n, [0], 1, sampling, [[1]]) for n in range(2)]
    logits = torch.zeros(8, VOCABULARY)
    logits[:, 10:20] = torch.arange(20.0, 10.0, -1)

    def yielded(plan):
        drawn, batch = draw(model, plan, logits[: len(plan.spans) + plan.draft_tokens])
        return [[token.id for token in tokens] for tokens in batch.by_sequence(drawn)]

    assert yielded(ending(requests)) == [[11], [11]]
    drafted = [decode_span(requests[0], 1, [12, 13, 10]), decode_span(requests[1], 1, [12, 14, 10])]
    assert yielded(Plan(drafted, 2)) == [[12, 13, 10, 14], [12, 13]]
    assert model.sampler.last_tokens.tolist() == [13, 14]
    drafted = [Span(requests[0], 5), decode_span(requests[1], 3, [10])]
    assert yielded(Plan(drafted, 2)) == [[15], [10, 14]]


def test_masks_scored_tokens_and_counted_drafts_are_as_on_the_host():
    shape = replace(TINY["llama"], vocab_size=VOCABULARY)
    model = make_backend(shape, TritonModel, DTYPE, DEVICE, max_seats=2, draft_tokens=3)
    counting = Sampling(frequency_penalty=1.0, logprobs=5)
    preempted = Request.in_slot(0, [1, 9000, 9000], 1, counting, [[1]])
    scoring = Sampling(temperature=1.0, prompt_logprobs=0, logprobs=20)
    scored = Request.in_slot(1, [5, 6, 17_000, 7], 4, scoring, [[2]])
    logits = torch.randn(8, VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[:, [*FAVOURITES, 4]] = torch.tensor([6.0, 9.5, 6.0, 6.0])  # ties in and across spans
    mask = Random(0).randbytes(4 * 532)

    def step(plan, rows, masks):
        found, batch = draw(model, plan, logits[:rows], masks)
        batch.feed([9000] * plan.decodes)
        fed = batch.tokens[batch.sample_rows].tolist()
        tokens, expected = sample_rows(
            logits[:rows].numpy(), batch.draws, fed, batch.by_draw(masks)
        )
        assert batch.by_sequence(found) == batch.by_sequence(tokens)
        logprobs = model.sampler.read_logprobs(model.sampler.logprobs.cpu(), batch.draws)
        for row, wanted in expected.items():
            pairs = [[(each.rank, each.logprob), *each.top] for each in (logprobs[row], wanted)]
            assert np.allclose(*pairs, rtol=0, atol=1e-4)
        return found

    first = Plan([Span(preempted, 0, 3), Span(scored, 0, 2, False, scored=range(2))])
    assert step(first, 3, {}) == [9000, 6, 17_000]
    assert model.sampler.last_tokens.tolist() == [9000, 0]
    spans = [decode_span(preempted, 3, [9000, 3]), Span(scored, 2, 2, scored=range(2, 3))]
    *kept, known, masked = step(Plan(spans, 1), 5, {1: [mask]})
    assert (kept, known) == ([9000, 3, 4], 7)
    assert mask[masked // 8] >> masked % 8 & 1
    assert model.sampler.last_tokens.tolist() == [4, masked]


def test_a_slot_forgets_its_last_request(model):
    logits = torch.zeros(1, VOCABULARY)
    logits[0, FAVOURITES] = torch.tensor([3.0, 2.0, 1.0])
    penalised = Sampling(repetition_penalty=10.0)
    assert draw(model, ending([Request.in_slot(0, [3], 1, penalised, [[1]])]), logits)[0] == [9000]
    assert draw(model, ending([Request.in_slot(0, [5], 1, penalised, [[1]])]), logits)[0] == [3]


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_any_logits_give_a_token_of_the_vocabulary(model, fill):
    samplings = [Sampling(), Sampling(temperature=1e300, top_k=3, top_p=0.5)]
    requests = [
        Request.in_slot(slot, [1], 1, sampling, [[1]]) for slot, sampling in enumerate(samplings)
    ]
    found, _ = draw(model, ending(requests), torch.full((2, VOCABULARY), fill))
    assert all(0 <= token < VOCABULARY for token in found)
