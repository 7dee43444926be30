"""Alignment of a function's labelled arguments with the first one.

Results are arrays, which could not show that a name was dropped, so a missing name is an error.
The modules that need pandas are imported only when an argument is labelled.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mbgpu._validation.arguments import is_labeled

if TYPE_CHECKING:
    from mbgpu._validation.tables import Table


def split_labels(x: Any) -> "tuple[Any, Table | None]":
    """Return the values of `x`, and a `Table` with its labels, or None if it has none."""
    if not is_labeled(x):
        return x, None
    from mbgpu._validation.tables import read_table

    table = read_table("x", x)
    return table.values, table


def _compute_orders(tables: "Sequence[Table]", axis: int) -> list[Any]:
    """Return each table's indices along `axis`, or None for a table that is aligned already."""
    from mbgpu._validation.matching import align_tables
    from mbgpu._validation.names import format_names

    alignment = align_tables(tables, axis, allow_duplicates=True)
    if alignment.dropped:
        raise ValueError(
            f"{format_names([table.name for table in tables])} are matched by name, and some "
            f"lack the {('row', 'column')[axis]}(s) {format_names(alignment.dropped)}. "
            "Keep those that all have."
        )
    return alignment.positions


def _read_tables(inputs: Mapping[str, Any]) -> "list[Table]":
    from mbgpu._validation.tables import read_table

    return [read_table(*item) for item in inputs.items()]


def _wrap_if_labeled(source: Any, values: Any) -> Any:
    """Wrap the values of a labelled `source` as a table, which takes the other inputs' device."""
    import pandas as pd

    if not (is_labeled(source) and isinstance(values, np.ndarray)):
        return values
    return values if isinstance(values, np.memmap) else pd.DataFrame(values, copy=False)


def align_blocks_by_name(
    inputs: Mapping[str, Any], axis: int | None
) -> tuple[dict[str, Any], list[Any]]:
    """Return the blocks' values, and for each block the indices to take along `axis`, or None."""
    if not any(map(is_labeled, inputs.values())):
        return dict(inputs), [None] * len(inputs)
    tables = _read_tables(inputs)
    values = {table.name: _wrap_if_labeled(inputs[table.name], table.values) for table in tables}
    return values, [None] * len(inputs) if axis is None else _compute_orders(tables, axis)


def _take_values(table: "Table", rows: Any, columns: Any) -> Any:
    values = table.values if rows is None else table.values[rows, :]
    return values if columns is None else values[:, columns]


def align_entries_by_name(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Align a matrix with others that describe it after rotation, whose column names may differ."""
    if not any(map(is_labeled, inputs.values())):
        return dict(inputs)
    from mbgpu._validation.names import are_names_in

    first, *others = tables = _read_tables(inputs)
    shares_columns = first.features is None or any(
        table.features is not None and are_names_in(table.features, first.features).any()
        for table in others
    )
    columns = _compute_orders(tables, 1) if shares_columns else [None, *_compute_orders(others, 1)]
    return {
        table.name: _wrap_if_labeled(inputs[table.name], _take_values(table, *orders))
        for table, *orders in zip(tables, _compute_orders(tables, 0), columns, strict=True)
    }


def align_rows_by_name(name: str, value: Any, names: Any) -> Any:
    """Order the rows of the small argument `value` by `names`, an index or a dict's keys."""
    if not (is_labeled(value) and (isinstance(names, Mapping) or hasattr(names, "get_indexer"))):
        return value
    import pandas as pd

    from mbgpu._validation.tables import Table

    (table,) = _read_tables({name: value})
    order = _compute_orders([Table("the data", None, pd.Index(list(names)), None), table], 0)[1]
    values = _take_values(table, order, None)
    return pd.Series(values[:, 0]) if table.is_series else _wrap_if_labeled(value, values)


def _align_rows_with_columns(table: "Table") -> "Table":
    """Order the rows of a square table as its columns. If one axis has names, both use them."""
    from mbgpu._validation.names import are_names_in, find_name_indices

    rows = table.samples
    columns = table.features
    if hasattr(table.values, "toarray"):
        table = table._replace(values=table.values.toarray())
    if columns is None and rows is not None:
        return table._replace(features=rows, has_default_index=(False, False))
    if rows is None or columns is None:
        return table
    if not (rows.is_unique and columns.is_unique and are_names_in(columns, rows).all()):
        return table
    return table._replace(values=_take_values(table, find_name_indices(columns, rows), None))


def align_square_matrices_by_name(matrices: Any) -> tuple[Any, Any]:
    """Return `matrices` with one order for all rows and columns, and those names or None."""
    if is_labeled(matrices) and getattr(matrices, "ndim", 2) == 3:
        matrices = list(matrices)
    if not (isinstance(matrices, Sequence) and any(map(is_labeled, matrices))):
        return matrices, None
    tables = _read_tables({f"matrices[{k}]": matrix for k, matrix in enumerate(matrices)})
    for table in tables:
        if len(shape := np.shape(table.values)) != 2 or shape[0] != shape[1]:
            raise ValueError(f"{table.name} must be square, but its shape is {tuple(shape)}.")
    tables = list(map(_align_rows_with_columns, tables))
    aligned_matrices = [
        _wrap_if_labeled(source, _take_values(table, order, order))
        for source, table, order in zip(matrices, tables, _compute_orders(tables, 1), strict=True)
    ]
    return aligned_matrices, next(
        (table.features for table in tables if table.features is not None), None
    )
