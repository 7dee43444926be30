"""The functions satisfy their definitions for any shape, rank, spectrum and scale."""

import numpy as np
import pytest
from scipy.linalg import null_space, svdvals

import mbgpu
from tests.backend import Backend
from tests.planted import commuting, orthonormality_error, tolerance
from tests.properties.draws import Sampler, assert_close, compute_norm, orient_blocks, to_double

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.RankWarning")
run = Backend("numpy:cpu").run


def assert_rank(sampler, rank, stacked, requested_rank=None):
    """Singular values within a factor of 4 of the threshold may count either way."""
    relative_values = np.linalg.svd(stacked, compute_uv=False) / (
        32 * sampler.eps * compute_norm(stacked)
    )
    min_rank, max_rank = (
        min(np.sum(relative_values > limit), requested_rank or np.inf) for limit in (4, 0.25)
    )
    assert min_rank <= rank <= max_rank, f"rank {rank}, expected {min_rank} to {max_rank}"


def assert_best_fit(sampler, reconstructions, blocks, n_components):
    total_norm = compute_norm(np.vstack(blocks))
    stacked = to_double(np.vstack(blocks)) / total_norm
    min_residual = compute_norm(np.linalg.svd(stacked, compute_uv=False)[n_components:])
    excess = compute_norm(np.vstack(reconstructions) / total_norm - stacked) - min_residual
    assert excess <= tolerance(sampler.dtype), f"the residual exceeds its minimum by {excess:.1e}"


def assert_gsvd_form(sampler, result):
    c = result.c
    s = result.s
    tol = tolerance(sampler.dtype)
    np.testing.assert_allclose(c**2 + s**2, 1, atol=8 * sampler.eps)
    assert np.all(result.values[:-1] >= result.values[1:] * (1 - 8 * sampler.eps))
    for u, values in ((result.u1, c), (result.u2, s)):
        assert orthonormality_error(u[:, values > 0]) <= tol
        assert not u[:, values == 0].any()


def reconstruct_gsvd_blocks(result):
    adjoint = to_double(result.v).conj().T
    return [
        (to_double(result.u1) * result.c) @ adjoint,
        (to_double(result.u2) * result.s) @ adjoint,
    ]


def check_and_reconstruct(sampler, result, blocks):
    """Return the blocks' reconstructions, after checking dtypes, signs and `explained`."""
    shared = to_double(result.shared)
    assert result.shared.dtype == blocks[0].dtype
    assert result.explained.dtype == sampler.dtype
    magnitudes = np.abs(shared)
    assert np.all(shared.real.max(axis=0) >= magnitudes.max(axis=0) * (1 - 2 * sampler.eps**0.5))
    reconstructions = [to_double(specific) @ shared.T for specific in result.specific]
    explained_ratios = [
        (compute_norm(reconstruction) / compute_norm(block)) ** 2
        for reconstruction, block in zip(reconstructions, blocks, strict=True)
    ]
    np.testing.assert_allclose(
        result.explained.sum(axis=1), explained_ratios, atol=tolerance(sampler.dtype)
    )
    return reconstructions


@pytest.mark.parametrize("seed", range(60))
def test_gsvd_reconstructs_each_block(seed):
    sampler = Sampler(seed)
    blocks = sampler.draw_blocks(2)
    result = run(mbgpu.gsvd, *blocks)
    assert_gsvd_form(sampler, result)
    assert_rank(
        sampler,
        result.c.size,
        np.vstack([to_double(block) / compute_norm(block) for block in blocks]),
    )
    for reconstruction, block in zip(reconstruct_gsvd_blocks(result), blocks, strict=True):
        assert_close(reconstruction, block, tolerance(sampler.dtype, 1e-12))
    square = result.square()
    for u, values, block in zip(square[:2], square[2:4], blocks, strict=True):
        assert orthonormality_error(u) <= tolerance(sampler.dtype)
        assert_close(to_double(u) @ values @ square.v.conj().T, block, tolerance(sampler.dtype))


@pytest.mark.parametrize("seed", range(40))
def test_adapted_gsvd_minimizes_residual(seed):
    sampler = Sampler(seed)
    blocks = sampler.draw_blocks(2)
    n_components = sampler.draw_dimension(1, 17)
    result = run(mbgpu.gsvd, *blocks, rank=n_components)
    assert_gsvd_form(sampler, result)
    assert_rank(sampler, result.c.size, to_double(np.vstack(blocks)), n_components)
    assert_best_fit(sampler, reconstruct_gsvd_blocks(result), blocks, n_components)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("name", ["sca", "hogsvd", "disco"])
def test_sca_and_its_rotations_minimize_residual(name, seed):
    sampler = Sampler(seed, real=name == "disco")
    blocks = sampler.draw_blocks(sampler.draw_count(3) + (name != "sca"))
    shared = sampler.choose("rows", "columns")
    n_components = sampler.draw_dimension(1, 3 if name == "disco" else 120)
    result = run(getattr(mbgpu, name), orient_blocks(blocks, shared), n_components, shared=shared)
    assert_rank(sampler, result.shared.shape[1], to_double(np.vstack(blocks)), n_components)
    assert_best_fit(sampler, check_and_reconstruct(sampler, result, blocks), blocks, n_components)
    scores = result.shared if shared == "rows" and name != "hogsvd" else np.vstack(result.specific)
    assert orthonormality_error(scores) <= tolerance(sampler.dtype)


