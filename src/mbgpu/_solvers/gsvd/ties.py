"""The canonical order of the components, and the canonical rotation of those with equal (c, s)."""

import math
from functools import partial
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import clip_below, eye
from mbgpu._backends.loop import run_while_loop
from mbgpu._linalg.gsvd_tolerances import RankTolerances
from mbgpu._linalg.spectral import compute_matrix_norms
from mbgpu._linalg.triangular import compute_gram, get_max_error_growth
from mbgpu._solvers.gsvd.column_ranges import (
    ColumnRange,
    apply_mask,
    compute_batch_column_norms,
    compute_positive_qr,
    count_true,
    create_column_range,
    get_column_indices,
    is_statically_true,
    solve_by_mask,
    take_columns,
)
from mbgpu._solvers.gsvd.cosine_sine import ReducedGSVD
from mbgpu._types import Array

_MIN_TIE_TOLERANCE = 32  # In eps. Values that are this close always count as tied.


class _TieState(NamedTuple):
    result: ReducedGSVD
    tie_tolerances: Array  # Relative, between each component and the next; zero once resolved


def _get_factors(result: ReducedGSVD) -> tuple[Array, ...]:
    return result.u1, result.u2, result.c, result.s, result.v


def _cross_multiply_ratios(c: Array, s: Array) -> tuple[Array, Array]:
    """Return each ratio c / s and the next one, both multiplied by their two denominators."""
    return c[..., :-1] * s[..., 1:], c[..., 1:] * s[..., :-1]


def _find_ties(state: _TieState) -> Array:
    """Return a mask of the components that have an unresolved tie with the next one."""
    result, tie_tolerances = state
    current, following = _cross_multiply_ratios(result.c, result.s)
    differences = get_namespace(current).abs(current - following)
    return (differences <= tie_tolerances * (current + following)) & (tie_tolerances > 0)


def _orthogonalize_range(tie_range: ColumnRange, v: Array) -> tuple[Array, Array, Array]:
    """Rotate the columns of `v` in `tie_range` to be orthogonal: `(columns, norms, rotation)`."""
    columns = tie_range.take(v)
    if is_statically_true(tie_range.is_valid):
        negated_values, rotation = get_backend(v).compute_accurate_eigh(-compute_gram(columns))
        max_condition = get_max_error_growth(v)
        if is_statically_true(negated_values[..., -1] * max_condition < negated_values[..., 0]):
            return columns @ rotation, (-negated_values[..., None, :]) ** 0.5, rotation
    left, norms, rotation = tie_range.compute_svd(columns)
    return left * norms, norms, rotation


def _compute_left_rotation(
    tie_range: ColumnRange, values: Array, v_rotation: Array
) -> tuple[Array, Array, Array]:
    """Return the rotation of a u that matches `v_rotation`, its new `values`, and their errors.

    `values` is c or s within `tie_range`. The new values are all equal.
    """
    xp = get_namespace(values)
    identity = eye(tie_range.width, v_rotation)
    max_value = xp.max(values, axis=-1, keepdims=True)
    if is_statically_true((values == max_value) | ~tie_range.is_valid):
        return v_rotation, values, xp.zeros_like(values)
    # Small columns of v have the least accurate values. QR by descending norm gives them the error.
    weights = xp.where(max_value > 0, values, 1.0).mT
    u_rotation, upper = compute_positive_qr(
        weights * v_rotation + apply_mask(identity, ~tie_range.is_valid)
    )
    first_valid_index = tie_range.width - clip_below(count_true(tie_range.is_valid), 1)
    common_value = take_columns(compute_batch_column_norms(upper), first_valid_index)
    errors = apply_mask(compute_batch_column_norms(upper - common_value * identity), max_value > 0)
    return u_rotation, apply_mask(common_value, tie_range.is_valid & (max_value > 0)), errors


