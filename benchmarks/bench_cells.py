"""SCA and DISCO of single cells against ARPACK; small SCA; SCA-IND and imputation against SCA."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import svds
from sklearn.decomposition import PCA

import mbgpu
from benchmarks import peers, workloads
from mbgpu.simulate import linked_blocks

_N_CELLS = 26_000
_N_COMPONENTS = 30
_N_TYPES = 22
_N_LINEAGES = 6
_N_GRADIENTS = 12
_N_STATES = 1000

# By assay: features, fraction of markers per type, standard deviation of log levels, mean count
ASSAYS = {
    "genes": (2200, 0.04, 1.5, 0.35),
    "proteins": (180, 0.1, 1.2, 4.0),
    "peaks": (40_000, 0.03, 1.0, 0.035),
}


def draw_cell_states(rng):
    """Return, for each small group of similar cells, its lineage, type and gradient positions."""
    types = rng.choice(_N_TYPES, _N_STATES, p=rng.dirichlet(np.full(_N_TYPES, 0.7)))
    gradients = rng.standard_normal((_N_STATES, _N_GRADIENTS)) * np.geomspace(
        0.4, 0.1, _N_GRADIENTS
    )
    return np.hstack(
        [np.eye(_N_LINEAGES)[types % _N_LINEAGES], 0.7 * np.eye(_N_TYPES)[types], gradients]
    )


@cache
def draw_log_counts(assay):
    """Return a sparse float32 block of log(1 + count), for cells of varying depth."""
    states = draw_cell_states(np.random.default_rng(7))
    n_features, marker_fraction, log_std, mean = ASSAYS[assay]
    rng = np.random.default_rng(n_features)
    shape = (states.shape[1], n_features)
    effects = rng.normal(1, 1, shape) * (rng.random(shape) < marker_fraction)
    groups = []
    for rates in np.exp(states @ effects + rng.normal(0, log_std, n_features)):
        depths = rng.poisson(mean * n_features * rng.lognormal(0, 0.4, _N_CELLS // _N_STATES))
        features = np.repeat(
            np.arange(n_features), rng.multinomial(depths.sum(), rates / rates.sum())
        )
        cells = rng.permutation(np.repeat(np.arange(len(depths)), depths))
        reads = np.ones(len(cells), np.float32), (cells.astype(np.int32), features.astype(np.int32))
        groups.append(scipy.sparse.csr_array(reads, (len(depths), n_features)))
    return scipy.sparse.vstack(groups, format="csr").log1p()


def compute_residual(concatenated, scores, is_centered):
    """Return the largest of the components' residuals, each relative to its eigenvalue."""
    scores = np.asarray(scores, float) / np.linalg.norm(scores, axis=0)
    products = concatenated @ (concatenated.T @ (scores - scores.mean(axis=0) * is_centered))
    products -= products.mean(axis=0) * is_centered
    values, rotation = np.linalg.eigh(scores.T @ products)  # DISCO's scores are rotated.
    return np.max(np.linalg.norm(products @ rotation / values - scores @ rotation, axis=0))


_PEER_RECORDS = {}  # The peer's records by case, so that it runs once for SCA and DISCO


def compare_with_arpack(case, other_assay, method):
    """Time both at a tolerance of 1e-4 of an eigenvalue. ARPACK gets one weighted matrix."""
    if not case.compares_peers:
        pytest.skip("needs NumPy")
    blocks = [draw_log_counts("genes"), draw_log_counts(other_assay)]
    is_estimator = not method.islower()

    def compute_scores():
        if is_estimator:
            return getattr(mbgpu, method)(_N_COMPONENTS).fit(blocks).shared_
        return getattr(mbgpu, method)(blocks, _N_COMPONENTS, shared="rows").shared

    features = f"2,200 genes + {blocks[1].shape[1]:,} {other_assay}"
    name = f"{method}, {_N_CELLS:,} cells x ({features}), R = 30"
    result = case.time("cells", name, compute_scores)
    float64_blocks = (x.astype(float) for x in blocks)
    variances = [np.sum(x.power(2).mean(axis=0) - x.mean(axis=0) ** 2) for x in float64_blocks]
    weighted = [x * float(variance**-0.5) for x, variance in zip(blocks, variances, strict=True)]
    concatenated = scipy.sparse.hstack(weighted if is_estimator else blocks, format="csr")

    def compute_error(scores):
        return compute_residual(concatenated, scores, is_centered=is_estimator)

    case.check_error(compute_error(result), 2e-4)
    if (other_assay, is_estimator) in _PEER_RECORDS:
        case.record.update(_PEER_RECORDS[other_assay, is_estimator])
    elif is_estimator:  # SciPy squares the tolerance.
        pca = PCA(_N_COMPONENTS, svd_solver="arpack", tol=1e-2, random_state=0)
        case.time_peer(
            "scikit-learn PCA, ARPACK", lambda: pca.fit_transform(concatenated), compute_error
        )
    else:
        case.time_peer(
            "ARPACK",
            lambda: svds(concatenated, _N_COMPONENTS, tol=1e-2, random_state=0)[0],
            compute_error,
        )
    _PEER_RECORDS[other_assay, is_estimator] = {
        k: v for k, v in case.record.items() if k.startswith("peer")
    }


@pytest.mark.parametrize("method", ["sca", "SCA", "disco", "DiscoSCA"])
def test_genes_and_proteins(case, method):
    compare_with_arpack(case, "proteins", method)


def test_small(case):
    blocks = linked_blocks(45, [130, 40], [[1, 1, 0], [1, 0, 1]], seed=7)
    workloads.time_decomposition(case, "small", "SCA, 45 x 170, R = 3", mbgpu.sca, blocks, 3)
    if case.compares_peers:
        peers.time_thin_svd(case, blocks)


def draw_three_blocks(n_signals):
    pattern = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 0, 0, 1]])[:, :n_signals]
    name = f"2,000 x 2,700, R = 5, {n_signals} above the noise"
    return linked_blocks(2000, [1200, 900, 600], pattern, seed=7), name


@pytest.mark.parametrize("n_signals", [5, 3])
def test_sca_ind(case, n_signals):
    blocks, name = draw_three_blocks(n_signals)
    result = case.time(
        "beside SCA", f"sca_ind, {name}", lambda *x: mbgpu.sca_ind(x, 5, shared="rows"), *blocks
    )
    assert result.convergence.converged
    if case.compares_peers:
        case.time_peer("our sca", lambda: mbgpu.sca(blocks, 5, shared="rows"))


@pytest.mark.parametrize("n_signals", [5, 3])
def test_missing_entries(case, n_signals):
    """The error is the fraction of a true component's scores that imputation changes."""
    blocks, name = draw_three_blocks(n_signals)
    incomplete_block = np.where(
        np.random.default_rng(7).random(blocks[0].shape) < 0.02, np.nan, blocks[0]
    )
    name = f"SCA with 2% gaps in a block, {name}"
    model = case.time(
        "beside SCA", name, lambda *x: mbgpu.SCA(5).fit(x), incomplete_block, *blocks[1:]
    )
    overlaps = mbgpu.to_numpy(model.shared_).T @ mbgpu.SCA(n_signals).fit(blocks).shared_
    case.check_error(1 - np.sum(overlaps**2, axis=0).min(), 1e-3)
    if case.compares_peers:
        case.time_peer("our SCA without gaps", lambda: mbgpu.SCA(5).fit(blocks))
