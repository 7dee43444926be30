"""Reduction of linked blocks to small matrices, by compression or projection onto a subspace."""

from collections.abc import Sequence
from typing import NamedTuple

from mbgpu._backends import get_backend, get_namespace, jit_compile, to_numpy
from mbgpu._backends.arrays import conj, convert_like, move_to_host_if_small, to_device, zeros
from mbgpu._blocks.base import Block, fits_memory_budget
from mbgpu._blocks.dense import DenseBlock
from mbgpu._blocks.jit import jit_compile_blocks
from mbgpu._blocks.stacked import VStackBlock
from mbgpu._blocks.views import divide_block
from mbgpu._linalg.orthogonalization import OrthogonalFactorization, orthogonalize
from mbgpu._types import Array


class JointRowSpace(NamedTuple):
    """Blocks expressed in an orthonormal basis of the row space of their stack."""

    blocks: list[Block]  # (block / divisor) @ basis
    factorization: OrthogonalFactorization  # Of the transposed stack

    def expand(self, coordinates: Array) -> Array:
        """Return `basis @ coordinates`."""
        return conj(self.factorization.expand(conj(coordinates)))


@jit_compile_blocks
def _concatenate_scaled_blocks(blocks: Sequence[Block], divisors: Array) -> Array:
    scaled = [block.to_dense() / divisors[index] for index, block in enumerate(blocks)]
    return get_namespace(divisors).concat(scaled, axis=0)


def compute_joint_row_space(
    blocks: Sequence[Block],
    divisors: Sequence[float],
    rank_tolerance: float | None = None,
    max_error_growth: float | None = None,
) -> JointRowSpace:
    """Express each `blocks[k] / divisors[k]` in a basis of their joint row space.

    `rank_tolerance` and `max_error_growth` are passed to `orthogonalize`.
    """
    stack = VStackBlock(
        [divide_block(block, divisor) for block, divisor in zip(blocks, divisors, strict=True)]
    )
    # A JIT backend would compile about a dozen programs for the passes over separate blocks.
    concatenate = (
        get_backend(stack.prototype).has_jit
        and stack.supports_direct_matmul
        and fits_memory_budget(stack)
    )
    concatenated: Block = stack
    if concatenate:
        nonzero_divisors = to_device([divisor or 1 for divisor in divisors], stack.prototype)
        concatenated = DenseBlock(_concatenate_scaled_blocks(blocks, nonzero_divisors))
    factorization = orthogonalize(
        concatenated.transposed(),
        rank_tolerance=rank_tolerance,
        max_error_growth=max_error_growth,
        materialize=concatenate,
    )
    factors = stack.split(move_to_host_if_small(factorization.factor)[0].mT)
    return JointRowSpace(
        [DenseBlock(convert_like(factor, stack.prototype)) for factor in factors], factorization
    )


class CompressedBlocks(NamedTuple):
    """Small factors of the blocks, each of which was first divided by its norm."""

    factors: list[Array]
    span: JointRowSpace | None  # For a wide stack, whose shared axis is compressed
    block_factorizations: list[
        OrthogonalFactorization
    ]  # Otherwise one per block, whose rows are compressed

    def to_blocks(self, blocks: Sequence[Block], min_rows: int = 1) -> list[Block]:
        """Return the factors with the norms of `blocks`, padded with zeros to `min_rows` rows."""
        xp = get_namespace(self.factors[0])
        padded_blocks: list[Block] = []
        for factor, block in zip(self.factors, blocks, strict=True):
            padding = zeros((max(min_rows - factor.shape[0], 0), factor.shape[1]), factor)
            padded_blocks.append(DenseBlock(xp.concat([factor * block.norm, padding], axis=0)))
        return padded_blocks

    def expand_shared(self, coordinates: Array) -> Array:
        """Map the `shared` of `factor = specific @ shared^T` to the original shared axis."""
        if self.span is None:
            return coordinates
        return self.span.factorization.expand(coordinates)

    def expand_specific(self, coordinates: Sequence[Array]) -> list[Array]:
        """Map each `specific` of `factor = specific @ shared^T` to the rows of its block."""
        if self.span is not None:
            return list(coordinates)
        return [
            factorization.expand(specific[: factorization.factor.shape[0], :])
            for factorization, specific in zip(self.block_factorizations, coordinates, strict=True)
        ]


def compress_blocks(blocks: Sequence[Block]) -> CompressedBlocks:
    """Compress the longer axis of the stacked `blocks`.

    Each block is divided by its norm, so that the directions of a small one are resolved too.
    """
    n_rows, n_columns = VStackBlock(blocks).shape
    if n_columns > n_rows:
        row_space = compute_joint_row_space(blocks, [block.norm for block in blocks])
        return CompressedBlocks([block.to_dense() for block in row_space.blocks], row_space, [])
    factorizations = [orthogonalize(divide_block(block, block.norm)) for block in blocks]
    factors = [factorization.factor for factorization in factorizations]
    return CompressedBlocks(factors, None, factorizations)


class ProjectedBlocks(NamedTuple):
    """`blocks[k] @ basis = spans[k] @ factors[k]`, for a `basis` with R columns.

    The factor of a block with fewer than R rows is padded with zero rows.
    """

    basis: Array  # Orthonormal, and near the principal axes, so low-variance ones stay separate
    spans: list[Array]  # An orthonormal basis of each projected block's column space
    factors: Array  # (K, R, R), on the host


@jit_compile
def _multiply_by_bases(
    basis: Array, block_bases: list[Array], shared: Array, specific: Array
) -> tuple[Array, list[Array]]:
    return conj(basis) @ shared, [
        block_basis @ specific[index, : block_basis.shape[1], :]
        for index, block_basis in enumerate(block_bases)
    ]


def expand_components(
    basis: Array, block_bases: list[Array], shared: Array, specific: Array
) -> tuple[Array, list[Array]]:
    """Map `shared` (R, R) and `specific` (K, R, R) from coordinates to the axes of the blocks.

    The coordinates may be on the host or on the device of `basis`.
    """
    return _multiply_by_bases(
        basis, block_bases, convert_like(shared, basis), convert_like(specific, basis)
    )


@jit_compile_blocks
def compute_products_and_grams(blocks: Sequence[Block], basis: Array) -> tuple[list[Array], Array]:
    """Return each `block @ basis`, and the (K, R, R) Gram matrices of these products."""
    products = [block.matmat(basis) for block in blocks]
    grams = [DenseBlock(product).compute_gram() for product in products]
    return products, get_namespace(basis).stack(grams)


@jit_compile_blocks
def factorize_products(blocks: Sequence[Block], basis: Array) -> tuple[list[Array], Array]:
    """Return the QR factors of each `block @ basis`, with the upper ones padded to (K, R, R)."""
    xp = get_namespace(basis)
    rank = basis.shape[1]
    block_bases, uppers = zip(*(xp.linalg.qr(block.matmat(basis)) for block in blocks), strict=True)
    padded = [
        xp.concat([upper, zeros((rank - upper.shape[0], rank), upper)], axis=0) for upper in uppers
    ]
    return list(block_bases), xp.stack(padded)


def project_blocks(blocks: Sequence[Block], basis: Array) -> ProjectedBlocks:
    """Reduce `blocks` to R x R factors within the span of the orthonormal `basis`."""
    block_bases, factors = factorize_products(blocks, basis)
    return ProjectedBlocks(basis, block_bases, to_numpy(factors))
