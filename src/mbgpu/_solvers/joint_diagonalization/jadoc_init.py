"""The initial basis of JADOC's default solver, independent of the order of matrices and variables.

Matrix k contributes to the loss as `weights[k] * matrices[k]` would. `positions[k]` is its index in
the canonical order.
"""

import math

import numpy as np

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import (
    cast,
    compute_row_dots,
    conj,
    eye,
    generate_gaussian_matrix,
    get_real_diagonal,
    is_double,
    real,
    reciprocal_or_zero,
    to_device,
)
from mbgpu._backends.loop import run_while_loop, select_by_mask, select_lazily
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.joint_diagonalization import jadoc_descent
from mbgpu._solvers.joint_diagonalization.jadoc_loss import Criterion, DenseStack
from mbgpu._solvers.joint_diagonalization.stacks import combine_matrices, reshape_last_axes
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._types import Array

_MIN_ITERATIVE_INIT_SIZE = 48  # Below this size, solver steps are too cheap to be worth saving.
_N_SUBSPACE_ITERATIONS = 2
_N_POWER_ITERATIONS = 4  # Per subspace iteration.
# Pooling applies to a noncommutativity between these bounds, and subspace iteration above them.
_MIN_POOLED_NONCOMMUTATIVITY = 1e-6
_MAX_POOLED_NONCOMMUTATIVITY = 0.4
_MIN_POOLED_MATRICES = 16
_N_POOLS = 6
_POOLED_TOL = 0.05
_POOLED_MAX_ITER = 12


def _compute_sorted_positions(keys: Array) -> Array:
    """Return the index that each of `keys` has after sorting the last axis."""
    xp = get_namespace(keys)
    return xp.argsort(xp.argsort(keys, axis=-1), axis=-1)


def compute_canonical_positions(invariants: Array, weights: Array) -> Array:
    """Return each matrix's index when sorted by weighted invariant, with inactive matrices last."""
    xp = get_namespace(weights)
    keys = xp.where(weights > 0, xp.round(1e5 * invariants * weights), math.inf)
    return _compute_sorted_positions(keys)


def _take_rows(x: Array, indices: Array) -> Array:
    """Return x[..., indices, :], with separate `indices` per problem. `x` may lack batch axes."""
    xp = get_namespace(x)
    x = xp.broadcast_to(x, (*indices.shape[:-1], *x.shape[-2:]))
    return xp.take_along_axis(x, indices[..., None], axis=-2)


def compute_random_combination(matrices: Array, weights: Array, positions: Array) -> Array:
    """Return a combination of the weighted `matrices` with fixed random positive coefficients."""
    n_matrices, size, _ = matrices.shape[-3:]
    factors = to_device(np.random.default_rng(0).uniform(0.5, 1.5, (n_matrices, 1)), weights)
    coefficients = cast(_take_rows(factors, positions).mT * weights[..., None, :], matrices.dtype)
    return reshape_last_axes(coefficients @ reshape_last_axes(matrices, 2, -1), 2, size, size)


def _multiply_shifted(rows: Array, matrices: Array, shifts: Array) -> Array:
    """Return `rows[k] @ (matrices[k] - shifts[k] * I)` for each k."""
    products = rows @ matrices
    products -= shifts[..., None, None] * rows
    return products


def _estimate_noncommutativity(
    matrices: Array, mean_eigenvalues: Array, weights: Array, positions: Array
) -> Array:
    """Compare C_k C_l v with C_l C_k v for adjacent k and l and a random vector v.

    The result is 0 if the matrices commute, and about 1 if they are independent.
    """
    xp = get_namespace(matrices)
    n_matrices, size, _ = matrices.shape[-3:]
    order = xp.argsort(positions, axis=-1)
    next_indices = xp.take_along_axis(order, (positions + 1) % n_matrices, axis=-1)
    previous_indices = xp.take_along_axis(order, (positions - 1) % n_matrices, axis=-1)
    vector = generate_gaussian_matrix((1, size), matrices)
    products = _multiply_shifted(vector, matrices, mean_eigenvalues)[..., 0, :] * weights[..., None]
    neighbors = xp.stack(
        [_take_rows(products, next_indices), _take_rows(products, previous_indices)], axis=-2
    )
    products = _multiply_shifted(neighbors, matrices, mean_eigenvalues) * weights[..., None, None]
    commutators = products[..., 0, :] - _take_rows(products[..., 1, :], next_indices)
    products = reshape_last_axes(products, 2, -1)
    total_squares = compute_inner_products(products, products)
    return compute_inner_products(commutators, commutators) * reciprocal_or_zero(total_squares)


