"""The labeled result of a decomposition's bootstrap."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbgpu._model_selection.resampling import LoadingStatistics
from mbgpu._preprocessing.pipeline import PreprocessedDataset
from mbgpu.estimators.fitted_model import FittedModel
from mbgpu.estimators.output import make_component_names


class Stability(NamedTuple):
    """What `bootstrap` finds.

    Attributes
    ----------
    components : DataFrame
        The "median" and the "lower" limit of each component's congruence: the cosine between its
        loadings and a resample's. It is low for noise, and for components of one kind and nearly
        one strength, which resamples mix.
    loadings : dict of DataFrame
        As `loading_tables()`, with "estimate", "lower" and "upper" for each component. A model
        with `keep` also has "frequency": the fraction of resamples that select the feature.
    """

    components: pd.DataFrame
    loadings: dict[Any, pd.DataFrame]


def check_same_training_data(data: PreprocessedDataset, model: FittedModel) -> None:
    """Raise unless `data` has the means and scales that `model` was fitted with."""
    fitted = [block.preprocessor for block in model.blocks]
    if len(data.blocks) != len(fitted) or not all(
        new.means.shape == old.means.shape
        and np.allclose(new.factors, old.factors, 1e-3, 0)
        and np.allclose(new.means * old.factors, old.means * old.factors, 1e-3, 1e-6)
        for new, old in zip(data.preprocessors, fitted, strict=True)
    ):
        raise ValueError("X must be the blocks that the model was fitted to, in their order.")


def build_stability(
    statistics: LoadingStatistics,
    loading_tables: dict[Any, pd.DataFrame],
    model: FittedModel,
    level: float,
    is_sparse: bool,
) -> Stability:
    """Tabulate `statistics` around the estimates in `loading_tables`."""
    norms = np.linalg.norm(np.vstack(list(loading_tables.values())), axis=0)
    margins = NormalDist().inv_cdf((1 + level) / 2) * statistics.relative_errors * norms
    intervals = {}
    start = 0
    for (name, estimates), block in zip(loading_tables.items(), model.blocks, strict=False):
        rows = slice(start, start + len(block.preprocessor.means))
        start = rows.stop
        expand = block.preprocessor.insert_dropped_features
        margin = expand(margins[rows])
        tables = {"estimate": estimates, "lower": estimates - margin, "upper": estimates + margin}
        if is_sparse:
            tables["frequency"] = 0 * estimates + expand(statistics.frequencies[rows])
        columns = pd.MultiIndex.from_product([estimates.columns, tables])
        intervals[name] = pd.concat(tables, axis=1).swaplevel(axis=1)[columns]
    quantiles = np.quantile(statistics.congruences, [0.5, 1 - level], axis=0).T
    names = make_component_names(len(quantiles))
    return Stability(pd.DataFrame(quantiles, names, ["median", "lower"]), intervals)
