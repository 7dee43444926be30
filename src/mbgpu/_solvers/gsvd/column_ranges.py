"""Fixed-shape operations on masks and column ranges that differ between the problems of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace, is_array, is_traced
from mbgpu._backends.arrays import adjoint, compute_row_dots, eye, zeros
from mbgpu._backends.registry import map_leaves
from mbgpu._linalg.spectral import compute_matrix_norms
from mbgpu._linalg.triangular import compute_gram, try_cholesky
from mbgpu._types import Array

_MAX_DIRECT_SVD_COLUMNS = 32  # With more columns, Cholesky QR is tried before the SVD.


def is_statically_true(condition: Array) -> bool:
    """Return whether all entries of `condition` are true; False if it is traced."""
    if isinstance(condition, np.ndarray | np.bool):
        return np.count_nonzero(condition) == condition.size  # Four times as fast as `all`
    return not is_traced(condition) and bool(get_namespace(condition).all(condition))


def get_static_max(counts: Array, upper_bound: int) -> int:
    """Return the maximum of `counts`, or `upper_bound` if they are traced."""
    return upper_bound if is_traced(counts) else int(get_namespace(counts).max(counts))


def count_true(mask: Array) -> Array:
    """Count the true entries along the last axis, which is retained."""
    return get_namespace(mask).count_nonzero(mask, axis=-1, keepdims=True)


def apply_mask(x: Array, mask: Array) -> Array:
    """Return `x` where `mask` is true, and zero elsewhere."""
    return get_namespace(x).where(mask, x, 0.0)


def get_column_indices(x: Array) -> Array:
    """Return 0, 1, ... with shape (1, n_columns)."""
    return get_namespace(x).arange(x.shape[-1], device=device(x))[None, :]


def compute_batch_column_norms(x: Array) -> Array:
    """Return the norms of the columns, with shape (..., 1, n_columns)."""
    return get_namespace(x).sqrt(compute_row_dots(x.mT, x.mT))[..., None, :]


def take_columns(x: Array, indices: Array) -> Array:
    """Select each problem's columns by `indices`, which is (..., 1, n_selected)."""
    xp = get_namespace(x)
    if x.ndim == 2:
        return xp.take(x, indices[0, :], axis=-1)
    return xp.take_along_axis(x, indices, axis=-1)


