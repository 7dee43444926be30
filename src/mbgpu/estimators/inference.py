"""The permutation test and the bootstrap of `CompositionalPLS`."""

from typing import Any, NamedTuple

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from mbgpu._model_selection.pls_cross_validation import PLSProblem
from mbgpu._model_selection.pls_inference import bootstrap_weight_intervals, run_permutation_test
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._preprocessing.pipeline import preprocess_complete_blocks
from mbgpu._types import Array, Callback
from mbgpu._validation.arguments import check_count, check_number
from mbgpu.estimators.base import BaseBlockEstimator
from mbgpu.estimators.output import make_component_names


class PermutationTest(NamedTuple):
    """The first covariance, how often chance reaches it, and its values under permutation."""

    covariance: float
    p_value: float
    permuted: Array


class Intervals(NamedTuple):
    """Tables with one row per feature, and "estimate", "lower" and "upper" for each component."""

    x_weights: pd.DataFrame
    y_weights: pd.DataFrame


class BasePLSInference(BaseBlockEstimator):
    """The methods of `CompositionalPLS` that resample the rows."""

    def _build_problem(self, dataset: AlignedDataset) -> PLSProblem:
        return PLSProblem(dataset, preprocess_complete_blocks(dataset), self.constraint)

    def permutation_test(
        self, X: Any, y: Any, n_permutations: int = 999, *, groups: Any = None, seed: int = 0
    ) -> PermutationTest:
        """Whether X and y are related: the first covariance, against that with y's rows shuffled.

        With `groups`, rows are shuffled within each group, unless X or y is constant there: then
        the groups' means are tested. Where a composition's zeros follow its depth, only samples
        of like depth are exchanged, and the covariance is that beyond depth.

        Parameters
        ----------
        X : (samples, features) array or table
        y : (samples, features) array or table, or a vector
        n_permutations : int
        groups : (samples,) labels, optional
        seed : int

        Returns
        -------
        PermutationTest
            The observed `covariance`, the `permuted` ones, and the `p_value`: the fraction of all
            of them that are at least the observed one.
        """
        n_permutations = check_count("n_permutations", n_permutations)

        def permute(dataset: AlignedDataset, callback: Callback | None) -> PermutationTest:
            problem = self._build_problem(dataset)
            return PermutationTest(*run_permutation_test(problem, n_permutations, seed, callback))

        return self._run_on_dataset(self._read_inputs(X, y, groups), permute)

    def bootstrap(
        self,
        X: Any,
        y: Any,
        n_resamples: int = 1000,
        *,
        level: float = 0.95,
        groups: Any = None,
        seed: int = 0,
    ) -> Intervals:
        """Intervals for the weights of the model fitted to X and y.

        They are the percentiles of resamples whose components are matched in order and sign,
        extended away from zero by as much as noise shrinks a unit vector. With `groups`, whole
        groups are drawn. Zeros, rare parts and scales are treated as in the whole sample.

        Parameters
        ----------
        X : (samples, features) array or table
        y : (samples, features) array or table, or a vector
        n_resamples : int
        level : float
            How often an interval should cover the true weight.
        groups : (samples,) labels, optional
        seed : int

        Returns
        -------
        Intervals
            The tables `x_weights` and `y_weights`, with a row for each feature, and "estimate",
            "lower" and "upper" for each component.
        """
        level = check_number("level", level, lambda value: 0 < value < 1, "between 0 and 1")
        if self.n_components == "auto":
            check_is_fitted(self)
            if self.n_components_ == 0:
                raise ValueError("The model found only noise, so it has no weights to bootstrap.")
        n_components = check_count(
            "n_components", getattr(self, "n_components_", self.n_components)
        )
        n_resamples = check_count("n_resamples", n_resamples)

        def resample(dataset: AlignedDataset, callback: Callback | None) -> Intervals:
            problem = self._build_problem(dataset)
            intervals = bootstrap_weight_intervals(
                problem, n_components, n_resamples, level, seed, callback
            )
            tables = []
            for components, (table, _), fit in zip(
                intervals, dataset.blocks, problem.fits, strict=True
            ):
                names = make_component_names(len(components))
                columns = {
                    (name, statistic): fit.preprocessor.insert_dropped_features(values)
                    for name, interval in zip(names, components, strict=True)
                    for statistic, values in interval.items()
                }
                tables.append(pd.DataFrame(columns, table.features))
            return Intervals(*tables)

        return self._run_on_dataset(self._read_inputs(X, y, groups), resample)
