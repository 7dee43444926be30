"""Sparse multi-block PLS, component by component: the method of DIABLO (Singh et al., 2019).

With the response as one more block, and design weights c, a component has unit weights w_j for::

    max  sum_{j<k} c_jk cov(X_j w_j, X_k w_k)

Each block in sequence soft-thresholds X_j^T sum_k c_jk t_k, so that `keep` features remain. Then
each block is deflated by its score t_j = X_j w_j, and the response by the mean of the projections
onto those scores.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_namespace, to_numpy
from mbgpu._backends.arrays import (
    move_to_host_if_small,
    reciprocal_or_zero,
    subtract_product,
    to_device,
    to_host,
)
from mbgpu._blocks import Block, DenseBlock
from mbgpu._blocks.base import fits_memory_budget
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers import block_pls as solver
from mbgpu._solvers.block_pls import DeflatedBlock, Problem, Weights
from mbgpu._solvers.block_pls_search import GridSolver, WarmStartCache
from mbgpu._types import Array, Convergence


class BlockPLSTask(NamedTuple):
    """Centered training blocks, their response and the solver's options, with any test samples."""

    blocks: list[Block]
    test_blocks: list[Block]  # Empty, or one for each of `blocks`
    noise_norms: list[float]  # The norms of the rounding errors in each block, and then in y
    y: Array  # On the host
    design: Array  # The last row and column belong to y.
    tol: float
    max_iter: int

    @property
    def can_densify(self) -> bool:
        """Whether dense, deflated copies of all blocks fit the memory budget."""
        return fits_memory_budget(*(self.blocks + self.test_blocks) * 4)

    def densify_blocks(self) -> "BlockPLSTask":
        """Return the task with dense, column-major blocks, or unchanged unless `can_densify`."""
        if not self.can_densify:
            return self
        arrays = (block.to_dense() for block in self.blocks + self.test_blocks)
        blocks: list[Block] = []
        for array in move_to_host_if_small(*arrays):
            xp = get_namespace(array)
            blocks.append(DenseBlock(xp.reshape(xp.reshape(array.mT, (-1,)), array.mT.shape).mT))
        n_blocks = len(self.blocks)
        return self._replace(blocks=blocks[:n_blocks], test_blocks=blocks[n_blocks:])


class BlockPLSComponent(NamedTuple):
    """One component, on the host. A block whose rank is exhausted has zeros."""

    weights: list[Array]  # (features,), for the deflated block
    loadings: list[Array]  # (features,)
    scores: Array  # (blocks + 1, samples). The last row belongs to y.
    test_scores: Array  # (blocks, test samples)
    convergence: Convergence


class _DeflatedOperator(NamedTuple):
    """The products of `block - scores.T @ loadings`, without a copy of `block`."""

    block: Block
    scores: Array  # (components, samples)
    loadings: Array  # (components, features)

    def matmat(self, matrix: Array) -> Array:
        return self.block.matmat(matrix) - self.scores.mT @ (self.loadings @ matrix)

    def rmatmat(self, matrix: Array) -> Array:
        return self.block.rmatmat(matrix) - self.loadings.mT @ (self.scores @ matrix)

    def to_dense_transposed(self) -> Array:
        transposed = self.block.to_dense().mT
        if not self.scores.shape[0]:
            return transposed
        return subtract_product(transposed, self.loadings.mT, self.scores)


def _deflate_blocks(
    task: BlockPLSTask, components: Sequence[BlockPLSComponent], *, is_test: bool
) -> list[Array]:
    """Return the `DeflatedBlock.columns` of the training blocks, or of the test blocks."""
    prototype = task.blocks[0].prototype
    deflated = []
    for index, block in enumerate(task.test_blocks if is_test else task.blocks):
        n_samples, n_features = block.shape
        scores = [
            (component.test_scores if is_test else component.scores)[index]
            for component in components
        ]
        loadings = [component.loadings[index] for component in components]
        operator = _DeflatedOperator(
            block,
            to_device(np.reshape(scores, (len(components), n_samples)), prototype),
            to_device(np.reshape(loadings, (len(components), n_features)), prototype),
        )
        deflated.append(operator.to_dense_transposed() if task.can_densify else operator)
    return deflated


