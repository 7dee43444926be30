import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from tests.planted import congruence, gaussian, orthonormal, tolerance
from tests.properties.draws import compute_max_angle_sine

STRENGTHS = np.array([[1, 2, 0, 0, 1], [1, 0, 2, 0, 3], [1, 0, 0, 2, 0.5]])


def generate_planted_blocks(rng, n_columns, noise=0.0):
    shared = gaussian(rng, n_columns, 5)
    blocks = [(orthonormal(rng, 12, 5) * row) @ shared.T for row in STRENGTHS]
    return [block + noise * gaussian(rng, *block.shape) for block in blocks], shared


def compute_loss(blocks, result):
    pairs = zip(blocks, result.specific, strict=True)
    return sum(np.sum((block - specific @ result.shared.T) ** 2) for block, specific in pairs)


@pytest.mark.parametrize("method", [mbgpu.hogsvd, mbgpu.sca_ind])
@pytest.mark.parametrize("n_columns", [8, 50])
def test_planted_components_are_recovered(backend, dtype, rng, method, n_columns):
    blocks, shared = generate_planted_blocks(rng, n_columns)
    result = backend.run(method, [block.astype(dtype) for block in blocks], 5, shared="columns")
    assert result.shared.dtype == dtype
    assert congruence(result.shared, shared).min() > 1 - tolerance(dtype)
    assert compute_loss(blocks, result) < tolerance(dtype, 1e-18, 1e-6)


def test_hogsvd_orders_components_from_common_to_distinctive(rng):
    blocks, shared = generate_planted_blocks(rng, 8)
    result = mbgpu.hogsvd([block.T for block in blocks], shared="rows")
    assert_allclose(result.distinctiveness[[0, 2, 3, 4]], [0, 1, 1, 1], atol=1e-9)
    assert congruence(result.shared[:, :1], shared[:, :1]) > 1 - 1e-12


def test_hogsvd_matches_eigenvectors_of_mean_quotient(rng):
    blocks = [gaussian(rng, 30, 5) for _ in range(3)]
    grams = [block.T @ block for block in blocks]
    grams = [gram + 1e-3 * sum(grams) for gram in grams]
    quotients = sum(a @ np.linalg.inv(b) for a in grams for b in grams)
    actual = mbgpu.hogsvd(blocks, shared="columns").shared
    assert congruence(actual, np.linalg.eig(quotients)[1]).min() > 1 - 1e-10


@pytest.mark.parametrize("method", [mbgpu.hogsvd, mbgpu.sca_ind])
def test_two_blocks_give_adapted_gsvd(rng, method):
    blocks = generate_planted_blocks(rng, 8, noise=0.1)[0][:2]
    actual = method(blocks, 3, shared="columns").shared
    assert congruence(actual, mbgpu.gsvd(*blocks, rank=3).v).min() > 1 - 1e-10


@pytest.mark.parametrize("n_columns", [8, 50])
def test_sca_ind_satisfies_constrained_optimality_conditions(backend, rng, n_columns):
    blocks, _ = generate_planted_blocks(rng, n_columns, noise=0.1)
    result = backend.run(mbgpu.sca_ind, blocks, 4, shared="columns", tol=1e-13)
    assert np.all(np.diff(result.convergence.history) < 1e-14)
    assert compute_loss(blocks, result) > compute_loss(
        blocks, mbgpu.sca(blocks, 4, shared="columns")
    )
    for block, specific in zip(blocks, result.specific, strict=True):
        gram = specific.T @ specific
        assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-12)
        # Stationary among orthogonal columns: the multipliers are symmetric, with zero diagonal.
        multipliers = specific.T @ (block - specific @ result.shared.T) @ result.shared
        coupling = specific.T @ block @ result.shared * np.diag(gram)
        assert_allclose(np.diag(multipliers), 0, atol=1e-3)
        assert_allclose(coupling, coupling.T, atol=1e-3)


def test_sca_ind_rejects_block_with_fewer_rows_than_components(rng):
    blocks = [gaussian(rng, n_rows, 8) for n_rows in (10, 2, 10)]
    with pytest.raises(ValueError, match=r"blocks\[1\] has 2 rows, too few for 3"):
        mbgpu.sca_ind(blocks, 3, shared="columns")


@pytest.mark.parametrize("method", [mbgpu.hogsvd, mbgpu.sca_ind])
@pytest.mark.parametrize("n_blocks", [2, 3])
@pytest.mark.parametrize(("dtype", "ratio"), [("float64", 1e7), ("float32", 1e4)])
def test_small_blocks_determine_rotation_of_large_block(rng, method, n_blocks, dtype, ratio):
    shared = gaussian(rng, 12, 4)
    strengths = rng.uniform(0.2, 1, (n_blocks, 4))
    strengths[0] *= ratio
    blocks = [(orthonormal(rng, 20, 4) * row @ shared.T).astype(dtype) for row in strengths]
    actual = method(blocks, 4, shared="columns").shared
    assert compute_max_angle_sine(actual, shared) < tolerance(dtype, 1e-7, 1e-4)


def test_hogsvd_recovers_complex_blocks_of_unequal_scale(backend, rng):
    shared = gaussian(rng, 9, 3, complex_valued=True)
    strengths = np.array([[1, 0.5, 0], [1e-3, 3e-3, 0.2]])
    blocks = [orthonormal(rng, 12, 3, True) * row @ shared.T for row in strengths]
    result = backend.run(mbgpu.hogsvd, [x.astype("complex64") for x in blocks], 3, shared="columns")
    assert congruence(result.shared, shared).min() > 1 - 1e-5
    assert_allclose(result.specific[1] @ result.shared.T, blocks[1], atol=1e-5)


def test_hogsvd_separates_tied_components_with_zero_block(rng):
    shared = orthonormal(rng, 9, 4) * np.geomspace(1, 1e-4, 4)
    strengths = [[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]
    blocks = [orthonormal(rng, 12, 4) * row @ shared.T for row in strengths]
    assert compute_max_angle_sine(mbgpu.hogsvd(blocks, shared="columns").shared, shared) < 1e-8
