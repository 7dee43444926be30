"""Classification as common, distinctive or noise, on data with known links or with none."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import mbgpu
from mbgpu._blocks import DenseBlock
from mbgpu._stats import rank_estimation
from mbgpu.simulate import linked_blocks
from tests.planted import read_table

PATTERN = np.array([[1, 1, 0], [1, 0, 1]], dtype=bool)
KINDS = ["common", "distinctive for 0", "distinctive for 1"]


def simulate_blocks(seed, n_samples, feature_counts, strengths, scores=None):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, len(strengths[0]))) if scores is None else scores
    return [
        (scores * block_strengths) @ rng.normal(size=(len(block_strengths), n_features))
        + rng.normal(size=(n_samples, n_features))
        for block_strengths, n_features in zip(strengths, feature_counts, strict=True)
    ]


def fit_kinds(blocks, n_components, estimator=mbgpu.DiscoSCA, **options):
    return estimator(n_components, **options).fit(blocks).summary()["kind"].tolist()


def count_common(*arguments, **options):
    return sum(kind.startswith("common") for kind in fit_kinds(*arguments, **options))


@pytest.mark.parametrize("estimator", [mbgpu.DiscoSCA, mbgpu.GSVD, mbgpu.HOGSVD])
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_link_is_detected_and_vanishes_after_shuffling(estimator, shared):
    n_false_positives = 0
    for seed in range(6):
        blocks = simulate_blocks(seed, 60, (200, 40), [[1, 5, 0], [1, 0, 1]])
        shuffled = [blocks[0], np.random.default_rng(seed).permutation(blocks[1])]
        if shared == "columns":
            blocks = [block.T for block in blocks]
            shuffled = [block.T for block in shuffled]
        assert sorted(fit_kinds(blocks, 3, estimator, shared=shared)) == KINDS
        n_false_positives += count_common(shuffled, 3, estimator, shared=shared) > 0
    assert n_false_positives <= 1


def test_nutrimouse_has_common_components_only_without_shuffling(data):
    genes, lipids = (read_table(data / "nutrimouse" / f"{name}.csv") for name in ("gene", "lipid"))
    assert count_common([genes, lipids], 4, scale=True) == 2
    rng = np.random.default_rng(0)
    assert (
        sum(count_common([genes, rng.permutation(lipids)], 4, scale=True) for _ in range(20)) <= 1
    )


def test_large_component_overlapping_common_ones_is_not_noise(data):
    blocks = [read_table(data / "nutrimouse" / f"{name}.csv") for name in ("gene", "lipid")]
    table = mbgpu.GSVD(None, scale=True).fit(blocks).summary()
    assert table.loc["C38", "explained in 1"] == pytest.approx(0.227, abs=1e-3)
    assert table.loc["C38", "kind"] == "distinctive for 1"
    assert (table.loc[table["kind"] != "noise", "correlation"] > 0).all()


@pytest.mark.parametrize("keep", [None, 8])
def test_imposed_common_component_does_not_absorb_distinctive_signal(rng, keep):
    a = rng.normal(size=(70, 60))
    b = rng.normal(size=(70, 25))
    a += rng.normal(size=(70, 1)) * rng.normal(size=60)
    model = mbgpu.DiscoSCA(2, pattern=[[1, 1], [1, 0]], keep=keep).fit([a, b])
    assert model.summary().loc["C2", "kind"] == "distinctive for 0"


def test_stategra_seventh_component_is_noise(data):
    blocks = [read_table(data / "stategra_gbm" / f"{name}.csv") for name in ("mrna", "mirna")]
    assert fit_kinds(blocks, 7, scale=True) == [*np.repeat(KINDS, 2), "noise"]


def test_components_without_signal_are_noise():
    assert fit_kinds(simulate_blocks(0, 40, (500, 50), [[1, 1], [0, 0]]), 3) == [KINDS[1]] * 2 + [
        "noise"
    ]
    assert set(fit_kinds(simulate_blocks(0, 60, (1000, 300), [[0], [0]]), None, mbgpu.GSVD)) == {
        "noise"
    }


def test_noise_components_explain_little_of_any_block():
    summary = mbgpu.GSVD(5).fit(linked_blocks(60, [30, 20], PATTERN)).summary()
    assert summary[summary["kind"] == "noise"].filter(like="explained").to_numpy().sum() < 0.1


def test_weak_link_is_common_only_with_lower_min_correlation():
    scores = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 200)
    blocks = simulate_blocks(0, 200, (300, 100), np.eye(2), scores)
    model = mbgpu.DiscoSCA(2).fit(blocks)
    assert model.summary()["kind"].tolist() == KINDS[1:]
    assert_allclose(model.summary()["correlation"], np.corrcoef(scores.T)[0, 1], atol=0.03)
    assert_allclose(model.summary()["p-value"], 0.005)
    assert model.ranking_["common"].tolist() == [0, 1, 1]
    assert count_common(blocks, 2, min_correlation=0.3) == 1


def test_p_values_are_uniform_for_unrelated_blocks():
    p_values = []
    for seed in range(60):
        blocks = simulate_blocks(seed, 30, (40, 40), np.eye(2))
        p_values.append(mbgpu.DiscoSCA(2).fit(blocks).summary()["p-value"].iloc[0])
    assert_allclose(np.quantile(p_values, [0.25, 0.5, 0.75]), [0.25, 0.5, 0.75], atol=0.15)


def test_supplied_pattern_is_preserved_and_tested():
    blocks = simulate_blocks(0, 60, (80, 60), PATTERN)
    summary = mbgpu.DiscoSCA(3, pattern=[[1, 1, 1], [1, 1, 0]]).fit(blocks).summary()
    assert summary["kind"].tolist() == ["common", "common", KINDS[1]]
    assert summary["p-value"].iloc[:2].max() > 0.05


def test_threshold_removes_link_from_block_with_small_proportion():
    blocks = simulate_blocks(0, 100, (500, 50), [[1, 6, 0], [1, 0, 1]])
    assert sorted(fit_kinds(blocks, 3, threshold=0.2)) == [KINDS[1], KINDS[2], KINDS[2]]
    assert count_common(blocks, 3, mbgpu.GSVD, threshold=np.pi / 16) == 0


def test_means_of_uncentered_blocks_are_noise():
    blocks = [block + 50 for block in simulate_blocks(0, 60, (80, 60), PATTERN)]
    assert fit_kinds(blocks, 4, center=False) == [*KINDS, "noise"]


def test_high_variance_feature_is_noise_and_single_feature_can_be_linked():
    scores = np.random.default_rng(1).normal(size=(80, 3))
    blocks = simulate_blocks(0, 80, (80, 60), PATTERN, scores)
    blocks[0][:, 0] = 1e3 * np.random.default_rng(2).normal(size=80)
    assert fit_kinds(blocks, 4, weighting="none") == [*KINDS, "noise"]
    assert count_common([blocks[1], scores[:, :1]], 2) == 1


def test_weak_link_is_detected_in_steep_spectrum():
    assert fit_kinds(simulate_blocks(0, 80, (200, 100), [[1, 100, 0], [1, 0, 1]]), 3) == KINDS


def simulate_counts(seed, link_strength):
    rng = np.random.default_rng(seed)
    depths = (20 + 400 * rng.lognormal(size=80)).astype(int)
    factor = rng.normal(size=(80, 1))
    log_abundances = [
        1.5 * rng.normal(size=n_features)
        + link_strength * factor * rng.normal(size=n_features)
        + rng.normal(size=(80, n_features)) / 2
        for n_features in (150, 80)
    ]
    return [rng.multinomial(depths, mbgpu.clr_inverse(matrix)) for matrix in log_abundances]


@pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
@pytest.mark.parametrize("n_links", [0, 1])
def test_shared_sequencing_depth_neither_creates_nor_masks_links(n_links):
    n_common = [
        count_common(simulate_counts(seed, n_links), 3, compositional=True) for seed in range(4)
    ]
    assert n_common == [n_links] * 4


def test_pattern_is_recovered_when_blocks_overlap_only_pairwise():
    pattern = [[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 1]]
    blocks = simulate_blocks(0, 120, (80, 60, 50), pattern)
    for index, block in enumerate(blocks):
        block[index::3] = np.nan
    assert fit_kinds(blocks, 4) == ["common", "common to 0 + 1", KINDS[2], "distinctive for 2"]


def test_imputed_entries_create_no_link():
    blocks = simulate_blocks(0, 40, (60, 40), [[2, 0], [0, 0]])
    blocks[1][3:][np.random.default_rng(0).uniform(size=(37, 40)) < 0.7] = np.nan
    assert count_common(blocks, 1) == 0


def test_pattern_is_recovered_for_twenty_blocks():
    pattern = np.arange(20)[:, None] < [20, 12, 2, 1]
    result = mbgpu.disco(linked_blocks(60, [40] * 20, pattern), 4, shared="rows")
    assert_array_equal(result.pattern, pattern)


def test_rare_group_forms_link_on_long_shared_axis(backend):
    scores = np.random.default_rng(0).normal(size=(6001, 3))
    scores[:, 0] = 30 * (np.arange(6001) < 6)
    blocks = [
        block - block.mean(axis=0) for block in simulate_blocks(0, 6001, (40, 35), PATTERN, scores)
    ]
    result = backend.run(mbgpu.disco, blocks, 3, shared="rows")
    assert_array_equal(result.pattern, PATTERN)
    assert result.p_value[0] == pytest.approx(0.005)


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_sparse_and_dense_blocks_give_same_component_types(shared):
    blocks = [
        block * (np.abs(block) > 1.5) for block in simulate_blocks(0, 400, (500, 450), PATTERN)
    ]
    blocks = [block if shared == "rows" else block.T for block in blocks]
    dense, sparse = (
        mbgpu.DiscoSCA(4, shared=shared).fit(inputs).summary()
        for inputs in (blocks, [scipy.sparse.csr_array(block) for block in blocks])
    )
    assert dense["kind"].tolist() == sparse["kind"].tolist() == [*KINDS, "noise"]
    assert_allclose(dense["correlation"], sparse["correlation"], atol=1e-3)


@pytest.mark.parametrize("n_components", [2, 3, 5])
def test_warm_start_gives_same_component_types(backend, monkeypatch, n_components):
    blocks = [
        block - block.mean(axis=0) for block in simulate_blocks(0, 110, (6000, 1500), PATTERN)
    ]
    expected = mbgpu.disco(blocks, n_components, shared="rows")
    monkeypatch.setattr(rank_estimation, "_MIN_WARM_START_GRAM_COST", 0)
    result = backend.run(mbgpu.disco, blocks, n_components, shared="rows")
    assert_array_equal(result.pattern, expected.pattern)
    assert_array_equal(result.noise, expected.noise)
    assert_allclose(result.correlation[0], expected.correlation[0], atol=2e-3)


@pytest.mark.parametrize("shape", [(20, 400), (80, 80), (600, 30)])
def test_estimate_signal_recovers_rank_under_heteroscedastic_noise(shape):
    rng = np.random.default_rng(0)
    n_correct = 0
    for rank in [0, 2] * 10:
        block = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
        block = (block + rng.normal(size=shape)) * rng.lognormal(size=shape[1])
        signal = rank_estimation.estimate_signal(DenseBlock((block - block.mean(axis=0)).T), 6)
        n_correct += signal.rank == rank
    assert n_correct >= 19


@pytest.mark.parametrize("n_samples", [2, 3, 5])
def test_too_few_samples_or_zero_block_give_no_link(n_samples):
    first = np.random.default_rng(0).normal(size=(n_samples, 4))
    for second in (first, 0 * first):
        result = mbgpu.disco([first, second], 2, shared="rows")
        assert result.pattern.sum(axis=0).tolist() == [1, 1]
        assert_array_equal(result.p_value, 1)


def test_outlying_samples_neither_create_nor_mask_links():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        blocks = simulate_blocks(seed, 60, (200, 80), PATTERN)
        for index, block in enumerate(blocks):
            block[[index, 9]] += 12 * rng.normal(size=(2, block.shape[1]))
        assert count_common(blocks, 6) == 1


def test_pairwise_links_are_not_merged_into_one():
    scores = np.random.default_rng(0).multivariate_normal(np.zeros(3), 0.3 + 0.7 * np.eye(3), 200)
    blocks = simulate_blocks(0, 200, (100, 50, 70), [[1, 1, 0], [1, 0, 1], [0, 1, 1]], scores)
    assert fit_kinds(blocks, 3) == ["common to 0 + 1", "common to 0 + 2", "common to 1 + 2"]


def test_labeled_pattern_is_aligned_by_block_name():
    blocks = dict(
        zip("ab", map(pd.DataFrame, simulate_blocks(0, 40, (50, 40), PATTERN)), strict=True)
    )
    model = mbgpu.DiscoSCA(3).fit(blocks)
    for ordered_blocks in (dict(reversed(blocks.items())), blocks):
        summary = mbgpu.DiscoSCA(3, pattern=model.pattern_).fit(ordered_blocks).summary()
        assert summary["kind"].tolist() == model.summary()["kind"].tolist()
    assert fit_kinds(list(blocks.values()), 3, pattern=model.pattern_) == KINDS


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize("estimator", [mbgpu.DiscoSCA, mbgpu.GSVD, mbgpu.HOGSVD])
def test_stored_blocks_give_same_summary(estimator, shared, tmp_path):
    dask = pytest.importorskip("dask.array")
    blocks = [
        block if shared == "rows" else block.T
        for block in simulate_blocks(0, 150, (40, 200), PATTERN)
    ]
    expected = estimator(3, shared=shared).fit(blocks).summary()
    for index, block in enumerate(blocks):
        np.save(tmp_path / f"{index}.npy", block)
    memory_maps = [np.load(tmp_path / f"{index}.npy", mmap_mode="r") for index in range(2)]
    for stored_blocks in (
        memory_maps,
        [dask.from_array(block, chunks=(75, -1)) for block in blocks],
    ):
        assert_frame_equal(estimator(3, shared=shared).fit(stored_blocks).summary(), expected)


def test_link_confined_to_last_features_of_wide_block_is_detected(monkeypatch):
    scores = np.random.default_rng(1).normal(size=(110, 3))
    first, last, second = simulate_blocks(0, 110, (5800, 200, 300), [[0, 2, 0], *PATTERN], scores)
    monkeypatch.setattr(rank_estimation, "_MIN_WARM_START_GRAM_COST", 0)
    assert fit_kinds([np.hstack([first, last]), second], 3) == KINDS


@pytest.mark.parametrize("n_samples", [50, 300])
@pytest.mark.parametrize("strengths", [PATTERN, [[1, 0, 0], [0, 1, 0]]])
def test_high_variance_samples_neither_create_nor_mask_links(n_samples, strengths):
    expected = KINDS if strengths is PATTERN else KINDS[1:]
    scales = np.geomspace(1, 8, n_samples)[:, None]
    n_correct = 0
    for seed in range(10):
        blocks = [
            block * scales for block in simulate_blocks(seed, n_samples, (120, 60), strengths)
        ]
        n_correct += fit_kinds(blocks, 4) == [*expected, "noise", "noise"][:4]
    assert n_correct >= 9


@pytest.mark.parametrize("shift", [0, 2])
def test_high_variance_group_forms_link_only_if_its_mean_differs(shift):
    group = (np.arange(60) < 8)[:, None]
    for seed in range(6):
        rng = np.random.default_rng(seed)
        blocks = [
            rng.normal(size=(60, n_features)) * (1 + group)
            + shift * group * rng.normal(size=n_features)
            for n_features in (100, 80)
        ]
        assert count_common(blocks, 3) == (shift > 0)


def test_type_i_error_is_controlled_with_shared_high_variance_features():
    p_values = []
    for seed in range(40):
        scales = np.random.default_rng(seed + 100).lognormal(size=600)
        blocks = [block.T * scales for block in simulate_blocks(seed, 600, (30, 40), np.eye(2))]
        p_values.append(mbgpu.disco(blocks, 2, shared="columns").p_value[0])
    assert np.mean(np.less_equal(p_values, 0.05)) <= 0.1


def test_surplus_components_do_not_replace_signal_with_shared_columns():
    for seed in range(10):
        blocks = [block.T for block in simulate_blocks(seed, 70, (90, 40), PATTERN)]
        exact, surplus = (
            mbgpu.DiscoSCA(n_components, shared="columns").fit(blocks) for n_components in (3, 6)
        )
        assert surplus.summary()["kind"].tolist() == [*KINDS, *["noise"] * 3]
        assert_allclose(surplus.explained_[:, :3], exact.explained_, atol=0.02)
    assert surplus.bootstrap(blocks, 10).components["lower"].iloc[:3].min() > 0.9
