"""Dask arrays with dense or sparse chunks. A pass is one graph, on the user's scheduler.

All operations on a chunk form one Dask task. Arrays are serialized as NumPy arrays, since not
every backend's round-trip exactly: JAX would round float64 to float32.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed

from mbgpu._backends import asarray, get_backend, get_namespace, is_array, to_numpy
from mbgpu._backends.arrays import cast, convert_like, get_host_dtype
from mbgpu._backends.registry import (
    compute_dask,
    get_device_spec,
    get_sparse_backend,
    is_sparse,
    map_leaves,
)
from mbgpu._blocks import costs, kernels
from mbgpu._blocks.base import Block
from mbgpu._blocks.runner import Kernel, Runner
from mbgpu._types import Array

type DeviceSpec = tuple[str, str]  # The names of a backend and a device
_SUM_FAN_IN = 4  # Summands per task of a tree reduction


class _DeferredCall:
    """A call of `kernel` that has not run yet. Dask does not traverse it."""

    def __init__(self, kernel: Kernel, arguments: Any) -> None:
        self.kernel = kernel
        self.arguments = arguments


class _InputReference:
    """A placeholder for the task input at `index`: a chunk, or an earlier task's result."""

    def __init__(self, index: int) -> None:
        self.index = index


class _SerializedArray:
    """The host copy of a device array, for the transfer between processes."""

    def __init__(self, x: Array) -> None:
        self.host_array = to_numpy(x)


def _serialize_leaf(x: Any) -> Any:
    is_device_array = is_array(x) and not isinstance(x, np.ndarray | np.generic)
    return _SerializedArray(x) if is_device_array else x


def _evaluate_tree(tree: Any, device_spec: DeviceSpec, inputs: tuple[Any, ...] = ()) -> Any:
    def evaluate_leaf(x: Any) -> Any:
        if isinstance(x, _DeferredCall):
            return x.kernel(*map_leaves(evaluate_leaf, x.arguments))
        if isinstance(x, _InputReference):
            return map_leaves(evaluate_leaf, inputs[x.index])
        return asarray(x.host_array, *device_spec) if isinstance(x, _SerializedArray) else x

    return map_leaves(evaluate_leaf, tree)


def _run_task(
    call: _DeferredCall, device_spec: DeviceSpec, convert_output: Kernel | None, *inputs: Any
) -> Any:
    prototype = asarray(np.zeros(1), *device_spec)
    with get_backend(prototype).use_call_settings(prototype):
        result = _evaluate_tree(call, device_spec, inputs)
        return result if convert_output is None else map_leaves(convert_output, result)


def _add_arrays(first: Array, *others: Array) -> Array:
    return sum(others, first)  # Not in place: the tasks of a failed worker are rerun.


class DaskRunner(Runner):
    """Computes on the device of `prototype`. Results have NumPy chunks, unless `native_chunks`."""

    def __init__(self, prototype: Array, *, native_chunks: bool) -> None:
        self.device_spec = get_device_spec(prototype)
        self.convert_output = None if native_chunks else to_numpy

    def submit(self, kernel: Kernel, *arguments: Any) -> Any:
        return _DeferredCall(kernel, arguments)

    submit_eager = submit

    def _to_delayed(self, task: Any, convert_output: Kernel | None = _serialize_leaf) -> Any:
        inputs: list[Delayed] = []

        def extract_inputs(x: Any) -> Any:
            if isinstance(x, _DeferredCall):
                return _DeferredCall(x.kernel, map_leaves(extract_inputs, x.arguments))
            if isinstance(x, Delayed):
                inputs.append(x)
                return _InputReference(len(inputs) - 1)
            return _serialize_leaf(x)

        call = extract_inputs(task)
        return dask.delayed(_run_task)(call, self.device_spec, convert_output, *inputs)

    def gather(self, tasks: Iterable[Any]) -> Iterator[Any]:
        results = compute_dask(*map(self._to_delayed, tasks))
        return (_evaluate_tree(result, self.device_spec) for result in results)

    def sum(self, tasks: Iterable[Any]) -> Array:
        partial_sums = list(tasks)
        while len(partial_sums) > 1:
            summands = [self._to_delayed(task) for task in partial_sums]
            partial_sums = [
                _DeferredCall(_add_arrays, summands[start : start + _SUM_FAN_IN])
                for start in range(0, len(summands), _SUM_FAN_IN)
            ]
        return next(self.gather(partial_sums))

    def concatenate(
        self,
        tasks: Iterable[Any],
        row_ranges: list[slice],
        shape: tuple[int, int],
        prototype: Array,
    ) -> Array:
        meta = self._to_chunk_type(prototype[:0, :0])
        dtype = get_host_dtype(prototype)
        chunks = [
            dask.array.from_delayed(
                self._to_delayed(task, self.convert_output),
                (len(range(shape[0])[rows]), shape[1]),
                dtype,
                meta=meta,
            )
            for task, rows in zip(tasks, row_ranges, strict=True)
        ]
        return dask.array.concatenate(chunks)

    def _to_chunk_type(self, x: Array) -> Array:
        return x if self.convert_output is None else self.convert_output(x)

    def wrap_result(self, result: Array) -> Array:
        return dask.array.from_array(self._to_chunk_type(result), name=False, asarray=False)


