import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_wine

import mbgpu
from mbgpu._solvers.joint_diagonalization import jadoc_init
from mbgpu.simulate import similar_matrices
from tests.diagonalization import (
    compute_covariances,
    generate_recordings,
)
from tests.jacobi import compute_angles_in_degrees, compute_jacobi_basis
from tests.planted import (
    commuting,
    congruence,
    gaussian,
    in_precision,
    off_diagonal_rms,
    orthonormal,
    orthonormality_error,
    tolerance,
)


def compute_logdet_loss(matrices, basis, alpha, weights=None):
    diagonals = np.einsum("ji,kjl,li->ki", basis.conj(), matrices, basis).real
    shrunk = (1 - alpha) * diagonals + alpha * diagonals.mean(axis=1, keepdims=True)
    return np.average(np.log(shrunk).sum(axis=1), weights=weights) / 2


@pytest.fixture(scope="module")
def published_example():
    seed = np.random.default_rng(15348091).integers(0, 15348091, 10000)[1]
    return similar_matrices(5, 500, 0.9, seed)


@pytest.mark.slow
def test_published_method_reproduces_published_residual(backend, published_example):
    assert round(off_diagonal_rms(published_example, np.eye(500)), 6) == 0.061598
    result = backend.run(
        mbgpu.jadoc, published_example, alpha=0.95, method="published", tol=1e-5, max_iter=1000
    )
    assert result.convergence.n_iter == 57
    assert round(off_diagonal_rms(published_example, result.basis), 6) == 0.033501
    assert round(result.residual, 6) == 0.033501


@pytest.mark.slow
def test_default_method_improves_on_published_residual(published_example):
    result = mbgpu.jadoc(published_example)
    assert off_diagonal_rms(published_example, result.basis) < 0.0325
    assert orthonormality_error(result.basis) < 1e-13


@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
def test_jadoc_recovers_true_basis_from_identity(backend, dtype, rng, complex_valued, criterion):
    basis = orthonormal(rng, 12, 12, complex_valued)
    spectra = gaussian(rng, 4, 12)
    matrices = commuting(basis, spectra**2 if criterion == "logdet" else spectra)
    matrices = in_precision(matrices, dtype)
    result = backend.run(mbgpu.jadoc, matrices, init=np.eye(12, dtype=dtype))
    assert (result.criterion, result.convergence.converged) == (criterion, True)
    assert (result.basis.dtype, result.diagonals.dtype) == (matrices.dtype, dtype)
    assert orthonormality_error(result.basis) < tolerance(dtype, 1e-14, 1e-5)
    assert_allclose(
        commuting(result.basis, result.diagonals), matrices, atol=tolerance(dtype, 1e-12)
    )
    assert np.all(np.diff(np.sum(result.diagonals**2, axis=0)) < 0)


@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
def test_backends_agree_with_float32_phase(backend, complex_valued):
    matrices = similar_matrices(4, 64, 0.99, complex_valued=complex_valued)
    result = backend.run(mbgpu.jadoc, matrices, tol=1e-12)
    assert orthonormality_error(result.basis) < 1e-14
    assert_allclose(result.residual, off_diagonal_rms(matrices, result.basis))
    assert_allclose(result.basis, mbgpu.jadoc(matrices, tol=1e-12).basis, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e12, 1e-200, 1e200])
@pytest.mark.parametrize("sign", [1, -1])
def test_jadoc_is_invariant_to_global_scale(backend, rng, scale, sign):
    matrices = sign * commuting(orthonormal(rng, 12), gaussian(rng, 4, 12) ** 2)
    result = backend.run(mbgpu.jadoc, matrices * scale)
    assert_allclose(result.basis, mbgpu.jadoc(matrices).basis, atol=1e-10)
    assert result.residual < 1e-14 * scale


@pytest.mark.parametrize("size", [60, 100])
def test_jadoc_converges_from_identity_on_decaying_spectra(backend, rng, size):
    basis = orthonormal(rng, size)
    spectra = np.geomspace(1, 1e-3, size) * rng.uniform(0.7, 1.4, (6, size))
    matrices = commuting(basis, spectra)
    result = backend.run(mbgpu.jadoc, matrices, init=np.eye(size))
    assert result.convergence.converged
    assert off_diagonal_rms(matrices, result.basis) < 1e-13
    assert congruence(result.basis, basis).min() > 1 - 1e-12


def test_commuting_matrices_converge_in_few_steps(rng):
    matrices = commuting(orthonormal(rng, 100), gaussian(rng, 10, 100) ** 2)
    result = mbgpu.jadoc(matrices)
    assert result.residual < 1e-14
    assert result.convergence.n_iter < 5


@pytest.mark.parametrize("min_eigenvalue", [-1e-17, -1e-8])
def test_rounding_level_negative_eigenvalue_selects_logdet(backend, rng, min_eigenvalue):
    spectra = gaussian(rng, 4, 12) ** 2
    spectra[np.arange(4), np.arange(4)] = min_eigenvalue
    result = backend.run(mbgpu.jadoc, commuting(orthonormal(rng, 12), spectra))
    assert result.criterion == "logdet"
    assert result.residual < 1e-13


