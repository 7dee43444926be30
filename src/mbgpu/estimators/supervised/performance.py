"""The labeled result of nested cross-validation."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbgpu._model_selection.folds import BlockPLSProblem
from mbgpu._model_selection.search import OutOfFoldPredictions
from mbgpu._types import Array


class Performance(NamedTuple):
    """What `performance` finds, on samples that had no part in their own model.

    The error is the mean over classes of the share that is misclassified (the balanced error), or
    the mean over responses of 1 - Q2.

    Attributes
    ----------
    error : float
    standard_error : float
        Of `error`, from how it varies among the samples or groups. It takes the folds' models as
        given, and so is a lower bound.
    chance : float
        The error of guessing.
    errors : DataFrame
        By repeat: the error of "all" blocks together, and of each block's own prediction. A class
        that has no sample in a block counts as missed by it. A block that has one class only, or
        constant responses, gets NaN.
    by_target : Series
        The error of each class or response.
    confusion : DataFrame or None
        The samples of each true class (rows) by their predicted class, averaged over the repeats.
    predictions : DataFrame
        By sample, with a column for each repeat, or for each repeat and response.
    frequencies : dict of Series
        By block, the share of 20 random halves of the samples that select each feature, at the
        folds' `keep`.
    """

    error: float
    standard_error: float
    chance: float
    errors: pd.DataFrame
    by_target: pd.Series
    confusion: pd.DataFrame | None
    predictions: pd.DataFrame
    frequencies: dict[Any, pd.Series]


def _tabulate_predictions(
    problem: BlockPLSProblem, predictions: OutOfFoldPredictions
) -> pd.DataFrame:
    target = problem.target
    samples = problem.dataset.labels
    columns = {}
    for repeat in range(len(predictions.errors)):
        mask = predictions.repeats == repeat
        values = np.full(target.values.shape, np.nan)
        values[predictions.rows[mask]] = predictions.decisions[0, mask]
        if target.is_class:
            labels = target.decode_classes(values.argmax(axis=1), ~np.isnan(values[:, 0]))
            columns[repeat + 1] = pd.Series(labels, samples)
        else:
            columns[repeat + 1] = pd.DataFrame(values, samples, target.names)
    return pd.concat(columns, axis=1, names=["repeat"])


def build_performance(
    problem: BlockPLSProblem, predictions: OutOfFoldPredictions, frequencies: list[Array]
) -> Performance:
    target = problem.target
    rows = predictions.rows
    decisions = predictions.decisions[0]
    losses = target.compute_losses(rows, decisions)
    totals = target.compute_totals(rows)
    confusion = None
    chance_error = 1.0
    if target.is_class:
        counts = target.values[rows].T @ np.eye(len(totals))[decisions.argmax(axis=1)]
        axes = target.names.rename("true"), target.names.rename("predicted")
        confusion = pd.DataFrame(counts * len(np.unique(rows)) / len(rows), *axes)
        chance_error = 1 - 1 / np.count_nonzero(totals)
    repeats = pd.RangeIndex(1, len(predictions.errors) + 1, name="repeat")
    target_errors = losses.sum(axis=0) / np.where(totals, totals, np.nan)
    return Performance(
        error=target.compute_error(rows, decisions),
        standard_error=target.compute_standard_error(rows, losses, problem.units[rows]),
        chance=float(chance_error),
        errors=pd.DataFrame(predictions.errors, repeats, ["all", *problem.dataset.block_names]),
        by_target=pd.Series(target_errors, target.names, name="error"),
        confusion=confusion,
        predictions=_tabulate_predictions(problem, predictions),
        frequencies={
            table.name: pd.Series(values, table.features, name="frequency")
            for (table, _), values in zip(problem.dataset.blocks, frequencies, strict=True)
        },
    )
