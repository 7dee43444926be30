"""Accuracy on ill-conditioned inputs: weak directions, range, precision and stopping rules."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm
from scipy.optimize import least_squares

import mbgpu
from tests.planted import congruence, gaussian, orthonormal, tolerance, with_spectrum
from tests.properties.draws import assert_close, compute_max_angle_sine, to_double


def make_ill_conditioned_matrix(rng, kind, shape, ratio):
    """Return noise, whose spectrum has no gap, plus a term that is `ratio` times as large."""
    if kind == "fast decay":
        return with_spectrum(rng, *shape, ratio ** -(np.arange(12) / 3))
    x = gaussian(rng, *shape) * (rng.uniform(size=shape) < (0.1 if kind == "sparse" else 1))
    dominant_norm = ratio * np.sqrt(np.mean(x**2)) * np.sum(np.sqrt(shape))
    if kind == "dominant direction":
        return x + with_spectrum(rng, *shape, [dominant_norm])
    dominant_columns = x[:, : 2 if kind == "dominant block" else 1]
    dominant_columns *= (
        dominant_norm
        / np.linalg.norm(dominant_columns, axis=0)
        * [1, 0.5][: dominant_columns.shape[1]]
    )
    return x


# The first ratio is just within what one Gram matrix or Krylov run resolves.
@pytest.mark.parametrize(
    ("dtype", "ratio"), [("float64", 900), ("float64", 1e6), ("float32", 28), ("float32", 1e3)]
)
@pytest.mark.parametrize("shape", [(200, 40), (40, 300), (520, 480)], ids=str)
@pytest.mark.parametrize(
    "kind", ["fast decay", "dominant feature", "dominant block", "dominant direction", "sparse"]
)
def test_sca_directions_match_full_svd(rng, kind, shape, dtype, ratio):
    x = make_ill_conditioned_matrix(rng, kind, shape, ratio).astype(dtype)
    progress_reports = []
    blocks = [
        sparse.csr_array(block) if kind == "sparse" else block for block in np.split(x, [2], axis=1)
    ]
    result = mbgpu.sca(blocks, 4, shared="rows", callback=progress_reports.append)
    assert bool(progress_reports) == (min(shape) > 400)
    left, _, right = np.linalg.svd(to_double(x), full_matrices=False)
    assert compute_max_angle_sine(result.shared, left[:, :4]) < tolerance(dtype, 1e-7, 2e-3)
    assert compute_max_angle_sine(np.vstack(result.specific), right[:4].T) < tolerance(
        dtype, 1e-7, 2e-3
    )


def refine_rotation(matrix, weights, target, rotation):
    """Return the nearest minimum, by MINPACK on the residuals, which avoids squaring them."""
    upper = np.triu_indices(len(rotation), 1)

    def rotate(angles):
        generator = np.zeros_like(rotation)
        generator[upper] = angles
        return rotation @ expm(generator - generator.T)

    def compute_residuals(angles):
        return (weights * (matrix @ rotate(angles) - target)).ravel()

    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    return rotate(
        least_squares(compute_residuals, np.zeros(len(upper[0])), method="lm", **tolerances).x
    )


@pytest.mark.parametrize(("dtype", "ratio"), [("float64", 1e5), ("float32", 1e3)])
@pytest.mark.parametrize("zero_target", [True, False])
@pytest.mark.parametrize("kind", ["fast decay", "dominant column", "dominant row", "dominant rows"])
def test_rotate_to_target_matches_minpack(kind, zero_target, dtype, ratio):
    rng = np.random.default_rng(1)
    weights = rng.uniform(size=(40, 5)) < 0.45
    true_loadings = gaussian(rng, 40, 5) * ~(weights & zero_target)
    rotation = orthonormal(rng, 5)
    if kind == "fast decay":
        true_loadings *= np.geomspace(ratio, 1, 5)
    else:
        true_loadings[
            {"dominant column": np.s_[:, 0], "dominant row": 0, "dominant rows": np.s_[:3]}[kind]
        ] *= ratio
    matrix = ((true_loadings + 0.02 * gaussian(rng, 40, 5)) @ rotation.T).astype(dtype)
    target = true_loadings.astype(dtype)
    result = mbgpu.rotate_to_target(matrix, weights, None if zero_target else target)
    assert result.convergence.converged
    assert (
        compute_max_angle_sine(
            result.rotation, refine_rotation(to_double(matrix), weights, target, rotation)
        )
        < 2e-5
    )


@pytest.mark.parametrize(("dtype", "ratio"), [("float64", 1e5), ("float32", 300)])
@pytest.mark.parametrize("kind", ["fast decay", "dominant feature", "large block", "small block"])
def test_disco_with_fixed_pattern_matches_minpack(rng, kind, dtype, ratio):
    pattern = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 0, 0, 1]], bool)
    is_present = np.repeat(pattern, 20, axis=0)
    scores = orthonormal(rng, 30, 5)
    loadings = gaussian(rng, 60, 5) * is_present
    if kind == "fast decay":
        loadings *= np.geomspace(1, ratio, 5)
    else:
        dominant_rows = {
            "dominant feature": 0,
            "large block": np.s_[:20],
            "small block": np.s_[20:],
        }[kind]
        loadings[dominant_rows] *= ratio
    x = (scores @ loadings.T + 0.01 * gaussian(rng, 30, 60)).astype(dtype)
    result = mbgpu.disco(np.split(x, 3, axis=1), 5, shared="rows", pattern=pattern)
    assert result.convergence.converged
    axes = np.linalg.svd(to_double(x))[0][:, :5]
    left, _, right = np.linalg.svd(axes.T @ scores)
    expected = axes @ refine_rotation(to_double(x).T @ axes, ~is_present, 0, left @ right)
    assert compute_max_angle_sine(result.shared, expected) < tolerance(dtype, 2e-5, 1e-3)


def compute_reference_pls_weights(x, y, n_components, constrain_y):
    """Return the PLS weights, with the blocks deflated before their cross-product is formed."""
    blocks = [to_double(block) - to_double(block).mean(axis=0) for block in (x, y)]
    weights = [np.zeros((block.shape[1], 0)) for block in blocks]
    for index in range(n_components):
        bases = [
            np.linalg.qr(block.T @ np.linalg.qr(block @ w)[0], mode="complete")[0][:, start:]
            for block, w, start in zip(blocks, weights, (index, index * constrain_y), strict=True)
        ]
        left, _, right = np.linalg.svd((blocks[0] @ bases[0]).T @ (blocks[1] @ bases[1]))
        weights = [np.c_[weights[0], bases[0] @ left[:, 0]], np.c_[weights[1], bases[1] @ right[0]]]
    return weights


@pytest.mark.parametrize("constraint", ["both", "x"])
@pytest.mark.parametrize("shape", [(200, 20, 10), (40, 150, 100), (200, 100, 90)], ids=str)
@pytest.mark.parametrize(
    "kind", ["fast decay", "dominant in x", "dominant in y", "dominant in both"]
)
def test_pls_weights_match_explicit_deflation(rng, kind, shape, constraint, dtype):
    min_strength = 1e-3 if kind == "fast decay" else 0.4
    factors = gaussian(rng, shape[0], 5) * np.geomspace(1, min_strength, 5)
    x, y = (
        factors @ gaussian(rng, 5, n_features)
        + 0.3 * min_strength * gaussian(rng, shape[0], n_features)
        for n_features in shape[1:]
    )
    for name, block in (("x", x), ("y", y)):
        block[:, 1] *= 1e3 if kind in (f"dominant in {name}", "dominant in both") else 1
    x = x.astype(dtype)
    y = y.astype(dtype)
    result = mbgpu.compositional_pls(x, y, 5, constraint, "none")
    for actual, expected in zip(
        (result.x_weights, result.y_weights),
        compute_reference_pls_weights(x, y, 5, constraint == "both"),
        strict=True,
    ):
        assert actual.dtype == dtype
        assert compute_max_angle_sine(actual, expected) < tolerance(dtype, 1e-8, 1e-3)


@pytest.mark.parametrize(("dtype", "scale"), [("complex64", 1e20), ("complex128", 1e155)])
def test_sca_handles_complex_blocks_whose_squares_overflow(backend, rng, dtype, scale):
    x = gaussian(rng, 9, 6, complex_valued=True)
    actual = backend.run(mbgpu.sca, [(x * scale).astype(dtype)], 2, shared="rows")
    assert_close(actual.explained, mbgpu.sca([x], 2, shared="rows").explained, 2e-4)


def test_pls_float32_sums_are_accurate_for_million_samples(rng):
    x = rng.standard_normal((1_000_000, 3), dtype="float32")
    result = mbgpu.compositional_pls(x, x + 1, 3, compositional="none")
    products = np.sum(to_double(result.x_scores) * result.y_scores, axis=0)
    assert_close(result.covariances, products / (len(x) - 1), 2e-4)
    assert_close(result.r2x.sum(), 1, 2e-4)


def make_slowly_converging_blocks():
    """Return three blocks in which two components have nearly proportional strengths."""
    rng = np.random.default_rng(5)
    shared = orthonormal(rng, 9, 3)
    strengths = [[1, 0.5, 0.1], [0.6, 0.32, 0.3], [0.3, 0.14, 0.2]]
    return [
        (orthonormal(rng, 12, 3) * block_strengths) @ shared.T + 0.003 * gaussian(rng, 12, 9)
        for block_strengths in strengths
    ]


def test_sca_ind_converges_with_nearly_proportional_strengths():
    assert mbgpu.sca_ind(make_slowly_converging_blocks(), 3, shared="columns").convergence.converged


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
def test_sca_ind_float32_matches_float64():
    float32_result, float64_result = (
        mbgpu.sca_ind(
            [block.astype(dtype) for block in make_slowly_converging_blocks()], 3, shared="columns"
        )
        for dtype in ("float32", "float64")
    )
    assert congruence(float32_result.shared, float64_result.shared).min() > 0.99


def test_common_factors_of_ill_conditioned_block_match_singular_vectors(rng):
    block = with_spectrum(rng, 17, 9, np.geomspace(1, 1e-10, 5))
    actual = mbgpu.common_factors([block], shared="columns").shared
    assert congruence(actual, np.linalg.svd(block)[2][:5].T).min() > 0.999


def test_sca_detects_rank_with_many_zero_features(backend, rng):
    block = np.zeros((600, 300), "float32")
    block[:, rng.permutation(300)[:20]] = gaussian(rng, 600, 20)
    with pytest.warns(mbgpu.RankWarning, match="only 20"):
        result = backend.run(mbgpu.sca, [block], 25, shared="columns")
    assert_close(result.explained.sum(), 1, 2e-4)
