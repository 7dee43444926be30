"""Zeros in compositions: statistics by sample and by part, and the values that replace them."""

from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import to_host
from mbgpu._blocks.base import ALL, Block, BlockView
from mbgpu._blocks.kernels import sum_columns
from mbgpu._blocks.logratio import compute_row_means
from mbgpu._blocks.runner import concatenate_chunks
from mbgpu._types import Array


class SampleMinima(NamedTuple):
    """Host arrays with one value for each sample of a composition."""

    min_proportions: Array  # The smallest positive proportion
    min_values: Array  # That part's value in the block
    tie_counts: Array  # The number of other parts with that value
    zero_counts: Array
    has_count_ratios: Array  # If it has zeros: whether its small parts have ratios of small counts


def _count_by_row(mask: Array, prototype: Array) -> Array:
    """Return the number of true entries in each row of `mask`, in the dtype of `prototype`."""
    values = get_namespace(prototype).astype(mask, prototype.dtype)
    return compute_row_means(values)[:, 0] * mask.shape[1]


def _compute_chunk_minima(chunk: Array) -> Array:
    """Return the fields of `SampleMinima` for the rows of `chunk`, stacked in its dtype."""
    xp = get_namespace(chunk)
    min_values = xp.min(chunk, axis=1)
    zero_counts = xp.zeros_like(min_values)
    has_count_ratios = zero_counts
    if not bool(xp.all(min_values > 0)):
        min_values = xp.min(xp.where(chunk > 0, chunk, xp.inf), axis=1)
        zero_counts = _count_by_row(chunk == 0, chunk)
        ratios = chunk / min_values[:, None]
        is_small = (ratios > 1) & (ratios < 20.01)
        multiples = xp.where(is_small, 60 * ratios, 0.0)  # Integers if the smallest count is 1 to 6
        max_deviations = xp.max(xp.abs(multiples - xp.round(multiples)), axis=1)
        are_integers = xp.any(is_small, axis=1) & (max_deviations < 0.01)
        has_count_ratios = xp.astype(are_integers, chunk.dtype)
    min_proportions = min_values / compute_row_means(chunk)[:, 0] / chunk.shape[1]
    tie_counts = _count_by_row(chunk == min_values[:, None], chunk) - 1
    return xp.stack([min_proportions, min_values, tie_counts, zero_counts, has_count_ratios])


def compute_sample_minima(block: Block) -> SampleMinima:
    """Return the minima of the composition `block`, from one pass over its rows."""
    tasks = (
        block.runner.submit_eager(_compute_chunk_minima, block.read(rows, ALL))
        for rows in block.get_row_chunks()
    )
    fields = np.hstack([to_host(chunk_fields) for chunk_fields in block.runner.gather(tasks)])
    min_proportions, min_values, tie_counts, zero_counts, has_count_ratios = fields
    return SampleMinima(
        min_proportions, min_values, tie_counts.round(), zero_counts.round(), has_count_ratios > 0
    )


# Martin-Fernandez, Barcelo-Vidal and Pawlowsky-Glahn (2003): 65% of the detection limit.
DETECTION_LIMIT_FRACTION = 0.65


class ZeroStatistics(NamedTuple):
    """A proportion is a part divided by its sample's total. Only `totals` is on the device."""

    totals: Array  # (rows,); 1 for a sample that is all zero
    is_empty: Array  # (rows,): whether the sample is all zero
    has_negative: bool  # Whether any proportion is negative
    positive_counts: Array  # (columns,): the number of samples in which the part is positive
    min_proportions: Array  # (columns,): the part's smallest positive proportion
    proportion_sums: Array  # (columns,): the sum of the part's proportions


