"""The supervised estimators."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from mbgpu._backends import forbid_gradients, get_backend
from mbgpu._backends.arrays import get_host_dtype
from mbgpu._model_selection.prediction import find_nearest_centroids
from mbgpu._model_selection.targets import Target, compute_column_units
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._types import Array
from mbgpu._validation.arguments import check_finite, is_labeled, validate_host_array
from mbgpu._validation.metadata import is_continuous, resolve_sample_argument
from mbgpu._validation.names import (
    check_near_matches,
    find_near_matches,
    format_names,
    match_labels,
    normalize_indexes,
    unify_labels,
)
from mbgpu._validation.tables import as_pandas
from mbgpu.estimators.supervised.base import BaseBlockPLS


def _resolve_score_arguments(
    X: Any, y: Any, sample_weight: Any, dataset: AlignedDataset
) -> tuple[Any, Array]:
    """Return `y`, and the weights of the samples that have data or None."""
    tables = [labeled.table for labeled in dataset.blocks]
    weights = resolve_sample_argument("sample_weight", sample_weight, X, tables)
    if weights is not None:
        weights = dataset.align_values(weights, "sample_weight")
    return resolve_sample_argument("y", y, X, tables), weights


def _match_responses(fitted_names: pd.Index, names: pd.Index) -> Array:
    """Return the columns of y for `fitted_names`: by name if all match, or else by position."""
    fitted_keys, keys = normalize_indexes([fitted_names, names])
    indices = keys.get_indexer(fitted_keys)
    if not (is_missing := indices < 0).any():
        return indices
    matches = find_near_matches(fitted_names[is_missing], names[~keys.isin(fitted_keys)])
    check_near_matches(matches, "response", "the model", "y")
    if (indices != np.arange(len(indices)))[~is_missing].any():
        raise ValueError(
            f"y lacks the fitted response(s) {format_names(fitted_names[is_missing])}; it has "
            f"{format_names(names)}. To pair the responses by position, pass an array."
        )
    return np.arange(len(names))


def _check_class_labels(y: Any, labels: Array) -> None:
    """Fractional numbers are classes if `y` is categorical, or if there are a few that recur."""
    if labels.dtype.kind != "f" or not np.isfinite(labels).all() or not np.any(labels % 1):
        check_classification_targets(labels)
        return
    dtype = (
        pd.DataFrame(as_pandas(y)).dtypes.iloc[0] if is_labeled(y) else getattr(y, "dtype", None)
    )
    if not isinstance(dtype, pd.CategoricalDtype) and is_continuous(pd.Series(labels)):
        raise ValueError(
            f"Unknown label type: continuous. y has {len(np.unique(labels)):,} distinct values for "
            f"{len(labels):,} samples. For a numeric response, use BlockPLS; for classes, pass y "
            "as a pandas categorical."
        )


def _get_response_names(y: Any) -> pd.Index | None:
    table = as_pandas(y) if is_labeled(y) else None
    if isinstance(table, pd.Series) and table.name is not None:
        return pd.Index([table.name])
    return getattr(table, "columns", None)


@dataclass(eq=False, repr=False)
class BlockPLSDA(ClassifierMixin, BaseBlockPLS):  # type: ignore[misc]
    """Predict classes from one or more blocks, with a short list of markers: DIABLO's method.

    The standardized class indicators are one more block. Each component seeks unit weights `w`,
    with `keep` nonzero entries, for the design's weights `c`::

        max  sum over pairs j < k of  c[j, k] * cov(X[j] @ w[j], X[k] @ w[k])

    Blocks are deflated by their own scores. With one block this is sparse PLS-DA.

    Parameters
    ----------
    rule : "vote" or "average"
        With "vote", each block that a sample has votes for the class of its nearest centroid, with
        the weight in `vote_weights_`; small classes count as much as large ones. "average" takes
        the mean of the blocks' regressions of the indicators, which favours large classes.
        Of two blocks, the heavier wins every vote. Weights come from the training samples, which
        flatter a wide block, so under either rule one that does no better than chance (p > 0.01,
        by feature and as a whole) counts only for samples that have no better block.

    Attributes
    ----------
    classes_ : array
    vote_weights_ : Series
        Each block's mean correlation with y's scores.

    References
    ----------
    Singh et al. (2019). DIABLO: an integrative approach for identifying key molecular drivers from
    multi-omics assays. Bioinformatics 35(17), 3055-3062.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> labels = np.repeat(["ill", "well"], 20)
    >>> rna, protein = rng.normal(size=(40, 30)), rng.normal(size=(40, 10))
    >>> rna[:20, 4] += 5
    >>> protein[:20, 7] += 5
    >>> model = BlockPLSDA(1, keep=1).fit({"rna": rna, "protein": protein}, labels)
    >>> model.markers()[["block", "feature", "highest in"]]
         block  feature highest in
    0      rna        4        ill
    1  protein        7        ill
    >>> model.predict({"protein": protein[[0, -1]]}).tolist()
    ['ill', 'well']
    """

    _allowed_rules = ("vote", "average")

    rule: str = field(default="vote", kw_only=True)

    def _encode_target(self, y: Any, values: Array) -> Target:
        if (values := column_or_1d(values, warn=True)).dtype.kind in "OU":
            values = unify_labels(pd.Series(values)).infer_objects().to_numpy()
            if pd.api.types.infer_dtype(values).startswith("mixed"):
                raise ValueError("y mixes text and numbers; give all labels as one of them.")
        _check_class_labels(y, values)
        classes, codes = np.unique(values, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y has only 1 class, {format_names(classes.tolist())}; it needs two or more."
            )
        name = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else "class"
        return Target(pd.Index(classes, name=name), True, True, np.eye(len(classes))[codes])

    @property
    def classes_(self) -> Array:
        check_is_fitted(self)
        return self.target_.names.to_numpy()

    @property
    def vote_weights_(self) -> pd.Series:
        names = pd.Index(self.block_names_, name="block")
        return pd.Series(self._state.predictor.vote_weights, names, name="weight")

    @forbid_gradients
    def predict(self, X: Any) -> Any:
        """Predict the classes of new samples.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.

        Returns
        -------
        (samples,)
            Labels; None for a sample that has no values at all.
        """
        output, dataset, decisions = self._compute_decisions(X)
        labels = self.target_.decode_classes(decisions.argmax(axis=1), dataset.has_data)
        if labels.dtype.kind not in "biuf" and not output.is_labeled:
            return labels
        return pd.Series(labels, dataset.labels) if output.is_labeled else output.wrap_array(labels)

    @forbid_gradients
    def decision_function(self, X: Any) -> Any:
        """The support for each class: its share of the vote, or its predicted indicator.

        Parameters
        ----------
        X : blocks
            As in `predict`.

        Returns
        -------
        (samples, classes), or (samples,)
            For two classes, the second's lead over the first.
        """
        output, dataset, decisions = self._compute_decisions(X)
        if decisions.shape[1] == 2:
            decisions = decisions[:, 1] - decisions[:, 0]
        decisions = decisions.astype(get_host_dtype(dataset.prototype))
        return output.wrap_array(decisions, dataset.labels, self.target_.names)

    @forbid_gradients
    def votes(self, X: Any) -> pd.DataFrame:
        """The class of each block's nearest centroid.

        Parameters
        ----------
        X : blocks
            As in `predict`.

        Returns
        -------
        DataFrame
            By sample and block; missing where the sample lacks the block.
        """
        _, dataset, scores, is_present = self._stack_new_scores(X)
        pairs = zip(find_nearest_centroids(self._state.predictor, scores), is_present, strict=True)
        votes = self._key_by_block(self.target_.decode_classes(*pair) for pair in pairs)
        return pd.DataFrame(votes, dataset.labels)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of samples that are classified correctly.

        Parameters
        ----------
        X, y
            As in `fit`. A label that the fit never saw counts as a miss.
        sample_weight : (samples,), optional

        Returns
        -------
        float
        """
        _, dataset, decisions = self._compute_decisions(X)
        y, weights = _resolve_score_arguments(X, y, sample_weight, dataset)
        actual = column_or_1d(dataset.align_values(y, "y"))
        if (codes := match_labels(actual, self.target_.names)).max() < 0:
            raise ValueError(
                f"y has none of the fitted classes, {format_names(self.target_.names)}; it has "
                f"{format_names(pd.unique(actual).tolist())}."
            )
        is_correct = codes == decisions[dataset.has_data].argmax(axis=1)
        return float(np.average(is_correct, weights=weights))


