"""Regularized iterative PCA (Josse and Husson 2012), for blocks with missing entries.

Samples are modeled as Gaussian with covariance L L^T + s I, where s is the noise variance (Tipping
and Bishop 1999). An iteration standardizes the blocks, sets the missing entries to their expected
values given their sample's observed entries x_o, which are L (L_o^T L_o + s I)^-1 L_o^T x_o, and
refits L and s. The observed entries are never modified, and an iteration multiplies them by three
thin matrices.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import (
    clip_below,
    compute_frobenius_norm,
    eye,
    get_eps,
    reciprocal_or_zero,
    subtract_product,
)
from mbgpu._backends.loop import run_cond
from mbgpu._solvers.incomplete import (
    IncompleteBlock,
    StandardizedBlock,
    constrain_loadings,
    standardize_block,
    update_imputed_values,
)
from mbgpu._types import Array, StaticString

_N_WARMUP_ITERATIONS = 10  # Without momentum, because the model still changes too fast for it
_SAMPLE_AXIS = 0
_FEATURE_AXIS = 1


class Problem(NamedTuple):
    blocks: list[IncompleteBlock]  # Standardized, with an initial value at each missing entry
    shared: StaticString  # "rows" concatenates the blocks horizontally, "columns" vertically.
    steps: tuple[StaticString, ...]  # Of "center", "scale" and "equalize", those to repeat
    tol: float  # For the norm of an iteration's change, relative to the weakest component's


class LowRankModel(NamedTuple):
    """A probabilistic PCA model with L = axes * signal_stds."""

    axes: Array  # (features, components), orthonormal
    signal_stds: Array  # (components,)
    noise_variance: Array
    noise_threshold: Array  # Singular values up to this count as noise.


class State(NamedTuple):
    updates: list[Array]  # For each block, the imputed values minus the initial ones
    blocks: list[StandardizedBlock]  # With the current imputed values
    model: LowRankModel
    # (features, 2 * size): `model.axes` and oversampled axes, then those of the previous iteration
    subspace: Array
    velocities: list[Array]
    momentum_count: Array  # Iterations since the momentum's restart; negative during the warm-up
    change_norm: Array  # Of the last iteration's change of the imputed values, without momentum
    min_change_norm: Array  # Over all iterations
    stalled_count: Array  # Iterations since `min_change_norm` decreased
    loss: Array
    done: Array


def estimate_signal_and_noise(
    singular_values: Array,
    residual_sum_of_squares: Any,
    n_samples: int,
    n_features: int,
    noise_threshold: Any = 0.0,
) -> tuple[Array, Array]:
    """Return the `signal_stds` and `noise_variance` of the model for a truncated SVD."""
    xp = get_namespace(singular_values)
    rank = singular_values.shape[0]
    noise_variance = residual_sum_of_squares / max(n_features - rank, 1) / max(n_samples - rank, 1)
    noise_variance = clip_below(noise_variance, noise_threshold**2 / n_samples)
    signal_variances = clip_below(singular_values**2 / n_samples - noise_variance, 0.0)
    return xp.sqrt(signal_variances), noise_variance


def _compute_row_outer_products(matrix: Array) -> Array:
    """Return each row's outer product with itself, flattened."""
    products = matrix[:, :, None] * matrix[:, None, :]
    return get_namespace(matrix).reshape(products, (matrix.shape[0], -1))


def compute_precision_matrices(observed_mask: Array, loadings: Array, ridge: Any) -> Array:
    """Return L_o^T L_o + ridge I for each row of `observed_mask`."""
    xp = get_namespace(loadings)
    rank = loadings.shape[1]
    grams = xp.reshape(observed_mask @ _compute_row_outer_products(loadings), (-1, rank, rank))
    return grams + ridge * eye(rank, loadings)


def _is_concatenated_along(problem: Problem, axis: int) -> bool:
    return axis == (_FEATURE_AXIS if problem.shared == "rows" else _SAMPLE_AXIS)


def _count_samples(problem: Problem) -> int:
    row_counts = [block.observed.shape[0] for block in problem.blocks]
    return sum(row_counts) if _is_concatenated_along(problem, _SAMPLE_AXIS) else row_counts[0]


def _split_by_block(problem: Problem, matrix: Array, axis: int) -> list[Array]:
    """Return each block's rows of `to_matrix`, which has one row per index of the data's `axis`."""
    if not _is_concatenated_along(problem, axis):
        return [matrix] * len(problem.blocks)
    offsets = accumulate((block.observed.shape[axis] for block in problem.blocks), initial=0)
    return [matrix[start:stop, :] for start, stop in pairwise(offsets)]


def _combine_products(problem: Problem, products: Iterable[Array], axis: int) -> Array:
    """Combine the blocks' `products`, whose rows follow `axis`, into that of all the data."""
    first, *others = products
    if _is_concatenated_along(problem, axis):
        return get_namespace(first).concat([first, *others], axis=0)
    return sum(others, first)


