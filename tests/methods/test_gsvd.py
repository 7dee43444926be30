"""The GSVD of one pair: its identities, its accuracy, and its adapted and square forms."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import mbgpu
from tests.planted import (
    gaussian,
    in_precision,
    orthonormal,
    orthonormality_error,
    tolerance,
    with_spectrum,
)


def assert_gsvd_identities(a, b, result):
    dtype = a.dtype
    assert result.u1.dtype == result.u2.dtype == result.v.dtype == dtype
    assert result.c.dtype == a.real.dtype
    for block, u, values in ((a, result.u1, result.c), (b, result.u2, result.s)):
        max_entry = np.abs(block).max() or 1
        error = np.linalg.norm(((u * values) @ result.v.conj().T - block) / max_entry)
        assert error <= tolerance(dtype, 1e-12, 3e-5) * np.linalg.norm(block / max_entry)
        assert orthonormality_error(u[:, values > 0]) < tolerance(dtype, 1e-10, 1e-4)
        assert not u[:, values == 0].any()
    assert_allclose(result.c**2 + result.s**2, 1, atol=tolerance(dtype, 1e-14, 1e-6))
    assert np.all(result.values[1:] <= result.values[:-1] * (1 + tolerance(dtype, 1e-14, 1e-6)))


def generate_pair_with_angles(rng, row_counts, angles, condition=1.0, n_columns=None):
    n_components = len(angles)
    v = with_spectrum(
        rng, n_columns or n_components, n_components, np.geomspace(1, 1 / condition, n_components)
    )
    c = np.cos(angles)
    s = np.sin(angles)
    c[angles == np.pi / 2] = 0
    return [
        (orthonormal(rng, n_rows, n_components) * values) @ v.T
        for n_rows, values in zip(row_counts, (c, s), strict=True)
    ]


@pytest.mark.parametrize("shape", [(40, 30, 8), (5, 30, 8), (6, 7, 8), (4, 3, 20)], ids=str)
@pytest.mark.parametrize("complex_valued", [False, True], ids=["real", "complex"])
def test_identities_hold_for_every_shape(backend, dtype, rng, shape, complex_valued):
    a, b = (
        in_precision(gaussian(rng, n_rows, shape[2], complex_valued=complex_valued), dtype)
        for n_rows in shape[:2]
    )
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    assert result.c.size == min(shape[0] + shape[1], shape[2])
    assert_allclose(result.v, mbgpu.gsvd(a, b).v, atol=tolerance(dtype, 1e-9, 2e-3))


@pytest.mark.parametrize("seed", range(150))
def test_identities_hold_for_random_ranks_conditions_and_scales(seed):
    rng = np.random.default_rng(seed)
    n_columns = rng.integers(1, 25)
    right = with_spectrum(
        rng, n_columns, n_columns, np.logspace(0, -rng.choice([0, 2, 6, 11]), n_columns)
    )
    blocks = []
    for _ in range(2):
        n_rows = rng.integers(1, 60)
        rank = rng.choice([rng.integers(1, 25), 99])
        block = gaussian(rng, n_rows, rank) @ gaussian(
            rng, rank, n_columns, complex_valued=seed % 3 == 0
        )
        blocks.append(block @ right * 10.0 ** rng.integers(-6, 6))
    assert_gsvd_identities(*blocks, mbgpu.gsvd(*blocks))


def test_values_match_generalized_eigenvalues(backend, rng):
    a = gaussian(rng, 40, 8)
    b = gaussian(rng, 30, 8)
    expected = np.sqrt(scipy.linalg.eigvalsh(a.T @ a, b.T @ b))[::-1]
    result = backend.run(mbgpu.gsvd, a, b)
    assert_allclose(result.values, expected, rtol=1e-12)
    assert_allclose(result.angular_distances, np.arctan(expected) - np.pi / 4, atol=1e-12)


@pytest.mark.parametrize("condition", [1e2, 1e5, 1e9, 1e12])
@pytest.mark.parametrize("scale", [1, 1e8])
def test_accuracy_does_not_depend_on_condition_or_scale(backend, rng, condition, scale):
    a, b = generate_pair_with_angles(rng, (200, 150), np.linspace(0.1, 1.4, 20), condition)
    result = backend.run(mbgpu.gsvd, a * scale, b)
    assert result.c.size == 20
    assert_gsvd_identities(a * scale, b, result)


def test_vectors_are_orthogonal_for_small_and_clustered_values(backend, rng):
    small_angles = np.array([1e-13, 1e-9, 1.001e-9, 1e-5])
    angles = np.concatenate(
        [small_angles, 0.7 + np.arange(12) * 1e-11, np.pi / 2 - small_angles[::-1]]
    )
    a, b = generate_pair_with_angles(rng, (200, 150), angles)
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    assert_allclose(result.s, np.sin(angles), atol=1e-14)
    assert_allclose(result.c, np.cos(angles), atol=1e-14)


@pytest.mark.parametrize("condition", [3, 1e5])
def test_tied_components_are_orthogonal_and_sorted_by_norm(backend, rng, condition):
    angles = np.repeat([0, 0.6, np.pi / 2], [6, 8, 6])
    a, b = generate_pair_with_angles(rng, (200, 150), angles, condition)
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    for tie_range in (slice(0, 6), slice(14, 20)) + ((slice(6, 14),) if condition < 10 else ()):
        norms = np.linalg.norm(result.v[:, tie_range], axis=0)
        assert orthonormality_error(result.v[:, tie_range] / norms) < 1e-9
        assert np.all(np.diff(norms) < 0)


@pytest.mark.parametrize("condition", [10, 1e3, 1e6])
def test_proportional_blocks_give_the_svd(rng, condition):
    spectrum = np.geomspace(1, 1 / condition, 10)
    a = with_spectrum(rng, 50, 10, spectrum)
    result = mbgpu.gsvd(a, 2 * a)
    assert_gsvd_identities(a, 2 * a, result)
    assert_allclose(np.linalg.norm(result.v, axis=0), spectrum * 5**0.5, rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "n_infinite", "published"),
    [
        ("nag_real", 1, [1.3151, 0.080185]),
        ("nag_complex", 2, [2.0720, 1.1058]),
        ("matlab", 0, [5.0123, 0.3325, 0]),
        ("octave", 1, [0.1055705, 0.0031759]),
    ],
)
def test_values_match_published_examples(backend, data, name, n_infinite, published):
    def read_matrix(suffix):
        return np.loadtxt(data / "gsvd_reference" / f"{name}_{suffix}.csv", delimiter=",")

    a = (
        read_matrix("A_re") + 1j * read_matrix("A_im")
        if name == "nag_complex"
        else read_matrix("A")
    )
    values = backend.run(mbgpu.gsvd, a, read_matrix("B")).values
    assert_allclose(values, [np.inf] * n_infinite + published, rtol=1e-4)


def test_split_identity_gives_exact_zeros_and_ones(backend):
    a = np.eye(6)[:3]
    b = np.eye(6)[3:]
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    assert result.c.tolist() == result.s.tolist()[::-1] == [1, 1, 1, 0, 0, 0]


def test_numerically_rank_one_block_has_one_nonzero_cosine(backend, rng):
    a = np.outer([0.1, 0.7], [0.3, 1.1, -0.9])
    b = gaussian(rng, 2, 3)
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    assert np.count_nonzero(result.c) == 1


@pytest.mark.parametrize("shape", [(40, 8), (3, 20)], ids=str)
def test_zero_block_gives_svd_of_other_block(backend, rng, shape):
    a = gaussian(rng, *shape)
    for pair in ((a, 0 * a), (0 * a, a)):
        result = backend.run(mbgpu.gsvd, *pair)
        assert_gsvd_identities(*pair, result)
        assert_allclose(np.linalg.norm(result.v, axis=0), np.linalg.svdvals(a))


def test_rank_does_not_depend_on_the_row_count(rng):
    right = with_spectrum(rng, 4, 4, [1, 1, 1e-13, 0])
    a = orthonormal(rng, 200_000, 4) @ right
    b = orthonormal(rng, 100_000, 4) @ right
    result = mbgpu.gsvd(a, b)
    assert result.c.size == 3
    assert_gsvd_identities(a, b, result)


def test_ranks_exclude_duplicate_columns_zero_columns_and_zero_rows(rng):
    a = np.zeros((500, 9))
    b = gaussian(rng, 300, 9)
    a[:3] = gaussian(rng, 3, 9)
    for block in (a, b):
        block[:, 4] = block[:, 1]
        block[:, 7] = 0
    result = mbgpu.gsvd(a, b)
    assert_gsvd_identities(a, b, result)
    assert (result.c.size, np.count_nonzero(result.c)) == (7, 3)


def test_cosines_are_invariant_to_extreme_scales(dtype, rng):
    scale = tolerance(dtype, 1e200, 1e25)
    a = gaussian(rng, 40, 8)
    b = gaussian(rng, 30, 8)
    for factor in (scale, 1 / scale):
        pair = (a * factor).astype(dtype), (b * factor).astype(dtype)
        result = mbgpu.gsvd(*pair)
        assert_gsvd_identities(*pair, result)
        assert_allclose(result.c, mbgpu.gsvd(a, b).c, atol=tolerance(dtype))


@pytest.mark.parametrize("shape", [(40, 30, 8), (4, 3, 20)], ids=str)
def test_adapted_gsvd_is_the_best_approximation(backend, dtype, rng, shape):
    a = gaussian(rng, shape[0], shape[2])
    b = 3 * gaussian(rng, shape[1], shape[2])
    result = backend.run(mbgpu.gsvd, a.astype(dtype), b.astype(dtype), rank=3)
    left, values, right = np.linalg.svd(np.vstack([a, b]), full_matrices=False)
    expected = (left[:, :3] * values[:3]) @ right[:3]
    reconstruction = np.vstack([result.u1 * result.c, result.u2 * result.s]) @ result.v.T
    assert_allclose(reconstruction, expected, atol=tolerance(dtype))
    assert orthonormality_error(result.u1) < tolerance(dtype)


def test_adapted_gsvd_warns_beyond_the_rank(rng):
    right = gaussian(rng, 2, 8)
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        result = mbgpu.gsvd(gaussian(rng, 20, 2) @ right, gaussian(rng, 9, 2) @ right, rank=5)
    assert result.c.size == 2


@pytest.mark.parametrize("shape", [(40, 30, 8), (6, 7, 8), (4, 3, 20)], ids=str)
def test_square_form_is_orthogonal_and_reconstructs_blocks(backend, rng, shape):
    a = gaussian(rng, shape[0], shape[2])
    b = gaussian(rng, shape[1], shape[2])
    u1, u2, s1, s2, v = backend.run(lambda a, b: mbgpu.gsvd(a, b).square(), a, b)
    for block, u, diagonal in ((a, u1, s1), (b, u2, s2)):
        assert u.shape == (len(block), len(block))
        assert orthonormality_error(u) < 1e-12
        assert_allclose(u @ diagonal @ v.T, block, atol=1e-12)


@pytest.mark.parametrize("remainder", [0, 1e-10])
def test_rank_decreases_only_if_row_sums_are_zero(backend, rng, remainder):
    a, b = (
        x - (1 - remainder) * x.mean(axis=1, keepdims=True)
        for x in (gaussian(rng, 40, 8), gaussian(rng, 5, 8))
    )
    result = backend.run(mbgpu.gsvd, a, b)
    assert_gsvd_identities(a, b, result)
    assert result.c.size == (8 if remainder else 7)


def assert_accurate_factors(a, b, result):
    for block, u, values in ((a, result.u1, result.c), (b, result.u2, result.s)):
        residual = np.linalg.norm((u * values) @ result.v.conj().T - block)
        assert residual <= tolerance(a.dtype, 1e-12, 1e-5) * np.linalg.norm(block)
        assert orthonormality_error(u[:, values > 0]) <= tolerance(a.dtype)
        assert not u[:, values == 0].any()


@pytest.mark.slow
@pytest.mark.parametrize("min_angle", [1e-2, 1e-3, 2e-4, 1e-5, 3e-7, 1e-9])
@pytest.mark.parametrize("complex_valued", [False, True])
def test_small_cosines_and_sines_are_accurate(backend, dtype, rng, min_angle, complex_valued):
    small_angles = min_angle * np.array([1, 1, 1.001, 3, 10])
    angles = np.sort([*small_angles, *rng.uniform(0.3, 1.2, 20), *(np.pi / 2 - small_angles)])
    v = orthonormal(rng, 30, complex_valued=complex_valued) * rng.uniform(1, 3, 30)
    a, b = (
        in_precision((orthonormal(rng, 200, 30, complex_valued) * values) @ v.conj().T, dtype)
        for values in (np.cos(angles), np.sin(angles))
    )
    result = backend.run(mbgpu.gsvd, a, b)
    assert_accurate_factors(a, b, result)
    assert_allclose(result.s, np.sin(angles), atol=tolerance(dtype, 1e-11, 2e-5))


@pytest.mark.parametrize("row_counts", [(90, 90), (60, 60), (89, 200), (45, 45), (90, 1)], ids=str)
@pytest.mark.parametrize("centred", [False, True])
def test_square_and_wide_blocks_have_expected_ranks(dtype, rng, row_counts, centred):
    a, b = (gaussian(rng, n_rows, 90) for n_rows in row_counts)
    a, b = ((x - centred * x.mean(axis=1, keepdims=True)).astype(dtype) for x in (a, b))
    result = mbgpu.gsvd(a, b)
    assert_accurate_factors(a, b, result)
    ranks = [np.count_nonzero(values) for values in (result.c, result.s, result.c + result.s)]
    assert ranks == [min(n_rows, 90 - centred) for n_rows in (*row_counts, sum(row_counts))]


@pytest.mark.parametrize("n_rows_a", [2, 6])
def test_factors_are_accurate_for_small_graded_pairs(n_rows_a):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        rank = min(n_rows_a, 3)
        v = orthonormal(rng, 3) * np.logspace(0, -rng.uniform(1, 3), 3) @ orthonormal(rng, 3)
        a = orthonormal(rng, n_rows_a, rank) * 10 ** -rng.uniform(0, 1, rank) @ v[:rank]
        b = orthonormal(rng, 30, 3) * 10 ** -rng.uniform(0, 3, 3) @ v
        assert_accurate_factors(a, b, mbgpu.gsvd(a, b))
