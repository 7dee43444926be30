"""The report's conclusions: each is a claim, with the statistics that support it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mbgpu._backends import to_numpy
from mbgpu._types import Array
from mbgpu._validation.labeled_arguments import align_square_matrices_by_name
from mbgpu.estimators import HOGSVD
from mbgpu.estimators.inspection import (
    format_percent,
    get_block_names,
    get_explained_ratios,
    get_sample_scores,
    has_target,
    is_supervised,
    shorten_feature_name,
)

_SIGNIFICANCE_LEVEL = 0.05
_MIN_STABLE_CONGRUENCE = 0.9
_MIN_STABLE_SELECTION_FREQUENCY = 0.8
# Unrelated data seldom reach a Q2 of 4 / n, or an error 2.75 standard errors below chance.
_MIN_Q2_TIMES_N = 4
_MIN_STANDARD_ERRORS_BELOW_CHANCE = 2.75
_ONLY_NOISE_CLAIM = "No component is distinguishable from noise."
_NOISE_EVIDENCE = (
    "Along {}, no block's variance clearly exceeds its noise level, apart from the variance due to "
    "outlying samples, a mean or sequencing depth."
)


class Conclusion(NamedTuple):
    claim: str
    evidence: str


def _format_list(items: Sequence[Any], max_items: int = 6, conjunction: str = "and") -> str:
    """Join `items` as "a, b and c". Two or more items beyond `max_items` are given as a count."""
    texts = list(map(str, items))
    if len(texts) > max_items + 1:
        texts[max_items:] = [f"{len(texts) - max_items} more"]
    *leading, last = texts
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def _format_count(count: int, noun: str = "component") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_p_value(p_value: float) -> str:
    return "< 1e-15" if p_value < 1e-15 else f"{p_value:.2g}"


def _format_p_statement(p_value: float) -> str:
    """Return "p = 0.03", or "p < 1e-15"."""
    return f"p = {format_p_value(p_value)}".replace("= <", "<")


def _format_explained_variance(model: Any, components: pd.Index, blocks: Any = slice(None)) -> str:
    ratios = get_explained_ratios(model).loc[components, blocks]
    if isinstance(model, HOGSVD):  # Its components are correlated, so the ratios are not additive.
        ratios = ratios.loc[[ratios.sum(axis=1).idxmax()]]
    block_texts = [f"{format_percent(ratio)} of {name}" for name, ratio in ratios.sum().items()]
    subject = _format_list(ratios.index) if len(ratios) <= 6 else f"The {len(ratios)} components"
    verb = "explains" if len(ratios) == 1 else "explain"
    return f"{subject} {verb} {_format_list(block_texts)}"


def _format_correlations(rows: pd.DataFrame) -> str:
    """Format the range of correlations and a bound on the p-values in `rows` of a summary."""
    lower, upper = (f"{value:.2f}" for value in rows["correlation"].agg(["min", "max"]))
    correlations = lower if lower == upper else f"{lower} to {upper}"
    min_p, max_p = rows["p-value"].agg(["min", "max"])
    bound = f"\u2264 {max_p:.2g}" if min_p <= _SIGNIFICANCE_LEVEL else f"\u2265 {min_p:.2g}"
    return f"correlate at {correlations} (permutation p {bound})"


def _describe_no_common_component(model: Any, summary: pd.DataFrame) -> Conclusion:
    best_match = summary.sort_values(["p-value", "correlation"], ascending=[True, False])[:1]
    if best_match["p-value"].item() > _SIGNIFICANCE_LEVEL / 5:
        return Conclusion(
            "No component was found to be common to the blocks.",
            "None correlates between blocks clearly more than in permuted data. That does not "
            "prove that the blocks are independent.",
        )
    claim = "No component is common to the blocks."
    if best_match["correlation"].item() <= model.min_correlation:
        claim = "The blocks are correlated, but too weakly to have a component in common."
    return Conclusion(
        claim,
        f"{best_match.index[0]} and its best match in another block "
        f"{_format_correlations(best_match)}. A common component requires a correlation above "
        f"{model.min_correlation:g} (--min-correlation).",
    )


def _describe_component_types(model: Any) -> Iterator[Conclusion]:
    """Yield conclusions on the common, the distinctive and the noise components, in this order."""
    summary = model.summary()
    names = pd.Index(get_block_names(model))
    pattern = model.links_.pattern
    is_noise = model.links_.noise
    if is_noise.all():
        yield Conclusion(_ONLY_NOISE_CLAIM, _NOISE_EVIDENCE.format("these"))
        return
    if not (pattern[:, ~is_noise].sum(axis=0) > 1).any():
        yield _describe_no_common_component(model, summary[~is_noise])
    block_masks = dict.fromkeys(map(tuple, pattern.T[~is_noise]))
    for block_mask in sorted(block_masks, key=sum, reverse=True):
        rows = summary[(block_mask == pattern.T).all(axis=1) & ~is_noise]
        blocks = names[list(block_mask)]
        if len(blocks) == 1:
            best_match = rows.loc[rows["correlation"].idxmax()]
            verb = "is" if len(rows) == 1 else "are"
            yield Conclusion(
                f"{_format_count(len(rows))} {verb} distinctive for {blocks[0]}.",
                f"{_format_explained_variance(model, rows.index, blocks)}. The best match in "
                f"another block correlates at {best_match['correlation']:.2f} "
                f"({_format_p_statement(best_match['p-value'])}).",
            )
            continue
        is_significant = rows["p-value"] <= _SIGNIFICANCE_LEVEL
        is_supported = is_significant & (rows["correlation"] > model.min_correlation)
        if len(supported := rows[is_supported]):
            yield Conclusion(
                f"{_format_list(blocks)} have {_format_count(len(supported))} in common.",
                f"{_format_explained_variance(model, supported.index, blocks)}. The per-block "
                f"estimates {_format_correlations(supported)}.",
            )
        if len(unsupported := rows[~is_supported]):
            yield Conclusion(
                f"The data do not support {_format_list(unsupported.index)} as common to "
                f"{_format_list(blocks)}.",
                f"The per-block estimates {_format_correlations(unsupported)}.",
            )
    if is_noise.any():
        yield Conclusion(
            f"{_format_list(summary.index[is_noise])} cannot be distinguished from noise.",
            _NOISE_EVIDENCE.format("it" if is_noise.sum() == 1 else "them"),
        )


def _describe_decomposition(model: Any) -> Iterator[Conclusion]:
    if not model.n_components_:
        yield Conclusion(_ONLY_NOISE_CLAIM, "None clearly predicts held-out entries.")
    elif getattr(model, "links_", None) is not None:
        yield from _describe_component_types(model)
    else:
        selection = (
            "That many components exceed the noise level and predict held-out entries."
            if model.n_components == "auto"
            else "Their number was specified and not tested; noise components explain variance too."
        )
        yield Conclusion(
            f"{_format_explained_variance(model, model.summary().index)}.",
            f"{selection} This method does not test for common components; disco does.",
        )


def _describe_stability(stability: pd.DataFrame) -> Conclusion:
    is_stable = stability["lower"] >= _MIN_STABLE_CONGRUENCE
    claim = "No loadings are stable across bootstrap resamples."
    if is_stable.any():
        claim = (
            f"The loadings of {_format_list(stability.index[is_stable])} are stable across "
            f"bootstrap resamples{'' if is_stable.all() else ', and the others are not'}."
        )
    lower_bounds = [f"{name} {value:.2f}" for name, value in stability["lower"].items()]
    return Conclusion(
        claim,
        f"Congruence that 95% of the resamples reach: {_format_list(lower_bounds, 12)}. "
        f"Stable means {_MIN_STABLE_CONGRUENCE} or more.",
    )


def _is_better_than_chance(
    error: Any, performance: Any, n_units: int, n_comparisons: int = 1
) -> Any:
    """Return whether `error` is below the usual minimum of `n_comparisons` errors under the null.

    `n_units` is the number of independent samples or groups.
    """
    if performance.confusion is None:
        return 1 - error > (_MIN_Q2_TIMES_N + 2 * np.log(n_comparisons)) / n_units
    class_sizes = performance.confusion.sum(axis=1)
    class_sizes = class_sizes * n_units / class_sizes.sum()
    chance_error = performance.chance
    variance_sum = np.sum(chance_error * (1 - chance_error) / class_sizes)
    standard_error = np.sqrt(variance_sum) / len(class_sizes)  # Of a random classifier's error.
    return chance_error - error > _MIN_STANDARD_ERRORS_BELOW_CHANCE * standard_error


def _find_predictable_targets(performance: Any, n_units: int) -> Array:
    """Return a mask with one entry for a class label, or one for each response."""
    is_regression = performance.confusion is None
    errors = performance.by_target.to_numpy() if is_regression else np.array([performance.error])
    return _is_better_than_chance(errors, performance, n_units, len(errors))


def _is_predictive(model: Any, evaluation: Any, n_units: int) -> bool:
    if is_supervised(model):
        return bool(_find_predictable_targets(evaluation, n_units).any())
    q2 = model.summary()["Q2 cumulative"].iloc[-1] if model.n_components_ else 0.0
    passes_permutation_test = evaluation is None or evaluation.p_value <= _SIGNIFICANCE_LEVEL
    return bool(q2 > _MIN_Q2_TIMES_N / n_units and passes_permutation_test)


def _describe_pls(model: Any, permutation_test: Any, is_predictive: bool) -> Iterator[Conclusion]:
    x_name, y_name = get_block_names(model)
    claim = f"{x_name} was not shown to predict {y_name}."
    evidence = "No component predicts held-out samples clearly better than the mean: only noise."
    if model.n_components_:
        q2 = model.summary()["Q2 cumulative"].iloc[-1]
        if is_predictive:
            claim = f"{x_name} predicts {format_percent(q2)} of the variance in {y_name}."
        evidence = (
            f"With {_format_count(model.n_components_)}, the cross-validated Q2 is {q2:.2f} and "
            f"the training R2 is {get_explained_ratios(model)[y_name].sum():.2f}."
        )
    yield Conclusion(claim, evidence)
    if permutation_test is not None:
        p_value = permutation_test.p_value
        yield Conclusion(
            f"{x_name} and {y_name} covary more than by chance."
            if p_value <= _SIGNIFICANCE_LEVEL
            else f"{x_name} and {y_name} were not shown to covary.",
            f"Permutation test of the first component: {_format_p_statement(p_value)} from "
            f"{len(permutation_test.permuted):,} permutations.",
        )


def _format_prediction_claim(model: Any, target_names: list[Any], is_predictable: bool) -> str:
    verb = "was" if len(target_names) == 1 else "were"
    predicate = "can be predicted" if is_predictable else f"{verb} not shown to be predictable"
    return f"{_format_list(target_names, 3)} {predicate} from {_format_list(model.block_names_)}."


def _get_block_errors(performance: Any) -> pd.Series:
    """Return each block's mean error over the repeats, without the combined model's."""
    return performance.errors.mean().iloc[1:]


def _describe_performance(
    model: Any, y: Any, performance: Any, n_units: int
) -> Iterator[Conclusion]:
    """Assess each response separately, since one predictable response would dominate a mean."""
    block_errors = _get_block_errors(performance)
    is_predictable = _find_predictable_targets(performance, n_units)
    is_regression = performance.confusion is None
    target_errors = performance.by_target
    target_names = [name for name in pd.DataFrame(y) if isinstance(name, str)] or ["The target"]
    remarks = "" if model.keep is None else " Feature selection did not use the test folds."
    if len(block_errors) > 1:
        block_texts = [
            f"{name} {1 - error:z.2f}" if is_regression else f"{name} {format_percent(error)}"
            for name, error in block_errors.dropna().items()
        ]
        qualifier = ", on average" if len(is_predictable) > 1 else ""
        remarks += f" Each block alone{qualifier}: {_format_list(block_texts)}."
    if not is_regression:
        yield Conclusion(
            _format_prediction_claim(model, target_names, is_predictable.item()),
            f"The cross-validated balanced error is {format_percent(performance.error)}, against "
            f"a chance level of {format_percent(performance.chance)}; the class "
            f"{target_errors.idxmax()} has the highest error, "
            f"{format_percent(target_errors.max())}.{remarks}",
        )
        return
    q2 = 1 - (target_errors.set_axis(target_names) if len(is_predictable) == 1 else target_errors)
    for outcome in sorted(set(is_predictable), reverse=True):
        selected_q2 = q2[is_predictable == outcome].sort_values(ascending=False)
        q2_texts = [f"{value:z.2f}" for value in selected_q2]
        yield Conclusion(
            _format_prediction_claim(model, list(selected_q2.index), outcome),
            f"The cross-validated Q2 is {_format_list(q2_texts, 3)}.{remarks}",
        )
        remarks = ""


def _describe_selection_stability(
    markers: pd.DataFrame, frequencies: dict[Any, pd.Series]
) -> Conclusion:
    markers = markers.sort_values("weight", key=abs, ascending=False)
    markers = markers.drop_duplicates(["block", "feature"])
    stable_names = [
        f"{shorten_feature_name(feature)} ({block})"
        for block, feature in zip(markers["block"], markers["feature"], strict=True)
        if np.max(frequencies[block][feature]) >= _MIN_STABLE_SELECTION_FREQUENCY
    ]
    return Conclusion(
        f"Consistently selected: {_format_list(stable_names)}."
        if stable_names
        else "No feature is consistently selected.",
        f"Of {_format_count(len(markers), 'feature')} in blocks that are predictive alone, "
        f"{len(stable_names):,} are selected in {_MIN_STABLE_SELECTION_FREQUENCY:.0%} or more of "
        "random half-samples. This is not a significance test.",
    )


def _describe_supervised_fit(
    model: Any, y: Any, performance: Any, is_predictive: bool, n_units: int
) -> Iterator[Conclusion]:
    yield from _describe_performance(model, y, performance, n_units)
    if not is_predictive:
        yield Conclusion(
            "Do not interpret the features' weights.",
            "Even for pure noise, some are large and the scores correlate with the target.",
        )
    elif model.keep is not None:
        errors = _get_block_errors(performance)
        predictive_blocks = errors.index[_is_better_than_chance(errors, performance, n_units)]
        markers = model.markers().loc[lambda rows: rows["block"].isin(predictive_blocks)]
        if len(markers):
            yield _describe_selection_stability(markers, performance.frequencies)


def _describe_associations(model: Any, table: pd.DataFrame, has_groups: bool) -> list[Conclusion]:
    """Return the conclusions from a `table` of `mbgpu.associations`."""
    if table.empty or (tested := table.dropna(subset="p-value")).empty:
        return []
    assumption = "accounting for the groups" if has_groups else "assuming independent samples"
    method = f"Holm's correction for {_format_count(len(tested), 'rank test')}, {assumption}"
    significant = tested[tested["adjusted p"] <= _SIGNIFICANCE_LEVEL]
    if significant.empty:
        variables = _format_list(tested["variable"].unique(), conjunction="or")
        return [
            Conclusion(
                f"No component is significantly associated with {variables}.",
                f"The minimum is {_format_p_statement(tested['adjusted p'].min())} after {method}.",
            )
        ]
    significant = significant.sort_values("effect", ascending=False)
    by_variable = list(significant.groupby("variable", sort=False))
    conclusions = [
        Conclusion(
            f"{name} is associated with {_format_list(rows['component'].tolist())}.",
            f"It accounts for {format_percent(rows['effect'].iloc[0])} of the variance in the "
            f"ranks of {rows['component'].iloc[0]} "
            f"({_format_p_statement(rows['adjusted p'].iloc[0])}).",
        )
        for name, rows in by_variable[:3]
    ]
    claim, evidence = conclusions.pop()
    if remaining_names := [name for name, _ in by_variable[3:]]:
        evidence += f" Weaker associations are with {_format_list(remaining_names)}."
    evidence += f" P-values are after {method}."
    if has_target(model):
        evidence += " The scores are fitted to the target, which favours variables related to it."
    return [*conclusions, Conclusion(claim, evidence)]


def describe_fit(
    model: Any,
    associations: pd.DataFrame,
    *,
    y: Any = None,
    groups: pd.Series | None = None,
    evaluation: Any = None,
    stability: pd.DataFrame | None = None,
) -> list[Conclusion]:
    """Return the conclusions on a fitted estimator.

    `evaluation` is a supervised model's `performance`, or the optional permutation test of PLS.
    `stability` is the congruence table of an unsupervised model's `bootstrap`.
    """
    association_conclusions = _describe_associations(model, associations, groups is not None)
    if not has_target(model):
        conclusions = list(_describe_decomposition(model))
        if stability is not None:
            conclusions.append(_describe_stability(stability))
        return conclusions + association_conclusions
    n_samples = len(get_sample_scores(model)["all"])
    n_units = n_samples if groups is None else min(groups.nunique(), n_samples)
    is_predictive = _is_predictive(model, evaluation, n_units)
    if is_supervised(model):
        conclusions = list(_describe_supervised_fit(model, y, evaluation, is_predictive, n_units))
    else:
        conclusions = list(_describe_pls(model, evaluation, is_predictive))
    return conclusions + association_conclusions if is_predictive else conclusions


def _compute_off_diagonal_ratio(matrix: Any) -> float:
    """Return the off-diagonal proportion of the sum of squares of `matrix`."""
    squares = np.abs(matrix / (np.abs(matrix).max() or 1)) ** 2
    return float(np.sum(squares - np.diag(np.diag(squares))) / (squares.sum() or 1))


def describe_diagonalization(matrices: Any, result: Any) -> list[Conclusion]:
    """Return the conclusions on the `result` of `jadoc` or `ajd` for `matrices`."""
    basis = to_numpy(result.basis)
    ratios_before = []
    ratios_after = []
    for matrix in map(to_numpy, align_square_matrices_by_name(matrices)[0]):
        ratios_before.append(_compute_off_diagonal_ratio(matrix))
        ratios_after.append(_compute_off_diagonal_ratio(basis.conj().T @ matrix @ basis))
    residual = Conclusion(
        f"In this basis, {format_percent(float(np.mean(ratios_after)))} of a matrix's sum of "
        "squares is off-diagonal.",
        f"That is the mean; it was {format_percent(float(np.mean(ratios_before)))} before, and "
        f"the maximum is {format_percent(np.max(ratios_after))}. It decreases for unrelated "
        "matrices too, especially if there are few.",
    )
    iterations = _format_count(result.convergence.n_iter, "iteration")
    if not result.convergence.converged:
        evidence = f"It stopped after {iterations}."
        return [residual, Conclusion("The solver did not converge.", evidence)]
    evidence = f"It took {iterations}; the optimum may be local."
    return [residual, Conclusion("The solver converged.", evidence)]