def _assemble_chunks(
    chunk_grid: list[list[Array]], slice_grid: list[list[tuple[slice, slice]]], prototype: Array
) -> Array:
    """Slice each chunk of a grid, and concatenate the results to one array like `prototype`."""
    sliced_grid = [
        [chunk[key] for chunk, key in zip(chunks, keys, strict=True)]
        for chunks, keys in zip(chunk_grid, slice_grid, strict=True)
    ]
    array = kernels.concatenate_rows(list(map(kernels.concatenate_columns, sliced_grid)))
    if get_namespace(array) is get_namespace(prototype):
        return cast(array, prototype.dtype)
    return convert_like(to_numpy(array), prototype)


def _find_overlapping_chunks(boundaries: Array, span: slice) -> list[tuple[int, slice]]:
    """Return the index of each chunk that overlaps `span`, and the overlap as a slice of it."""
    start, stop, _ = span.indices(int(boundaries[-1]))
    first_index = np.searchsorted(boundaries, start, side="right") - 1
    return [
        (index, slice(max(start - int(boundaries[index]), 0), stop - int(boundaries[index])))
        for index in range(first_index, np.searchsorted(boundaries, stop))
    ]


class _DenseDaskBlock(Block):
    read_cost = costs.STREAMED_READ_COST

    def __init__(self, array: Any, prototype: Array, runner: DaskRunner) -> None:
        super().__init__(array.shape, prototype)
        self.chunks = array.to_delayed()
        self.chunk_shape = array.chunksize
        self.runner = runner
        self.boundaries = [np.cumsum([0, *sizes]) for sizes in array.chunks]

    def read(self, rows: slice, columns: slice) -> Any:
        row_overlaps = _find_overlapping_chunks(self.boundaries[0], rows)
        column_overlaps = _find_overlapping_chunks(self.boundaries[1], columns)
        chunk_grid = [[self.chunks[i, j] for j, _ in column_overlaps] for i, _ in row_overlaps]
        slice_grid = [
            [(row_slice, column_slice) for _, column_slice in column_overlaps]
            for _, row_slice in row_overlaps
        ]
        return self.runner.submit(_assemble_chunks, chunk_grid, slice_grid, self.prototype[:1, :1])


def _slice_sparse_chunk(chunk: Any, rows: slice, axis: int) -> Any:
    chunk = (chunk.T if axis else chunk).tocsr()
    return chunk if rows.start == 0 and rows.stop >= chunk.shape[0] else chunk[rows]


def _create_sparse_dask_block(array: Any, prototype: Array, runner: DaskRunner) -> Block:
    """Return a block that is chunked only along the axis on which `array` has more chunks."""
    from mbgpu._blocks.sparse import ChunkedSparseBlock

    axis = int(array.numblocks[1] > array.numblocks[0])
    chunks = array.rechunk({1 - axis: -1}).to_delayed().ravel()
    boundaries = np.cumsum([0, *array.chunks[axis]])

    def load_rows(rows: slice) -> Any:
        ((index, chunk_rows),) = _find_overlapping_chunks(boundaries, rows)
        return runner.submit(_slice_sparse_chunk, chunks[index], chunk_rows, axis)

    block = ChunkedSparseBlock(
        load_rows, np.unique(boundaries).tolist(), array.shape[1 - axis], prototype, runner
    )
    block.chunk_shape = (array.chunksize[axis], 1)
    return block.transposed() if axis else block


def create_dask_block(array: Any, prototype: Array) -> Block:
    has_sparse_chunks = is_sparse(array._meta)
    chunk_backend = (get_sparse_backend if has_sparse_chunks else get_backend)(array._meta)
    runner = DaskRunner(prototype, native_chunks=chunk_backend is get_backend(prototype))
    if has_sparse_chunks:
        return _create_sparse_dask_block(array, prototype, runner)
    return _DenseDaskBlock(array, prototype, runner)
