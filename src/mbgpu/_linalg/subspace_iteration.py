"""Approximate dominant subspaces of several blocks, and estimates of their residuals.

A fixed number of passes is enough, since the low-variance directions need not be accurate.
"""

from collections.abc import Sequence

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import adjoint, compute_row_dots, generate_gaussian_matrix, to_host
from mbgpu._blocks import Block
from mbgpu._types import Array

_N_PASSES = 6
_N_RESIDUAL_VECTORS = 4  # Per block, to estimate the largest eigenvalue of its residual


@jit_compile
def _update_subspace(
    vectors: Array, products: Array, excluded_subspace: Array | None
) -> tuple[Array, Array]:
    """Return the next iterate of orthogonal iteration, and the largest Rayleigh quotient before."""
    xp = get_namespace(vectors)
    quotients = compute_row_dots(vectors.mT, products.mT)
    products = products - xp.min(quotients) / 2 * vectors  # Centres the trailing eigenvalues at 0.
    if excluded_subspace is not None:
        products = products - excluded_subspace @ (adjoint(excluded_subspace) @ products)
    return xp.linalg.qr(products)[0], xp.max(quotients)


def _run_subspace_iteration(
    block: Block, n_vectors: int, excluded_subspace: Array | None = None
) -> tuple[Array, Array]:
    """Estimate the leading eigenvectors of X^H X, and its largest eigenvalue, for X = `block`."""
    shape = (block.shape[1], min(n_vectors, block.shape[0]))
    vectors = generate_gaussian_matrix(shape, block.prototype)
    vectors, max_eigenvalue = _update_subspace(0 * vectors, vectors, excluded_subspace)
    for _ in range(_N_PASSES):
        products = block.apply_normal_operator(vectors)[1]
        vectors, max_eigenvalue = _update_subspace(vectors, products, excluded_subspace)
    return vectors, max_eigenvalue


def estimate_dominant_subspace(blocks: Sequence[Block], n_vectors: int) -> Array:
    """Return an orthonormal basis that approximates each block's leading right singular vectors.

    It has up to `n_vectors` columns per block.
    """
    xp = get_namespace(blocks[0].prototype)
    bases = [_run_subspace_iteration(block, n_vectors)[0] for block in blocks]
    return xp.linalg.qr(xp.concat(bases, axis=1))[0]


def estimate_residual_eigenvalues(blocks: Sequence[Block], subspace: Array) -> Array:
    """Return each block's largest squared singular value orthogonal to `subspace`, on the host.

    The estimates are slightly too low.
    """
    eigenvalues = [
        _run_subspace_iteration(block, _N_RESIDUAL_VECTORS, subspace)[1] for block in blocks
    ]
    return to_host(get_namespace(subspace).stack(eigenvalues))


def compute_residual_grams(blocks: Sequence[Block], subspace: Array, vectors: Array) -> Array:
    """Return the inner products between the blocks' X^H X v, after projecting out `subspace`.

    v is each column of `vectors`. The result is (n_vectors, n_blocks, n_blocks), on the host.
    """
    xp = get_namespace(subspace)
    products = xp.stack([block.apply_normal_operator(vectors)[1] for block in blocks])
    residuals = xp.permute_dims(products - subspace @ (adjoint(subspace) @ products), (2, 0, 1))
    return to_host(residuals @ adjoint(residuals)).real
