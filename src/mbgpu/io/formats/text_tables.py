"""Converting rows of text cells, from a delimited file or a sheet, to blocks or to metadata."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from mbgpu.io.formats import dataframes, limits
from mbgpu.io.formats.base import Annotated, Choices, TableError
from mbgpu.io.formats.cells import (
    NumberParser,
    Row,
    RowBatch,
    format_location,
    get_row_width,
    quote_cell,
    search_cells,
)
from mbgpu.io.formats.column_roles import (
    ColumnRoles,
    assign_column_roles,
    find_annotation_rows,
    is_unassigned_read_counter,
)
from mbgpu.io.formats.layout import (
    Layout,
    check_gct_shape,
    detect_layout,
    is_comment,
    is_name_column,
    parse_gct_header,
    parse_geo_annotations,
)
from mbgpu.io.formats.metadata import build_annotations
from mbgpu.io.formats.non_data import filter_non_data

_MAX_HEAD_ROWS = 200  # The number of rows, excluding comments, from which the layout is detected.


def read_blocks(
    batches: Iterator[RowBatch], default_separator: str, choices: Choices
) -> dict[str, Annotated]:
    """Read a wide table as the block "", or the blocks of a long table.

    `default_separator` is the decimal separator to assume for a number such as `1,234`.
    """
    head_rows, batches = _peek_rows(batches)
    head_rows, choices, declared_shape = parse_gct_header(head_rows, choices)
    if choices.long:
        layout = detect_layout(head_rows, is_numeric=False)
        if long_choices := dataframes.resolve_long_columns(layout.header or [], choices):
            return _read_long_table(batches, layout, default_separator, long_choices)
    layout = detect_layout(head_rows, is_numeric=True, has_header=choices.header)
    get_cells = partial(_get_head_cells, head_rows, layout)
    with dataframes.suggest_long_option(layout.header or [], get_cells, choices):
        block, row_count = _read_wide_table(head_rows, batches, layout, default_separator, choices)
    check_gct_shape(declared_shape, (row_count, layout.column_count))
    return {"": block}


def read_strings(batches: Iterator[RowBatch]) -> pd.DataFrame:
    """Read a table with a header as strings, indexed by line number."""
    head_rows, batches = _peek_rows(batches)
    layout = detect_layout(head_rows, is_numeric=False)
    limits.check_count(layout.column_count, limits.MAX_METADATA_COLUMNS, "columns of metadata")
    line_numbers = array("q")
    columns: list[list[str]] = [[] for _ in range(layout.column_count)]
    for batch in _select_data_rows(batches, layout):
        line_numbers.frombytes(batch.line_numbers.tobytes())
        for index, cells in enumerate(columns):
            cells += batch.get_column_strings(index)
    columns_by_heading: dict[str, list[str]] = {}
    for index, cells in enumerate(columns):
        label = layout.get_column_label(index)
        heading = "" if isinstance(label, int) else label
        if index and not heading and not any(cells):
            continue
        if index and (not heading or heading in columns_by_heading):
            location = format_location(line_numbers[0], columns[0][0], label)
            raise TableError(f"{location} has no unique name. Give it one in the header.")
        columns_by_heading[heading] = cells
    return pd.DataFrame(columns_by_heading, np.array(line_numbers), dtype=object)


def _peek_rows(batches: Iterator[RowBatch]) -> tuple[list[Row], Iterator[RowBatch]]:
    """Return enough leading rows to detect the layout, and an iterator over all batches."""
    head_rows = []
    consumed_batches = []
    remaining_rows = _MAX_HEAD_ROWS
    comment_length = 0
    for batch in batches:
        consumed_batches.append(batch)
        for row in map(batch.get_row, range(len(batch.line_numbers))):
            head_rows.append(row)
            limits.check_count(len(head_rows), limits.MAX_COMMENT_LINES, "comments")
            if get_row_width(row.cells) and not is_comment(row.cells):
                remaining_rows -= 1 + min(len(row.cells) // 100, 40)  # Fewer wide rows suffice.
            else:
                comment_length += len(",".join(row.cells))
                limits.check_count(
                    comment_length, limits.MAX_LINE_LENGTH, "characters of comments above its table"
                )
            if remaining_rows <= 0:
                return head_rows, chain(consumed_batches, batches)
    return head_rows, iter(consumed_batches)


def _get_head_cells(head_rows: list[Row], layout: Layout, column_index: int) -> list[str]:
    """Return the stripped cells of one column in the data rows among `head_rows`."""
    cell_index = layout.column_offset + column_index
    return [
        row.cells[cell_index].strip()
        for row in head_rows
        if row.line_number >= layout.first_data_line and cell_index < len(row.cells)
    ]


def _select_data_rows(batches: Iterable[RowBatch], layout: Layout) -> Iterator[RowBatch]:
    """Yield the data rows, restricted to the table's columns."""
    start = layout.column_offset
    stop = start + layout.column_count
    comment_count = 0
    for batch in batches:
        limits.check_count(batch.line_numbers[-1], limits.MAX_TEXT_LINES, "lines")
        batch = batch.select_rows(batch.line_numbers >= layout.first_data_line)
        # Vectorized checks accept the regular rows. The remaining ones are checked one by one.
        is_data = (batch.lengths >= stop) & ~search_cells(batch.get_column(start), "^([#!]|$)")
        is_data &= batch.are_columns_empty(0, start)
        is_data &= batch.are_columns_empty(stop, len(batch.cells))
        for index in np.flatnonzero(~is_data).tolist():
            is_data[index] = _is_data_row(batch.get_row(index), layout)
            comment_count += not is_data[index]
            limits.check_count(comment_count, limits.MAX_COMMENT_LINES, "comments")
        if is_data.any():
            batch = batch.select_rows(is_data)
            lengths = np.full_like(batch.lengths, layout.column_count)
            yield batch._replace(starts=batch.starts + start, lengths=lengths)


