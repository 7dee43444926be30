"""Reduction of each PLS block to the coordinates in which the fit is cheapest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_namespace, requires_static_shapes
from mbgpu._backends.arrays import convert_like, zeros
from mbgpu._blocks import Block, DenseBlock
from mbgpu._linalg.centering import CenteredBlock
from mbgpu._linalg.operators import DenseOperator, LinearOperator
from mbgpu._linalg.orthogonalization import orthogonalize
from mbgpu._types import Array

# The score tolerance divided by the norm of the block's rounding errors. It can be small, because
# those errors are distributed over all entries and one score holds little of their norm.
_SCORE_TOLERANCE_FACTOR = 16


class ReducedPLSBlock(NamedTuple):
    """A centered block in orthonormal coordinates of its columns."""

    samples: Block  # (samples, coordinates): `samples @ w` are the scores.
    null_vector: Array  # (coordinates,): a unit vector that the weights are orthogonal to, or zeros
    score_tolerance: float  # Scores with a norm up to this are rounding errors.
    max_rank: int
    gram_factor: Array = None  # A small matrix with the Gram matrix of `samples`, if it saves time
    expand: Callable[[Array], Array] = lambda weights: weights  # From coordinates to features
    uncentered: Block | None = None  # `samples` equals `uncentered - means`.
    means: Array = None

    @property
    def operator(self) -> LinearOperator:
        """The cheapest implementation of products with `samples`."""
        if isinstance(self.samples, DenseBlock):
            return DenseOperator(self.samples.array)
        if isinstance(self.uncentered, DenseBlock):
            return DenseOperator(self.uncentered.array, self.means)
        return self.samples


def reduce_block(
    centered: CenteredBlock,
    *,
    logratio: bool,
    n_components: int,
    n_other_features: int,
    resampling: bool,
) -> ReducedPLSBlock:
    """Factor the block if that costs less than two passes over it per component.

    `n_other_features` is the number of columns of the other block of the PLS model.
    """
    block = centered.block
    prototype = block.prototype
    n_samples, n_features = block.shape
    tolerance = _SCORE_TOLERANCE_FACTOR * centered.noise_norm
    max_rank = min(n_samples - 1, n_features - logratio)
    null_vector = convert_like(np.full(n_features, logratio / n_features**0.5), prototype)
    if requires_static_shapes():  # The factorization of a rank-deficient block has no gradient.
        values = get_namespace(prototype).where(block.norm <= tolerance, 0.0, block.to_dense())
        return ReducedPLSBlock(DenseBlock(values), null_vector, tolerance, max_rank)
    unreduced = ReducedPLSBlock(
        block,
        null_vector,
        tolerance,
        max_rank,
        uncentered=centered.uncentered,
        means=centered.means,
    )
    if not block.norm > tolerance:
        return unreduced._replace(max_rank=0)
    # All costs are in floating-point operations per entry of the block.
    product_cost = 1.5 * n_components * block.estimate_product_cost(1)
    if n_features > n_samples:
        other_rank = min(n_other_features, n_samples)
        cross_product_cost = other_rank * (2 + n_components * (other_rank + 200) / n_samples)
        direct_cost = product_cost + cross_product_cost
        factorization_cost = n_samples * (1.5 + 8 * n_samples / n_features)
        if resampling or factorization_cost < direct_cost * (1 - n_samples / n_features):
            transposed = block.transposed()
            transposed.is_zero_sum = True
            row_space = orthogonalize(transposed, rank_tolerance=tolerance)
            n_coordinates = row_space.factor.shape[0]
            return ReducedPLSBlock(
                DenseBlock(row_space.factor.mT),
                zeros((n_coordinates,), prototype),
                tolerance,
                min(max_rank, n_coordinates),
                expand=row_space.expand,
            )
    if not resampling and n_features <= n_samples / 2:
        factorization_cost = 1.5 * n_features + 200 + 4 * n_features**2 / n_samples
        if factorization_cost < product_cost:
            return unreduced._replace(
                gram_factor=orthogonalize(block, rank_tolerance=tolerance).factor
            )
    return unreduced


def compute_cross_product(x: ReducedPLSBlock, y: ReducedPLSBlock) -> Array:
    """Return `x.samples.T @ y.samples`, for which only the wider block needs to be centered."""
    if x.samples.shape[1] < y.samples.shape[1]:
        return compute_cross_product(y, x).mT
    narrow_block = y.uncentered or y.samples
    operator = x.operator
    if isinstance(operator, DenseOperator) and isinstance(narrow_block, DenseBlock):
        return operator.rmatmat(narrow_block.array)
    return x.samples.compute_cross_product(narrow_block)
