"""Linear operators, for solvers that access a matrix only through its products."""

from typing import NamedTuple, Protocol

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.thread_pool import map_row_chunks
from mbgpu._types import Array


class LinearOperator(Protocol):
    """The products of a matrix X. Every `Block` implements this protocol."""

    def matmat(self, matrix: Array) -> Array:
        """Return `X @ matrix`."""

    def rmatmat(self, matrix: Array) -> Array:
        """Return `X^T @ matrix`."""

    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        """Return `X @ matrix` and `X^T @ X @ matrix`."""


def _apply_normal_operator_to_chunk(chunk: Array, matrix: Array) -> tuple[Array, Array]:
    backend = get_backend(chunk)
    product = backend.multiply(chunk, matrix)
    return product, backend.multiply_transposed(chunk, product)


class DenseOperator(NamedTuple):
    """The `LinearOperator` of `values - means`.

    It holds only arrays, so it can be passed to a JIT-compiled loop.
    """

    values: Array
    means: Array = None  # (n_columns,)

    @jit_compile
    def matmat(self, matrix: Array) -> Array:
        product = get_backend(matrix).multiply(self.values, matrix)
        if self.means is not None:
            product -= self.means @ matrix
        return product

    @jit_compile
    def rmatmat(self, matrix: Array) -> Array:
        backend = get_backend(matrix)
        product = backend.multiply_transposed(self.values, matrix)
        if self.means is None:
            return product
        column_sums = backend.multiply_transposed(
            matrix, get_namespace(matrix).ones_like(matrix[:, :1])
        )
        return backend.subtract_product(product, self.means[:, None], column_sums.mT)

    @jit_compile
    def apply_normal_operator(self, matrix: Array) -> tuple[Array, Array]:
        if self.means is None:
            return map_row_chunks(_apply_normal_operator_to_chunk, self.values, matrix)
        product = self.matmat(matrix)
        return product, self.rmatmat(product)