def _is_data_row(row: Row, layout: Layout) -> bool:
    """Return False for a blank row or a comment, and raise if `row` does not fit `layout`."""
    cells = row.cells
    start = layout.column_offset
    stop = start + layout.column_count
    if not get_row_width(cells) or is_comment(cells):
        return False
    row_name = cells[start].strip() if len(cells) > start else ""
    if len(cells) < stop:
        column_label = layout.get_column_label(max(len(cells) - start, 0))
        raise TableError(
            f"{format_location(row.line_number, row_name, column_label)}: the row ends after "
            f"{len(cells)} of {stop} cells. Write NA for missing values, or remove the line if it "
            "is not data."
        )
    for index in (*range(start), *range(stop, len(cells))):
        if cells[index].strip():
            location = format_location(row.line_number, row_name, index + 1)
            raise TableError(
                f"{location}: {quote_cell(cells[index])} lies outside the table's "
                f"{layout.column_count} columns. Give its column a name in the header, or remove "
                "the extra cell; put quotes around a cell that contains the delimiter."
            )
    return True


def _parse_columns(
    batch: RowBatch,
    column_indices: NDArray[np.int64],
    layout: Layout,
    name_column: int,
    parser: NumberParser,
) -> NDArray[np.float64]:
    """Return the numbers in the columns `column_indices`, flattened in row-major order."""

    def locate_cell(flat_index: int) -> str:
        i, j = divmod(flat_index, len(column_indices))
        row_name = batch.get_column(name_column)[i].as_py()
        column_label = layout.get_column_label(int(column_indices[j]))
        return format_location(batch.line_numbers[i], row_name, column_label)

    cell_mask = np.zeros(len(batch.cells), bool)
    cell_mask[(batch.starts[:, None] + column_indices).ravel()] = True
    return parser.parse_cells(batch.cells.filter(cell_mask), locate_cell)


def _read_long_table(
    batches: Iterator[RowBatch], layout: Layout, default_separator: str, choices: Choices
) -> dict[str, Annotated]:
    header = layout.header or []
    limits.check_count(layout.column_count, limits.MAX_METADATA_COLUMNS, "columns in a long table")
    sample_index, _, value_index, *_ = map(header.index, choices.long)
    parser = NumberParser(default_separator)
    chunks: dict[int, list[pa.Array]] = {j: [] for j, heading in enumerate(header) if heading}
    line_numbers = array("q")
    for batch in _select_data_rows(batches, layout):
        line_numbers.frombytes(batch.line_numbers.tobytes())
        values = _parse_columns(batch, np.array([value_index]), layout, sample_index, parser)
        for j, column_chunks in chunks.items():
            column_chunks.append(pa.array(values) if j == value_index else batch.get_column(j))
    if not line_numbers:
        raise TableError("the table has no row of data.")
    columns = [pa.chunked_array(column_chunks) for column_chunks in chunks.values()]
    table = pa.table(columns, [header[j] for j in chunks]).to_pandas()
    table = table.set_axis(np.array(line_numbers))
    parser.check_unambiguous(table[[choices.long[2]]].to_numpy())

    def convert_annotations(strings: pd.DataFrame) -> pd.DataFrame:
        columns = [(name, list(cells)) for name, cells in strings.items() if cells.ne("").any()]
        annotations = build_annotations(columns, strings.index, default_separator)
        return pd.DataFrame(annotations, strings.index)

    return dataframes.pivot_blocks(table, choices, "line", convert_annotations)


