"""Bootstrap resamples of a dataset, and alignment of their components with a reference."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from mbgpu._backends import to_numpy
from mbgpu._preprocessing.dataset import AlignedDataset, build_resample
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.pipeline import PreprocessedDataset, preprocess_jointly
from mbgpu._preprocessing.preprocessor import PreprocessingConfig
from mbgpu._types import Array, Callback, Progress, RankWarning


def match_components(similarities: Array) -> tuple[Array, Array, Array]:
    """Pair reference components (rows) with a resample's (columns) by absolute similarity.

    Return the row indices, the column indices, and the sign of each pair.
    """
    rows, columns = linear_sum_assignment(np.abs(similarities), maximize=True)
    return rows, columns, np.where(similarities[rows, columns] < 0, -1, 1)


def _align_loadings(loadings: Array, reference: Array) -> tuple[Array, Array]:
    """Return `loadings` in the order and signs of `reference`, and their congruences with it."""
    unit_reference = reference / np.linalg.norm(reference, axis=0)
    cosines = unit_reference.T @ (loadings / np.linalg.norm(loadings, axis=0))
    rows, columns, signs = match_components(cosines)
    aligned = np.zeros_like(reference)
    aligned[:, rows] = loadings[:, columns] * signs
    congruences = np.zeros(reference.shape[1])
    congruences[rows] = np.abs(cosines[rows, columns])
    return aligned, congruences


def _draw_rows(groups: Array, rng: np.random.Generator) -> Array:
    """Draw as many groups as there are, with replacement, and return their rows."""
    n_groups = groups.max() + 1
    counts = np.bincount(rng.integers(n_groups, size=n_groups), minlength=n_groups)
    return np.repeat(np.arange(len(groups)), counts[groups])


def _generate_resamples(
    data: PreprocessedDataset, rng: np.random.Generator
) -> Iterator[AlignedDataset]:
    """Yield resamples of the preprocessed blocks indefinitely, to be recentered and reweighted.

    Shared rows are drawn for all blocks at once, and other rows block by block.
    """
    dataset = data.dataset
    blocks = [
        LabeledBlock(table._replace(samples=None, features=None), fit.centered.block)
        for (table, _), fit in zip(dataset.blocks, data.observed_fits, strict=True)
    ]
    configs = [
        PreprocessingConfig(logratio=False, center=config.center, equalize=config.equalize)
        for config in dataset.configs
    ]
    row_counts = [labeled.block.shape[0] for labeled in blocks]
    if min(row_counts) < 2:
        raise ValueError("A block has only 1 sample, so there is nothing to resample.")
    is_present = dataset.observed_presence
    if is_present is None:
        is_present = np.ones((len(blocks), row_counts[0]), bool)
    groups = np.arange(is_present.shape[1]) if dataset.groups is None else dataset.observed_groups
    while True:
        if dataset.shares_rows:
            samples = _draw_rows(groups, rng)
            block_rows = [(np.cumsum(mask) - 1)[samples[mask[samples]]] for mask in is_present]
            drawn_presence = is_present[:, samples]
        else:
            block_rows = [_draw_rows(np.arange(n_rows), rng) for n_rows in row_counts]
            drawn_presence = None
        if all(len(rows) > 1 and rows.min() < rows.max() for rows in block_rows):
            drawn = list(map(LabeledBlock.take_rows, blocks, block_rows))
            yield build_resample(drawn, configs, drawn_presence)


class LoadingStatistics(NamedTuple):
    """The result of `bootstrap_loadings`."""

    congruences: Array  # (resamples, components)
    relative_errors: Array  # (features, components): RMS deviation over the component's norm
    frequencies: Array  # (features, components): the fraction of resamples with a nonzero loading


def bootstrap_loadings(
    data: PreprocessedDataset,
    refit: Callable[[PreprocessedDataset], tuple[Array, list[Array]]],
    reference: Array,
    n_resamples: int,
    seed: int,
    callback: Callback | None,
) -> LoadingStatistics:
    """Compare `reference` with the loadings of resamples.

    `refit` returns a resample's shared and specific factors. `reference` holds the stacked
    loadings of all blocks, for scores of unit norm.
    """
    resamples = _generate_resamples(data, np.random.default_rng(seed))
    congruences = []
    squared_errors, selection_counts = np.zeros((2, *reference.shape))
    for step in range(1, n_resamples + 1):
        with warnings.catch_warnings(action="ignore", category=RankWarning):
            factors = refit(preprocess_jointly(next(resamples), reference.shape[1], None))
        shared = to_numpy(factors[0]).astype(float)
        specific = np.vstack([to_numpy(factor).astype(float) for factor in factors[1]])
        scores, loadings = (shared, specific) if data.dataset.shares_rows else (specific, shared)
        aligned, congruence = _align_loadings(loadings * np.linalg.norm(scores, axis=0), reference)
        congruences.append(congruence)
        squared_errors += (aligned - reference) ** 2
        selection_counts += aligned != 0
        if callback:
            callback(Progress("bootstrap", step, n_resamples, float(congruence.min())))
    errors = np.sqrt(squared_errors / n_resamples) / np.linalg.norm(reference, axis=0)
    return LoadingStatistics(np.stack(congruences), errors, selection_counts / n_resamples)
