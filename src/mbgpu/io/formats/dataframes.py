"""Converting DataFrames with typed columns to blocks.

A wide table has a row for each sample. A long table has a row for each sample and feature.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype, is_float_dtype, is_integer_dtype, is_numeric_dtype

from mbgpu._validation.names import format_names, normalize_text
from mbgpu.io.formats import limits
from mbgpu.io.formats.base import Annotated, Choices, TableError, format_patterns
from mbgpu.io.formats.cells import is_number, is_text, quote_cell
from mbgpu.io.formats.column_roles import assign_column_roles, find_annotation_rows
from mbgpu.io.formats.non_data import filter_non_data

# The sample, feature, value and block columns of long tables, to suggest in an error.
_KNOWN_LAYOUTS = (
    ("SampleID", "OlinkID", "NPX"),  # Olink
    ("R.FileName", "PG.ProteinGroups", "PG.Quantity"),  # Spectronaut
    ("Run", "Protein.Group", "PG.MaxLFQ"),  # DIA-NN
    ("sample", "feature", "value", "view"),  # MOFA
    ("sample", "feature", "value", "block"),
    ("sample", "feature", "value"),
)
_MAX_INSPECTED_ROWS = 200
_MAX_INSPECTED_COLUMNS = 100
_MAX_NUMERIC_COLUMNS_PER_KEY = 2


def build_block(frame: pd.DataFrame, choices: Choices) -> Annotated:
    """Split the wide table `frame` into names, numbers and annotations. Its index is ignored."""
    get_cells = partial(get_head_cells, frame)
    roles = assign_column_roles(list(frame.columns), frame.shape[1], choices, get_cells)
    data_columns = roles.data_columns
    data_names = roles.data_names or []
    name_column = frame.iloc[:, roles.name_column]
    has_row_names = roles.has_row_names
    if has_row_names is None:
        has_row_names = _is_name_column(name_column, len(data_columns))
    if has_row_names:
        frame = frame.set_axis(convert_to_names(name_column))
    else:
        data_columns = [roles.name_column, *data_columns]
        data_names = [roles.name_heading, *data_names]
    row_names = list(map(str, frame.index))
    is_annotation = np.zeros(len(frame), bool)
    is_annotation[find_annotation_rows(row_names, choices, is_first_batch=True)] = True
    data = frame.iloc[:, data_columns].set_axis(data_names, axis=1)
    column_annotations = None
    if is_annotation.any():
        column_annotations = data[is_annotation].T
        data = data[~is_annotation]
        frame = frame[~is_annotation]
    row_annotations = frame.iloc[:, roles.annotation_columns] if roles.annotation_columns else None
    block = Annotated(convert_to_float(data), row_annotations, column_annotations)
    return filter_non_data(block, roles, choices, partial(_format_location, block.table))


def get_head_cells(frame: pd.DataFrame, column_index: int) -> list[str]:
    """Return the first values of a column as strings."""
    return list(map(str, frame.iloc[:_MAX_INSPECTED_ROWS, column_index]))


def convert_to_float(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` as float64, and raise at a value that is not numeric or is infinite."""
    for j, dtype in enumerate(frame.dtypes):
        if not (is_numeric_dtype(dtype) or is_numeric(frame.iloc[:, j])):
            i = int(frame.iloc[:, j].notna().argmax())
            raise TableError(
                f"{_format_location(frame, i, j)}: {quote_cell(str(frame.iat[i, j]))} is not "
                "stored as a number. Store the column as numbers, or name it with --annotations."
            )
    values = frame.astype(np.float64).to_numpy()
    if np.isinf(values).any():
        location = _format_location(frame, *np.argwhere(np.isinf(values))[0])
        raise TableError(f"{location} is infinite. Replace it with a finite or a missing value.")
    return pd.DataFrame(values, frame.index, frame.columns, copy=False)


def is_numeric(column: pd.Series) -> bool:
    return bool(is_numeric_dtype(column)) or infer_dtype(column) in ("decimal", "empty", "boolean")


