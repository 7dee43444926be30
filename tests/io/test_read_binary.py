"""Excel, Parquet, NumPy and single-cell files."""

import gzip
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from mbgpu import DataWarning
from mbgpu.io.read import read_blocks, read_metadata

VALUES = np.array([[1.5, 0.0, 3.0], [0.0, 5.0, 6.0]])
FRAME = pd.DataFrame(VALUES, ["001", "NA"], ["a", "b", "c"])
ROWS = [["sample", "a", "b", "c"], ["001", 1.5, 0, 3], ["NA", 0, "5", 6]]


def write_workbook(path, **sheets):
    workbook = pytest.importorskip("openpyxl").Workbook()  # Its first sheet stays empty.
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_single_sheet_is_named_after_file(tmp_path):
    rows = [["Results"], [], *([None, *row] for row in ROWS)]
    blocks = read_blocks(write_workbook(tmp_path / "book.XLSX", one=rows))
    assert_frame_equal(blocks["book"], FRAME)


def test_only_sheets_with_numbers_become_blocks(tmp_path):
    path = write_workbook(
        tmp_path / "book.xlsx", x=ROWS, notes=[["Read me"]], y=[[1, 2], [3, None]]
    )
    with pytest.warns(DataWarning, match="sheet 'notes' has no numbers"):
        blocks = read_blocks(path)
    assert list(blocks) == ["x", "y"]
    assert_array_equal(blocks["y"], [[1, 2], [3, np.nan]])


def test_hidden_sheet_is_skipped_with_warning(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", x=ROWS, old=ROWS)
    workbook = pytest.importorskip("openpyxl").load_workbook(path)
    workbook["old"].sheet_state = "hidden"
    workbook.save(path)
    with pytest.warns(DataWarning, match="sheet 'old' is hidden"):
        assert list(read_blocks(path)) == ["book"]


def test_names_keep_leading_zeros_of_excel_number_format(tmp_path):
    path = write_workbook(tmp_path / "book.xlsx", x=[["sample", "diet"], [1, "milk"]])
    workbook = pytest.importorskip("openpyxl").load_workbook(path)
    workbook["x"]["A2"].number_format = "000"
    workbook.save(path)
    assert read_metadata(path).to_dict() == {"diet": {"001": "milk"}}


@pytest.mark.parametrize(("cell", "message"), [("#DIV/0!", "not a number"), ("=1+1", "formula")])
def test_invalid_sheet_cell_error_gives_location(tmp_path, cell, message):
    path = write_workbook(tmp_path / "book.xlsx", x=[*ROWS, ["s", 1, 2, cell]])
    with pytest.raises(ValueError, match=rf"book\.xlsx: sheet 'x', line 4.*{message}"):
        read_blocks(path)


@pytest.mark.parametrize("frame", [FRAME, FRAME.reset_index(names="plot")])
def test_parquet_names_come_from_the_index_or_first_column(tmp_path, frame):
    frame.to_parquet(path := tmp_path / "x.parquet")
    assert_frame_equal(read_blocks(path)["x"], FRAME)
    assert_frame_equal(read_metadata(path), FRAME)


def test_parquet_with_unique_integer_first_column_requires_option(tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([3, None], "Int64")})
    frame.to_parquet(path := tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="--no-sample-names"):
        read_blocks(path)
    table = read_blocks(path, sample_names=False)["x"]
    assert isinstance(table.index, pd.RangeIndex)
    assert_array_equal(table, [[1, 3], [2, np.nan]])


@pytest.mark.parametrize("column", [[None, "x"], [1.0, np.inf]])
def test_invalid_parquet_value_error_gives_location(tmp_path, column):
    FRAME.assign(d=column).to_parquet(path := tmp_path / "x.parquet")
    with pytest.raises(ValueError, match=r"row 2 \('NA'\), column 'd'"):
        read_blocks(path)


