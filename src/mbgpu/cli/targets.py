"""Reading and validating the class labels or responses of a supervised command."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from mbgpu._validation.matching import align_tables
from mbgpu._validation.metadata import is_continuous
from mbgpu._validation.names import (
    are_names_in,
    find_name_indices,
    format_names,
    match_labels,
    normalize_indexes,
    normalize_label,
)
from mbgpu._validation.tables import Table
from mbgpu.cli.inputs import Inputs, get_target_arguments

# Bounds for a metadata column to be reported as possible subject identifiers.
_MIN_SUBJECTS = 6
_MIN_SAMPLES_PER_SUBJECT = 1.5


def find_target_files(options: dict[str, Any]) -> list[Path]:
    """Return the arguments of --labels and --response that are files rather than column names."""
    return [Path(text) for text in get_target_arguments(options) if Path(text).is_file()]


def _read_target_columns(inputs: Inputs, option: str, argument: str) -> pd.DataFrame:
    """Return the columns of the file `argument`, or else the metadata column of that name."""
    if not Path(argument).is_file():
        return inputs.find_column(option, argument).to_frame()
    hint = f"--{option} FILE requires a header, a column of sample names and one of values."
    try:
        table = inputs.read_sample_table(Path(argument), allow_positional=True)
    except ValueError as error:
        raise ValueError(f"{error} {hint}") from error
    if table.columns.empty:
        raise ValueError(f"{argument} has only one column. {hint}")
    return table


def _unify_letter_case(inputs: Inputs, labels: pd.Series) -> pd.Series:
    """Replace `labels` that differ only in letter case with their most frequent spelling."""
    spellings: dict[str, list[str]] = {}
    for label in labels.value_counts().index:
        spellings.setdefault(label.casefold(), []).append(label)
    if len(spellings) == 1:  # Genotypes such as AA, Aa and aa.
        return labels
    for canonical, *variants in spellings.values():
        if variants:
            inputs.add_note(
                f"Merged {format_names(variants)} into {canonical!r}; --exact-labels keeps them "
                "distinct."
            )
    return labels.map(lambda label: spellings[label.casefold()][0])


def _read_label_strings(inputs: Inputs) -> pd.Series:
    """Return the non-empty values of --labels as normalized strings."""
    source = inputs.options["labels"]
    table = _read_target_columns(inputs, "labels", source)
    if table.shape[1] > 1:
        raise ValueError(
            f"{source} has the columns {format_names(table.columns, 30)}. Select one with "
            f"--metadata {source} --labels COLUMN."
        )
    labels = table.iloc[:, 0].dropna().astype(object).map(normalize_label)
    labels = labels[labels != ""]
    if labels.empty:
        raise ValueError(f"No sample has a label in {source!r}.")
    return labels


def read_labels(inputs: Inputs) -> pd.Series:
    """Return the labelled samples' classes. Integers are converted, so they sort numerically."""
    labels = _read_label_strings(inputs)
    if not inputs.options["exact_labels"]:
        labels = _unify_letter_case(inputs, labels)
    if labels.str.fullmatch(r"-?[1-9][0-9]{0,14}|0").all():
        labels = labels.astype(int)
    counts = labels.value_counts().sort_index()
    if 2 * len(counts) > len(labels):
        raise ValueError(
            f"{labels.name!r} has {len(counts):,} distinct values "
            f"({format_names(counts.index, 3)}) for {len(labels):,} samples, too many for classes. "
            "For a numeric response, use block-pls."
        )
    class_sizes = ", ".join(f"{name} ({count:,})" for name, count in counts.items())
    inputs.add_note(f"Classes of {labels.name}: {class_sizes}.")
    return labels


def read_test_labels(inputs: Inputs, classes: pd.Index) -> pd.Series:
    """Return the labels of new samples, replaced by the fitted `classes` that they match."""
    labels = _read_label_strings(inputs).astype(object)
    indices = match_labels(labels, classes)
    folded_classes = pd.Index([normalize_label(name).casefold() for name in classes])
    if folded_classes.is_unique and not inputs.options["exact_labels"]:
        indices = match_labels(labels.str.casefold(), folded_classes)
    labels = labels.mask(indices >= 0, classes.to_numpy(object)[indices])
    unknown_labels = labels[indices < 0]
    if len(unknown_labels) == len(labels):
        raise ValueError(
            f"The fitted classes are {format_names(classes, 10)}, but {labels.name!r} has "
            f"{format_names(unknown_labels.unique())}."
        )
    if len(unknown_labels):
        inputs.add_note(
            f"{len(unknown_labels):,} sample(s) have a class that was not in the training data, "
            f"and count as errors: {format_names(unknown_labels.unique())}."
        )
    return labels


