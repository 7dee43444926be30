"""PLS beyond the headline cases: small calls, cross-validation, permutations and other tasks."""

import warnings

import numpy as np
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold

import mbgpu
from benchmarks import checks, peers, pls_rates, workloads
from mbgpu._backends.diagnostics import time_call
from mbgpu.simulate import linked_compositions


@pytest.mark.parametrize("n_components", [3, 10])
def test_small(case, n_components):
    x, y = linked_compositions(60, [45, 14], 3, seed=7)
    workloads.time_pls(
        case, "small PLS", f"60 x (45, 14), {n_components} components", x, y, n_components
    )
    if case.compares_peers:
        peers.time_pls(case, x, y, n_components)


@pytest.mark.parametrize("shape", [(500, 5_000, 1_000), (20_000, 1_000, 200)], ids=str)
def test_cross_validation(case, shape):
    x, y = linked_compositions(shape[0], shape[1:], 10, seed=7)
    splitter = KFold(10, shuffle=True, random_state=0)
    name = "{:,} x ({:,}, {:,}), with the fit".format(*shape)
    model = case.time("10-fold PLS", name, mbgpu.CompositionalPLS(10, cv=splitter).fit, x, y)
    assert 0.6 < model.summary()["Q2 cumulative"].iloc[-1] < 0.7

    def run_sklearn_loop():
        z = checks.clr(x)
        v = checks.clr(y)
        with warnings.catch_warnings(action="ignore"):
            for train, test in splitter.split(z):
                PLSRegression(10, scale=False, copy=False).fit(z[train], v[train]).predict(z[test])

    def run_ikpls(algorithm):
        folds = np.random.default_rng(0).permutation(len(x)) % 10
        module.PLS(algorithm, scale_X=False, scale_Y=False, copy=False).cross_validate(
            checks.clr(x),
            checks.clr(y),
            10,
            folds,
            lambda y_true, y_predicted: np.sum((y_predicted - y_true) ** 2, axis=(1, 2)),
            n_jobs=1,
            verbose=0,
        )

    if not case.compares_peers:
        return
    if shape[0] < shape[1]:
        case.time_peer("a loop over scikit-learn", run_sklearn_loop)
    elif module := peers.import_optional("ikpls.fast_cross_validation.numpy"):
        case.time_peer("ikpls fast cross-validation", lambda: run_ikpls(2))


def test_cross_validation_with_zeros(case):
    x, y = pls_rates.draw_sequencing_counts(np.random.default_rng(0), 300, (2_000, 500), link=0.5)
    fit = mbgpu.CompositionalPLS(5, cv=10).fit
    with warnings.catch_warnings(action="ignore", category=mbgpu.DataWarning):
        model = case.time("10-fold PLS", "300 x (2,000, 500) counts with zeros", fit, x, y)
    assert model.summary()["Q2 cumulative"].iloc[0] > 0


def time_naive_permutations(x, y, n_permutations):
    """Return the seconds per permutation, and the covariances. Wide blocks are reduced by QR."""
    from scipy.sparse.linalg import svds

    z, v = (logs - logs.mean(axis=0) for logs in map(checks.clr, (x, y)))
    z, v = (
        np.linalg.qr(block.T, "r").T if block.shape[1] > len(block) else block for block in (z, v)
    )
    rng = np.random.default_rng(0)
    values = []

    def run_permutation():
        cross = z.T @ v[np.argsort(rng.uniform(size=len(v)))]
        if min(cross.shape) < 50:
            values.append(np.linalg.eigvalsh(cross.T @ cross)[-1] ** 0.5)
        else:
            values.append(svds(cross, 1, tol=3e-3, return_singular_vectors=False)[0])

    seconds = np.median([time_call(run_permutation)[0] for _ in range(n_permutations)])
    return seconds, np.array(values) / (len(v) - 1)


@pytest.mark.parametrize(
    ("shape", "n_factors"),
    [
        ((500, 5_000, 1_000), 10),
        ((300, 20_000, 2_000), 10),
        ((2_000, 600, 200), 10),
        ((3_000, 2_000, 3), 2),
        ((500, 3_000, 1_000), 0),
    ],
    ids=str,
)
def test_permutations(case, shape, n_factors):
    """Blocks without factors have the flattest spectrum, on which Lanczos iteration is slowest."""
    rng = np.random.default_rng(7)
    if n_factors:
        x, y = linked_compositions(shape[0], shape[1:], n_factors, seed=7)
    else:
        x, y = (rng.lognormal(size=(shape[0], n_features)) for n_features in shape[1:])
    name = "{:,} x ({:,}, {:,}), {} factors".format(*shape, n_factors)
    result = case.time("999 permutations", name, mbgpu.CompositionalPLS().permutation_test, x, y)
    assert (result.p_value == 0.001) == bool(n_factors)
    seconds, expected = time_naive_permutations(x, y, 30)
    case.check_error(np.abs(result.permuted[:30] / expected - 1).max(), 1e-7)
    case.record.update(peer="a cross-product each, from 30", peer_seconds=999 * seconds)


@pytest.mark.parametrize("task", ["predict", "score", "bootstrap"])
def test_pls_tasks(case, task):
    x, y = linked_compositions(1_000, [3_000, 300], 4)
    model = mbgpu.CompositionalPLS(4).fit(x, y)
    calls = {
        "predict": lambda x, _: model.predict(x),
        "score": model.score,
        "bootstrap": lambda x, y: model.bootstrap(x, y, 50),
    }
    title = "50 bootstrap draws" if task == "bootstrap" else task
    case.time("PLS, 1,000 x (3,000, 300)", title, calls[task], x, y)
    case.check_error(abs(model.score(x, y) - model.r2y_.sum()), 1e-10)
