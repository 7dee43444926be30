"""One timed and checked call of each method, for any shape."""

import numpy as np

import mbgpu
from benchmarks import checks
from mbgpu.simulate import linked_blocks

PATTERNS = {4: [[1, 1, 1, 0], [1, 1, 0, 1]], 6: [[1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1]]}


def draw_gsvd_pair(n_rows_a, n_rows_b, n_columns, condition=1, seed=0):
    rng = np.random.default_rng(seed)
    pair = [rng.standard_normal((n_rows, n_columns)) for n_rows in (n_rows_a, n_rows_b)]
    if condition == 1:
        return pair
    rotation = np.linalg.qr(rng.standard_normal((n_columns, n_columns)))[0]
    return [
        block @ (np.geomspace(1, 1 / condition, n_columns)[:, None] * rotation) for block in pair
    ]


def draw_omics_blocks(n_samples, feature_counts, n_components):
    return linked_blocks(n_samples, feature_counts, PATTERNS[n_components])


def draw_sample_covariances(base_variances, n_matrices, n_samples, seed=0):
    """Return sample covariances of orthogonally mixed sources, and the mixing matrix.

    A source's variance is 0.5 to 2 times its entry of `base_variances`.
    """
    rng = np.random.default_rng(seed)
    size = len(base_variances)
    mixing = np.linalg.qr(rng.standard_normal((size, size)))[0]
    matrices = []
    for variances in rng.uniform(0.5, 2, (n_matrices, size)) * base_variances:
        samples = rng.standard_normal((n_samples, size)) * np.sqrt(variances) @ mixing.T
        matrices.append(samples.T @ samples / n_samples)
    return np.stack(matrices), mixing


def time_gsvd(case, group, name, a, b):
    result = case.time(group, name, mbgpu.gsvd, a, b)
    reconstruction_error, orthonormality_error = checks.compute_gsvd_errors(
        (a, b), (result.u1, result.u2), (result.c, result.s), result.v
    )
    case.check_error(reconstruction_error, 1e-12)
    case.check_error(max(reconstruction_error, orthonormality_error), 1e-10)


def time_decomposition(case, group, name, method, blocks, n_components):
    result = case.time(group, name, lambda *x: method(x, n_components, shared="rows"), *blocks)
    case.check_error(checks.compute_subspace_residual(blocks, result.shared), 1e-10)
    return result


def time_jadoc(case, group, name, matrices, limit, **options):
    result = case.time(group, name, lambda x: mbgpu.jadoc(x, **options), matrices)
    basis = checks.to_host_double(result.basis)
    case.check_error(np.abs(basis.conj().T @ basis - np.eye(len(basis))).max(), 1e-13)
    initial_residual = checks.compute_off_diagonal_rms(matrices, np.eye(len(basis)))
    case.check_error(checks.compute_off_diagonal_rms(matrices, basis), limit or initial_residual)
    case.record["steps"] = result.convergence.n_iter
    return result


def time_pls(case, group, name, x, y, n_components):
    result = case.time(group, name, lambda x, y: mbgpu.compositional_pls(x, y, n_components), x, y)
    case.check_error(checks.compute_pls_error(x, y, result.x_weights, result.x_scores), 1e-10)
