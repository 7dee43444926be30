"""Excel workbooks, whose sheets follow the same rules as delimited text."""

import datetime
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mbgpu._validation.names import format_names
from mbgpu.io.formats import limits, text_tables
from mbgpu.io.formats.base import Annotated, Choices, TableError
from mbgpu.io.formats.cells import Row, RowBatch, is_number
from mbgpu.io.formats.column_roles import normalize_heading
from mbgpu.io.formats.metadata import count_samples

# Cells by line number and column number. None is a cell without a stored value.
type Sheet = dict[int, dict[int, str | None]]

_CELLS_PER_BATCH = 100_000


class _Workbook(NamedTuple):
    """The visible sheets by title, the locations of their formulas, and the hidden sheets."""

    sheets: dict[str, Sheet]
    formula_locations: list[tuple[str, int, int]]  # Sheet title, line number and column number.
    hidden_titles: list[str]


def read_blocks(path: Path, choices: Choices) -> dict[str, Annotated]:
    """Read the sheets of `choices.sheets`, or else all visible sheets that contain data.

    The only sheet's block has the key "", and those of a long table the values of its block column.
    """
    sheets, hidden_titles = _read_sheets(path)
    titles = list(sheets)
    notes = []
    if matches := choices.match_names(choices.sheets, titles):
        selected = [titles[index] for index in sorted(matches)]
    else:
        selected = _drop_readme(
            [title for title in titles if _has_numbers(sheets[title])] or titles
        )
        notes += [f"sheet {title!r} is hidden and is left out" for title in hidden_titles]
        for title in (title for title in titles if title not in selected):
            reason = "is documentation" if _has_numbers(sheets[title]) else "has no numbers"
            notes.append(f"sheet {title!r} {reason} and is left out")
    blocks = {}
    for title in selected:
        try:
            sheet_blocks = text_tables.read_blocks(_build_row_batches(sheets[title]), ".", choices)
        except TableError as error:
            hint = " --sheets selects the sheets to read." if len(selected) > 1 else ""
            raise TableError(f"sheet {title!r}, {error}{hint}") from None
        for name, block in sheet_blocks.items():
            key = "-".join(filter(None, [title, name])) if len(selected) > 1 else name
            blocks[key] = block._replace(notes=(*notes, *block.notes))
            notes = []
    return blocks


def read_strings(path: Path, samples: Collection[str] | None, title: str | None) -> pd.DataFrame:
    """Read the sheet `title` as strings, or else the only sheet that can be the metadata."""
    sheets, _ = _read_sheets(path)
    if title is None:
        title = _find_metadata_sheet(sheets, samples)
    elif title not in sheets:
        raise TableError(
            f"the workbook has no visible, non-empty sheet {title!r}; it has "
            f"{format_names(list(sheets), 30)}."
        )
    try:
        return text_tables.read_strings(_build_row_batches(sheets[title]))
    except TableError as error:
        raise TableError(f"sheet {title!r}, {error}") from None


def _find_metadata_sheet(sheets: dict[str, Sheet], samples: Collection[str] | None) -> str:
    """Return the title of the sheet with several columns, or with by far the most `samples`."""
    titles = _drop_readme(list(sheets))
    titles = [title for title in titles if _has_several_columns(sheets[title])] or titles
    if samples and len(titles) > 1:
        counts = {title: count_samples(_get_cells(sheets[title]), samples) for title in titles}
        titles = [title for title in titles if 2 * counts[title] >= max(counts.values())]
    if len(titles) > 1:
        raise TableError(
            f"several sheets may hold the metadata: {format_names(titles, 30)}. Name one with "
            "--metadata-sheet."
        )
    return titles[0]


def _drop_readme(titles: list[str]) -> list[str]:
    return [
        title for title in titles if normalize_heading(title) not in ("read me", "readme")
    ] or titles


def _get_cells(sheet: Sheet) -> Iterator[str]:
    return (cell.strip() for row in sheet.values() for cell in row.values() if cell)


