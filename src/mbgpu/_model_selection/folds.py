"""A block PLS problem, and everything that is fitted to the training samples of one fold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mbgpu._backends import get_namespace
from mbgpu._blocks import DenseBlock, divide_block
from mbgpu._linalg.centering import CenteredBlock
from mbgpu._model_selection.prediction import Predictor, fit_predictor
from mbgpu._model_selection.splits import SplitConfig, Splits, generate_splits
from mbgpu._model_selection.targets import Target
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._preprocessing.imputation import EntryImputer
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.pipeline import (
    insert_zero_rows,
    preprocess_test_block,
    preprocess_training_block,
)
from mbgpu._preprocessing.preprocessor import (
    PreprocessedBlock,
    PreprocessingConfig,
    fit_preprocessors,
)
from mbgpu._stats.associations import find_constant_targets, is_block_associated
from mbgpu._types import Array
from mbgpu._validation.tables import Table
from mbgpu.methods.block_pls import BlockPLSComponent, BlockPLSTask, ComponentFitter

_COVARIANCE_TOLERANCE = 4  # Times a block's rounding error; a smaller covariance counts as zero.


def _scale_to_unit_variance(
    fit: PreprocessedBlock, config: PreprocessingConfig
) -> PreprocessedBlock:
    """Scale an equalized block as a whole, so that its features' mean variance is 1."""
    if config.scale:
        return fit
    n_samples, n_features = fit.centered.block.shape
    factor = math.sqrt((n_samples - 1) * n_features)
    return fit._replace(
        preprocessor=fit.preprocessor._replace(factors=factor * fit.preprocessor.factors),
        centered=fit.centered._replace(
            block=divide_block(fit.centered.block, 1 / factor),
            noise_norm=factor * fit.centered.noise_norm,
        ),
    )


def stack_components(scores: Sequence[Array]) -> Array:
    """Stack the components' training or test scores, as (..., blocks, components, samples)."""
    return np.stack(np.broadcast_arrays(*scores), axis=-2)


class Fold(NamedTuple):
    """Training and test samples, with the preprocessing that was fitted to the former."""

    task: BlockPLSTask
    fits: list[PreprocessedBlock]  # Of the training samples that each block has
    imputers: list[EntryImputer | None]
    y: Array  # The training samples' target, in float64
    y_means: Array  # In the dtype of the input y
    train_presence: Array  # (blocks, training samples)
    test_presence: Array  # (blocks, test samples)
    is_significant: Array  # (blocks,): see `Predictor`.
    is_confounded: Array  # (blocks,): see `fit_predictor`.

    def fit_components(self, keep: Array) -> list[BlockPLSComponent]:
        """Fit the components in turn. `keep` is (blocks, components)."""
        components: list[BlockPLSComponent] = []
        for counts in keep.T:
            components.append(ComponentFitter(self.task, components).fit_component(counts))
        return components

    def fit_predictor(self, scores: Array, rule: str | None = None) -> Predictor:
        """Fit to training scores from `stack_components`, whose last block is y."""
        return fit_predictor(
            scores[..., :-1, :, :],
            scores[..., -1, :, :],
            self.train_presence,
            self.y,
            self.y_means,
            self.is_significant,
            self.is_confounded,
            rule,
        )

    def find_selected_features(self, components: Sequence[BlockPLSComponent]) -> list[Array]:
        """Return, for each block, a mask of the input features that any component uses."""
        return [
            fit.preprocessor.insert_dropped_features(
                np.any([component.weights[k] for component in components], axis=0)
            )
            for k, fit in enumerate(self.fits)
        ]


class BlockPLSProblem(NamedTuple):
    """A dataset with its target, and the model's validated options. Rows index its samples."""

    dataset: AlignedDataset
    target: Target
    design: Array
    n_components: int
    rule: str
    tol: float
    max_iter: int

    @property
    def rows(self) -> Array:
        """The samples that have data."""
        return np.flatnonzero(self.dataset.has_data)

    @property
    def units(self) -> Array:
        """What is held out together: each sample's group, or else its index."""
        groups = self.dataset.groups
        return np.arange(self.dataset.n_samples) if groups is None else groups

    def generate_splits(self, config: SplitConfig, rows: Array) -> Splits:
        """Split `rows`, stratified by class."""
        strata = self.target.values[rows].argmax(axis=1) * self.target.is_class
        return generate_splits(config, self.dataset, rows, strata)

    def _preprocess_target(self, y: Array) -> CenteredBlock:
        scale = self.target.is_class or self.dataset.configs[0].scale
        config = PreprocessingConfig(logratio=False, scale=scale, equalize=not scale)
        labeled = LabeledBlock(Table("y", y, None, None), DenseBlock(y))
        (fit,) = fit_preprocessors([labeled], [config])
        return _scale_to_unit_variance(fit, config).centered

    def build_fold(self, train: Array, test: Array | None = None) -> Fold:
        """Fit the preprocessing to `train`, and apply it to `test`.

        `test` is None for the final fit, and empty if only the components are needed.
        """
        dataset = self.dataset
        fits = []
        imputers = []
        for k, config in enumerate(dataset.configs):
            fit, imputer = preprocess_training_block(dataset, k, self.n_components, train, test)
            fits.append(_scale_to_unit_variance(fit, config))
            imputers.append(imputer)
        y = self.target.values[train].astype(float)
        y_centered = self._preprocess_target(y)
        eps = float(get_namespace(dataset.prototype).finfo(dataset.prototype.dtype).eps)
        rounding_errors = [fit.centered.noise_norm for fit in fits]
        rounding_errors.append(max(y_centered.noise_norm, eps * y_centered.block.norm))
        train_presence = dataset.is_present[:, train]
        train_blocks = [
            insert_zero_rows(fit.centered.block, train_presence[k]) for k, fit in enumerate(fits)
        ]
        test_blocks = []
        if test is not None and test.size:
            test_blocks = [
                preprocess_test_block(dataset, k, test, fit, imputers[k])
                for k, fit in enumerate(fits)
            ]
        task = BlockPLSTask(
            train_blocks,
            test_blocks,
            [_COVARIANCE_TOLERANCE * float(error) for error in rounding_errors],
            y_centered.block.to_dense(),
            self.design,
            self.tol,
            self.max_iter,
        )
        is_significant = np.ones(len(fits), bool)
        if len(fits) > 1 and (test is None or test.size):
            scaled_y = self.target.rescale_values(y)
            is_significant[:] = [
                is_block_associated(fit.centered.block, scaled_y[train_presence[k]])
                for k, fit in enumerate(fits)
            ]
        return Fold(
            task=task.densify_blocks(),
            fits=fits,
            imputers=imputers,
            y=y,
            y_means=y.mean(axis=0).astype(self.target.values.dtype),
            train_presence=train_presence,
            test_presence=dataset.is_present[:, slice(0) if test is None else test],
            is_significant=is_significant,
            is_confounded=~is_significant & find_constant_targets(y, train_presence).any(axis=1),
        )
