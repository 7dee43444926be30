"""The calls that users make, at sizes that need a GPU, the most informative first.

`create_workloads(shrink)` divides their sizes, for a rehearsal on a CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse

import mbgpu
from benchmarks import baselines, datasets
from mbgpu._backends import entry_point, get_backend, get_namespace
from mbgpu._backends.arrays import generate_gaussian_matrix
from mbgpu._backends.registry import is_host_sparse

_MIN_LENGTH = 48  # Of an axis after shrinking: above every number of components


class Workload(NamedTuple):
    name: str
    draw: Callable  # (backend, device) -> host arrays
    call: Callable  # (*arrays) -> result; an estimator's also takes backend= and device=
    summarize: Callable  # result -> one number, on which all backends and baselines must agree
    baseline: Callable | None = None
    is_estimator: bool = False
    verify: Callable | None = None  # (arrays, result): asserts the method's identities

    def call_from_host(self, arrays, backend, device):
        if self.is_estimator:
            return self.call(*arrays, backend=backend, device=device)
        return self.call(*(mbgpu.asarray(x, backend, device) for x in arrays))


def move_to_device(x, backend, device):
    """Return `x` on the device, as a dense array or the backend's native CSR matrix."""
    if not is_host_sparse(x):
        return mbgpu.asarray(x, backend, device)
    if backend == "numpy":
        return x
    parts = tuple(mbgpu.asarray(part, backend, device) for part in (x.data, x.indices, x.indptr))
    if backend == "torch":
        return baselines.torch.sparse_csr_tensor(*parts[::-1], x.shape, check_invariants=False)
    if backend == "cupy":
        from cupyx.scipy.sparse import csr_matrix

        return csr_matrix(parts, shape=x.shape)
    from jax.experimental.sparse import BCSR

    return BCSR(parts, shape=x.shape)


def concatenate_weighted(sparse_blocks):
    """Return the peers' input: one matrix of centered norm 1, with equal norms per block."""
    weighted_blocks = []
    for block in sparse_blocks:
        column_sums = np.bincount(block.indices, block.data)
        total = np.square(block.data).sum(dtype=float) - column_sums @ column_sums / block.shape[0]
        weighted_blocks.append(block * float(total * len(sparse_blocks)) ** -0.5)
    return scipy.sparse.hstack(weighted_blocks, format="csr")


def _sum_entries(x):
    return float(mbgpu.to_numpy(x).sum(dtype=float))


@entry_point
def _sum_squares(*arrays):
    return sum(float(get_backend(x).compute_sum_of_squares(x)) for x in arrays)


@entry_point
def _verify_gsvd(arrays, result):
    """Assert reconstruction and orthonormality, by products with a random vector."""
    xp = get_namespace(result.v)
    vector = generate_gaussian_matrix((result.v.shape[-1], 1), result.v)
    for block, u, values in zip(arrays, (result.u1, result.u2), (result.c, result.s), strict=True):
        expected = block @ vector
        residual = u @ (values[..., None] * (result.v.mT @ vector)) - expected
        assert float(xp.linalg.vector_norm(residual) / xp.linalg.vector_norm(expected)) < 1e-10
        assert float(xp.max(xp.abs(u.mT @ (u @ vector) - vector))) < 1e-10


@entry_point
def _verify_jadoc(arrays, result):
    """Assert that the basis is orthonormal, gives the diagonals and reduces the other entries."""
    xp = get_namespace(result.basis)
    (matrices,) = arrays
    vector = generate_gaussian_matrix((matrices.shape[-1],), matrices)
    assert float(xp.max(xp.abs(result.basis.mT @ (result.basis @ vector) - vector))) < 1e-11
    assert result.residual < float(xp.mean(matrices[:, 0, 1:] ** 2)) ** 0.5
    diagonals = result.basis[:, 0] @ matrices @ result.basis[:, 0]
    assert float(xp.max(xp.abs(result.diagonals[:, 0] / diagonals - 1))) < 1e-10


def _create_gsvd(row_counts, n_columns, batch_shape=()):
    shapes = [(*batch_shape, n_rows, n_columns) for n_rows in row_counts]
    name = "({:,} + {:,}) x {:,}".format(*row_counts, n_columns)
    return Workload(
        f"gsvd, {batch_shape[0]:,} pairs of {name}" if batch_shape else f"gsvd, {name}",
        lambda *_: datasets.draw_gaussian_blocks(*shapes),
        mbgpu.gsvd,
        lambda result: _sum_entries(result.c),
        baselines.compute_gsvd,
        verify=_verify_gsvd,
    )


def _create_hogsvd(shape):
    return Workload(
        "hogsvd, 3 x ({:,} x {:,})".format(*shape),
        lambda *_: datasets.draw_gaussian_blocks(shape, shape, shape),
        lambda *blocks: mbgpu.hogsvd(blocks, shared="columns"),
        lambda result: _sum_squares(result.specific[0]),
        baselines.compute_hogsvd,
    )


def _create_diagonalization(function, size, n_matrices, **options):
    settings = "".join(f'({key}="{value}")' for key, value in options.items())
    return Workload(
        f"{function.__name__}{settings}, N = {size:,}, K = {n_matrices}",
        lambda *device: [datasets.draw_similar_matrices(n_matrices, size, *device)],
        partial(function, **options),
        lambda result: float(result.residual),
        verify=_verify_jadoc if function is mbgpu.jadoc else None,
    )


def _format_shape(n_samples, feature_counts):
    return "{:,} x ({:,} + {:,})".format(n_samples, *feature_counts)


