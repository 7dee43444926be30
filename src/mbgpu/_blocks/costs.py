"""The cost model that selects between algorithms.

The unit is one floating-point operation of a large matrix product, per entry of the block.
"""

# The cost of reading one entry, by storage type
DENSE_READ_COST = 40.0
DEFAULT_READ_COST = 150.0
STREAMED_READ_COST = 800.0  # From the host, a disk or a cluster

# What a view adds to the read cost of the block that it wraps
VIEW_READ_COST = 100
LOG_VIEW_READ_COST = 300


def estimate_dense_product_cost(read_cost: float, n_vectors: int) -> float:
    return read_cost + 2 * n_vectors


def estimate_sparse_product_cost(density: float, n_vectors: int) -> float:
    return density * (100 + 15 * n_vectors)


def estimate_chunked_sparse_product_cost(density: float) -> float:
    """Return the cost of loading the chunks, which dominates for any number of vectors."""
    return density * 5000