@pytest.mark.parametrize("seed", range(20))
def test_sca_ind_scores_are_orthogonal_within_blocks(seed):
    sampler = Sampler(seed, real=True)
    n_components = sampler.draw_dimension(1, 4)
    shared = sampler.choose("rows", "columns")
    blocks = sampler.draw_blocks(1 + sampler.draw_count(3), min_rows=n_components, max_dimension=40)
    result = run(mbgpu.sca_ind, orient_blocks(blocks, shared), n_components, shared=shared)
    reconstructions = check_and_reconstruct(sampler, result, blocks)
    tol = tolerance(sampler.dtype)
    assert orthonormality_error(np.vstack(result.specific)) <= tol
    for specific in map(to_double, result.specific):
        assert np.abs(np.triu(specific.T @ specific, 1)).max() <= tol
    stacked = to_double(np.vstack(blocks))
    assert_close(result.shared, stacked.T @ np.vstack(result.specific), tol)
    if len(blocks) == 2:
        assert_best_fit(sampler, reconstructions, blocks, n_components)


@pytest.mark.parametrize("seed", range(30))
def test_full_rank_common_factors_reconstruct_each_block(seed):
    sampler = Sampler(seed)
    blocks = sampler.draw_blocks(sampler.draw_count(3), max_dimension=17)
    shared = sampler.choose("rows", "columns")
    result = run(mbgpu.common_factors, orient_blocks(blocks, shared), shared=shared)
    assert orthonormality_error(result.shared) <= tolerance(sampler.dtype)
    balanced = np.vstack([to_double(block) / compute_norm(block) for block in blocks])
    assert_rank(sampler, result.shared.shape[1], balanced)
    for reconstruction, block in zip(
        check_and_reconstruct(sampler, result, blocks), blocks, strict=True
    ):
        assert_close(reconstruction, block, tolerance(sampler.dtype))


def compute_logratios(x):
    logs = np.log(to_double(x))
    return logs - logs.mean(axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(20))
def test_rotation_to_full_target_reaches_procrustes_loss(seed):
    sampler = Sampler(seed, real=True)
    shape = (sampler.draw_dimension(), sampler.draw_dimension(1, 6))
    scale = sampler.draw_scale()
    matrix, target = (sampler.cast(sampler.draw_matrix(*shape) * scale) for _ in range(2))
    result = run(mbgpu.rotate_to_target, matrix, np.ones(shape), target)
    assert orthonormality_error(result.rotation) <= tolerance(sampler.dtype)
    matrix = to_double(matrix) / scale
    target = to_double(target) / scale
    total = compute_norm(matrix) ** 2 + compute_norm(target) ** 2
    loss = compute_norm(matrix @ result.rotation - target) ** 2
    assert_close(
        loss, total - 2 * svdvals(matrix.T @ target).sum(), tolerance(sampler.dtype), total
    )
    assert_close(result.loss / scale / scale, loss, tolerance(sampler.dtype), total)


@pytest.mark.parametrize("seed", [*range(20), 78, 100])  # Those two give zero curvature.
def test_rotation_recovers_zero_pattern(seed):
    sampler = Sampler(seed, real=True)
    shape = (sampler.draw_dimension(), sampler.draw_dimension(1, 6))
    zero_mask = sampler.rng.uniform(size=shape) < sampler.choose(0.2, 0.5)
    true_loadings = (
        sampler.draw_gaussian(*shape)
        * ~zero_mask
        * sampler.draw_spectrum(shape[1])
        * sampler.draw_scale()
    )
    matrix = sampler.cast(true_loadings @ sampler.draw_orthonormal(shape[1]))
    result = run(mbgpu.rotate_to_target, matrix, zero_mask)
    assert orthonormality_error(result.rotation) <= tolerance(sampler.dtype)
    assert compute_norm(
        zero_mask * (to_double(matrix) @ result.rotation)
    ) <= sampler.eps**0.5 * 10 * compute_norm(matrix)


def draw_hermitian_matrices(sampler, noise):
    size = sampler.draw_dimension(1, 17)
    n_matrices = sampler.draw_dimension(1, 6)
    scale = sampler.draw_scale()
    spectra = np.stack(
        [sampler.rng.permutation(sampler.draw_spectrum(size)) for _ in range(n_matrices)]
    )
    spectra = spectra * sampler.choose(1, 1, np.arange(size) < sampler.draw_count(size))
    spectra = spectra * sampler.choose(1, 1, sampler.rng.choice([-1, 1], spectra.shape))
    matrices = commuting(sampler.draw_orthonormal(size), spectra)
    perturbation = sampler.draw_gaussian(n_matrices, size, sampler.draw_count(size))
    matrices = matrices + noise * perturbation @ perturbation.conj().mT / size
    matrix_scales = 10.0 ** (sampler.choose(0, 0, 4) * sampler.rng.integers(-1, 2, n_matrices))
    return sampler.cast(matrices * matrix_scales[:, None, None] * scale)


