"""A block split into observed and imputed entries, and its standardization without a copy.

The imputed entries are stored as `values`, an array whose layout depends on the class that
describes the missing entries. Elementwise arithmetic that maps zero to zero works on either layout.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import clip_below, compute_row_dots, reciprocal_or_zero
from mbgpu._types import Array

_BATCH_ROW_COUNT = 256
# If a row's missing entries hold more than this fraction of a sum, subtracting them is inaccurate.
_MAX_SUBTRACTED_FRACTION = 0.9


class MaskedEntries(NamedTuple):
    """Missing entries as a dense mask. `values` have the shape of the full matrix."""

    mask: Array  # 1 at the missing entries and 0 elsewhere, in the dtype of the values

    def select_values(self, matrix: Array) -> Array:
        """Return the values of `to_matrix` at the missing entries."""
        return self.mask * matrix

    def select_product(self, left: Array, right: Array) -> Array:
        """Return the values of `left @ right.T` at the missing entries."""
        return self.mask * (left @ right.mT)

    def broadcast_by_column(self, vector: Array) -> Array:
        """Return the values with `vector[j]` at each missing entry of column j."""
        return self.mask * vector

    def to_matrix(self, values: Array) -> Any:
        """Return `values` as a dense or sparse matrix that supports `@`."""
        return values

    def to_dense(self, values: Array) -> Array:
        return values

    def sum_columns(self, values: Array) -> Array:
        return get_namespace(values).sum(values, axis=0)

    def zero_missing(self, matrix: Array) -> Array:
        """Return `to_matrix` with zeros at the missing entries. The result must not be modified."""
        return (1 - self.mask) * matrix

    def multiply_observed_mask(self, matrix: Array) -> Array:
        """Return the product of the 0/1 mask of the observed entries with `to_matrix`."""
        return (1 - self.mask) @ matrix


class IndexedEntries:
    """A few missing entries of a NumPy matrix, as indices, with the methods of `MaskedEntries`.

    `values` are a vector of the missing entries in row-major order. `mask` is a dense boolean
    array, or a CSR array with sorted indices and no stored zeros.
    """

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        if scipy.sparse.issparse(mask):
            self.rows, self.columns = mask.nonzero()
        else:
            self.rows, self.columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
        self.indptr = np.searchsorted(self.rows, np.arange(mask.shape[0] + 1))

    def select_values(self, matrix: Array) -> Array:
        return matrix[self.rows, self.columns]

    def select_product(self, left: Array, right: Array) -> Array:
        return np.einsum("ij,ij->i", left.take(self.rows, 0), right.take(self.columns, 0))

    def broadcast_by_column(self, vector: Array) -> Array:
        return vector.take(self.columns)

    def to_matrix(self, values: Array) -> Any:
        return scipy.sparse.csr_array((values, self.columns, self.indptr), self.mask.shape)

    def to_dense(self, values: Array) -> Array:
        return self.to_matrix(values).toarray()

    def sum_columns(self, values: Array) -> Array:
        return np.bincount(self.columns, values, self.mask.shape[1]).astype(values.dtype)

    def zero_missing(self, matrix: Array) -> Array:
        if not self.rows.size:
            return matrix
        copy = matrix.copy()
        copy[self.rows, self.columns] = 0
        return copy

    def multiply_observed_mask(self, matrix: Array) -> Array:
        if not self.rows.size:
            return np.broadcast_to(matrix.sum(axis=0), (self.mask.shape[0], matrix.shape[1]))
        sums = matrix.sum(axis=0) - self.to_matrix(np.ones(len(self.rows), matrix.dtype)) @ matrix
        # Recompute the rows in which that difference suffers from cancellation.
        fractions = np.abs(matrix) * reciprocal_or_zero(np.abs(matrix).sum(axis=0))
        subtracted = np.bincount(
            self.rows, self.broadcast_by_column(fractions.max(axis=1)), len(sums)
        )
        inaccurate_rows = np.flatnonzero(subtracted > _MAX_SUBTRACTED_FRACTION)
        for batch in map(list, batched(inaccurate_rows, _BATCH_ROW_COUNT)):
            mask = self.mask[batch]
            sums[batch] = ~(mask.toarray() if scipy.sparse.issparse(mask) else mask) @ matrix
        return sums


type MissingEntries = MaskedEntries | IndexedEntries


def create_missing_entries(mask: Array, prototype: Array, n_vectors: int) -> MissingEntries:
    """Return the entries at `mask`, in the form that is cheaper for products with `n_vectors`."""
    if isinstance(mask, np.ndarray) and np.count_nonzero(mask) * max(n_vectors, 8) < mask.size:
        return IndexedEntries(mask)
    return MaskedEntries(get_namespace(prototype).astype(mask, prototype.dtype))


# The largest ratio of a column's standard deviation to that of its observed entries, if bounded
_MAX_STD_RATIO = 2


class CompositionState(NamedTuple):
    """What is needed to recompute a block of log-ratios after its missing entries change.

    A zero is replaced by a fixed proportion of its row's total, so it changes with that total.
    """

    factors: Array  # (parts,): the column factors that multiplied the log-ratios
    proportions: Array  # (samples, parts): of the row totals, at the initial imputation


class IncompleteBlock(NamedTuple):
    """A block with imputed values, and the column statistics of its observed entries."""

    imputed: Array  # The values of the missing entries, in the layout of `missing`
    observed: Array  # With zeros at those entries. A `LinearOperator` for a large sparse block.
    missing: MissingEntries
    observed_counts: Array  # (columns,): the number of observed entries
    means: Array  # (columns,): their mean
    sums_of_squares: Array  # (columns,): their sum of squares about that mean
    composition: CompositionState | None

    @property
    def is_implicit(self) -> bool:
        """Whether the observed entries are available only through products."""
        return isinstance(self.observed, LinearOperator)

    def multiply_observed(self, matrix: Array) -> Array:
        """Return `observed @ matrix`."""
        if self.is_implicit:
            return self.observed.matmat(matrix)
        return get_backend(matrix).multiply(self.observed, matrix)

    def multiply_observed_transposed(self, matrix: Array) -> Array:
        """Return `observed.T @ matrix`."""
        if self.is_implicit:
            return self.observed.rmatmat(matrix)
        return get_backend(matrix).multiply_transposed(self.observed, matrix)

    def sum_observed_squares(self, centers: Array) -> Array:
        """Return each column's sum of squares about `centers`, over its observed entries."""
        return self.sums_of_squares + self.observed_counts * (self.means - centers) ** 2

    def sum_all_squares(self, centers: Array) -> Array:
        """Return each column's sum of squares about `centers`, including its imputed entries."""
        deviations = self.imputed - self.missing.broadcast_by_column(centers)
        return self.sum_observed_squares(centers) + self.missing.sum_columns(deviations**2)


