"""Calling the library on one backend with NumPy arguments and results."""

import warnings

import array_api_compat
import numpy as np
import pytest

import mbgpu

OPTIONAL = ["anndata", "array_api_strict", "dask", "distributed", "h5py", "jax", "mudata"]
OPTIONAL += ["openpyxl", "polars", "torch", "xarray", "zarr"]
PLACES = [
    "numpy:cpu",
    "torch:cpu",
    "jax:cpu",
    "strict:device1",
    "cupy:cuda",
    "torch:cuda",
    "jax:cuda",
]


class Backend:
    def __init__(self, place):
        self.name, self.device = place.split(":", 1)
        try:
            self.example = self.put(np.zeros(1, np.float32))
        except (ImportError, ValueError):
            pytest.skip(f"{place} is not available")

    def put(self, x):
        if isinstance(x, list):
            return [self.put(each) for each in x]
        if not isinstance(x, np.ndarray):
            return x
        if self.name == "strict":
            import array_api_strict as xp

            return xp.asarray(x.copy(), device=xp.Device(self.device))
        return mbgpu.asarray(x.copy(), backend=self.name, device=self.device)

    def put_sparse(self, x):
        """A dense NumPy matrix in this library's own sparse form."""
        if self.name == "torch":
            with warnings.catch_warnings(action="ignore"):
                return self.put(x).to_sparse_csr()
        if self.name == "jax":
            import jax.experimental.sparse

            with jax.enable_x64(True):
                return jax.experimental.sparse.BCOO.fromdense(self.put(x))
        if self.name == "cupy":
            import cupyx.scipy.sparse

            return cupyx.scipy.sparse.csr_matrix(self.put(x))
        pytest.skip("no sparse form of its own")

    def get(self, x):
        """A result on the host, after checking that it had the inputs' library and device."""
        if isinstance(x, list):
            return [self.get(each) for each in x]
        if type(x).__name__ in ("Convergence", "RankedPattern"):
            return x
        if isinstance(x, tuple):
            return type(x)(*map(self.get, x))
        if isinstance(x, np.generic) or not array_api_compat.is_array_api_obj(x):
            return x
        assert type(x) is type(self.example)
        assert array_api_compat.device(x) == array_api_compat.device(self.example)
        return mbgpu.to_numpy(x)

    def run(self, function, *args, **kwargs):
        """Call `function` here, and check that it left its arguments alone."""
        placed = self.put(list(args))
        result = function(*placed, **{name: self.put(each) for name, each in kwargs.items()})
        for before, after in zip(args, placed, strict=True):
            pairs = (
                zip(before, after, strict=True) if isinstance(before, list) else [(before, after)]
            )
            for old, new in pairs:
                if isinstance(old, np.ndarray):
                    np.testing.assert_array_equal(mbgpu.to_numpy(new), old)
        return self.get(result)
