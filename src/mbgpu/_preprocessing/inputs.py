"""Conversion of an estimator's input to tables, and of tables to blocks on the compute device."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from sklearn.utils import check_array

from mbgpu._backends import get_namespace, is_array, to_numpy
from mbgpu._backends.execution import as_numpy_views, get_compute_device_spec
from mbgpu._backends.registry import is_sparse, resolve_device_spec
from mbgpu._blocks import Block, validate_blocks
from mbgpu._blocks.validation import DeviceSource, get_prototype, move_to_device
from mbgpu._types import Array, DataWarning, warn
from mbgpu._validation.arguments import is_labeled
from mbgpu._validation.matching import find_feature_indices
from mbgpu._validation.names import format_names
from mbgpu._validation.tables import (
    Table,
    check_layer,
    get_axis_names,
    load_annotations,
    read_table,
)

HIGHLY_VARIABLE = "highly_variable"


def _get_block_option(block_name: Any, option: Any) -> Any:
    if not isinstance(option, Mapping):
        return option
    if block_name not in option:
        raise ValueError(
            f"{option} has no entry for block {block_name!r}. Set it to None to use all of "
            "AnnData.X."
        )
    return option[block_name]


def _get_layer(block_name: Any, adata: Any, layer: str | None) -> Any:
    if layer is None:
        if (values := adata.X) is None:
            raise ValueError(
                f"Block {block_name!r} has no matrix X. Name one of its layers with layer=."
            )
        return values
    check_layer(block_name, adata.layers, layer, "For a choice by block, give layer a dict.")
    return adata.layers[layer]


def _apply_feature_mask(table: Table, var: pd.DataFrame, mask_var: Any) -> Table:
    """Select features by `mask_var`, which is a boolean column of `var` or its name."""
    if isinstance(mask_var, str) and mask_var not in var and mask_var != HIGHLY_VARIABLE:
        raise ValueError(
            f"Block {table.name!r} has no column {mask_var!r} in its var. For a choice by block, "
            "give mask_var a dict."
        )
    mask = var.get(mask_var) if isinstance(mask_var, str) else mask_var
    if mask is None:
        return table
    mask = mask.reindex(var.index) if isinstance(mask, pd.Series) else pd.Series(mask)
    if len(mask) != len(var) or infer_dtype(mask) != "boolean" or not mask.any():
        raise ValueError(
            f"{mask.name or 'mask_var'} must be True for some of the {len(var):,} features of "
            f"block {table.name!r}, and False for the rest. With mask_var=None, all are used."
        )
    indices = np.flatnonzero(mask.to_numpy(bool, na_value=False))
    if len(indices) == len(var):
        return table
    return table._replace(features=var.index[indices], chosen=indices)


def _split_mask_by_modality(mdata: Any, mask_var: Any) -> Any:
    """Return `mask_var` by modality, from `mdata.var` for those that lack such a column."""
    if not (isinstance(mask_var, str) and mask_var in mdata.var):
        return mask_var
    return {
        name: mask_var
        if mask_var in modality.var
        else mdata.var[mask_var][np.ravel(mdata.varmap[name]) > 0]
        for name, modality in mdata.mod.items()
    }


def as_table(
    name: Any, block: Any, *, vector_allowed: bool = False, layer: Any = None, mask_var: Any = None
) -> Table:
    """Return the values and labels of one input block.

    `layer` and `mask_var` apply to an AnnData. Each is a name, or a dict of names by block.
    """
    if isinstance(block, Table):
        return block
    if hasattr(block, "obs_names") and hasattr(block, "layers"):
        values = _get_layer(name, block, _get_block_option(name, layer))
        var = load_annotations(block.var)
        table = Table(name, values, get_axis_names(block, "obs"), var.index)
        table = _apply_feature_mask(table, var, _get_block_option(name, mask_var))
    else:
        table = read_table(name, block)
    values = table.values
    is_on_host = not is_array(values) or isinstance(values, np.ndarray)
    if is_on_host and get_prototype(values) is None and not isinstance(values, np.memmap):
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        values = check_array(
            values, ensure_all_finite=False, ensure_2d=not vector_allowed, input_name=str(name)
        )
    if vector_allowed and len(values.shape) == 1:
        values = values[:, None]
    return table._replace(values=values)


def _slice_table(table: Table, name: Any, values: Any, columns: slice) -> Table:
    feature_range = columns
    selected_indices = None
    if table.chosen is not None:
        feature_range = slice(*np.searchsorted(table.chosen, [columns.start, columns.stop]))
        selected_indices = table.chosen[feature_range] - columns.start
        if not selected_indices.size:
            raise ValueError(f"mask_var leaves block {name!r} no features; set it to None.")
    features = None if table.features is None else table.features[feature_range]
    return Table(name, values[:, columns], table.samples, features, chosen=selected_indices)


def split_table(table: Table, block_sizes: Sequence[int] | Mapping[Any, int]) -> list[Table]:
    """Split the columns of `table` into blocks. One size may be -1, for the remaining columns."""
    names = list(block_sizes if isinstance(block_sizes, Mapping) else range(len(block_sizes)))
    sizes = np.array([block_sizes[name] for name in names])
    n_columns = table.values.shape[1]
    if np.sum(sizes == -1) == 1:
        sizes[sizes == -1] = n_columns - sizes.sum() - 1
    if sizes.sum() != n_columns or sizes.min() < 1:
        raise ValueError(
            f"block_sizes={block_sizes} does not divide the table's {n_columns} feature(s)."
        )
    values = table.values
    if is_sparse(values) and hasattr(values, "tocsr"):
        values = values.tocsr()
    if isinstance(values, DeviceSource):
        raise TypeError("block_sizes cannot split a streamed table; pass its blocks in a list.")
    return [
        _slice_table(table, name, values, slice(int(stop - size), int(stop)))
        for name, size, stop in zip(names, sizes, np.cumsum(sizes), strict=True)
    ]


def _is_block(value: Any) -> bool:
    if isinstance(value, Table) or is_labeled(value):
        return True
    return len(value.shape if hasattr(value, "shape") else np.shape(value)) == 2


def as_tables(
    blocks: Any, block_sizes: Any = None, *, layer: Any = None, mask_var: Any = None
) -> tuple[list[Table], str]:
    """Return the blocks that are not None, and the input format: "list", "dict" or "table"."""
    if hasattr(blocks, "obs_names") and hasattr(blocks, "mod"):
        mask_var = _split_mask_by_modality(blocks, mask_var)
        blocks = blocks.mod
    read_block = partial(as_table, layer=layer, mask_var=mask_var)
    if isinstance(blocks, pd.DataFrame) and blocks.columns.nlevels == 2 and block_sizes is None:
        return [as_table(name, blocks[name]) for name in blocks.columns.unique(0)], "table"
    if isinstance(blocks, pd.Series) and blocks.index.nlevels == 2 and block_sizes is None:
        return [as_table(name, blocks[name]) for name in blocks.index.unique(0)], "table"
    if isinstance(blocks, Mapping) and not is_sparse(blocks):
        items = list(blocks.items())
        input_format = "dict"
    elif (
        isinstance(blocks, list | tuple)
        and not hasattr(blocks, "obs_names")
        and any(map(_is_block, blocks[:50]))
    ):
        items = list(enumerate(blocks))
        input_format = "list"
    else:
        table = read_block(0, blocks)
        return [table] if block_sizes is None else split_table(table, block_sizes), "table"
    tables = [read_block(name, block) for name, block in items if block is not None]
    if not tables:
        raise ValueError("No block was given.")
    return tables, input_format


def reorder_scores(table: Table, component_names: pd.Index) -> Any:
    """Return the scores in `table` as a host array, with columns in the fitted order."""
    if table.features is not None and not table.features.isin(component_names).all():
        table = table._replace(features=None)
    order = find_feature_indices(table, component_names, len(component_names), "inverse_transform")
    return to_numpy(table.values)[:, slice(None) if order is None else order]


class LabeledBlock(NamedTuple):
    """A block on the compute device, and the table that names its samples and features."""

    table: Table
    block: Block

    def take_rows(self, indices: Any) -> "LabeledBlock":
        """Select samples; all if `indices` is None."""
        if indices is None:
            return self
        # Unnamed rows are labeled by their input index, so that error messages can identify them.
        samples = self.table.samples
        samples = pd.Index(np.arange(self.block.shape[0]) if samples is None else samples)
        table = self.table._replace(samples=samples[indices])
        return LabeledBlock(table, self.block.take(np.asarray(indices)))

    def take_columns(self, indices: Any) -> "LabeledBlock":
        """Select features; all if `indices` is None."""
        if indices is None:
            return self
        features = None if self.table.features is None else self.table.features[indices]
        table = self.table._replace(features=features)
        return LabeledBlock(table, self.block.take_columns(np.asarray(indices)))

    def count_missing_by_row(self) -> Array:
        """Return each sample's number of NaN entries, on the host. Raise if one is infinite."""
        table, block = self
        if math.isfinite(block.norm):
            return np.zeros(block.shape[0], int)
        if row := block.find_row(lambda values: get_namespace(values).isinf(values)):
            index, values = row
            raise ValueError(
                f"Block {table.name!r} is infinite (inf) for sample {table.format_sample(index)}, "
                f"feature {table.format_feature(int(np.isinf(to_numpy(values)).argmax()))}. "
                "Correct it, or mark it as missing (NaN)."
            )
        return block.count_by_row(lambda values: get_namespace(values).isnan(values))


