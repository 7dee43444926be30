"""Decoding plain or gzipped text files, and splitting them into cells with Arrow's CSV parser."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mbgpu.io.formats import limits
from mbgpu.io.formats.base import TableError
from mbgpu.io.formats.cells import RowBatch, format_location, is_grouped_integer, is_number

_CHUNK_LENGTH = 1 << 20  # In characters, so that the arrays of one chunk fit in the CPU cache.
_DELIMITERS = "\t;,|"  # Ties go to the earlier one, which is rarer within cells.
# The start of a line that is neither a comment nor empty.
_TABLE_LINE = re.compile(r'^(?!# |##|!)(?=[\t;,| "]*+[^\n]).{1,20000}', re.M)
# A sentinel cell that ends a row; no text contains NUL. Before version 26, Arrow misses a line
# break that follows a NUL within one 8-byte word, hence the padding.
_ROW_TERMINATOR = "\0".ljust(8, "\x7f")


class _DelimiterScore(NamedTuple):
    """The evidence for a candidate delimiter, in order of precedence."""

    splits_lines: bool  # Whether it occurs in at least half of the lines.
    is_consistent: bool  # Whether it gives nearly all lines the same number of cells.
    numeric_length: int  # The number of characters in numeric cells.
    consistent_line_count: int  # The number of lines with the most common number of cells.


def read_text_chunks(path: Path) -> Iterator[str]:
    """Yield the decoded text with line feeds as line endings.

    UTF-8 and UTF-16 are distinguished as in JSON.
    """
    codec = {".gz": "gzip"}.get(path.suffix.lower())
    with pa.OSFile(str(path)) as file, pa.input_stream(file, compression=codec) as stream:
        buffer = io.BufferedReader(stream)
        reader = io.TextIOWrapper(buffer, json.detect_encoding(buffer.peek(4)[:4]))
        total_length = 0
        while chunk := reader.read(_CHUNK_LENGTH):
            total_length += len(chunk)
            limits.check_compression_ratio(
                total_length, file.tell(), limits.MAX_UNCHECKED_TEXT_BYTES
            )
            if "\0" in chunk:
                raise TableError("the file is not UTF-8 text. Save it as 'CSV UTF-8'.")
            yield chunk


def read_line_chunks(path: Path) -> Iterator[str]:
    """Yield the decoded text in chunks that end with a line feed."""
    pending: list[str] = []  # The fragments of an incomplete line.
    for chunk in read_text_chunks(path):
        if end := chunk.rfind("\n") + 1:
            yield "".join([*pending, chunk[:end]])
            pending = []
        pending.append(chunk[end:])
        limits.check_count(sum(map(len, pending)), limits.MAX_LINE_LENGTH, "characters in one line")
    if last_line := "".join(pending):
        yield last_line + "\n"


def read_row_batches(
    path: Path, *, allow_space_delimiter: bool = True
) -> tuple[Iterator[RowBatch], str]:
    """Return the non-empty rows, and the default decimal separator for the file's delimiter."""
    chunks = read_line_chunks(path)
    first_chunks = []
    lines: list[str] = []
    for chunk in islice(chunks, 20):
        first_chunks.append(chunk)
        lines += (match[0] for match in islice(_TABLE_LINE.finditer(chunk), 200))
        if len(lines) > 2:
            break
    if first_chunks and (excel_directive := re.match(r"(?i)sep=(.)(?=\1*\n)", first_chunks[0])):
        delimiter = excel_directive[1]
        first_chunks[0] = first_chunks[0][excel_directive.end() :]
    else:
        delimiter = _detect_delimiter(lines[-20:], allow_space_delimiter)
    batches = _prefetch_batches(split_rows(chain(first_chunks, chunks), delimiter))
    return batches, "," if delimiter == ";" else "."


def _prefetch_batches(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """Compute the next batch in a thread while the caller converts the current one."""
    executor = ThreadPoolExecutor(1)
    try:
        future = executor.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, batches, None)
            yield batch
    finally:
        # The garbage collector may close this generator in any thread, where a join can deadlock.
        executor.shutdown(wait=False)


def _detect_delimiter(lines: list[str], allow_space: bool) -> str:
    """Return the delimiter with the highest score. The other candidates may occur within names."""
    lines = [re.sub(r'"[^"]*"', "x", line) for line in lines]
    delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(lines, candidate))
    if _score_delimiter(lines, delimiter).splits_lines:
        return delimiter
    return " " if allow_space and _score_delimiter(lines, " ").splits_lines else ","


