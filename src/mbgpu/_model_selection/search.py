"""Tuning of `keep` for block PLS with the whole grid as one batch, and nested cross-validation."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbgpu._backends import get_itemsize, get_memory_budget
from mbgpu._model_selection.folds import BlockPLSProblem, Fold, stack_components
from mbgpu._model_selection.prediction import compute_decisions, count_votes, find_nearest_centroids
from mbgpu._model_selection.splits import SplitConfig, Splits
from mbgpu._solvers.block_pls_search import WarmStartCache
from mbgpu._types import Array, Callback, Progress
from mbgpu._validation.arguments import check_count
from mbgpu._validation.keep import is_sequence, resolve_block_mapping, validate_keep
from mbgpu.methods.block_pls import BlockPLSComponent, ComponentFitter

# The default candidates by number of blocks, for a few hundred combinations at most
_DEFAULT_CANDIDATES = (2, 5, 10, 20, 50, 100)
_REDUCED_CANDIDATES = {4: (2, 10, 30, 100), 5: (5, 20, 100)}
_MAX_GRID_SIZE = 10**6
_MAX_CLUSTERS = 20  # Of samples, whose errors give the standard errors
_N_HALF_SPLITS = 10  # Each gives two half-samples for the selection frequencies.


def build_grid(grid: Any, block_names: list[Any], feature_counts: list[int]) -> Array:
    """Return (points, blocks): every combination of the blocks' candidates, the sparsest first."""
    default = _REDUCED_CANDIDATES.get(len(block_names), _DEFAULT_CANDIDATES)
    if grid is None and len(block_names) > max(_REDUCED_CANDIDATES):
        points = np.minimum(np.array(default)[:, None], feature_counts)
    else:
        entries = (
            resolve_block_mapping("grid", grid, block_names)
            if isinstance(grid, Mapping)
            else [grid] * len(block_names)
        )
        candidates = []
        for entry, n_features in zip(entries, feature_counts, strict=True):
            entry = default if entry is None else entry if is_sequence(entry) else [entry]
            counts = (n_features if item is None else check_count("grid", item) for item in entry)
            candidates.append({min(count, n_features) for count in counts})
        if not 0 < (n_points := math.prod(map(len, candidates))) <= _MAX_GRID_SIZE:
            raise ValueError(
                f"grid gives {n_points:,} combinations; it must give from 1 to a million."
            )
        points = np.stack(np.meshgrid(*map(list, candidates)), axis=-1).reshape(n_points, -1)
    points = np.unique(points, axis=0)
    return points[np.argsort(np.sum(points / feature_counts, axis=1).round(12), kind="stable")]


def _compute_grid_losses(
    problem: BlockPLSProblem,
    fold: Fold,
    test: Array,
    components: list[BlockPLSComponent],
    grid: Array,
    warm_starts: WarmStartCache,
) -> Iterator[Array]:
    """Yield batches of (criteria, points, samples, columns of y) for the next component.

    The first criterion is the loss of the prediction. A vote has a second: the misclassification
    rate of the individual blocks.
    """
    n_blocks = len(fold.fits)
    n_train, n_targets = fold.y.shape
    target = problem.target
    is_present = fold.test_presence
    n_terms = (n_blocks + 1) * (len(components) + 2)
    entries_per_point = 3 * n_terms * (n_train + n_terms + n_targets)
    entries_per_point += 3 * n_blocks * n_targets * len(test)
    stage = ComponentFitter(fold.task, components, warm_starts)
    for train_scores, test_scores in stage.iter_candidate_scores(grid, entries_per_point):
        train_scores = stack_components(
            [*(component.scores for component in components), train_scores]
        )
        predictor = fold.fit_predictor(train_scores, problem.rule)
        test_scores = stack_components(
            [*(component.test_scores for component in components), test_scores]
        )
        if problem.rule != "vote":
            decisions = compute_decisions(problem.rule, predictor, test_scores, is_present)
            yield target.compute_losses(test, decisions)[None]
            continue
        votes = find_nearest_centroids(predictor, test_scores)
        indicators = target.values[test]
        block_losses = np.mean(is_present & (votes != indicators.argmax(axis=1)), axis=-2)
        vote_losses = target.compute_losses(test, count_votes(predictor, votes, is_present))
        yield np.stack([vote_losses, block_losses[..., None] * indicators])


