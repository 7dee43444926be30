"""Inputs with known answers, and comparisons that allow for sign and order."""

import numpy as np


def gaussian(rng, *shape, complex_valued=False):
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if complex_valued else values


def orthonormal(rng, rows, columns=None, complex_valued=False):
    columns = rows if columns is None else columns
    return np.linalg.qr(gaussian(rng, rows, columns, complex_valued=complex_valued))[0]


def with_spectrum(rng, rows, columns, values):
    left, right = orthonormal(rng, rows, len(values)), orthonormal(rng, columns, len(values))
    return (left * values) @ right.T


def commuting(basis, spectra):
    return np.stack([(basis * values) @ basis.conj().T for values in spectra])


def in_precision(x, dtype):
    return x.astype(np.result_type(dtype, 1j) if np.iscomplexobj(x) else dtype)


def tolerance(dtype, double=1e-10, single=2e-4):
    return double if np.finfo(dtype).bits == 64 else single


def orthonormality_error(x):
    return np.abs(x.conj().T @ x - np.eye(x.shape[1])).max(initial=0)


def congruence(found, planted):
    """For each planted column, the absolute cosine with the nearest column found."""
    found, planted = (x / np.linalg.norm(x, axis=0) for x in (found, planted))
    return np.abs(planted.conj().T @ found).max(axis=1)


def assert_same_up_to_sign(found, expected, atol):
    signs = np.sign(np.sum(found.conj() * expected, axis=0))
    np.testing.assert_allclose(found * signs, expected, atol=atol, rtol=0)


def off_diagonal_rms(matrices, basis):
    rotated = basis.conj().T @ matrices @ basis
    return np.sqrt(np.mean(np.abs(rotated[:, ~np.eye(len(basis), dtype=bool)]) ** 2))


def read_table(path):
    """The numbers of a CSV file with a header row and an index column."""
    return np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:]
