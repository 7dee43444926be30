import numpy as np
import pytest

import mbgpu
from mbgpu._backends import cholesky, eigh, entry_point, get_backend, qr, svd


@pytest.mark.parametrize("factorization", [eigh, svd, qr])
def test_failed_factorization_raises(backend, factorization):
    matrix = np.eye(3) + 1
    matrix[0, 0] = np.nan
    with pytest.raises(mbgpu.FactorizationError, match=factorization.__name__):
        backend.run(entry_point(factorization), matrix)


@pytest.mark.parametrize("diagonal_entry", [-1, 0, np.nan])
def test_cholesky_returns_none_unless_positive_definite(backend, diagonal_entry):
    assert backend.run(entry_point(cholesky), np.diag([1.0, diagonal_entry, 1.0])) is None


def test_out_of_memory_error_gives_size_and_hints(backend, monkeypatch):
    def allocate_a_petabyte(blocks, *_):
        x = blocks[0].prototype
        # JAX on a GPU reports a failed allocation only when a value is read.
        return float(get_backend(x).xp.ones((2**47,), dtype=x.dtype, device=x.device)[0])

    monkeypatch.setattr("mbgpu.methods.gsvd.generate_reductions", allocate_a_petabyte)
    with pytest.raises(mbgpu.DeviceMemoryError, match=r"needs about 1 MB.*rank=.*float32"):
        backend.run(mbgpu.gsvd, np.ones((4, 2)), np.ones((4, 2)))


def test_job_exceeding_device_memory_raises_before_computing(monkeypatch):
    monkeypatch.setattr("mbgpu._backends.base.Backend.get_total_memory", lambda self, x: 10**8)
    block = np.full((2000, 2000), np.nan)
    with pytest.raises(mbgpu.DeviceMemoryError, match=r"too large.*0\.1 GB.*352 MB.*rank="):
        mbgpu.gsvd(block, block)


def test_warning_points_at_the_caller_once_dynamo_is_imported():
    pytest.importorskip("torch._dynamo")
    with pytest.warns(mbgpu.RankWarning) as caught:
        mbgpu.sca([np.ones((4, 3))], 2, shared="rows")
    assert caught[0].filename == __file__
