"""Every storage type gives the results of the same data in one dense array."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._blocks import validate_blocks
from mbgpu.simulate import linked_blocks, linked_compositions
from tests.planted import gaussian, with_spectrum

METHODS = {
    "gsvd": lambda a, b: mbgpu.gsvd(a, b)[:5],
    "adapted gsvd": lambda a, b: mbgpu.gsvd(a, b, rank=3)[:5],
    "sca": lambda *x: mbgpu.sca(x, 3, shared="columns")[::2],
    "disco": lambda *x: mbgpu.disco(x, 3, shared="rows")[:3:2],
    "sca_ind": lambda a, b: mbgpu.sca_ind([a, b, a], 2, shared="rows")[:3:2],
    "common_factors": lambda *x: mbgpu.common_factors(x, 3, shared="columns")[:3:2],
    "pls": lambda x, y: mbgpu.compositional_pls(x, y, 3, compositional="none"),
}


def generate_blocks(shape):
    blocks = linked_blocks(shape[0], [shape[1]] * 2, [[1, 1, 0], [1, 0, 1]], noise=0.1)
    return [np.where(np.abs(block) > 0.5, block, 0) for block in blocks]


def assert_all_close(actual, expected, atol=1e-7):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(
            mbgpu.to_numpy(actual_array), expected_array, atol=atol * np.abs(expected_array).max()
        )


@pytest.fixture
def store_array(tmp_path):
    open_files = []

    def store(storage, x):
        path = tmp_path / f"{len(open_files)}.h5ad"
        if storage in ("csr", "csc", "coo"):
            return scipy.sparse.csr_matrix(x).asformat(storage)
        if storage == "zarr":
            return pytest.importorskip("zarr").array(x, chunks=(700, 9))
        if storage == "memmap":
            open_files.append(None)
            np.save(path.with_suffix(".npy"), x)
            return np.load(path.with_suffix(".npy"), mmap_mode="r")
        if storage == "hdf5":
            open_files.append(pytest.importorskip("h5py").File(path, "w"))
            return open_files[-1].create_dataset("x", data=x, chunks=(10, 10))
        stored = x if storage == "backed" else store(storage.removeprefix("backed "), x)
        anndata = pytest.importorskip("anndata")
        anndata.AnnData(stored).write_h5ad(path)
        data = anndata.read_h5ad(path, backed="r")
        open_files.append(data.file)
        return data

    yield store
    for file in filter(None, open_files):
        file.close()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(3000, 12), (12, 3000)], ids=str)
@pytest.mark.parametrize(
    "storage", ["csr", "csc", "coo", "memmap", "hdf5", "zarr", "backed", "backed csr", "backed csc"]
)
def test_storage_does_not_change_the_result(store_array, storage, shape, method):
    blocks = generate_blocks(shape)
    expected = METHODS[method](*blocks)
    with mbgpu.memory_budget(1e6):
        assert_all_close(
            METHODS[method](*(store_array(storage, block) for block in blocks)), expected
        )


@pytest.mark.parametrize("storage", ["hdf5", "csr"])
@pytest.mark.parametrize("method", ["gsvd", "disco", "pls"])
def test_streaming_to_a_device_matches_in_memory_result(backend, store_array, storage, method):
    if backend.name == "strict":
        pytest.skip("array-api-strict is not a backend= choice")
    blocks = generate_blocks((3000, 12))
    streams = [mbgpu.stream(store_array(storage, x), backend.name, backend.device) for x in blocks]
    with mbgpu.memory_budget(1e6):
        assert_all_close(backend.get(list(METHODS[method](*streams))), METHODS[method](*blocks))


def test_native_sparse_input_matches_dense(backend):
    blocks = generate_blocks((3000, 12))
    sparse = [backend.put_sparse(x) for x in blocks]
    assert_all_close(backend.get(list(METHODS["disco"](*sparse))), METHODS["disco"](*blocks))


def test_rows_of_a_sparse_block_on_disk_stay_sparse(store_array, rng):
    x = generate_blocks((30_000, 12))[0]
    rows = np.sort(rng.choice(20_000, 5000, replace=False))
    with mbgpu.memory_budget(1e6):
        selection = validate_blocks({"x": store_array("backed csr", x)}, None)[0].take(rows)
        assert selection.sparse
        assert_allclose(selection.matmat(np.eye(12)), x[rows])
        assert_allclose(selection.to_dense(slice(900, 4000), slice(2, 5)), x[rows[900:4000], 2:5])


def test_streamed_log_ratios_match_and_error_locates_zero(store_array):
    x, y = linked_compositions(3000, [12, 9], 3)
    expected = mbgpu.compositional_pls(x, y, 3)
    with mbgpu.memory_budget(1e6):
        assert_all_close(mbgpu.compositional_pls(store_array("hdf5", x), y, 3), expected)
        x[2900, 4] = 0
        with pytest.raises(ValueError, match="zero at row 2900, column 4"):
            mbgpu.compositional_pls(store_array("hdf5", x), y, 3)


def test_ill_conditioned_gsvd_is_accurate_in_chunks(store_array, rng):
    right = with_spectrum(rng, 12, 12, np.geomspace(1, 1e-11, 12))
    a = gaussian(rng, 3000, 12) @ right
    b = gaussian(rng, 2000, 12) @ right
    with mbgpu.memory_budget(1e6):
        result = mbgpu.gsvd(store_array("hdf5", a), store_array("hdf5", b))
    assert_allclose((result.u1 * result.c) @ result.v.T, a, atol=1e-13)
    assert_allclose(result.u2.T @ result.u2, np.eye(12), atol=1e-10)


def test_large_sparse_block_is_never_densified(rng):
    blocks = [
        scipy.sparse.random_array((20_000, 15_000), density=5e-4, random_state=rng)
        for _ in range(2)
    ]
    tracemalloc.start()
    scores = mbgpu.sca(blocks, 2, shared="rows").shared
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    products = sum(block @ (block.T @ scores) for block in blocks)
    assert_allclose(products / np.linalg.norm(products, axis=0), scores, atol=1e-9)
    assert peak_bytes < 20_000 * 15_000 * 8 / 20


def test_memory_error_suggests_rank_option():
    block = scipy.sparse.eye_array(200_000, format="csr")
    with pytest.raises(mbgpu.DeviceMemoryError, match=r"needs about 3,520\.0 GB.*pass rank="):
        mbgpu.gsvd(block, block)
