"""Block PLS over a grid of `keep`: initialization, batching and removal of converged problems.

Thresholding creates local optima. So each grid point is rounded to a point of a coarse grid, which
is solved from two initializations, and the better solution is its warm start. The result at a grid
point does not depend on the other points.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from mbgpu._backends import get_backend, get_memory_budget, get_namespace, is_array, jit_compile
from mbgpu._backends.arrays import take, to_device, to_host, to_single
from mbgpu._backends.loop import run_solver
from mbgpu._backends.registry import map_leaves
from mbgpu._solvers import block_pls as solver
from mbgpu._solvers.block_pls import DeflatedBlock, Problem, Sparsity, State, Weights
from mbgpu._types import Array, Convergence

_COARSE_GRID_BASE = 4  # A coarse point keeps a power of this many features, or all.
_WARM_START_TOL = 1e-4
_MIN_OBJECTIVE_RATIO = 1.001  # The second initialization is used if it wins by more than this.
_N_INITIAL_SWEEPS = 3  # Before converged problems are first removed. Few converge in less.
_MIN_CONVERGED_FRACTION = 0.1  # Above this, the converged problems are removed from a batch.
_MIN_FEATURES_PER_CANDIDATE = 30  # Above this, candidate features are preselected.
_MAX_CACHE_FRACTION = 1 / 512  # Of the memory budget. Every fold has a cache of warm starts.
_MAX_GRAM_SAMPLES = 1000  # Below this, a Gram matrix is cheaper than dense sweeps.

# Maps the `keep` of a coarse point to its scores, as a (blocks + 1, samples) host array.
type WarmStartCache = dict[tuple[int, ...], Array]


def _select_problems(problem: Problem, state: State, indices: Array) -> tuple[Problem, State]:
    """Return the batch that consists of the problems at `indices`."""

    def take_rows(array: Any) -> Any:
        return take(array, indices, axis=0)

    def select_block(block: DeflatedBlock) -> DeflatedBlock:
        if block.sparsity is None:
            return block
        n_nonzero = take_rows(block.sparsity.n_nonzero)
        return block._replace(sparsity=block.sparsity._replace(n_nonzero=n_nonzero))

    blocks = [select_block(block) for block in problem.blocks]
    return problem._replace(blocks=blocks), map_leaves(take_rows, state)


def _merge_states(batches: list[tuple[Array, State]]) -> State:
    """Concatenate `batches` of (original indices, state), in the order of those indices."""
    indices, states = zip(*batches, strict=True)
    xp = get_namespace(states[0].loss)
    order = np.argsort(np.concatenate(indices))
    fields = zip(*((state.loss, state.done, *state.scores) for state in states), strict=True)
    loss, done, *scores = (take(xp.concat(arrays), order, axis=0) for arrays in fields)
    return State(loss, done, scores)


def _compress_wide_block(block: DeflatedBlock) -> DeflatedBlock:
    """Replace a wide X by a square matrix with equal X X^T, which determines the dense solution."""
    columns: Array = block.columns
    if not (is_array(columns) and columns.shape[1] < min(columns.shape[0] / 4, _MAX_GRAM_SAMPLES)):
        return block
    eigenvalues, eigenvectors = np.linalg.eigh(to_host(get_backend(columns).compute_gram(columns)))
    factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    return block._replace(columns=to_device(factor.T, columns))


def _stack_host_scores(state: State) -> Array:
    """Return `state.scores` as a (batch, blocks + 1, samples) host array."""
    return np.stack([to_host(scores) for scores in state.scores], axis=1)


class GridSolver:
    """Solves one component's `problem` for any `keep`, and caches warm starts in `warm_starts`.

    A `grid` is a (points, blocks) host array of numbers of features to keep.
    """

    def __init__(
        self,
        problem: Problem,
        feature_counts: list[int],
        max_iter: int,
        warm_starts: WarmStartCache,
    ) -> None:
        self.problem = problem
        self.feature_counts = feature_counts
        self.max_iter = max_iter
        self.warm_starts = warm_starts
        self.y: Array = problem.blocks[-1].columns
        self.is_dense = is_array(problem.blocks[0].columns)

    def _should_preselect(self, keep: Array) -> Array:
        """Return, by block, whether copying candidate features is faster than a full product."""
        n_candidates = keep + solver.N_EXTRA_CANDIDATES
        return (_MIN_FEATURES_PER_CANDIDATE * n_candidates < self.feature_counts) & self.is_dense

    def split_grid(self, grid: Array, n_extra_values: int = 0) -> list[Array]:
        """Split `grid` into batches that fit the memory budget with `n_extra_values` per point."""
        n_responses, n_samples = self.y.shape
        n_candidates = np.where(self._should_preselect(grid), grid + solver.N_EXTRA_CANDIDATES, 0)
        n_values = 4 * max(self.feature_counts) + sum(self.feature_counts)
        n_values += 2 * n_responses + n_extra_values
        n_values += n_samples * (n_candidates.max() + 6 * len(self.problem.blocks))
        max_batch_size = max(get_memory_budget(self.y) // 2 // (8 * n_values), 1)
        return np.array_split(grid, math.ceil(len(grid) / max_batch_size))

    @cached_property
    def _float32_columns(self) -> list[Array | None]:
        """A float32 copy of each block that is wide enough for preselection at some `keep`."""
        pairs = zip(self.problem.blocks, self._should_preselect(np.array(1)), strict=False)
        return [to_single(block.columns) if is_wide else None for block, is_wide in pairs]

    def _build_problem(self, grid: Array) -> Problem:
        """Return the batch with one problem for each row of `grid`."""
        backend = get_backend(self.y)
        blocks = list(self.problem.blocks)
        should_preselect = self._should_preselect(grid.max(axis=0))
        for index, (keep, n_features) in enumerate(zip(grid.T, self.feature_counts, strict=True)):
            if keep.min() < n_features:
                sparsity = Sparsity(
                    n_nonzero=backend.from_host(keep[:, None].copy(), self.y),
                    ranks=backend.from_host(np.arange(min(keep.max() + 1, n_features)), self.y),
                    float32_columns=(
                        self._float32_columns[index] if should_preselect[index] else None
                    ),
                )
                blocks[index] = blocks[index]._replace(sparsity=sparsity)
        return self.problem._replace(blocks=blocks)

    def _run_batch(self, problem: Problem, scores: list[Array]) -> tuple[State, Convergence]:
        """Iterate from `scores` until convergence or `max_iter`.

        Converged problems leave the batch, unless the backend would recompile for the new shapes.
        """
        state = solver.init(scores)
        n_iter = 0
        active_indices = np.arange(scores[0].shape[0])
        converged_batches = []
        while True:
            if get_backend(self.y).has_jit or len(active_indices) == 1:
                n_sweeps = self.max_iter
            else:
                n_sweeps = 1 + n_iter // 4 if n_iter else _N_INITIAL_SWEEPS
            state, (done, sweep_counts, *_) = run_solver(
                solver.step,
                problem,
                state,
                max_iter=min(n_sweeps, self.max_iter - n_iter),
                stage="block PLS",
                criterion="residual",
                use_jit=self.is_dense,
            )
            n_iter += int(sweep_counts.max())
            if n_iter == self.max_iter or done.all():
                break
            if done.mean() > _MIN_CONVERGED_FRACTION:
                _, converged_state = _select_problems(problem, state, np.flatnonzero(done))
                converged_batches.append((active_indices[done], converged_state))
                active_indices = active_indices[~done]
                problem, state = _select_problems(problem, state, np.flatnonzero(~done))
        if converged_batches:
            state = _merge_states([*converged_batches, (active_indices, state)])
        return state, Convergence(bool(done.all()), n_iter, "residual")

    def _take_initial_scores(self, host_scores: Array, indices: Array) -> list[Array]:
        """Return `host_scores[indices]` on the device, as one (batch, samples) array per block."""
        return [
            take(to_device(block_scores, self.y), indices, axis=0)
            for block_scores in host_scores.swapaxes(0, 1)
        ]

    @cached_property
    def _initializations(self) -> Array:
        """(2, blocks + 1, samples): y's direction of largest covariance, and the dense solution."""
        blocks = [_compress_wide_block(block) for block in self.problem.blocks]
        y = self.y
        host_y: Array = to_host(y)
        if host_y.shape[0] > host_y.shape[1]:  # Keep Y Y^T, with at most n_samples responses.
            host_y = np.linalg.qr(host_y, mode="r")
            y = to_device(host_y, self.y)
        crosses = (to_host(solver.compute_column_products(y, x.columns)) for x in blocks[:-1])
        _, eigenvectors = np.linalg.eigh(sum(cross @ cross.T for cross in crosses))
        initial_scores = np.zeros((1, len(blocks), host_y.shape[1]))
        initial_scores[0, -1] = eigenvectors[:, -1] @ host_y
        dense_problem = Problem(blocks, self.problem.design, _WARM_START_TOL)
        state, _ = self._run_batch(dense_problem, self._take_initial_scores(initial_scores, [0]))
        return np.concatenate([initial_scores, _stack_host_scores(state)])

    def _compute_warm_starts(self, grid: Array) -> Array:
        """Return, for each row of `grid`, the scores reached from the better initialization."""
        if (grid == self.feature_counts).all():
            return self._initializations[1:]
        problem = self._build_problem(np.repeat(grid, 2, axis=0))._replace(tol=_WARM_START_TOL)
        initial_scores = self._take_initial_scores(self._initializations, [0, 1] * len(grid))
        state, _ = self._run_batch(problem, initial_scores)
        objectives = to_host(solver.compute_objective(state.scores, problem.design))
        first, second = objectives.reshape(-1, 2).T
        best_indices = 2 * np.arange(len(grid)) + (second > _MIN_OBJECTIVE_RATIO * first)
        return _stack_host_scores(state)[best_indices]

    def _round_to_coarse_grid(self, grid: Array) -> Array:
        exponents = np.floor(np.log(grid) / np.log(_COARSE_GRID_BASE) + 0.49).astype(int)
        rounded = np.minimum(_COARSE_GRID_BASE**exponents, self.feature_counts)
        return np.where(grid < self.feature_counts, rounded, self.feature_counts)

    def solve(self, grid: Array) -> tuple[list[Array], list[Weights], Convergence]:
        """Return each block's scores and weights, with one row for each row of `grid`."""
        coarse_grid, indices = np.unique(
            self._round_to_coarse_grid(grid), axis=0, return_inverse=True
        )
        keys = list(map(tuple, coarse_grid.tolist()))
        if new_keys := [key for key in keys if key not in self.warm_starts]:
            for batch in self.split_grid(np.array(new_keys), sum(self.feature_counts)):
                batch_keys = map(tuple, batch.tolist())
                batch_scores = self._compute_warm_starts(batch)
                self.warm_starts.update(zip(batch_keys, batch_scores, strict=True))
        problem = self._build_problem(grid)
        host_scores = np.stack([self.warm_starts[key] for key in keys])
        cache_bytes = len(self.warm_starts) * host_scores[0].nbytes
        if cache_bytes > _MAX_CACHE_FRACTION * get_memory_budget(self.y):
            self.warm_starts.clear()
        initial_scores = self._take_initial_scores(host_scores, indices)
        state, convergence = self._run_batch(problem, initial_scores)
        build_result = jit_compile(solver.build_result) if self.is_dense else solver.build_result
        return *build_result(state, problem), convergence
