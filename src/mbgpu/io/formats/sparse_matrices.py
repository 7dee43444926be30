"""Sparse count matrices: Matrix Market, 10x Genomics, and BIOM, also within QIIME 2's .qza."""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.io
import scipy.sparse

from mbgpu._validation.names import format_names, normalize_text
from mbgpu.io.formats import limits
from mbgpu.io.formats.array_stores import open_hdf5, read_hdf5_csr, read_hdf5_list
from mbgpu.io.formats.base import Annotated, Choices, LabelledMatrix, TableError
from mbgpu.io.formats.cells import format_location, quote_cell, search_cells
from mbgpu.io.formats.delimited import (
    read_line_chunks,
    read_row_batches,
    read_text_chunks,
    split_rows,
)
from mbgpu.io.formats.non_data import select_features

_MTX_HEADER = re.compile(
    r"\s*%%?MatrixMarket[ \t]+matrix[ \t]+(?P<storage>coordinate|array)[ \t]+"
    r"(?P<field>real|double|complex|pattern|(?:unsigned-)?integer)[ \t]+(?P<symmetry>\S+).*\n"
    r"(?:[ \t]*(?:%.*)?\n)*"
    r"[ \t]*(?P<rows>\d+)[ \t]+(?P<columns>\d+)(?:[ \t]+(?P<entries>\d+))?[ \t]*\n",
    re.I,
)
_MTX_VALUE = r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"

_FEATURE_FILES = ("features.tsv", "genes.tsv", "peaks.bed", "motifs.tsv")
_COORDINATE = re.compile(r"\d+(?:\.0)?|\d(?:\.\d+)?[eE]\+?\d+")
_BED_HEADER = r"^(?:#|(?:track|browser)(?: |$))"
_ORIENTATION_NOTE = (
    "with no barcodes and features files in its directory, the matrix is taken to have samples in "
    "columns, as 10x writes it; --transpose takes them from its rows"
)

_HDF5_SIGNATURE = b"\x89HDF"


class _MtxHeader(NamedTuple):
    """The banner and the size line of a Matrix Market file."""

    storage: str
    field: str
    symmetry: str
    row_count: int
    column_count: int
    entry_count: int
    text: str


def _read_mtx_header(path: Path) -> _MtxHeader:
    """Parse the header, and check that the file can hold as many entries as it declares."""
    if not (match := _MTX_HEADER.match(next(read_line_chunks(path), ""))):
        raise TableError(
            "the file has no Matrix Market header. Expected a line such as '%%MatrixMarket matrix "
            "coordinate real general', then the numbers of rows, columns and entries."
        )
    row_count = int(match["rows"])
    column_count = int(match["columns"])
    entry_count = int(match["entries"] or row_count * column_count)
    limits.check_count(max(row_count, column_count), limits.MAX_MATRIX_DIMENSION, "rows or columns")
    max_ratio = limits.MAX_COMPRESSION_RATIO if path.suffix.lower() == ".gz" else 1
    if entry_count > path.stat().st_size * max_ratio:
        raise TableError(
            f"the header declares {entry_count:,} entries, more than the file can hold."
        )
    storage, field, symmetry = map(str.lower, match.group("storage", "field", "symmetry"))
    return _MtxHeader(storage, field, symmetry, row_count, column_count, entry_count, match[0])


def _read_mtx_transposed(path: Path, header: _MtxHeader) -> Any:
    """Return the transpose of the file's matrix, in CSR format."""
    chunks = read_line_chunks(path)
    first_chunk = next(chunks).removeprefix(header.text)
    # Under an `integer` header, SciPy would read both 1e+05 and 1.7 as 1.
    is_integer = header.field.endswith("integer")
    field = "real" if is_integer else header.field
    banner = f"%%MatrixMarket matrix {header.storage} {field} {header.symmetry}\n"
    header_text = banner + header.text.strip().partition("\n")[2] + "\n"
    body = _validate_mtx_entries(chain([first_chunk], chunks), header)
    content = map(str.encode, filter(None, chain([header_text], body)))
    # On an invalid file, SciPy crashes Python if it can seek or the last line has no line feed.
    stream = SimpleNamespace(read=lambda _: next(content, b""))
    entries = scipy.sparse.coo_array(scipy.io.mmread(stream, spmatrix=False))
    matrix = scipy.sparse.csr_matrix(entries.T)
    if header.symmetry != "general" and matrix.nnz != entries.nnz:
        raise TableError(
            f"the header declares a {header.symmetry} matrix, which stores one triangle, but some "
            "entries occur twice. If both triangles are stored, change the header to 'general'."
        )
    if is_integer and (np.abs(matrix.data) < 2**63).all() and (matrix.data % 1 == 0).all():
        matrix.data = matrix.data.astype(np.int64)
    return matrix


