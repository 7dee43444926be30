"""The fitted state of a multi-block estimator, and the projection of new samples onto it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from array_api_compat import is_dask_array

from mbgpu._backends import to_numpy
from mbgpu._backends.arrays import get_host_dtype, to_device, to_host
from mbgpu._blocks import Block, DenseBlock, divide_block
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._model_selection.reconstruction_error import compute_reconstruction_error
from mbgpu._preprocessing.block_imputation import (
    DEFAULT_RANK,
    BlockImputer,
    BlockRegression,
    compute_principal_axes,
    fit_regressions,
    fit_regressions_from_components,
)
from mbgpu._preprocessing.dataset import (
    AlignedDataset,
    group_by_pattern,
    index_separate_samples,
    insert_nan_rows,
    join_all_samples,
)
from mbgpu._preprocessing.imputation import (
    EntryImputer,
    PPCAModel,
    get_missing_mask,
    impute_entries,
)
from mbgpu._preprocessing.inputs import LabeledBlock, as_tables, split_table
from mbgpu._preprocessing.pipeline import PreprocessedDataset, compute_explained_ratios
from mbgpu._preprocessing.preprocessor import Preprocessor, apply_preprocessor
from mbgpu._solvers.imputation import estimate_signal_and_noise
from mbgpu._types import Array
from mbgpu._validation.matching import find_feature_indices
from mbgpu._validation.names import format_names, normalize_indexes
from mbgpu._validation.tables import Table, orient_single_sample


class FittedBlock(NamedTuple):
    name: Any
    samples: pd.Index | None
    features: pd.Index | None
    preprocessor: Preprocessor
    specific: Array  # Loadings for shared rows, scores for shared columns
    weights: Array  # scores = preprocessed @ weights; None means least squares on the loadings.
    sum_of_squares: float  # Of the preprocessed block
    imputer: EntryImputer | None = None  # If the fit imputed this block without the others

    @property
    def is_unselected(self) -> Array:
        """A mask of the features that no score depends on. Log-ratios depend on all parts."""
        if self.weights is None or self.preprocessor.is_compositional or not self.weights.size:
            return np.zeros(self.preprocessor.n_features, bool)
        return ~self.weights.any(axis=1)


def reorder_features(
    labeled: LabeledBlock, features: pd.Index | None, preprocessor: Preprocessor, model_name: str
) -> LabeledBlock:
    """Put the features of new samples in the order of the fitted `features`."""
    indices = find_feature_indices(
        labeled.table, features, preprocessor.n_features, model_name, preprocessor.kept_indices
    )
    return labeled.take_columns(indices)


def _conform_table(table: Table, features: pd.Index | None, is_unselected: Array) -> Table:
    """Orient a single sample, and append NaN columns for the unselected features that it lacks.

    A panel of only the selected markers is thus valid input.
    """
    table = orient_single_sample(table, features, len(is_unselected))
    if features is None or table.features is None or not is_unselected.any():
        return table
    fitted_keys, input_keys = normalize_indexes([features, table.features], parse_numbers=True)
    missing_names = features[is_unselected & ~fitted_keys.isin(input_keys)].unique()
    if missing_names.empty or table.chosen is not None or not isinstance(table.values, np.ndarray):
        return table
    nan_columns = np.full((len(table.values), len(missing_names)), np.nan, np.float32)
    return table._replace(
        values=np.hstack([table.values, nan_columns]), features=table.features.append(missing_names)
    )


def _multiply_to_host(block: Block, matrix: Array) -> Array:
    return to_numpy(block.matmat(to_device(matrix, block.prototype)))


def _compute_least_squares_weights(loadings: Array) -> Array:
    """Work in float64, or a high-variance block would leak into the weights of weak components."""
    loadings = to_host(loadings)
    norms = np.linalg.norm(loadings, axis=0)
    return np.linalg.pinv(loadings / norms).T / norms


class FittedModel(NamedTuple):
    """On the host, whichever backend fitted it, and in the units of the preprocessed blocks."""

    shares_rows: bool
    shared: Array  # Scores for shared rows, loadings for shared columns
    blocks: list[FittedBlock]
    explained: Array
    scale_factor: float  # What the preprocessed blocks were divided by to stay in range
    ppca: PPCAModel | None  # From the fit, if that imputed entries
    score_gram: Array
    n_samples: int
    regressions: list[BlockRegression] | None
    imbalance: Array | None = None  # See `Decomposition`.

    def get_loadings(self, block_index: int) -> Array:
        return to_numpy(self.blocks[block_index].specific if self.shares_rows else self.shared)

    def list_loadings(self) -> list[Array]:
        """Return each block's loadings or, for shared columns, the single shared matrix."""
        return [self.get_loadings(k) for k in range(len(self.blocks) if self.shares_rows else 1)]

    def compute_weights(self) -> list[Array]:
        """Return, for each block, the matrix that maps its preprocessed values to scores."""
        if self.blocks[0].weights is not None:
            return [block.weights for block in self.blocks]
        loadings = self.list_loadings()
        if not self.shares_rows:
            return [_compute_least_squares_weights(loadings[0])] * len(self.blocks)
        weights = _compute_least_squares_weights(np.vstack(loadings))
        return np.split(weights, np.cumsum(list(map(len, loadings)))[:-1])

    def get_ppca(self) -> PPCAModel:
        """Return the model that imputes entries: the fit's, or one derived from the components."""
        if self.ppca is not None:
            return self.ppca
        loadings = self.list_loadings()
        axes, singular_values = compute_principal_axes(self.score_gram, np.vstack(loadings))
        total = sum(block.sum_of_squares for block in self.blocks)
        residual = np.asarray(total - np.sum(singular_values**2))
        stds, noise_variance = estimate_signal_and_noise(
            singular_values, residual, self.n_samples, len(axes)
        )
        return PPCAModel.from_stacked(axes * stds, noise_variance, list(map(len, loadings)))

    def concatenate_feature_names(self) -> pd.Index | None:
        names = [block.features for block in self.blocks if block.features is not None]
        return pd.Index(np.concatenate(names)) if len(names) == len(self.blocks) else None

    def get_input_feature_names(self, fitted_format: str, block_sizes: Any) -> pd.Index | None:
        """Return the column names of all blocks, or None if `X` has no such flat names."""
        is_split = [block.name for block in self.blocks] != [0]
        has_multiindex_columns = fitted_format == "table" and block_sizes is None and is_split
        has_separate_samples = not self.shares_rows and fitted_format != "table"
        if has_multiindex_columns or has_separate_samples:
            return None
        return self.concatenate_feature_names()

    def _split_table(self, table: Table, model_name: str) -> list[Table]:
        """Split one table that holds the columns of all blocks into the fitted blocks."""
        block_sizes = {block.name: block.preprocessor.n_features for block in self.blocks}
        features = self.concatenate_feature_names()
        is_unselected = np.concatenate([block.is_unselected for block in self.blocks])
        table = _conform_table(table, features, is_unselected)
        is_required = [
            block.preprocessor.insert_dropped_features(np.ones(len(block.preprocessor.means)))
            for block in self.blocks
        ]
        required = np.flatnonzero(np.concatenate(is_required))
        order = find_feature_indices(
            table._replace(name="X"), features, len(is_unselected), model_name, required
        )
        if len(block_sizes) == 1:  # `align_new_samples` reorders its features lazily.
            return [table._replace(name=self.blocks[0].name)]
        if order is not None:
            table = table._replace(values=table.values[:, order], features=features)
        return split_table(table, block_sizes)

    def match_tables(
        self, X: Any, fitted_format: str, layer: Any, model_name: str
    ) -> tuple[list[Table], list[int]]:
        """Return the new blocks in `X` as tables, and their indices among the fitted blocks."""
        tables, input_format = as_tables(X, layer=layer)
        names = [block.name for block in self.blocks]
        is_single = input_format == "table" and len(tables) == 1 and tables[0].name == 0
        if is_single and (self.shares_rows or fitted_format == "table"):
            tables = self._split_table(tables[0], model_name)
        elif input_format == "list" and len(X) == len(names):
            tables = [table._replace(name=names[table.name]) for table in tables]
        elif is_single or input_format == "list":
            raise ValueError(
                f"{len(names)} blocks were fitted. Pass a dict of the blocks that you have, or a "
                "list with None for each absent one."
            )
        if unknown := [table.name for table in tables if table.name not in names]:
            raise ValueError(
                f"The fitted blocks are {format_names(names)}, not {format_names(unknown)}."
            )
        indices = [names.index(table.name) for table in tables]
        tables = [
            _conform_table(table, self.blocks[k].features, self.blocks[k].is_unselected)
            for table, k in zip(tables, indices, strict=True)
        ]
        return tables, indices

    def align_new_samples(
        self, blocks: list[LabeledBlock], block_indices: list[int], model_name: str
    ) -> list[tuple[AlignedDataset, list[int]]]:
        """Return each set of new samples, with the indices of its blocks among the fitted ones."""
        blocks = [
            reorder_features(
                labeled, self.blocks[k].features, self.blocks[k].preprocessor, model_name
            )
            for labeled, k in zip(blocks, block_indices, strict=True)
        ]
        if self.shares_rows:
            return [(join_all_samples(blocks), block_indices)]
        subsets = index_separate_samples(blocks).split_by_sample_set()
        return [(subset, [k]) for subset, k in zip(subsets, block_indices, strict=True)]

    def _preprocess_by_pattern(
        self, dataset: AlignedDataset, block_indices: list[int]
    ) -> Iterator[tuple[Array, dict[int, Block]]]:
        """Yield the samples that have the same blocks, and those blocks imputed and preprocessed.

        Samples with missing entries are separated from the others, which need not be densified.
        """
        has_imputer = np.array([self.blocks[k].imputer is not None for k in block_indices])
        has_missing = np.stack(dataset.missing_counts) > 0
        needs_block_imputer = has_missing & has_imputer[:, None]
        needs_joint_imputer = has_missing[~has_imputer].any(axis=0)
        flags = np.vstack([dataset.is_present, needs_block_imputer, needs_joint_imputer])
        for pattern, rows in group_by_pattern(flags):
            is_present, is_imputed_alone = pattern[:-1].reshape(2, -1)
            indices = []
            blocks = []
            for position in np.flatnonzero(is_present).tolist():
                indices.append(block_indices[position])
                blocks.append(dataset.take_samples(position, rows))
                if is_imputed_alone[position]:
                    preprocessor, ppca = cast(EntryImputer, self.blocks[indices[-1]].imputer)
                    (blocks[-1],) = impute_entries(blocks[-1:], [preprocessor], ppca)
            preprocessors = [self.blocks[k].preprocessor for k in indices]
            if pattern[-1]:
                ppca = self.get_ppca()
                if self.shares_rows:
                    ppca = ppca._replace(loadings=[ppca.loadings[k] for k in indices])
                blocks = impute_entries(blocks, preprocessors, ppca)
            if indices:
                preprocessed = map(apply_preprocessor, blocks, preprocessors)
                yield rows, dict(zip(indices, preprocessed, strict=True))

    def _allocate_scores(self, dataset: AlignedDataset) -> Array:
        shape = dataset.n_samples, len(self.score_gram)
        return np.full(shape, np.nan, get_host_dtype(dataset.prototype))

    def compute_scores(self, dataset: AlignedDataset, block_indices: list[int]) -> Array:
        """Return the scores of the present blocks, plus the expected terms of the absent ones."""
        dataset.report_empty_samples()
        if not (scores := self._allocate_scores(dataset)).size:
            return scores
        weights = self.compute_weights()
        regressions = self.regressions or []
        has_absent = len(block_indices) < len(regressions) or not dataset.is_present.all()
        imputer = BlockImputer(regressions if has_absent else [])
        for rows, blocks in self._preprocess_by_pattern(dataset, block_indices):
            total = sum(_multiply_to_host(block, weights[k]) for k, block in blocks.items())
            if absent_indices := [k for k in range(len(regressions)) if k not in blocks]:
                observed = {k: _multiply_to_host(blocks[k], regressions[k].axes) for k in blocks}
                total += sum(
                    imputer.predict_scores(k, observed) @ (regressions[k].axes.T @ weights[k])
                    for k in absent_indices
                )
            scores[rows] = total
        return scores

    def compute_block_scores(
        self, dataset: AlignedDataset, block_indices: list[int]
    ) -> dict[int, Array]:
        """Return each block's term of the scores, with NaN for the samples that lack the block."""
        scores = {k: self._allocate_scores(dataset) for k in block_indices}
        if len(self.score_gram):
            weights = self.compute_weights()
            for rows, blocks in self._preprocess_by_pattern(dataset, block_indices):
                for k, block in blocks.items():
                    scores[k][rows] = _multiply_to_host(block, weights[k])
        return scores

    def compute_squared_errors(self, dataset: AlignedDataset, block_indices: list[int]) -> Array:
        """Return the leave-entry-out squared error of the observed entries, and their squares."""
        sums = np.zeros(2)
        if not len(self.score_gram):
            return sums
        for rows, blocks in self._preprocess_by_pattern(dataset, block_indices):
            preprocessors = [self.blocks[k].preprocessor for k in blocks]
            stacked = np.vstack([self.get_loadings(k) for k in blocks])
            loadings = DenseBlock(to_device(stacked.T, dataset.prototype))
            axes = loadings.array.mT
            if loadings.norm:
                normalized = divide_block(loadings, loadings.norm)
                axes = compute_leading_subspace(normalized, loadings.shape[0])
            masks = []
            if any(counts[rows].any() for counts in dataset.missing_counts):
                inputs = [dataset.take_samples(block_indices.index(k), rows) for k in blocks]
                masks = list(map(get_missing_mask, inputs, preprocessors))
            sums += compute_reconstruction_error(list(blocks.values()), masks, preprocessors, axes)
        return sums


