"""Alignment of blocks by sample or feature name, and of per-sample arguments with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mbgpu._backends import to_numpy
from mbgpu._blocks.validation import check_same_length
from mbgpu._preprocessing.inputs import LabeledBlock, report_dropped
from mbgpu._preprocessing.preprocessor import PreprocessingConfig
from mbgpu._types import Array, DataWarning, warn
from mbgpu._validation.arguments import is_labeled
from mbgpu._validation.matching import align_tables, check_overlap
from mbgpu._validation.names import (
    encode_labels,
    find_name_indices,
    format_names,
    infer_default_labels,
    is_default_index,
)
from mbgpu._validation.tables import as_pandas


def insert_nan_rows(values: Array, has_data: Array) -> Array:
    """Expand `values`, which has a row for each sample in the mask `has_data`, to all samples."""
    if has_data.all():
        return values
    values = to_numpy(values)
    expanded = np.full((len(has_data), values.shape[1]), np.nan, values.dtype)
    expanded[has_data] = values
    return expanded


def group_by_pattern(mask: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each distinct column of the boolean matrix `mask`, and the indices of its copies."""
    codes = np.zeros(mask.shape[1], int)
    for row in mask:
        codes = pd.factorize(2 * codes + row)[0]
    for indices in pd.Series(codes).groupby(codes).indices.values():
        yield mask[:, indices[0]], indices


