"""PLS under tracing and differentiation, and its counts of compilations and device operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import get_namespace
from mbgpu.simulate import linked_compositions
from tests.calls import CALLS
from tests.transforms import check_gradients, check_tracing, compilations

pytestmark = pytest.mark.slow


def make_flattened_pls(*options, n_components=None):
    """Return `compositional_pls` as a function whose result is one vector of all fields."""

    def fit_and_flatten(x, y):
        result = mbgpu.compositional_pls(x, y, *options)
        xp = get_namespace(result.r2x)
        *component_arrays, x_means, y_means = result
        fields = [*(array[..., :n_components] for array in component_arrays), x_means, y_means]
        return xp.concat([xp.reshape(array, (-1,)) for array in fields])

    return fit_and_flatten


def test_pls_supports_jit_and_vmap():
    check_tracing(make_flattened_pls(3, "both", "x"), *linked_compositions(12, [15, 5], 2))


def test_pls_gradients_match_finite_differences():
    check_gradients(make_flattened_pls(3), *linked_compositions(20, [5, 7], 2))


@pytest.mark.filterwarnings("ignore::mbgpu.RankWarning")
def test_gradients_are_correct_with_deficient_rank_and_constant_features(rng):
    def fit_zero_padded(x, y):
        xp = get_namespace(x)
        return make_flattened_pls(4, "x", "none", n_components=2)(xp.concat([x, 0 * x], axis=1), y)

    check_gradients(fit_zero_padded, rng.normal(size=(8, 2)), rng.normal(size=(8, 12)))


def test_forward_mode_is_correct_with_constant_features(rng):
    jax = pytest.importorskip("jax")
    x, y, tangent = rng.normal(size=(3, 20, 6))
    x[:, 3:] = y[:, 3:] = 0

    def compute_covariance(x):
        return mbgpu.compositional_pls(x, y, 1, "x", "none").covariances

    with jax.enable_x64(True):
        derivative = jax.jit(lambda x: jax.jvp(compute_covariance, (x,), (tangent,))[1])(x)
    assert_allclose(
        derivative,
        (compute_covariance(x + 1e-6 * tangent) - compute_covariance(x - 1e-6 * tangent)) / 2e-6,
        1e-6,
    )


def test_traced_components_beyond_rank_are_zero(rng):
    jax = pytest.importorskip("jax")
    jitted_pls = jax.jit(lambda x, y: mbgpu.compositional_pls(x, y, 6, "x"))
    x, y = np.exp(rng.normal(size=(2, 20, 5))).astype("float32")
    x = x[:, [0, 1, 2, 2, 2]]
    actual = jitted_pls(x, y)
    expected = mbgpu.compositional_pls(x, y, 2, "x")
    for array, expected_array in zip(actual[:-2], expected, strict=False):
        assert_allclose(array[..., :2], expected_array, atol=1e-4)
        assert array.shape[-1] == 6
        assert not array[..., 2:].any()
    assert not any(array.any() for array in jitted_pls(x, y[:, :1] * y[:1])[:-2])
    x[3, 1] = 0
    assert np.isnan(jitted_pls(x, y).covariances[0])


def test_jax_compiles_few_programs_and_only_once():
    function, arrays = CALLS["pls"](0)
    pytest.importorskip("jax").clear_caches()
    for max_programs in (12, 0):
        jax_arrays = [mbgpu.asarray(x, "jax") for x in arrays]
        with compilations() as programs:
            function(*jax_arrays)
        assert len(programs) <= max_programs


@pytest.mark.parametrize("shape", [(300, 40, 30), (100, 400, 300)], ids=str)
def test_ten_components_take_few_operations_and_reads(shape, simulated):
    x, y = (mbgpu.asarray(x, "torch") for x in linked_compositions(shape[0], shape[1:], 10))
    with simulated:
        mbgpu.compositional_pls(x, y, 10)
    assert simulated.operations - simulated.in_loops["operations"] <= 1770
    assert len(simulated.reads) - simulated.in_loops["reads"] <= 19
