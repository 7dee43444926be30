"""Tuning block PLS-DA against a loop over single fits, and the estimator as the data grow."""

import numpy as np
import pytest
from sklearn.model_selection import StratifiedKFold

import mbgpu
from benchmarks import peers
from benchmarks.diablo_loop import compute_tuning_errors, draw_labeled_blocks, standardize_columns
from mbgpu._model_selection.search import search_grid

TYPICAL_FEATURE_COUNTS = (200, 184, 142)
KEEP_VALUES = [5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 30]
GRID = {0: KEEP_VALUES, 1: KEEP_VALUES[:10], 2: KEEP_VALUES[:9]}


def format_shape(n_samples, feature_counts):
    return f"{n_samples:,} x ({' + '.join(f'{n_features:,}' for n_features in feature_counts)})"


def time_tuning(case, feature_counts, grid, suffix=""):
    """Time 2 components on 5 folds: `fit` without selection frequencies and the final model."""
    blocks, labels = draw_labeled_blocks(150, feature_counts)
    splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels))
    model = mbgpu.BlockPLSDA(2, keep="auto", grid=grid, progress=False)

    def action(dataset, _):
        problem, search = model._build_problem(labels, dataset)
        return search.grid, *search_grid(problem, splits, search.grid, None)

    def run_tuning(*blocks):
        return model._run_on_dataset(model._read_inputs(blocks, labels), action)

    points, keep, errors = case.time("Tuning", "", run_tuning, *blocks)
    case.record["name"] = f"{format_shape(150, feature_counts)}, {5 * errors.size:,} fits{suffix}"
    return (blocks, labels, splits, points.tolist(), keep.T.tolist()), errors


@pytest.mark.parametrize(
    ("feature_counts", "grid"),
    [(TYPICAL_FEATURE_COUNTS, GRID), ((20_000, 4_000, 1_000), None)],
    ids=["usual", "wide"],
)
def test_tuning_against_a_loop(case, feature_counts, grid):
    arguments, errors = time_tuning(case, feature_counts, grid)
    if case.compares_peers:
        expected = case.time_peer("a lean NumPy loop", lambda: compute_tuning_errors(*arguments))
        case.check_error(np.abs(errors - expected).max(), 1e-12)


def test_tuning_against_cca_zoo(case):
    if not (case.compares_peers and (module := peers.import_optional("cca_zoo.sparse"))):
        pytest.skip("needs cca-zoo, and NumPy in float64")
    (blocks, labels, splits, points, _), errors = time_tuning(
        case, TYPICAL_FEATURE_COUNTS, GRID, ", per fit"
    )
    views = [standardize_columns(x[splits[0][0]])[0] for x in (*blocks, np.eye(3)[labels])]
    sampled_points = points[::33]

    def fit_sampled_points():
        return [
            module.SpanCCA(1, span=[*keep, 3], random_state=0).fit(views) for keep in sampled_points
        ]

    case.time_peer(f"cca-zoo's SpanCCA, scaled from {len(sampled_points)} fits", fit_sampled_points)
    case.record["peer_seconds"] *= 5 * errors.size / len(sampled_points)


@pytest.mark.parametrize("keep", [20, "auto"])
@pytest.mark.parametrize(("row_factor", "column_factor"), [(1, 1), (10, 1), (1, 10)])
def test_estimator_as_the_data_grow(case, keep, row_factor, column_factor):
    n_samples = 150 * row_factor
    feature_counts = [n_features * column_factor for n_features in TYPICAL_FEATURE_COUNTS]
    blocks, labels = draw_labeled_blocks(n_samples, feature_counts)
    model = mbgpu.BlockPLSDA(2, keep=keep, progress=False)
    name = f"{format_shape(n_samples, feature_counts)}, keep={keep}"
    case.time("BlockPLSDA", name, lambda *x: model.fit(x, labels), *blocks)
    assert model.score(blocks, labels) > 0.85


def test_nested_performance(case):
    blocks, labels = draw_labeled_blocks(150, TYPICAL_FEATURE_COUNTS)
    model = mbgpu.BlockPLSDA(2, keep="auto", progress=False)
    device_blocks = list(map(case.to_device, blocks))
    result = case.benchmark.pedantic(model.performance, (device_blocks, labels), {"n_repeats": 1})
    case.record.update(
        group="BlockPLSDA", name=f"{format_shape(150, TYPICAL_FEATURE_COUNTS)}, nested in 5 folds"
    )
    assert result.error < 0.2
