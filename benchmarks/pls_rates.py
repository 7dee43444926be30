"""How often PLS's tests, intervals and choices are right, on simulated data.

`RATES` holds each case's function, which takes a number of runs and a seed and returns a
fraction, and the range that the fraction should lie in.
"""

import warnings
from functools import partial

import numpy as np

import mbgpu
from mbgpu import CompositionalPLS


def draw_sequencing_counts(
    rng, n_samples, widths=(100, 60), link=0.0, depth_correlation=0.9, visits=1
):
    """Return two count blocks with correlated depths, and a common factor of size `link`."""
    common, factor = rng.normal(size=(2, n_samples, 1))
    blocks = []
    for width in widths:
        block_log_depths = rng.normal(size=(n_samples, 1))
        depths = 500 * np.exp(
            depth_correlation**0.5 * common + (1 - depth_correlation) ** 0.5 * block_log_depths
        )
        logs = 1.5 * rng.normal(size=width) + link * factor * rng.normal(size=width)
        logs += 0.7 * rng.normal(size=logs.shape)
        if visits > 1:
            logs += 0.7 * np.repeat(rng.normal(size=(n_samples // visits, width)), visits, axis=0)
        proportions = mbgpu.clr_inverse(logs)
        blocks.append(rng.multinomial(20 + depths[:, 0].astype(int), proportions))
    return blocks


def draw_overdispersed_counts(rng, n_samples, link=0.0):
    """Return two blocks of negative binomial counts, with similar, highly variable depths."""
    depths = 1500 * rng.lognormal(0, 1.2, (n_samples, 1))
    factor = rng.normal(size=(n_samples, 1))
    blocks = []
    for width in (80, 40):
        proportions = mbgpu.clr_inverse(
            2 * rng.normal(size=width) + link * factor * rng.normal(size=width)
        )
        means = depths * rng.lognormal(0, 0.2, depths.shape) * proportions
        blocks.append(rng.poisson(means * rng.gamma(2, 0.5, means.shape)) + (np.arange(width) == 0))
    return blocks


def draw_repeated_visits(rng, effect, n_subjects=24):
    """Return compositions from two to five visits of each subject, who has one response."""
    groups = np.repeat(np.arange(n_subjects), rng.integers(2, 6, n_subjects))
    response = rng.normal(size=n_subjects)
    logs = rng.normal(size=(n_subjects, 30)) + effect * np.outer(response, rng.normal(size=30))
    return np.exp(logs[groups] + rng.normal(size=(len(groups), 30))), response[groups], groups


def draw_factor_blocks(rng, n_samples, widths, n_factors, strength=1.0):
    """Return real-valued blocks with `n_factors` common factors, and the factors' loadings."""
    scores = rng.normal(size=(n_samples, n_factors))
    loadings = [rng.normal(size=(n_factors, width)) for width in widths]
    noise = [rng.normal(size=(n_samples, width)) for width in widths]
    return [strength * scores @ a + b for a, b in zip(loadings, noise, strict=True)], loadings


def _average_over_runs(trial):
    def compute_rate(n_runs, seed=0, **options):
        rng = np.random.default_rng(seed)
        with warnings.catch_warnings(action="ignore", category=mbgpu.DataWarning):
            return float(np.mean([trial(rng, **options) for _ in range(n_runs)]))

    return compute_rate


@_average_over_runs
def rejects_counts(rng, n_samples=60, visits=1, added=0, **options):
    groups = np.arange(n_samples) // visits if visits > 1 else None
    blocks = [
        block + added for block in draw_sequencing_counts(rng, n_samples, visits=visits, **options)
    ]
    return CompositionalPLS().permutation_test(*blocks, 39, groups=groups).p_value <= 0.05


@_average_over_runs
def rejects_overdispersed(rng, n_samples=50, added=0.0, longest=1.0, link=0.0):
    """Each part's counts are divided by its length, which is from 1 to `longest`."""
    blocks = draw_overdispersed_counts(rng, n_samples, link)
    blocks = [(x + added) / rng.uniform(1, longest, x.shape[1]) for x in blocks]
    return CompositionalPLS().permutation_test(*blocks, 39).p_value <= 0.05


@_average_over_runs
def rejects_subjects(rng, effect=0.0):
    x, y, groups = draw_repeated_visits(rng, effect)
    test = CompositionalPLS(compositional="x").permutation_test(x, y, 39, groups=groups)
    return test.p_value <= 0.05


@_average_over_runs
def finds_components_in_counts(rng, n_samples=100, **options):
    return (
        CompositionalPLS("auto", cv=5)
        .fit(*draw_sequencing_counts(rng, n_samples, **options))
        .n_components_
        > 0
    )


@_average_over_runs
def selects_true_rank(rng, n_samples, widths, count):
    blocks = draw_factor_blocks(rng, n_samples, widths, count)[0]
    return CompositionalPLS("auto", compositional="none").fit(*blocks).n_components_ == count


@_average_over_runs
def ranks_a_false_marker_first(rng):
    """Five of 40 parts follow the trait; ten others are censored at their medians."""
    trait = rng.normal(size=60)
    logs = 2 * rng.normal(size=40) + rng.normal(size=(60, 40))
    logs[:, :5] += 0.6 * np.outer(trait, [1, -1, 1, -1, 1])
    x = np.exp(logs)
    x[:, 30:] *= x[:, 30:] > np.median(x[:, 30:], axis=0)
    return CompositionalPLS(1, compositional="x").fit(x, trait).vip_.argmax() >= 5


@_average_over_runs
def covers_weights(rng, n_samples, width, zero=False):
    """Return the intervals' coverage of the 10% nonzero weights, or if `zero`, of the others."""
    true_weights = np.where(np.arange(width) < width // 10, rng.choice([-1, 1], width), 0)
    factor = rng.normal(size=(n_samples, 1))
    x = 0.6 * factor * true_weights + rng.normal(size=(n_samples, width))
    y = 0.6 * factor + rng.normal(size=(n_samples, 5))
    intervals = CompositionalPLS(1, compositional="none").bootstrap(x, y, 200).x_weights["C1"]
    true_weights = (
        true_weights / np.linalg.norm(true_weights) * np.sign(true_weights @ intervals["estimate"])
    )
    return np.mean(
        ((intervals["lower"] <= true_weights) & (true_weights <= intervals["upper"]))[
            (true_weights == 0) == zero
        ]
    )


_FALSE_POSITIVE_LIMITS = (0, 0.07)
_POWER_LIMITS = (0.9, 1)
RATES = {
    "test rejects: unrelated counts, correlated depths": (rejects_counts, _FALSE_POSITIVE_LIMITS),
    "test rejects: the same, 16 samples": (
        partial(rejects_counts, n_samples=16),
        _FALSE_POSITIVE_LIMITS,
    ),
    "test rejects: the same, four visits per subject": (
        partial(rejects_counts, visits=4),
        _FALSE_POSITIVE_LIMITS,
    ),
    "test rejects: the same, two visits per subject": (
        partial(rejects_counts, visits=2),
        _FALSE_POSITIVE_LIMITS,
    ),
    **{
        f"test rejects: unrelated overdispersed counts, {name}": (
            partial(rejects_overdispersed, **options),
            _FALSE_POSITIVE_LIMITS,
        )
        for name, options in {
            "200 samples": {"n_samples": 200},
            "plus 0.5": {"added": 0.5},
            "over lengths": {"longest": 10},
        }.items()
    },
    "test rejects: related counts": (partial(rejects_counts, link=0.3), _POWER_LIMITS),
    "test rejects: one unrelated response per subject": (rejects_subjects, _FALSE_POSITIVE_LIMITS),
    "test rejects: one related response per subject": (
        partial(rejects_subjects, effect=0.5),
        _POWER_LIMITS,
    ),
    "top marker is false: a quarter of the parts half zeros": (
        ranks_a_false_marker_first,
        _FALSE_POSITIVE_LIMITS,
    ),
    '"auto" finds a component: unrelated counts, correlated depths': (
        partial(finds_components_in_counts, n_samples=200),
        _FALSE_POSITIVE_LIMITS,
    ),
    **{
        f'"auto" is right: {count} factor(s) in {n} x {widths}': (
            partial(selects_true_rank, n_samples=n, widths=widths, count=count),
            (0.85, 1),
        )
        for n, widths, count in [
            (19, (50, 1), 0),
            (19, (50, 10), 0),
            (19, (50, 10), 1),
            (40, (50, 10), 3),
        ]
    },
    **{
        f"95% interval covers a {'zero' if zero else 'non-zero'} weight: {n} x {width}": (
            partial(covers_weights, n_samples=n, width=width, zero=zero),
            (0.92, 1),
        )
        for n, width in [(200, 30), (60, 30), (60, 300)]
        for zero in (False, True)
    },
}
