"""Numeric rows and columns that are not measurements: read counters, totals and identifiers."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mbgpu._validation.names import format_names
from mbgpu.io.formats.base import Annotated, Choices, TableError, format_patterns
from mbgpu.io.formats.cells import Locator, quote_cell, search_names
from mbgpu.io.formats.column_roles import (
    DECOY_HEADINGS,
    HUMANN_HEADINGS,
    ColumnRoles,
    is_unassigned_read_counter,
    normalize_heading,
)
from mbgpu.io.formats.metadata import check_unique_samples

type Values = NDArray[np.float64]

_STATISTICS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["total", "totals", "grand total", "sum", "row sums", "rowsums"], np.nansum),
    **dict.fromkeys(["mean", "average", "avg", "row means", "rowmeans"], np.nanmean),
    **dict.fromkeys(["stdev", "std dev", "standard deviation"], partial(np.nanstd, ddof=1)),
    "median": np.nanmedian,
}
# These are also names of genes, states and people.
_AMBIGUOUS_STATISTICS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["sd", "std"], partial(np.nanstd, ddof=1)),
    **dict.fromkeys(["var", "variance"], partial(np.nanvar, ddof=1)),
    **dict.fromkeys(["min", "minimum"], np.nanmin),
    **dict.fromkeys(["max", "maximum"], np.nanmax),
}
_SUMMARY_NAMES = {*_STATISTICS, *_AMBIGUOUS_STATISTICS, "se", "sem", "cv", "rsd", "n", "count"}
_SUMMARY_NAME = rf"(?i)^({'|'.join(sorted(_SUMMARY_NAMES)).replace(' ', '.')})[ :%.]*$"
_IDENTIFIER_NAME = re.compile(r"(?:.* )?(?:ids?|index|idx|accession)")
_CONTROL_NAME = re.compile(r"blank|control|ctrl|mock|qc|pool|ntc|neg|water|buffer|sample", re.I)

_CLADE = re.compile(r"[a-z]__")
_STRATUM = re.compile(r"[a-z]__.*|unclassified")
_HUMANN_COUNTERS = frozenset(["UNMAPPED", "READS_UNMAPPED", "UNINTEGRATED", "UNGROUPED"])
# A vectorized prefilter for the names that `_find_aggregates` inspects.
_AGGREGATE_CANDIDATE = r"^X?_|^N_|__|\||^(?:READS_)?UN|_feature$|^ambiguous$|align|aQual$"


def filter_non_data(
    block: Annotated, roles: ColumnRoles, choices: Choices, locate_row: Locator
) -> Annotated:
    """Drop the counters and aggregates that tools add, and raise at ambiguous rows and columns."""
    table = block.table
    notes = [*roles.notes, *block.notes]
    annotation_names = [] if block.features is None else list(map(str, block.features))
    if len(choices.match_names(choices.annotations, annotation_names)) < len(annotation_names):
        notes.append(f"took {format_names(annotation_names)} as annotations of the columns")
    has_row_names = not isinstance(table.index, pd.RangeIndex)
    row_names = table.index.tolist() if has_row_names else []
    row_mask = np.ones(len(table), bool)
    if has_row_names:
        row_mask, row_notes = _select_rows(row_names, block.samples, roles, choices)
        notes += row_notes
    if not row_mask.all():
        table = table[row_mask]
        row_names = table.index.tolist()
        block = block._replace(samples=None if block.samples is None else block.samples[row_mask])
    rows_are_samples = not roles.rows_are_features
    if roles.data_names is not None and rows_are_samples:
        column_mask, column_notes = select_features(table.columns.tolist(), choices)
        if column_notes:
            notes += column_notes
            table = table.loc[:, column_mask]
            block = block._replace(
                features=None if block.features is None else block.features[column_mask]
            )
    values = table.to_numpy()
    if summaries := _find_summaries(row_names, values, choices, are_samples=rows_are_samples):
        location = locate_row(int(np.flatnonzero(row_mask)[summaries[0]]))
        raise _build_ambiguity_error(
            f"{location} seems to summarize the other rows", [row_names[i] for i in summaries]
        )
    _check_subtotals(row_names, row_names, values, choices, are_samples=rows_are_samples)
    if roles.data_names is not None:
        _check_columns(table.columns.tolist(), values, roles, choices)
    if not choices.transpose:
        check_unique_samples(table.index)
    seems_transposed = roles.rows_are_features and not choices.transpose
    return block._replace(table=table, notes=tuple(notes), seems_transposed=seems_transposed)


def select_features(
    names: Sequence[str], choices: Choices, heading: str = ""
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return a mask of the features that are data, and notes on the others.

    `heading` is that of the column of `names`. `choices.as_data` keeps any feature.
    """
    is_data = np.ones(len(names), bool)
    protected = choices.match_names(choices.as_data, names)
    notes = []
    for description, indices in _find_aggregates(names, heading).items():
        if dropped := [i for i in indices if i not in protected]:
            is_data[dropped] = False
            notes.append(f"left out {description}: {format_names([names[i] for i in dropped])}")
    return is_data, notes


