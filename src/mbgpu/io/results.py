"""Result tables as CSV files, and their file names."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd


def _escape_formula(label: Any) -> Any:
    """Prefix `label` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(label, str) and re.match(r"\s*[=+\-@].|[\t\r]", label, re.S)
    return f"'{label}" if is_formula else label


def write_table(table: pd.DataFrame, path: Path, index_name: str) -> None:
    """Write `table` as CSV, escaped so that a spreadsheet reads its strings as text."""
    table = table.rename(index=_escape_formula, columns=_escape_formula)
    strings = [*table.index, *table.columns]
    for j, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            table.isetitem(j, table.iloc[:, j].astype(object).map(_escape_formula))
            strings += list(table.iloc[:, j])
    # Some spreadsheets split cells at these characters, and the next cell may be a formula.
    has_delimiter = re.search(r"[;\t\r]", "".join(map(str, strings)))
    quoting = csv.QUOTE_NONNUMERIC if has_delimiter else csv.QUOTE_MINIMAL
    table.to_csv(path, index_label=index_name, lineterminator="\n", quoting=quoting)


def build_file_names(prefix: str, block_names: Sequence[Any]) -> list[str]:
    """Return a safe file name for each block, unique also on case-insensitive file systems."""
    names = [re.sub(r"[^\w.-]+", "_", str(block_name))[:80] for block_name in block_names]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [f"{prefix}-{name}.csv" for name in names]
