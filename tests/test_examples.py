import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.filterwarnings(
    "ignore::mbgpu.DataWarning", "ignore:FigureCanvasAgg is non-interactive"
)


@pytest.fixture
def example(monkeypatch, tmp_path, request):
    if "data" in request.fixturenames:
        monkeypatch.setenv("MBGPU_DATA", str(request.getfixturevalue("data")))

    def run(name, *files):
        monkeypatch.setattr("sys.argv", [name, *map(str, files), str(tmp_path / "figure.png")])
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))

    yield run
    plt.close("all")


def test_the_ordinary_gsvd_collapses_as_components_become_common(example):
    table = example("gsvd_simulation")["table"]
    assert table["fit", "ordinary GSVD"][1] > 0.7
    assert table["fit", "ordinary GSVD"][0] < 0.35
    assert_allclose(table["fit", "adapted GSVD"], table["fit", "DISCO"])
    assert table["fit", "DISCO"].min() > 0.8
    assert table["congruence", "DISCO"].min() > table["congruence", "ordinary GSVD"][0] + 0.1


def test_menke(example):
    assert min(example("menke")["congruences"]) > 0.97


def test_two_omics(example, data):
    model = example("two_omics")["model"]
    assert (model.summary()["kind"] == "common").sum() == 2
    assert_allclose(model.explained_["C1"], [0.5474, 0.6189], atol=1e-3)


def test_nutrimouse(example, data):
    results = example("nutrimouse")
    assert results["performance"].error < 0.15
    assert (results["markers"].query("block == 'lipid'")["frequency"] > 0.8).any()


def test_soil(example, data):
    results = example("soil")
    assert results["test"].p_value == 0.001
    assert results["intervals"].x_weights["C1", "lower"].iloc[0] > 0.65


def test_eeg_blinks(example, data):
    results = example("eeg_blinks")
    assert results["peaks"] == ["Fp1", "Fp2", "F3"]
    peaks = pd.DataFrame(results["both"]).abs().max()
    assert peaks["cleaned"] < 0.5 * peaks["recorded"]


def test_jade(example):
    assert example("jade")["matches"].min() > 0.99


def test_multiclass_csp(example):
    accuracy = example("multiclass_csp")["accuracy"]
    assert accuracy["ajd"] > 0.95 > 0.8 > accuracy["jadoc"]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_the_manuals_code_runs_and_its_links_lead_somewhere(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    targets = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    # Last, since code that imports an absent optional package skips the rest of the test.
    for code in re.findall(r"```python\n(.*?)```", text, flags=re.S):
        exec(code, names)
    plt.close("all")
