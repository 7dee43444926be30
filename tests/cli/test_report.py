import base64
import html
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import mbgpu
from mbgpu.cli import conclusions, report
from mbgpu.simulate import linked_blocks, linked_compositions, similar_matrices
from tests.cli.helpers import run_command

pytestmark = pytest.mark.filterwarnings("default::mbgpu.DataWarning")
EMPTY_TABLE = pd.DataFrame()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_report(command_line):
    run_command(f"{command_line} --out r")
    return Path("r/report.html").read_text("utf-8")


def extract_claims(page):
    return list(map(html.unescape, re.findall("<strong>(.*?)</strong>", page)))


def extract_figure_texts(page):
    """Return the texts of all figures, and assert that these contain only shapes and text."""
    sources = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    assert len(sources) == page.count("<img") > 0
    roots = [ElementTree.fromstring(base64.b64decode(source)) for source in sources]
    elements = [element for root in roots for element in root.iter()]
    assert not {element.tag.rpartition("}")[2] for element in elements} & {"image", "script", "b"}
    return {element.text for element in elements if element.tag.endswith("}text")}


def join_claims(model, evaluation=None):
    return " ".join(
        conclusion.claim
        for conclusion in conclusions.describe_fit(model, EMPTY_TABLE, evaluation=evaluation)
    )


def test_report_starts_with_conclusions_and_escapes_names(rng):
    a, b = linked_blocks(40, [15, 10], [[1, 1], [1, 0]], noise=0.05)
    names = ["<script>x</script>", "$a$ & $b$", "遺伝子", "bell\a", "long" * 100]
    samples = pd.Index([f"s{i}" for i in range(40)], name="sample")
    pd.DataFrame(a * ([3] * 5 + [1] * 10), samples, [*names, *"efghijklmn"]).to_csv("<b>$1$.csv")
    pd.DataFrame(b, samples).add_prefix("b").to_csv("b.csv")
    metadata = {"<b>": np.where(b[:, 0] > 0, "$x", "_y"), "batch": rng.choice(["u", "v"], 40)}
    pd.DataFrame(metadata, samples).to_csv("m.csv")
    page = generate_report("disco <b>$1$.csv b.csv --components 2 --metadata m.csv")

    assert re.findall("<h2>(.*?)</h2>", page)[0] == "Conclusions"
    assert extract_claims(page) == [
        "<b>$1$ and b have 1 component in common.",
        "1 component is distinctive for <b>$1$.",
        "<b> is associated with C1.",
    ]
    assert "<b>" not in page
    shortened = "longlonglonglonglon…longlonglong"
    assert {*names[:3], "bell ", shortened, "<b>$1$", "$x", "_y"} <= extract_figure_texts(page)
    assert pd.read_csv("r/associations.csv").loc[0, "variable"] == "<b>"


def test_pls_report_names_blocks_after_files():
    for name, x in zip(("soil", "crop"), linked_compositions(30, [4, 5], 1), strict=True):
        pd.DataFrame(x).add_prefix(name).add_prefix("s", axis=0).to_csv(f"{name}.csv")
    page = generate_report("pls soil.csv crop.csv --components 1 --permutations 99")
    assert re.fullmatch(r"soil predicts \d+% of the variance in crop\.", extract_claims(page)[0])
    assert extract_claims(page)[1] == "soil and crop covary more than by chance."
    assert {"soil", "crop"} <= (texts := extract_figure_texts(page))
    assert not {"x", "y"} & texts


def test_classifier_report_states_cross_validated_error(rng):
    labels = pd.Series(["ill", "well"] * 15, [f"s{i}" for i in range(30)], name="state")
    values = pd.DataFrame(rng.normal(size=(30, 8)), labels.index).add_prefix("g")
    values.loc[labels == "ill", "g2"] += 20
    values.to_csv("a.csv")
    labels.to_csv("m.csv")
    page = generate_report(
        "block-plsda a.csv --metadata m.csv --labels state --components 1 --keep 1"
    )
    assert extract_claims(page) == [
        "state can be predicted from a.",
        "Consistently selected: g2 (a).",
    ]
    assert "cross-validated balanced error is 0%, against a chance level of 50%" in page
    assert "the scores are fitted to it" in page
    assert {"predicted", "ill", "g2"} <= extract_figure_texts(page)


def test_shared_columns_use_per_block_annotations(rng, monkeypatch):
    monkeypatch.setattr(report, "render_svg", lambda *_: b"")
    for name, n_samples in (("u", 30), ("v", 24)):
        treated = rng.permutation(n_samples) % 2
        values = pd.DataFrame(rng.normal(size=(n_samples, 3)) + 20 * treated[:, None]).add_prefix(
            "f"
        )
        values.assign(arm=np.where(treated, "t", "c")).to_csv(f"{name}.csv", index=False)
    generate_report(
        "sca u.csv v.csv --shared columns --components 1 --annotations arm --no-sample-names"
    )
    assert pd.read_csv("r/associations.csv").loc[0, "effect"] > 0.7


