"""The options, results and error type of all readers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A pattern whose only `*` is set off from the remaining text, as in `* Peak area`.
_AFFIX_PATTERN = re.compile(r"(?:[^*]*[ _.:])?\*(?:[ _.:][^*]*)?")


class TableError(ValueError):
    """An error in a file's content. `mbgpu.io.read` prefixes the message with the path."""


class LabelledMatrix(NamedTuple):
    """A matrix, with a pandas Index or None for the names along each axis."""

    X: Any
    obs_names: Any
    var_names: Any


class Annotated(NamedTuple):
    """A table, with a DataFrame or None of annotations along each axis, in the table's order."""

    table: Any
    samples: Any = None
    features: Any = None
    notes: tuple[str, ...] = ()  # What the reader dropped or assumed.
    seems_transposed: bool = False  # Whether the sample names have a heading such as `gene`.


@dataclass
class Choices:
    """The options for reading a table. `read_blocks` describes the fields."""

    transpose: bool = False
    sample_names: bool | None = None
    header: bool | None = None
    annotations: Sequence[str] = ()
    as_data: Sequence[str] = ()
    columns: Sequence[str] = ()
    matched_patterns: set[str] = field(default_factory=set)  # Filled by `match_names`.
    long: Sequence[str] = ()
    sheets: Sequence[str] = ()

    def match_names(self, patterns: Sequence[str], names: Sequence[str]) -> dict[int, str]:
        """Return the `names` that match `patterns`, by index, and record the matched patterns.

        A pattern such as `* Peak area`, whose only `*` is set off from the remaining text, also
        strips that text from the returned names.
        """
        matched_names: dict[int, str] = {}
        for pattern in patterns:
            group = 1 if _AFFIX_PATTERN.fullmatch(pattern) else 0
            matches = enumerate(map(compile_pattern(pattern).fullmatch, names))
            if pattern_names := {index: match[group] for index, match in matches if match}:
                self.matched_patterns.add(pattern)
                matched_names |= pattern_names
        return matched_names


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a name in which `*` matches any text, with one group for each `*`."""
    return re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.S)


def format_patterns(names: Sequence[str]) -> str:
    """Return the quoted option value that matches `names`, whose commas become wildcards."""
    return repr(",".join(name.replace(",", "*") for name in names))
