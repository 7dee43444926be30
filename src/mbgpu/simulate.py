"""Data with a known structure, for the demo, the benchmarks and users' experiments."""

import numpy as np

from mbgpu._backends import asarray, entry_point, get_namespace
from mbgpu._backends.arrays import adjoint, generate_gaussian_matrix, get_eps, to_device
from mbgpu._linalg.expm import create_geodesic
from mbgpu._linalg.spectral import estimate_spectral_norm
from mbgpu._types import Array


@entry_point
def _build_hermitian_matrices(random_matrices: Array, spectra: Array) -> Array:
    """Return R diag(d) R^H with R = expm(A - A^H), for each random matrix A and spectrum d."""
    matrices = []
    for index, spectrum in enumerate(spectra):
        generator = random_matrices[index, ...] - adjoint(random_matrices[index, ...])
        initial_vector = generate_gaussian_matrix(spectrum.shape, generator)
        norm_bound = 1.3 * estimate_spectral_norm(generator, initial_vector)
        eigenvectors = create_geodesic(generator, norm_bound)(1.0, get_eps(generator))
        matrix = (eigenvectors * to_device(spectrum, eigenvectors)) @ adjoint(eigenvectors)
        matrices.append((matrix + adjoint(matrix)) / 2)
    return get_namespace(random_matrices).stack(matrices)


def similar_matrices(
    count: int,
    size: int,
    similarity: float,
    seed: int = 0,
    *,
    complex_valued: bool = False,
    backend: str = "numpy",
    device: str | None = None,
    dtype: str | None = None,
) -> Array:
    """Semidefinite matrices whose eigenvectors are unrelated (`similarity` 0) up to equal (1).

    With Gaussian X and X_k, and chi-squared eigenvalues d_k of one degree of freedom::

        A_k = similarity X + (1 - similarity) X_k
        C_k = R_k diag(d_k) R_k^H,    R_k = expm(A_k - A_k^H)

    Parameters
    ----------
    count, size : int
        The number of matrices, and of their rows.
    similarity : float in [0, 1]
    seed : int
        A seed gives the same random numbers on every backend.
    complex_valued : bool
        Hermitian matrices instead of real symmetric ones.
    backend, device, dtype : str, optional
        As in `mbgpu.asarray`.

    Returns
    -------
    (count, size, size) array

    References
    ----------
    de Vlaming and Slob (2021), Joint approximate diagonalization under orthogonality constraints,
    arXiv:2110.03235.

    Examples
    --------
    >>> a, b = similar_matrices(2, 5, 1.0)
    >>> np.allclose(a @ b, b @ a)
    True
    """
    rng = np.random.default_rng(seed)

    def draw_gaussian_matrix() -> Array:
        values = rng.standard_normal((size, size))
        return values + 1j * rng.standard_normal((size, size)) if complex_valued else values

    common = draw_gaussian_matrix()
    random_matrices = np.empty((count, size, size), common.dtype)
    spectra = np.empty((count, size))
    for index in range(count):
        random_matrices[index] = similarity * common + (1 - similarity) * draw_gaussian_matrix()
        spectra[index] = rng.standard_normal(size) ** 2
    return _build_hermitian_matrices(asarray(random_matrices, backend, device, dtype), spectra)


def linked_blocks(
    n_samples: int, widths: list[int], pattern: Array, noise: float = 0.3, seed: int = 0
) -> list[Array]:
    """Blocks on the same rows, with component j present in block k where `pattern[k][j]` is true.

    Parameters
    ----------
    n_samples : int
    widths : list of int
        Each block's number of features.
    pattern : (blocks, components) of bool
        The components' strengths decrease from 1 to 1/2.
    noise : float in [0, 1]
        The proportion of Gaussian noise in each block's sum of squares.
    seed : int

    Returns
    -------
    list of (n_samples, width) NumPy arrays

    Examples
    --------
    >>> [block.shape for block in linked_blocks(20, [5, 8], [[1, 1], [1, 0]])]
    [(20, 5), (20, 8)]
    """
    rng = np.random.default_rng(seed)
    pattern = np.asarray(pattern, dtype=bool)
    scores = np.linalg.qr(rng.standard_normal((n_samples, pattern.shape[1])))[0]
    strengths = np.linspace(1, 0.5, pattern.shape[1])
    blocks = []
    for is_present, n_features in zip(pattern, widths, strict=True):
        loadings = rng.standard_normal((len(is_present), n_features))
        signal = (scores * strengths * is_present) @ loadings
        block = rng.standard_normal((n_samples, n_features))
        block *= noise**0.5
        block += signal * ((1 - noise) / np.mean(signal**2)) ** 0.5
        blocks.append(block)
    return blocks


def linked_compositions(
    n_samples: int, widths: list[int], n_factors: int, noise: float = 0.3, seed: int = 0
) -> list[Array]:
    """Compositions on the same rows, whose log-ratios have `n_factors` factors in common.

    Parameters
    ----------
    n_samples : int
    widths : list of int
        Each composition's number of parts.
    n_factors : int
    noise : float in [0, 1]
        The proportion of Gaussian noise in the logarithms' variation.
    seed : int

    Returns
    -------
    list of (n_samples, width) NumPy arrays
        Each row sums to 1.

    Examples
    --------
    >>> x, y = linked_compositions(20, [5, 8], 2)
    >>> np.allclose(x.sum(axis=1), 1)
    True
    """
    blocks = linked_blocks(n_samples, widths, np.ones((len(widths), n_factors)), noise, seed)
    rng = np.random.default_rng(seed + 1)
    for block in blocks:
        block += rng.standard_normal(block.shape[1])
        np.exp(block, out=block)
        block /= block.sum(axis=1, keepdims=True)
    return blocks
