"""Execution of per-chunk tasks: immediately, unless the block is a Dask array."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from array_api_compat import device

from mbgpu._backends import get_backend, jit_compile
from mbgpu._types import Array

type Kernel = Callable[..., Any]
_get_compiled_kernel = cache(jit_compile)


def accumulate_sum(summands: Iterable[Array]) -> Array:
    """Sum temporary arrays in place, overwriting the first."""
    remaining = iter(summands)
    total = next(remaining)
    for summand in remaining:
        total += summand
    return total


def concatenate_chunks(chunks: Iterable[Array], n_rows: int) -> Array:
    """Concatenate row chunks. If arrays are mutable, they are copied one at a time."""
    remaining = iter(chunks)
    first = next(remaining)
    backend = get_backend(first)
    offset = first.shape[0]
    if offset == n_rows:
        return first
    if not backend.is_mutable:
        return backend.xp.concat([first, *remaining], axis=0)
    result = backend.xp.empty((n_rows, *first.shape[1:]), dtype=first.dtype, device=device(first))
    result[:offset, ...] = first
    for chunk in remaining:
        result[offset : offset + chunk.shape[0], ...] = chunk
        offset += chunk.shape[0]
    return result


class Runner:
    """Runs each task when it is submitted, so that a task is identical to its result."""

    def submit(self, kernel: Kernel, *arguments: Any) -> Any:
        """Return the task `kernel(*arguments)`, compiled on a backend with JIT."""
        return self.submit_eager(_get_compiled_kernel(kernel), *arguments)

    def submit_eager(self, kernel: Kernel, *arguments: Any) -> Any:
        """Return the task for a `kernel` that branches on values, and so cannot be compiled."""
        return kernel(*arguments)

    def gather(self, tasks: Iterable[Any]) -> Iterator[Any]:
        return iter(tasks)

    def sum(self, tasks: Iterable[Any]) -> Array:
        return accumulate_sum(tasks)

    def concatenate(
        self,
        tasks: Iterable[Any],
        row_ranges: list[slice],
        shape: tuple[int, int],
        prototype: Array,
    ) -> Array:
        """Build a public result, which may be lazy, from the tasks for its row chunks."""
        return concatenate_chunks(tasks, shape[0])

    def wrap_result(self, result: Array) -> Array:
        """Convert a large computed result to the array type of the input blocks."""
        return result


LOCAL_RUNNER = Runner()
