"""Optional parts of a decomposition estimator: component types, sparse loadings and iteration."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import is_dask_array

from mbgpu._backends import to_numpy
from mbgpu._backends.arrays import get_host_dtype
from mbgpu._blocks import DenseBlock, VStackBlock
from mbgpu._blocks.validation import wrap_stored_block
from mbgpu._preprocessing.pipeline import (
    PreprocessedDataset,
    compute_explained_ratios,
    get_observation_pattern,
)
from mbgpu._preprocessing.preprocessor import PreprocessingConfig
from mbgpu._stats.component_tests import Links, classify_components
from mbgpu._stats.links import (
    MIN_CORRELATION,
    LinkStatistics,
    ObservationPattern,
    compute_link_statistics,
    validate_min_correlation,
)
from mbgpu._types import Array, Callback, Convergence
from mbgpu._validation.keep import validate_keep
from mbgpu.estimators.fitted_model import Decomposition
from mbgpu.estimators.multiblock import BaseDecomposition
from mbgpu.methods.sparse_sca import compute_sparse_components


def _describe_component(is_in_block: Array, block_names: list[Any]) -> str:
    if is_in_block.all():
        return "common"
    names = " + ".join(str(block_names[index]) for index in np.flatnonzero(is_in_block))
    return f"distinctive for {names}" if is_in_block.sum() == 1 else f"common to {names}"


def describe_components(pattern: Array, is_noise: Array, block_names: list[Any]) -> list[str]:
    """Return the "kind" of each column of the (blocks, components) mask `pattern`."""
    return [
        "noise" if is_noise[index] else _describe_component(column, block_names)
        for index, column in enumerate(pattern.T)
    ]


@dataclass(eq=False, repr=False)
class ComponentTypeMixin(BaseDecomposition):
    """A multi-block estimator whose `links_` say what each component is.

    Parameters
    ----------
    min_correlation : float
        Blocks have a component in common when their own versions of it correlate above this, and
        more than by chance. `summary()` gives that judgement, as `mbgpu.disco` makes it.

    Attributes
    ----------
    links_ : Links
        The `pattern`, `noise`, `correlation` and `p_value` that `summary()` shows, as arrays.
    """

    _: KW_ONLY
    min_correlation: float = MIN_CORRELATION

    def _get_observation_pattern(self, data: PreprocessedDataset) -> ObservationPattern:
        """Return what was observed, with the shared axis as the columns of the missing masks."""
        pattern = get_observation_pattern(data)
        if pattern.missing_masks is None or self.shared == "columns":
            return pattern
        return pattern._replace(
            missing_masks=[None if mask is None else mask.T for mask in pattern.missing_masks]
        )

    def _compute_link_statistics(self, data: PreprocessedDataset, shared: Array) -> LinkStatistics:
        min_correlation = validate_min_correlation(self.min_correlation)
        blocks = [block.transposed() if self.shared == "rows" else block for block in data.blocks]
        if is_dask_array(shared):
            shared_block = wrap_stored_block(shared, data.blocks[0].prototype)
        else:
            shared_block = DenseBlock(shared)
        pattern = self._get_observation_pattern(data)
        return compute_link_statistics(blocks, shared_block, min_correlation, pattern)

    def _classify_components(
        self, data: PreprocessedDataset, decomposition: Decomposition, is_allowed: Array
    ) -> None:
        """Set `links_`. `is_allowed` marks the blocks that each component can be in."""
        if not data.dataset.is_resample:
            statistics = self._compute_link_statistics(data, decomposition.shared)
            explained = to_numpy(decomposition.explained)
            self.links_ = classify_components(statistics, explained, is_allowed)

    def _set_empty_attributes(self, n_blocks: int) -> None:
        self.links_ = Links(np.zeros((n_blocks, 0), bool), np.zeros(0, bool), *np.zeros((2, 0)))

    def _get_summary_columns(self) -> dict[str, Array]:
        """Return the method's additional columns of the summary."""
        return {}

    def summary(self) -> pd.DataFrame:
        """Describe the components, and say what kind each is.

        Returns
        -------
        DataFrame
            One row per component: what it explains of each block, its "kind", and its link's
            "correlation" and "p-value". The kind is "common", "common to" some blocks,
            "distinctive for" one, or "noise".
        """
        table = super().summary().assign(**self._get_summary_columns())
        links = self.links_
        if links is not None:  # A model in an old file format has no links, or no tests.
            table["kind"] = describe_components(links.pattern, links.noise, self.block_names_)
            if links.p_value is not None:
                table["correlation"] = links.correlation
                table["p-value"] = links.p_value
        return table


