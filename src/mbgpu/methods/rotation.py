"""Orthogonal rotation of a matrix T to a partially specified target.

    minimize |W * (T B - target)|^2 over orthogonal B

With w_j the j-th column of W, the loss needs only A_j = T^T diag(w_j^2) T and T^T (W^2 * target).

Kiers (1997), as Van Deun et al. (2012) use it for DISCO.
"""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from mbgpu._backends import (
    entry_point,
    get_backend,
    get_namespace,
    jit_compile,
    requires_static_shapes,
)
from mbgpu._backends.arrays import cast, convert_like, to_host
from mbgpu._backends.registry import map_leaves
from mbgpu._blocks.views import can_cast_to_float64
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.rotation import MAX_ROTATION_COLUMNS, generate_initial_rotations, solve_rotation
from mbgpu._solvers.rotation_steps import RotationProblem
from mbgpu._types import Array, Callback, Convergence, StaticString, warn_if_not_converged
from mbgpu._validation.arguments import (
    check_count,
    check_finite,
    check_tolerance,
    find_first_true,
    validate_arrays,
)
from mbgpu._validation.labeled_arguments import align_entries_by_name

_ARGUMENT_NAMES = ("matrix", "weights", "target")
_MAX_CHUNK_ENTRIES = 2**13  # Of the A_j in one chunk of a batch, so that it fits the CPU cache


class RotationResult(NamedTuple):
    """The orthogonal `rotation`, and the `loss` of `matrix @ rotation`.

    Attributes
    ----------
    rotation : (..., r, r)
    loss : float
        An array for a batch, and under JAX tracing.
    convergence : Convergence
        Its `n_iter` counts sweeps.
    """

    rotation: Array
    loss: Any
    convergence: Convergence


def _validate_arguments(arguments: list[Any]) -> tuple[list[Array], Any]:
    """Return `matrix`, `weights` and any `target` as arrays, and the dtype of the result.

    The dtype depends on `matrix` alone, so that integer weights do not promote float32.
    """
    arrays, _ = validate_arrays(
        align_entries_by_name(dict(zip(_ARGUMENT_NAMES, arguments, strict=False))), real=True
    )
    shapes = [tuple(array.shape) for array in arrays]
    matrix_shape = shapes[0]
    if len(matrix_shape) < 2 or 0 in matrix_shape:
        raise ValueError(
            "matrix must be a matrix with at least one row and one column, or a batch of them, "
            f"but its shape is {matrix_shape}."
        )
    for name, shape in zip(_ARGUMENT_NAMES[1:], shapes[1:], strict=False):
        if shape[-2:] != matrix_shape[-2:] or 0 in shape:
            raise ValueError(
                f"{name} must have the shape of matrix, {matrix_shape}, but has {shape}."
            )
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        named_shapes = dict(zip(_ARGUMENT_NAMES, shapes, strict=False))
        raise ValueError(f"The arguments' batch axes do not broadcast: {named_shapes}.") from None
    if matrix_shape[-1] > MAX_ROTATION_COLUMNS:
        raise ValueError(
            f"matrix must have at most {MAX_ROTATION_COLUMNS} columns, got {matrix_shape[-1]}. "
            "Is it transposed?"
        )
    return arrays, validate_arrays({"matrix": arrays[0]})[1]


def _raise_invalid_entry_error(arrays: list[Array], batch_index: tuple[int, ...]) -> NoReturn:
    """Raise an error that names why the reduced problem at `batch_index` is not finite."""
    xp = get_namespace(arrays[0])
    subscript = str(list(batch_index)) if batch_index else ""
    matrix, weights, *targets = (array[*batch_index, ...] for array in xp.broadcast_arrays(*arrays))
    weights = cast(weights, validate_arrays({"weights": weights})[1])
    targets = [xp.where(weights == 0, xp.zeros_like(target), target) for target in targets]
    for name, array in zip(_ARGUMENT_NAMES, [matrix, weights, *targets], strict=False):
        check_finite(name + subscript, cast(array, validate_arrays({name: array})[1]))
    if index := find_first_true(weights < 0):
        raise ValueError(f"weights{subscript} is negative at row {index[0]}, column {index[1]}.")
    raise ValueError(
        f"target{subscript} is too large relative to matrix: the loss overflows floating point."
    )


