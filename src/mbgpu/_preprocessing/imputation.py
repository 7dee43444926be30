"""Imputation of missing entries by probabilistic PCA: conversion to and from the solver's form.

A sparse block whose dense copy would exceed the memory budget stays sparse. The solver then keeps
only its missing entries, on the host, and reads the others through products.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy.sparse.linalg import LinearOperator

from mbgpu._backends import check_memory_requirement, get_namespace, is_array, jit_compile, to_numpy
from mbgpu._backends.arrays import (
    clip_below,
    compute_column_norms,
    convert_like,
    generate_gaussian_matrix,
    get_host_dtype,
    reciprocal_or_zero,
    take,
    to_device,
    to_host,
    zeros,
)
from mbgpu._backends.loop import Step, run_solver
from mbgpu._backends.registry import map_leaves
from mbgpu._blocks import Block, DenseBlock, VStackBlock
from mbgpu._blocks.sparse import (
    create_sparse_block,
    find_missing,
    is_large_sparse,
    replace_missing,
    to_scipy,
    zero_entries,
)
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._preprocessing.compositions import ZeroReplacement
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.preprocessor import (
    PreprocessedBlock,
    PreprocessingConfig,
    Preprocessor,
    apply_preprocessor,
    fit_preprocessors,
)
from mbgpu._solvers import imputation as solver
from mbgpu._solvers.incomplete import (
    CompositionState,
    IncompleteBlock,
    IndexedEntries,
    create_missing_entries,
    split_observed_entries,
)
from mbgpu._types import Array, Callback, ConvergenceWarning, StaticString, warn
from mbgpu._validation.arguments import find_first_true
from mbgpu._validation.tables import Table

_MAX_ITER = 1000
_N_OVERSAMPLES = 3  # Axes that are iterated beyond the requested components
_TOLERANCE = 1e-6  # Of an iteration's update, relative to the weakest component


class PPCAModel(NamedTuple):
    """A probabilistic PCA model of preprocessed blocks, on the host."""

    loadings: list[Array]  # One matrix for each block for shared rows, or else a single one
    noise_variance: float

    @classmethod
    def from_stacked(
        cls, loadings: Array, noise_variance: Array, feature_counts: Sequence[int]
    ) -> "PPCAModel":
        return cls(np.split(loadings, np.cumsum(feature_counts)[:-1]), float(noise_variance))


# The model of a single block, and the preprocessing that it assumes.
type EntryImputer = tuple[Preprocessor, PPCAModel]


def _stays_sparse(labeled: LabeledBlock, logratio: bool) -> bool:
    """Log-ratios are dense, and a missing part changes all those of its row."""
    return not logratio and is_large_sparse(labeled.block)


def _check_memory(blocks: Sequence[LabeledBlock], logratios: Sequence[bool]) -> None:
    n_dense_entries = sum(
        math.prod(labeled.block.shape)
        for labeled, logratio in zip(blocks, logratios, strict=True)
        if not _stays_sparse(labeled, logratio)
    )
    check_memory_requirement(
        11 * n_dense_entries, blocks[0].block.prototype, "fill in or drop the missing cells first"
    )


def _raise_unobserved_feature(table: Table, index: int) -> NoReturn:
    raise ValueError(
        f"Feature {table.format_feature(index)} of block {table.name!r} is missing (NaN) in every "
        "sample. Drop it."
    )


def get_missing_mask(labeled: LabeledBlock, preprocessor: Preprocessor) -> Array:
    """Return the preprocessed block's mask of missing entries, in CSR form if it stays sparse."""
    if _stays_sparse(labeled, preprocessor.is_compositional):
        return find_missing(labeled.block)
    mask = get_namespace(labeled.block.prototype).isnan(labeled.block.to_dense())
    return mask if preprocessor.kept_indices is None else take(mask, preprocessor.kept_indices)


def zero_unobserved_columns(labeled: LabeledBlock) -> LabeledBlock:
    """Return a copy with zeros in the columns that are all NaN, which makes them constant."""
    table, block = labeled
    if is_large_sparse(block):
        is_unobserved = find_missing(block).sum(axis=0) == block.shape[0]
        return LabeledBlock(table, replace_missing(block, np.where(is_unobserved, 0, np.nan)))
    values = block.to_dense()
    xp = get_namespace(block.prototype)
    return LabeledBlock(table, DenseBlock(xp.where(xp.all(xp.isnan(values), axis=0), 0.0, values)))


