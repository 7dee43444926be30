"""Selection of the number of simultaneous components.

The components must end at an eigengap, since noise has none even if its features are correlated
(after Onatski 2010), and must predict held-out entries better than chance. Heteroscedastic noise
closes eigengaps, so they are also sought after equilibrating features and samples.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mbgpu._backends import eigh, qr
from mbgpu._backends.arrays import RANK_EPS, compute_column_norms, get_eps, take, to_device, to_host
from mbgpu._blocks import Block, VStackBlock
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._model_selection.reconstruction_error import (
    compute_leave_entry_out_errors,
    compute_max_leverages,
    concatenate_columns,
)
from mbgpu._preprocessing.block_imputation import DEFAULT_RANK
from mbgpu._preprocessing.dataset import AlignedDataset, group_by_pattern
from mbgpu._preprocessing.pipeline import PreprocessedDataset, preprocess_jointly
from mbgpu._types import Array, Callback, DataWarning, Progress, warn

_N_FOLDS = 5
_INITIAL_MAX_COMPONENTS = 20  # More are tried if these are inconclusive.
_MAX_FULL_SPECTRUM_SIZE = 2_000  # If both dimensions exceed this,
_MAX_PARTIAL_COMPONENTS = 100  # only this many components are examined.
_N_REFERENCE_GAPS = 10  # An eigengap is compared with this many following ones,
_MIN_GAP_RATIO = 3.0  # and must be this many times as wide.
_MIN_GAIN_WITHOUT_GAP = 0.05  # A component that lowers the error by this fraction needs no gap.
_MIN_SUPPORT = 0.25  # Support is 1 for a component of one block, 1 - r for two scores' difference.


class ComponentSelection(NamedTuple):
    n_components: int
    errors: pd.Series
    note: str
    is_at_limit: bool  # `n_components` is the largest number that could be tried.


def _concatenate(blocks: Sequence[Block], shares_rows: bool) -> Block:
    """Return the blocks as one matrix of samples by features."""
    return concatenate_columns(blocks) if shares_rows else VStackBlock(blocks)


def _compute_spectrum(block: Block) -> Array:
    """Return the squared singular values above rounding; of a large block, the leading ones."""
    tall = block if block.shape[0] >= block.shape[1] else block.transposed()
    if tall.shape[1] > _MAX_FULL_SPECTRUM_SIZE:
        axes = compute_leading_subspace(tall, _MAX_PARTIAL_COMPONENTS + _N_REFERENCE_GAPS + 1)
        return to_host(compute_column_norms(tall.matmat(axes))) ** 2
    eigenvalues = to_host(eigh(tall.compute_gram())[0])
    return eigenvalues[eigenvalues > 30 * get_eps(block.prototype) * eigenvalues[0]]


def _equilibrate_block(block: Block) -> Block:
    """Scale features, then samples, to similar norms. This keeps the rank and evens the noise."""
    for _ in range(2):
        squares = to_host(block.compute_column_sums_of_squares())
        tolerance = (RANK_EPS * get_eps(block.prototype)) ** 2 * squares.max()
        median = np.median(squares[squares > tolerance])
        factors = to_device((median / np.maximum(squares, median / 10)) ** 0.5, block.prototype)
        scaled = AffineBlock(block, AxisTransform(), AxisTransform(None, factors), implicit=True)
        block = scaled.transposed()
    return block


def _compute_gap_ratios(eigenvalues: Array) -> Array:
    """Return the gap after each eigenvalue, over that which the next gaps predict for noise.

    The ratio is infinite if too few eigenvalues follow.
    """
    gaps = -np.diff(np.log(eigenvalues))
    # Relative spacing of eigenvalues by their distance from the upper edge of a noise spectrum
    spacing = np.diff(np.arange(_N_REFERENCE_GAPS + 2) ** (2 / 3))[1:]
    ratios = np.full(len(eigenvalues), np.inf)
    for index in range(len(gaps) - 3):
        following = gaps[index + 1 : index + 1 + _N_REFERENCE_GAPS]
        ratios[index] = gaps[index] / max(np.median(following / spacing[: len(following)]), 1e-9)
    return ratios


def _compute_max_gap_ratios(block: Block) -> Array:
    """Return the larger gap ratios of `block` and, unless it is large, its equilibrated form."""
    ratios = _compute_gap_ratios(_compute_spectrum(block))
    if min(block.shape) <= _MAX_FULL_SPECTRUM_SIZE:
        equilibrated = _compute_gap_ratios(_compute_spectrum(_equilibrate_block(block)))
        equilibrated = np.nan_to_num(equilibrated[: len(ratios)], posinf=0)
        ratios[: len(equilibrated)] = np.maximum(ratios[: len(equilibrated)], equilibrated)
    return ratios


def _compute_means(block: Block) -> Array:
    """Return the column means by a product, which does not densify a sparse block."""
    weights = np.full((block.shape[0], 1), 1 / block.shape[0])
    return block.rmatmat(to_device(weights, block.prototype))[:, 0]


def _subtract_means(block: Block, means: Array) -> tuple[Block, Array]:
    """Return `block` minus small `means`, and the result's column sums of squares."""
    shifted = AffineBlock(block, AxisTransform(), AxisTransform(means), implicit=True)
    shift = to_host(means)
    squares = to_host(block.compute_column_sums_of_squares())
    change = block.shape[0] * shift * (shift - 2 * to_host(_compute_means(block)))
    squares = np.maximum(squares + change, 0)
    shifted.norm = float(np.sqrt(squares.sum()))
    return shifted, squares


