"""The parameters, fit and results that the supervised estimators share."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from mbgpu._backends import forbid_gradients
from mbgpu._model_selection.folds import BlockPLSProblem
from mbgpu._model_selection.prediction import compute_decisions
from mbgpu._model_selection.search import (
    SearchConfig,
    SearchResult,
    compute_selection_frequencies,
    cross_validate_nested,
)
from mbgpu._model_selection.splits import SplitConfig, has_explicit_splits
from mbgpu._model_selection.targets import Target
from mbgpu._preprocessing.dataset import AlignedDataset, insert_nan_rows, join_all_samples
from mbgpu._preprocessing.inputs import HIGHLY_VARIABLE, LabeledBlock
from mbgpu._types import Array, Callback
from mbgpu._validation.arguments import (
    check_choice,
    check_count,
    check_tolerance,
    validate_host_array,
)
from mbgpu._validation.names import format_names
from mbgpu.estimators.base import BaseMultiBlockEstimator, EstimatorInput, FitReport
from mbgpu.estimators.fitted_model import FittedBlock, FittedModel
from mbgpu.estimators.output import PANDAS_OUTPUT, OutputFormat
from mbgpu.estimators.supervised.fitted import (
    SupervisedState,
    average_block_scores,
    describe_fit,
    describe_search,
    fit_final_model,
)
from mbgpu.estimators.supervised.performance import Performance, build_performance


def _build_design_matrix(design: Any, block_names: list[Any]) -> Array:
    """Validate `design`, and return the weights that link the blocks, with y last."""
    n_blocks = len(block_names)
    if isinstance(design, pd.DataFrame) and design.columns.tolist() != list(range(len(design))):
        order = block_names + [name for name in design.columns if name not in block_names]
        if len(order) > n_blocks + 1 or not set(order) == set(design.index) == set(design.columns):
            raise ValueError(
                f"design's rows and columns must be named {format_names(block_names)}."
            )
        design = design.loc[order, order]
    weights = validate_host_array("design", design)
    matrix = np.ones((n_blocks + 1, n_blocks + 1))
    if weights.shape not in ((), (n_blocks, n_blocks), matrix.shape):
        raise ValueError(
            f"design must be a number, or a square matrix of the {n_blocks} block(s) and "
            f"optionally y; its shape is {weights.shape}."
        )
    n_rows = len(weights) if weights.ndim else n_blocks
    matrix[:n_rows, :n_rows] = weights
    if not (np.all(np.isfinite(weights) & (weights >= 0)) and np.allclose(matrix, matrix.T)):
        raise ValueError("design must be symmetric, with weights of 0 or more.")
    np.fill_diagonal(matrix, 0)
    is_linked = np.linalg.matrix_power((matrix + np.eye(n_blocks + 1)) > 0, n_blocks)[-1, :-1]
    if not is_linked.all():
        raise ValueError(f"design does not link block {block_names[is_linked.argmin()]!r} to y.")
    return matrix


def _get_feature_index(block: FittedBlock) -> pd.Index:
    n_features = block.preprocessor.n_features
    return pd.RangeIndex(n_features) if block.features is None else block.features


@dataclass(eq=False, repr=False)
class BaseBlockPLS(BaseMultiBlockEstimator):
    """Sparse multi-block PLS: the base of `BlockPLSDA` and `BlockPLS`.

    Parameters
    ----------
    n_components : int
    keep : int, dict or list by block, "auto" or None
        The most features that a block has in a component. A block's entry is a number, or a list
        by component. None, or a number above the width, keeps all. "auto" tunes each component in
        turn by cross-validation, and takes the sparsest within a standard error of the least error.
        Under a vote, the same must then hold for the mean error of the blocks on their own.
    design : float or matrix
        The weight of the covariance between two blocks, where that with y is 1. Near 0 the model
        only predicts; near 1 its blocks also agree. A matrix may have y as its last row and column.
    scale : bool
        Give each feature unit variance. Otherwise each block is scaled as a whole, to a mean
        variance of 1.
    grid : list of int, or dict of them by block
        The candidates of "auto", which tries every combination. By default 2, 5, 10, 20, 50 and
        100; fewer for four or five blocks, and beyond that the same number in all.
    cv : int, "loo", a scikit-learn splitter, or a list of splits
        The folds of "auto". A number of them is stratified by class, and keeps `groups` whole. A
        split is a (train, test) pair of row indices, or the test indices alone.
    n_repeats : int
        How often a number of folds is drawn.
    seed : int
        Of those draws.
    tol : float
        A component is finished when its scores move no more than a squared change of `tol` in the
        weights would move them.
    max_iter : int

    Attributes
    ----------
    keep_ : dict of list of int
        By block and component.
    tuning_ : DataFrame or None
        The cross-validated "error" of each component and grid point, and which was "chosen". The
        least of them is optimistic: report `performance` instead.
    frequencies_ : dict of Series, or None
        By block, after "auto": the share of 20 random halves of the samples that select each
        feature at `keep_`.
    explained_ : (blocks, components)
        The fraction of each preprocessed block that its own scores explain.
    y_ : Series or DataFrame
        The training samples' labels or responses.
    n_components_, n_iter_ : int
    """

    _allowed_rules: ClassVar[tuple[str, ...]]

    n_components: int = 2
    _: KW_ONLY
    keep: Any = None
    design: Any = 0.1
    rule: str = ""
    scale: bool = True
    grid: Any = None
    cv: Any = 5
    n_repeats: int = 3
    seed: int = 0
    tol: float = 1e-6
    max_iter: int = 1000
    compositional: Any = ()
    min_prevalence: float = 0.0
    block_sizes: Any = None
    layer: Any = None
    mask_var: Any = HIGHLY_VARIABLE
    backend: str | None = None
    device: str | None = None
    progress: bool | None = None

    def _encode_target(self, y: Any, values: Array) -> Target:
        """Build the target from the input `y` and its `values` for the samples that have data."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        check_choice("rule", self.rule, self._allowed_rules)

    def _get_scaling_options(self) -> dict[str, bool]:
        return {"scale": bool(self.scale), "equalize": not self.scale}

    def _align_blocks(self, blocks: list[LabeledBlock]) -> AlignedDataset:
        dataset = join_all_samples(blocks)
        dataset.check_overlap()
        if dataset.has_data.sum() < 2:
            raise ValueError("There is only 1 sample, which centring would leave all zero.")
        return dataset

    def _build_split_config(self, cv: Any, n_repeats: int) -> SplitConfig:
        return SplitConfig(
            cv, check_count("n_repeats", n_repeats), check_count("seed", self.seed, 0)
        )

    def _build_problem(
        self, y: Any, dataset: AlignedDataset
    ) -> tuple[BlockPLSProblem, SearchConfig]:
        target = self._encode_target(y, dataset.y)
        problem = BlockPLSProblem(
            dataset=dataset,
            target=target._replace(values=insert_nan_rows(target.values, dataset.has_data)),
            design=_build_design_matrix(self.design, dataset.block_names),
            n_components=check_count("n_components", self.n_components),
            rule=self.rule,
            tol=check_tolerance(self.tol, BaseBlockPLS.tol),
            max_iter=check_count("max_iter", self.max_iter),
        )
        split_config = self._build_split_config(self.cv, self.n_repeats)
        return problem, SearchConfig.from_parameters(self.keep, self.grid, split_config, problem)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn the preprocessing, `keep` if it is "auto", and the components.

        Parameters
        ----------
        X : blocks
            A list, a dict or a MuData, or one table, which `block_sizes` or two levels of column
            names may divide. Cells may be missing, and a sample may lack blocks.
        y : labels or responses, dict or str
            Matched to the samples by name, where both have names. A string names a column of
            `obs`. Labels that differ only in whitespace or Unicode form are one class.
        groups : one label per sample, dict or str, optional
            Tuning keeps each group, such as a subject's repeated measures, within one fold.

        Returns
        -------
        self
        """
        return self._fit(X, y, groups)

    def _fit_dataset(
        self, inputs: EstimatorInput, dataset: AlignedDataset, callback: Callback | None
    ) -> FitReport:
        problem, search = self._build_problem(inputs.y, dataset)
        fold = problem.build_fold(problem.rows)
        keep, errors = search.select_keep(problem, problem.rows, callback)
        search_result = None
        if errors is not None:
            frequencies = compute_selection_frequencies(problem, [keep], self.seed)
            search_result = SearchResult(search.grid, errors, frequencies)
        self.projection_, self.supervision_ = fit_final_model(problem, fold, keep, search_result)
        self.target_ = problem.target
        notes = describe_fit(problem, fold)
        if search_result is not None:
            notes += describe_search(problem, self.keep_, len(search_result.grid))
        return FitReport(fold.fits, model_notes=notes)

    def performance(
        self, X: Any, y: Any, groups: Any = None, *, cv: Any = 5, n_repeats: int | None = None
    ) -> Performance:
        """Estimate the error on new samples, by cross-validation of the whole procedure.

        Each fold learns its own preprocessing, gap filling, markers and, with "auto", `keep`. The
        model need not be fitted, and is not changed. Numbers for `keep` that were chosen on these
        samples make the estimate optimistic, so leave "auto" in place.

        Parameters
        ----------
        X, y, groups
            As in `fit`.
        cv : int, "loo", a scikit-learn splitter, or a list of splits
            The outer folds. The model's own `cv` gives the inner ones.
        n_repeats : int, optional
            How often a number of outer folds is drawn; by default the model's `n_repeats`.

        Returns
        -------
        Performance
        """
        config = self._build_split_config(cv, self.n_repeats if n_repeats is None else n_repeats)
        inputs = self._read_inputs(X, y, groups)

        def evaluate(dataset: AlignedDataset, callback: Callback | None) -> Performance:
            problem, search = self._build_problem(inputs.y, dataset)
            if search.keep is None and has_explicit_splits(self.cv):
                raise ValueError(
                    "The model's cv lists splits of all samples, which cannot tune within a fold. "
                    "Pass them to performance, and give the model a number or a splitter."
                )
            splits = problem.generate_splits(config, problem.rows)
            predictions = cross_validate_nested(problem, search, splits, callback)
            frequencies = compute_selection_frequencies(problem, predictions.keeps, config.seed)
            return build_performance(problem, predictions, frequencies)

        return self._run_on_dataset(inputs, evaluate)

    @property
    def _state(self) -> SupervisedState:
        check_is_fitted(self)
        return self.supervision_

    @property
    def n_components_(self) -> int:
        return self._state.keep.shape[1]

    @property
    def n_iter_(self) -> int:
        return self._state.n_iter

    @property
    def keep_(self) -> dict[Any, list[int]]:
        return self._key_by_block(self._state.keep.tolist())

    @property
    def y_(self) -> Any:
        samples = self.blocks_[0].samples
        target = self.target_
        if not target.is_class:
            return pd.DataFrame(target.values, samples, target.names)
        has_data = ~np.isnan(target.values[:, 0])
        labels = target.decode_classes(target.values.argmax(axis=1), has_data)
        return pd.Series(labels, samples, name=target.names.name)

    @property
    def frequencies_(self) -> dict[Any, pd.Series] | None:
        if (search_result := self._state.search_result) is None:
            return None
        return self._key_by_block(
            pd.Series(frequencies, _get_feature_index(block), name="frequency")
            for frequencies, block in zip(search_result.frequencies, self.blocks_, strict=True)
        )

    @property
    def tuning_(self) -> pd.DataFrame | None:
        if (search_result := self._state.search_result) is None:
            return None
        columns = [f"keep in {name}" for name in self.block_names_]
        grid = pd.DataFrame(search_result.grid, columns=columns)
        tables = [
            grid.assign(error=errors, chosen=(search_result.grid == keep).all(axis=1))
            for errors, keep in zip(search_result.errors, self._state.keep.T, strict=True)
        ]
        return pd.concat(tables, keys=self._component_names).reset_index(0).reset_index(drop=True)

    def summary(self) -> pd.DataFrame:
        """Describe the components.

        Returns
        -------
        DataFrame
            One row per component. For each block: the fraction explained, the number of features
            with a weight, and the correlation of its scores with y's in the training samples.
        """
        state = self._state
        statistics = {
            "explained in {}": self.projection_.explained,
            "kept in {}": [np.count_nonzero(weights, axis=0) for weights in state.weights],
            "correlation of {} with y": state.predictor.correlations,
        }
        columns = {
            template.format(name): values
            for template, rows in statistics.items()
            for name, values in self._key_by_block(rows).items()
        }
        return pd.DataFrame(columns, self._component_names)

    def score_tables(self) -> dict[Any, pd.DataFrame]:
        """The training samples' scores by block, after their mean under "all"."""
        block_scores = self._key_by_block(self._state.scores)
        return {
            name: PANDAS_OUTPUT.wrap_array(scores, self.blocks_[0].samples, self._component_names)
            for name, scores in ({"all": self.projection_.shared} | block_scores).items()
        }

    def _build_feature_tables(self, matrices: Iterable[Array]) -> dict[Any, pd.DataFrame]:
        names = self._component_names
        return self._key_by_block(
            PANDAS_OUTPUT.wrap_array(
                block.preprocessor.insert_dropped_features(matrix), block.features, names
            )
            for block, matrix in zip(self.blocks_, matrices, strict=True)
        )

    def weight_tables(self) -> dict[Any, pd.DataFrame]:
        """The sparse weights by block, each of unit length; mixOmics calls them loadings."""
        return self._build_feature_tables(self._state.weights)

    def loading_tables(self) -> dict[Any, pd.DataFrame]:
        """By block, the regression coefficients of all preprocessed features on its scores."""
        return self._build_feature_tables(block.specific for block in self.blocks_)

    def correlation_tables(self) -> dict[Any, pd.DataFrame]:
        """By block, the correlations of all features with the block's scores."""
        return self._build_feature_tables(self._state.correlations)

    def markers(self) -> pd.DataFrame:
        """List the selected features.

        Returns
        -------
        DataFrame
            "block", "feature", "component" and "weight", the largest first within a block and
            component. For classes, "highest in" is the one with the highest mean. After tuning,
            "frequency" is the share of half-samples that select the feature, for any component.
        """
        state = self._state
        tables = []
        for k, (block, weights) in enumerate(zip(self.blocks_, state.weights, strict=True)):
            rows, columns = np.nonzero(weights)
            order = np.lexsort((-np.abs(weights[rows, columns]), columns))
            rows = rows[order]
            columns = columns[order]
            kept_indices = block.preprocessor.kept_indices
            feature_indices = rows if kept_indices is None else kept_indices[rows]
            table = {
                "block": [block.name] * len(rows),
                "feature": _get_feature_index(block)[feature_indices].to_flat_index(),
                "component": self._component_names[columns],
                "weight": weights[rows, columns],
            }
            if state.top_classes is not None:
                table["highest in"] = self.target_.names[state.top_classes[k][rows]]
            if state.search_result is not None:
                table["frequency"] = state.search_result.frequencies[k][feature_indices]
            if rows.size:
                tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)

    def _score_new_samples(self, X: Any) -> tuple[OutputFormat, AlignedDataset, dict[int, Array]]:
        """Return the output format, the samples, and the scores by index of each block in `X`."""
        output, _, (projected,) = self._project_new_samples(X, FittedModel.compute_block_scores)
        projected.dataset.report_empty_samples()
        return output, projected.dataset, dict(sorted(projected.result.items()))

    def _stack_new_scores(self, X: Any) -> tuple[OutputFormat, AlignedDataset, Array, Array]:
        """Return the output format, the samples, and the scores and presence for a `Predictor`."""
        output, dataset, block_scores = self._score_new_samples(X)
        scores = np.full((len(self.blocks_), self.n_components_, dataset.n_samples), np.nan)
        scores[list(block_scores)] = np.stack(list(block_scores.values())).mT
        is_present = ~np.isnan(scores[:, 0])
        return output, dataset, np.where(is_present[:, None], scores, 0), is_present

    def _compute_decisions(self, X: Any) -> tuple[OutputFormat, AlignedDataset, Array]:
        self._check_parameters()
        output, dataset, scores, is_present = self._stack_new_scores(X)
        decisions = compute_decisions(self.rule, self._state.predictor, scores, is_present)
        return output, dataset, np.where(dataset.has_data[:, None], decisions, np.nan)

    @forbid_gradients
    def transform(self, X: Any) -> Any:
        """Score new samples.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.

        Returns
        -------
        (samples, components)
            The mean of the scores of the blocks that each sample has.
        """
        output, dataset, block_scores = self._score_new_samples(X)
        scores = average_block_scores(np.stack(list(block_scores.values())))
        return output.wrap_array(scores, dataset.labels, self._component_names)

    @forbid_gradients
    def transform_blocks(self, X: Any) -> dict[Any, Any]:
        """Score new samples in each block.

        Parameters
        ----------
        X : blocks
            As in `transform`.

        Returns
        -------
        dict of (samples, components)
            By the name of each given block. A sample that lacks the block gets NaN.
        """
        output, dataset, block_scores = self._score_new_samples(X)
        return {
            self.block_names_[k]: output.wrap_array(scores, dataset.labels, self._component_names)
            for k, scores in block_scores.items()
        }

    def _get_sample_scores(self) -> dict[Any, pd.DataFrame]:
        return {"all": self.score_tables()["all"]}

    def _get_block_scores(self, blocks: Any) -> tuple[dict[Any, pd.DataFrame], bool]:
        tables = self.score_tables()
        return {name: tables[name] for name in self.block_names_}, False

    def _get_feature_weights(self) -> dict[Any, pd.DataFrame]:
        return self.weight_tables()
