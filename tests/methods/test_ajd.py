import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from tests.diagonalization import (
    CRITERIA,
    compute_leakage,
)
from tests.planted import commuting, gaussian, in_precision, orthonormal, tolerance


def generate_exact_matrices(rng, size, n_matrices, criterion, rank=None, complex_valued=False):
    mixing = gaussian(rng, size, rank or size, complex_valued=complex_valued)
    spectra = rng.uniform(0.2 if criterion == "logdet" else -2, 2, (n_matrices, rank or size))
    return commuting(mixing, spectra), mixing


def generate_noisy_matrices(rng, size, n_matrices, criterion, complex_valued=False):
    matrices, mixing = generate_exact_matrices(
        rng, size, n_matrices, criterion, complex_valued=complex_valued
    )
    noise = mixing @ gaussian(rng, n_matrices, size, size, complex_valued=complex_valued)
    noise = 0.01 * noise @ mixing.conj().T
    return matrices + noise + noise.conj().mT


def transform_matrices(matrices, basis):
    return basis.conj().T @ matrices @ basis


@pytest.mark.parametrize("criterion", CRITERIA)
def test_ajd_recovers_true_mixing(backend, criterion):
    matrices, mixing = generate_exact_matrices(np.random.default_rng(1), 16, 4, criterion)
    result = backend.run(mbgpu.ajd, matrices)
    assert (result.criterion, result.rank, result.convergence.converged) == (criterion, 16, True)
    assert compute_leakage(result.basis, mixing).max() < 1e-15
    assert result.residual < 1e-11
    assert_allclose(commuting(result.mixing, result.diagonals), matrices, atol=1e-9)
    assert_allclose(np.abs(result.diagonals).mean(axis=0), 1)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("complex_valued", [False, True])
@pytest.mark.parametrize(("n_matrices", "rank"), [(1, 9), (2, 9), (3, 5), (12, 9), (12, 1)])
def test_ajd_reconstructs_exact_matrices_of_any_rank(
    rng, dtype, criterion, complex_valued, n_matrices, rank
):
    matrices, mixing = generate_exact_matrices(rng, 9, n_matrices, criterion, rank, complex_valued)
    matrices = in_precision(matrices, dtype)
    result = mbgpu.ajd(matrices, criterion=criterion)
    assert (result.rank, result.basis.dtype) == (rank, matrices.dtype)
    assert result.diagonals.dtype == dtype
    atol = tolerance(dtype, 1e-9, 2e-3)
    assert_allclose(result.basis.conj().T @ result.mixing, np.eye(9), atol=atol)
    reconstructed = commuting(result.mixing[:, :rank], result.diagonals[:, :rank])
    assert_allclose(reconstructed, matrices, atol=atol * np.abs(matrices).max())
    assert n_matrices == 1 or compute_leakage(result.basis[:, :rank], mixing).max() < atol


@pytest.mark.parametrize("criterion", CRITERIA)
def test_result_fields_are_consistent_with_basis(rng, criterion):
    matrices = (
        generate_noisy_matrices(rng, 7, 5, criterion, complex_valued=True)
        * np.arange(1, 6)[:, None, None]
    )
    result = mbgpu.ajd(matrices, [1, 2, 0, 4, 3])
    transformed = transform_matrices(matrices, result.basis)
    assert_allclose(np.diagonal(transformed, axis1=1, axis2=2), result.diagonals, atol=1e-10)
    off_diagonal = np.delete(transformed, 2, axis=0)[:, ~np.eye(7, dtype=bool)]
    assert result.residual == pytest.approx(np.sqrt(np.mean(np.abs(off_diagonal) ** 2)), rel=1e-5)
    assert_allclose([1, 2, 0, 4, 3] @ np.abs(result.diagonals), 10)
    assert (np.diff(result.convergence.history) <= 0).all()
    assert len(result.convergence.history) == result.convergence.n_iter + 1


