"""Metadata in workbooks with several sheets, and with samples in columns."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from mbgpu import DataWarning
from mbgpu.io.read import read_blocks, read_metadata

SAMPLES = ["s1", "s2", "s3"]
METADATA = pd.DataFrame({"diet": ["fish", np.nan, "sun"], "age": [1.5, 2, 3]}, SAMPLES)
LEGEND = pd.DataFrame({"meaning": ["what it ate", "in years", 2]}, ["diet", "age", "version"])


def write_workbook(path, sheets):
    with pd.ExcelWriter(path) as writer:
        for title, table in sheets.items():
            table.to_excel(writer, sheet_name=title, index_label="name")
    return path


@pytest.mark.parametrize(
    ("title", "notes", "samples"),
    [("Read me", LEGEND, None), ("Notizen", LEGEND[[]], None), ("Legende", LEGEND, SAMPLES)],
)
def test_documentation_sheet_is_skipped(tmp_path, title, notes, samples):
    path = write_workbook(tmp_path / "x.xlsx", {title: notes, "Mice": METADATA})
    assert_frame_equal(read_metadata(path, samples), METADATA)


@pytest.mark.parametrize("samples", [None, SAMPLES])
def test_ambiguous_sheets_require_sheet_option(tmp_path, samples):
    path = write_workbook(tmp_path / "x.xlsx", {"old": METADATA[:2], "new": METADATA})
    with pytest.raises(ValueError, match=r"'old', 'new'.*--metadata-sheet"):
        read_metadata(path, samples)
    assert_frame_equal(read_metadata(path, samples, sheet="new"), METADATA)
    with pytest.raises(ValueError, match="sheet 'newer'; it has 'old', 'new'"):
        read_metadata(path, samples, sheet="newer")


def test_block_sheets_can_be_selected(tmp_path):
    ages = METADATA[["age"]]
    path = write_workbook(tmp_path / "x.xlsx", {"README": LEGEND, "ages": ages})
    with pytest.warns(DataWarning, match="'README' is documentation"):
        assert_frame_equal(read_blocks(path)["x"], ages)
    path = write_workbook(tmp_path / "x.xlsx", {"Legende": LEGEND, "ages": ages})
    with pytest.raises(ValueError, match=r"sheet 'Legende'.*--sheets"):
        read_blocks(path)
    assert_frame_equal(read_blocks(path, sheets="ages")["x"], ages)
    with pytest.raises(ValueError, match="sheet 'agse'"):
        read_blocks(path, sheets=["ages", "agse"])


@pytest.mark.parametrize("names", [SAMPLES, ["1", "2", "3"]])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_samples_may_be_in_columns(tmp_path, suffix, names):
    expected = METADATA.set_axis(names)
    path = tmp_path / f"x.{suffix}"
    getattr(expected.T.astype("string"), f"to_{suffix}".replace("xlsx", "excel"))(path)
    assert_frame_equal(read_metadata(path, names), expected)
    assert_frame_equal(read_metadata(path, transpose=True), expected)


def test_header_with_a_sample_name_does_not_transpose(tmp_path):
    expected = METADATA.rename(columns={"age": "s1"})
    expected.to_csv(tmp_path / "x.csv")
    assert_frame_equal(read_metadata(tmp_path / "x.csv", SAMPLES), expected)


def test_transposed_variables_need_unique_names(tmp_path):
    (tmp_path / "x.csv").write_text("sample,s1,s2\ndiet,a,b\ndiet,c,d\n")
    with pytest.raises(ValueError, match="line 3, column 1: the row needs a unique name"):
        read_metadata(tmp_path / "x.csv", SAMPLES)


def test_transposed_variable_names_must_be_first(tmp_path):
    (tmp_path / "x.csv").write_text("s1,s2,s3,variable\na,b,c,diet\n")
    with pytest.raises(ValueError, match="the first is sample 's1'"):
        read_metadata(tmp_path / "x.csv", SAMPLES)
