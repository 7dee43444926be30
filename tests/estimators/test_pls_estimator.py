import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, StratifiedKFold

import mbgpu
from mbgpu import CompositionalPLS
from mbgpu.simulate import linked_compositions
from tests.planted import gaussian, tolerance


def counts(n_samples=40, widths=(12, 9), depth=60):
    rng = np.random.default_rng(1)
    return [rng.multinomial(depth, block) for block in linked_compositions(n_samples, widths, 2)]


def compute_log_ratios(model, y):
    """Of y's kept parts, with zeros replaced by the model's rule."""
    kept, substitute = model.preprocessors_[1].zero_replacement
    y = y if kept is None else y[:, kept]
    return mbgpu.clr(np.where(y == 0, substitute * y.sum(axis=1, keepdims=True), y))


def test_estimator_matches_function(backend):
    x, y = linked_compositions(40, [12, 9], 2)
    expected = mbgpu.compositional_pls(x, y, 2)
    model = CompositionalPLS(2).fit(*backend.put([x, y]))
    assert_allclose(mbgpu.to_numpy(model.x_weights_), expected.x_weights, atol=1e-10)
    predicted = mbgpu.to_numpy(model.predict(backend.put(x)))
    assert_allclose(predicted.sum(axis=1), 1)
    assert_allclose(
        mbgpu.clr(predicted), expected.x_scores @ expected.y_loadings.T + expected.y_means
    )
    assert_allclose(model.score(*backend.put([x, y])), expected.r2y.sum())
    assert_allclose(np.mean(mbgpu.to_numpy(model.vip_) ** 2), 1)


def test_zero_replacement_is_invariant_to_units():
    x, y = counts()
    model = CompositionalPLS(2).fit(x, y)
    assert model.n_zeros_replaced_ == {"x": np.sum(x == 0), "y": np.sum(y == 0)}
    assert f"Replaced {np.sum(x == 0)} zero" in model.notes_[0]
    assert sum("log-ratios" in note for note in model.notes_) == 2
    pairs = zip((x, y), model.preprocessors_, strict=True)
    replaced = [
        np.where(block == 0, 60 * preprocessor.replacement_proportions, block)
        for block, preprocessor in pairs
    ]
    assert_allclose(replaced[0][(x == 0) & (x == 1).any(axis=0)], 0.65)
    assert_allclose(model.x_scores_, mbgpu.compositional_pls(*replaced, 2).x_scores)
    rescaled = CompositionalPLS(2).fit(x * np.arange(1, 41)[:, None], y / 60)
    assert_allclose(rescaled.x_scores_, model.x_scores_)
    assert_allclose(model.transform(x), model.x_scores_)


@pytest.mark.parametrize(
    ("value", "message"),
    [(0, "Sample 'b' of block 'y' is all zero"), (-1, "sample 'b' of block 'y' has -1")],
)
def test_empty_or_negative_sample_raises(value, message):
    x, y = (pd.DataFrame(block[:4], list("abcd")) for block in counts())
    y.loc["b"] = value
    with pytest.raises(ValueError, match=message):
        CompositionalPLS(1).fit(x + 1, y)


def test_coefficients_are_in_input_units(rng):
    x = gaussian(rng, 40, 5) * [1, 10, 100, 1e3, 0] + 7
    y = gaussian(rng, 40, 2) * [1, 50] + 3
    model = CompositionalPLS(2, compositional="none", scale=True).fit(x, y)
    assert_allclose(x @ model.coef_.T + model.intercept_, model.predict(x))
    parts = linked_compositions(40, [6], 2)[0]
    model = CompositionalPLS(2, compositional="x", constraint="x", scale=True).fit(parts, y[:, 1])
    assert_allclose(
        (mbgpu.clr(parts) @ model.coef_.T + model.intercept_)[:, 0], model.predict(parts)
    )


@pytest.mark.parametrize("case", ["tall", "wide", "zeros", "wide zeros", "scaled"])
@pytest.mark.parametrize(
    "splitter",
    [KFold(4, shuffle=True, random_state=1), LeaveOneOut(), GroupKFold(3)],
    ids=["k-fold", "loo", "grouped"],
)
@pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
def test_cross_validation_matches_explicit_refits(case, splitter):
    widths = (90, 40) if "wide" in case else (12, 9)
    x, y = counts(24, widths) if "zeros" in case else linked_compositions(24, widths, 2)
    options = {"compositional": "y", "scale": True} if case == "scaled" else {"min_prevalence": 0.3}
    groups = np.arange(24) // 4 if isinstance(splitter, GroupKFold) else None
    model = CompositionalPLS(3, cv=splitter, **options).fit(x, y, groups)
    press = np.zeros(3)
    for train, test in splitter.split(x, groups=groups):
        for count in range(3):
            refit = CompositionalPLS(count + 1, **options).fit(x[train], y[train])
            predicted = compute_log_ratios(refit, refit.predict(x[test]))
            press[count] += np.sum((compute_log_ratios(refit, y[test]) - predicted) ** 2)
    total = np.sum(np.var(compute_log_ratios(model, y), axis=0)) * 24
    table = model.summary()
    assert_allclose(table["Q2 cumulative"], 1 - press / total)
    assert_allclose(table["Q2"].iloc[1], 1 - press[1] / (total * (1 - table["R2Y"].iloc[0])))


