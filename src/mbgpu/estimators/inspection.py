"""Type-checked access to any fitted block estimator, for figures and reports.

The tables are described at the methods of `BaseBlockEstimator`.
"""

from typing import Any

import pandas as pd

from mbgpu._types import Array
from mbgpu.estimators.base import BaseBlockEstimator
from mbgpu.estimators.pls import CompositionalPLS
from mbgpu.estimators.supervised.block_pls import BlockPLS, BlockPLSDA


def is_supervised(model: Any) -> bool:
    return isinstance(model, BlockPLSDA | BlockPLS)


def has_target(model: Any) -> bool:
    return is_supervised(model) or isinstance(model, CompositionalPLS)


def get_training_labels(model: Any) -> pd.Series | None:
    """Return the classes or first response of a supervised model, or else None."""
    if (y := getattr(model, "y_", None)) is None:
        return None
    labels = pd.DataFrame(y).iloc[:, 0]
    return labels if isinstance(labels.name, str) else labels.rename(None)


def _check_block_estimator(model: Any) -> BaseBlockEstimator:
    if not isinstance(model, BaseBlockEstimator):
        raise TypeError(
            f"This needs a fitted multi-block or PLS estimator, not a {type(model).__name__}."
        )
    return model


def get_block_names(model: Any) -> list[Any]:
    return _check_block_estimator(model)._get_display_names()


def get_pls_tables(model: Any, kind: str) -> dict[Any, pd.DataFrame]:
    return model._get_tables_by_block(kind)


def get_sample_scores(model: Any) -> dict[Any, pd.DataFrame]:
    return _check_block_estimator(model)._get_sample_scores()


def get_block_scores(model: Any, blocks: Any) -> tuple[dict[Any, pd.DataFrame], bool]:
    return _check_block_estimator(model)._get_block_scores(blocks)


def get_feature_weights(model: Any) -> dict[Any, pd.DataFrame]:
    return _check_block_estimator(model)._get_feature_weights()


def get_explained_ratios(model: Any) -> pd.DataFrame:
    return _check_block_estimator(model)._get_explained_ratios()


def get_component_kinds(model: Any) -> Array:
    return _check_block_estimator(model)._get_component_kinds()


def shorten_feature_name(name: Any) -> str:
    """Return `name` as text; of a taxonomic lineage, only the last rank that has a name."""
    ranks = [rank.strip() for rank in str(name).replace("|", ";").split(";") if rank.strip()]
    named = [rank for rank in ranks if not rank.endswith("__")]
    return named[-1] if named and len(ranks) > 2 else str(name)


def format_percent(fraction: float) -> str:
    """Format with one decimal near 0% and 100%, so as not to round to either."""
    if 0.0005 <= abs(fraction) < 0.0995 or 0.995 <= fraction < 0.9995:
        return f"{fraction:.1%}"
    return "<0.1%" if 1e-6 < fraction < 0.0005 else f"{fraction:z.0%}"
