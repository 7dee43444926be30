"""Orthonormal scores with a fixed number of nonzero loadings, for a batch of starts.

A step sets T = polar(X P), and then P to the largest entries of X^T T. Each update minimizes
||X - T P^T||^2 with the other factor fixed, so the loss cannot increase. Convergence is slow if
components have features in common, so X P gets Nesterov momentum. Components are stored as rows.
"""

from collections.abc import Callable
from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import cast, compute_row_dots, get_eps, to_double
from mbgpu._backends.loop import select_by_mask
from mbgpu._solvers.rotation_steps import compute_polar_factor
from mbgpu._types import Array


class SparseLoadingsProblem(NamedTuple):
    """The blocks X_k, represented only by their products with batches of row vectors."""

    multiply_loadings: Callable[[list[Array]], Array]  # From each P_k^T to the sum of (X_k P_k)^T
    multiply_scores: Callable[[Array], list[Array]]  # From T^T to each (X_k^T T)^T
    nonzero_counts: list[Array]  # By block: (components, 1) integers
    tol: float  # Bounds the change of a score vector in one step.


class SparseLoadingsState(NamedTuple):
    scores: Array  # (starts, components, samples)
    loadings: list[Array]  # By block: (starts, components, features)
    product: Array  # The (X P)^T from which `scores` was computed
    steps_since_restart: Array  # (starts,): since the momentum was reset
    loss: Array  # (starts,): without the constant sum of squares of the data
    done: Array  # (starts,)


def keep_largest_entries(rows: Array, nonzero_counts: Array) -> Array:
    """Zero all but each row's `nonzero_counts` largest magnitudes. Ties keep the first entries."""
    xp = get_namespace(rows)
    magnitudes = xp.abs(rows)
    indices = rows.shape[-1] - xp.where(nonzero_counts > 0, nonzero_counts, 1)
    indices = xp.broadcast_to(indices, (*rows.shape[:-1], 1))
    thresholds = xp.take_along_axis(xp.sort(magnitudes, axis=-1, stable=False), indices, axis=-1)
    is_above = magnitudes > thresholds
    is_tied = magnitudes == thresholds
    n_ties_to_keep = nonzero_counts - xp.count_nonzero(is_above, axis=-1, keepdims=True)
    is_kept_tie = xp.cumulative_sum(xp.astype(is_tied, xp.int32), axis=-1) <= n_ties_to_keep
    return xp.where(is_above | (is_tied & is_kept_tie), rows, 0.0)


@jit_compile
def _update_scores(product: Array, state: SparseLoadingsState) -> Array:
    """Compute in float64, since the row norms of `product` are the squared component norms."""
    momentum = (state.steps_since_restart / (state.steps_since_restart + 3))[:, None, None]
    extrapolated = to_double(product + momentum * (product - state.product))
    return cast(compute_polar_factor(extrapolated.mT).mT, product.dtype)


def _compute_sums_of_squares(loadings: list[Array]) -> Array:
    """Return the (starts, components) sums of squares that the components explain."""
    xp = get_namespace(loadings[0])
    return xp.sum(xp.stack([compute_row_dots(rows, rows) for rows in loadings]), axis=0)


@jit_compile
def _build_state(
    scores: Array, dense_loadings: list[Array], nonzero_counts: list[Array]
) -> SparseLoadingsState:
    xp = get_namespace(scores)
    loadings = list(map(keep_largest_entries, dense_loadings, nonzero_counts))
    loss = -xp.sum(_compute_sums_of_squares(loadings), axis=-1)
    return SparseLoadingsState(scores, loadings, scores, xp.zeros_like(loss), loss, loss > 0)


@jit_compile
def _accept_or_restart(
    trial: SparseLoadingsState, previous: SparseLoadingsState, product: Array, *, tol: float
) -> SparseLoadingsState:
    """Reject a `trial` that used momentum and increased the loss, and reset the momentum."""
    xp = get_namespace(product)
    weights = _compute_sums_of_squares(trial.loadings)
    change = trial.scores - previous.scores
    rounding_tolerance = (10 * get_eps(product)) ** 2 * xp.max(weights, axis=-1, keepdims=True)
    done = xp.all(
        weights * compute_row_dots(change, change) <= weights * tol**2 + rounding_tolerance, axis=-1
    )
    n_steps = previous.steps_since_restart
    return select_by_mask(
        (trial.loss <= previous.loss) | (n_steps == 0),
        trial._replace(product=product, steps_since_restart=n_steps + 1, done=done),
        previous._replace(steps_since_restart=trial.steps_since_restart),
    )


def init(problem: SparseLoadingsProblem, scores: Array) -> SparseLoadingsState:
    return _build_state(scores, problem.multiply_scores(scores), problem.nonzero_counts)


def step(problem: SparseLoadingsProblem, state: SparseLoadingsState) -> SparseLoadingsState:
    product = problem.multiply_loadings(state.loadings)
    trial = init(problem, _update_scores(product, state))
    return _accept_or_restart(trial, state, product, tol=problem.tol)
