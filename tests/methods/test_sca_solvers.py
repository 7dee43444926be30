"""The HO-GSVD's and SCA-IND's solvers on every backend, in batches and compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import entry_point, jit_compile
from mbgpu._solvers import hogsvd, sca_ind
from mbgpu._solvers.sca_ind import QuadraticModel, apply_als_step
from tests.calls import CALLS
from tests.planted import gaussian, orthonormal
from tests.properties.draws import compute_max_angle_sine


def generate_planted_factors(rng, strengths):
    """Return the factors and the shared sides of two problems."""
    shared = np.stack([gaussian(rng, 3, 3) for _ in range(2)])
    specific = np.stack([orthonormal(rng, 3, 3) * row for row in strengths])
    return specific @ shared.mT[:, None], shared


@jit_compile
def _solve_hogsvd_shared(factors, proportions):
    return hogsvd.solve_hogsvd(factors.mT @ factors, proportions, tol=1e-9).shared


def test_hogsvd_solver_recovers_batch_with_tied_components(backend, rng):
    factors, shared = generate_planted_factors(rng, [[1, 0, 1], [0, 1, 2], [0, 0, 3]])
    actual = backend.run(entry_point(_solve_hogsvd_shared), factors, np.full((2, 3), 1 / 3))
    assert max(map(compute_max_angle_sine, actual, shared)) < 1e-10


@pytest.mark.parametrize("size_limit", [2, 3], ids=["conjugate gradients", "direct"])
def test_solve_sca_ind_recovers_batch(backend, rng, monkeypatch, size_limit):
    monkeypatch.setattr(sca_ind, "_MAX_DIRECT_SOLVE_COMPONENTS", size_limit)
    factors, shared = generate_planted_factors(rng, rng.uniform(0.2, 1, (size_limit + 1, 3)))
    start = shared + 0.1 * rng.normal(size=shared.shape), np.ones(factors.shape[:-1])
    solve = entry_point(lambda *arrays: sca_ind.solve_sca_ind(*arrays, 50)[0].shared)
    assert max(map(compute_max_angle_sine, backend.run(solve, factors, *start), shared)) < 1e-8


def test_generator_hessian_matches_hessian_products(rng):
    factors = rng.normal(size=(4, 3, 3))
    quadratic = QuadraticModel(
        factors, apply_als_step(factors, gaussian(rng, 3, 3), np.ones((4, 3)))
    )
    products = quadratic.apply_hessian(np.eye(9).reshape(9, 1, 3, 3)).sum(axis=1).reshape(9, 9)
    off_diagonal = np.ix_(*[np.flatnonzero(1 - np.eye(3))] * 2)
    assert_allclose(
        quadratic.compute_generator_hessian()[off_diagonal], products[off_diagonal], atol=1e-12
    )


def test_sca_ind_stays_within_operation_and_read_limits(simulated):
    function, arrays = CALLS["sca_ind"](0)
    tensors = [mbgpu.asarray(x, "torch") for x in arrays]
    with simulated:
        function(*tensors)
    assert simulated.operations <= 1131
    assert len(simulated.reads) <= 83