def convert_to_names(column: pd.Series) -> pd.Index:
    """Return the values of `column` as text, and raise if one is missing."""
    index = pd.Index(column)
    if index.hasnans:
        raise TableError(f"row {index.isna().argmax() + 1} has no name. Give it one, or remove it.")
    if is_float_dtype(index) and (index % 1 == 0).all():  # R stores 1, 2, 3 as doubles.
        index = index.astype(np.int64)
    return pd.Index([str(name).strip() for name in index])


def _is_name_column(column: pd.Series, data_column_count: int) -> bool:
    """Return whether `column` holds names, and raise if that is ambiguous."""
    if not is_numeric(column):
        return True
    if data_column_count and is_integer_dtype(column) and column.is_unique:
        raise TableError(
            f"column {quote_cell(column.name)}: its distinct integers may be names or data. Pass "
            "--sample-names if the first column holds names, or --no-sample-names if it holds data."
        )
    return False


def _format_location(frame: pd.DataFrame, row_index: int, column_index: int | None = None) -> str:
    location = f"row {row_index + 1}"
    if isinstance(row_name := frame.index[row_index], str):
        location += f" ({quote_cell(row_name)})"
    if column_index is not None:
        location += f", column {quote_cell(frame.columns[column_index])}"
    return location


def resolve_long_columns(header: Sequence[str], choices: Choices) -> Choices | None:
    """Return `choices` with `long` spelled as in `header`, or None if `header` lacks a column."""
    if not choices.long:
        return None
    if len(choices.long) not in (3, 4) or len(set(choices.long)) < len(choices.long):
        raise TableError(
            "--long takes 3 or 4 different columns, SAMPLE,FEATURE,VALUE[,BLOCK]; got "
            f"{format_names(choices.long)}."
        )
    matches = [_match_headings(name, header) for name in choices.long]
    if not all(matches):
        return None
    for name, headings in zip(choices.long, matches, strict=True):
        if len(headings) > 1:
            raise TableError(
                f"--long names {quote_cell(name)}, which is the heading of several columns."
            )
    choices.matched_patterns.add(",".join(choices.long))
    return replace(choices, long=[headings[0] for headings in matches])


def _match_headings(name: str, header: Sequence[str]) -> list[str]:
    """Return the headings that equal `name`, or else those that differ only in letter case."""
    exact_matches = [heading for heading in header if heading == name]
    return exact_matches or [heading for heading in header if heading.casefold() == name.casefold()]


@contextmanager
def suggest_long_option(
    header: Sequence[str], get_cells: Callable[[int], list[str]], choices: Choices
) -> Iterator[None]:
    """Wrap the parsing of a table as wide, and suggest `--long` if it seems to be long.

    A known layout raises at once, unless `choices.as_data` names its value column. Any other table
    is inspected only after an error. `get_cells` returns the first cells of a column.
    """
    headings = set(header)
    layout = next((names for names in _KNOWN_LAYOUTS if headings.issuperset(names)), None)
    if layout and not choices.match_names(choices.as_data, [layout[2]]):
        raise TableError(_format_suggestion(format_patterns(layout), header, choices))
    try:
        yield
    except TableError as error:
        if not _has_key_pair(len(header), get_cells):
            raise
        suggestion = _format_suggestion("SAMPLE,FEATURE,VALUE[,BLOCK]", header, choices)
        raise TableError(f"{suggestion} If it is not long: {error}") from None


def _format_suggestion(option_value: str, header: Sequence[str], choices: Choices) -> str:
    missing_names = [name for name in choices.long if not _match_headings(name, header)]
    return (
        "the file seems to be a long table, with one row for each sample and feature. "
        + (
            f"It has no column {format_names(missing_names)}, which --long names. "
            if missing_names
            else ""
        )
        + f"Pass --long {option_value}; its columns are {format_names(header, 20)}."
    )


