"""Orthogonalization of a block without squaring its condition number, and least-norm solves."""

from typing import NamedTuple

import numpy as np

from mbgpu._backends import check_memory_requirement, eigh, qr, svd
from mbgpu._backends.arrays import (
    RANK_EPS,
    adjoint,
    compute_column_norms,
    compute_frobenius_norm,
    convert_like,
    eye,
    get_eps,
    get_real_diagonal,
    move_to_host_if_small,
    take,
    to_device,
    to_host,
    zeros,
)
from mbgpu._blocks.base import Block
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.views import ContrastBlock, create_product_block, has_zero_row_sums, rotate_block
from mbgpu._linalg.triangular import has_full_rank, invert_lower, try_cholesky
from mbgpu._types import Array, FactorizationError

_MAX_PASSES = 8


class OrthogonalFactorization(NamedTuple):
    """X = Q @ factor, where Q = basis @ coefficients has rank(X) orthonormal columns."""

    factor: Array
    basis: Block
    coefficients: Array

    def expand(self, coordinates: Array) -> Array:
        """Return `Q @ coordinates`."""
        combined = convert_like(self.coefficients, coordinates) @ coordinates
        return self.basis.matmat(convert_like(combined, self.coefficients))


def _truncate_rank(x: Array, tol: float) -> tuple[Array, Array]:
    """Return an orthonormal `left` and a `factor` of `x`, without singular values up to `tol`."""
    left, values, right_adjoint = svd(x)
    rank = int(np.sum(to_host(values) > tol))
    return left[:, :rank], values[:rank, None] * right_adjoint[:rank, :]


def orthogonalize(
    block: Block,
    gram: Array | None = None,
    *,
    rank_tolerance: float | None = None,
    max_error_growth: float | None = None,
    materialize: bool = False,
) -> OrthogonalFactorization:
    """Factorize `block` as Q @ factor, discarding singular values up to `rank_tolerance`.

    The Cholesky factor of the Gram matrix is used if the columns, scaled to unit norm, are well
    conditioned. Until they are, they are rotated by that matrix's eigenvectors (Stathopoulos and
    Wu's SVQB). Each pass is backward stable, and divides the condition number by 1 / sqrt(eps).

    `gram` is the Gram matrix of `block`, if it is already computed. `max_error_growth` is passed to
    `try_cholesky`. `materialize` stores the rotated block, which `expand` otherwise recomputes.
    """
    prototype = block.prototype
    n_rows, n_columns = block.shape
    if rank_tolerance is None:
        rank_tolerance = RANK_EPS * get_eps(prototype) * block.norm

    def build_result(factor: Array, basis: Block, coefficients: Array) -> OrthogonalFactorization:
        return OrthogonalFactorization(
            convert_like(factor, prototype), basis, convert_like(coefficients, prototype)
        )

    if n_rows <= n_columns:
        (factor,) = move_to_host_if_small(block.to_dense())
        identity = eye(n_rows, factor)
        left = identity
        if not has_full_rank(factor, rank_tolerance):
            left, factor = _truncate_rank(factor, rank_tolerance)
        return build_result(factor, DenseBlock(convert_like(identity, prototype)), left)

    (gram,) = move_to_host_if_small(block.compute_gram() if gram is None else gram)
    if not isinstance(block, ContrastBlock) and has_zero_row_sums(block, gram, rank_tolerance):
        contrasts = ContrastBlock(block)
        factor, basis, coefficients = orthogonalize(
            contrasts,
            contrasts.project_gram(gram),
            rank_tolerance=rank_tolerance,
            max_error_growth=max_error_growth,
            materialize=materialize,
        )
        return build_result(
            contrasts.expand_contrasts(convert_like(factor, gram).mT).mT, basis, coefficients
        )

    # Invariants: block = basis @ factor and basis = block @ inverse, where None is the identity.
    basis = block
    factor = None
    inverse = None
    for pass_index in range(_MAX_PASSES):
        if pass_index:
            gram = convert_like(basis.compute_gram(), gram)
        column_norms = to_host(get_real_diagonal(gram)) ** 0.5
        contributions = column_norms
        if factor is not None:
            contributions = column_norms * to_host(compute_column_norms(factor.mT))
        # If columns are exactly dependent, every pass adds rounding errors to the null space.
        rounding_error = 2.0 ** (pass_index - 4) * get_eps(prototype) * block.norm
        threshold = (
            max(rank_tolerance / 8, rounding_error) if pass_index else rank_tolerance / RANK_EPS
        )
        retained = np.flatnonzero(contributions > threshold)
        if retained.size == 0:
            return build_result(zeros((0, n_columns), prototype), basis, gram[:, :0])
        selection = None
        if retained.size < column_norms.size:
            selection = take(eye(column_norms.size, gram), retained)
            gram = take(take(gram, retained), retained, axis=0)
            factor = selection.mT if factor is None else take(factor, retained, axis=0)
        scales = to_device(column_norms[retained], gram)
        normalized_gram = gram / scales / scales[:, None]

        cholesky_factors = try_cholesky(normalized_gram, max_error_growth)
        if cholesky_factors is None:
            transform = eigh(normalized_gram)[1]
            inverse_transform = adjoint(transform)
        else:
            transform = adjoint(cholesky_factors[1])
            inverse_transform = adjoint(cholesky_factors[0])
        coefficients = transform / scales[:, None]
        if selection is not None:
            coefficients = selection @ coefficients
        factor_update = inverse_transform * scales
        factor = factor_update if factor is None else factor_update @ factor
        inverse = coefficients if inverse is None else inverse @ coefficients
        if cholesky_factors is not None:
            # The norm of `inverse` bounds the smallest singular value of `factor` from below.
            if float(compute_frobenius_norm(inverse)) * rank_tolerance < 1:
                return build_result(factor, basis, coefficients)
            left, factor = _truncate_rank(factor, rank_tolerance)
            return build_result(factor, basis, coefficients @ left)
        multiply_block = rotate_block if materialize else create_product_block
        basis = multiply_block(basis, convert_like(coefficients, prototype))
    raise FactorizationError(
        f"Orthogonalization of a block with shape {block.shape} did not converge in "
        f"{_MAX_PASSES} passes."
    )


def _solve_least_squares(matrix: Array, targets: Array) -> Array:
    """Return the minimum-norm least-squares solution, for a small `matrix` of full rank."""
    if matrix.shape[0] >= matrix.shape[1]:
        basis, upper = qr(matrix)
        return invert_lower(upper.mT).mT @ (basis.mT @ targets)
    basis, upper = qr(matrix.mT)
    return basis @ (invert_lower(upper.mT) @ targets)


def solve_least_norm_weights(block: Block, scores: Array, row_gram: Array | None = None) -> Array:
    """Return the minimum-norm weights with `block @ weights = scores`, for a real `block`.

    `row_gram` is `block @ block^T`, if that is already computed.
    """
    check_memory_requirement(
        4 * min(block.shape) ** 2, block.prototype, "use fewer samples or features"
    )
    if block.shape[0] < block.shape[1]:
        factorization = orthogonalize(block.transposed(), row_gram)
        return factorization.expand(_solve_least_squares(factorization.factor.mT, scores))
    factor, basis, coefficients = orthogonalize(block)
    return _solve_least_squares(factor, coefficients.mT @ basis.rmatmat(scores))
