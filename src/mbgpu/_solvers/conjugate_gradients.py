"""Truncated conjugate gradients (Steihaug 1983), for Newton steps whose variables are matrices."""

from collections.abc import Callable
from typing import NamedTuple

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import reciprocal_or_zero
from mbgpu._backends.loop import run_while_loop
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array

_SQUARED_RESIDUAL_RTOL = 1e-6


class _State(NamedTuple):
    step: Array  # (..., m, n)
    residual: Array  # (..., m, n)
    direction: Array  # (..., m, n)
    squared_norm: Array  # (...): of the preconditioned residual; 0 once the problem has stopped
    n_iter: Array  # (...)


def solve_truncated_cg(
    apply_hessian: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    gradient: Array,
    *,
    radius: Array | float,
    max_iter: int,
) -> Array:
    """Solve `apply_hessian(step) = -gradient` for a batch of (..., m, n) gradients.

    No entry of `step` exceeds `radius` in magnitude. A problem stops early with the longest step
    that this bound allows if it meets negative curvature or would cross the bound.
    """
    xp = get_namespace(gradient)
    initial_residual = -gradient
    initial_direction = precondition(initial_residual)
    initial_squared_norm = compute_inner_products(initial_residual, initial_direction)
    tolerance = _SQUARED_RESIDUAL_RTOL * initial_squared_norm

    def is_running(state: _State) -> Array:
        return xp.any((state.squared_norm > 0) & (state.n_iter < max_iter))

    def run_iteration(state: _State) -> _State:
        step, residual, direction, squared_norm, n_iter = state
        product = apply_hessian(direction)
        curvature = compute_inner_products(direction, product)
        step_norm = xp.max(xp.abs(step), axis=(-2, -1))
        direction_norm = xp.max(xp.abs(direction), axis=(-2, -1))
        max_length = (radius - step_norm) * reciprocal_or_zero(direction_norm)
        is_active = squared_norm > 0
        is_interior = is_active & (curvature * max_length > squared_norm)
        length = xp.where(is_interior, squared_norm * reciprocal_or_zero(curvature), max_length)
        length = xp.where(is_active, length, 0.0)[..., None, None]

        residual = residual - length * product
        preconditioned = precondition(residual)
        new_squared_norm = compute_inner_products(residual, preconditioned)
        new_squared_norm = xp.where(
            is_interior & (new_squared_norm > tolerance), new_squared_norm, 0.0
        )
        beta = (new_squared_norm * reciprocal_or_zero(squared_norm))[..., None, None]
        new_direction = preconditioned + beta * direction
        return _State(
            step + length * direction, residual, new_direction, new_squared_norm, n_iter + 1
        )

    initial_state = _State(
        xp.zeros_like(gradient),
        initial_residual,
        initial_direction,
        initial_squared_norm,
        xp.zeros_like(initial_squared_norm),
    )
    return run_while_loop(is_running, run_iteration, initial_state).step
