import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._solvers.rotation import generate_initial_rotations, solve_rotation
from mbgpu._solvers.rotation_steps import (
    RotationProblem,
    apply_jacobi_sweep,
    apply_majorization_step,
    apply_newton_step,
)
from tests.planted import gaussian, orthonormal, orthonormality_error, tolerance
from tests.transforms import check_tracing


def compute_majorization_loss(matrix, weights, target, rotation, n_steps=3000):
    """Return the loss after Kiers' iteration on the full matrix."""
    bound = np.linalg.norm(matrix, 2) ** 2
    for _ in range(n_steps):
        gradient = matrix.T @ (weights * (matrix @ rotation - target))
        left, _, right = np.linalg.svd(bound * rotation - gradient)
        rotation = left @ right
    return np.sum((weights * (matrix @ rotation - target)) ** 2)


@pytest.mark.parametrize("zero_target", [True, False])
def test_rotate_to_target_recovers_planted_target(backend, dtype, rng, zero_target):
    weights = rng.uniform(size=(30, 4)) < 0.4
    planted = gaussian(rng, 30, 4) * (~weights if zero_target else 1)
    matrix = (planted @ orthonormal(rng, 4)).astype(dtype)
    target = None if zero_target else np.where(weights, planted, np.nan).astype(dtype)
    result = backend.run(mbgpu.rotate_to_target, matrix, weights, target)
    assert result.rotation.dtype == dtype
    assert result.convergence.converged
    assert result.loss < tolerance(dtype, 1e-16, 1e-9)
    assert_allclose(np.abs(matrix @ result.rotation), np.abs(planted), atol=tolerance(dtype, 1e-8))


@pytest.mark.parametrize("seed", range(12))
def test_rotate_to_target_loss_is_at_most_that_of_majorization(seed):
    rng = np.random.default_rng(seed)
    n_columns = 1 + seed % 6
    matrix = gaussian(rng, 25, n_columns)
    weights = rng.uniform(size=(25, n_columns)) < 0.5
    target = gaussian(rng, 25, n_columns) * (seed >= 6)
    result = mbgpu.rotate_to_target(matrix, weights, target if seed >= 6 else None)
    assert orthonormality_error(result.rotation) < 1e-12
    assert_allclose(result.loss, np.sum((weights * (matrix @ result.rotation - target)) ** 2))
    best_loss = min(
        compute_majorization_loss(matrix, weights, target, start, 500)
        for start in generate_initial_rotations(n_columns, 3, 5)
    )
    assert result.loss <= best_loss + 1e-9


def test_fully_specified_target_gives_procrustes_solution(rng):
    matrix = gaussian(rng, 20, 5) * np.geomspace(1, 100, 5)
    target = gaussian(rng, 20, 5)
    left, _, right = np.linalg.svd(matrix.T @ target)
    result = mbgpu.rotate_to_target(matrix, np.ones((20, 5)), target)
    assert_allclose(result.rotation, left @ right, atol=1e-7)


@pytest.mark.parametrize("n_columns", [1, 4, 5, 19])
@pytest.mark.parametrize("use_block_grams", [True, False])
@pytest.mark.parametrize("has_linear_term", [True, False])
def test_rotation_steps_do_not_increase_loss(rng, n_columns, use_block_grams, has_linear_term):
    factors = gaussian(rng, 3 if use_block_grams else n_columns, 30, n_columns)
    grams = factors.mT @ factors
    masks = 1.0 * (rng.uniform(size=(n_columns, 3)) < 0.5)
    bound = np.linalg.norm(grams.sum(axis=0), 2)
    linear_term = 10 * gaussian(rng, n_columns, n_columns)
    problem = RotationProblem(grams, bound)
    if use_block_grams:
        problem = RotationProblem.from_block_grams(grams, masks, np.zeros((n_columns, n_columns)))
    problem = problem._replace(linear_term=linear_term if has_linear_term else None)
    rotations = generate_initial_rotations(n_columns, 2)[1:]
    losses = [problem.compute_losses(rotations)]
    for step in [apply_majorization_step, lambda *x: apply_jacobi_sweep(*x)[0], apply_newton_step][
        : 1 + n_columns
    ] * 3:
        rotations = step(problem, rotations)
        losses.append(problem.compute_losses(rotations))
    assert np.all(np.diff(losses, axis=0) < 1e-10)
    assert orthonormality_error(rotations[0]) < 1e-13


