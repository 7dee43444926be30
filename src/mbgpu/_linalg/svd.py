"""The truncated SVD of a block, from its Gram matrix or by Lanczos iteration."""

from typing import NamedTuple

import numpy as np

from mbgpu._backends import (
    check_memory_requirement,
    cholesky,
    eigh,
    get_backend,
    get_namespace,
    qr,
    requires_static_shapes,
    svd,
)
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    compute_column_norms,
    conj,
    convert_like,
    eye,
    generate_gaussian_matrix,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    to_device,
    to_host,
)
from mbgpu._blocks import Block, DenseBlock, VStackBlock, jit_compile_blocks
from mbgpu._blocks.views import DeflatedBlock, rotate_block
from mbgpu._linalg.lanczos import (
    compute_lanczos_eigenpairs,
    count_resolved_eigenvalues,
    estimate_pass_cost,
    fits_lanczos_basis,
    get_residual_tolerance,
    may_miss_repeated_eigenvalues,
    select_cheapest_width,
    select_lanczos_depth,
    select_lanczos_width,
)
from mbgpu._linalg.spectral import compute_leading_right_vectors
from mbgpu._linalg.triangular import invert_lower
from mbgpu._types import (
    Array,
    Callback,
    ConvergenceWarning,
    FactorizationError,
    warn,
)

_MAX_GRAM_SIZE = 10_000  # Beyond this, the Gram matrix is no fallback for Lanczos iteration.
_MAX_LANCZOS_PASSES = 1000
_MAX_TRAILING_EIGENPAIRS = 48


class _EigenRequest(NamedTuple):
    n_components: int
    callback: Callback | None
    n_oversamples: int = 0  # Further eigenpairs that are useful even if approximate
    initial_vectors: Array | None = None  # An approximation of the requested eigenvectors


class _Eigenpairs(NamedTuple):
    """Eigenpairs of X^H X, by descending eigenvalue."""

    values: Array  # On the host
    vectors: Array
    requested_vectors: Array  # The first `n_components` columns of `vectors`


def _read_finite_values(values: Array) -> Array:
    """Return `values` on the host. A JIT-compiled factorization reports its failure as NaN."""
    host_values = to_host(values)
    if not np.isfinite(host_values).all():
        raise FactorizationError(
            f"The truncated SVD failed: singular values are not finite (dtype={values.dtype}). "
            "Try float64 data or another backend."
        )
    return host_values


def _compute_pass_budget(block: Block, n_components: int, width: int) -> int:
    """Return how many Lanczos passes cost as much as the Gram matrix and its eigenvectors."""
    n_rows, n_columns = block.shape
    if not fits_lanczos_basis(n_columns, n_components, width):
        return 0
    if n_columns > _MAX_GRAM_SIZE:
        return _MAX_LANCZOS_PASSES
    gram_cost = 1.5 * n_columns + 12 * n_columns**2 / n_rows
    return int(min(gram_cost / estimate_pass_cost(block, n_components, width), _MAX_LANCZOS_PASSES))