def _sum_inner_products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    return sum(get_namespace(x).sum(x * y) for x, y in zip(left, right, strict=True))


def _multiply_blocks(
    problem: Problem, blocks: list[StandardizedBlock], matrices: list[Array]
) -> tuple[Array, Array]:
    """Return the products of the observed entries, and of the imputed ones, with `matrices`."""
    observed = map(StandardizedBlock.multiply_observed, blocks, matrices)
    imputed = map(StandardizedBlock.multiply_imputed, blocks, matrices)
    return (
        _combine_products(problem, observed, _SAMPLE_AXIS),
        _combine_products(problem, imputed, _SAMPLE_AXIS),
    )


def _compute_expected_values(
    problem: Problem, blocks: list[StandardizedBlock], model: LowRankModel
) -> list[Array]:
    """Return, for each block, the expected values of its missing entries under `model`."""
    xp = get_namespace(model.axes)
    rank = model.axes.shape[1]
    loadings = model.axes * model.signal_stds
    min_ridge = (get_eps(loadings) * compute_frobenius_norm(loadings)) ** 2 / 100
    ridge = clip_below(model.noise_variance, xp.where(min_ridge > 0, min_ridge, 1.0))
    missing_entries = [block.missing for block in problem.blocks]
    factors = [block.factors for block in blocks]
    block_loadings = _split_by_block(problem, loadings, _FEATURE_AXIS)
    block_loadings = list(map(constrain_loadings, block_loadings, problem.blocks, factors))
    grams = (
        missing.multiply_observed_mask(_compute_row_outer_products(matrix))
        for missing, matrix in zip(missing_entries, block_loadings, strict=True)
    )
    precision = xp.reshape(_combine_products(problem, grams, _SAMPLE_AXIS), (-1, rank, rank))
    # Each component's damping is proportional to its precision, or the rounding errors of strong
    # components would dominate weak ones. Damping toward the current scores keeps the fixed point.
    damping = 4 * get_eps(loadings) * (xp.linalg.diagonal(precision) + ridge)
    observed_products, imputed_products = _multiply_blocks(problem, blocks, block_loadings)
    current_scores = (observed_products + imputed_products) / (model.signal_stds**2 + ridge)
    precision = precision + (ridge + damping[..., None]) * eye(rank, loadings)
    right_hand_sides = (observed_products + damping * current_scores)[..., None]
    scores = xp.linalg.solve(precision, right_hand_sides)[..., 0]
    block_scores = _split_by_block(problem, scores, _SAMPLE_AXIS)
    return [
        missing.select_product(left, right)
        for missing, left, right in zip(missing_entries, block_scores, block_loadings, strict=True)
    ]


def _refit_model(problem: Problem, state: State) -> State:
    """Update the model by one step of subspace iteration, which suffices as blocks change slowly.

    The subspace spans the axes of two iterations. That acts as momentum if there is no eigengap
    after the last component.
    """
    xp = get_namespace(state.subspace)
    blocks = state.blocks
    n_features, rank = state.model.axes.shape
    n_axes = state.subspace.shape[1] // 2
    observed_products, imputed_products = _multiply_blocks(
        problem, blocks, _split_by_block(problem, state.subspace, _FEATURE_AXIS)
    )
    basis = xp.linalg.qr(observed_products + imputed_products)[0]
    products = map(StandardizedBlock.rmatmat, blocks, _split_by_block(problem, basis, _SAMPLE_AXIS))
    projected = _combine_products(problem, products, _FEATURE_AXIS)
    axes, singular_values, rotation = get_backend(basis).svd(projected, False)
    subspace = xp.concat([axes[:, :n_axes], state.subspace[:, :n_axes]], axis=1)
    axes = axes[:, :rank]
    singular_values = singular_values[:rank]
    scores = basis @ rotation[:rank, :].mT

    def sum_squared_residuals() -> Array:
        block_scores = _split_by_block(problem, scores * singular_values, _SAMPLE_AXIS)
        block_axes = _split_by_block(problem, axes, _FEATURE_AXIS)
        return sum(
            compute_frobenius_norm(subtract_product(block.to_dense(), left, right.mT)) ** 2
            for block, left, right in zip(blocks, block_scores, block_axes, strict=True)
        )

    eps = get_eps(basis)
    total = sum(block.compute_sum_of_squares() for block in blocks)
    explained = xp.sum(singular_values**2)
    # A small difference of sums of squares would be dominated by rounding error.
    is_accurate = total - explained > eps**0.25 * total
    is_implicit = any(block.is_implicit for block in problem.blocks)
    residual = run_cond(
        is_accurate | is_implicit, lambda: clip_below(total - explained, 0.0), sum_squared_residuals
    )
    # A component no larger than the remaining imputation error would fit that error and preserve
    # it. So it counts as noise until the imputed values change by less than its singular value.
    threshold = state.model.noise_threshold
    threshold = xp.minimum(xp.maximum(2 * state.change_norm, threshold / 4), 0.9 * threshold)
    threshold = xp.where(threshold > 0, threshold, singular_values[0] / 2)
    threshold = xp.maximum(threshold, 4 * eps * xp.sqrt(explained))
    signal_stds, noise_variance = estimate_signal_and_noise(
        singular_values, residual, basis.shape[0], n_features, threshold
    )
    model = LowRankModel(axes, signal_stds, noise_variance, threshold)
    return state._replace(model=model, subspace=subspace)


