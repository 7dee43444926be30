"""Optimization of the span of SCA-IND's `shared`, with two thin products per pass over the blocks.

Alternating least squares updates that subspace as subspace iteration does, so it converges slowly
if no eigengap follows the last component. L-BFGS accelerates it. So does a preconditioner that
lengthens the steps along the trailing singular vectors, which leave the subspace most slowly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import (
    clip_below,
    compute_column_norms,
    convert_like,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
    to_host,
)
from mbgpu._backends.loop import run_solver
from mbgpu._blocks import Block, DenseBlock, VStackBlock, jit_compile_blocks
from mbgpu._blocks.runner import accumulate_sum
from mbgpu._linalg.compression import ProjectedBlocks, project_blocks
from mbgpu._linalg.svd import TrailingEigenpairs
from mbgpu._solvers import optimize
from mbgpu._solvers.hogsvd import HOGSVDSolution
from mbgpu._solvers.sca_ind import SCAIndModel, select_initial_model, solve_sca_ind
from mbgpu._types import Array, Callback, Convergence, StaticString

_HISTORY_SIZE = 10
_MAX_STALLED_PASSES = 2
_MAX_STEP_NORM = 0.5  # Of any column of a step
_INITIAL_MIN_EIGENGAP = 0.02  # Relative to the eigenvalue


class _SubspaceFit(NamedTuple):
    """The best model within the span of `basis`."""

    basis: Array
    shared: Array  # Optimal for `specific`; it lies in the span of `basis` only at convergence.
    specific: list[Array]
    gradient: Array  # With respect to `basis`
    # The remaining fields are on the host.
    residual_norms: Array  # Of the principal axes of `shared`, outside the subspace
    singular_values: Array  # The norms of those axes within the subspace
    principal_axes: Array  # In coordinates of `basis`
    model: SCAIndModel

    @property
    def sum_of_squares(self) -> float:
        return float(np.sum(self.singular_values**2))

    @property
    def max_angle(self) -> float:
        """The tangent of the largest angle between a principal axis and the subspace."""
        return float(np.max(self.residual_norms / self.singular_values))


class _Problem(NamedTuple):
    blocks: Sequence[Block]
    trailing_eigenpairs: TrailingEigenpairs | None
    data_norm: float
    rounding_tolerance: float
    tol: float
    max_iter: int


class _State(NamedTuple):
    loss: Array
    done: Array
    fit: _SubspaceFit
    history: optimize.Memory | None
    n_iter: int  # Newton steps
    best_angle: float  # The smallest `fit.max_angle` so far
    n_stalled_passes: int  # Since `best_angle` decreased
    min_eigengap: float = _INITIAL_MIN_EIGENGAP  # In the preconditioner; doubles if a step fails.


def _project_out(matrix: Array, basis: Array) -> Array:
    return matrix - basis @ DenseBlock(basis).rmatmat(matrix)


@jit_compile_blocks
def _expand_model(
    blocks: Sequence[Block], basis: Array, block_bases: list[Array], packed_model: Array
) -> tuple[Array, list[Array], Array, Array]:
    """Return `shared`, `specific`, `gradient` and `residual_norms` of a `_SubspaceFit`.

    `packed_model` stacks the reduced `shared`, its right singular vectors and each reduced
    `specific`, so that they need one transfer.
    """
    reduced_shared, right_vectors, *reduced_specific = get_namespace(basis).unstack(packed_model)
    specific = [
        block_basis @ coordinates
        for block_basis, coordinates in zip(block_bases, reduced_specific, strict=True)
    ]
    shared = accumulate_sum(
        block.rmatmat(block_specific)
        for block, block_specific in zip(blocks, specific, strict=True)
    )
    residuals = _project_out(shared, basis)
    gradient = -residuals @ reduced_shared.mT
    return shared, specific, gradient, compute_column_norms(residuals @ right_vectors)


def _fit_in_subspace(
    blocks: Sequence[Block], projected: ProjectedBlocks, start: SCAIndModel, max_iter: int
) -> tuple[_SubspaceFit, int]:
    """Return the fit to the `projected` blocks, and its number of Newton steps."""
    basis, block_bases, factors = projected
    model, convergence = solve_sca_ind(to_host(factors), start.shared, start.scales, max_iter)
    left, singular_values, right = np.linalg.svd(model.shared)
    packed_model = convert_like(np.stack([model.shared, right.T, *model.specific]), basis)
    shared, specific, gradient, residual_norms = _expand_model(
        blocks, basis, block_bases, packed_model
    )
    fit = _SubspaceFit(
        basis, shared, specific, gradient, to_host(residual_norms), singular_values, left, model
    )
    return fit, convergence.n_iter


def _build_preconditioner(problem: _Problem, state: _State) -> Array:
    """Return the preconditioner as one matrix, so that it needs one transfer.

    The first R rows are the principal axes. The next row has their step sizes, and each further
    row the additional step sizes along one trailing eigenvector.
    """
    eigenvalues = state.fit.singular_values**2
    step_sizes = reciprocal_or_zero(eigenvalues)[None]
    if problem.trailing_eigenpairs is not None:
        eigengaps = np.abs(eigenvalues - problem.trailing_eigenpairs.values[:, None])
        eigengaps = np.maximum(eigengaps, state.min_eigengap * eigenvalues)
        additional_sizes = np.maximum(reciprocal_or_zero(eigengaps) - step_sizes, 0)
        step_sizes = np.vstack([step_sizes, additional_sizes * (state.history is not None)])
    return convert_like(np.vstack([state.fit.principal_axes, step_sizes]), state.fit.basis)


@jit_compile
def _update_basis(
    basis: Array,
    gradient: Array,
    history: optimize.Memory,
    preconditioner: Array,
    trailing_vectors: Array | None,
) -> tuple[Array, Array]:
    """Return the L-BFGS step and the new basis.

    With an empty `history`, the step is that of alternating least squares.
    """
    xp = get_namespace(basis)
    n_components = basis.shape[1]

    def precondition(matrix: Array) -> Array:
        principal_axes = preconditioner[:n_components, :]
        matrix = matrix @ principal_axes
        correction: Array = 0
        if trailing_vectors is not None:
            additional_sizes = preconditioner[n_components + 1 :, :]
            correction = trailing_vectors @ ((trailing_vectors.mT @ matrix) * additional_sizes)
        scaled = matrix * preconditioner[n_components, :] + correction
        return _project_out(scaled, basis) @ principal_axes.mT

    step = _project_out(
        optimize.compute_quasi_newton_direction(history, gradient, precondition), basis
    )
    step = step * (_MAX_STEP_NORM / clip_below(xp.max(compute_column_norms(step)), _MAX_STEP_NORM))
    basis, upper = xp.linalg.qr(basis + step)
    return step, xp.where(get_real_diagonal(upper) < 0, -basis, basis)


@jit_compile
def _update_history(
    step: Array, old_gradient: Array, new_gradient: Array, history: optimize.Memory
) -> tuple[optimize.Memory, Array]:
    """Return `history` with `step` added, and the directional derivatives at both ends of it."""
    derivatives = get_namespace(step).stack(
        [
            optimize.compute_inner_products(step, gradient)
            for gradient in (old_gradient, new_gradient)
        ]
    )
    return optimize.add_correction_pair(history, step, new_gradient - old_gradient), derivatives


def _build_state(
    problem: _Problem,
    fit: _SubspaceFit,
    history: optimize.Memory | None,
    n_iter: int,
    best_angle: float,
    n_stalled_passes: int,
) -> _State:
    """Return the state at `fit`, with the convergence criteria evaluated."""
    # The rounding tolerance is loose for weak axes, so continue while their angles decrease.
    n_stalled_passes = 0 if fit.max_angle < best_angle else n_stalled_passes + 1
    tolerances = problem.tol * fit.singular_values + problem.rounding_tolerance
    converged = fit.max_angle <= problem.tol or (
        n_stalled_passes >= _MAX_STALLED_PASSES and np.all(fit.residual_norms <= tolerances)
    )
    loss = np.array(max(1 - fit.sum_of_squares / problem.data_norm**2, 0.0))
    done = np.array(converged or n_iter == problem.max_iter)
    best_angle = min(fit.max_angle, best_angle)
    return _State(loss, done, fit, history, n_iter, best_angle, n_stalled_passes)


def _step_subspace(problem: _Problem, state: _State) -> _State:
    fit = state.fit
    history = state.history or optimize.create_memory(fit.basis, _HISTORY_SIZE)
    preconditioner = _build_preconditioner(problem, state)
    trailing_vectors = problem.trailing_eigenpairs and problem.trailing_eigenpairs.vectors
    step, basis = _update_basis(fit.basis, fit.gradient, history, preconditioner, trailing_vectors)
    projected = project_blocks(problem.blocks, basis)
    trial, n_steps = _fit_in_subspace(
        problem.blocks, projected, fit.model, problem.max_iter - state.n_iter
    )
    history, derivatives = _update_history(step, fit.gradient, trial.gradient, history)
    old_derivative, new_derivative = to_host(derivatives)
    loss_decrease = trial.sum_of_squares - fit.sum_of_squares
    if abs(loss_decrease) <= problem.rounding_tolerance * problem.data_norm:
        loss_decrease = -old_derivative - new_derivative  # This estimate does not cancel.
    is_rejected = state.history and loss_decrease < 0
    new_state = _build_state(
        problem,
        fit if is_rejected else trial,
        None if is_rejected or new_derivative <= old_derivative else history,
        state.n_iter + n_steps,
        state.best_angle,
        state.n_stalled_passes,
    )
    return new_state._replace(min_eigengap=min(state.min_eigengap * (2 if is_rejected else 1), 1))


def optimize_subspace(
    blocks: Sequence[Block],
    trailing_eigenpairs: TrailingEigenpairs | None,
    projected: ProjectedBlocks,
    start: HOGSVDSolution,
    *,
    tol: float,
    max_iter: int,
    callback: Callback | None,
) -> tuple[Array, list[Array], Convergence]:
    """Return SCA-IND's `shared` and `specific`, from the HO-GSVD `start` of the `projected` blocks.

    `max_iter` bounds the total number of Newton steps after the initial model is selected.
    """
    data_norm = VStackBlock(blocks).norm
    min_tol = 8 * get_eps(projected.basis)
    rounding_tolerance = min_tol * data_norm
    problem = _Problem(
        blocks, trailing_eigenpairs, data_norm, rounding_tolerance, max(tol, min_tol), max_iter
    )
    factors = to_host(projected.factors)
    model = select_initial_model(
        factors, start.shared, factors @ start.specific, rounding_tolerance
    )
    fit, n_iter = _fit_in_subspace(blocks, projected, model, max_iter)
    state, convergence = run_solver(
        _step_subspace,
        problem,
        _build_state(problem, fit, None, n_iter, best_angle=np.inf, n_stalled_passes=0),
        max_iter=max_iter,
        stage="sca-ind",
        criterion="residual",
        callback=callback,
        use_jit=False,
    )
    converged = state.n_iter < max_iter
    criterion = StaticString("residual" if converged else "max_iter")
    convergence = Convergence(converged, state.n_iter, criterion, convergence.history)
    return state.fit.shared, state.fit.specific, convergence
