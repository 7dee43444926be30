import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, r2_score
from sklearn.model_selection import KFold, StratifiedKFold

import mbgpu
from benchmarks.diablo_loop import compute_tuning_errors, draw_labeled_blocks
from mbgpu import BlockPLS, BlockPLSDA
from mbgpu._model_selection import search


def make_incomplete_data(rng):
    """Gaps, a composition with zeros and a rare part, and samples that lack a block."""
    (a, b, c), labels = draw_labeled_blocks(45, [25, 12, 9], signal=0.8)
    a[rng.random(a.shape) < 0.03] = np.nan
    b = rng.poisson(3 * np.exp(b / 2)).astype(float)
    b[:, 0] = np.arange(45) == 4
    c[::7] = np.nan
    c[1, 2] = np.nan
    return [a, b, c], labels


def refit_folds(model, blocks, y, splits):
    """Held-out predictions of separate fits."""
    predictions = np.zeros_like(y)
    for train, test in splits:
        fitted = clone(model).fit([x[train] for x in blocks], y[train])
        predictions[test] = fitted.predict([x[test] for x in blocks])
    return predictions


@pytest.fixture
def few_halves(monkeypatch):
    monkeypatch.setattr(search, "_N_HALF_SPLITS", 1)


@pytest.mark.parametrize("design", [0.1, 1])
def test_tuning_errors_match_reference_loop(design, few_halves):
    blocks, labels = draw_labeled_blocks(60, [700, 30, 20], signal=0.8)
    blocks[2] = blocks[2][::-1] if design == 1 else blocks[2]  # Noise, which has no vote
    splits = list(StratifiedKFold(3).split(labels, labels))
    model = BlockPLSDA(keep="auto", grid=[1, 5, 12], cv=splits, design=design).fit(blocks, labels)
    grid = model.tuning_.query("component == 'C1'").filter(like="keep").to_numpy()
    chosen = np.transpose(list(model.keep_.values())).tolist()
    expected = compute_tuning_errors(blocks, labels, splits, grid.tolist(), chosen, design)
    assert_allclose(model.tuning_["error"], expected.ravel(), atol=1e-12)
    assert len(np.unique(expected.round(9))) > 10


@pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
@pytest.mark.parametrize("model", [BlockPLSDA(), BlockPLSDA(rule="average"), BlockPLS()], ids=repr)
def test_tuning_matches_separate_fits_with_preprocessing(model, rng, few_halves):
    blocks, y = make_incomplete_data(rng)
    y = y + rng.normal(size=45) if isinstance(model, BlockPLS) else y
    model = clone(model).set_params(compositional=[1])
    splits = list(KFold(3).split(y))
    grid = {0: [2, 9], 1: [3], 2: [1, 9]}
    tuned = clone(model).set_params(keep="auto", grid=grid, cv=splits).fit(blocks, y)
    metric = r2_score if isinstance(model, BlockPLS) else balanced_accuracy_score
    for _, (_, *point, error, chosen) in tuned.tuning_.query("component == 'C2'").iterrows():
        keep = [[tuned.keep_[k][0], count] for k, count in enumerate(point)]
        predictions = refit_folds(model.set_params(keep=keep), blocks, y, splits)
        assert error == pytest.approx(1 - metric(y, predictions), abs=1e-6)
        if chosen:
            assert_allclose(model.fit(blocks, y).transform(blocks), tuned.transform(blocks))


@pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
def test_performance_matches_tuning_on_training_folds(rng, few_halves):
    blocks, y = make_incomplete_data(rng)
    model = BlockPLSDA(keep="auto", grid=[2, 8], cv=2, n_repeats=1, compositional=[1])
    result = model.performance(blocks, y, cv=KFold(3))
    predictions = refit_folds(model, blocks, y, list(KFold(3).split(y)))
    assert_array_equal(result.predictions[1], predictions)
    assert_array_equal(result.confusion, confusion_matrix(y, predictions))
    assert result.error == pytest.approx(1 - balanced_accuracy_score(y, predictions))
    assert result.error == pytest.approx(result.by_target.mean()) == result.errors.loc[1, "all"]
    variances = result.by_target * (1 - result.by_target) / np.bincount(y)
    assert result.standard_error == pytest.approx(variances.sum() ** 0.5 / 3)
    assert not hasattr(model, "keep_")


def test_performance_of_shuffled_labels_is_at_chance(rng, few_halves):
    blocks, labels = draw_labeled_blocks(45, [120, 80], signal=2)
    model = BlockPLSDA(1, keep="auto", grid=[1, 2, 4, 8, 16, 32], cv=3, n_repeats=1)
    nested = []
    tuned = []
    for _ in range(10):
        shuffled = rng.permutation(labels)
        nested.append((actual := model.performance(blocks, shuffled, cv=3)).error)
        tuned.append(model.fit(blocks, shuffled).tuning_["error"].min())
    assert actual.chance == pytest.approx(2 / 3)
    assert np.mean(nested) == pytest.approx(2 / 3, abs=0.05)
    assert np.mean(tuned) < 2 / 3 - 0.07
    assert model.set_params(n_components=2).performance(blocks, labels, cv=3).error < 0.1


