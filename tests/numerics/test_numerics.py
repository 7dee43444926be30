import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import entry_point, get_backend
from mbgpu._linalg.expm import create_geodesic
from mbgpu._linalg.spectral import (
    compute_column_signs,
    compute_leading_eigenvectors,
    estimate_spectral_norm,
)
from mbgpu._linalg.triangular import invert_lower
from mbgpu._solvers.optimize import search_golden_section
from tests.planted import gaussian, in_precision, orthonormal, tolerance, with_spectrum


@pytest.mark.parametrize("norm", [0, 1e-6, 0.8, 7.8, 200])
def test_expm_matches_scipy(backend, dtype, rng, norm):
    generator = gaussian(rng, 9, 9, complex_valued=True)
    generator -= generator.conj().T
    generator /= np.linalg.norm(generator, 2)
    exponential = entry_point(
        lambda x, generator_norm: create_geodesic(x, generator_norm)(
            1.0, float(np.finfo(dtype).eps)
        )
    )
    result = backend.run(exponential, in_precision(norm * generator, dtype), np.array(norm, dtype))
    assert_allclose(result, scipy.linalg.expm(norm * generator), atol=tolerance(dtype, 1e-12))


def test_golden_section_brackets_the_minimum(backend):
    search = entry_point(
        lambda prototype: list(search_golden_section(lambda x: (x - 0.3) ** 2, prototype, 20))
    )
    lower, upper = backend.run(search, np.zeros(1))
    assert lower < 0.3 < upper < lower + 1e-4


def test_invert_lower_returns_inverse(backend, rng):
    lower = np.tril(gaussian(rng, 170, 170, complex_valued=True)) + 20 * np.eye(170)
    assert_allclose(backend.run(entry_point(invert_lower), lower) @ lower, np.eye(170), atol=1e-13)


@pytest.mark.parametrize("second_value", [0, 0.5, 0.999, 1])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_leading_eigenvector_is_accurate_for_any_eigengap(
    backend, rng, second_value, on_cpu, monkeypatch
):
    monkeypatch.setattr(get_backend(backend.example), "is_on_cpu", lambda x: on_cpu)
    matrix = with_spectrum(rng, 200, 150, np.append(1, second_value * np.linspace(1, 0.5, 149)))
    vector = backend.run(entry_point(compute_leading_eigenvectors), (matrix.T @ matrix)[None])[0]
    assert_allclose(matrix.T @ (matrix @ vector), vector, atol=1e-12)
    assert_allclose(np.linalg.norm(vector), 1)


def test_spectral_norm_is_a_close_lower_bound(rng):
    matrices = gaussian(rng, 5, 100, 100)
    initial_vector = gaussian(rng, 100)
    ratios = np.array(
        [
            estimate_spectral_norm(matrix, initial_vector) / np.linalg.norm(matrix, 2)
            for matrix in matrices
        ]
    )
    assert np.all((ratios > 0.85) & (ratios <= 1))


def test_column_signs_ignore_rounding_errors():
    columns = np.array([[-1, -1 - 1e-15, 0], [1 + 1e-15, 1, 0]])
    assert compute_column_signs(columns).tolist() == [-1, -1, 1]


def test_clr_and_inverse_match_definitions(backend, dtype, rng):
    parts = rng.uniform(0.1, 9, (6, 4)).astype(dtype)
    log_ratios = backend.run(mbgpu.clr, parts)
    means = scipy.stats.gmean(parts, axis=1, keepdims=True)
    assert_allclose(log_ratios, np.log(parts / means), atol=tolerance(dtype))
    closed = backend.run(mbgpu.clr_inverse, log_ratios + 1000)
    assert_allclose(closed, parts / parts.sum(axis=1, keepdims=True), atol=tolerance(dtype))
    with pytest.raises(ValueError, match="zero at row 0, column 1"):
        backend.run(mbgpu.clr, np.array([1.0, 0.0]))


@pytest.mark.parametrize("eigengap", [0.5, 1e-2, 1e-5])
def test_leading_eigenvector_of_large_matrix_is_accurate(rng, eigengap):
    basis = orthonormal(rng, 700)
    operator = (basis * [1, *np.linspace(1 - eigengap, 0, 699)]) @ basis.T
    vector = compute_leading_eigenvectors(operator[None])[0]
    assert_allclose(vector * np.sign(vector @ basis[:, 0]), basis[:, 0], atol=1e-12 / eigengap)