@jit_compile
def split_observed_entries(
    values: Array, missing: MissingEntries, composition: CompositionState | None
) -> IncompleteBlock:
    """Split the dense matrix `values`, which has imputed values at `missing`."""
    xp = get_namespace(values)
    observed = missing.zero_missing(values)
    missing_counts = missing.sum_columns(missing.broadcast_by_column(xp.ones_like(values[0, :])))
    observed_counts = values.shape[0] - missing_counts
    means = xp.sum(observed, axis=0) * reciprocal_or_zero(observed_counts)
    deviations = (values - means).mT
    imputed = missing.select_values(values)
    imputed_squares = missing.sum_columns((imputed - missing.broadcast_by_column(means)) ** 2)
    sums_of_squares = clip_below(compute_row_dots(deviations, deviations) - imputed_squares, 0.0)
    return IncompleteBlock(
        imputed, observed, missing, observed_counts, means, sums_of_squares, composition
    )


def update_imputed_values(block: IncompleteBlock, updates: Array) -> IncompleteBlock:
    """Add `updates` to the imputed values. In a composition that shifts their rows' log-ratios."""
    if block.composition is None:
        return block._replace(imputed=block.imputed + updates)
    xp = get_namespace(updates)
    missing = block.missing
    factors, proportions = block.composition
    log_changes = missing.to_dense(updates) * reciprocal_or_zero(factors)
    log_total_changes = xp.log(xp.sum(proportions * xp.exp(log_changes), axis=1, keepdims=True))
    log_changes = xp.where(proportions == 0, log_total_changes, log_changes)
    changes = (log_changes - xp.mean(log_changes, axis=1, keepdims=True)) * factors
    return split_observed_entries(
        block.observed + missing.to_dense(block.imputed) + changes, missing, None
    )