def test_groups_prevent_leakage_of_repeated_measures(rng, few_halves):
    groups = np.repeat(np.arange(40), 3)
    x = rng.normal(size=(40, 200))[groups] + 0.1 * rng.normal(size=(120, 200))
    labels = groups % 2
    model = BlockPLSDA(keep="auto", grid=[20, 100], cv=4, n_repeats=1)
    assert model.performance(x, labels).error < 0.15
    assert model.performance(x, labels, groups).error > 0.35
    assert model.fit(x, labels, groups).tuning_["error"].min() > 0.3
    with pytest.raises(ValueError, match="puts a group among both"):
        model.performance(x, labels, groups, cv=[(np.arange(100), np.arange(100, 120))])


def test_true_markers_are_selected_and_ties_prefer_sparsest(rng):
    labels = np.arange(60) % 2
    blocks = list(rng.normal(size=(2, 60, 100)))
    blocks[0][:, :2] += 9 * labels[:, None]
    blocks[1][:, 5:7] -= 9 * labels[:, None]
    markers = BlockPLSDA(1, keep="auto").fit(blocks, labels).markers().sort_values("feature")
    assert markers[["feature", "highest in", "frequency"]].to_numpy().T.tolist() == [
        [0, 1, 5, 6],
        [1, 1, 0, 0],
        [1, 1, 1, 1],
    ]


@pytest.mark.parametrize("shuffled", [False, True])
def test_tuning_is_sparse_and_frequencies_identify_markers(rng, shuffled):
    labels = np.arange(80) % 2
    x = rng.normal(size=(80, 300))
    x[:, :5] += 1.6 * labels[:, None]
    labels = rng.permutation(labels) if shuffled else labels
    model = BlockPLSDA(1, keep="auto").fit(x, labels)
    stable = np.flatnonzero(BlockPLSDA(1, keep=10).performance(x, labels).frequencies[0] > 0.8)
    if shuffled:
        assert len(stable) <= 1
        assert np.sum(model.frequencies_[0] > 0.8) <= 2
    else:
        assert (
            stable.tolist() == np.flatnonzero(model.frequencies_[0] > 0.8).tolist() == [*range(5)]
        )
        assert model.keep_[0][0] <= 10


def test_outvoted_block_is_tuned(rng, few_halves):
    labels = np.arange(1100) % 2
    (strong, weak) = rng.normal(size=(2, 1100, 40))
    strong[:, :2] += 9 * labels[:, None]
    weak[:, :20] += 0.8 * labels[:, None]
    model = BlockPLSDA(1, keep="auto", grid=[2, 20]).fit([strong[:100], weak[:100]], labels[:100])
    assert model.keep_ == {0: [2], 1: [20]}
    assert model.score([None, weak[100:]], labels[100:]) > 0.9


def test_gain_must_exceed_standard_error():
    by_cluster = np.full((3, 20), 0.01)
    by_cluster[0, :6] += 0.01
    by_cluster[1, :5] += [0.01, 0.01, 0.01, -0.01, -0.01]
    assert search._is_within_standard_error(by_cluster.sum(axis=1), by_cluster).tolist() == [
        False,
        True,
        True,
    ]


def test_tuning_accepts_classes_smaller_than_fold_count(rng):
    labels = np.repeat([0, 1, 2], [20, 3, 1])
    x = rng.normal(size=(24, 9)) + 9 * np.eye(3)[labels].repeat(3, axis=1)
    model = BlockPLSDA(keep="auto", grid=[3], n_repeats=1)
    assert "one sample" in model.fit(x, labels).notes_[-1]
    assert model.performance(x, labels).by_target.tolist() == [0, 0, 1]
    assert model.fit(x[16:23], labels[16:23]).tuning_["error"].min() == 0


def test_too_few_groups_raise(few_halves):
    blocks, labels = draw_labeled_blocks(30, [9], signal=2)
    model = BlockPLSDA(keep="auto", grid=[3], n_repeats=1)
    order = np.arange(30)
    assert "one group" in model.fit(blocks, labels, np.where(labels == 1, -1, order)).notes_[-1]
    assert "one group" not in model.fit(blocks, labels, order).notes_[-1]
    with pytest.raises(ValueError, match="nested tuning needs three"):
        model.performance(blocks, labels, order % 2)


def test_performance_accepts_feature_observed_only_in_test_fold(rng):
    x = rng.normal(size=(30, 6))
    y = rng.normal(size=30)
    x[:, 0] = y
    x[1:, 3] = np.nan
    result = BlockPLS(1, keep=1).performance(x, y, n_repeats=2)
    assert result.error < 1e-12
    assert_allclose(result.predictions, np.column_stack([y, y]), atol=1e-8)


@pytest.mark.parametrize("estimator_class", [BlockPLSDA, BlockPLS])
def test_grid_search_memory_stays_within_budget(estimator_class, few_halves):
    blocks, labels = draw_labeled_blocks(40, [40, 30, 20], signal=2)
    model = estimator_class(
        1, keep="auto", grid=range(2, 14), cv=[(np.arange(30), np.arange(30, 40))]
    )
    unlimited = model.fit(blocks, labels).tuning_
    tracemalloc.start()
    with mbgpu.memory_budget(2e6):
        model.fit(blocks, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
    assert_allclose(model.tuning_["error"], unlimited["error"])


@pytest.mark.parametrize("n_blocks", [1, 3, 4, 5, 6, 30])
def test_default_grid_size_is_bounded(n_blocks):
    assert 6 <= len(search.build_grid(None, list(range(n_blocks)), [1000] * n_blocks)) <= 256