@dataclass(eq=False, repr=False)
class BlockPLS(RegressorMixin, MultiOutputMixin, BaseBlockPLS):  # type: ignore[misc]
    """Predict numeric responses from one or more blocks, with a short list of markers.

    The responses are one more block. Each component seeks unit weights `w`, with `keep` nonzero
    entries, for the design's weights `c`::

        max  sum over pairs j < k of  c[j, k] * cov(X[j] @ w[j], X[k] @ w[k])

    Blocks are deflated by their own scores. With one block, all of it kept, this is PLS regression.

    Parameters
    ----------
    rule : "joint" or "average"
        "joint" regresses y on the scores of all the blocks that a sample has, so that blocks which
        carry different parts of y add up. "average" takes the mean of the blocks' own regressions;
        so does "joint" if hardly any training samples have every block. A block that does no
        better than chance (p > 0.01) counts only for samples that have no better one.

    References
    ----------
    Singh et al. (2019). DIABLO: an integrative approach for identifying key molecular drivers from
    multi-omics assays. Bioinformatics 35(17), 3055-3062.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> rna, protein = rng.normal(size=(80, 30)), rng.normal(size=(80, 10))
    >>> y = rna[:, 4] - protein[:, 7]
    >>> model = BlockPLS(1, keep=1).fit([rna, protein], y)
    >>> model.markers()["feature"].tolist(), round(model.score([rna, protein], y), 6)
    ([4, 7], 1.0)
    """

    _allowed_rules = ("joint", "average")

    rule: str = field(default="joint", kw_only=True)

    def _encode_target(self, y: Any, values: Array) -> Target:
        if values.ndim > 2 or values.dtype.kind in "SU" or isinstance(values.flat[0], str):
            raise ValueError("y must be a vector or table of numbers. For classes, use BlockPLSDA.")
        dtype = np.float32 if values.dtype in (np.float16, np.float32) else np.float64
        responses = validate_host_array("y", values).astype(dtype).reshape(len(values), -1)
        check_finite("y", responses)
        if np.all(responses == responses[0]):
            raise ValueError("y is constant, so there is nothing to predict.")
        names = _get_response_names(y)
        names = pd.RangeIndex(responses.shape[1]) if names is None else names
        return Target(names, False, values.ndim == 1, responses)

    @forbid_gradients
    def predict(self, X: Any) -> Any:
        """Predict the responses of new samples, in their original units.

        Parameters
        ----------
        X : blocks
            As in `fit`. Cells may be missing, and blocks absent or None.

        Returns
        -------
        (samples,) or (samples, responses)
            NaN for a sample that has no values at all. The dtype is float32 only if X and the
            training y are both float32.
        """
        output, dataset, values = self._compute_decisions(X)
        prototype = dataset.prototype
        dtype = np.dtype(get_host_dtype(prototype))
        if get_backend(prototype).has_float64(prototype):
            dtype = np.promote_types(dtype, self._state.predictor.means.dtype)
        values = (values[:, 0] if self.target_.is_vector else values).astype(dtype)
        return output.wrap_array(values, dataset.labels, self.target_.names)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R2 of the prediction, averaged over the responses.

        Parameters
        ----------
        X, y
            As in `fit`.
        sample_weight : (samples,), optional

        Returns
        -------
        float
        """
        _, dataset, values = self._compute_decisions(X)
        y, weights = _resolve_score_arguments(X, y, sample_weight, dataset)
        actual = dataset.align_values(y, "y")
        if (names := _get_response_names(y)) is not None and names.is_unique and len(names) > 1:
            actual = actual[:, _match_responses(self.target_.names, names)]
        actual = validate_host_array("y", actual).astype(float).reshape(len(actual), -1)
        if actual.shape[1] != values.shape[1]:
            raise ValueError(f"y has {actual.shape[1]} response(s), expected {values.shape[1]}.")
        units = compute_column_units(actual)
        return float(
            r2_score(actual / units, values[dataset.has_data] / units, sample_weight=weights)
        )
