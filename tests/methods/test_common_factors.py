import numpy as np
import pytest
import scipy.signal
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.methods import common_factors as common_factors_module
from tests.planted import congruence, gaussian, orthonormality_error, tolerance

COMPONENT_SCALES = np.array([10.0] + [1.0] * 31)


def generate_band_limited_noise(rng, length):
    numerator, denominator = scipy.signal.cheby1(2, 0.05, [0.05, 0.15], "bandpass")
    return scipy.signal.lfilter(numerator, denominator, gaussian(rng, length, 32), axis=0)


def generate_menke_samples(rng, loadings, factors):
    return [
        (u * COMPONENT_SCALES) @ v.T + 0.1 * gaussian(rng, 128, 32)
        for u, v in zip(loadings, factors, strict=True)
    ]


def test_common_factors_recovers_menke_common_factor(backend, dtype, rng):
    sinusoid = np.sin(3 * np.pi * np.arange(32) / 32)[:, None]
    factors = [np.hstack([sinusoid, gaussian(rng, 32, 31)]) for _ in range(2)]
    samples = generate_menke_samples(
        rng, [generate_band_limited_noise(rng, 128) for _ in range(2)], factors
    )
    result = backend.run(mbgpu.common_factors, [x.astype(dtype) for x in samples], shared="columns")
    assert result.shared.dtype == dtype
    assert congruence(result.shared[:, :1], sinusoid) > 0.97
    for sample, specific in zip(samples, result.specific, strict=True):
        assert congruence(specific[:, :1], sample @ sinusoid) > 0.99
        assert_allclose(specific @ result.shared.T, sample, atol=tolerance(dtype, 1e-10, 1e-3))


def test_common_factors_recovers_menke_common_loading(backend, rng):
    loadings = [generate_band_limited_noise(rng, 128) for _ in range(2)]
    loadings[1][:, 0] = loadings[0][:, 0]
    samples = generate_menke_samples(
        rng, loadings, [generate_band_limited_noise(rng, 32) for _ in range(2)]
    )
    result = backend.run(mbgpu.common_factors, samples, 1, shared="rows")
    assert congruence(result.shared, loadings[0][:, :1]) > 0.97
    for sample, specific in zip(samples, result.specific, strict=True):
        assert congruence(specific, sample.T @ loadings[0][:, :1]) > 0.99


@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("scale", [1, 1e-9])
def test_compression_to_joint_span_matches_direct_jadoc(rng, complex_valued, scale):
    blocks = [gaussian(rng, n_rows, 30, complex_valued=complex_valued) for n_rows in (4, 3, 2)]
    blocks[2] *= scale
    result = mbgpu.common_factors(blocks, shared="columns", tol=0)
    expected = mbgpu.jadoc([block.conj().T @ block for block in blocks], tol=0)
    assert result.shared.shape == (30, 9)
    assert orthonormality_error(result.shared) < 1e-12
    assert congruence(result.shared.conj(), expected.basis[:, :9]).min() > 1 - 1e-9
    assert_allclose(result.explained.sum(axis=1), 1)
    assert_allclose(result.specific[0] @ result.shared.T, blocks[0], atol=1e-12)


def test_n_components_above_rank_warns(rng):
    blocks = [gaussian(rng, 20, 2) @ np.eye(2, 6) for _ in range(2)]
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        assert mbgpu.common_factors(blocks, 4, shared="columns").shared.shape == (6, 2)


@pytest.mark.parametrize("shape", [(20, 300), (200, 30)], ids=str)
def test_float32_preserves_components_with_large_mean(rng, shape):
    blocks = [(gaussian(rng, *shape) + 100).astype(np.float32) for _ in range(2)]
    result = mbgpu.common_factors(blocks, shared="columns")
    assert result.shared.shape[1] == min(2 * shape[0], shape[1])
    assert_allclose(result.specific[0] @ result.shared.T, blocks[0], atol=0.01)


