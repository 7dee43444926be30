"""Sparse loadings in SCA and DiscoSCA."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from mbgpu._solvers.sparse_loadings import keep_largest_entries

PATTERN = np.array([[1, 1, 0], [1, 0, 1]])


def simulate_sparse_blocks(strengths, seed=0, size=8, overlap=0, n_samples=90, widths=(70, 50)):
    """Blocks whose (blocks, components) `strengths` lie on `size` features each."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, len(strengths[0])))
    loadings = []
    for width, row in zip(widths, strengths, strict=True):
        part = np.zeros((width, len(row)))
        order = rng.permutation(width)
        for j, strength in enumerate(row):
            features = order[j * (size - overlap) :][:size]
            part[features, j] = strength * rng.choice([-1, 1], size) * rng.uniform(1, 1.5, size)
        loadings.append(part)
    blocks = [scores @ matrix.T + rng.normal(size=(n_samples, len(matrix))) for matrix in loadings]
    return blocks, loadings


def get_supports(loadings):
    return sorted(np.flatnonzero(column).tolist() for column in np.vstack(loadings).T)


def preprocess_blocks(model, blocks):
    return [
        (x - b.preprocessor.means) * b.preprocessor.factors
        for x, b in zip(blocks, model.blocks_, strict=True)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("strengths", "overlap"),
    [([1] * 6, 0), ([1000, 30, 1], 0), ([30, 30, 1, 1], 0), ([1] * 4, 3), ([10, 3, 1], 3)],
)
def test_sca_recovers_true_support(strengths, overlap, seed):
    blocks, loadings = simulate_sparse_blocks([strengths] * 2, seed, overlap=overlap)
    model = mbgpu.SCA(len(strengths), keep=8).fit(blocks)
    assert get_supports(model.specific_) == get_supports(loadings)
    assert np.all(np.diff(model.explained_.sum(axis=0)) <= 0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("strengths", [[1, 1, 1], [1, 20, 2], [20, 1, 1], [1, 100, 100]])
def test_disco_recovers_true_support_and_component_kinds(strengths, seed):
    blocks, loadings = simulate_sparse_blocks(PATTERN * strengths, seed)
    model = mbgpu.DiscoSCA(3, keep=8, weighting="none").fit([blocks[0], 1.5 * blocks[1]])
    assert_array_equal(np.vstack(model.specific_) != 0, np.vstack(loadings) != 0)
    assert list(model.summary()["kind"]) == ["common", "distinctive for 0", "distinctive for 1"]


def test_keep_applies_per_component():
    for seed in range(6):
        (narrow, few), (wide, many) = (
            simulate_sparse_blocks([[strength]] * 2, seed + 10 * size, size)
            for strength, size in [(1 + 2 * (seed % 2), 3), (1, 12)]
        )
        blocks = [np.hstack(pair) for pair in zip(narrow, wide, strict=True)]
        actual = mbgpu.SCA(2, keep=[[3, 12], [3, 12]]).fit(blocks).specific_
        for part, first, second in zip(actual, few, many, strict=True):
            assert_array_equal(part != 0, scipy.linalg.block_diag(first, second) != 0)


@pytest.mark.parametrize(
    ("kind", "shared"), [("SCA", "rows"), ("SCA", "columns"), ("DiscoSCA", "rows")]
)
def test_sparse_fit_attributes_are_consistent(kind, shared):
    blocks = simulate_sparse_blocks(PATTERN, overlap=4)[0]
    blocks = blocks if shared == "rows" else [blocks[0][:60], 3 * blocks[0][60:]]
    model = getattr(mbgpu, kind)(3, keep=6, shared=shared).fit(blocks)
    scores, loadings = (
        [tables[key].to_numpy() for key in ([*tables] * 2)[:2]]
        for tables in (model.score_tables(), model.loading_tables())
    )
    for x, t, p, shares in zip(
        preprocess_blocks(model, blocks), scores, loadings, model.explained_, strict=True
    ):
        assert set(np.count_nonzero(p, axis=0)) <= {0, 6}
        assert shares.sum() == pytest.approx(1 - np.sum((x - t @ p.T) ** 2) / np.sum(x**2))
    complete = scores[0] if shared == "rows" else np.vstack(scores)
    assert_allclose(complete.T @ complete, np.eye(3), atol=1e-12)
    assert_allclose(np.vstack(model.transform(blocks)), complete, atol=1e-12)
    assert 0 < model.score(blocks) < 1


def test_keeping_all_features_matches_dense_sca():
    blocks = simulate_sparse_blocks(PATTERN)[0]
    full = mbgpu.SCA(3, keep=1000).fit(blocks)
    dense = mbgpu.SCA(3).fit(blocks)
    assert_allclose(full.shared_, dense.shared_, atol=1e-8)
    assert_allclose(full.explained_, dense.explained_)


def test_selection_matches_across_backends(backend, dtype):
    blocks = simulate_sparse_blocks(PATTERN * [1, 10, 1])[0]
    if backend.name == "jax" and dtype == "float32":
        pytest.skip("compiles the same programs again")
    expected = mbgpu.SCA(3, keep=5).fit(blocks)
    model = mbgpu.SCA(3, keep=5).fit(backend.put([x.astype(dtype) for x in blocks]))
    assert backend.get(model.shared_).dtype == dtype
    assert_allclose(
        backend.get(model.shared_), expected.shared_, atol=3 * np.finfo(dtype).eps ** 0.5
    )
    assert get_supports(backend.get(model.specific_)) == get_supports(expected.specific_)


@pytest.mark.parametrize("kind", ["sparse", "disk", "dask"])
def test_selection_matches_across_storage_types(kind, tmp_path):
    blocks = stored = simulate_sparse_blocks(PATTERN)[0]
    if kind == "sparse":
        stored = list(map(scipy.sparse.csr_array, blocks))
    elif kind == "dask":
        stored = [pytest.importorskip("dask.array").from_array(x, (45, -1)) for x in blocks]
    else:
        file = pytest.importorskip("h5py").File(tmp_path / "blocks.h5", "w")
        stored = [file.create_dataset(str(k), data=x) for k, x in enumerate(blocks)]
    actual, expected = (mbgpu.DiscoSCA(3, keep=8).fit(x) for x in (stored, blocks))
    assert_allclose(np.vstack(actual.specific_), np.vstack(expected.specific_), atol=1e-7)


@pytest.mark.parametrize("kind", ["SCA", "DiscoSCA"])
@pytest.mark.parametrize("lacking", ["cells", "samples"])
def test_keep_supports_missing_entries_and_absent_blocks(kind, lacking, rng):
    blocks, loadings = simulate_sparse_blocks(1.5 * PATTERN)
    if lacking == "cells":
        blocks = [np.where(rng.random(x.shape) < 0.1, np.nan, x) for x in blocks]
    else:
        blocks[1][:15] = np.nan
    model = getattr(mbgpu, kind)(3, keep=8).fit(blocks)
    actual = [set(support) for support in get_supports(model.specific_)]
    assert all(any(set(true) <= support for support in actual) for true in get_supports(loadings))
    assert_allclose(model.transform(blocks), model.shared_, atol=1e-4)


def test_transform_accepts_missing_entries_and_blocks(rng):
    blocks = simulate_sparse_blocks(1.5 * PATTERN, n_samples=200)[0]
    model = mbgpu.DiscoSCA(3, keep=8).fit([x[:100] for x in blocks])
    new = [x[100:] for x in blocks]
    complete = model.transform(new)
    incomplete = [np.where(rng.random(x.shape) < 0.2, np.nan, x) for x in new]
    for partial, columns in [(incomplete, slice(3)), ([new[0], None], slice(2))]:
        errors = (model.transform(partial) - complete)[:, columns]
        assert np.sum(errors**2) < 0.05 * np.sum(complete[:, columns] ** 2)


@pytest.mark.parametrize("form", ["dict", "table"])
def test_transform_requires_only_selected_features(form):
    a, b = (
        pd.DataFrame(x).add_prefix(n)
        for x, n in zip(simulate_sparse_blocks(PATTERN)[0], "ab", strict=True)
    )

    def make_input(a, b):
        return {"a": a, "b": b} if form == "dict" else a.join(b)

    sizes = None if form == "dict" else (70, 50)
    model = mbgpu.DiscoSCA(3, keep=4, block_sizes=sizes).fit(make_input(a, b))
    first, second = (x.index[x.any(axis=1)] for x in model.loading_tables().values())
    assert_allclose(model.transform(make_input(a[first], b[second])), model.shared_, atol=1e-12)
    with pytest.raises(ValueError, match=first[0]):
        model.transform(make_input(a[first[1:]], b))


def test_component_is_reclassified_after_selection(rng):
    common, distinctive = rng.normal(size=(2, 150, 1))
    first = np.hstack([common + rng.normal(size=(150, 60)), 6 * distinctive])
    blocks = [first, 0.5 * common + rng.normal(size=(150, 60))]
    assert mbgpu.DiscoSCA(1, weighting="none").fit(blocks).summary()["kind"].item() == "common"
    model = mbgpu.DiscoSCA(1, keep=1, weighting="none").fit(blocks)
    scores = model.shared_[:, 0]
    is_common = abs(np.corrcoef(scores, common[:, 0])[0, 1]) > 0.5
    assert (model.summary()["kind"].item() == "common") == is_common
    assert model.specific_[1].any() == is_common


def test_sparse_noise_component_is_not_common():
    for seed in range(5):
        blocks = list(np.random.default_rng(seed).normal(size=(2, 30, 400)))
        assert set(mbgpu.DiscoSCA(2, keep=10).fit(blocks).summary()["kind"]) == {"noise"}
        inputs = mbgpu.DiscoSCA(1, keep=10, pattern=[[1], [1]]).fit(blocks)
        assert inputs.summary()["p-value"].item() > 0.01


def test_keep_handles_duplicates_constants_and_low_rank():
    column, other = np.random.default_rng(0).normal(size=(2, 20, 1))
    block = np.hstack([0 * column, column, column, 0.5 * other])
    with pytest.warns(mbgpu.RankWarning):
        model = mbgpu.SCA(3, keep=[1, 1, 1]).fit([block])
    assert np.count_nonzero(model.specific_[0], axis=0).tolist() == [1, 1]
    assert_allclose(model.transform([block]), model.shared_, atol=1e-12)
    rows = np.array([[1.0, -2, 2, 2, 3]] * 3)
    assert keep_largest_entries(rows, np.array([[0], [3], [5]])).tolist() == [
        [0] * 5,
        [0, -2, 2, 0, 3],
        [*rows[0]],
    ]


@pytest.mark.parametrize("kind", ["SCA", "DiscoSCA"])
def test_bootstrap_reports_selection_frequencies(kind):
    blocks, loadings = simulate_sparse_blocks(np.ones((2, 2)))
    model = getattr(mbgpu, kind)(2, keep=10).fit(blocks)
    table = pd.concat(model.bootstrap(blocks, 10).loadings.values())
    frequencies = table.xs("frequency", axis=1, level=1).to_numpy()
    assert_allclose(frequencies.sum(axis=0), 20)
    true = np.vstack(loadings).any(axis=1)
    assert frequencies[true].max(axis=1).min() == 1
    assert frequencies[~true].mean() < 0.05


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("SCA", {"keep": "auto"}, "GridSearchCV"),
        ("SCA", {"keep": 0}, "keep"),
        ("SCA", {"keep": {"rna": 2}}, "keep contains the unknown block name 'rna'"),
        ("SCA", {"keep": [[1, 2, 3], 2]}, "3 numbers for block 0, but there are 2"),
        ("SCA", {"keep": {0: 2}, "shared": "columns"}, "the same loadings"),
        ("DiscoSCA", {"keep": 2, "shared": "columns"}, "only for shared rows"),
    ],
)
def test_invalid_keep_raises(kind, options, message, rng):
    with pytest.raises(ValueError, match=message):
        getattr(mbgpu, kind)(2, **options).fit(list(rng.normal(size=(2, 9, 9))))
