"""Each result's error, computed on the host in float64 and independently of the library."""

import numpy as np

from mbgpu import to_numpy


def to_host_double(x):
    x = to_numpy(x)
    return x.astype(np.result_type(x, np.float64), copy=False)


def compute_off_diagonal_rms(matrices, basis):
    basis = to_host_double(basis)
    size = len(basis)
    total = 0
    for matrix in matrices:
        rotated = basis.conj().T @ matrix @ basis
        np.fill_diagonal(rotated, 0)
        total += np.vdot(rotated, rotated).real
    return np.sqrt(total / (len(matrices) * size * (size - 1)))


def count_missed_directions(basis, true_directions):
    """Return how many `true_directions` have no column of `basis` within 8 degrees."""
    return int(
        np.sum(
            np.abs(true_directions.T @ to_host_double(basis)).max(axis=1) < np.cos(np.radians(8))
        )
    )


def compute_gsvd_errors(blocks, left_vectors, values, v):
    """Return the reconstruction and orthonormality errors, estimated with random vectors."""
    v = to_host_double(v)
    reconstruction_errors = []
    orthonormality_errors = []
    rng = np.random.default_rng(0)
    for block, u, scales in zip(
        blocks, map(to_host_double, left_vectors), map(to_host_double, values), strict=True
    ):
        feature_vector = rng.standard_normal(len(v))
        component_vector = rng.standard_normal(len(scales)) * (scales > 0)
        residual = u @ (scales * (v.conj().T @ feature_vector)) - block @ feature_vector
        reconstruction_errors.append(np.linalg.norm(residual) / np.linalg.norm(block))
        orthonormality_errors.append(
            np.abs((u @ component_vector).conj() @ u - component_vector).max()
        )
    return max(reconstruction_errors), max(orthonormality_errors)


def compute_subspace_residual(blocks, scores):
    """Return the relative residual of `scores` as an invariant subspace of the blocks' X X^T."""
    scores = to_host_double(scores)
    products = sum(block @ (block.T @ scores) for block in blocks)
    residuals = products - scores @ (scores.T @ products)
    return np.max(np.linalg.norm(residuals, axis=0) / np.linalg.norm(products, axis=0))


def compute_least_squares_error(blocks, result):
    """Return the residual's largest overlap with a component: zero at a least-squares fit."""
    shared = to_host_double(result.shared)
    specific = [to_host_double(loadings) for loadings in result.specific]
    overlaps = sum(
        np.sum((block.T @ shared - loadings @ (shared.T @ shared)) * loadings, axis=0)
        for block, loadings in zip(blocks, specific, strict=True)
    )
    return np.abs(overlaps).max() / sum(np.vdot(block, block) for block in blocks)


def clr(x):
    logs = np.log(x)
    logs -= logs.mean(axis=1, keepdims=True)
    return logs


def compute_pls_error(x, y, x_weights, x_scores):
    """Return the larger of the first weight's eigenvector residual and any score correlation."""
    z = clr(x)
    v = clr(y)
    first_weights = to_host_double(x_weights)[:, 0]
    scores = to_host_double(x_scores)
    z -= z.mean(axis=0)
    v -= v.mean(axis=0)
    product = (v @ ((z @ first_weights) @ v)) @ z
    residual = np.linalg.norm(
        product / np.linalg.norm(product) - first_weights / np.linalg.norm(first_weights)
    )
    return max(residual, np.abs(np.corrcoef(scores.T) - np.eye(scores.shape[1])).max())
