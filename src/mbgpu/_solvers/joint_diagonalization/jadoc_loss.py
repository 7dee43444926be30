"""JADOC's loss, its gradient and its pairwise Hessian approximation.

The loss is 1/2 sum_k weights[k] sum_i phi(D_k[i, i]), plus a constant. For "logdet", phi = log d
with d = (1 - alpha) D[i, i] / mean + alpha. For "offdiag", phi = -D[i, i]**2 / 2, since a rotation
preserves the total sum of squares. That is the limit of "logdet" as alpha tends to 1, so alpha = 1
encodes "offdiag".

The traces are invariant under rotation, so any linear function may be added to phi. It is chosen so
that phi' is zero at the mean eigenvalue, which avoids cancellation in the loss and its gradient.

For the pair (i, j), let gap = D_k[i, i] - D_k[j, j] and off = D_k[i, j], and weight matrix k by
sqrt(curvatures[i, k] * curvatures[j, k]):

    G = -sum_k gap off      the gradient
    H = sum_k gap**2        the second derivative if the D_k were diagonal
    c = sum_k |off|**2      the off-diagonal sum of squares

A step rotates the pair by about -G / (H + 4 c). This is a regression of off on gap, so the angle
has the squared standard error c / (K (H + 4 c)). The ratio of the two is scale-invariant, so the
convergence test treats low-variance and high-variance directions equally.
"""

from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import (
    abs_squared,
    adjoint,
    cast,
    clip_below,
    compute_row_dots,
    eye,
    get_eps,
    zeros,
)
from mbgpu._solvers.joint_diagonalization.stacks import (
    ENTRY_ERROR_EPS,
    get_matrix_chunks,
    get_row_chunks,
    multiply_stack,
    reshape_last_axes,
    sum_weighted_rows,
    transpose_for_broadcast,
)
from mbgpu._types import Array

_DAMPING = 4.0
# Squared standard errors of a direction, in radians**2, between which its tolerance is relaxed.
_MIN_RELAXED_VARIANCE = 1e-3
_MAX_RELAXED_VARIANCE = 0.1
# Multiplications per step, (K + 5) N**3, below which the tolerance is tightened in proportion.
_REFERENCE_STEP_COST = 10 * 256**3


class DenseStack(NamedTuple):
    """The matrices C_k in full. A step costs K + 5 matrix products of size N.

    The D_k are never stored: the other methods take `products`, the result of `multiply`. The
    shapes omit the batch axes.
    """

    transposes: Array  # (k, n, n), so that [C_1 ... C_K] is a view.

    def multiply(self, rotation: Array) -> Array:
        """Return the (n, k, n) array whose [i, k] is row i of B C_k."""
        return multiply_stack(rotation, self.transposes)

    def compute_diagonals(self, products: Array, rotation: Array) -> Array:
        """Return the diagonals of the D_k, of shape (n, k)."""
        return compute_row_dots(products, rotation[..., None, :])

    def compute_squared_row_norms(self, products: Array) -> Array:
        """Return the squared row norms of the D_k, of shape (n, k)."""
        return compute_row_dots(products, products)

    def compute_weighted_sum(self, products: Array, rotation: Array, weights: Array) -> Array:
        """Return sum_k diag(weights[:, k]) D_k."""
        return sum_weighted_rows(weights, products) @ adjoint(rotation)

    def compute_entries(self, products: Array, rotation: Array, start: int, stop: int) -> Array:
        """Return D_k[start:stop, start:] for all k, of shape (stop - start, k, n - start)."""
        size = rotation.shape[-1]
        rows = reshape_last_axes(products[..., start:stop, :, :], 3, -1, size)
        entries = rows @ adjoint(rotation[..., start:, :])
        return reshape_last_axes(entries, 2, stop - start, -1, size - start)


class LowRankStack(NamedTuple):
    """S eigenpairs of each matrix, with the methods of `DenseStack`.

    With K S near N, the cost of a step is independent of K.
    """

    eigenvectors: Array  # (n, k * s)
    eigenvalues: Array  # (1, k, s)
    truncation_errors: Array  # (1, k): the mean squared entry of the discarded part.

    def multiply(self, rotation: Array) -> Array:
        """Return the (n, k, s) array whose [i, k] is row i of B times the eigenvectors of C_k."""
        return reshape_last_axes(rotation @ self.eigenvectors, 1, *self.eigenvalues.shape[-2:])

    def compute_diagonals(self, products: Array, rotation: Array) -> Array:
        return compute_row_dots(abs_squared(products), self.eigenvalues)

    def compute_squared_row_norms(self, products: Array) -> Array:
        return compute_row_dots(abs_squared(products), self.eigenvalues**2)

    def compute_weighted_sum(self, products: Array, rotation: Array, weights: Array) -> Array:
        left = products * self.eigenvalues
        left *= weights[..., None]
        return reshape_last_axes(left, 2, -1) @ adjoint(reshape_last_axes(products, 2, -1))

    def compute_entries(self, products: Array, rotation: Array, start: int, stop: int) -> Array:
        xp = get_namespace(rotation)
        left = xp.moveaxis(products[..., start:stop, :, :] * self.eigenvalues, -3, -2)
        right = xp.moveaxis(products[..., start:, :, :], -3, -2)
        return xp.moveaxis(left @ adjoint(right), -2, -3)