def _compute_observed_means(block: Block) -> Array:
    """Return each sparse column's mean over its observed entries, or NaN if it has none."""
    observed_counts = block.shape[0] - find_missing(block).sum(axis=0)
    means = to_host(replace_missing(block, np.zeros(block.shape[1])).compute_column_means())
    return means * block.shape[0] / np.where(observed_counts > 0, observed_counts, np.nan)


@jit_compile
def _fill_with_means(
    values: Array, means: Array | None, min_proportion: float, *, logratio: bool
) -> Array:
    """Replace NaN by `means`, or else by the observed means; for a composition, row-scaled."""
    xp = get_namespace(values)
    is_missing = xp.isnan(values)
    is_observed = xp.astype(~is_missing, values.dtype)
    observed = xp.where(is_missing, 0.0, values)
    if not logratio:
        if means is None:
            means = xp.sum(observed, axis=0) / xp.sum(is_observed, axis=0)
        return xp.where(is_missing, means, values)
    # A negative part raises later, and the error must name that entry and not an imputed one.
    observed = clip_below(observed, 0.0)
    totals = xp.sum(observed, axis=1, keepdims=True)
    if means is None:
        means = xp.sum(observed * reciprocal_or_zero(totals), axis=0) / xp.sum(is_observed, axis=0)
        means = clip_below(means, min_proportion)
    estimates = means * totals * reciprocal_or_zero(is_observed @ means[:, None])
    return xp.where(is_missing, estimates, values)


def initialize_missing(
    labeled: LabeledBlock,
    logratio: bool,
    preprocessor: Preprocessor | None = None,
    replacement: ZeroReplacement | None = None,
) -> LabeledBlock:
    """Replace missing entries by feature means: those of `preprocessor`, or the observed ones."""
    table, block = labeled
    if math.isfinite(block.norm):
        return labeled
    if _stays_sparse(labeled, logratio):
        means = preprocessor.means if preprocessor else _compute_observed_means(block)
        if np.isnan(means).any():
            _raise_unobserved_feature(table, int(np.isnan(means).argmax()))
        return LabeledBlock(table, replace_missing(block, means))
    if block.sparse:
        _check_memory([labeled], [logratio])
    values = block.to_dense()
    xp = get_namespace(block.prototype)
    means = None
    if preprocessor is not None:
        means = to_device(preprocessor.inverse_transform(0 * preprocessor.means[None])[0], values)
    elif index := find_first_true(xp.all(xp.isnan(values), axis=0)):
        _raise_unobserved_feature(table, index[0])
    # Updates are multiplicative, so a part that only other blocks have must start above zero.
    min_proportion = float(np.min(replacement.proportions)) if replacement else 0.0
    filled = _fill_with_means(values, means, min_proportion, logratio=logratio)
    return LabeledBlock(table, DenseBlock(filled))


def _build_composition(
    initialized: LabeledBlock, preprocessor: Preprocessor
) -> CompositionState | None:
    if not preprocessor.is_compositional:
        return None
    values = initialized.take_columns(preprocessor.kept_indices).block.to_dense()
    xp = get_namespace(initialized.block.prototype)
    totals = xp.sum(values, axis=1, keepdims=True)
    proportions = xp.where(totals > 0, values * reciprocal_or_zero(totals), 1 / values.shape[1])
    return CompositionState(to_device(preprocessor.factors, values), proportions)


def _build_sparse_incomplete(preprocessed: Block, missing_mask: Any) -> IncompleteBlock:
    """Return the solver's form of `preprocessed`, which has initial values at `missing_mask`."""
    prototype = preprocessed.prototype
    n_samples = preprocessed.shape[0]
    dtype = get_host_dtype(prototype)
    entries = IndexedEntries(missing_mask)
    observed = zero_entries(preprocessed, missing_mask)

    def multiply(matrix: Array) -> Array:
        return to_numpy(observed.matmat(to_device(matrix, prototype)))

    def multiply_transposed(matrix: Array) -> Array:
        return to_numpy(observed.rmatmat(to_device(matrix, prototype)))

    operator = LinearOperator(
        preprocessed.shape, multiply, matmat=multiply, rmatmat=multiply_transposed, dtype=dtype
    )
    counts = n_samples - missing_mask.sum(axis=0)
    means = to_host(observed.compute_column_means()) * n_samples * reciprocal_or_zero(counts)
    squares = np.maximum(to_host(observed.compute_column_sums_of_squares()) - counts * means**2, 0)
    return IncompleteBlock(
        imputed=preprocessed.take_entries(entries.rows, entries.columns).astype(dtype),
        observed=operator,
        missing=entries,
        observed_counts=counts.astype(dtype),
        means=means.astype(dtype),
        sums_of_squares=squares.astype(dtype),
        composition=None,
    )


