"""AJD's solver: preconditioned L-BFGS with the steps B <- (I + E + E**2 / 2) B.

If the loss does not decrease, B is unchanged and the next iteration tries a shorter step. Steps run
in float32 between float64 reference points, and convergence is declared only at a reference point.
"""

import math
from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import (
    RANK_EPS,
    add_identity,
    cast,
    clip_below,
    compute_row_dots,
    eye,
    get_eps,
    to_single,
)
from mbgpu._backends.loop import select_by_mask, select_lazily
from mbgpu._solvers.joint_diagonalization.ajd_loss import (
    Criterion,
    PairwiseModel,
    ReferencePoint,
    build_model,
    create_unevaluated_reference,
    evaluate_reference,
)
from mbgpu._solvers.joint_diagonalization.ajd_problem import (
    NormalizedProblem,
    compute_initial_basis,
)
from mbgpu._solvers.joint_diagonalization.stacks import (
    count_active,
    normalize_max,
    normalize_sum,
    reshape_last_axes,
)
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

_HISTORY_SIZE = 5
_N_STEPS_WITHOUT_MEMORY = 9  # Far from the solution, the correction pairs are unreliable.
_MIN_CURVATURE_COSINE = 1e-3  # Between a step and its gradient change.
_MAX_STEP_NORM = 0.5  # Of a row of E.
_MAX_LINE_SEARCH_TRIALS = 8
_MAX_WEIGHT_RATIO = 1e3  # Of one matrix's weight to the sum of all the others.
_MAX_REFERENCE_AGE = 25  # steps


class Problem(NamedTuple):
    matrices: Array  # (..., k, n, n), in float64.
    matrix_scales: Array  # (..., 1, k)
    criterion: Criterion
    tol: Array  # (..., 1): divided by the number of active matrices.
    max_iter: int


class State(NamedTuple):
    reference: ReferencePoint
    unmixing: Array  # (..., n, n): B, relative to `reference`.
    gradient: Array  # (..., n, n)
    direction: Array  # (..., n, n): E
    slope: Array  # The derivative of the loss along `direction`.
    memory: Memory
    partial_loss: Array  # The loss without its term log |det B|.
    loss: Array  # Minus the initial loss.
    step_size: Array
    n_trials_remaining: Array  # At zero, the next step is accepted without a test.
    n_iter: Array  # Accepted steps.
    reference_age: Array  # Steps since `reference` was evaluated.
    needs_reference: Array  # The next iteration evaluates a new reference point.
    converged: Array
    done: Array
    retrying: Array  # The last iteration rejected its step, or only evaluated a reference point.


class _SearchDirection(NamedTuple):
    direction: Array
    slope: Array
    memory: Memory


def _clip_dominant_weight(weights: Array) -> Array:
    """Limit the largest of `weights` to `_MAX_WEIGHT_RATIO` times the sum of the others.

    A single matrix has a curved manifold of solutions, along which steps make little progress. The
    weights are unchanged if the other matrices are only at the level of its rounding errors.
    """
    xp = get_namespace(weights)
    max_weight = xp.max(weights, axis=-1, keepdims=True)
    remainder = xp.sum(xp.where(weights < max_weight, weights, 0.0), axis=-1, keepdims=True)
    is_unique = xp.count_nonzero(weights == max_weight, axis=-1, keepdims=True) == 1
    is_clipped = is_unique & (remainder > (RANK_EPS * get_eps(weights)) ** 2 * max_weight)
    return xp.where(is_clipped, xp.minimum(weights, _MAX_WEIGHT_RATIO * remainder), weights)


@jit_compile
def init(normalized: NormalizedProblem, *, tol: float, max_iter: int) -> tuple[Problem, State]:
    """Return the solver's problem and its initial state."""
    xp = get_namespace(normalized.matrices)
    is_active = normalized.weights > 0
    matrix_scales = normalize_max(xp.where(is_active, normalized.matrix_scales, 0.0))
    offdiag_weights = _clip_dominant_weight(normalized.weights * matrix_scales**2)
    weights = select_by_mask(normalized.is_logdet, normalized.weights, offdiag_weights)
    weights = normalize_sum(weights)
    basis = compute_initial_basis(normalized, xp.sqrt(weights))
    reference = create_unevaluated_reference(basis.mT, weights.shape[-1])

    weights = to_single(weights)[..., None, :]
    n_active = count_active(is_active, weights.dtype, keepdims=True)
    problem = Problem(
        matrices=normalized.matrices,
        matrix_scales=to_single(matrix_scales)[..., None, :],
        criterion=Criterion(weights, normalized.in_range[..., None], normalized.is_logdet),
        tol=tol / n_active,
        max_iter=max_iter,
    )
    zero_matrix = xp.zeros_like(reference.matrices[..., 0, :])
    zero = xp.zeros_like(n_active[..., 0])
    zero_count = xp.astype(zero, xp.int32)
    false_mask = zero > 0
    return problem, State(
        reference=reference,
        unmixing=add_identity(0 * zero_matrix, 1.0),
        gradient=zero_matrix,
        direction=zero_matrix,
        slope=zero,
        memory=create_memory(zero_matrix, _HISTORY_SIZE),
        partial_loss=zero,
        loss=zero,
        step_size=zero,  # So that the first iteration evaluates `reference` at the initial basis.
        n_trials_remaining=zero_count,
        n_iter=zero_count,
        reference_age=zero_count,
        needs_reference=~false_mask,
        converged=false_mask,
        done=false_mask,
        retrying=false_mask,
    )