@pytest.mark.parametrize("alpha", [0, 0.9])
def test_rank_deficient_covariances_are_solved_in_joint_range(backend, rng, alpha):
    full_rank_matrices = similar_matrices(4, 11, 0.95) + 0.1 * np.eye(11)
    contrasts = scipy.linalg.null_space(np.ones((1, 12)))
    result = backend.run(
        mbgpu.jadoc, contrasts @ full_rank_matrices @ contrasts.T, alpha=alpha, tol=0
    )
    expected = mbgpu.jadoc(full_rank_matrices, alpha=alpha, tol=0)
    assert_allclose(result.diagonals[:, :11], expected.diagonals, atol=1e-9)
    assert_allclose(result.basis[:, 11], 12**-0.5)
    warm_result = backend.run(
        mbgpu.jadoc, contrasts @ full_rank_matrices @ contrasts.T, alpha=alpha, init=result.basis
    )
    assert_allclose(warm_result.basis, result.basis, atol=1e-8)


def test_singular_matrix_with_zero_alpha_raises(backend, rng):
    spectra = gaussian(rng, 4, 12) ** 2
    spectra[2, 0] = 0
    with pytest.raises(ValueError, match=r"matrices\[2\] is singular.*alpha > 0"):
        backend.run(mbgpu.jadoc, commuting(orthonormal(rng, 12), spectra), alpha=0)


@pytest.mark.parametrize("method", ["lbfgs", "published"])
def test_jadoc_handles_1x1_and_zero_matrices(backend, method):
    result = backend.run(mbgpu.jadoc, np.array([[[2.0]], [[0.0]]]), method=method)
    assert (result.basis.tolist(), result.diagonals.tolist()) == ([[1]], [[2], [0]])
    assert_allclose(backend.run(mbgpu.jadoc, np.zeros((2, 3, 3)), method=method).basis, np.eye(3))


def test_single_matrix_gives_its_eigenvectors(backend, rng):
    basis = orthonormal(rng, 12)
    values = np.arange(12.0, 0, -1)
    result = backend.run(mbgpu.jadoc, commuting(basis, [values]))
    assert_allclose(result.diagonals[0], values)
    assert_allclose(np.abs(result.basis.T @ basis), np.eye(12), atol=1e-12)


@pytest.mark.parametrize("use_init", [False, True])
@pytest.mark.parametrize("shift", [0, -2])
def test_jadoc_diagonalizes_matrices_with_repeated_eigenvalues(backend, rng, use_init, shift):
    spectra = np.repeat(rng.uniform(1, 3, (4, 3)), 4, axis=1) + shift
    spectra[0] = 1
    init = np.eye(12) if use_init else None
    result = backend.run(mbgpu.jadoc, commuting(orthonormal(rng, 12), spectra), init=init)
    assert result.residual < 1e-13


def test_jadoc_escapes_initial_saddle_point():
    correlations = np.array([[[1, 0.5], [0.5, 1]], [[1, -0.2], [-0.2, 1]]])
    assert mbgpu.jadoc(correlations, init=np.eye(2)).residual < 1e-14


def test_weighted_logdet_loss_matches_scipy_minimum():
    matrices = similar_matrices(3, 5, 0.9) + 0.2 * np.eye(5)
    weights = [30, 5, 12]
    result = mbgpu.jadoc(matrices, alpha=0, weights=weights, tol=0)

    def compute_loss(angles):
        generator = np.zeros((5, 5))
        generator[np.triu_indices(5, 1)] = angles
        return compute_logdet_loss(
            matrices, result.basis @ scipy.linalg.expm(generator - generator.T), 0, weights
        )

    best = scipy.optimize.minimize(compute_loss, np.full(10, 0.05))
    assert_allclose(compute_loss(np.zeros(10)), best.fun, atol=1e-8)


def test_offdiag_residual_matches_jacobi_rotations():
    matrices = (similar_matrices(4, 8, 0.95) - np.eye(8)) * np.array([1, 5, 0.2, 2])[:, None, None]
    expected = off_diagonal_rms(matrices, compute_jacobi_basis(matrices, np.eye(8)))
    assert_allclose(mbgpu.jadoc(matrices, tol=1e-9).residual, expected, rtol=1e-7)


def test_jadoc_is_invariant_to_matrix_order_scales_and_inactive_matrices():
    matrices = similar_matrices(4, 12, 0.9)
    expected = mbgpu.jadoc(matrices).basis
    padded = np.concatenate([matrices[::-1], np.zeros((1, 12, 12)), -np.eye(12)[None]])
    assert_allclose(mbgpu.jadoc(padded, weights=[1, 1, 1, 1, 1, 0]).basis, expected, atol=1e-7)
    rescaled = mbgpu.jadoc(matrices * np.array([1e-9, 1, 1e11, 5])[:, None, None]).basis
    assert congruence(rescaled, expected).min() > 1 - 1e-12


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
def test_truncation_matches_full_solution_on_low_rank_input(
    backend, rng, criterion, complex_valued
):
    factors = gaussian(rng, 4, 12, 5, complex_valued=complex_valued)
    signs = 1 if criterion == "logdet" else np.array([1, -1, 1, -1, 1])
    matrices = (factors * signs) @ factors.conj().mT
    result = backend.run(mbgpu.jadoc, matrices, rank=5, tol=0)
    assert_allclose(result.diagonals, mbgpu.jadoc(matrices, tol=0).diagonals, atol=1e-7)


