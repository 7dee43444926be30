"""Per-sample metadata: lookup of annotation columns, and their alignment with fitted scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mbgpu._backends.registry import is_sparse
from mbgpu._validation.arguments import is_labeled
from mbgpu._validation.names import (
    find_name_indices,
    format_names,
    infer_default_labels,
    is_default_index,
    unify_labels,
)
from mbgpu._validation.tables import Table, as_pandas, load_annotations


def _list_annotation_tables(data: Any) -> list[tuple[str, pd.DataFrame]]:
    """Return the annotation tables, each with the prefix that a MuData gives its columns."""
    if not hasattr(data, "obs_names"):
        if not is_labeled(data):
            raise TypeError(
                f"Metadata must be a table, AnnData or MuData, not {type(data).__name__}."
            )
        return [("", as_pandas(data))]
    modalities = getattr(data, "mod", {}).items()
    sources = [("", data), *((f"{name}:", modality) for name, modality in modalities)]
    return [(prefix, load_annotations(source.obs)) for prefix, source in sources]


def _select_column(name: str, tables: list[tuple[str, pd.DataFrame]], source: str) -> pd.Series:
    columns = [
        table[name.removeprefix(prefix)]
        for prefix, table in tables
        if name.removeprefix(prefix) in table
    ]
    if not columns:
        names = dict.fromkeys(f"{prefix}{column}" for prefix, table in tables for column in table)
        raise ValueError(
            f"{source} has no column {name!r}; it has {format_names(list(names), 20) or 'none'}."
        )
    if len(columns) == 1:
        return columns[0]
    concatenated = pd.concat(columns).dropna()  # Each modality annotates only its own samples.
    return concatenated[~concatenated.index.duplicated()]


def merge_annotations(data: Any) -> pd.DataFrame:
    """Return a table, or the `obs` of an AnnData, or those of a MuData and its modalities."""
    tables = _list_annotation_tables(data)
    if len(tables) == 1:
        return pd.DataFrame(tables[0][1])
    prefixes = tuple(prefix for prefix, _ in tables if prefix)
    names = dict.fromkeys(
        name for _, table in tables for name in table if not str(name).startswith(prefixes)
    )
    return pd.DataFrame({name: _select_column(name, tables, "data") for name in names})


def _get_obs_column(argument_name: str, column_name: str, blocks: Any) -> pd.Series:
    if hasattr(blocks, "obs_names") and hasattr(blocks, "obs"):
        return _select_column(column_name, _list_annotation_tables(blocks), "X.obs")
    if isinstance(blocks, list | tuple):
        blocks = dict(enumerate(blocks))
    tables = [
        (f"{name}:", load_annotations(block.obs))
        for name, block in (blocks.items() if isinstance(blocks, dict) else ())
        if hasattr(block, "obs_names") and hasattr(block, "obs")
    ]
    if not tables:
        raise TypeError(
            f"{argument_name}={column_name!r} names a column of obs, but X has no AnnData or "
            f"MuData. Pass one value for each sample, such as samples[{column_name!r}]."
        )
    return _select_column(column_name, tables, "X.obs")


def _convert_dict(argument_name: str, values: Mapping[Any, Any], has_sample_names: bool) -> Any:
    if any(np.ndim(value) or isinstance(value, Mapping) for value in values.values()):
        raise TypeError(
            f"{argument_name} as a dict must map each sample name to one value. For several "
            "columns, pass a DataFrame."
        )
    if has_sample_names:
        return pd.Series(list(values.values()), pd.Index(list(values)))
    if set(values) != set(range(len(values))):
        raise ValueError(
            f"{argument_name} is a dict with the keys {format_names(list(values), 3)}, but X "
            "has no sample names to match them with. Pass X with sample names, or a list in row "
            "order."
        )
    return pd.Series([values[row] for row in range(len(values))]).to_numpy()


def resolve_sample_argument(
    argument_name: str, value: Any, blocks: Any, tables: Sequence[Table]
) -> Any:
    """Convert the name of an `obs` column of `blocks`, or a dict by sample name, to its values.

    `tables` are those of `blocks`. Any other `value` is returned unchanged.
    """
    if isinstance(value, str):
        return _get_obs_column(argument_name, value, blocks)
    if isinstance(value, Mapping) and not (is_labeled(value) or is_sparse(value)):
        has_sample_names = any(table.samples is not None for table in tables)
        return _convert_dict(argument_name, value, has_sample_names)
    return value


def is_continuous(values: pd.Series) -> bool:
    """Return whether `values` are numbers, other than a few recurring ones that encode groups."""
    return values.dtype.kind in "iuf" and values.nunique() > min(10, values.count() / 2)


def align_sample_values(
    values: Any, data: Any, indexes: Sequence[pd.Index], argument_name: str
) -> Any:
    """Return a column or table in the order of the concatenated sample `indexes`.

    `values` may name a column of `data`. They are matched by name where both have names. Unlike
    the arguments of a fit, they may lack samples, which get NaN.
    """
    if isinstance(values, str):
        if data is None:
            raise ValueError(
                f"To find the column {values!r}, pass the AnnData, MuData or table that has it as "
                "data=."
            )
        values = _select_column(values, _list_annotation_tables(data), "data")
    has_index = is_labeled(values)
    values = as_pandas(values) if has_index else pd.Series(values)
    labels = values.index
    values = values.reset_index(drop=True)
    values = unify_labels(values) if values.ndim == 1 else values
    samples = indexes[0].append(list(indexes[1:]))
    has_sample_names = not any(map(is_default_index, indexes))
    if is_default_index(labels):
        can_infer = has_sample_names and has_index
        labels = infer_default_labels(argument_name, len(labels), [samples]) if can_infer else None
    elif not has_sample_names:
        labels = labels if len(indexes) == 1 and labels.dtype.kind in "iu" else None
    if labels is None or labels.equals(samples):
        if len(values) != len(samples):
            raise ValueError(
                f"{argument_name} has {len(values)} values for {len(samples)} samples, and no "
                "names to match by."
            )
        return values
    rows = np.concatenate([find_name_indices(index, labels, argument_name) for index in indexes])
    if (rows < 0).all():
        raise ValueError(
            f"{argument_name} has none of the samples ({format_names(samples, 3)}), but "
            f"{format_names(labels, 3)}."
        )
    return values.reindex(rows).reset_index(drop=True)