class Decomposition(NamedTuple):
    """A decomposition method's result, on any device."""

    shared: Array
    specific: list[Array]
    explained: Array
    weights: list[Array] | None = None  # They give the scores, if least squares does not.
    imbalance: Array | None = None  # By component: the method's measure of it across blocks
    dense: "Decomposition | None" = None  # What a sparse decomposition started from


def build_empty_decomposition(data: PreprocessedDataset) -> Decomposition:
    """Return the decomposition without components."""
    blocks = data.blocks
    shared_axis = int(not data.dataset.shares_rows)
    dtype = get_host_dtype(blocks[0].prototype)
    return Decomposition(
        shared=np.zeros((blocks[0].shape[shared_axis], 0), dtype),
        specific=[np.zeros((block.shape[1 - shared_axis], 0), dtype) for block in blocks],
        explained=np.zeros((len(blocks), 0), dtype),
        imbalance=np.zeros(0),
    )


def _to_numpy_unless_lazy(array: Array) -> Array:
    return array if is_dask_array(array) else to_numpy(array)


def build_fitted_model(
    data: PreprocessedDataset, decomposition: Decomposition, *, is_truncated: bool
) -> FittedModel:
    """Move `decomposition` to the host. `is_truncated` means that it lacks some components."""
    dataset = data.dataset
    blocks = data.blocks
    shares_rows = dataset.shares_rows
    has_absent = dataset.observed_presence is not None
    shared = _to_numpy_unless_lazy(decomposition.shared)
    specific = list(map(_to_numpy_unless_lazy, decomposition.specific))
    scores = [shared] if shares_rows else specific
    score_gram = sum(to_host(matrix.T @ matrix) for matrix in scores)
    explained = to_numpy(decomposition.explained)
    if explained.size and (has_absent or any(dataset.has_missing)):
        repeated = [shared] * len(blocks)
        factors = (repeated, specific) if shares_rows else (specific, repeated)
        explained = compute_explained_ratios(data, *factors).astype(explained.dtype)
    ppca = data.ppca
    regressions = data.regressions
    if decomposition.dense is not None:  # Imputation is more accurate from all features.
        dense_model = build_fitted_model(data, decomposition.dense, is_truncated=is_truncated)
        ppca = dense_model.get_ppca()
        regressions = dense_model.regressions
    elif explained.size and shares_rows and len(blocks) > 1 and not has_absent:
        if is_truncated:
            regressions = fit_regressions_from_components(
                blocks, shared, score_gram, specific, decomposition.specific
            )
        else:
            is_present = np.ones((len(blocks), blocks[0].shape[0]), bool)
            regressions = fit_regressions(blocks, is_present, DEFAULT_RANK)
    fitted_blocks = [
        FittedBlock(
            name=table.name,
            samples=dataset.sample_labels[k],
            features=table.features,
            preprocessor=data.preprocessors[k],
            specific=specific[k]
            if shares_rows
            else insert_nan_rows(specific[k], dataset.row_indices[k] >= 0),
            weights=decomposition.weights and to_numpy(decomposition.weights[k]),
            sum_of_squares=blocks[k].norm ** 2,
            imputer=data.imputers[k],
        )
        for k, (table, _) in enumerate(dataset.blocks)
    ]
    return FittedModel(
        shares_rows=shares_rows,
        shared=insert_nan_rows(shared, dataset.has_data) if shares_rows else shared,
        blocks=fitted_blocks,
        explained=explained,
        scale_factor=data.observed_fits[0].scale_factor,
        ppca=ppca,
        score_gram=score_gram,
        n_samples=sum(matrix.shape[0] for matrix in scores),
        regressions=regressions,
        imbalance=None if decomposition.imbalance is None else to_numpy(decomposition.imbalance),
    )
