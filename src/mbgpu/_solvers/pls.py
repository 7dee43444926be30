"""SIMPLS (de Jong 1993), with uncorrelated scores for x, or for both x and y.

Each step computes one pair of weights: the leading singular vectors of the cross-product S = Z^T V
after deflation. Deflation projects out the directions Z^T Z a of the previous x weights a, and
V^T V b of the previous y weights b. The state holds an orthonormal basis of each set of directions.

The problems of a batch step together, and their vectors are rows: (..., 1, coordinates).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile, requires_static_shapes
from mbgpu._backends.arrays import compute_row_dots, is_double, reciprocal_or_zero
from mbgpu._backends.loop import run_cond, run_solver
from mbgpu._linalg.operators import DenseOperator, LinearOperator
from mbgpu._linalg.spectral import (
    compute_differentiable_leading_eigenvectors,
    compute_leading_eigenvectors,
)
from mbgpu._linalg.triangular import compute_gram
from mbgpu._types import Array, Callback

# Up to this many entries of the cross-product, deflating it is faster than downdating.
_MAX_DIRECT_DEFLATION_SIZE = 10_000

type Eigensolver = Callable[[Array], Array]


class ConstrainedBlock(NamedTuple):
    """A block whose scores must be uncorrelated."""

    operator: LinearOperator  # The scores of weights w have the norm of `operator @ w`.
    score_tolerance: float  # Scores with a norm up to this are rounding errors.
    sample_counts: Array = None  # (batch, samples): each sample's multiplicity, when resampling


class Problem(NamedTuple):
    blocks: list[ConstrainedBlock]  # x, followed by y if it is constrained too
    n_steps: int


class Solution(NamedTuple):
    """Arrays of shape (..., length, components). Components beyond a problem's rank are zero."""

    x_weights: Array
    y_weights: Array
    x_products: Array  # operator @ x_weights
    x_normal_products: Array  # operator^T @ operator @ x_weights


class State(NamedTuple):
    cross_product: Array  # (..., longer axis, shorter axis), as of its last explicit deflation
    gram: Array  # The Gram matrix of `cross_product` deflated by all of `bases`
    bases: list[Array]  # For x and y: (1 + components, ..., 1, coordinates), orthonormal
    solution: Solution  # Stored as (components, ..., 1, length)
    is_active: Array  # (...): whether the problem's rank is not yet exhausted
    n_computed: Array  # The number of components in `solution`
    loss: Array  # The sum of squares of the latest x scores
    done: Array


class _Scores(NamedTuple):
    """One block's products with one weight vector w."""

    products: Array  # operator @ w
    sum_of_squares: Array  # (...)
    normal_products: Array  # operator^T @ operator @ w
    tolerance: float  # The block's `score_tolerance`


def _order_longer_first(pair: list[Array], bases: list[Array]) -> list[Array]:
    """Reorder an (x, y) `pair` so that the block with more coordinates is first, or undo that."""
    return pair if bases[0].shape[-1] >= bases[1].shape[-1] else pair[::-1]


def _stack_rows(vectors: Array) -> Array:
    """Reshape (components, ..., 1, length) to (..., components, length)."""
    rows = vectors[..., 0, :]
    return rows if rows.ndim == 2 else get_namespace(rows).permute_dims(rows, (1, 0, 2))


def _orthonormalize(vectors: Array, basis: Array) -> Array:
    """Project `basis` out of `vectors` twice and normalize. Vectors in its span become zero."""
    xp = get_namespace(basis)
    rows = _stack_rows(basis)
    columns = rows.mT
    first_residual = vectors - vectors @ columns @ rows
    overlaps = first_residual @ columns
    residual = first_residual - overlaps @ rows
    squared_norms = residual @ residual.mT
    # If the second projection removes most of a vector, it was rounding error within the span.
    is_independent = squared_norms > overlaps @ overlaps.mT
    return residual / xp.sqrt(xp.where(is_independent, squared_norms, math.inf))


