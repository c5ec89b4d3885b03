from dataclasses import replace

import pytest
import torch

from engine_bridge.native.runtime.batch import Batch
from engine_bridge.native.runtime.cuda.model import TritonModel
from engine_bridge.native.runtime.sampler import sample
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
    "a penalty": Sampling(repetition_penalty=50.0),
    "min_tokens": Sampling(stop_tokens=frozenset(FAVOURITES), min_tokens=2),
}


@pytest.fixture(scope="module")
def model():
    shape = replace(TINY["llama"], vocab_size=VOCABULARY)
    return make_backend(shape, TritonModel, DTYPE, DEVICE, max_seats=2)


def draw(model, plan, logits):
    batch = Batch.of(plan, model.config.layout)
    step = model.prepare(batch)
    model.mark_prompts(batch)
    padded = torch.full((step.tier.sequences, VOCABULARY), torch.nan, device=DEVICE)
    padded[: len(logits)] = logits
    model.sample(padded, step)
    return model.drawn[: len(logits)].tolist(), batch


def ending(requests):
    return Plan([Span(request, 0, len(request.tokens), True) for request in requests])


@pytest.mark.parametrize("sampling", CASES.values(), ids=CASES)
def test_draws_what_the_reference_draws(model, sampling):
    requests = [
        Request.seated(1 - n, [9000], 1, replace(sampling, seed=2**62 + n), [[1]]) for n in range(2)
    ]
    plan = ending(requests)
    # Only the greedy cases carry anything from one draw to the next.
    for position in range(1, 2 if sampling.temperature else 4):
        logits = 3 * torch.randn(2, VOCABULARY, generator=torch.Generator().manual_seed(position))
        logits[:, FAVOURITES] = torch.tensor([14.5, 15.0, 14.0])
        found, batch = draw(model, plan, logits)
        fed = torch.tensor([request.tokens[-1] for request in requests])
        assert found == sample(logits, batch.draws, fed).tolist()
        assert model.last_tokens.tolist() == found[::-1]
        for request, token in zip(requests, found, strict=True):
            request.tokens.append(token)
        plan = Plan([Span(request, position) for request in requests], decodes=2)


def test_drafts_are_drawn_as_if_given_and_only_the_kept_ones_are_remembered():
    shape = replace(TINY["llama"], vocab_size=VOCABULARY)
    model = make_backend(shape, TritonModel, DTYPE, DEVICE, max_seats=2, draft_tokens=3)
    sampling = Sampling(repetition_penalty=100.0, stop_tokens=frozenset({10}), min_tokens=3)
    requests = [Request.seated(1 - n, [0], 1, sampling, [[1]]) for n in range(2)]
    logits = torch.zeros(8, VOCABULARY)
    logits[:, 10:20] = torch.arange(20.0, 10.0, -1)

    def yielded(plan):
        drawn, batch = draw(model, plan, logits[: len(plan.spans) + plan.draft_tokens])
        return [[token.id for token in tokens] for tokens in batch.by_sequence(drawn)]

    assert yielded(ending(requests)) == [[11], [11]]
    drafted = [decode_span(requests[0], 1, [12, 13, 10]), decode_span(requests[1], 1, [12, 14, 10])]
    assert yielded(Plan(drafted, 2)) == [[12, 13, 10, 14], [12, 13]]
    assert model.last_tokens.tolist() == [13, 14]
    drafted = [Span(requests[0], 5), decode_span(requests[1], 3, [10])]
    assert yielded(Plan(drafted, 2)) == [[15], [10, 14]]


def test_a_seat_forgets_its_last_request(model):
    logits = torch.zeros(1, VOCABULARY)
    logits[0, FAVOURITES] = torch.tensor([3.0, 2.0, 1.0])
    penalised = Sampling(repetition_penalty=10.0)
    assert draw(model, ending([Request.seated(0, [3], 1, penalised, [[1]])]), logits)[0] == [9000]
    assert draw(model, ending([Request.seated(0, [5], 1, penalised, [[1]])]), logits)[0] == [3]


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_any_logits_give_a_token_of_the_vocabulary(model, fill):
    samplings = [Sampling(), Sampling(temperature=1e300, top_k=3, top_p=0.5)]
    requests = [
        Request.seated(seat, [1], 1, sampling, [[1]]) for seat, sampling in enumerate(samplings)
    ]
    found, _ = draw(model, ending(requests), torch.full((2, VOCABULARY), fill))
    assert all(0 <= token < VOCABULARY for token in found)
