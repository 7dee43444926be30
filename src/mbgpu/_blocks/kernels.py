"""Operations on one dense chunk, as plain functions that can be compiled or sent to a worker."""

from array_api_compat import device

from mbgpu._backends import get_backend, get_namespace
from mbgpu._backends.arrays import compute_row_dots, conj
from mbgpu._blocks.logratio import compute_row_means
from mbgpu._types import Array


def multiply(chunk: Array, matrix: Array) -> Array:
    """Return chunk @ matrix."""
    return get_backend(chunk).multiply(chunk, matrix)


def multiply_transposed(chunk: Array, matrix: Array) -> Array:
    """Return chunk^T @ matrix."""
    return get_backend(chunk).multiply_transposed(chunk, matrix)


def multiply_adjoint(chunk: Array, matrix: Array) -> Array:
    """Return chunk^H @ matrix."""
    return conj(multiply_transposed(chunk, conj(matrix)))


def compute_gram(chunk: Array) -> Array:
    return get_backend(chunk).compute_gram(chunk)


def apply_normal_operator(chunk: Array, matrix: Array) -> tuple[Array, Array]:
    """Return chunk @ matrix and chunk^H chunk @ matrix."""
    product = multiply(chunk, matrix)
    return product, multiply_adjoint(chunk, product)


def compute_sum_of_squares(chunk: Array) -> Array:
    return get_backend(chunk).compute_sum_of_squares(chunk)


def compute_scaled_norm(chunk: Array) -> tuple[Array, Array]:
    """Return the largest magnitude, and the norm divided by it, in which no square overflows."""
    xp = get_namespace(chunk)
    scale = xp.max(xp.abs(get_backend(chunk).stop_gradient(chunk)))
    squared_norm = xp.real(compute_sum_of_squares(chunk / xp.where(scale == 0, 1.0, scale)))
    return scale, xp.sqrt(xp.where(scale == 0, 1.0, squared_norm))


def sum_columns(chunk: Array) -> Array:
    return multiply_transposed(chunk, get_namespace(chunk).ones_like(chunk[:, :1]))[:, 0]


def sum_column_squares(chunk: Array, centers: Array | None) -> Array:
    columns = (chunk if centers is None else chunk - centers).mT
    return compute_row_dots(columns, columns)


def compute_moments(chunk: Array) -> tuple[Array, Array, Array]:
    """Return the row means, the column sums and the sum of squares."""
    return compute_row_means(chunk)[:, 0], sum_columns(chunk), compute_sum_of_squares(chunk)


def transpose(chunk: Array) -> Array:
    return chunk.mT


def concatenate_rows(chunks: list[Array]) -> Array:
    return chunks[0] if len(chunks) == 1 else get_namespace(chunks[0]).concat(chunks, axis=0)


def concatenate_columns(chunks: list[Array]) -> Array:
    return chunks[0] if len(chunks) == 1 else get_namespace(chunks[0]).concat(chunks, axis=1)


def take_rows(chunk: Array, rows: Array) -> Array:
    xp = get_namespace(chunk)
    return xp.take(chunk, xp.asarray(rows, device=device(chunk)), axis=0)


def take_columns(chunk: Array, columns: Array) -> Array:
    xp = get_namespace(chunk)
    return xp.take(chunk, xp.asarray(columns, device=device(chunk)), axis=1)


def compute_log(chunk: Array) -> Array:
    return get_namespace(chunk).log(chunk)