def test_npy_is_memory_mapped_and_npz_gives_block_per_array(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    array = read_blocks(tmp_path / "x.npy", transpose=True)["x"]
    assert isinstance(array, np.memmap)
    assert_array_equal(array, VALUES.T)
    stack = np.arange(18.0).reshape(2, 3, 3)
    np.savez(tmp_path / "x.npz", y=VALUES[0], stack=stack)
    blocks = read_blocks(tmp_path / "x.npz")
    assert_array_equal(blocks["y"], [[1.5], [0], [3]])
    assert_array_equal(blocks["stack"], stack)


@pytest.mark.parametrize(("save_array", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_pickled_arrays_raise(tmp_path, save_array, name):
    save_array(tmp_path / name, np.array([{}]))
    with pytest.raises(ValueError, match=r"(?i)x\.np.*object"):
        read_blocks(tmp_path / name)


@pytest.mark.parametrize(("prefix", "name"), [("", "run"), ("GSM1_", "GSM1")])
def test_10x_has_cells_in_rows(tmp_path, monkeypatch, prefix, name):
    monkeypatch.setitem(sys.modules, "anndata", None)
    (directory := tmp_path / "run").mkdir()
    with gzip.open(matrix_path := directory / f"{prefix}matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(VALUES.T))
    with pytest.warns(DataWarning, match="taken to have samples in columns"):
        (unlabelled,) = read_blocks(matrix_path).values()
    assert (unlabelled.X.shape, unlabelled.obs_names, unlabelled.var_names) == ((2, 3), None, None)
    (directory / f"{prefix}barcodes.tsv.gz").write_bytes(gzip.compress(b"001\nNA\n"))
    (directory / f"{prefix}genes.tsv").write_text("E1\tg\nE2\tg\nE3\th\n")
    for path in (directory, matrix_path):
        block = read_blocks(path)[name]
        assert block.X.format == "csr"
        assert_array_equal(block.X.toarray(), VALUES)
        assert (list(block.obs_names), list(block.var_names)) == (["001", "NA"], ["g", "g", "h"])
    (directory / f"{prefix}genes.tsv").write_text("E1\tg\n")
    with pytest.raises(ValueError, match=r"genes\.tsv has 1 names where the matrix needs 3"):
        read_blocks(directory)


@pytest.mark.parametrize("delimiter", "\t,;")
def test_10x_features_file_accepts_spreadsheet_delimiters(tmp_path, delimiter):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", scipy.sparse.coo_array(VALUES.T))
    (tmp_path / "barcodes.tsv").write_text("a,1\nb,1\n \n")
    rows = "E1~g~Gene Expression\nE2~h~Gene Expression\nP1~CD3~Antibody Capture\n"
    (tmp_path / "features.tsv").write_text(rows.replace("~", delimiter))
    genes, antibodies = read_blocks(tmp_path).values()
    assert (list(genes.var_names), list(antibodies.var_names)) == (["g", "h"], ["CD3"])
    assert list(genes.obs_names) == ["a,1", "b,1"]


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("suffix", ["h5ad", "h5mu"])
def test_h5ad_and_h5mu_matrices_stay_sparse(tmp_path, suffix, backed):
    path = tmp_path / f"rna.{suffix}"
    with warnings.catch_warnings(action="ignore"):
        anndata = pytest.importorskip("anndata")
        mudata = pytest.importorskip("mudata")
        data = anndata.AnnData(scipy.sparse.csr_matrix(VALUES))
        data.obs_names = ["001", "NA"]
        data.var_names = ["g", "g", "h"]
        (mudata.MuData({"rna": data}) if suffix == "h5mu" else data).write(path)
    block = read_blocks(path, backed=backed)["rna"]
    assert block.isbacked == backed
    assert_array_equal(block.X[:].toarray(), VALUES)
    assert (list(block.obs_names), list(block.var_names)) == (["001", "NA"], ["g", "g", "h"])
    block.file.close()
    with pytest.raises(ValueError, match="repeated: 'g'"):
        read_blocks(path, backed=backed, transpose=True)


@pytest.mark.parametrize(("name", "module_name"), [("x.h5ad", "anndata"), ("x.h5mu", "mudata")])
def test_missing_dependency_error_gives_install_command(tmp_path, monkeypatch, name, module_name):
    monkeypatch.setitem(sys.modules, module_name, None)
    (tmp_path / name).touch()
    with pytest.raises(ImportError, match="pip install anndata mudata"):
        read_blocks(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv.gz", "xlsx", "parquet", "npy", "npz", "mtx", "pdf"])
def test_missing_or_corrupt_file_error_contains_file_name(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    with pytest.raises(FileNotFoundError, match=path.name):
        read_blocks(path)
    path.write_text("not what the suffix says")
    with pytest.raises(ValueError, match=path.name):
        read_blocks(path)


@pytest.mark.parametrize("suffix", ["mtx", "mtx.gz"])
@pytest.mark.parametrize(
    ("symmetry", "last_line"), [(b"usual", b"1 1 2\n"), (b"general", b"1 1 5E")]
)
def test_invalid_matrix_market_file_raises(tmp_path, suffix, symmetry, last_line):
    text = (
        b"%%MatrixMarket matrix coordinate real "
        + symmetry
        + b"\n2 2 20\n"
        + b"1 1 0.5\n" * 9
        + last_line
    )
    (path := tmp_path / f"x.{suffix}").write_bytes(gzip.compress(text) if "gz" in suffix else text)
    with pytest.raises(ValueError, match="cannot be read" if symmetry == b"usual" else "line 12"):
        read_blocks(path)
