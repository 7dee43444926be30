"""Rows of text cells, their conversion to numbers, and their locations in messages."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mbgpu.io.formats.base import TableError

type Locator = Callable[[int], str]  # Formats the file location of a cell or row, given its index.

MISSING_VALUES = frozenset(
    ["", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null"]
)

_SIGN = "[-+\u2212]?"
_SPACES = "[ '\u00a0\u2009\u202f\u2019]"  # Thousands separators that are never decimal separators.
# The integer part of a number, by thousands separator. Indian digit groups have two digits.
_INTEGER_PARTS = {
    ",": _SIGN + r"[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}",
    ".": _SIGN + r"[1-9]\d{0,2}(?:\.\d{3})+",
    _SPACES: _SIGN + rf"[1-9]\d{{0,2}}(?:{_SPACES}\d{{3}})+",
}
_FRACTIONAL_PARTS = {",": r"\.\d+", ".": r",\d+", _SPACES: r"[.,]\d+"}
_GROUPED_INTEGER = re.compile("|".join(_INTEGER_PARTS.values()), re.A)
_NUMBER = re.compile(
    rf"{_SIGN}(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e{_SIGN}\d+)?|inf|infinity)|"
    + "|".join(part + _FRACTIONAL_PARTS[separator] for separator, part in _INTEGER_PARTS.items()),
    re.I | re.A,
)
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_ZERO_PADDED_INTEGER = re.compile(r"0\d+")


class Row(NamedTuple):
    """The cells of one line of a text file or one row of a sheet. Line numbers start at 1."""

    line_number: int
    cells: list[str]


class RowBatch(NamedTuple):
    """Rows that share one array. Row i is the `lengths[i]` cells from `cells[starts[i]]` on."""

    line_numbers: NDArray[np.int64]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    cells: pa.StringArray

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> "RowBatch":
        line_numbers = np.array([row.line_number for row in rows])
        lengths = np.array([len(row.cells) for row in rows])
        cells = pa.array([cell for row in rows for cell in row.cells], pa.string())
        return cls(line_numbers, lengths.cumsum() - lengths, lengths, cells)

    def get_row(self, row_index: int) -> Row:
        cells = self.cells.slice(self.starts[row_index], self.lengths[row_index])
        return Row(int(self.line_numbers[row_index]), cells.to_numpy(zero_copy_only=False).tolist())

    def select_rows(self, mask: NDArray[np.bool_]) -> "RowBatch":
        return RowBatch(self.line_numbers[mask], self.starts[mask], self.lengths[mask], self.cells)

    def get_column(self, column_index: int) -> pa.StringArray:
        """Return each row's stripped cell at `column_index`, or its last cell if it is shorter."""
        cell_indices = self.starts + np.minimum(column_index, self.lengths - 1)
        return pc.utf8_trim_whitespace(self.cells.take(cell_indices))

    def get_column_strings(self, column_index: int) -> list[str]:
        return self.get_column(column_index).to_numpy(zero_copy_only=False).tolist()

    def are_columns_empty(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return a mask of the rows that have no character in the columns `start:stop`."""
        offsets = np.frombuffer(self.cells.buffers()[1], np.int32)[self.cells.offset :]
        start_offsets = offsets[self.starts + np.minimum(start, self.lengths)]
        stop_offsets = offsets[self.starts + np.minimum(stop, self.lengths)]
        return start_offsets == stop_offsets


def search_cells(cells: pa.StringArray, regex: str) -> NDArray[np.bool_]:
    """Return a mask of the `cells` that contain a match of `regex`."""
    return pc.match_substring_regex(cells, regex).to_numpy(zero_copy_only=False)


def search_names(names: Sequence[str], regex: str) -> dict[int, str]:
    """Return the `names` that contain a match of `regex`, by index."""
    indices = np.flatnonzero(search_cells(pa.array(names, pa.string()), regex))
    return {index: names[index] for index in indices.tolist()}


def is_number(cell: str) -> bool:
    """Return whether the stripped `cell` is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def is_grouped_integer(cell: str) -> bool:
    """Return whether `cell` has the form `1,234,567` or `1 234`, which may also be a name."""
    return _GROUPED_INTEGER.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a missing value."""
    return cell not in MISSING_VALUES and not is_number(cell)


def is_zero_padded(cell: str) -> bool:
    """Return whether `cell` is a code such as 001, which would lose its zeros as a number."""
    return _ZERO_PADDED_INTEGER.fullmatch(cell) is not None


def parse_number(cell: str) -> float:
    """Convert a cell that satisfies `is_number`. Its last point or comma starts the decimals."""
    digits = re.sub(rf"{_SPACES}|[.,](?=.*[.,])", "", cell)
    return float(digits.replace(",", ".").replace("\u2212", "-"))


def get_row_width(cells: Sequence[str]) -> int:
    """Return the number of `cells`, excluding trailing blank ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def quote_cell(cell: str) -> str:
    """Quote `cell` for a message, truncated to 60 characters."""
    return repr(cell if len(cell) <= 60 else cell[:57] + "...")


def format_location(
    line_number: int, row_name: str | None = None, column: str | int | None = None
) -> str:
    """Format a location for a message. `column` is a heading, or a number if there is none."""
    location = f"line {line_number}" + (f" (row {quote_cell(row_name)})" if row_name else "")
    if column is None:
        return location
    return f"{location}, column {quote_cell(column) if isinstance(column, str) else column}"


class NumberParser:
    """Convert the cells of one table, all of which must use the same decimal separator.

    The separator in `1,234` or `1.234` is ambiguous. It is decimal if a number such as `0,5` proves
    it, or if it is the `default_separator` for the file's delimiter and the values do not resemble
    counts. It separates thousands if a number with both separators, such as `1,626.28`, proves it.
    """

    def __init__(self, default_separator: str) -> None:
        self.decimal_separator = ""  # Empty until a cell contains one.
        self._default_separator = default_separator
        self._is_separator_confirmed = False  # Whether a number has proved that it is decimal.
        self._separator_example = ""  # The first cell with `decimal_separator`, for messages.
        self._thousands_separators: list[str] = []  # Keys of `_INTEGER_PARTS`.
        self._needs_normalization = False  # Whether a direct cast to float64 has failed.

    def parse_cells(self, cells: pa.StringArray, locate: Locator) -> NDArray[np.float64]:
        """Convert `cells`, and raise at the first that is neither missing nor a finite number."""
        cell_bytes = cells.buffers()[2].to_pybytes()
        if not self._needs_normalization:
            try:
                numbers = pc.cast(cells, pa.float64())
            except pa.ArrowInvalid:
                self._needs_normalization = True
        if self._needs_normalization:
            stripped = pc.utf8_trim_whitespace(cells)
            cells, numbers = self._normalize_and_cast(stripped, cell_bytes, locate)
        for separator in sorted(".,", key=lambda separator: cell_bytes.find(separator.encode())):
            is_confirmed = separator == self.decimal_separator and self._is_separator_confirmed
            if separator.encode() in cell_bytes and not is_confirmed:
                self._detect_decimal_separator(separator, cells, locate)
        values = numbers.to_numpy(zero_copy_only=False)
        if np.isinf(values).any():
            cell = _describe_first_cell(cells, np.isinf(values), locate)
            raise TableError(f"{cell} is infinite. Write a finite number or NA.")
        return values

    def check_unambiguous(self, values: NDArray[np.float64]) -> None:
        """Raise if the decimal separator is still ambiguous, given all the table's `values`."""
        if not self.decimal_separator or self._is_separator_confirmed:
            return
        if self.decimal_separator != self._default_separator or _are_grouped_counts(values):
            raise TableError(
                f"{self._separator_example} is ambiguous, because {self.decimal_separator!r} may "
                "separate decimals or thousands. Save the table with commas between cells, decimal "
                "points and no thousands separators, and with the same number of decimals "
                "throughout if it has any."
            )

    def _normalize_and_cast(
        self, cells: pa.StringArray, cell_bytes: bytes, locate: Locator
    ) -> tuple[pa.StringArray, pa.Array]:
        """Return `cells` without their thousands separators, and their values."""
        if not self._thousands_separators:
            numbers = _cast_cells(cells, cell_bytes)
            if numbers is not None:
                return cells, numbers
        self._detect_thousands_separators(cells, locate)
        for separator in self._thousands_separators:
            regex = f"^{_INTEGER_PARTS[separator]}(?:{_FRACTIONAL_PARTS[separator]})?$"
            ungrouped = pc.replace_substring_regex(cells, separator.replace(".", r"\."), "")
            cells = pc.if_else(search_cells(cells, regex), ungrouped, cells)
        if (numbers := _cast_cells(cells, cell_bytes)) is not None:
            return cells, numbers
        strings = cells.to_pylist()
        is_invalid = np.array([is_text(cell) for cell in strings])
        invalid_cell = _describe_first_cell(cells, is_invalid, locate)
        if is_grouped_integer(strings[is_invalid.argmax()]):
            raise TableError(
                f"{invalid_cell} seems to have thousands separators, or is a decimal number that a "
                "spreadsheet misread. Check it, and save the table without thousands separators."
            )
        raise TableError(
            f"{invalid_cell} is not a number. Write a plain number, without units or thousands "
            "separators, or NA for a missing one. If that row or column is not data, name it with "
            "--annotations, or move it to a --metadata file."
        )

    def _detect_thousands_separators(self, cells: pa.StringArray, locate: Locator) -> None:
        """Record the thousands separators in `cells`, and the decimal separator that they imply."""
        separators = self._thousands_separators
        if _SPACES not in separators and search_cells(cells, f"^{_INTEGER_PARTS[_SPACES]}").any():
            separators.append(_SPACES)
        for separator, decimal_separator in (",.", ".,"):
            regex = f"^{_INTEGER_PARTS[separator]}{_FRACTIONAL_PARTS[separator]}$"
            has_both = search_cells(cells, regex)
            if separator not in separators and has_both.any():
                example = _describe_first_cell(cells, has_both, locate)
                self._set_decimal_separator(decimal_separator, example)
                self._is_separator_confirmed = True
                separators.append(separator)

    def _detect_decimal_separator(
        self, separator: str, cells: pa.StringArray, locate: Locator
    ) -> None:
        """Record `separator` if it occurs in `cells`, and whether they prove it to be decimal."""
        has_separator = pc.match_substring(cells, separator).to_numpy(zero_copy_only=False)
        if not has_separator.any():
            return
        self._set_decimal_separator(separator, _describe_first_cell(cells, has_separator, locate))
        is_missing = pc.is_in(cells, pa.array(MISSING_VALUES)).to_numpy(zero_copy_only=False)
        self._is_separator_confirmed = (
            separator == self._default_separator and bool((has_separator | is_missing).all())
        ) or not search_cells(cells, _AMBIGUOUS_NUMBER)[has_separator].all()

    def _set_decimal_separator(self, separator: str, example: str) -> None:
        """Record `separator`, or raise if the table has already used the other one."""
        if not self.decimal_separator:
            self.decimal_separator = separator
            self._separator_example = example
        if separator != self.decimal_separator:
            raise TableError(
                f"{example} has a different decimal separator than {self._separator_example}. Use "
                "one decimal separator throughout, and no thousands separators."
            )


def _cast_cells(cells: pa.StringArray, cell_bytes: bytes) -> pa.Array | None:
    """Return `cells` as float64, or None if one is not a number. `cell_bytes` is their buffer."""
    normalized = pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUES)), None, cells)
    for character, replacement in ((",", "."), ("\u2212", "-")):
        if character.encode() in cell_bytes:
            normalized = pc.replace_substring(normalized, character, replacement)
    try:
        return pc.cast(normalized, pa.float64())
    except pa.ArrowInvalid:
        return None


def _are_grouped_counts(values: NDArray[np.float64]) -> bool:
    """Return whether a column mixes 37 with 1.120, as counts with thousands separators do.

    A program that writes the decimal 37.000 as 37 also writes 1.12, which is unambiguous.
    """
    is_fractional = values % 1 > 0
    integer_counts = ((values % 1 == 0) & (values != 0)).sum(0)
    fraction_counts = is_fractional.sum(0)
    is_mixed = np.minimum(integer_counts, fraction_counts) >= 2
    is_mixed &= integer_counts > 0.05 * fraction_counts
    has_fixed_decimals = (
        fraction_counts.sum() >= 20 or (np.round(values[is_fractional] * 1000) % 10 == 0).any()
    )
    return bool(np.any(is_mixed) and has_fixed_decimals and not (np.abs(values) >= 1000).any())


def _describe_first_cell(cells: pa.StringArray, mask: NDArray[np.bool_], locate: Locator) -> str:
    """Return the location and the quoted text of the first of `cells` for which `mask` is true."""
    index = int(mask.argmax())
    return f"{locate(index)}: {quote_cell(cells[index].as_py())}"