@dataclass(frozen=True, eq=False)
class AlignedDataset:
    """Blocks whose samples, or for shared columns whose features, are matched by name.

    The lists have one item for each block. With shared rows, all blocks index one set of samples,
    and a row that is all NaN counts as absent. With shared columns, each block has its own set;
    the members that describe one set then apply to the results of `split_by_sample_set`.
    """

    blocks: list[LabeledBlock]  # With their rows in input order
    sample_labels: list[pd.Index | None]
    row_indices: list[Array]  # (samples,): each sample's row in the block, or -1 if absent
    missing_counts: list[Array]  # (samples,): the number of NaN entries in that row
    configs: Sequence[PreprocessingConfig] = ()  # Empty for new samples
    shares_rows: bool = True
    is_inner_join: bool = False  # Samples that are incomplete in any block were dropped.
    dropped: Sequence[Any] = ()  # Names of the samples, or features, that alignment dropped
    notes: Sequence[str] = ()  # How the blocks were aligned
    y: Array | None = None  # On the host, for the samples that have data
    groups: Array | None = None  # (samples,): integer codes; 0 for a sample without data
    is_resample: bool = False  # Repeated samples invalidate significance tests.

    @property
    def block_names(self) -> list[Any]:
        return [labeled.table.name for labeled in self.blocks]

    @property
    def feature_counts(self) -> list[int]:
        return [labeled.block.shape[1] for labeled in self.blocks]

    @property
    def prototype(self) -> Array:
        return self.blocks[0].block.prototype

    @property
    def has_missing(self) -> list[bool]:
        """Whether each block has NaN entries in the samples that are present in it."""
        return [bool(counts.any()) for counts in self.missing_counts]

    @cached_property
    def observed_blocks(self) -> list[LabeledBlock]:
        """Each block's present samples, in aligned order."""
        return [self.take_samples(index) for index in range(len(self.blocks))]

    @cached_property
    def observed_presence(self) -> Array | None:
        """`is_present` of the samples that have data, or None if no shared row is absent."""
        if not self.shares_rows:
            return None
        is_present = self.is_present[:, self.has_data]
        return None if is_present.all() else is_present

    @property
    def observed_groups(self) -> Array | None:
        """`groups` of the samples that have data."""
        return None if self.groups is None else self.groups[self.has_data]

    def take_samples(self, block_index: int, samples: Array = slice(None)) -> LabeledBlock:
        """Return a block's rows for those of `samples` that are present in it."""
        labeled = self.blocks[block_index]
        rows = self.row_indices[block_index][samples]
        rows = rows[rows >= 0]
        is_identity = np.array_equal(rows, np.arange(labeled.block.shape[0]))
        return labeled if is_identity else labeled.take_rows(rows)

    def split_by_sample_set(self) -> list["AlignedDataset"]:
        """Return this dataset for shared rows, and one for each block for shared columns."""
        if self.shares_rows:
            return [self]
        fields = self.blocks, self.sample_labels, self.row_indices, self.missing_counts
        return [
            AlignedDataset([block], [labels], [rows], [counts])
            for block, labels, rows, counts in zip(*fields, strict=True)
        ]

    @property
    def labels(self) -> pd.Index | None:
        return self.sample_labels[0]

    @property
    def n_samples(self) -> int:
        return len(self.row_indices[0])

    @cached_property
    def is_present(self) -> Array:
        """A (blocks, samples) mask."""
        return np.stack(self.row_indices) >= 0

    @cached_property
    def has_data(self) -> Array:
        """A mask of the samples that are present in any block."""
        return self.is_present.any(axis=0)

    @property
    def n_input_samples(self) -> int:
        """The length of a per-sample argument that has no names."""
        return self.blocks[0].block.shape[0] if self.is_inner_join else self.n_samples

    @property
    def input_indices(self) -> Array:
        """Each sample's index in a per-sample argument that has no names."""
        return self.row_indices[0] if self.is_inner_join else np.arange(self.n_samples)

    @property
    def output_labels(self) -> pd.Index | None:
        """`labels` or, if unnamed samples were dropped, the input indices of the others."""
        if self.labels is None and self.n_samples < self.n_input_samples:
            return pd.Index(self.input_indices)
        return self.labels

    def _find_value_indices(self, index: pd.Index, argument_name: str) -> Array | None:
        """Return each sample's position in `index`, or None to match by position."""
        labels = self.labels
        is_numbered = self.is_inner_join and self.blocks[0].table.has_default_index[0]
        if labels is None and is_numbered and not is_default_index(index):
            labels = infer_default_labels(self.block_names[0], self.n_input_samples, [index])
            labels = None if labels is None else labels[self.input_indices]
        if labels is None:
            return None
        if is_default_index(index):
            index = infer_default_labels(argument_name, len(index), [labels])
        return None if index is None else find_name_indices(labels, index, argument_name)

    def align_values(self, values: Any, argument_name: str) -> Array:
        """Return a value or row for each sample that has data: by name, where both have names."""
        indices = None
        if is_labeled(values):
            values = as_pandas(values)
            indices = self._find_value_indices(values.index, argument_name)
        if indices is not None:
            values = to_numpy(values.reset_index(drop=True).reindex(indices))
        elif (values := to_numpy(values)).ndim == 0:
            raise TypeError(
                f"{argument_name} must have one value for each sample, got {values.item()!r}."
            )
        elif len(values) != self.n_input_samples:
            raise ValueError(
                f"{argument_name} has {len(values)} values for {self.n_input_samples} samples."
            )
        else:
            values = values[self.input_indices]
        is_text = values.dtype.kind in "OU"
        is_missing = encode_labels(values.ravel()) < 0 if is_text else pd.isna(values)
        is_missing = is_missing.reshape(self.n_samples, -1).any(axis=1) & self.has_data
        if is_missing.any():
            raise ValueError(
                f"{argument_name} has no value for {self._format_samples(is_missing)}."
            )
        return values[self.has_data]

    def attach_arguments(self, y: Any, groups: Any) -> "AlignedDataset":
        """Return a copy with `y` and `groups`, either of which may be None, aligned."""
        if y is not None:
            y = self.align_values(y, "y")
        codes = None
        if groups is not None:
            codes = np.zeros(self.n_samples, int)
            codes[self.has_data] = encode_labels(self.align_values(groups, "groups"))
        return replace(self, y=y, groups=codes)

    def _format_samples(self, mask: Array) -> str:
        if self.labels is None:
            return f"rows {format_names(pd.Index(self.input_indices[mask]))}, counting from 0"
        return format_names(self.labels[mask])

    def report_empty_samples(self) -> list[str]:
        """Warn of the samples that have no data, and return the warning as a note."""
        is_empty = ~self.has_data
        if not is_empty.any():
            return []
        note = (
            f"No values, and so no scores, for {is_empty.sum():,} sample(s): "
            f"{self._format_samples(is_empty)}."
        )
        warn(note, DataWarning)
        return [note]

    def report_missing_data(self) -> list[str]:
        """Return notes on absent samples and missing entries, and warn of empty samples."""
        notes = []
        for subset in self.split_by_sample_set():
            for index, name in enumerate(subset.block_names):
                is_absent = subset.has_data & ~subset.is_present[index]
                if is_absent.any():
                    notes.append(
                        f"Block {name!r} lacks {is_absent.sum():,} sample(s), which are scored "
                        f"from the other blocks: {subset._format_samples(is_absent)}."
                    )
                if n_missing := subset.missing_counts[index].sum():
                    notes.append(f"Imputed {n_missing:,} missing cell(s) in block {name!r}.")
            notes += subset.report_empty_samples()
        return notes

    def check_group_count(self) -> None:
        if self.groups is not None and self.groups.max() < 1:
            raise ValueError("groups names only one group; there must be two or more.")

    def check_overlap(self) -> None:
        """Raise if a block has no values, or has too few samples in common with the others."""
        for name, rows in zip(self.block_names, self.row_indices, strict=True):
            if (rows < 0).all():
                raise ValueError(f"Block {name!r} has no values, only NaN. Leave it out.")
        if self.shares_rows and not self.is_present.all():
            check_overlap([labeled.table for labeled in self.blocks], self.is_present)


def _check_lengths(blocks: Sequence[LabeledBlock], axis: int) -> None:
    check_same_length({f"block {table.name!r}": block.shape for table, block in blocks}, axis)