def _compute_chunk_statistics(chunk: Array) -> tuple[Array, Array, Array]:
    """Return the row totals with 1 for 0, the row totals, and four stacked column statistics."""
    xp = get_namespace(chunk)
    totals = compute_row_means(chunk)[:, 0] * chunk.shape[1]
    divisors = xp.where(totals > 0, totals, 1.0)
    proportions = chunk / divisors[:, None]
    minima = xp.min(proportions, axis=0)
    positive_minima = minima
    positive_counts = xp.full_like(minima, chunk.shape[0])
    if not bool(xp.all(minima > 0)):
        is_positive = proportions > 0
        positive_minima = xp.min(xp.where(is_positive, proportions, xp.inf), axis=0)
        positive_counts = sum_columns(xp.astype(is_positive, chunk.dtype))
    statistics = xp.stack([minima, positive_counts, positive_minima, sum_columns(proportions)])
    return divisors, totals, statistics


def compute_zero_statistics(block: Block) -> ZeroStatistics:
    """Return the statistics of the composition `block`, from one pass over its rows."""
    n_samples, n_parts = block.shape
    divisor_chunks = []
    is_empty_chunks = []
    has_negative = False
    positive_counts = np.zeros(n_parts)
    min_proportions = np.full(n_parts, np.inf)
    proportion_sums = np.zeros(n_parts)
    tasks = (
        block.runner.submit_eager(_compute_chunk_statistics, block.read(rows, ALL))
        for rows in block.get_row_chunks()
    )
    for divisors, totals, column_statistics in block.runner.gather(tasks):
        divisor_chunks.append(divisors)
        is_empty_chunks.append(to_host(totals) == 0)
        minima, counts, positive_minima, sums = to_host(column_statistics)
        has_negative = has_negative or bool(minima.min() < 0)
        positive_counts = positive_counts + counts
        min_proportions = np.minimum(min_proportions, positive_minima)
        proportion_sums = proportion_sums + sums
    return ZeroStatistics(
        concatenate_chunks(divisor_chunks, n_samples),
        np.concatenate(is_empty_chunks),
        has_negative,
        positive_counts,
        min_proportions,
        proportion_sums,
    )


def compute_replacement_proportions(statistics: ZeroStatistics) -> Array:
    """Return, for each part, the proportion that replaces its zeros. No part may be all zero.

    A few zeros are undetected values, and are placed just below the part's smallest proportion: a
    lower value would make the part a marker. The same holds for a part censored at a limit.

    But a part may be absent from many samples and nearly constant in the others, which a value near
    its minimum would hide. Let a part's log range be log(mean / minimum) of its positive
    proportions. Once it is zero in half the samples, its zeros are placed at least the block's
    typical log range below its mean. That distance grows to twice the typical one if the part's log
    range is too short to be the upper half of a typical part.

    No value is lower than the one that the block's detection limit gives.
    """
    means = statistics.proportion_sums / statistics.positive_counts
    zero_fractions = 1 - statistics.positive_counts / len(statistics.is_empty)
    log_ranges = np.log(means) - np.log(statistics.min_proportions)
    typical_range = np.average(log_ranges, weights=statistics.positive_counts)
    distances = np.maximum(typical_range, 2 * typical_range - 3 * log_ranges)
    absent_values = means * np.exp(-distances * np.minimum(2 * zero_fractions, 1))
    undetected_values = DETECTION_LIMIT_FRACTION * statistics.min_proportions
    return np.clip(absent_values, undetected_values.min(), undetected_values)


def _replace_zeros(chunk: Array, totals: Array, proportions: Array) -> Array:
    return get_namespace(chunk).where(chunk == 0, totals[:, None] * proportions, chunk)


class ZeroReplacedBlock(BlockView):
    """`block` with `totals[i] * proportions[j]` for a zero at (i, j). Other entries stay."""

    def __init__(self, block: Block, totals: Array, proportions: Array) -> None:
        super().__init__(block)
        self.totals = totals
        self.proportions = proportions

    def read(self, rows: slice, columns: slice) -> Any:
        chunk = self.block.read(rows, columns)
        return self.runner.submit(
            _replace_zeros, chunk, self.totals[rows], self.proportions[columns]
        )
