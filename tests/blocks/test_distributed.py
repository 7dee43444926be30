import os

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.simulate import linked_compositions
from tests.blocks.test_storage import METHODS, assert_all_close, generate_blocks
from tests.planted import gaussian, with_spectrum

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
UNEVEN_CHUNKS = ((1, 1200, 99, 1700), (5, 7))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axis_step", [1, -1], ids=["tall", "wide"])
def test_dense_chunks_give_the_in_memory_result(client, method, axis_step):
    blocks = generate_blocks((3000, 12)[::axis_step])
    dask_input = (
        da.from_array(blocks[0], chunks=UNEVEN_CHUNKS[::axis_step]),
        da.from_array(blocks[1], chunks=500),
    )
    with mbgpu.memory_budget(1e6):
        assert_all_close(METHODS[method](*dask_input), METHODS[method](*blocks))


def to_sparse_dask(x, chunks):
    return da.from_array(scipy.sparse.csr_matrix(x), chunks=chunks, asarray=False)


@pytest.mark.parametrize("method", ["gsvd", "disco", "pls"])
@pytest.mark.parametrize("axis_step", [1, -1], ids=["tall", "wide"])
def test_sparse_chunks_give_the_in_memory_result(client, method, axis_step):
    blocks = generate_blocks((3000, 12)[::axis_step])
    dask_input = (
        to_sparse_dask(blocks[0], UNEVEN_CHUNKS[::axis_step]),
        to_sparse_dask(blocks[1], 1000),
    )
    with mbgpu.memory_budget(1e6):
        assert_all_close(METHODS[method](*dask_input), METHODS[method](*blocks))


def test_sparse_chunks_are_multiplied_as_sparse(rng, monkeypatch):
    x = scipy.sparse.random_array((12_000, 11_000), density=1e-3, random_state=rng, format="csr")
    x = x @ scipy.sparse.diags_array(1 + 30.0 * (np.arange(11_000) < 2))
    expected = mbgpu.SCA(2, shared="columns").fit([x]).shared_
    toarray = scipy.sparse.csr_array.toarray

    def densify_few_rows(matrix):
        assert min(matrix.shape) <= 2
        return toarray(matrix)

    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", densify_few_rows)
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        actual = mbgpu.SCA(2, shared="columns").fit([to_sparse_dask(x, (5000, -1))]).shared_
    assert_all_close([actual], [expected])


@pytest.mark.parametrize("sparse", [False, True])
def test_workers_compute_on_the_chosen_backend_in_float64(client, backend, sparse):
    if backend.name == "strict":
        pytest.skip("array-api-strict is not a backend= choice")
    blocks = generate_blocks((3000, 12))
    to_dask = to_sparse_dask if sparse else da.from_array
    dask_input = [to_dask(x, (1000, 12)) for x in blocks]
    device_spec = (backend.name, backend.device)
    actual = mbgpu.SCA(3, scale=True, backend=device_spec[0], device=device_spec[1]).fit(dask_input)
    assert_all_close([actual.shared_], [mbgpu.SCA(3, scale=True).fit(blocks).shared_], atol=1e-11)
    result = mbgpu.gsvd(*(mbgpu.stream(x, *device_spec) for x in dask_input))
    assert isinstance(result.u1, da.Array)
    assert_all_close([result.u1, backend.get(result.v)], mbgpu.gsvd(*blocks)[:5:4], atol=1e-10)


def test_large_results_are_lazy_and_accurate_at_condition_1e8(client, rng):
    right = with_spectrum(rng, 12, 12, np.geomspace(1, 1e-8, 12))
    a = gaussian(rng, 3000, 12) @ right
    b = gaussian(rng, 3000, 12) @ right
    with mbgpu.memory_budget(1e6):
        result = mbgpu.gsvd(da.from_array(a, chunks=UNEVEN_CHUNKS), da.from_array(b, chunks=400))
        fit = mbgpu.sca([da.from_array(a, chunks=UNEVEN_CHUNKS), b], 12, shared="columns")
    assert all(isinstance(x, da.Array) for x in (result.u1, result.u2, *fit.specific))
    u1 = result.u1.compute()
    assert_allclose(result.c, mbgpu.gsvd(a, b).c, atol=1e-7)
    assert_allclose((u1 * result.c) @ result.v.T, a, atol=1e-13)
    assert_allclose(u1.T @ u1, np.eye(12), atol=1e-10)
    expected = np.linalg.svdvals(np.vstack([a, b]))
    assert_allclose(np.linalg.norm(fit.shared, axis=0), expected, rtol=1e-7)


def test_result_is_unchanged_by_worker_failure(client, tmp_path):
    x, y = linked_compositions(3000, [12, 9], 3)
    read_log_path = tmp_path / "visits"
    killed_marker_path = tmp_path / "killed"

    def exit_in_second_pass(chunk):
        with read_log_path.open("a") as file:
            file.write(".")
        if read_log_path.stat().st_size > 8 and not killed_marker_path.exists():
            killed_marker_path.touch()
            os._exit(1)
        return chunk

    dask_input = da.from_array(x, chunks=(500, 12)).map_blocks(exit_in_second_pass, meta=x[:0])
    with mbgpu.memory_budget(1e6):
        assert_all_close(
            mbgpu.compositional_pls(dask_input, y, 3), mbgpu.compositional_pls(x, y, 3)
        )
    assert killed_marker_path.exists()