def _group_test_rows(
    dataset: AlignedDataset, test_rows: list[Array]
) -> Iterator[tuple[Array, Array]]:
    """Yield the test rows that have the same blocks, and the indices of those blocks."""
    if not dataset.shares_rows:
        yield from ((rows, np.array([k])) for k, rows in enumerate(test_rows) if rows.size)
    elif dataset.observed_presence is None:
        yield test_rows[0], np.arange(len(test_rows))
    else:
        for pattern, rows in group_by_pattern(dataset.observed_presence[:, test_rows[0]]):
            yield test_rows[0][rows], np.flatnonzero(pattern)


def _assign_folds(data: PreprocessedDataset) -> list[Array]:
    """Return each block's fold numbers by row. Groups stay whole if there are two per fold."""
    rng = np.random.default_rng(0)
    folds = [rng.permutation(block.shape[0]) % _N_FOLDS for block in data.blocks]
    groups = data.dataset.observed_groups
    if groups is not None and groups.max() + 1 >= 2 * _N_FOLDS:
        folds = [rng.permutation(groups.max() + 1)[groups] % _N_FOLDS]
    return folds[:1] * len(data.blocks) if data.dataset.shares_rows else folds


def _cross_validate(
    data: PreprocessedDataset, max_leverages: Array, max_components: int, callback: Callback | None
) -> Array:
    """Return each feature's squared test error, for 0 to `max_components` components."""
    dataset = data.dataset
    blocks = data.blocks
    n_features = len(max_leverages)
    errors = np.zeros((n_features, max_components + 1))
    folds = _assign_folds(data)
    feature_blocks = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    for fold in range(_N_FOLDS):
        train = [block.take(np.flatnonzero(folds[k] != fold)) for k, block in enumerate(blocks)]
        # Without recentering, the mean of the training rows would predict the test rows.
        means = [_compute_means(block) * int(dataset.configs[0].center) for block in train]
        centered = [block for block, _ in map(_subtract_means, train, means)]
        concatenated = _concatenate(centered, dataset.shares_rows)
        axes = compute_leading_subspace(concatenated, max_components) if concatenated.norm else None
        test_rows = [np.flatnonzero(numbers == fold) for numbers in folds]
        for rows, block_indices in _group_test_rows(dataset, test_rows):
            test, squares = zip(
                *(_subtract_means(blocks[k].take(rows), means[k]) for k in block_indices),
                strict=True,
            )
            group_errors = np.concatenate(squares)[:, None]
            features = np.arange(n_features)
            if dataset.shares_rows:
                features = np.flatnonzero(np.isin(feature_blocks, block_indices))
            if axes is not None:
                group_axes = axes
                if len(features) < n_features:
                    n_axes = min(len(features), axes.shape[1])
                    group_axes = qr(take(axes, features, axis=0)[:, :n_axes])[0]
                model_errors = compute_leave_entry_out_errors(
                    concatenate_columns(test),
                    group_errors[:, 0],
                    group_axes,
                    max_leverages[features],
                )
                group_errors = np.hstack([group_errors, model_errors])
            padding = [(0, 0), (0, max_components + 1 - group_errors.shape[1])]
            errors[features] += np.pad(group_errors, padding, "edge")
        if callback:
            callback(Progress("cross-validation", fold + 1, _N_FOLDS, 0.0))
    return errors


def _minimize_cost(costs: Array, gap_ratios: Array) -> int:
    """Return the lowest-cost number that ends at an eigengap, plus the large gains after it."""
    candidates = 1 + np.flatnonzero(gap_ratios[: len(costs) - 1] > _MIN_GAP_RATIO)
    count = int(min([0, *candidates], key=costs.__getitem__))
    count += int(np.argmin(costs[count:] + _MIN_GAIN_WITHOUT_GAP * np.arange(len(costs) - count)))
    # Correlated noise would keep lowering the cost. If the gains end soon, half the ratio suffices.
    best = int(costs.argmin())
    if (
        count < best <= min(count + 3, len(gap_ratios))
        and gap_ratios[best - 1] > _MIN_GAP_RATIO / 2
    ):
        return best
    return count


