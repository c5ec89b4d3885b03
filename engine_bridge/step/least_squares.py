"""Non-negative least squares. scipy has it, but vLLM's process may not import scipy."""

import numpy as np

from engine_bridge.step.timings import Floats

_RIDGE = 1e-12  # columns that cannot be told apart share their cost
_TOLERANCE = 1e-11
_BLOCK_TRIES = 3
_MOST_PIVOTS = 200


def non_negative_fit(columns: Floats, targets: Floats) -> Floats:
    """By block principal pivoting (Judice and Pires, 1994), which takes only a few solves."""
    gram = columns.T @ columns
    lengths = np.sqrt(gram.diagonal())
    free = lengths > 0
    lengths[~free] = 1
    gram /= lengths * lengths[:, None]
    gram.flat[:: len(gram) + 1] += _RIDGE
    wanted = targets @ columns / lengths
    tolerance = _TOLERANCE * np.abs(wanted).max()
    fewest, tries = len(gram) + 1, _BLOCK_TRIES
    for _ in range(_MOST_PIVOTS):
        found = np.zeros(len(gram))
        found[free] = np.linalg.solve(gram[free][:, free], wanted[free])
        wrong = (np.where(free, found, gram @ found - wanted) < -tolerance).nonzero()[0]
        if not len(wrong):
            break
        tries = _BLOCK_TRIES if len(wrong) < fewest else tries - 1
        fewest = min(fewest, len(wrong))
        free[wrong if tries >= 0 else wrong[-1]] ^= True  # one at a time cannot go in circles
    return np.maximum(found, 0) / lengths
