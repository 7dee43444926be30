"""Multi-start search for the orthogonal rotation to a partially specified target.

It serves `rotate_to_target` and DISCO. Majorization and Jacobi sweeps solve all starts
approximately; Newton steps and further sweeps then refine the best one.
"""

from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import get_eps, get_real_diagonal
from mbgpu._backends.loop import Step, run_cond, run_solver, run_while_loop, select_by_mask
from mbgpu._solvers.rotation_steps import (
    RotationProblem,
    apply_jacobi_sweep,
    apply_majorization_step,
    apply_newton_step,
)
from mbgpu._types import Array, Callback, Convergence, StaticString

MAX_ROTATION_COLUMNS = 100
_N_MAJORIZATION_STEPS = 10
_MAX_SCREENING_SWEEPS = 50
_SCREENING_TOL = 1e-4  # In radians
_MAX_REFINED_STARTS = 8
_STALL_CHECK_INTERVAL = 25  # In sweeps
_CONTINUATION_FACTOR = 100  # Growth of the eigenvalue limit from one stage to the next


class RotationState(NamedTuple):
    rotations: Array  # (..., starts, r, r)
    checkpoint_losses: Array  # (..., starts): the losses at the last stall check
    sweeps_since_check: Array  # (...)
    loss: Array  # (...): the last sweep's largest angle, which is less affected by rounding
    done: Array  # (...)


class _StepArguments(NamedTuple):
    problem: RotationProblem
    tol: float


def generate_initial_rotations(n_columns: int, n_starts: int, seed: int = 0) -> Array:
    """Return the identity and `n_starts - 1` random orthogonal matrices, on the host."""
    gaussian = np.random.default_rng(seed).standard_normal((n_starts - 1, n_columns, n_columns))
    basis, upper = np.linalg.qr(gaussian)
    random_rotations = basis * np.sign(get_real_diagonal(upper))[:, None, :]
    return np.concatenate([np.eye(n_columns)[None], random_rotations])


def init(problem: RotationProblem, rotations: Array, done: Array) -> RotationState:
    xp = get_namespace(rotations)
    checkpoint_losses = xp.full_like(rotations[..., 0, 0], xp.inf)
    max_angle = xp.full_like(problem.eigenvalue_bound, xp.pi)
    return RotationState(rotations, checkpoint_losses, xp.zeros_like(max_angle), max_angle, done)


def _step_jacobi(arguments: _StepArguments, state: RotationState) -> RotationState:
    """Apply one Jacobi sweep. A problem is done if no angle exceeds `tol` radians.

    If the minimum is not unique, rounding errors can keep the angles large. A problem is therefore
    also done if its loss has not decreased in `_STALL_CHECK_INTERVAL` sweeps.
    """
    problem, tol = arguments
    xp = get_namespace(state.loss)
    rotations, max_angle = apply_jacobi_sweep(problem, state.rotations)
    losses = problem.compute_losses(rotations)
    n_sweeps = (state.sweeps_since_check + 1) % _STALL_CHECK_INTERVAL
    is_stalled = state.checkpoint_losses - losses <= problem.get_loss_tolerance()
    if problem.linear_term is None:
        is_stalled = is_stalled | (losses <= 0)
    done = (max_angle <= tol) | ((n_sweeps == 0) & xp.all(is_stalled, axis=-1))
    checkpoint_losses = select_by_mask(n_sweeps == 0, losses, state.checkpoint_losses)
    return RotationState(rotations, checkpoint_losses, n_sweeps, max_angle, done)


def _step_newton_jacobi(arguments: _StepArguments, state: RotationState) -> RotationState:
    if state.rotations.shape[-1] > 1:
        state = state._replace(rotations=apply_newton_step(arguments.problem, state.rotations))
    return _step_jacobi(arguments, state)


def _run_steps(
    step: Step,
    problem: RotationProblem,
    rotations: Array,
    is_skipped: Array,
    *,
    tol: float,
    max_iter: int,
    callback: Callback | None = None,
) -> tuple[RotationState, Convergence]:
    """Iterate `step` from `rotations`, except for the problems of the batch that are skipped."""
    return run_solver(
        step,
        _StepArguments(problem, tol),
        init(problem, rotations, is_skipped),
        max_iter=max_iter,
        stage="rotation" if step is _step_newton_jacobi else "rotation's starts",
        criterion="angle",
        callback=callback,
    )


def _refine_rotations(
    problem: RotationProblem, rotations: Array, is_skipped: Array, max_iter: int
) -> Array:
    tol = max(1e-7, 100 * get_eps(rotations))
    state, _ = _run_steps(
        _step_newton_jacobi, problem, rotations, is_skipped, tol=tol, max_iter=max_iter
    )
    return state.rotations


def _take_starts(rotations: Array, indices: Array) -> Array:
    xp = get_namespace(rotations)
    indices = xp.broadcast_to(indices[..., None, None], (*indices.shape, *rotations.shape[-2:]))
    return xp.take_along_axis(rotations, indices, axis=-3)


