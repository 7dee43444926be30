"""`block-plsda`, `block-pls`, and `apply` with their models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from tests.cli.helpers import read_table, run_command

pytestmark = pytest.mark.filterwarnings("default::mbgpu.DataWarning")
FAST_OPTIONS = "--folds 3 --repeats 1 --keep 3"
SAMPLE_NAMES = [f"s{number:02}" for number in range(45)]
LABELS = np.array(["Basal", "Her2", "LumA"] * 15)


@pytest.fixture
def dataset(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mbgpu.cli.fit._report_fit", lambda *_, **__: None)  # See test_report.py.
    effects = 6.0 * (LABELS[:, None] == ["Basal", "Her2"])
    blocks = {}
    for name, n_features in [("a", 20), ("b", 12)]:
        values = rng.normal(size=(45, n_features))
        values[:, :2] += effects
        blocks[name] = pd.DataFrame(values, SAMPLE_NAMES).add_prefix(name)
        blocks[name].to_csv(f"{name}.csv")
    table = pd.DataFrame(
        {"kind": LABELS, "size": blocks["a"]["a5"] + blocks["b"]["b5"]}, SAMPLE_NAMES
    )
    table[::-1].to_csv("samples.csv", index_label="sample")
    return blocks, table


def write_labels(labels):
    pd.DataFrame({"group": labels}, SAMPLE_NAMES).to_csv("labels.csv", index_label="sample")


def test_block_plsda_and_apply_match_estimator(dataset):
    blocks, table = dataset
    run_command(
        "block-plsda a.csv b.csv --metadata samples.csv --labels Kind --folds 3 --repeats 1 --out r"
    )
    model = mbgpu.BlockPLSDA(2, keep="auto", cv=3, n_repeats=1).fit(blocks, table["kind"])
    performance = model.performance(blocks, table["kind"], cv=3)
    assert_allclose(read_table("r/confusion.csv"), performance.confusion)
    assert_allclose(read_table("r/errors.csv")["error"], performance.by_target)
    assert_allclose(read_table("r/scores-b.csv"), model.score_tables()["b"], atol=1e-9)
    markers = read_table("r/markers.csv")
    assert list(markers.index) == list(model.markers()["feature"])
    assert (markers.loc[["a0", "a1", "b0", "b1"], "frequency"] == 1).all()

    panel = blocks["b"][markers.index[markers["block"] == "b"].unique()]
    panel.set_axis([f"new {k}" for k in range(45)]).to_csv("new.csv")
    true_labels = ["other", "", *np.char.lower(LABELS[2:])]
    pd.Series(true_labels, [f"new {k}" for k in range(45)], name="kind").to_csv("truth.csv")
    output = run_command("apply r new.csv --labels truth.csv --out n")
    assert list(read_table("n/predictions.csv")["predicted"]) == list(
        model.predict({"b": blocks["b"]})
    )
    assert read_table("n/errors.csv").to_dict("list") == {
        "samples": [14, 14, 15, 1],
        "error": [0, 0, 0, 1],
    }
    assert read_table("n/confusion.csv").loc["other", "Basal"] == 1
    assert "training sample" not in output
    assert "training sample" in run_command(
        "apply r b.csv --metadata samples.csv --labels kind --out m"
    )
    Path("r/held-out.csv").unlink()
    assert "was not checked" in run_command(
        "apply r b.csv --metadata samples.csv --labels kind --out k"
    )
    assert "requires a BlockPLS model" in run_command("apply r b.csv --response size --out e", 2)


def test_cross_validated_error_is_at_chance_for_unrelated_labels(dataset, rng):
    pd.DataFrame(rng.normal(size=(45, 300)), SAMPLE_NAMES).add_prefix("n").to_csv("noise.csv")
    run_command("block-plsda noise.csv --metadata samples.csv --labels kind --keep 20 --out r")
    assert read_table("r/errors.csv")["error"].mean() > 0.5
    run_command("apply r noise.csv --metadata samples.csv --labels kind --out n")
    assert read_table("n/errors.csv")["error"].mean() < 0.1


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["", "NA", "luma ", " BASAL", *LABELS[4:]], {"Basal": 14, "Her2": 14, "LumA": 15}),
        (["", "1.0", *[2, 10, 1] * 14, 2], {"1": 15, "2": 15, "10": 14}),
        ([0.5, 1, 2.5] * 15, {"0.5": 15, "1": 15, "2.5": 15}),
        (["AA", "Aa", "aa"] * 15, {"AA": 15, "Aa": 15, "aa": 15}),
        (["none", "low\u00a0dose", "low  dose"] * 15, {"low dose": 30, "none": 15}),
        ([True, False, False] * 15, {"False": 30, "True": 15}),
    ],
)
def test_label_spellings_are_normalized(dataset, labels, classes):
    write_labels(labels)
    output = run_command(f"block-plsda a.csv b.csv --labels labels.csv {FAST_OPTIONS} --out r")
    assert list(read_table("r/errors.csv")["samples"].items()) == list(classes.items())
    assert ("without a label" in output) == (sum(classes.values()) < 45)
    run_command("apply r a.csv --labels labels.csv --out n")
    assert list(read_table("n/errors.csv")["samples"].items()) == list(classes.items())


def test_repeated_measurements_without_groups_add_note(dataset):
    table = dataset[1].assign(subject=np.arange(45) % 15, batch=np.arange(45) // 5)
    table.to_csv("samples.csv")
    command_line = (
        f"block-plsda a.csv --metadata samples.csv --labels kind {FAST_OPTIONS} --force --out r"
    )
    assert "pass --groups subject." in run_command(command_line)
    assert "--groups" not in run_command(f"{command_line} --groups subject")
    table.drop(columns="subject").to_csv("samples.csv")
    assert "--groups" not in run_command(command_line)


def test_exact_labels_are_case_sensitive(dataset):
    write_labels(["A", "a", "b"] * 15)
    assert "Merged 'a' into 'A'" in run_command(
        f"block-plsda a.csv --labels labels.csv {FAST_OPTIONS} --out r"
    )
    run_command(f"block-plsda a.csv --labels labels.csv --exact-labels {FAST_OPTIONS} --out e")
    assert list(read_table("e/errors.csv").index) == ["A", "a", "b"]


def test_target_column_is_excluded_from_features(dataset):
    dataset[0]["a"].assign(group=[0, 1, 1] * 15).to_csv("with.csv")
    run_command(f"block-plsda with.csv --labels group {FAST_OPTIONS} --out r")
    assert list(read_table("r/weights-with.csv").index) == list(dataset[0]["a"].columns)
    write_labels([0, 1, 1] * 15)
    assert "also a feature" in run_command("block-plsda with.csv --labels labels.csv --out e", 1)
    assert "also a feature" in run_command("block-pls a.csv b.csv --response b.csv --out e", 1)


def test_unnamed_samples_are_paired_by_position(dataset):
    np.save("plain.npy", dataset[0]["a"].to_numpy())
    write_labels(["", *LABELS[1:]])
    assert "by position" in run_command(
        f"block-plsda plain.npy --labels labels.csv {FAST_OPTIONS} --out r"
    )
    assert list(read_table("r/errors.csv")["samples"]) == [14, 15, 15]
    assert read_table("r/errors.csv")["error"].max() < 0.1
    run_command("apply r plain.npy --labels labels.csv --out n")
    assert list(read_table("n/predictions.csv")["predicted"]) == list(LABELS)


def test_block_pls_and_apply_recover_response(dataset):
    blocks, table = dataset
    table.assign(size=table["size"].mask(table.index == "s03")).to_csv("samples.csv")
    command_line = (
        "block-pls a.csv b.csv --metadata samples.csv --response size --keep a:1 --keep b:1"
    )
    assert "'s03'" in run_command(f"{command_line} --components 1 --out r")
    assert list(read_table("r/markers.csv").index) == ["a5", "b5"]
    assert read_table("r/errors.csv").loc["size", "error"] < 1e-9
    run_command("apply r b.csv a.csv --metadata samples.csv --response size --out n")
    assert_allclose(read_table("n/predictions.csv")["size"], table["size"], atol=1e-6)
    assert read_table("n/errors.csv").loc["size", "R2"] == pytest.approx(1)
    blocks["b"].iloc[:, :2].to_csv("two.csv")
    run_command(f"block-pls a.csv --response two.csv {FAST_OPTIONS} --out t")
    assert list(read_table("t/errors.csv").index) == ["b0", "b1"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("block-plsda --metadata samples.csv --labels size", "use block-pls"),
        ("block-plsda --metadata samples.csv --labels type", "no column 'type'; it has 'kind'"),
        ("block-plsda --labels samples.csv", "--metadata samples.csv --labels COLUMN"),
        ("block-plsda --labels bare.csv", "a column of sample names"),
        ("block-pls --metadata samples.csv --response kind", "'Basal' for sample 's00'"),
    ],
)
def test_invalid_target_error_names_cause(dataset, command_line, message):
    Path("bare.csv").write_text("\n".join(["kind", *LABELS]))
    assert message in run_command(f"{command_line} a.csv --out r", 1)
