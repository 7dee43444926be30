"""Validation of input blocks, and selection of the `Block` class for their storage type."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from mbgpu._backends import (
    asarray,
    get_backend,
    get_itemsize,
    get_namespace,
    is_array,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import create_prototype, is_double, zeros
from mbgpu._backends.execution import fits_on_device
from mbgpu._backends.registry import (
    get_device_spec,
    get_sparse_prototype,
    is_host_sparse,
    is_sparse,
    resolve_device_spec,
)
from mbgpu._blocks.base import ALL, Block
from mbgpu._blocks.dense import CastBlock, DenseBlock, StreamedBlock
from mbgpu._blocks.jit import precompute_norms
from mbgpu._blocks.runner import concatenate_chunks
from mbgpu._blocks.views import divide_block
from mbgpu._types import Array, Shared
from mbgpu._validation.arguments import check_choice, check_matrix, validate_arrays
from mbgpu._validation.labeled_arguments import align_blocks_by_name, split_labels


class DeviceSource:
    """A data `source`, with a `prototype` of the backend and device to compute on."""

    def __init__(self, source: Any, prototype: Array, label_table: Any = None) -> None:
        self.source = source
        self.prototype = prototype
        self.shape = source.shape
        self.label_table = label_table


class _HostPrototype:
    """The prototype of host data, which take the backend and device of the other arguments."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.zeros((1, 1), self.dtype)


def get_prototype(x: Any) -> Any:
    """Return a small array with the device and dtype of `x`, or None if `x` is dense in memory."""
    if isinstance(x, Block | DeviceSource):
        return x.prototype
    if is_dask_array(x):
        return get_prototype(x._meta) if is_sparse(x._meta) else x._meta
    if (sparse_prototype := get_sparse_prototype(x)) is not None:
        return sparse_prototype
    is_on_disk = not is_array(x) and hasattr(x, "dtype") and hasattr(x, "chunks")
    return _HostPrototype(x.dtype) if is_host_sparse(x) or is_on_disk else None


def wrap_stored_block(x: Any, prototype: Array) -> Block:
    x = x.source if isinstance(x, DeviceSource) else x
    if isinstance(x, Block):
        return x
    if is_dask_array(x):
        from mbgpu._blocks.distributed import create_dask_block

        return create_dask_block(x, prototype)
    if is_sparse(x) or is_host_sparse(x):
        from mbgpu._blocks.sparse import create_sparse_block

        return create_sparse_block(x, prototype)
    block = StreamedBlock(x, prototype)
    n_bytes = math.prod(x.shape) * get_itemsize(prototype)
    if get_backend(prototype).is_on_cpu(prototype) or not fits_on_device(n_bytes, prototype):
        return block
    chunks = (block.read(rows, ALL) for rows in block.get_row_chunks())
    return DenseBlock(concatenate_chunks(chunks, block.shape[0]))


def stream(x: Any, backend: str | None = None, device: str | None = None) -> DeviceSource:
    """Mark a block to be computed on `device`: uploaded once if it fits, or else in chunks.

    Parameters
    ----------
    x : block
        A NumPy array, a memory map, an HDF5, Zarr or Dask array, a sparse matrix, or an AnnData,
        backed or not.
    backend, device : str, optional
        Where to compute, as in `asarray`. The device "auto" takes a GPU if there is one.

    Returns
    -------
    block
        To pass to any method in place of `x`. `memory_budget` sets the size of its chunks.

    Examples
    --------
    >>> import mbgpu
    >>> mbgpu.sca([stream(np.eye(3) * [1, 3, 2], "numpy")], 1, shared="rows").shared.ravel() + 0
    array([0., 1., 0.])
    """
    x, table = (x.source, x.label_table) if isinstance(x, DeviceSource) else split_labels(x)
    x = x if get_prototype(x) is not None else to_numpy(x)
    sparse_prototype = get_sparse_prototype(x)
    dtype = x.dtype if sparse_prototype is None else to_numpy(sparse_prototype[:1]).dtype
    return DeviceSource(
        x, asarray(np.zeros((1, 1), dtype), *resolve_device_spec(backend, device)), table
    )


def move_to_device(x: Any, backend: str, device: str) -> Any:
    """Move `x` to `backend` and `device`, or wrap it in a `DeviceSource` to be streamed there."""
    source_prototype = get_prototype(x)
    if get_device_spec(x if source_prototype is None else source_prototype) == (backend, device):
        return x
    device_source = stream(x, backend, device)
    is_in_memory = source_prototype is None and not isinstance(x, np.memmap)
    if is_in_memory and fits_on_device(device_source.source.nbytes, device_source.prototype):
        return asarray(device_source.source, backend, device)
    return device_source