def _resolve_first_tie(tolerances: RankTolerances, state: _TieState) -> _TieState:
    """Make the columns of v orthogonal within each problem's first range of tied components.

    If that would exceed `tolerances.backward_error_limit`, the range is left unchanged, to be
    retried with `_MIN_TIE_TOLERANCE`.
    """
    result, tie_tolerances = state
    is_tied = _find_ties(state)
    xp = get_namespace(is_tied)
    columns = get_column_indices(is_tied)
    n_pairs = columns.shape[-1]
    start = xp.min(xp.where(is_tied, columns, n_pairs), axis=-1, keepdims=True)
    last = xp.min(xp.where(~is_tied & (columns > start), columns, n_pairs), axis=-1, keepdims=True)
    tie_range = create_column_range(start, xp.where(last > start, last + 1, start), result.v)

    old_factors = [tie_range.take(factor) for factor in _get_factors(result)]
    u1, u2, c, s, _ = old_factors
    v, v_norms, v_rotation = _orthogonalize_range(tie_range, result.v)
    u1_rotation, c, c_errors = _compute_left_rotation(tie_range, c, v_rotation)
    u2_rotation, s, s_errors = _compute_left_rotation(tie_range, s, v_rotation)
    backward_error = xp.maximum(
        compute_matrix_norms(c_errors * v_norms), compute_matrix_norms(s_errors * v_norms)
    )
    is_accepted = backward_error <= tolerances.backward_error_limit
    # Most long ranges belong to one block only, and the u of the other block is zero there.
    u1 = u1 if is_statically_true(c == 0) else u1 @ u1_rotation
    u2 = u2 if is_statically_true(s == 0) else u2 @ u2_rotation
    u1, u2, c, s, v = (
        tie_range.put(
            factor, new if is_statically_true(is_accepted) else xp.where(is_accepted, new, old)
        )
        for factor, new, old in zip(
            _get_factors(result), (u1, u2, c, s, v), old_factors, strict=True
        )
    )

    min_tolerance = _MIN_TIE_TOLERANCE * tolerances.eps
    retry_tolerances = apply_mask(
        xp.full_like(tie_tolerances, min_tolerance),
        ~is_accepted & (tie_tolerances > 1.5 * min_tolerance),
    )
    tie_tolerances = xp.where(
        columns < last, xp.where(columns < start, 0.0, retry_tolerances), tie_tolerances
    )
    return _TieState(ReducedGSVD(u1, u2, c, s, v, result.condition), tie_tolerances)


def canonicalize_gsvd(result: ReducedGSVD, tolerances: RankTolerances) -> ReducedGSVD:
    """Sort by descending c / s. Tied components get orthogonal columns of v, by descending norm."""
    xp = get_namespace(result.v)
    _, _, c, s, _, condition = result
    max_tolerance = tolerances.eps**0.5
    current, following = _cross_multiply_ratios(c, s)
    if is_statically_true(current > following * (1 + 3 * max_tolerance)):  # Sorted, without ties
        return result
    sort_keys = xp.where(
        s > 0, -c / xp.where(s > 0, s, 1.0), apply_mask(xp.full_like(c, -math.inf), c > 0)
    )
    if not is_statically_true(sort_keys[..., 1:] >= sort_keys[..., :-1]):
        order = xp.argsort(sort_keys, axis=-1, stable=True)
        u1, u2, c, s, v = (take_columns(factor, order) for factor in _get_factors(result))
        result = ReducedGSVD(u1, u2, c, s, v, condition)
    if c.shape[-1] == 1:
        return result
    tolerance = _MIN_TIE_TOLERANCE * tolerances.eps * clip_below(condition, 1.0) ** 2
    tolerance = xp.where(tolerance < max_tolerance, tolerance, max_tolerance)
    initial_state = _TieState(result, apply_mask(tolerance, (c + s > 0)[..., 1:]))

    def resolve_ties(state: _TieState) -> ReducedGSVD:
        step = partial(_resolve_first_tie, tolerances)
        return run_while_loop(lambda state: xp.any(_find_ties(state)), step, state).result

    has_ties = xp.any(_find_ties(initial_state), axis=-1, keepdims=True)
    return solve_by_mask(has_ties, resolve_ties, initial_state)