def _normalize(cross_product: Array) -> Array:
    """Scale each matrix to unit Frobenius norm, by a factor that has no gradient."""
    xp = get_namespace(cross_product)
    detached = get_backend(cross_product).stop_gradient(cross_product)
    norms = xp.sqrt(xp.sum(compute_row_dots(detached, detached), axis=-1))
    return cross_product * reciprocal_or_zero(norms)[..., None, None]


def _deflate(cross_product: Array, bases: list[Array]) -> tuple[Array, Array]:
    """Return (I - P_left) S (I - P_right) and its Gram matrix, for projectors P onto `bases`."""
    left, right = map(_stack_rows, _order_longer_first(bases, bases))
    deflated = cross_product - left.mT @ (left @ cross_product)
    deflated = deflated - deflated @ right.mT @ right
    if math.prod(deflated.shape) > _MAX_DIRECT_DEFLATION_SIZE:
        deflated = _normalize(deflated)  # `_downdate` measures cancellation relative to 1.
    return deflated, compute_gram(deflated)


def _downdate(
    cross_product: Array, gram: Array, bases: list[Array], new_directions: list[Array]
) -> tuple[Array, Array]:
    """Return the cross-product, and `gram` with `new_directions` of x and y projected out."""
    if math.prod(cross_product.shape) <= _MAX_DIRECT_DEFLATION_SIZE:
        return _deflate(cross_product, bases)
    xp = get_namespace(cross_product)
    left, right = _order_longer_first(new_directions, bases)
    right_basis = _stack_rows(_order_longer_first(bases, bases)[1])
    removed_row = left @ cross_product
    removed_row = removed_row - removed_row @ right_basis.mT @ right_basis
    product = right @ gram
    product = product - (product @ right.mT) * right / 2
    left_factor = -xp.concat([right, product, removed_row], axis=-2).mT
    downdated = left_factor @ xp.concat([product, right, removed_row], axis=-2)
    downdated += gram
    # Downdating keeps the absolute errors of `gram`, so recompute it once its trace is small.
    min_trace = 1e-3 if is_double(downdated) else 0.1
    return run_cond(
        xp.min(xp.linalg.trace(downdated)) < min_trace,
        lambda: _deflate(cross_product, bases),
        lambda: (cross_product, downdated),
    )


def _compute_scores(block: ConstrainedBlock, weights: Array) -> _Scores:
    """Multiply `block` by `weights`. With `sample_counts`, center on each resample's mean."""
    operator, tolerance, sample_counts = block
    if sample_counts is None:
        products, normal_products = operator.apply_normal_operator(weights.mT)
        return _Scores(products.mT, (products.mT @ products)[0, 0], normal_products.mT, tolerance)
    products = operator.matmat(weights[:, 0, :].mT).mT
    totals = get_namespace(products).sum(sample_counts, axis=1)
    products = products - (compute_row_dots(products, sample_counts) / totals)[:, None]
    weighted = products * sample_counts
    normal_products = operator.rmatmat(weighted.mT).mT
    sum_of_squares = compute_row_dots(products, weighted)
    return _Scores(products[:, None, :], sum_of_squares, normal_products[:, None, :], tolerance)


@jit_compile
def init(
    cross_product: Array, null_vectors: list[Array], *, n_components: int, n_operator_rows: int
) -> State:
    """Return the state before the first component. See `solve_simpls` for the parameters."""
    backend = get_backend(cross_product)
    *batch_shape, n_x_columns, n_y_columns = cross_product.shape

    def allocate_vectors(n_vectors: int, length: int) -> Array:
        return backend.zeros((n_vectors, *batch_shape, 1, length), cross_product)

    bases = [
        backend.set_row(allocate_vectors(n_components + 1, vector.shape[0]), 0, vector)
        for vector in null_vectors
    ]
    lengths = (n_x_columns, n_y_columns, n_operator_rows, n_x_columns)
    zero = backend.zeros((), cross_product)
    tall = cross_product if n_x_columns >= n_y_columns else cross_product.mT
    if not is_double(tall):  # Scaling changes no singular vector, and keeps the squares in range.
        tall = _normalize(tall)
    return State(
        *_deflate(tall, bases),
        bases,
        Solution(*[allocate_vectors(n_components, length) for length in lengths]),
        is_active=backend.zeros(tuple(batch_shape), tall) == 0,
        n_computed=backend.xp.astype(zero, backend.xp.int32) + 0,
        loss=zero,
        done=zero != 0,
    )


