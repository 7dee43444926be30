"""Exponentials of skew-Hermitian matrices, computed with matrix products only."""

import math
from collections.abc import Callable
from typing import Any

from mbgpu._backends import get_backend, get_namespace, is_traced
from mbgpu._backends.arrays import add_identity, clip_below, is_double
from mbgpu._backends.loop import select_lazily
from mbgpu._types import Array

# Up to this 2-norm, degree 12 is exact in single precision and degree 20 in double precision.
MAX_TAYLOR_NORM = 1.65
# From this matrix size on, a product takes a GPU longer than a synchronization does.
_MIN_EXPENSIVE_SIZE = 512


def compute_powers(generator: Array, max_exponent: int) -> list[Array]:
    """Return `[U, U**2, ..., U**max_exponent]` for U = `generator`."""
    powers = [generator]
    while len(powers) < max_exponent:
        powers.append(powers[-1] @ generator)
    return powers


def evaluate_taylor_series(
    powers: list[Array], step: Any, norm: Array, tol: Any, start_degree: int = 0
) -> Array:
    """Return exp(step U) to within `tol`, from `powers` = [U, U**2, ...].

    `norm` is the 2-norm of `step U`, at most `MAX_TAYLOR_NORM`. The series is evaluated by Horner's
    rule in the highest power (Paterson and Stockmeyer), to the degree that each matrix requires:
    I + step (U + step / 2 (U**2 + step / 3 U**3 (I + step / 4 (U + ...)))).
    `start_degree` is the degree at which an inner bracket starts.
    """
    end_degree = start_degree + len(powers)
    max_degree = 20 if is_double(norm) else 12

    def compute_remaining_terms() -> Array:
        total = powers[-1] @ evaluate_taylor_series(powers, step, norm, tol, end_degree)
        total *= step / end_degree
        return total

    def compute_last_term() -> Array:
        return powers[-1] * (step / end_degree)

    needs_more_terms = norm ** (end_degree + 1) * (1 / math.factorial(end_degree + 1)) > tol
    if end_degree < max_degree:
        is_expensive = powers[0].shape[-1] >= _MIN_EXPENSIVE_SIZE
        total = select_lazily(
            needs_more_terms, compute_remaining_terms, compute_last_term, is_expensive=is_expensive
        )
    else:
        total = compute_last_term()
    for index in reversed(range(len(powers) - 1)):
        total += powers[index]
        total *= step / (start_degree + index + 1)
    return add_identity(total, 1.0)


def create_geodesic(generator: Array, norm: Array) -> Callable[[Any, float], Array]:
    """Return the function `(step, tol) -> exp(step * generator)`, for `step` up to 1.

    It uses scaling and squaring. `norm` is the 2-norm of `generator`.
    """
    backend = get_backend(generator)
    xp = get_namespace(generator)
    n_squarings = xp.ceil(xp.log2(clip_below(norm / MAX_TAYLOR_NORM, 1.0)))
    max_squarings = xp.max(xp.astype(n_squarings, xp.int32))
    if not is_traced(max_squarings):
        max_squarings = int(max_squarings)
    scale = 0.5**n_squarings
    powers = compute_powers(generator, 4)

    def square_matrices(index: Any, matrices: Array) -> Array:
        return xp.where((index < n_squarings)[..., None, None], matrices @ matrices, matrices)

    def evaluate_geodesic(step: Any, tol: float) -> Array:
        step = step * scale
        root = evaluate_taylor_series(powers, step[..., None, None], step * norm, tol * scale)
        return backend.run_for_loop(square_matrices, root, max_squarings)

    return evaluate_geodesic
