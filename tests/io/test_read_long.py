"""A long table gives the blocks of its wide form, or an error that suggests `--long`."""

import re

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from mbgpu import DataWarning
from mbgpu.io.read import Choices, read_annotated, read_blocks

WIDE = pd.DataFrame([[1.5, -2.0, 3.0], [0.25, 4.0, 7.0]], ["002", "001"], ["OID1", "OID0", "NA"])
LONG = WIDE.stack().rename_axis(["sample", "feature"]).reset_index(name="value")
KEYS = list(LONG)


@pytest.fixture(params=["csv", "tsv", "xlsx", "parquet"])
def write_table(request, tmp_path):
    def write_table(table):
        path = tmp_path / f"x.{request.param}"
        if request.param == "xlsx":
            table.to_excel(path, index=False)
        elif request.param == "parquet":
            table.to_parquet(path)
        elif request.param == "tsv":
            table.to_csv(path, sep="\t", decimal=",", index=False)
        else:
            table.to_csv(path, index=False)
        return path

    return write_table


@pytest.mark.parametrize(
    "keys",
    [["SampleID", "OlinkID", "NPX"], ["R.FileName", "PG.ProteinGroups", "PG.Quantity"], KEYS],
)
def test_error_suggests_option_that_reads_known_layout(write_table, keys):
    path = write_table(LONG.set_axis(keys, axis=1))
    for transpose in (False, True):
        with pytest.raises(ValueError, match="long table") as error:
            read_blocks(path, transpose=transpose)
    option = re.search("--long '(.*?)'", str(error.value))[1]
    assert_frame_equal(read_blocks(path, long=option)["x"], WIDE)


@pytest.mark.parametrize("feature_column", ["analyte", "gene_name"])
def test_unknown_long_layout_error_suggests_long_option(write_table, feature_column):
    table = LONG.set_axis(["mouse", feature_column, "level"], axis=1)
    path = write_table(table.assign(mouse="m" + table["mouse"]))
    with pytest.raises(ValueError, match=r"long table.*--long SAMPLE,FEATURE,VALUE"):
        read_blocks(path)
    with pytest.raises(ValueError, match="no column 'levl'"):
        read_blocks(path, long=["mouse", feature_column, "levl"])


def test_wide_table_error_does_not_suggest_long_option(write_table):
    path = write_table(WIDE.assign(diet="fish").reset_index(names="sample"))
    with pytest.raises(ValueError, match="'diet'") as error:
        read_blocks(path)
    assert "long" not in str(error.value).removeprefix(str(path))
    with pytest.raises(ValueError, match="no table with all the columns 'a,b,c'"):
        read_blocks(path, annotations="diet", long=list("abc"))


def test_block_column_splits_blocks(write_table):
    lipid_rows = LONG[:2].assign(view="lipid", value=[8.0, 9.0])
    path = write_table(pd.concat([LONG.assign(view="rna"), lipid_rows], ignore_index=True))
    with pytest.raises(ValueError, match="--long 'sample,feature,value,view'"):
        read_blocks(path)
    with pytest.raises(ValueError, match=r"different values of feature 'OID1'.*block column"):
        read_blocks(path, long=KEYS)
    blocks = read_blocks(path, long=[*KEYS, "view"])
    assert list(blocks) == ["rna", "lipid"]
    assert_frame_equal(blocks["rna"], WIDE)
    assert blocks["lipid"].to_dict("index") == {"002": {"OID1": 8, "OID0": 9}}


def test_other_columns_annotate_samples_or_features(write_table):
    table = LONG.assign(dose=[1] * 3 + [5] * 3, Assay=["IL6", "TNF", "EGF"] * 2, Count=range(6))
    block = read_annotated(write_table(table), Choices(long=KEYS))["x"]
    assert block.samples.to_dict() == {"dose": {"002": 1, "001": 5}}
    assert block.features.to_dict() == {"Assay": {"OID1": "IL6", "OID0": "TNF", "NA": "EGF"}}
    assert "left out 'Count'" in block.notes[0]


def test_feature_can_be_an_annotation(write_table):
    block = read_annotated(write_table(LONG), Choices(long=KEYS, annotations=["OID0"]))["x"]
    assert_frame_equal(block.table, WIDE.drop(columns="OID0"))
    assert block.samples["OID0"].tolist() == [-2, 4]


