"""The headline cases: NumPy against the peers, and other CPU backends against NumPy."""

from functools import partial

import numpy as np
import pytest

import mbgpu
from benchmarks import checks, peers, workloads
from mbgpu.simulate import linked_compositions, similar_matrices

# All combinations of size and number of matrices, with varying similarity
JADOC_GRID = [
    (250, 5, 0.25),
    (250, 10, 0.999),
    (250, 32, 0.9),
    (500, 5, 0.9),
    (500, 10, 0.5),
    (500, 32, 0.99),
    (1000, 5, 0.99),
    (1000, 10, 0.75),
    (1000, 32, 0.25),
]


def format_label(size, n_matrices, similarity):
    return f"N = {size:,}, K = {n_matrices}, similarity {similarity}"


@pytest.fixture(scope="module")
def peer_records():
    """The peer's records by case, so that it runs once for the two JADOC comparisons."""
    return {}


def time_cached_peer(case, peer_records, shape):
    matrices = similar_matrices(shape[1], shape[0], shape[2], seed=7)
    if case.compares_peers and shape not in peer_records:
        peers.time_authors_jadoc(case, matrices)
        peer_records[shape] = dict(case.record)
    case.record.update(peer_records.get(shape, {}))
    return matrices, case.record.get("peer_error")


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize("shape", JADOC_GRID, ids=str)
def test_jadoc_to_the_peers_residual(case, peer_records, shape):
    if not (case.compares_peers and peers.import_optional("jadoc")):
        pytest.skip("needs NumPy and jadoc.py")
    matrices, peer_residual = time_cached_peer(case, peer_records, shape)
    steps = next(
        n for n in range(100) if mbgpu.jadoc(matrices, max_iter=n).residual <= peer_residual
    )
    workloads.time_jadoc(
        case, "jadoc-reach", format_label(*shape), matrices, peer_residual, max_iter=steps
    )


@pytest.mark.parametrize("shape", JADOC_GRID, ids=str)
def test_jadoc_default(case, peer_records, shape):
    matrices, peer_residual = time_cached_peer(case, peer_records, shape)
    assert workloads.time_jadoc(
        case, "jadoc-default", format_label(*shape), matrices, peer_residual
    ).convergence.converged


def test_jadoc_published(case, peer_records):
    matrices, peer_residual = time_cached_peer(case, peer_records, (500, 5, 0.9))
    limit = peer_residual and peer_residual * (1 + 1e-6)
    workloads.time_jadoc(
        case, "jadoc-published", format_label(500, 5, 0.9), matrices, limit, method="published"
    )


SOURCE_VARIANCES = {
    "N = 32, one source 1e5 times louder": np.append(1e5, np.ones(31)),
    "N = 128, variances from 1 to 1e-5": np.geomspace(1, 1e-5, 128),
    "N = 500, variances from 1 to 1e-5": np.geomspace(1, 1e-5, 500),
}


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
@pytest.mark.parametrize("name", SOURCE_VARIANCES)
def test_jadoc_sampled(case, name, criterion):
    """The error is the number of sources that were missed."""
    matrices, mixing = workloads.draw_sample_covariances(SOURCE_VARIANCES[name], 10, 20_000, seed=7)
    solve = partial(mbgpu.jadoc, criterion=criterion)
    result = case.time("jadoc-sampled", f"{name}, {criterion}", solve, matrices)
    case.check_error(checks.count_missed_directions(result.basis, mixing), 0)
    case.record["steps"] = result.convergence.n_iter
    if case.compares_peers and criterion == "logdet":
        peers.time_authors_jadoc(
            case, matrices, partial(checks.count_missed_directions, true_directions=mixing)
        )


