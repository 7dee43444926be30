"""`ajd`, `SOBI` and the `ajd` command. The error is Amari's index relative to the true mixing."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.signal import lfilter

import mbgpu
from benchmarks import peers
from mbgpu._backends.diagnostics import time_call
from mbgpu.cli import main

PEER_SHAPES = [(128, 10), (128, 100), (256, 10), (256, 30)]
# A typical size, and ten times that on each axis: problems, matrices and channels.
SCALED_SHAPES = [(1, 20, 32), (10, 20, 32), (1, 200, 32), (1, 20, 320)]


def compute_amari_index(basis, mixing):
    """Return Amari's index: 0 if each filter passes one source, at most 1, for any scaling."""
    gains = np.abs(mbgpu.to_numpy(basis).T @ mixing)
    gains /= gains.max(axis=1, keepdims=True)
    rows = np.sum(gains)
    columns = np.sum(gains / gains.max(axis=0))
    return (rows + columns - 2 * len(gains)) / (2 * len(gains) * (len(gains) - 1))


def draw_covariances(size, n_matrices, seed=7):
    """Return covariances of 40 N samples each, by Bartlett's decomposition, and the mixing."""
    rng = np.random.default_rng(seed)
    n_samples = 40 * size
    mixing = rng.standard_normal((size, size))
    roots = rng.standard_normal((n_matrices, size, size))
    pivots = np.sqrt(rng.chisquare(n_samples - np.arange(size), (n_matrices, 1, size)))
    stds = np.sqrt(rng.uniform(0.1, 2, (n_matrices, 1, size)) / n_samples)
    factors = (mixing * stds) @ (np.tril(roots, -1) + pivots * np.eye(size))
    return factors @ factors.mT, mixing


def draw_indefinite_matrices(size, n_matrices, seed=7):
    """Return mixed identity and Gaussian diagonals (lag 0 and later lags), with noise of 0.01."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((size, size))
    noise = rng.standard_normal((n_matrices, size, size))
    diagonals = np.vstack([np.ones(size), rng.standard_normal((n_matrices - 1, size))])
    inner = diagonals[:, None] * np.eye(size) + 0.01 * (noise + noise.mT) / 2**0.5
    return mixing @ inner @ mixing.T, mixing


GENERATORS = {"covariances": draw_covariances, "indefinite": draw_indefinite_matrices}


def compare_with_peer(case, group, matrices, mixing, name=None, peer=None):
    """Time `ajd`, whose error may exceed the peer's by 2%. `peer` returns a transposed basis."""
    result = case.time(group, "N = {1}, K = {0}".format(*matrices.shape), mbgpu.ajd, matrices)
    assert result.convergence.converged
    case.record["steps"] = result.convergence.n_iter
    if case.compares_peers and peer:
        case.time_peer(name, peer, lambda rows: compute_amari_index(rows.T, mixing))
    case.check_error(
        compute_amari_index(result.basis, mixing), 1.02 * case.record.get("peer_error", 0.01)
    )


@pytest.mark.parametrize("shape", PEER_SHAPES, ids=str)
def test_logdet(case, shape):
    matrices, mixing = draw_covariances(*shape)
    module = peers.import_optional("qndiag")
    peer = module and (lambda: module.qndiag(matrices)[0])
    compare_with_peer(case, "ajd-logdet", matrices, mixing, "qndiag", peer)


@pytest.mark.filterwarnings("ignore:Convergence not reached")
@pytest.mark.parametrize("shape", PEER_SHAPES, ids=str)
def test_offdiag(case, shape):
    matrices, mixing = draw_indefinite_matrices(*shape)
    module = peers.import_optional("pyriemann.geometry.ajd")
    peer = module and (lambda: module.uwedge(matrices.copy())[0])
    compare_with_peer(case, "ajd-offdiag", matrices, mixing, "pyRiemann uwedge", peer)


@pytest.mark.filterwarnings("ignore:Convergence not reached")
def test_phams_algorithm(case):
    """It loops over the pairs in Python, so it is run once, and from a whitened start."""
    matrices, mixing = draw_covariances(128, 10)
    module = peers.import_optional("pyriemann.geometry.ajd")
    compare_with_peer(case, "ajd-pham", matrices, mixing)
    if case.compares_peers and module:
        whitening = np.linalg.inv(np.linalg.cholesky(matrices.mean(axis=0)))
        seconds, (rows, _) = time_call(lambda: module.ajd_pham(whitening @ matrices @ whitening.T))
        error = compute_amari_index((rows @ whitening).T, mixing)
        case.record.update(peer="pyRiemann ajd_pham", peer_seconds=seconds, peer_error=error)
        case.check_error(case.record["error"], 1.02 * error)


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("shape", SCALED_SHAPES, ids=str)
def test_sizes(case, kind, shape):
    draw_problem = GENERATORS[kind]
    batch_size, n_matrices, size = shape
    stack, mixings = map(
        np.stack,
        zip(*(draw_problem(size, n_matrices, seed) for seed in range(batch_size)), strict=True),
    )
    name = f"{kind}, {batch_size} x {n_matrices} x {size} x {size}"
    result = case.time("ajd", name, mbgpu.ajd, stack)
    case.check_error(max(map(compute_amari_index, mbgpu.to_numpy(result.basis), mixings)), 0.01)


@pytest.mark.parametrize(
    "shape", [(30_000, 32, 10), (300_000, 32, 10), (30_000, 320, 10), (30_000, 32, 100)], ids=str
)
def test_sobi(case, shape):
    n_samples, n_channels, lags = shape
    rng = np.random.default_rng(7)
    resonators = [[1, -2 * 0.98 * np.cos(x), 0.98**2] for x in np.linspace(0.1, 3, n_channels)]
    sources = np.stack(
        [lfilter([1], denominator, rng.standard_normal(n_samples)) for denominator in resonators]
    )
    mixing = rng.standard_normal((n_channels, n_channels))
    series = sources.T @ mixing.T
    name = f"{n_samples:,} x {n_channels}, {lags} lags"
    model = case.time("SOBI", name, mbgpu.SOBI(lags=lags).fit, series)
    case.check_error(
        compute_amari_index(mbgpu.to_numpy(model.components_).T, mixing * sources.std(axis=1)), 0.02
    )


@pytest.mark.parametrize("shape", [shape[1:] for shape in SCALED_SHAPES if shape[0] == 1], ids=str)
def test_command(case, tmp_path, shape):
    n_matrices, size = shape
    output_directory = tmp_path / "results"
    matrices, mixing = draw_covariances(size, n_matrices)
    np.save(tmp_path / "stack.npy", matrices.astype(case.dtype))
    arguments = ["ajd", str(tmp_path / "stack.npy"), "--out", str(output_directory), "--force"]
    arguments += ["--backend", case.backend, "--device", case.device]
    name = f"{n_matrices} x {size} x {size}, with the report"
    assert case.time("mbgpu ajd", name, lambda: CliRunner().invoke(main, arguments)).exit_code == 0
    case.check_error(
        compute_amari_index(
            pd.read_csv(output_directory / "basis.csv", index_col=0).to_numpy(), mixing
        ),
        0.01,
    )