@jit_compile
def _compute_weights(state: State, *, eigensolver: Eigensolver) -> list[Array]:
    """Return the weights of x and y, from the leading eigenvector of `state.gram`."""
    left_basis, right_basis = _order_longer_first(state.bases, state.bases)
    right = _orthonormalize(eigensolver(state.gram)[..., None, :], right_basis)
    left = _orthonormalize(right @ state.cross_product.mT, left_basis)
    return _order_longer_first([left, right], state.bases)


@jit_compile
def _append_component(
    state: State, weights: list[Array], scores: list[_Scores], n_steps: int
) -> State:
    """Store the component in `state.solution`, and deflate by it unless it is the last."""
    backend = get_backend(state.cross_product)
    xp = backend.xp
    n_computed = state.n_computed + 1
    is_active = state.is_active
    for block_scores in scores:
        # The negation lets NaN propagate to the result.
        is_active = is_active & ~(block_scores.sum_of_squares <= block_scores.tolerance**2)
    x_scores = scores[0]
    mask = is_active[..., None, None]
    new_vectors = (*weights, x_scores.products, x_scores.normal_products)
    solution = Solution._make(
        backend.set_row(stored, state.n_computed, xp.where(mask, vector, 0.0))
        for stored, vector in zip(state.solution, new_vectors, strict=True)
    )
    loss = xp.sum(x_scores.sum_of_squares) if is_active.ndim else x_scores.sum_of_squares
    is_any_active = xp.any(is_active) if is_active.ndim else is_active
    done = (n_computed == n_steps) | ~is_any_active

    def deflate_by_component() -> tuple[Array, Array, list[Array]]:
        bases = list(state.bases)
        directions = [weights[0], 0 * weights[1]]
        for index, block_scores in enumerate(scores):
            directions[index] = _orthonormalize(block_scores.normal_products, bases[index])
            bases[index] = backend.set_row(bases[index], n_computed, directions[index])
        return *_downdate(state.cross_product, state.gram, bases, directions), bases

    deflated = run_cond(
        done, lambda: (state.cross_product, state.gram, state.bases), deflate_by_component
    )
    return State(*deflated, solution, is_active, n_computed, loss, done)


def step(
    problem: Problem, state: State, eigensolver: Eigensolver = compute_leading_eigenvectors
) -> State:
    """Compute one component."""
    weights = _compute_weights(state, eigensolver=eigensolver)
    scores = list(map(_compute_scores, problem.blocks, weights))
    return _append_component(state, weights, scores, problem.n_steps)


_differentiable_step = partial(step, eigensolver=compute_differentiable_leading_eigenvectors)


@jit_compile
def build_result(solution: Solution) -> Solution:
    """Convert the layout of `State.solution` to (..., length, components)."""
    return Solution(*[_stack_rows(vectors).mT for vectors in solution])


def solve_simpls(
    problem: Problem,
    cross_product: Array,
    null_vectors: list[Array],
    *,
    n_components: int,
    n_operator_rows: int,
    callback: Callback | None = None,
) -> Solution:
    """Compute up to `problem.n_steps` components, and pad them with zeros to `n_components`.

    `cross_product` is one matrix, or a stack if the blocks have `sample_counts`. `null_vectors`
    holds, for x and for y, a unit vector that the weights must be orthogonal to, or zeros.
    `n_operator_rows` is the number of rows of the operator of x.
    """
    state = init(
        cross_product, null_vectors, n_components=n_components, n_operator_rows=n_operator_rows
    )
    differentiable = requires_static_shapes()
    if problem.n_steps:
        state, _ = run_solver(
            _differentiable_step if differentiable else step,
            problem,
            state,
            max_iter=problem.n_steps,
            stage="pls",
            criterion="rank",
            callback=callback,
            differentiable=differentiable,
            use_jit=all(isinstance(block.operator, DenseOperator) for block in problem.blocks),
        )
    return build_result(state.solution)
