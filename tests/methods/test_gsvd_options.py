"""The GSVD's rank decisions, its x factor, `gsvdvals`, and blocks without rows."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from tests.blocks.test_passes import PassCountingArray
from tests.gsvd_pairs import DTYPES, generate_difficult_pair, skip_on_jax_unless
from tests.planted import gaussian, in_precision, orthonormal, tolerance, with_spectrum

SHAPES = [(900, 700, 20), (40, 30, 20), (20, 18, 20), (12, 900, 20), (12, 10, 300)]


def get_ranks(result):
    return np.count_nonzero(result.c), np.count_nonzero(result.s), result.c.size


def compute_gsvd_and_x(a, b):
    result = mbgpu.gsvd(a, b)
    return [result, result.x()]


def test_float32_tikhonov_solution_is_as_accurate_as_lapack(backend, rng):
    points = (np.arange(500) + 0.5) / 500
    blur = np.exp(-0.5 * ((points[:, None] - points) / 0.03) ** 2)
    a = (blur / blur.sum(axis=1).max()).astype(np.float32)
    b = np.diff(np.eye(500, dtype=np.float32), 2, axis=0)
    y = a @ (np.sin(np.pi * points) + points) + 1e-3 * gaussian(rng, 500)
    result, x = backend.run(compute_gsvd_and_x, a, b)
    u = result.u1
    c = result.c
    s = result.s
    assert get_ranks(result)[1:] == (498, 500)
    # The bounds are the errors from LAPACK's sggsvd3.
    for weight, bound in ((0.01, 1e-4), (1, 8e-6), (10, 4e-6), (100, 6e-6), (1e3, 6e-5)):
        stack = np.vstack([a, weight * b.astype(float)])
        expected = scipy.linalg.lstsq(stack, np.pad(y, (0, 498)), lapack_driver="gelsy")[0]
        solution = x @ (c / (c**2 + (weight * s) ** 2) * (u.T @ y))
        assert np.linalg.norm(solution - expected) < bound * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("condition", [1, 100])
def test_rounding_errors_are_not_components(backend, dtype, rng, shape, condition):
    skip_on_jax_unless(backend, (shape, condition, dtype) == (SHAPES[1], 100, "float32"))
    right = with_spectrum(rng, 11, shape[2], np.geomspace(1, 1 / condition, 11))
    a = gaussian(rng, shape[0], 7) @ right[:7]
    b = gaussian(rng, shape[1], 8) @ right[3:]
    assert get_ranks(backend.run(mbgpu.gsvd, a.astype(dtype), b.astype(dtype))) == (7, 8, 11)


@pytest.mark.parametrize(
    ("shape", "mean"), [((4, 5, 12), 100), ((8, 10, 25), 100), ((6, 7, 100), 1000)], ids=str
)
def test_residual_means_after_centring_are_not_components(dtype, rng, shape, mean):
    a, b = ((gaussian(rng, 10, n_rows, shape[2]) + mean).astype(dtype) for n_rows in shape[:2])
    a, b = (x - x.mean(axis=1, keepdims=True) for x in (a, b))
    expected = shape[0] - 1, shape[1] - 1, shape[0] + shape[1] - 2
    assert all(get_ranks(mbgpu.gsvd(*pair)) == expected for pair in zip(a, b, strict=True))
    assert np.count_nonzero(mbgpu.gsvdvals(a, b), axis=1).tolist() == [expected[0]] * 10


def test_rounding_errors_of_small_products_are_not_components(dtype, rng):
    right = gaussian(rng, 2000, 2, 3).astype(dtype)
    a, b = (gaussian(rng, 2000, 3, 2).astype(dtype) @ right for _ in "ab")
    assert not mbgpu.gsvd(a, b).v[..., 2].any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rcond_is_relative_to_each_blocks_largest_singular_value(dtype, rng, shape):
    right = orthonormal(rng, shape[2], 10).T
    a = orthonormal(rng, shape[0], 7) * [1, 1, 1, 1, 1, 1.1e-2, 0.9e-2] @ right[:7]
    b = orthonormal(rng, shape[1], 6) * [1, 1, 1, 2e-2, 1e-3, 1e-4] @ right[4:] * 1e6
    a = a.astype(dtype)
    b = b.astype(dtype)
    for rcond, expected in ((None, (7, 6, 10)), (5e-4, (7, 5, 9)), (1e-2, (6, 4, 8))):
        result = mbgpu.gsvd(a, b, rcond=rcond)
        assert get_ranks(result) == expected
        assert_allclose(
            mbgpu.gsvdvals(a, b, rcond=rcond), result.values, rtol=tolerance(dtype, 1e-9, 1e-2)
        )
    assert np.linalg.norm((result.u1 * result.c) @ result.v.T - a, 2) < 1e-2


@pytest.mark.parametrize("shape", [(900, 700, 20), (40, 30, 20)], ids=str)
def test_rcond_applies_to_well_conditioned_tall_blocks(rng, shape):
    right = with_spectrum(rng, 20, 20, [1] * 19 + [0.1])
    a, b = (orthonormal(rng, n_rows, 20) @ right for n_rows in shape[:2])
    assert get_ranks(mbgpu.gsvd(a, b, rcond=0.11)) == (19, 19, 19)
    assert get_ranks(mbgpu.gsvd(a, b, rcond=0.09)) == (20, 20, 20)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("rcond", [0.6, 0.9, 0.99])
def test_large_rcond_retains_nonzero_rank(dtype, rng, shape, rcond):
    a, b = (gaussian(rng, n_rows, shape[2]).astype(dtype) for n_rows in shape[:2])
    result = mbgpu.gsvd(a, b, rcond=rcond)
    for block, rank in zip((a, b), get_ranks(result), strict=False):
        values = np.linalg.svdvals(block)
        assert 0 < rank <= np.sum(values > rcond * values[0])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_zero_rcond_retains_values_below_default_tolerance(shape):
    a = np.eye(shape[0], shape[2])
    b = np.eye(shape[1], shape[2])
    a[0, 0] = b[0, 0] = 1e-15
    assert mbgpu.gsvd(a, b, rcond=0).c.size == mbgpu.gsvd(a, b).c.size + 1


@pytest.mark.parametrize("rcond", [-1e-9, 1, np.nan, "1e-3"])
def test_invalid_rcond_raises(rcond):
    with pytest.raises((ValueError, TypeError), match="rcond must be"):
        mbgpu.gsvd(np.eye(2), np.eye(2), rcond=rcond)


@pytest.mark.parametrize("shape", [(40, 30, 8), (4, 3, 20)], ids=str)
@pytest.mark.parametrize("complex_valued", [False, True])
def test_x_diagonalizes_blocks_of_different_scales(backend, dtype, rng, shape, complex_valued):
    skip_on_jax_unless(backend, complex_valued and shape[0] == 40 and dtype == "float64")
    a, b = (
        in_precision(scale * gaussian(rng, n_rows, shape[2], complex_valued=complex_valued), dtype)
        for n_rows, scale in zip(shape, (1e-4, 1e4), strict=False)
    )
    result, x = backend.run(compute_gsvd_and_x, a, b)
    assert x.dtype == a.dtype
    for block, u, values in ((a, result.u1, result.c), (b, result.u2, result.s)):
        errors = np.linalg.norm(block @ x - u * values, axis=0) / np.linalg.norm(x, axis=0)
        assert errors.max() < 20 * np.finfo(dtype).eps * np.linalg.norm(block)
    null_space = scipy.linalg.null_space(np.vstack([a * 1e8, b]))
    assert_allclose(null_space.conj().T @ (x / np.linalg.norm(x, axis=0)), 0, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gsvdvals_matches_gsvd(backend, rng, dtype):
    skip_on_jax_unless(backend, dtype == "float64")
    for _ in range({"numpy": 60, "jax": 1}.get(backend.name, 6)):
        a, b = generate_difficult_pair(rng, dtype, sizes=(1, 2, 3, 5, 9, 20, 45))
        a, b = (x / (np.linalg.norm(x, 2) or 1) for x in (a, b))
        values = backend.run(mbgpu.gsvdvals, a, b)
        result = backend.run(mbgpu.gsvd, a, b)
        assert values.dtype == result.c.dtype
        assert np.all(values[1:] <= values[:-1])
        assert np.array_equal(values == 0, result.c == 0)
        assert np.array_equal(values == np.inf, result.s == 0)
        atol = np.finfo(dtype).eps * (1e3 + 30 * np.linalg.cond(result.v))
        assert_allclose(np.arctan(values), np.arctan(result.values), atol=atol)


@pytest.mark.parametrize("shape", [(10_000, 20), (20, 10_000)], ids=str)
def test_gsvdvals_makes_two_passes(rng, shape):
    a, b = (PassCountingArray(matrix) for matrix in gaussian(rng, 2, *shape))
    with mbgpu.memory_budget(1e6):
        values = mbgpu.gsvdvals(a, b)
    assert round(b.pass_count, 2) == 2
    assert_allclose(values, mbgpu.gsvd(a.values, b.values).values, rtol=1e-12)


def test_gsvdvals_matches_adapted_gsvd(rng):
    a = gaussian(rng, 40, 8)
    b = gaussian(rng, 30, 8)
    assert_allclose(mbgpu.gsvdvals(a, b, rank=3), mbgpu.gsvd(a, b, rank=3).values, rtol=1e-12)
    with pytest.warns(mbgpu.RankWarning, match="only 8"):
        assert mbgpu.gsvdvals(a, b, rank=9).size == 8


@pytest.mark.parametrize("shape", [(3000, 8), (3, 20)], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, "dask"])
def test_block_without_rows_gives_svd_of_other_block(rng, shape, convert):
    convert = pytest.importorskip("dask.array").asarray if convert == "dask" else convert
    a = gaussian(rng, *shape)
    for rank in (None, 2):
        expected = np.linalg.svdvals(a)[:rank]
        empty_b, empty_a = (
            mbgpu.gsvd(*[convert(a), convert(a[:0])][::step], rank) for step in (1, -1)
        )
        assert empty_b.u2.shape == empty_a.u1.shape == (0, expected.size)
        assert empty_b.c.tolist() == empty_a.s.tolist() == [1] * expected.size
        assert_allclose(np.linalg.norm(empty_b.v, axis=0), expected)
        assert_allclose(empty_a.v, empty_b.v, atol=1e-10)


def test_square_form_supports_block_without_rows(rng):
    b = gaussian(rng, 4, 3)
    u1, u2, s1, s2, v = mbgpu.gsvd(b[:0], b).square()
    assert (u1.shape, s1.shape) == ((0, 0), (0, 3))
    assert_allclose(u2 @ s2 @ v.T, b, atol=1e-14)
