"""Spectra too steep for one Gram matrix or one Lanczos run, and threaded sparse products."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import mbgpu
from tests.planted import assert_same_up_to_sign, orthonormal, orthonormality_error

SPECTRA = {
    "power": lambda j: j**-4.0,
    "geometric": lambda j: 0.2**j,
    "one dominant": lambda j: np.where(j == 1, 1e9, j**-0.5),
    "step": lambda j: np.where(j < 12, 1 / j, 1e-7 / j),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(400, 16), (400, 60), (900, 800)], ids=str)
@pytest.mark.parametrize("complex_valued", [False, True])
def test_low_variance_components_have_svd_accuracy(rng, spectrum, shape, complex_valued):
    values = SPECTRA[spectrum](np.arange(1.0, min(shape[1], 80) + 1))
    left, right = (orthonormal(rng, length, len(values), complex_valued) for length in shape)
    result = mbgpu.sca(np.split((left * values) @ right.T, 2), 14, shared="columns")
    norms = np.linalg.norm(result.shared, axis=0)
    assert_allclose(norms, values[:14], rtol=1e-10, atol=1e-15 * values[0])
    assert orthonormality_error(np.vstack(result.specific)) < 1e-10
    tolerances = 1e-9 + 1e-13 * values[0] / values[:14]
    assert_same_up_to_sign(result.shared / norms / tolerances, right[:, :14] / tolerances, 1)


@pytest.mark.parametrize("shape", [(200, 8), (200, 40), (700, 600)], ids=str)
def test_rounding_errors_are_excluded_from_rank(backend, dtype, rng, shape):
    values = np.geomspace(1, np.finfo(dtype).eps ** 0.6, 6)
    block = (orthonormal(rng, shape[0], 6) * values) @ orthonormal(rng, shape[1], 6).T
    with pytest.warns(mbgpu.RankWarning, match="only 6"):
        result = backend.run(mbgpu.sca, [block.astype(dtype)], 8, shared="columns")
    assert_allclose(np.linalg.norm(result.shared, axis=0), values, atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_sparse_threads_preserve_result_and_blas_settings(shared):
    block = scipy.sparse.random_array((5000, 3000), density=0.05, format="csr", random_state=0)
    block = block @ scipy.sparse.diags_array(np.arange(1.0, 3001) ** -0.3)
    results = []
    for n_threads in (1, 3):
        with threadpool_limits(n_threads):
            initial_settings = threadpool_info()
            results.append(mbgpu.sca([block], 2, shared=shared).shared)
            assert threadpool_info() == initial_settings
    assert_allclose(*results, atol=1e-10)
