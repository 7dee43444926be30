"""Prediction of classes or responses from the blocks' scores, on the host.

Scores are (..., blocks, components, samples), and zero where a sample lacks the block. Leading axes
are a batch of models. `is_present` is (blocks, samples), and `y` has a column for each class or
response.
"""

from typing import NamedTuple

import numpy as np

from mbgpu._backends.arrays import reciprocal_or_zero
from mbgpu._preprocessing.dataset import group_by_pattern
from mbgpu._types import Array

_RIDGE = 1e-10  # Lets duplicate blocks share a coefficient.
_MIN_SAMPLES_PER_TERM = 2  # Of the joint regression, if some samples are incomplete


class Predictor(NamedTuple):
    """The training statistics that predictions need. Moments are D^T [D, y - means]."""

    centroids: Array  # (blocks, components, classes); NaN for a class that the block lacks
    correlations: Array  # (blocks, components), of the scores with those of y
    block_moments: Array  # (blocks, ...): for D = [1, a block's scores]
    joint_moments: Array  # For all scores, over the samples that have every block it uses
    means: Array  # Their dtype is the minimum precision of predicted responses.
    is_significant: Array  # (blocks,). Other blocks count only for samples without such a one.

    @property
    def vote_weights(self) -> Array:
        """Each block's mean absolute correlation, over the components that it has."""
        magnitudes = np.abs(self.correlations)
        return magnitudes.sum(axis=-1) / np.maximum(np.count_nonzero(magnitudes, axis=-1), 1)


def _add_intercept(scores: Array) -> Array:
    return np.concatenate([np.ones_like(scores[..., :1, :]), scores], axis=-2)


def _flatten_blocks(scores: Array) -> Array:
    return scores.reshape(*scores.shape[:-3], -1, scores.shape[-1])


def _compute_moments(terms: Array, y: Array) -> Array:
    return np.concatenate([terms @ terms.mT, terms @ y], axis=-1)


def fit_predictor(
    scores: Array,
    y_scores: Array,
    is_present: Array,
    y: Array,
    means: Array,
    is_significant: Array,
    is_confounded: Array,
    rule: str | None = None,
) -> Predictor:
    """Compute the fields that `rule` needs, or all. `y_scores` is (..., components, samples).

    `means` are those of `y`, and may be rounded.

    A block that `is_confounded` is not significant, and lacks a class or has a constant response.
    It would predict y from which samples were measured, so it gets no weight.
    """
    centroids = correlations = block_moments = joint_moments = None
    if rule in (None, "vote"):
        indicators = is_present[:, :, None] * y
        class_sizes = indicators.sum(axis=1, keepdims=True)
        centroids = scores @ (indicators / np.where(class_sizes, class_sizes, np.nan))
        mask = is_present.T.astype(float)
        y_squares = (y_scores**2 @ mask - (y_scores @ mask) ** 2 / is_present.sum(axis=1)).mT
        norms = np.sqrt(np.maximum(y_squares, 0) * np.vecdot(scores, scores))
        correlations = np.vecdot(scores, y_scores[..., None, :, :]) * reciprocal_or_zero(norms)
        correlations = np.where(is_confounded[:, None], 0.0, correlations)
    if rule != "vote":
        scores = np.where(is_confounded[:, None, None], 0.0, scores)
        block_moments = _compute_moments(_add_intercept(scores) * is_present[:, None, :], y - means)
    if rule in (None, "joint"):
        # A block of noise must not restrict the other blocks' regression to its own samples.
        is_excluded = is_confounded | (
            is_significant.any() & ~is_significant & ~is_present.all(axis=1)
        )
        is_complete = is_present[~is_excluded].all(axis=0)
        scores = np.where(is_excluded[:, None, None], 0.0, scores)
        terms = _add_intercept(_flatten_blocks(scores)) * is_complete
        joint_moments = _compute_moments(terms, y - means)
        min_samples = _MIN_SAMPLES_PER_TERM * joint_moments.shape[-2]
        joint_moments *= is_complete.all() or is_complete.sum() >= min_samples
    return Predictor(centroids, correlations, block_moments, joint_moments, means, is_significant)


def find_nearest_centroids(predictor: Predictor, scores: Array) -> Array:
    """Return the class of each block's nearest centroid, as (..., blocks, samples)."""
    squared_norms = np.sum(predictor.centroids**2, axis=-2, keepdims=True)
    squared_norms = np.nan_to_num(squared_norms, nan=np.inf)
    return np.argmax(scores.mT @ np.nan_to_num(predictor.centroids) - squared_norms / 2, axis=-1)


def _select_voting_blocks(predictor: Predictor, is_present: Array) -> Array:
    """Return a (blocks, samples) mask of significant blocks, or of all present ones if none is."""
    is_eligible = is_present & predictor.is_significant[:, None]
    return np.where(is_eligible.any(axis=0), is_eligible, is_present)


def count_votes(predictor: Predictor, votes: Array, is_present: Array) -> Array:
    """Return each class's fraction of the blocks' weighted `votes`."""
    is_voting = _select_voting_blocks(predictor, is_present)
    weights = (predictor.vote_weights[..., None] + _RIDGE) * is_voting
    counts = [np.sum(weights * (votes == code), axis=-2) for code in range(len(predictor.means))]
    return np.stack(counts, axis=-1) * reciprocal_or_zero(weights.sum(axis=-2))[..., None]


def _predict_from_moments(moments: Array, terms: Array) -> Array:
    n_terms = moments.shape[-2]
    scales = reciprocal_or_zero(np.sqrt(np.linalg.diagonal(moments[..., :n_terms])))[..., None]
    gram = scales * moments[..., :n_terms] * scales.mT + _RIDGE * np.eye(n_terms)
    return terms.mT @ (scales * np.linalg.solve(gram, scales * moments[..., n_terms:]))


def _average_block_predictions(predictor: Predictor, scores: Array, is_present: Array) -> Array:
    # A block without components predicts the mean, which would only dilute the others.
    has_components = np.linalg.diagonal(predictor.block_moments)[..., 1:].any(
        axis=-1, keepdims=True
    )
    is_used = has_components & is_present
    weights = is_used / np.maximum(is_used.sum(axis=-2, keepdims=True), 1)
    predictions = _predict_from_moments(predictor.block_moments, _add_intercept(scores))
    return np.sum(weights[..., None] * predictions, axis=-3)


def compute_decisions(rule: str, predictor: Predictor, scores: Array, is_present: Array) -> Array:
    """Return (..., samples, columns of y): fractions of the vote, or the predicted y."""
    if rule == "vote":
        return count_votes(predictor, find_nearest_centroids(predictor, scores), is_present)
    is_used = _select_voting_blocks(predictor, is_present)
    predictions = _average_block_predictions(predictor, scores, is_used)
    if rule == "joint" and predictor.joint_moments.any():
        for block_mask, rows in group_by_pattern(is_used):
            if block_mask.sum() > 1:
                term_mask = np.append(True, np.repeat(block_mask, scores.shape[-2]))
                column_mask = np.append(term_mask, [True] * len(predictor.means))
                moments = predictor.joint_moments[..., term_mask, :][..., column_mask]
                terms = _add_intercept(_flatten_blocks(scores[..., block_mask, :, :][..., rows]))
                predictions[..., rows, :] = _predict_from_moments(moments, terms)
    return predictions + predictor.means