def _describe_feature_masks(blocks: Sequence[LabeledBlock]) -> list[str]:
    return [
        f"Used the {len(table.chosen):,} of {table.values.shape[1]:,} features of block "
        f"{table.name!r} that its var marks; mask_var=None uses all."
        for table, _ in blocks
        if table.chosen is not None
    ]


def _index_present_rows(
    blocks: Sequence[LabeledBlock], positions: Sequence[Array | None]
) -> tuple[list[Array], list[Array]]:
    """Return `row_indices` and `missing_counts`, given the `positions` of an `Alignment`."""
    row_indices = []
    missing_counts = []
    for labeled, rows in zip(blocks, positions, strict=True):
        counts = labeled.count_missing_by_row()
        rows = np.arange(len(counts)) if rows is None else rows
        counts = counts[rows]
        row_indices.append(np.where(counts < labeled.block.shape[1], rows, -1))
        missing_counts.append(np.where(row_indices[-1] < 0, 0, counts))
    return row_indices, missing_counts


def join_all_samples(blocks: list[LabeledBlock]) -> AlignedDataset:
    """Align blocks with shared rows by an outer join: a sample may lack blocks and entries."""
    tables = [labeled.table for labeled in blocks]
    labels, positions, _, notes = align_tables(tables, axis=0, outer=True)
    if all(rows is None for rows in positions):
        _check_lengths(blocks, 0)
    elif len(pd.Index(labels)) == sum(block.shape[0] for _, block in blocks):  # No name is shared.
        check_overlap(tables, np.stack(positions) >= 0)
    return AlignedDataset(
        blocks,
        [labels] * len(blocks),
        *_index_present_rows(blocks, positions),
        notes=[*_describe_feature_masks(blocks), *notes],
    )


def join_complete_samples(blocks: list[LabeledBlock]) -> AlignedDataset:
    """Align two blocks by an inner join, and drop the samples that have missing entries."""
    alignment = align_tables([labeled.table for labeled in blocks], axis=0)
    matched = list(map(LabeledBlock.take_rows, blocks, alignment.positions))
    _check_lengths(matched, 0)
    all_rows = np.arange(matched[0].block.shape[0])
    row_indices = [all_rows if rows is None else rows for rows in alignment.positions]
    notes = report_dropped(alignment.dropped, "sample", "not in both blocks")
    notes += [*_describe_feature_masks(blocks), *alignment.notes]
    is_complete = ~np.any([labeled.count_missing_by_row() for labeled in matched], axis=0)
    if not is_complete.any():
        raise ValueError("Every sample has missing values (NaN). Drop the incomplete features.")
    labels = alignment.labels
    incomplete_names = []
    if not is_complete.all():
        incomplete_names = list((pd.Index(all_rows) if labels is None else labels)[~is_complete])
        notes += report_dropped(incomplete_names, "sample", "with missing values")
        labels = None if labels is None else labels[is_complete]
    return AlignedDataset(
        blocks,
        [labels] * len(blocks),
        [rows[is_complete] for rows in row_indices],
        [np.zeros(is_complete.sum(), int)] * len(blocks),
        is_inner_join=True,
        dropped=[*alignment.dropped, *incomplete_names],
        notes=notes,
    )


def index_separate_samples(blocks: list[LabeledBlock]) -> AlignedDataset:
    """Index blocks whose features are already aligned, and which each have their own samples."""
    labels = [
        align_tables([table], axis=0, outer=True, allow_duplicates=True).labels
        for table, _ in blocks
    ]
    return AlignedDataset(
        blocks, labels, *_index_present_rows(blocks, [None] * len(blocks)), shares_rows=False
    )


def join_features(blocks: list[LabeledBlock]) -> AlignedDataset:
    """Align blocks with shared columns by an inner join of their features."""
    alignment = align_tables([labeled.table for labeled in blocks], axis=1)
    matched = list(map(LabeledBlock.take_columns, blocks, alignment.positions))
    _check_lengths(matched, 1)
    notes = [
        *_describe_feature_masks(blocks),
        *alignment.notes,
        *report_dropped(alignment.dropped, "feature", "not in every block"),
    ]
    matched = [
        LabeledBlock(table._replace(features=alignment.labels), block) for table, block in matched
    ]
    return replace(index_separate_samples(matched), dropped=alignment.dropped, notes=notes)


def build_resample(
    blocks: list[LabeledBlock], configs: list[PreprocessingConfig], is_present: Array | None
) -> AlignedDataset:
    """Return a dataset of resampled `blocks`, which hold their present samples and no NaN.

    `is_present` is (blocks, samples) for shared rows, and None for shared columns.
    """
    if is_present is None:
        row_indices = [np.arange(block.shape[0]) for _, block in blocks]
    else:
        row_indices = list(np.where(is_present, np.cumsum(is_present, axis=1) - 1, -1))
    return AlignedDataset(
        blocks,
        [None] * len(blocks),
        row_indices,
        [np.zeros(len(rows), int) for rows in row_indices],
        configs,
        shares_rows=is_present is not None,
        is_resample=True,
    )
