"""Samples that lack a block are kept, and what is guessed for them is not taken for data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse

import mbgpu
from benchmarks.choice_rates import (
    THREE_BLOCK_PATTERN,
    TWO_BLOCK_PATTERN,
    draw_factor_blocks,
    mask_block_rows,
)
from mbgpu._blocks.sparse import InMemorySparseBlock
from tests.estimators.test_multiblock import ESTIMATOR_CLASSES, frames
from tests.planted import congruence, tolerance

ALL_COMPONENTS = [mbgpu.GSVD, mbgpu.HOGSVD, mbgpu.CommonFactors]


def compute_relative_error(guess, truth, training):
    return np.sum((guess - truth) ** 2) / np.sum((np.nanmean(training, axis=0) - truth) ** 2)


def test_absent_sample_name_equals_nan_row():
    tables = frames()
    incomplete = {name: table.copy() for name, table in tables.items()}
    incomplete["rna"].loc["s39"] = incomplete["atac"].loc[["s3", "s7"]] = np.nan
    named = {"rna": tables["rna"].drop("s39"), "atac": tables["atac"].drop(["s3", "s7"])[::-1]}
    model, expected = (mbgpu.DiscoSCA(3).fit(data) for data in (named, incomplete))
    assert_frame_equal(model.shared_, expected.shared_)
    assert_frame_equal(model.transform(named), model.shared_)
    assert model.notes_ == expected.notes_
    assert "'rna' lacks 1 sample" in model.notes_[0]
    assert model.notes_[1].endswith("'s3', 's7'.")
    assert model.dropped_ == []
    assert (~model.present_).sum(axis=1).tolist() == [1, 2]


@pytest.mark.parametrize(
    "model",
    [estimator_class(3) for estimator_class in ESTIMATOR_CLASSES]
    + [estimator_class() for estimator_class in ALL_COMPONENTS],
    ids=repr,
)
def test_imputed_block_has_lower_error_than_mean(model, rng):
    blocks = draw_factor_blocks(rng, 160, (120, 40))
    training = [x[:60] for x in blocks]
    new = [x[60:] for x in blocks]
    for fraction in (0, 1 / 3):
        inputs = mask_block_rows(training, fraction)
        assert_allclose(model.fit_transform(inputs), model.shared_, atol=1e-8)
        guess = model.inverse_transform(model.transform([new[0], None]))[1]
        assert compute_relative_error(guess, new[1], inputs[1]) < 0.85
    guess = model.inverse_transform(model.shared_)[1]
    assert compute_relative_error(guess[:20], training[1][:20], inputs[1]) < 0.85


def test_unrelated_block_is_imputed_by_its_mean(rng):
    blocks = draw_factor_blocks(rng, 260, (300, 60), [[1, 1, 0], [0, 0, 1]])
    model = mbgpu.DiscoSCA(3).fit([x[:60] for x in blocks])
    scores = model.transform([blocks[0][60:], None])
    assert (
        compute_relative_error(model.inverse_transform(scores)[1], blocks[1][60:], blocks[1]) < 1.1
    )
    is_distinctive = ~model.pattern_[0]
    assert scores[:, is_distinctive].std() < 0.3 * model.shared_[:, is_distinctive].std()


@pytest.mark.parametrize("is_missing", [0, 0.1])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_explained_ratios_use_observed_entries(estimator_class, is_missing, rng):
    blocks = mask_block_rows(draw_factor_blocks(rng, 45, (30, 20)), 1 / 3)
    blocks[1][rng.uniform(size=(45, 20)) < is_missing] = np.nan
    model = estimator_class(3, center=False).fit(blocks)
    assert_allclose(model.transform(blocks), model.shared_, atol=1e-5)
    pairs = zip(blocks, model.inverse_transform(model.shared_), strict=True)
    expected = [1 - np.nansum((x - fit) ** 2) / np.nansum(x**2) for x, fit in pairs]
    assert_allclose(model.explained_.sum(axis=1), expected)


@pytest.mark.parametrize(
    ("strengths", "fraction"),
    [(TWO_BLOCK_PATTERN, 0.2), (TWO_BLOCK_PATTERN, 0.5), (THREE_BLOCK_PATTERN, "each")],
)
def test_absent_blocks_preserve_rank_and_pattern(rng, strengths, fraction):
    blocks = draw_factor_blocks(rng, 120, (100, 60, 40)[: len(strengths)], strengths)
    expected, model = (
        mbgpu.DiscoSCA("auto").fit(data) for data in (blocks, mask_block_rows(blocks, fraction))
    )
    assert sorted(model.summary()["kind"]) == sorted(expected.summary()["kind"])
    assert model.n_components_ == 3
    assert congruence(np.vstack(model.specific_), np.vstack(expected.specific_)).min() > 0.9


@pytest.mark.parametrize("n_samples", [40, 120])
@pytest.mark.parametrize(
    ("strengths", "fraction"), [(TWO_BLOCK_PATTERN, 0.3), (THREE_BLOCK_PATTERN, "each")]
)
def test_imputation_error_adds_no_component_to_noiseless_data(rng, n_samples, strengths, fraction):
    blocks = draw_factor_blocks(rng, n_samples, (60, 30, 20)[: len(strengths)], 1e3 * strengths)
    assert mbgpu.SCA("auto").fit(mask_block_rows(blocks, fraction)).n_components_ == 3


def test_exactly_shared_component_is_imputed_exactly(rng):
    blocks = mask_block_rows(draw_factor_blocks(rng, 60, (30, 20), 1e9 * TWO_BLOCK_PATTERN), 0.3)
    assert mbgpu.SCA(3).fit(blocks).explained_.sum(axis=1) == pytest.approx(1, abs=1e-12)


def test_sample_dependent_absence_does_not_bias_means(rng):
    scores = np.sort(rng.normal(size=(50, 1)), axis=0)
    blocks = [scores * rng.normal(size=width) + 5 for width in (12, 9)]
    model = mbgpu.SCA(1).fit(mask_block_rows(blocks, 0.5))
    assert_allclose(model.inverse_transform(model.shared_)[1], blocks[1], atol=1e-8)
    assert_allclose(model.shared_.mean(), 0, atol=1e-12)


def test_redundant_blocks_without_common_samples_are_not_double_counted(rng):
    blocks = draw_factor_blocks(rng, 200, (30, 30, 30), np.full((3, 1), 3))
    inputs = [x[:100].copy() for x in blocks]
    inputs[1][:50] = inputs[2][50:] = np.nan
    model = mbgpu.SCA(1).fit(inputs)
    guess = model.inverse_transform(model.transform([None, blocks[1][100:], blocks[2][100:]]))[0]
    assert compute_relative_error(guess, blocks[0][100:], inputs[0]) < 0.2


def test_fit_matches_across_backends_and_dtypes(backend, dtype, rng):
    if (backend.name, dtype) == ("jax", np.float64):
        pytest.skip("one compilation is enough")
    blocks = mask_block_rows(draw_factor_blocks(rng, 30, (12, 9)), 0.3)
    blocks[0] = np.exp(blocks[0])
    expected = mbgpu.SCA(3, compositional=[0]).fit(blocks)
    inputs = backend.put([block.astype(dtype) for block in blocks])
    model = mbgpu.SCA(3, compositional=[0]).fit(inputs)
    tol = tolerance(dtype)
    for scores in (model.shared_, model.transform(inputs)):
        assert_allclose(mbgpu.to_numpy(scores), expected.shared_, atol=tol)
    assert_allclose(mbgpu.to_numpy(model.explained_), expected.explained_, atol=tol)


@pytest.mark.parametrize("model", [mbgpu.DiscoSCA("auto"), mbgpu.GSVD()], ids=repr)
@pytest.mark.parametrize("store", ["sparse", "stream", "dask"])
def test_fit_matches_across_storage_types(model, store, rng):
    blocks = mask_block_rows(draw_factor_blocks(rng, 600, (25, 15)), 0.3)
    expected = model.fit(blocks).shared_
    if store == "dask":
        inputs = [pytest.importorskip("dask.array").from_array(x, chunks=300) for x in blocks]
    else:
        inputs = [(sparse.csr_array if store == "sparse" else mbgpu.stream)(x) for x in blocks]
    with mbgpu.memory_budget(1e6):
        assert_allclose(model.fit_transform(inputs), expected, atol=1e-8)


def test_sparse_block_is_not_densified(rng, monkeypatch):
    anndata = pytest.importorskip("anndata")
    groups = rng.integers(3, size=6000)
    blocks = {}
    for name, rows in {"rna": np.arange(6000), "atac": rng.permutation(6000)[:4000]}.items():
        columns = 20 * groups[rows, None] + rng.integers(20, size=(len(rows), 12))
        columns[:, 9:] = rng.integers(3000, size=(len(rows), 3))
        entries = np.ones(columns.size), (np.arange(columns.size) // 12, columns.ravel())
        names = pd.DataFrame(index=rows.astype(str))
        blocks[name] = anndata.AnnData(sparse.csr_matrix(entries, (len(rows), 3000)), names)
    read = InMemorySparseBlock.read
    cells = []

    def counted(*arguments):
        cells.append((slab := read(*arguments)).size)
        return slab

    monkeypatch.setattr(InMemorySparseBlock, "read", counted)
    scores = mbgpu.DiscoSCA(2).fit_transform(blocks)
    assert 0 < sum(cells) < 0.01 * 4000 * 3000
    assert (scores.groupby(groups).std().max() < 0.3 * scores.std()).all()


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_empty_sample_gets_nan_scores(shared, rng):
    blocks = [np.exp(block) for block in draw_factor_blocks(rng, 30, (12, 12))]
    options = {"shared": shared, "compositional": True}
    expected = mbgpu.SCA(2, **options).fit([block[1:] for block in blocks])
    blocks[0][0] = blocks[1][0] = np.nan
    with pytest.warns(mbgpu.DataWarning, match="no scores, for 1 sample"):
        scores = (model := mbgpu.SCA(2, **options)).fit_transform(blocks)
    assert "no scores" in model.notes_[0]
    for actual in (
        np.hstack([*model.score_tables().values()]),
        np.column_stack(scores) if shared == "columns" else scores,
    ):
        assert np.isnan(actual[0]).all()
        assert_allclose(actual[1:], np.hstack([*expected.score_tables().values()]), atol=1e-12)
    assert np.isnan(model.inverse_transform(scores)[0][0]).all()


def test_transform_is_independent_of_other_samples(rng):
    blocks = draw_factor_blocks(rng, 50, (12, 9, 8), THREE_BLOCK_PATTERN)
    model = mbgpu.SCA(3).fit(blocks)
    new = mask_block_rows([x[:9] for x in blocks], "each")
    new[0][1, 2] = new[2][0, :4] = np.nan
    singly = [model.transform([x[row : row + 1] for x in new]) for row in range(9)]
    assert_allclose(model.transform(new), np.vstack(singly), atol=1e-9)


def test_insufficient_sample_overlap_raises():
    rna, atac = frames(n_samples=100).values()
    with pytest.raises(ValueError, match="only 2 in common"):
        mbgpu.SCA().fit([rna[:52], atac[50:]])
    with pytest.raises(ValueError, match="Block 1 has no values"):
        mbgpu.SCA().fit([rna, atac * np.nan])
    with pytest.raises(ValueError, match="no sample names in common"):
        mbgpu.SCA().fit([rna, atac]).transform([rna, atac.rename(index="other {}".format)])


@pytest.mark.parametrize("store", ["array", "dask"])
def test_subsample_suffices_to_fit_block_regressions(store, rng):
    blocks = draw_factor_blocks(rng, 70_000, (8, 6), np.full((2, 2), 5))
    inputs = blocks
    if store == "dask":
        inputs = [pytest.importorskip("dask.array").from_array(x, chunks=30_000) for x in blocks]
    model = mbgpu.SCA(2).fit(inputs)
    guess = model.inverse_transform(model.transform([blocks[0][:200], None]))[1]
    assert compute_relative_error(guess, blocks[1][:200], blocks[1]) < 0.1
