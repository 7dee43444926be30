"""Time-lagged covariance matrices of a multichannel series."""

from collections.abc import Sequence

from mbgpu._backends import get_backend, get_namespace, jit_compile
from mbgpu._backends.arrays import zeros
from mbgpu._blocks import Block
from mbgpu._types import Array


@jit_compile
def _compute_lagged_products(
    chunk: Array, previous_rows: Array, *, lags: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the cross-products of `chunk` at each lag, and the next chunk's `previous_rows`."""
    xp = get_namespace(chunk)
    backend = get_backend(chunk)
    max_lag = previous_rows.shape[0]
    n_rows = chunk.shape[0]
    concatenated = xp.concat([previous_rows, chunk])
    products = [
        backend.contract_rows(chunk, concatenated[max_lag - lag : max_lag - lag + n_rows, :])
        for lag in lags
    ]
    return xp.stack(products), concatenated[n_rows:, :]


def compute_lagged_covariances(series: Block, whitening: Array, lags: Sequence[int]) -> Array:
    """Return the symmetrized (lags, r, r) covariances of `series @ whitening`, in one pass."""
    rank = whitening.shape[1]
    previous_rows = zeros((max(lags), rank), whitening)
    sums = zeros((len(lags), rank, rank), whitening)
    for rows in series.get_row_chunks():
        products, previous_rows = _compute_lagged_products(
            series.to_dense(rows) @ whitening, previous_rows, lags=tuple(lags)
        )
        sums += products
    return (sums + sums.mT) / (2 * series.shape[0])
