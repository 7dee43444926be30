"""The status of the installed backends, and measurements of time, throughput and peak memory."""

import _thread
import signal
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import psutil

from mbgpu._backends.execution import asarray, entry_point
from mbgpu._backends.registry import INSTALL_COMMANDS, get_backend, load_backend
from mbgpu._types import Array


class BackendStatus(NamedTuple):
    backend: str
    version: str | None
    devices: dict[str, str]
    hint: str  # Empty if the backend loads


def get_backend_status(name: str) -> BackendStatus:
    try:
        devices = load_backend(name).list_devices()
        return BackendStatus(name, import_module(name).__version__, devices, "")
    except Exception as error:  # A broken GPU installation can fail in any way.
        is_missing = getattr(error.__cause__, "name", None) == name
        cause = "not installed" if is_missing else f"failed to load ({error.__cause__ or error})"
        return BackendStatus(name, None, {}, f"{cause}: {INSTALL_COMMANDS[name]}")


def list_backends() -> list[BackendStatus]:
    return list(map(get_backend_status, INSTALL_COMMANDS))


def time_call(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the minimum wall time and the last result of `function`, which must synchronize."""
    durations = []
    for _ in range(repeats):
        result = None  # The previous one would hold its memory during this call.
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """Raise TimeoutError after `seconds`. The signal is simulated, so this works on Windows."""

    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    previous_handler = signal.signal(signal.SIGABRT, raise_timeout)
    timer = threading.Timer(seconds, _thread.interrupt_main, [signal.SIGABRT])
    try:
        timer.start()
        yield
    finally:
        try:
            timer.cancel()
            timer.join()
        finally:
            signal.signal(signal.SIGABRT, previous_handler)


@entry_point
def _square_matrix(x: Array) -> Array:
    return x @ x


@entry_point
def _copy_matrix(x: Array) -> Array:
    return x + 1


def measure_throughput(backend: str, device: str | None, dtype: str) -> tuple[float, float]:
    """Return the FLOP/s of a matrix product, and the bytes per second of a copy."""
    prototype = asarray(np.ones(1, dtype), backend, device)
    size = 2048 if get_backend(prototype).is_on_cpu(prototype) else 8192
    x = asarray(np.random.default_rng(0).standard_normal((size, size)), backend, device, dtype)
    product_seconds = time_call(lambda: _square_matrix(x), 4)[0]
    copy_seconds = time_call(lambda: _copy_matrix(x), 6)[0]
    return 2 * size**3 / product_seconds, 2 * size**2 * np.dtype(dtype).itemsize / copy_seconds


@contextmanager
def track_peak_memory(backend: str, device: str) -> Iterator[list[int]]:
    """Yield a list that on exit holds the peak memory use in bytes, relative to the start.

    PyTorch and JAX on the CPU have no counter, so there it is the growth of the resident set size.
    """
    peak: list[int] = []
    if backend == "numpy":
        tracemalloc.start()
        try:
            yield peak
            peak.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    elif device == "cpu":
        process = psutil.Process()
        stop_event = threading.Event()
        rss_samples = [process.memory_info().rss]

        def sample_rss() -> None:
            while not stop_event.wait(0.001):
                rss_samples.append(process.memory_info().rss)

        sampler_thread = threading.Thread(target=sample_rss, daemon=True)
        sampler_thread.start()
        try:
            yield peak
        finally:
            stop_event.set()
            sampler_thread.join()
        peak.append(max(rss_samples) - rss_samples[0])
    elif backend == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        yield peak
        peak.append(torch.cuda.max_memory_allocated(device) - initial_bytes)
    elif backend == "cupy":
        import cupy

        with cupy.cuda.Device(int(device.partition(":")[2] or 0)):
            pool = cupy.get_default_memory_pool()
            pool.free_all_blocks()
            initial_bytes = pool.total_bytes()
            yield peak
            peak.append(pool.total_bytes() - initial_bytes)
    else:
        import jax

        # JAX cannot reset its peak, so this is an upper bound.
        jax_device = jax.devices()[int(device.partition(":")[2] or 0)]
        initial_bytes = jax_device.memory_stats()["bytes_in_use"]
        yield peak
        peak.append(jax_device.memory_stats()["peak_bytes_in_use"] - initial_bytes)