def _build_incomplete(
    labeled: LabeledBlock, initialized: LabeledBlock, preprocessor: Preprocessor, n_components: int
) -> tuple[IncompleteBlock, Block]:
    """Return the solver's form of the preprocessed block, and that block.

    The entries of constant features are not imputed.
    """
    preprocessed = apply_preprocessor(initialized, preprocessor)
    if _stays_sparse(labeled, preprocessor.is_compositional):
        mask = get_missing_mask(labeled, preprocessor)
        mask.data &= preprocessor.factors[mask.indices] != 0
        mask.eliminate_zeros()
        preprocessed.norm = math.sqrt(to_host(preprocessed.compute_column_sums_of_squares()).sum())
        return _build_sparse_incomplete(preprocessed, mask), preprocessed
    values = preprocessed.to_dense()
    is_varying = to_device(preprocessor.factors != 0, values) > 0
    mask = get_missing_mask(labeled, preprocessor) & is_varying
    composition = None if initialized is labeled else _build_composition(initialized, preprocessor)
    return split_observed_entries(
        values, create_missing_entries(mask, values, n_components), composition
    ), DenseBlock(values)


def _build_problem(
    blocks: Sequence[LabeledBlock],
    initialized: Sequence[LabeledBlock],
    preprocessors: Sequence[Preprocessor],
    n_components: int,
    shares_rows: bool,
    step_names: Sequence[str] = (),
) -> tuple[solver.Problem, list[Block]]:
    """Return the problem, on the host if any block stays sparse, and the preprocessed blocks."""
    pairs = [
        _build_incomplete(*arguments, n_components)
        for arguments in zip(blocks, initialized, preprocessors, strict=True)
    ]
    incomplete_blocks = [block for block, _ in pairs]
    if any(block.is_implicit for block in incomplete_blocks):
        incomplete_blocks = map_leaves(
            lambda leaf: to_numpy(leaf) if is_array(leaf) else leaf, incomplete_blocks
        )
    shared = StaticString("rows" if shares_rows else "columns")
    steps = tuple(map(StaticString, step_names))
    problem = solver.Problem(incomplete_blocks, shared, steps, _TOLERANCE)
    return problem, [preprocessed for _, preprocessed in pairs]


def _compute_initial_axes(
    blocks: list[Block], n_components: int, shares_rows: bool
) -> tuple[Array, Array]:
    """Return the leading axes of the concatenated blocks, and additional random ones."""
    stacked = VStackBlock([block.transposed() if shares_rows else block for block in blocks])
    concatenated = stacked.transposed() if shares_rows else stacked
    n_features = concatenated.shape[1]
    if concatenated.norm:
        axes = compute_leading_subspace(concatenated, n_components)
    else:
        axes = zeros((n_features, 1), stacked.prototype)
    n_axes = min(axes.shape[1] + _N_OVERSAMPLES, *concatenated.shape)
    random_shape = n_features, 2 * n_axes - axes.shape[1]
    return axes, generate_gaussian_matrix(random_shape, stacked.prototype)


def _apply_updates(
    labeled: LabeledBlock,
    initialized: LabeledBlock,
    preprocessor: Preprocessor,
    incomplete_block: IncompleteBlock,
    updates: Array,
) -> LabeledBlock:
    """Add `updates`, in preprocessed units, to the initial values of the missing entries."""
    if initialized is labeled:
        return labeled
    table, block = initialized
    entries = incomplete_block.missing
    updates = updates * entries.broadcast_by_column(
        to_device(preprocessor.inverse_factors, updates)
    )
    if incomplete_block.is_implicit:
        updated = to_scipy(block) + entries.to_matrix(updates)
        return LabeledBlock(table, create_sparse_block(updated, block.prototype))
    values = block.to_dense()
    xp = get_namespace(values)
    change = convert_like(entries.to_dense(updates), values)
    if preprocessor.kept_indices is not None:  # A dropped part takes a column of zeros.
        n_kept = len(preprocessor.kept_indices)
        indices = preprocessor.insert_dropped_features(1 + np.arange(n_kept))
        change = take(xp.concat([xp.zeros_like(change[:, :1]), change], axis=1), indices)
    updated = values * xp.exp(change) if preprocessor.is_compositional else values + change
    return LabeledBlock(table, DenseBlock(updated))


