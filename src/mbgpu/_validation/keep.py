"""The `keep` option of the sparse models: the number of features by block and component."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mbgpu._types import Array
from mbgpu._validation.arguments import check_count
from mbgpu._validation.names import format_names


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0


def resolve_block_mapping(
    parameter_name: str, mapping: Mapping[Any, Any], block_names: Sequence[Any]
) -> list[Any]:
    """Return each block's value in `mapping`, or None. The keys are block names or indices."""
    values = [None] * len(block_names)
    for key, value in mapping.items():
        if key not in block_names and key not in range(len(block_names)):
            raise ValueError(
                f"{parameter_name} contains the unknown block name {key!r}; expected one of "
                f"{format_names(list(block_names))}."
            )
        values[block_names.index(key) if key in block_names else key] = value
    return values


def validate_keep(
    keep: Any, block_names: Sequence[Any], feature_counts: Sequence[int], n_components: int
) -> Array:
    """Return `keep` as a (blocks, components) integer array, clipped to `feature_counts`.

    `keep` is one integer, or a dict or list with an entry for each block. An entry is an integer
    or a list by component. None, and a block that a dict omits, keep all features. For a single
    block, `keep` may be the list by component itself.
    """
    n_blocks = len(block_names)
    if isinstance(keep, Mapping):
        entries = resolve_block_mapping("keep", keep, block_names)
    elif not is_sequence(keep) or (n_blocks == 1 and len(keep) != 1):
        entries = [keep] * n_blocks
    elif len(entries := list(keep)) != n_blocks:
        raise ValueError(
            f"keep has {len(entries)} entries for {n_blocks} blocks. For each block, pass an "
            "integer or a list with one integer per component."
        )
    nonzero_counts = np.empty((n_blocks, n_components), int)
    for row, name, n_features, entry in zip(
        nonzero_counts, block_names, feature_counts, entries, strict=True
    ):
        counts = list(entry) if is_sequence(entry) else [entry] * n_components
        if len(counts) != n_components:
            raise ValueError(
                f"keep has {len(counts)} numbers for block {name!r}, but there are {n_components} "
                "components."
            )
        row[:] = [
            n_features if count is None else min(check_count("keep", count), n_features)
            for count in counts
        ]
    return nonzero_counts
