"""Joint diagonalization by Jacobi rotations: a reference implementation independent of mbgpu."""

import numpy as np

from tests.planted import congruence


def _generate_pair_rounds(size):
    """Yield every index pair once, in rounds of disjoint pairs."""
    indices = np.arange(size + size % 2)
    for _ in range(len(indices) - 1):
        first = indices[: len(indices) // 2]
        second = indices[::-1][: len(indices) // 2]
        is_valid = np.maximum(first, second) < size
        yield first[is_valid], second[is_valid]
        indices = np.append(indices[0], np.roll(indices[1:], 1))


def compute_jacobi_basis(matrices, basis, alpha=None, weights=None, sweeps=200):
    """Return `basis` after float64 Jacobi sweeps, which stop when all angles are negligible.

    Without `alpha`, these are Cardoso and Souloumiac's rotations. With it, a matrix's weight
    for a pair is the inverse product of its two shrunk diagonals, as in Flury's equations.
    """
    basis = basis.astype(np.result_type(matrices, np.float64))
    left, _, right = np.linalg.svd(basis)
    basis = left @ right
    rotated = basis.conj().T @ matrices @ basis
    mean_eigenvalues = np.einsum("kii->k", rotated).real[:, None] / len(basis)
    weights = np.ones((len(matrices), 1)) if weights is None else np.asarray(weights)[:, None]
    for _ in range(sweeps):
        max_sine = 0
        for i, j in _generate_pair_rounds(len(basis)):
            diagonals = (rotated[:, i, i].real, rotated[:, j, j].real)
            off_diagonal = rotated[:, i, j]
            terms = [diagonals[0] - diagonals[1], 2 * off_diagonal.real] + [
                2 * off_diagonal.imag
            ] * np.iscomplexobj(off_diagonal)
            pair_weights = weights * np.ones(len(i))
            if alpha is not None:
                pair_weights /= np.prod(
                    [(1 - alpha) * diagonal + alpha * mean_eigenvalues for diagonal in diagonals],
                    axis=0,
                )
            axis = np.linalg.eigh(np.einsum("akp,bkp,kp->pab", terms, terms, pair_weights))[1][
                ..., -1
            ].T
            axis = axis * np.where(axis[0] < 0, -1, 1)
            cosine = np.sqrt((1 + axis[0]) / 2)
            sine = (axis[1] - 1j * axis[2] if len(axis) == 3 else axis[1]) / (2 * cosine)
            rotation = np.eye(len(basis), dtype=basis.dtype)
            rotation[i, i] = cosine
            rotation[j, j] = cosine
            rotation[j, i] = sine
            rotation[i, j] = -sine.conj()
            rotated = rotation.conj().T @ rotated @ rotation
            basis = basis @ rotation
            max_sine = max(max_sine, np.abs(sine).max())
        if max_sine < 1e-7:
            break
    return basis


def compute_angles_in_degrees(actual, expected):
    """Return the angle in degrees from each `expected` column to the nearest `actual` one."""
    actual, expected = (x.astype(np.result_type(x, np.float64)) for x in (actual, expected))
    return np.degrees(np.arccos(np.minimum(congruence(actual, expected), 1)))
