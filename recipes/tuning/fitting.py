"""Step time as a sum of non-negative terms, fitted so that a few slow steps do not bend it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq, nnls

from engine_bridge.protocol.events import StepClass, StepEvent, step_class
from engine_bridge.step.work import TERMS, StepWork
from engine_bridge.telemetry.percentiles import percentile
from recipes.results.tuning import StepError

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# A step's terms, and the knee. Where the steps cannot tell two terms apart, the earlier one takes
# the cost of both.
_FIRST = ("base_ms", "prefill_token_ms", "decode_ms", "prefill_base_ms")
FITTED = (*_FIRST, *(term for term in TERMS if term not in _FIRST), "decode_knee_ms")
_KNEE = len(FITTED) - 1
_KNEES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
_KNEE_GAIN = 0.03  # how much of the error a knee must remove to be believed
_PREFILL_TOKENS, _DECODES = FITTED.index("prefill_token_ms"), FITTED.index("decode_ms")
_NO_STEPS = {True: "no step had prompt tokens", False: "no step had decodes"}

_STEPS_PER_SHAPE = 4  # more of one shape add little: their errors go together
_ROUNDS = 6
_HUBER = 1.345
_LEAST_SPREAD = 1e-7
_COLLINEAR = 1e-7
_MOST_DOUBT = 0.1  # a term's standard error, as a share of the time of the steps that it is in
_FOLDS = 5
_FOLD_STEPS = 8  # neighbours are near copies, so they are held out together


@dataclass(frozen=True)
class StepSamples:
    amounts: Floats  # for each step, how much it has of each term
    times_ms: Floats

    @classmethod
    def of(cls, steps: Sequence[StepWork], times_ms: Sequence[float]) -> "StepSamples":
        by_term = np.array([work.amounts() for work in steps], float).reshape(-1, len(TERMS))
        # Until a knee is chosen, its column counts every decode.
        columns = [TERMS.index(term) for term in (*FITTED[:_KNEE], "decode_ms")]
        return cls(np.ascontiguousarray(by_term[:, columns]), np.array(times_ms))

    def __len__(self) -> int:
        return len(self.times_ms)

    def __getitem__(self, rows: Mask) -> "StepSamples":
        return StepSamples(self.amounts[rows], self.times_ms[rows])

    def with_knee(self, knee: int) -> "StepSamples":
        amounts = self.amounts.copy()
        amounts[:, _KNEE] = np.maximum(amounts[:, _DECODES] - knee, 0)
        return StepSamples(amounts, self.times_ms)

    def weights(self) -> Floats:
        """Each step's weight, so that many similar decode steps do not drown a few prefills."""
        sizes = np.rint(2 * np.log2(1 + self.amounts[:, :_KNEE])).astype(np.int64)
        shapes = sizes @ 128 ** np.arange(_KNEE)
        _, shape, count = np.unique(shapes, return_inverse=True, return_counts=True)
        return np.minimum(1.0, _STEPS_PER_SHAPE / count[shape])


@dataclass(frozen=True)
class Fit:
    terms: dict[str, float]
    decode_knee: int
    unidentified: dict[str, str]
    errors: dict[str, StepError]


def fit_steps(samples: StepSamples) -> Fit:
    kept, unidentified = _identifiable(samples)
    if knee := _best_knee(samples, kept):
        samples, kept = samples.with_knee(knee), [*kept, _KNEE]
    terms = dict(zip(FITTED, _solve(samples, kept)[0].tolist(), strict=True))
    return Fit(terms, knee, unidentified, _errors(samples, kept))


def fit_acceptance(steps: Sequence[StepEvent]) -> float:
    """The chance for each draft, until the first miss, at which these steps would keep as many as
    they did. A step's drafts are taken to lie evenly on the decodes that had any."""
    counts = [(step.draft_reqs, step.draft_tokens, step.accepted_tokens) for step in steps]
    requests, drafts, accepted = np.array(counts, float).T
    depths = np.arange(np.ceil((drafts / requests).max()))
    at_depth = np.clip(drafts - depths[:, None] * requests, 0, requests).sum(axis=1)
    return float(brentq(lambda chance: at_depth @ chance ** (depths + 1) - accepted.sum(), 0, 1))