def check_same_length(shapes: Mapping[str, tuple[int, ...]], axis: int) -> None:
    (first_name, first_shape), *other_items = shapes.items()
    axis_names = ("rows", "columns")
    for name, shape in other_items:
        if shape[axis] != first_shape[axis]:
            hint = ""
            if shape[1 - axis] == first_shape[1 - axis]:
                hint = f" They do have the same number of {axis_names[1 - axis]}."
            elif shape[1 - axis] == first_shape[axis]:
                hint = f" Is {name} transposed?"
            raise ValueError(
                f"The blocks must have the same {axis_names[axis]}, but {first_name} has "
                f"{first_shape[axis]} and {name} has {shape[axis]}.{hint}"
            )


def validate_blocks(
    inputs: Mapping[str, Any],
    shared: Shared | None,
    *,
    real: bool = False,
    vectors: Sequence[str] = (),
    min_rows: int = 1,
) -> list[Block]:
    """Return blocks with one backend, device and dtype, whose `shared` axes have equal lengths.

    Labelled inputs are aligned with the first one. The inputs named in `vectors` may be
    one-dimensional, and are then treated as one column.
    """
    axis = None if shared is None else int(shared == "columns")
    inputs, orders = align_blocks_by_name(inputs, axis)
    prototypes = {name: get_prototype(x) for name, x in inputs.items()}
    validated_arrays, dtype = validate_arrays(
        {name: inputs[name] if x is None else x for name, x in prototypes.items()}, real=real
    )
    sources = {}
    for name, array in zip(inputs, validated_arrays, strict=True):
        source = array if prototypes[name] is None else inputs[name]
        sources[name] = source[:, None] if name in vectors and len(source.shape) == 1 else source
        check_matrix(name, sources[name], min_rows)
    if axis is not None:
        check_same_length({name: source.shape for name, source in sources.items()}, axis)
    prototype = create_prototype(validated_arrays[0], dtype)
    blocks = [
        _create_block(source, prototype, is_in_memory=prototypes[name] is None)
        for name, source in sources.items()
    ]
    return [
        block if order is None else (block.take if shared == "rows" else block.take_columns)(order)
        for block, order in zip(blocks, orders, strict=True)
    ]


def _create_block(array: Any, prototype: Array, *, is_in_memory: bool) -> Block:
    if array.shape[0] == 0:
        return DenseBlock(zeros(tuple(array.shape), prototype))
    if not is_in_memory:
        return wrap_stored_block(array, prototype)
    return (
        DenseBlock(array) if array.dtype == prototype.dtype else CastBlock(array, prototype.dtype)
    )


def validate_linked_blocks(
    blocks: Any, shared: Shared, *, real: bool = False, min_blocks: int = 1
) -> list[Block]:
    """Validate at least `min_blocks` finite blocks, and make the `shared` axis their columns."""
    check_choice("shared", shared, ("rows", "columns"))
    blocks = getattr(blocks, "mod", blocks) if hasattr(blocks, "obs_names") else blocks  # MuData
    if is_array(blocks) and blocks.ndim == 3:
        blocks = [blocks[index, ...] for index in range(blocks.shape[0])]
    if isinstance(blocks, str) or not isinstance(blocks, Sequence | Mapping):
        raise TypeError(f"blocks must be a list of matrices, not a {type(blocks).__name__}.")
    if len(blocks) < min_blocks:
        raise ValueError(
            f"blocks must contain at least {min_blocks} blocks, but contains {len(blocks)}."
        )
    items = blocks.items() if isinstance(blocks, Mapping) else enumerate(blocks)
    inputs = {f"blocks[{key!r}]": block for key, block in items}
    validated_blocks = validate_blocks(inputs, shared, real=real)
    precompute_norms(validated_blocks)
    for name, block in zip(inputs, validated_blocks, strict=True):
        block.check_finite(name)
    if not (
        requires_static_shapes(validated_blocks) or any(block.norm for block in validated_blocks)
    ):
        raise ValueError("Every block is all zero, so there are no components to find.")
    return [block.transposed() if shared == "rows" else block for block in validated_blocks]


def select_scale_factor(max_norm: float, prototype: Array) -> float:
    """Return a divisor, usually 1, after which `max_norm**4` neither overflows nor underflows."""
    limit = 1e50 if is_double(prototype) else 1e6
    if 0 < max_norm < float(get_namespace(prototype).finfo(prototype.dtype).smallest_normal):
        raise ValueError("A block is too small for floating point; multiply it by a constant.")
    return 1.0 if max_norm == 0 or 1 / limit < max_norm < limit else max_norm


def rescale_blocks(blocks: Sequence[Block]) -> tuple[list[Block], float]:
    """Divide `blocks` by one factor so that `norm**4` neither overflows nor underflows.

    Return the scaled blocks and the factor, which is 1.0 if no scaling is needed.
    """
    norms = [block.norm for block in blocks]
    backend = get_backend(blocks[0].prototype)
    if requires_static_shapes(blocks):  # The factor's derivative would overflow in float32.
        scale_factor = backend.stop_gradient(backend.xp.max(backend.xp.stack(norms)))
    else:
        scale_factor = select_scale_factor(max(norms), blocks[0].prototype)
    return [divide_block(block, scale_factor) for block in blocks], scale_factor