def sparsify_decomposition(
    data: PreprocessedDataset, start: Decomposition, keep: Array, callback: Callback | None
) -> tuple[Decomposition, Convergence]:
    """Fit sparse loadings from `start`, whose scores are orthonormal.

    `keep` is (blocks, components). Blocks with shared columns count as one.
    """
    blocks = data.blocks
    dtype = get_host_dtype(blocks[0].prototype)
    if data.dataset.shares_rows:
        result = compute_sparse_components(blocks, [start.shared], start.specific, keep, callback)
        shared = result.scores.astype(dtype)
        specific = [loadings.astype(dtype) for loadings in result.loadings]
        weights = result.weights
        explained = compute_explained_ratios(data, [shared] * len(blocks), specific)
    else:
        stack = VStackBlock(blocks)
        result = compute_sparse_components([stack], start.specific, [start.shared], keep, callback)
        shared = result.loadings[0].astype(dtype)
        specific = stack.split(result.scores.astype(dtype))
        weights = result.weights * len(blocks)
        explained = compute_explained_ratios(data, specific, [shared] * len(blocks))
    dense = start.dense or start
    decomposition = Decomposition(shared, specific, explained.astype(dtype), weights, dense=dense)
    return decomposition, result.convergence


@dataclass(eq=False, repr=False)
class SparseLoadingsMixin(BaseDecomposition):
    """A multi-block estimator that can select features.

    Parameters
    ----------
    keep : int, or a dict or list by block, optional
        How many features of each block have a nonzero loading on each component. A block's entry
        is one number, or a list with one for each component. None, a block that a dict leaves out
        and a number above the block's width keep all. Blocks with shared columns have the same
        loadings, and take one number or one list.
    """

    _: KW_ONLY
    keep: Any = None

    def _build_configs(self, block_names: list[Any]) -> list[PreprocessingConfig]:
        configs = super()._build_configs(block_names)
        if isinstance(self.keep, str):
            raise ValueError(
                f"keep must be a number of features, not {self.keep!r}. To choose it from the "
                "data, give GridSearchCV some candidates."
            )
        if self.shared == "columns" and isinstance(self.keep, Mapping):
            raise ValueError(
                "Blocks with shared columns have the same loadings, so keep must be one number, "
                "or a list with one for each component."
            )
        if self.keep is not None and not isinstance(self.n_components, str):
            # An invalid value raises before the dense fit.
            self._validate_keep(block_names, [1] * len(block_names), self.n_components)
        return configs

    def _validate_keep(
        self, block_names: list[Any], feature_counts: list[int], n_components: Any
    ) -> Array:
        if self.shared == "columns":
            return validate_keep(self.keep, ["all"], feature_counts[:1], n_components)
        return validate_keep(self.keep, block_names, feature_counts, n_components)

    def _resolve_keep(self, data: PreprocessedDataset, dense: Decomposition) -> Array:
        """Return `keep` as (blocks, components), for the components that `dense` has."""
        n_fitted = dense.shared.shape[1]
        n_requested = n_fitted if isinstance(self.n_components, str) else self.n_components
        feature_counts = [block.shape[1] for block in data.blocks]
        keep = self._validate_keep(data.dataset.block_names, feature_counts, n_requested)
        return keep[:, :n_fitted]


class IterativeMixin(BaseDecomposition):
    """An estimator whose method iterates.

    Parameters
    ----------
    tol, max_iter
        When the iteration stops, as in the method's function.

    Attributes
    ----------
    convergence_, n_iter_
        How it ended, and after how many steps.
    """

    def _run_method(
        self, method: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Decomposition:
        result = method(
            *arguments, shared=self.shared, tol=self.tol, max_iter=self.max_iter, **options
        )
        self.convergence_ = result.convergence
        self.n_iter_ = max(result.convergence.n_iter, 1)
        return Decomposition(result.shared, result.specific, result.explained)

    def _set_empty_attributes(self, n_blocks: int) -> None:
        self.convergence_ = Convergence(True, 0, "loss")
        self.n_iter_ = 1
