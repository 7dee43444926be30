"""The resolution at which values were stored, estimated from the values alone."""

import numpy as np
from numpy.typing import NDArray

_WINDOW_LENGTH = 256


def estimate_rounding_errors(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the largest standard deviation of rounding error that each column's values allow.

    The rounding step is at most the least difference between distinct values. That is taken within
    windows of the sorted values, since the step of a floating-point format grows with magnitude.
    No particular step is assumed, so this also covers a converter's gain and a change of units.
    """
    differences = np.diff(np.sort(values, axis=0), axis=0)
    differences[differences == 0] = np.inf
    windows = np.array_split(differences, max(len(differences) // _WINDOW_LENGTH, 1))
    steps = np.stack([window.min(axis=0) for window in windows])
    steps = np.where(np.isfinite(steps), steps, steps.min(axis=0))
    return np.sqrt(np.mean(np.where(np.isfinite(steps), steps, 0) ** 2, axis=0) / 12)