@pytest.fixture
def solved_sizes(monkeypatch):
    """The sizes of the diagonalized matrices, with the subspace method enabled at any size."""
    sizes = []
    diagonalize = common_factors_module.diagonalize_matrices

    def record_size(grams, *arguments):
        sizes.append(grams.shape[-1])
        return diagonalize(grams, *arguments)

    monkeypatch.setattr(common_factors_module, "_MIN_SUBSPACE_PROBLEM_SIZE", 0)
    monkeypatch.setattr(common_factors_module, "diagonalize_matrices", record_size)
    return sizes


def generate_power_law_blocks(rng, row_counts, power=1.0, complex_valued=False):
    axes = np.linalg.qr(gaussian(rng, 160, 160, complex_valued=complex_valued))[0]
    spectra = rng.uniform(0.5, 1.5, (len(row_counts), 160)) * np.arange(1, 161) ** -power
    return [(gaussian(rng, n, 160) * x) @ axes for n, x in zip(row_counts, spectra, strict=True)]


@pytest.mark.parametrize(
    ("row_counts", "options"),
    [
        ((120, 90), {}),
        ((2000, 4), {}),
        ((120, 90), {"criterion": "offdiag", "weights": [1, 0.2]}),
        ((120, 90, 5), {"weights": [1, 3, 0]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
def test_subspace_factors_match_leading_factors_of_full_basis(
    rng, solved_sizes, row_counts, options, complex_valued
):
    blocks = generate_power_law_blocks(rng, row_counts, complex_valued=complex_valued)
    blocks[1] *= 1e-3 if complex_valued else 1
    truncated = mbgpu.common_factors(blocks, 2, shared="columns", **options)
    assert max(solved_sizes) <= 40
    full = mbgpu.common_factors(blocks, shared="columns", **options)
    assert congruence(truncated.shared, full.shared[:, :2]).min() > np.cos(np.radians(1))
    assert_allclose(truncated.explained, full.explained[:, :2], atol=3e-3)
    assert orthonormality_error(truncated.shared) < 1e-12


def test_subspace_factors_match_full_basis_on_each_backend(backend, rng, solved_sizes):
    blocks = [x.astype(np.float32) for x in generate_power_law_blocks(rng, (120, 90))]
    truncated = backend.run(mbgpu.common_factors, blocks, 2, shared="columns")
    assert max(solved_sizes) <= 40
    full = mbgpu.common_factors(blocks, shared="columns")
    assert congruence(truncated.shared, full.shared[:, :2]).min() > 0.9999


def test_subspace_factors_of_sparse_and_streamed_blocks_match_dense(rng, solved_sizes):
    blocks = [*generate_power_law_blocks(rng, (120, 90)), np.zeros((5, 160))]
    dense = mbgpu.common_factors(blocks, 2, shared="columns").shared
    for convert_block in (scipy.sparse.csr_array, mbgpu.stream):
        actual = mbgpu.common_factors(list(map(convert_block, blocks)), 2, shared="columns").shared
        assert congruence(actual, dense).min() > 0.9999
    assert max(solved_sizes) <= 40


def test_flat_spectra_fall_back_to_full_basis(rng, solved_sizes):
    axes = np.linalg.qr(gaussian(rng, 160, 160))[0]
    spectra = rng.uniform(0.5, 2, (2, 160))
    result = mbgpu.common_factors([x[:, None] ** 0.5 * axes for x in spectra], 3, shared="columns")
    assert solved_sizes[0] < solved_sizes[-1] == 160
    leading_indices = np.argsort(-np.sum(spectra**2, axis=0))[:3]
    assert congruence(result.shared, axes[leading_indices].T).min() > 1 - 1e-9


def test_subspace_containing_joint_span_matches_full_basis(rng, solved_sizes):
    blocks = [gaussian(rng, 100, 2) @ gaussian(rng, 2, 170) for _ in range(2)]
    with pytest.warns(mbgpu.RankWarning, match="only 4"):
        truncated = mbgpu.common_factors(blocks, 5, shared="columns")
    assert solved_sizes == [4]
    assert_allclose(
        truncated.shared, mbgpu.common_factors(blocks, shared="columns").shared, atol=1e-6
    )
