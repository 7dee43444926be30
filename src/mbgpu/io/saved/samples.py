"""Omitting all per-sample fields from a saved model.

No threshold separates harmless scores from revealing ones: the sign of a single component can give
every sample's class. So names, scores, targets and fold indices are all omitted, or all kept.
"""

import ast
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from mbgpu._model_selection.splits import has_explicit_splits
from mbgpu.io.saved.schema import Field, Record, SampleData

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NAME_LIST = re.compile(rf"(?<!\w)(?:{_QUOTED})(?:, (?:{_QUOTED}))*(?: and [\d,]+ more)?")
_SUFFIX_LENGTH = 40  # Notes truncate a long name, but keep at least this many final characters.
_NOTE = "Saved without the samples' names and scores."


class OmittedFieldError(ValueError, AttributeError):
    """Also an AttributeError, for tools that try every attribute."""


class OmittedField:
    """Placeholder for a field that the file omits. Any use of it raises `OmittedFieldError`."""

    def __init__(self, shape: tuple[int, ...], description: str) -> None:
        self.shape = shape
        self.description = description

    def __repr__(self) -> str:
        return "<left out of the saved model>"

    def __mul__(self, unit: float) -> "OmittedField":
        return self

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        description = vars(self).get("description")
        hint = "Set cv" if description == "folds" else "Use transform on the data"
        raise OmittedFieldError(
            f"This model was saved without its training samples' {description}. {hint}, or save "
            "the fitted model with samples=True."
        )

    __array__ = __getattr__ = __getitem__ = __iter__ = __len__ = _raise_error


def _omit_field(field: Field, description: str) -> None:
    if not isinstance(value := getattr(*field), OmittedField | None):
        shape = getattr(value, "shape", None) or [len(value)]
        setattr(*field, OmittedField(tuple(map(int, shape)), description))


def _collect_suffixes(name_lists: Iterable[Any]) -> set[str]:
    available_lists = (names for names in name_lists if not isinstance(names, OmittedField | None))
    return {str(name)[-_SUFFIX_LENGTH:] for names in available_lists for name in names}


def _redact_notes(notes: list[str], sample_data: SampleData) -> list[str]:
    """Return the notes, in which only the quoted names of blocks, features and classes remain.

    This is an allowlist, because a note may also identify a sample by its row index, or by its
    spelling in another block.
    """
    sample_names = _collect_suffixes(getattr(*field) for field in sample_data.name_fields)
    allowed_names = _collect_suffixes(sample_data.public_names) - sample_names

    def redact_list(match: re.Match[str]) -> str:
        names = [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, match[0])]
        if allowed_names >= _collect_suffixes([names]) and not all(map(str.isdigit, names)):
            return match[0]
        return "(names left out)"

    return [_NAME_LIST.sub(redact_list, note) for note in notes]


def omit_samples(model: Record, sample_data: SampleData) -> None:
    """Replace each per-sample field of `model` with a `OmittedField`, and redact its notes."""
    model.notes = list(dict.fromkeys([*_redact_notes(model.notes, sample_data), _NOTE]))
    for field in sample_data.name_fields:
        _omit_field(field, "names")
    for field, description in sample_data.other_fields:
        _omit_field(field, description)
    # Explicit folds are row indices, and often follow the samples' classes, subjects or sites.
    cv = model.parameters.get("cv")
    if cv is not None and has_explicit_splits(cv):
        model.parameters["cv"] = OmittedField((), "folds")