@pytest.mark.parametrize("criterion", CRITERIA)
def test_integer_weights_equal_repeated_matrices(rng, criterion):
    matrices = generate_noisy_matrices(rng, 6, 5, criterion)
    matrices[3] = -np.eye(6)
    weighted = mbgpu.ajd(matrices, [1, 3, 2, 0, 1])
    repeated = mbgpu.ajd(matrices[[0, 1, 1, 1, 2, 2, 4]])
    assert weighted.criterion == criterion
    assert_allclose(weighted.mixing, repeated.mixing, atol=1e-3)
    assert np.abs(weighted.mixing - mbgpu.ajd(matrices[[0, 1, 2, 4]]).mixing).max() > 0.01


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_sources_order_and_signs_are_invariant_to_channel_scales(rng, dtype, criterion, scale):
    matrices = generate_noisy_matrices(rng, 8, 9, criterion)
    channel_scales = np.geomspace(1e-8, 1e3, 8)[:, None] * scale**0.5
    expected = mbgpu.ajd(matrices)
    result = mbgpu.ajd((channel_scales * matrices * channel_scales.T).astype(dtype))
    assert_allclose(result.mixing / channel_scales, expected.mixing, atol=1e-3)
    assert_allclose(result.diagonals, expected.diagonals, atol=1e-3)


def test_logdet_is_invariant_to_matrix_scales(rng):
    matrices = generate_noisy_matrices(rng, 6, 5, "logdet")
    scaled = mbgpu.ajd(matrices * np.geomspace(1e-100, 1e100, 5)[:, None, None])
    assert compute_leakage(scaled.basis, mbgpu.ajd(matrices).mixing).max() < 1e-6


@pytest.mark.parametrize(
    ("matrices", "rank"),
    [
        ([[[4.0]], [[-2.0]]], 1),
        (np.zeros((2, 3, 3)), 0),
        ([np.eye(3), 2 * np.eye(3), np.zeros((3, 3))], 3),
        ([np.diag([1.0, 0, 2]), np.diag([3.0, 0, 1])], 2),
        ([np.diag([1.0, 0]), np.diag([0.0, 1])], 2),
        ([[[0.0, 1], [1, 0]], [[0.0, -2], [-2, 0]]], 2),
        ([[[2, 1], [1, 2]], [[2, -1], [-1, 2]]], 2),
    ],
)
def test_ajd_diagonalizes_degenerate_matrices(matrices, rank):
    result = mbgpu.ajd(matrices)
    assert result.rank == rank
    assert_allclose(commuting(result.mixing, result.diagonals), matrices, atol=1e-12)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_unidentifiable_sources_do_not_affect_other_sources(rng, criterion):
    mixing = gaussian(rng, 9, 9)
    spectra = rng.uniform(0.2 if criterion == "logdet" else -2, 2, (5, 5))
    result = mbgpu.ajd(commuting(mixing, np.repeat(spectra, [3, 3, 1, 1, 1], axis=1)))
    assert result.residual < 1e-10
    assert compute_leakage(result.basis, mixing)[6:].max() < 1e-15


def test_pair_without_real_diagonalizer_converges_with_large_residual():
    result = mbgpu.ajd([[[1.0, 0], [0, -1]], [[0.0, 1], [1, 0]]])
    assert result.convergence.converged
    assert result.residual > 0.5


def test_singular_covariances_select_offdiag(rng):
    mixing = gaussian(rng, 5, 5)
    spectra = rng.uniform(1, 2, (4, 5))
    spectra[2, 1] = 0
    matrices = commuting(mixing, spectra)
    result = mbgpu.ajd(matrices)
    assert result.criterion == "offdiag"
    assert compute_leakage(result.basis, mixing).max() < 1e-15
    with pytest.raises(ValueError, match=r"matrices\[2\] is not positive definite"):
        mbgpu.ajd(matrices, criterion="logdet")


def test_labelled_matrices_are_matched_by_name(rng):
    matrices = generate_noisy_matrices(rng, 4, 3, "logdet")
    names = list("abcd")
    tables = [pd.DataFrame(matrix, names, names) for matrix in matrices]
    tables[1] = tables[1].iloc[::-1, [2, 0, 1, 3]]
    assert_allclose(mbgpu.ajd(tables).basis, mbgpu.ajd(matrices).basis, atol=1e-8)


