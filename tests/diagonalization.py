"""Data generators and error measures that the tests of `jadoc` and `ajd` share."""

import numpy as np

from tests.planted import gaussian, orthonormal, with_spectrum

CRITERIA = ["logdet", "offdiag"]
SPIKED_VARIANCES = np.append(1e5, np.ones(31))
DECAYING_VARIANCES = np.geomspace(1, 1e-5, 128)


def generate_recordings(rng, variances, n_recordings=10, n_samples=5000, complex_valued=False):
    """Return orthogonally mixed sources whose variances differ by recording, and the mixing."""
    size = len(variances)
    mixing = orthonormal(rng, size, complex_valued=complex_valued)
    sources = gaussian(rng, n_recordings, n_samples, size, complex_valued=complex_valued)
    sources *= np.sqrt(rng.uniform(0.5, 2, (n_recordings, 1, size)) * variances)
    return sources @ mixing.conj().T, mixing


def compute_covariances(samples):
    return samples.conj().mT @ samples / samples.shape[1]


def generate_sample_covariances(rng, variances, n_recordings=10, n_samples=5000, condition=3):
    """Return sample covariances of obliquely mixed sources, and the mixing of unit sources."""
    size = len(variances)
    mixing = with_spectrum(rng, size, size, np.geomspace(1, condition, size)) * np.sqrt(variances)
    sources = gaussian(rng, n_recordings, n_samples, size)
    sources *= np.sqrt(rng.uniform(0.5, 2, (n_recordings, 1, size)))
    return mixing @ compute_covariances(sources) @ mixing.T, mixing


def compute_leakage(basis, mixing):
    """Return, per true source, the proportion of its best filter's output due to other sources."""
    powers = np.abs(basis.conj().T @ mixing) ** 2
    powers = powers[powers.sum(axis=1) > 1e-6 * np.median(powers.sum(axis=1))]
    return 1 - (powers / powers.sum(axis=1, keepdims=True)).max(axis=0)
