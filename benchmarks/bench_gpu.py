"""Cases sized for a large GPU. `--shrink` divides their sizes, to rehearse them on a CPU."""

import time

import numpy as np
import pytest

import mbgpu
from benchmarks import checks, peers, workloads
from mbgpu._backends import entry_point, get_namespace
from mbgpu._backends.diagnostics import time_call
from mbgpu.simulate import linked_compositions, similar_matrices


def draw_host_matrices(case, size, n_matrices=10):
    matrices = similar_matrices(n_matrices, size, 0.75, backend=case.backend, device=case.device)
    return mbgpu.to_numpy(matrices)


def test_jadoc_large(case):
    size = 4096 // case.shrink
    timestamps = []
    options = {"callback": lambda progress: timestamps.append((progress.step, time.perf_counter()))}
    workloads.time_jadoc(
        case, "gpu", f"JADOC, N = {size:,}, K = 10", draw_host_matrices(case, size), None, **options
    )
    steps, times = np.array(timestamps).T
    per_step = np.median(np.diff(times)[np.diff(steps) == 1])
    case.record["step_gflops"] = 2 * 14 * size**3 / per_step / 1e9


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
def test_jadoc_against_authors(case):
    size = 1000 // case.shrink
    matrices = draw_host_matrices(case, size)
    peer_residual = peers.time_authors_jadoc(case, matrices)
    if peer_residual is None:
        pytest.skip("needs jadoc.py")
    device_matrices = case.to_device(matrices)
    steps = next(
        n for n in range(100) if mbgpu.jadoc(device_matrices, max_iter=n).residual <= peer_residual
    )
    name = f"JADOC, N = {size:,}, K = 10, to the peer's residual"
    workloads.time_jadoc(case, "gpu", name, matrices, peer_residual, max_iter=steps)


@entry_point
def compute_gsvd_by_two_svds(a, b):
    """Run Paige and Saunders' method, and obtain the second block's vectors by normalizing."""
    xp = get_namespace(a)
    left, values, right = xp.linalg.svd(xp.concat([a, b], axis=0), full_matrices=False)
    u1, c, rotation = xp.linalg.svd(left[: a.shape[0], :], full_matrices=False)
    u2 = left[a.shape[0] :, :] @ rotation.mT / xp.sqrt(1 - c**2)
    return u1, u2, c, (right.mT * values) @ rotation.mT


def test_gsvd(case):
    shape = [size // case.shrink for size in (200_000, 100_000, 2_000)]
    a, b = workloads.draw_gsvd_pair(*shape)
    workloads.time_gsvd(case, "gpu", "GSVD, ({:,} + {:,}) x {:,}".format(*shape), a, b)
    a = case.to_device(a)
    b = case.to_device(b)
    case.record.update(
        peer="SVD route", peer_seconds=time_call(lambda: compute_gsvd_by_two_svds(a, b), 2)[0]
    )


def test_disco(case):
    shape = [size // case.shrink for size in (5_000, 200_000, 100_000)]
    blocks = workloads.draw_omics_blocks(shape[0], shape[1:], 6)
    name = "DISCO, {:,} x ({:,} + {:,}), R = 6".format(*shape)
    result = workloads.time_decomposition(case, "gpu", name, mbgpu.disco, blocks, 6)
    np.testing.assert_array_equal(mbgpu.to_numpy(result.pattern), workloads.PATTERNS[6])


def test_pls(case):
    shape = [size // case.shrink for size in (100_000, 5_000, 1_000)]
    x, y = linked_compositions(shape[0], shape[1:], 10)
    workloads.time_pls(case, "gpu", "PLS, {:,} x ({:,}, {:,})".format(*shape), x, y, 10)
    if case.backend == "jax" and (module := peers.import_optional("ikpls.jax")):
        x = case.to_device(x)
        y = case.to_device(y)
        times = []
        for algorithm in (1, 2):
            model = module.PLS(
                algorithm, scale_X=False, scale_Y=False, dtype=np.dtype(case.dtype).type
            )

            def fit(model=model):
                model.fit(mbgpu.clr(x), mbgpu.clr(y), 10)
                checks.to_host_double(model.B[-1])

            times.append(time_call(fit, 3)[0])
        case.record.update(peer="ikpls on JAX", peer_seconds=min(times))


@pytest.mark.parametrize("size", [50, 100, 200, 400, 800])
@pytest.mark.parametrize("method", ["JADOC", "GSVD", "DISCO", "PLS"])
def test_crossover(case, method, size):
    """Measure the size from which this device is faster than NumPy on the same machine."""
    long_size = 50 * size // case.shrink
    size = max(size // case.shrink, 12)
    if method == "JADOC":
        function = mbgpu.jadoc
        arrays = [similar_matrices(10, size, 0.75)]
    elif method == "GSVD":
        function = mbgpu.gsvd
        arrays = workloads.draw_gsvd_pair(long_size, long_size, size)
    elif method == "DISCO":
        arrays = workloads.draw_omics_blocks(size, [long_size, long_size], 4)

        def function(*blocks):
            return mbgpu.disco(blocks, 4, shared="rows")
    else:
        arrays = linked_compositions(long_size, [size, size], 5)

        def function(x, y):
            return mbgpu.compositional_pls(x, y, 5)

    case.time(
        "crossover", f"{method}, short axis {size}, long axis {long_size:,}", function, *arrays
    )
    case.record["numpy"] = time_call(lambda: function(*arrays), 3)[0]
