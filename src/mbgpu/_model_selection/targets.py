"""The classes or responses of a supervised model, and the error of predictions of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mbgpu._types import Array


def compute_column_units(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return a power of two near each column's largest magnitude, ignoring NaN.

    Dividing by it is exact, and the squares of the quotients neither overflow nor underflow.
    """
    _, exponents = np.frexp(np.fmax.reduce(np.abs(values), axis=0, initial=0))
    units: NDArray[np.float64] = 2.0 ** (exponents - 1.0)
    return units


class Target(NamedTuple):
    """The training classes or responses, on the host."""

    names: pd.Index  # Of the classes or responses
    is_class: bool
    is_vector: bool
    values: Array  # (samples, names): indicators or responses; NaN for a sample without data

    def decode_classes(self, codes: Array, is_valid: Array) -> Array:
        """Return the class names of `codes`, with None where `is_valid` is False."""
        labels = self.names.to_numpy()[codes]
        return labels if is_valid.all() else np.where(is_valid, labels.astype(object), None)

    def rescale_values(self, values: Array) -> Array:
        """Divide responses or predictions by units in which their squares stay in range."""
        return values if self.is_class else values / compute_column_units(self.values)

    def compute_losses(self, rows: Array, decisions: Array) -> Array:
        """Return (..., rows, names): misclassifications by class, or rescaled squared errors."""
        if not self.is_class:
            return self.rescale_values(decisions - self.values[rows]) ** 2
        return self.values[rows] * (decisions.argmax(axis=-1)[..., None] != range(len(self.names)))

    def compute_totals(self, rows: Array) -> Array:
        """Return the denominators of the summed losses: class sizes, or sums of squares."""
        values = self.rescale_values(self.values[rows])
        if self.is_class:
            return values.sum(axis=0)
        return len(values) * np.var(values - values[:1], axis=0)

    def compute_error_weights(self, rows: Array) -> Array:
        """Return the weights that turn summed losses into the mean error over `names`."""
        totals = self.compute_totals(rows)
        return 1 / np.where(totals, totals, np.inf) / (int(np.count_nonzero(totals)) or 1)

    def compute_error(self, rows: Array, decisions: Array) -> float:
        """Return the balanced error rate or the mean of 1 - Q2; NaN if it is undefined."""
        if not (rows.size and self.compute_totals(rows).any()):
            return np.nan
        losses = self.compute_losses(rows, decisions).sum(axis=0)
        return float(losses @ self.compute_error_weights(rows))

    def compute_block_error(self, rows: Array, decisions: Array, is_unmeasured: Array) -> float:
        """Return a block's error on the test `rows` that have it, comparable with the chance level.

        `is_unmeasured` marks the classes that have no sample in the block. It never predicts those,
        so each counts as an error of 1. An error within a single class is undefined.
        """
        error = self.compute_error(rows, decisions)
        if not (self.is_class and is_unmeasured.any()):
            return error
        n_measured = np.count_nonzero(self.compute_totals(rows))
        if n_measured < 2:
            return np.nan
        n_unmeasured = np.count_nonzero(is_unmeasured)
        return float((error * n_measured + n_unmeasured) / (n_measured + n_unmeasured))

    def compute_standard_error(self, rows: Array, losses: Array, units: Array) -> float:
        """Return the standard error of `compute_error`, a mean of ratios, by linearization.

        `units` holds the group or sample of each of `rows`, which are not independent within one.
        """
        values = self.rescale_values(self.values[rows])
        contributions = values if self.is_class else (values - values.mean(axis=0)) ** 2
        if not (totals := self.compute_totals(rows)).any():
            return np.nan
        ratios = losses.sum(axis=0) / np.where(totals, totals, np.inf)
        influences = (losses - ratios * contributions) @ self.compute_error_weights(rows)
        return float(np.linalg.norm(np.bincount(units, influences)))
