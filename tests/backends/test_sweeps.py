"""Computation in row chunks on several threads matches the serial result."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import thread_pool
from mbgpu.simulate import linked_compositions


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(thread_pool, "use_single_blas_thread", lambda **_: nullcontext(3))
    for name, value in {"_CHUNK_BYTES": 2000, "_MIN_PARALLEL_MULTIPLICATIONS": 1}.items():
        monkeypatch.setattr(thread_pool, name, value)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("compositional", ["both", "y"])
@pytest.mark.parametrize("shape", [(1700, 30, 8), (20, 300, 40), (50, 9, 90), (3, 400, 5)], ids=str)
def test_chunked_pls_matches_serial_result(monkeypatch, shape, compositional, order):
    x, y = (np.asarray(b, order=order) for b in linked_compositions(shape[0], shape[1:], 2))
    x.flags.writeable = y.flags.writeable = False
    expected = mbgpu.compositional_pls(x, y, 2, compositional=compositional)
    use_small_chunks(monkeypatch)
    actual = mbgpu.compositional_pls(x, y, 2, compositional=compositional)
    for pair in zip(actual, expected, strict=True):
        assert_allclose(*pair, rtol=1e-8, atol=1e-10)


def test_zero_in_worker_chunk_raises_with_location_and_no_warning(monkeypatch):
    use_small_chunks(monkeypatch)
    x, y = linked_compositions(60, [9, 7], 2)
    x[58, 2] = 0
    with pytest.raises(ValueError, match="zero at row 58, column 2"):
        mbgpu.compositional_pls(x, y, 2)
    assert thread_pool.get_thread_pool().n_threads == 1