def _validate_mtx_entries(body: Iterable[str], header: _MtxHeader) -> Iterator[str]:
    """Yield `body` unchanged, and raise at the first line that does not match `header`.

    SciPy ignores whatever follows the part of a line that it can parse: it reads `1,5` as 1.
    """
    index_count = 2 if header.storage == "coordinate" else 0
    value_count = {"pattern": 0, "complex": 2}.get(header.field, 1)
    entry = r"[ \t]+".join([r"\d+"] * index_count + [_MTX_VALUE] * value_count)
    line_pattern = rf"[ \t]*(?:{entry}[ \t]*)?"
    line_number = header.text.count("\n") + 1
    for chunk in body:
        if not search_cells(pa.array([chunk]), rf"^(?:{line_pattern}\n)*$")[0]:
            lines = chunk.split("\n")
            offset = int(search_cells(pa.array(lines), f"^{line_pattern}$").argmin())
            raise TableError(
                f"{format_location(line_number + offset)}: {quote_cell(lines[offset])} is not an "
                f"entry of a '{header.storage} {header.field}' matrix. Expected {index_count} "
                f"indices in plain digits and {value_count} value(s), with a decimal point and no "
                "thousands separator."
            )
        line_number += chunk.count("\n")
        yield chunk


def find_mtx_files(directory: Path) -> list[Path]:
    """Return the files in `directory` whose names end in matrix.mtx or matrix.mtx.gz."""
    paths = sorted(directory.iterdir())
    return [path for path in paths if _normalize_file_name(path).endswith("matrix.mtx")]


def read_mtx(path: Path, transpose: bool) -> dict[str, Annotated]:
    """Read a 10x directory or a Matrix Market file, with the file's columns as samples.

    `transpose` only suppresses the note on that orientation; the caller applies it.
    """
    if path.is_dir():
        matrix_paths = find_mtx_files(path)
        if len(set(map(_normalize_file_name, matrix_paths))) != 1:
            raise TableError(
                "a 10x directory has one matrix.mtx or matrix.mtx.gz, but this has "
                f"{len(matrix_paths)}. Name the file to read."
            )
        path = matrix_paths[0]
    header = _read_mtx_header(path)
    # GEO prefixes each of the three file names with a sample's accession.
    stem = _normalize_file_name(path).removesuffix(".mtx")
    prefix = stem.removesuffix("matrix")
    block_name = path.name[: len(prefix)].rstrip("._-") or path.absolute().parent.resolve().name
    barcodes_path = _find_sibling_file(path, [prefix + "barcodes.tsv"])
    features_path = _find_sibling_file(path, [prefix + name for name in _FEATURE_FILES])
    if not (barcodes_path or features_path):
        empty_count = max(header.row_count, header.column_count) - header.entry_count
        limits.check_count(empty_count, limits.MAX_EMPTY_ROWS, "empty rows or columns")
        table = LabelledMatrix(_read_mtx_transposed(path, header), None, None)
        notes = () if transpose else (_ORIENTATION_NOTE,)
        return {path.name[: len(stem)]: Annotated(table, notes=notes)}
    if not (barcodes_path and features_path):
        missing_name = " or ".join(_FEATURE_FILES) if barcodes_path else "barcodes.tsv"
        raise TableError(
            f"there is no {missing_name} for the matrix. Put it in the same directory."
        )
    (barcodes,) = _read_name_columns(barcodes_path, header.column_count, max_columns=1)
    feature_columns = _read_features(features_path, header.row_count)
    matrix = _read_mtx_transposed(path, header)
    return _split_by_feature_type(block_name, matrix, barcodes, *feature_columns)


