"""The number and size of transfers between the host and a simulated device."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._blocks import validate_blocks
from mbgpu.simulate import linked_blocks
from tests.backend import Backend
from tests.calls import CALLS, ESTIMATORS

# The maximum numbers of uploads and host reads of one call on device arrays.
MAX_TRANSFER_COUNTS = {
    "gsvd": (20, 40),
    "adapted gsvd": (20, 50),
    "gsvdvals": (20, 40),
    "clr": (0, 1),
    "sca": (5, 25),
    "disco": (20, 70),
    "hogsvd": (10, 40),
    "sca_ind": (20, 200),
    "common_factors": (200, 200),
    "rotate_to_target": (3, 15),
    "jadoc": (80, 70),
    "ajd": (20, 70),
    "pls": (10, 50),
}


@pytest.mark.parametrize("name", CALLS)
def test_function_stays_within_transfer_limits(name, simulated):
    function, arrays = CALLS[name](0)
    tensors = [mbgpu.asarray(x, "torch") for x in arrays]
    with simulated:
        function(*tensors)
    assert len(simulated.uploads) <= MAX_TRANSFER_COUNTS[name][0]
    assert len(simulated.reads) <= MAX_TRANSFER_COUNTS[name][1]
    assert sum(simulated.uploads + simulated.reads) < sum(x.nbytes for x in arrays)


@pytest.mark.parametrize("block_count", [2, 3])
def test_large_hogsvd_is_solved_on_the_device(block_count, simulated, rng):
    blocks = [rng.standard_normal((400, 150)) for _ in range(block_count)]
    tensors = [mbgpu.asarray(block, "torch") for block in blocks]
    with simulated:
        result = mbgpu.hogsvd(tensors, shared="columns")
    assert sum(simulated.reads) < 150 * 150 * 8 / 4
    expected = mbgpu.hogsvd(blocks, shared="columns")
    assert_allclose(result.distinctiveness, expected.distinctiveness, atol=1e-12)
    assert_allclose(result.shared, expected.shared, atol=1e-6)


def test_looping_factorizations_count_one_launch_per_matrix(simulated):
    torch = pytest.importorskip("torch")
    for factorize, size, expected_count in [
        (torch.linalg.qr, 4, 6),
        (torch.linalg.svd, 4, 6),
        (torch.linalg.eigh, 33, 6),
        (torch.linalg.eigh, 32, 1),
    ]:
        matrices = torch.ones(2, 3, size, size)
        simulated.operations = 0
        with simulated:
            factorize(matrices)
        assert simulated.operations == expected_count


def generate_thresholded_blocks(n_samples, widths):
    blocks = linked_blocks(n_samples, widths, [[1, 1, 0], [1, 0, 1]], noise=0.1)
    return [np.where(x > 0.8, x, 0) for x in blocks]


def count_bytes(x):
    return x.data.nbytes + x.indices.nbytes if scipy.sparse.issparse(x) else x.nbytes


@pytest.fixture
def store_array(tmp_path):
    def store(storage, x):
        if storage != "memmap":
            return x if storage == "array" else scipy.sparse.csr_array(x)
        path = tmp_path / f"{x.shape[1]}.npy"
        np.save(path, x)
        return np.load(path, mmap_mode="r")

    return store


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("storage", ["array", "memmap", "sparse"])
def test_input_within_budget_is_uploaded_once(name, storage, store_array, simulated):
    blocks = generate_thresholded_blocks(2000, [200, 150])
    inputs = [store_array(storage, x) for x in blocks]
    with simulated:
        actual = ESTIMATORS[name](inputs, backend="torch")
    n_bytes = sum(map(count_bytes, inputs))
    assert n_bytes <= sum(simulated.uploads) < 1.5 * n_bytes
    assert sum(simulated.reads) < 0.6 * n_bytes
    assert_allclose(actual, ESTIMATORS[name](blocks), atol=1e-6 * np.abs(actual).max())


@pytest.mark.parametrize("storage", ["array", "sparse"])
def test_input_above_budget_is_uploaded_in_chunks(storage, store_array, simulated):
    blocks = generate_thresholded_blocks(2000, [200, 150])
    inputs = [store_array(storage, x) for x in blocks]
    with simulated, mbgpu.memory_budget(1e6):
        actual = ESTIMATORS["SCA"](inputs, backend="torch")
    assert max(simulated.uploads) < 1e6 / 4
    assert_allclose(actual, ESTIMATORS["SCA"](blocks), atol=1e-9)


@pytest.mark.parametrize("shape", [(3000, [1500, 1200]), (2000, [200, 150]), (400, [2000, 1500])])
def test_sparse_input_on_the_device_stays_there(shape, simulated):
    blocks = generate_thresholded_blocks(*shape)
    sparse = [Backend("torch:cpu").put_sparse(x) for x in blocks]
    with simulated:
        actual = mbgpu.SCA(3, scale=True).fit(sparse).shared_
    n_bytes = sum(x.values().nbytes for x in sparse)
    assert sum(simulated.uploads) + sum(simulated.reads) < n_bytes / 2
    assert simulated.sparse_product_count > 4
    assert_allclose(actual, mbgpu.SCA(3, scale=True).fit(blocks).shared_, atol=1e-9)


def test_streamed_sparse_chunks_use_a_native_transposed_product(simulated, monkeypatch):
    """PyTorch is patched to imitate CuPy, the only backend with that product."""
    chunk_shapes = []

    def multiply_transposed(adapter, csr_arrays, shape, dense):
        chunk_shapes.append(shape)
        return adapter.build_csr_matmat(*csr_arrays, shape)(torch.eye(shape[1]).double()).mT @ dense

    torch = pytest.importorskip("torch")
    backend_class = type(mbgpu._backends.get_backend(torch.ones(1)))
    monkeypatch.setattr(backend_class, "multiply_sparse_transposed", multiply_transposed)
    dense_block = generate_thresholded_blocks(2000, [200, 150])[0]
    source = mbgpu.stream(scipy.sparse.csr_array(dense_block), "torch")
    with mbgpu.memory_budget(1e6):
        (block,) = validate_blocks({"x": source}, None)
        product = block.rmatmat(torch.ones(2000, 1).double())
    assert len(chunk_shapes) > 1
    assert_allclose(product[:, 0], dense_block.sum(axis=0))


@pytest.mark.parametrize("density", [0, 0.2])
@pytest.mark.parametrize("native", [False, True])
def test_sparse_block_passes_on_device_match_dense(backend, native, density, rng, monkeypatch):
    if backend.name in ("numpy", "strict"):
        pytest.skip("no native sparse format")
    monkeypatch.setattr(
        type(mbgpu._backends.get_backend(backend.example)), "is_on_cpu", lambda *_: False
    )
    x = rng.standard_normal((9, 7)) * (rng.uniform(size=(9, 7)) < density)
    x[[0, 4, 8]] = 0
    x[:, [0, 6]] = 0
    host_source = mbgpu.stream(scipy.sparse.coo_array(x), backend.name, backend.device)
    rows = np.array([5, 0, 5, 2])
    columns = np.array([6, 3, 1])

    @mbgpu._backends.entry_point
    def run_passes(source, right, left):
        (block,) = validate_blocks({"x": source}, None)
        assert block.norm == pytest.approx(np.linalg.norm(x))
        return [
            block.matmat(right),
            block.rmatmat(left),
            block.to_dense(slice(2, 6)),
            block.to_dense(slice(1, 8), slice(2, 4)),
            block.take(rows).take_columns(columns).to_dense(),
            block.compute_column_means(),
            block.transposed().compute_column_sums_of_squares(left[:, 0]),
        ]

    right = rng.standard_normal((7, 2))
    left = rng.standard_normal((9, 2))
    actual = run_passes(
        backend.put_sparse(x) if native else host_source, *backend.put([right, left])
    )
    expected = [x @ right, x.T @ left, x[2:6], x[1:8, 2:4], x[rows][:, columns], x.mean(axis=0)]
    expected.append(np.sum((x - left[:, :1]) ** 2, axis=1))
    for pair in zip(backend.get(actual), expected, strict=True):
        assert_allclose(*pair, atol=1e-14)