def _create_decomposition(function, n_samples, feature_counts):
    return Workload(
        f"{function.__name__}(10), {_format_shape(n_samples, feature_counts)}",
        lambda *_: datasets.draw_linked_blocks(n_samples, feature_counts, 10),
        lambda *blocks: function(blocks, 10, shared="rows"),
        lambda result: _sum_squares(*result.specific),
        partial(baselines.compute_sca, n_components=10),
    )


def _create_estimator(
    estimator_class, n_components, storage, n_samples, feature_counts, scale=False
):
    draw, baseline = {
        "dense": (datasets.draw_linked_blocks, partial(baselines.fit_sca, scale=scale)),
        "float32": (partial(datasets.draw_linked_blocks, dtype=np.float32), baselines.fit_sca),
        "float32 CSR": (datasets.draw_sparse_blocks, baselines.fit_sparse_sca),
        "2% missing": (datasets.draw_incomplete_blocks, None),
    }[storage]
    is_auto = n_components == "auto"
    settings = ('"auto"' if is_auto else str(n_components)) + ", scale=True" * scale
    shape = _format_shape(n_samples, feature_counts)
    return Workload(
        f"{estimator_class.__name__}({settings}), {storage}, {shape}",
        lambda *_: draw(n_samples, feature_counts, 10 if is_auto else n_components),
        lambda *blocks, **device: estimator_class(n_components, scale=scale, **device).fit(blocks),
        lambda model: _sum_entries(model.explained_) / len(feature_counts),
        partial(baseline, n_components=n_components) if baseline and not is_auto else None,
        is_estimator=True,
    )


def _create_pls(n_samples, feature_counts):
    return Workload(
        f"compositional_pls(10), {_format_shape(n_samples, feature_counts)}",
        lambda *_: datasets.draw_linked_blocks(n_samples, feature_counts, 30, transform=np.exp),
        partial(mbgpu.compositional_pls, n_components=10),
        lambda result: _sum_entries(result.covariances),
        partial(baselines.compute_pls, n_components=10),
    )


def _create_tuned_pls(n_samples, feature_counts):
    return Workload(
        f'CompositionalPLS("auto"), {_format_shape(n_samples, feature_counts)}',
        lambda *_: datasets.draw_linked_blocks(n_samples, feature_counts, 15, transform=np.exp),
        lambda x, y, **device: mbgpu.CompositionalPLS("auto", **device).fit(x, y),
        lambda model: _sum_entries(model.covariances_),
        is_estimator=True,
    )


def _create_tuned_classifier(n_samples, feature_counts):
    labels = np.arange(n_samples) % 3

    def draw_blocks(*_):
        blocks = datasets.draw_linked_blocks(n_samples, feature_counts, 10)
        for block in blocks:
            block[:, :30] += labels[:, None] == np.arange(30) % 3
        return blocks

    return Workload(
        f'BlockPLSDA(2, keep="auto"), {_format_shape(n_samples, feature_counts)}',
        draw_blocks,
        lambda *blocks, **device: mbgpu.BlockPLSDA(2, keep="auto", **device).fit(blocks, labels),
        lambda model: _sum_entries(model.score_tables()["all"].abs()),
        is_estimator=True,
    )


def create_workloads(shrink=1):
    def shrink_length(length):
        return max(length // shrink, min(length, _MIN_LENGTH))

    def shrink_shape(n_samples, *feature_counts):
        return shrink_length(n_samples), [
            shrink_length(n_features) for n_features in feature_counts
        ]

    def create_gsvd(*row_counts, n_columns):
        return _create_gsvd(
            [shrink_length(n_rows) for n_rows in row_counts], shrink_length(n_columns)
        )

    wide_shape = shrink_shape(1_000, 450_000, 20_000)
    # With fewer features, some of the components would be noise.
    sparse_shape = shrink_length(500_000), [max(shrink_length(4_000), 1_000), 200]
    return [
        _create_estimator(mbgpu.DiscoSCA, 30, "float32", *shrink_shape(200_000, 3_000, 250)),
        create_gsvd(200_000, 100_000, n_columns=2_000),
        _create_gsvd([20, 15], 8, batch_shape=[shrink_length(20_000)]),
        _create_hogsvd((shrink_length(100_000), shrink_length(1_000))),
        _create_diagonalization(mbgpu.jadoc, shrink_length(1_024), 10, method="published"),
        _create_estimator(mbgpu.SCA, 30, "float32 CSR", *sparse_shape),
        _create_diagonalization(mbgpu.jadoc, shrink_length(4_096), 10),
        _create_pls(*shrink_shape(100_000, 5_000, 1_000)),
        _create_estimator(mbgpu.DiscoSCA, 10, "dense", *wide_shape, scale=True),
        _create_estimator(mbgpu.DiscoSCA, "auto", "dense", *shrink_shape(2_000, 50_000, 20_000)),
        _create_diagonalization(mbgpu.jadoc, shrink_length(256), 10),
        _create_tuned_pls(*shrink_shape(5_000, 2_000, 500)),
        _create_estimator(mbgpu.SCA, 10, "2% missing", *shrink_shape(1_000, 50_000, 20_000)),
        create_gsvd(3_000, 2_500, n_columns=2_000),
        _create_diagonalization(mbgpu.jadoc, shrink_length(1_024), 10),
        _create_diagonalization(mbgpu.ajd, shrink_length(256), 50),
        create_gsvd(2_800_000, 2_800_000, n_columns=85),
        _create_decomposition(mbgpu.sca, *wide_shape),
        _create_decomposition(mbgpu.disco, *wide_shape),
        _create_estimator(mbgpu.DiscoSCA, 30, "float32 CSR", *sparse_shape),
        _create_tuned_classifier(*shrink_shape(500, 20_000, 2_000)),
    ]