type MatrixStack = DenseStack | LowRankStack


def truncate_matrices(matrices: Array, rank: int) -> LowRankStack:
    """Return the `rank` eigenpairs of largest magnitude of each matrix."""
    xp = get_namespace(matrices)
    size = matrices.shape[-1]
    vector_chunks = []
    value_chunks = []
    error_chunks = []
    for chunk in get_matrix_chunks(matrices):
        negated_values, vectors = get_backend(matrices).eigh(-matrices[..., chunk, :, :])
        order = xp.argsort(-xp.abs(negated_values), axis=-1)
        kept_indices = order[..., :rank]
        discarded_values = xp.take_along_axis(negated_values, order, axis=-1)[..., rank:]
        error_chunks.append(xp.sum(discarded_values**2, axis=-1) / size**2)
        vectors = xp.take_along_axis(vectors, kept_indices[..., None, :], axis=-1)
        vector_chunks.append(reshape_last_axes(xp.moveaxis(vectors, -3, -2), 2, -1))
        kept_values = xp.take_along_axis(negated_values, kept_indices, axis=-1)
        value_chunks.append(-kept_values[..., None, :, :])
    return LowRankStack(
        eigenvectors=xp.concat(vector_chunks, axis=-1),
        eigenvalues=xp.concat(value_chunks, axis=-2),
        truncation_errors=xp.concat(error_chunks, axis=-1)[..., None, :],
    )


class LossTerms(NamedTuple):
    diagonals: Array  # (..., n, k): of the D_k.
    loss: Array  # (...)
    derivatives: Array  # (..., n, k): the weighted phi'.
    curvatures: Array  # (..., n, k): the weighted -phi''.


class Criterion(NamedTuple):
    """The loss's parameters.

    `weights` and `scales` are zero for inactive matrices and outside the joint range.
    """

    weights: Array  # (..., n, k), summing to 1 over k.
    scales: Array  # (..., n, k): (1 - alpha) / mean, or the matrices' scale factors for "offdiag".
    mean_eigenvalues: Array  # (..., 1, k)
    alpha: Array  # (..., 1, 1)
    n_active: Array  # (...): the number of active matrices.

    def shrink_diagonals(self, diagonals: Array) -> Array:
        """Return d of the "logdet" loss, or 1 for "offdiag"."""
        shrunk = clip_below(self.scales * diagonals + self.alpha, get_eps(diagonals) ** 2)
        return get_namespace(shrunk).where(self.alpha < 1, shrunk, 1.0)

    def sum_loss(self, phi: Array) -> Array:
        """Return the loss, given `phi` of every diagonal entry."""
        return get_namespace(phi).sum(self.weights * phi, axis=(-2, -1)) / 2

    def evaluate_loss(self, diagonals: Array) -> LossTerms:
        xp = get_namespace(diagonals)
        shrunk = self.shrink_diagonals(diagonals)
        deviations = self.scales * (self.mean_eigenvalues - diagonals)
        ratios = self.scales / shrunk
        phi = xp.where(self.alpha < 1, xp.log(shrunk) - (shrunk - 1), deviations**2 / -2)
        weighted_ratios = self.weights * ratios
        return LossTerms(
            diagonals, self.sum_loss(phi), weighted_ratios * deviations, weighted_ratios * ratios
        )


def compute_gradient(
    stack: MatrixStack, products: Array, rotation: Array, derivatives: Array
) -> Array:
    """Return G = F - F^H. Along B <- expm(t U) B, the loss has the slope <U, G> / 2."""
    weighted_sum = stack.compute_weighted_sum(products, rotation, derivatives)
    return weighted_sum - adjoint(weighted_sum)


