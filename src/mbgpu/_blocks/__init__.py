"""Chunked operations on blocks. Only this package depends on how a block is stored."""

from mbgpu._blocks.base import Block
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.jit import jit_compile_blocks
from mbgpu._blocks.stacked import VStackBlock
from mbgpu._blocks.validation import rescale_blocks, validate_blocks, validate_linked_blocks
from mbgpu._blocks.views import divide_block

__all__ = [
    "Block",
    "DenseBlock",
    "VStackBlock",
    "divide_block",
    "jit_compile_blocks",
    "rescale_blocks",
    "validate_blocks",
    "validate_linked_blocks",
]
