"""Alignment of tables by name: with each other, and with the fitted features."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbgpu._validation.names import (
    CASE_DIFFERENCE,
    are_names_in,
    check_near_matches,
    find_near_matches,
    format_names,
    infer_default_labels,
    is_case_sensitive,
    normalize_indexes,
)
from mbgpu._validation.tables import Table

_AXIS_KINDS = ("sample", "feature")


class Alignment(NamedTuple):
    labels: pd.Index | None
    positions: list[Any]  # For each table the indices to take, or None if it is aligned already
    dropped: list[Any]
    notes: tuple[str, ...] = ()


def _have_common_names(first: pd.Index | None, second: pd.Index | None) -> bool:
    return first is not None and second is not None and bool(are_names_in(first, second).any())


def _raise_disjoint_names_error(tables: Sequence[Table], axis: int) -> None:
    named_tables = [table for table in tables if table.get_labels(axis) is not None]
    hint = ""
    for first in named_tables:
        for second in tables:
            if second is not first and _have_common_names(
                first.get_labels(axis), second.get_labels(1 - axis)
            ):
                hint = f" Block {second.name!r} or {first.name!r} seems transposed."
    if not hint and _have_common_names(
        tables[0].get_labels(1 - axis), tables[1].get_labels(1 - axis)
    ):
        hint = (
            f" They do share {('column', 'row')[axis]} names: transpose them, or set shared to "
            f"{('columns', 'rows')[axis]!r}."
        )
    examples = "; ".join(
        f"{table.name!r} has {format_names(pd.Index(table.get_labels(axis)), 3)}"
        for table in named_tables
    )
    raise ValueError(
        f"The blocks have no {_AXIS_KINDS[axis]} names in common ({examples}).{hint} "
        "To pair them by position, pass arrays."
    )


def check_overlap(tables: Sequence[Table], is_present: Any) -> None:
    """Raise unless common samples connect all blocks. `is_present` is (blocks, samples).

    Two blocks are linked by all of the smaller one's samples, or by a tenth of them and at least 3.
    """
    common_counts = is_present.astype(float) @ is_present.T
    sample_counts = np.diag(common_counts)
    smaller_counts = np.minimum.outer(sample_counts, sample_counts)
    required_counts = np.minimum(smaller_counts, np.maximum(3, smaller_counts / 10))
    is_linked = (common_counts > 0) & (common_counts >= required_counts)
    n_blocks = len(is_linked)
    is_reachable = np.linalg.matrix_power(is_linked | np.eye(n_blocks, dtype=bool), n_blocks)[0]
    if is_reachable.all():
        return
    cut_counts = np.where(np.outer(is_reachable, ~is_reachable), common_counts, -1)
    i, j = divmod(int(cut_counts.argmax()), n_blocks)
    left = tables[i]
    right = tables[j]
    has_names = left.samples is not None and right.samples is not None
    if has_names and not _have_common_names(left.samples, right.samples):
        _raise_disjoint_names_error([left, right], 0)
    raise ValueError(
        f"Blocks {left.name!r} and {right.name!r} have values for {sample_counts[i]:,.0f} and "
        f"{sample_counts[j]:,.0f} samples, but only {common_counts[i, j]:,.0f} in common. That "
        "is too few to link them. Are the names spelled alike?"
    )


def _get_axis_indexes(tables: Sequence[Table], axis: int) -> list[pd.Index | None]:
    named_indexes = [index for table in tables if (index := table.get_labels(axis)) is not None]
    return [
        infer_default_labels(table.name, table.values.shape[axis], named_indexes)
        if table.has_default_index[axis]
        else table.get_labels(axis)
        for table in tables
    ]


def _check_sample_names(tables: Sequence[Table], keys: list[pd.Index]) -> None:
    """Raise for names that would match by accident: missing ones, or numbers from 0 and from 1."""
    # The name and length of each consecutively numbered table, by its first number
    numbered_tables = {}
    for table, names in zip(tables, keys, strict=True):
        if table.samples is not None and pd.isna(table.samples.to_numpy()).any():
            raise ValueError(f"Block {table.name!r} has a sample without a name. Give it one.")
        start = str(names[0]) if len(names) > 2 else ""
        if start in ("0", "1") and all(str(x) == str(i) for i, x in enumerate(names, int(start))):
            numbered_tables[start] = table.name, len(names)
    if len(numbered_tables) == 2 and numbered_tables["0"][1] <= numbered_tables["1"][1] + 1:
        raise ValueError(
            f"The samples of block {numbered_tables['0'][0]!r} are numbered from 0 and those of "
            f"{numbered_tables['1'][0]!r} from 1, so every pair may be off by one. Name them "
            "alike, or if the second only lacks sample 0, give it an empty row for that."
        )


def _check_unmatched_names(
    tables: Sequence[Table], names: Sequence[pd.Index], indices: Any, axis: int
) -> list[str]:
    """Raise if two tables seem to spell a name differently. `indices` is (tables, all names).

    Names that differ in letter case are returned as notes if they can be distinct: features, as the
    genes dl and Dl are, and samples if some table has such a pair itself.
    """
    notes = []
    for left, right in combinations(range(len(tables)), 2):
        matches = find_near_matches(
            names[left][indices[left, (indices[left] >= 0) & (indices[right] < 0)]],
            names[right][indices[right, (indices[right] >= 0) & (indices[left] < 0)]],
        )
        if not matches:
            continue
        sources = f"block {tables[left].name!r}", f"block {tables[right].name!r}"
        errors = matches
        if axis == 1 or any(map(is_case_sensitive, names)):
            errors = [match for match in matches if match.difference != CASE_DIFFERENCE]
        check_near_matches(errors, _AXIS_KINDS[axis], *sources)
        notes.append(f"Treated as different {_AXIS_KINDS[axis]}s: {matches[0].describe(*sources)}")
    return notes


def align_tables(
    tables: Sequence[Table], axis: int, *, outer: bool = False, allow_duplicates: bool = False
) -> Alignment:
    """Align `tables` by name along `axis`, in order of first appearance.

    With `outer`, names that some table lacks are kept, and have index -1 there. With
    `allow_duplicates`, samples that are already aligned may share a name, as features (gene
    symbols) always may.
    """
    kind = _AXIS_KINDS[axis]
    indexes = _get_axis_indexes(tables, axis)
    unlabeled_blocks = [
        table.name for table, index in zip(tables, indexes, strict=True) if index is None
    ]
    named_indexes = [index for index in indexes if index is not None]
    if not named_indexes:
        return Alignment(None, [None] * len(tables), [])
    keys = normalize_indexes(named_indexes, parse_numbers=bool(axis))
    is_aligned = all(table_keys.equals(keys[0]) for table_keys in keys)
    for table, index in zip(tables, indexes, strict=True):
        if (
            index is not None
            and not (is_aligned and (axis or allow_duplicates))
            and not index.is_unique
        ):
            duplicates = format_names(index[index.duplicated()].unique())
            raise ValueError(f"Block {table.name!r} has duplicate {kind} names: {duplicates}.")
    if is_aligned:
        notes = (
            f"Block {name!r} has no {kind} names, so it was paired by position."
            for name in unlabeled_blocks
        )
        return Alignment(named_indexes[0], [None] * len(tables), [], tuple(notes))
    if unlabeled_blocks:
        raise ValueError(
            f"Block {unlabeled_blocks[0]!r} has no {kind} names, and the other blocks' names "
            "differ. Label it too."
        )
    if axis == 0:
        _check_sample_names(tables, keys)
    all_keys = keys[0].append(keys[1:])
    is_first_occurrence = ~all_keys.duplicated()
    all_keys = all_keys[is_first_occurrence]
    all_names = named_indexes[0].append(named_indexes[1:])[is_first_occurrence]
    indices = np.array([table_keys.get_indexer(all_keys) for table_keys in keys])
    spelling_notes = _check_unmatched_names(tables, named_indexes, indices, axis)
    is_kept: Any = outer | (indices >= 0).all(axis=0)
    if not is_kept.any():
        _raise_disjoint_names_error(tables, axis)
    positions = [
        None if np.array_equal(order, np.arange(len(table_keys))) else order
        for order, table_keys in zip(indices[:, is_kept], keys, strict=True)
    ]
    # If all names come from the first block, the labels keep its index type.
    is_subset_of_first = not is_kept[len(named_indexes[0]) :].any()
    labels = named_indexes[0][is_kept[: len(named_indexes[0])]] if is_subset_of_first else all_names
    labels = (
        labels.set_names(named_indexes[0].names)
        if labels.nlevels == named_indexes[0].nlevels
        else labels
    )
    return Alignment(labels, positions, list(all_names[~is_kept]), tuple(spelling_notes))


def find_feature_indices(
    table: Table,
    fitted_names: pd.Index | None,
    n_features: int,
    estimator_name: str,
    required_indices: Any = None,
) -> Any:
    """Return the column of `table` for each of `fitted_names`, or None if they are in order.

    With `required_indices`, other features may be missing, and map to the first required one.
    """
    if fitted_names is None and table.features is not None and table.features.dtype.kind in "iu":
        fitted_names = infer_default_labels("The fitted block", n_features, [table.features])
    if fitted_names is None or table.features is None:
        if table.values.shape[1] != n_features:
            raise ValueError(
                f"Block {table.name!r} does not fit: X has {table.values.shape[1]} features, but "
                f"{estimator_name} is expecting {n_features} features as input."
            )
        return None
    expected_keys, input_keys = normalize_indexes(
        [fitted_names, table.features], parse_numbers=True
    )
    if input_keys.equals(expected_keys):
        return None
    required_indices = np.arange(n_features) if required_indices is None else required_indices
    if len(
        missing_names := fitted_names[required_indices][
            ~expected_keys[required_indices].isin(input_keys)
        ]
    ):
        matches = find_near_matches(missing_names, table.features[~input_keys.isin(expected_keys)])
        hint = f" {matches[0].describe('the model', 'the block')}" if matches else ""
        raise ValueError(
            f"Block {table.name!r} lacks features that were fitted: "
            f"{format_names(missing_names)}.{hint}"
        )
    used_indices = np.flatnonzero(input_keys.isin(expected_keys))
    if input_keys[used_indices].equals(expected_keys):
        return used_indices
    if not (expected_keys.is_unique and input_keys[used_indices].is_unique):
        raise ValueError(
            f"Block {table.name!r} has duplicate feature names; keep the fitted order."
        )
    indices = input_keys[used_indices].get_indexer(expected_keys)
    return used_indices[np.where(indices < 0, indices[required_indices[0]], indices)]
