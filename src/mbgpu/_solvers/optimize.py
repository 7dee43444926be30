"""Limited-memory BFGS (Nocedal 1980), and line searches without host synchronization."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import compute_row_dots, real
from mbgpu._types import Array

_ARMIJO_COEFFICIENT = 1e-4
_MIN_BACKTRACKING_FACTOR = 0.1
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


class CorrectionPair(NamedTuple):
    step: Array  # (..., m, n)
    gradient_change: Array  # (..., m, n)
    weight: Array  # (..., 1, 1): 1 / <step, gradient_change>, or 0 to ignore the pair.


type Memory = tuple[CorrectionPair, ...]  # Ordered from newest to oldest.


def compute_inner_products(x: Array, y: Array) -> Array:
    """Return the real inner products, of shape (...), of two stacks of matrices."""
    return get_namespace(x).sum(compute_row_dots(x, y), axis=-1)


def create_memory(prototype: Array, history_size: int) -> Memory:
    """Return `history_size` pairs of zero weight, with the shape and dtype of `prototype`."""
    zero_matrix = get_namespace(prototype).zeros_like(prototype)
    pair = CorrectionPair(zero_matrix, zero_matrix, real(zero_matrix[..., :1, :1]))
    return (pair,) * history_size


def clear_memory(memory: Memory) -> Memory:
    """Return `memory` with the weight of every pair set to zero."""
    return tuple(pair._replace(weight=0 * pair.weight) for pair in memory)


def add_correction_pair(
    memory: Memory, step: Array, gradient_change: Array, min_curvature: Array | float = 0.0
) -> Memory:
    """Return `memory` with its oldest pair replaced by (`step`, `gradient_change`).

    The new pair has zero weight unless <step, gradient_change> exceeds `min_curvature`.
    """
    curvature = compute_inner_products(step, gradient_change)
    weight = 1 / get_namespace(step).where(curvature > min_curvature, curvature, math.inf)
    return (CorrectionPair(step, gradient_change, weight[..., None, None]), *memory[:-1])


def compute_quasi_newton_direction(
    memory: Memory, gradient: Array, precondition: Callable[[Array], Array]
) -> Array:
    """Return the quasi-Newton direction -inv(H) @ `gradient`, by the two-loop recursion.

    `precondition` applies the initial estimate of the inverse Hessian inv(H).
    """
    direction = -gradient
    alphas = []
    for pair in memory:
        alpha = pair.weight * compute_inner_products(pair.step, direction)[..., None, None]
        direction -= alpha * pair.gradient_change
        alphas.append(alpha)
    direction = precondition(direction)
    for pair, alpha in zip(reversed(memory), reversed(alphas), strict=True):
        projection = compute_inner_products(pair.gradient_change, direction)[..., None, None]
        direction += (alpha - pair.weight * projection) * pair.step
    return direction


def is_sufficient_decrease(loss_change: Array, slope: Array) -> Array:
    """Return whether Armijo's condition holds. `slope` is the loss's derivative along the step."""
    return loss_change <= _ARMIJO_COEFFICIENT * slope


def shorten_step(state: Any, slope: Array, loss_change: Array, is_rejected: Array) -> Any:
    """Return `state` with its step shortened to the minimum of the interpolating parabola.

    `state` is a named tuple with the fields `step_size`, `n_trials_remaining` and `retrying`.
    """
    factor = slope / (slope - loss_change) / 2
    factor = get_namespace(factor).where(
        factor > _MIN_BACKTRACKING_FACTOR, factor, _MIN_BACKTRACKING_FACTOR
    )
    return state._replace(
        step_size=state.step_size * factor,
        n_trials_remaining=state.n_trials_remaining - 1,
        retrying=is_rejected,
    )


def search_golden_section(
    function: Callable[[Array], Array], prototype: Array, n_iter: int
) -> tuple[Array, Array]:
    """Return the lower and upper bounds of a bracket around the minimum of `function` on [0, 1].

    One search of `n_iter` iterations runs for each entry of `prototype`. `function` maps points of
    shape (2, *prototype.shape) to their values.
    """
    backend = get_backend(prototype)
    xp = backend.xp

    def shrink_bracket(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = bracket
        width = _INVERSE_GOLDEN_RATIO * (upper - lower)
        left = upper - width
        right = lower + width
        values = function(xp.stack([left, right]))
        keep_left = values[0, ...] < values[1, ...]
        return xp.where(keep_left, lower, left), xp.where(keep_left, right, upper)

    initial_lower = xp.zeros_like(prototype)
    return backend.run_for_loop(shrink_bracket, (initial_lower, initial_lower + 1), n_iter)