def _has_several_columns(sheet: Sheet) -> bool:
    return any(sum(map(bool, row.values())) > 1 for row in sheet.values())


def _has_numbers(sheet: Sheet) -> bool:
    return any(map(is_number, _get_cells(sheet)))


def _check_empty_cell_count(count: int) -> None:
    hint = "Delete the columns beyond the table, with their formats."
    limits.check_count(count, limits.MAX_EMPTY_CELLS, "empty cells in its used range", hint)


def _build_row_batches(sheet: Sheet) -> Iterator[RowBatch]:
    """Yield the non-empty rows, padded to equal length."""
    rows = {line_number: row for line_number, row in sheet.items() if any(row.values())}
    columns = range(1, 1 + max(j for row in rows.values() for j in row if row[j]))
    _check_empty_cell_count(len(rows) * len(columns) - sum(map(len, rows.values())))
    padded_rows = (
        Row(line_number, [row.get(j) or "" for j in columns]) for line_number, row in rows.items()
    )
    while batch_rows := list(islice(padded_rows, 1 + _CELLS_PER_BATCH // len(columns))):
        yield RowBatch.from_rows(batch_rows)


def _read_sheets(path: Path) -> tuple[dict[str, Sheet], list[str]]:
    """Return the visible, non-empty sheets, and the titles of the hidden ones."""
    sheets, formula_locations, hidden_titles = _load_workbook(path, data_only=False)
    if formula_locations:
        sheets = _load_workbook(path, data_only=True).sheets
    for title, line_number, column in formula_locations:
        if sheets[title].get(line_number, {}).get(column) is None:
            raise TableError(
                f"sheet {title!r}, line {line_number}, column {column}: the formula has no stored "
                "result. Open the workbook in a spreadsheet program and save it again."
            )
    sheets = {
        title: sheet
        for title, sheet in sheets.items()
        if any(any(row.values()) for row in sheet.values())
    }
    if not sheets:
        raise TableError("all visible sheets are empty. Save the workbook again, with its data.")
    return sheets, hidden_titles


def _load_workbook(path: Path, *, data_only: bool) -> _Workbook:
    """Read every visible cell as text. With `data_only`, a formula gives its stored result."""
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    sheets: dict[str, Sheet] = {}
    formula_locations = []
    empty_cell_count = 0
    with path.open("rb") as file, warnings.catch_warnings():
        limits.check_archive(zipfile.ZipFile(file), limits.MAX_UNCHECKED_TEXT_BYTES)
        # These concern styles and extensions that would be lost on saving.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)) as workbook:
            worksheets = workbook.worksheets
            hidden_titles = [sheet.title for sheet in worksheets if sheet.sheet_state != "visible"]
            for worksheet in (sheet for sheet in worksheets if sheet.title not in hidden_titles):
                worksheet.reset_dimensions()  # Some programs record too small a range.
                rows: Sheet = {}
                sheets[worksheet.title] = rows
                for line_number, row in enumerate(worksheet.iter_rows(), 1):
                    cells = [cell for cell in row if cell is not EMPTY_CELL]
                    empty_cell_count += len(row) - len(cells)
                    _check_empty_cell_count(empty_cell_count)
                    limits.check_count(line_number, limits.MAX_EMPTY_ROWS, "rows")
                    if cells:
                        rows[line_number] = {cell.column: _format_cell(cell) for cell in cells}
                    formula_locations += [
                        (worksheet.title, line_number, cell.column)
                        for cell in cells
                        if cell.data_type == "f"
                    ]
    return _Workbook(sheets, formula_locations, hidden_titles)


def _format_cell(cell: Any) -> str | None:
    """Return the text of an openpyxl cell, or None if it has no stored value."""
    value = cell.value
    if value is None:
        return "" if cell.data_type == "str" else None  # A formula's result may be "".
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) is int and set(cell.number_format) == {"0"}:  # Displayed as 001.
        return str(value).zfill(len(cell.number_format))
    return str(value)
