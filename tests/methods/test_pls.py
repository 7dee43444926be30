"""`compositional_pls` against equation (2) of its paper, and against reference values."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression

import mbgpu
from mbgpu.simulate import linked_compositions
from tests.planted import assert_same_up_to_sign, gaussian, read_table, tolerance, with_spectrum


def center(x, logratio=True):
    x = np.log(x) - np.log(x).mean(axis=1, keepdims=True) if logratio else x
    return x - x.mean(axis=0)


def solve_equation_two(z, v, n_components, constrain_y=True):
    """Return the weights, each pair from an SVD in explicit bases of the feasible directions."""
    a = np.zeros((z.shape[1], 0))
    b = np.zeros((v.shape[1], 0))
    for _ in range(n_components):
        x_basis = scipy.linalg.null_space((z.T @ (z @ a)).T)
        y_basis = scipy.linalg.null_space((v.T @ (v @ b[:, : None if constrain_y else 0])).T)
        left, _, right = np.linalg.svd((z @ x_basis).T @ (v @ y_basis))
        a = np.column_stack([a, x_basis @ left[:, 0]])
        b = np.column_stack([b, y_basis @ right[0]])
    return a, b


def assert_solves_equation_two(result, z, v, constrain_y, atol):
    a, b = solve_equation_two(z, v, len(result.covariances), constrain_y)
    assert_same_up_to_sign(np.vstack([result.x_weights, result.y_weights]), np.vstack([a, b]), atol)
    assert_allclose(result.x_scores, z @ result.x_weights, atol=10 * atol)
    assert_allclose(result.y_scores, v @ result.y_weights, atol=10 * atol)
    assert_allclose(result.covariances, np.sum((z @ a) * (v @ b), axis=0) / (len(z) - 1), rtol=atol)
    directions = z @ a / np.linalg.norm(z @ a, axis=0)
    for block, r2, loadings in (
        (z, result.r2x, result.x_loadings),
        (v, result.r2y, result.y_loadings),
    ):
        assert_allclose(
            r2, np.sum((block.T @ directions) ** 2, axis=0) / np.sum(block**2), atol=atol
        )
        assert_allclose(
            result.x_scores @ loadings.T, directions @ directions.T @ block, atol=10 * atol
        )


@pytest.mark.parametrize("shape", [(60, 9, 7), (20, 50, 7), (120, 150, 130)], ids=str)
@pytest.mark.parametrize("constraint", ["both", "x"])
def test_weights_solve_equation_two(backend, dtype, shape, constraint):
    x, y = linked_compositions(shape[0], shape[1:], 3)
    result = backend.run(mbgpu.compositional_pls, x.astype(dtype), y.astype(dtype), 4, constraint)
    assert {array.dtype for array in result} == {dtype}
    atol = tolerance(dtype, 1e-9, 1e-3)
    assert_solves_equation_two(result, center(x), center(y), constraint == "both", atol)
    assert_allclose(result.x_weights.sum(axis=0), 0, atol=tolerance(dtype, 1e-12))


@pytest.mark.parametrize("seed", range(40))
def test_weights_solve_equation_two_for_random_shapes_and_options(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("mbgpu.methods.pls.fits_memory_budget", lambda *_: seed % 2)
    n_samples, n_x_features, n_y_features = rng.choice([6, 15, 40, 200], 3)
    x = np.exp(gaussian(rng, n_samples, n_x_features))
    y = np.exp(gaussian(rng, n_samples, n_y_features))
    constraint = str(rng.choice(["both", "x"]))
    compositional = str(rng.choice(["both", "x", "y", "none"]))
    result = mbgpu.compositional_pls(x, y, rng.integers(1, 5), constraint, compositional)
    z = center(x, compositional in ("both", "x"))
    v = center(y, compositional in ("both", "y"))
    assert_solves_equation_two(result, z, v, constraint == "both", 1e-8)


def test_gemas_fit_matches_reference_values(backend, data):
    x, y = (read_table(data / "gemas" / f"{name}.csv") for name in ("texture", "elements"))
    is_complete = np.all(x > 0, axis=1)
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        result = backend.run(mbgpu.compositional_pls, x[is_complete], y[is_complete, :18], 3)
    assert is_complete.sum() == 2082
    assert_allclose(result.covariances[0] * 2081 / 2082, 0.6227237, atol=1e-7)
    assert_allclose(result.x_weights[:, 0], [0.7381586, -0.0668519, -0.6713067], atol=1e-7)
    assert_allclose(
        np.corrcoef(result.x_scores[:, 0], result.y_scores[:, 0])[0, 1], 0.55957, atol=1e-5
    )
    assert_solves_equation_two(
        result, center(x[is_complete]), center(y[is_complete, :18]), True, 1e-10
    )


def test_single_noncompositional_response_matches_scikit_learn(backend, rng):
    x = np.exp(gaussian(rng, 60, 9))
    y = gaussian(rng, 60)
    result = backend.run(mbgpu.compositional_pls, x, y, 5, "x", "x")
    predicted = (mbgpu.clr(x) - result.x_means) @ result.x_weights @ result.y_loadings.T
    expected = PLSRegression(5, scale=False).fit(center(x), y).predict(center(x))
    assert_allclose((predicted + result.y_means)[:, 0], expected, atol=1e-10)


@pytest.mark.parametrize("shape", [(2000, 30), (25, 80)], ids=str)
def test_full_rank_fit_matches_least_squares(rng, shape):
    x = np.exp(gaussian(rng, *shape))
    y = gaussian(rng, shape[0], 1)
    result = mbgpu.compositional_pls(x, y, min(shape) - 1, "x", "x")
    expected = np.linalg.pinv(center(x), rtol=1e-10) @ center(y, False)
    assert_allclose(result.x_weights @ result.y_loadings.T, expected, atol=1e-9)


def test_three_parts_have_two_components(backend, dtype):
    x, y = (block.astype(dtype) for block in linked_compositions(60, [3, 7], 2))
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        result = backend.run(mbgpu.compositional_pls, x, y, 3)
    assert_allclose(result.r2x.sum(), 1, atol=tolerance(dtype))
    assert np.abs(result.y_loadings).max() < 10


@pytest.mark.parametrize("shape", [(60, 9), (20, 50), (900, 400)], ids=str)
@pytest.mark.parametrize("n_components", [4, 8])
def test_rank_deficient_logratios_emit_rank_warning(dtype, rng, shape, n_components):
    x = np.exp(with_spectrum(rng, *shape, [30, 10, 3]) + 10 + gaussian(rng, shape[1]))
    y = np.exp(gaussian(rng, shape[0], 12))
    with pytest.warns(mbgpu.RankWarning, match="only 3"):
        result = mbgpu.compositional_pls(x.astype(dtype), y.astype(dtype), n_components)
    assert_allclose(result.r2x.sum(), 1, atol=tolerance(dtype))


def test_counts_percentages_and_proportions_agree(backend, rng):
    x = rng.integers(1, 500, (60, 9))
    y = rng.integers(1, 500, (60, 7))
    expected = backend.run(mbgpu.compositional_pls, x, y, 4)
    for total in (1, 100):
        closed = [total * block / block.sum(axis=1, keepdims=True) for block in (x, y)]
        result = backend.run(mbgpu.compositional_pls, *closed, 4)
        for actual_array, expected_array in zip(result, expected, strict=True):
            assert_allclose(actual_array, expected_array, atol=1e-11)


def test_fit_is_invariant_to_offset_and_scale_of_noncompositional_block(rng):
    x = gaussian(rng, 60, 9)
    y = np.exp(gaussian(rng, 60, 7))
    expected = mbgpu.compositional_pls(x, y, 4, compositional="y")
    for transformed in (x + 1e6, x * 1e150, x * 1e-150):
        result = mbgpu.compositional_pls(transformed, y, 4, compositional="y")
        assert_allclose(result.x_weights, expected.x_weights, atol=1e-8)
        assert_allclose(result.r2x, expected.r2x, atol=1e-8)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        ((5, 2), 0, "y has a zero at row 5, column 2"),
        ((5, 2), -1, "y has the negative part -1 in the sample at row 5, column 2"),
        ((5, 2), np.nan, "y has nan at row 5, column 2"),
        (5, 0, "sample at row 5 of y .* is all zero"),
    ],
)
def test_invalid_part_raises_with_its_location(backend, index, value, message):
    x, y = linked_compositions(60, [9, 7], 3)
    y[index] = value
    with pytest.raises(ValueError, match=message):
        backend.run(mbgpu.compositional_pls, x, y, 2)


def test_constant_block_raises(rng):
    x = np.outer(rng.uniform(1, 9, 30), [1, 2, 7])
    for pair in ((x, np.exp(gaussian(rng, 30, 4))), (np.exp(gaussian(rng, 30, 4)), x)):
        with pytest.raises(ValueError, match="constant"):
            mbgpu.compositional_pls(*pair, 1, "x")


@pytest.mark.parametrize("seed", range(30))
def test_duplicate_column_adds_no_component(seed):
    rng = np.random.default_rng(seed)
    x = gaussian(rng, 30, 3)[:, [0, 1, 2, 2]]
    y = np.exp(gaussian(rng, 30, 6))
    with pytest.warns(mbgpu.RankWarning, match="only 3"):
        assert_allclose(mbgpu.compositional_pls(x, y, 4, compositional="y").r2x.sum(), 1)