def _rescale_arguments(arrays: list[Array], dtype: Any) -> tuple[Array, Array, Any, Array]:
    """Return `matrix`, `weights` and `target` scaled against overflow, and the residuals' scale."""
    xp = get_namespace(arrays[0])
    # Gram matrices square the condition number, so use float64 where the device has it.
    if can_cast_to_float64(cast(arrays[0][..., :1, :1], dtype)):
        dtype = xp.float64
    matrix, weights, *targets = xp.broadcast_arrays(*(cast(array, dtype) for array in arrays))

    def compute_scale(array: Array) -> Array:
        max_magnitude = xp.max(xp.abs(array), axis=(-2, -1), keepdims=True)
        return xp.where(max_magnitude == 0, 1.0, max_magnitude)

    matrix_scale = compute_scale(matrix)
    weight_scale = compute_scale(weights)
    # Entries of zero weight may have any value, including NaN.
    target = xp.where(weights == 0, 0.0, targets[0]) / matrix_scale if targets else None
    weights = xp.where(weights < 0, xp.nan, weights / weight_scale)
    return matrix / matrix_scale, weights, target, (matrix_scale * weight_scale)[..., 0, 0]


@jit_compile
def _reduce_arguments(arrays: list[Array], *, dtype: Any) -> tuple[Array, Array, Array | None]:
    """Return the A_j, the unweighted Gram matrix of `matrix`, and the loss's linear term."""
    matrix, weights, target, _ = _rescale_arguments(arrays, dtype)
    weighted_matrices = (matrix * weights[..., j : j + 1] for j in range(matrix.shape[-1]))
    grams = get_namespace(matrix).stack(
        [weighted.mT @ weighted for weighted in weighted_matrices], axis=-3
    )
    return grams, matrix.mT @ matrix, None if target is None else matrix.mT @ (weights**2 * target)


def _build_problem(grams: Array, matrix_gram: Array, linear_term: Array | None) -> RotationProblem:
    xp = get_namespace(grams)
    max_eigenvalue = get_backend(matrix_gram).eigvalsh(matrix_gram)[..., -1]
    return RotationProblem(grams, xp.where(max_eigenvalue == 0, 1.0, max_eigenvalue), linear_term)


@jit_compile
def _solve_traced(
    reduced: tuple[Array, ...], initial_rotations: Array, *, tol: float | None, max_iter: int
) -> tuple[Array, Convergence]:
    return solve_rotation(_build_problem(*reduced), initial_rotations, tol=tol, max_iter=max_iter)


