"""The argument validation, scaling and diagnostics that `jadoc` and `ajd` share."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mbgpu._backends import (
    check_memory_requirement,
    get_backend,
    get_namespace,
    is_array,
    is_traced,
    jit_compile,
    to_numpy,
)
from mbgpu._backends.arrays import (
    adjoint,
    cast,
    compute_row_dots,
    conj,
    create_prototype,
    eye,
    generate_gaussian_matrix,
    get_eps,
    is_complex,
)
from mbgpu._backends.loop import select_lazily
from mbgpu._solvers.joint_diagonalization.stacks import ScaledStack
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array, Convergence, StaticString
from mbgpu._validation.arguments import check_finite, validate_arrays, validate_host_array

# Relative to the matrix's norm. It accepts matrices that were rounded to float32 or to a text file.
_MAX_ASYMMETRY = 1e-5
# Between these bounds, the fourth power of a norm is within the range of float32.
_MIN_UNSCALED_NORM = 1e-6
_MAX_UNSCALED_NORM = 1e9


def _is_traced_array(value: Any) -> bool:
    return is_array(value) and is_traced(value)


def format_matrix_name(index: Iterable[int]) -> str:
    """Return the name of the matrix at `index` for an error message, such as "matrices[1, 2]"."""
    return f"matrices[{', '.join(map(str, index))}]"


def validate_matrices(matrices: Any, **other_arguments: Any) -> Array:
    """Return `matrices` as one floating-point array of shape (..., k, n, n).

    If any of `other_arguments` is traced, the result is converted to that backend.
    """
    traced = {name: value for name, value in other_arguments.items() if _is_traced_array(value)}
    if isinstance(matrices, Sequence) and len(matrices) and getattr(matrices[0], "ndim", 0) >= 2:
        arrays, dtype = validate_arrays(
            {f"matrices[{index}]": matrix for index, matrix in enumerate(matrices)}
        )
        for index, array in enumerate(arrays):
            if array.shape != arrays[0].shape:
                raise ValueError(
                    f"matrices[{index}] has shape {tuple(array.shape)}, but matrices[0] has shape "
                    f"{tuple(arrays[0].shape)}."
                )
        matrices = get_namespace(arrays[0]).stack([cast(array, dtype) for array in arrays])
    (stack, *_), _ = validate_arrays({"matrices": matrices} | traced)
    if stack.ndim < 3 or stack.shape[-2] != stack.shape[-1] or 0 in stack.shape:
        raise ValueError(
            "matrices must have shape (K, N, N) after any batch axes, for K square matrices, "
            f"got {tuple(stack.shape)}. For a single matrix, pass [matrix]."
        )
    _, dtype = validate_arrays({"matrices": stack})
    return cast(stack, dtype)


def validate_weights(weights: Any, n_matrices: int) -> Array:
    """Return `weights` divided by their maximum, on the host unless they are traced.

    Invalid traced weights give NaN.
    """
    if weights is None:
        return np.ones(n_matrices)
    is_concrete = not _is_traced_array(weights)
    if is_concrete:
        weights = validate_host_array("weights", weights).astype(float)
    if weights.shape != (n_matrices,):
        raise ValueError(f"weights must hold {n_matrices} numbers, got shape {weights.shape}.")
    xp = get_namespace(weights)
    is_valid = xp.all(xp.isfinite(weights) & (weights >= 0)) & xp.any(weights > 0)
    if is_concrete and not is_valid:
        raise ValueError(
            "weights must be finite and not negative, with at least one positive value, got "
            f"{np.array2string(weights, separator=', ', threshold=10)}."
        )
    return xp.where(is_valid, weights / xp.max(weights), math.nan)


@jit_compile
def _broadcast_initial_basis(matrices: Array, basis: Array) -> tuple[Array, Array]:
    """Return `basis` for each problem, and whether it is nearly unitary. If not, it is NaN."""
    xp = get_namespace(basis)
    *batch_shape, _, size, _ = matrices.shape
    basis = cast(basis, matrices.dtype)
    error = adjoint(basis) @ basis - eye(size, basis)
    is_unitary = compute_inner_products(error, error) < min(1e-3 * size, 0.5) ** 2
    basis = xp.where(is_unitary[..., None, None], basis, math.nan)
    return xp.broadcast_to(basis, (*batch_shape, size, size)), is_unitary


def validate_initial_basis(init: Any, matrices: Array) -> Array:
    """Return `init` as one nearly unitary matrix per problem, with the dtype of `matrices`."""
    (_, basis), _ = validate_arrays(
        {"matrices": matrices, "init": init}, real=not is_complex(matrices)
    )
    matrix_shape = tuple(matrices.shape[-2:])
    expected_shapes = dict.fromkeys([matrix_shape, (*matrices.shape[:-3], *matrix_shape)])
    if tuple(basis.shape) not in expected_shapes:
        raise ValueError(
            f"init must have shape {' or '.join(map(str, expected_shapes))}, "
            f"got {tuple(basis.shape)}."
        )
    basis, is_unitary = _broadcast_initial_basis(matrices, basis)
    if not (is_traced(is_unitary) or to_numpy(is_unitary).all()):
        raise ValueError("init must have orthonormal columns, like the basis of an earlier result.")
    return basis


@jit_compile
def _scale_and_symmetrize(matrices: Array) -> ScaledStack:
    xp = get_namespace(matrices)
    norms = xp.sqrt(compute_inner_products(matrices, matrices))

    def rescale_matrices() -> ScaledStack:
        max_entries = xp.max(xp.abs(matrices), axis=(-2, -1))
        min_factor = 16 * float(xp.finfo(matrices.dtype).smallest_normal)
        factors = xp.where(max_entries > 0, xp.clip(max_entries, min_factor, 1 / min_factor), 1.0)
        scaled = matrices / factors[..., None, None]
        return ScaledStack(scaled, xp.sqrt(compute_inner_products(scaled, scaled)), factors)

    has_safe_norm = (norms > _MIN_UNSCALED_NORM) & (norms < _MAX_UNSCALED_NORM)
    stack = select_lazily(
        ~has_safe_norm,
        rescale_matrices,
        lambda: ScaledStack(matrices, norms, xp.ones_like(norms)),
        is_expensive=True,
    )

    def symmetrize_matrices() -> ScaledStack:
        asymmetry = stack.matrices - adjoint(stack.matrices)
        asymmetry_norms = xp.sqrt(compute_inner_products(asymmetry, asymmetry))
        is_valid = asymmetry_norms <= _MAX_ASYMMETRY * stack.norms
        return stack._replace(
            matrices=(stack.matrices + adjoint(stack.matrices)) / 2,
            norms=xp.where(is_valid, stack.norms, math.nan),
        )

    # Products with a random vector detect asymmetry without transposing the matrices.
    vector = generate_gaussian_matrix(matrices.shape[-1:], matrices)
    differences = stack.matrices @ vector - conj(conj(vector) @ stack.matrices)
    difference_norms = xp.sqrt(compute_row_dots(differences, differences))
    is_hermitian = difference_norms <= 16 * get_eps(matrices) * stack.norms
    return select_lazily(
        ~(is_hermitian & xp.isfinite(stack.norms)),
        symmetrize_matrices,
        lambda: stack,
        is_expensive=True,
    )


def normalize_matrices(matrices: Array) -> ScaledStack:
    """Return `matrices` symmetrized, and scaled to avoid overflow and underflow in float32.

    A matrix that is not finite and Hermitian raises ValueError, or gets a NaN norm under tracing.
    """
    stack = _scale_and_symmetrize(matrices)
    if is_traced(stack.norms):
        return stack
    invalid_indices = np.argwhere(np.isnan(to_numpy(stack.norms))).tolist()
    if not invalid_indices:
        return stack
    name = format_matrix_name(invalid_indices[0])
    matrix = to_numpy(matrices[(*invalid_indices[0], ...)])
    check_finite(name, matrix)
    row, column = np.unravel_index(np.argmax(np.abs(matrix - adjoint(matrix))), matrix.shape)
    raise ValueError(
        f"{name} is not {'Hermitian' if is_complex(matrix) else 'symmetric'}: entry ({row}, "
        f"{column}) is {matrix[row, column]:.6g} but ({column}, {row}) is "
        f"{matrix[column, row]:.6g}. If that is expected, average the matrix with its conjugate "
        "transpose."
    )


def create_float64_prototype(matrices: Array) -> Array:
    """Return a float64 prototype on the device of `matrices`, or float32 if it has no float64."""
    xp = get_namespace(matrices)
    has_float64 = get_backend(matrices).has_float64(matrices)
    return create_prototype(matrices, xp.float64 if has_float64 else xp.float32)


def check_solver_memory(matrices: Array, n_working_matrices: int, prototype: Array) -> None:
    """Raise unless `n_working_matrices` per problem, in the precision of `prototype`, fit."""
    *batch_shape, _, size, _ = matrices.shape
    n_values = (1 + is_complex(matrices)) * math.prod(batch_shape) * n_working_matrices * size**2
    check_memory_requirement(n_values, prototype, "compress the matrices to a leading subspace")


def build_diagnostics(
    convergence: Convergence, criterion: str, is_logdet: Array, residual: Array
) -> tuple[Convergence, str, Any]:
    """Return a result's `convergence`, `criterion` and `residual`.

    They hold Python scalars for a single problem. Under tracing they are returned unchanged, and
    otherwise the criterion is the one that `is_logdet` shows for all problems, or "auto".
    """
    if is_traced(residual):
        return convergence, StaticString(criterion), residual
    is_logdet = to_numpy(is_logdet)
    converged = to_numpy(convergence.converged)
    n_iter = to_numpy(convergence.n_iter)
    name = StaticString("logdet" if is_logdet.all() else "auto" if is_logdet.any() else "offdiag")
    stopping_rule = StaticString("gradient" if converged.all() else "max_iter")
    if residual.ndim:
        return Convergence(converged, n_iter, stopping_rule), name, residual
    convergence = Convergence(bool(converged), int(n_iter), stopping_rule, convergence.history)
    return convergence, name, float(to_numpy(residual))