def _score_delimiter(lines: list[str], delimiter: str) -> _DelimiterScore:
    rows = [line.strip(" ").split(delimiter) for line in lines]
    lengths = [len(cells) for cells in rows] or [1]
    splits_lines = 2 * sum(length > 1 for length in lengths) >= len(lengths)
    consistent_line_count = lengths.count(mode(lengths))
    # Count characters, not cells: splitting 1,626,000.5 at its commas gives more numeric cells.
    stripped_cells = (cell.strip() for cells in rows for cell in cells[:300])
    allows_groups = delimiter != "|"  # TCGA's names have the form A1BG|1.
    numeric_length = sum(
        len(cell)
        for cell in stripped_cells
        if is_number(cell) or (allows_groups and is_grouped_integer(cell))
    )
    is_consistent = delimiter == "\t" or (
        mode(lengths) > 1 and consistent_line_count >= 0.8 * len(lengths)
    )
    return _DelimiterScore(splits_lines, is_consistent, numeric_length, consistent_line_count)


def split_rows(chunks: Iterable[str], delimiter: str) -> Iterator[RowBatch]:
    """Yield the non-empty rows of `chunks`, each of which must end with a line feed."""
    line_number = 1
    remainder = ""
    empty_row_count = 0
    for chunk in chunks:
        text = remainder + chunk
        if len(text) > limits.MAX_TEXT_COLUMNS:
            delimiter_count = max(line.count(delimiter) for line in text.split("\n"))
            limits.check_count(delimiter_count, limits.MAX_TEXT_COLUMNS, "columns")
        batch, line_count, remainder = _split_chunk(text, delimiter, line_number)
        line_number += line_count
        has_content = ~batch.are_columns_empty(0, len(batch.cells))
        empty_row_count += int(np.sum(~has_content))
        limits.check_count(empty_row_count, limits.MAX_EMPTY_ROWS, "empty rows")
        if has_content.any():
            yield batch.select_rows(has_content)
    if remainder:
        raise _build_unclosed_quote_error(line_number)


def _split_chunk(text: str, delimiter: str, first_line_number: int) -> tuple[RowBatch, int, str]:
    """Return the complete rows, their line count, and the text of a row that ends within quotes.

    Arrow's setup cost per column is high, so it parses the cells as one column, one per line.
    """
    has_quotes = '"' in text
    content = text.encode().replace(b"\n", f"\n{_ROW_TERMINATOR}\n".encode())
    content = content.translate(bytes.maketrans(delimiter.encode(), b"\n"))
    if has_quotes and b' "' in content:
        content = re.sub(rb'\n +"', b'\n"', content)
    cells = csv.read_csv(
        pa.py_buffer(content),
        csv.ReadOptions(column_names=["cell"], use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=delimiter, ignore_empty_lines=delimiter == " ", newlines_in_values=True
        ),
        csv.ConvertOptions(column_types={"cell": pa.string()}, check_utf8=False),
    )["cell"]
    cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    ends = pc.indices_nonzero(pc.equal(cells, _ROW_TERMINATOR)).to_numpy().astype(np.int64)
    starts = np.append(0, ends + 1)
    line_numbers = first_line_number + np.arange(len(ends) + 1)
    remainder = ""
    if has_quotes:
        cells = pc.replace_substring(cells, "\n", delimiter)
    if has_quotes and len(ends) != text.count("\n"):  # Some cells contain line breaks.
        cells = pc.replace_substring(cells, delimiter + _ROW_TERMINATOR + delimiter, "\n")
        break_counts = pc.count_substring(cells, "\n").to_numpy()
        line_numbers += np.append(0, break_counts.cumsum())[starts]
        offset = 0
        for index in np.flatnonzero(break_counts):
            # Stray quotation marks on two lines would merge the rows between them into one cell.
            closing_quote = '"' if index + 1 < len(cells) else ""
            quoted = '"' + cells[index].as_py().replace('"', '""') + closing_quote
            is_too_long = len(quoted) > limits.MAX_QUOTED_CELL_LENGTH
            if is_too_long or (offset := text.find(quoted, offset)) < 0:
                raise _build_unclosed_quote_error(int(line_numbers[np.searchsorted(ends, index)]))
        remainder = text.split("\n", line_numbers[-1] - first_line_number)[-1]
    batch = RowBatch(line_numbers[:-1], starts[:-1], ends - starts[:-1], cells)
    return batch, int(line_numbers[-1] - first_line_number), remainder


def _build_unclosed_quote_error(line_number: int) -> TableError:
    return TableError(
        f"{format_location(line_number)}: a quoted cell is not closed. Check the quotation marks "
        "on that line."
    )
