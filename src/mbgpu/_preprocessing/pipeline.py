"""Preprocessing of a dataset: zero replacement, imputation, scaling and absent samples, in order.

`preprocess_jointly` serves the decompositions. Predictive models preprocess each block separately,
on the training samples of a fold.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from scipy.sparse import issparse

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import compute_frobenius_norm, take, to_device, to_host, zeros
from mbgpu._blocks import Block, DenseBlock, VStackBlock, divide_block
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._preprocessing.block_imputation import (
    DEFAULT_RANK,
    BlockRegression,
    fit_regressions,
    impute_blocks,
)
from mbgpu._preprocessing.compositions import ZeroReplacement, replace_zeros, validate_composition
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._preprocessing.depth import estimate_log_limits
from mbgpu._preprocessing.imputation import (
    EntryImputer,
    PPCAModel,
    fit_imputation,
    fit_ppca,
    get_missing_mask,
    impute_entries,
    initialize_missing,
    zero_unobserved_columns,
)
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.preprocessor import (
    PreprocessedBlock,
    Preprocessor,
    apply_preprocessor,
    fit_preprocessors,
)
from mbgpu._solvers.incomplete import IndexedEntries
from mbgpu._stats.links import ObservationPattern
from mbgpu._types import Array, Callback
from mbgpu.methods.components import compute_term_products, split_fit


class PreprocessedDataset(NamedTuple):
    """The input of a decomposition: preprocessed blocks without missing entries or samples."""

    dataset: AlignedDataset
    imputed_blocks: list[LabeledBlock]  # The present samples, in input units
    blocks: list[Block]  # All samples that have data
    preprocessors: list[Preprocessor]  # Of `blocks`
    observed_fits: list[PreprocessedBlock]  # Of each block's present samples
    ppca: PPCAModel | None  # If entries were imputed across blocks
    imputers: list[EntryImputer | None]  # If they were imputed within a block
    regressions: list[BlockRegression] | None  # If samples are absent


def _fit_common_zero_replacement(dataset: AlignedDataset) -> list[ZeroReplacement | None]:
    """Fit one rule for compositions with shared columns, which must keep the same parts."""
    blocks = dataset.observed_blocks
    logratios = [config.logratio for config in dataset.configs]
    if dataset.shares_rows or not any(logratios):
        return [None] * len(blocks)
    if not all(logratios):
        raise ValueError("Blocks with shared columns must all be compositional, or none of them.")
    if any(dataset.has_missing):
        blocks = [initialize_missing(labeled, True) for labeled in blocks]
    for labeled in blocks:
        validate_composition(labeled)
    pooled = LabeledBlock(
        blocks[0].table._replace(samples=None), VStackBlock([labeled.block for labeled in blocks])
    )
    return [replace_zeros(pooled, dataset.configs[0].min_prevalence, None)[1]] * len(blocks)


def _limit_rank(n_components: int, block: Block) -> int:
    """Return the rank at which a single block's entries are imputed."""
    return min(n_components, min(block.shape) // 2 or 1)


def _impute_and_fit(
    dataset: AlignedDataset, n_components: int | None, callback: Callback | None
) -> tuple[
    list[LabeledBlock], list[PreprocessedBlock], PPCAModel | None, list[EntryImputer | None]
]:
    blocks = list(dataset.observed_blocks)
    configs = dataset.configs
    imputers: list[EntryImputer | None] = [None] * len(blocks)
    replacements = _fit_common_zero_replacement(dataset)
    if n_components and dataset.observed_presence is None and any(dataset.has_missing):
        imputed, fits, ppca = fit_imputation(
            blocks, configs, replacements, n_components, dataset.shares_rows, callback
        )
        return imputed, fits, ppca, imputers
    for k in np.flatnonzero(dataset.has_missing).tolist():
        if n_components:  # Imputed rows carry no information, so each block is imputed separately.
            rank = _limit_rank(n_components, blocks[k].block)
            (blocks[k],), (fit,), ppca = fit_imputation(
                [blocks[k]], [configs[k]], [None], rank, dataset.shares_rows, callback
            )
            replacements[k] = fit.preprocessor.zero_replacement
            imputers[k] = (fit.preprocessor, ppca)
        else:
            blocks[k] = initialize_missing(blocks[k], configs[k].logratio)
    return blocks, fit_preprocessors(blocks, configs, replacements), None, imputers


def preprocess_jointly(
    dataset: AlignedDataset, n_components: int | None, callback: Callback | None
) -> PreprocessedDataset:
    """Preprocess all blocks, imputing at rank `n_components` or, if None, by feature means."""
    imputed, fits, ppca, imputers = _impute_and_fit(dataset, n_components, callback)
    blocks = [fit.centered.block for fit in fits]
    preprocessors = [fit.preprocessor for fit in fits]
    if not any(block.norm for block in blocks):
        raise ValueError("Every feature is constant, so there are no components to find.")
    result = PreprocessedDataset(
        dataset, imputed, blocks, preprocessors, fits, ppca, imputers, None
    )
    is_present = dataset.observed_presence
    if is_present is None:
        return result

    # Equal weighting is per sample, so that a block has the weight that it would have if complete.
    config = dataset.configs[0]
    weights = [math.sqrt(rows.mean()) if config.equalize else 1.0 for rows in is_present]
    blocks = [divide_block(block, 1 / weights[k]) for k, block in enumerate(blocks)]
    regressions = fit_regressions(blocks, is_present, n_components or DEFAULT_RANK)
    completed = impute_blocks(blocks, is_present, regressions, config.center)
    for k, (block, offset) in enumerate(completed):
        weighted = preprocessors[k]._replace(factors=preprocessors[k].factors * weights[k])
        mean_shift = regressions[k].axes @ offset * weighted.inverse_factors
        preprocessors[k] = weighted._replace(means=weighted.means + mean_shift)
        regressions[k] = regressions[k]._replace(means=regressions[k].means - offset)
        blocks[k] = block
    return result._replace(blocks=blocks, preprocessors=preprocessors, regressions=regressions)


def _expand_to_all_samples(dataset: AlignedDataset, block_index: int, values: Array) -> Array:
    """Expand a block's per-sample `values`; an absent sample repeats an adjacent one's."""
    if dataset.observed_presence is None:
        return values
    rows = np.maximum(np.cumsum(dataset.observed_presence[block_index]) - 1, 0)
    return values[rows] if issparse(values) else take(values, rows, axis=0)


def get_observation_pattern(data: PreprocessedDataset) -> ObservationPattern:
    """Return which samples and entries were observed, and the depths, for the component tests."""
    dataset = data.dataset
    missing_masks: list[Array | None] = [None] * len(data.blocks)
    for k in np.flatnonzero(dataset.has_missing).tolist():
        mask = get_missing_mask(dataset.observed_blocks[k], data.preprocessors[k])
        missing_masks[k] = _expand_to_all_samples(dataset, k, mask)
    log_limits = None
    with_zeros = [
        k for k, fit in enumerate(data.observed_fits) if fit.n_zeros and dataset.shares_rows
    ]
    for k in sorted(with_zeros, key=lambda k: -data.imputed_blocks[k].block.shape[0]):
        if estimates := estimate_log_limits([data.imputed_blocks[k]], [dataset.configs[k]]):
            log_limits = _expand_to_all_samples(dataset, k, estimates[0])
            break
    return ObservationPattern(
        dataset.observed_presence, missing_masks, log_limits, dataset.observed_groups
    )


def _exclude_missing(
    relative_error: float, block: Block, scores: Array, loadings: Array, sparse_mask: Array
) -> float:
    """Convert the relative squared error of all entries to that of the observed entries."""
    entries = IndexedEntries(sparse_mask)
    values = block.take_entries(entries.rows, entries.columns)
    residuals = values - entries.select_product(to_host(scores), to_host(loadings))
    observed_error = relative_error * block.norm**2 - residuals @ residuals
    return observed_error / (block.norm**2 - values @ values)


def compute_explained_ratios(
    data: PreprocessedDataset, scores: Sequence[Array], loadings: Sequence[Array]
) -> Array:
    """Return the (blocks, components) explained fractions of the observed entries, on the host."""
    dataset = data.dataset
    is_present = dataset.observed_presence
    explained = []
    for k, (block, has_missing) in enumerate(zip(data.blocks, dataset.has_missing, strict=True)):
        block_scores = to_device(scores[k], block.prototype)
        block_loadings = to_device(loadings[k], block.prototype)
        if is_present is not None and not is_present[k].all():
            rows = np.flatnonzero(is_present[k])
            block = block.take(rows)
            block_scores = take(block_scores, rows, axis=0)
        (products,) = compute_term_products(block_scores, [block_loadings])
        mask = None
        if has_missing:
            mask = get_missing_mask(dataset.observed_blocks[k], data.preprocessors[k])
        if not block.norm:
            error = 1.0
        elif mask is not None and not issparse(mask):
            xp = get_namespace(block_scores)
            values = xp.where(mask, 0.0, block.to_dense())
            residual = xp.where(mask, 0.0, values - block_scores @ block_loadings.mT)
            error = float(compute_frobenius_norm(residual) / compute_frobenius_norm(values)) ** 2
        else:
            inner_product = np.sum(to_host(block.rmatmat(block_scores)) * to_host(block_loadings))
            error = 1 + (products.sum() - 2 * inner_product) / block.norm**2
            if mask is not None:
                error = _exclude_missing(error, block, block_scores, block_loadings, mask)
        explained.append(split_fit(products, 1 - error))
    return np.stack(explained)


def preprocess_complete_blocks(
    dataset: AlignedDataset, train: Array | None = None
) -> list[PreprocessedBlock]:
    """Preprocess blocks without missing data separately, on all samples or on those in `train`."""
    configs = [config._replace(is_fold=train is not None) for config in dataset.configs]
    blocks = [labeled.take_rows(train) for labeled in dataset.observed_blocks]
    return fit_preprocessors(blocks, configs, common_scale=False)


def preprocess_training_block(
    dataset: AlignedDataset, block_index: int, n_components: int, train: Array, test: Array | None
) -> tuple[PreprocessedBlock, EntryImputer | None]:
    """Preprocess one block's samples in `train`, and fit an imputer if new samples may need it.

    The block is imputed without the others, so that it can predict alone. `test` is None for the
    final fit.
    """
    is_fold = test is not None
    config = dataset.configs[block_index]._replace(is_fold=is_fold)
    missing_counts = dataset.missing_counts[block_index]
    if (n_samples := dataset.is_present[block_index, train].sum()) < 2:
        raise ValueError(
            f"Block {dataset.block_names[block_index]!r} has {n_samples} sample(s) to learn from"
            f"{' in a fold' if is_fold else ''}, but needs 2 or more."
        )
    labeled = dataset.take_samples(block_index, train)
    rank = _limit_rank(n_components, labeled.block)
    ppca = None
    if missing_counts[train].any():
        labeled = zero_unobserved_columns(labeled) if is_fold else labeled
        _, (fit,), ppca = fit_imputation([labeled], [config], [None], rank, True, None)
    else:
        (fit,) = fit_preprocessors([labeled], [config])
        if not is_fold or missing_counts[test].any():
            ppca = fit_ppca(fit.centered.block, rank)
    return fit, None if ppca is None else (fit.preprocessor, ppca)


def insert_zero_rows(block: Block, is_present: Array) -> Block:
    """Expand a centered block to all samples, with zeros (the means) for the absent ones."""
    if is_present.all():
        return block
    repeated = block.take(np.maximum(np.cumsum(is_present) - 1, 0))
    rows = AxisTransform(None, to_device(is_present, block.prototype))
    expanded = AffineBlock(repeated, rows, AxisTransform(), implicit=True)
    expanded.norm = block.norm
    return expanded


def preprocess_test_block(
    dataset: AlignedDataset,
    block_index: int,
    test: Array,
    fit: PreprocessedBlock,
    imputer: EntryImputer | None,
) -> Block:
    """Apply the results of `preprocess_training_block` to `test`. Absent samples get zeros."""
    is_present = dataset.is_present[block_index, test]
    if not is_present.any():
        block = fit.centered.block
        return DenseBlock(zeros((len(test), block.shape[1]), block.prototype))
    labeled = dataset.take_samples(block_index, test)
    if dataset.missing_counts[block_index][test].any():
        preprocessor, ppca = cast(EntryImputer, imputer)
        (labeled,) = impute_entries([labeled], [preprocessor], ppca)
    return insert_zero_rows(apply_preprocessor(labeled, fit.preprocessor), is_present)
