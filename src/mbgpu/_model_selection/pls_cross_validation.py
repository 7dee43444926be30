"""Cross-validation of two-block PLS, and selection of its number of components."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends.arrays import generate_gaussian_matrix, get_eps, to_device, to_host
from mbgpu._blocks import Block
from mbgpu._model_selection.pls_refitting import Prediction, fit_and_predict, predict_folds
from mbgpu._model_selection.splits import SplitConfig, generate_splits
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._preprocessing.depth import build_depth_basis, estimate_log_limits
from mbgpu._preprocessing.pipeline import preprocess_complete_blocks
from mbgpu._preprocessing.preprocessor import PreprocessedBlock, apply_preprocessor
from mbgpu._types import Array, Callback, Progress
from mbgpu.methods.pls import CenteredPair, should_constrain_y

_INITIAL_MAX_COMPONENTS = 10
_CRITICAL_Z = 1.65  # Standard errors by which two errors must differ
_ERROR_TOLERANCE = 1e-6  # Smaller differences of relative errors are rounding.


class PLSProblem(NamedTuple):
    """The aligned x and y blocks, their preprocessing on all samples, and `constraint`."""

    dataset: AlignedDataset
    fits: list[PreprocessedBlock]
    constraint: str

    @property
    def logratios(self) -> list[bool]:
        return [config.logratio for config in self.dataset.configs]

    def build_pair(self, is_two_sided: bool) -> CenteredPair:
        """Return the input of the solver."""
        x, y = self.fits
        return CenteredPair(x.centered, y.centered, self.logratios, is_two_sided)

    def is_two_sided(self, n_components: int) -> bool:
        """Return whether the y scores are constrained to be uncorrelated too."""
        blocks = [fit.centered.block for fit in self.fits]
        return should_constrain_y(self.constraint, blocks, self.logratios, n_components)


def _compute_negligible_gain(error: float) -> float:
    """Return the gain that does not justify a component, however significant it is."""
    return min(0.01, error / 20) + _ERROR_TOLERANCE


class ErrorCurve(NamedTuple):
    """Test errors over the sum of squares of y, for 0, 1, 2, ... components."""

    errors: Array  # Adjusted for sequencing depth, if the predictions depend on it
    unit_errors: Array  # (samples or groups, errors), unadjusted

    def compute_margins(self, reference: int) -> Array:
        """Return how far each error can differ by chance from that of `reference` components."""
        differences = self.unit_errors - self.unit_errors[:, [reference]]
        n_units = len(self.unit_errors)
        standard_errors = differences.std(axis=0) * n_units / max(n_units - 1, 1) ** 0.5
        # A gain in a few samples, such as a rare class, inflates its own standard error. So the
        # margin is capped at that of normal errors with the better model's variance.
        caps = 4 * _CRITICAL_Z**2 * np.minimum(self.errors, self.errors[reference]) / n_units
        return np.minimum(_CRITICAL_Z * standard_errors, caps) + _ERROR_TOLERANCE

    def select_n_components(self) -> int:
        """Return the fewest components not clearly worse than the best; 0 if none beat the mean."""
        errors = self.errors
        best = int(errors.argmin())
        if np.all(errors >= errors[0] - self.compute_margins(0)):
            return 0
        margins = np.maximum(self.compute_margins(best), _compute_negligible_gain(errors[best]))
        return int(np.argmax((errors <= errors[best] + margins) & (errors < errors[0])))

    def may_decrease(self) -> bool:
        """Return whether the curve is still decreasing or, in the first round, flat.

        High-variance factors of x that are unrelated to y can delay a gain.
        """
        errors = self.errors
        best = int(errors.argmin())
        threshold = errors[best] + self.compute_margins(best)[-1]
        is_flat = errors[-1] <= threshold + _compute_negligible_gain(errors[best])
        is_first_round = len(errors) == _INITIAL_MAX_COMPONENTS + 1
        is_decreasing = errors[-4] - errors[-1] > _compute_negligible_gain(errors[-1])
        return bool(is_decreasing or (is_flat and is_first_round))

    def describe_depth_adjustment(self, n_components: int) -> list[str]:
        unadjusted = self.unit_errors[:, n_components].sum()
        if abs(unadjusted - self.errors[n_components]) < 1e-9:
            return []
        return [
            "The predictions follow sequencing depth, so Q2 leaves out what depth explains: it is "
            f"{1 - self.errors[n_components]:.3f}, and would be {1 - unadjusted:.3f}."
        ]


def _compute_strata(y: Block) -> Array:
    """Return classes for a stratified splitter: the distinct values of y if few, or quartiles."""
    n_samples = y.shape[0]
    direction = to_host(y.rmatmat(generate_gaussian_matrix((n_samples, 1), y.prototype)))
    direction = to_device(direction / (np.abs(direction).max() or 1), y.prototype)
    values = to_host(y.matmat(direction))[:, 0]
    order = np.argsort(values)
    ranks = np.argsort(order)
    is_step = np.diff(values[order]) > 100 * get_eps(y.prototype) * np.ptp(values)
    if is_step.sum() <= n_samples**0.5:
        return np.cumsum([0, *is_step])[ranks]
    return ranks * np.clip(n_samples // 10, 1, 4) // n_samples


class PLSCrossValidation:
    """Equivalent to refitting without the test rows, preprocessing included."""

    def __init__(self, problem: PLSProblem, cv: Any, callback: Callback | None) -> None:
        self.problem = problem
        self.callback = callback
        dataset = problem.dataset
        y = problem.fits[1].centered.block
        self.splits = generate_splits(
            SplitConfig(cv, stratify=False), dataset, np.arange(y.shape[0]), _compute_strata(y)
        )
        test_rows = np.concatenate([test for _, test in self.splits])
        units = test_rows if dataset.groups is None else dataset.groups[test_rows]
        self.units = np.unique(units, return_inverse=True)[1]
        self.n_test_samples = len(np.unique(test_rows))
        self.total_squares = len(test_rows) / dataset.n_samples * y.norm**2 or 1
        self.depth_basis = np.zeros((len(test_rows), 0))
        if log_limits := estimate_log_limits(dataset.observed_blocks, dataset.configs):
            self.depth_basis = build_depth_basis(log_limits[0][test_rows])

    def _refit_fold(
        self, train: Array, test: Array, n_components: int, is_two_sided: bool
    ) -> Prediction:
        """Predict one fold, with its own zero replacement, kept parts and scales."""
        dataset = self.problem.dataset
        fits = preprocess_complete_blocks(dataset, train)
        x, y = (
            apply_preprocessor(labeled.take_rows(test), fit.preprocessor)
            for labeled, fit in zip(dataset.observed_blocks, fits, strict=True)
        )
        pair = self.problem._replace(fits=fits).build_pair(is_two_sided)
        actual, scores, coefficients = fit_and_predict(pair, n_components, x, y)
        ratio = fits[1].scale_factor / self.problem.fits[1].scale_factor
        expand = fits[1].preprocessor.insert_dropped_features
        return Prediction(ratio * expand(actual.T).T, scores, ratio * expand(coefficients.T).T)

    def compute_curve(self, n_components: int, is_two_sided: bool) -> ErrorCurve:
        problem = self.problem
        predictions: Iterator[Prediction]
        has_zeros = any(fit.n_zeros for fit in problem.fits)
        if has_zeros or any(config.scale for config in problem.dataset.configs):
            predictions = (
                self._refit_fold(train, test, n_components, is_two_sided)
                for train, test in self.splits
            )
        else:  # The folds differ only in their means, so they share one reduction.
            predictions = predict_folds(problem.build_pair(is_two_sided), n_components, self.splits)
        unit_errors = np.zeros((self.units.max() + 1, n_components + 1))
        depth_projections = 0
        start = 0
        for step, prediction in enumerate(predictions, 1):
            rows = slice(start, start + len(prediction.y_true))
            start = rows.stop
            row_errors = prediction.compute_squared_errors(n_components) / self.total_squares
            np.add.at(unit_errors, self.units[rows], row_errors)
            depth_projections += prediction.project_errors(self.depth_basis[rows], n_components)
            if self.callback:
                self.callback(Progress("cross-validation", step, len(self.splits), 0.0))
        errors = unit_errors.sum(axis=0)
        depth_errors = np.sum(depth_projections**2, axis=(1, 2)) / self.total_squares
        # A fold's preprocessing may reduce the variance of y, which must not count as a gain.
        baseline = min(errors[0], 1) or 1
        errors = self._adjust_for_depth(errors / baseline, depth_errors / baseline)
        return ErrorCurve(errors, unit_errors / baseline)

    def _adjust_for_depth(self, errors: Array, depth_errors: Array) -> Array:
        """Remove the errors' trends in depth, if those explain more of the gain than chance."""
        best = errors.argmin()
        null_fraction = 3 * self.depth_basis.shape[1] / self.n_test_samples
        if depth_errors[0] - depth_errors[best] > null_fraction * (errors[0] - errors[best]) > 0:
            return errors[0] * (errors - depth_errors) / (errors[0] - depth_errors[0])
        return errors

    def select_n_components(self) -> tuple[int, ErrorCurve]:
        """Return the number of components and its curve. More are tried while they may help."""
        max_tried = _INITIAL_MAX_COMPONENTS
        max_rank = min(self.problem.fits[0].centered.block.shape)
        while True:
            two_sided = [self.problem.is_two_sided(count) for count in range(max_tried + 1)]
            curves = {flag: self.compute_curve(max_tried, flag) for flag in set(two_sided)}
            # Each number is evaluated under the constraint that a fit with that number would use.
            uses_first = np.equal(two_sided, two_sided[0])
            fields = zip(curves[two_sided[0]], curves[two_sided[-1]], strict=True)
            combined = ErrorCurve(*(np.where(uses_first, *pair) for pair in fields))
            selected = combined.select_n_components()
            if max_tried >= max_rank or not (selected == max_tried or combined.may_decrease()):
                return selected, curves[two_sided[selected]]
            max_tried *= 2