def _compute_search_direction(
    model: PairwiseModel, previous: State, last_step: Array, use_memory: Array
) -> _SearchDirection:
    """Return the L-BFGS direction where `use_memory` holds, and otherwise the model's Newton step.

    `last_step` led from `previous` to the point of `model`.
    """
    xp = get_namespace(last_step)

    def clip_direction(direction: Array, memory: Memory) -> _SearchDirection:
        row_norms = xp.sqrt(compute_row_dots(direction, direction))
        divisors = clip_below(row_norms / _MAX_STEP_NORM, 1.0)
        direction = direction / xp.maximum(divisors[..., None], divisors[..., None, :])
        slope = compute_inner_products(direction, model.gradient)
        return _SearchDirection(direction, slope, memory)

    def compute_newton_direction() -> _SearchDirection:
        direction = -model.apply_inverse_hessian(model.gradient)
        return clip_direction(direction, clear_memory(previous.memory))

    def compute_lbfgs_direction() -> _SearchDirection:
        gradient_change = model.gradient - previous.gradient
        min_curvature = (
            _MIN_CURVATURE_COSINE
            * xp.sqrt(compute_inner_products(last_step, last_step))
            * xp.sqrt(compute_inner_products(gradient_change, gradient_change))
        )
        memory = add_correction_pair(previous.memory, last_step, gradient_change, min_curvature)
        direction = compute_quasi_newton_direction(
            memory, model.gradient, model.apply_inverse_hessian
        )
        candidate = clip_direction(direction, memory)
        return select_lazily(candidate.slope >= 0, compute_newton_direction, lambda: candidate)

    return select_lazily(use_memory, compute_lbfgs_direction, compute_newton_direction)


def step(problem: Problem, state: State) -> State:
    xp = get_namespace(state.unmixing)
    size = state.unmixing.shape[-1]
    is_at_reference = state.needs_reference
    generator = state.step_size[..., None, None] * state.direction
    slope = state.step_size * state.slope
    # Without the quadratic term, a rotation would lengthen the rows, which stalls it for a pair
    # with little curvature.
    update = add_identity(generator + generator @ generator / 2, 1.0)
    candidate = update @ state.unmixing
    is_nonzero_step = state.step_size != 0
    is_forced = state.n_trials_remaining == 0

    def update_reference() -> tuple[ReferencePoint, Array, Array]:
        absolute = cast(candidate, state.reference.unmixing.dtype) @ state.reference.unmixing
        reference = evaluate_reference(
            problem.matrices, problem.matrix_scales, problem.criterion, absolute
        )
        return reference, xp.broadcast_to(eye(size, candidate), candidate.shape), reference.matrices

    def update_in_float32() -> tuple[ReferencePoint, Array, Array]:
        products = candidate @ reshape_last_axes(state.reference.matrices, 2, -1)
        return state.reference, candidate, reshape_last_axes(products, 1, -1, size)

    reference, unmixing, products = select_lazily(
        is_at_reference, update_reference, update_in_float32, is_expensive=True
    )
    model = build_model(problem.criterion, reference, products, unmixing, is_at_reference)
    # A change below the loss's rounding error is estimated from the slopes by the trapezoidal rule.
    loss_change = select_lazily(
        ~is_at_reference & (slope < -100 * size * get_eps(unmixing)),
        lambda: model.partial_loss - state.partial_loss - xp.linalg.slogdet(update)[1],
        lambda: (slope + compute_inner_products(generator, model.gradient)) / 2,
    )
    is_rejected = ~(is_at_reference | is_forced | is_sufficient_decrease(loss_change, slope))

    def accept_step() -> State:
        n_iter = state.n_iter + xp.astype(is_nonzero_step, xp.int32)
        reference_age = xp.where(is_at_reference, 0, state.reference_age + 1)
        use_memory = ~is_forced & (n_iter > _N_STEPS_WITHOUT_MEMORY)
        search = _compute_search_direction(model, state, generator, use_memory)
        # The mean of the off-diagonal squares estimates a regression's squared standard error.
        thresholds = problem.tol * xp.sum(reference.weighted_squares, axis=-1)
        is_finite = xp.isfinite(model.partial_loss)
        is_exhausted = n_iter >= problem.max_iter
        is_stationary = (
            is_at_reference & is_finite & xp.all(model.row_decreases <= thresholds, axis=-1)
        )
        # If the loss has no minimum, B tends to a singular matrix until rounding masks the
        # gradient.
        converged = is_stationary & xp.all(reference.rounding_floor < 1, axis=(-2, -1))
        # Near convergence, the step needs no test and the reference point is evaluated after it.
        # In the other cases it is evaluated at the current B.
        is_nearly_converged = xp.all(model.row_decreases <= thresholds / 2, axis=-1) & ~is_exhausted
        skip_step = ~is_nearly_converged & (
            (is_forced & is_nonzero_step) | is_exhausted | (reference_age >= _MAX_REFERENCE_AGE)
        )
        return State(
            reference=reference,
            unmixing=unmixing,
            gradient=model.gradient,
            direction=search.direction,
            slope=search.slope,
            memory=search.memory,
            partial_loss=model.partial_loss,
            loss=xp.where(is_finite, state.loss + loss_change, math.nan),
            step_size=xp.astype(~skip_step, slope.dtype),
            n_trials_remaining=xp.full_like(n_iter, _MAX_LINE_SEARCH_TRIALS),
            n_iter=n_iter,
            reference_age=reference_age,
            needs_reference=is_nearly_converged | skip_step,
            converged=converged,
            done=is_stationary | (is_at_reference & is_exhausted),
            retrying=~is_nonzero_step,
        )

    return select_lazily(
        is_rejected, lambda: shorten_step(state, slope, loss_change, is_rejected), accept_step
    )
