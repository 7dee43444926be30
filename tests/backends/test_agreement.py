"""Each backend against NumPy, on each code path of a device. Run these first on a GPU."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import eigh, entry_point, qr, svd
from mbgpu.simulate import linked_blocks
from tests.calls import CALLS, ESTIMATORS
from tests.planted import gaussian, in_precision, orthonormality_error, tolerance, with_spectrum


@pytest.fixture
def device_options(backend):
    if backend.name in ("numpy", "strict"):
        pytest.skip("no device to move to")
    return {"backend": backend.name, "device": backend.device}


@pytest.mark.parametrize("name", CALLS)
def test_function_matches_numpy(backend, dtype, name):
    function, arrays = CALLS[name](0)
    actual = backend.run(function, *(x.astype(dtype) for x in arrays))
    expected = function(*arrays)
    assert actual[0].dtype == dtype
    assert_allclose(actual[0], expected[0], atol=tolerance(dtype, 1e-5, 1e-2) * expected[0].max())


@pytest.mark.parametrize("complex_valued", [False, True])
def test_factorizations_reconstruct_ill_conditioned_matrices(backend, dtype, complex_valued, rng):
    x = with_spectrum(rng, 400, 300, np.geomspace(1, tolerance(dtype, 1e-12, 1e-5), 300))
    x = x * np.exp(1j * gaussian(rng, 300)) if complex_valued else x
    x = in_precision(x, dtype)
    limit = 300 * np.finfo(dtype).eps

    @entry_point
    def factorize(x, gram):
        return [*svd(x), *qr(x), *eigh(gram)]

    left, values, right, basis, upper, eigenvalues, vectors = backend.run(
        factorize, x, x.conj().T @ x
    )
    assert max(map(orthonormality_error, (left, right, basis, vectors))) < limit
    assert_allclose((left * values) @ right, x, atol=limit)
    assert_allclose(basis @ upper, x, atol=limit)
    assert_allclose(eigenvalues, values**2, atol=limit)


@pytest.mark.parametrize("order", ["C", "F"])
def test_gsvd_reconstructs_input_on_symmetric_product_path(backend, order, rng):
    a, b = (np.asarray(gaussian(rng, rows, 220), order=order) for rows in (900, 700))
    column_major = [x.mT for x in backend.put([a.T, b.T])]
    result = backend.get(mbgpu.gsvd(*(column_major if order == "F" else backend.put([a, b]))))
    assert_allclose((result.u1 * result.c) @ result.v.T, a, atol=1e-11)
    assert orthonormality_error(result.u2) < 1e-11


@pytest.mark.parametrize("block_count", [2, 3])
def test_hogsvd_above_host_size_limit_matches_numpy(backend, block_count, rng):
    blocks = [gaussian(rng, 300, 140) for _ in range(block_count)]
    result = backend.run(mbgpu.hogsvd, blocks, shared="columns")
    expected = mbgpu.hogsvd(blocks, shared="columns")
    assert_allclose(result.distinctiveness, expected.distinctiveness, atol=1e-12)
    assert_allclose(result.specific[0] @ result.shared.T, blocks[0], atol=1e-11)


@pytest.mark.parametrize("name", ["DiscoSCA", "CompositionalPLS", "BlockPLSDA"])
def test_estimator_with_backend_option_matches_numpy(device_options, name):
    blocks = CALLS["disco"](0)[1]
    assert_allclose(ESTIMATORS[name](blocks, **device_options), ESTIMATORS[name](blocks), atol=1e-8)


@pytest.mark.parametrize("storage", ["native", "scipy", "sparse chunks", "dense chunks"])
def test_sparse_and_streamed_blocks_match_dense(backend, device_options, storage):
    blocks = linked_blocks(1200, [700, 500], [[1, 1, 0], [1, 0, 1]], noise=0.1)
    blocks = [np.where(x > 1.5, x, 0) for x in blocks]
    convert = {"native": backend.put_sparse, "dense chunks": np.asarray}.get(
        storage, scipy.sparse.csr_array
    )
    with mbgpu.memory_budget(4e6 if storage in ("sparse chunks", "dense chunks") else 1e9):
        actual = ESTIMATORS["SCA"](list(map(convert, blocks)), **device_options)
    assert_allclose(actual, ESTIMATORS["SCA"](blocks), atol=1e-8)


def test_float32_gsvd_is_accurate_over_a_million_rows(backend, rng):
    a, b = (1 + gaussian(rng, 10**6, 4).astype(np.float32) for _ in range(2))
    result = backend.run(mbgpu.gsvd, a, b)
    assert orthonormality_error(result.u1.astype(float)) < 3e-5
    assert_allclose((result.u1 * result.c) @ result.v.T, a, atol=3e-5)