def _update_and_standardize(problem: Problem, updates: list[Array]) -> list[StandardizedBlock]:
    """Add `updates` to the initial imputed values, and repeat the standardization.

    With shared columns, the other blocks determine the loadings however far one is scaled down.
    Imputed values then grow with the standard deviation that they increase, and diverge unless it
    is bounded.
    """
    is_bounded = problem.shared == "columns"
    return [
        standardize_block(
            update_imputed_values(block, update), problem.steps, block if is_bounded else None
        )
        for block, update in zip(problem.blocks, updates, strict=True)
    ]


def _compute_momentum_factor(momentum_count: Array) -> Array:
    return clip_below(momentum_count, 0.0) / (clip_below(momentum_count, 0.0) + 3)


def impute_step(problem: Problem, state: State) -> State:
    """Update the imputed values under a fixed model, as for new samples."""
    xp = get_namespace(state.loss)
    blocks = state.blocks
    model = state.model
    expected = _compute_expected_values(problem, blocks, model)
    changes = [values - block.imputed for values, block in zip(expected, blocks, strict=True)]

    change_norm = xp.sqrt(_sum_inner_products(changes, changes))
    min_variance = xp.min(model.signal_stds) ** 2 + model.noise_variance
    min_singular_value = xp.sqrt(_count_samples(problem) * min_variance)
    stalled_count = xp.where(change_norm < state.min_change_norm, 0.0, state.stalled_count + 1)
    # The longer `change_norm` has not decreased, the more of it is attributed to rounding errors.
    data_norm = xp.sqrt(sum(block.compute_sum_of_squares() for block in blocks))
    rounding_tolerance = (stalled_count / 3) ** 2 * get_eps(data_norm) * data_norm
    done = change_norm <= xp.maximum(problem.tol * min_singular_value, rounding_tolerance)

    # Nesterov's momentum, restarted when the change opposes the velocity.
    restart = (state.momentum_count > 0) & (_sum_inner_products(changes, state.velocities) <= 0)
    momentum_count = xp.where(restart, 0.0, state.momentum_count)
    momentum = _compute_momentum_factor(momentum_count)
    next_momentum = _compute_momentum_factor(momentum_count + 1)
    velocities = [
        change + momentum * velocity
        for change, velocity in zip(changes, state.velocities, strict=True)
    ]
    is_running = xp.astype(~done, data_norm.dtype)
    updates = [
        update + block.unscale_changes((change + next_momentum * velocity) * is_running)
        for update, block, change, velocity in zip(
            state.updates, blocks, changes, velocities, strict=True
        )
    ]
    return State(
        updates,
        _update_and_standardize(problem, updates),
        model,
        state.subspace,
        velocities,
        momentum_count=momentum_count + 1,
        change_norm=change_norm,
        min_change_norm=xp.minimum(change_norm, state.min_change_norm),
        stalled_count=stalled_count,
        loss=change_norm * reciprocal_or_zero(min_singular_value),
        done=done,
    )


def fit_step(problem: Problem, state: State) -> State:
    """Update the imputed values, then the model. The last iteration keeps the model it used."""
    new_state = impute_step(problem, state)
    return run_cond(new_state.done, lambda: new_state, lambda: _refit_model(problem, new_state))


@jit_compile
def init(problem: Problem, model: LowRankModel) -> State:
    """Return the initial state for new samples, under a fitted `model`."""
    xp = get_namespace(model.axes)
    zero = xp.zeros_like(model.noise_variance)
    zero_updates = [xp.zeros_like(block.imputed) for block in problem.blocks]
    return State(
        zero_updates,
        _update_and_standardize(problem, zero_updates),
        model,
        subspace=model.axes,
        velocities=zero_updates,
        momentum_count=zero - _N_WARMUP_ITERATIONS,
        change_norm=zero,
        min_change_norm=zero + xp.inf,
        stalled_count=zero,
        loss=zero,
        done=zero > 0,
    )


@jit_compile
def init_fit(problem: Problem, axes: Array, random_columns: Array) -> State:
    """Return the initial state for a fit.

    `axes` are the leading axes at the initial imputation. `random_columns` complete `subspace`.
    """
    xp = get_namespace(axes)
    zero = xp.zeros_like(axes[0, 0])
    state = init(problem, LowRankModel(axes, axes[0, :], zero, zero))
    return _refit_model(problem, state._replace(subspace=xp.concat([axes, random_columns], axis=1)))
