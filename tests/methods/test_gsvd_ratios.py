"""LAPACK's test ratios for the GSVD, on its test matrices and on more difficult ones."""

import numpy as np
import pytest

import mbgpu
from tests.gsvd_pairs import (
    DTYPES,
    compute_lapack_ratios,
    generate_difficult_pair,
    generate_lapack_pairs,
    skip_on_jax_unless,
)
from tests.planted import gaussian, orthonormal, with_spectrum

pytestmark = pytest.mark.slow

# Rows of a, rows of b and columns.
SHAPES = [
    (0, 4, 3),
    (5, 0, 10),
    (9, 12, 15),
    (10, 14, 12),
    (20, 10, 8),
    (12, 10, 20),
    (12, 20, 8),
    (40, 15, 20),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_ratios_are_bounded_for_lapack_test_matrices(backend, rng, dtype):
    pairs = [pair for shape in SHAPES for pair in generate_lapack_pairs(rng, shape, dtype)]
    if backend.name == "jax":  # JAX recompiles for each pair, so each dtype takes a few.
        pairs = pairs[5 + 9 * DTYPES.index(dtype) :: 64]
    for a, b in pairs:
        assert compute_lapack_ratios(a, b, backend.run(mbgpu.gsvd, a, b)).max() < 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_ratios_are_bounded_for_random_shapes_conditions_and_angles(backend, rng, dtype):
    skip_on_jax_unless(backend, dtype == "float32")
    for _ in range({"numpy": 80, "torch": 20, "jax": 1}.get(backend.name, 8)):
        a, b = generate_difficult_pair(rng, dtype)
        assert compute_lapack_ratios(a, b, backend.run(mbgpu.gsvd, a, b)).max() < 20


@pytest.mark.parametrize("shape", [(1500, 1400, 501), (150, 100, 140)], ids=str)
def test_ratios_are_bounded_for_sizes_solved_on_device(backend, rng, shape):
    a, b = (gaussian(rng, n_rows, shape[2], complex_valued=shape[2] < 500) for n_rows in shape[:2])
    assert compute_lapack_ratios(a, b, backend.run(mbgpu.gsvd, a, b)).max() < 20


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_counts", [(3000, 400), (300, 240), (150, 149), (40, 900)], ids=str)
def test_ratios_are_bounded_across_reduction_thresholds(rng, row_counts, dtype):
    pair = [gaussian(rng, n_rows, 150, complex_valued="complex" in dtype) for n_rows in row_counts]
    rotation = orthonormal(rng, 150)
    for condition in (1, 10, 40, 300, 1e4, 1e9, 1e12):
        right = np.geomspace(1, 1 / condition, 150)[:, None] * rotation
        a = (pair[0] @ right).astype(dtype)
        b = (1e8 * pair[1] @ right).astype(dtype)
        assert compute_lapack_ratios(a, b, mbgpu.gsvd(a, b)).max() < 20


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("rcond", [None, 0])
def test_exactly_dependent_columns_give_correct_rank(rng, dtype, rcond):
    mostly_zero_rows = gaussian(rng, 300, 40) * (np.arange(300) < 7)[:, None]
    repeated_columns = gaussian(rng, 300, 9)[:, rng.integers(9, size=40)]
    for matrix, rank in (
        (mostly_zero_rows, 7),
        (repeated_columns, 9),
        (mostly_zero_rows.T, 7),
        (repeated_columns.T, 9),
    ):
        a = matrix.astype(dtype)
        b = np.eye(40, a.shape[1], dtype=dtype)
        result = mbgpu.gsvd(a, b, rcond=rcond)
        assert compute_lapack_ratios(a, b, result).max() < 20
        assert rcond == 0 or np.count_nonzero(result.c) == rank


def test_ratios_are_bounded_at_gram_condition_limit(rng):
    for _ in range(400):
        n_columns = rng.choice([2, 3, 6, 15])
        n_rows = int(10 ** rng.uniform(1.6, 3.5))
        condition = (n_rows / n_columns) ** 0.5 * 10 ** rng.uniform(0, 1.5)
        right = np.geomspace(1, 1 / condition, n_columns)[:, None] * orthonormal(rng, n_columns)
        a, b = (gaussian(rng, multiple * n_rows, n_columns) @ right for multiple in (1, 2))
        assert compute_lapack_ratios(a, b, mbgpu.gsvd(a, b)).max() < 20


def test_ratios_are_bounded_for_small_sines_in_ill_conditioned_stack(rng):
    """Each amplifies the Gram matrix's errors within the limit, but their product exceeds it."""
    for _ in range(150):
        right = with_spectrum(rng, 7, 7, [1] * 6 + [rng.uniform(0.04, 0.1)])
        angles = np.append(0.7, np.full(6, rng.uniform(0.04, 0.055)))
        a, b = (
            orthonormal(rng, 210, 7) * values @ right for values in (np.cos(angles), np.sin(angles))
        )
        assert compute_lapack_ratios(a, b, mbgpu.gsvd(a, b)).max() < 5


def create_smoothing_problem(kind, size):
    points = (np.arange(size) + 0.5) / size
    distances = points[:, None] - points
    operator = {
        "blur": np.exp(-0.5 * (distances / 0.05) ** 2),
        "wave": np.exp(20j * distances - 0.5 * (distances / 0.05) ** 2),
        "gravity": (0.0625 + distances**2) ** -1.5,
        "green": np.minimum(points[:, None], points) * (np.maximum(points[:, None], points) - 1),
        "bins": np.kron(np.eye(10), np.ones((size // 10,) * 2)),
    }[kind]
    return operator, np.diff(np.eye(size, dtype=operator.dtype), 2, axis=0)


@pytest.mark.parametrize("kind", ["blur", "wave", "gravity", "green", "bins"])
def test_smoothing_operator_rank_matches_svd(backend, kind):
    skip_on_jax_unless(backend, is_selected=False)
    a, b = create_smoothing_problem(kind, 250)
    values = np.linalg.svdvals(a) / np.linalg.norm(a) / np.finfo(float).eps
    for pair, field in (((a, b), "c"), ((b, a), "s")):
        result = backend.run(mbgpu.gsvd, *pair)
        assert compute_lapack_ratios(*pair, result).max() < 20
        assert sum(values > 34) <= np.count_nonzero(getattr(result, field)) <= sum(values > 30)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_ratios_are_bounded_for_clustered_values_in_wide_block(rng, dtype):
    for _ in range(40):
        n_columns = int(rng.integers(5, 90))
        is_complex = "complex" in dtype
        rank = int(rng.integers(2, 0.6 * n_columns + 1))
        cosines = np.pad(rng.choice(rng.uniform(0.7, 0.99, 2), rank), (0, n_columns - rank))
        right = np.geomspace(1, 1e-3, n_columns)[:, None] * orthonormal(rng, n_columns)
        a = orthonormal(rng, rank, rank, is_complex) * cosines[:rank] @ right[:rank]
        b = orthonormal(rng, n_columns, n_columns, is_complex) * np.sqrt(1 - cosines**2) @ right
        assert compute_lapack_ratios(a, b, mbgpu.gsvd(a, b)).max() < 20
