"""Normalization, comparison and formatting of sample names, feature names and class labels."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

_INTEGER_PATTERN = re.compile(r"[+-]?\d{1,100}")
_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
# Soft hyphen, zero-width space, word joiner and byte order mark
_ZERO_WIDTH = re.compile("[\u00ad\u200b\u2060\ufeff]")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def format_names(names: Sequence[Any], max_count: int = 5) -> str:
    texts = (str(name) for name in names[:max_count])
    listing = ", ".join(repr(text if len(text) <= 50 else f"...{text[-47:]}") for text in texts)
    return listing + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def _parse_number(text: str) -> Any:
    """Return `text` as a number if it is one. Fractions keep 13 digits, as a spreadsheet does."""
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if not _DECIMAL_PATTERN.fullmatch(text):
        return text
    value = float(text.replace(",", "."))
    return value if value.is_integer() else float(f"{value:.13g}")


def normalize_text(text: str) -> str:
    """Normalize whitespace and Unicode composition, and remove zero-width characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ZERO_WIDTH.sub("", text))
    return " ".join(text.split())


def _to_strings(index: pd.Index) -> list[str]:
    return list(map(str, index.astype(str) if index.dtype.kind == "M" else index.to_numpy()))


def normalize_indexes(
    indexes: Sequence[pd.Index], *, parse_numbers: bool = False
) -> list[pd.Index]:
    """Return comparison keys, in which 101, 101.0 and "101" are equal, as are "a" and "a ".

    If all indexes hold text, it is not parsed as numbers, since samples "1.1" and "1.10" differ.
    `parse_numbers` parses it regardless, which suits wavelengths. Distinct names of one index are
    never merged.
    """
    first, *others = indexes
    if len(inferred_types := {infer_dtype(index) for index in indexes}) == 1:
        may_differ = inferred_types & {"floating", "mixed-integer", "categorical", "string"}
        if not may_differ or all(index.isin(first).all() for index in others):
            return list(indexes)
    keys = [_to_strings(index) for index in indexes]
    normalizers: list[Callable[[str], Any]] = [normalize_text]
    if parse_numbers or inferred_types != {"string"}:
        normalizers.append(_parse_number)
    for normalize in normalizers:
        normalized_keys = [list(map(normalize, index_keys)) for index_keys in keys]
        if all(
            len(set(new)) == len(set(old)) for new, old in zip(normalized_keys, keys, strict=True)
        ):
            keys = normalized_keys
    return [pd.Index(index_keys, dtype=object) for index_keys in keys]


def are_names_in(names: pd.Index, others: pd.Index) -> Any:
    keys, other_keys = normalize_indexes([names, others])
    return keys.isin(other_keys)


def unite_names(indexes: Sequence[pd.Index]) -> pd.Index:
    """Return the union of `indexes`, each name in its first spelling and order of appearance."""
    first_keys, *other_keys = normalize_indexes(indexes)
    return indexes[0].append(list(indexes[1:]))[~first_keys.append(other_keys).duplicated()]


class NearMatch(NamedTuple):
    """Two unmatched names that probably denote the same sample or feature."""

    left: str
    right: str
    difference: str

    def describe(self, left_source: str, right_source: str) -> str:
        return (
            f"{self.left!r} in {left_source} and {self.right!r} in {right_source} differ only in "
            f"{self.difference}."
        )


def _make_r_name(text: str) -> str:
    """Apply R's `make.names`, which `read.csv` applies to column names."""
    prefix = "" if re.match(r"[^\W\d_]|\.(?!\d)", text) else "X"
    return prefix + re.sub(r"[^\w.]", ".", text)


def _normalize_separators(text: str) -> str:
    return re.sub(r"[-_ ]", ".", text)


def _strip_leading_zeros(text: str) -> str:
    return text.lstrip("0") if text.isdecimal() else text


CASE_DIFFERENCE = "letter case"
_R_DIFFERENCE = "the characters that R's make.names rewrites (check.names=FALSE prevents that)"
# The difference, and the key functions of the left and right names. Only one side is rewritten
# as R does, since "CD4+" and "CD4-" would otherwise have the same key.
_NEAR_MATCH_RULES: list[tuple[str, Callable[[str], str], Callable[[str], str]]] = [
    ("whitespace or Unicode form", str, str),
    (_R_DIFFERENCE, _make_r_name, str),
    (_R_DIFFERENCE, str, _make_r_name),
    ("separators", _normalize_separators, _normalize_separators),
    ("leading zeros", _strip_leading_zeros, _strip_leading_zeros),
    (CASE_DIFFERENCE, str.casefold, str.casefold),
]


def _get_coarse_key(text: str) -> str:
    """Return a key that is equal for any two names that one of `_NEAR_MATCH_RULES` pairs."""
    return _NOT_ALPHANUMERIC.sub("", text).casefold().lstrip("x0")


def find_near_matches(left: pd.Index, right: pd.Index) -> list[NearMatch]:
    """Pair the names that only the left side has with similar ones that only the right has."""
    if left.empty or right.empty:
        return []
    left_texts = {name: normalize_text(name) for name in _to_strings(left)}
    right_texts = {name: normalize_text(name) for name in _to_strings(right)}
    left_keys = set(map(_get_coarse_key, left_texts.values()))
    if left_keys.isdisjoint(map(_get_coarse_key, right_texts.values())):
        return []
    matches: dict[str, NearMatch] = {}
    for difference, get_left_key, get_right_key in _NEAR_MATCH_RULES:
        right_by_key = {get_right_key(text): name for name, text in right_texts.items()}
        for name, text in left_texts.items():
            if name not in matches and (key := get_left_key(text)) in right_by_key:
                matches[name] = NearMatch(name, right_by_key[key], difference)
    return list(matches.values())


