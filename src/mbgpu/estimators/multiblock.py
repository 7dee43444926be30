"""The parameters, fit and results that the decomposition estimators share."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.metaestimators import available_if

from mbgpu._backends import forbid_gradients, to_numpy
from mbgpu._blocks.views import rescale_array
from mbgpu._model_selection.n_components import select_n_components
from mbgpu._model_selection.resampling import LoadingStatistics, bootstrap_loadings
from mbgpu._preprocessing.dataset import AlignedDataset, join_all_samples, join_features
from mbgpu._preprocessing.inputs import HIGHLY_VARIABLE, LabeledBlock, as_tables, reorder_scores
from mbgpu._preprocessing.pipeline import PreprocessedDataset, preprocess_jointly
from mbgpu._types import Array, Callback, Shared
from mbgpu._validation.arguments import check_choice, check_count, check_number
from mbgpu._validation.metadata import align_sample_values
from mbgpu._validation.names import format_names
from mbgpu._validation.tables import Table, orient_single_sample
from mbgpu.estimators.base import BaseMultiBlockEstimator, EstimatorInput, FitReport
from mbgpu.estimators.fitted_model import (
    Decomposition,
    FittedModel,
    build_empty_decomposition,
    build_fitted_model,
)
from mbgpu.estimators.output import PANDAS_OUTPUT, OutputFormat
from mbgpu.estimators.stability import Stability, build_stability, check_same_training_data


@dataclass(eq=False, repr=False)
class BaseDecomposition(BaseMultiBlockEstimator):
    """A decomposition into a factor that all blocks share and a specific factor for each.

    A subclass implements `_decompose`. If its tags say that it requires a target, that finds `y`
    in `data.dataset`, aligned with the samples.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" counts the components that stand out from the noise and predict held-out cells,
        which may be none; see `component_errors_`. None, where it is the default, gives all.
    shared : "rows" or "columns"
        Whether the blocks have the same samples, or the same features. Samples are rows.
    center, scale : bool
        Give each feature mean zero, and unit variance, within its block.
    weighting : "equal" or "none"
        "equal" gives each block a sum of squares of 1, or less by the share of samples it lacks.
    whiten : bool
        True keeps the method's own normalization. With False, the loadings have unit length and
        the scores carry their variance as PCA's do, which suits clustering.

    Attributes
    ----------
    shared_ : (samples, components), or (features, components) for shared columns
        The scores, or the loadings, that all blocks have.
    specific_ : list or dict by block
        The other factor. Loadings are those of the preprocessed blocks, and zero for dropped parts.
    explained_ : (blocks, components)
        The fraction of each preprocessed block's observed cells that each component explains.
    n_components_, n_features_in_ : int
    component_errors_ : Series or None
        For "auto", the held-out error by number of components, over that of none.
    dropped_ : list
        For shared columns, the features that were not in every block.
    """

    # The values of `shared` for which the method puts the data's scale into its shared factor
    _scale_in_shared: ClassVar[tuple[Shared, ...]] = ("columns",)

    n_components: int | str | None = 2
    _: KW_ONLY
    shared: Shared = "rows"
    center: bool = True
    scale: bool = False
    weighting: str = "equal"
    whiten: bool = True
    compositional: Any = ()
    min_prevalence: float = 0.0
    block_sizes: Any = None
    layer: Any = None
    mask_var: Any = HIGHLY_VARIABLE
    backend: str | None = None
    device: str | None = None
    progress: bool | None = None

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        """Pass `data.blocks` to the method's public function."""
        raise NotImplementedError

    def _set_empty_attributes(self, n_blocks: int) -> None:
        """Set a subclass's attributes for a model without components."""

    def _refit(self, data: PreprocessedDataset) -> tuple[Array, list[Array]]:
        """Return the shared and specific factors of a resample, without changing this model."""
        decomposition = copy.copy(self)._decompose(data, self.n_components_, None)
        return decomposition.shared, decomposition.specific

    def _check_parameters(self) -> None:
        check_choice("shared", self.shared, ("rows", "columns"))
        check_choice("weighting", self.weighting, ("equal", "none"))
        keeps_all = self.n_components is None and type(self).n_components is None
        if self.n_components != "auto" and not keeps_all:
            check_count("n_components", self.n_components)

    def _get_scaling_options(self) -> dict[str, bool]:
        return {"center": self.center, "scale": self.scale, "equalize": self.weighting == "equal"}

    def _read_inputs(
        self, X: Any, y: Any = None, groups: Any = None, *, use_mask: bool = True
    ) -> EstimatorInput:
        if groups is not None and self.shared == "columns":
            raise ValueError("groups are for shared rows; with shared columns, pass their means.")
        inputs = super()._read_inputs(X, y, groups, use_mask=use_mask)
        if inputs.input_format == "table" and len(inputs.tables) > 1 and self.shared == "columns":
            raise ValueError(
                "Blocks with shared columns have their own samples; pass a list or a dict."
            )
        return inputs

    def _align_blocks(self, blocks: list[LabeledBlock]) -> AlignedDataset:
        dataset = join_all_samples(blocks) if self.shared == "rows" else join_features(blocks)
        dataset.check_overlap()
        if self.center and min(np.sum(rows >= 0) for rows in dataset.row_indices) < 2:
            raise ValueError("A block has only 1 sample, which centring would leave all zero.")
        if any(dataset.has_missing) and self.n_components is None:
            raise ValueError("Missing cells (NaN) are imputed at a low rank; set n_components.")
        return dataset

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Learn the preprocessing and the components.

        Parameters
        ----------
        X : blocks
            A list, a dict or a MuData, or one table that `block_sizes` or two levels of column
            names divide. Cells may be missing, and a sample may lack blocks. Results are labelled
            if the blocks are.
        y : ignored
        groups : one label per sample, dict or str, optional
            For shared rows: the subject, site or family, where samples are not independent. Links
            are then also tested by permuting whole groups, and "auto" holds whole groups out if
            there are ten or more. Matched by name, where both have names. A string names a column
            of `obs`.

        Returns
        -------
        self
        """
        return self._fit(X, y, groups)

    def _fit_dataset(
        self, inputs: EstimatorInput, dataset: AlignedDataset, callback: Callback | None
    ) -> FitReport:
        dataset.check_group_count()
        selection = None
        if isinstance(self.n_components, str):
            selection, data = select_n_components(dataset, callback)
            n_components: int | None = selection.n_components
        else:
            n_components = self.n_components
            data = preprocess_jointly(dataset, n_components, callback)
        if n_components == 0:
            self._set_empty_attributes(len(data.blocks))
            decomposition = build_empty_decomposition(data)
        else:
            decomposition = self._decompose(data, n_components, callback)
        is_truncated = n_components is not None
        self.projection_ = build_fitted_model(data, decomposition, is_truncated=is_truncated)
        self.n_components_ = int(decomposition.shared.shape[1])
        self.component_errors_ = None if selection is None else selection.errors
        self.dropped_ = list(dataset.dropped)
        return FitReport(data.observed_fits, [] if selection is None else [selection.note])

    def _get_normalization(self, whiten: bool | None) -> tuple[Any, float, float]:
        """Return the norms to move from loadings to scores, and the scale factor of each.

        The fitted model is in the units of the preprocessed blocks, which only this undoes.
        """
        model = self._model
        if self.whiten if whiten is None else whiten:
            is_scale_in_scores = (self.shared in self._scale_in_shared) == model.shares_rows
            if is_scale_in_scores:
                return 1, model.scale_factor, 1.0
            return 1, 1.0, model.scale_factor
        squares = sum(np.sum(loadings**2, axis=0) for loadings in model.list_loadings())
        return np.where(squares, np.sqrt(squares), 1), model.scale_factor, 1.0

    def _wrap_scores(
        self, output: OutputFormat, labeled_scores: list[tuple[Any, Array]], whiten: bool | None
    ) -> list[Any]:
        norms, scale_factor, _ = self._get_normalization(whiten)
        names = self._component_names
        return [
            output.wrap_array(rescale_array(scores * norms, scale_factor), labels, names)
            for labels, scores in labeled_scores
        ]

    def _wrap_training_scores(self, output: OutputFormat, whiten: bool | None = None) -> list[Any]:
        if self.shared == "rows":
            labeled_scores = [(self.blocks_[0].samples, self._model.shared)]
        else:
            labeled_scores = [(block.samples, block.specific) for block in self.blocks_]
        return self._wrap_scores(output, labeled_scores, whiten)

    def _wrap_loadings(self, output: OutputFormat, whiten: bool | None = None) -> list[Any]:
        norms, _, scale_factor = self._get_normalization(whiten)
        tables = []
        for block in self.blocks_[: None if self.shared == "rows" else 1]:
            loadings = block.specific if self.shared == "rows" else self._model.shared
            loadings = rescale_array(loadings / norms, scale_factor)
            loadings = block.preprocessor.insert_dropped_features(loadings)
            tables.append(output.wrap_array(loadings, block.features, self._component_names))
        return tables

    def score_tables(self, *, whiten: bool | None = None) -> dict[Any, pd.DataFrame]:
        """The training samples' scores.

        Parameters
        ----------
        whiten : bool, optional
            Overrides the model's parameter.

        Returns
        -------
        dict of DataFrame
            Samples by components: for each block, or for shared rows under "all".
        """
        tables = self._wrap_training_scores(PANDAS_OUTPUT, whiten)
        return {"all": tables[0]} if self.shared == "rows" else self._key_by_block(tables)

    def loading_tables(self, *, whiten: bool | None = None) -> dict[Any, pd.DataFrame]:
        """The features' loadings.

        Parameters
        ----------
        whiten : bool, optional
            Overrides the model's parameter.

        Returns
        -------
        dict of DataFrame
            Features by components: for each block, or for shared columns under "all".
        """
        tables = self._wrap_loadings(PANDAS_OUTPUT, whiten)
        return self._key_by_block(tables) if self.shared == "rows" else {"all": tables[0]}

    def tables(self, *, whiten: bool | None = None) -> tuple[pd.DataFrame, dict[Any, pd.DataFrame]]:
        """`shared_` and `specific_` as pandas tables, whatever the input was.

        Parameters
        ----------
        whiten : bool, optional
            Overrides the model's parameter.

        Returns
        -------
        shared : DataFrame
        specific : dict of DataFrame
        """
        scores = self.score_tables(whiten=whiten)
        loadings = self.loading_tables(whiten=whiten)
        return (scores["all"], loadings) if self.shared == "rows" else (loadings["all"], scores)

    @property
    def shared_(self) -> Any:
        wrap = self._wrap_training_scores if self.shared == "rows" else self._wrap_loadings
        return wrap(self.output_)[0]

    @property
    def specific_(self) -> Any:
        wrap = self._wrap_loadings if self.shared == "rows" else self._wrap_training_scores
        factors = wrap(self.output_)
        is_unnamed = self.block_names_ == list(range(len(factors)))
        return factors if is_unnamed else self._key_by_block(factors)

    # With this method, `set_output` would force a list of the blocks' scores into one table.
    get_feature_names_out = available_if(
        lambda self: self.shared == "rows" or getattr(self, "form_", "table") == "table"
    )(BaseMultiBlockEstimator.get_feature_names_out)

    def summary(self) -> pd.DataFrame:
        """Describe the components.

        Returns
        -------
        DataFrame
            One row per component, with the fraction that it explains of each block.
        """
        columns = [f"explained in {name}" for name in self.block_names_]
        return pd.DataFrame(self._model.explained.T, self._component_names, columns)

    @forbid_gradients
    def transform(self, X: Any, *, whiten: bool | None = None) -> Any:
        """Score new samples.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.
        whiten : bool, optional
            Overrides the model's parameter.

        Returns
        -------
        (samples, components)
            For shared columns, a list or dict with each block's own. A sample with no values at
            all gets NaN.
        """
        output, indices, subsets = self._project_new_samples(X, FittedModel.compute_scores)
        labeled_scores = [(subset.dataset.labels, subset.result) for subset in subsets]
        scores = self._wrap_scores(output, labeled_scores, whiten)
        if self.shared == "rows" or self.form_ == "table":
            return scores[0]
        scores_by_index = dict(zip(indices, scores, strict=True))
        if isinstance(X, list | tuple):
            return [scores_by_index.get(index) for index in range(len(X))]
        return {self.blocks_[k].name: scores for k, scores in scores_by_index.items()}

    @forbid_gradients
    def transform_blocks(self, X: Any, *, whiten: bool | None = None) -> dict[Any, Any]:
        """Score new samples in each block.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.
        whiten : bool, optional
            Overrides the model's parameter.

        Returns
        -------
        dict of (samples, components)
            By the name of each given block. A sample that lacks the block gets NaN. For shared
            rows they add up to `transform` of a sample that has every block.
        """
        output, indices, subsets = self._project_new_samples(X, FittedModel.compute_block_scores)
        labeled_scores = [
            (subset.dataset.labels, scores)
            for subset in subsets
            for scores in subset.result.values()
        ]
        names = [self.blocks_[k].name for k in indices]
        return dict(zip(names, self._wrap_scores(output, labeled_scores, whiten), strict=True))

    def score(self, X: Any, y: Any = None) -> float:
        """The fraction of new samples' prepared sum of squares that the model predicts.

        Each observed cell is predicted from its sample's other observed cells, so surplus
        components lower the score.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.
        y : ignored

        Returns
        -------
        float
        """
        *_, subsets = self._project_new_samples(X, FittedModel.compute_squared_errors)
        error, total = np.sum([subset.result for subset in subsets], axis=0)
        return float(1 - error / total) if total else 0.0

    def _match_score_tables(self, X: Any) -> tuple[list[Table], list[tuple[int, Table]]]:
        """Return the score tables in `X`, and the table from which to rebuild each block."""
        tables, input_format = as_tables(X)
        n_blocks = len(self.blocks_)
        if self.shared == "rows":
            return tables, [(index, tables[0]) for index in range(n_blocks)]
        names = self.block_names_ if input_format == "dict" else list(range(n_blocks))
        n_supplied = len(X) if input_format == "list" else 1
        is_identifiable = input_format == "dict" or n_supplied == n_blocks
        if not is_identifiable or any(table.name not in names for table in tables):
            raise ValueError(
                f"Pass the scores in a dict with keys among {format_names(self.block_names_)}."
            )
        return tables, [(names.index(table.name), table) for table in tables]

    @forbid_gradients
    def inverse_transform(self, X: Any) -> Any:
        """Rebuild the blocks from scores.

        Parameters
        ----------
        X : (samples, components)
            As `transform` gives them.

        Returns
        -------
        blocks
            In the form and the units that `fit` was given; compositions sum to one.
        """
        model = self._model
        if not self.n_components_:
            raise ValueError(
                "The model found only noise (n_components_=0), so inverse_transform has no scores."
            )
        tables, block_tables = self._match_score_tables(X)
        output = OutputFormat.from_inputs(tables, X)
        norms, scale_factor, _ = self._get_normalization(None)
        names = self._component_names
        rebuilt = {}
        for index, table in block_tables:
            block = model.blocks[index]
            table = orient_single_sample(table, names, len(names))
            scores = rescale_array(reorder_scores(table, names), 1 / scale_factor) / norms
            values = block.preprocessor.inverse_transform(scores @ model.get_loadings(index).T)
            if self.form_ != "table":
                values = output.wrap_array(values, table.samples, block.features)
            rebuilt[block.name] = values
        if self.form_ == "table":
            features = model.concatenate_feature_names()
            return output.wrap_array(np.hstack(list(rebuilt.values())), table.samples, features)
        return list(map(rebuilt.get, self.block_names_)) if self.form_ == "list" else rebuilt

    def bootstrap(
        self,
        X: Any,
        n_resamples: int = 200,
        *,
        level: float = 0.95,
        groups: Any = None,
        seed: int = 0,
    ) -> Stability:
        """The stability of the components, and intervals for their loadings.

        Each resample of the samples is fitted anew, and its components are matched to the model's
        in order and sign. An interval is the estimate, give or take a normal quantile times the
        resamples' root mean square distance from it. The number of components, DISCO's pattern,
        the features' scales, zeros and missing cells are as in the whole sample.

        Parameters
        ----------
        X : blocks
            What the model was fitted to.
        n_resamples : int
        level : float
            Of the intervals, and of the lower limit of the congruences.
        groups : one label per sample, dict or str, optional
            For shared rows: whole groups are drawn.
        seed : int

        Returns
        -------
        Stability
            Its `components` has the congruences, and its `loadings` the intervals. With `keep`,
            it also says how often each feature was selected.
        """
        model = self._model
        level = check_number("level", level, lambda value: 0 < value < 1, "between 0 and 1")
        n_resamples = check_count("n_resamples", n_resamples, 2)
        seed = check_count("seed", seed, 0)
        if self.n_components is None:
            raise ValueError(
                "bootstrap cannot use n_components=None, since a resample has a lower rank; set "
                "n_components."
            )
        if not self.n_components_:
            raise ValueError("The model found only noise, so there is nothing to resample.")

        def resample(dataset: AlignedDataset, callback: Callback | None) -> LoadingStatistics:
            dataset.report_missing_data()
            dataset.check_group_count()
            data = preprocess_jointly(dataset, self.n_components_, callback)
            check_same_training_data(data, model)
            reference = np.vstack(model.list_loadings()).astype(float)
            reference = reference * np.sqrt(np.diag(model.score_gram))
            return bootstrap_loadings(data, self._refit, reference, n_resamples, seed, callback)

        statistics = self._run_on_dataset(self._read_inputs(X, groups=groups), resample)
        is_sparse = getattr(self, "keep", None) is not None
        return build_stability(statistics, self.loading_tables(), model, level, is_sparse)

    def _get_sample_scores(self) -> dict[Any, pd.DataFrame]:
        return self.score_tables()

    def _get_block_scores(self, blocks: Any) -> tuple[dict[Any, pd.DataFrame], bool]:
        tables = self.score_tables()
        if self.shared == "columns":
            return tables, True
        if blocks is None:
            raise ValueError("This figure needs the blocks that the model was fitted to.")
        samples = tables["all"].index
        block_scores = {}
        for name, scores in self.transform_blocks(blocks).items():
            scores = scores if isinstance(scores, pd.DataFrame) else pd.DataFrame(to_numpy(scores))
            aligned = align_sample_values(scores, None, [samples], "blocks")
            block_scores[name] = aligned.set_axis(samples)
        return block_scores, True

    def _get_feature_weights(self) -> dict[Any, pd.DataFrame]:
        return self.loading_tables()