def _deflate_response(y: Array, components: Sequence[BlockPLSComponent]) -> Array:
    """Subtract, for each component, the mean projection of `y` onto the blocks' nonzero scores."""
    for component in components:
        scores = component.scores[:-1]
        coefficients = (scores @ y) * reciprocal_or_zero(np.sum(scores**2, axis=1))[:, None]
        y = y - scores.T @ coefficients / max(scores.any(axis=1).sum(), 1)
    return y


def _to_dense_weights(weights: Weights, n_features: int) -> Array:
    """Return the `weights` of a batch of one problem as a host vector of length `n_features`."""
    indices = weights.candidate_indices
    values = to_host(weights.values)[0] * to_host(weights.factors)[0]
    dense_weights = np.zeros(n_features)
    dense_weights[slice(None) if indices is None else to_numpy(indices)[0]] = values
    return dense_weights


class ComponentFitter:
    """Deflates `task` by `previous_components`, and fits the next component for any `keep`.

    `warm_starts` may be the cache of another instance with the same task and previous components.
    """

    def __init__(
        self,
        task: BlockPLSTask,
        previous_components: Sequence[BlockPLSComponent],
        warm_starts: WarmStartCache | None = None,
    ) -> None:
        self.task = task
        columns = _deflate_blocks(task, previous_components, is_test=False)
        self.test_columns = _deflate_blocks(task, previous_components, is_test=True)
        y = _deflate_response(task.y, previous_components)
        columns.append(to_device(y.T, task.blocks[0].prototype))
        mean_sums_of_squares = [
            block.norm**2 / block.shape[1] for block in [*task.blocks, DenseBlock(task.y)]
        ]
        blocks = list(map(DeflatedBlock, columns, task.noise_norms, mean_sums_of_squares))
        self.grid_solver = GridSolver(
            Problem(blocks, task.design.tolist(), task.tol),
            [block.shape[1] for block in task.blocks],
            task.max_iter,
            {} if warm_starts is None else warm_starts,
        )

    def _collect_scores(self, scores: list[Array], weights: list[Weights]) -> tuple[Array, Array]:
        """Return the training and test scores of a batch as (batch, blocks, samples) host arrays.

        The training scores end with those of y.
        """
        test_scores = list(map(to_numpy, map(solver.compute_scores, weights, self.test_columns)))
        if not test_scores:
            test_scores = [np.zeros((scores[0].shape[0], 0))] * len(self.task.blocks)
        train_scores = list(map(to_numpy, scores))
        return np.stack(train_scores, 1, dtype=float), np.stack(test_scores, 1, dtype=float)

    def iter_candidate_scores(
        self, grid: Array, n_extra_values: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the next component's training and test scores for batches of the rows of `grid`.

        The batches leave enough memory for the caller to hold `n_extra_values` per row.
        """
        for batch in self.grid_solver.split_grid(grid, n_extra_values):
            scores, weights, _ = self.grid_solver.solve(batch)
            yield self._collect_scores(scores, weights)

    def fit_component(self, keep: Array) -> BlockPLSComponent:
        """Return the next component, with `keep[k]` features of block k."""
        device_scores, device_weights, convergence = self.grid_solver.solve(keep[None, :])
        (scores,), (test_scores,) = self._collect_scores(device_scores, device_weights)
        weights = list(map(_to_dense_weights, device_weights[:-1], self.grid_solver.feature_counts))
        sign = compute_column_signs(np.concatenate(weights)[:, None])[0]
        loadings = []
        for index, block in enumerate(self.grid_solver.problem.blocks[:-1]):
            products = solver.compute_column_products(device_scores[index], block.columns)
            loadings.append(to_host(products)[0] * (sign / (scores[index] @ scores[index] or 1)))
        weights = [sign * block_weights for block_weights in weights]
        return BlockPLSComponent(weights, loadings, sign * scores, sign * test_scores, convergence)


def compute_rotations(weights: Array, loadings: Array) -> Array:
    """Return the matrix that maps an undeflated block to its scores, like `x_rotations_`.

    The arguments and the result have shape (features, components).
    """
    overlaps = np.triu(loadings.T @ weights, 1) + np.eye(weights.shape[1])
    return np.linalg.solve(overlaps.T, weights.T).T
