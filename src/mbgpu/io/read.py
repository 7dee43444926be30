"""Read blocks and sample metadata from files."""

import errno
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mbgpu._types import DataWarning, warn
from mbgpu._validation.names import format_names
from mbgpu.io.formats import (
    array_stores,
    delimited,
    excel,
    metadata,
    parquet,
    sparse_matrices,
    text_tables,
)
from mbgpu.io.formats.base import Annotated, Choices, LabelledMatrix, TableError

__all__ = [
    "Annotated",
    "Choices",
    "LabelledMatrix",
    "get_axis_names",
    "read_annotated",
    "read_blocks",
    "read_metadata",
]

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".gct", ".shared")
_EXCEL_SUFFIXES = (".xlsx", ".xlsm")


def read_blocks(
    path: Path,
    *,
    transpose: bool = False,
    backed: bool = False,
    sample_names: bool | None = None,
    header: bool | None = None,
    annotations: Sequence[str] = (),
    as_data: Sequence[str] = (),
    columns: Sequence[str] = (),
    long: Sequence[str] = (),
    sheets: Sequence[str] = (),
) -> dict[str, Any]:
    """Read the tables in a file, with samples in rows.

    Parameters
    ----------
    path
        A CSV, TSV or TXT file (also gzipped), an .xlsx, .parquet, .npy, .npz, .h5ad, .h5mu,
        .biom or .qza file, a Zarr store, a Parquet directory, or a 10x directory, matrix or .h5.
    transpose
        Swap the rows and columns that would be returned otherwise. A 3-D array is unaffected.
    backed
        Leave the matrices of .h5ad, .h5mu and Zarr data on disk, unless they are to be transposed.
    sample_names
        Whether the first column of a text, Excel or Parquet table holds names (those of the
        features, with `transpose`). By default this is decided from the table.
    header
        Whether a text or Excel table has a header. By default this is decided from the table.
    annotations
        Columns or rows of such a table that are not data. In a name, `*` matches any text.
    as_data
        Columns or rows that are data, though they look like annotations or totals.
    columns
        The only columns of data, such as `LFQ intensity *`, which also drops that prefix.
    long
        The sample, feature and value columns of a table with one row for each value, and
        optionally a column that names the blocks: `["SampleID", "OlinkID", "NPX"]`.
    sheets
        The only sheets of a workbook to read.

    Returns
    -------
    dict
        Tables by name: the file's stem, or else the modality, the array, the 10x feature type, a
        long table's block or one of several sheets. Each is a float64 DataFrame with a RangeIndex
        on any axis without names, a NumPy or Zarr array, an AnnData or a `LabelledMatrix`.

    Warns
    -----
    DataWarning
        Of dropped content and assumptions. `read_annotated` returns the annotations too.

    Raises
    ------
    ValueError
        If the content is invalid or ambiguous. The message gives the location and a remedy.
    OSError
        If the file cannot be opened.
    ImportError
        If the format needs anndata, mudata, h5py or zarr, and it is not installed.

    Examples
    --------
    >>> import tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name) / "rna.csv"
    >>> _ = path.write_text("gene,a,b\\ng1,1.5,2\\ng2,3,4.5\\n")
    >>> read_blocks(path, transpose=True)["rna"].loc["b"].tolist()
    [2.0, 4.5]
    >>> directory.cleanup()
    """
    choices = Choices(
        transpose=transpose,
        sample_names=sample_names,
        header=header,
        annotations=_wrap_string(annotations),
        as_data=_wrap_string(as_data),
        columns=_wrap_string(columns),
        long=long.split(",") if isinstance(long, str) else long,
        sheets=_wrap_string(sheets),
    )
    blocks = read_annotated(path, choices, backed=backed)
    if unmatched := describe_unmatched_options([choices]):
        raise ValueError(f"{path}: the file has no {unmatched}.")
    for note in (note for block in blocks.values() for note in block.notes):
        warn(note, DataWarning)
    return {name: block.table for name, block in blocks.items()}