def read_10x_h5(path: Path) -> dict[str, Annotated]:
    """Read the .h5 file of Cell Ranger 3 or later."""
    with open_hdf5(path) as file:
        if "matrix/features" not in file:
            raise TableError("the file is not a feature-barcode matrix of Cell Ranger 3 or later.")
        keys = ("barcodes", "features/id", "features/name", "features/feature_type")
        barcodes, ids, symbols, types = (read_hdf5_list(file["matrix"][key]) for key in keys)
        matrix = read_hdf5_csr(file["matrix"], (len(barcodes), len(ids)))
    return _split_by_feature_type(path.stem, matrix, barcodes, ids, symbols, types)


def _normalize_file_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _is_bed_file(path: Path) -> bool:
    return _normalize_file_name(path).endswith(".bed")


def _find_sibling_file(matrix_path: Path, file_names: list[str]) -> Path | None:
    """Return the first of `file_names` in the directory of `matrix_path`, plain or gzipped."""
    paths = sorted(matrix_path.parent.iterdir())
    matches = (path for name in file_names for path in paths if _normalize_file_name(path) == name)
    return next(matches, None)


def _read_features(path: Path, feature_count: int) -> list[list[str]]:
    """Return the IDs, then any symbols and types. A BED interval's ID is `chr1:100-200`."""
    columns = _read_name_columns(path, feature_count, max_columns=3)
    # R writes the coordinate 100000 as 1e+05.
    if len(columns) == 3 and all(map(_COORDINATE.fullmatch, columns[1] + columns[2])):
        intervals = zip(columns[0], map(float, columns[1]), map(float, columns[2]), strict=True)
        return [[f"{name}:{start:.0f}-{end:.0f}" for name, start, end in intervals]]
    if _is_bed_file(path):
        raise TableError(
            f"{path.name}: expected a chromosome, an integer start and an integer end on each line."
        )
    return [*columns[:2], *(list(map(normalize_text, types)) for types in columns[2:])]


def _read_name_columns(path: Path, expected_count: int, *, max_columns: int) -> list[list[str]]:
    """Return the first columns of a barcodes or features file with `expected_count` rows."""
    columns: list[list[str]] = [[]]
    is_bed = _is_bed_file(path)
    try:
        if max_columns > 1:  # A spreadsheet may have saved the features with another delimiter.
            batches, _ = read_row_batches(path, allow_space_delimiter=is_bed)
        else:
            batches = split_rows(read_line_chunks(path), "\t")
        for batch in batches:
            batch = batch.select_rows((batch.lengths > 1) | search_cells(batch.get_column(0), "."))
            if is_bed:
                batch = batch.select_rows(~search_cells(batch.get_column(0), _BED_HEADER))
            if not columns[0]:
                columns = [[] for _ in range(batch.lengths.min(initial=max_columns))]
            for index, names in enumerate(columns):
                names += batch.get_column_strings(index)
            if len(columns[0]) > expected_count + 1:
                raise TableError(
                    f"the file has more than the {expected_count} names that the matrix needs."
                )
    except TableError as error:
        raise TableError(f"{path.name}: {error}") from None
    if len(columns[0]) != expected_count:
        raise TableError(
            f"{path.name} has {len(columns[0])} names where the matrix needs {expected_count}. Use "
            "files from one run, without headers, and with features in the rows of the matrix."
        )
    return columns


def _split_by_feature_type(
    block_name: str,
    matrix: Any,
    barcodes: list[str],
    ids: list[str],
    symbols: list[str] | None = None,
    types: list[str] | None = None,
) -> dict[str, Annotated]:
    """Return a block for each feature type, since genes, antibodies and peaks differ in scale."""
    features = pd.DataFrame({"id": ids}, symbols or ids)
    sample_names = pd.Index(barcodes)

    def build_block(values: Any, annotations: pd.DataFrame) -> Annotated:
        table = LabelledMatrix(values, sample_names, annotations.index)
        return Annotated(table, features=None if symbols in (None, ids) else annotations)

    unique_types = list(dict.fromkeys(types or [""]))
    if len(unique_types) == 1:
        return {block_name: build_block(matrix, features)}
    blocks = {}
    for feature_type in unique_types:
        mask = pd.Index(types) == feature_type
        blocks[f"{block_name}-{feature_type}"] = build_block(matrix[:, mask], features[mask])
    return blocks


class _BiomTable(NamedTuple):
    """A sparse (features, samples) matrix, and the metadata of each axis indexed by ID."""

    matrix: Any
    samples: pd.DataFrame
    features: pd.DataFrame


