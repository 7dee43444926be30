"""JADOC's default solver: preconditioned L-BFGS on the unitary group.

An iteration tries B <- expm(step_size U) B. If the loss does not decrease, B is unchanged and the
next iteration tries a shorter step. The solver runs in phases, each in one precision and with
either the approximate or the exact pairwise model.
"""

import math
from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import (
    abs_squared,
    adjoint,
    clip_below,
    compute_row_dots,
    generate_gaussian_matrix,
    get_eps,
    is_complex,
    is_double,
    to_double,
    to_single,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._backends.registry import map_leaves
from mbgpu._linalg.expm import MAX_TAYLOR_NORM, compute_powers, evaluate_taylor_series
from mbgpu._linalg.spectral import estimate_spectral_norm
from mbgpu._solvers.joint_diagonalization.jadoc_loss import (
    Criterion,
    MatrixStack,
    build_approximate_model,
    build_exact_model,
)
from mbgpu._solvers.joint_diagonalization.stacks import orthonormalize
from mbgpu._solvers.optimize import (
    Memory,
    add_correction_pair,
    clear_memory,
    compute_inner_products,
    compute_quasi_newton_direction,
    create_memory,
    is_sufficient_decrease,
    shorten_step,
)
from mbgpu._types import Array

_HISTORY_SIZE = 3
# Of a step's observed curvature to the model's. A flatter pair would inflate the next step.
_MIN_CURVATURE_RATIO = 0.1
_NORM_SAFETY_FACTOR = 1.1  # For the estimate of a direction's 2-norm.
_MAX_STEP_ANGLE = MAX_TAYLOR_NORM / _NORM_SAFETY_FACTOR  # radians
_SADDLE_ESCAPE_ANGLE = 0.27  # radians
_MAX_LINE_SEARCH_TRIALS = 10


class Problem(NamedTuple):
    stack: MatrixStack
    criterion: Criterion
    rounding_scales: Array  # (..., n, k): `compute_rounding_scales` of the matrices.
    tol: float
    max_iter: int
    random_vectors: Array = None  # (2, n), drawn by `init`.


class State(NamedTuple):
    rotation: Array  # (..., n, n): B
    gradient: Array  # (..., n, n)
    direction: Array  # (..., n, n): U
    memory: Memory
    loss: Array
    loss_error: Array  # The rounding error of `loss`.
    slope: Array  # The derivative of the loss along `direction`.
    direction_norm: Array  # The 2-norm of `direction`, which is its largest rotation angle.
    step_size: Array
    n_trials_remaining: Array  # At zero, the next step is accepted without a test.
    n_iter: Array  # Accepted steps, over all phases.
    converged: Array
    needs_refinement: Array  # Converged, but only to the accuracy of this phase.
    done: Array
    retrying: Array  # The last iteration rejected its step, or only evaluated the initial B.


class _SearchDirection(NamedTuple):
    direction: Array
    memory: Memory
    slope: Array
    norm: Array


def _generate_escape_direction(is_saddle: Array, random_vectors: Array) -> Array:
    """Return a random direction that is nonzero only for the pairs at a saddle point."""
    phase = 1 + 1j if is_complex(random_vectors) else 1
    angles = random_vectors[0, :, None] * random_vectors[1, :] * phase
    return get_namespace(random_vectors).where(is_saddle, angles, 0)


def _evaluate_state(
    problem: Problem,
    previous: State,
    rotation: Array,
    n_iter: Array,
    last_step: Array,
    update_memory: Array,
    *,
    exact: bool,
) -> State:
    """Return the state at `rotation`, with its search direction. `retrying` is left unset.

    `last_step` led from `previous` to `rotation`. It enters the memory where `update_memory` holds.
    """
    xp = get_namespace(rotation)
    stack = problem.stack
    products = stack.multiply(rotation)
    # Otherwise, the drift of the row norms from 1 would appear as a change of the loss.
    squared_row_norms = compute_row_dots(rotation, rotation)[..., None]
    diagonals = stack.compute_diagonals(products, rotation) / squared_row_norms
    terms = problem.criterion.evaluate_loss(diagonals)
    rounding_scales = abs_squared(rotation) @ problem.rounding_scales
    if exact:
        model = build_exact_model(
            stack, problem.criterion, products, rotation, terms, rounding_scales
        )
    else:
        model = build_approximate_model(stack, problem.criterion, products, rotation, terms)
    sensitivity = compute_inner_products(
        xp.abs(terms.derivatives), xp.abs(diagonals) + rounding_scales
    )
    loss_error = 4 * get_eps(rotation) * (xp.abs(terms.loss) + sensitivity)

    def build_search_direction(direction: Array, memory: Memory) -> _SearchDirection:
        direction = direction - adjoint(direction)  # A Hermitian rounding error would accumulate.
        direction *= 0.5
        norm = estimate_spectral_norm(direction, problem.random_vectors[0, :])
        slope = compute_inner_products(direction, model.gradient) / 2
        return _SearchDirection(direction, memory, slope, norm)

    model_curvature = compute_inner_products(last_step, model.hessian * last_step)
    min_curvature = xp.where(update_memory, _MIN_CURVATURE_RATIO * model_curvature, math.inf)
    memory = add_correction_pair(
        previous.memory, last_step, model.gradient - previous.gradient, min_curvature
    )
    candidate = build_search_direction(
        compute_quasi_newton_direction(memory, model.gradient, lambda x: x / model.hessian), memory
    )

    if exact:
        is_stationary = model.step_error <= problem.tol
        is_at_saddle = is_stationary & xp.any(model.is_saddle, axis=(-2, -1))
        converged = is_stationary & ~is_at_saddle
        needs_refinement = converged & ~(model.rounding_error <= problem.tol)
    else:  # Use half of `tol`, since an exact step takes nearly twice as long.
        converged = (model.step_error <= problem.tol / 2) | (xp.abs(candidate.slope) <= loss_error)
        needs_refinement = converged
        is_at_saddle = xp.zeros_like(converged)

    def restart_search() -> _SearchDirection:
        direction = -model.gradient / model.hessian
        if exact:
            escape_direction = _generate_escape_direction(model.is_saddle, problem.random_vectors)
            direction = select_by_mask(is_at_saddle, escape_direction, direction)
        return build_search_direction(direction, clear_memory(memory))

    is_unreliable = ~converged & ((candidate.norm > 3 * _MAX_STEP_ANGLE) | (candidate.slope >= 0))
    search = select_lazily(is_at_saddle | is_unreliable, restart_search, lambda: candidate)
    step_size = xp.where(
        is_at_saddle,
        _SADDLE_ESCAPE_ANGLE / search.norm,
        _MAX_STEP_ANGLE / clip_below(search.norm, _MAX_STEP_ANGLE),
    )
    return State(
        rotation=rotation,
        gradient=model.gradient,
        direction=search.direction,
        memory=search.memory,
        loss=terms.loss,
        loss_error=loss_error,
        slope=search.slope,
        direction_norm=search.norm,
        step_size=step_size,
        n_trials_remaining=xp.astype(~is_at_saddle, n_iter.dtype) * _MAX_LINE_SEARCH_TRIALS,
        n_iter=n_iter,
        converged=converged,
        needs_refinement=needs_refinement,
        done=converged | (n_iter >= problem.max_iter),
        retrying=None,
    )


def select_rotation(rotation: Array, n_iter: Array, initial_rotation: Array) -> Array:
    """Return `rotation` in float64, or the unrounded `initial_rotation` where `n_iter` is 0."""
    return select_by_mask(n_iter == 0, to_double(initial_rotation), to_double(rotation))


@jit_compile
def init(
    initial_rotation: Array,
    problem: Problem,
    previous: State | None,
    *,
    exact: bool,
    use_float32: bool,
) -> tuple[Problem, State]:
    """Return a phase's problem, in that phase's precision, and its initial state.

    The phase continues the problems for which the `previous` phase set `needs_refinement`.
    """
    xp = get_namespace(initial_rotation)
    convert_precision = to_single if use_float32 else to_double
    rotation = initial_rotation
    if previous is not None:
        rotation = select_rotation(previous.rotation, previous.n_iter, initial_rotation)
    rotation = convert_precision(rotation)
    problem = problem._replace(
        stack=map_leaves(convert_precision, problem.stack),
        criterion=map_leaves(convert_precision, problem.criterion),
        rounding_scales=convert_precision(problem.rounding_scales),
        random_vectors=generate_gaussian_matrix((2, rotation.shape[-1]), rotation),
    )
    zero_matrix = xp.zeros_like(rotation)
    zero = xp.zeros_like(problem.criterion.n_active)
    false_mask = zero > 0
    zero_count = xp.astype(zero, xp.int32)
    n_iter = zero_count if previous is None else previous.n_iter
    is_running = ~false_mask if previous is None else previous.needs_refinement
    if exact:
        rotation = select_by_mask(is_running, orthonormalize(rotation), rotation)
    state = State(
        rotation=rotation,
        gradient=zero_matrix,
        direction=zero_matrix,
        memory=create_memory(rotation, _HISTORY_SIZE),
        loss=zero,
        loss_error=zero,
        slope=zero,
        direction_norm=zero,
        step_size=zero,  # So that the first iteration evaluates `rotation` itself.
        n_trials_remaining=zero_count,
        n_iter=n_iter,
        converged=false_mask if previous is None else previous.converged,
        needs_refinement=false_mask,
        done=~is_running,
        retrying=false_mask,
    )
    if previous is None or previous.rotation.dtype != rotation.dtype:
        return problem, state
    # In the same precision, the first iteration can take the step that the previous phase chose.
    resumed_state = previous._replace(
        rotation=rotation,
        n_trials_remaining=zero_count + 1,
        converged=false_mask,
        needs_refinement=false_mask,
        done=false_mask,
    )
    can_resume = is_running & (n_iter > 0) & (n_iter < problem.max_iter)
    return problem, select_by_mask(can_resume, resumed_state, state)


def _step(problem: Problem, state: State, *, exact: bool) -> State:
    xp = get_namespace(state.rotation)
    expm_tolerance = 4 * get_eps(state.rotation)
    if not exact:
        # B is orthonormalized after this phase, so its error must only be small relative to the
        # expected decrease of the loss.
        allowed_error = -0.1 * state.slope / (xp.abs(state.loss) + state.loss_error)
        allowed_error = xp.where(allowed_error < 1e-4, allowed_error, 1e-4)
        expm_tolerance = clip_below(allowed_error, expm_tolerance)
    generator = state.step_size[..., None, None] * state.direction
    slope = state.step_size * state.slope

    def apply_step() -> Array:
        powers = compute_powers(generator, 3 if is_double(generator) else 2)
        norm_bound = _NORM_SAFETY_FACTOR * state.step_size * state.direction_norm
        return evaluate_taylor_series(powers, 1.0, norm_bound, expm_tolerance) @ state.rotation

    is_nonzero_step = state.step_size != 0
    is_forced = state.n_trials_remaining == 0
    rotation = select_lazily(is_nonzero_step, apply_step, lambda: state.rotation)
    n_iter = state.n_iter + xp.astype(is_nonzero_step, xp.int32)
    trial = _evaluate_state(problem, state, rotation, n_iter, generator, ~is_forced, exact=exact)

    # A change in low-variance directions is below the loss's rounding error, but is visible in the
    # trapezoidal estimate from the two slopes.
    loss_change = trial.loss - state.loss
    estimated_change = (slope + compute_inner_products(generator, trial.gradient) / 2) / 2
    loss_change = xp.where(xp.abs(loss_change) < state.loss_error, estimated_change, loss_change)
    is_rejected = ~(is_forced | is_sufficient_decrease(loss_change, slope))
    return select_lazily(
        is_rejected,
        lambda: shorten_step(state, slope, loss_change, is_rejected),
        lambda: trial._replace(retrying=~is_nonzero_step),
    )


def step_with_approximate_model(problem: Problem, state: State) -> State:
    return _step(problem, state, exact=False)


def step_with_exact_model(problem: Problem, state: State) -> State:
    return _step(problem, state, exact=True)