def compute_hessian(criterion: Criterion, terms: LossTerms, damping_factor: Array) -> Array:
    """Return H + damping_factor @ damping_factor^T, computed as one matrix product.

    H[i, j] = -sum_k (D_k[i, i] - D_k[j, j]) (derivatives[i, k] - derivatives[j, k]) is the loss's
    second derivative for the pair (i, j) if the D_k were diagonal.
    """
    xp = get_namespace(damping_factor)
    centered = terms.diagonals - criterion.mean_eigenvalues
    row_terms = -xp.sum(centered * terms.derivatives, axis=-1, keepdims=True)
    ones = xp.ones_like(row_terms)
    left = xp.concat([centered, terms.derivatives, row_terms, ones, damping_factor], axis=-1)
    right = xp.concat([terms.derivatives, centered, ones, row_terms, damping_factor], axis=-1)
    return left @ right.mT


class PairwiseModel(NamedTuple):
    """The quadratic model of the loss for each pair of directions."""

    gradient: Array  # (..., n, n): G
    hessian: Array  # (..., n, n): H + 4 c
    step_error: Array  # (...): the largest step of any direction, comparable with `tol`.
    rounding_error: Array = None  # (...): the same for the step that rounding could mask.
    is_saddle: Array = None  # (..., n, n): the pairs that a 45-degree rotation would improve.


def _compute_max_step_error(
    loss_decreases: Array,
    off_diagonal_squares: Array,
    inverse_hessian: Array,
    error_sums: Array,
    n_active: Array,
) -> Array:
    """Return the largest ratio of a direction's squared step angle to its squared standard error.

    `loss_decreases` is |G|**2 / (H + 4 c), `off_diagonal_squares` is c, `inverse_hessian` is
    1 / (H + 4 c), and `error_sums` holds the row sums of c / (H + 4 c).

    Poorly determined directions drift for hundreds of steps without reducing the loss, so their
    ratios are scaled down. In a small problem, where steps are cheap, all ratios are scaled up.
    """
    xp = get_namespace(loss_decreases)
    n_active = n_active[..., None]
    relative_cost = (n_active + 5) * (loss_decreases.shape[-1] ** 3 / _REFERENCE_STEP_COST)
    relative_cost = xp.where(relative_cost < 1, relative_cost, 1.0)
    # The mean weights a row's pairs equally; the sum of squared angles detects a single wrong pair.
    ratios = xp.maximum(
        xp.mean(loss_decreases / off_diagonal_squares, axis=-1),
        compute_row_dots(loss_decreases, inverse_hessian) / (error_sums + get_eps(error_sums) ** 4),
    )
    variances = xp.where(
        error_sums < _MAX_RELAXED_VARIANCE * n_active, error_sums / n_active, _MAX_RELAXED_VARIANCE
    )
    relaxation = 1 + relative_cost * (variances / _MIN_RELAXED_VARIANCE)
    return xp.max(ratios / relaxation * (n_active / relative_cost), axis=-1)


def build_approximate_model(
    stack: MatrixStack, criterion: Criterion, products: Array, rotation: Array, terms: LossTerms
) -> PairwiseModel:
    """Return the model with each pair's c estimated from its two rows, without forming the D_k.

    It gives a descent direction but no reliable convergence test, because one high-variance
    direction dominates every row.
    """
    xp = get_namespace(rotation)
    size = rotation.shape[-1]
    eps = get_eps(rotation)
    gradient = compute_gradient(stack, products, rotation, terms.derivatives)
    row_totals = compute_row_dots(terms.curvatures, stack.compute_squared_row_norms(products))
    # The rounding error of H and of the subtraction below.
    rounding_floor = 16 * eps * xp.max(row_totals, axis=-1, keepdims=True) + eps**5
    row_sums = clip_below(row_totals - compute_row_dots(terms.curvatures, terms.diagonals**2), 0.0)
    mean_squares = ((row_sums + rounding_floor) / size)[..., None]
    hessian = xp.abs(compute_hessian(criterion, terms, xp.sqrt(_DAMPING * mean_squares)))
    hessian += rounding_floor[..., None]
    inverse_hessian = (1 - eye(size, hessian)) / hessian
    if isinstance(stack, LowRankStack):  # The truncation limits the accuracy of every direction.
        truncation_errors = compute_row_dots(terms.curvatures, stack.truncation_errors)
        mean_squares = mean_squares + truncation_errors[..., None]
    error_sums = mean_squares[..., 0] * xp.sum(inverse_hessian, axis=-1)
    loss_decreases = abs_squared(gradient) * inverse_hessian
    # Damp the few rows with large angles, so that they do not shorten the step of all the others.
    row_damping = clip_below(compute_row_dots(loss_decreases, inverse_hessian), 1.0) ** 0.25
    hessian *= row_damping[..., None] * row_damping[..., None, :]
    step_error = _compute_max_step_error(
        loss_decreases, mean_squares, inverse_hessian, error_sums, criterion.n_active
    )
    return PairwiseModel(gradient, hessian, step_error)


