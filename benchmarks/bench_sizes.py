"""JADOC's time against N and K, up to sizes that only a GPU reaches."""

import pytest

from benchmarks import workloads
from benchmarks.bench_gpu import draw_host_matrices


@pytest.mark.parametrize(
    ("size", "n_matrices"),
    [(n, k) for n in (256, 512, 1024, 2048) for k in (10, 32)] + [(4096, 10), (8192, 10)],
)
def test_jadoc(case, size, n_matrices):
    size //= case.shrink
    name = f"JADOC, N = {size:,}, K = {n_matrices}"
    workloads.time_jadoc(case, "scaling", name, draw_host_matrices(case, size, n_matrices), None)
