import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from mbgpu.simulate import linked_blocks
from tests.planted import orthonormality_error, read_table, tolerance

PATTERN = np.array([[1, 1, 1, 0], [1, 0, 0, 1]], dtype=bool)


def get_sorted_columns(pattern):
    return sorted(map(tuple, np.asarray(pattern, bool).T))


def generate_pattern(rng, n_blocks, n_components):
    while True:
        pattern = rng.uniform(size=(n_blocks, n_components)) < 0.5
        if pattern.any(axis=0).all() and pattern.any(axis=1).all():
            return pattern


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_disco_recovers_planted_pattern_and_preserves_sca_fit(backend, dtype, shared):
    blocks = [x.astype(dtype) for x in linked_blocks(40, [60, 50], PATTERN, noise=0.1)]
    blocks = blocks if shared == "rows" else [block.T for block in blocks]
    result = backend.run(mbgpu.disco, blocks, 4, shared=shared)
    assert_array_equal(result.pattern, PATTERN)
    assert result.shared.dtype == dtype
    assert np.all(result.explained[~PATTERN] < 0.01)
    scores = [ranked.score for ranked in result.ranking]
    assert scores == sorted(scores)
    unrotated = mbgpu.sca(blocks, 4, shared=shared)
    for specific, unrotated_specific in zip(result.specific, unrotated.specific, strict=True):
        expected_fit = unrotated.shared @ unrotated_specific.T
        assert_allclose(
            result.shared @ specific.T, expected_fit, atol=tolerance(dtype, 1e-10, 1e-3)
        )
    loadings = (np.vstack(result.specific) if shared == "rows" else result.shared)[:, 1:3]
    norms = np.linalg.norm(loadings, axis=0)
    assert orthonormality_error(loadings / norms) < tolerance(dtype, 1e-9)
    assert norms[0] > norms[1]


def test_disco_matches_published_table_and_pattern(backend, data):
    blocks = [read_table(data / "stategra_gbm" / f"{name}.csv") for name in ("mrna", "mirna")]
    blocks = [(block - block.mean(axis=0)) / block.std(axis=0) for block in blocks]
    blocks = [block / np.linalg.norm(block) for block in blocks]
    result = backend.run(mbgpu.disco, blocks, 6, shared="rows")
    assert_array_equal(result.pattern, [[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1]])
    published = [
        [0.5474045, 0.1743694, 0.19867673, 0.07953539, 0, 0],
        [0.6189477, 0.0927475, 0, 0, 0.1632240, 0.1249985],
    ]
    assert_allclose(result.explained, published, atol=2e-5)
    adapted_gsvd = backend.run(mbgpu.gsvd, blocks[0].T, blocks[1].T, rank=6)
    assert_allclose(
        adapted_gsvd.c**2, [1, 0.9999937, 0.5211763, 0.3859554, 0.0000026, 0], atol=1e-6
    )


def test_disco_preserves_column_order_of_supplied_pattern(backend):
    blocks = linked_blocks(40, [60, 50], PATTERN, noise=0)
    pattern = PATTERN[:, [3, 1, 0, 2]]
    result = backend.run(mbgpu.disco, blocks, 4, shared="rows", pattern=pattern)
    assert_array_equal(result.pattern, pattern)
    assert np.all(result.explained[~pattern] < 1e-20)
    assert result.explained[0, 1] > result.explained[0, 3]


@pytest.mark.parametrize("ratio", [100, 1e4])
def test_disco_zeros_and_iteration_count_are_robust_to_block_scale(backend, ratio):
    first, second = linked_blocks(40, [60, 50], PATTERN, noise=0)
    result = backend.run(mbgpu.disco, [ratio * first, second], 4, shared="rows")
    assert_array_equal(result.pattern, PATTERN)
    assert np.all(result.explained[~PATTERN] < 1e-14)
    assert result.convergence.n_iter < 15


@pytest.mark.parametrize(("n_blocks", "n_components"), [(2, 5), (3, 4), (4, 6), (9, 12)])
@pytest.mark.parametrize("seed", range(4))
def test_disco_recovers_random_patterns(n_blocks, n_components, seed):
    pattern = generate_pattern(np.random.default_rng(seed), n_blocks, n_components)
    blocks = linked_blocks(80, [120] * n_blocks, pattern, noise=0.2, seed=seed)
    assert get_sorted_columns(
        mbgpu.disco(blocks, n_components, shared="rows").pattern
    ) == get_sorted_columns(pattern)


def test_disco_equals_sca_when_all_components_are_common():
    blocks = linked_blocks(40, [60, 50], np.ones((2, 3)))
    result = mbgpu.disco(blocks, 3, shared="rows")
    assert result.pattern.all()
    assert_allclose(result.shared, mbgpu.sca(blocks, 3, shared="rows").shared, atol=1e-9)


def test_disco_loss_matches_rotate_to_target_on_full_loadings():
    pattern = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]], dtype=bool)
    blocks = linked_blocks(30, [20, 25, 15], pattern, noise=0.5)
    loadings = np.vstack(mbgpu.sca(blocks, 4, shared="rows").specific)
    weights = np.repeat(~pattern, [20, 25, 15], axis=0)
    rotated = np.vstack(mbgpu.disco(blocks, 4, shared="rows", pattern=pattern).specific)
    assert_allclose(np.sum(rotated[weights] ** 2), mbgpu.rotate_to_target(loadings, weights).loss)


def test_disco_truncates_supplied_pattern_to_data_rank():
    blocks = linked_blocks(40, [60, 50], PATTERN[:, [0, 3]], noise=0)
    with pytest.warns(mbgpu.RankWarning):
        result = mbgpu.disco(blocks, 4, shared="rows", pattern=PATTERN)
    assert_array_equal(result.pattern, PATTERN[:, [0, 3]])


@pytest.mark.parametrize("seed", range(8))
def test_disco_pattern_is_invariant_to_block_order(seed):
    rng = np.random.default_rng(seed)
    blocks = [
        rng.normal(size=(30, 8)) @ rng.normal(size=(8, 40)) + rng.normal(size=(30, 40))
        for _ in "ab"
    ]
    forward, backward = (
        mbgpu.disco(ordered_blocks, 6, shared="rows") for ordered_blocks in (blocks, blocks[::-1])
    )
    assert get_sorted_columns(forward.pattern) == get_sorted_columns(backward.pattern[::-1])