@pytest.mark.parametrize(
    ("matrices", "options", "message"),
    [
        (np.eye(2), {}, r"shape \(K, N, N\)"),
        ([[[1, 2], [0, 1]]], {}, r"matrices\[0\] is not symmetric"),
        ([[[1, 0], [0, np.nan]]], {}, r"matrices\[0\] has nan at row 1"),
        ([np.eye(2)], {"weights": [1, 1]}, "weights must hold 1"),
        ([np.eye(2)], {"criterion": "pham"}, "criterion must be one of"),
    ],
)
def test_invalid_input_raises_error_naming_the_cause(matrices, options, message):
    with pytest.raises(ValueError, match=message):
        mbgpu.ajd(matrices, **options)


@pytest.mark.parametrize("max_iter", [0, 2])
def test_ajd_warns_at_max_iter_and_returns_consistent_result(rng, max_iter):
    matrices = generate_noisy_matrices(rng, 8, 6, "offdiag")
    progress_reports = []
    with pytest.warns(mbgpu.ConvergenceWarning):
        result = mbgpu.ajd(matrices, max_iter=max_iter, callback=progress_reports.append)
    assert result.convergence[:3] == (False, max_iter, "max_iter")
    assert len(progress_reports) == max_iter
    transformed = transform_matrices(matrices, result.basis)
    assert_allclose(np.diagonal(transformed, axis1=1, axis2=2), result.diagonals, atol=1e-10)


@pytest.fixture
def heterogeneous_problems(rng):
    """Six problems: definite, indefinite, low-rank, with a zero matrix, tiny and zero."""
    problems = np.stack(
        [generate_noisy_matrices(rng, 5, 4, CRITERIA[index == 1]) for index in range(6)]
    )
    range_basis = orthonormal(rng, 5, 3)
    problems[2] = range_basis @ problems[2, :, :3, :3] @ range_basis.T
    problems[3, 1] = problems[5] = 0
    problems[4] *= 1e-30
    return problems


def assert_equals_separate_calls(result, problems, atol):
    for index, matrices in enumerate(problems):
        separate_result = mbgpu.ajd(matrices)
        assert (result.rank[index], result.convergence.converged[index]) == (
            separate_result.rank,
            True,
        )
        assert_allclose(result.diagonals[index], separate_result.diagonals, atol=atol)
        actual = result.mixing[index][:, : separate_result.rank]
        expected = separate_result.mixing[:, : separate_result.rank]
        assert_allclose(actual, expected, atol=atol * np.abs(expected).max(initial=0))
        assert_allclose(result.residual[index], separate_result.residual, atol=atol)


def test_batch_matches_separate_calls(heterogeneous_problems):
    result = mbgpu.ajd(heterogeneous_problems)
    assert result.criterion == "auto"
    assert_equals_separate_calls(result, heterogeneous_problems, 1e-6)
    assert_array_equal(
        result.convergence.n_iter, [mbgpu.ajd(x).convergence.n_iter for x in heterogeneous_problems]
    )
    assert_array_equal(
        mbgpu.ajd(heterogeneous_problems.reshape(2, 3, 4, 5, 5)).basis[1, 0], result.basis[3]
    )


@pytest.mark.slow
def test_traced_batch_matches_eager_calls_and_gives_nan_for_invalid_input(heterogeneous_problems):
    jax = pytest.importorskip("jax")
    with_invalid_problem = np.concatenate(
        [heterogeneous_problems, heterogeneous_problems[:1] + np.eye(5, k=1)]
    )
    with jax.enable_x64(True):
        result = jax.tree.map(np.asarray, jax.jit(jax.vmap(mbgpu.ajd))(with_invalid_problem))
    assert_equals_separate_calls(result, heterogeneous_problems, 1e-3)
    assert np.isnan(result.basis[-1]).all()
    assert not result.convergence.converged[-1]