def check_and_remove_diagonals(sampler, matrices, result):
    """Return the rotated matrices without their diagonals, after checking `result`'s fields."""
    basis = to_double(result.basis)
    tol = tolerance(sampler.dtype)
    size = matrices.shape[1]
    assert result.basis.dtype == matrices.dtype
    assert orthonormality_error(basis) <= tol
    rotated = basis.conj().T @ matrices @ basis
    for diagonal, matrix in zip(result.diagonals, rotated, strict=True):
        assert_close(diagonal, np.diag(matrix), tol, compute_norm(matrix))
    off_diagonal_part = rotated * (1 - np.eye(size))
    n_entries = len(matrices) * size * (size - 1)
    assert_close(
        result.residual * n_entries**0.5,
        compute_norm(off_diagonal_part),
        tol,
        compute_norm(matrices),
    )
    return off_diagonal_part


@pytest.mark.parametrize("seed", range(40))
def test_jadoc_diagonalizes_commuting_matrices(seed):
    sampler = Sampler(seed)
    matrices = draw_hermitian_matrices(sampler, noise=0)
    off_diagonal_part = check_and_remove_diagonals(sampler, matrices, run(mbgpu.jadoc, matrices))
    assert_close(
        off_diagonal_part, 0 * off_diagonal_part, tolerance(sampler.dtype), compute_norm(matrices)
    )


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(30))
def test_jadoc_diagonals_and_residual_match_basis(seed):
    sampler = Sampler(seed)
    matrices = draw_hermitian_matrices(sampler, noise=sampler.choose(1e-6, 0.01, 1))
    options = sampler.choose(
        {},
        {"criterion": "offdiag"},
        {"method": "published"},
        {"rank": sampler.draw_count(matrices.shape[1])},
        {"weights": sampler.rng.uniform(size=len(matrices)), "alpha": 0.1},
        {"init": sampler.cast(sampler.draw_orthonormal(matrices.shape[1]))},
    )
    check_and_remove_diagonals(sampler, matrices, run(mbgpu.jadoc, matrices, **options))


@pytest.mark.parametrize("seed", range(60))
def test_pls_components_maximize_covariance(seed):
    sampler = Sampler(seed, real=True)
    compositional = sampler.choose("both", "x", "y", "none")
    constraint = sampler.choose("both", "x")
    n_samples = sampler.draw_dimension(2)
    n_components = sampler.draw_dimension(1, 9)
    tol = tolerance(sampler.dtype)
    blocks = []
    centered = []
    for name in "xy":
        if compositional in ("both", name):
            (block,) = sampler.draw_compositions(n_samples, [sampler.draw_dimension(2)])
            blocks.append(sampler.cast(to_double(block) * sampler.draw_scale()))
            values = compute_logratios(blocks[-1])
        else:
            blocks.append(
                sampler.cast(
                    sampler.draw_matrix(n_samples, sampler.draw_dimension())
                    * sampler.draw_scale() ** 0.5
                )
            )
            values = to_double(blocks[-1])
        centered.append(values - values.mean(axis=0))
    result = run(mbgpu.compositional_pls, *blocks, n_components, constraint, compositional)
    assert all(array.dtype == sampler.dtype and np.isfinite(array).all() for array in result)
    z, v = centered
    a = to_double(result.x_weights)
    b = to_double(result.y_weights)
    assert_close(np.linalg.norm(a, axis=0), np.ones(a.shape[1]), tol)
    assert_close(result.x_scores, z @ a, tol, compute_norm(z))
    assert_close(result.y_scores, v @ b, tol, compute_norm(v))
    scale = compute_norm(z) * compute_norm(v)
    z = z / compute_norm(z)
    v = v / compute_norm(v)
    for index in range(a.shape[1]):
        left = null_space((z.T @ z @ a[:, :index]).T, rcond=0)
        right = null_space((v.T @ v @ b[:, : index * (constraint == "both")]).T, rcond=0)
        max_covariance = svdvals(left.T @ z.T @ v @ right)[0]
        assert_close(
            float(result.covariances[index]) * (n_samples - 1) / scale, max_covariance, tol, 1
        )
    assert np.abs(np.triu(a.T @ z.T @ z @ a, 1)).max() <= tol
    assert max(result.r2x.sum(), result.r2y.sum()) <= 1 + tol


@pytest.mark.parametrize("seed", range(20))
def test_clr_is_row_scale_invariant_and_invertible(seed):
    sampler = Sampler(seed, real=True)
    (x,) = sampler.draw_compositions(sampler.draw_dimension(), [sampler.draw_dimension()])
    z = run(mbgpu.clr, sampler.cast(to_double(x) * [[sampler.draw_scale()] for _ in x]))
    assert z.dtype == sampler.dtype
    assert_close(z, compute_logratios(x), tolerance(sampler.dtype), x.size**0.5)
    assert_close(
        run(mbgpu.clr_inverse, z), x / x.sum(axis=1, keepdims=True), tolerance(sampler.dtype)
    )