def _is_within_standard_error(errors: Array, cluster_errors: Array) -> Array:
    """Mark the points that exceed the minimum by at most a standard error of the difference."""
    best = errors.argmin()
    n_clusters = cluster_errors.shape[1]
    excess = errors - errors[best]
    differences = cluster_errors - cluster_errors[best]
    squares = np.vecdot(differences, differences) - excess**2 / n_clusters
    variances = squares * n_clusters / max(n_clusters - 1, 1)
    return excess <= np.sqrt(np.maximum(variances, 0)) * (1 + 1e-4) + 1e-9


def search_grid(
    problem: BlockPLSProblem, splits: Splits, grid: Array, callback: Callback | None
) -> tuple[Array, Array]:
    """Return `keep` as (blocks, components), and the errors as (components, points).

    Given the earlier components, each takes the sparsest point within a standard error of the
    best. A vote hardly depends on an outvoted block, and that of two blocks not at all, so among
    such points the same must then hold for the error of the individual blocks.
    """

    def get_fold(index: int) -> Fold:
        return problem.build_fold(*splits[index])

    dataset = problem.dataset
    n_entries = len(splits) * dataset.n_samples * sum(dataset.feature_counts)
    if n_entries * get_itemsize(dataset.prototype) < get_memory_budget(dataset.prototype) / 8:
        get_fold = functools.cache(get_fold)
    test_rows = np.concatenate([test for _, test in splits])
    weights = problem.target.compute_error_weights(test_rows)
    units = np.unique(problem.units[test_rows])
    indicators = np.eye(min(len(units), _MAX_CLUSTERS))
    n_criteria = 2 if problem.rule == "vote" else 1
    errors = np.zeros((problem.n_components, n_criteria, len(grid)))
    keep: list[Array] = []
    fold_components: list[list[BlockPLSComponent]] = [[] for _ in splits]
    warm_starts: list[WarmStartCache] = [{} for _ in splits]
    for component_index in range(problem.n_components):
        cluster_errors = np.zeros((n_criteria, len(grid), len(indicators)), np.float32)
        for index, (_, test) in enumerate(splits):
            fold = get_fold(index)
            components = fold_components[index]
            if component_index:
                stage = ComponentFitter(fold.task, components, warm_starts[index])
                components.append(stage.fit_component(keep[-1]))
                del stage
                warm_starts[index].clear()
            clusters = indicators[np.searchsorted(units, problem.units[test]) % _MAX_CLUSTERS]
            start = 0
            for losses in _compute_grid_losses(
                problem, fold, test, components, grid, warm_starts[index]
            ):
                points = slice(start, start + losses.shape[1])
                start = points.stop
                sample_errors = losses @ weights
                errors[component_index, :, points] += sample_errors.sum(axis=-1)
                cluster_errors[:, points] += sample_errors @ clusters
            if callback:
                step = component_index * len(splits) + index + 1
                callback(
                    Progress("cross-validation", step, problem.n_components * len(splits), 0.0)
                )
        candidates = np.arange(len(grid))
        for totals, by_cluster in zip(errors[component_index], cluster_errors, strict=True):
            is_close = _is_within_standard_error(totals[candidates], by_cluster[candidates])
            candidates = candidates[is_close]
        keep.append(grid[candidates[0]])
    return np.transpose(keep), errors[:, 0].copy()


def compute_selection_frequencies(
    problem: BlockPLSProblem, keeps: list[Array], seed: int
) -> list[Array]:
    """Return, for each block, the fraction of random half-samples that select each feature.

    Folds overlap so much that they agree on noise too; halves do not (Meinshausen and Buhlmann,
    2010). The half-samples cycle through `keeps`.
    """
    dataset = problem.dataset
    splits = problem.generate_splits(SplitConfig(2, _N_HALF_SPLITS, seed), problem.rows)
    halves = [rows for rows, _ in splits if dataset.is_present[:, rows].sum(axis=1).min() > 1]
    counts = [np.zeros(n_features) for n_features in dataset.feature_counts]
    for rows, keep in zip(halves, itertools.cycle(keeps)):
        fold = problem.build_fold(rows, rows[:0])
        counts = list(map(np.add, counts, fold.find_selected_features(fold.fit_components(keep))))
    return [block_counts / (len(halves) or np.nan) for block_counts in counts]