def _run_lanczos_on_subsample(
    block: Block, n_components: int, random_vectors: Array
) -> tuple[Array, float]:
    """Return initial vectors from 5% of the rows, and the expected number of passes from them."""
    n_rows, n_columns = block.shape
    rows_per_chunk = max(n_rows // 320, 1)
    starts = np.linspace(0, n_rows - rows_per_chunk, 16).astype(int).tolist()
    chunks = [block.to_dense(slice(start, start + rows_per_chunk)) for start in starts]
    subsample = DenseBlock(get_namespace(random_vectors).concat(chunks, axis=0))
    values, vectors, _ = compute_lanczos_eigenpairs(subsample, n_components, random_vectors, 3)
    ratio = np.fmin(values[-1] / values[n_components - 1], 0.99)
    rate = np.arccosh(2 / np.fmax(ratio, 1e-9) - 1)  # Each pass divides the error by exp(rate).
    if n_components % 4 == 0 and values[n_components] < 0.1 * values[n_components - 1]:
        # The eigengap is large, so no oversampling is needed.
        vectors = vectors[:, :n_components]
        random_vectors = random_vectors[:, :n_components]
    expected_passes = -np.log(get_residual_tolerance(random_vectors)) / rate
    # A small random term covers the directions that are absent from the subsample.
    return vectors + random_vectors * (1e-2 / n_columns**0.5), expected_passes


def _try_lanczos(block: Block, request: _EigenRequest, width: int) -> _Eigenpairs | None:
    """Return the eigenpairs by Lanczos iteration, or None if the Gram matrix is cheaper."""
    n_components = request.n_components
    n_rows, n_columns = block.shape
    pass_budget = _compute_pass_budget(block, n_components, width)
    if pass_budget < 5:
        return None
    check_memory_requirement(
        4 * select_lanczos_depth(n_components, width) * width * n_columns + n_rows * n_components,
        block.prototype,
        "ask for fewer components",
    )
    initial_vectors = generate_gaussian_matrix((n_columns, width), block.prototype)
    if width > n_components:
        if request.initial_vectors is not None:
            initial_vectors = get_namespace(initial_vectors).concat(
                [request.initial_vectors, initial_vectors[:, n_components:]], axis=1
            )
        elif pass_budget < 30 and n_rows > 20 * n_columns and block.supports_direct_matmul:
            initial_vectors, expected_passes = _run_lanczos_on_subsample(
                block, n_components, initial_vectors
            )
            if expected_passes > pass_budget + 1:
                return None
    values, vectors, convergence = compute_lanczos_eigenpairs(
        block,
        n_components,
        initial_vectors,
        pass_budget + 2,
        request.callback,
        request.n_oversamples,
    )
    if width < n_components and may_miss_repeated_eigenvalues(
        values[:n_components], width, get_residual_tolerance(initial_vectors)
    ):
        return _try_lanczos(block, request, select_lanczos_width(n_components))
    if not convergence.converged:
        if n_columns <= _MAX_GRAM_SIZE:
            return None
        warn(
            f"The {n_components} leading components did not converge in {pass_budget} passes.",
            ConvergenceWarning,
        )
    return _Eigenpairs(values, vectors, vectors[:, :n_components])


@jit_compile_blocks
def _decompose_gram(
    block: Block, *, n_components: int, min_pairs: int
) -> tuple[Array, Array, Array, Array]:
    """Return the Gram matrix, `min_pairs` or more eigenpairs, and the requested vectors."""
    gram = block.compute_gram()
    negated_values, vectors = get_backend(gram).compute_smallest_eigenpairs(-gram, min_pairs)
    return gram, -negated_values, vectors, vectors[:, :n_components]


def _compute_gram_eigenpairs(block: Block, request: _EigenRequest) -> _Eigenpairs:
    """Return eigenpairs of the Gram matrix: all of them if a requested one needs refinement."""
    n_rows, n_columns = block.shape
    n_components = request.n_components
    check_memory_requirement(
        5 * n_columns**2 + n_rows * n_components, block.prototype, "ask for fewer components"
    )
    gram, values, vectors, requested_vectors = _decompose_gram(
        block, n_components=n_components, min_pairs=n_components + request.n_oversamples
    )
    values = _read_finite_values(values)
    if values.size < n_columns and count_resolved_eigenvalues(values, gram) < n_components:
        values, vectors = eigh(gram)
        return _Eigenpairs(to_host(values), vectors, vectors[:, :n_components])
    return _Eigenpairs(values, vectors, requested_vectors)


def _compute_eigenpairs(block: Block, request: _EigenRequest) -> _Eigenpairs:
    """Return the leading eigenpairs of X^H X for a tall X = `block`, by the cheaper method."""
    n_components = request.n_components
    if not fits_lanczos_basis(block.shape[1], n_components, 4):
        return _compute_gram_eigenpairs(block, request)
    width = select_cheapest_width(block, n_components)
    # A small width takes many passes.
    if _compute_pass_budget(block, n_components, width) < 10 + 2 * n_components / width:
        width = select_lanczos_width(n_components)
    return _try_lanczos(block, request, width) or _compute_gram_eigenpairs(block, request)


def _refine_eigenvectors(block: Block, values: Array, vectors: Array, max_vectors: int) -> Array:
    """Remove the Gram matrix's rounding error from up to `max_vectors` leading eigenvectors.

    `values` and `vectors` are all of its eigenpairs. One pass measures how the leading vectors are
    coupled to the others, and first-order perturbation removes the coupling. Vectors whose
    second-order error is still too large are omitted.
    """
    gram_error = get_eps(vectors) * values[0]
    width = min(select_lanczos_width(max_vectors), int(np.sum(values > 100 * gram_error)))
    leading = vectors[:, :width]
    trailing = vectors[:, width:]
    products, normal_products = block.apply_normal_operator(leading)
    if (lower := cholesky(DenseBlock(products).compute_gram())) is None:
        return leading[:, :0]
    rotation, singular_values, _ = svd(lower)
    ritz_values = to_host(singular_values) ** 2
    eigengaps = np.maximum(ritz_values - values[width:, None], gram_error)
    corrections = to_host(adjoint(trailing) @ normal_products @ rotation) / eigengaps
    errors = np.linalg.norm(corrections, axis=0) * gram_error
    is_accurate = errors <= get_residual_tolerance(vectors) * ritz_values
    n_accurate = int(np.cumprod(is_accurate)[:max_vectors].sum())
    return (leading @ rotation + trailing @ convert_like(corrections, vectors))[:, :n_accurate]


def _decouple_eigenvectors(
    block: Block, values: Array, vectors: Array, n_leading: int
) -> tuple[Array, Array]:
    """Split the Gram matrix's eigenvectors at `n_leading`, and remove the coupling of the parts.

    The pass over `block` multiplies only the trailing vectors, which should be few.
    """
    leading = vectors[:, :n_leading]
    trailing = vectors[:, n_leading:]
    coupling = adjoint(leading) @ block.apply_normal_operator(trailing)[1]
    corrections = coupling / to_device(values[:n_leading, None], vectors)
    return leading + trailing @ adjoint(corrections), trailing - leading @ corrections


def _compute_vectors_by_deflation(
    block: Block,
    request: _EigenRequest,
    rank_tolerance: float,
    eigenpairs: _Eigenpairs | None = None,
) -> Array:
    """Return the right singular vectors of a tall `block` with values above `rank_tolerance`.

    Those below the rounding error of X^H X are computed recursively, after deflating the others.
    `eigenpairs` is the result of `_compute_eigenpairs(block, request)`, if it is already computed.
    """
    values, vectors, requested_vectors = eigenpairs or _compute_eigenpairs(block, request)
    n_components = request.n_components
    n_nonzero = int(np.count_nonzero(values[:n_components] > rank_tolerance**2))
    n_resolved = min(count_resolved_eigenvalues(values, block.prototype), n_nonzero)
    leading = requested_vectors[:, :n_resolved]
    if n_resolved in (0, n_components):
        return leading

    # Errors in the deflated vectors would appear as further components, so they are removed first.
    xp = get_namespace(leading)
    has_all_pairs = values.size == block.shape[1]
    if has_all_pairs and 2 * n_resolved > values.size:
        leading, trailing = _decouple_eigenvectors(block, values, vectors, n_resolved)
        next_request = _EigenRequest(n_components - n_resolved, request.callback)
        coordinates = _compute_vectors_by_deflation(
            rotate_block(block, trailing), next_request, rank_tolerance
        )
        return xp.concat([leading, trailing @ coordinates], axis=1)
    refined = _refine_eigenvectors(block, values, vectors, n_nonzero) if has_all_pairs else None
    if refined is None or refined.shape[1] < n_resolved:
        refined = block.apply_normal_operator(leading)[1]
    leading = qr(refined)[0]
    n_computed = leading.shape[1]
    if n_computed == n_components:
        return leading
    next_request = _EigenRequest(
        n_components - n_computed,
        request.callback,
        initial_vectors=requested_vectors[:, n_computed:],
    )
    remaining = _compute_vectors_by_deflation(
        DeflatedBlock(block, leading), next_request, rank_tolerance
    )
    return qr(xp.concat([leading, remaining], axis=1))[0]


@jit_compile_blocks
def _compute_left_vectors(block: Block, right_vectors: Array) -> tuple[Array, Array]:
    """Return the left singular vectors and values for `right_vectors`; zero for zero columns."""
    xp = get_namespace(right_vectors)
    products = DenseBlock(block.matmat(right_vectors))
    gram = products.compute_gram()
    is_zero = get_real_diagonal(gram) == 0
    norms = xp.sqrt(xp.where(is_zero, 1.0, get_real_diagonal(gram)))
    cosines = xp.where(is_zero, eye(gram.shape[0], gram), gram / norms / norms[:, None])
    # Rounding adds high-variance components to low-variance ones, and Cholesky QR removes them.
    lower = get_backend(right_vectors).cholesky(cosines)
    coefficients = adjoint(invert_lower(lower)) / norms[:, None]
    return products.matmat(coefficients), xp.where(is_zero, 0.0, norms * get_real_diagonal(lower))


def _compute_right_vectors(block: Block, request: _EigenRequest) -> tuple[Array, _Eigenpairs]:
    """Return right singular vectors, and the smaller Gram matrix's eigenpairs before deflation."""
    max_rank = min(block.shape[0], max(block.shape[1] - block.is_zero_sum, 1))
    request = request._replace(n_components=min(request.n_components, max_rank))
    rank_tolerance = RANK_EPS * get_eps(block.prototype) * block.norm
    tall_block = block if block.shape[0] >= block.shape[1] else block.transposed()
    eigenpairs = _compute_eigenpairs(tall_block, request)
    vectors = _compute_vectors_by_deflation(tall_block, request, rank_tolerance, eigenpairs)
    if tall_block is block:
        return vectors, eigenpairs
    left_vectors, singular_values = _compute_left_vectors(tall_block, vectors)
    _read_finite_values(singular_values)
    return conj(left_vectors), eigenpairs


def compute_leading_subspace(
    block: Block, n_components: int, callback: Callback | None = None
) -> Array:
    """Return the `min(n_components, rank)` leading right singular vectors of a nonzero `block`.

    With static shapes there are always `n_components` columns, and those beyond the rank are zero.
    """
    if requires_static_shapes(block):
        return compute_leading_right_vectors(block.to_dense(), n_components)
    return _compute_right_vectors(block, _EigenRequest(n_components, callback))[0]


class TrailingEigenpairs(NamedTuple):
    """Approximate eigenpairs of X^T X whose eigenvalues closely follow the last requested one."""

    values: Array  # On the host
    vectors: Array


def compute_subspace_and_trailing_eigenpairs(
    block: Block, n_components: int, callback: Callback | None
) -> tuple[Array, TrailingEigenpairs | None]:
    """Return `compute_leading_subspace` of a real `block`, and the next eigenpairs of X^T X.

    The latter are None if `block` is small, or if the eigenvalues drop by half or more.
    """
    request = _EigenRequest(n_components, callback, n_oversamples=_MAX_TRAILING_EIGENPAIRS)
    subspace, eigenpairs = _compute_right_vectors(block, request)
    rank = subspace.shape[1]
    values = eigenpairs.values[rank : rank + _MAX_TRAILING_EIGENPAIRS]
    if (
        min(block.shape) < 2 * (rank + _MAX_TRAILING_EIGENPAIRS)
        or len(values) == 0
        or not values[0] > max(eigenpairs.values[rank - 1] / 2, get_eps(subspace) * block.norm**2)
    ):
        return subspace, None
    vectors = eigenpairs.vectors[:, rank : rank + len(values)]
    if block.shape[0] < block.shape[1]:
        vectors = block.rmatmat(vectors)
        vectors = vectors * reciprocal_or_zero(compute_column_norms(vectors))
    return subspace, TrailingEigenpairs(values, vectors)


@jit_compile_blocks
def _compute_svd_factors(
    stack: VStackBlock, right_vectors: Array
) -> tuple[Array, list[Array], Array]:
    scores, singular_values = _compute_left_vectors(stack, right_vectors)
    return conj(right_vectors) * singular_values, stack.split(scores), singular_values


def compute_loadings_and_scores(
    stack: VStackBlock, right_vectors: Array
) -> tuple[Array, list[Array]]:
    """Return `(loadings, scores)` such that `scores[k] @ loadings.T` approximates block k.

    `right_vectors` are leading right singular vectors of `stack`.
    """
    loadings, scores, singular_values = _compute_svd_factors(stack, right_vectors)
    if not requires_static_shapes(right_vectors):
        _read_finite_values(singular_values)
    return loadings, scores