def read_biom(path: Path, choices: Choices) -> Annotated:
    """Read BIOM 1 (JSON) or BIOM 2 (HDF5), with samples in rows."""
    with path.open("rb") as file:
        is_hdf5 = file.read(4) == _HDF5_SIGNATURE
        table = _read_biom_hdf5(path, file) if is_hdf5 else _read_biom_json(path)
    return _build_biom_block(table, choices)


def read_qza(path: Path, choices: Choices) -> Annotated:
    """Read the BIOM 2 table within a QIIME 2 artifact, with samples in rows."""
    with zipfile.ZipFile(path) as archive:
        limits.check_archive(archive, limits.MAX_UNCHECKED_ARRAY_BYTES)
        members = [name for name in archive.namelist() if name.endswith("/data/feature-table.biom")]
        if len(members) != 1:
            raise TableError("the file is not a QIIME 2 artifact of the type FeatureTable.")
        table = _read_biom_hdf5(path, io.BytesIO(archive.read(members[0])))
    return _build_biom_block(table, choices)


def _read_biom_json(path: Path) -> _BiomTable:
    document = json.loads("".join(read_text_chunks(path)))
    if missing_keys := [key for key in ("rows", "columns", "data") if key not in document]:
        raise TableError(
            f"the file is not a BIOM table, since it lacks {format_names(missing_keys)}."
        )
    if (matrix_type := document.get("matrix_type")) not in ("sparse", "dense"):
        raise TableError(f"matrix_type must be 'sparse' or 'dense', got {matrix_type!r}.")
    samples, features = (
        _build_biom_metadata(
            [record["id"] for record in records],
            [record.get("metadata") or {} for record in records],
        )
        for records in (document["columns"], document["rows"])
    )
    shape = (len(features), len(samples))
    data = np.array(document["data"], float)
    if not np.isfinite(data).all():
        raise TableError("the data contain a null or a number that is not finite.")
    if matrix_type == "sparse":
        rows, columns, values = data.reshape(-1, 3).T
        matrix = scipy.sparse.coo_matrix((values, (rows.astype(int), columns.astype(int))), shape)
    else:
        matrix = scipy.sparse.coo_matrix(data, shape)
    return _BiomTable(matrix, samples, features)


def _read_biom_hdf5(path: Path, stream: IO[bytes]) -> _BiomTable:
    with open_hdf5(path, stream) as file:
        samples = _read_biom_axis(file["sample"])
        features = _read_biom_axis(file["observation"])
        matrix = read_hdf5_csr(file["observation/matrix"], (len(features), len(samples)))
    return _BiomTable(matrix, samples, features)


def _read_biom_axis(group: Any) -> pd.DataFrame:
    """Return an axis's metadata, indexed by its IDs.

    Version 2.1 stores a group with a dataset per field, and 2.0 one JSON list of objects.
    """
    ids = read_hdf5_list(group["ids"])
    metadata = group.get("metadata", {})
    if isinstance(metadata, Mapping):
        fields = {name: read_hdf5_list(dataset) for name, dataset in metadata.items()}
        return _build_biom_metadata(ids, fields)
    records = json.loads("".join(read_hdf5_list(metadata)) or "null") or []
    if records and len(records) != len(ids):
        raise TableError(f"{metadata.name} has {len(records):,} entries for {len(ids):,} IDs.")
    return _build_biom_metadata(ids, [record or {} for record in records])


def _build_biom_metadata(ids: list[Any], metadata: Any) -> pd.DataFrame:
    """Return `metadata` indexed by `ids`. A lineage, which is stored as a list, is joined."""
    table = pd.DataFrame(metadata or None, pd.Index(list(map(str, ids))))
    return table.map(
        lambda value: "; ".join(map(str, filter(None, value))) if isinstance(value, list) else value
    )


def _build_biom_block(table: _BiomTable, choices: Choices) -> Annotated:
    """Transpose `table`, and drop the aggregates that HUMAnN and MetaPhlAn write into BIOM too."""
    is_data, notes = select_features(table.features.index.tolist(), choices)
    features = table.features[is_data]
    matrix = table.matrix.tocsr()[is_data].T.tocsr()
    labelled_matrix = LabelledMatrix(matrix, table.samples.index, features.index)
    return Annotated(labelled_matrix, table.samples, features, tuple(notes))