def test_resampling_matches_across_backends(backend):
    x, y = counts()
    expected = CompositionalPLS(2, cv=2).fit(x + 1, y + 1)
    on_device = backend.put([x + 1, y + 1])
    model = clone(expected).fit(*on_device)
    assert_frame_equal(model.summary(), expected.summary())
    assert_allclose(
        model.permutation_test(*on_device, 5).permuted,
        expected.permutation_test(x + 1, y + 1, 5).permuted,
    )
    assert_frame_equal(
        model.bootstrap(*on_device, 3).y_weights, expected.bootstrap(x + 1, y + 1, 3).y_weights
    )


def test_refitted_folds_and_group_means_match_across_backends(backend):
    if backend.name == "jax":
        pytest.skip("compiling every fold takes too long")
    dtype = np.dtype("float32")
    (x, y) = counts()
    groups = np.arange(40) // 4
    y = y[4 * groups]
    model = CompositionalPLS(1, cv=2)
    on_device = backend.put([x.astype(dtype), y.astype(dtype)])
    assert_allclose(clone(model).fit(*on_device).errors_, model.fit(x, y).errors_, tolerance(dtype))
    actual, expected = (
        model.permutation_test(*pair, 3, groups=groups) for pair in (on_device, (x, y))
    )
    assert_allclose(actual.permuted, expected.permuted, tolerance(dtype))


def test_rank_deficient_fold_has_finite_q2():
    x, y = linked_compositions(5, [12, 9], 2)
    q2 = CompositionalPLS(4, cv=2).fit(x, y).summary()["Q2 cumulative"]
    assert np.isfinite(q2).all()
    assert q2["C2"] == q2["C4"]


def test_gemas_fit_handles_missing_entries_and_zero(data):
    x, y = (
        pd.read_csv(data / "gemas" / f"{name}.csv", index_col=0) for name in ("texture", "elements")
    )
    with pytest.warns(mbgpu.DataWarning, match="25 samples with missing values"):
        model = CompositionalPLS(2, cv=10).fit(x, y.iloc[::-1, :18])
    assert (len(model.dropped_), model.n_zeros_replaced_["x"]) == (25, 1)
    assert_allclose(model.x_weights_["C1"], [0.738, -0.067, -0.671], atol=0.01)
    assert_allclose(model.summary()["Q2 cumulative"], model.summary()["R2Y cumulative"], atol=0.01)


@pytest.mark.parametrize("prevalence", [0, 0.1])
def test_infant_microbiome_fit_handles_93_percent_zeros(data, prevalence):
    x, y, samples = (
        pd.read_csv(data / "he_infants" / f"{name}.csv", index_col=0)
        for name in ("genera_counts", "metabolites", "samples")
    )
    with warnings.catch_warnings(action="ignore", category=mbgpu.DataWarning):
        model = CompositionalPLS(3, min_prevalence=prevalence, cv=5).fit(x, y, samples["Subject"])
    assert 0.05 < model.summary()["Q2 cumulative"].iloc[-1] < model.r2y_.sum()
    assert_allclose(model.predict(x).sum(axis=1), 1)
    assert np.count_nonzero(model.vip_) == np.sum((x > 0).mean() >= max(prevalence, 1e-9))


