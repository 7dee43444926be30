"""A model's record as JSON and plain arrays, and back, with no pickle."""

import datetime
import inspect
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn import model_selection

from mbgpu._backends import is_array, to_numpy
from mbgpu.io.saved.samples import OmittedField
from mbgpu.io.saved.schema import Record

_TIME_DTYPES = ("datetime64", "timedelta64", "period")


def _get_splitter_type(name: str) -> Any:
    candidate = getattr(model_selection, name, None)
    return candidate if hasattr(candidate, "get_n_splits") else None


def encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Return JSON scalars and lists unchanged, and all else as {kind: content}."""
    kind = type(value).__name__
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, OmittedField):
        return {"left out": [list(value.shape), value.description]}
    if isinstance(value, Record):
        return {value.kind: {name: encode(item, arrays) for name, item in vars(value).items()}}
    if _get_splitter_type(kind) is type(value):
        settings = vars(value) | getattr(value, "cvargs", {})
        names = inspect.signature(type(value)).parameters
        return {kind: {name: encode(settings.get(name), arrays) for name in names}}
    if isinstance(value, datetime.date):
        return {"time" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    if isinstance(value, pd.Index) and str(value.dtype).startswith(_TIME_DTYPES):
        return {"times": encode([value.astype(str).tolist(), str(value.dtype), value.name], arrays)}
    if isinstance(value, pd.Index):
        return {"index": encode([value.tolist(), list(value.names)], arrays)}
    if isinstance(value, pd.Series):
        return {"series": encode([value.to_numpy(), value.index, value.name], arrays)}
    if isinstance(value, pd.DataFrame):
        columns = [column.to_numpy() for _, column in value.items()]
        return {"frame": encode([columns, value.index, value.columns], arrays)}
    if isinstance(value, np.ndarray) and value.dtype == object:  # NumPy would pickle it.
        return {"objects": encode(value.tolist(), arrays)}
    if is_array(value):
        arrays[f"array{len(arrays)}"] = to_numpy(value)
        return {"array": f"array{len(arrays) - 1}"}
    if isinstance(value, dict):
        return {"dict": [encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, list | tuple | range):
        items = [encode(item, arrays) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    raise TypeError(
        f"A model that holds a {kind} cannot be saved; use plain values for parameters and labels."
    )


def _build_frame(columns: list[Any], index: pd.Index, names: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(columns)), index).set_axis(names, axis=1)


def decode(value: Any, arrays: Any) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind[0].isupper():
        fields = {name: decode(item, arrays) for name, item in content.items()}
        return (_get_splitter_type(kind) or partial(Record, kind))(**fields)
    builders: dict[str, Any] = {
        "array": lambda name: arrays[name],
        "objects": lambda items: np.array(items, object),
        "time": pd.Timestamp,
        "date": datetime.date.fromisoformat,
        "times": lambda parts: pd.Index(parts[0], dtype=parts[1], name=parts[2]),
        "index": lambda parts: pd.Index(parts[0]).set_names(parts[1]),
        "series": lambda parts: pd.Series(parts[0], parts[1], name=parts[2]),
        "frame": lambda parts: _build_frame(*parts),
        "left out": lambda parts: OmittedField(tuple(parts[0]), parts[1]),
        "dict": dict,
        "tuple": tuple,
    }
    return builders[kind](decode(content, arrays))
