"""`score` predicts each held-out cell from the others, so that a search can rely on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV

import mbgpu
from mbgpu.simulate import linked_blocks

PATTERN = [[1, 1, 0], [1, 0, 1]]


def compute_reference_score(values, loadings):
    error = 0
    for column in range(values.shape[1]):
        others = np.arange(values.shape[1]) != column
        scores = np.linalg.lstsq(loadings[others], values[:, others].T)[0]
        error += np.sum((values[:, column] - loadings[column] @ scores) ** 2)
    return 1 - error / np.sum(values**2)


@pytest.mark.parametrize("name", ["SCA", "DiscoSCA", "HOGSVD", "CommonFactors"])
def test_score_matches_leave_entry_out_reference(backend, name):
    blocks = linked_blocks(40, [9, 7], PATTERN, noise=0.3)
    options = {"center": False, "weighting": "none"}
    model = getattr(mbgpu, name)(3, **options).fit([block[:30] for block in blocks])
    new = [block[30:] for block in blocks]
    expected = compute_reference_score(np.hstack(new), np.vstack(model.specific_))
    assert_allclose(model.score(backend.put(new)), expected)

    transposed = [block.T for block in blocks]
    model = getattr(mbgpu, name)(3, shared="columns", **options).fit(transposed)
    assert_allclose(
        model.score(transposed), compute_reference_score(np.vstack(transposed), model.shared_)
    )


def test_grid_search_recovers_true_rank():
    table = np.hstack(linked_blocks(150, [20, 15], PATTERN, noise=0.3))
    search = GridSearchCV(mbgpu.SCA(block_sizes=(20, 15)), {"n_components": [1, 2, 3, 5, 10, 35]})
    assert search.fit(table).best_params_ == {"n_components": 3}


def test_pandas_output_keeps_block_scores_separate():
    blocks = [block.T for block in linked_blocks(12, [9, 7], PATTERN)]
    scores = mbgpu.SCA(2, shared="columns").set_output(transform="pandas").fit_transform(blocks)
    assert [matrix.shape for matrix in scores] == [(9, 2), (7, 2)]


def test_score_excludes_missing_entries(backend, rng):
    values = np.hstack(linked_blocks(40, [9, 7], PATTERN, noise=0.3))
    model = mbgpu.SCA(3, center=False, weighting="none").fit(values[:30])
    new = np.where(rng.uniform(size=(10, 16)) < 0.3, np.nan, values[30:])
    errors = [
        (1 - compute_reference_score(row[None, seen], model.specific_[0][seen])) * np.nansum(row**2)
        for row, seen in zip(new, ~np.isnan(new), strict=True)
    ]
    assert_allclose(model.score(backend.put(new)), 1 - sum(errors) / np.nansum(new**2))


@pytest.mark.parametrize("compositional", [False, True])
def test_score_of_incomplete_noise_is_negative(rng, compositional):
    values = np.where(rng.uniform(size=(80, 30)) < 0.3, np.nan, rng.lognormal(size=(80, 30)))
    model = mbgpu.SCA(6, compositional=compositional).fit(values[:40])
    assert model.score(values[40:]) < -0.1


def test_missing_part_equals_subcomposition(rng):
    (logs,) = linked_blocks(40, [12], [[1, 1]], noise=0.3)
    model = mbgpu.SCA(2, compositional=True, center=False).fit(np.exp(logs[:30]))
    new = np.exp(logs[30:])
    loadings = model.specific_[0][1:]
    new[:, 0] = np.nan
    error = 0
    ratios = mbgpu.clr(new[:, 1:])
    for part in range(11):
        others = np.arange(11) != part
        design = np.column_stack([np.ones(11), loadings])
        fitted = design[part] @ np.linalg.lstsq(design[others], ratios[:, others].T)[0]
        error += np.sum((ratios[:, part] - fitted) ** 2) * (10 / 11) ** 2
    assert_allclose(model.score(new), 1 - error / np.sum(ratios**2))
