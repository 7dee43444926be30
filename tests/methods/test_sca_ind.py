"""SCA-IND against planted minima, direction by direction, on data of very uneven scales."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import mbgpu
from mbgpu._linalg import svd
from mbgpu._solvers.sca_ind import solve_sca_ind
from tests.planted import gaussian, orthonormal, tolerance, with_spectrum
from tests.properties.draws import compute_max_angle_sine, to_double

SCALINGS = [
    "equal scales",
    "large block",
    "small block",
    "geometric blocks",
    "high-variance feature",
    "steep",
    "steep features",
]


def generate_planted_minimum(rng, scaling, n_components=4, n_blocks=3, shape=(14, 12), ratio=1e3):
    """Return blocks, `shared` and the stacked `specific` of a known minimum.

    The residuals satisfy SCA-IND's optimality conditions, but perturb SCA and the HO-GSVD.
    """
    shared = gaussian(rng, shape[1], n_components)
    scales = rng.uniform(0.2, 1, (n_blocks, n_components))
    if scaling in ("large block", "small block"):
        scales[0] *= ratio if scaling == "large block" else 1 / ratio
    elif scaling == "geometric blocks":
        scales *= np.geomspace(1, 1 / ratio, n_blocks)[:, None]
    elif scaling == "high-variance feature":
        shared[0] *= ratio
    elif scaling == "steep":
        shared *= np.geomspace(1, 1 / ratio, n_components)
    elif scaling == "steep features":
        shared *= (ratio ** -(np.arange(shape[1]) / (n_components - 1)))[:, None]
    scales /= np.linalg.norm(scales, axis=0)
    specific = np.stack([orthonormal(rng, shape[0], n_components) * row for row in scales])
    # Lagrange multipliers of the orthogonality, which cancel in the gradient for `shared`.
    multipliers = np.zeros((n_blocks, n_components, n_components))
    for i, j in zip(*np.triu_indices(n_components, 1), strict=True):
        multiplier_basis = null_space(scales[:, [i, j]].T ** 2, rcond=0)
        multipliers[:, i, j] = multipliers[:, j, i] = (
            multiplier_basis @ gaussian(rng, multiplier_basis.shape[1], 1)[:, 0]
        )
    min_singular_value = np.linalg.svd(shared)[1][-1]
    complement = null_space(shared.T)
    in_span_residuals = (
        specific @ multipliers @ np.linalg.pinv(shared) * 0.01 * min_singular_value**2
    )
    stacked = np.vstack(specific)
    orthogonal_residuals = gaussian(rng, n_blocks * shape[0], complement.shape[1])
    orthogonal_residuals = (
        orthogonal_residuals - stacked @ (stacked.T @ orthogonal_residuals)
    ) @ complement.T
    orthogonal_residuals *= 0.5 * min_singular_value / np.linalg.norm(orthogonal_residuals, 2)
    return (
        list(
            specific @ shared.T
            + in_span_residuals
            + orthogonal_residuals.reshape(in_span_residuals.shape)
        ),
        shared,
        stacked,
    )


def assert_recovers(result, shared, stacked, tol):
    assert result.convergence.converged
    assert compute_max_angle_sine(result.shared, shared) < tol
    assert compute_max_angle_sine(np.vstack(result.specific), stacked) < tol


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scaling", SCALINGS)
def test_sca_ind_recovers_every_planted_direction(dtype, scaling, seed):
    shape = [(14, 12), (60, 7), (6, 90)][seed]
    blocks, *planted = generate_planted_minimum(np.random.default_rng(seed), scaling, shape=shape)
    blocks = [block.astype(dtype) for block in blocks]
    if (scaling, dtype) == (
        "steep",
        "float32",
    ):  # Rounding the data moves this minimum by up to 0.01.
        rounded = mbgpu.sca_ind(list(map(to_double, blocks)), 4, shared="columns")
        planted = rounded.shared, np.vstack(rounded.specific)
    result = mbgpu.sca_ind(blocks, 4, shared="columns")
    assert_recovers(result, *planted, tolerance(dtype, 1e-6, 1e-3))
    assert result.convergence.n_iter < 100


def test_sca_ind_recovers_minimum_with_block_scale_ratio_1000(backend, dtype, rng):
    blocks, *planted = generate_planted_minimum(rng, "large block")
    result = backend.run(mbgpu.sca_ind, [x.T.astype(dtype) for x in blocks], 4, shared="rows")
    assert result.shared.dtype == dtype
    assert_recovers(result, *planted, tolerance(dtype, 1e-6, 1e-3))


@pytest.mark.parametrize(
    ("scaling", "n_components", "n_blocks"),
    [("equal scales", 18, 4), ("large block", 17, 3), ("equal scales", 8, 66)],
)
def test_sca_ind_recovers_minimum_with_many_components_or_blocks(
    rng, scaling, n_components, n_blocks
):
    blocks, *planted = generate_planted_minimum(
        rng, scaling, n_components, n_blocks, (30, 40), ratio=100
    )
    assert_recovers(mbgpu.sca_ind(blocks, n_components, shared="columns"), *planted, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_sca_ind_converges_without_eigengap(seed):
    blocks = list(np.random.default_rng(seed).normal(size=(3, 40, 50)))
    exact = mbgpu.sca_ind(blocks, 3, shared="columns", tol=0)
    result = mbgpu.sca_ind(blocks, 3, shared="columns")
    assert_recovers(result, exact.shared, np.vstack(exact.specific), 1e-6)
    for block, specific in zip(blocks, result.specific, strict=True):  # Procrustes fixed point
        left, _, right = np.linalg.svd(
            block @ result.shared * np.linalg.norm(specific, axis=0), False
        )
        assert compute_max_angle_sine(specific, left @ right) < 1e-6


@pytest.mark.parametrize("n_rows", [9, 80])
def test_specific_is_orthogonal_for_rank_deficient_blocks(backend, rng, n_rows):
    blocks = [
        gaussian(rng, n_rows, 6),
        with_spectrum(rng, n_rows, 6, [5, 3]),
        np.zeros((n_rows, 6)),
    ]
    result = backend.run(mbgpu.sca_ind, [*blocks, gaussian(rng, n_rows, 6)], 4, shared="columns")
    for specific in result.specific:
        assert np.abs(np.triu(specific.T @ specific, 1)).max() < 1e-12
    loss = np.sum((blocks[1] - result.specific[1] @ result.shared.T) ** 2)
    assert result.explained[1].sum() == pytest.approx(1 - loss / 34)


def test_sca_ind_warns_at_max_iter(rng):
    with pytest.warns(mbgpu.ConvergenceWarning, match="3 steps"):
        result = mbgpu.sca_ind(list(rng.normal(size=(3, 20, 20))), 3, shared="columns", max_iter=3)
    assert not result.convergence.converged


def generate_blocks_with_sparse_scales(seed):
    rng = np.random.default_rng(seed)
    scales = rng.uniform(0.2, 1, (8, 4)) * (rng.uniform(size=(8, 4)) < 0.6)
    shared = gaussian(rng, 4, 4)
    return (shared * scales[:, None]).mT + 0.2 * rng.normal(size=(8, 4, 4))


@pytest.mark.parametrize("seed", [0, 9])  # From the HO-GSVD, these reach a worse minimum.
def test_random_starts_find_no_better_minimum(rng, seed):
    blocks = generate_blocks_with_sparse_scales(seed)
    result = mbgpu.sca_ind(blocks, 4, shared="columns")
    loss = np.sum((blocks - np.stack(result.specific) @ result.shared.T) ** 2)
    models = [solve_sca_ind(blocks, gaussian(rng, 4, 4), np.ones((8, 4)), 100)[0] for _ in range(8)]
    assert loss == pytest.approx(min(model.loss for model in models))


def test_sca_ind_is_accurate_for_streamed_ill_conditioned_float32_blocks(rng):
    blocks = [
        x.astype("float32") for x in generate_planted_minimum(rng, "steep", shape=(9000, 20))[0]
    ]
    expected = mbgpu.sca_ind(list(map(to_double, blocks)), 4, shared="columns")
    with mbgpu.memory_budget(1e6):
        result = mbgpu.sca_ind(list(map(mbgpu.stream, blocks)), 4, shared="columns")
    assert result.shared.dtype == result.specific[0].dtype == "float32"
    assert_recovers(result, expected.shared, np.vstack(expected.specific), 1e-5)


@pytest.mark.parametrize(("dtype", "noise"), [("float64", 3e-10), ("float32", 0)])
@pytest.mark.parametrize("seed", range(3))
def test_sca_ind_converges_when_components_are_absent_up_to_rounding(seed, dtype, noise):
    rng = np.random.default_rng(seed)
    shared = orthonormal(rng, 9, 4) * np.geomspace(1, 0.03, 4)
    specific = [orthonormal(rng, 12, 4) * row for row in np.eye(4)]
    blocks = [(x @ shared.T + noise * gaussian(rng, 12, 9)).astype(dtype) for x in specific]
    result = mbgpu.sca_ind(blocks, 4, shared="columns", max_iter=30)
    assert_recovers(result, shared, np.vstack(specific), 1e-5)


def fit_and_count_passes(blocks):
    reports = []
    result = mbgpu.sca_ind(blocks, 3, shared="columns", callback=reports.append)
    return result, sum(report.stage == "sca-ind" for report in reports)


def test_trailing_eigenpairs_halve_passes_without_changing_result(backend, rng, monkeypatch):
    """In Gaussian blocks, no eigengap follows the last component."""
    blocks = [gaussian(rng, n_rows, 200) for n_rows in (70, 60, 30)]
    result, n_passes = fit_and_count_passes([backend.put(block) for block in blocks])
    monkeypatch.setattr(svd, "_MAX_TRAILING_EIGENPAIRS", 0)
    expected, n_unpreconditioned_passes = fit_and_count_passes(blocks)
    assert n_passes < n_unpreconditioned_passes / 2
    assert_allclose(backend.get(result.shared), expected.shared, atol=1e-5)
