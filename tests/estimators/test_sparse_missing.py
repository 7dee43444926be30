"""NaN in a sparse block whose dense copy would exceed the memory budget."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends.numpy_backend import NumpyBackend
from mbgpu._blocks.csr import ScipyCsrMatrix

LARGE_SHAPE = (100_000, 50_000)
MULTIBLOCK = ["SCA", "DiscoSCA", "GSVD", "HOGSVD", "SCAInd"]


def make_blocks(rng, shape, density):
    """Return a sparse block and a dense one that share three classes, and the class indices."""
    classes = np.arange(shape[0]) % 3
    rows = np.repeat(np.arange(shape[0]), 4)
    columns = 8 * classes[rows] + rng.integers(8, size=len(rows))
    values = (1 + classes[rows]) * rng.uniform(1, 2, len(rows))
    signal = scipy.sparse.csr_array((values, (rows, columns)), shape)
    noise = scipy.sparse.random_array(shape, density=density, rng=rng, format="csr")
    dense = rng.normal(size=(3, 8))[classes] + 0.3 * rng.normal(size=(shape[0], 8))
    return signal + noise, dense, classes


@pytest.fixture(scope="module")
def large_blocks():
    sparse, dense, classes = make_blocks(np.random.default_rng(0), LARGE_SHAPE, 1e-5)
    sparse.data[sparse.indptr[-2]] = np.nan
    return sparse, dense, classes


@pytest.fixture
def forbid_densification(monkeypatch):
    """Fail once 0.1% of the large block has been densified, or if 500 MB were allocated."""
    densify = ScipyCsrMatrix.to_dense
    entry_counts = []

    def count_entries(self, rows, columns):
        entry_counts.append(len(range(self.shape[0])[rows]) * len(range(self.shape[1])[columns]))
        assert sum(entry_counts) < 1e-3 * np.prod(LARGE_SHAPE)
        return densify(self, rows, columns)

    monkeypatch.setattr(ScipyCsrMatrix, "to_dense", count_entries)
    tracemalloc.start()
    yield
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 500e6


@pytest.mark.parametrize("name", [*MULTIBLOCK, "BlockPLSDA", "BlockPLS"])
def test_estimator_imputes_without_densifying(name, large_blocks, forbid_densification):
    *blocks, classes = large_blocks
    model = getattr(mbgpu, name)(2).fit(blocks, classes)
    assert model.n_missing_ == {0: 1, 1: 0}
    assert np.isfinite(model.transform(blocks)).all()
    assert model.score(blocks, classes) > 0.3


def test_pls_drops_incomplete_sample_without_densifying(large_blocks, forbid_densification):
    sparse, dense, _ = large_blocks
    with pytest.warns(mbgpu.DataWarning, match="Dropped 1 sample"):
        model = mbgpu.CompositionalPLS(2, compositional="none").fit(sparse, dense)
    assert model.dropped_ == [99_999]
    with pytest.raises(ValueError, match=r"99999.* has missing values"):
        model.predict(sparse)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: mbgpu.sca([x, y], 2, shared="rows"),
        lambda x, y: mbgpu.disco([x, y], 2, shared="rows"),
        lambda x, y: mbgpu.sca_ind([x, y], 2, shared="rows"),
        lambda x, y: mbgpu.hogsvd([x, y], 2, shared="rows"),
        lambda x, y: mbgpu.common_factors([x, y], 2, shared="rows"),
        lambda x, y: mbgpu.gsvd(x, x, rank=2),
        lambda x, y: mbgpu.compositional_pls(x, y, 2, compositional="none"),
        lambda x, y: mbgpu.SOBI(2).fit(x),
    ],
    ids=["sca", "disco", "sca_ind", "hogsvd", "common_factors", "gsvd", "pls", "SOBI"],
)
def test_function_locates_nan_without_densifying(call, large_blocks, forbid_densification):
    sparse, dense, _ = large_blocks
    column = sparse.indices[sparse.indptr[-2]]
    with pytest.raises(ValueError, match=f"has nan at row 99999, column {column} "):
        call(sparse, dense)


def test_other_errors_need_no_densifying(large_blocks, forbid_densification, monkeypatch):
    monkeypatch.setattr(NumpyBackend, "get_total_memory", lambda *_: 16e9)
    sparse, dense, _ = large_blocks
    with pytest.raises(ValueError, match="row 0, column"):
        mbgpu.compositional_pls(sparse, np.exp(dense), 2)
    with pytest.raises(MemoryError, match="fill in or drop the missing cells"):
        mbgpu.SCA(2, compositional=[0]).fit([sparse, dense])
    with pytest.raises(MemoryError, match="fewer samples or features"):
        mbgpu.CommonFactors(2).fit([sparse, dense])  # It needs a Gram matrix, also without NaN.
    infinite = sparse.copy()
    infinite.data[-1] = np.inf
    with pytest.raises(ValueError, match=r"infinite \(inf\) for sample .*99999"):
        mbgpu.SCA(2).fit([infinite, dense])


@pytest.fixture
def small_blocks(rng):
    """A dense copy of the sparse block exceeds a budget of 1 MB, even in float32."""
    sparse, dense, classes = make_blocks(rng, (900, 300), 0.03)
    sparse.data[rng.random(sparse.nnz) < 0.05] = np.nan
    dense[rng.random(dense.shape) < 0.05] = np.nan
    return sparse, dense, classes


def assert_matches_dense_fit(estimator, sparse_blocks, dense_blocks, y=None, atol=1e-4):
    def compute_results(blocks):
        model = estimator.fit(blocks, y)
        scores = np.vstack(mbgpu.to_numpy(model.transform(blocks)))
        summary = model.summary().select_dtypes("number").to_numpy(float)
        return scores / scores.std(), summary, model.score(blocks, y)

    expected = compute_results(dense_blocks)
    with mbgpu.memory_budget(1e6):
        actual = compute_results(sparse_blocks)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_allclose(actual_part, expected_part, atol=atol)


@pytest.mark.parametrize(
    "estimator",
    [
        *(getattr(mbgpu, name)(2) for name in [*MULTIBLOCK, "CommonFactors", "BlockPLSDA"]),
        mbgpu.SCA("auto"),
        mbgpu.SCA(2, scale=True),
        mbgpu.SCA(2, center=False, weighting="none"),
        mbgpu.SCA(2, keep=5),
        mbgpu.SCA(2, compositional=[1]),
        mbgpu.BlockPLS(2, keep="auto", grid=[4, 8], cv=2, n_repeats=1),
    ],
    ids=repr,
)
def test_sparse_imputation_matches_dense(estimator, small_blocks):
    sparse, dense, classes = small_blocks
    dense = np.exp(dense)
    assert_matches_dense_fit(estimator, [sparse, dense], [sparse.toarray(), dense], classes)


def test_sparse_imputation_matches_dense_on_each_backend(backend, dtype, small_blocks):
    if backend.name == "strict":
        pytest.skip("not a backend= choice")
    sparse, dense = (block.astype(dtype) for block in small_blocks[:2])
    estimator = mbgpu.DiscoSCA(2, backend=backend.name, device=backend.device)
    atol = 1e-4 if dtype == np.float64 else 1e-2
    assert_matches_dense_fit(estimator, [sparse, dense], [sparse.toarray(), dense], atol=atol)


def test_sparse_imputation_matches_dense_with_absent_samples(small_blocks):
    sparse, dense, _ = small_blocks
    sparse = sparse.toarray()
    sparse[5] = dense[10:40] = np.nan
    blocks = [scipy.sparse.csc_array(sparse), dense]
    assert_matches_dense_fit(mbgpu.DiscoSCA(2), blocks, [sparse, dense])


def test_sparse_imputation_matches_dense_with_shared_columns(small_blocks):
    blocks = [small_blocks[0][:500], small_blocks[0][400:]]
    dense_blocks = [block.toarray() for block in blocks]
    assert_matches_dense_fit(mbgpu.DiscoSCA(2, shared="columns"), blocks, dense_blocks)


@pytest.mark.parametrize("storage", ["csr", "csc", "dask"])
def test_stored_sparse_imputation_matches_dense(storage, small_blocks, tmp_path):
    sparse, dense, _ = small_blocks
    if storage == "dask":
        dask_array = pytest.importorskip("dask.array")
        stored = dask_array.from_array(scipy.sparse.csr_matrix(sparse), (200, -1), asarray=False)
    else:
        anndata = pytest.importorskip("anndata")
        anndata.AnnData(sparse.asformat(storage)).write_h5ad(tmp_path / "x.h5ad")
        stored = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r").X
    assert_matches_dense_fit(mbgpu.SCA(2), [stored, dense], [sparse.toarray(), dense])


def test_feature_without_observations_is_named(small_blocks):
    values = small_blocks[0].toarray()
    values[:, 7] = np.nan
    with mbgpu.memory_budget(1e6), pytest.raises(ValueError, match=r"7.* in every sample"):
        mbgpu.SCA(2).fit([scipy.sparse.csr_array(values)])


@pytest.mark.filterwarnings("ignore:Dropped 1 sample")
def test_empty_composition_is_reported_without_densifying(large_blocks, forbid_densification):
    sparse, dense, _ = large_blocks
    sparse = sparse.copy()
    sparse.data[sparse.indptr[7] : sparse.indptr[8]] = 0
    with pytest.raises(ValueError, match=r"Sample '7' .* is all zero"):
        mbgpu.CompositionalPLS(compositional="x").fit(sparse, dense)
