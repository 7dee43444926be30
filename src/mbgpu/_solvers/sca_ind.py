"""SCA-IND of square blocks, by a damped Newton method.

Block k, `factors[k]`, is approximated by `U_k diag(scales[k]) shared^T`, with U_k orthogonal.

Alternating least squares converges slowly if a large block, feature or component leaves a rotation
to be determined by a small one. Newton steps do not depend on such scales. The damping of a step is
the gradient norm divided by a trust radius, which keeps the step's norm near that radius.
"""

from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    compute_row_dots,
    eye,
    get_eps,
    get_real_diagonal,
    reciprocal_or_zero,
)
from mbgpu._backends.loop import run_cond, run_solver, select_by_mask
from mbgpu._solvers.conjugate_gradients import solve_truncated_cg
from mbgpu._solvers.optimize import compute_inner_products
from mbgpu._solvers.rotation_steps import compute_polar_factor
from mbgpu._types import Array, Convergence

_MAX_DIRECT_SOLVE_COMPONENTS = 24  # The Hessian has R**4 entries.
_MAX_TRUST_RADIUS = 0.5
_MAX_NONMONOTONE_STEPS = 5
_MAX_STEPS_PER_START = 40


class SCAIndModel(NamedTuple):
    shared: Array  # (..., R, R)
    scales: Array  # (..., K, R), with columns of unit norm
    bases: Array  # (..., K, R, R): the optimal U_k for `shared` and `scales`
    loss: Array  # (...)

    @property
    def specific(self) -> Array:
        return self.bases * self.scales[..., None, :]


class _NewtonStep(NamedTuple):
    """The update to `scales**2 + 2 scales scale_steps` and about `shared @ expm(generator).T`.

    The loss is convex in the squared scales, and its valleys are straighter in them.
    """

    scale_steps: Array  # (..., K, R)
    generator: Array  # (..., R, R), with a zero diagonal
    predicted_decrease: Array  # (...): of the loss


class SCAIndState(NamedTuple):
    best_model: SCAIndModel
    model: SCAIndModel
    radius: Array
    n_nonmonotone_steps: Array  # Steps since `model` was `best_model`
    n_stalled_steps: Array  # Consecutive steps whose predicted decrease was within rounding error
    done: Array

    @property
    def loss(self) -> Array:
        return self.best_model.loss


def _project_factors(factors: Array, shared: Array) -> Array:
    return factors @ shared[..., None, :, :]


def apply_als_step(factors: Array, shared: Array, scales: Array) -> SCAIndModel:
    """Return the model after one iteration of alternating least squares."""
    xp = get_namespace(factors)
    projections = _project_factors(factors, shared)
    bases = compute_polar_factor(projections * scales[..., None, :])
    scales = xp.abs(compute_row_dots(bases.mT, projections.mT))
    scales = scales * reciprocal_or_zero(xp.linalg.vector_norm(scales, axis=-2, keepdims=True))
    shared = xp.sum(factors.mT @ bases * scales[..., None, :], axis=-3)
    bases = compute_polar_factor(_project_factors(factors, shared) * scales[..., None, :])
    residuals = bases.mT @ factors - scales[..., None] * shared.mT[..., None, :, :]
    return SCAIndModel(shared, scales, bases, xp.sum(residuals**2, axis=(-3, -2, -1)))


def _estimate_unresolved_loss(model: SCAIndModel) -> Array:
    """Return the loss uncertainty due to terms that are tiny relative to their block's largest.

    The Procrustes step squares the terms, so the direction of one below sqrt(eps) is arbitrary.
    """
    xp = get_namespace(model.loss)
    terms = model.scales**2 * compute_row_dots(model.shared.mT, model.shared.mT)[..., None, :]
    tolerance = 8 * get_eps(terms) * xp.max(terms, axis=-1, keepdims=True)
    return xp.sum(xp.minimum(terms, tolerance**2 * reciprocal_or_zero(terms)), axis=(-2, -1))