class SearchConfig(NamedTuple):
    """Either a fixed `keep`, or the `grid` in which to search for it."""

    keep: Array | None  # (blocks, components)
    grid: Array | None  # (points, blocks)
    split_config: SplitConfig

    @classmethod
    def from_parameters(
        cls, keep: Any, grid: Any, split_config: SplitConfig, problem: BlockPLSProblem
    ) -> "SearchConfig":
        names = problem.dataset.block_names
        feature_counts = problem.dataset.feature_counts
        if not isinstance(keep, str):
            if grid is not None:
                raise ValueError('grid lists the candidates of keep="auto"; set that too.')
            counts = validate_keep(keep, names, feature_counts, problem.n_components)
            return cls(counts, None, split_config)
        if keep != "auto":
            raise ValueError(f"keep must be 'auto', None or numbers of features, not {keep!r}.")
        return cls(None, build_grid(grid, names, feature_counts), split_config)

    def select_keep(
        self, problem: BlockPLSProblem, rows: Array, callback: Callback | None
    ) -> tuple[Array, Array | None]:
        """Return `keep` for the training samples `rows`, and the errors of any search."""
        if self.keep is not None:
            return self.keep, None
        splits = problem.generate_splits(self.split_config, rows)
        return search_grid(problem, splits, self.grid, callback)


class SearchResult(NamedTuple):
    """The result of `keep="auto"`."""

    grid: Array  # (points, blocks)
    errors: Array  # (components, points)
    frequencies: list[Array]  # (features,) by block, from `compute_selection_frequencies`


class OutOfFoldPredictions(NamedTuple):
    """The test samples of all splits. Subset 0 is all blocks, and subset k + 1 block k alone."""

    rows: Array  # (predictions,)
    repeats: Array  # (predictions,): how often the sample was predicted before
    decisions: Array  # (subsets, predictions, columns of y)
    errors: Array  # (repeats, subsets)
    keeps: list[Array]  # By split


def cross_validate_nested(
    problem: BlockPLSProblem, search: SearchConfig, splits: Splits, callback: Callback | None
) -> OutOfFoldPredictions:
    """Repeat the whole procedure, including any search for `keep`, in each split."""
    target = problem.target
    is_present = problem.dataset.is_present
    n_blocks = len(is_present)
    subsets = np.vstack([np.ones(n_blocks, bool), np.eye(n_blocks, dtype=bool)])[:, :, None]
    keeps = []
    fold_decisions = []
    for step, (train, test) in enumerate(splits, 1):
        fold = problem.build_fold(train, test)
        keeps.append(search.select_keep(problem, train, None)[0])
        components = fold.fit_components(keeps[-1])
        train_scores = stack_components([component.scores for component in components])
        predictor = fold.fit_predictor(train_scores, problem.rule)
        test_scores = stack_components([component.test_scores for component in components])
        fold_decisions.append(
            [
                compute_decisions(problem.rule, predictor, test_scores, fold.test_presence & subset)
                for subset in subsets
            ]
        )
        if callback:
            callback(Progress("cross-validation", step, len(splits), 0.0))

    rows = np.concatenate([test for _, test in splits])
    repeats = pd.Series(rows).groupby(rows).cumcount().to_numpy()
    decisions = np.concatenate(fold_decisions, axis=1)
    is_tested = target.compute_totals(rows) > 0
    errors = np.empty((repeats.max() + 1, len(subsets)))
    for index, is_measured in enumerate((is_present & subsets).any(axis=1)):
        is_unmeasured = is_tested & (target.compute_totals(is_measured) == 0)
        for repeat in range(len(errors)):
            mask = is_measured[rows] & (repeats == repeat)
            errors[repeat, index] = target.compute_block_error(
                rows[mask], decisions[index, mask], is_unmeasured
            )
    return OutOfFoldPredictions(rows, repeats, decisions, errors, keeps)
