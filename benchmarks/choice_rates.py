"""How often "auto" is right, and what absent blocks cost, on simulated data.

`RATES` holds each case's function, which takes a number of runs and a seed and returns a
fraction, and the range that the fraction should lie in.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

import mbgpu

TWO_BLOCK_PATTERN = np.array([[1, 1, 0], [1, 0, 1]])
THREE_BLOCK_PATTERN = np.array([[1, 1, 0], [1, 1, 0], [1, 0, 1]])


def draw_autocorrelated_noise(rng, n_samples, n_features, correlation):
    innovations = rng.normal(size=(n_samples, n_features + 50))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], innovations)[:, 50:]


def draw_modular_noise(rng, n_samples, n_features):
    modules = np.repeat(rng.normal(size=(n_samples, n_features)), 5, axis=1)[:, :n_features]
    return 0.3**0.5 * modules + 0.7**0.5 * rng.normal(size=(n_samples, n_features))


NOISE_GENERATORS = {
    "white": lambda rng, n, p: rng.normal(size=(n, p)),
    "uneven": lambda rng, n, p: rng.normal(size=(n, p)) * rng.lognormal(0, 0.5, p),
    "heavy-tailed": lambda rng, n, p: rng.standard_t(3, (n, p)) / 3**0.5,
    "AR(0.5)": partial(draw_autocorrelated_noise, correlation=0.5),
    "AR(0.8)": partial(draw_autocorrelated_noise, correlation=0.8),
    "modular": draw_modular_noise,
}


def draw_factor_blocks(rng, n_samples, widths, strengths=TWO_BLOCK_PATTERN, noise="white"):
    """Return blocks `(scores * strengths[k]) @ loadings + noise`, with standard normal factors."""
    scores = rng.normal(size=(n_samples, len(strengths[0])))
    return [
        (scores * block_strengths) @ rng.normal(size=(len(block_strengths), n_features))
        + NOISE_GENERATORS[noise](rng, n_samples, n_features)
        for block_strengths, n_features in zip(strengths, widths, strict=True)
    ]


def mask_block_rows(blocks, fraction):
    """Set `fraction` of the last block's rows to NaN, or for "each", some of every block's."""
    blocks = [block.copy() for block in blocks]
    rows = np.arange(len(blocks[0]))
    if fraction == "each":
        for index, block in enumerate(blocks):
            block[rows % len(blocks) == index] = np.nan
    else:
        blocks[-1][rows < fraction * len(rows)] = np.nan
    return blocks


def _average_over_runs(trial):
    def compute_rate(n_runs, seed, **options):
        rng = np.random.default_rng(seed)
        return float(np.mean([trial(rng, **options) for _ in range(n_runs)]))

    return compute_rate


@_average_over_runs
def selects_true_rank(rng, strengths=TWO_BLOCK_PATTERN, absent=0, **shape):
    blocks = mask_block_rows(draw_factor_blocks(rng, strengths=strengths, **shape), absent)
    return mbgpu.SCA("auto").fit(blocks).n_components_ == np.any(strengths, axis=0).sum()


@_average_over_runs
def recovers_true_pattern(rng, absent, strengths=TWO_BLOCK_PATTERN, **shape):
    model = mbgpu.DiscoSCA(3).fit(
        mask_block_rows(draw_factor_blocks(rng, strengths=strengths, **shape), absent)
    )
    is_exact = sorted(model.pattern_.T.tolist()) == sorted((strengths.T > 0).tolist())
    return is_exact and "noise" not in model.summary()["kind"].tolist()


@_average_over_runs
def compute_imputation_error(rng, absent, **shape):
    """Return the squared error of an imputed block, relative to that of its column means."""
    blocks = draw_factor_blocks(rng, **shape)
    incomplete_blocks = mask_block_rows(blocks, absent)
    model = mbgpu.DiscoSCA(3).fit(incomplete_blocks)
    rows = np.isnan(incomplete_blocks[-1][:, 0])
    imputations = (
        model.inverse_transform(model.shared_)[-1][rows],
        np.nanmean(incomplete_blocks[-1], axis=0),
    )
    model_error, mean_error = (np.sum((values - blocks[-1][rows]) ** 2) for values in imputations)
    return model_error / mean_error


def _create_selection_case(n_samples, widths, **options):
    return partial(selects_true_rank, n_samples=n_samples, widths=widths, **options)


_SUCCESS_LIMITS = (0.9, 1)
_MISSING_BLOCK_CASES = {
    "a third lack a block": {"n_samples": 100, "widths": (200, 60), "absent": 1 / 3},
    "no sample is complete": {
        "n_samples": 120,
        "widths": (100, 60, 40),
        "strengths": THREE_BLOCK_PATTERN,
        "absent": "each",
    },
}
RATES = {
    **{
        f'"auto" finds {n_components}: {noise} noise, 100 x (200, 60)': (
            _create_selection_case(
                100, (200, 60), strengths=TWO_BLOCK_PATTERN * (n_components > 0), noise=noise
            ),
            _SUCCESS_LIMITS,
        )
        for noise in NOISE_GENERATORS
        for n_components in (0, 3)
    },
    '"auto" finds 0: white noise, 15 x (100, 50)': (
        _create_selection_case(15, (100, 50), strengths=0 * TWO_BLOCK_PATTERN),
        _SUCCESS_LIMITS,
    ),
    '"auto" finds 30: white noise, 150 x (100, 60)': (
        _create_selection_case(150, (100, 60), strengths=np.ones((2, 30))),
        _SUCCESS_LIMITS,
    ),
    **{
        f"{name}: {case}": (partial(rate, **options), limits)
        for case, options in _MISSING_BLOCK_CASES.items()
        for name, rate, limits in [
            ('"auto" finds 3', selects_true_rank, _SUCCESS_LIMITS),
            ("exact pattern", recovers_true_pattern, _SUCCESS_LIMITS),
            ("error of a guessed block over its mean's", compute_imputation_error, (0, 0.9)),
        ]
    },
}
