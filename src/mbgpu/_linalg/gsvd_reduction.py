"""Reduction of two blocks to a small pair with the same generalized singular vectors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mbgpu._backends import eigh
from mbgpu._backends.arrays import convert_like, move_to_host_if_small
from mbgpu._blocks import Block, DenseBlock, VStackBlock, jit_compile_blocks, rescale_blocks
from mbgpu._blocks.logratio import compute_row_means
from mbgpu._blocks.validation import select_scale_factor
from mbgpu._blocks.views import ContrastBlock, divide_block, has_zero_row_sums, rotate_block
from mbgpu._linalg.compression import compute_joint_row_space
from mbgpu._linalg.gsvd_tolerances import (
    GRAM_ERROR,
    BlockScaling,
    RankTolerances,
    compute_error_limit,
)
from mbgpu._linalg.orthogonalization import orthogonalize
from mbgpu._linalg.svd import compute_leading_subspace
from mbgpu._linalg.triangular import get_max_error_growth, try_cholesky
from mbgpu._types import Array

# Up to this many entries, factorizing a block directly is faster than making passes over it.
_MAX_DIRECT_ENTRIES = 10_000

type LinearMap = Callable[[Array], Array]


@jit_compile_blocks
def _compute_grams(blocks: Sequence[Block]) -> list[Array]:
    return [block.compute_gram() for block in blocks]


@jit_compile_blocks
def _multiply_blocks(blocks: Sequence[Block], matrix: Array) -> list[Array]:
    return [block.matmat(matrix) for block in blocks]


class FactorizedOperand(NamedTuple):
    """A scaled block as `Q @ matrix`, where Q has orthonormal columns."""

    matrix: Array
    gram: Array | None
    is_full_rank: bool  # False if the rank is unknown
    expand: LinearMap  # Multiplies by Q


class GSVDOperand(NamedTuple):
    """One block of the pair, with its scaling and the Gram matrix of `block / scale`."""

    block: Block
    gram: Array
    scaling: BlockScaling

    @property
    def scale(self) -> float:
        return self.scaling.scale

    @property
    def rounding_tolerance(self) -> float:
        """The largest singular value of the unscaled block that a reduction may discard."""
        return self.scaling.rounding_tolerance * self.scale

    @property
    def is_tall(self) -> bool:
        """Whether the block has enough rows that its Gram matrix is usually accurate enough."""
        return self.block.shape[0] >= 1.5 * self.block.shape[1] + 10

    @property
    def is_large_and_tall(self) -> bool:
        return self.is_tall and math.prod(self.block.shape) > _MAX_DIRECT_ENTRIES

    @property
    def error_limit(self) -> float:
        return compute_error_limit(self.block.shape, self.block.prototype)

    def expand(self, coefficients: Array) -> Array:
        """Return `(block / scale) @ coefficients`."""
        return self.block.expand(convert_like(coefficients / self.scale, self.block.prototype))

    def to_contrasts(self) -> "GSVDOperand":
        """Return the operand with one column fewer, for a block whose rows sum to zero."""
        contrasts = ContrastBlock(self.block)
        gram = contrasts.project_gram(self.gram * self.scale**2)
        return self._replace(block=contrasts, gram=gram / self.scale**2)

    def factorize(self) -> FactorizedOperand:
        """Orthogonalize a large, tall block. Any other is densified, with the identity for Q."""
        block = self.block
        if self.is_large_and_tall and block.shape[0] > 2 * block.shape[1]:
            factor, basis, coefficients = orthogonalize(
                block,
                self.gram * self.scale**2,
                rank_tolerance=self.rounding_tolerance,
                max_error_growth=self.error_limit / GRAM_ERROR,
                materialize=True,
            )
            is_full_rank = (
                not factor.shape[0]
                or self.scaling.rank_tolerance <= self.scaling.rounding_tolerance
            )
            return FactorizedOperand(
                convert_like(factor, self.gram) / self.scale,
                None,
                is_full_rank,
                lambda u: basis.expand(
                    convert_like(convert_like(coefficients, u) @ u, block.prototype)
                ),
            )
        dense = convert_like(block.to_dense(), self.gram)
        if block.is_zero_sum:
            dense = dense - compute_row_means(dense)
        return FactorizedOperand(
            dense / self.scale,
            None if block.is_zero_sum else self.gram,
            False,
            lambda u: block.runner.wrap_result(convert_like(u, block.prototype)),
        )


class ReducedGSVDPair(NamedTuple):
    """Two operands, and the maps from their columns to those of the original blocks.

    `grams` holds the Gram matrix of the first operand, that of the stack, the Cholesky factor of
    the latter, and its inverse. It is None if the operands must be factorized instead.
    """

    operands: Sequence[GSVDOperand]
    grams: Sequence[Array] | None
    column_maps: tuple[LinearMap, ...]  # In the order in which they apply to v


def _rotate_operands(operands: Sequence[GSVDOperand], rotation: Array) -> list[GSVDOperand]:
    blocks = [
        rotate_block(operand.block, convert_like(rotation, operand.block.prototype))
        for operand in operands
    ]
    for block, operand in zip(blocks, operands, strict=True):
        block.norm = operand.block.norm  # Recomputing it would take a pass.
    return [
        operand._replace(block=block, gram=convert_like(gram, rotation) / operand.scale**2)
        for operand, block, gram in zip(operands, blocks, _compute_grams(blocks), strict=True)
    ]


def _generate_reduced_pairs(
    operands: Sequence[GSVDOperand], column_maps: tuple[LinearMap, ...], *, is_rotated: bool = False
) -> Iterator[ReducedGSVDPair]:
    if all(operand.is_tall for operand in operands):
        stack_gram = operands[0].gram + operands[1].gram
        if cholesky_factors := try_cholesky(stack_gram):
            grams = (operands[0].gram, stack_gram, *cholesky_factors)
            yield ReducedGSVDPair(operands, grams, column_maps)
    if is_rotated:
        yield ReducedGSVDPair(operands, None, column_maps)
    elif all(
        has_zero_row_sums(operand.block, operand.gram, operand.rounding_tolerance, operand.scale)
        for operand in operands
    ):
        yield from _generate_reduced_pairs(
            [operand.to_contrasts() for operand in operands],
            (ContrastBlock(operands[0].block).expand_contrasts, *column_maps),
        )
    elif all(operand.is_large_and_tall for operand in operands) and not (
        cholesky_factors
        and try_cholesky(stack_gram, min(operand.error_limit for operand in operands) / GRAM_ERROR)
    ):
        # On the principal axes of the stack, scaling the columns restores a low condition number.
        principal_axes = eigh(stack_gram)[1]
        yield from _generate_reduced_pairs(
            _rotate_operands(operands, principal_axes),
            (lambda v: principal_axes @ convert_like(v, principal_axes), *column_maps),
            is_rotated=True,
        )
    else:
        yield ReducedGSVDPair(operands, None, column_maps)


def generate_reductions(
    blocks: Sequence[Block], rank: int | None, tolerances: RankTolerances
) -> tuple[Iterator[ReducedGSVDPair], list[float]]:
    """Return reductions of the two `blocks` by increasing cost, and the divisor of each block.

    The last reduction is always accurate. `rank` first truncates the stack, unless it is None.
    """
    prototype = blocks[0].prototype
    n_rows = blocks[0].shape[0] + blocks[1].shape[0]
    n_columns = blocks[0].shape[1]
    reduced_blocks = [
        divide_block(block, select_scale_factor(block.norm, prototype)) for block in blocks
    ]
    norms = [float(block.norm) or 1.0 for block in reduced_blocks]
    column_maps: tuple[LinearMap, ...] = ()
    if rank is not None:
        subspace = compute_leading_subspace(VStackBlock(rescale_blocks(blocks)[0]), rank)
        reduced_blocks = list(map(DenseBlock, _multiply_blocks(reduced_blocks, subspace)))
        column_maps = (lambda v: subspace @ convert_like(v, prototype),)
    elif n_rows < n_columns:
        rank_tolerance = tolerances.rank_tolerance
        if tolerances.rcond is not None:  # This step must not discard what `rcond` retains.
            rank_tolerance = min(rank_tolerance, tolerances.rcond / n_rows**0.5)
        # The errors in the blocks grow by the square root of this.
        max_error_growth = min(n_columns**2, get_max_error_growth(prototype))
        row_space = compute_joint_row_space(reduced_blocks, norms, rank_tolerance, max_error_growth)
        reduced_blocks = row_space.blocks
        norms = [1.0, 1.0]
        column_maps = (row_space.expand,)

    grams = move_to_host_if_small(*_compute_grams(reduced_blocks))
    operands = []
    for block, gram, norm in zip(reduced_blocks, grams, norms, strict=True):
        scaling = tolerances.compute_scaling(gram, norm, block.shape)
        operands.append(GSVDOperand(block, gram / scaling.scale**2, scaling))
    divisors = [
        operand.scale / norm * block.norm
        for operand, norm, block in zip(operands, norms, blocks, strict=True)
    ]
    return _generate_reduced_pairs(operands, column_maps), divisors
