"""Conversion of any `cv` argument to validated (train, test) indices."""

import numbers
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    PredefinedSplit,
    StratifiedGroupKFold,
    StratifiedKFold,
    check_cv,
)

from mbgpu._backends import to_numpy
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._types import Array
from mbgpu._validation.arguments import check_count

type Splits = list[tuple[NDArray[np.intp], NDArray[np.intp]]]


class SplitConfig(NamedTuple):
    """A `cv` argument, and how folds are drawn if it is an integer."""

    cv: Any
    n_repeats: int = 1
    seed: int = 0
    stratify: bool = True  # If False, there is one fixed draw: `n_repeats` and `seed` are unused.


def has_explicit_splits(cv: Any) -> bool:
    """Return whether `cv` lists rows of the input, and so cannot split a subset of them."""
    is_splitter = hasattr(cv, "get_n_splits") or callable(getattr(type(cv), "split", None))
    return isinstance(cv, PredefinedSplit) or not (is_splitter or isinstance(cv, numbers.Integral))


def _parse_indices(rows: Any, n_samples: int, name: str) -> NDArray[np.intp]:
    indices = to_numpy(sorted(rows) if isinstance(rows, set) else rows)
    if indices.dtype == bool and indices.shape == (n_samples,):
        return np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must hold integer row indices or a boolean mask of {n_samples} samples, got "
            f"dtype {indices.dtype} and shape {indices.shape}."
        )
    if (invalid := indices[(indices < -n_samples) | (indices >= n_samples)]).size:
        raise ValueError(
            f"{name} has the row index {invalid[0]}, but there are {n_samples} samples. Indices "
            "start at 0."
        )
    return indices.astype(np.intp) % n_samples


def parse_splits(cv: Any, n_samples: int) -> Splits:
    """Return (train, test) indices from such pairs, or from the test indices of each fold."""
    if not isinstance(cv, PredefinedSplit | Iterable):
        raise TypeError(
            f"cv must be a number of folds, 'loo', a splitter or a list of splits, got {cv!r}."
        )
    splits = []
    for index, split in enumerate(cv.split() if isinstance(cv, PredefinedSplit) else cv):
        name = f"cv[{index}]"
        if np.isscalar(split) or getattr(split, "ndim", None) == 0:
            raise TypeError(
                f"{name} is the scalar {split}, but must be a fold's test indices or a (train, "
                "test) pair. For one test set, pass cv=[indices]; for each sample's fold number, "
                "pass sklearn.model_selection.PredefinedSplit(numbers)."
            )
        if len(split) == 2 and all(np.ndim(part) for part in split):
            train, test = (_parse_indices(part, n_samples, name) for part in split)
        else:
            test = _parse_indices(split, n_samples, name)
            train = np.setdiff1d(np.arange(n_samples), test)
        splits.append((train, test))
    return splits


def _check_splits(splits: Iterable[tuple[Any, Any]], groups: NDArray[np.intp] | None) -> Splits:
    """Return the splits that have test samples. Raise if one would leak or cannot be trained."""
    splits = [(train, test) for train, test in splits if test.size]
    if not splits:
        raise ValueError("cv holds out no sample.")
    for train, test in splits:
        if not train.size:
            raise ValueError("cv has a split without training samples.")
        units = (test, train) if groups is None else (groups[test], groups[train])
        if np.isin(*units).any():
            unit = "sample" if groups is None else "group"
            raise ValueError(f"cv puts a {unit} among both the training and the held-out samples.")
    return splits


def _run_splitters(config: SplitConfig, strata: Array, groups: Array | None) -> Splits:
    """Split by `config.cv`, which is a splitter, "loo" or a number of folds."""
    cv = config.cv
    X = strata[:, None]
    units = np.arange(len(strata)) if groups is None else groups
    n_units = len(np.unique(units))
    if n_units == 1:
        raise ValueError(
            "The samples to be split are all in one group, so none can be held out. "
            "Cross-validation needs two groups, and nested tuning needs three."
        )
    if not isinstance(cv, numbers.Integral | str):
        return list(check_cv(cv).split(X, strata, groups))
    if isinstance(cv, str) and cv != "loo":
        raise ValueError(f"cv must be a number of folds, 'loo' or a splitter, not {cv!r}.")
    if cv == "loo" or (check_count("cv", cv, 2) > n_units - 1 and config.stratify):
        return list(LeaveOneGroupOut().split(X, groups=units))
    n_folds = min(int(cv), n_units)
    if not config.stratify and groups is None:
        return list(KFold(n_folds, shuffle=True, random_state=0).split(X))
    if not config.stratify:
        return list(GroupKFold(n_folds).split(X, groups=groups))
    if np.bincount(strata).max() < n_folds:
        strata = 0 * strata
    splitter_type = StratifiedKFold if groups is None else StratifiedGroupKFold
    splits: Splits = []
    with warnings.catch_warnings():  # A small class is absent from some folds, which is allowed.
        warnings.filterwarnings("ignore", "The least populated class")
        for seed in np.random.default_rng(config.seed).integers(2**31, size=config.n_repeats):
            splitter = splitter_type(n_folds, shuffle=True, random_state=seed)
            splits += splitter.split(X, strata, groups)
    return splits


def generate_splits(
    config: SplitConfig, dataset: AlignedDataset, rows: Array, strata: Array
) -> Splits:
    """Split the samples `rows` of `dataset`, keeping its groups whole.

    `strata` holds an integer class for each of `rows`.
    """
    if has_explicit_splits(config.cv):
        # Explicit splits index the input, including any samples that were dropped since.
        sample_indices = np.full(dataset.n_input_samples, -1)
        sample_indices[dataset.input_indices[rows]] = rows
        splits = [
            (sample_indices[train], sample_indices[test])
            for train, test in parse_splits(config.cv, dataset.n_input_samples)
        ]
        splits = [(train[train >= 0], test[test >= 0]) for train, test in splits]
    else:
        groups = None if dataset.groups is None else dataset.groups[rows]
        splits = [
            (rows[train], rows[test]) for train, test in _run_splitters(config, strata, groups)
        ]
    return _check_splits(splits, dataset.groups)
