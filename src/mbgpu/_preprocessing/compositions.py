"""Validation of compositional blocks, removal of their rare parts, and replacement of zeros."""

import math
from typing import NamedTuple

import numpy as np

from mbgpu._backends.arrays import to_device
from mbgpu._blocks import Block
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.zeros import (
    ZeroReplacedBlock,
    ZeroStatistics,
    compute_replacement_proportions,
    compute_zero_statistics,
)
from mbgpu._types import Array
from mbgpu._validation.arguments import find_first_true
from mbgpu._validation.tables import Table


class ZeroReplacement(NamedTuple):
    """The rule for a composition's zeros, fitted to its training samples."""

    kept_indices: Array  # Of the parts that are used, or None for all
    proportions: Array  # Of a sample's total, to replace a zero: one by kept part, or a scalar


def _raise_negative_value_error(labeled: LabeledBlock) -> None:
    table, block = labeled
    for rows in block.get_row_chunks():
        chunk = block.to_dense(rows)
        if index := find_first_true(chunk < 0):
            raise ValueError(
                f"Negative values in data: sample {table.format_sample(rows.start + index[0])} of "
                f"block {table.name!r} has {float(chunk[index]):.6g} for part "
                f"{table.format_feature(index[1])}. A composition has none; say which blocks are "
                "compositions with the compositional option."
            )


def _check_no_empty_rows(table: Table, is_empty: Array, qualifier: str = "") -> None:
    if is_empty.any():
        raise ValueError(
            f"Sample {table.format_sample(int(is_empty.argmax()))} of block {table.name!r} is all "
            f"zero{qualifier}, so it has no composition. Drop it."
        )


def validate_composition(labeled: LabeledBlock, *, allow_empty: bool = False) -> ZeroStatistics:
    """Return the zero statistics. Raise for negative values, and by default for all-zero rows."""
    table, block = labeled
    if block.sparse and not allow_empty:  # Fails before the statistics, which densify chunks
        _check_no_empty_rows(table, block.count_by_row(lambda values: values != 0) == 0)
    statistics = compute_zero_statistics(block)
    if statistics.has_negative:
        _raise_negative_value_error(labeled)
    if not allow_empty:
        _check_no_empty_rows(table, statistics.is_empty)
    return statistics


def _select_prevalent_parts(
    labeled: LabeledBlock, min_prevalence: float, is_fold: bool
) -> tuple[Array, ZeroStatistics]:
    """Return the indices of the parts to keep (None for all), and their zero statistics."""
    statistics = validate_composition(labeled)
    min_samples = max(min_prevalence * labeled.block.shape[0] * (1 - 1e-12), 1)
    is_prevalent = statistics.positive_counts >= min_samples
    if is_prevalent.sum() < 2:
        raise ValueError(
            f"Block {labeled.table.name!r} has {is_prevalent.sum()} feature(s) that occur often "
            "enough, but a composition needs two parts. Lower min_prevalence, or do not treat "
            "it as one."
        )
    if is_prevalent.all():
        return None, statistics
    indices = np.flatnonzero(is_prevalent)
    if not statistics.positive_counts[~is_prevalent].any():  # The row totals are unchanged.
        column_fields = (field[indices] for field in statistics[3:])
        return indices, ZeroStatistics(*statistics[:3], *column_fields)
    statistics = compute_zero_statistics(labeled.take_columns(indices).block)
    if not is_fold:
        _check_no_empty_rows(labeled.table, statistics.is_empty, " in the parts that are kept")
    return indices, statistics


def replace_zeros(
    labeled: LabeledBlock,
    min_prevalence: float,
    replacement: ZeroReplacement | None,
    *,
    is_fold: bool = False,
) -> tuple[Block, ZeroReplacement, int]:
    """Return the kept parts with their zeros replaced, the rule used, and the number of zeros.

    The rule is fitted unless `replacement` is supplied. In that case, and if `is_fold`, a sample
    that consists only of dropped parts has all the kept ones replaced.
    """
    if replacement is None:
        indices, statistics = _select_prevalent_parts(labeled, min_prevalence, is_fold)
        replacement = ZeroReplacement(indices, compute_replacement_proportions(statistics))
    else:
        kept_parts = labeled.take_columns(replacement.kept_indices)
        statistics = validate_composition(kept_parts, allow_empty=True)
        if statistics.is_empty.any():
            validate_composition(labeled)
    block = labeled.take_columns(replacement.kept_indices).block
    if n_zeros := round(math.prod(block.shape) - statistics.positive_counts.sum()):
        proportions = np.broadcast_to(replacement.proportions, block.shape[1])
        block = ZeroReplacedBlock(block, statistics.totals, to_device(proportions, block.prototype))
    return block, replacement, n_zeros