def _init_by_subspace_iteration(
    matrices: Array, shifts: Array, weights: Array, positions: Array
) -> Array:
    """Return an initial basis from ceil(N / K) leading eigenvector estimates per matrix.

    Each iteration orthogonalizes the estimates in order of decreasing weighted norm. It costs less
    than one step of the solver, and the two iterations save about ten steps.
    """
    xp = get_namespace(matrices)
    n_matrices, size, _ = matrices.shape[-3:]
    n_vectors = -(-size // n_matrices)
    # The random numbers are assigned to the variables in a canonical order too.
    squared_row_norms = weights[..., None, :] ** 2 @ compute_row_dots(matrices, matrices)
    rows = _take_rows(generate_gaussian_matrix((n_matrices, n_vectors * size), matrices), positions)
    rows = reshape_last_axes(rows, 2, -1, size)
    rows = xp.take_along_axis(rows, _compute_sorted_positions(squared_row_norms), axis=-1)
    for _ in range(_N_SUBSPACE_ITERATIONS):
        rows = reshape_last_axes(rows, 2, n_matrices, n_vectors, size)
        for _ in range(_N_POWER_ITERATIONS):
            rows = _multiply_shifted(rows, matrices, shifts)
            norms = xp.sqrt(compute_row_dots(rows, rows))
            rows *= reciprocal_or_zero(norms)[..., None]
        order = xp.argsort(-reshape_last_axes(norms * weights[..., None], 2, -1), axis=-1)
        sorted_rows = _take_rows(reshape_last_axes(rows, 3, -1, size), order)
        basis = get_backend(sorted_rows).qr(sorted_rows[..., :size, :].mT)[0]
        sorted_rows = xp.concat([basis.mT, sorted_rows[..., size:, :]], axis=-2)
        rows = _take_rows(sorted_rows, xp.argsort(order, axis=-1))
    return conj(basis)


def _init_from_pooled_matrices(
    basis: Array, matrices: Array, weights: Array, positions: Array
) -> Array:
    """Return `basis` improved by solver steps on `_N_POOLS` sums of the matrices.

    If the matrices nearly commute, the sums separate the directions almost as well as all the
    matrices do, at a fraction of the cost. The loss is "offdiag", which is defined for any sum.
    """
    xp = get_namespace(matrices)
    membership = _take_rows(eye(_N_POOLS, weights), positions % _N_POOLS).mT
    pools = combine_matrices(matrices, membership * weights[..., None, :])
    ones = xp.ones_like(get_real_diagonal(pools).mT)
    alpha = ones[..., :1, :1]
    criterion = Criterion(
        weights=ones / _N_POOLS,
        scales=ones,
        mean_eigenvalues=xp.mean(get_real_diagonal(pools), axis=-1)[..., None, :],
        alpha=alpha,
        n_active=_N_POOLS * alpha[..., 0, 0],
    )
    problem = jadoc_descent.Problem(
        DenseStack(pools), criterion, 0 * ones, _POOLED_TOL, _POOLED_MAX_ITER
    )
    problem, state = jadoc_descent.init(basis.mT, problem, None, exact=False, use_float32=True)

    def is_running(state: jadoc_descent.State) -> Array:
        return xp.any(~state.done & xp.isfinite(state.loss))

    def advance_state(state: jadoc_descent.State) -> jadoc_descent.State:
        next_state = jadoc_descent.step_with_approximate_model(problem, state)
        return select_by_mask(state.done, state, next_state) if state.done.ndim else next_state

    state = run_while_loop(is_running, advance_state, state)
    return cast(state.rotation.mT, basis.dtype)


def compute_initial_basis(
    matrices: Array,
    working_matrices: Array,
    mean_eigenvalues: Array,
    shifts: Array,
    weights: Array,
    positions: Array,
) -> Array:
    """Return the basis from which the default solver starts.

    For nearly commuting `matrices`, it holds the eigenvectors of a random combination (He and
    Kressner). Otherwise the loss is dominated by the leading eigenvectors of each matrix minus its
    shift. These are only approximated, from `working_matrices`, which may be a float32 copy.
    """

    def diagonalize_combination() -> Array:
        combination = compute_random_combination(matrices, weights, positions)
        return get_backend(matrices).eigh(-combination)[1]

    if matrices.shape[-1] < _MIN_ITERATIVE_INIT_SIZE:
        basis = diagonalize_combination()
        return basis * compute_column_signs(basis)[..., None, :]

    dtype = real(working_matrices[..., :0]).dtype
    working_shifts = cast(shifts, dtype)
    working_weights = cast(weights, dtype)
    noncommutativity = _estimate_noncommutativity(
        working_matrices, cast(mean_eigenvalues, dtype), working_weights, positions
    )

    def iterate_subspaces() -> Array:
        estimate = _init_by_subspace_iteration(
            working_matrices, working_shifts, working_weights, positions
        )
        return cast(estimate, matrices.dtype)

    is_noncommuting = noncommutativity > _MAX_POOLED_NONCOMMUTATIVITY
    unpooled = select_lazily(
        is_noncommuting, iterate_subspaces, diagonalize_combination, is_expensive=True
    )
    basis = unpooled
    if matrices.shape[-3] >= _MIN_POOLED_MATRICES and not is_double(working_matrices):
        basis = select_lazily(
            (noncommutativity > _MIN_POOLED_NONCOMMUTATIVITY)
            & (noncommutativity <= _MAX_POOLED_NONCOMMUTATIVITY),
            lambda: _init_from_pooled_matrices(
                unpooled, working_matrices, working_weights, positions
            ),
            lambda: unpooled,
            is_expensive=True,
        )
    return basis * compute_column_signs(basis)[..., None, :]