def test_published_method_diagonalizes_complex_matrices(backend, dtype):
    matrices = in_precision(similar_matrices(4, 12, 1.0, complex_valued=True), dtype)
    result = backend.run(mbgpu.jadoc, matrices, method="published", rank=12, tol=1e-6, max_iter=999)
    assert result.residual < 0.02 * off_diagonal_rms(matrices, np.eye(12))


def test_jadoc_reports_progress_and_warns_at_max_iter():
    progress_reports = []
    with pytest.warns(mbgpu.ConvergenceWarning, match="3 steps") as caught:
        result = mbgpu.jadoc(
            similar_matrices(4, 12, 0.5), max_iter=3, callback=progress_reports.append
        )
    assert caught[0].filename == __file__
    assert [progress.step for progress in progress_reports] == [1, 2, 3]
    assert result.convergence[:3] == (False, 3, "max_iter")
    assert np.all(np.diff(result.convergence.history) < 0)


@pytest.mark.parametrize("load_dataset", [load_wine, load_breast_cancer])
def test_basis_satisfies_flury_equations_for_badly_scaled_variables(load_dataset):
    values, labels = load_dataset(return_X_y=True)
    matrices = np.stack([np.cov(values[labels == label].T) for label in np.unique(labels)])
    best = mbgpu.jadoc(matrices, alpha=0, tol=1e-9).basis
    rotated = best.T @ matrices @ best
    diagonals = np.einsum("kii->ki", rotated)
    terms = rotated / diagonals[:, :, None] - rotated / diagonals[:, None, :]
    assert np.abs(terms.sum(axis=0) / (1 + np.abs(terms).sum(axis=0))).max() < 1e-3
    default = mbgpu.jadoc(matrices, alpha=0).basis
    assert compute_logdet_loss(matrices, default, 0) < compute_logdet_loss(matrices, best, 0) + 0.02


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_jadoc_diagonalizes_matrices_with_one_dominant_eigenvalue(dtype, seed, alpha):
    rng = np.random.default_rng(seed)
    spectra = rng.uniform(0.1, 1, (10, 70)) * np.append(tolerance(dtype, 1e5, 1e3), np.ones(69))
    matrices = commuting(orthonormal(rng, 70), spectra).astype(dtype)
    result = mbgpu.jadoc(matrices, alpha=alpha, init=np.eye(70) if seed % 2 else None)
    assert result.residual < tolerance(dtype, 1e-9, 1e-3)


def test_jadoc_diagonalizes_matrices_near_identity(rng):
    matrices = commuting(orthonormal(rng, 64), 1 + 3e-4 * rng.uniform(size=(3, 64)))
    assert mbgpu.jadoc(matrices, init=np.eye(64)).residual < 1e-14


def test_truncated_problem_stops_at_truncation_error():
    matrices = similar_matrices(10, 200, 0.25)
    result = mbgpu.jadoc(matrices, rank=20)
    assert result.convergence.converged
    assert result.convergence.n_iter < 40
    assert result.residual < 1.002 * mbgpu.jadoc(matrices, rank=20, tol=1e-5).residual


@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
def test_pooled_initialization_saves_steps_and_preserves_basis(monkeypatch, complex_valued):
    matrices = similar_matrices(24, 96, 0.98, complex_valued=complex_valued)
    pooled = mbgpu.jadoc(matrices)
    reordered = mbgpu.jadoc(matrices[::-1])
    batch = mbgpu.jadoc(np.stack([matrices, similar_matrices(24, 96, 0.5)]))
    monkeypatch.setattr(jadoc_init, "_MIN_POOLED_MATRICES", 100)
    unpooled = mbgpu.jadoc(matrices)
    assert pooled.convergence.n_iter < unpooled.convergence.n_iter / 2
    for other_basis in (unpooled.basis, reordered.basis, batch.basis[0]):
        assert compute_angles_in_degrees(pooled.basis, other_basis).max() < 0.1


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
@pytest.mark.parametrize(
    "variances", [np.geomspace(1, 1e-5, 64), [1e5] + [1] * 63], ids=["decaying", "spiked"]
)
def test_pooled_initialization_recovers_low_variance_sources(rng, variances, criterion):
    samples, mixing = generate_recordings(rng, np.array(variances), n_recordings=20, n_samples=2000)
    result = mbgpu.jadoc(compute_covariances(samples), criterion=criterion, weights=[0] + [1] * 19)
    assert compute_angles_in_degrees(result.basis, mixing).max() < 8
