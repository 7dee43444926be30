"""Leading eigenpairs of X^H X by thick-restart block Lanczos iteration, for a large block X.

`width` is the number of vectors per pass over X, and `depth` the number of passes that the basis
can hold. The projected problem is solved on the host, so this solver cannot be traced.
"""

import math
from typing import NamedTuple

import numpy as np

from mbgpu._backends import eigh, get_backend, get_namespace, jit_compile, qr
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    conj,
    convert_like,
    get_eps,
    is_complex,
    is_double,
    reciprocal_or_zero,
    to_host,
    zeros,
)
from mbgpu._backends.loop import run_solver
from mbgpu._backends.thread_pool import use_thread_pool
from mbgpu._blocks.base import Block
from mbgpu._linalg.triangular import try_cholesky
from mbgpu._types import Array, Callback, Convergence

_MIN_DEPTH = 16
# Up to this basis size, convergence is checked after every pass. Beyond it, only when it is likely.
_MAX_ALWAYS_CHECKED_SIZE = 100
# Longer vectors are orthonormalized faster by Cholesky QR than by Householder QR.
_MAX_HOUSEHOLDER_LENGTH = 2000


class _LanczosProblem(NamedTuple):
    block: Block
    n_components: int
    max_passes: int


class _RitzPairs(NamedTuple):
    """The eigenpairs of the projected matrix, on the host."""

    values: Array
    coefficients: Array  # The Ritz vectors in the coordinates of the basis
    residuals: Array  # In the coordinates of `next_vectors`


class _LanczosState(NamedTuple):
    """The solver state. All but the first two fields are on the host."""

    basis_buffer: Array  # (depth, width, length): basis vectors as rows, followed by zeros
    next_vectors: Array  # (width, length)
    n_filled: int  # Along the first axis of `basis_buffer`
    projection: Array  # X^H X in the coordinates of the basis
    ritz_pairs: _RitzPairs
    n_passes: int
    last_check: int  # The pass in which `ritz_pairs` and `loss` were computed
    next_check: int
    loss: Array
    done: Array


