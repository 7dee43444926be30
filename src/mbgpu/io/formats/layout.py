"""Locating a table in a file, detecting its header and row names, and GCT and GEO preambles."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high, mode
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mbgpu.io.formats.base import Choices, TableError
from mbgpu.io.formats.cells import (
    MISSING_VALUES,
    Locator,
    Row,
    format_location,
    get_row_width,
    is_number,
    is_text,
    is_zero_padded,
    parse_number,
    quote_cell,
)
from mbgpu.io.formats.column_roles import (
    HUMANN_HEADINGS,
    is_name_heading,
    is_unassigned_read_counter,
)

_MAX_INSPECTED_CELLS = 300  # Per row, to distinguish names from numbers.

_HEADER_HINT = "may be a header or data. Pass --header or --no-header."
_COMMENT_PREFIX = re.compile(r"#(?: |#|q2:|$)|!(?:series|sample|dataset)_", re.I)
_DATA_WITH_HASH_PREFIX = re.compile(r"# ?\d+|#N/A")  # A numbered sample, or Excel's missing value.
_GEO_FIELD = re.compile(r"!Sample_(?P<field>title|source_name|characteristics)(?P<channel>_ch\d+)?")
# The colon after a key, as opposed to that in a ratio, a time or a URL
_GEO_KEY_SEPARATOR = re.compile(r"(?<!\d):(?!//)|:(?![\d/])")


class Layout(NamedTuple):
    """The position and header of a table within a file."""

    first_data_line: int
    column_offset: int  # The number of empty columns to the left of the table.
    column_count: int  # Including any column of names.
    header: list[str] | None
    has_short_header: bool = False  # R gives the row names no heading; `header` has "" for them.

    def get_column_label(self, column_index: int) -> str | int:
        """Return a column's heading, or its number in the file if it has none."""
        return (self.header and self.header[column_index]) or self.column_offset + column_index + 1


def is_comment(cells: Sequence[str]) -> bool:
    """Return whether a row is a comment, as opposed to the data of a sample named `#1`."""
    first_cell = cells[0].strip()
    if _DATA_WITH_HASH_PREFIX.fullmatch(first_cell):
        return False
    if first_cell in HUMANN_HEADINGS and get_row_width(cells) > 1:
        return False
    if _COMMENT_PREFIX.match(first_cell):
        return True
    return first_cell.startswith("#") and get_row_width(cells) == 1


def detect_layout(
    head_rows: Sequence[Row], *, is_numeric: bool, has_header: bool | None = None
) -> Layout:
    """Locate the table in `head_rows`, the first non-empty rows of a file.

    If `is_numeric`, `has_header=None` detects the header. Any other table must have a header.
    """
    rows = [Row(row.line_number, [cell.strip() for cell in row.cells]) for row in head_rows]
    multi_cell_rows = [row.cells for row in rows if sum(map(bool, row.cells)) > 1]
    indents = (next(j for j, cell in enumerate(cells) if cell) for cells in multi_cell_rows)
    offset = min(indents, default=0)
    rows = [Row(row.line_number, row.cells[offset:]) for row in rows if any(row.cells[offset:])]
    rows = [row for row in rows if not _is_geo_preamble(row.cells)]
    rows = _drop_comments(rows, is_numeric, has_header)
    if not rows:
        raise TableError("the file contains no table. Save the table again, with its data.")
    rows = _drop_titles(rows, is_numeric)
    first_row, *other_rows = rows
    if is_numeric and not (_is_header(first_row, other_rows) if has_header is None else has_header):
        row_length = mode(len(row.cells) for row in rows)
        column_count = max(get_row_width(row.cells) for row in rows if len(row.cells) == row_length)
        return Layout(first_row.line_number, offset, column_count, None)
    if not other_rows:
        raise TableError(
            f"{format_location(first_row.line_number)} is a header with no data below it. Add the "
            "data."
        )
    header = first_row.cells[: get_row_width(first_row.cells)]
    has_short_header = _is_short_header(first_row, other_rows)
    if has_short_header:
        header = ["", *header]
    return Layout(other_rows[0].line_number, offset, len(header), header, has_short_header)


