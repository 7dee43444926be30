"""The loss of a rotation to a partially specified target, and three steps that reduce it.

The loss is sum_j (b_j^T A_j b_j - 2 c_j^T b_j) over the columns b_j of an orthogonal r x r matrix.
Rotations have the shape (..., starts, r, r), where ... is the batch of problems.

- A majorization step is cheap, but converges slowly if the A_j are ill-conditioned.
- A Jacobi sweep converges at a rate that does not depend on the scales of the problem.
- A Newton step handles narrow valleys of the loss, in which Jacobi sweeps oscillate.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import (
    clip_below,
    convert_like,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
)
from mbgpu._backends.loop import run_while_loop, select_by_mask
from mbgpu._solvers.conjugate_gradients import solve_truncated_cg
from mbgpu._types import Array

_MAX_DIRECT_SOLVE_COLUMNS = 16  # The Hessian has r**4 / 4 entries.
_MAX_NEWTON_ANGLE = 0.5  # In radians
_MIN_STEP_LENGTH = 2**-8  # Exclusive bound of the line search
_MIN_RELATIVE_CURVATURE_EPS = 45  # Curvatures below this many eps of the largest count as zero.


class RotationProblem(NamedTuple):
    """The matrices A_j and the vectors c_j of the loss.

    If every A_j is a sum of some `block_grams`, their differences are computed without
    cancellation. The last of `block_grams` then breaks ties: it is diagonalized within each set of
    columns that have the same A_j.
    """

    grams: Array  # (..., r, r, r): the A_j
    eigenvalue_bound: Array  # (...): at least the largest eigenvalue of any A_j
    linear_term: Array | None = None  # (..., r, r): the c_j as columns
    block_grams: Array | None = None  # (blocks + 1, r, r)
    block_masks: Array | None = None  # (r, blocks): 1 for the `block_grams` that A_j contains

    @classmethod
    def from_block_grams(
        cls, block_grams: Array, block_masks: Array, tie_breaker: Array
    ) -> "RotationProblem":
        xp = get_namespace(block_grams)
        eigenvalue_bound = xp.max(xp.linalg.eigvalsh(xp.sum(block_grams, axis=0)))
        grams = xp.tensordot(block_masks, block_grams, axes=1)
        block_grams = xp.concat([block_grams, tie_breaker[None, ...]])
        return cls(grams, eigenvalue_bound, None, block_grams, block_masks)

    def apply_grams(self, matrices: Array) -> Array:
        """Multiply each column j of `matrices` by A_j."""
        xp = get_namespace(matrices)
        return xp.moveaxis(xp.moveaxis(matrices, -1, -3) @ self.grams, -3, -1)

    def compute_half_gradient(self, rotations: Array) -> Array:
        linear_term = 0 if self.linear_term is None else self.linear_term[..., None, :, :]
        return self.apply_grams(rotations) - linear_term

    def compute_losses(self, rotations: Array) -> Array:
        """Return the (..., starts) losses, without the target's constant sum of squares."""
        xp = get_namespace(rotations)
        linear_term = 0 if self.linear_term is None else 2 * self.linear_term[..., None, :, :]
        return xp.sum(rotations * (self.apply_grams(rotations) - linear_term), axis=(-2, -1))

    def get_loss_tolerance(self) -> Array:
        """Return the (..., 1) rounding error of the losses."""
        return 8 * get_eps(self.grams) * self.eigenvalue_bound[..., None]

    def clip_eigenvalues(self, max_eigenvalue: Array) -> "RotationProblem":
        """Clip the eigenvalues of every A_j. A rotation that fits exactly still does."""
        xp = get_namespace(max_eigenvalue)
        limit = max_eigenvalue[..., None, None]
        eigenvalues, eigenvectors = get_backend(max_eigenvalue).eigh(self.grams)
        scaled_vectors = eigenvectors * (limit / clip_below(eigenvalues, limit))[..., None, :]
        linear_term = None
        if self.linear_term is not None:
            coordinates = eigenvectors.mT @ self.linear_term.mT[..., None]
            linear_term = (scaled_vectors @ coordinates)[..., 0].mT
        grams = (scaled_vectors * eigenvalues[..., None, :]) @ eigenvectors.mT
        eigenvalue_bound = xp.minimum(self.eigenvalue_bound, max_eigenvalue)
        return RotationProblem(grams, eigenvalue_bound, linear_term)


