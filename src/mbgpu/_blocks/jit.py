"""JIT compilation of several passes as one program, for blocks that are dense arrays in memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mbgpu._backends import get_backend, jit_compile, requires_static_shapes, to_numpy
from mbgpu._backends.registry import list_leaves
from mbgpu._blocks import kernels
from mbgpu._blocks.base import Block, TransposedBlock
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.stacked import VStackBlock
from mbgpu._types import Array


class _TransposedNode(NamedTuple):
    child: Any


class _VStackNode(NamedTuple):
    children: list[Any]


def _to_pytree(x: Any) -> Any:
    """Convert dense blocks to a pytree of arrays. Blocks of other types are returned unchanged."""
    if isinstance(x, Sequence):
        return list(map(_to_pytree, x))
    if isinstance(x, TransposedBlock):
        return _TransposedNode(_to_pytree(x.block))
    if isinstance(x, VStackBlock):
        return _VStackNode(_to_pytree(x.blocks))
    return x.array if type(x) is DenseBlock else x


def _from_pytree(x: Any) -> Any:
    if isinstance(x, _TransposedNode):
        return _from_pytree(x.child).transposed()
    if isinstance(x, _VStackNode):
        return VStackBlock(_from_pytree(x.children))
    return list(map(_from_pytree, x)) if isinstance(x, list) else DenseBlock(x)


def jit_compile_blocks[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """`jit_compile`, for a function whose first argument is a block or a list of them.

    `function` must make no host read, which `norm` does. Keyword arguments are static.
    """

    def call_on_pytree(arrays: Any, *arguments: Any, options: tuple[tuple[str, Any], ...]) -> Any:
        return function(_from_pytree(arrays), *arguments, **dict(options))

    call_on_pytree.__name__ = function.__name__
    compiled_function = jit_compile(call_on_pytree)

    @functools.wraps(function)
    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        blocks: Any = args[0]
        if get_backend((blocks if isinstance(blocks, Block) else blocks[0]).prototype).has_jit:
            arrays = _to_pytree(blocks)
            if not any(isinstance(leaf, Block) for leaf in list_leaves(arrays)):
                return compiled_function(arrays, *args[1:], options=tuple(kwargs.items()))
        return function(*args, **kwargs)

    return dispatch


@jit_compile
def _compute_sums_of_squares(arrays: list[Array]) -> Array:
    return get_backend(arrays[0]).xp.stack(list(map(kernels.compute_sum_of_squares, arrays)))


def precompute_norms(blocks: Sequence[Block]) -> None:
    """Cache the `norm` of all dense `blocks`, with one compiled program and one host read."""
    dense_blocks = [x for x in blocks if type(x) is DenseBlock and "norm" not in vars(x)]
    if dense_blocks and not requires_static_shapes(blocks):
        sums = to_numpy(_compute_sums_of_squares([block.to_dense() for block in dense_blocks]))
        for block, sum_of_squares in zip(dense_blocks, sums.tolist(), strict=True):
            block.norm = block.compute_norm(sum_of_squares)
