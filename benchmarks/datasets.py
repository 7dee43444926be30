"""Simulated host data of up to several gigabytes, drawn in row chunks on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

import mbgpu
from mbgpu.simulate import similar_matrices

_CHUNK_VALUES = 2**22
_SPARSE_THRESHOLD = 1.2816  # A tenth of standard Gaussian values exceed it.


def _map_row_chunks(function, shape, seed):
    """Map `function(rows, rng)` over row chunks. The numbers do not depend on the thread count."""
    chunk_rows = max(_CHUNK_VALUES // int(np.prod(shape[1:])), 1)
    chunks = [slice(start, start + chunk_rows) for start in range(0, shape[0], chunk_rows)]
    generators = np.random.default_rng(seed).spawn(len(chunks))
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, chunks, generators))


def draw_gaussian_blocks(*shapes):
    blocks = [np.empty(shape) for shape in shapes]
    for seed, block in enumerate(blocks):
        _map_row_chunks(
            lambda rows, rng, x=block: rng.standard_normal(out=x[rows]), block.shape, seed
        )
    return blocks


def _draw_factors(n_samples, feature_counts, n_components, dtype):
    """Return scores, and for two blocks loadings that explain 70% of a unit variance.

    Components cycle through common, in the first block only and in the second only.
    """
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((n_samples, n_components), dtype)
    all_loadings = []
    for absent_kind, n_features in zip((2, 1), feature_counts, strict=True):
        is_present = np.arange(n_components) % 3 != absent_kind
        strengths = np.linspace(1, 0.5, n_components) * is_present
        loadings = strengths[:, None] * rng.standard_normal((n_components, n_features))
        all_loadings.append((loadings * 0.7**0.5 / np.linalg.norm(strengths)).astype(dtype))
    return scores, all_loadings


def _draw_rows(scores, loadings, rng):
    noise = rng.standard_normal((len(scores), loadings.shape[1]), scores.dtype)
    return scores @ loadings + 0.3**0.5 * noise


def draw_linked_blocks(
    n_samples, feature_counts, n_components, dtype=np.float64, transform=np.asarray
):
    """Return two blocks on the same rows. `transform` is applied to each chunk."""
    scores, all_loadings = _draw_factors(n_samples, feature_counts, n_components, dtype)

    def draw_block(seed, loadings):
        block = np.empty((n_samples, loadings.shape[1]), dtype)

        def fill_chunk(rows, rng):
            block[rows] = transform(_draw_rows(scores[rows], loadings, rng))

        _map_row_chunks(fill_chunk, block.shape, seed)
        return block

    return [draw_block(*pair) for pair in enumerate(all_loadings, start=1)]


def draw_sparse_blocks(n_samples, feature_counts, n_components):
    """Return the largest tenth of the entries of such blocks, as float32 CSR matrices."""
    scores, all_loadings = _draw_factors(n_samples, feature_counts, n_components, np.float32)

    def draw_block(seed, loadings):
        def draw_chunk(rows, rng):
            dense = _draw_rows(scores[rows], loadings, rng)
            is_stored = dense > _SPARSE_THRESHOLD
            indices = np.flatnonzero(is_stored)
            columns = (indices % dense.shape[1]).astype(np.int32)
            return dense.take(indices), columns, np.count_nonzero(is_stored, axis=1)

        shape = (n_samples, loadings.shape[1])
        chunks = _map_row_chunks(draw_chunk, shape, seed)
        values, columns, row_sizes = map(np.concatenate, zip(*chunks, strict=True))
        row_starts = np.cumulative_sum(row_sizes, include_initial=True).astype(np.int32)
        return scipy.sparse.csr_array((values, columns, row_starts), shape=shape)

    return [draw_block(*pair) for pair in enumerate(all_loadings, start=1)]


def draw_incomplete_blocks(n_samples, feature_counts, n_components):
    """Return dense linked blocks in which 2% of the entries are NaN."""
    blocks = draw_linked_blocks(n_samples, feature_counts, n_components)
    rng = np.random.default_rng(3)
    for block in blocks:
        block.flat[rng.integers(block.size, size=block.size // 50)] = np.nan
    return blocks


def draw_similar_matrices(n_matrices, size, backend, device):
    """Return `similar_matrices`, cached in `MBGPU_SCRATCH`: on a CPU it is as slow as JADOC."""
    cache_directory = os.environ.get("MBGPU_SCRATCH")
    path = Path(cache_directory or ".") / f"matrices-{n_matrices}-{size}.npy"
    if cache_directory and path.exists():
        return np.load(path)
    matrices = mbgpu.to_numpy(
        similar_matrices(n_matrices, size, 0.75, backend=backend, device=device)
    )
    if cache_directory:
        np.save(path.with_stem("incomplete"), matrices)
        path.with_stem("incomplete").rename(path)
    return matrices
