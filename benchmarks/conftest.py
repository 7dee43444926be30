"""The `case` fixture: one timed call, with its accuracy, memory and peers."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mbgpu
from mbgpu._backends.diagnostics import time_call, track_peak_memory


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy")
    parser.addoption("--device", default="cpu")
    parser.addoption("--dtype", default="float64")
    parser.addoption("--shrink", type=int, default=1, help="divide the GPU cases' sizes by this")


class Case:
    def __init__(self, benchmark, config):
        self.benchmark = benchmark
        self.record = benchmark.extra_info
        self.backend, self.device, self.dtype, self.shrink = (
            config.getoption(name) for name in ("backend", "device", "dtype", "shrink")
        )

    def to_device(self, x):
        dtype = np.result_type(self.dtype, x.dtype.type(0).item()) if x.dtype.kind in "fc" else None
        return mbgpu.asarray(x, self.backend, self.device, dtype)

    def time(self, group, name, function, *arrays):
        """Time `function` on arrays that are already on the device. It waits for the device."""
        device_arrays = [self.to_device(x) for x in arrays]
        first_seconds, _ = time_call(lambda: function(*device_arrays))
        with track_peak_memory(self.backend, self.device) as peak:
            second_seconds, _ = time_call(lambda: function(*device_arrays))
        n_rounds = 2 if second_seconds > 2 else min(max(int(1.2 / second_seconds), 3), 30)
        result = self.benchmark.pedantic(function, device_arrays, rounds=n_rounds)
        self.record.update(group=group, name=name, first_call=first_seconds, peak_mb=peak[0] / 1e6)
        if self.device != "cpu":
            self.record["with_transfer"] = time_call(
                lambda: function(*map(self.to_device, arrays))
            )[0]
        elif not self.compares_peers:
            self.record["numpy"] = time_call(lambda: function(*arrays), n_rounds)[0]
        return result

    def skip_if_ill_conditioned(self, condition_number):
        if self.dtype != "float64" and condition_number > 1e5:
            pytest.skip("beyond float32's range")

    def check_error(self, value, limit):
        """Record the error `value`, and fail if it exceeds `limit` (`limit**0.3` in float32)."""
        self.record["error"] = float(value)
        assert value <= (limit if self.dtype == "float64" else max(limit, limit**0.3))

    def time_peer(self, name, function, compute_error=None):
        """Time a peer on one thread and on all, and record it if it is the fastest so far."""
        max_threads = max(pool["num_threads"] for pool in threadpool_info())
        for n_threads in sorted({1, max_threads}, reverse=True):
            with threadpool_limits(n_threads):
                seconds, result = time_call(function)
                if seconds < min(2, 3 * self.record.get("peer_seconds", 2)):
                    seconds = min(seconds, time_call(function, 2 if seconds > 0.5 else 4)[0])
            if seconds < self.record.get("peer_seconds", float("inf")):
                self.record.update(peer=name, peer_seconds=seconds, peer_threads=n_threads)
                if compute_error is not None:
                    self.record["peer_error"] = float(compute_error(result))
        return result

    @property
    def compares_peers(self):
        return (self.backend, self.dtype) == ("numpy", "float64")


@pytest.fixture
def case(benchmark, pytestconfig, record_property, monkeypatch):
    monkeypatch.setenv("MBGPU_XLA_ON_CPU", "1")  # A case on JAX runs XLA, in a command too.
    case = Case(benchmark, pytestconfig)
    yield case
    if benchmark.stats and "name" in case.record:
        record_property("case", case.record | {"seconds": benchmark.stats.stats.min})