def _has_key_pair(column_count: int, get_cells: Callable[[int], list[str]]) -> bool:
    """Return whether two columns identify the rows, and few of the others are numeric.

    A wide table of repeated measures has such a pair too, in subject and visit, but it also has a
    column of unique sample names or many numeric columns.
    """
    if not 3 <= column_count <= _MAX_INSPECTED_COLUMNS:
        return False
    columns = [get_cells(j) for j in range(column_count)]
    keys = []
    numeric_count = 0
    for index, cells in enumerate(columns):
        is_repeated_id = index < 2 and 2 * len(set(cells)) <= len(cells)
        if is_repeated_id or any(map(is_text, cells)):
            keys.append(cells)
        else:
            numeric_count += any(map(is_number, cells))
    # With one value column, the inspected rows may be a single sample's, so a key may be unique.
    if numeric_count > 1 and any(len(set(cells)) == len(cells) for cells in keys):
        return False
    return 0 < numeric_count <= _MAX_NUMERIC_COLUMNS_PER_KEY * len(keys) and any(
        len(set(zip(first, second, strict=False))) == len(first)
        and min(len(set(first)), len(set(second))) < len(first)
        for first, second in combinations(keys, 2)
    )


def pivot_blocks(
    table: pd.DataFrame,
    choices: Choices,
    row_label: str,
    convert_annotations: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame,
) -> dict[str, Annotated]:
    """Return the blocks by name, which is "" if `choices.long` has no block column.

    `table` has text in its key columns and float64 in its value column. Its index numbers the rows
    for messages, which call them `row_label`.
    """
    sample_column, feature_column, _, *block_columns = choices.long
    key_columns = [sample_column, feature_column, *block_columns]
    for column in key_columns:
        codes, names = pd.factorize(table[column])
        table[column] = pd.Index(map(normalize_text, names))[codes]
        if (is_empty := table[column].eq("")).any():
            raise TableError(
                f"{row_label} {is_empty.idxmax()}, column {quote_cell(column)}: the name is empty. "
                "Fill it in, or remove the row."
            )
    for column in key_columns:
        _check_spellings(table[key_columns], column, choices, row_label)
    choices.match_names(choices.annotations, list(table))  # Records the patterns as matched.
    # Control samples may be measured repeatedly, so remove them before the duplicate check.
    samples = table[sample_column].unique().tolist()
    protected = choices.match_names(choices.as_data, samples)
    excluded = [
        samples[i] for i in choices.match_names(choices.annotations, samples) if i not in protected
    ]
    if len(excluded) == len(samples):
        raise TableError("--annotations excludes every sample, so no data remain.")
    notes = [f"left out the samples {format_names(excluded)}"] if excluded else []
    if excluded:
        table = table[~table[sample_column].isin(excluded)]
    groups = table.groupby(block_columns[0], sort=False) if block_columns else [("", table)]
    blocks = {}
    for name, rows in groups:
        block = _pivot_block(rows, choices, row_label, convert_annotations)
        prefix = f"block {name!r}: " if name else ""
        blocks[name] = block._replace(notes=(*notes, *(prefix + note for note in block.notes)))
        notes = []
    return blocks


def _check_spellings(keys: pd.DataFrame, column: str, choices: Choices, row_label: str) -> None:
    """Raise if a name in `column` seems to be mistyped in some rows, which would split its values.

    Similar names are distinct if they occur with the same other keys, as the genes dl and Dl do.
    """
    names = keys[column].unique().tolist()
    protected = choices.match_names(choices.as_data, names)
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for index, name in enumerate(names):
        if index not in protected:
            spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    for variants in (group for group in spellings.values() if len(group) > 1):
        rows = keys[keys[column].isin(variants)].drop_duplicates()
        if not rows.drop(columns=column).duplicated().any():
            first, second, *_ = rows.drop_duplicates(column).index
            raise TableError(
                f"{row_label}s {first} and {second}, column {quote_cell(column)}: "
                f"{format_names(variants)} seem to be spellings of one name. Correct them, or pass "
                f"--as-data {format_patterns(variants)} if they are different."
            )


