"""The fitted state of a supervised estimator, built from the components of all samples."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends.arrays import get_host_dtype, reciprocal_or_zero, to_device, to_host
from mbgpu._model_selection.folds import BlockPLSProblem, Fold, stack_components
from mbgpu._model_selection.prediction import Predictor
from mbgpu._model_selection.search import SearchResult
from mbgpu._preprocessing.dataset import insert_nan_rows
from mbgpu._types import Array, warn_if_not_converged, warn_if_rank_deficient
from mbgpu._validation.names import format_names
from mbgpu.estimators.fitted_model import FittedBlock, FittedModel
from mbgpu.methods.block_pls import BlockPLSComponent, compute_rotations


class SupervisedState(NamedTuple):
    """On the host. A block's arrays have a row for each feature that its preprocessor keeps."""

    scores: Array  # (blocks, samples, components); NaN where a sample lacks the block
    weights: list[Array]  # (features, components), for the deflated block
    correlations: list[Array]  # (features, components), with the block's scores
    top_classes: list[Array] | None  # (features,): the class with the highest mean
    keep: Array  # (blocks, components)
    n_iter: int
    predictor: Predictor
    search_result: SearchResult | None


def average_block_scores(scores: Array) -> Array:
    """Average (blocks, samples, components) over the blocks that are not NaN for each sample."""
    counts = np.sum(~np.isnan(scores), axis=0).astype(scores.dtype)
    return np.nansum(scores, axis=0) / np.where(counts, counts, np.nan)


def _drop_null_components(
    components: list[BlockPLSComponent], n_requested: int
) -> list[BlockPLSComponent]:
    """Truncate at the first component without y scores, and warn of that or non-convergence."""
    components = list(itertools.takewhile(lambda component: component.scores[-1].any(), components))
    if not components:
        raise ValueError("No feature varies with y, so there are no components to find.")
    warn_if_rank_deficient(len(components), n_requested)
    for number, component in enumerate(components, 1):
        warn_if_not_converged(component.convergence, f"Component {number}")
    return components


def _find_top_classes(fold: Fold, block_index: int) -> Array:
    block = fold.task.blocks[block_index]
    indicators = fold.y * fold.train_presence[block_index, :, None]
    class_sizes = indicators.sum(axis=0)
    weights = to_device(indicators * reciprocal_or_zero(class_sizes), block.prototype)
    return np.where(class_sizes, to_host(block.rmatmat(weights)), -np.inf).argmax(axis=1)


def fit_final_model(
    problem: BlockPLSProblem, fold: Fold, keep: Array, search_result: SearchResult | None
) -> tuple[FittedModel, SupervisedState]:
    """Fit the components to `fold`, which holds all samples, and return the state to store."""
    dataset = problem.dataset
    components = _drop_null_components(fold.fit_components(keep), problem.n_components)
    all_scores = stack_components([component.scores for component in components])
    dtype = get_host_dtype(fold.task.blocks[0].prototype)
    scores = np.where(fold.train_presence[:, :, None], all_scores[:-1].mT, np.nan).astype(dtype)
    blocks = []
    weights = []
    correlations = []
    explained = []
    for k, ((table, _), fit) in enumerate(zip(dataset.blocks, fold.fits, strict=True)):
        weights.append(np.transpose([component.weights[k] for component in components]))
        loadings = np.transpose([component.loadings[k] for component in components])
        sum_of_squares = fit.centered.block.norm**2
        scaled_loadings = loadings * np.linalg.norm(all_scores[k], axis=1)
        norms = np.sqrt(to_host(fit.centered.block.compute_column_sums_of_squares()))
        correlations.append(np.clip(scaled_loadings * reciprocal_or_zero(norms)[:, None], -1, 1))
        explained.append(np.sum(scaled_loadings**2, axis=0) / (sum_of_squares or 1))
        blocks.append(
            FittedBlock(
                name=table.name,
                samples=dataset.labels,
                features=table.features,
                preprocessor=fit.preprocessor,
                specific=loadings.astype(dtype),
                weights=compute_rotations(weights[k], loadings).astype(dtype),
                sum_of_squares=sum_of_squares,
                imputer=fold.imputers[k],
            )
        )
    mean_scores = average_block_scores(scores)
    model = FittedModel(
        shares_rows=True,
        shared=insert_nan_rows(mean_scores, dataset.has_data),
        blocks=blocks,
        explained=np.array(explained, dtype),
        scale_factor=1.0,
        ppca=None,
        score_gram=to_host(mean_scores.T @ mean_scores),
        n_samples=len(mean_scores),
        regressions=None,
    )
    predictor = fold.fit_predictor(all_scores)
    top_classes = None
    if problem.target.is_class:
        top_classes = [_find_top_classes(fold, k) for k in range(len(blocks))]
    else:
        predictor = predictor._replace(centroids=predictor.centroids[..., :0])
    if search_result is not None:
        search_result = search_result._replace(errors=search_result.errors[: len(components)])
    return model, SupervisedState(
        scores=np.stack([insert_nan_rows(matrix, dataset.has_data) for matrix in scores]),
        weights=weights,
        correlations=correlations,
        top_classes=top_classes,
        keep=keep[:, : len(components)],
        n_iter=max(component.convergence.n_iter for component in components),
        predictor=predictor,
        search_result=search_result,
    )


def describe_fit(problem: BlockPLSProblem, fold: Fold) -> list[str]:
    """Return notes on the blocks that have little or no weight in predictions."""
    names = problem.dataset.block_names
    notes = []
    if fold.is_significant.any():
        notes += [
            f"Block {names[k]!r} tells no more of the target than chance does, so it counts "
            "only for samples that have no better block."
            for k in np.flatnonzero(~fold.is_significant & ~fold.is_confounded)
        ]
    cause = "lacks a class" if problem.target.is_class else "has a constant response"
    return notes + [
        f"Block {names[k]!r} has no weight: it {cause}, and does no better than chance."
        for k in np.flatnonzero(fold.is_confounded)
    ]


def describe_search(
    problem: BlockPLSProblem, keep: dict[Any, list[int]], n_points: int
) -> list[str]:
    """Return notes on the result and the limits of `keep="auto"`."""
    notes = [
        f"Chose keep={keep} by cross-validation of {n_points:,} combination(s) for each component."
    ]
    target = problem.target
    is_singleton = [len(np.unique(problem.units[mask])) == 1 for mask in target.values.T == 1]
    if target.is_class and any(is_singleton):
        unit = "sample" if problem.dataset.groups is None else "group"
        notes.append(
            f"A class of one {unit} is missed whenever that is held out: "
            f"{format_names(target.names[is_singleton])}."
        )
    return notes
