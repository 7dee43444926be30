"""Generators of matrix pairs for the GSVD, and LAPACK's test ratios for its results."""

import numpy as np
import pytest

from tests.planted import gaussian, orthonormal

DTYPES = ["float64", "complex128", "float32", "complex64"]


def skip_on_jax_unless(backend, is_selected):
    if backend.name == "jax" and not is_selected:
        pytest.skip("JAX recompiles for each shape and dtype")


def compute_one_norm(x):
    return np.abs(x).sum(axis=0).max(initial=0)


def compute_lapack_ratios(a, b, result):
    """Return each block's residual and each u's orthonormality error, in LAPACK's units."""
    eps = float(np.finfo(a.dtype).eps)
    test_ratios = []
    v = result.v.astype(complex if np.iscomplexobj(a) else float)
    for block, u, values in ((a, result.u1, result.c), (b, result.u2, result.s)):
        assert u.shape == (len(block), values.size)
        assert u.dtype == block.dtype
        u = u.astype(v.dtype)
        residual = compute_one_norm((u * values) @ v.conj().T - block) / (
            compute_one_norm(block) or 1
        )
        gram_error = compute_one_norm(u.conj().T @ u - np.diag(values > 0))
        test_ratios += [residual / max(block.shape) / eps, gram_error / max(len(block), 1) / eps]
    assert np.all(result.values[1:] <= result.values[:-1])
    return np.array(test_ratios)


def generate_structured_matrix(rng, shape, values, form, dtype):
    """Return a matrix with singular `values`. `form` is "diagonal", "upper", "lower" or "dense"."""
    if form == "diagonal" or 0 in shape:
        return np.eye(shape[0], len(values)) * values @ np.eye(len(values), shape[1])
    if form == "lower":
        return generate_structured_matrix(rng, shape[::-1], values, "upper", dtype).T
    left, right = (orthonormal(rng, size, len(values), "complex" in dtype) for size in shape)
    dense = (left * values) @ right.conj().T
    return np.linalg.qr(dense, mode="complete")[1] if form == "upper" else dense


def generate_lapack_pairs(rng, shape, dtype):
    """Yield 8 pairs. a has norm 10 and geometric singular values; b, 1000 and arithmetic ones."""
    extreme = 0.1 / float(np.finfo(dtype).eps)
    large = extreme**0.5
    kinds = [(form, "upper", 100, 10) for form in ("diagonal", "upper", "lower")]
    conditions = [(100, 10), (large, large), (extreme, extreme), (large, extreme), (extreme, large)]
    kinds += [("dense", "dense", *pair) for pair in conditions]
    shape_a = shape[::2]
    shape_b = shape[1:]
    for form_a, form_b, condition_a, condition_b in kinds:
        values_a = 10 * np.geomspace(1, 1 / condition_a, min(shape_a))
        values_b = 1000 * np.linspace(1, 1 / condition_b, min(shape_b))
        yield (
            generate_structured_matrix(rng, shape_a, values_a, form_a, dtype).astype(dtype),
            generate_structured_matrix(rng, shape_b, values_b, form_b, dtype).astype(dtype),
        )


def generate_difficult_pair(rng, dtype, sizes=(1, 2, 3, 5, 9, 20, 45, 110)):
    """Return a pair with random shapes, angles, common condition number and block scales."""
    n_columns = int(rng.choice(sizes))
    row_counts = [
        max(int(n_columns * rng.choice([0.1, 0.4, 0.7, 1, 1.3, 2, 3, 8, 30])), 1) for _ in "ab"
    ]
    n_digits = -np.log10(np.finfo(dtype).eps)
    is_complex = "complex" in dtype
    small_angles = 10 ** -rng.uniform(0, rng.choice([2, n_digits + 1]), n_columns)
    angles = [
        rng.uniform(0.3, 1.2, n_columns),
        np.where(rng.random(n_columns) < 0.5, small_angles, np.pi / 2 - small_angles),
        np.where(rng.random(n_columns) < 0.2, small_angles, rng.uniform(0.3, 1.2, n_columns)),
        rng.choice([0, 0.3, 0.6, np.pi / 2], n_columns),
        rng.choice([0.05, 0.7], n_columns) + small_angles[0] * rng.random(n_columns) / 10,
        None,
    ][rng.integers(6)]
    log_condition = rng.choice(
        [0, 0.5, 1, 1.5, 2, 3, n_digits / 3, n_digits / 2, n_digits * 0.77, n_digits + 1]
    )
    spectrum = (
        np.logspace(0, -log_condition, n_columns) if rng.random() < 0.7 else np.ones(n_columns)
    )
    spectrum[-1] = 10**-log_condition
    right = orthonormal(rng, n_columns, n_columns, is_complex) * spectrum
    right = (
        right @ orthonormal(rng, n_columns, n_columns, is_complex) if rng.random() < 0.8 else right
    )
    pair = []
    for n_rows, trig_function in zip(row_counts, (np.cos, np.sin), strict=True):
        if angles is None:
            left = gaussian(rng, n_rows, n_columns, complex_valued=is_complex)
        else:
            left = (
                orthonormal(rng, n_rows, min(n_rows, n_columns), is_complex)
                @ np.eye(min(n_rows, n_columns), n_columns)
                * trig_function(angles)
            )
        pair.append((left @ right * 10.0 ** rng.choice([-4, 0, 4])).astype(dtype))
    return pair