def _run_imputation(
    step: Step, problem: solver.Problem, state: solver.State, callback: Callback | None
) -> tuple[list[Array], solver.LowRankModel]:
    """Return the updates of each block's missing entries, and the model."""
    state, convergence = run_solver(
        step,
        problem,
        state,
        max_iter=_MAX_ITER,
        stage="missing cells",
        criterion="residual",
        callback=callback,
    )
    if not convergence.converged:
        warn(
            f"The imputation of missing cells did not converge in {_MAX_ITER} iterations. Lower "
            "n_components.",
            ConvergenceWarning,
        )
    return state.updates, state.model


def fit_imputation(
    blocks: Sequence[LabeledBlock],
    configs: Sequence[PreprocessingConfig],
    replacements: list[ZeroReplacement | None],
    n_components: int,
    shares_rows: bool,
    callback: Callback | None,
) -> tuple[list[LabeledBlock], list[PreprocessedBlock], PPCAModel]:
    """Return the imputed training blocks, their preprocessing, and the model for new samples."""
    _check_memory(blocks, [config.logratio for config in configs])
    initialized = [
        initialize_missing(labeled, config.logratio, replacement=replacement)
        for labeled, config, replacement in zip(blocks, configs, replacements, strict=True)
    ]
    # The zero replacement is fitted first, because imputed values would lower it.
    initial_fits = fit_preprocessors(initialized, configs, replacements)
    preprocessors = [fit.preprocessor for fit in initial_fits]
    initial_scale = initial_fits[0].scale_factor
    step_names = [name for name in ("center", "scale", "equalize") if getattr(configs[0], name)]
    problem, initial_blocks = _build_problem(
        blocks, initialized, preprocessors, n_components, shares_rows, step_names
    )
    initial_axes = [
        convert_like(axes, problem.blocks[0].imputed)
        for axes in _compute_initial_axes(initial_blocks, n_components, shares_rows)
    ]
    state = solver.init_fit(problem, *initial_axes)
    del initial_fits, initial_blocks
    updates, model = _run_imputation(solver.fit_step, problem, state, callback)

    imputed = list(map(_apply_updates, blocks, initialized, preprocessors, problem.blocks, updates))
    replacements = [preprocessor.zero_replacement for preprocessor in preprocessors]
    preprocessed = fit_preprocessors(imputed, configs, replacements)
    axes, stds, noise_variance, _ = map(to_host, model)
    ratio = initial_scale / preprocessed[0].scale_factor
    feature_counts = [len(preprocessor.means) for preprocessor in preprocessors]
    ppca = PPCAModel.from_stacked(
        axes * stds * ratio, noise_variance * ratio**2, feature_counts[: None if shares_rows else 1]
    )
    return imputed, preprocessed, ppca


def fit_ppca(block: Block, n_components: int) -> PPCAModel:
    """Fit the model for new samples to a preprocessed block that has no missing entries."""
    if not block.norm:
        return PPCAModel([np.zeros((block.shape[1], 1))], 1.0)
    axes = compute_leading_subspace(block, n_components)
    singular_values = to_host(compute_column_norms(block.matmat(axes)))
    residual = np.asarray(block.norm**2 - np.sum(singular_values**2))
    stds, noise_variance = solver.estimate_signal_and_noise(singular_values, residual, *block.shape)
    return PPCAModel([to_host(axes) * stds], float(noise_variance))


def impute_entries(
    blocks: Sequence[LabeledBlock], preprocessors: list[Preprocessor], ppca: PPCAModel
) -> list[LabeledBlock]:
    """Impute the missing entries of new samples, given as blocks with shared rows."""
    _check_memory(blocks, [preprocessor.is_compositional for preprocessor in preprocessors])
    initialized = [
        initialize_missing(labeled, preprocessor.is_compositional, preprocessor)
        for labeled, preprocessor in zip(blocks, preprocessors, strict=True)
    ]
    loadings = np.vstack(ppca.loadings)
    problem, _ = _build_problem(blocks, initialized, preprocessors, loadings.shape[1], True)
    axes, stds, _ = np.linalg.svd(loadings, full_matrices=False)
    fields = axes, stds, ppca.noise_variance, 0.0
    model = solver.LowRankModel(*(to_device(field, problem.blocks[0].imputed) for field in fields))
    updates, _ = _run_imputation(solver.impute_step, problem, solver.init(problem, model), None)
    return list(map(_apply_updates, blocks, initialized, preprocessors, problem.blocks, updates))
