"""Zarr stores, Parquet directories, Matrix Market, 10x ATAC and BIOM 2.0."""

import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from mbgpu.io.read import read_annotated, read_blocks, read_metadata

VALUES = np.array([[1.5, 0.0, 3.0], [0.0, 5.0, 6.0]])
FRAME = pd.DataFrame(VALUES, ["001", "é"], ["a", "b", "c"])


@pytest.fixture
def read_matrix(tmp_path):
    def read_matrix(qualifiers, body):
        path = tmp_path / "x.mtx"
        path.write_text(f"%%MatrixMarket matrix {qualifiers}\n% comment\n{body}")
        return read_blocks(path, transpose=True)["x"].X.toarray()

    return read_matrix


@pytest.mark.parametrize(
    ("qualifiers", "body", "expected"),
    [
        ("coordinate integer general", "2 2 2\n1 1 1e+05\n2 1 1.7", [[1e5, 0], [1.7, 0]]),
        ("coordinate integer general", "1 2 2\n1 1 1e+05\n\n1\t2\t-3 \n", [[100_000, -3]]),
        ("array integer general", "2 1\n1e+05\n1.7\n", [[1e5], [1.7]]),
        ("coordinate real symmetric", "2 2 2\n1 1 .5\n2 1 3\n", [[0.5, 3], [3, 0]]),
        ("coordinate pattern general", "1 2 1\n1 2\n", [[0.0, 1.0]]),
        ("coordinate complex general", "1 1 1\n1 1 2 3\n", [[2 + 3j]]),
    ],
)
def test_matrix_market_values_are_exact(read_matrix, qualifiers, body, expected):
    assert_array_equal(read_matrix(qualifiers, body), np.array(expected), strict=True)


@pytest.mark.parametrize("valid_count", [0, 400_000])
@pytest.mark.parametrize("entry", ["1 1 1,5", "1 1 1D3", "1 1 2x", "1 1 2 3", "1 1.5 4", "1 1"])
def test_invalid_matrix_market_entry_is_located(read_matrix, entry, valid_count):
    body = f"2 2 {valid_count + 1}\n" + "2 2 1\n" * valid_count + entry
    with pytest.raises(ValueError, match=f"line {valid_count + 4}: '{entry}' is not an entry"):
        read_matrix("coordinate real general", body)


@pytest.mark.parametrize(
    ("qualifiers", "message"),
    [("pattern general", "not an entry"), ("real symmetric", "occur twice")],
)
def test_entries_that_contradict_the_header_raise(read_matrix, qualifiers, message):
    with pytest.raises(ValueError, match=message):
        read_matrix(f"coordinate {qualifiers}", "2 2 2\n1 2 3\n2 1 3\n")


@pytest.mark.parametrize(
    ("file_name", "preamble"),
    [("peaks.bed", ""), ("peaks.bed.gz", "# id=x\ntrack name=p\n"), ("features.tsv", "")],
)
def test_10x_atac_peaks_are_named_by_interval(tmp_path, file_name, preamble):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", scipy.sparse.coo_array(VALUES.T))
    (tmp_path / "barcodes.tsv").write_text("AA-1\nAC-1\n")
    content = (preamble + "chr1\t10\t20\nchr1\t30\t1e+05\nchrX\t10\t20\n").encode()
    (tmp_path / file_name).write_bytes(gzip.compress(content) if "gz" in file_name else content)
    (block,) = read_blocks(tmp_path).values()
    assert list(block.var_names) == ["chr1:10-20", "chr1:30-100000", "chrX:10-20"]
    assert_array_equal(block.X.toarray(), VALUES)


@pytest.mark.parametrize("sample_records", [[{"site": "gut"}, None], None])
def test_biom_2_0_metadata_is_json(tmp_path, sample_records):
    matrix = scipy.sparse.csr_matrix(VALUES.T)
    with pytest.importorskip("h5py").File(tmp_path / "x.biom", "w") as file:
        file["sample/ids"] = list(FRAME.index)
        file["observation/ids"] = list(FRAME)
        file["sample/metadata"] = [json.dumps(sample_records)]
        file["observation/metadata"] = [json.dumps([{"taxonomy": ["k", x]} for x in FRAME])]
        for key in ("data", "indices", "indptr"):
            file[f"observation/matrix/{key}"] = getattr(matrix, key)
    block = read_annotated(tmp_path / "x.biom")["x"]
    assert_array_equal(block.table.X.toarray(), VALUES)
    assert block.features["taxonomy"].tolist() == ["k; a", "k; b", "k; c"]
    assert block.samples.loc["001"].tolist() == (["gut"] if sample_records else [])


