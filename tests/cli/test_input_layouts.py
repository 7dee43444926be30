"""Commands give the same scores for each layout of the same data."""

import warnings

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.cli.helpers import run_command

pytestmark = pytest.mark.filterwarnings("default::mbgpu.DataWarning")
SAMPLES = [f"s{number}" for number in range(20)]
DIETS = pd.DataFrame({"diet": ["fish", "sun"] * 10}, SAMPLES)


def run_sca(arguments, exit_code=0):
    return run_command(f"sca {arguments} --components 2 --out results --force", exit_code)


def read_result(name="shared"):
    return pd.read_csv(f"results/{name}.csv", index_col=0)


@pytest.fixture
def blocks(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    tables = {
        name: pd.DataFrame(rng.normal(size=(20, 4)), SAMPLES).add_prefix(name)
        for name in ("rna", "lipid")
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv")
    return tables


def test_long_table_and_stores_match_wide_files(blocks):
    run_sca("rna.csv lipid.csv")
    expected = read_result()
    rows = pd.concat({name: table.stack() for name, table in blocks.items()})
    rows = rows.rename_axis(["view", "sample", "feature"]).reset_index(name="value")
    rows.join(DIETS, on="sample").to_csv("all.csv", index=False)
    assert "--long 'sample,feature,value,view'" in run_sca("all.csv", 1)
    run_sca("all.csv --long sample,feature,value,view --color diet")
    assert_frame_equal(read_result(), expected)
    assert read_result("annotated-shared")["diet"].tolist() == DIETS["diet"].tolist()

    rows[rows["view"] == "rna"].to_parquet("long", partition_cols=["view"])
    run_sca("long lipid.csv --long sample,feature,value")
    assert_frame_equal(read_result(), expected)
    assert "Prefix each with its file" in run_sca("long --long a,b,c --long d,e,f", 2)


@pytest.mark.parametrize("option", ["", "--backed"])
def test_zarr_store_matches_text_file(blocks, option):
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("anndata").AnnData(blocks["rna"]).write_zarr("rna.zarr")
    run_sca("rna.csv lipid.csv")
    expected = read_result()
    run_sca(f"rna.zarr lipid.csv {option}")
    assert_frame_equal(read_result(), expected)


def test_workbook_provides_blocks_and_transposed_metadata(blocks):
    with pd.ExcelWriter("study.xlsx") as writer:
        for title, table in (blocks | {"mice": DIETS.T}).items():
            table.to_excel(writer, sheet_name=title)
    arguments = "study.xlsx --sheets rna,lipid --metadata study.xlsx"
    assert "--metadata-sheet" in run_sca(arguments, 1)
    run_sca(f"{arguments} --metadata-sheet mice --color diet")
    assert set(read_result("associations").iloc[:, 0]) == {"diet"}


def test_transpose_accepts_metadata_file(blocks):
    DIETS.T.to_csv("mice.csv")
    run_sca("rna.csv lipid.csv --metadata mice.csv --transpose mice.csv --color diet")
    assert set(read_result("associations").iloc[:, 0]) == {"diet"}
    assert "does not name" in run_sca("rna.csv lipid.csv --transpose mice.csv", 2)
