"""Small files with a large declared or decompressed size raise before memory is allocated."""

import gzip
import queue
import threading

import numpy as np
import pytest

from mbgpu.io.formats import limits
from mbgpu.io.formats.delimited import _prefetch_batches
from mbgpu.io.read import read_blocks, read_metadata


@pytest.mark.parametrize("read_file", [read_blocks, read_metadata])
@pytest.mark.parametrize(
    ("repeated_bytes", "message"),
    [(b"1", "decompresses"), (b"\n", "empty rows"), (b"#x\n", "comments")],
)
def test_highly_compressed_text_raises(tmp_path, monkeypatch, read_file, repeated_bytes, message):
    monkeypatch.setattr(limits, "MAX_COMMENT_LINES", 1_000)
    (path := tmp_path / "x.csv.gz").write_bytes(gzip.compress(repeated_bytes * 10**6) * 1_000)
    with pytest.raises(ValueError, match=rf"x\.csv\.gz: .*{message}"):
        read_file(path)


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("MAX_LINE_LENGTH", "a" * 2000),
        ("MAX_LINE_LENGTH", "# a\n" * 500),
        ("MAX_TEXT_COLUMNS", "a," * 2000),
        ("MAX_TEXT_LINES", "a\n" + "1\n" * 2000),
    ],
    ids=["line", "comments", "columns", "rows"],
)
def test_text_above_size_limit_raises(tmp_path, monkeypatch, limit, text):
    monkeypatch.setattr(limits, limit, 1_000)
    (path := tmp_path / "x.csv").write_text(text)
    with pytest.raises(ValueError, match="more than 1,000"):
        read_blocks(path)


@pytest.mark.parametrize("sizes", ["3 1000000000 1", "3 40000000 1", "3 3 1000000000"])
def test_oversized_matrix_market_header_raises(tmp_path, sizes):
    path = tmp_path / "matrix.mtx"
    path.write_text(f"%%MatrixMarket matrix coordinate real general\n{sizes}\n1 1 2\n")
    with pytest.raises(ValueError, match=r"matrix\.mtx: .*more than"):
        read_blocks(path)


def test_formatted_empty_cells_count_toward_limit(tmp_path, monkeypatch):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for row_number in range(1, 21):
        workbook.active.cell(row_number, 1, row_number / 4)
        workbook.active.cell(row_number, 16_384).number_format = "0.0"
    workbook.save(path := tmp_path / "x.xlsx")
    assert read_blocks(path)["x"].shape == (20, 1)
    monkeypatch.setattr(limits, "MAX_EMPTY_CELLS", 100_000)
    with pytest.raises(ValueError, match=r"x\.xlsx: .*empty cells"):
        read_blocks(path)


def test_compressed_or_unallocated_arrays_above_limit_raise(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_ARRAY_BYTES", 10**6)
    np.savez_compressed(tmp_path / "x.npz", np.zeros((1_000, 1_000)))
    with pytest.raises(ValueError, match="decompresses"):
        read_blocks(tmp_path / "x.npz")
    with pytest.importorskip("h5py").File(tmp_path / "x.biom", "w") as file:
        file.create_dataset("sample/ids", (10**9,), "S8")
    with pytest.raises(ValueError, match="decompresses"):
        read_blocks(tmp_path / "x.biom")


def test_closing_an_abandoned_reader_does_not_join_its_thread():
    is_closed = threading.Event()
    is_closed_first = queue.SimpleQueue()

    def generate_batches():
        yield "first"
        is_closed_first.put(is_closed.wait(timeout=10))

    batches = _prefetch_batches(generate_batches())
    assert next(batches) == "first"
    batches.close()
    is_closed.set()
    assert is_closed_first.get(timeout=20)