def is_name_column(
    layout: Layout, cells: Sequence[str], other_values: NDArray[np.float64], locate: Locator
) -> bool:
    """Return whether the first column's `cells` are names, and raise if that is ambiguous.

    `other_values` holds the remaining data columns.
    """
    text_indices = [index for index, cell in enumerate(cells) if is_text(cell)]
    numbers = [cell for cell in cells if is_number(cell)]
    if len(text_indices) > len(numbers) or any(map(is_zero_padded, numbers)):
        return True
    is_integer = all(cell.isdigit() for cell in numbers)
    # In a single column, `1,5` under `x` is indistinguishable from R's row 1 with the value 5.
    if layout.has_short_header and is_integer and layout.column_count > 2:
        return True
    if layout.has_short_header:
        raise TableError(
            f"{locate(0).partition(',')[0]} has one cell more than the header. Complete the "
            "header, or pass --sample-names if the first column holds names."
        )
    if text_indices:
        index = text_indices[0]
        raise TableError(
            f"{locate(index)}: {quote_cell(cells[index])} is not a number, though others in its "
            "column are. Correct it, or pass --sample-names if the first column holds names."
        )
    may_be_ids = (
        is_integer
        and len(set(numbers)) == len(cells)
        and (layout.header is not None or _is_outlier_column(cells, other_values))
    )
    if layout.column_count > 1 and (may_be_ids or _are_nested_codes(cells)):
        raise TableError(
            f"{locate(0)}: the distinct numbers {', '.join(cells[:3])}, ... may be names or data. "
            "Pass --sample-names if the first column holds names, or --no-sample-names if it holds "
            "data."
        )
    return False


def _is_outlier_column(cells: Sequence[str], other_values: NDArray[np.float64]) -> bool:
    """Return whether integer `cells` are sorted, or differ from `other_values` in range or type."""
    if len(cells) < 10 or not np.isfinite(other_values).any():
        return False
    values = np.array(cells, float)
    is_out_of_range = not np.nanmin(other_values) <= np.median(values) <= np.nanmax(other_values)
    return bool(is_out_of_range or (np.diff(values) > 0).all() or (other_values % 1 > 0).any())


def _are_nested_codes(cells: Sequence[str]) -> bool:
    """Return whether `cells` number groups and their replicates, as 1.1, 1.2, 2.1 do."""
    if len(cells) < 3 or not all(re.fullmatch(r"\d{1,9}[.,]\d{1,3}", cell) for cell in cells):
        return False
    codes = {tuple(map(int, re.split("[.,]", cell))) for cell in cells}
    consecutive_count = sum(number == 1 or (group, number - 1) in codes for group, number in codes)
    has_few_replicates = len(cells) >= 6 and all(1 <= number <= 4 for _, number in codes)
    is_unique = len(codes) == len(cells)
    return is_unique and (has_few_replicates or consecutive_count >= 0.8 * len(cells))


def _is_geo_preamble(cells: Sequence[str]) -> bool:
    return cells[0].startswith("!") and is_comment(cells)


def _starts_with_name_heading(cells: Sequence[str]) -> bool:
    return bool(cells[0]) and is_name_heading(cells[0])


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells[:_MAX_INSPECTED_CELLS]))


def _is_mostly_text(cells: Sequence[str]) -> bool:
    """Return whether text cells outnumber numbers, ignoring a first cell that may be a name."""
    inspected = cells[1:_MAX_INSPECTED_CELLS] if get_row_width(cells) > 1 else cells[:1]
    return sum(map(is_text, inspected)) > sum(map(is_number, inspected))


def _drop_comments(rows: list[Row], is_numeric: bool, has_header: bool | None) -> list[Row]:
    """Remove comments, but keep a header written as one (`#OTU ID`, or NumPy's `# a b`)."""
    start = next((i for i, row in enumerate(rows) if not row.cells[0].startswith("#")), len(rows))
    # cBioPortal puts titles, descriptions, types and priorities (`#1`) above the header.
    start_cells = rows[start].cells if start < len(rows) else []
    full_width_count = sum(
        get_row_width(row.cells) == get_row_width(start_cells) > 1 for row in rows[:start]
    )
    is_cbioportal = full_width_count >= 4 and not _count_numbers(start_cells)
    if not is_cbioportal:
        data_indices = (
            i for i in range(start) if _DATA_WITH_HASH_PREFIX.fullmatch(rows[i].cells[0])
        )
        start = next(data_indices, start)
    table_rows = [row for row in rows[start:] if not is_comment(row.cells)]
    if not table_rows or is_cbioportal or has_header is False:
        return table_rows
    first_cells = table_rows[0].cells
    last_cells = table_rows[-1].cells
    # Annotation columns can make every row mostly text. A header then has still fewer numbers.
    has_fewer_numbers = (
        len(table_rows) == 1
        or not _is_mostly_text(last_cells)
        or _count_numbers(first_cells) < _count_numbers(last_cells)
    )
    has_text_header = is_numeric and _is_mostly_text(first_cells) and has_fewer_numbers
    if has_text_header or _starts_with_name_heading(first_cells):
        return table_rows
    width = max(2, median_high(get_row_width(row.cells) for row in table_rows))
    for line_number, cells in reversed(rows[:start]):
        if cells[0] == "#" and (get_row_width(cells) > width or not is_text(first_cells[0])):
            cells = cells[1:] or [""]  # A space delimiter split off the `#`, which is no heading.
        heading = cells[0].lstrip("# ")
        may_be_header = is_numeric or is_name_heading(heading) or not is_comment(cells)
        if width <= get_row_width(cells) <= len(first_cells) and may_be_header:
            return [Row(line_number, [heading, *cells[1:]]), *table_rows]
    return table_rows