def test_groups_are_matched_by_name():
    x, y = map(pd.DataFrame, linked_compositions(40, [12, 9], 2))
    groups = pd.Series(np.arange(40) // 4)
    order = np.random.default_rng(0).permutation(40)
    expected = CompositionalPLS(cv="loo").fit(x, y, groups).errors_
    assert_allclose(
        CompositionalPLS(cv="loo").fit(x.iloc[order], y.iloc[order], groups).errors_, expected
    )
    assert_allclose(CompositionalPLS(cv="loo").fit(x, y, groups.iloc[order]).errors_, expected)


def test_explicit_splits_index_rows_before_dropping():
    x, y = linked_compositions(40, [12, 9], 2)
    x[0, 0] = np.nan
    splits = [(np.arange(20), np.arange(20, 30))]
    with pytest.warns(mbgpu.DataWarning):
        model = CompositionalPLS(cv=splits).fit(x, y)
    expected = CompositionalPLS(cv=[(np.arange(19), np.arange(19, 29))]).fit(x[1:], y[1:])
    assert_allclose(model.errors_, expected.errors_)


@pytest.mark.parametrize("scale", [False, True])
def test_vip_matches_wold_definition(dtype, rng, scale):
    x = np.cumsum(gaussian(rng, 50, 80), axis=1)
    y = x[:, 20] - x[:, 30] + gaussian(rng, 50)
    nipals = PLSRegression(5, scale=scale).fit(x, y)
    explained = np.sum(nipals.x_scores_**2, axis=0) * nipals.y_loadings_[0] ** 2
    expected = np.sqrt(80 * nipals.x_weights_**2 @ explained / explained.sum())
    model = CompositionalPLS(5, compositional="none", scale=scale)
    actual = model.fit(x.astype(dtype), y.astype(dtype)).vip_
    assert_allclose(actual, expected, atol=tolerance(dtype, 1e-9, 1e-3))


@pytest.mark.parametrize(
    ("compositional", "width", "expected"),
    [("x", 1, "x"), ("x", 3, "x"), ("both", 3, "x"), ("both", 5, "x"), ("both", 6, "both")],
)
def test_response_count_does_not_limit_components(compositional, width, expected):
    x, y = linked_compositions(40, [12, 9], 2)
    model = CompositionalPLS(5, compositional=compositional).fit(x, y[:, :width])
    assert (model.n_components_, model.constraint_) == (5, expected)
    for constraint in ("auto", expected):
        result = mbgpu.compositional_pls(x, y[:, :width], 5, constraint, compositional)
        assert_allclose(model.x_weights_, result.x_weights)


def test_stratified_folds_use_classes_or_quartiles_of_y(rng):
    (x, parts) = linked_compositions(45, [12, 9], 2)
    splitter = StratifiedKFold()
    classes = rng.permutation(np.repeat([0, 1, 2], [10, 15, 20]))
    quartiles = np.argsort(np.argsort(parts[:, 0])) * 4 // 45
    for y, labels in [(classes, classes), (np.eye(3)[classes], classes), (parts[:, 0], quartiles)]:
        actual, expected = (
            CompositionalPLS(compositional="x", cv=cv).fit(x, y).errors_
            for cv in (splitter, list(splitter.split(x, labels)))
        )
        assert_allclose(actual, expected)
    assert CompositionalPLS(cv=splitter).fit(x, parts).errors_[-1] < 0.6


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("cv", [4, "loo"])
def test_cross_validation_accepts_test_sample_with_only_unseen_parts(side, cv):
    blocks = counts(20)
    blocks[side] = np.pad(blocks[side], [(0, 0), (0, 2)])
    blocks[side][3] = 0
    blocks[side][3, -2:] = 5
    assert np.isfinite(CompositionalPLS(cv=cv).fit(*blocks).errors_).all()


def test_cross_validation_accepts_training_sample_with_only_rare_parts():
    x, y = counts(20)
    x = np.pad(x, [(0, 0), (0, 1)])
    x[3] = 0
    x[3:5, -1] = 5
    assert np.isfinite(CompositionalPLS(min_prevalence=0.1, cv="loo").fit(x, y).errors_).all()


def test_new_table_may_omit_dropped_parts():
    x, y = (pd.DataFrame(block).add_prefix("part ") for block in counts())
    x.insert(2, "rare", 1.0 * (x.index == 0))
    y.insert(0, "rare", 0)
    with pytest.warns(mbgpu.DataWarning, match="too rare"):
        model = CompositionalPLS(min_prevalence=0.05).fit(x, y)
    new_x, new_y = (table.drop(columns="rare") for table in (x, y))
    assert_frame_equal(model.predict(new_x), model.predict(x))
    assert_frame_equal(model.predict(x.assign(rare=np.nan)), model.predict(x))
    assert_allclose(model.score(new_x, new_y), model.score(x, y))
    with pytest.raises(ValueError, match="lacks features"):
        model.predict(x.drop(columns="part 0"))
    with pytest.raises(ValueError, match="all zero"):
        model.predict(0 * x)


def test_empty_new_sample_gets_nan_scores(backend):
    x, y = linked_compositions(20, [12, 9], 2)
    model = CompositionalPLS().fit(x, y)
    expected = model.transform_and_predict(x)
    x[2] = np.nan
    with pytest.warns(mbgpu.DataWarning, match="no values.*'2'"):
        results = model.transform_and_predict(backend.put(x))
    for actual, wanted in zip(results, expected, strict=True):
        wanted[2] = np.nan
        assert_allclose(mbgpu.to_numpy(actual), wanted)
    with pytest.warns(mbgpu.DataWarning):
        assert np.isnan(model.predict(x[2:3])).all()
    x[4, 0] = np.nan
    with pytest.raises(ValueError, match=r"row 4 .* missing values"):
        model.predict(x)


def test_y_is_moved_to_backend_of_x():
    torch = pytest.importorskip("torch")
    (x, y) = linked_compositions(30, [6, 5], 2)
    expected = CompositionalPLS().fit(x, y)
    for inputs in ((torch.asarray(x), y), (x, torch.asarray(y))):
        model = CompositionalPLS().fit(*inputs)
        assert type(model.coef_) is type(inputs[0])
        assert model.score(*inputs) == pytest.approx(expected.score(x, y))


def test_notes_use_block_names():
    x, y = linked_compositions(20, [5, 4], 2)
    model = CompositionalPLS(block_names=("soil", "grape")).fit(x, y)
    assert "Took block 'grape' as a composition, in centred log-ratios." in model.notes_
    for names in ("xy", ("a", "a"), ("a",), (1, 2)):
        with pytest.raises(ValueError, match="two different strings"):
            CompositionalPLS(block_names=names).fit(x, y)