def build_exact_model(
    stack: MatrixStack,
    criterion: Criterion,
    products: Array,
    rotation: Array,
    terms: LossTerms,
    rounding_scales: Array,
) -> PairwiseModel:
    """Return the model with each pair's G, H and c computed from that pair's entries of the D_k.

    The rounding errors of a high-variance direction then do not affect a low-variance one.
    `rounding_scales`, of shape (..., n, k), are those of the D_k.
    """
    xp = get_namespace(rotation)
    weights = xp.sqrt(terms.curvatures)
    gradient, gap_squares, off_diagonal_squares = _compute_pairwise_sums(
        stack, products, rotation, terms.diagonals, weights
    )
    rounding_floor = _estimate_rounding_floor(terms.diagonals, weights, rounding_scales)
    floored_squares = off_diagonal_squares + rounding_floor
    hessian = gap_squares + _DAMPING * floored_squares
    loss_decreases = abs_squared(gradient / xp.sqrt(hessian))
    exceeds_rounding = xp.astype(loss_decreases > rounding_floor, loss_decreases.dtype)
    loss_decreases *= exceeds_rounding
    off_diagonal_mask = 1 - eye(rotation.shape[-1], hessian)
    inverse_hessian = off_diagonal_mask / hessian
    residual_squares = off_diagonal_squares
    if isinstance(stack, LowRankStack):
        truncation_errors = (weights * stack.truncation_errors) @ weights.mT
        residual_squares = off_diagonal_squares + truncation_errors
        floored_squares = floored_squares + truncation_errors
    error_sums = compute_row_dots(residual_squares, inverse_hessian)

    def compute_step_error(decreases: Array) -> Array:
        return _compute_max_step_error(
            decreases, floored_squares, inverse_hessian, error_sums, criterion.n_active
        )

    return PairwiseModel(
        gradient=gradient * exceeds_rounding,
        hessian=hessian,
        step_error=compute_step_error(loss_decreases),
        rounding_error=compute_step_error(rounding_floor * off_diagonal_mask),
        # With a smaller margin, rounding would mask the decrease of the loss.
        is_saddle=2 * off_diagonal_squares > gap_squares + 200 * rounding_floor,
    )


def _compute_pairwise_sums(
    stack: MatrixStack, products: Array, rotation: Array, diagonals: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return G, H and c, computed from the upper triangles of the D_k."""
    xp = get_namespace(rotation)
    *batch_shape, size, n_matrices = diagonals.shape
    column_diagonals = transpose_for_broadcast(diagonals)
    sqrt_column_weights = transpose_for_broadcast(xp.sqrt(weights))

    def sum_row_chunk(start: int, stop: int) -> list[Array]:
        entries = stack.compute_entries(products, rotation, start, stop)
        gaps = column_diagonals[..., start:] - diagonals[..., start:stop, :, None]
        entries *= sqrt_column_weights[..., start:]
        gaps *= sqrt_column_weights[..., start:]
        row_weights = weights[..., start:stop, None, :]
        sums = (
            cast(row_weights, entries.dtype) @ (gaps * entries),
            row_weights @ (gaps * gaps),
            row_weights @ abs_squared(entries),
        )
        padding_shape = (*batch_shape, stop - start, start)
        return [xp.concat([zeros(padding_shape, x), x[..., 0, :]], axis=-1) for x in sums]

    chunk_sums = [sum_row_chunk(start, stop) for start, stop in get_row_chunks(n_matrices, size)]
    gradient, gap_squares, off_diagonal_squares = (
        xp.triu(xp.concat(chunks, axis=-2), k=1) for chunks in zip(*chunk_sums, strict=True)
    )
    return (
        gradient - adjoint(gradient),
        gap_squares + gap_squares.mT,
        off_diagonal_squares + off_diagonal_squares.mT,
    )


def _estimate_rounding_floor(diagonals: Array, weights: Array, rounding_scales: Array) -> Array:
    """Return the c that results from the rounding errors of B and of the matrices alone."""
    xp = get_namespace(weights)
    relative_error = ENTRY_ERROR_EPS * get_eps(weights)
    rotation_errors = weights * (relative_error * diagonals) ** 2
    matrix_errors = weights * relative_error * rounding_scales
    left = xp.concat([rotation_errors, weights, matrix_errors], axis=-1)
    right = xp.concat([weights, rotation_errors, matrix_errors], axis=-1)
    rounding_floor = left @ right.mT
    rounding_floor += get_eps(weights) ** 5
    return rounding_floor