def _drop_titles(rows: list[Row], is_numeric: bool) -> list[Row]:
    """Remove the rows above the header, which are narrower than the table."""
    widths = [get_row_width(row.cells) for row in rows]
    table_width = max(median_high(widths), min(widths[-2:]))
    if len(rows) < 3 or table_width == 1:
        if table_width == 1 and is_numeric:
            while len(rows) > 2 and all(_is_mostly_text(row.cells) for row in rows[:2]):
                rows = rows[1:]
        return rows
    start = next(index for index, width in enumerate(widths) if width >= table_width - 1)
    # A row that is one cell short is either R's header or a title above the header.
    while start + 2 < len(rows) and widths[start] < table_width:
        cells = rows[start].cells
        next_cells = rows[start + 1].cells
        if is_numeric:
            is_title = _is_mostly_text(next_cells) and not _is_mostly_text(rows[-1].cells)
        else:
            is_title = widths[start] == 1 and (table_width > 2 or len(cells) > 1 or " " in cells[0])
        if not (is_title or is_name_heading(next_cells[0])):
            break
        start += 1
    if _starts_with_name_heading(rows[start].cells):
        return rows[start:]
    if not is_numeric or _is_mostly_text(rows[start].cells):
        # Keep a header that lacks its last names, or a sample's row would become the header.
        header_indices = (
            i for i in range(start) if widths[i] > 1 and _starts_with_name_heading(rows[i].cells)
        )
        return rows[next(header_indices, start) :]
    # Without an evident header, a short row may be data. Keep it, to be read or rejected.
    for index, row in enumerate(rows[:start]):
        name = row.cells[0]
        if widths[index] > 1 or is_number(name) or _are_similar_names(name, rows[start].cells[0]):
            return rows[index:]
    return rows[start:]


def _are_similar_names(name: str, other_name: str) -> bool:
    """Return whether two names differ only in their numbers, as `s1` and `s2` do."""
    return is_text(name) and re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", other_name)


def _is_short_header(first_row: Row, other_rows: Sequence[Row]) -> bool:
    """Return whether `first_row` is a header as R writes it, with no cell above the row names."""
    if is_name_heading(first_row.cells[0]):
        return False
    longer_rows = [row for row in other_rows if len(row.cells) == len(first_row.cells) + 1]
    has_extra_value = any(
        get_row_width(row.cells) == get_row_width(first_row.cells) + 1 for row in longer_rows
    )
    return 2 * len(longer_rows) > len(other_rows) and has_extra_value


def _is_header(first_row: Row, other_rows: Sequence[Row]) -> bool:
    """Return whether `first_row` is a header, whose names may be numbers such as wavelengths."""
    cells = first_row.cells
    first_cell = cells[0]
    column = [row.cells[0] for row in other_rows]
    has_row_names = MISSING_VALUES.isdisjoint(column) and any(map(is_text, column))
    if not any(map(is_number, cells[:_MAX_INSPECTED_CELLS])):
        return any(map(is_text, cells[:_MAX_INSPECTED_CELLS]))
    if _starts_with_name_heading(cells):
        return True
    if (
        any(_are_similar_names(first_cell, name) for name in column)
        or is_zero_padded(first_cell)
        or is_unassigned_read_counter(first_cell)
    ):
        return False
    if _is_mostly_text(cells) or (has_row_names and _is_short_header(first_row, other_rows)):
        return True
    if not first_cell:
        has_row_numbers = all(map(str.isdigit, column)) and len(set(column)) == len(column) > 1
        return has_row_names or has_row_numbers
    if is_text(first_cell):
        location = format_location(first_row.line_number, None, 1)
        raise TableError(f"{location}: {quote_cell(first_cell)} followed by numbers {_HEADER_HINT}")
    if _is_outlier_row(cells, [row.cells for row in other_rows]):
        location = format_location(first_row.line_number)
        raise TableError(f"{location}: the numbers {', '.join(cells[:3])}, ... {_HEADER_HINT}")
    return False


def _parse_row(cells: Sequence[str]) -> NDArray[np.float64]:
    """Convert the inspected `cells` to numbers, with NaN for text and missing values."""
    inspected = cells[:_MAX_INSPECTED_CELLS]
    return np.array([parse_number(cell) if is_number(cell) else np.nan for cell in inspected])