def _apply_newton_step(factors: Array, model: SCAIndModel, newton_step: _NewtonStep) -> SCAIndModel:
    scale_steps, generator, _ = newton_step
    xp = get_namespace(generator)
    identity = eye(generator.shape[-1], generator)
    cayley_transform = xp.linalg.solve(identity - generator / 2, identity + generator / 2)
    squared_scales = model.scales * xp.maximum(model.scales + 2 * scale_steps, model.scales / 16)
    return apply_als_step(factors, model.shared @ cayley_transform.mT, xp.sqrt(squared_scales))


class QuadraticModel:
    """Half of each block's gradient and Hessian for a `_NewtonStep`, with the U_k kept optimal.

    A block's variables form an (R, R) matrix, with its `scale_steps` on the diagonal and the
    `generator` off the diagonal.
    """

    def __init__(self, factors: Array, model: SCAIndModel) -> None:
        xp = get_namespace(factors)
        self.shared = model.shared[..., None, :, :]
        self.scales = model.scales[..., None]
        projections = _project_factors(factors, model.shared) * self.scales.mT
        left, singular_values, self.right_vectors = get_backend(factors).svd(projections, False)
        self.rotated_factors = left.mT @ factors
        sums_of_squares = xp.sum(factors**2, axis=(-2, -1), keepdims=True)
        tolerance = (1e3 * get_eps(factors)) ** 2 * sums_of_squares
        # The derivative of a polar factor divides by these sums of singular values.
        self.inverse_pair_sums = reciprocal_or_zero(
            singular_values[..., None] + singular_values[..., None, :] + tolerance
        )
        self.identity = eye(factors.shape[-1], factors)
        self.off_diagonal = 1 - self.identity
        self.weights = self.identity + self.off_diagonal * self.scales
        residuals = self.right_vectors * self.scales.mT @ self.shared.mT - self.rotated_factors
        self.unweighted_gradient = self._compute_residual_gradient(residuals)
        self.gradient = self.weights * self.unweighted_gradient

    def _compute_residual_gradient(self, residuals: Array) -> Array:
        """Return the unweighted gradient due to `residuals`, after U_k is optimized for them."""
        cross_product = residuals @ self.rotated_factors.mT
        basis_change = (cross_product - cross_product.mT) * self.inverse_pair_sums
        remainder = residuals - basis_change @ self.rotated_factors
        return self.right_vectors.mT @ remainder @ self.shared

    def apply_hessian(self, variables: Array) -> Array:
        """Multiply each block's Hessian by `variables`, which broadcast against `gradient`."""
        gradient = self.unweighted_gradient
        generator = variables * self.off_diagonal
        scale_steps = get_real_diagonal(variables)[..., None]
        product = self._compute_residual_gradient(
            self.right_vectors @ (self.weights * variables) @ self.shared.mT
        )
        # The remaining terms are the second derivatives of the parametrization.
        scaled_gradient = self.scales * gradient
        generator_terms = (
            scale_steps * gradient
            + (scaled_gradient @ generator.mT + generator.mT @ scaled_gradient) / 2
        )
        curvatures = get_real_diagonal(gradient)[..., None] * reciprocal_or_zero(self.scales)
        scale_terms = compute_row_dots(gradient, generator)[..., None] - curvatures * scale_steps
        return (
            self.weights * product
            + self.off_diagonal * generator_terms
            + self.identity * scale_terms
        )

    def compute_generator_hessian(self) -> Array:
        """Return the (..., R^2, R^2) Hessian in the generator, summed over the blocks.

        It is `apply_hessian` in closed form. The rows and columns that correspond to the diagonal
        of the generator are meaningless.
        """
        xp = get_namespace(self.right_vectors)
        *batch_shape, n_blocks, rank, _ = self.right_vectors.shape
        scaled_vectors = self.right_vectors * self.scales.mT
        projections = self.rotated_factors @ self.shared

        def compute_row_outer_products(x: Array, y: Array) -> Array:
            shape = (*batch_shape, n_blocks, rank, rank**2)
            return xp.reshape(x[..., None] * y[..., None, :], shape)

        def contract_over_blocks(x: Array, y: Array) -> Array:
            shape = (*batch_shape, n_blocks * rank, rank**2)
            product = xp.reshape(x, shape).mT @ xp.reshape(self.inverse_pair_sums @ y, shape)
            return xp.reshape(product, (*batch_shape, *[rank] * 4))

        # For the generator entries (a, b) and (c, d), each term is named by the order of its axes.
        term_acbd = -contract_over_blocks(
            compute_row_outer_products(scaled_vectors, scaled_vectors),
            compute_row_outer_products(projections, projections),
        )
        shared_gram = self.shared.mT @ self.shared
        scale_gram = xp.sum(self.scales**2 * self.identity, axis=-3)
        term_acbd += scale_gram[..., None, None] * shared_gram[..., None, :, :]

        mixed_products = compute_row_outer_products(scaled_vectors, projections)
        scaled_gradient = xp.sum(self.scales * self.unweighted_gradient, axis=-3) / 2
        term_adcb = (
            contract_over_blocks(mixed_products, mixed_products)
            + scaled_gradient[..., None, None] * self.identity
        )
        term_adcb += self.identity[..., None, None] * scaled_gradient[..., None, None, :, :]
        hessian = xp.moveaxis(term_acbd, -3, -2) + xp.moveaxis(term_adcb, (-3, -1), (-1, -3))
        return xp.reshape(hessian, (*batch_shape, rank**2, rank**2))


