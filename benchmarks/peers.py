"""Other implementations at their best settings. A benchmark runs without one that is absent."""

import contextlib
import importlib
import io
import warnings

import numpy as np

from benchmarks import checks


def import_optional(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def time_authors_jadoc(case, matrices, compute_error=None):
    """Time `jadoc.py` of devlaming/jadoc, if it is on PYTHONPATH.

    Return `compute_error` of its basis, by default the residual.
    """
    module = import_optional("jadoc")
    if module is None:
        return None

    def compute_basis(matrices):
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return module.PerformJADOC(matrices).conj().T

    compute_basis(matrices[:, :20, :20].copy())  # Numba compiles here, outside the timing.
    compute_error = compute_error or (
        lambda basis: checks.compute_off_diagonal_rms(matrices, basis)
    )
    case.time_peer("jadoc.py", lambda: compute_basis(matrices), compute_error)
    return case.record["peer_error"]


def time_easygsvd(case, a, b):
    def compute_error(result):
        u1 = np.pad(result.Uhat, ((0, 0), (0, len(result.c) - result.Uhat.shape[1])))
        u2 = np.pad(result.Vhat, ((0, 0), (len(result.c) - result.Vhat.shape[1], 0)))
        values = result.c * u1.any(axis=0), result.s * u2.any(axis=0)
        return max(checks.compute_gsvd_errors((a, b), (u1, u2), values, result.Y))

    if module := import_optional("easygsvd"):
        case.time_peer("easygsvd", lambda: module.gsvd(a, b), compute_error)


def time_lapack_gsvd(case, a, b):
    def compute_error(result):
        u1, u2, c, s, v = result
        return max(
            checks.compute_gsvd_errors((a, b), (u1 @ c, u2 @ s), [np.ones(len(v))] * 2, v)[:1]
        )

    if module := import_optional("gsvd4py"):
        case.time_peer("LAPACK ggsvd3", lambda: module.gsvd(a, b, mode="econ"), compute_error)


def time_thin_svd(case, blocks):
    """Time the first step of the R and MATLAB programs, which bounds their speed."""
    concatenated = np.hstack(blocks)
    tall = concatenated if len(concatenated) > concatenated.shape[1] else concatenated.T
    case.time_peer("thin SVD", lambda: np.linalg.svd(tall, full_matrices=False))


def time_majorization(case, matrix, weights, true_loss):
    """Time Kiers' iteration on the full matrix, from as many starts as mbgpu uses."""
    bound = np.linalg.norm(matrix, 2) ** 2
    size = matrix.shape[1]

    def minimize_loss(rotation):
        loss_limit = np.inf
        while (loss := np.vdot(residual := weights * (matrix @ rotation), residual)) < loss_limit:
            left, _, right = np.linalg.svd(bound * rotation - matrix.T @ residual)
            rotation = left @ right
            loss_limit = loss * (1 - 1e-6)
        return loss / true_loss

    starts = np.linalg.qr(np.random.default_rng(0).standard_normal((24, size, size)))[0]
    case.time_peer("plain majorization", lambda: min(map(minimize_loss, starts)), float)


def time_truncated_svds(case, blocks, n_components, exact=False):
    """Time truncated SVDs. `exact` omits the randomized one, whose error depends on the data."""
    from scipy.sparse.linalg import svds
    from sklearn.utils.extmath import randomized_svd

    concatenated = np.hstack(blocks)

    def compute_error(result):
        return checks.compute_subspace_residual(blocks, result[0])

    case.time_peer(
        "ARPACK", lambda: svds(concatenated, n_components, tol=1e-5, random_state=0), compute_error
    )
    if not exact:
        case.time_peer(
            "randomized SVD",
            lambda: randomized_svd(concatenated, n_components, random_state=0),
            compute_error,
        )


def time_pls(case, x, y, n_components):
    from sklearn.cross_decomposition import PLSRegression

    def fit_sklearn():
        with warnings.catch_warnings(action="ignore"):
            model = PLSRegression(n_components, scale=False, copy=False).fit(
                checks.clr(x), checks.clr(y)
            )
        return model.x_weights_, model.x_scores_

    def fit_ikpls(algorithm):
        model = module.PLS(algorithm, scale_X=False, scale_Y=False, copy=False)
        return model.fit(checks.clr(x), checks.clr(y), n_components)

    def compute_ikpls_error(model):
        return checks.compute_pls_error(x, y, model.W, checks.clr(x) @ model.R)

    # It decomposes a matrix of the narrower block's width for each component: slow if wide.
    if min(x.shape[1], y.shape[1]) <= 1000 and (module := import_optional("ikpls.numpy")):
        # Its second algorithm forms a parts x parts matrix, which is faster only on tall data.
        for algorithm in (1, 2) if len(x) > x.shape[1] else (1,):
            case.time_peer(
                f"ikpls {algorithm}", lambda a=algorithm: fit_ikpls(a), compute_ikpls_error
            )
    case.time_peer(
        "scikit-learn", fit_sklearn, lambda result: checks.compute_pls_error(x, y, *result)
    )
