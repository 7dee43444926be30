"""`--scheduler`: connecting to a Dask cluster, and converting tables to Dask arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from mbgpu._backends.registry import is_sparse

_NONZEROS_PER_SPARSE_CHUNK = 5_000_000
_CONNECTION_TIMEOUT_SECONDS = 15


def connect_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError(
            '--scheduler requires Dask: pip install "dask[array,distributed]"'
        ) from error
    return Client(address, timeout=_CONNECTION_TIMEOUT_SECONDS)


def to_dask_array(values: Any) -> Any:
    """Wrap a dense, sparse or file-backed matrix as a Dask array."""
    import dask.array

    if hasattr(values, "group"):
        raise ValueError("--scheduler does not support a sparse block with --backed; omit either.")
    if is_sparse(values):
        values = values.tocsr()
        chunk_rows = max(values.shape[0] * _NONZEROS_PER_SPARSE_CHUNK // max(values.nnz, 1), 1)
        return dask.array.from_array(values, chunks=(chunk_rows, -1), name=False, asarray=False)
    if isinstance(values, np.memmap) or hasattr(values, "file"):
        values = _FileArrayProxy(values)  # The workers read the file directly.
    meta = np.empty((0, 0), values.dtype)
    return dask.array.from_array(values, chunks="64 MiB", name=False, meta=meta)


class _FileArrayProxy:
    """A matrix in a .npy or HDF5 file, referenced by path since open files cannot be pickled."""

    ndim = 2

    def __init__(self, values: Any) -> None:
        is_npy = isinstance(values, np.memmap)
        self.shape = values.shape
        self.dtype = values.dtype
        self.path = Path(values.filename if is_npy else values.file.filename).resolve()
        self.hdf5_key = None if is_npy else values.name
        self.is_transposed = is_npy and np.load(self.path, mmap_mode="r").strides != values.strides

    def __getitem__(self, index: Any) -> Any:
        if self.hdf5_key is None:
            mapped = np.load(self.path, mmap_mode="r")
            return np.array((mapped.T if self.is_transposed else mapped)[index])
        import h5py

        with h5py.File(self.path) as file:
            return file[self.hdf5_key][index]