def _compute_scale_damping(quadratic: QuadraticModel, radius: Array) -> Array:
    """Return the (..., K, 1) damping of the scale steps, for a radius relative to the scales."""
    norm = get_namespace(radius).linalg.vector_norm
    gradient_norms = norm(get_real_diagonal(quadratic.gradient), axis=-1, keepdims=True)
    block_radii = radius[..., None, None] * norm(quadratic.scales, axis=-2)
    return gradient_norms * reciprocal_or_zero(block_radii)


def _compute_damped_inverse_root(hessian: Array, damping: Array) -> Array:
    """Return W with W W^T = inv(|hessian| + damping I). The absolute value escapes saddles."""
    xp = get_namespace(hessian)
    eigenvalues, eigenvectors = get_backend(hessian).eigh(hessian)
    tolerance = 8 * get_eps(hessian) * xp.max(xp.abs(eigenvalues), axis=-1, keepdims=True)
    inverse_eigenvalues = reciprocal_or_zero(xp.abs(eigenvalues) + tolerance + damping)
    return eigenvectors * xp.sqrt(inverse_eigenvalues)[..., None, :]


def _solve_damped_system(hessian: Array, damping: Array, gradient: Array) -> Array:
    """Solve `(hessian + damping I) x = gradient`.

    An eigendecomposition is expensive, and used only if negative curvature outweighs `damping / 2`.
    """
    xp = get_namespace(hessian)
    max_diagonal = xp.max(xp.abs(get_real_diagonal(hessian)), axis=-1, keepdims=True)
    tolerance = 8 * get_eps(hessian) * max_diagonal
    shift = (damping + tolerance)[..., None] * eye(hessian.shape[-1], hessian)

    def solve_by_eigendecomposition() -> Array:
        inverse_root = _compute_damped_inverse_root(hessian, damping)
        return inverse_root @ (inverse_root.mT @ gradient)

    is_convex = xp.all(get_real_diagonal(get_backend(hessian).cholesky(hessian + shift / 2)) > 0)
    return run_cond(
        is_convex, lambda: xp.linalg.solve(hessian + shift, gradient), solve_by_eigendecomposition
    )


