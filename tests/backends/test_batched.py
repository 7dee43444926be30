"""The factorizations of batches: the portable ones, and whichever each backend selects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from mbgpu._backends import batched, entry_point, get_backend
from tests.backend import Backend
from tests.calls import CALLS
from tests.planted import gaussian, in_precision, orthonormal

SHAPES = [(1, 1), (2, 2), (7, 1), (9, 5), (4, 11), (16, 16)]


def generate_matrices(rng, shape, dtype, complex_valued):
    """Gaussian, graded, tied, rank-deficient, diagonal and zero matrices, at extreme scales too."""
    size = min(shape)
    spectra = [np.geomspace(1, condition, size) for condition in (1, 1e-3, 1e-10, 1e-30)]
    spectra += [rng.choice([0, 0.5, 1], size), np.eye(1, size)[0]]
    matrices = [np.zeros(shape), np.eye(*shape), np.ones(shape), np.triu(np.ones(shape), 1)]
    for spectrum in spectra * 4:
        left, right = (orthonormal(rng, length, size, complex_valued) for length in shape)
        matrices.append((left * spectrum) @ right.T)
        matrices.append(gaussian(rng, *shape, complex_valued=complex_valued) * spectrum[-1] ** 0.5)
        matrices.append(gaussian(rng, *shape) * np.geomspace(1e-25, 1, shape[1]))
    extreme_scale = float(np.finfo(dtype).max) ** 0.75
    matrices += [matrices[4] * extreme_scale, matrices[4] / extreme_scale]
    return in_precision(np.stack(matrices), dtype)


def assert_factors(matrices, product, unitary_factors):
    """The residual and the loss of orthonormality are within a small multiple of eps."""
    limit = 6 * max(matrices.shape[-2:]) ** 0.5 * np.finfo(matrices.dtype).eps
    max_magnitudes = np.abs(matrices).max(axis=(-2, -1), keepdims=True)
    assert np.all(np.abs(product - matrices) <= 2 * limit * max_magnitudes)
    for factor in unitary_factors:
        assert np.abs(factor.conj().mT @ factor - np.eye(factor.shape[-1])).max() < limit


def run_portable(backend, factorize, matrices, **options):
    @entry_point
    def run(x):
        return list(get_backend(x).jit_compile(factorize)(x, backend=get_backend(x), **options))

    return backend.run(run, matrices)


@pytest.fixture(params=SHAPES, ids=str)
def shape(request, backend):
    if backend.name != "numpy" and request.param != (9, 5):
        pytest.skip("the other backends take one shape, since JAX compiles for each")
    return request.param


@pytest.mark.parametrize("complex_valued", [False, True])
def test_householder_qr_reconstructs_input(backend, rng, shape, dtype, complex_valued):
    matrices = generate_matrices(rng, shape, dtype, complex_valued)
    basis, upper = run_portable(backend, batched.compute_householder_qr, matrices, full=False)
    assert basis.shape[1:] == (shape[0], min(shape))
    assert_array_equal(upper, np.triu(upper))
    assert_factors(matrices, basis @ upper, [basis])


@pytest.mark.parametrize(("complex_valued", "full"), [(False, False), (True, True)])
def test_jacobi_svd_matches_lapack(backend, rng, shape, dtype, complex_valued, full):
    matrices = generate_matrices(rng, shape, dtype, complex_valued)
    factors = run_portable(backend, batched.compute_jacobi_svd, matrices, full=full)
    expected = np.linalg.svd(matrices, full_matrices=full)
    assert [(x.shape, x.dtype) for x in factors] == [(x.shape, x.dtype) for x in expected]
    left, values, right = factors
    size = min(shape)
    assert_factors(matrices, left[..., :size] * values[:, None] @ right[:, :size], [left, right.mT])
    assert np.all(np.diff(values) <= 0)
    assert np.all(np.abs(values - expected.S) <= 16 * np.finfo(dtype).eps * expected.S[:, :1])


@pytest.mark.parametrize("complex_valued", [False, True])
def test_jacobi_eigh_matches_lapack(backend, rng, shape, dtype, complex_valued):
    halves = generate_matrices(rng, (shape[0], shape[0]), dtype, complex_valued)
    matrices = halves + halves.conj().mT
    values, vectors = run_portable(backend, batched.compute_jacobi_eigh, np.tril(matrices))
    assert_factors(matrices, vectors * values[:, None] @ vectors.conj().mT, [vectors])
    assert np.all(np.diff(values) >= 0)


def test_jacobi_svd_gives_nan_only_for_failed_matrices(rng, monkeypatch):
    matrices = np.stack([np.eye(6), gaussian(rng, 6, 6), np.full((6, 6), np.nan)])
    monkeypatch.setattr(batched, "_MAX_JACOBI_SWEEPS", 1)
    with np.errstate(all="ignore"):
        values = batched.compute_jacobi_svd(matrices, full=False, backend=get_backend(matrices))[1]
    assert_allclose(values, [[1] * 6, [np.nan] * 6, [np.nan] * 6])


@pytest.mark.parametrize(("batch_size", "size"), [(3, 6), (300, 6), (300, 34), (2, 140)])
def test_selected_factorizations_reconstruct_a_batch(backend, rng, batch_size, size):
    halves = gaussian(rng, batch_size, size, size)
    matrices = halves + halves.mT

    @entry_point
    def factorize(x):
        adapter = get_backend(x)
        return [*adapter.svd(x, False), *adapter.qr(x), *adapter.eigh(x), adapter.eigvalsh(x)]

    left, values, right, basis, upper, spectra, vectors, eigenvalues = backend.run(
        factorize, matrices
    )
    assert_allclose(left * values[:, None] @ right, matrices, atol=1e-12)
    assert_allclose(basis @ upper, matrices, atol=1e-12)
    assert_allclose(vectors * spectra[:, None] @ vectors.mT, matrices, atol=1e-12)
    assert_allclose(eigenvalues, np.linalg.eigvalsh(matrices), atol=1e-12)


@pytest.mark.parametrize("size", [1, 6, 70])
def test_batched_cholesky_gives_nan_only_for_indefinite_matrices(backend, rng, dtype, size):
    halves = gaussian(rng, 6, size, 2 * size)
    matrices = (halves @ halves.mT).astype(dtype)
    matrices[1, 0, 0] = -1
    matrices[3, -1, -1] *= -1e-3
    matrices[4] = 0
    lower = backend.run(entry_point(lambda x: get_backend(x).cholesky(x)), matrices)
    assert_array_equal(np.flatnonzero(np.isnan(lower[:, -1, -1])), [1, 3, 4])
    expected = np.linalg.cholesky(matrices[[0, 2, 5]])
    assert_allclose(lower[[0, 2, 5]], expected, atol=1e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_large_batch_on_gpu_path_matches_cpu_gradients(name, rng, monkeypatch):
    framework = pytest.importorskip(name)
    a, b = (mbgpu.asarray(gaussian(rng, 70, row_count, 3), name) for row_count in (5, 4))

    def compute_loss(a):
        result = mbgpu.gsvd(a, b)
        return (result.x() * result.c[:, None]).sum() + result.u2.sum()

    def compute_gradient():
        if name == "torch":
            tracked = a.clone().requires_grad_()
            return framework.autograd.grad(compute_loss(tracked), tracked)[0]
        framework.clear_caches()
        with framework.enable_x64(True):
            return framework.grad(compute_loss)(a)

    expected = compute_gradient()
    monkeypatch.setattr(type(get_backend(a)), "is_on_cpu", lambda *_: False)
    assert_allclose(mbgpu.to_numpy(compute_gradient()), mbgpu.to_numpy(expected), atol=1e-8)
    if name == "jax":
        framework.clear_caches()


@pytest.mark.parametrize("name", ["jadoc", "ajd", "rotate_to_target"])
def test_large_batch_on_simulated_device_matches_numpy(name, simulated):
    problems = [CALLS[name](seed)[1] for seed in range(130)]
    arrays = [np.stack(parts) for parts in zip(*problems, strict=True)]
    function = getattr(mbgpu, name)
    result = Backend("torch:cpu").run(function, *arrays)
    assert_allclose(result[0], function(*arrays)[0], atol=1e-3)  # The stopping rules allow this.