def test_report_stays_small_for_a_million_samples(rng):
    blocks = dict(zip("ab", rng.standard_normal((2, 1_000_000, 3), np.float32), strict=True))
    model = mbgpu.SCA(2).fit(blocks)
    color = pd.Series(rng.integers(5, size=1_000_000))
    figures = list(report.list_fit_figures(model, blocks, color, EMPTY_TABLE, None))
    texts = dict.fromkeys(["title", "subtitle", "notes", "conclusions"], "")
    report.write_report(Path("p"), [("", EMPTY_TABLE)], figures, settings={}, versions={}, **texts)
    assert "200 of 1,000,000 samples" in extract_figure_texts(page := Path("p").read_text("utf-8"))
    assert len(page) < 1e6


def test_noise_produces_no_positive_claim(rng):
    blocks = {"a": rng.normal(size=(30, 60)), "b": rng.normal(size=(30, 20))}
    for model in (mbgpu.DiscoSCA(3), mbgpu.GSVD(), mbgpu.HOGSVD(3), mbgpu.SCA("auto")):
        assert join_claims(model.fit(blocks)) == "No component is distinguishable from noise."
    (conclusion,) = conclusions.describe_fit(mbgpu.SCA(2).fit(blocks), EMPTY_TABLE)
    assert "not tested" in conclusion.evidence

    model = mbgpu.CompositionalPLS(2, cv=5, compositional="none")
    claims = [join_claims(model.fit(blocks["a"], y)) for y in rng.normal(size=(20, 30))]
    assert claims.count("x was not shown to predict y.") >= 19
    for model, y in [(mbgpu.BlockPLSDA(), np.arange(30) % 2), (mbgpu.BlockPLS(), np.arange(30.0))]:
        performance = model.fit(blocks, y).performance(blocks, y, n_repeats=1)
        table = mbgpu.associations(model, pd.Series(y + 0.3 * rng.normal(size=30)))
        results = conclusions.describe_fit(model, table, evaluation=performance)
        assert [conclusion.claim for conclusion in results] == [
            "The target was not shown to be predictable from a and b.",
            "Do not interpret the features' weights.",
        ]


def test_responses_are_assessed_separately_and_lineages_are_shortened(rng):
    x = pd.DataFrame(rng.normal(size=(60, 8))).add_prefix("d__Bacteria;p__Firmicutes;g__")
    y = pd.DataFrame({"u": rng.normal(size=60), "size": x.iloc[:, 3], "v": rng.normal(size=60)})
    model = mbgpu.BlockPLS(1, keep=1).fit({"a": x}, y)
    performance = model.performance({"a": x}, y)
    results = conclusions.describe_fit(model, EMPTY_TABLE, y=y, evaluation=performance)
    assert results[0].claim == "size can be predicted from a."
    assert re.fullmatch("[uv] and [uv] were not shown to be predictable from a.", results[1].claim)
    assert results[2].claim == "Consistently selected: g__3 (a)."


def test_noise_evidence_mentions_outliers(rng):
    blocks = {"a": rng.normal(size=(60, 50)), "b": rng.normal(size=(60, 20))}
    blocks["a"][3] *= 12
    (conclusion,) = conclusions.describe_fit(mbgpu.DiscoSCA(1).fit(blocks), EMPTY_TABLE)
    assert conclusion.claim == "No component is distinguishable from noise."
    assert "outlying samples" in conclusion.evidence


def test_common_claim_requires_significant_correlation(rng):
    scores = rng.normal(size=(2, 200, 1))

    def simulate_blocks(correlation):
        second = correlation * scores[0] + np.sqrt(1 - correlation**2) * scores[1]
        return [
            x * rng.normal(size=20) + 0.3 * rng.normal(size=(200, 20)) for x in (scores[0], second)
        ]

    assert "No component was found to be common" in join_claims(
        mbgpu.DiscoSCA(2).fit(simulate_blocks(0))
    )
    assert "correlated, but too weakly" in join_claims(mbgpu.DiscoSCA(2).fit(simulate_blocks(0.5)))
    claims = join_claims(mbgpu.DiscoSCA(2, pattern=[[1, 1], [1, 0]]).fit(simulate_blocks(0)))
    assert "do not support C1 as common" in claims


def test_figures_prefer_common_components_and_state_their_correlation(data):
    blocks = [pd.read_csv(data / f"nutrimouse/{x}.csv", index_col=0) for x in ("gene", "lipid")]
    model = mbgpu.GSVD(None, scale=True).fit(blocks)
    pair = np.subtract(report._select_comparison_components(model), 1)
    assert list(model.summary()["kind"].iloc[pair]) == ["common"] * 2
    correlation = np.corrcoef(np.asarray(model.shared_)[:, pair].T)[0, 1]
    figures = report.list_fit_figures(model, blocks, None, EMPTY_TABLE, None)
    captions = [figure.caption for figure in figures]
    assert f"correlate at {correlation:.2f}" in " ".join(captions)


def test_diagonalization_claim_states_off_diagonal_ratio():
    matrices = similar_matrices(3, 6, 0.5)
    result = mbgpu.jadoc(matrices)
    off_diagonal_ratio = np.mean(
        1 - np.sum(result.diagonals**2, axis=1) / np.sum(matrices**2, axis=(1, 2))
    )
    claim = conclusions.describe_diagonalization(matrices, result)[0].claim
    assert float(re.search(r"([\d.]+)%", claim)[1]) == pytest.approx(
        100 * off_diagonal_ratio, abs=0.5
    )
