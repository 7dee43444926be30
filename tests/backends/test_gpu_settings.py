"""Settings and transfers that exist only on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mbgpu
from mbgpu._backends import entry_point, get_backend
from mbgpu._backends.execution import fits_on_device

requires_cupy = pytest.mark.parametrize("backend", ["cupy:cuda"], indirect=True)


@requires_cupy
def test_cupy_tf32_is_suspended_for_the_call(backend, rng):
    from cupy._core import _routines_linalg as compute_types

    host_matrix = rng.standard_normal((512, 512)).astype(np.float32)
    matrix = backend.put(host_matrix)
    expected = host_matrix.astype(float) @ host_matrix
    previous_type = compute_types.get_compute_type(np.float32)
    compute_types.set_compute_type(np.float32, compute_types.COMPUTE_TYPE_TF32)  # CUPY_TF32=1
    try:
        product = entry_point(lambda x: x @ x)(matrix)
        assert compute_types.get_compute_type(np.float32) == compute_types.COMPUTE_TYPE_TF32
    finally:
        compute_types.set_compute_type(np.float32, previous_type)
    assert np.abs(backend.get(product) - expected).max() < 1e-3  # TF32 gives 3e-2.


@requires_cupy
def test_cupy_memory_limit_bounds_capacity_and_free_memory(backend):
    import cupy

    pool = cupy.get_default_memory_pool()
    adapter = get_backend(backend.example)
    previous_limit = pool.get_limit()
    limit = pool.used_bytes() + 10**8
    pool.set_limit(limit)  # As CUPY_GPU_MEMORY_LIMIT does
    try:
        assert adapter.get_total_memory(backend.example) == limit
        assert fits_on_device(10**7, backend.example)
        assert not fits_on_device(10**8, backend.example)
    finally:
        pool.set_limit(previous_limit)


@requires_cupy
def test_cupy_counts_the_free_bytes_of_another_pool(backend, monkeypatch):
    import cupy

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(10**8)
    monkeypatch.setattr(type(get_backend(backend.example)), "get_free_memory", lambda *_: 0)
    assert not fits_on_device(10**7, backend.example)
    with cupy.cuda.using_allocator(pool.malloc):
        assert fits_on_device(10**7, backend.example)
        assert not fits_on_device(10**8, backend.example)


@pytest.mark.parametrize("backend", ["torch:cuda"], indirect=True)
def test_large_uploads_keep_values_and_layout(backend, rng):
    matrix = rng.standard_normal((5001, 2000))
    for values in (matrix, matrix.T, matrix.ravel(), matrix[:, :1500], matrix.reshape(3, -1, 8)):
        assert_array_equal(backend.get(mbgpu.asarray(values, "torch", "cuda")), values)
    assert mbgpu.asarray(matrix.T, "torch", "cuda").mT.is_contiguous()