def _solve_newton_system_directly(quadratic: QuadraticModel, radius: Array) -> _NewtonStep:
    """Eliminate the scale steps by a Schur complement, in time linear in the number of blocks."""
    xp = get_namespace(radius)
    *batch_shape, n_blocks, rank, _ = quadratic.gradient.shape
    off_diagonal = xp.reshape(quadratic.off_diagonal, (-1, 1))
    stacked_shape = (*batch_shape, n_blocks * rank, -1)
    unit_scale_steps = xp.reshape(
        quadratic.identity[:, None, :] * quadratic.identity,
        (rank, *[1] * len(batch_shape), 1, rank, rank),
    )
    scale_rows = xp.moveaxis(quadratic.apply_hessian(unit_scale_steps), 0, -3)  # Of the Hessian
    inverse_root = _compute_damped_inverse_root(
        get_real_diagonal(scale_rows), _compute_scale_damping(quadratic, radius)
    )
    coupling = inverse_root.mT @ xp.reshape(scale_rows, (*scale_rows.shape[:-2], -1))
    coupling = xp.reshape(coupling, stacked_shape) * off_diagonal.mT
    scale_gradient = inverse_root.mT @ get_real_diagonal(quadratic.gradient)[..., None]
    scale_gradient = xp.reshape(scale_gradient, stacked_shape)

    gradient = xp.reshape(xp.sum(quadratic.gradient, axis=-3), (*batch_shape, -1, 1)) * off_diagonal
    gradient -= coupling.mT @ scale_gradient
    hessian = quadratic.compute_generator_hessian() * (off_diagonal * off_diagonal.mT)
    schur_complement = hessian - coupling.mT @ coupling
    damping = xp.linalg.vector_norm(gradient, axis=-2) / radius[..., None]
    generator = -_solve_damped_system(schur_complement, damping, gradient) * off_diagonal
    scale_steps = -inverse_root @ xp.reshape(
        scale_gradient + coupling @ generator, (*batch_shape, n_blocks, rank, 1)
    )
    scale_decrease = compute_inner_products(scale_gradient, scale_gradient)
    return _NewtonStep(
        scale_steps[..., 0],
        xp.reshape(generator, (*batch_shape, rank, rank)),
        scale_decrease - compute_inner_products(gradient, generator),
    )


def _solve_newton_system_by_cg(quadratic: QuadraticModel, radius: Array) -> _NewtonStep:
    """Solve by conjugate gradients, for the R rows of the generator above the K of the scale steps.

    The preconditioner is the 2 x 2 Hessian that each pair of components would have if `shared` had
    orthogonal columns.
    """
    xp = get_namespace(radius)
    rank = quadratic.identity.shape[0]

    def pack_variables(block_variables: Array) -> Array:
        generator = xp.sum(block_variables, axis=-3) * quadratic.off_diagonal
        return xp.concat([generator, get_real_diagonal(block_variables)], axis=-2)

    gradient = pack_variables(quadratic.gradient)
    scale_damping = _compute_scale_damping(quadratic, radius)
    gradient_norm = xp.linalg.matrix_norm(gradient[..., :rank, :], ord=2)
    generator_damping = (gradient_norm / radius)[..., None, None]
    damping = xp.concat(
        [generator_damping * get_real_diagonal(quadratic.identity)[:, None], scale_damping], axis=-2
    )

    squared_norms = compute_row_dots(quadratic.shared.mT, quadratic.shared.mT)
    squared_scales = quadratic.scales**2
    terms = squared_scales * squared_norms[..., None]
    pair_weights = (
        squared_norms[..., None]
        * squared_norms[..., None, :]
        * reciprocal_or_zero(terms + terms.mT)
        * squared_scales
    )
    pair_diagonals = (
        xp.sum(pair_weights * squared_scales, axis=-3) * (1 + 16 * get_eps(radius))
        + generator_damping
    )
    pair_couplings = xp.sum(pair_weights * squared_scales.mT, axis=-3)
    inverse_determinants = quadratic.off_diagonal * reciprocal_or_zero(
        pair_diagonals * pair_diagonals.mT - pair_couplings**2
    )

    def precondition(residual: Array) -> Array:
        generator = residual[..., :rank, :]
        generator = pair_diagonals.mT * generator - pair_couplings * generator.mT
        scale_steps = residual[..., rank:, :] * reciprocal_or_zero(squared_norms + scale_damping)
        return xp.concat([generator * inverse_determinants, scale_steps], axis=-2)

    def apply_damped_hessian(direction: Array) -> Array:
        block_variables = (
            direction[..., None, :rank, :] + direction[..., rank:, None, :] * quadratic.identity
        )
        return pack_variables(quadratic.apply_hessian(block_variables)) + damping * direction

    solution = solve_truncated_cg(
        apply_damped_hessian, precondition, gradient, radius=radius, max_iter=20 * rank
    )
    predicted_decrease = -compute_inner_products(gradient, solution)
    return _NewtonStep(solution[..., rank:, :], solution[..., :rank, :], predicted_decrease)