def select_lanczos_width(n_components: int) -> int:
    """Return the default width. Oversampling costs little, since a pass is memory-bound."""
    return 4 * ((n_components + 5) // 4)


def select_lanczos_depth(n_components: int, width: int) -> int:
    """Return a depth at which a restart retains at least `2 * n_components` vectors."""
    return max(_MIN_DEPTH, 2 * math.ceil(2 * n_components / width))


def estimate_pass_cost(block: Block, n_components: int, width: int) -> float:
    """Return the cost of two products and the orthogonalization, per entry of a tall `block`."""
    depth = select_lanczos_depth(n_components, width)
    return 2 * block.estimate_product_cost(width) + 8 * depth * width**2 / block.shape[0]


def select_cheapest_width(block: Block, n_components: int) -> int:
    """Return the width with the lowest estimated total cost, or the default one on a GPU.

    A quarter of the width takes about twice the passes, which is faster if reading is cheap.
    """
    max_width = select_lanczos_width(n_components)
    if not get_backend(block.prototype).is_on_cpu(block.prototype):
        return max_width
    widths = [max_width, *(width for width in (16, 32, 64) if width < max_width)]
    return min(
        widths, key=lambda width: estimate_pass_cost(block, n_components, width) / width**0.5
    )


def fits_lanczos_basis(vector_length: int, n_components: int, width: int) -> bool:
    """Return whether a space of dimension `vector_length` is large enough for the basis."""
    return vector_length >= 1.5 * select_lanczos_depth(n_components, width) * width


def get_residual_tolerance(prototype: Array) -> float:
    """Return the tolerance on the residual of an eigenpair, relative to its eigenvalue."""
    return 1e-10 if is_double(prototype) else 1e-4


def count_resolved_eigenvalues(eigenvalues: Array, prototype: Array) -> int:
    """Count the `eigenvalues` of a Gram matrix well above its error, `eps * eigenvalues[0]`."""
    max_ratio = 1e6 if is_double(prototype) else 1e3
    return int(np.count_nonzero(eigenvalues * max_ratio > eigenvalues[0]))


@jit_compile
def _project_out(rows: Array, basis: Array) -> tuple[Array, Array]:
    """Return the part of `rows` orthogonal to the rows of `basis`, and the inner products."""
    overlaps = conj(conj(rows) @ basis.mT)
    return rows - overlaps @ basis, overlaps


def _orthonormalize_rows(rows: Array) -> tuple[Array, Array]:
    """Return `(orthonormal, upper)` with `rows = upper^T @ orthonormal` and `upper` on the host."""
    if rows.shape[1] > _MAX_HOUSEHOLDER_LENGTH and (factors := try_cholesky(rows @ adjoint(rows))):
        lower, inverse = factors
        return inverse @ rows, to_host(lower).T
    orthonormal, upper = qr(rows.mT)
    return orthonormal.mT, to_host(upper)


def _extend_basis(
    products: Array, recent_basis: Array, basis: Array
) -> tuple[Array, Array, Array, Array]:
    """Return orthonormal rows `next_vectors`, orthogonal to `basis`, and three matrices such that

    products^T = recent_basis^T recent_overlaps + basis^T overlaps + next_vectors^T upper.

    `recent_basis`, the last rows of `basis`, has nearly all of the overlap and is removed first.
    """
    residuals, recent_overlaps = _project_out(products, recent_basis)
    next_vectors, upper = _orthonormalize_rows(residuals)
    overlaps = 0
    # Repeat after a large correction, since the remainder is then mostly its rounding error.
    for _ in range(3):
        next_vectors, correction = _project_out(next_vectors, basis)
        correction = to_host(correction).T
        overlaps = overlaps + correction @ upper
        correction_norm = np.linalg.norm(correction)
        if correction_norm**2 > get_eps(products):
            next_vectors, upper_update = _orthonormalize_rows(next_vectors)
            upper = upper_update @ upper
        if correction_norm < 0.5:
            break
    return next_vectors, to_host(recent_overlaps).T, overlaps, upper


def _compute_max_residual(ritz_pairs: _RitzPairs, n_components: int, prototype: Array) -> float:
    """Return the largest of the first `n_components` residuals, relative to their eigenvalues.

    For an eigenvalue too small to resolve, a residual at rounding level meets the tolerance.
    """
    values = ritz_pairs.values
    residual_norms = np.linalg.norm(ritz_pairs.residuals, axis=0)[:n_components]
    # The solver returns X^H X times the Ritz vectors, which reduces the residuals at no cost.
    reduction = np.fmin(1, 2 * values[min(n_components, len(values) - 1)] / values[:n_components])
    # With `width < n_components`, residuals may be parallel to requested eigenvectors.
    if len(ritz_pairs.residuals) < n_components:
        reduction = 1
    scales = values[:n_components].copy()
    scales[count_resolved_eigenvalues(values, prototype) :] += (
        RANK_EPS * get_eps(prototype) * values[0] / get_residual_tolerance(prototype)
    )
    return float(np.max(residual_norms * reduction * reciprocal_or_zero(scales)))


def _estimate_remaining_passes(state: _LanczosState, loss: float, tol: float) -> int:
    """Return a low estimate, which assumes twice the convergence rate since the last check."""
    if not (state.last_check and loss > tol):
        return 1
    rate = np.log(state.loss / loss) / (state.n_passes + 1 - state.last_check)
    return max(int(math.log(loss / tol) / (2 * max(rate, 1))), 1)


def _get_basis(basis_buffer: Array, n_filled: int) -> Array:
    # A JIT backend would compile for each new shape, so it also gets the unused zero rows.
    rows = basis_buffer if get_backend(basis_buffer).has_jit else basis_buffer[:n_filled, ...]
    return get_namespace(basis_buffer).reshape(rows, (-1, basis_buffer.shape[2]))


def _combine_basis_vectors(state: _LanczosState, coefficients: Array) -> Array:
    """Return `coefficients^T @ basis`."""
    basis = _get_basis(state.basis_buffer, state.n_filled)
    padded = np.pad(coefficients, ((0, basis.shape[0] - len(coefficients)), (0, 0)))
    return convert_like(padded.T, basis) @ basis


def _restart_basis(state: _LanczosState) -> _LanczosState:
    """Replace the basis by the leading half of the Ritz vectors."""
    xp = get_namespace(state.next_vectors)
    depth, width, length = state.basis_buffer.shape
    n_filled = depth // 2
    retained = _combine_basis_vectors(state, state.ritz_pairs.coefficients[:, : n_filled * width])
    retained = xp.reshape(retained, (n_filled, width, length))
    basis_buffer = xp.concat([retained, zeros((depth - n_filled, width, length), retained)], axis=0)
    projection = np.diag(state.ritz_pairs.values).astype(state.projection.dtype)
    return state._replace(basis_buffer=basis_buffer, n_filled=n_filled, projection=projection)


def _init(initial_vectors: Array, n_components: int) -> _LanczosState:
    length, width = initial_vectors.shape
    depth = select_lanczos_depth(n_components, width)
    empty = np.empty(0)
    return _LanczosState(
        basis_buffer=zeros((depth, width, length), initial_vectors),
        next_vectors=_orthonormalize_rows(initial_vectors.mT)[0],
        n_filled=0,
        projection=np.zeros(
            (depth * width, depth * width), complex if is_complex(initial_vectors) else float
        ),
        ritz_pairs=_RitzPairs(empty, empty, empty),
        n_passes=0,
        last_check=0,
        next_check=n_components // width + 1,
        loss=np.array(1.0),
        done=np.array(False),
    )


def _step(problem: _LanczosProblem, state: _LanczosState) -> _LanczosState:
    """Make one pass over the block. `basis_buffer` and `projection` are updated in place."""
    depth, width, length = state.basis_buffer.shape
    if state.n_filled == depth:
        state = _restart_basis(state)
    vectors = state.next_vectors
    projection = state.projection
    basis_buffer = get_backend(vectors).set_row(state.basis_buffer, state.n_filled, vectors)
    n_filled = state.n_filled + 1
    n_passes = state.n_passes + 1
    basis_size = n_filled * width
    new_rows = slice(state.n_filled * width, basis_size)

    recent_start = max(state.n_filled - 1, 0)
    recent_basis = get_namespace(vectors).reshape(
        basis_buffer[recent_start : recent_start + 2, ...], (-1, length)
    )
    products = problem.block.apply_normal_operator(vectors.mT)[1].mT
    next_vectors, recent_overlaps, overlaps, upper = _extend_basis(
        products, recent_basis, _get_basis(basis_buffer, n_filled)
    )
    recent_offset = recent_start * width
    overlaps[recent_offset:basis_size] += recent_overlaps[: basis_size - recent_offset]
    projection[:basis_size, new_rows] = overlaps[:basis_size]
    projection[new_rows, :basis_size] = adjoint(overlaps[:basis_size])
    next_state = state._replace(
        basis_buffer=basis_buffer, next_vectors=next_vectors, n_filled=n_filled, n_passes=n_passes
    )
    if n_passes < min(state.next_check, problem.max_passes) and n_filled < depth:
        return next_state

    values, coefficients = eigh(projection[:basis_size, :basis_size])
    ritz_pairs = _RitzPairs(np.maximum(values, 0), coefficients, upper @ coefficients[new_rows])
    loss = _compute_max_residual(ritz_pairs, problem.n_components, next_vectors)
    tol = get_residual_tolerance(next_vectors)
    check_interval = (
        _estimate_remaining_passes(state, loss, tol) if basis_size > _MAX_ALWAYS_CHECKED_SIZE else 1
    )
    return next_state._replace(
        ritz_pairs=ritz_pairs,
        last_check=n_passes,
        next_check=n_passes + check_interval,
        loss=np.array(loss),
        done=np.array(n_passes > 1 and loss <= tol),
    )


def compute_lanczos_eigenpairs(
    block: Block,
    n_components: int,
    initial_vectors: Array,
    max_passes: int,
    callback: Callback | None = None,
    n_oversamples: int = 0,
) -> tuple[Array, Array, Convergence]:
    """Return the leading eigenvalues (on the host) and eigenvectors of X^H X, for X = `block`.

    `initial_vectors` is (columns of X, width). Up to `max(width, n_components + n_oversamples)`
    pairs are returned, and those after the first `n_components` are approximate.

    The iteration stops when each of the first `n_components` residuals is below 1e-10 times its
    eigenvalue (1e-4 in float32), or at rounding level for an eigenvalue too small to resolve.
    A repeated eigenvalue is found at most `width` times.
    """
    n_pairs = max(initial_vectors.shape[1], n_components + n_oversamples)
    with use_thread_pool(initial_vectors, math.prod(block.shape) * block.supports_direct_matmul):
        state, convergence = run_solver(
            _step,
            _LanczosProblem(block, n_components, max_passes),
            _init(initial_vectors, n_components),
            max_iter=max_passes,
            stage="krylov",
            criterion="residual",
            callback=callback,
            use_jit=False,
        )
        values, coefficients, residuals = state.ritz_pairs
        products = _combine_basis_vectors(state, coefficients[:, :n_pairs] * values[:n_pairs])
        residuals = convert_like(residuals[:, :n_pairs].T, initial_vectors) @ state.next_vectors
        vectors = _orthonormalize_rows(products + residuals)[0].mT
    return values[:n_pairs], vectors, convergence


def may_miss_repeated_eigenvalues(eigenvalues: Array, width: int, tol: float) -> bool:
    """Return whether `width` of the descending `eigenvalues` tie at a value above the last one.

    Further copies of that value may then exist, and would displace the last eigenvalues.
    """
    run_starts = eigenvalues[: max(len(eigenvalues) - width, 0)]
    run_ends = eigenvalues[width - 1 : -1]
    is_tied = run_starts - run_ends <= 10 * tol * run_starts
    return bool(np.any(is_tied & (run_ends - eigenvalues[-1] > tol * run_ends)))
