"""The preprocessing of one block: fitted once, and applied lazily to new samples.

Every estimator, fold and resample fits through `fit_preprocessors` and transforms through
`apply_preprocessor`. A step that these two call therefore reaches all of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from mbgpu._backends import get_namespace
from mbgpu._backends.arrays import RANK_EPS, generate_gaussian_matrix, get_eps, to_device, to_host
from mbgpu._blocks import Block, divide_block, rescale_blocks
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._blocks.base import fits_memory_budget
from mbgpu._blocks.logratio import compute_row_softmax
from mbgpu._blocks.validation import select_scale_factor
from mbgpu._blocks.views import LogBlock
from mbgpu._linalg.centering import CenteredBlock, center_block, replace_centering
from mbgpu._linalg.triangular import get_max_error_growth
from mbgpu._preprocessing.compositions import ZeroReplacement, replace_zeros
from mbgpu._preprocessing.inputs import LabeledBlock, report_dropped
from mbgpu._types import Array


class PreprocessingConfig(NamedTuple):
    """The preprocessing options of one block."""

    logratio: bool
    center: bool = True
    scale: bool = False
    equalize: bool = False  # Scale the block to a sum of squares of 1.
    min_prevalence: float = 0.0
    is_fold: bool = False  # A fold must accept samples that have none of the parts that it keeps.


class Preprocessor(NamedTuple):
    """preprocessed = (values, or log-ratios of the kept parts, - means) * factors. On the host."""

    n_features: int
    zero_replacement: ZeroReplacement | None  # None for a block that is not a composition
    means: Array
    factors: Array

    @property
    def is_compositional(self) -> bool:
        return self.zero_replacement is not None

    @property
    def kept_indices(self) -> Array:
        """The indices of the input features that are used, or None for all."""
        return None if self.zero_replacement is None else self.zero_replacement.kept_indices

    @property
    def replacement_proportions(self) -> Array:
        """The proportion that replaces a zero, for each input feature of a composition."""
        proportions = cast(ZeroReplacement, self.zero_replacement).proportions
        return self.insert_dropped_features(np.broadcast_to(proportions, self.means.shape))

    @property
    def inverse_factors(self) -> Array:
        """`1 / factors`, and zero for a constant feature."""
        return np.divide(1, self.factors, out=np.zeros_like(self.factors), where=self.factors != 0)

    def insert_dropped_features(self, values: Array) -> Array:
        """Expand `values` from a row for each kept feature to all features, with zero rows."""
        if self.kept_indices is None:
            return values
        values = np.asarray(values)
        expanded = np.zeros((self.n_features, *values.shape[1:]), values.dtype)
        expanded[self.kept_indices] = values
        return expanded

    def inverse_transform(self, preprocessed: Array) -> Array:
        """Return host values in the input units; for a composition, proportions that sum to 1."""
        values = (preprocessed * self.inverse_factors + self.means).astype(preprocessed.dtype)
        if not self.is_compositional:
            return values
        return self.insert_dropped_features(compute_row_softmax(values).T).T


class PreprocessedBlock(NamedTuple):
    """A training block after preprocessing, and the preprocessor that was fitted to it."""

    preprocessor: Preprocessor
    centered: CenteredBlock
    n_zeros: int  # The number of zeros that were replaced
    scale_factor: float  # What the preprocessor divides by only to avoid overflow and underflow


def _compute_standard_deviations(centered: Block) -> Array:
    """Return each column's standard deviation on the host, even if its squares underflow."""
    prototype = centered.prototype
    n_samples = centered.shape[0]
    norms = np.sqrt(to_host(centered.compute_column_sums_of_squares()))
    smallest_normal = float(get_namespace(prototype).finfo(prototype.dtype).smallest_normal)
    min_accurate_norm = (n_samples * smallest_normal / get_eps(prototype)) ** 0.5
    if (is_tiny := norms < min_accurate_norm).any():
        # A product distinguishes tiny columns from constant ones, and is cheap on any storage.
        product = centered.rmatmat(generate_gaussian_matrix((n_samples, 1), prototype))
        is_tiny &= to_host(product)[:, 0] != 0
    if is_tiny.any():
        multiplier = 1 / (min_accurate_norm * get_eps(prototype))
        columns = AxisTransform(None, to_device(multiplier * is_tiny, prototype))
        scaled = AffineBlock(centered, AxisTransform(), columns, implicit=False)
        scaled_norms = np.sqrt(to_host(scaled.compute_column_sums_of_squares()))
        norms = np.where(is_tiny, scaled_norms / multiplier, norms)
    return norms / math.sqrt(max(n_samples - 1, 1))