def _solve_on_host(
    problem: RotationProblem, initial_rotations: Array, **options: Any
) -> tuple[Array, Convergence]:
    """Solve a batch in chunks with NumPy, where a step costs less than one kernel launch."""
    batch_shape = problem.eigenvalue_bound.shape
    if not batch_shape:
        return solve_rotation(problem, initial_rotations, **options)
    flat_problem = map_leaves(
        lambda x: x if x is None else x.reshape(-1, *x.shape[len(batch_shape) :]), problem
    )
    chunk_size = max(_MAX_CHUNK_ENTRIES // initial_rotations.shape[-1] ** 3, 1)
    results = []
    for start in range(0, len(flat_problem.eigenvalue_bound), chunk_size):
        chunk = RotationProblem(
            *(x if x is None else x[start : start + chunk_size] for x in flat_problem)
        )
        rotations, convergence = solve_rotation(chunk, initial_rotations, **options)
        results.append((rotations, convergence.converged, convergence.n_iter))
    rotations, converged, n_iter = (
        np.concatenate(chunks).reshape(*batch_shape, *chunks[0].shape[1:])
        for chunks in zip(*results, strict=True)
    )
    criterion = StaticString("angle" if converged.all() else "max_iter")
    return rotations, Convergence(converged, n_iter, criterion)


@jit_compile
def _finalize_rotation(
    arrays: list[Array], rotation: Array, *, dtype: Any
) -> tuple[Array, Array, Array]:
    """Return `rotation` with its arbitrary signs fixed, the loss, and the loss cast to `dtype`."""
    matrix, weights, target, scale = _rescale_arguments(arrays, dtype)
    xp = get_namespace(matrix)
    if target is None:
        rotation = rotation * compute_column_signs(rotation)[..., None, :]
        target = 0.0
    loss = xp.sum((weights * (matrix @ rotation - target)) ** 2, axis=(-2, -1)) * scale * scale
    return cast(rotation, dtype), loss, cast(loss, dtype)


@entry_point
def rotate_to_target(
    matrix: Any,
    weights: Any,
    target: Any = None,
    *,
    n_starts: int = 24,
    seed: int = 0,
    tol: float | None = None,
    max_iter: int = 2000,
    callback: Callback | None = None,
) -> RotationResult:
    """Find the orthogonal B that minimizes `sum((weights * (matrix @ B - target))**2)`.

    Majorization (Kiers 1997) from several starts is followed by Jacobi sweeps and Newton steps.
    Labeled tables are matched by name. Leading axes are a batch of problems, and broadcast.

    Parameters
    ----------
    matrix : (..., n, r) array
        Its columns, at most 100, are rotated.
    weights : (..., n, r) array
        1 where the target is specified and 0 where it is free. Other positive weights work too.
    target : (..., n, r) array, optional
        Zero by default. Its entries of zero weight are ignored.
    n_starts, seed : int
        The loss has local minima. The first start is the identity and the others are random.
    tol : float, optional
    max_iter : int
        Stop when no angle of a sweep exceeds `tol` radians (1e-10), or after `max_iter` sweeps.
    callback : callable, optional
        Called with a `Progress` after each sweep.

    Returns
    -------
    RotationResult
        B, its loss, and the convergence status.

    References
    ----------
    Kiers, H. A. L. (1997). Weighted least squares fitting using ordinary least squares algorithms.
    Psychometrika 62(2), 251-266.

    Examples
    --------
    >>> rotate_to_target([[3.0, 4.0]], [[0, 1]]).rotation[:, 0]
    array([0.6, 0.8])
    """
    n_starts = check_count("n_starts", n_starts)
    max_iter = check_count("max_iter", max_iter)
    tol = None if tol is None else check_tolerance(tol, 0)
    arguments = [matrix, weights] if target is None else [matrix, weights, target]
    arrays, dtype = _validate_arguments(arguments)
    seed = check_count("seed", seed, 0)
    initial_rotations = generate_initial_rotations(arrays[0].shape[-1], n_starts, seed)

    reduced = _reduce_arguments(arrays, dtype=dtype)
    prototype = reduced[0]
    is_traced = requires_static_shapes(arrays)
    if is_traced:
        rotation, convergence = _solve_traced(
            reduced, convert_like(initial_rotations, prototype), tol=tol, max_iter=max_iter
        )
    else:
        grams, matrix_gram, linear_term = map_leaves(
            lambda x: x if x is None else to_host(x), reduced
        )
        sums = grams.sum(axis=(-3, -2, -1))
        if linear_term is not None:
            sums = sums + linear_term.sum(axis=(-2, -1))
        if (batch_index := find_first_true(~np.isfinite(sums))) is not None:
            _raise_invalid_entry_error(arrays, batch_index)
        problem = _build_problem(grams, matrix_gram, linear_term)
        rotation, convergence = _solve_on_host(
            problem, initial_rotations, tol=tol, max_iter=max_iter, callback=callback
        )
        rotation = convert_like(rotation, prototype)
    warn_if_not_converged(convergence, "rotate_to_target")

    rotation, loss, cast_loss = _finalize_rotation(arrays, rotation, dtype=dtype)
    return RotationResult(
        rotation, cast_loss if is_traced or loss.ndim else float(loss), convergence
    )