def move_values_to_device(
    tables: Sequence[Table], backend: str | None, device: str | None
) -> list[Any]:
    """Return the values of `tables` on the compute device: by default, their current one."""
    arrays = [table.values for table in tables]
    if backend is None and device is None:
        return as_numpy_views(arrays)
    device_spec = get_compute_device_spec(*resolve_device_spec(backend, device))
    return [move_to_device(array, *device_spec) for array in arrays]


def validate_tables(tables: Sequence[Table], arrays: Sequence[Any]) -> list[LabeledBlock]:
    """Validate `arrays`, the values of `tables` on the compute device, and wrap them as blocks."""
    named = {f"Block {table.name!r}": array for table, array in zip(tables, arrays, strict=True)}
    return [
        LabeledBlock(table, block if table.chosen is None else block.take_columns(table.chosen))
        for table, block in zip(tables, validate_blocks(named, None, real=True), strict=True)
    ]


def report_dropped(names: Sequence[Any], noun: str, reason: str) -> list[str]:
    """Warn that `names` were dropped, if there are any, and return the warning as a note."""
    if len(names) == 0:
        return []
    note = f"Dropped {len(names):,} {noun}{'s' * (len(names) > 1)} {reason}: {format_names(names)}."
    warn(note, DataWarning)
    return [note]
