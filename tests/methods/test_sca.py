"""SCA of dense and sparse blocks, from the Gram matrix and by Lanczos iteration."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import sparse_threads
from mbgpu._blocks import validate_blocks
from mbgpu.simulate import linked_blocks
from tests.planted import (
    assert_same_up_to_sign,
    gaussian,
    orthonormality_error,
    tolerance,
    with_spectrum,
)


@pytest.mark.parametrize("n_rows", [12, 90])
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_sca_is_the_svd_of_the_concatenation(backend, dtype, rng, n_rows, shared):
    blocks = [gaussian(rng, n_rows, n_columns) for n_columns in (20, 15, 3)]
    left, values, right = np.linalg.svd(np.hstack(blocks), full_matrices=False)
    inputs = [(block if shared == "rows" else block.T).astype(dtype) for block in blocks]
    result = backend.run(mbgpu.sca, inputs, 3, shared=shared)
    assert result.shared.dtype == result.specific[0].dtype == result.explained.dtype == dtype
    shared_scale = 1 if shared == "rows" else values[:3]
    specific_scale = values[:3] if shared == "rows" else 1
    atol = tolerance(dtype, 1e-10, 2e-3)
    assert_same_up_to_sign(result.shared, left[:, :3] * shared_scale, atol)
    assert_same_up_to_sign(np.vstack(result.specific), right[:3].T * specific_scale, atol)
    for block, specific, explained in zip(blocks, result.specific, result.explained, strict=True):
        terms = [
            np.sum(np.outer(x, y) ** 2) for x, y in zip(result.shared.T, specific.T, strict=True)
        ]
        assert_allclose(explained, np.array(terms) / np.sum(block**2), atol=tolerance(dtype))
        assert_allclose(result.shared @ specific.T, left[:, :3] @ left[:, :3].T @ block, atol=atol)


@pytest.mark.parametrize("shape", [(30, 400), (400, 30)], ids=str)
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_small_singular_values_are_accurate(backend, rng, shape, shared):
    spectrum = np.geomspace(1, 1e-11, 8)
    matrix = with_spectrum(rng, *shape, spectrum)
    blocks = np.array_split(matrix, 2, axis=1 if shared == "rows" else 0)
    result = backend.run(mbgpu.sca, blocks, 8, shared=shared)
    scores, loadings = (result.shared, np.vstack(result.specific))[:: 1 if shared == "rows" else -1]
    assert orthonormality_error(scores) < 1e-12
    assert_allclose(np.linalg.norm(loadings, axis=0), spectrum, atol=1e-15, rtol=1e-12)


def test_n_components_above_rank_warns(backend, dtype, rng):
    blocks = np.array_split(with_spectrum(rng, 12, 38, [3, 2, 1]).astype(dtype), 2, axis=1)
    with pytest.warns(mbgpu.RankWarning, match="only 3"):
        result = backend.run(mbgpu.sca, blocks, 20, shared="rows")
    assert_allclose(result.explained.sum(axis=1), 1, atol=tolerance(dtype))


def test_large_blocks_use_lanczos_iteration(backend, dtype):
    blocks = linked_blocks(1300, [800, 700], [[1, 1, 0], [1, 0, 1]])
    progress_events = []
    inputs = [block.astype(dtype) for block in blocks]
    result = backend.run(mbgpu.sca, inputs, 3, shared="rows", callback=progress_events.append)
    assert {progress.stage for progress in progress_events} == {"krylov"}
    products = sum(block @ (block.T @ result.shared) for block in blocks)
    values = np.sum(products * result.shared, axis=0)
    assert_allclose(products / values, result.shared, atol=tolerance(dtype, 1e-10, 1e-4))
    assert values.sum() > 0.69 * sum(np.sum(block**2) for block in blocks)


@pytest.mark.parametrize("n_rows", [12, 90])
def test_complex_blocks_match_svd(rng, n_rows):
    blocks = [gaussian(rng, n_rows, n_columns, complex_valued=True) for n_columns in (20, 15)]
    left = np.linalg.svd(np.hstack(blocks))[0][:, :4]
    by_rows = mbgpu.sca(blocks, 4, shared="rows")
    by_columns = mbgpu.sca([block.T for block in blocks], 4, shared="columns")
    for result in (by_rows, by_columns):
        expected = left @ left.conj().T @ blocks[1]
        assert_allclose(result.shared @ result.specific[1].T, expected, atol=1e-10)


def test_result_is_invariant_to_scale_and_zero_block(dtype, rng):
    blocks = [gaussian(rng, 12, n_columns) for n_columns in (20, 15)]
    expected = mbgpu.sca(blocks, 3, shared="rows")
    for scale in (tolerance(dtype, 1e200, 1e25), tolerance(dtype, 1e-200, 1e-25)):
        inputs = [(block * scale).astype(dtype) for block in [*blocks, np.zeros((12, 2))]]
        result = mbgpu.sca(inputs, 3, shared="rows")
        assert_allclose(result.specific[0] / scale, expected.specific[0], atol=tolerance(dtype))
        assert_allclose(result.explained, [*expected.explained, [0, 0, 0]], atol=tolerance(dtype))


@pytest.mark.parametrize("spectrum", [[1] * 40, [3] * 2 + [2] * 20 + [1] * 18], ids=["all", "some"])
def test_subset_of_tied_components_is_orthonormal(dtype, rng, spectrum):
    matrix = with_spectrum(rng, 40, 90, spectrum).astype(dtype)
    result = mbgpu.sca([matrix], 5, shared="rows")
    assert orthonormality_error(result.shared) < tolerance(dtype, 1e-13, 1e-5)
    assert_allclose(np.linalg.norm(result.specific[0], axis=0), spectrum[:5], tolerance(dtype))


# Many components of sparse blocks, for which Lanczos iteration uses a small width.
LEADING_SPECTRA = {
    "slow decay": np.geomspace(10, 1.1, 40),
    "dominant first": np.append(1e3, np.geomspace(10, 1.1, 39)),
    "repeated": np.repeat([5.0, 2.0, 1.5], [22, 3, 15]),
    "fast decay": np.geomspace(1e5, 1.1, 40),
    "low rank": np.geomspace(1e9, 1e8, 30),
}


@pytest.mark.parametrize("kind", LEADING_SPECTRA)
def test_sparse_blocks_give_known_singular_values(rng, dtype, kind):
    values = np.append(LEADING_SPECTRA[kind], rng.uniform(0, 1, 1200 - len(LEADING_SPECTRA[kind])))
    left, right = (
        scipy.sparse.block_diag([scipy.sparse.coo_array(block) for block in orthogonal_blocks])
        for orthogonal_blocks in np.linalg.qr(rng.normal(size=(2, 300, 4, 4))).Q
    )
    matrix = left @ scipy.sparse.diags_array(rng.permutation(values)) @ right
    matrix = scipy.sparse.csr_array(matrix, dtype=dtype)
    progress_events = []
    result = mbgpu.sca(
        [matrix[:, :700], matrix[:, 700:]], 30, shared="rows", callback=progress_events.append
    )
    assert progress_events
    actual = np.linalg.norm(np.vstack(result.specific), axis=0)
    assert_allclose(actual, values[:30], rtol=tolerance(dtype, 1e-11, 1e-4))
    assert orthonormality_error(result.shared) < tolerance(dtype, 1e-12, 1e-5)


@pytest.mark.parametrize("transpose", [False, True])
def test_chunked_sparse_column_statistics_match_dense(rng, dtype, transpose, monkeypatch):
    monkeypatch.setattr(sparse_threads, "_MIN_ENTRIES_PER_THREAD", 20)
    dense = (rng.poisson(0.4, (90, 7)) * (rng.uniform(size=(90, 1)) < 0.8)).astype(dtype)
    (block,) = validate_blocks({"x": scipy.sparse.csr_array(dense)}, None)
    if transpose:
        block = block.transposed()
        dense = dense.T
    means = block.compute_column_means()
    assert_allclose(means, dense.mean(axis=0), rtol=1e-6)
    assert_allclose(
        block.compute_column_sums_of_squares(means), len(dense) * dense.var(axis=0), rtol=1e-5
    )


def test_high_density_sparse_matrix_matches_dense(rng):
    dense = rng.poisson(2, (20_000, 60)) * np.geomspace(1, 9, 60)
    actual, expected = (
        mbgpu.SCA(2).fit([x]).shared_ for x in (scipy.sparse.csr_array(dense), dense)
    )
    assert_allclose(actual, expected, atol=1e-12)