class StandardizedBlock(NamedTuple):
    """The matrix `(block - offsets) * factors`."""

    block: IncompleteBlock
    offsets: Array
    factors: Array
    imputed: Array  # The standardized values of the missing entries

    def multiply_observed(self, matrix: Array) -> Array:
        """Return the product with `to_matrix`, taking the missing entries as zero."""
        matrix = matrix * self.factors[:, None]
        offset_term = self.block.missing.multiply_observed_mask(matrix * self.offsets[:, None])
        return self.block.multiply_observed(matrix) - offset_term

    def multiply_imputed(self, matrix: Array) -> Array:
        """Return the product with `to_matrix`, taking the observed entries as zero."""
        return self.block.missing.to_matrix(self.imputed) @ matrix

    def rmatmat(self, matrix: Array) -> Array:
        xp = get_namespace(matrix)
        missing = self.block.missing
        # `offset_term` covers entire columns, so add the offsets back at the missing entries.
        uncentered = missing.to_matrix(
            self.imputed + missing.broadcast_by_column(self.offsets * self.factors)
        )
        offset_term = self.offsets[:, None] * xp.sum(matrix, axis=0)
        observed_term = self.block.multiply_observed_transposed(matrix) - offset_term
        return observed_term * self.factors[:, None] + (matrix.mT @ uncentered).mT

    def unscale_changes(self, changes: Array) -> Array:
        """Convert `changes` of the missing entries to the scale of `block`."""
        return changes * self.block.missing.broadcast_by_column(reciprocal_or_zero(self.factors))

    def compute_sum_of_squares(self) -> Array:
        xp = get_namespace(self.imputed)
        observed_squares = self.block.sum_observed_squares(self.offsets) * self.factors**2
        return xp.sum(observed_squares) + xp.sum(self.imputed**2)

    def to_dense(self) -> Array:
        missing = self.block.missing
        values = (self.block.observed - self.offsets) * self.factors
        return missing.zero_missing(values) + missing.to_dense(self.imputed)


def constrain_loadings(loadings: Array, block: IncompleteBlock, factors: Array) -> Array:
    """Make the `loadings` of `block * factors` sum to zero as log-ratios, if it is a composition.

    Loadings shared with blocks of other scales do not, and would make the imputed values diverge.
    """
    if block.composition is None:
        return loadings
    scales = (block.composition.factors * factors)[:, None]
    logratio_means = get_namespace(scales).mean(loadings * reciprocal_or_zero(scales), axis=0)
    return loadings - scales * logratio_means


def standardize_block(
    block: IncompleteBlock, steps: Sequence[str], initial_block: IncompleteBlock | None
) -> StandardizedBlock:
    """Apply those of "center", "scale" and "equalize" that are in `steps`.

    `initial_block`, if not None, is `block` at its initial imputation, and bounds the columns'
    standard deviations.
    """
    xp = get_namespace(block.imputed)
    missing = block.missing
    n_samples = block.observed.shape[0]

    def compute_bounded_squares(centers: Array, *, about_means: bool) -> Array:
        sums = block.sum_all_squares(centers)
        if initial_block is None:
            return sums
        initial_centers = initial_block.means if about_means else xp.zeros_like(sums)
        initial_sums = initial_block.sum_all_squares(initial_centers)
        inverse_counts = reciprocal_or_zero(initial_block.observed_counts)
        return xp.minimum(sums, _MAX_STD_RATIO**2 * initial_sums * n_samples * inverse_counts)

    means = (block.observed_counts * block.means + missing.sum_columns(block.imputed)) / n_samples
    offsets = means if "center" in steps else xp.zeros_like(means)
    factors = xp.ones_like(means)
    if "scale" in steps:
        sums = compute_bounded_squares(means, about_means=True)
        factors = max(n_samples - 1, 1) ** 0.5 * reciprocal_or_zero(xp.sqrt(sums))
    if "equalize" in steps:
        sums = compute_bounded_squares(offsets, about_means="center" in steps)
        factors = factors * reciprocal_or_zero(xp.sqrt(xp.sum(sums * factors**2)))
    imputed = (block.imputed - missing.broadcast_by_column(offsets)) * missing.broadcast_by_column(
        factors
    )
    return StandardizedBlock(block, offsets, factors, imputed)
