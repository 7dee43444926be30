"""What an estimator presents: the container and labels of its results, and its progress bar."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pandas as pd
from array_api_compat import device as device_of
from array_api_compat import is_dask_array

from mbgpu._backends import asarray, get_namespace, to_numpy
from mbgpu._backends.registry import INSTALL_COMMANDS, get_device_spec
from mbgpu._blocks.validation import get_prototype
from mbgpu._types import Array, Callback, Progress
from mbgpu._validation.tables import Table

# These stages have a known length; the others stop when they converge.
_FIXED_LENGTH_STAGES = ("pls", "cross-validation", "permutations", "bootstrap")


class OutputFormat(NamedTuple):
    """The container of results: pandas if the input had labels, or else the input's array type."""

    is_labeled: bool
    backend: str
    device: str
    foreign_prototype: Array = None  # An empty array, for an Array API library without a backend

    @classmethod
    def from_inputs(cls, tables: Sequence[Table], X: Any) -> "OutputFormat":
        """Infer the format from the input `X` and the `tables` that were read from it."""
        blocks = list(X.values()) if isinstance(X, dict) else X
        blocks = blocks if isinstance(blocks, list | tuple) else [blocks]
        has_labels = any(isinstance(block, pd.DataFrame | pd.Series) for block in blocks) or any(
            table.samples is not None or table.features is not None for table in tables
        )
        values = tables[0].values
        backend, device = (
            get_device_spec(values) if get_prototype(values) is None else ("numpy", "cpu")
        )
        if backend in INSTALL_COMMANDS:
            return cls(has_labels, backend, device)
        prototype = get_namespace(values).empty(0, device=device_of(values))
        return cls(has_labels, "numpy", "cpu", prototype)

    def wrap_array(self, values: Array, index: Any = None, columns: Any = None) -> Any:
        """Convert `values` to this format. `index` and `columns` apply if it is labeled."""
        if not self.is_labeled and (prototype := self.foreign_prototype) is not None:
            return get_namespace(prototype).asarray(to_numpy(values), device=device_of(prototype))
        if not self.is_labeled:
            return values if is_dask_array(values) else asarray(values, self.backend, self.device)
        values = to_numpy(values)
        if values.ndim == 1:
            return pd.Series(values, index, copy=True)
        return pd.DataFrame(values, index, columns, copy=True)


PANDAS_OUTPUT = OutputFormat(True, "numpy", "cpu")


def make_component_names(n_components: int) -> pd.Index:
    return pd.Index([f"C{number}" for number in range(1, n_components + 1)], name="component")


@contextmanager
def progress_bar(enabled: bool | None) -> Iterator[Callback | None]:
    """Yield a callback that draws a bar. If None: after one second, and not to a file."""
    if enabled is False:
        yield None
        return
    from tqdm.auto import tqdm

    bars: dict[str, Any] = {}

    def update_bar(progress: Progress) -> None:
        if progress.stage not in bars:
            for bar in bars.values():
                bar.close()
            bars.clear()
            bars[progress.stage] = tqdm(
                desc=progress.stage,
                total=progress.max_steps if progress.stage in _FIXED_LENGTH_STAGES else None,
                unit=" steps",
                leave=False,
                delay=0 if enabled else 1,
                disable=False if enabled else None,
            )
        bars[progress.stage].update(progress.step - bars[progress.stage].n)

    try:
        yield update_bar
    finally:
        for bar in bars.values():
            bar.close()