@jit_compile
def init(factors: Array, shared: Array, scales: Array) -> SCAIndState:
    model = apply_als_step(factors, shared, scales)
    zero = get_namespace(factors).zeros_like(model.loss)
    return SCAIndState(model, model, zero + _MAX_TRUST_RADIUS, zero, zero, zero > 0)


def step(factors: Array, state: SCAIndState) -> SCAIndState:
    xp = get_namespace(factors)
    rounding_error = 8 * get_eps(factors) * xp.linalg.vector_norm(factors, axis=(-3, -2, -1))
    unresolved_loss = _estimate_unresolved_loss(state.best_model)
    loss_tolerance = rounding_error * (xp.sqrt(state.loss) + rounding_error) + unresolved_loss
    quadratic = QuadraticModel(factors, state.model)
    if factors.shape[-1] <= _MAX_DIRECT_SOLVE_COMPONENTS:
        newton_step = _solve_newton_system_directly(quadratic, state.radius)
    else:
        newton_step = _solve_newton_system_by_cg(quadratic, state.radius)
    model = _apply_newton_step(factors, state.model, newton_step)

    is_stalled = (newton_step.predicted_decrease <= loss_tolerance) & (
        state.n_nonmonotone_steps == 0
    )
    n_stalled_steps = xp.where(is_stalled, state.n_stalled_steps + 1, 0.0)
    # A long step exits a narrow, curved valley. The next few steps can still return to it.
    is_improved = model.loss <= state.loss + loss_tolerance
    is_rejected = ~is_improved & (state.n_nonmonotone_steps >= _MAX_NONMONOTONE_STEPS)
    best_model = select_by_mask(is_improved, model, state.best_model)
    radius = xp.where(
        is_improved, 2 * state.radius, xp.where(is_rejected, state.radius / 4, state.radius)
    )
    return SCAIndState(
        best_model,
        select_by_mask(is_rejected, best_model, model),
        xp.clip(radius, max=_MAX_TRUST_RADIUS),
        xp.where(is_improved | is_rejected, 0.0, state.n_nonmonotone_steps + 1),
        n_stalled_steps,
        # A single stalled step may have been damped by a large gradient that yields no decrease.
        done=(n_stalled_steps == 2) | (best_model.loss <= (4 * rounding_error) ** 2),
    )


def solve_sca_ind(
    factors: Array, shared: Array, scales: Array, max_iter: int
) -> tuple[SCAIndModel, Convergence]:
    """Return the local minimum from the start `shared` and `scales`, to rounding error."""
    state = init(factors, shared, scales)
    state, convergence = run_solver(
        step, factors, state, max_iter=max_iter, stage="sca-ind", criterion="loss"
    )
    return state.best_model, convergence


def select_initial_model(
    factors: Array, shared: Array, specific: Array, tolerance: float
) -> SCAIndModel:
    """Return the best model after a few steps from several starts, since the loss has local minima.

    `shared` and `specific` are the HO-GSVD of one problem's `factors`, which is the first start.
    The others are the GSVD of each of the three largest blocks against the rest. Of the models
    whose residual norms are within `tolerance` of the smallest, the first is returned.
    """
    xp = get_namespace(factors)
    grams = specific.mT @ specific
    largest_grams = xp.take(grams, xp.argsort(-xp.linalg.trace(grams))[:3], axis=0)
    identity = eye(shared.shape[0], shared)[None, ...]
    rotations = xp.concat([identity, get_backend(grams).eigh(largest_grams)[1]], axis=0)
    scales = xp.linalg.vector_norm(specific @ rotations[:, None, ...], axis=-2)
    models, _ = solve_sca_ind(factors, shared @ rotations, scales, _MAX_STEPS_PER_START)
    residual_norms = xp.sqrt(models.loss)
    best_index = xp.argmax(xp.astype(residual_norms <= xp.min(residual_norms) + tolerance, xp.int8))
    return SCAIndModel(*(field[best_index, ...] for field in models))
