"""The four methods on public data, against their reference values."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import mbgpu
from tests.planted import orthonormality_error, read_table


@pytest.fixture
def tumours(data):
    blocks = [read_table(data / "stategra_gbm" / f"{name}.csv") for name in ("mrna", "mirna")]
    blocks = [(block - block.mean(axis=0)) / block.std(axis=0) for block in blocks]
    return [block / np.linalg.norm(block) for block in blocks]


def test_disco_gives_stategras_table(backend, tumours):
    result = backend.run(mbgpu.disco, tumours, 6, shared="rows")
    assert_array_equal(result.pattern, [[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1]])
    published = [
        [0.5474045, 0.1743694, 0.19867673, 0.07953539, 0, 0],
        [0.6189477, 0.0927475, 0, 0, 0.1632240, 0.1249985],
    ]
    assert_allclose(result.explained, published, atol=2e-5)


def test_gsvd_of_the_tumours(backend, tumours):
    a, b = (block.T for block in tumours)
    adapted = backend.run(mbgpu.gsvd, a, b, rank=6)
    assert_allclose(adapted.c**2, [1, 0.9999937, 0.5211763, 0.3859554, 0.0000026, 0], atol=1e-6)
    whole = backend.run(mbgpu.gsvd, a, b)
    for block, u, values in ((a, whole.u1, whole.c), (b, whole.u2, whole.s)):
        assert np.linalg.norm((u * values) @ whole.v.T - block) < 1e-12
        assert orthonormality_error(u[:, values > 0]) < 1e-10


def test_jadoc_finds_the_blinks(backend, data):
    eeg = np.genfromtxt(data / "eeg_blinks" / "eeg.csv", delimiter=",", names=True)
    channels, signal = np.array(eeg.dtype.names), np.array(eeg.tolist())
    signal -= signal.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(signal.T))
    white = signal @ axes / np.sqrt(variances)
    lagged = np.stack([white[:-lag].T @ white[lag:] / (len(white) - lag) for lag in (1, 2, 3)])
    lagged = (lagged + lagged.mT) / 2
    result = backend.run(mbgpu.jadoc, lagged, criterion="offdiag")
    patterns = axes * np.sqrt(variances) @ result.basis
    blink = np.abs(patterns[:, np.argmax(np.sum(patterns**2, axis=0))])
    assert set(channels[np.argsort(-blink)[:2]]) == {"Fp1", "Fp2"}
    assert result.residual == pytest.approx(mbgpu.jadoc(lagged, criterion="offdiag").residual, 1e-3)


def test_pls_of_the_soils(backend, data):
    x, y = (read_table(data / "gemas" / f"{name}.csv") for name in ("texture", "elements"))
    complete = np.all(x > 0, axis=1)
    result = backend.run(mbgpu.compositional_pls, x[complete], y[complete, :18], 2)
    assert_allclose(result.covariances[0] * 2081 / 2082, 0.6227237, atol=1e-7)
    assert_allclose(result.x_weights[:, 0], [0.7381586, -0.0668519, -0.6713067], atol=1e-7)
    correlation = np.corrcoef(result.x_scores[:, 0], result.y_scores[:, 0])[0, 1]
    assert correlation == pytest.approx(0.55957, abs=1e-5)


def load_log_counts(path):
    """log1p(x / s) of sparse counts, where s is the row total over the median total."""
    counts = scipy.sparse.csr_array(scipy.sparse.load_npz(path), dtype=float)
    totals = counts.sum(axis=1)
    return (scipy.sparse.diags_array(np.median(totals) / totals) @ counts).log1p()


def test_sparse_disco_clusters_cite_seq_cell_types(backend, data):
    directory = data / "cite_pbmc"
    if backend.name == "strict" or not directory.is_dir():
        pytest.skip("needs cite_pbmc, and a backend with sparse matrices")
    blocks = [load_log_counts(directory / f"{name}.npz") for name in ("rna", "protein")]
    model = mbgpu.DiscoSCA(15, whiten=False, backend=backend.name, device=backend.device)
    clusters = KMeans(4, n_init=10, random_state=0).fit_predict(model.fit(blocks).shared_)
    cells = pd.read_csv(directory / "samples.csv")
    assert adjusted_rand_score(cells["cell_type"], clusters) == pytest.approx(0.50, abs=0.02)
    assert adjusted_rand_score(cells["batch"], clusters) == pytest.approx(0.28, abs=0.02)
    expected = mbgpu.DiscoSCA(15, whiten=False).fit(blocks)
    assert_array_equal(model.summary()["kind"], expected.summary()["kind"])
    assert_allclose(model.explained_, expected.explained_, atol=1e-6)
