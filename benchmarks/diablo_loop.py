"""Tuning block PLS-DA by a minimal NumPy loop over single fits, and data to tune it on.

A fold's fits share its standardized and deflated blocks and warm starts, and a product uses only
the selected features. The loop imports nothing from mbgpu, so the tests compare with it too.
"""

import math

import numpy as np
from scipy.stats import f


def draw_labeled_blocks(n_samples, widths, signal=1.0, seed=0):
    """Return blocks and labels: 3 unequal classes and 4 other factors, each in ~40 features."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.searchsorted([0.3, 0.5], np.arange(n_samples) / n_samples, "right"))
    factors = rng.normal(size=(n_samples, 6))
    factors[:, :2] = 0.6 * factors[:, :2] + signal * standardize_columns(np.eye(3)[labels, :2])[0]
    blocks = []
    for n_features in widths:
        loadings = (
            0.7 * rng.normal(size=(6, n_features)) * (rng.random((6, n_features)) < 40 / n_features)
        )
        blocks.append(factors @ loadings + rng.normal(size=(n_samples, n_features)))
    return blocks, labels


def standardize_columns(train, *others):
    means = train.mean(axis=0)
    stds = train.std(axis=0, ddof=1)
    return [(x - means) / stds for x in (train, *others)]


def _sweep(blocks, design, keep, scores, weights, tol):
    done = True
    for index, x in enumerate(blocks):
        w = x @ (design[index] @ scores)
        selected = slice(None)
        if index < len(keep) and keep[index] < len(w):
            magnitudes = np.abs(w)
            order = np.argpartition(magnitudes, -keep[index] - 1)
            selected = order[-keep[index] :]
            w = w[selected]
            w -= np.copysign(magnitudes[order[-keep[index] - 1]], w)
        w /= (w @ w) ** 0.5
        new_scores = w @ x[selected]
        if done:
            change = new_scores - scores[index]
            done = change @ change <= tol * min(new_scores @ new_scores, len(new_scores) - 1)
        scores[index] = new_scores
        weights[index] = (selected, w)
    return done


def _solve(blocks, design, keep, initial_scores, tol=1e-4):
    scores = initial_scores.copy()
    weights = [None] * len(blocks)
    for _ in range(1000):
        if _sweep(blocks, design, keep, scores, weights, tol):
            break
    return scores


def _compute_gram_factor(x):
    values, vectors = np.linalg.eigh(x.T @ x)
    return (vectors * np.maximum(values, 0) ** 0.5).T


def _is_significant(x, indicators):
    basis = indicators / indicators.sum(axis=0) ** 0.5
    n_samples, n_classes = indicators.shape
    between_class_squares = np.sum((x @ basis) ** 2, axis=1)
    largest = -np.sort(-between_class_squares)[:100]
    p_values = f.sf(
        largest / (n_classes - 1) / ((n_samples - 1 - largest) / (n_samples - n_classes)),
        n_classes - 1,
        n_samples - n_classes,
    )
    if np.any(p_values * len(x) < 0.01 * np.arange(1, len(largest) + 1)):
        return True
    rng = np.random.default_rng(0)
    return all(
        np.sum((x @ rng.permutation(basis)) ** 2) < between_class_squares.sum() for _ in range(100)
    )


class Fold:
    """Its blocks are (features, samples), with the class indicators last."""

    def __init__(self, blocks, labels, train, test, design):
        pairs = [standardize_columns(x[train], x[test]) for x in blocks]
        indicators = np.eye(labels.max() + 1)[labels[train]]
        self.blocks = [
            x.T.copy() for x in [*(x for x, _ in pairs), *standardize_columns(indicators)]
        ]
        self.test_blocks = [x.T.copy() for _, x in pairs]
        self.labels = labels[test]
        self.class_weights = indicators / indicators.sum(axis=0)
        self.distances = 0
        self.correlations = 0
        self.design = np.ones((len(self.blocks),) * 2)
        self.design[:-1, :-1] = design
        np.fill_diagonal(self.design, 0)
        self.is_voting = np.array([_is_significant(x, indicators) for x in self.blocks[:-1]])
        self.is_voting |= not self.is_voting.any()

    def init_component(self):
        *blocks, y = self.blocks
        initial_scores = np.zeros((len(self.blocks), y.shape[1]))
        initial_scores[-1] = np.linalg.eigh(sum((c := y @ x.T) @ c.T for x in blocks))[1][:, -1] @ y
        gram_factors = [
            _compute_gram_factor(x) if len(x) > 4 * x.shape[1] else x for x in self.blocks
        ]
        self.initializations = (
            initial_scores,
            _solve(gram_factors, self.design, (), initial_scores),
        )
        self.warm_starts = {}

    def get_warm_start(self, keep):
        """Return the better solution of two initializations, at `keep` rounded to powers of 4."""
        keep = tuple(
            4 ** int(math.log(n_kept, 4) + 0.49) if n_kept < len(x) else n_kept
            for n_kept, x in zip(keep, self.blocks, strict=False)
        )
        if keep not in self.warm_starts:
            solutions = [
                _solve(self.blocks, self.design, keep, initial_scores)
                for initial_scores in self.initializations
            ]
            first_objective, second_objective = (
                np.vdot(self.design @ scores, scores) for scores in solutions
            )
            self.warm_starts[keep] = solutions[int(second_objective > 1.001 * first_objective)]
        return self.warm_starts[keep]

    def fit(self, keep):
        """Return the next component's scores, and the updated distances and vote weights."""
        scores = _solve(self.blocks, self.design, keep, self.get_warm_start(keep), 1e-6)
        weights = [None] * len(self.blocks)
        _sweep(self.blocks, self.design, keep, scores, weights, 0)
        test_scores = np.array(
            [w @ x[selected] for x, (selected, w) in zip(self.test_blocks, weights, strict=False)]
        )
        centroids = scores[:-1] @ self.class_weights
        norms = np.vecdot(scores, scores) ** 0.5
        distances = self.distances + (test_scores[:, :, None] - centroids[:, None, :]) ** 2
        correlations = np.abs(scores[:-1] @ scores[-1]) / norms[:-1] / norms[-1]
        return scores, test_scores, distances, self.correlations + self.is_voting * correlations

    def count_errors(self, keep):
        *_, distances, correlations = self.fit(keep)
        classes = np.arange(distances.shape[2])
        votes = (distances.argmin(axis=2).T[:, None, :] == classes[:, None]) @ correlations
        return np.bincount(self.labels, votes.argmax(axis=1) != self.labels, len(classes))

    def deflate(self, keep):
        scores, test_scores, self.distances, self.correlations = self.fit(keep)
        y = self.blocks[-1]
        projection = 0
        for x, test_x, block_scores, block_test_scores in zip(
            self.blocks, self.test_blocks, scores, test_scores, strict=False
        ):
            loadings = x @ block_scores / (block_scores @ block_scores)
            x -= np.outer(loadings, block_scores)
            test_x -= np.outer(loadings, block_test_scores)
            projection += np.outer(y @ block_scores / (block_scores @ block_scores), block_scores)
        y -= projection / len(test_scores)


def compute_tuning_errors(blocks, labels, splits, grid, selected_keep, design=0.1):
    """Return (components, points) balanced errors. Previous components use `selected_keep`."""
    folds = [Fold(blocks, labels, train, test, design) for train, test in splits]
    counts = np.bincount(np.concatenate([fold.labels for fold in folds]))
    errors = []
    for previous_keep in [None, *selected_keep[:-1]]:
        error_counts = 0
        for fold in folds:
            if previous_keep:
                fold.deflate(previous_keep)
            fold.init_component()
            error_counts += np.array([fold.count_errors(keep) for keep in grid])
        errors.append(np.mean(error_counts / counts, axis=1))
    return np.array(errors)
