import subprocess
import sys

import numpy as np
import pytest

import mbgpu
from mbgpu._backends.registry import resolve_device_spec


def test_importing_loads_no_framework():
    heavy_modules = "{'torch', 'jax', 'cupy', 'pandas', 'sklearn', 'matplotlib', 'scipy', 'dask'}"
    code = f"import sys, mbgpu, mbgpu.cli; print(sorted({heavy_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_arrays_move_between_backends_unchanged(backend, rng, target):
    pytest.importorskip(target)
    x = rng.standard_normal((3, 4))
    np.testing.assert_array_equal(mbgpu.to_numpy(mbgpu.asarray(backend.put(x), target)), x)


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_asarray_accepts_read_only_reversed_big_endian_input(target):
    pytest.importorskip(target)
    x = np.arange(6.0, dtype=">f8").reshape(2, 3)[::-1]
    x.flags.writeable = False
    np.testing.assert_array_equal(mbgpu.to_numpy(mbgpu.asarray(x, target)), x)


def test_unknown_backend_or_device_error_names_the_value():
    with pytest.raises(ValueError, match="'numpy', 'cupy', 'torch', 'jax', not 'tensorflow'"):
        mbgpu.asarray([1], "tensorflow")
    with pytest.raises(ValueError, match="'cuda' is not available on the numpy backend"):
        mbgpu.asarray([1], "numpy", "cuda")
    with pytest.raises(ValueError, match="No installed backend has the device 'cuda:99'"):
        resolve_device_spec(None, "cuda:99")
    assert resolve_device_spec(None, None) == ("numpy", "cpu")
    assert resolve_device_spec("numpy", "auto") == ("numpy", "cpu")