def compute_polar_factor(matrices: Array) -> Array:
    """Return the nearest matrices with orthonormal columns."""
    left, _, right = get_backend(matrices).svd(matrices, False)
    return left @ right


def apply_majorization_step(problem: RotationProblem, rotations: Array) -> Array:
    """Apply Kiers' step. It minimizes an upper bound of the loss, so the loss cannot increase."""
    bound = problem.eigenvalue_bound[..., None, None, None]
    return compute_polar_factor(bound * rotations - problem.compute_half_gradient(rotations))


@cache
def _build_pair_schedule(n_columns: int) -> Array:
    """Return a round-robin schedule: rounds of disjoint pairs i < j that cover every pair once.

    The shape is (rounds, 2, n_columns). A round holds the permutation that lists all i, all j and
    any unpaired column, followed by its inverse.
    """
    n_unpaired = n_columns % 2
    n_rounds = n_columns - 1 + n_unpaired
    rounds, offsets = np.indices((n_rounds, (n_rounds + 1) // 2))
    pairs = np.stack([rounds + offsets, rounds - offsets]) % n_rounds
    pairs[1, :, 0] = n_rounds
    permutations = np.hstack([*np.sort(pairs[..., n_unpaired:], axis=0), rounds[:, :n_unpaired]])
    return np.stack([permutations, np.argsort(permutations)], axis=1).astype(np.int32)


def _compute_gram_differences(problem: RotationProblem, i: Array, j: Array) -> tuple[Array, Array]:
    """Return A_i - A_j for each pair of columns, and the summed traces of its terms."""
    xp = get_namespace(i)
    if problem.block_grams is None:
        differences = xp.take(problem.grams, i, axis=-3)
        grams_j = xp.take(problem.grams, j, axis=-3)
        traces = xp.linalg.trace(differences) + xp.linalg.trace(grams_j)
        differences -= grams_j
        return differences, traces[..., None]
    # A block that both A_i and A_j contain cancels exactly, however large it is.
    contrasts = xp.take(problem.block_masks, i, axis=0) - xp.take(problem.block_masks, j, axis=0)
    is_tied = xp.astype(xp.all(contrasts == 0, axis=1, keepdims=True), contrasts.dtype)
    contrasts = xp.concat([contrasts, -is_tied], axis=1)
    traces = xp.abs(contrasts) @ xp.linalg.trace(problem.block_grams)[:, None]
    return xp.tensordot(contrasts, problem.block_grams, axes=1), traces


def _minimize_trigonometric_polynomial(c2: Array, s2: Array, c1: Array, s1: Array) -> Array:
    """Return the t that minimizes c2 cos 2t + s2 sin 2t + c1 cos t + s1 sin t.

    Newton's method starts from 0 and from the minima of the two harmonics.
    """
    xp = get_namespace(c2)
    start = xp.atan2(-s2, -c2) / 2
    angles = xp.stack([0 * start, start, start - np.pi, xp.atan2(-s1, -c1)])

    def evaluate_harmonics(angles: Array) -> tuple[Array, Array, Array]:
        cos = xp.cos(angles)
        sin = xp.sin(angles)
        cos2 = cos * cos - sin * sin
        sin2 = 2 * sin * cos
        derivative = 2 * (s2 * cos2 - c2 * sin2) + s1 * cos - c1 * sin
        return c2 * cos2 + s2 * sin2, c1 * cos + s1 * sin, derivative

    for _ in range(4):
        second_harmonic, first_harmonic, derivative = evaluate_harmonics(angles)
        # The lower bound limits the step where the curvature is small or negative.
        curvature = xp.maximum(-4 * second_harmonic - first_harmonic, 2 * xp.abs(derivative))
        angles = angles - derivative / xp.where(curvature > 0, curvature, 1.0)
    second_harmonic, first_harmonic, _ = evaluate_harmonics(angles)
    values = second_harmonic + first_harmonic
    best = xp.take_along_axis(angles, xp.argmin(values, axis=0, keepdims=True), axis=0)[0, ...]
    # The start at 0 wins ties; otherwise rounding errors would keep rotating flat planes.
    tolerance = 1e3 * get_eps(c2) * (xp.hypot(c2, s2) + xp.hypot(c1, s1))
    return xp.where(values[0, ...] <= xp.min(values, axis=0) + tolerance, angles[0, ...], best)


def _compute_jacobi_angles(
    problem: RotationProblem, i: Array, j: Array, x: Array, y: Array
) -> Array:
    """Return the optimal angles for the column pairs with indices `i` and `j`.

    `x` and `y` are those columns, with shape (..., pairs, starts, r). Rotating a pair by t changes
    the loss as c2 cos 2t + s2 sin 2t + c1 cos t + s1 sin t.
    """
    xp = get_namespace(x)
    differences, traces = _compute_gram_differences(problem, i, j)
    y_products = y @ differences
    c2 = (xp.vecdot(x, x @ differences) - xp.vecdot(y, y_products)) / 2
    s2 = xp.vecdot(x, y_products)
    if problem.linear_term is None:
        tolerance = 4 * get_eps(x) * traces
        return xp.where((xp.abs(s2) > tolerance) | (c2 > tolerance), xp.atan2(-s2, -c2) / 2, 0.0)
    linear_i = xp.take(problem.linear_term.mT, i, axis=-2)[..., None, :]
    linear_j = xp.take(problem.linear_term.mT, j, axis=-2)[..., None, :]
    c1 = -2 * (xp.vecdot(linear_i, x) + xp.vecdot(linear_j, y))
    s1 = -2 * (xp.vecdot(linear_i, y) - xp.vecdot(linear_j, x))
    linear_norm = xp.sum(xp.abs(problem.linear_term), axis=(-2, -1), keepdims=True)
    tolerance = 4 * get_eps(x) * (traces + 2 * linear_norm)
    angles = _minimize_trigonometric_polynomial(c2, s2, c1, s1)
    has_gradient = xp.abs(2 * s2 + s1) > tolerance
    is_concave = 4 * c2 + c1 > tolerance
    return xp.where(has_gradient | is_concave | (xp.abs(angles) > 1), angles, 0.0)


def apply_jacobi_sweep(problem: RotationProblem, rotations: Array) -> tuple[Array, Array]:
    """Rotate every pair of columns optimally. Also return each problem's largest angle."""
    backend = get_backend(rotations)
    xp = get_namespace(rotations)
    schedule = backend.from_host(_build_pair_schedule(rotations.shape[-1]), rotations)
    n_pairs = rotations.shape[-1] // 2

    def rotate_pairs(round_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, max_angle = carry
        order = schedule[round_index, 0, :]
        columns = xp.take(columns, order, axis=-3)
        x = columns[..., :n_pairs, :, :]
        y = columns[..., n_pairs : 2 * n_pairs, :, :]
        unpaired = columns[..., 2 * n_pairs :, :, :]
        angles = _compute_jacobi_angles(
            problem, order[:n_pairs], order[n_pairs : 2 * n_pairs], x, y
        )
        cos = xp.cos(angles)[..., None]
        sin = xp.sin(angles)[..., None]
        rotated = xp.concat([cos * x + sin * y, cos * y - sin * x, unpaired], axis=-3)
        columns = xp.take(rotated, schedule[round_index, 1, :], axis=-3)
        return columns, xp.maximum(max_angle, xp.max(xp.abs(angles), axis=(-2, -1)))

    columns = xp.moveaxis(rotations, -1, -3)
    max_angle = xp.zeros_like(problem.eigenvalue_bound)
    if problem.linear_term is not None:  # A plane rotation cannot change the sign of one column.
        has_wrong_sign = xp.vecdot(columns, problem.linear_term.mT[..., None, :]) < 0
        columns = xp.where(has_wrong_sign[..., None], -columns, columns)
    if n_pairs:
        columns, max_angle = backend.run_for_loop(
            rotate_pairs, (columns, max_angle), schedule.shape[0]
        )
    return xp.moveaxis(columns, -3, -1), max_angle


@cache
def _build_antisymmetric_basis(n_columns: int) -> Array:
    row_units, column_units = np.eye(n_columns)[np.array(np.triu_indices(n_columns, 1))]
    upper = row_units[:, :, None] * column_units[:, None]
    return upper - upper.mT


def _zero_negligible_curvatures(curvatures: Array) -> Array:
    """Zero the non-negative `curvatures` that are rounding errors relative to the largest."""
    xp = get_namespace(curvatures)
    max_curvature = xp.max(xp.abs(curvatures), axis=(-2, -1), keepdims=True)
    tolerance = _MIN_RELATIVE_CURVATURE_EPS * get_eps(curvatures) * max_curvature
    return xp.where(curvatures > tolerance, curvatures, 0.0)


def _solve_newton_system_directly(
    problem: RotationProblem, rotations: Array, multipliers: Array, gradient: Array
) -> Array:
    """Return the generator X. Negative curvature is treated as positive, to escape saddles."""
    xp = get_namespace(gradient)
    *batch_shape, n_columns, _ = gradient.shape
    expanded = rotations[..., None, :, :]
    forms = (
        expanded.mT @ problem.grams[..., None, :, :, :] @ expanded - multipliers[..., None, :, :]
    )
    # The axes are (column, row, basis element).
    generators = convert_like(_build_antisymmetric_basis(n_columns).transpose(2, 1, 0), gradient)
    basis = xp.reshape(generators, (n_columns * n_columns, -1))
    hessian = basis.mT @ xp.reshape(forms @ generators, (*batch_shape, *basis.shape))
    eigenvalues, eigenvectors = get_backend(gradient).eigh(hessian)
    curvatures = _zero_negligible_curvatures(xp.abs(eigenvalues[..., None, :]))
    coordinates = xp.reshape(gradient.mT, (*batch_shape, 1, -1)) @ basis @ eigenvectors
    steps = coordinates * reciprocal_or_zero(2 * curvatures)
    # Each eigendirection is clipped separately, so that a flat one does not shorten the others.
    steps = xp.clip(steps, -_MAX_NEWTON_ANGLE, _MAX_NEWTON_ANGLE)
    return xp.reshape(steps @ eigenvectors.mT @ basis.mT, gradient.shape)


def _solve_newton_system_by_cg(
    problem: RotationProblem, rotations: Array, multipliers: Array, gradient: Array
) -> Array:
    """Return the generator X, by conjugate gradients with a diagonal preconditioner."""
    xp = get_namespace(gradient)
    columns = rotations.mT[..., None, :, :]
    form_diagonals = (
        xp.vecdot(columns @ problem.grams[..., None, :, :, :], columns)
        - get_real_diagonal(multipliers)[..., None]
    )
    curvatures = _zero_negligible_curvatures(xp.abs(form_diagonals + form_diagonals.mT))
    preconditioner = reciprocal_or_zero(curvatures)

    def apply_hessian(direction: Array) -> Array:
        product = (
            rotations.mT @ problem.apply_grams(rotations @ direction) - multipliers @ direction
        )
        return product - product.mT

    return solve_truncated_cg(
        apply_hessian,
        lambda residual: residual * preconditioner,
        gradient,
        radius=_MAX_NEWTON_ANGLE,
        max_iter=10 * gradient.shape[-1],
    )


def apply_newton_step(problem: RotationProblem, rotations: Array) -> Array:
    """Apply a Newton step, halved up to seven times until the loss does not increase.

    At `rotations @ expm(X)`, for an antisymmetric generator X, the quadratic model of the loss is
    <gradient, X> + sum_j X_j^T F_j X_j, with the forms F_j = B^T A_j B - multipliers. Those are the
    Lagrange multipliers of the orthogonality constraint.
    """
    xp = get_namespace(rotations)
    half_gradient = rotations.mT @ problem.compute_half_gradient(rotations)
    multipliers = (half_gradient + half_gradient.mT) / 2
    gradient = half_gradient - half_gradient.mT
    if rotations.shape[-1] <= _MAX_DIRECT_SOLVE_COLUMNS:
        generator = _solve_newton_system_directly(problem, rotations, multipliers, gradient)
    else:
        generator = _solve_newton_system_by_cg(problem, rotations, multipliers, gradient)
    direction = rotations @ generator
    max_loss = problem.compute_losses(rotations) + problem.get_loss_tolerance()

    def try_step_length(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        accepted, length = carry
        trial = compute_polar_factor(rotations + length[..., None, None] * direction)
        is_accepted = (length > _MIN_STEP_LENGTH) & (problem.compute_losses(trial) <= max_loss)
        return select_by_mask(is_accepted, trial, accepted), xp.where(is_accepted, 0.0, length / 2)

    return run_while_loop(
        lambda carry: xp.any(carry[1] > _MIN_STEP_LENGTH),
        try_step_length,
        (rotations, xp.ones_like(max_loss)),
    )[0]
