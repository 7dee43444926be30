"""JAX's CPU arrays, which NumPy computes on unless MBGPU_XLA_ON_CPU is set, as it is elsewhere."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from tests.backend import Backend
from tests.calls import CALLS, ESTIMATORS
from tests.transforms import compilations

jax = pytest.importorskip("jax")


@pytest.fixture
def jax_backend(monkeypatch):
    monkeypatch.delenv("MBGPU_XLA_ON_CPU", raising=False)
    return Backend("jax:cpu")


@pytest.fixture
def matrix_pair(rng):
    return [rng.standard_normal((rows, 6)) for rows in (31, 23)]


@pytest.mark.parametrize("name", CALLS)
def test_function_matches_numpy_without_compiling(jax_backend, name):
    function, arrays = CALLS[name](0)
    with compilations() as programs:
        actual = jax_backend.run(function, *arrays)
    assert not programs
    for actual_leaf, expected_leaf in zip(
        *map(jax.tree.leaves, (actual, function(*arrays))), strict=True
    ):
        assert_array_equal(actual_leaf, expected_leaf, strict=True)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_estimator_matches_numpy_without_compiling(jax_backend, rng, name, convert):
    blocks = [convert(rng.uniform(1, 2, (30, n_columns))) for n_columns in (7, 5)]
    with compilations() as programs:
        actual = ESTIMATORS[name](blocks, backend="jax")
    assert not programs
    assert_array_equal(actual, ESTIMATORS[name](blocks))


def test_estimator_returns_jax_arrays_for_jax_input(jax_backend, matrix_pair):
    blocks = [x.T for x in matrix_pair]
    with compilations() as programs:
        actual = jax_backend.run(mbgpu.SCA(2).fit_transform, blocks)
    assert not programs
    assert_allclose(actual, mbgpu.SCA(2).fit_transform(blocks), atol=1e-13)


def test_results_stay_on_their_device_and_reports_on_the_host(jax_backend, matrix_pair):
    device = list(mbgpu._backends.get_backend(jax_backend.example).list_devices())[-1]
    matrices = mbgpu.asarray(np.stack([[x.T @ x for x in matrix_pair]] * 2), "jax", device)
    result = mbgpu.jadoc(matrices, weights=np.ones(2))
    assert (result.basis.device, result.basis.dtype) == (matrices.device, np.float64)
    assert isinstance(result.convergence.n_iter, np.ndarray)


def test_mixed_backends_raise(jax_backend, matrix_pair):
    with pytest.raises(TypeError, match="Move both to one device"):
        mbgpu.gsvd(jax_backend.put(matrix_pair[0]), matrix_pair[1])


def test_traced_and_bfloat16_arrays_are_computed_by_jax(jax_backend):
    x = jax.numpy.array([[1.0, 2.0, 4.0]])
    for actual in (
        jax.jit(mbgpu.clr)(x),
        jax.jit(lambda: mbgpu.clr(x))(),
        mbgpu.clr(x.astype("bfloat16")),
    ):
        assert_allclose(jax_backend.get(actual), np.log([[0.5, 1, 2]]), atol=1e-6)