def _count_supported(blocks: list[Block], is_present: Array, n_components: int) -> int:
    """Return `n_components` without the trailing components that are in no block's signal.

    Those are small discrepancies between one block and the imputed rows of another.
    """
    scores = compute_leading_subspace(concatenate_columns(blocks).transposed(), n_components)
    support = np.zeros(scores.shape[1])
    for block, rows in zip(blocks, is_present, strict=True):
        _, singular_values, directions = np.linalg.svd(to_host(block.rmatmat(scores)), False)
        total = block.norm**2
        residual = max(total - np.sum(singular_values**2), RANK_EPS * get_eps(scores) * total)
        noise_threshold = residual * (rows.sum() ** -0.5 + block.shape[1] ** -0.5) ** 2
        support += np.sum(directions[singular_values**2 > noise_threshold] ** 2, axis=0)
    return int(np.flatnonzero(support > _MIN_SUPPORT).max(initial=-1)) + 1


def _describe_selection(selected: int, best: int, max_tried: int, is_limited: bool) -> str:
    note = f"Chose {selected} component(s) by cross-validation."
    if selected == 0:
        note = "Found only noise: no component stands out, so there are no scores."
    if is_limited and best == max_tried:
        note += f" The held-out error still falls at {max_tried}, the most that was tried."
    elif best > selected:
        note += f" The held-out error falls until {best}, as it does for correlated noise."
    if best > selected or (is_limited and selected == max_tried):
        note += " Set n_components to get more."
    return note


def _select_once(data: PreprocessedDataset, callback: Callback | None) -> ComponentSelection:
    dataset = data.dataset
    concatenated = _concatenate(data.blocks, dataset.shares_rows)
    n_samples = concatenated.shape[0]
    eps = get_eps(concatenated.prototype)
    if n_samples < 2 * _N_FOLDS:
        raise ValueError(f"{n_samples} samples are too few to choose n_components; set it.")
    max_leverages = compute_max_leverages(data.preprocessors[: None if dataset.shares_rows else 1])
    gap_ratios = _compute_max_gap_ratios(concatenated)
    max_rank = max(round(max_leverages.sum()) - 1, 1)
    limit = min(max_rank, n_samples // 2)
    if min(concatenated.shape) > _MAX_FULL_SPECTRUM_SIZE:
        limit = min(limit, _MAX_PARTIAL_COMPONENTS)
    candidates = 1 + np.flatnonzero(gap_ratios[: min(limit, max_rank - 4)] > _MIN_GAP_RATIO)
    max_tried = min(_INITIAL_MAX_COMPONENTS, limit)
    while True:
        errors = _cross_validate(data, max_leverages, max_tried, callback)
        # In the geometric mean over features, a high-variance one has no more weight than others.
        errors = errors[errors[:, 0] > (RANK_EPS * eps) ** 2 * errors[:, 0].mean()]
        log_errors = np.log(np.clip(errors / errors[:, :1], 1000 * eps, 10)).mean(axis=0)
        # A component must gain one standard error of the gain under the null hypothesis.
        costs = log_errors + (8 / n_samples) ** 0.5 / len(errors) * np.arange(max_tried + 1)
        selected = _minimize_cost(costs, gap_ratios)
        best = int(costs.argmin())
        untried = candidates[candidates > max_tried]
        may_need_more = selected == max_tried or (untried.size and 2 * best > max_tried)
        if max_tried == limit or not may_need_more:
            break
        max_tried = min(max([2 * max_tried, *untried[:1]]), limit)
    if dataset.observed_presence is not None and selected:
        supported = _count_supported(data.blocks, dataset.observed_presence, selected)
        best = best if supported == selected else supported
        selected = supported
    index = pd.RangeIndex(max_tried + 1, name="components")
    curve = pd.Series(np.exp(log_errors), index, name="error")
    is_limited = max_tried < max_rank and not (selected == max_tried == len(gap_ratios))
    note = _describe_selection(selected, best, max_tried, is_limited)
    leading_ratios = gap_ratios[candidates[candidates <= _N_REFERENCE_GAPS] - 1]
    if not (selected or dataset.configs[0].scale) and np.any(leading_ratios > 2 * _MIN_GAP_RATIO):
        note += " High-variance features may hide components; try scale=True."
    return ComponentSelection(selected, curve, note, is_limited and selected == max_tried)


def select_n_components(
    dataset: AlignedDataset, callback: Callback | None
) -> tuple[ComponentSelection, PreprocessedDataset]:
    """Return the selection, and the dataset as preprocessed for that number of components."""
    data = preprocess_jointly(dataset, None, callback)
    selection = _select_once(data, callback)
    has_absent = dataset.observed_presence is not None
    # The errors of an approximate imputation are noise, which may hide or mimic components.
    is_approximate = any(dataset.has_missing) or (
        has_absent and selection.n_components > DEFAULT_RANK
    )
    imputation_rank = 0
    while selection.n_components > imputation_rank and (is_approximate or has_absent):
        imputation_rank = selection.n_components
        data = preprocess_jointly(dataset, imputation_rank, callback)
        if is_approximate:
            selection = _select_once(data, callback)
    if selection.n_components < imputation_rank:
        data = preprocess_jointly(dataset, selection.n_components, callback)
    if selection.is_at_limit:
        warn(selection.note, DataWarning)
    return selection, data
