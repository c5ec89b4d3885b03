"""Fits the step-cost curve to a run, finds which terms are identifiable, and cross-validates it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.curve_fit import fit_curve, predicted_ms
from engine_bridge.step.timings import Floats, Timings
from engine_bridge.step.work import TERMS
from engine_bridge.telemetry.percentiles import percentile
from recipes.results.tuning import StepError

# Where the steps cannot tell two terms apart, the earlier one takes the cost of both.
_FIRST = ("base_ms", "prefill_token_ms", "decode_ms", "prefill_base_ms")
_TERM_ORDER = (*_FIRST, *(term for term in TERMS if term not in _FIRST))
_NO_STEPS = {True: "no step had prompt tokens", False: "no step had decodes"}

_GROUPS_PER_SHAPE = 4  # more of one shape add less and less: their errors go together
_KEPT_PER_SHAPE = 64
_LEAST_SPREAD = 1e-7
_COLLINEAR = 1e-7
_MOST_STANDARD_ERROR = (
    0.1  # a term's standard error, as a share of the time of the steps that it is in
)
_FOLDS = 3
_FOLD_GROUPS = 8  # neighbours are near copies, so they are held out together


@dataclass(frozen=True)
class Fit:
    curve: StepCurve
    unidentified: dict[str, str]
    errors: dict[str, StepError]


def fit_steps(timings: Timings) -> Fit:
    balanced = _balanced(timings)
    terms, unidentified = _identifiable(balanced)
    return Fit(fit_curve(balanced, terms, thorough=True), unidentified, _errors(timings, terms))


def fit_acceptance(steps: Sequence[StepEvent]) -> float:
    """The acceptance rate of speculative decoding: the chance for each draft token, up to the first
    rejection, that explains the accepted counts. A step's drafts are assumed to be spread evenly
    over the requests that had any."""
    from scipy.optimize import brentq  # slow to import, and few runs have drafts

    counts = [(step.draft_reqs, step.draft_tokens, step.accepted_tokens) for step in steps]
    requests, drafts, accepted = np.array(counts, float).T
    depths = np.arange(np.ceil((drafts / requests).max()))
    at_depth = np.clip(drafts - depths[:, None] * requests, 0, requests).sum(axis=1)
    return float(brentq(lambda chance: at_depth @ chance ** (depths + 1) - accepted.sum(), 0, 1))


def _balanced(timings: Timings) -> Timings:
    """The timings thinned and weighted, so that many like decode steps do not drown a few
    prefills."""
    sizes = np.rint(2 * np.log2(1 + timings.by_group(timings.amounts))).astype(np.int64)
    shapes = sizes @ 128 ** np.arange(len(TERMS))
    _, shape, counts = np.unique(shapes, return_inverse=True, return_counts=True)
    order = np.argsort(shape, kind="stable")
    place = np.empty_like(order)  # among the groups of its shape
    place[order] = np.arange(len(order)) - (counts.cumsum() - counts)[shape[order]]
    kept = place % np.ceil(counts / _KEPT_PER_SHAPE)[shape] == 0
    weights = np.sqrt(np.minimum(1.0, _GROUPS_PER_SHAPE / np.bincount(shape[kept])[shape]))
    return timings._replace(weights=weights).only(kept)


def _identifiable(timings: Timings) -> tuple[list[str], dict[str, str]]:
    """The terms that these steps can tell apart, and for each other term, why they cannot."""
    amounts = dict(zip(TERMS, timings.by_group(timings.amounts).T, strict=True))
    rows = np.sqrt(timings.weights) / timings.times_ms
    design = {term: _unit(amount * rows) for term, amount in amounts.items()}
    misses = np.abs(timings.times_ms / predicted_ms(fit_curve(timings), timings).clip(1e-9) - 1)
    spread = max(1.4826 * float(np.median(misses)), _LEAST_SPREAD)
    kept, causes = [_TERM_ORDER[0]], {}
    for term in _TERM_ORDER[1:]:
        present = amounts[term] > 0
        if not present.any():
            if term == "draft_token_ms":
                continue  # an engine with no drafts has no such cost to miss
            is_prefill = term.startswith("prefill")
            others = amounts["prefill_token_ms" if is_prefill else "decode_ms"].any()
            causes[term] = "the steps do not record context" if others else _NO_STEPS[is_prefill]
            continue
        known = np.column_stack([design[each] for each in kept])
        mix = np.linalg.lstsq(known, design[term])[0]
        own = float(np.linalg.norm(design[term] - known @ mix))
        doubt = spread / (max(own, _COLLINEAR) * np.sqrt(timings.weights[present].sum()))
        # Noise alone is no reason to leave a term out: another must be able to stand in for it.
        if own > 0.5 or (own > _COLLINEAR and doubt < _MOST_STANDARD_ERROR):
            kept.append(term)
        else:
            partner = kept[int(np.abs(mix).argmax())]
            causes[term] = f"the steps vary too little to tell it from {partner}, which covers it"
    return kept, causes


def _unit(column: Floats) -> Floats:
    return column / (float(np.linalg.norm(column)) or 1)


def _errors(timings: Timings, terms: list[str]) -> dict[str, StepError]:
    """The fit's errors by step class. Each group is predicted by a fit that left it out."""
    times = timings.times_ms
    block = min(_FOLD_GROUPS, max(1, len(times) // _FOLDS))
    folds = np.arange(len(times)) // block % _FOLDS
    predicted = np.zeros(len(times))
    for fold in np.unique(folds):
        held = folds == fold
        others = timings if held.all() else timings.only(~held)
        curve = fit_curve(_balanced(others), terms, thorough=True)
        predicted[held] = predicted_ms(curve, timings.only(held))
    prompt_steps = timings.by_group(timings.amount("prefill_base_ms"))
    prompts, decodes = prompt_steps > 0, timings.by_group(timings.amount("decode_ms")) > 0
    misses = np.abs(predicted / times - 1)

    def error(groups: NDArray[np.bool_], steps: Floats) -> StepError:
        return StepError(
            steps=int(steps[groups].sum()),
            median=percentile(np.sort(misses[groups]), 0.5),
            p90=percentile(np.sort(misses[groups]), 0.9),
            total=float(predicted[groups].sum() / times[groups].sum() - 1),
        )

    steps = timings.sizes.astype(float)
    classes = {
        "prompt": (prompts, prompt_steps),
        "prefill": (prompts & ~decodes, prompt_steps),
        "stall": (prompts & decodes, prompt_steps),
        "decode": (~prompts, steps),
        "all": (steps > 0, steps),
    }
    return {name: error(*each) for name, each in classes.items() if each[0].any()}