def test_equal_duplicates_merge_and_absent_pairs_are_missing(write_table):
    path = write_table(LONG.iloc[[0, 0, 1, 2, 3, 4]].reset_index(drop=True))
    with pytest.warns(DataWarning) as recorded_warnings:
        table = read_blocks(path, long=KEYS)["x"]
    assert_frame_equal(table, WIDE.replace(7, np.nan))
    assert "merged 1 row" in str(recorded_warnings[0].message)
    assert "1 of 6 pairs" in str(recorded_warnings[1].message)


def test_annotations_option_excludes_conflicting_control(write_table):
    controls = pd.DataFrame({"sample": "CTRL", "feature": "OID0", "value": [1.0, 2.0]})
    path = write_table(pd.concat([LONG, controls], ignore_index=True))
    with pytest.raises(ValueError, match=r"(lines 8 and 9|rows 7 and 8).*--annotations 'CTRL'"):
        read_blocks(path, long=KEYS)
    block = read_annotated(path, Choices(long=KEYS, annotations=["CTRL"]))["x"]
    assert_frame_equal(block.table, WIDE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": ["1", "Filtered", "3", "4", "5", "6"]}, "column 'value'.* a number"),
        ({"feature": ["a", "b", "", "a", "b", "c"]}, "column 'feature': the name is empty"),
    ],
)
def test_invalid_cell_error_gives_location(write_table, changes, message):
    with pytest.raises(ValueError, match=message):
        read_blocks(write_table(LONG.assign(**changes)), long=KEYS)


def test_rows_may_span_batches_in_any_order(tmp_path, rng, monkeypatch):
    wide = pd.DataFrame(rng.normal(size=(30, 40))).rename(index="s{}".format, columns="g{}".format)
    rows = wide.stack().rename_axis(KEYS[:2]).reset_index(name="value")
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "x.csv")
    monkeypatch.setattr("mbgpu.io.formats.delimited._CHUNK_LENGTH", 5_000)
    table = read_blocks(tmp_path / "x.csv", long=KEYS)["x"]
    assert_frame_equal(table, wide, check_like=True, check_exact=True)


def test_parquet_index_levels_are_columns(tmp_path):
    LONG.set_index(KEYS[:2]).to_parquet(path := tmp_path / "x.parquet")
    with pytest.raises(ValueError, match="long table"):
        read_blocks(path)
    assert_frame_equal(read_blocks(path, long=KEYS)["x"], WIDE)


def test_headings_may_differ_in_letter_case(write_table):
    assert_frame_equal(
        read_blocks(write_table(LONG.rename(columns=str.upper)), long=KEYS)["x"], WIDE
    )


def test_similar_names_raise_unless_one_sample_has_both(write_table):
    path = write_table(LONG.assign(feature=["a", "b", "c", "A", "b", "c"]))
    with pytest.raises(ValueError, match=r"spellings of one name.*--as-data 'a,A'"):
        read_blocks(path, long=KEYS)
    assert read_annotated(path, Choices(long=KEYS, as_data=["a", "A"]))["x"].table.shape == (2, 4)
    path = write_table(LONG.assign(feature=["dl", "Dl", "c"] * 2))
    assert list(read_blocks(path, long=KEYS)["x"]) == ["dl", "Dl", "c"]


@pytest.mark.parametrize(("has_sample_names", "feature_count"), [(True, 3), (False, 30)])
def test_repeated_measures_error_does_not_suggest_long_option(
    write_table, rng, has_sample_names, feature_count
):
    table = pd.DataFrame(rng.normal(size=(12, feature_count))).add_prefix("g")
    table.insert(0, "visit", ["pre", "post"] * 6)
    table.insert(0, "donor", [f"p{index // 2}" for index in range(12)])
    if has_sample_names:
        table.insert(0, "sample", [f"s{index}" for index in range(12)])
    with pytest.raises(ValueError, match="--annotations") as error:
        read_blocks(write_table(table))
    assert "--long" not in str(error.value)


@pytest.mark.parametrize(
    ("samples", "features"), [([101, 102, 103], ["a", "b"]), (["a", "b", "c"], [400.5, 401.5])]
)
def test_numeric_key_error_suggests_long_option(write_table, samples, features):
    keys = pd.MultiIndex.from_product([samples, features], names=["patient", "analyte"])
    table = pd.Series(np.arange(6) + 0.5, keys, name="level").reset_index()
    with pytest.raises(ValueError, match="Pass --long SAMPLE,FEATURE,VALUE"):
        read_blocks(write_table(table))