def _select_best_start(problem: RotationProblem, rotations: Array) -> Array:
    """Return the first start whose loss is minimal up to rounding, so that ties are stable."""
    xp = get_namespace(rotations)
    losses = problem.compute_losses(rotations)
    is_best = losses <= xp.min(losses, axis=-1, keepdims=True) + 2 * problem.get_loss_tolerance()
    return _take_starts(rotations, xp.argmax(xp.astype(is_best, xp.int8), axis=-1, keepdims=True))


def _screen_starts(
    problem: RotationProblem,
    rotations: Array,
    is_skipped: Array,
    *,
    tol: float,
    max_iter: int,
    callback: Callback | None = None,
) -> tuple[Array, Convergence]:
    """Solve all starts approximately, and return the one with the lowest loss."""
    xp = get_namespace(rotations)
    rotations = get_backend(rotations).run_for_loop(
        lambda _, current: apply_majorization_step(problem, current),
        rotations,
        _N_MAJORIZATION_STEPS,
    )
    state, convergence = _run_steps(
        _step_jacobi, problem, rotations, is_skipped, tol=tol, max_iter=max_iter, callback=callback
    )
    best = _select_best_start(problem, state.rotations)

    def refine_top_starts() -> Array:  # A start that has not converged can still become the best.
        order = xp.argsort(problem.compute_losses(state.rotations), axis=-1)
        top_indices = xp.sort(order[..., : min(_MAX_REFINED_STARTS, order.shape[-1])])
        top_starts = _take_starts(state.rotations, top_indices)
        refined = _refine_rotations(problem, top_starts, state.done, max_iter)
        return select_by_mask(state.done, best, _select_best_start(problem, refined))

    return run_cond(xp.all(state.done), lambda: best, refine_top_starts), convergence


def _init_by_continuation(problem: RotationProblem, rotations: Array, max_iter: int) -> Array:
    """Return one more start for each ill-conditioned problem, and the first start for the others.

    A few high-variance directions make narrow, curved valleys, in which every step is tiny however
    far the minimum is. The minimum is therefore found with the eigenvalues clipped, and tracked
    while their limit increases.
    """
    xp = get_namespace(rotations)
    first_start = rotations[..., :1, :, :]
    eigenvalues = get_backend(rotations).eigvalsh(xp.sum(problem.grams, axis=-3))
    max_eigenvalue = eigenvalues[..., -1]
    is_nonzero = eigenvalues > 16 * get_eps(max_eigenvalue) * max_eigenvalue[..., None]
    min_eigenvalue = xp.min(xp.where(is_nonzero, eigenvalues, xp.inf), axis=-1)
    is_ill_conditioned = max_eigenvalue >= _CONTINUATION_FACTOR**2 * min_eigenvalue

    def has_next_stage(carry: tuple[Array, Array]) -> Array:
        _, limit = carry
        return xp.any(is_ill_conditioned & (limit < max_eigenvalue))

    def run_stage(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        best, limit = carry
        is_skipped = ~is_ill_conditioned | (limit >= max_eigenvalue)
        best = _refine_rotations(problem.clip_eigenvalues(limit), best, is_skipped, max_iter)
        return best, limit * _CONTINUATION_FACTOR

    def run_continuation() -> Array:
        limit = xp.where(
            is_ill_conditioned, min_eigenvalue * _CONTINUATION_FACTOR, problem.eigenvalue_bound
        )
        clipped = problem.clip_eigenvalues(limit)
        best, _ = _screen_starts(
            clipped, rotations, ~is_ill_conditioned, tol=_SCREENING_TOL, max_iter=max_iter
        )
        best, _ = run_while_loop(has_next_stage, run_stage, (best, limit))
        return select_by_mask(is_ill_conditioned, best, first_start)

    return run_cond(xp.any(is_ill_conditioned), run_continuation, lambda: first_start)


def solve_rotation(
    problem: RotationProblem,
    initial_rotations: Array,
    *,
    tol: float | None,
    max_iter: int,
    callback: Callback | None = None,
) -> tuple[Array, Convergence]:
    """Return each problem's best (..., r, r) rotation from (starts, r, r) `initial_rotations`."""
    xp = get_namespace(initial_rotations)
    max_screening_sweeps = min(max_iter, _MAX_SCREENING_SWEEPS)
    tol = max(1e-10, 100 * get_eps(initial_rotations)) if tol is None else tol
    batch_shape = problem.eigenvalue_bound.shape
    rotations = xp.broadcast_to(initial_rotations, (*batch_shape, *initial_rotations.shape))
    false_mask = xp.zeros_like(problem.eigenvalue_bound, dtype=xp.bool)
    continuation_start = _init_by_continuation(problem, rotations, max_screening_sweeps)
    best, screening = _screen_starts(
        problem,
        xp.concat([continuation_start, rotations], axis=-3),
        false_mask,
        tol=max(tol, _SCREENING_TOL),
        max_iter=max_screening_sweeps,
        callback=callback,
    )
    state, refinement = _run_steps(
        _step_newton_jacobi,
        problem,
        best,
        false_mask,
        tol=tol,
        max_iter=max_iter,
        callback=callback,
    )
    is_stalled = refinement.converged is True and bool(state.loss > tol)
    criterion = StaticString("loss") if is_stalled else refinement.criterion
    convergence = Convergence(refinement.converged, screening.n_iter + refinement.n_iter, criterion)
    return state.rotations[..., 0, :, :], convergence