def _pivot_block(
    rows: pd.DataFrame,
    choices: Choices,
    row_label: str,
    convert_annotations: Callable[[pd.DataFrame], pd.DataFrame],
) -> Annotated:
    sample_column, feature_column, value_column, *_ = choices.long
    sample_codes, samples = pd.factorize(rows[sample_column])
    feature_codes, features = pd.factorize(rows[feature_column])
    entry_count = len(samples) * len(features)
    hint = "Check the columns that --long names."
    limits.check_count(entry_count - len(rows), limits.MAX_EMPTY_CELLS, "absent values", hint)
    flat_indices = sample_codes * len(features) + feature_codes
    values = rows[value_column].to_numpy()
    is_present = ~np.isnan(values)
    matrix = np.full(entry_count, np.nan)
    matrix[flat_indices[is_present]] = values[is_present]
    if (is_conflict := is_present & (matrix[flat_indices] != values)).any():
        same_entry = rows[is_present & (flat_indices == flat_indices[is_conflict.argmax()])]
        raise _build_conflict_error(same_entry.drop_duplicates(value_column), choices, row_label)

    notes = []
    pair_count = len(pd.unique(flat_indices))
    if pair_count < len(rows):
        notes.append(f"merged {len(rows) - pair_count:,} row(s) that repeat a value")
    if pair_count < entry_count:
        notes.append(
            f"{entry_count - pair_count:,} of {entry_count:,} pairs of sample and feature have no "
            "row, and are taken as missing, not as zero"
        )
    wide_table = pd.DataFrame(matrix.reshape(len(samples), -1), columns=features, copy=False)
    wide_table.insert(0, "", samples, allow_duplicates=True)
    block = build_block(wide_table, replace(choices, transpose=False, sample_names=True))

    other_columns = rows.drop(columns=list(choices.long))
    sample_annotations = _collect_constant_columns(other_columns, sample_codes).set_axis(samples)
    other_columns = other_columns.drop(columns=sample_annotations.columns)
    feature_annotations = _collect_constant_columns(other_columns, feature_codes).set_axis(features)
    if ignored := list(other_columns.columns.difference(feature_annotations.columns, sort=False)):
        notes.append(
            f"left out {format_names(ignored)}, which vary within samples and within features"
        )
    sample_annotations = convert_annotations(sample_annotations).reindex(block.table.index)
    sample_annotations = pd.concat([sample_annotations, block.samples], axis=1)
    feature_annotations = convert_annotations(feature_annotations).reindex(block.table.columns)
    return block._replace(
        samples=None if sample_annotations.empty else sample_annotations,
        features=None if feature_annotations.empty else feature_annotations,
        notes=(*notes, *block.notes),
    )


def _build_conflict_error(rows: pd.DataFrame, choices: Choices, row_label: str) -> TableError:
    sample, feature, value = rows.iloc[0][list(choices.long[:3])]
    other_value = rows[choices.long[2]].iloc[1]
    return TableError(
        f"{row_label}s {rows.index[0]} and {rows.index[1]} give sample {quote_cell(sample)} "
        f"different values of feature {quote_cell(feature)}: {value} and {other_value}. "
        "Give --long columns that identify each value, with the block column if there is one, or "
        f"leave out the sample with --annotations {format_patterns([sample])}."
    )


def _collect_constant_columns(table: pd.DataFrame, codes: NDArray[np.intp]) -> pd.DataFrame:
    """Return the first row for each of `codes`, in the columns that have one value per code."""
    first_rows = np.unique(codes, return_index=True)[1]
    constant_columns = []
    for index, (_, column) in enumerate(table.items()):
        value_codes = pd.factorize(column.astype(str) if column.dtype == object else column)[0]
        if (value_codes == value_codes[first_rows][codes]).all():
            constant_columns.append(index)
    return table.iloc[first_rows, constant_columns]