def test_rotate_to_target_reaches_stationary_point_with_many_columns(rng):
    matrix = gaussian(rng, 200, 24)
    weights = rng.uniform(size=(200, 24)) < 0.4
    result = mbgpu.rotate_to_target(matrix, weights, n_starts=2)
    rotated = matrix @ result.rotation
    gradient = rotated.T @ (weights * rotated)
    assert_allclose(gradient, gradient.T, atol=1e-7)


def test_rotate_to_target_warns_at_max_iter(rng):
    matrix = gaussian(rng, 25, 6)
    weights = rng.uniform(size=(25, 6)) < 0.5
    with pytest.warns(mbgpu.ConvergenceWarning):
        assert not mbgpu.rotate_to_target(matrix, weights, max_iter=1).convergence.converged


@pytest.mark.parametrize("seed", range(4))
def test_rotate_to_target_converges_with_unequal_column_scales(seed):
    rng = np.random.default_rng(seed)
    matrix = gaussian(rng, 50, 5) * np.geomspace(1, 1e-3, 5)
    planted = orthonormal(rng, 5)
    result = mbgpu.rotate_to_target(matrix, rng.uniform(size=(50, 5)) < 0.6, matrix @ planted)
    assert_allclose(result.rotation, planted, atol=1e-7)


def generate_uneven_batch(rng, n_columns):
    """Return (2, 3) problems, including an ill-conditioned, a tiny and an all-zero one."""
    matrices, targets = rng.normal(size=(2, 2, 3, 30, n_columns))
    matrices[0, 1] *= np.geomspace(1, 1e-4, n_columns)
    matrices[1, 0] = 1e-12 * matrices[1, 0]
    targets[1, 0] = 1e-12 * targets[1, 0]
    matrices[1, 2] = 0
    return matrices, 1.0 * (rng.uniform(size=(3, 30, n_columns)) < 0.5), targets


@pytest.mark.parametrize("n_arguments", [2, 3])
def test_batch_matches_separate_calls(backend, dtype, rng, n_arguments):
    arrays = [x.astype(dtype) for x in generate_uneven_batch(rng, 4)[:n_arguments]]
    result = backend.run(mbgpu.rotate_to_target, *arrays)
    assert result.rotation.dtype == result.loss.dtype == dtype
    assert result.convergence.converged.all()
    for index in np.ndindex(2, 3):
        expected = mbgpu.rotate_to_target(*(x[index] for x in np.broadcast_arrays(*arrays)))
        assert_allclose(result.rotation[index], expected.rotation, atol=tolerance(dtype, 1e-7))
        assert_allclose(result.loss[index], expected.loss, rtol=tolerance(dtype, 1e-9))


def test_invalid_batch_error_names_shapes_or_entry(rng):
    matrices, weights, _ = generate_uneven_batch(rng, 3)
    with pytest.raises(ValueError, match="do not broadcast"):
        mbgpu.rotate_to_target(matrices, weights[:2])
    matrices[1, 2, 5, 0] = np.inf
    with pytest.raises(ValueError, match=r"matrix\[1, 2\] has inf at row 5, column 0"):
        mbgpu.rotate_to_target(matrices, weights)


@pytest.mark.parametrize("n_columns", [3, 17])
def test_solve_rotation_runs_on_array_api_strict(rng, n_columns):
    xp = pytest.importorskip("array_api_strict")
    factors = gaussian(rng, n_columns, 30, n_columns) * np.geomspace(1, 1e-3, n_columns)
    grams = factors.mT @ factors
    arrays = (
        grams,
        np.linalg.norm(grams.sum(axis=0), 2),
        gaussian(rng, n_columns, n_columns),
        generate_initial_rotations(n_columns, 2),
    )
    expected, actual = (
        solve_rotation(RotationProblem(*inputs[:3]), inputs[3], tol=None, max_iter=1)[0]
        for inputs in (arrays, list(map(xp.asarray, arrays)))
    )
    assert_allclose(np.from_dlpack(actual), expected, atol=1e-6)


@pytest.mark.slow
def test_rotate_to_target_supports_jit_and_vmap(rng):
    matrix = gaussian(rng, 30, 3) * [1, 0.1, 3e-3]
    weights = rng.uniform(size=(30, 3)) < 0.5
    check_tracing(lambda x: mbgpu.rotate_to_target(x, weights).rotation, matrix, atol=1e-8)
