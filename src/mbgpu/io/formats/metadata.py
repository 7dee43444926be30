"""Metadata and annotation columns: inferring their types, and finding the sample names."""

from collections.abc import Collection, Iterable
from itertools import chain, count
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from mbgpu._validation.names import are_names_in, format_names
from mbgpu.io.formats.base import TableError
from mbgpu.io.formats.cells import (
    MISSING_VALUES,
    NumberParser,
    format_location,
    is_text,
    is_zero_padded,
)
from mbgpu.io.formats.column_roles import is_name_heading, is_sample_heading, normalize_heading


def build_metadata(
    strings: pd.DataFrame, samples: Collection[str] | None, default_separator: str, transpose: bool
) -> pd.DataFrame:
    """Convert `strings`, indexed by line number, to typed columns indexed by sample name.

    `samples` are the names to be looked up, and `default_separator` is that of `NumberParser`.
    """
    if transpose or has_samples_in_header(strings, samples):
        if samples and count_samples(strings.columns[:1], samples):
            raise TableError(
                f"the samples are in columns, but the first is sample {strings.columns[0]!r}. Put "
                "the names of the variables in the first column."
            )
        strings = _transpose_strings(strings)
    names = strings.pop(find_sample_column(strings, samples))
    if names.eq("").any():
        location = format_location(names.eq("").idxmax(), None, names.name or 1)
        raise TableError(f"{location}: the row has no name. Give it one, or remove the row.")
    columns = {
        heading: _convert_column(list(cells), default_separator)
        for heading, cells in strings.items()
        if heading
    }
    return pd.DataFrame(columns, pd.Index(list(names)))


def count_samples(cells: Iterable[str], samples: Collection[str]) -> int:
    """Return how many of `samples` are among `cells`."""
    return int(are_names_in(pd.Index(list(samples)), pd.Index(list(set(cells)))).sum())


def has_samples_in_header(strings: pd.DataFrame, samples: Collection[str] | None) -> bool:
    """Return whether the header has more of `samples` than any column has."""
    if not samples or (header_count := count_samples(strings.columns[1:], samples)) == 0:
        return False
    columns = (cells for _, cells in strings.items())
    return all(count_samples(cells, samples) < header_count for cells in columns)


def _transpose_strings(strings: pd.DataFrame) -> pd.DataFrame:
    """Make the header the first column, and the first column the header."""
    headings = strings.iloc[:, 0]
    if (is_invalid := headings.eq("") | headings.duplicated()).any():
        location = format_location(is_invalid.idxmax(), None, 1)
        raise TableError(
            f"{location}: the row needs a unique name, since the samples are in columns."
        )
    transposed = strings.iloc[:, 1:].T.set_axis(list(headings), axis=1)
    return transposed.reset_index(names="", allow_duplicates=True)


def check_unique_samples(names: pd.Index, message_prefix: str = "") -> None:
    """Raise if a sample name is repeated."""
    if names.is_unique:
        return
    duplicates = format_names(list(map(str, names[names.duplicated()].unique())))
    raise TableError(
        f"{message_prefix}sample names are repeated: {duplicates}. Give each sample "
        "one row and a unique name, and check that samples are in rows (see --transpose)."
    )


def find_sample_column(strings: pd.DataFrame, samples: Collection[str] | None) -> str:
    """Return the heading of the column that best matches `samples`. The first column wins ties."""

    def score_column(heading: str) -> tuple[bool, bool, int]:
        cells = strings[heading]
        is_key = cells.is_unique and not cells.eq("").any()
        if heading != strings.columns[0]:
            # Ages or row numbers may coincide with the names of numbered samples.
            may_hold_names = samples is not None and (
                is_name_heading(heading) or any(map(is_text, cells))
            )
            if not (is_key and (may_hold_names or is_sample_heading(heading))):
                return False, False, -1
        match_count = int(is_key) if samples is None else count_samples(cells.tolist(), samples)
        has_match = match_count > 0
        return has_match, has_match and normalize_heading(heading).startswith("sample"), match_count

    return max(strings.columns, key=score_column)


def build_annotations(
    columns: Iterable[tuple[str, list[str]]], index: pd.Index, default_separator: str
) -> pd.DataFrame | None:
    """Convert (name, cells) pairs to a table. A repeated name gets the suffix _2, _3, ..."""
    converted: dict[str, NDArray[Any]] = {}
    for name, cells in columns:
        candidates = chain([name], (f"{name}_{number}" for number in count(2)))
        unique_name = next(candidate for candidate in candidates if candidate not in converted)
        converted[unique_name] = _convert_column(cells, default_separator)
    return pd.DataFrame(converted, index) if converted else None


def _convert_column(cells: list[str], default_separator: str) -> NDArray[Any]:
    """Return numbers if all `cells` are unambiguously numeric, and otherwise the original text."""
    strings = np.array([np.nan if cell in MISSING_VALUES else cell for cell in cells], dtype=object)
    if any(is_text(cell) or is_zero_padded(cell) for cell in cells):
        return strings
    parser = NumberParser(default_separator)
    try:
        values = parser.parse_cells(pa.array(cells), str)
        parser.check_unambiguous(values)
    except TableError:
        return strings
    # Labels such as 1.1 and 1.10, or very long codes, must not merge into one group.
    if len(np.unique(values[~np.isnan(values)])) < len(set(cells) - MISSING_VALUES):
        return strings
    is_exact = (np.abs(values) < 2**53).all()
    if is_exact and not parser.decimal_separator and (values % 1 == 0).all():
        return values.astype(np.int64)
    return values
