"""The commands match names and labels as the estimators do, and keep the precision of y."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from tests.cli.helpers import read_table, run_command
from tests.labels.test_name_variants import (
    DECOMPOSED_NAMES,
    GROUPS,
    LABELS,
    R_NAMES,
    SAMPLE_NAMES,
    add_trailing_spaces,
)

pytestmark = pytest.mark.filterwarnings("default::mbgpu.DataWarning")
OPTIONS = "--metadata samples.csv --folds 3 --repeats 1 --keep 3"
CLASSIFY = f"block-plsda a.csv b.csv --labels kind {OPTIONS}"


@pytest.fixture
def tables(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mbgpu.cli.run.write_report", lambda *_, **__: None)
    effect = 1.0 * (LABELS == "a").to_numpy()[:, None]
    tables = {
        name: pd.DataFrame(rng.normal(size=(40, 4)) + effect, SAMPLE_NAMES).add_prefix(
            f"{name}\u00e9"
        )
        for name in "ab"
    }
    size = tables["a"].iloc[:, 0] + 0.3 * rng.normal(size=40)
    tables["samples"] = pd.DataFrame({"kind": LABELS, "donor": GROUPS, "size": size})
    for name, table in tables.items():
        table.to_csv(f"{name}.csv")
    return tables


@pytest.mark.parametrize("decomposed_file", ["a", "b", "samples"])
def test_unicode_form_does_not_change_results(tables, decomposed_file):
    tables["samples"].loc["ko-0", "kind"] = None
    tables["samples"].to_csv("samples.csv")
    run_command(f"{CLASSIFY} --groups donor --out expected")
    tables["samples"]["donor"] = add_trailing_spaces(GROUPS)
    tables["samples"].to_csv("samples.csv")
    tables[decomposed_file].set_axis(DECOMPOSED_NAMES).to_csv(f"{decomposed_file}.csv")
    assert "Dropped 1 sample(s)" in run_command(f"{CLASSIFY} --groups donor --out result")
    for name in ("errors", "held-out", "scores", "associations", "weights-b"):
        result, expected = (
            read_table(f"{directory}/{name}.csv") for directory in ("result", "expected")
        )
        assert_frame_equal(result.reset_index(drop=True), expected.reset_index(drop=True))
    run_command("apply expected a.csv b.csv --metadata samples.csv --labels kind --out applied")
    assert read_table("applied/errors.csv")["samples"].tolist() == [19, 20]


def test_unicode_form_does_not_change_unsupervised_results(tables):
    command = "sca a.csv b.csv --metadata samples.csv --groups donor --components 2"
    run_command(f"{command} --out expected")
    tables["b"].set_axis(DECOMPOSED_NAMES).to_csv("b.csv")
    run_command(f"{command} --out result")
    for name in ("associations", "shared"):
        assert_frame_equal(read_table(f"result/{name}.csv"), read_table(f"expected/{name}.csv"))


def test_metadata_name_column_is_found_in_any_unicode_form(tables):
    for name in "ab":
        tables[name][16:].to_csv(f"{name}.csv")
    metadata = tables["samples"].assign(animal=DECOMPOSED_NAMES)
    metadata.to_csv("samples.csv", index=False)
    run_command(f"{CLASSIFY} --out result")
    assert read_table("result/errors.csv")["samples"].tolist() == [12, 12]


@pytest.mark.parametrize("renamed_file", ["a", "b", "samples"])
@pytest.mark.parametrize("names", [R_NAMES, [name.upper() for name in SAMPLE_NAMES]])
def test_near_matches_are_reported(tables, renamed_file, names):
    tables[renamed_file].set_axis(names).to_csv(f"{renamed_file}.csv")
    for command in (CLASSIFY, "sca a.csv b.csv --metadata samples.csv"):
        output = run_command(f"{command} --out result", 1)
        assert "'ko-0' in " in output
        assert f"{names[0]!r} in " in output


def test_apply_matches_unicode_form_and_reports_letter_case(tables):
    tables["a"].rename(columns={"a\u00e90": "valine"}).to_csv("a.csv")
    run_command(f"block-pls a.csv b.csv --response size {OPTIONS} --out model")
    run_command("apply model a.csv --out expected")
    decomposed = read_table("a.csv").rename(columns=lambda name: name.replace("\u00e9", "e\u0301"))
    decomposed.to_csv("new.csv")
    run_command("apply model new.csv --out result")
    assert_allclose(read_table("result/predictions.csv"), read_table("expected/predictions.csv"))
    for path in ("a.csv", "new.csv"):
        decomposed.rename(columns={"valine": "Valine"}).to_csv(path)
        output = run_command(f"apply model {path} --out failed", 1)
        assert (
            "'valine' in the model and 'Valine' in the block differ only in letter case" in output
        )


def test_target_among_features_is_detected_in_any_unicode_form(tables):
    target = (
        tables["a"].iloc[16:, :1].set_axis(DECOMPOSED_NAMES[16:]).set_axis(["ae\u03010"], axis=1)
    )
    target.to_csv("target.csv")
    assert "also a feature" in run_command("block-pls a.csv --response target.csv --out result", 1)


@pytest.mark.parametrize(("offset", "factor"), [(1.7e9, 30), (0, 1e200), (0, 1e-200)])
def test_response_offset_and_magnitude_do_not_change_errors(tables, offset, factor):
    tables["a"].astype(np.float32).to_parquet("a.parquet")
    for name, size in [
        ("expected", tables["samples"]["size"]),
        ("result", offset + factor * tables["samples"]["size"]),
    ]:
        size.to_csv("samples.csv")
        run_command(f"block-pls a.parquet --response size {OPTIONS} --out {name}")
        run_command(
            f"apply {name} a.parquet --metadata samples.csv --response size --out {name}-applied"
        )
    assert_allclose(read_table("result/errors.csv"), read_table("expected/errors.csv"), rtol=1e-5)
    errors = read_table("result-applied/errors.csv") / [factor, 1]
    assert_allclose(errors, read_table("expected-applied/errors.csv"), rtol=1e-5)


def test_block_with_one_class_has_no_reported_error(tables):
    tables["b"][LABELS == "a"].to_csv("b.csv")
    output = run_command(f"{CLASSIFY} --out result")
    assert read_table("result/errors-by-block.csv")["error"].isna().tolist() == [False, False, True]
    assert "nan%" not in output


def test_unknown_layer_error_lists_named_layers(tables):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(tables["a"], layers={"counts": tables["a"]}).write_h5ad("a.h5ad")
    assert "its layers are: 'counts'. " in run_command("sca a.h5ad --layer logs --out result", 1)
