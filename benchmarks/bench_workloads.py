"""Times `device_workloads` on one backend, for backends/check.py. It needs only pytest."""

from functools import partial

import numpy as np
import pytest

from benchmarks import baselines, peers
from benchmarks.device_workloads import concatenate_weighted, create_workloads, move_to_device
from mbgpu._backends import entry_point
from mbgpu._backends.diagnostics import limit_time, time_call
from mbgpu._backends.execution import use_xla_on_cpu
from mbgpu._backends.registry import is_host_sparse

CPU_TIMEOUT_SECONDS = 15
# A call this long is not repeated, except on JAX: loading the kernels is a small part of it.
LONG_CALL_SECONDS = 4

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    workloads = create_workloads(metafunc.config.getoption("shrink"))
    metafunc.parametrize("workload", workloads, ids=lambda workload: workload.name)


def time_warm_call(function, *, has_compilation=False):
    """Return the first call's seconds, the minimum of up to three later calls, and the result."""
    first_seconds, result = time_call(function)
    if first_seconds > LONG_CALL_SECONDS and not has_compilation:
        return first_seconds, first_seconds, result
    del result
    seconds, result = time_call(function)
    if seconds < 0.3:
        seconds = min(seconds, time_call(function, 2)[0])
    return first_seconds, seconds, result


def measure_kernel_seconds(function):
    """Return the time that PyTorch's GPU spends in kernels, without transfers, during one call."""
    torch = baselines.torch
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
    # `profile.events()` would take a minute to build the tree of 300,000 launches.
    return 1e-9 * sum(
        event.duration_ns()
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
        and not event.name().startswith("Memcpy")
    )


def time_peer(baseline, host_arrays, backend, device):
    """Return the seconds from device input, and the summary."""
    if is_host_sparse(host_arrays[0]):
        host_arrays = [concatenate_weighted(host_arrays)]
    arrays = [move_to_device(x, backend, device) for x in host_arrays]
    _, seconds, result = time_warm_call(lambda: entry_point(baseline)(*arrays))
    return seconds, float(result[0])


def time_on_host(workload, arrays):
    try:
        with limit_time(CPU_TIMEOUT_SECONDS):
            seconds, result = time_call(lambda: workload.call(*arrays))
    except TimeoutError:
        return {"exceeded_seconds": CPU_TIMEOUT_SECONDS}
    if seconds < 1:
        seconds = min(seconds, time_call(lambda: workload.call(*arrays))[0])
    return {"seconds": seconds, "summary": workload.summarize(result)}


def time_on_device(workload, host_arrays, backend, device):
    arrays = [move_to_device(x, backend, device) for x in host_arrays]
    first_seconds, seconds, result = time_warm_call(
        lambda: workload.call(*arrays), has_compilation=backend == "jax"
    )
    case = {"seconds": seconds, "first_call": first_seconds, "summary": workload.summarize(result)}
    if workload.verify:
        workload.verify(arrays, result)
    del result
    if backend == "torch" and device != "cpu":
        case["kernel_share"] = measure_kernel_seconds(lambda: workload.call(*arrays)) / seconds
    arrays.clear()
    case["from_host_seconds"], result = time_call(
        lambda: workload.call_from_host(host_arrays, backend, device), 2 if seconds < 0.3 else 1
    )
    assert workload.summarize(result) == pytest.approx(case["summary"], rel=1e-3)
    return case


@use_xla_on_cpu()
def test_workload(workload, pytestconfig, record_property):
    backend = pytestconfig.getoption("backend")
    device = pytestconfig.getoption("device")
    arrays = workload.draw(backend, device)
    case = {"name": workload.name}
    if backend == "numpy":
        case |= time_on_host(workload, arrays)
    else:
        case |= time_on_device(workload, arrays, backend, device)
    peer_summary = None
    if backend == "torch" and workload.baseline:
        case["plain_seconds"], peer_summary = time_peer(workload.baseline, arrays, backend, device)
    elif (
        backend == "cupy"
        and is_host_sparse(arrays[0])
        and peers.import_optional("rapids_singlecell")
    ):
        baseline = partial(baselines.fit_rapids_pca, **workload.baseline.keywords)
        case["rapids_seconds"], peer_summary = time_peer(baseline, arrays, backend, device)
    record_property("case", case)
    assert np.isfinite(case.get("summary", 0))
    if peer_summary is not None:
        tolerance = 1e-3 if arrays[0].dtype == np.float32 else 1e-8
        assert peer_summary == pytest.approx(case["summary"], rel=tolerance)
