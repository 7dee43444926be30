"""Parquet files, and directories of them as Spark, Arrow, Dask and Polars write them."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow.parquet as pq
from pandas.api.types import infer_dtype, is_integer_dtype

from mbgpu._validation.names import format_names
from mbgpu.io.formats import dataframes, limits, metadata
from mbgpu.io.formats.base import Annotated, Choices, TableError
from mbgpu.io.formats.column_roles import is_name_heading, is_sample_heading

SUFFIXES = (".parquet", ".pq")


def read_blocks(path: Path, choices: Choices) -> dict[str, Annotated]:
    """Read a wide table as the block "", or the blocks of a long table.

    A wide table's names are its stored index, or else its first column.
    """
    frame, index_level_count, partition_keys = _read_table(path)
    header = list(frame.columns)
    if long_choices := dataframes.resolve_long_columns(header, choices):
        sample_column, feature_column, value_column, *block_columns = long_choices.long
        for column in (sample_column, feature_column, *block_columns):
            frame[column] = dataframes.convert_to_names(frame[column])
        frame[value_column] = dataframes.convert_to_float(frame[[value_column]])[value_column]
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1))
        return dataframes.pivot_blocks(frame, long_choices, "row")
    choices = replace(
        choices,
        sample_names=True if index_level_count else choices.sample_names,
        annotations=[*choices.annotations, *partition_keys],
    )
    with dataframes.suggest_long_option(header, partial(dataframes.get_head_cells, frame), choices):
        _check_index_levels(index_level_count)
        return {"": dataframes.build_block(frame, choices)}


def read_metadata(path: Path, samples: Collection[str] | None, transpose: bool) -> pd.DataFrame:
    """Read a table of text and numbers, indexed by sample name."""
    frame, index_level_count, _ = _read_table(path)
    _check_index_levels(index_level_count)
    strings = frame.astype(str).where(frame.notna(), "")
    if transpose or metadata.has_samples_in_header(strings, samples):
        return metadata.build_metadata(
            strings.set_axis(range(1, len(strings) + 1)), samples, ".", True
        )
    frame.index = dataframes.convert_to_names(
        frame.pop(metadata.find_sample_column(strings, samples))
    )
    return frame


def find_part_files(directory: Path) -> list[Path]:
    """Return the data files under `directory`, with part-2 before part-10.

    Names that start with "_" or "." are the writers' auxiliary files. Hive's files have no suffix.
    """
    is_dataset = directory.suffix.lower() in SUFFIXES
    parts = [
        path
        for path in directory.rglob("*")
        if (path.suffix.lower() in SUFFIXES or (is_dataset and not path.suffix))
        and not any(map(_is_hidden, path.relative_to(directory).parts))
        and path.is_file()
    ]
    return sorted(
        parts, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))
    )


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", ".")) and "=" not in name


def _check_index_levels(level_count: int) -> None:
    if level_count > 1:
        raise TableError("the table's index has several levels. Keep one, with the sample names.")


def _read_table(path: Path) -> tuple[pd.DataFrame, int, list[str]]:
    """Return the table, how many leading columns were its index, and its partition keys."""
    frame, partition_keys = _read_directory(path) if path.is_dir() else (_read_file(path), [])
    if frame.empty:
        raise TableError("the file contains no table. Save the table again, with its data.")
    # Filtering a frame leaves row numbers as its index, while a column holds the names.
    has_row_numbers = frame.index.name is None and is_integer_dtype(frame.index)
    if has_row_numbers and (
        is_name_heading(frame.columns[0]) or not dataframes.is_numeric(frame.iloc[:, 0])
    ):
        frame = frame.reset_index(drop=True)
    level_count = 0
    if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
        level_count = frame.index.nlevels
        names = [str(_decode_bytes(name) or "") for name in frame.index.names]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    frame.index = pd.RangeIndex(len(frame))
    for j, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O" and infer_dtype(frame.iloc[:, j].to_numpy()) == "bytes":
            frame.isetitem(j, frame.iloc[:, j].map(_decode_bytes))
    return frame, level_count, partition_keys


def _decode_bytes(value: Any) -> Any:
    """Decode a value of a BYTE_ARRAY column that its writer did not mark as text."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _read_file(path: Path) -> pd.DataFrame:
    file_metadata = pq.read_metadata(path)
    estimated_bytes = 8 * file_metadata.num_rows * file_metadata.num_columns
    limits.check_compression_ratio(
        estimated_bytes, path.stat().st_size, limits.MAX_UNCHECKED_ARRAY_BYTES // 4
    )
    frame = pd.read_parquet(path, engine="pyarrow", partitioning=None)
    frame.columns = pd.Index([str(_decode_bytes(name)).strip() for name in frame.columns])
    if frame.index.name == "__null_dask_index__":
        frame.index.name = None
    return frame


def _read_directory(directory: Path) -> tuple[pd.DataFrame, list[str]]:
    """Concatenate the parts, with a text column for each `key=value` directory level.

    Arrow's dataset reader would drop the columns that the first part lacks, and read `001` as 1.
    Return the table and the keys, except a key that names the samples: that is the first column.
    """
    if (directory / "_delta_log").exists():
        raise TableError(
            "the directory is a Delta Lake table, whose files include deleted rows. Export it."
        )
    paths = find_part_files(directory)
    if not paths:
        raise TableError("there is no Parquet file in this directory.")
    parts = []
    annotation_keys: dict[str, None] = {}
    for path in paths:
        part = _read_file(path)
        for level in path.relative_to(directory).parent.parts:
            key, separator, value = map(unquote, level.partition("="))
            if separator and key not in part and key not in part.index.names:
                index = 0 if is_sample_heading(key) else part.shape[1]
                part.insert(index, key, None if value == "__HIVE_DEFAULT_PARTITION__" else value)
            if separator and not is_sample_heading(key):
                annotation_keys[key] = None
        parts.append(part)
        if mismatched_columns := list(part.columns.symmetric_difference(parts[0].columns)):
            raise TableError(
                f"{paths[0].relative_to(directory)} and {path.relative_to(directory)} differ in "
                f"the columns {format_names(mismatched_columns)}, so they are not parts of one "
                "table. If they are separate blocks, name each file."
            )
    frame = pd.concat([part for part in parts if len(part)] or parts)
    # Each part may number its rows from 0.
    if frame.index.name is None and is_integer_dtype(frame.index) and not frame.index.is_unique:
        frame = frame.reset_index(drop=True)
    return frame, list(annotation_keys)