@pytest.mark.parametrize("storage", ["column", "dictionary", "index"])
def test_parquet_bytes_are_decoded(tmp_path, storage):
    names = [name.encode() for name in FRAME.index]
    path = tmp_path / "x.parquet"
    if storage == "index":
        FRAME.set_axis(names).rename(columns=str.encode).to_parquet(path)
    else:
        column = pa.array(names).dictionary_encode() if storage == "dictionary" else names
        pq.write_table(pa.table({"sample": column, **FRAME.to_dict("list")}), path)
    assert_frame_equal(read_blocks(path)["x"], FRAME)
    assert_frame_equal(read_metadata(path), FRAME)


@pytest.mark.parametrize("is_named", [True, False])
def test_parquet_parts_are_concatenated_in_numeric_order(tmp_path, rng, is_named):
    expected = pd.DataFrame(rng.normal(size=(12, 2)), columns=["a", "b"])
    expected = expected.rename(index="s{}".format) if is_named else expected
    (directory := tmp_path / "x.parquet").mkdir()
    (directory / "_SUCCESS").touch()
    (directory / ".part.0.parquet.crc").touch()
    for number in range(12):
        part = expected[number : number + 1]
        part.to_parquet(directory / f"part.{number}.parquet", index=is_named)
    assert_frame_equal(read_blocks(directory)["x"], expected)


@pytest.mark.parametrize("keys", [["batch"], ["sample", "batch"]])
def test_parquet_partition_keys_are_names_or_annotations(tmp_path, keys):
    table = FRAME.reset_index(names="sample").assign(batch=[1, 2])
    table.to_parquet(tmp_path / "x", partition_cols=keys, index=False)
    block = read_annotated(tmp_path / "x")["x"]
    assert_frame_equal(block.table, FRAME, check_like=True)
    assert block.samples["batch"].to_dict() == {"001": "1", "é": "2"}


def test_parquet_parts_with_different_columns_raise(tmp_path):
    FRAME[["a"]].to_parquet(tmp_path / "lipid.parquet")
    FRAME.to_parquet(tmp_path / "rna.parquet")
    with pytest.raises(ValueError, match="differ in the columns 'b', 'c'"):
        read_blocks(tmp_path)


def test_unknown_directory_error_lists_formats(tmp_path):
    with pytest.raises(ValueError, match=r"Zarr.*Parquet.*10x"):
        read_blocks(tmp_path)


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_array_is_a_block(tmp_path, zarr_format, backed):
    zarr = pytest.importorskip("zarr")
    zarr.save_array(tmp_path / "x.zarr", VALUES, zarr_format=zarr_format)
    array = read_blocks(tmp_path / "x.zarr", backed=backed)["x"]
    assert isinstance(array, zarr.Array if backed else np.ndarray)
    assert_array_equal(array[...], VALUES)
    transposed = read_blocks(tmp_path / "x.zarr", backed=backed, transpose=True)["x"]
    assert_array_equal(transposed, VALUES.T)


def test_other_zarr_group_error_lists_members(tmp_path):
    pytest.importorskip("zarr").save_group(tmp_path / "x.zarr", rna=VALUES, time=VALUES[0])
    with pytest.raises(ValueError, match="group of 'rna', 'time'"):
        read_blocks(tmp_path / "x.zarr")
    assert_array_equal(read_blocks(tmp_path / "x.zarr/rna")["rna"], VALUES)


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("is_multimodal", [False, True])
def test_zarr_anndata_keeps_layers_and_annotations(tmp_path, is_multimodal, backed):
    with warnings.catch_warnings(action="ignore"):
        anndata = pytest.importorskip("anndata")
        data = anndata.AnnData(FRAME, layers={"counts": scipy.sparse.csr_matrix(2 * VALUES)})
        if is_multimodal:
            data = pytest.importorskip("mudata").MuData({"rna": data, "adt": data.copy()})
        data.obs["diet"] = ["fish", "sun"]
        data.write_zarr(tmp_path / "rna.zarr")
    blocks = read_annotated(tmp_path / "rna.zarr", backed=backed)
    assert list(blocks) == (["rna", "adt"] if is_multimodal else ["rna"])
    table = blocks["rna"].table
    assert isinstance(table.X, np.ndarray) != backed
    assert_frame_equal(pd.DataFrame(table.X[...], table.obs_names, table.var_names), FRAME)
    assert_array_equal(table.layers["counts"][:].toarray(), 2 * VALUES)
    assert blocks["rna"].samples["diet"].tolist() == ["fish", "sun"]


def test_dask_row_numbers_are_not_names(tmp_path, rng):
    expected = pd.DataFrame(rng.normal(size=(6, 2)), columns=["a", "b"])
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(expected, npartitions=3)
    dask_frame.to_parquet(tmp_path / "x")
    assert_frame_equal(read_blocks(tmp_path / "x")["x"], expected, check_index_type=True)