def reverse_columns(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.asarray(xp.flip(x, axis=-1), copy=True)  # BLAS does not accept negative strides.


def pad_columns(x: Array, n_columns: int) -> Array:
    """Append zero columns until `x` has `n_columns` columns."""
    if x.shape[-1] == n_columns:
        return x
    padding = zeros((*x.shape[:-1], n_columns - x.shape[-1]), x)
    return get_namespace(x).concat([x, padding], axis=-1)


def solve_by_mask(mask: Array, solve: Callable[[Any], Any], problems: Any) -> Any:
    """Call `solve` separately on the `problems` where `mask` is true and where it is false.

    A few expensive problems then do not slow the whole batch. Problems and results are nested
    tuples of (..., n_rows, n_columns) arrays. Results with fewer columns are padded with zeros.
    """
    if is_traced(mask) or is_statically_true(mask) or is_statically_true(~mask):
        return solve(problems)
    xp = get_namespace(mask)
    flat_mask = xp.reshape(mask, (-1,))
    groups = [xp.nonzero(flat_mask)[0], xp.nonzero(~flat_mask)[0]]
    original_order = xp.argsort(xp.concat(groups))

    def select_problems(indices: Array, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        return xp.take(xp.reshape(leaf, (-1, *leaf.shape[-2:])), indices, axis=0)

    def merge_groups(*fields: Array) -> Array:
        n_columns = max(field.shape[-1] for field in fields)
        merged = xp.concat([pad_columns(field, n_columns) for field in fields])
        merged = xp.take(merged, original_order, axis=0)
        return xp.reshape(merged, (*mask.shape[:-2], *merged.shape[-2:]))

    results = [solve(map_leaves(partial(select_problems, group), problems)) for group in groups]
    return type(results[0])(*map(merge_groups, *results))


def append_placeholder_rows(x: Array, mask: Array, value: Any = 1.0) -> Array:
    """Append a diagonal matrix that has `value` in the columns where `mask` is false.

    These columns of `x` must be zero. They become nonzero and orthogonal to all others.
    """
    return get_namespace(x).concat([x, apply_mask(value * eye(x.shape[-1], x), ~mask)], axis=-2)


def compute_positive_qr(x: Array) -> tuple[Array, Array]:
    """Return the QR factors of `x`, with a real, nonnegative diagonal in the triangular one."""
    xp = get_namespace(x)
    basis, upper = get_backend(x).qr(x)
    phases = xp.sign(xp.linalg.diagonal(upper))[..., None, :]
    phases = xp.where(phases == 0, 1.0, phases)
    return basis * phases, upper / phases.mT


def compute_svd(x: Array, *, full_right: bool = False) -> tuple[Array, Array, Array]:
    """Return the thin SVD (U, D, V^H) of `x`, or with `full_right` one with a square V.

    A wide matrix is transposed first, since LAPACK is faster on a tall one.
    """
    if x.shape[-2] >= x.shape[-1]:
        return get_backend(x).svd(x, False)
    left, values, right_adjoint = get_backend(x).svd(x.mT, full_right)
    return right_adjoint.mT, values, left.mT


class ColumnRange:
    """Each problem's columns from `start` to `stop`, in matrices with the shape of `prototype`.

    Extracted ranges are padded on the left with zeros, to `width` columns. `is_valid` is false for
    the padding. `reverse` reverses the order of the columns.
    """

    def __init__(self, start: Array, stop: Array, prototype: Array, reverse: bool) -> None:
        xp = get_namespace(prototype)
        columns = get_column_indices(prototype)
        self.width = get_static_max(stop - start, prototype.shape[-1])
        distances_to_end = self.width - 1 - columns[:, : self.width]
        take_indices = start + distances_to_end if reverse else stop - 1 - distances_to_end
        put_indices = self.width - 1 - (columns - start if reverse else stop - 1 - columns)
        self.is_valid = distances_to_end < stop - start
        self._is_in_range = (columns >= start) & (columns < stop)
        self._take_indices = xp.where(self.is_valid, take_indices, 0)
        self._put_indices = xp.where(self._is_in_range, put_indices, 0)

    def take(self, x: Array) -> Array:
        """Extract the range from `x`."""
        return apply_mask(take_columns(x, self._take_indices), self.is_valid)

    def put(self, x: Array, columns: Array) -> Array:
        """Return `x` with the range replaced by `columns`. This may modify `x` in place."""
        replacement = take_columns(columns, self._put_indices)
        return get_namespace(x).where(self._is_in_range, replacement, x)

    def compute_svd(self, columns: Array) -> tuple[Array, Array, Array]:
        """Factorize extracted `columns` as `(left * values) @ right^H`, with the same padding."""
        # Placeholders with a larger norm than all columns sort first, and do not mix with them.
        placeholder = 2 * compute_matrix_norms(columns)
        placeholder = get_namespace(columns).where(placeholder > 0, placeholder, 1.0)
        augmented = append_placeholder_rows(columns, self.is_valid, placeholder)
        left, values, right_adjoint = get_backend(columns).svd(augmented, False)
        return (
            apply_mask(left[..., : columns.shape[-2], :], self.is_valid),
            apply_mask(values[..., None, :], self.is_valid),
            apply_mask(adjoint(right_adjoint), self.is_valid & self.is_valid.mT),
        )


class _ColumnSlice(ColumnRange):
    """The range of a single problem with concrete bounds, which needs no padding or copies."""

    def __init__(self, start: int, stop: int, prototype: Array, reverse: bool) -> None:
        self.width = stop - start
        self.is_valid = get_column_indices(prototype)[:, : self.width] >= 0
        self._slice = slice(start, stop)
        self._reverse = reverse

    def _order_columns(self, columns: Array) -> Array:
        return reverse_columns(columns) if self._reverse else columns

    def take(self, x: Array) -> Array:
        return self._order_columns(x[:, self._slice])

    def put(self, x: Array, columns: Array) -> Array:
        x[:, self._slice] = self._order_columns(columns)
        return x

    def compute_svd(self, columns: Array) -> tuple[Array, Array, Array]:
        # Small-norm columns are usually nearly orthogonal, and then Cholesky QR is accurate.
        if self.width > _MAX_DIRECT_SVD_COLUMNS and (
            factors := try_cholesky(compute_gram(columns), 2.0)
        ):
            lower, inverse = factors
            left, values, right_adjoint = get_backend(columns).svd(adjoint(lower), False)
            return columns @ (adjoint(inverse) @ left), values[None, :], adjoint(right_adjoint)
        left, values, right_adjoint = compute_svd(columns, full_right=True)
        return (
            pad_columns(left, self.width),
            pad_columns(values[None, :], self.width),
            adjoint(right_adjoint),
        )


def create_column_range(
    start: Array, stop: Array, prototype: Array, *, reverse: bool = False
) -> ColumnRange:
    """Return a `ColumnRange`, which uses slices if `prototype` is one mutable matrix."""
    if prototype.ndim == 2 and get_backend(prototype).is_mutable:
        return _ColumnSlice(int(start[0, 0]), int(stop[0, 0]), prototype, reverse)
    return ColumnRange(start, stop, prototype, reverse)
