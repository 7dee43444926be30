"""Random shapes, spectra, scales and dtypes from one seed, and error measures."""

import numpy as np
from scipy.linalg import norm as scaled_norm

from tests.planted import gaussian, in_precision, orthonormal

DIMENSIONS = (1, 2, 3, 4, 6, 9, 17, 40, 120)


def to_double(x):
    """Return `x` in double precision, for a reference computation."""
    return np.asarray(x).astype(np.result_type(x, np.float64))


def compute_norm(x):
    """Return the Frobenius norm, even if the squares overflow."""
    return scaled_norm(to_double(x).ravel(), check_finite=False) if np.size(x) else 0.0


def assert_close(actual, expected, tol, scale=None):
    """Assert an error norm of at most `tol * scale`. `scale` defaults to the norm of `expected`."""
    assert np.shape(actual) == np.shape(expected)
    scale = compute_norm(expected) if scale is None else scale
    error = compute_norm(to_double(actual) - expected)
    assert error <= tol * scale, f"relative error {error / (scale or 1):.1e} exceeds tol={tol:.0e}"


def compute_max_angle_sine(actual, expected):
    """Return the sine of the largest angle from an `expected` column to the nearest in `actual`."""
    actual, expected = (
        to_double(x) / np.linalg.norm(to_double(x), axis=0) for x in (actual, expected)
    )
    nearest = actual[:, np.abs(expected.T @ actual).argmax(axis=1)]
    return np.linalg.norm(nearest - expected * np.sum(nearest * expected, axis=0), axis=0).max()


class Sampler:
    """Draws a dtype from `seed`, and then test inputs. `real=True` excludes complex values."""

    def __init__(self, seed, *, real=False):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.choose("float64", "float64", "float32"))
        self.is_double = self.dtype == np.float64
        self.eps = float(np.finfo(self.dtype).eps)
        self.is_complex = self.choose(False, False, True) and not real

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_dimension(self, minimum=1, maximum=120):
        return self.choose(*(size for size in DIMENSIONS if minimum <= size <= maximum))

    def draw_count(self, maximum):
        return int(self.rng.integers(1, maximum + 1))

    def cast(self, x):
        return in_precision(x, self.dtype)

    def draw_gaussian(self, *shape):
        return gaussian(self.rng, *shape, complex_valued=self.is_complex)

    def draw_orthonormal(self, n_rows, n_columns=None):
        return orthonormal(self.rng, n_rows, n_columns, self.is_complex)

    def draw_scale(self):
        limit = 150 if self.is_double else 24
        exponents = (0, limit, -limit, self.rng.uniform(-limit, limit), self.draw_count(9) - 5)
        return 10.0 ** self.choose(*exponents)

    def draw_spectrum(self, size):
        """Return values from 1 downward: constant, decaying slowly or fast, or with ties."""
        max_decades = 12 if self.is_double else 4
        return self.choose(
            np.ones(size),
            np.geomspace(1, 0.1, size),
            np.geomspace(1, 10 ** -self.rng.uniform(2, max_decades), size),
            0.5 ** (np.arange(size) // 2 % 4),
        )

    def draw_matrix(self, n_rows, n_columns):
        """Return a nonzero matrix: a drawn spectrum, noise, counts, graded columns or an offset."""
        kind = self.choose(*["spectrum"] * 3, "noise", "counts", "graded", "offset")
        if kind == "spectrum":
            max_rank = min(n_rows, n_columns)
            rank = self.choose(max_rank, self.draw_count(max_rank))
            left = self.draw_orthonormal(n_rows, rank)
            right = self.draw_orthonormal(n_columns, rank)
            return (left * self.draw_spectrum(rank)) @ right.T
        if kind == "counts":
            counts = self.rng.poisson(0.3, (n_rows, n_columns))
            counts = counts + np.eye(n_rows, n_columns) * (n_rows < 9)
            counts[0, 0] += 1
            return counts + 0j if self.is_complex else counts
        noise = self.draw_gaussian(n_rows, n_columns)
        if kind == "graded":
            return noise * self.rng.permutation(self.draw_spectrum(n_columns))
        return noise + 100 * (kind == "offset")

    def draw_blocks(self, n_blocks, *, min_rows=1, max_dimension=120):
        """Return blocks with shared columns and any scale, whose norms may differ by 1e8."""
        n_columns = self.draw_dimension(1, max_dimension)
        scale = self.draw_scale()
        n_decades = self.choose(0, 0, 1, 4)
        blocks = []
        for factor in 10.0 ** (n_decades * self.rng.integers(-1, 2, n_blocks)):
            n_rows = self.draw_dimension(min_rows, max_dimension)
            blocks.append(self.cast(self.draw_matrix(n_rows, n_columns) * factor * scale))
        return blocks

    def draw_linked_blocks(self, n_blocks, n_components):
        """Return noisy blocks with shared columns and `n_components` well-separated components."""
        n_columns = self.draw_dimension(n_components + 3)
        shared = self.draw_orthonormal(n_columns, n_components) * np.geomspace(1, 0.3, n_components)
        blocks = []
        for _ in range(n_blocks):
            n_rows = self.draw_dimension(n_components + 3)
            specific = self.draw_orthonormal(n_rows, n_components)
            specific = specific * self.rng.uniform(0.2, 1, n_components)
            noise = self.draw_gaussian(n_rows, n_columns) * 0.01 / max(n_rows, n_columns) ** 0.5
            blocks.append(self.cast(specific @ shared.T + noise))
        return blocks

    def draw_compositions(self, n_samples, part_counts, n_factors=3):
        """Return positive blocks with `n_factors` common factors, and totals that vary by row."""
        factors = self.rng.normal(size=(n_samples, n_factors)) * np.geomspace(1, 0.4, n_factors)
        log_blocks = [
            factors @ self.rng.normal(size=(n_factors, n_parts))
            + 0.2 * self.rng.normal(size=(n_samples, n_parts))
            + self.rng.normal(size=n_parts)
            + self.rng.normal(size=(n_samples, 1))
            for n_parts in part_counts
        ]
        return [self.cast(np.exp(log_block)) for log_block in log_blocks]


def orient_blocks(blocks, shared):
    """Return `blocks`, which share their columns, transposed if `shared` is "rows"."""
    return [block.T if shared == "rows" else block for block in blocks]
