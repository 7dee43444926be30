"""A thread pool that replaces BLAS's threads, and NumPy kernels that use it.

NumPy runs an elementwise operation on one core, and through the entire array before the next one.
So its arrays are split into row chunks that fit in the cache, and the pool distributes those. The
other backends parallelize such work themselves.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mbgpu._types import Array

_MAX_THREADS = 8  # Each holds a full result of a transposed sparse product.
_CHUNK_BYTES = 2**22
# Below one chunk, or this many multiplications, dispatching to threads costs more than it saves.
_MIN_PARALLEL_MULTIPLICATIONS = 10**7  # Reading a value counts as ten.


class ThreadPool(NamedTuple):
    n_threads: int
    map: Callable[..., Iterator[Any]]


_SERIAL_POOL = ThreadPool(1, map)
_ACTIVE_POOL: ContextVar[ThreadPool] = ContextVar("active_pool", default=_SERIAL_POOL)
_BLAS_LIMIT_LOCK = threading.Lock()


@cache
def _get_blas_controller(bundled_only: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController().select(user_api="blas")
    # Wheels bundle their BLAS in numpy.libs or numpy/.dylibs.
    numpy_prefix = str(Path(np.__file__).resolve().parent)
    paths = [info["filepath"] for info in controller.info()]
    bundled_paths = [path for path in paths if path.startswith(numpy_prefix)]
    return controller.select(filepath=bundled_paths) if bundled_only else controller


@contextmanager
def use_single_blas_thread(*, bundled_only: bool) -> Iterator[int]:
    """Limit BLAS, whose idle threads busy-wait, to one thread. Yield its previous thread count.

    `bundled_only` limits only the BLAS in NumPy's wheel, not one that other libraries may share.
    """
    # The limit is process-wide, so overlapping calls would restore each other's value.
    if not _BLAS_LIMIT_LOCK.acquire(blocking=False):
        yield 1
        return
    try:
        controller = _get_blas_controller(bundled_only)
        n_threads = min((info["num_threads"] for info in controller.info()), default=1)
        with controller.limit(limits=1):
            yield n_threads
    finally:
        _BLAS_LIMIT_LOCK.release()


def get_thread_pool() -> ThreadPool:
    return _ACTIVE_POOL.get()


@contextmanager
def activate_thread_pool() -> Iterator[None]:
    """Replace BLAS's threads with a pool of the same size, unless one is active already."""
    if get_thread_pool() is not _SERIAL_POOL:
        yield
        return
    with (
        use_single_blas_thread(bundled_only=False) as n_threads,
        ThreadPoolExecutor(_MAX_THREADS) as executor,
    ):
        token = _ACTIVE_POOL.set(ThreadPool(min(n_threads, _MAX_THREADS), executor.map))
        try:
            yield
        finally:
            _ACTIVE_POOL.reset(token)


def use_thread_pool(prototype: Array, n_values: int) -> AbstractContextManager[Any]:
    """Activate the pool for passes over `n_values` NumPy values and the products between them.

    After a product, BLAS's threads busy-wait for 0.1 s and would compete with the pool.
    """
    is_large = type(prototype) is np.ndarray and n_values * prototype.itemsize > _CHUNK_BYTES
    is_serial = get_thread_pool().n_threads == 1
    return activate_thread_pool() if is_large and is_serial else nullcontext()


def _map_ranges[Result](function: Callable[[slice], Result], start: int, stop: int) -> list[Result]:
    """Split `range(start, stop)` into one slice per thread, and call `function` on each."""
    pool = get_thread_pool()
    context = copy_context()  # It holds NumPy's error settings.
    context.run(_ACTIVE_POOL.set, _SERIAL_POOL)
    boundaries = np.unique(np.linspace(start, stop, pool.n_threads + 1).astype(int)).tolist()
    first_span, *other_spans = (slice(*pair) for pair in pairwise(boundaries))
    pending = pool.map(lambda span: context.copy().run(function, span), other_spans)
    return [context.copy().run(function, first_span), *pending]


def contract_in_threads(x: Array, y: Array) -> Array:
    """Return x^T y for NumPy matrices, in the thread pool if it is active."""
    if (
        get_thread_pool().n_threads == 1
        or x.size * y.shape[1] + 10 * (x.size + y.size) < _MIN_PARALLEL_MULTIPLICATIONS
    ):
        return x.T @ y
    if len(x) >= max(x.shape[1], y.shape[1]):
        total, *summands = _map_ranges(lambda rows: x[rows].T @ y[rows], 0, len(x))
        for summand in summands:
            total += summand
        return total
    result = np.empty((x.shape[1], y.shape[1]), np.result_type(x, y))
    if x.shape[1] > y.shape[1]:
        _map_ranges(lambda span: np.matmul(x[:, span].T, y, out=result[span]), 0, x.shape[1])
    else:
        _map_ranges(lambda span: np.matmul(x.T, y[:, span], out=result[:, span]), 0, y.shape[1])
    return result


def sum_squares_in_threads(x: Array) -> Array:
    """Sum the squares of contiguous `x`. Often a call's first pass, it wakes no BLAS thread."""
    if x.nbytes < 4 * _CHUNK_BYTES:
        return np.vdot(x, x)
    with use_thread_pool(x, x.size):
        return np.sum(_map_ranges(lambda rows: np.vdot(x[rows], x[rows]), 0, len(x)))


def map_row_chunks(
    kernel: Callable[..., tuple[Array, Array]], x: Array, *arguments: Any, in_place: bool = False
) -> tuple[Array, Array]:
    """Return `kernel(x, *arguments)`, computed in row chunks.

    `kernel` returns one output row per row of `x`, and a sum over the rows. With `in_place`, the
    output rows are those of `x`, which `kernel` has modified.
    """
    if type(x) is not np.ndarray or x.nbytes <= _CHUNK_BYTES or len(x) == 1:
        return kernel(x, *arguments)
    # In a column-major array, such as a data frame's, a chunk consists of many short segments.
    chunk_size = max(_CHUNK_BYTES // x[0].nbytes, 4 if x.strides[1] < x.strides[0] else 64)
    first_row, first_summand = kernel(x[:1], *arguments)
    output = x if in_place else np.empty((len(x), first_row.shape[1]), first_row.dtype)
    output[:1] = first_row

    def process_range(span: slice) -> Array:
        subtotal = 0
        for start in range(span.start, span.stop, chunk_size):
            rows = slice(start, min(start + chunk_size, span.stop))
            output[rows], summand = kernel(x[rows], *arguments)
            subtotal += summand
        return subtotal

    return output, sum(_map_ranges(process_range, 1, len(x)), first_summand)