def _best_knee(samples: StepSamples, kept: list[int]) -> int:
    """The batch size at which decoding turns from memory-bound to compute-bound, or 0 if the steps
    show no such turn."""
    weights, decodes = samples.weights(), samples.amounts[:, _DECODES]

    def error(knee: int) -> float:
        tried, terms = (samples.with_knee(knee), [*kept, _KNEE]) if knee else (samples, kept)
        predicted = tried.amounts @ _solve(tried, terms)[0]
        return float(np.average(np.abs(predicted / tried.times_ms - 1), weights=weights))

    sizes = np.unique(decodes[decodes > 0])
    knees = [knee for knee in _KNEES if min((sizes <= knee).sum(), (sizes > knee).sum()) >= 3]
    errors = {knee: error(knee) for knee in knees if _DECODES in kept}
    best = min(errors, key=errors.__getitem__, default=0)
    straight = error(0)
    return best if best and errors[best] < straight * (1 - _KNEE_GAIN) - _LEAST_SPREAD else 0


def _solve(samples: StepSamples, kept: list[int]) -> tuple[Floats, float]:
    """Huber's regression on relative errors. Gives every term, and the errors' spread."""
    amounts, times = samples.amounts[:, kept], samples.times_ms
    units = np.maximum(amounts.max(axis=0), 1)
    weights, trust, scale = samples.weights(), np.ones(len(times)), times
    for _ in range(_ROUNDS):
        rows = np.sqrt(weights * trust) / scale
        found = nnls(amounts / units * rows[:, None], times * rows)[0] / units
        # Errors relative to the measured time would favour a model that is too fast.
        scale = np.maximum(amounts @ found, times / 100)
        errors = np.abs(times / scale - 1)
        spread = max(1.4826 * float(np.median(errors)), _LEAST_SPREAD)
        trust = np.minimum(1.0, _HUBER * spread / np.maximum(errors, _LEAST_SPREAD))
    values = np.zeros(len(FITTED))
    values[kept] = found
    return values, spread


def _identifiable(samples: StepSamples) -> tuple[list[int], dict[str, str]]:
    """The terms that these steps can tell apart, and for each other term, why they cannot."""
    weights = samples.weights()
    design = samples.amounts * (np.sqrt(weights) / samples.times_ms)[:, None]
    lengths = np.linalg.norm(design, axis=0)
    design /= np.where(lengths > 0, lengths, 1)
    _, spread = _solve(samples, list(range(_KNEE)))
    kept, causes = [0], {}
    for term, name in enumerate(FITTED[1:_KNEE], 1):
        present = samples.amounts[:, term] > 0
        if not present.any():
            if name == "draft_token_ms":
                continue  # an engine with no drafts has no such cost to miss
            is_prefill = name.startswith("prefill")
            others = samples.amounts[:, _PREFILL_TOKENS if is_prefill else _DECODES].any()
            causes[name] = "the steps do not record context" if others else _NO_STEPS[is_prefill]
            continue
        mix = np.linalg.lstsq(design[:, kept], design[:, term])[0]
        own = float(np.linalg.norm(design[:, term] - design[:, kept] @ mix))
        doubt = spread / (max(own, _COLLINEAR) * np.sqrt(weights[present].sum()))
        # Noise alone is no reason to leave a term out: another must be able to stand in for it.
        if own > 0.5 or (own > _COLLINEAR and doubt < _MOST_DOUBT):
            kept.append(term)
        else:
            partner = FITTED[kept[int(np.abs(mix).argmax())]]
            causes[name] = f"the steps vary too little to tell it from {partner}, which covers it"
    return kept, causes


def _errors(samples: StepSamples, kept: list[int]) -> dict[str, StepError]:
    """The fit's errors by step class. Each step is predicted by a fit that left it out."""
    block = min(_FOLD_STEPS, max(1, len(samples) // _FOLDS))
    folds = np.arange(len(samples)) // block % _FOLDS
    predicted = np.zeros(len(samples))
    for fold in range(_FOLDS):
        held = folds == fold
        predicted[held] = samples.amounts[held] @ _solve(samples[~held], kept)[0]
    found = np.array(list(map(step_class, *samples.amounts[:, [_PREFILL_TOKENS, _DECODES]].T)))
    classes = {name: found == name for name in get_args(StepClass)}
    classes["all"] = np.ones(len(samples), bool)
    misses = np.abs(predicted / samples.times_ms - 1)
    return {
        name: StepError(
            steps=int(rows.sum()),
            median=percentile(np.sort(misses[rows]), 0.5),
            p90=percentile(np.sort(misses[rows]), 0.9),
            total=float(predicted[rows].sum() / samples.times_ms[rows].sum() - 1),
        )
        for name, rows in classes.items()
        if rows.any()
    }