def _select_rows(
    names: list[str], annotations: pd.DataFrame | None, roles: ColumnRoles, choices: Choices
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return a mask of the rows that are data, and notes on the others."""
    is_data, notes = select_features(names, choices, roles.name_heading)
    if annotations is not None:
        is_decoy = annotations.loc[:, annotations.columns.isin(DECOY_HEADINGS)].eq("+").any(axis=1)
        protected = choices.match_names(choices.as_data, names)
        if decoys := [i for i in np.flatnonzero(is_decoy).tolist() if i not in protected]:
            is_data[decoys] = False
            decoy_names = format_names([names[i] for i in decoys])
            notes.append(f"left out reverse hits and contaminants: {decoy_names}")
    return is_data, notes


def _find_aggregates(names: Sequence[str], heading: str) -> dict[str, list[int]]:
    """Return the indices of read counters, HUMAnN's strata and MetaPhlAn's inner clades."""
    candidates = search_names(names, _AGGREGATE_CANDIDATE)
    name_set = set(names) if candidates else set()
    is_humann = "# " + heading.removeprefix("# ") in HUMANN_HEADINGS
    is_humann = is_humann or not name_set.isdisjoint(_HUMANN_COUNTERS)
    counters = []
    strata = []
    ancestors: set[str] = set()
    for index, name in candidates.items():
        root, _, taxon = name.partition("|")
        if is_unassigned_read_counter(name, name_set) or root in _HUMANN_COUNTERS:
            counters.append(index)
        elif taxon and root in name_set and not _CLADE.match(root) and "|" not in taxon:
            if is_humann or _STRATUM.fullmatch(taxon):
                strata.append(index)
        elif "__" in name:
            ancestors.update(name[: match.start()] for match in re.finditer(r"\|", name))
    return {
        "counts of unassigned reads": counters,
        "rows that split a community's total by taxon": strata,
        "clades that are totals of others": [
            index for index, name in candidates.items() if name in ancestors and "__" in name
        ],
    }


def _check_columns(names: list[str], values: Values, roles: ColumnRoles, choices: Choices) -> None:
    """Raise if a column seems to be a summary or an annotation.

    Options match the headings in the file, so messages use those and not the shortened `names`.
    """
    headings = [roles.source_headings.get(name, name) for name in names]
    protected_names = [names[j] for j in choices.match_names(choices.as_data, headings)]
    choices = replace(choices, as_data=[*choices.as_data, *protected_names])
    are_samples = roles.rows_are_features
    if summaries := _find_summaries(names, values.T, choices, are_samples=are_samples):
        raise _build_ambiguity_error(
            f"column {quote_cell(headings[summaries[0]])} seems to summarize the other columns",
            [headings[j] for j in summaries],
        )
    _check_subtotals(names, headings, values.T, choices, are_samples=are_samples)
    if are_samples and (outliers := _find_outlier_columns(names, values, choices)):
        outliers = [roles.source_headings.get(name, name) for name in outliers]
        raise _build_ambiguity_error(
            f"the numbers under {format_names(outliers)} seem to describe the features, and not "
            "to be a sample's measurements",
            outliers,
        )


def _check_subtotals(
    names: list[str], headings: list[str], values: Values, choices: Choices, *, are_samples: bool
) -> None:
    """Raise if a row of `values` is the sum of the rows whose names extend its name.

    `headings` are the `names` as the file spells them. Among features, only the levels of a lineage
    count, because a lipid class and its lipids may all be data.
    """
    totals = _find_subtotals(names, values, r"[ _.:]+" if are_samples else r"\|")
    protected = choices.match_names(choices.as_data, names)
    if total_names := [headings[i] for i in totals if i not in protected]:
        hint = " (--columns can also select the samples)" if headings != names else ""
        raise _build_ambiguity_error(
            f"{format_names(total_names)} seem(s) to be the total of others{hint}", total_names
        )


def _build_ambiguity_error(description: str, names: list[str]) -> TableError:
    patterns = format_patterns(names)
    return TableError(
        f"{description}. Pass --annotations {patterns} if so, or --as-data {patterns} if not."
    )


def _find_subtotals(names: Sequence[str], values: Values, separator: str) -> list[int]:
    """Return the indices of the rows that equal the sum of the rows whose names extend theirs.

    `A` is extended by `A 1` and `A 2`, or by `L A` and `H A`, if `separator` matches the space.
    """
    depths = pc.count_substring_regex(pa.array(names, pa.string()), separator).to_numpy()
    if len(names) == 0 or depths.min() == depths.max():
        return []
    parent_indices = {names[i]: i for i in np.flatnonzero(depths < depths.max()).tolist()}
    children: defaultdict[tuple[int, str, int], list[int]] = defaultdict(list)
    for index in np.flatnonzero(depths > depths.min()).tolist():
        name = names[index]
        matches = list(re.finditer(separator, name))
        for depth, match in enumerate(matches):
            if (prefix := name[: match.start()]) in parent_indices:
                children[parent_indices[prefix], "prefix", len(matches)].append(index)
            if (suffix := name[match.end() :]) in parent_indices:
                children[parent_indices[suffix], "suffix", depth].append(index)
    totals = {
        parent
        for (parent, _, _), rows in children.items()
        if len(rows) > 1 and _is_sum(values[parent], values[rows])
    }
    return sorted(totals)


def _is_sum(total: Values, terms: Values) -> bool:
    total = np.nan_to_num(total)
    tolerance = 1e-3  # Tools round their output.
    is_equal = np.allclose(total, np.nansum(terms, axis=0), rtol=tolerance, atol=0)
    return is_equal and int(np.count_nonzero(total)) > 1


def _find_summaries(
    names: list[str], values: Values, choices: Choices, *, are_samples: bool
) -> list[int]:
    """Return the indices of the summary rows, identified by name and by position or values."""
    protected = choices.match_names(choices.as_data, names)
    name_matches = search_names(names, _SUMMARY_NAME)
    candidates = {
        index: normalize_heading(name)
        for index, name in name_matches.items()
        if re.match(_SUMMARY_NAME, name)
    }
    unambiguous = {index for index, name in candidates.items() if name in _STATISTICS}
    subsample = values[:, :: 1 + values.shape[1] // 20]
    if keyword := re.search("total|sum|mean|average|median", "".join(names[-1:]).lower()):
        candidates.setdefault(len(names) - 1, keyword[0])  # Such as `Total reads`.
    elif len(names) > 4 and np.count_nonzero(subsample[-1]) > 1:
        candidates.setdefault(len(names) - 1, "sum")  # The last row's name may be in any language.
    candidates = {index: name for index, name in candidates.items() if index not in protected}
    if not candidates or len(candidates) == len(names):
        return []
    last_data_index = next(i for i in reversed(range(len(names))) if i not in candidates)
    data_rows = np.delete(subsample, list(candidates), axis=0)

    def is_summary(index: int) -> bool:
        if index in unambiguous and (are_samples or index > last_data_index):
            return True
        statistic = (_STATISTICS | _AMBIGUOUS_STATISTICS).get(candidates[index])
        if statistic is None or len(data_rows) < 2 or not subsample[index].any():
            return False
        tolerance = 0.02 if index in name_matches or keyword else 1e-4
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of all-NaN columns.
            expected = statistic(data_rows, axis=0)
            return np.allclose(subsample[index], expected, rtol=tolerance, atol=0, equal_nan=True)

    confirmed = set(filter(is_summary, candidates))
    return sorted(i for i in candidates if i in confirmed or (confirmed and i > last_data_index))


def _find_outlier_columns(names: Sequence[str], values: Values, choices: Choices) -> list[str]:
    """Return the names of the columns that resemble the samples neither in name nor in values.

    Only the first and last 100 columns are inspected, in a subsample of up to 1,000 rows.
    """
    columns = [j for j in range(len(names)) if min(j, len(names) - 1 - j) < 100]
    names = [names[j] for j in columns]
    frame = pd.DataFrame(values[:: 1 + len(values) // 1000][:, columns])
    templates = [re.sub(r"\d+", "0", name) for name in names]
    template_counts = Counter(templates)
    has_outlier_name = np.array([template_counts[template] for template in templates]) == 1
    has_outlier_name &= [not _CONTROL_NAME.search(name) for name in names]
    has_outlier_name[list(choices.match_names(choices.as_data, names))] = False
    is_outlier = np.array(
        [bool(_IDENTIFIER_NAME.fullmatch(normalize_heading(name))) for name in names]
    )
    if has_outlier_name.any() and len(names) >= 3 and np.median(frame.count()) >= 5:
        is_numbered = np.array(["0" in template for template in templates])
        is_outlier |= _detect_outlier_values(frame, ~is_numbered & (is_numbered.mean() > 0.5))
    return [names[j] for j in np.flatnonzero(has_outlier_name & is_outlier)]


def _detect_outlier_values(
    frame: pd.DataFrame, lacks_number: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a mask of the columns whose values are unlike those of samples.

    Samples have similar distributions over the features, and correlated ranks. Less evidence is
    required where `lacks_number`: the name has no digit, although most other names do.
    """
    value_counts = frame.count().to_numpy()
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of constant or all-NaN columns.
        distances = _compute_ks_distances(frame)
        correlations = frame.rank().corrwith(frame.median(axis=1).rank()).fillna(0).to_numpy()
    is_unique = frame.nunique().to_numpy() == len(frame)
    is_unique_integer = (frame % 1 == 0).all().to_numpy() & is_unique
    samples_have_ties = np.median(frame.nunique()) < 0.8 * len(frame)
    samples_are_fractional = np.median((frame % 1 > 0).mean()) > 0.5
    is_identifier = is_unique_integer & (samples_are_fractional or samples_have_ties)
    min_distances = np.maximum(3 * np.median(distances), 2 / np.sqrt(np.maximum(value_counts, 1)))
    is_distant = distances > np.maximum(min_distances, np.where(lacks_number, 0.25, 0.6))
    is_uncorrelated = (
        lacks_number & (correlations < 0.3) & (np.median(correlations) > 0.7) & (value_counts >= 20)
    )
    return ((is_distant | is_identifier) & (correlations < 0.6)) | is_uncorrelated


def _compute_ks_distances(frame: pd.DataFrame) -> Values:
    """Return each column's Kolmogorov-Smirnov distance from the columns' median distribution."""
    values = frame.to_numpy()
    quantiles = np.nanmedian(np.nanquantile(values, np.linspace(0, 1, 21), axis=0), axis=1)
    cumulative_counts = [
        compare(values, quantile).sum(0)
        for quantile in quantiles
        for compare in (np.less, np.less_equal)
    ]
    cdf = np.array(cumulative_counts) / frame.count().to_numpy()
    return np.nan_to_num(np.abs(cdf - np.nanmedian(cdf, axis=1, keepdims=True)).max(axis=0))
