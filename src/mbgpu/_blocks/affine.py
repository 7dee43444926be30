"""A lazy view of a block that is shifted and scaled along either axis."""

from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import subtract_product, take, to_host
from mbgpu._blocks.base import Block, BlockView
from mbgpu._blocks.kernels import sum_columns
from mbgpu._blocks.logratio import compute_row_means
from mbgpu._types import Array


class AxisTransform(NamedTuple):
    """The offsets and factors of the rows, or of the columns. Either may be None."""

    offsets: Array = None
    factors: Array = None

    def select(self, span: slice) -> "AxisTransform":
        return AxisTransform(*(None if vector is None else vector[span] for vector in self))


def _transform_chunk(chunk: Array, rows: AxisTransform, columns: AxisTransform) -> Array:
    xp = get_namespace(chunk)
    if rows.offsets is None:
        result = chunk - (0 if columns.offsets is None else columns.offsets)
    elif columns.offsets is None:
        result = chunk - rows.offsets[:, None]
    else:
        left = xp.stack([rows.offsets, xp.ones_like(rows.offsets)]).mT
        right = xp.stack([xp.ones_like(columns.offsets), columns.offsets])
        result = subtract_product(chunk, left, right)
    if columns.factors is not None:
        result *= columns.factors
    if rows.factors is not None:
        result *= rows.factors[:, None]
    return result


@jit_compile
def _center_columns(matrix: Array) -> Array:
    return matrix - compute_row_means(matrix.mT).mT


@jit_compile
def _correct_product(
    product: Array, matrix: Array, rows: AxisTransform, columns: AxisTransform
) -> Array:
    if columns.offsets is not None:
        product -= columns.offsets @ matrix
    if rows.offsets is not None:
        sums = sum_columns(matrix)[None, :]
        product = subtract_product(product, rows.offsets[:, None], sums)
    if rows.factors is not None:
        product *= rows.factors[:, None]
    return product


class AffineBlock(BlockView):
    """(block - row offsets - column offsets) * row factors * column factors.

    With `implicit`, products use the stored values and are corrected afterwards. That loses as many
    digits as the offsets exceed the standard deviation by; otherwise each chunk is shifted when
    read. `is_centered` is whether the offsets give each row, and each column, a mean of zero.
    """

    def __init__(
        self,
        block: Block,
        rows: AxisTransform,
        columns: AxisTransform,
        *,
        implicit: bool,
        is_centered: tuple[bool, bool] = (False, False),
    ) -> None:
        super().__init__(block)
        self.rows = rows
        self.columns = columns
        self.is_centered = is_centered
        self.supports_direct_matmul = implicit and block.supports_direct_matmul
        self.is_zero_sum = is_centered[0] and columns.factors is None

    def read(self, rows: slice, columns: slice) -> Array:
        chunk = self.block.read(rows, columns)
        return self.runner.submit(
            _transform_chunk, chunk, self.rows.select(rows), self.columns.select(columns)
        )

    def transposed(self) -> Block:
        transposed_block = AffineBlock(
            self.block.transposed(),
            self.columns,
            self.rows,
            implicit=self.supports_direct_matmul,
            is_centered=self.is_centered[::-1],
        )
        if "norm" in vars(self):
            transposed_block.norm = self.norm
        return transposed_block

    def take(self, rows: Array) -> Block:
        row_transform = AxisTransform(
            *(None if vector is None else take(vector, rows) for vector in self.rows)
        )
        return AffineBlock(
            self.block.take(rows),
            row_transform,
            self.columns,
            implicit=self.supports_direct_matmul,
            is_centered=(self.is_centered[0], False),
        )

    def take_entries(self, rows: Array, columns: Array) -> Array:
        entries = self.block.take_entries(rows, columns)
        selections = (self.rows, rows), (self.columns, columns)
        for transform, indices in selections:
            if transform.offsets is not None:
                entries = entries - to_host(transform.offsets)[indices]
        for transform, indices in selections:
            if transform.factors is not None:
                entries = entries * to_host(transform.factors)[indices]
        return entries

    def compute_column_sums_of_squares(self, centers: Array | None = None) -> Array:
        if centers is not None or any(vector is not None for vector in self.rows):
            return super().compute_column_sums_of_squares(centers)
        if self.columns.factors is None:
            return self.block.compute_column_sums_of_squares(self.columns.offsets)
        factors = to_host(self.columns.factors)
        if factors.max() > 1e9 or factors[factors > 0].min(initial=1) < 1e-9:
            # The squares of the stored values may overflow or underflow.
            return super().compute_column_sums_of_squares()
        unscaled_sums = self.block.compute_column_sums_of_squares(self.columns.offsets)
        return unscaled_sums * self.columns.factors**2

    def matmat(self, matrix: Array) -> Array:
        if not self.supports_direct_matmul:
            return super().matmat(matrix)
        if self.columns.factors is not None:
            matrix = matrix * self.columns.factors[:, None]
        rows = self.rows
        if self.is_centered[0] and self.shape[0] > self.shape[1]:
            # Centring the columns of `matrix` is equivalent, and it is the smaller array.
            matrix = _center_columns(matrix)
            rows = rows._replace(offsets=None)
        return _correct_product(self.block.matmat(matrix), matrix, rows, self.columns)