@pytest.mark.filterwarnings("ignore:Convergence not reached")
def test_jadoc_off_diagonal(case):
    matrices = similar_matrices(10, 100, 0.9, seed=7)
    if case.compares_peers and (module := peers.import_optional("pyriemann.geometry.ajd")):
        case.time_peer(
            "pyRiemann rjd",
            lambda: module.rjd(matrices, n_iter_max=20)[0],
            lambda basis: checks.compute_off_diagonal_rms(matrices, basis),
        )
    limit = 1.01 * case.record.get("peer_error", 0)
    workloads.time_jadoc(
        case, "jadoc-offdiag", format_label(100, 10, 0.9), matrices, limit, criterion="offdiag"
    )


@pytest.mark.parametrize(
    ("group", "shape", "peer"),
    [
        ("gsvd-tall", (20_000, 10_000, 500, 1), peers.time_easygsvd),
        ("gsvd-ill", (20_000, 10_000, 500, 1e5), peers.time_easygsvd),
        ("gsvd-square", (3_500, 3_000, 1_200, 1), peers.time_easygsvd),
        ("gsvd-lapack", (2_000, 1_500, 200, 1), peers.time_lapack_gsvd),
    ],
)
def test_gsvd(case, group, shape, peer):
    a, b = workloads.draw_gsvd_pair(*shape, seed=7)
    workloads.time_gsvd(case, group, "({:,} + {:,}) x {:,}, condition {:g}".format(*shape), a, b)
    if case.compares_peers:
        peer(case, a, b)


def test_disco(case):
    blocks = workloads.draw_omics_blocks(500, [30_000, 20_000], 4)
    result = workloads.time_decomposition(
        case, "disco", "500 x 50,000, R = 4", mbgpu.disco, blocks, 4
    )
    np.testing.assert_array_equal(mbgpu.to_numpy(result.pattern), workloads.PATTERNS[4])
    if case.compares_peers:
        tall = np.hstack(blocks).T  # LAPACK is faster on the tall orientation.
        case.time_peer(
            "thin SVD",
            lambda: np.linalg.svd(tall, full_matrices=False)[2][:4].T,
            lambda scores: checks.compute_subspace_residual(blocks, scores),
        )


@pytest.mark.parametrize("n_signals", [6, 4])
def test_sca(case, n_signals):
    blocks = workloads.draw_omics_blocks(500, [30_000, 20_000], n_signals)
    name = f"500 x 50,000, R = 6, {n_signals} above the noise"
    workloads.time_decomposition(case, f"sca-{n_signals}", name, mbgpu.sca, blocks, 6)
    if case.compares_peers:
        peers.time_truncated_svds(case, blocks, 6)


@pytest.mark.parametrize(
    "shape", [(500, 5_000, 1_000), (20_000, 1_000, 200), (300, 20_000, 2_000)], ids=str
)
def test_pls(case, shape):
    x, y = linked_compositions(shape[0], shape[1:], 10, seed=7)
    workloads.time_pls(case, "pls", "{:,} x ({:,}, {:,})".format(*shape), x, y, 10)
    if case.compares_peers:
        peers.time_pls(case, x, y, 10)


@pytest.mark.parametrize("method", ["GSVD", "SCA", "DISCO", "JADOC", "PLS"])
def test_small(case, method):
    blocks = workloads.draw_omics_blocks(28, [144, 44], 4)
    if method == "GSVD":
        workloads.time_gsvd(case, "small", "GSVD, (144 + 44) x 28", *(block.T for block in blocks))
    elif method == "JADOC":
        matrices = np.stack([block @ block.T for block in blocks])
        workloads.time_jadoc(case, "small", "JADOC, N = 28, K = 2", matrices, None)
    elif method == "PLS":
        x, y = linked_compositions(144, [28, 28], 3)
        workloads.time_pls(case, "small", "PLS, 144 x (28, 28), 3 components", x, y, 3)
    else:
        function = getattr(mbgpu, method.lower())
        workloads.time_decomposition(
            case, "small", f"{method}, 28 x (144 + 44), R = 4", function, blocks, 4
        )