def _read_wide_table(
    head_rows: list[Row],
    batches: Iterator[RowBatch],
    layout: Layout,
    default_separator: str,
    choices: Choices,
) -> tuple[Annotated, int]:
    """Return a table of numbers with its names and annotations, and the file's row count."""
    get_cells = partial(_get_head_cells, head_rows, layout)
    roles = assign_column_roles(layout.header, layout.column_count, choices, get_cells)
    if layout.has_short_header and roles.name_column == 0:
        roles = roles._replace(has_row_names=choices.sample_names)
    parser = NumberParser(default_separator)
    data_columns = np.array(roles.data_columns, np.int64)
    name_cells: list[str] = []
    annotation_columns: dict[int, list[str]] = {j: [] for j in roles.annotation_columns}
    annotation_rows = parse_geo_annotations(head_rows, roles.data_columns)
    line_numbers = array("q")
    value_buffer = bytearray()
    row_count = 0
    for batch_index, batch in enumerate(_select_data_rows(batches, layout)):
        names = batch.get_column_strings(roles.name_column)
        row_count += len(names)
        if indices := find_annotation_rows(names, choices, is_first_batch=batch_index == 0):
            for index in indices:
                cells = batch.get_row(index).cells
                data_cells = [cells[j].strip() for j in roles.data_columns]
                annotation_rows.append((names[index], data_cells))
            batch = batch.select_rows(~np.isin(np.arange(len(names)), indices))
            names = batch.get_column_strings(roles.name_column)
        line_numbers.frombytes(batch.line_numbers.tobytes())
        name_cells += names
        for j, cells in annotation_columns.items():
            cells += batch.get_column_strings(j)
        value_buffer += _parse_columns(batch, data_columns, layout, roles.name_column, parser).data
    if not line_numbers:
        raise TableError("the table has no row of data.")
    values = np.frombuffer(value_buffer).reshape(len(line_numbers), len(data_columns))
    has_star_layout = layout.header is None and layout.column_count == 4
    if has_star_layout and is_unassigned_read_counter(name_cells[0]):
        raise TableError(
            "the file is STAR's table of one sample, whose columns are strands. Merge the samples "
            "into one table with a column for each."
        )

    table = _build_frame(layout, roles, line_numbers, name_cells, values, parser)
    named_columns = [
        (str(layout.get_column_label(j)), cells)
        for j, cells in annotation_columns.items()
        if any(cells)
    ]
    row_annotations = build_annotations(named_columns, table.index, default_separator)
    column_names = pd.Index(roles.data_names or data_columns)
    column_annotations = build_annotations(annotation_rows, column_names, default_separator)
    if column_annotations is not None:
        column_annotations = column_annotations[column_annotations.index != ""]
    block = Annotated(table, row_annotations, column_annotations)

    def locate_row(index: int) -> str:
        return format_location(line_numbers[index], name_cells[index])

    return filter_non_data(block, roles, choices, locate_row), row_count


def _build_frame(
    layout: Layout,
    roles: ColumnRoles,
    line_numbers: Sequence[int],
    name_cells: list[str],
    values: NDArray[np.float64],
    parser: NumberParser,
) -> pd.DataFrame:
    """Join `name_cells`, as the index or as data, to the `values` of the other columns."""

    def locate_cell(row_index: int, column_index: int = roles.name_column) -> str:
        return format_location(line_numbers[row_index], None, layout.get_column_label(column_index))

    column_names = roles.data_names
    if column_names and "" in column_names:
        for j in (j for j, name in enumerate(column_names) if not name):
            if (observed_rows := np.flatnonzero(~np.isnan(values[:, j]))).size:
                location = locate_cell(int(observed_rows[0]), roles.data_columns[j])
                raise TableError(f"{location} has a value but no name. Name it in the header.")
        values = values[:, list(map(bool, column_names))]
        column_names = list(filter(None, column_names))
    has_row_names = roles.has_row_names
    if has_row_names is None:
        has_row_names = is_name_column(layout, name_cells, values, locate_cell)
    if has_row_names and "" in name_cells:
        if not roles.rows_are_features:
            location = locate_cell(name_cells.index(""))
            raise TableError(f"{location}: the row has no name. Give it one, or remove the row.")
        name_cells = [name or "NA" for name in name_cells]  # cBioPortal has genes with no symbol.
    if not has_row_names:
        values = np.column_stack([parser.parse_cells(pa.array(name_cells), locate_cell), values])
        column_names = None if column_names is None else [roles.name_heading, *column_names]
    parser.check_unambiguous(values)
    index = pd.Index(np.fromiter(name_cells, object, len(name_cells))) if has_row_names else None
    return pd.DataFrame(values, index, column_names or None, copy=False)
