"""The features with the largest loadings, and their preprocessed values in some samples."""

from typing import Any

import numpy as np
import pandas as pd

from mbgpu._backends import to_numpy
from mbgpu._preprocessing.inputs import LabeledBlock
from mbgpu._preprocessing.preprocessor import Preprocessor, apply_preprocessor
from mbgpu._types import Array
from mbgpu._validation.names import find_name_indices
from mbgpu._validation.tables import Table
from mbgpu.estimators.fitted_model import reorder_features

# Selects the samples to display. A common seed would repeat the draws that simulated the data.
DISPLAY_SEED = 73_419_205


def select_top_features(loadings: Any, n_features: int) -> Array:
    """Return the indices of the largest nonzero loadings, alternating among the columns."""
    magnitudes = np.abs(np.column_stack([loadings]))
    order = np.argsort(-magnitudes, axis=0, kind="stable")[:n_features]
    return pd.unique(order[np.take_along_axis(magnitudes, order, axis=0) > 0])[:n_features]


def _find_sample_rows(samples: pd.Index, table: Table) -> Array:
    """Return the row of `table` for each of `samples`, or -1."""
    names = pd.RangeIndex(table.values.shape[0]) if table.samples is None else table.samples
    if len(names) == len(samples) and (table.samples is None or names.equals(samples)):
        return np.arange(len(names))
    if table.samples is None and len(names) < len(samples):
        raise ValueError(
            f"Block {table.name!r} has {len(names)} of the {len(samples)} samples fitted."
        )
    if ((rows := find_name_indices(samples, names)) < 0).all():
        raise ValueError(f"Block {table.name!r} has none of the samples that were fitted.")
    return rows


def _preprocess_entries(
    labeled: LabeledBlock, preprocessor: Preprocessor, rows: Array, columns: Array
) -> Array:
    """Return the preprocessed entries on the host, with NaN where there is no value."""
    values = np.full((len(rows), len(columns)), np.nan)
    valid = np.flatnonzero(rows >= 0)
    kept_indices = preprocessor.kept_indices
    if preprocessor.is_compositional and valid.size:  # Log-ratios need every part.
        parts = labeled.take_rows(rows[valid]).take_columns(kept_indices)
        valid = valid[parts.count_missing_by_row() == 0]
    if valid.size and columns.size:
        columns = columns if kept_indices is None else np.searchsorted(kept_indices, columns)
        block = apply_preprocessor(labeled.take_rows(rows[valid]), preprocessor)
        block = block.take_columns(columns)
        chunks = [to_numpy(block.to_dense(chunk)) for chunk in block.get_row_chunks()]
        values[valid] = np.vstack(chunks)
    return values


def sample_marker_values(
    model: Any, blocks: Any, feature_indices: dict[Any, Array], max_samples: int
) -> tuple[pd.DataFrame, dict[Any, pd.DataFrame], Array]:
    """Draw up to `max_samples` training samples; return their scores, features and indices.

    `feature_indices` index the rows of the model's loading tables. The rows of the returned tables
    are numbered from 0.
    """
    if blocks is None:
        raise ValueError("This figure needs the blocks that the model was fitted to.")
    inputs = model._match_training_blocks(blocks)
    score_sets = list(model._get_sample_scores().values())
    scores = pd.concat(score_sets)
    drawn = np.flatnonzero(scores.notna().all(axis=1))
    drawn = np.sort(np.random.default_rng(DISPLAY_SEED).permutation(drawn)[:max_samples])
    offsets = np.cumsum([0, *map(len, score_sets)])
    shares_columns = len(feature_indices) < len(inputs)

    def read_entries(labeled_blocks: list[LabeledBlock]) -> list[Array]:
        matrices = []
        for k, (table, features, preprocessor) in enumerate(inputs):
            set_index = k if shares_columns else 0
            start, stop = offsets[set_index : set_index + 2]
            rows = _find_sample_rows(score_sets[set_index].index, table)
            rows = rows[drawn[(drawn >= start) & (drawn < stop)] - start]
            labeled = reorder_features(labeled_blocks[k], features, preprocessor, "The model")
            columns = feature_indices["all" if shares_columns else model._get_display_names()[k]]
            matrices.append(_preprocess_entries(labeled, preprocessor, rows, columns))
        return [np.vstack(matrices)] if shares_columns else matrices

    matrices = model._run_on_device([table for table, _, _ in inputs], read_entries, "read")
    weights = model._get_feature_weights()
    values = {
        name: pd.DataFrame(matrix, columns=weights[name].index[indices])
        for (name, indices), matrix in zip(feature_indices.items(), matrices, strict=True)
    }
    return scores.iloc[drawn].reset_index(drop=True), values, drawn