def read_responses(inputs: Inputs) -> pd.DataFrame:
    """Return the --response columns as floats, for the samples that have no missing response."""
    tables = [_read_target_columns(inputs, "response", text) for text in inputs.options["response"]]
    table = pd.concat(tables, axis=1)
    table = table.loc[:, ~table.columns.duplicated()]
    for name, values in table.items():
        if not is_numeric_dtype(values):
            table[name] = pd.to_numeric(values.astype(object), errors="coerce")
            if len(invalid := values[table[name].isna() & values.notna()]):
                raise ValueError(
                    f"The response {name!r} is {str(invalid.iloc[0])!r} for sample "
                    f"{str(invalid.index[0])!r}, which is not a number. Correct it or leave it "
                    "empty; for classes, use block-plsda."
                )
    if (table := table.dropna()).empty:
        raise ValueError(f"No sample has a value for {format_names(table.columns)}.")
    return table.astype(float)


def check_target_leakage(inputs: Inputs, y: pd.DataFrame) -> None:
    """Raise if a feature has the name and the values of a column of `y`."""
    for name, block in inputs.tables.items():
        if not (isinstance(block, pd.DataFrame) and block.index.is_unique):
            continue
        feature_keys, target_keys = normalize_indexes([block.columns, y.columns])
        for index, target_index in enumerate(target_keys.get_indexer(feature_keys)):
            if target_index < 0:
                continue
            rows = find_name_indices(y.index, block.index, f"block {name!r}")
            values = block.iloc[:, index].reset_index(drop=True).reindex(rows).set_axis(y.index)
            if values.notna().any() and (values.isna() | (values == y.iloc[:, target_index])).all():
                raise ValueError(
                    f"{values.name!r} is the target, but is also a feature of block {name!r}. "
                    f"Exclude it with --annotations {values.name}."
                )


def note_repeated_measurements(inputs: Inputs, y: pd.DataFrame) -> None:
    """Add a note if a metadata column may identify the subjects of repeated measurements."""
    for name, values in inputs.metadata.loc[y.index].items():
        n_subjects = values.nunique()
        has_repeats = _MIN_SUBJECTS <= n_subjects <= values.count() / _MIN_SAMPLES_PER_SUBJECT
        if name in y or not has_repeats or y.groupby(values).nunique().max(axis=None) > 1:
            continue
        if n_subjects > len(y.drop_duplicates()) or is_continuous(y.iloc[:, 0]):
            inputs.add_note(
                f"Samples with the same {name!r} always have the same {format_names(y.columns)}. "
                "If they are repeated measurements, the errors are underestimated: pass "
                f"--groups {name}."
            )
            return


def drop_unlabeled_samples(
    inputs: Inputs, tables: list[Table], labeled_samples: pd.Index
) -> list[Table]:
    """Return `tables` with only the rows of `labeled_samples`."""
    all_samples = inputs.metadata.index
    if len(labeled_samples) == len(all_samples):
        return tables
    # This raises if a label is missing because of a misspelled sample name.
    align_tables(tables, axis=0, outer=True)
    dropped = all_samples[~all_samples.isin(labeled_samples)]
    inputs.add_note(
        f"Dropped {len(dropped):,} sample(s) without a label or response: {format_names(dropped)}."
    )
    filtered_tables = []
    for table in tables:
        samples = all_samples if table.samples is None else table.samples
        if len(samples) != table.values.shape[0]:
            raise ValueError(
                f"Block {table.name!r} has {table.values.shape[0]:,} rows without names, but the "
                f"others have {len(samples):,} samples."
            )
        rows = np.flatnonzero(are_names_in(samples, labeled_samples))
        if not rows.size:
            raise ValueError(f"No sample of block {table.name!r} has a label or response.")
        values = table.values.tocsr() if hasattr(table.values, "tocsr") else table.values
        filtered_tables.append(table._replace(values=values[rows], samples=samples[rows]))
    return filtered_tables