def is_case_sensitive(names: pd.Index) -> bool:
    """Return whether two of `names` differ only in letter case, as base-62 identifiers can."""
    texts = set(_to_strings(names))
    return len(set(map(str.casefold, texts))) < len(texts)


def check_near_matches(
    matches: Sequence[NearMatch], kind: str, left_source: str, right_source: str
) -> None:
    """Raise if there are `matches`: merging them could be wrong, and ignoring them loses data."""
    if matches:
        raise ValueError(
            f"{len(matches):,} {kind} name(s) nearly match: "
            f"{matches[0].describe(left_source, right_source)} Spell them identically or, if "
            f"they are different {kind}s, rename one."
        )


def find_name_indices(names: pd.Index, reference: pd.Index, source: str = "the metadata") -> Any:
    """Return the index in `reference` of each sample name, or -1. `source` names it in errors."""
    if not reference.is_unique:
        duplicates = format_names(reference[reference.duplicated()].unique())
        raise ValueError(f"Values cannot be matched by duplicate sample names: {duplicates}.")
    keys, source_keys = normalize_indexes([names, reference])
    indices = source_keys.get_indexer(keys)
    if (indices < 0).any():
        matches = find_near_matches(names[indices < 0], reference[~source_keys.isin(keys)])
        if matches and (is_case_sensitive(names) or is_case_sensitive(reference)):
            matches = [match for match in matches if match.difference != CASE_DIFFERENCE]
        check_near_matches(matches, "sample", "the data", source)
    return indices


def is_default_index(index: pd.Index | None) -> bool:
    """Whether `index` is pandas' default 0, 1, 2, ..., which does not count as names."""
    return isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)


def infer_default_labels(name: Any, length: int, others: Sequence[pd.Index]) -> pd.Index | None:
    """Return 0, 1, 2, ... as names if one of `others` is a subset or permutation of those."""
    for other in others:
        is_integer = infer_dtype(other) == "integer"
        default_labels = pd.RangeIndex(length)
        default_labels = (
            default_labels if is_integer or other.dtype.kind == "f" else default_labels.astype(str)
        )
        is_in_range = other.isin(default_labels)
        if is_in_range.any() and not is_in_range.all() and is_integer:
            problem = (
                f"the other data have other numbers ({format_names(list(other[~is_in_range]))})"
            )
        elif not is_in_range.all():
            continue
        elif default_labels[0] in other or (
            is_integer and other.name is None and other.max() > len(other)
        ):
            return default_labels
        else:  # Identifiers usually count from 1; a subset of rows has gaps and no index name.
            problem = f"the other data may count from 1 ({format_names(list(other), 3)})"
        raise ValueError(
            f"{name!r} has no names and is numbered 0 to {length - 1}, but {problem}. Give them "
            "the same labels, or pass arrays of equal length to match by position."
        )
    return None


_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0+$")


def normalize_label(label: Any) -> str:
    """Return the text of `label`, with normalized whitespace and Unicode, and "1" for "1.0"."""
    return _ZERO_FRACTION.sub(r"\1", normalize_text(str(label)))


def unify_labels(labels: pd.Series) -> pd.Series:
    """Give text labels that normalize identically one spelling, and mark blank ones as missing.

    A label with a single spelling keeps it, so that predictions compare equal to the input.
    """
    if labels.dtype.kind != "O":
        return labels
    is_categorical = isinstance(labels.dtype, pd.CategoricalDtype)
    distinct_labels = labels.cat.categories if is_categorical else labels.unique()
    spellings: dict[str, list[str]] = {}
    for label in distinct_labels.tolist():
        if isinstance(label, str):
            spellings.setdefault(normalize_label(label), []).append(label)
    replacements = {
        label: key or None
        for key, variants in spellings.items()
        if len(variants) > 1 or not key
        for label in variants
    }
    if not replacements:
        return labels
    unified = labels.astype(object).map(lambda label: replacements.get(label, label))
    if not is_categorical:
        return unified
    categories = pd.Index([replacements.get(label, label) for label in distinct_labels])
    return unified.astype(pd.CategoricalDtype(categories.dropna().unique(), labels.cat.ordered))


def encode_labels(labels: Any) -> NDArray[np.intp]:
    """Return integer codes in order of first appearance, with -1 for a missing label."""
    codes, distinct_labels = pd.factorize(labels)
    if distinct_labels.dtype.kind not in "OU":
        return codes
    keys = np.array([normalize_label(label) or None for label in distinct_labels], object)
    return np.append(pd.factorize(keys)[0], -1)[codes]


def match_labels(labels: Any, classes: pd.Index) -> NDArray[np.intp]:
    """Return the index in `classes` of each label, or -1. An exact match takes precedence."""
    codes, distinct_labels = pd.factorize(labels)
    # NumPy scalars keep their precision, so 0.1 has the same text in float32 and float64.
    exact_indices = {name: index for index, name in enumerate(classes.to_numpy())}
    normalized_indices = {normalize_label(name): index for name, index in exact_indices.items()}
    indices = [
        exact_indices.get(label, normalized_indices.get(normalize_label(label), -1))
        for label in distinct_labels
    ]
    return np.array([*indices, -1])[codes]
