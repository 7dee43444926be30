"""Tests of a model's components against sample metadata."""

from typing import Any

import numpy as np
import pandas as pd

from mbgpu._stats.associations import adjust_by_holm, are_variables_equivalent, run_rank_test
from mbgpu._validation.arguments import is_labeled
from mbgpu._validation.metadata import align_sample_values, merge_annotations
from mbgpu._validation.names import encode_labels, unify_labels
from mbgpu._validation.tables import as_pandas
from mbgpu.estimators.inspection import get_sample_scores, is_supervised

_COLUMNS = ["component", "variable", "n", "effect", "correlation", "p-value", "adjusted p", "note"]


def _align_targets(model: Any, y: Any, metadata: Any, indexes: list[pd.Index]) -> list[pd.Series]:
    """Return the variables that the model's scores were fitted to, in the order of `indexes`."""
    if y is None and is_supervised(model):
        y = model.y_
    if y is None:
        return []
    if isinstance(y, str | dict):
        y = align_sample_values(y, metadata, indexes, "y").to_numpy()
    table = pd.DataFrame(as_pandas(y) if is_labeled(y) else y)
    return [align_sample_values(column, None, indexes, "y") for _, column in table.items()]


def associations(model: Any, metadata: Any, *, groups: Any = None, y: Any = None) -> pd.DataFrame:
    """Test every component of a fitted model against every variable known of its samples.

    The scores are ranked, so neither outliers nor skew mislead. Labels get the Kruskal-Wallis
    test, and measurements Spearman's. With R2 the share of the ranks' variance that a variable of
    d degrees of freedom accounts for in n samples::

        H = (n - 1) R2  ~  chi-squared(d)
        effect = max(0, (H - d) / (n - 1 - d))

    Numbers with at most ten values, which recur, count as labels. Constant columns are left out,
    as are identifiers: labels that most samples have to themselves or that number over 200, and
    whole numbers that count the samples or whose name ends in "ID".

    Parameters
    ----------
    model : estimator
        A fitted multi-block or PLS estimator.
    metadata : DataFrame, Series, AnnData or MuData
        One row for each sample, matched by name where both have names. A sample that lacks a
        value is left out of that variable's tests.
    groups : str or array-like, optional
        The subject, donor or site of each sample, or the column that holds it, where samples are
        not independent. A variable that is constant within groups is then tested on the groups'
        means, and any other within the groups. The effect is still that over all samples.
    y : str, array-like or DataFrame, optional
        What a `CompositionalPLS` was fitted to; `BlockPLSDA` and `BlockPLS` know their own, unless
        they were saved without it. Scores follow `y` even in noise, so a variable that equals it
        gets a note and no p-value. Whatever goes with `y` is favoured too.

    Returns
    -------
    DataFrame
        One row for each "component" and "variable", the clearest first. "n" counts the samples or
        groups tested, and "effect" runs from 0 to 1. "correlation" is Spearman's, for
        measurements. "adjusted p" is the "p-value" after Holm's correction for the whole table.
        "note" marks `y`.

    References
    ----------
    Kruskal and Wallis (1952), Journal of the American Statistical Association 47, 583-621.

    Holm (1979), Scandinavian Journal of Statistics 6, 65-70.

    Examples
    --------
    >>> import mbgpu
    >>> age = np.arange(20.0) ** 1.5
    >>> model = mbgpu.SCA(1).fit([np.c_[age, 2 * age], np.c_[3 * age]])
    >>> table = associations(model, pd.DataFrame({"age": age, "batch": ["a", "b"] * 10}))
    >>> table[["variable", "effect", "adjusted p"]].round(3)
      variable  effect  adjusted p
    0      age     1.0       0.000
    1    batch     0.0       0.705
    """
    score_sets = get_sample_scores(model).values()
    scores = pd.concat(score_sets)
    indexes = [table.index for table in score_sets]
    variables = align_sample_values(merge_annotations(metadata), None, indexes, "metadata")
    has_scores = scores.notna().all(axis=1).to_numpy()
    if groups is not None:
        groups = encode_labels(align_sample_values(groups, metadata, indexes, "groups"))
        if (groups[has_scores] < 0).any():
            raise ValueError("groups must give every sample a group.")
    targets = _align_targets(model, y, metadata, indexes)
    all_ranks = scores.rank().to_numpy()
    tables = []
    for name, values in variables.items() if scores.size else ():
        values = values.rank() / 2 if values.dtype.kind in "mM" else unify_labels(values)
        mask = has_scores & values.notna().to_numpy()
        ranks = all_ranks if mask.all() else scores[mask].rank().to_numpy()
        if result := run_rank_test(ranks, values[mask], None if groups is None else groups[mask]):
            if any(are_variables_equivalent(values, target) for target in targets):
                result |= {"p-value": np.nan, "note": "the scores are fitted to it"}
            tables.append(
                pd.DataFrame({"component": scores.columns, "variable": str(name)} | result)
            )
    if not tables:
        return pd.DataFrame(columns=_COLUMNS)
    table = pd.concat(tables, ignore_index=True).reindex(columns=_COLUMNS)
    table["effect"] = table["effect"].clip(0, 1)
    table["adjusted p"] = adjust_by_holm(table["p-value"])
    table["note"] = table["note"].astype("string").fillna("")
    return table.sort_values(["p-value", "effect"], ascending=[True, False], ignore_index=True)
