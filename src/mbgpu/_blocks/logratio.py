"""The centred log-ratio transform (Aitchison 1986) and its inverse."""

import math
from typing import Any

from mbgpu._backends import (
    differentiable_entry_point,
    get_backend,
    get_namespace,
    jit_compile,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import cast, compute_frobenius_norm
from mbgpu._types import Array
from mbgpu._validation.arguments import check_finite, check_matrix, find_first_true, validate_arrays


def compute_row_means(x: Array) -> Array:
    """Return a column of row means, by a product, which unlike NumPy's `mean` is multithreaded."""
    ones = get_backend(x).zeros((x.shape[1],), x) + 1
    return (x @ ones)[:, None] / x.shape[1]


def check_compositions(
    name: str, chunk: Array, first_row: int = 0, *, zeros_allowed: bool = False
) -> None:
    """Raise for the first row of `chunk` whose log-ratios are undefined."""
    xp = get_namespace(chunk)
    check_finite(name, chunk, first_row)
    if index := find_first_true(chunk < 0):
        raise ValueError(
            f"{name} has the negative part {to_numpy(chunk[index]):.6g} in the sample at row "
            f"{first_row + index[0]}, column {index[1]} (counting from 0). "
            "A composition has none: correct it, or do not treat this block as one."
        )
    if index := find_first_true(xp.all(chunk == 0, axis=1)):
        raise ValueError(
            f"The sample at row {first_row + index[0]} of {name} (counting from 0) is all zero, "
            "so it has no composition. Drop it."
        )
    if not zeros_allowed and (index := find_first_true(chunk == 0)):
        raise ValueError(
            f"{name} has a zero at row {first_row + index[0]}, column {index[1]} (counting from "
            "0), which has no logarithm. Replace zeros first."
        )


@jit_compile
def _compute_clr(x: Array) -> Array:
    logs = get_namespace(x).log(x)
    logs -= compute_row_means(logs)
    return logs


@jit_compile
def compute_row_softmax(z: Array) -> Array:
    """Return the softmax of each row."""
    xp = get_namespace(z)
    parts = xp.exp(z - xp.max(z, axis=1, keepdims=True))
    return parts / xp.sum(parts, axis=1, keepdims=True)


def _validate_rows(name: str, value: Any) -> tuple[Array, tuple[int, ...]]:
    """Return `value` as a floating matrix with one composition per row, and its input shape."""
    (array,), dtype = validate_arrays({name: value}, real=True)
    rows = array[None, :] if array.ndim == 1 else array
    check_matrix(name, rows)
    return cast(rows, dtype), array.shape


@differentiable_entry_point
def clr(x: Any) -> Array:
    """The logarithm of each part over its row's geometric mean.

    Parameters
    ----------
    x : (samples, parts) or (parts,) array
        Positive counts, percentages or proportions.

    Returns
    -------
    array
        `log(x) - mean(log(x))` of each composition, in the shape of `x`.

    References
    ----------
    Aitchison, J. (1986). *The Statistical Analysis of Compositional Data*. Chapman and Hall.

    Examples
    --------
    >>> clr([1.0, 4.0]).round(4)
    array([-0.6931,  0.6931])
    """
    rows, shape = _validate_rows("x", x)
    xp = get_namespace(rows)
    result = _compute_clr(rows)
    if not (requires_static_shapes(rows) or math.isfinite(float(xp.sum(result[:, 0])))):
        check_compositions("x", rows)
    return xp.reshape(result, shape)


@differentiable_entry_point
def clr_inverse(z: Any) -> Array:
    """The compositions, summing to 1 in each row, whose centred log-ratios are `z`.

    Parameters
    ----------
    z : (samples, parts) or (parts,) array

    Returns
    -------
    array
        `exp(z) / sum(exp(z))` of each row, in the shape of `z`.

    References
    ----------
    Aitchison, J. (1986). *The Statistical Analysis of Compositional Data*. Chapman and Hall.

    Examples
    --------
    >>> clr_inverse(clr([1.0, 4.0]))
    array([0.2, 0.8])
    """
    rows, shape = _validate_rows("z", z)
    if not (requires_static_shapes(rows) or math.isfinite(float(compute_frobenius_norm(rows)))):
        check_finite("z", rows)
    return get_namespace(rows).reshape(compute_row_softmax(rows), shape)
