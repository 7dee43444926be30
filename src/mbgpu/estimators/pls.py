"""The two-block PLS estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from mbgpu._backends import forbid_gradients, is_array, to_numpy
from mbgpu._backends.arrays import get_host_dtype, to_device, to_host
from mbgpu._backends.execution import as_numpy_views
from mbgpu._backends.registry import INSTALL_COMMANDS, get_device_spec
from mbgpu._blocks.validation import move_to_device
from mbgpu._blocks.views import rescale_array
from mbgpu._linalg.centering import CenteredBlock
from mbgpu._model_selection.pls_cross_validation import ErrorCurve, PLSCrossValidation, PLSProblem
from mbgpu._preprocessing.dataset import AlignedDataset, join_complete_samples
from mbgpu._preprocessing.inputs import HIGHLY_VARIABLE, LabeledBlock, as_table, reorder_scores
from mbgpu._preprocessing.preprocessor import PreprocessingConfig, Preprocessor, apply_preprocessor
from mbgpu._types import Array, Callback, DataWarning, warn
from mbgpu._validation.arguments import check_choice, check_count
from mbgpu._validation.metadata import resolve_sample_argument
from mbgpu._validation.names import format_names
from mbgpu._validation.tables import Table, orient_single_sample, read_table
from mbgpu.estimators.base import EstimatorInput, FitReport
from mbgpu.estimators.fitted_model import reorder_features
from mbgpu.estimators.inference import BasePLSInference
from mbgpu.estimators.output import PANDAS_OUTPUT, OutputFormat
from mbgpu.methods.pls import (
    CONSTRAINTS,
    PLSResult,
    check_shapes,
    compositional_pls,
    restore_scales,
)


def _build_mean_model(x: CenteredBlock, y: CenteredBlock) -> PLSResult:
    """Return the model without components."""
    dtype = get_host_dtype(x.means)
    axes = [np.zeros((centered.block.shape[1], 0), dtype) for centered in (x, y)]
    scores = [np.zeros((x.block.shape[0], 0), dtype)] * 2
    statistics = [np.zeros(0, dtype)] * 3
    return PLSResult._make([*axes, *scores, *statistics, *axes, x.means, y.means])


def _find_empty_rows(labeled: LabeledBlock) -> Array:
    """Return a mask of the all-NaN samples, with a warning. Raise for partly missing ones."""
    table, block = labeled
    missing_counts = labeled.count_missing_by_row()
    if (rows := np.flatnonzero(missing_counts)).size:
        if not (is_all_nan := missing_counts[rows] == block.shape[1]).all():
            raise ValueError(
                f"Sample {table.format_sample(int(rows[is_all_nan.argmin()]))} has missing values "
                "(NaN), so it cannot be projected. Drop it."
            )
        names = format_names(list(rows if table.samples is None else table.samples[rows]))
        warn(f"{len(rows):,} sample(s) have no values, and so no scores: {names}.", DataWarning)
    return missing_counts > 0


def _make_result_property(field: str) -> property:
    def get_field(self: "CompositionalPLS") -> Any:
        return self._wrap_result_field(field, self.output_)

    return property(get_field)


@dataclass(eq=False, repr=False)
class CompositionalPLS(RegressorMixin, MultiOutputMixin, BasePLSInference):  # type: ignore[misc]
    """PLS between two compositions, or one and an ordinary block; see `mbgpu.compositional_pls`.

    Labelled samples are matched by name. Incomplete samples are dropped and zeros are replaced;
    `notes_` says what was done.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" takes the fewest components whose held-out error is not clearly above the best.
        If none clearly beat the mean of y, it takes none and predicts that.
    constraint : "auto", "both" or "x"
        Whose scores are uncorrelated; `constraint_` says what "auto" became.
    compositional : "both", "x", "y" or "none"
        Which blocks are compositions. The others are only centred.
    scale : bool
        Give the features of a block that is not a composition unit variance.
    min_prevalence : float
        Drop the parts of a composition that occur in less than this fraction of the samples.
    cv : int, "loo", a scikit-learn splitter, or a list of splits, optional
        Cross-validate during `fit`, so that `summary` shows Q2. "auto" uses 10 folds by default.
        A split is a (train, test) pair of row indices, or the test indices alone.
    block_names : two strings
        What plots, reports and notes call the blocks. Dicts and `tables` keep "x" and "y".
    layer : str, or dict with the keys "x" and "y"
        The layer of an AnnData to use in place of X, in `fit` and for new samples.
    mask_var : str, dict with the keys "x" and "y", or None
        Use the features that this column of an AnnData's var marks; by default highly_variable,
        where there is one.
    backend, device : str
        Where to compute; by default, where X is.
    progress : bool
        By default, a bar appears during long fits in terminals and notebooks.

    Attributes
    ----------
    x_weights_, y_weights_, x_loadings_, y_loadings_ : (features, components)
        As `mbgpu.compositional_pls` returns them, with zeros for the parts that were dropped.
    x_scores_, y_scores_ : (samples, components)
        Of the training samples.
    covariances_, r2x_, r2y_ : (components,)
        Each pair of scores' covariance, and the fractions of x and y that each x score explains.
    vip_ : (features of x,)
        Wold's importance in the projection. The squares' mean is 1.
    coef_, intercept_ : (features of y, features of x) and (features of y,)
        `clr(x) @ coef_.T + intercept_` predicts the log-ratios of y. An ordinary block takes the
        place of its log-ratios, in its original units.
    errors_ : array or None
        The held-out error of 1, 2, ... components over y's sum of squares, if cross-validated.
    n_components_ : int
        How many were fitted.
    constraint_ : "both" or "x"
        Whose scores are uncorrelated.
    dropped_ : list
        The samples that were left out.
    n_zeros_replaced_ : dict
        Their number in "x" and in "y".
    notes_ : list of str
        What was done to the data.

    References
    ----------
    *Partial Least Squares for compositional data applied to soil texture and grape composition*.

    de Jong, S. (1993). SIMPLS: an alternative approach to partial least squares regression.
    *Chemometrics and Intelligent Laboratory Systems* 18, 251-263.

    Examples
    --------
    >>> x, y = [[1, 9], [5, 5], [9, 1]], [[3, 1], [1, 1], [1, 3]]
    >>> CompositionalPLS(1).fit(x, y).predict([[10, 90]]).round(3)
    array([[0.75, 0.25]])
    """

    n_components: int | str = 2
    _: KW_ONLY
    constraint: str = "auto"
    compositional: str = "both"
    scale: bool = False
    min_prevalence: float = 0.0
    cv: Any = None
    block_names: tuple[str, str] = ("x", "y")
    layer: Any = None
    mask_var: Any = HIGHLY_VARIABLE
    backend: str | None = None
    device: str | None = None
    progress: bool | None = None

    x_weights_ = _make_result_property("x_weights")
    y_weights_ = _make_result_property("y_weights")
    x_loadings_ = _make_result_property("x_loadings")
    y_loadings_ = _make_result_property("y_loadings")
    x_scores_ = _make_result_property("x_scores")
    y_scores_ = _make_result_property("y_scores")
    covariances_ = _make_result_property("covariances")
    r2x_ = _make_result_property("r2x")
    r2y_ = _make_result_property("r2y")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.compositional in ("both", "x")
        tags.regressor_tags.poor_score = True
        return tags

    def _check_parameters(self) -> None:
        check_choice("constraint", self.constraint, CONSTRAINTS)
        check_choice("compositional", self.compositional, ("both", "x", "y", "none"))
        names = self.block_names
        is_text = isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)
        if not (is_text and len(names) == len(set(names)) == 2):
            raise ValueError(f"block_names must be two different strings, not {names!r}.")
        if self.scale and self.compositional == "both":
            raise ValueError("scale applies to a block that is not a composition, and both are.")

    def _read_tables(self, X: Any, y: Any, mask_var: Any) -> EstimatorInput:
        x_table = as_table("x", X, layer=self.layer, mask_var=mask_var)
        y_values = resolve_sample_argument("y", y, X, [x_table])
        y_table = as_table("y", y_values, vector_allowed=True, layer=self.layer, mask_var=mask_var)
        return EstimatorInput([X, y], [x_table, y_table], "list")

    def _move_to_device(self, tables: Sequence[Table]) -> list[Any]:
        """As in scikit-learn, y follows X to its device."""
        x, *others = arrays = super()._move_to_device(tables)
        if others and all(map(is_array, arrays)):
            backend, device = get_device_spec(x)
            if backend in INSTALL_COMMANDS:
                return as_numpy_views([x, move_to_device(others[0], backend, device)])
        return arrays

    def _build_configs(self, block_names: list[Any]) -> list[PreprocessingConfig]:
        min_prevalence = self._validate_min_prevalence()
        logratios = [self.compositional in ("both", name) for name in block_names]
        return [
            PreprocessingConfig(
                logratio, scale=self.scale and not logratio, min_prevalence=min_prevalence
            )
            for logratio in logratios
        ]

    def _align_blocks(self, blocks: list[LabeledBlock]) -> AlignedDataset:
        return join_complete_samples(blocks)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit y to X.

        Parameters
        ----------
        X : (samples, features) array or table
        y : (samples, features) array or table, or a vector
            A vector, here and in `groups`, may be a dict by sample name, or the name of a column
            of X's `obs`.
        groups : (samples,) labels, optional
            Cross-validate, and keep each group whole.

        Returns
        -------
        self
        """
        if self.n_components != "auto":
            check_count("n_components", self.n_components)
        return self._fit(X, y, groups)

    def _cross_validate(
        self, problem: PLSProblem, callback: Callback | None
    ) -> tuple[int, ErrorCurve, list[str]]:
        """Return the number of components, which "auto" selects, its error curve, and notes."""
        validation = PLSCrossValidation(problem, 10 if self.cv is None else self.cv, callback)
        notes = []
        if isinstance(self.n_components, str):
            n_components, curve = validation.select_n_components()
            max_tried = len(curve.errors) - 1
            notes.append(
                f"Chose {n_components} component(s) by cross-validation of up to {max_tried}."
                if n_components
                else "Cross-validation found only noise: no component predicts y clearly "
                "better than its mean, so the model predicts the mean."
            )
        else:
            n_components = self.n_components
            curve = validation.compute_curve(n_components, problem.is_two_sided(n_components))
        return n_components, curve, notes + curve.describe_depth_adjustment(n_components)

    def _fit_dataset(
        self, inputs: EstimatorInput, dataset: AlignedDataset, callback: Callback | None
    ) -> FitReport:
        n_components = 1 if isinstance(self.n_components, str) else self.n_components
        blocks = [labeled.block for labeled in dataset.observed_blocks]
        check_shapes(blocks, [config.logratio for config in dataset.configs], n_components)
        problem = self._build_problem(dataset)
        curve = None
        notes: list[str] = []
        if self.n_components == "auto" or self.cv is not None or dataset.groups is not None:
            n_components, curve, notes = self._cross_validate(problem, callback)
        self.constraint_ = "both" if problem.is_two_sided(n_components) else "x"
        x, y = (fit.centered for fit in problem.fits)
        if n_components:
            options: Any = (self.constraint_, self.compositional, callback)
            result = compositional_pls(x, y, n_components, *options)
        else:
            result = _build_mean_model(x, y)
        # `result_` is in the units of the preprocessed blocks, which `_scale_factors` undo.
        self.result_ = PLSResult(*map(to_numpy, result))
        self._scale_factors = (problem.fits[0].scale_factor, problem.fits[1].scale_factor)
        self._errors = None if curve is None else curve.errors[1:].tolist()
        self.n_components_ = len(self.result_.r2x)
        self.preprocessors_ = [fit.preprocessor for fit in problem.fits]
        return FitReport(problem.fits, notes)

    def _store_dataset_attributes(self, inputs: EstimatorInput, dataset: AlignedDataset) -> None:
        self.n_features_in_ = dataset.feature_counts[0]
        self.samples_ = dataset.output_labels
        self.features_ = [labeled.table.features for labeled in dataset.blocks]
        self.dropped_ = list(dataset.dropped)
        y = inputs.raw_blocks[1]
        self.y_is_vector_ = (
            isinstance(y, str)
            or (isinstance(y, Mapping) and not hasattr(y, "shape"))
            or len(y.shape if hasattr(y, "shape") else np.asarray(y).shape) == 1
        )

    @property
    def errors_(self) -> Array:
        """Held out, for 1, 2, ... components, on the host; None without cross-validation."""
        return None if self._errors is None else np.array(self._errors)

    def _restore_units(self) -> PLSResult:
        with np.errstate(over="ignore"):  # Scores may be in range while covariances are not.
            return restore_scales(self.result_, *self._scale_factors)

    def _wrap_result_field(self, field: str, output: OutputFormat) -> Any:
        """Return a field of `result_`, in the input's units and with its labels."""
        values = getattr(self._restore_units(), field)
        names = self._component_names
        if values.ndim == 1:
            return output.wrap_array(values, names)
        if field.endswith("scores"):
            return output.wrap_array(values, self.samples_, names)
        block_index = int(field.startswith("y"))
        values = self.preprocessors_[block_index].insert_dropped_features(values)
        return output.wrap_array(values, self.features_[block_index], names)

    def tables(self) -> dict[str, pd.DataFrame]:
        """The weights, loadings and scores as pandas tables, whatever the input was.

        Returns
        -------
        dict of pandas.DataFrame
            By name: "x_weights", "y_weights", "x_loadings" and so on.
        """
        check_is_fitted(self)
        fields = [f"{side}_{kind}" for kind in ("weights", "loadings", "scores") for side in "xy"]
        return {field: self._wrap_result_field(field, PANDAS_OUTPUT) for field in fields}

    def _get_coefficient_factors(self) -> tuple[Array, Array]:
        """Return the factors of `coef_ = y_factor @ x_factor.T`, for the input features."""
        x, y = self.preprocessors_
        return (
            x.insert_dropped_features(self.result_.x_weights * x.factors[:, None]),
            y.insert_dropped_features(self.result_.y_loadings * y.inverse_factors[:, None]),
        )

    @property
    def coef_(self) -> Any:
        x_factor, y_factor = self._get_coefficient_factors()
        return self.output_.wrap_array(y_factor @ x_factor.T, self.features_[1], self.features_[0])

    @property
    def intercept_(self) -> Any:
        x_factor, y_factor = self._get_coefficient_factors()
        x_means, y_means = (
            preprocessor.insert_dropped_features(preprocessor.means)
            for preprocessor in self.preprocessors_
        )
        return self.output_.wrap_array(y_means - y_factor @ (x_means @ x_factor), self.features_[1])

    @property
    def vip_(self) -> Any:
        """Wold's importance of each x feature in the projection. Their squares' mean is 1."""
        # The NIPALS weights, which act on the deflated x, are the orthonormalized SIMPLS weights.
        weights = np.linalg.qr(self.result_.x_weights)[0]
        r2y = self.result_.r2y
        importance = np.sqrt(len(weights) * weights**2 @ r2y / (r2y.sum() or 1))
        importance = self.preprocessors_[0].insert_dropped_features(importance)
        return self.output_.wrap_array(importance, self.features_[0])

    def summary(self) -> pd.DataFrame:
        """The paper's table. Q2 is there if the fit was cross-validated.

        The eigenvalue is the squared covariance, which each component maximizes.

        Returns
        -------
        pandas.DataFrame
            A row for each component: R2X, R2Y and Q2, each also cumulative, and the eigenvalue.
        """
        check_is_fitted(self)
        r2x = self.result_.r2x
        r2y = self.result_.r2y
        with np.errstate(over="ignore"):  # As in `_restore_units`
            eigenvalues = self._restore_units().covariances.astype(float) ** 2
        columns = {
            "R2X": r2x,
            "R2X cumulative": r2x.cumsum(),
            "eigenvalue": eigenvalues,
            "R2Y": r2y,
            "R2Y cumulative": r2y.cumsum(),
        }
        if self.errors_ is not None:
            errors = self.errors_[: len(r2y)]
            previous_residuals = 1 - r2y.cumsum() + r2y
            columns["Q2"] = 1 - errors / np.maximum(previous_residuals, 1e-15)
            columns["Q2 cumulative"] = 1 - errors
        return pd.DataFrame(columns, self._component_names)

    def _get_input_feature_names(self) -> pd.Index | None:
        return self.features_[0]

    def _reorder_features(self, labeled: LabeledBlock, block_index: int) -> LabeledBlock:
        features = self.features_[block_index]
        preprocessor = self.preprocessors_[block_index]
        return reorder_features(labeled, features, preprocessor, "CompositionalPLS")

    def _project_complete_rows(self, x: LabeledBlock) -> Array:
        block = apply_preprocessor(x, self.preprocessors_[0])
        return to_numpy(block.matmat(to_device(self.result_.x_weights, block.prototype)))

    def _compute_x_scores(self, blocks: list[LabeledBlock]) -> Array:
        x = self._reorder_features(blocks[0], 0)
        is_empty = _find_empty_rows(x.take_columns(self.preprocessors_[0].kept_indices))
        if not is_empty.any():
            return self._project_complete_rows(x)
        dtype = get_host_dtype(x.block.prototype)
        scores = np.full((len(is_empty), self.n_components_), np.nan, dtype)
        if not is_empty.all():
            scores[~is_empty] = self._project_complete_rows(x.take_rows(np.flatnonzero(~is_empty)))
        return scores

    def _project(self, X: Any) -> tuple[Array, Any, OutputFormat]:
        """Return the x scores of new samples on the host, their names, and the output format."""
        check_is_fitted(self)
        table = as_table("x", X, layer=self.layer)
        table = orient_single_sample(table, self.features_[0], self.n_features_in_)
        scores = self._run_on_device([table], self._compute_x_scores, "project")
        return scores, table.samples, OutputFormat.from_inputs([table], X)

    def _wrap_scores(self, scores: Array, samples: Any, output: OutputFormat) -> Any:
        scores = rescale_array(scores, self._scale_factors[0])
        return output.wrap_array(scores, samples, self._component_names)

    def _predict_from_scores(self, scores: Array, samples: Any, output: OutputFormat) -> Any:
        values = self.preprocessors_[1].inverse_transform(scores @ self.result_.y_loadings.T)
        values[np.isnan(scores).any(axis=1)] = np.nan
        values = values[:, 0] if self.y_is_vector_ else values
        return output.wrap_array(values, samples, self.features_[1])

    @forbid_gradients
    def transform(self, X: Any) -> Any:
        """The x scores of new samples; NaN for one that has no values at all.

        Parameters
        ----------
        X : (samples, features) array or table
            New samples. Labelled features are matched by name.

        Returns
        -------
        (samples, components)
        """
        return self._wrap_scores(*self._project(X))

    @forbid_gradients
    def inverse_transform(self, X: Any) -> Any:
        """The x that goes with scores; as a composition, it sums to one.

        Parameters
        ----------
        X : (samples, components) array or table
            Scores, as from `transform`.

        Returns
        -------
        (samples, features of x)
        """
        check_is_fitted(self)
        # A model without components has scores without columns, which `as_table` rejects.
        table = (as_table if self.n_components_ else read_table)("scores", X)
        scores = reorder_scores(table, self._component_names)
        scores = rescale_array(scores, 1 / self._scale_factors[0])
        values = self.preprocessors_[0].inverse_transform(scores @ self.result_.x_loadings.T)
        output = OutputFormat.from_inputs([table], X)
        return output.wrap_array(values, table.samples, self.features_[0])

    @forbid_gradients
    def predict(self, X: Any) -> Any:
        """y in its original units; as a composition, it sums to one.

        Parameters
        ----------
        X : (samples, features) array or table
            New samples. Labelled features are matched by name.

        Returns
        -------
        (samples, features of y), or a vector if y was one
        """
        return self._predict_from_scores(*self._project(X))

    @forbid_gradients
    def transform_and_predict(self, X: Any) -> tuple[Any, Any]:
        """`transform` and `predict`, from one pass over the new samples.

        Parameters
        ----------
        X : (samples, features) array or table
            New samples. Labelled features are matched by name.

        Returns
        -------
        scores : (samples, components)
        predicted : (samples, features of y)
        """
        projected = self._project(X)
        return self._wrap_scores(*projected), self._predict_from_scores(*projected)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R2 of the prediction in log-ratio space, pooled over the parts of y.

        Parameters
        ----------
        X : (samples, features) array or table
        y : (samples, features) array or table, or a vector
        sample_weight : (samples,), optional

        Returns
        -------
        float
        """
        check_is_fitted(self)
        inputs = self._read_inputs(X, y, use_mask=False)
        weights = resolve_sample_argument("sample_weight", sample_weight, X, inputs.tables)

        def compute_r2(dataset: AlignedDataset, _: Callback | None) -> float:
            x, y = map(self._reorder_features, dataset.observed_blocks, (0, 1))
            actual = to_host(apply_preprocessor(y, self.preprocessors_[1]).to_dense())
            predicted = self._project_complete_rows(x) @ self.result_.y_loadings.T
            aligned = None if weights is None else dataset.align_values(weights, "sample_weight")
            return float(
                r2_score(actual, predicted, sample_weight=aligned, multioutput="variance_weighted")
            )

        return self._run_on_dataset(inputs, compute_r2)

    def _get_display_names(self) -> list[Any]:
        return list(self.block_names)

    def _get_tables_by_block(self, kind: str) -> dict[Any, pd.DataFrame]:
        """Return the "weights", "loadings" or "scores" of both blocks, by `block_names`."""
        return {
            name: self._wrap_result_field(f"{side}_{kind}", PANDAS_OUTPUT)
            for name, side in zip(self.block_names, "xy", strict=True)
        }

    def _get_sample_scores(self) -> dict[Any, pd.DataFrame]:
        return {"all": self._wrap_result_field("x_scores", PANDAS_OUTPUT)}

    def _get_block_scores(self, blocks: Any) -> tuple[dict[Any, pd.DataFrame], bool]:
        return self._get_tables_by_block("scores"), False

    def _get_feature_weights(self) -> dict[Any, pd.DataFrame]:
        return self._get_tables_by_block("weights")

    def _get_explained_ratios(self) -> pd.DataFrame:
        return self.summary()[["R2X", "R2Y"]].set_axis(list(self.block_names), axis=1)

    def _match_training_blocks(self, blocks: Any) -> list[tuple[Table, Any, Preprocessor]]:
        pair = list(blocks.values()) if isinstance(blocks, dict) else blocks
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError("For a PLS model, pass both blocks: (x, y).")
        tables = [
            as_table(name, block, vector_allowed=True, layer=self.layer)
            for name, block in zip("xy", pair, strict=True)
        ]
        return list(zip(tables, self.features_, self.preprocessors_, strict=True))