def _wrap_string(patterns: Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def describe_unmatched_options(all_choices: Sequence[Choices]) -> str:
    """Describe the names in options that matched in no file, or return "" if all matched."""
    matched = {name for choices in all_choices for name in choices.matched_patterns}
    names_by_kind = {
        "row or column": {
            name
            for choices in all_choices
            for name in (*choices.annotations, *choices.as_data, *choices.columns)
        },
        "visible, non-empty sheet": {name for choices in all_choices for name in choices.sheets},
        "table with all the columns": {
            ",".join(choices.long) for choices in all_choices if choices.long
        },
    }
    unmatched = {kind: sorted(names - matched) for kind, names in names_by_kind.items()}
    return ", and no ".join(
        f"{kind} {format_names(names)}" for kind, names in unmatched.items() if names
    )


def read_annotated(
    path: Path, choices: Choices | None = None, *, backed: bool = False
) -> dict[str, Annotated]:
    """Read tables as `read_blocks` does, but return annotations, and notes instead of warnings.

    Parameters
    ----------
    path
        As in `read_blocks`.
    choices
        The other options of `read_blocks`, as the fields of a `Choices`.
    backed
        As in `read_blocks`.

    Returns
    -------
    dict of Annotated
        Each has the `table`, DataFrames or None that describe its `samples` and its `features`,
        and the `notes`.

    Examples
    --------
    >>> import tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name) / "rna.csv"
    >>> _ = path.write_text("sample,diet,g1,g2\\na,fish,1.5,2\\nb,sun,3,4.5\\n")
    >>> read_annotated(path, Choices(annotations=["diet"]))["rna"].samples["diet"].tolist()
    ['fish', 'sun']
    >>> directory.cleanup()
    """
    path = Path(path)
    choices = choices or Choices()
    with _translate_errors(path):
        stem, _ = _split_file_name(path.resolve() if path.name in ("", "..") else path)
        blocks = _read_path(path, backed and not choices.transpose, choices)
        blocks = {name or stem: block for name, block in blocks.items()}
        if not blocks:
            raise TableError("the file contains no table. Save it again, with its data.")
        for name, block in blocks.items():
            if choices.transpose:
                table = _transpose_table(block.table)
                block = block._replace(table=table, samples=block.features, features=block.samples)
            _check_table(block.table, f"block {name!r}: " if len(blocks) > 1 else "")
            blocks[name] = block._replace(notes=tuple(f"{path}: {note}." for note in block.notes))
    return blocks


def read_metadata(
    path: Path,
    samples: Collection[Any] | None = None,
    *,
    transpose: bool = False,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a text, Excel or Parquet table with a header and a column of sample names.

    That column is the first, unless another has a heading such as `sample`, or contains more of
    `samples`. It becomes the index, as text. Other columns are numbers if all their cells are, and
    text otherwise, with NaN for missing values. Errors are those of `read_blocks`.

    Parameters
    ----------
    path
        A CSV, TSV, TXT, .xlsx or .parquet file.
    samples
        The names of the samples that will be looked up in it.
    transpose
        The samples are in columns, with their names in the header. This is also assumed if the
        header has more of `samples` than any column.
    sheet
        The sheet of a workbook. By default it is the only table, or the one with the `samples`.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> import tempfile
    >>> directory = tempfile.TemporaryDirectory()
    >>> path = Path(directory.name) / "samples.csv"
    >>> _ = path.write_text("diet,sample\\nfish,a\\nsun,b\\n")
    >>> read_metadata(path)["diet"].to_dict()
    {'a': 'fish', 'b': 'sun'}
    >>> directory.cleanup()
    """
    path = Path(path)
    sample_names = None if samples is None else set(map(str, samples))
    with _translate_errors(path):
        _, suffix = _split_file_name(path)
        if sheet is not None and suffix not in _EXCEL_SUFFIXES:
            raise TableError(f"the file is not a workbook, so it has no sheet {sheet!r}.")
        if suffix in parquet.SUFFIXES or path.is_dir():
            table = parquet.read_metadata(path, sample_names, transpose)
        elif suffix in _TEXT_SUFFIXES:
            batches, default_separator = delimited.read_row_batches(path)
            strings = text_tables.read_strings(batches)
            table = metadata.build_metadata(strings, sample_names, default_separator, transpose)
        elif suffix in _EXCEL_SUFFIXES:
            strings = excel.read_strings(path, sample_names, sheet)
            table = metadata.build_metadata(strings, sample_names, ".", transpose)
        else:
            raise TableError("metadata must be a .csv, .tsv, .txt, .xlsx or .parquet file.")
        metadata.check_unique_samples(table.index)
    return table


def _read_path(path: Path, backed: bool, choices: Choices) -> dict[str, Annotated]:
    """Return the blocks by name. The key "" stands for the file's stem."""
    _, suffix = _split_file_name(path)
    if path.is_dir():
        return _read_directory(path, backed, choices)
    if suffix in _TEXT_SUFFIXES:
        return text_tables.read_blocks(*delimited.read_row_batches(path), choices)
    if suffix in _EXCEL_SUFFIXES:
        return excel.read_blocks(path, choices)
    if suffix in parquet.SUFFIXES:
        return parquet.read_blocks(path, choices)
    match suffix:
        case ".mtx":
            return sparse_matrices.read_mtx(path, choices.transpose)
        case ".npy":
            return {"": Annotated(array_stores.read_npy(path))}
        case ".npz":
            return {name: Annotated(array) for name, array in array_stores.read_npz(path).items()}
        case ".h5ad":
            return {"": array_stores.read_h5ad(path, backed)}
        case ".h5mu":
            return array_stores.read_h5mu(path, backed)
        case ".h5":
            return sparse_matrices.read_10x_h5(path)
        case ".biom":
            return {"": sparse_matrices.read_biom(path, choices)}
        case ".qza":
            return {"": sparse_matrices.read_qza(path, choices)}
    raise TableError(
        f"the suffix {suffix!r} is not that of a known format. Use .csv, .tsv, .txt, .gct or .mtx "
        "(each also with .gz), .xlsx, .parquet, .npy, .npz, .h5ad, .h5mu, .biom, .qza or 10x .h5, "
        "or a Zarr, Parquet or 10x directory."
    )


def _read_directory(path: Path, backed: bool, choices: Choices) -> dict[str, Annotated]:
    if array_stores.is_zarr_store(path):
        return array_stores.read_zarr(path, backed)
    if sparse_matrices.find_mtx_files(path):
        return sparse_matrices.read_mtx(path, choices.transpose)
    if parquet.find_part_files(path):
        return parquet.read_blocks(path, choices)
    raise TableError(
        "this directory is not a Zarr store (it has no zarr.json, .zgroup or .zarray), and has "
        "neither Parquet files nor a 10x matrix.mtx. Name the file or subdirectory to read."
    )


def _split_file_name(path: Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix, ignoring .gz for the formats that allow it."""
    decompressed_path = Path(path.stem)
    if path.suffix.lower() == ".gz" and decompressed_path.suffix.lower() in (
        *_TEXT_SUFFIXES,
        ".mtx",
    ):
        path = decompressed_path
    return path.stem, path.suffix.lower()


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert any error in the content of `path` to a ValueError that starts with `path`."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    try:
        yield
    except TableError as error:
        raise ValueError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise ValueError(f"{path}: the file is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # The libraries have no common type for a corrupt file.
        detail = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(
            f"{path}: the file cannot be read ({detail}). Check that it is complete and that its "
            "suffix matches its format."
        ) from error


def _transpose_table(table: Any) -> Any:
    if isinstance(table, LabelledMatrix):
        return LabelledMatrix(table.X.T.tocsr(), table.var_names, table.obs_names)
    if isinstance(table, np.ndarray) and table.ndim == 3:
        return table
    with array_stores.ignore_name_warnings():
        return table.T


def _check_table(table: Any, message_prefix: str) -> None:
    """Raise if `table` is empty or has repeated sample names."""
    shape = table.X.shape if isinstance(table, LabelledMatrix) else table.shape
    if 0 in shape:
        raise TableError(
            f"{message_prefix}the table holds no numbers (its shape is {shape}). Check that it has "
            "data as well as names, and in a text file that commas, semicolons or tabs separate "
            "the cells."
        )
    if (names := get_axis_names(table, "samples")) is not None:
        metadata.check_unique_samples(names, message_prefix)


def get_axis_names(table: Any, axis: str) -> pd.Index | None:
    """Return the names along `axis`, which is "samples" or "features", or None for an array."""
    if isinstance(table, pd.DataFrame):
        return table.index if axis == "samples" else table.columns
    return getattr(table, "obs_names" if axis == "samples" else "var_names", None)
