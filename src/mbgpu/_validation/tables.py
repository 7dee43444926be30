"""Extraction of the values and names of pandas, Polars, Arrow, xarray and AnnData tables."""

import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_integer_dtype, is_numeric_dtype, is_string_dtype

from mbgpu._validation.arguments import is_labeled
from mbgpu._validation.names import format_names, is_default_index


def load_annotations(annotations: Any) -> pd.DataFrame:
    """Return an `obs` or `var` as a DataFrame, reading it if it is lazy."""
    return annotations if isinstance(annotations, pd.DataFrame) else annotations.to_memory()


def get_axis_names(data: Any, axis: str) -> pd.Index:
    """Return the index of "obs" or "var", without the placeholder name that a lazy one has."""
    annotations: Any = getattr(data, axis, None)
    if hasattr(type(annotations), "to_memory"):
        return load_annotations(annotations[[]]).index
    return getattr(data, f"{axis}_names")


def check_layer(block_name: Any, layers: Any, layer: str, hint: str) -> None:
    """Raise if `layer` is not in `layers`, where anndata 0.14 also lists X under the key None."""
    layer_names = [name for name in layers if name is not None]
    if layer not in layer_names:
        raise ValueError(
            f"Block {block_name!r} has no layer {layer!r}; its layers are: "
            f"{format_names(layer_names) or 'none'}. {hint}"
        )


_ID_COLUMN_PATTERN = re.compile(
    r"(.*[ _.])?id|(sample|subject|patient)[ _.]?(id|name|no|number)?|unnamed: 0", re.I
)


class Table(NamedTuple):
    """Values with samples in rows, and their labels, which are None for an axis without names."""

    name: Any
    values: Any
    samples: pd.Index | None
    features: pd.Index | None
    has_default_index: tuple[bool, bool] = (False, False)  # Which axes had pandas' default index
    is_series: bool = False  # Read as one feature, though it may be one sample.
    chosen: Any = None  # The columns of `values` that `features` names; None for all

    def get_labels(self, axis: int) -> pd.Index | None:
        return self.features if axis else self.samples

    def format_sample(self, row: int) -> str:
        """Identify a sample in an error message."""
        if self.samples is None:
            return f"at row {row} (counting from 0)"
        return repr(str(self.samples[row]))

    def format_feature(self, column: int) -> str:
        """Identify a feature in an error message."""
        if self.features is None:
            return f"{column} (counting from 0)"
        return repr(str(self.features[column]))


def _create_table(name: Any, values: Any, rows: pd.Index | None, columns: pd.Index | None) -> Table:
    has_default_rows = is_default_index(rows)
    has_default_columns = is_default_index(columns)
    samples = None if has_default_rows else rows
    features = None if has_default_columns else columns
    return Table(name, values, samples, features, (has_default_rows, has_default_columns))


def _are_identifiers(entries: Any) -> bool:
    return all(isinstance(x, str) and x.isdigit() for x in entries) and len(set(entries)) == len(
        entries
    )


def _find_id_columns(frame: pd.DataFrame) -> list[Any]:
    """Return which of the first and last 3 columns have a name like `sample_id` and unique ints."""
    candidate_indices = [j for j in range(-3, 3) if -frame.shape[1] <= j < frame.shape[1]]
    id_columns = [
        frame.iloc[:, j]
        for j in candidate_indices
        if _ID_COLUMN_PATTERN.fullmatch(str(frame.columns[j]))
    ]
    return list({x.name: x for x in id_columns if is_integer_dtype(x) and x.is_unique})


def _convert_object_frame(name: Any, frame: pd.DataFrame, is_numeric: Any) -> Any:
    """Convert `frame` to floats. Where the mask `is_numeric` is false, columns hold objects."""

    def create_error(column_index: int, problem: str) -> ValueError:
        return ValueError(
            f"Column {frame.columns[column_index]!r} of block {name!r} {problem}. Drop it, or if "
            "it holds the sample names, make it the index."
        )

    values = np.empty(frame.shape, order="F")
    dtypes = list(frame.dtypes)
    values[:, is_numeric] = frame.loc[:, is_numeric].to_numpy(float, na_value=np.nan)
    object_values = frame.loc[:, ~is_numeric].to_numpy(object)
    for column_index, entries in zip(
        np.flatnonzero(~is_numeric).tolist(), object_values.T, strict=True
    ):
        if not is_string_dtype(dtypes[column_index]):
            raise create_error(column_index, "is not numeric")
        if object_values.shape[1] < len(dtypes) and _are_identifiers(entries):
            raise create_error(column_index, "is text that looks like identifiers")
        try:
            values[:, column_index] = np.where(pd.isna(entries), np.nan, entries)
        except (TypeError, ValueError) as error:
            raise create_error(column_index, f"is not numeric ({error})") from error
    return values