def _fit_preprocessor(
    labeled: LabeledBlock,
    config: PreprocessingConfig,
    replacement: ZeroReplacement | None,
    scale_factor: float | None,
    cache_logarithms: bool,
) -> PreprocessedBlock:
    """Fit the preprocessor to a finite block, and apply it.

    A block that is neither scaled nor equalized is divided by `scale_factor` or, if that is None,
    by a factor that keeps this block within floating-point range.
    """
    if config.logratio:
        input_factor = 1.0
        block, replacement, n_zeros = replace_zeros(
            labeled, config.min_prevalence, replacement, is_fold=config.is_fold
        )
    else:
        n_zeros = 0
        (block,), input_factor = rescale_blocks([labeled.block])
    n_samples = block.shape[0]
    prototype = block.prototype
    centered = center_block(
        block,
        f"Block {labeled.table.name!r}",
        logratio=config.logratio,
        store_logratios=cache_logarithms,
    )
    means = to_host(centered.means)
    rounding_error = centered.noise_norm
    factors = np.ones(block.shape[1])
    sum_of_squares = centered.block.norm**2
    is_implicit = centered.block.supports_direct_matmul
    if config.scale:
        stds = _compute_standard_deviations(centered.block)
        is_varying = stds > RANK_EPS * get_eps(prototype) * (np.abs(means) + config.logratio)
        factors = np.divide(1, stds, out=0 * factors, where=is_varying)
        sum_of_squares = (n_samples - 1.0) * is_varying.sum()
        offset_squares = n_samples * np.sum((means * factors) ** 2)
        is_implicit = (
            is_implicit and offset_squares < get_max_error_growth(prototype) * sum_of_squares
        )
        rounding_error = get_eps(prototype) * math.sqrt(sum_of_squares + offset_squares)
    elif config.center and centered.block.norm <= RANK_EPS * rounding_error:
        factors = 0 * factors  # Only rounding error remains after centering.
        sum_of_squares = 0.0
    if not config.center:
        sum_of_squares += n_samples * float(np.sum((means * factors) ** 2))
        means = np.where(factors == 0, means, 0)

    if config.equalize or config.scale:
        scale_factor = 1.0
        divisor = math.sqrt(sum_of_squares) if config.equalize and sum_of_squares else 1.0
    else:
        scale_factor = scale_factor or input_factor
        divisor = scale_factor / input_factor
    columns = AxisTransform(
        to_device(means, prototype), None if np.all(factors == 1) else to_device(factors, prototype)
    )
    scaled = replace_centering(
        centered, columns, implicit=is_implicit, zero_means=(config.logratio, config.center)
    )
    scaled.norm = math.sqrt(sum_of_squares)
    raw = centered.uncentered if columns.factors is None and divisor == 1 else None
    preprocessor = Preprocessor(
        labeled.block.shape[1], replacement, means * input_factor, factors / divisor / input_factor
    )
    return PreprocessedBlock(
        preprocessor,
        CenteredBlock(
            divide_block(scaled, divisor), columns.offsets, rounding_error / divisor, raw
        ),
        n_zeros,
        scale_factor,
    )


def fit_preprocessors(
    blocks: Sequence[LabeledBlock],
    configs: Sequence[PreprocessingConfig],
    replacements: Sequence[ZeroReplacement | None] | None = None,
    *,
    common_scale: bool = True,
) -> list[PreprocessedBlock]:
    """Fit a preprocessor to each finite block, and apply it.

    `replacements` fixes the rules for zeros in advance. With `common_scale`, all blocks get one
    `scale_factor`, which preserves their relative magnitudes.
    """
    cache_logarithms = fits_memory_budget(*(labeled.block for labeled in blocks))
    scale_factor = None
    if common_scale:
        max_norm = max(
            1.0 if config.logratio else labeled.block.norm
            for labeled, config in zip(blocks, configs, strict=True)
        )
        scale_factor = select_scale_factor(max_norm, blocks[0].block.prototype)
    return [
        _fit_preprocessor(labeled, config, replacement, scale_factor, cache_logarithms)
        for labeled, config, replacement in zip(
            blocks, configs, replacements or [None] * len(blocks), strict=True
        )
    ]


def apply_preprocessor(labeled: LabeledBlock, preprocessor: Preprocessor) -> Block:
    """Preprocess a finite block of new samples as the training block was."""
    block = labeled.block
    rows = AxisTransform()
    if preprocessor.is_compositional:
        block = LogBlock(replace_zeros(labeled, 0.0, preprocessor.zero_replacement)[0])
        rows = AxisTransform(block.compute_moments()[0])
    means = preprocessor.means
    factors = preprocessor.factors
    # Only a sparse block gains much from multiplying before centering.
    is_implicit = block.sparse and float(np.sum((means * factors) ** 2)) < 1e4 * len(means)
    columns = AxisTransform(to_device(means, block.prototype), to_device(factors, block.prototype))
    return AffineBlock(block, rows, columns, implicit=is_implicit)


def report_preprocessing(
    block_name: Any, features: pd.Index | None, preprocessed: PreprocessedBlock
) -> list[str]:
    """Return notes on how a block was preprocessed, and warn of dropped parts."""
    preprocessor = preprocessed.preprocessor
    notes = []
    if preprocessor.kept_indices is not None:
        names = pd.Index(range(preprocessor.n_features) if features is None else features)
        dropped = list(names.delete(preprocessor.kept_indices))
        notes += report_dropped(dropped, "part", f"too rare in block {block_name!r}")
    if preprocessed.n_zeros:
        notes.append(
            f"Replaced {preprocessed.n_zeros:,} zero(s) in block {block_name!r}, each by a share "
            "of its sample below the least that its part has elsewhere."
        )
    if preprocessor.is_compositional:
        notes.append(f"Took block {block_name!r} as a composition, in centred log-ratios.")
    return notes