@np.errstate(invalid="ignore", over="ignore")
def _is_outlier_row(cells: Sequence[str], other_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether numeric `cells` differ from `other_rows` as wavelengths or sample IDs do."""
    cells = cells[: min(get_row_width(cells), _MAX_INSPECTED_CELLS)]
    values = _parse_row(cells)
    parsed_rows = [_parse_row(row[: len(cells)]) for row in other_rows]
    other_values = np.array([row for row in parsed_rows if len(row) == len(values)])
    is_unique = 1 < len(values) == len(set(values))
    if not (len(other_values) and is_unique and np.isfinite(values).all()):
        return False
    if _is_axis_sequence(values) and not any(map(_is_axis_sequence, other_values)):
        return True
    if _are_nested_codes(cells) and not any(map(_are_nested_codes, other_rows)):
        return True
    observed = other_values[np.isfinite(other_values)]
    if len(observed) < 6:
        return len(observed) > 1 and bool(values.min() > 100 * np.abs(observed).max() > 0)
    is_out_of_range = values.min() - observed.max() > 2 * np.ptp(observed) > 0
    is_only_integer_row = (
        len(values) > 2 and all(map(str.isdigit, cells)) and np.mean(observed % 1 == 0) < 0.1
    )
    return bool(is_out_of_range or is_only_integer_row)


def _is_axis_sequence(values: NDArray[np.float64]) -> bool:
    """Return whether `values` resemble wavelengths, or pandas' default header 0, 1, 2."""
    steps = np.diff(values)
    if len(values) < 3 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    is_regular = np.ptp(steps) == 0 and (values.min() >= 100 or (values[0], steps[0]) == (0, 1))
    return bool(is_regular) or len(values) >= 10


def parse_gct_header(
    head_rows: list[Row], choices: Choices
) -> tuple[list[Row], Choices, tuple[int, int] | None]:
    """Apply GCT's second line, which counts the rows and columns of data and of annotations.

    Return `head_rows` without the first two lines, `choices` with the annotations, and the table's
    declared shape below its header. For another format, the shape is None.
    """
    if len(head_rows) < 3 or head_rows[0].cells[0].strip() not in ("#1.2", "#1.3"):
        return head_rows, choices, None
    _, size_row, header_row, *body_rows = head_rows
    sizes = " ".join(size_row.cells).split()
    if len(sizes) not in (2, 4) or not all(map(str.isdecimal, sizes)):
        location = format_location(size_row.line_number)
        raise TableError(f"{location}: expected GCT's 2 or 4 row and column counts.")
    row_count, column_count, *annotation_counts = map(int, sizes)
    annotation_column_count, annotation_row_count = annotation_counts or (1, 0)
    names = header_row.cells[1 : 1 + annotation_column_count]
    names += [row.cells[0] for row in body_rows[:annotation_row_count]]
    annotations = [*choices.annotations, *map(str.strip, names)]
    shape = (row_count + annotation_row_count, 1 + annotation_column_count + column_count)
    return head_rows[2:], replace(choices, header=True, annotations=annotations), shape


def check_gct_shape(declared: tuple[int, int] | None, actual: tuple[int, int]) -> None:
    if declared not in (None, actual):
        raise TableError(
            f"the GCT header declares {declared} rows and columns, including annotations, but the "
            f"table has {actual}. Check that the file is complete; if it was edited, correct the "
            "counts on its second line."
        )


def parse_geo_annotations(
    head_rows: list[Row], data_columns: list[int]
) -> list[tuple[str, list[str]]]:
    """Return the titles, sources and characteristics (`tissue: liver`) of the `!Sample_` lines.

    A characteristic that both channels have is named `tissue_ch1` and `tissue_ch2`. One that a
    sample has several times in a channel gives as many annotations.
    """
    annotations: dict[tuple[str, str, int], list[str]] = {}
    occurrences: Counter[tuple[str, str, int]] = Counter()
    for _, cells in head_rows:
        match = _GEO_FIELD.fullmatch(cells[0].strip())
        if not match or len(cells) <= max(data_columns, default=0):
            continue
        channel = match["channel"] or ""
        for sample_index, cell in enumerate(cells[j].strip() for j in data_columns):
            separator = _GEO_KEY_SEPARATOR.search(cell)
            if separator and separator.start() and match["field"] == "characteristics":
                key = cell[: separator.start()].strip()
                value = cell[separator.end() :].strip()
            else:
                key = match["field"] + channel
                value = cell
            if value:
                occurrences[key, channel, sample_index] += 1
                identifier = (key, channel, occurrences[key, channel, sample_index])
                annotations.setdefault(identifier, [""] * len(data_columns))[sample_index] = value
    channel_counts = Counter(key for key, _, occurrence in annotations if occurrence == 1)
    return [
        (key + channel if channel_counts[key] > 1 else key, values)
        for (key, channel, _), values in annotations.items()
    ]
