import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import mbgpu
from benchmarks.diablo_loop import draw_labeled_blocks
from mbgpu import BlockPLS, BlockPLSDA


@pytest.fixture
def study():
    (rna, protein), codes = draw_labeled_blocks(60, [50, 20], signal=2)
    names = [f"s{number}" for number in range(60)]
    blocks = {
        "rna": pd.DataFrame(rna, names).add_prefix("g"),
        "protein": pd.DataFrame(protein, names).add_prefix("p"),
    }
    return blocks, pd.Series(np.array(["a", "b", "c"])[codes], names)


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([BlockPLSDA(), BlockPLS()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_nutrimouse_results_match_mixomics(data):
    """From tests/testthat/test-diabolo.R of mixOmics."""
    gene, lipid, samples = (
        pd.read_csv(data / "nutrimouse" / f"{name}.csv", index_col=0)
        for name in ("gene", "lipid", "samples")
    )
    model = BlockPLSDA(2, keep={"gene": 10, "lipid": 15}, design=1, tol=1e-30)
    scores = model.fit({"gene": gene, "lipid": lipid}, samples["diet"]).score_tables()
    assert_allclose(model.vote_weights_, [0.694506104274723, 0.915845972615744], rtol=1e-10)
    first = [scores[name].iloc[0, 0] for name in ("gene", "lipid")]
    assert_allclose(first, [2.9424296984024, 2.73351593820324], rtol=1e-10)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("n_responses", [1, 3])
def test_single_dense_block_matches_pls_regression(rng, scale, n_responses):
    x = rng.normal(size=(40, 12)) * np.geomspace(1, 30, 12) + 50
    y = x @ rng.normal(size=(12, n_responses)) + 20 * rng.normal(size=(40, n_responses))
    reference = PLSRegression(3, scale=scale, tol=1e-24, max_iter=5000).fit(x, y)
    model = BlockPLS(3, scale=scale, tol=1e-24).fit(x, y)
    new = x + rng.normal(size=x.shape)
    assert_allclose(model.predict(new), reference.predict(new), rtol=1e-7)
    assert_allclose(model.weight_tables()[0].abs(), np.abs(reference.x_weights_), atol=1e-7)


def test_results_match_across_backends(backend, dtype, monkeypatch):
    monkeypatch.delenv("MBGPU_XLA_ON_CPU", raising=False)  # test_block_pls.py compiles the solver.
    blocks, labels = draw_labeled_blocks(24, [130, 130], signal=2)
    options = {"keep": "auto", "grid": [3, 9], "cv": [(np.arange(12), np.arange(12, 24))]}
    reference = BlockPLSDA(**options).fit(blocks, labels)
    on_device = backend.put([x.astype(dtype) for x in blocks])
    model = BlockPLSDA(**options).fit(on_device, backend.put(labels))
    assert_allclose(model.tuning_["error"], reference.tuning_["error"])
    assert_array_equal(backend.get(model.predict(on_device)), reference.predict(blocks))
    scores = backend.get(model.transform(on_device))
    assert scores.dtype == dtype
    assert_allclose(scores, reference.transform(blocks), atol=1e-9 if dtype == np.float64 else 1e-2)


def test_vote_is_weighted_and_excludes_absent_blocks():
    blocks, labels = draw_labeled_blocks(300, [40, 30, 20], signal=0.4)
    model = BlockPLSDA(keep=8).fit([x[:60] for x in blocks], labels[:60])
    new = [x[60:].copy() for x in blocks]
    trained = model.score_tables()
    new[0][:50] = np.nan
    new[2][30:90] = np.nan
    tally = np.zeros((240, 3))
    for k, scores in model.transform_blocks(new).items():
        centroids = trained[k].groupby(labels[:60]).mean().to_numpy()
        rows = np.flatnonzero(~np.isnan(scores[:, 0]))
        votes = np.linalg.norm(scores[rows, None] - centroids, axis=2).argmin(axis=1)
        tally[rows, votes] += model.vote_weights_[k]
        assert_array_equal(model.votes(new)[k].dropna(), votes)
    assert_allclose(model.decision_function(new), tally / tally.sum(axis=1, keepdims=True))
    assert_array_equal(model.predict([None, new[1], None]), model.votes(new)[1])


@pytest.mark.parametrize("keep", [None, 50])
def test_wide_noise_block_does_not_outvote_significant_block(rng, keep):
    labels = np.arange(460) % 2
    noise = rng.normal(size=(460, 2000))
    few = rng.normal(size=(460, 8))
    few[:, :3] += 1.4 * labels[:, None]
    model = BlockPLSDA(keep=keep).fit([noise[:60], few[:60]], labels[:60])
    assert model.vote_weights_.idxmax() == 0
    assert "Block 0 tells no more of the target" in model.notes_[0]
    assert model.score([noise[60:], few[60:]], labels[60:]) > 0.8
    assert_array_equal(model.predict([noise, None]), model.votes([noise, None])[0])


@pytest.mark.parametrize("rule", ["joint", "average"])
def test_wide_noise_block_does_not_degrade_regression(rng, rule):
    y = rng.normal(size=460)
    noise = rng.normal(size=(460, 2000))
    few = rng.normal(size=(460, 8))
    few[:, :3] += y[:, None]
    model = BlockPLS(rule=rule).fit([noise[:60], few[:60]], y[:60])
    assert model.score([noise[60:], few[60:]], y[60:]) > 0.65
    assert_allclose(model.predict([noise, few]), model.predict([None, few]))


def test_weak_dense_signal_keeps_its_vote(rng):
    labels = np.arange(60) % 2
    faint = rng.normal(size=(60, 2000))
    blocks = [faint + 0.15 * labels[:, None], faint[:, :3] + 3 * labels[:, None]]
    assert not BlockPLSDA().fit(blocks, labels).notes_


def test_average_rule_matches_mean_of_regressions(study):
    blocks, labels = study
    model = BlockPLSDA(keep=5, rule="average").fit(blocks, labels)
    indicators = pd.get_dummies(labels).to_numpy(float)
    fitted = {}
    for name in blocks:
        terms = np.column_stack([np.ones(60), model.score_tables()[name]])
        fitted[name] = terms @ np.linalg.lstsq(terms, indicators)[0]
    assert_allclose(model.decision_function({"rna": blocks["rna"]}), fitted["rna"], atol=1e-8)
    assert_allclose(model.decision_function(blocks), sum(fitted.values()) / 2, atol=1e-8)


@pytest.mark.parametrize("redundant", [False, True])
def test_predictions_are_calibrated_with_absent_blocks(rng, redundant):
    a, b = rng.normal(size=(2, 600, 10))
    b[:, 0] = a[:, 0] if redundant else b[:, 0]
    y = 1e6 + a[:, 0] + b[:, 0]
    incomplete = [a.copy(), b.copy()]
    incomplete[0][:200] = np.nan
    incomplete[1][200:400] = np.nan
    model = BlockPLS(1, keep=1).fit(incomplete, y)
    assert model.score([a, b], y) == pytest.approx(1, abs=1e-8)
    assert model.score([a, None], y) == pytest.approx(1 if redundant else 0.5, abs=0.07)


def test_tables_are_matched_by_name(study):
    blocks, labels = study
    model = BlockPLSDA(keep={"rna": [4, 9], "protein": 100}).fit(blocks, labels)
    transposed = {"rna": blocks["rna"], "protein": blocks["protein"].iloc[::-1, ::-1]}
    other = BlockPLSDA(keep=model.keep).fit(transposed, labels[::-1].astype("category"))
    pd.testing.assert_frame_equal(other.markers(), model.markers())
    pd.testing.assert_series_equal(model.predict(transposed), model.predict(blocks))
    assert model.score(transposed, labels[::-1]) == np.mean(model.predict(blocks) == labels) > 0.9
    assert model.keep_ == {"rna": [4, 9], "protein": [20, 20]}
    assert_allclose(model.transform(blocks), model.score_tables()["all"], atol=1e-10)

    for _, marker in model.markers().iloc[::7].iterrows():
        values = blocks[marker["block"]][marker["feature"]]
        scores = model.score_tables()
        assert values.groupby(labels).mean().idxmax() == marker["highest in"]
        correlation = values.corr(scores[marker["block"]][marker["component"]])
        table = model.correlation_tables()[marker["block"]]
        assert table.loc[marker["feature"], marker["component"]] == pytest.approx(correlation)


def test_design_formats_are_equivalent(study):
    def scores(design):
        return BlockPLSDA(keep=5, design=design).fit(*study).score_tables()["rna"]

    names = ["y", "protein", "rna"]
    matrix = [[0, 1, 0.2], [1, 0, 0.7], [0.2, 0.7, 0]]
    assert_allclose(scores([[0, 0.7], [0.7, 0]]), scores(0.7))
    assert_allclose(scores(pd.DataFrame(matrix, names, names)), scores(np.flip(matrix)))
    assert not np.allclose(scores(np.flip(matrix)), scores(0.7), atol=0.01)


@pytest.mark.parametrize("form", ["constant", "huge", "tiny", "sparse", "small budget"])
def test_fit_is_invariant_to_irrelevant_changes(form):
    (a, b), labels = draw_labeled_blocks(80, [500, 20], signal=2)
    expected = BlockPLSDA(keep=6).fit([a, b], labels).transform([a, b])
    a = {
        "constant": np.column_stack([np.full(80, 0.1), a, np.zeros(80)]),
        "huge": a * np.where(np.arange(500) == 3, 1e9, 1),
        "tiny": a * 1e-200,
        "sparse": scipy.sparse.csr_array(a),
    }.get(form, a)
    with mbgpu.memory_budget(1e6 if form in ("sparse", "small budget") else 1e8):
        actual = BlockPLSDA(keep=6).fit([a, b], labels).transform([a, b])
    assert_allclose(actual, expected, atol=1e-8)


def test_compositional_block_matches_its_log_ratios(study, rng):
    blocks, labels = study
    counts = np.exp(blocks["protein"]) * rng.uniform(1, 1000, (60, 1))
    model = BlockPLSDA(keep=4, compositional="protein").fit(blocks | {"protein": counts}, labels)
    ratios = blocks | {"protein": blocks["protein"].sub(blocks["protein"].mean(axis=1), axis=0)}
    pd.testing.assert_frame_equal(model.markers(), BlockPLSDA(keep=4).fit(ratios, labels).markers())


def test_predictions_are_robust_to_missing_entries(rng):
    blocks, labels = draw_labeled_blocks(400, [60, 40], signal=2)
    incomplete = [np.where(rng.random(x.shape) < 0.2, np.nan, x) for x in blocks]
    for train in (blocks, incomplete):
        model = BlockPLSDA(keep=15).fit([x[:100] for x in train], labels[:100])
        assert model.score([x[100:] for x in incomplete], labels[100:]) > 0.95


def test_rare_class_is_predicted(rng):
    labels = (np.arange(4200) % 20 == 0).astype(int)
    x = rng.normal(size=(4200, 30)) + 1.5 * np.outer(labels, np.arange(30) < 4)
    model = BlockPLSDA(1, keep=4).fit(x[:200], labels[:200])
    assert balanced_accuracy_score(labels[200:], model.predict(x[200:])) > 0.87


def test_one_of_duplicate_features_is_selected(rng):
    x = rng.normal(size=(40, 6))
    labels = np.arange(40) % 2
    x[:, 2] += 9 * labels
    x[:, 4], x[:, 5] = 3 * x[:, 2] + 1, -x[:, 2]
    for keep, expected in [(1, [2]), (2, [2]), (3, [2, 4, 5])]:
        model = BlockPLSDA(1, keep=keep).fit(x, labels)
        assert sorted(model.markers()["feature"]) == expected
        assert model.score(x, labels) == 1


@pytest.mark.parametrize("keep", [None, 1])
def test_fit_handles_rank_deficient_blocks(study, keep, dtype):
    (rna, protein) = (x.astype(dtype) for x in study[0].values())
    labels = study[1]
    model = BlockPLSDA(3, keep=keep).fit([rna, protein[["p0", "p1"]], 0 * protein], labels)
    assert model.summary().filter(like="kept").iloc[2].tolist() == [keep or 50, 0, 0]
    assert np.isfinite(model.decision_function([rna, None, protein])).all(axis=None)
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        assert BlockPLSDA(4, keep=keep).fit(protein[["p0", "p1"]], labels).n_components_ == 2


def test_unseen_labels_are_errors_and_empty_samples_get_none(study):
    blocks, labels = study
    model = BlockPLSDA().fit(blocks, labels)
    hits = (model.predict(blocks) == labels) & (labels != "a")
    assert model.score(blocks, labels.replace("a", "new")) == hits.mean()
    with pytest.raises(ValueError, match="none of the fitted classes"):
        model.score(blocks, labels.str.upper())
    blocks["rna"].iloc[0] = np.nan
    with pytest.warns(mbgpu.DataWarning, match="s0"):
        assert model.predict({"rna": blocks["rna"]}).isna().tolist() == [True] + 59 * [False]


def test_reaching_max_iter_warns(study):
    with pytest.warns(mbgpu.ConvergenceWarning, match="Component 1"):
        BlockPLSDA(1, keep=5, max_iter=2, tol=1e-20).fit(*study)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "all"}, "keep must be 'auto'"),
        ({"grid": [3]}, "set that too"),
        ({"keep": "auto", "grid": {"dna": [3]}}, "grid contains the unknown block name 'dna'"),
        ({"keep": "auto", "grid": []}, "0 combinations"),
        ({"keep": "auto", "cv": 1}, "at least 2"),
        ({"keep": "auto", "cv": [([0, 1, 2], [2, 3])]}, "both the training and"),
        ({"design": -1}, "0 or more"),
        ({"design": [[0, 1], [0, 0]]}, "symmetric"),
        ({"design": np.ones((4, 4))}, "square matrix of the 2"),
        ({"design": [[0, 0, 1], [0, 0, 0], [1, 0, 0]]}, "link block 'protein'"),
        ({"rule": "joint"}, "rule must be"),
    ],
)
def test_invalid_parameters_raise(study, options, message):
    with pytest.raises(ValueError, match=message):
        BlockPLSDA(**options).fit(*study)


def test_invalid_targets_raise(study):
    blocks, labels = study
    for model, y, message in [
        (BlockPLSDA(), labels[1:], "no value for 's0'"),
        (BlockPLSDA(), ["a"] * 60, "only 1 class"),
        (BlockPLSDA(), labels.astype(object).replace("a", 1), "mixes text and numbers"),
        (BlockPLSDA(), blocks["rna"]["g0"], "continuous"),
        (BlockPLS(), labels, "use BlockPLSDA"),
        (BlockPLS(), np.ones(60), "y is constant"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(blocks, y)
