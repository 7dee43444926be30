"""Memory and time of each storage kind, at a typical size and at ten times that."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import PCA

import mbgpu
from benchmarks import peers, workloads
from mbgpu.simulate import linked_compositions

MEMORY_LIMIT_SCRIPT = """
import resource, sys, h5py, mbgpu
cap = int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
with h5py.File(sys.argv[1]) as file, mbgpu.memory_budget(cap / 8):
    assert mbgpu.DiscoSCA(4).fit([file["a"], file["b"]]).pattern_.sum() == 6
"""


def draw_single_cells(n_cells, feature_counts, n_entries, n_types=20, seed=0):
    """Return log counts in which each cell type has its own feature rates."""
    rng = np.random.default_rng(seed)
    blocks = []
    types = np.sort(
        rng.choice(n_types, n_cells, p=(sizes := 0.85 ** np.arange(n_types)) / sizes.sum())
    )
    for n_features in feature_counts:
        rows = np.sort(rng.integers(n_cells, size=n_entries * n_features // sum(feature_counts)))
        rates = rng.lognormal(0, 1, n_features) * rng.lognormal(0, 1, (n_types, n_features))
        counts = np.bincount(types[rows], minlength=n_types)
        columns = np.concatenate(
            [rng.choice(n_features, n, p=p / p.sum()) for n, p in zip(counts, rates, strict=True)]
        )
        block = scipy.sparse.csr_array(
            (np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))),
            (n_cells, n_features),
        )
        blocks.append(block.log1p())
    return blocks


@pytest.mark.parametrize("size_factor", [1, 10])
@pytest.mark.parametrize("name", ["DiscoSCA", "GSVD", "CommonFactors", "CompositionalPLS"])
def test_dense(case, name, size_factor):
    blocks = linked_compositions(400, [20_000 * size_factor, 5_000 * size_factor], 4)
    if name == "CompositionalPLS":
        fit = mbgpu.CompositionalPLS(4).fit
    else:

        def fit(*blocks):
            return getattr(mbgpu, name)(4, scale=True, compositional=[0]).fit(blocks)

    model = case.time(
        "dense", f"{name}, 400 x {25_000 * size_factor:,} ({80 * size_factor} MB)", fit, *blocks
    )
    assert model.n_components_ == 4


@pytest.mark.parametrize("size_factor", [1, 10])
def test_sparse(case, size_factor):
    blocks = draw_single_cells(60_000 * size_factor, [18_000, 30_000], 7_000_000 * size_factor)
    name = f"SCA, {60_000 * size_factor:,} x (18,000 + 30,000), R = 6"
    model = case.time("sparse", name, lambda: mbgpu.SCA(6, weighting="none").fit(blocks))

    def compute_error(scores):
        products = sum(block @ (block.T @ scores) for block in blocks)
        products -= products.mean(axis=0)
        scores = scores / np.linalg.norm(scores, axis=0)
        return np.linalg.norm(products / np.linalg.norm(products, axis=0) - scores, axis=0).max()

    case.check_error(compute_error(model.shared_), 1e-9)
    if size_factor == 1:
        concatenated = scipy.sparse.hstack(blocks, format="csr")
        pca = PCA(6, svd_solver="arpack", tol=1e-5, random_state=0)
        case.time_peer(
            "scikit-learn PCA, ARPACK", lambda: pca.fit_transform(concatenated), compute_error
        )


def test_sparse_disco(case):
    blocks = draw_single_cells(60_000, [18_000, 30_000], 7_000_000)
    model = case.time(
        "sparse", "DiscoSCA, the same 60,000 cells", lambda: mbgpu.DiscoSCA(6).fit(blocks)
    )
    assert model.pattern_.all()


def write_hdf5_blocks(path, n_samples):
    h5py = pytest.importorskip("h5py")
    chunk = workloads.draw_omics_blocks(25_000, [300, 200], 4)
    with h5py.File(path, "w") as file:
        for name, block in zip("ab", chunk, strict=True):
            dataset = file.create_dataset(name, (n_samples, block.shape[1]), float)
            for start in range(0, n_samples, 25_000):
                dataset[start : start + 25_000] = block
    return h5py.File(path)


@pytest.mark.parametrize("size_factor", [1, 10])
@pytest.mark.parametrize("storage", ["HDF5", "Dask"])
def test_out_of_core(case, tmp_path, storage, size_factor):
    n_samples = 50_000 * size_factor
    name = f"DiscoSCA, {n_samples:,} x (300 + 200) ({200 * size_factor:,} MB)"
    if storage == "HDF5":
        with write_hdf5_blocks(tmp_path / "x.h5", n_samples) as file:
            model = case.time(storage, name, lambda: mbgpu.DiscoSCA(4).fit([file["a"], file["b"]]))
    else:
        distributed = pytest.importorskip("distributed")
        dask_array = peers.import_optional("dask.array")
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with (
            distributed.LocalCluster(n_workers=2, **options) as cluster,
            distributed.Client(cluster) as client,
        ):
            chunks = client.scatter(
                workloads.draw_omics_blocks(25_000, [300, 200], 4), broadcast=True
            )
            blocks = [
                dask_array.concatenate(
                    [dask_array.from_delayed(chunk, (25_000, n_features), float)]
                    * (2 * size_factor)
                )
                for chunk, n_features in zip(chunks, (300, 200), strict=True)
            ]
            model = case.time(storage, name, lambda: mbgpu.DiscoSCA(4).fit(blocks))
    assert model.pattern_.sum() == 6


@pytest.mark.skipif(
    sys.platform != "linux", reason="RLIMIT_DATA covers mapped memory only on Linux"
)
def test_four_times_the_memory_cap(case, tmp_path):
    write_hdf5_blocks(tmp_path / "x.h5", 1_000_000).close()
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, tmp_path / "x.h5", str(10**9)]
    case.time(
        "capped",
        "DiscoSCA, 4 GB of HDF5 in a process limited to 1 GB",
        lambda: subprocess.run(command, check=True),
    )
    del case.record["peak_mb"]
