"""How often components are wrongly labeled common, and how often the pattern is exact.

A case is a function from a seed to a `Study`, which is then fitted by an estimator and by AJIVE.
"""

import warnings

import numpy as np

import mbgpu
from benchmarks.studies import TRAITS, Study, draw_study


def sort_columns(pattern):
    return sorted(map(tuple, np.asarray(pattern, bool).T))


def fit_pattern(study, seed, estimator_class=mbgpu.DiscoSCA, **options):
    """Return the pattern without noise components. Odd seeds request one component too many."""
    n_components = study.pattern.shape[1] + seed % 2
    blocks = [x.T for x in study.blocks] if options.get("shared") == "columns" else study.blocks
    with warnings.catch_warnings(action="ignore", category=mbgpu.DataWarning):
        links = estimator_class(**{"n_components": n_components} | options).fit(blocks).links_
    return links.pattern[:, ~links.noise]


def fit_ajive_pattern(study, seed, compositional=False, scale=False):
    """Return the pattern from mvlearn's AJIVE, which receives each block's true rank."""
    from mvlearn.decomposition import AJIVE

    blocks = study.blocks
    if compositional:
        blocks = [mbgpu.clr(np.where(x > 0, x, x[x > 0].min() / 2)) for x in blocks]
    if scale:
        blocks = [x / x.std(axis=0) for x in blocks]
    max_ranks = [min(x.shape) - 2 for x in blocks]
    ranks = np.clip(study.pattern.sum(axis=1), 1, max_ranks).tolist()
    with warnings.catch_warnings(action="ignore"):
        model = AJIVE(ranks, n_wedin_samples=50, n_randdir_samples=100, random_state=seed).fit(
            blocks
        )
    individual_pattern = np.repeat(np.eye(len(blocks), dtype=bool), model.individual_ranks_, axis=1)
    return np.hstack([np.ones((len(blocks), model.joint_rank_), bool), individual_pattern])


def has_common_component(study, pattern):
    return bool(np.any(pattern.sum(axis=0) > 1))


def is_exact_pattern(study, pattern):
    return sort_columns(pattern) == sort_columns(study.pattern)


def create_simulated_case(trait, *, linked):
    """Return a case of two to four blocks with `trait`, or if None, cycling through `TRAITS`."""
    return lambda seed: draw_study(
        seed, trait or TRAITS[seed // 6 % len(TRAITS)], 2 + seed % 3, linked=linked
    )


def create_shuffled_case(blocks, n_components):
    """Return a case of real `blocks`, in which the second block's samples are permuted."""

    def draw_case(seed):
        second = np.random.default_rng(seed).permutation(blocks[1])
        return Study(
            [blocks[0], second], np.repeat(np.eye(2, dtype=bool), n_components // 2, axis=1)
        )

    return draw_case


def draw_correlated_scores(seed):
    """Each block has one component, and the two correlate at 0.5."""
    rng = np.random.default_rng(seed)
    scores = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 100).T
    blocks = [
        np.outer(block_scores, rng.normal(size=n_features)) + rng.normal(size=(100, n_features))
        for block_scores, n_features in zip(scores, (500, 50), strict=True)
    ]
    return Study(blocks, np.eye(2, dtype=bool))


def draw_pure_noise(seed):
    rng = np.random.default_rng(seed)
    return Study(
        [rng.normal(size=(60, n_features)) for n_features in (1000, 300)], np.eye(2, dtype=bool)
    )


def draw_depth_correlated_counts(seed):
    """Unrelated counts with zeros, whose depths correlate at 0.9 to 1."""
    rng = np.random.default_rng(seed)
    n_samples = rng.choice([30, 60, 200])
    depth_correlation = rng.uniform(0.9, 1)
    blocks = []
    common = rng.normal(size=n_samples)
    for n_features in (200, 80):
        depths = np.exp(
            depth_correlation**0.5 * common
            + (1 - depth_correlation) ** 0.5 * rng.normal(size=n_samples)
        )
        logs = 1.5 * rng.normal(size=n_features) + 0.7 * rng.normal(size=(n_samples, n_features))
        blocks.append(rng.multinomial(20 + (500 * depths).astype(int), mbgpu.clr_inverse(logs)))
    return Study(blocks, np.eye(2, dtype=bool))


def create_incomplete_case(*, linked, scattered):
    """Return a case that lacks 20% of entries if `scattered`, else one of 3 blocks per sample."""

    def draw_case(seed):
        rng = np.random.default_rng(seed)
        blocks, pattern = draw_study(seed, "plain", 3, linked=linked)
        missing_block_indices = rng.permutation(len(blocks[0])) % 3
        for index, block in enumerate(blocks):
            missing_mask = (
                rng.uniform(size=block.shape) < 0.2 if scattered else missing_block_indices == index
            )
            missing_mask[:2] &= not scattered  # Every feature keeps some values.
            block[missing_mask] = np.nan
        return Study(blocks, pattern)

    return draw_case


def compute_loading_coverage(n_runs, seed, n_features):
    rng = np.random.default_rng(seed)
    covered = []
    for _ in range(n_runs):
        scores = rng.normal(size=(60, 3))
        loadings = np.array([[1, 1, 0], [1, 0, 1]])[..., None] * rng.normal(size=(2, 3, n_features))
        blocks = list(scores @ loadings + rng.normal(size=(2, 60, n_features)))
        model = mbgpu.DiscoSCA(3, weighting="none").fit(blocks)
        intervals = np.vstack(list(model.bootstrap(blocks, 40).loadings.values()))
        estimate, lower, upper = intervals.reshape(-1, 3, 3).T
        true_loadings = np.hstack(loadings) * 59**0.5  # For scores of unit length
        true_loadings *= np.sign(np.sum(true_loadings * estimate, axis=1, keepdims=True))
        covered.append((lower <= true_loadings) & (true_loadings <= upper))
    return float(np.mean(covered))