def _get_frame_values(name: Any, frame: pd.DataFrame) -> Any:
    dtypes = set(frame.dtypes)
    if not all(map(is_numeric_dtype, dtypes)):
        return _convert_object_frame(
            name, frame, np.array(list(map(is_numeric_dtype, frame.dtypes)))
        )
    if dtypes and all(
        isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes
    ):
        return frame.sparse.to_coo().tocsr()
    has_numpy_dtypes = all(isinstance(dtype, np.dtype) and dtype.kind in "iufc" for dtype in dtypes)
    return frame.to_numpy() if has_numpy_dtypes else frame.to_numpy(float, na_value=np.nan)


def _read_pandas(name: Any, source: pd.DataFrame | pd.Series) -> Table:
    frame = source.to_frame() if isinstance(source, pd.Series) else source
    if frame.shape[1] > 1 and (id_columns := _find_id_columns(frame)):
        raise ValueError(
            f"Column {id_columns[0]!r} of block {name!r} seems to hold identifiers. If they "
            "name the samples, make it the index. Otherwise drop it, or if it is data, store it as "
            "floats."
        )
    table = _create_table(name, _get_frame_values(name, frame), frame.index, frame.columns)
    return table._replace(is_series=frame is not source)


def as_pandas(block: Any) -> Any:
    """Convert a table or series to pandas. A single column of names replaces a missing index."""
    if isinstance(block, pd.DataFrame | pd.Series):
        return block
    if hasattr(type(block), "to_memory"):  # The `obs` of a lazy AnnData
        return load_annotations(block)
    wrapped = nw.from_native(block, allow_series=True, pass_through=True)
    frame = (wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped).to_pandas()
    if isinstance(frame, pd.Series):
        return frame.rename(frame.name or None)
    label_types = ("string", "categorical", "date", "datetime64")
    name_columns = [
        column
        for column, dtype in frame.dtypes.items()
        if not is_numeric_dtype(dtype) and infer_dtype(frame[column]) in label_types
    ] or _find_id_columns(frame)
    has_range_index = isinstance(frame.index, pd.RangeIndex)
    return frame.set_index(name_columns) if len(name_columns) == 1 and has_range_index else frame


def _read_columnar(name: Any, block: Any) -> Table:
    frame = as_pandas(block)
    if frame.index.has_duplicates:
        raise ValueError(
            f"Column {frame.index.name!r} of block {name!r} is not numeric, and has duplicate "
            f"sample names: {format_names(frame.index[frame.index.duplicated()].unique())}."
        )
    table = _read_pandas(name, frame)
    return table._replace(has_default_index=(False, table.has_default_index[1]))


def _read_xarray(name: Any, array: Any) -> Table:
    indexes = [array.indexes.get(dimension) for dimension in array.dims]
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufcO":
        raise ValueError(
            f"Block {name!r} must be numbers along two dimensions, but is {array.dtype} along "
            f"{array.dims}."
        )
    if array.ndim == 1:
        # `array.sel(sample="s1")` reduces that dimension to a scalar coordinate.
        scalars = [coord.item() for coord in array.coords.values() if coord.ndim == 0]
        label = scalars[0] if len(scalars) == 1 else array.name
        features = None if label is None else pd.Index([label])
        return Table(name, array.data[:, None], indexes[0], features, is_series=True)
    return Table(name, array.data, *indexes)


def read_table(name: Any, block: Any) -> Table:
    """Return the values and names of `block`. Only the values of a data frame are converted."""
    if isinstance(block, Table):
        return block
    if isinstance(block, pd.DataFrame | pd.Series):
        return _read_pandas(name, block)
    if not is_labeled(block):
        return Table(name, block, None, None)
    if hasattr(block, "obs_names"):
        return _create_table(
            name, block.X, get_axis_names(block, "obs"), get_axis_names(block, "var")
        )
    if hasattr(block, "coords"):
        return _read_xarray(name, block)
    if hasattr(block, "label_table"):  # From `mbgpu.stream`
        return block.label_table._replace(name=name, values=block)
    return _read_columnar(name, block)


def orient_single_sample(table: Table, features: pd.Index | None, n_features: int) -> Table:
    """Treat a Series as one sample, unless it can be the column of a block with one feature."""
    samples = table.samples
    is_indexed_by_feature = (
        samples is not None and features is not None and samples.equals(features)
    )
    if not table.is_series or (n_features == 1 and not is_indexed_by_feature):
        return table
    return Table(table.name, table.values.T, table.features, samples, table.has_default_index[::-1])
