"""Headline cases on PyTorch and XLA, each against NumPy in the same run; the commands on JAX."""

import pytest

import mbgpu
from benchmarks import bench_real, workloads
from mbgpu.simulate import linked_compositions, similar_matrices


@pytest.fixture(params=["torch", "jax"])
def backend_case(case, request):
    pytest.importorskip(request.param)
    case.backend = request.param
    return case


@pytest.mark.parametrize("shape", [(20_000, 10_000, 500), (3_500, 3_000, 1_200)], ids=str)
def test_gsvd(backend_case, shape):
    name = "GSVD, ({:,} + {:,}) x {:,}".format(*shape)
    workloads.time_gsvd(
        backend_case, backend_case.backend, name, *workloads.draw_gsvd_pair(*shape, seed=7)
    )


@pytest.mark.parametrize("method", ["SCA", "DISCO"])
def test_components(backend_case, method):
    blocks = workloads.draw_omics_blocks(500, [30_000, 20_000], 4)
    name = f"{method}, 500 x 50,000, R = 4"
    function = getattr(mbgpu, method.lower())
    workloads.time_decomposition(backend_case, backend_case.backend, name, function, blocks, 4)


def test_jadoc(backend_case):
    matrices = similar_matrices(10, 500, 0.5, seed=7)
    workloads.time_jadoc(
        backend_case, backend_case.backend, "JADOC, N = 500, K = 10", matrices, None
    )


def test_pls(backend_case):
    x, y = linked_compositions(500, (5_000, 1_000), 10, seed=7)
    workloads.time_pls(backend_case, backend_case.backend, "PLS, 500 x (5,000, 1,000)", x, y, 10)


@pytest.mark.skipif(not bench_real.DATA_DIRECTORY.is_dir(), reason="data not found; set MBGPU_DATA")
@pytest.mark.parametrize("command", ["disco", "gsvd", "sca-ind", "pls", "jadoc", "apply", "demo"])
def test_command(case, tmp_path, command):
    pytest.importorskip("jax")
    case.backend = "jax"
    bench_real.test_command(case, tmp_path, command)
    case.record["group"] += " on JAX"
