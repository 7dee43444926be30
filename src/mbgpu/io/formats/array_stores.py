"""NumPy files, HDF5 files and Zarr stores, including those of AnnData and MuData objects."""

import importlib
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray

from mbgpu._validation.names import format_names
from mbgpu.io.formats import limits
from mbgpu.io.formats.base import Annotated, TableError

_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")  # Of format versions 3 and 2.


def read_npy(path: Path) -> NDArray[Any]:
    """Memory-map an array without reading it."""
    return _validate_array(np.lib.format.open_memmap(path, mode="r"), "the array")


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    """Read every array of an archive."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        limits.check_archive(zipfile.ZipFile(file), limits.MAX_UNCHECKED_ARRAY_BYTES)
        if {"format", "shape", "data"} <= set(archive):
            raise TableError(
                "the file holds the arrays of a SciPy sparse matrix. Save the matrix as .h5ad or "
                ".mtx."
            )
        return {name: _validate_array(archive[name], f"array {name!r}") for name in archive}


def _validate_array(array: NDArray[Any], description: str) -> NDArray[Any]:
    """Check the dtype and dimensions of `array`, and return a 1-D array as a column."""
    if array.dtype.kind not in "biufc":
        raise TableError(f"{description} holds {array.dtype} values. Save arrays of numbers only.")
    if not 1 <= array.ndim <= 3:
        raise TableError(
            f"{description} has {array.ndim} dimensions. Save a column, a matrix or a stack of "
            "matrices."
        )
    return array[:, None] if array.ndim == 1 else array


def _import_dependency(module_name: str, path: Path) -> ModuleType:
    """Import an optional module that reading `path` requires, or name the package to install."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        packages = "anndata mudata" if module_name in ("anndata", "mudata") else module_name
        raise ImportError(
            f"{path}: reading this file requires {module_name}. Run `pip install {packages}`."
        ) from error


@contextmanager
def open_hdf5(path: Path, stream: IO[bytes] | None = None) -> Iterator[Any]:
    """Open `stream`, or else `path`, and check the datasets' sizes against the size of `path`."""
    h5py = _import_dependency("h5py", path)
    byte_counts = []
    with h5py.File(stream or path, "r") as file:
        file.visititems(lambda _, item: byte_counts.append(getattr(item, "nbytes", 0)))
        limits.check_compression_ratio(
            sum(byte_counts), path.stat().st_size, limits.MAX_UNCHECKED_ARRAY_BYTES
        )
        yield file


def read_hdf5_list(dataset: Any) -> list[Any]:
    """Return the values of `dataset` as a list, with strings decoded as UTF-8."""
    if dataset.dtype.kind in "OS":
        dataset = dataset.asstr("utf-8")
    return dataset[()].tolist()


def read_hdf5_csr(group: Any, shape: tuple[int, int]) -> Any:
    """Return the CSR matrix whose `data`, `indices` and `indptr` are in `group`."""
    arrays = tuple(group[key][()] for key in ("data", "indices", "indptr"))
    matrix = scipy.sparse.csr_matrix(arrays, shape)
    matrix.check_format()  # An index out of range would crash a later product.
    return matrix


def read_h5ad(path: Path, backed: bool) -> Annotated:
    """Read an AnnData, leaving its matrix on disk if `backed`."""
    data = _read_scverse_file("anndata", "read_h5ad", path, backed)
    return _wrap_anndata(data, data.obs, "the AnnData")


def read_h5mu(path: Path, backed: bool) -> dict[str, Annotated]:
    """Read the AnnData of each modality."""
    data = _read_scverse_file("mudata", "read_h5mu", path, backed)
    return _wrap_modalities(data.mod, data.obs)


@contextmanager
def ignore_name_warnings() -> Iterator[None]:
    """Suppress warnings of repeated names. Features may repeat, and samples are checked later."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(not unique|[Dd]uplicated|same name|intersecting)")
        yield


def _read_scverse_file(module_name: str, function_name: str, path: Path, backed: bool) -> Any:
    read_file = getattr(_import_dependency(module_name, path), function_name)
    with open_hdf5(path), ignore_name_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)  # MuData warns of its defaults.
        return read_file(path, backed="r" if backed else None)


def _wrap_modalities(
    modalities: Mapping[str, Any], joint_obs: pd.DataFrame
) -> dict[str, Annotated]:
    """Return a block for each modality, with `joint_obs` added to its sample annotations."""
    blocks = {}
    for name, data in modalities.items():
        aligned_obs = joint_obs[~joint_obs.index.duplicated()].reindex(data.obs_names)
        modality_obs = data.obs.drop(columns=aligned_obs.columns, errors="ignore")
        obs = pd.concat([aligned_obs, modality_obs], axis=1)
        blocks[name] = _wrap_anndata(data, obs, f"modality {name!r}")
    return blocks


def _wrap_anndata(data: Any, obs: pd.DataFrame, description: str) -> Annotated:
    has_matrix = "X" in data.file if data.isbacked else data.X is not None
    if not has_matrix and not data.layers:
        raise TableError(f"{description} has neither a matrix X nor a layer.")
    return Annotated(data, obs, data.var)


def is_zarr_store(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _ZARR_METADATA_FILES)


def read_zarr(path: Path, backed: bool) -> dict[str, Annotated]:
    """Read an array or an AnnData as the block "", or each modality of a MuData.

    With `backed`, matrices and layers stay on disk.
    """
    zarr = _import_dependency("zarr", path)
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        is_lazy = backed and root.ndim == 2
        if not is_lazy:
            _check_zarr_size(path, root.nbytes)
        return {"": Annotated(_validate_array(root if is_lazy else root[...], "the array"))}
    if not ("obs" in root and "var" in root):
        raise TableError(
            f"the store is a Zarr group of {format_names(sorted(root))}, not an AnnData or a "
            "MuData. To read one of its arrays, name that subdirectory."
        )
    if not backed:
        members = (member for _, member in root.members(max_depth=None))
        _check_zarr_size(path, sum(getattr(member, "nbytes", 0) for member in members))
    anndata = _import_dependency("anndata", path)
    with ignore_name_warnings():
        if "mod" not in root:
            data = _read_zarr_anndata(anndata, root, backed)
            return {"": _wrap_anndata(data, data.obs, "the AnnData")}
        group = root["mod"]
        names = dict.fromkeys([*group.attrs.get("mod-order", ()), *sorted(group)])
        modalities = {
            name: _read_zarr_anndata(anndata, group[name], backed)
            for name in names
            if name in group
        }
        return _wrap_modalities(modalities, anndata.io.read_elem(root["obs"]))


def _check_zarr_size(path: Path, byte_count: int) -> None:
    stored_bytes = sum(file.stat().st_size for file in path.rglob("*"))
    limits.check_compression_ratio(byte_count, stored_bytes, limits.MAX_UNCHECKED_ARRAY_BYTES)


def _read_zarr_anndata(anndata: Any, group: Any, backed: bool) -> Any:
    if not backed:
        return anndata.read_zarr(group)

    def open_matrix(element: Any) -> Any:
        is_sparse = element.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")
        return anndata.io.sparse_dataset(element) if is_sparse else element

    layers = group["layers"].members() if "layers" in group else ()
    return anndata.AnnData(
        open_matrix(group["X"]) if "X" in group else None,
        anndata.io.read_elem(group["obs"]),
        anndata.io.read_elem(group["var"]),
        layers={name: open_matrix(layer) for name, layer in layers},
    )
