"""Simulated multi-block studies of many shapes, whose pattern is known."""

from typing import NamedTuple

import numpy as np

TRAITS = [
    "plain",
    "heavy tails",
    "a loud feature",
    "uneven features",
    "steep spectra",
    "uneven samples",
]


class Study(NamedTuple):
    """`blocks` share their rows. Transposed, they are a study with shared columns."""

    blocks: list
    pattern: np.ndarray


def _draw_pattern(rng, n_blocks, linked):
    """Return one to five components, of which some are common if and only if `linked`."""
    n_components = rng.integers(1, 6)
    pattern = np.arange(n_blocks)[:, None] == rng.integers(n_blocks, size=n_components)
    for column in range(rng.integers(1, min(n_components, 3) + 1) if linked else 0):
        pattern[rng.permutation(n_blocks)[: rng.integers(2, n_blocks + 1)], column] = True
    return pattern


def draw_study(seed, trait, n_blocks, *, linked):
    """Return a study. If `linked`, components are well above the noise; else of any size."""
    rng = np.random.default_rng([seed, TRAITS.index(trait), n_blocks, linked])
    n_samples = rng.choice([40, 60, 100, 250] if linked else [12, 20, 40, 100, 250])
    pattern = _draw_pattern(rng, n_blocks, linked)

    def draw_values(*shape):
        if trait == "heavy tails":
            return rng.standard_t(4, shape) / np.sqrt(2)
        return rng.standard_normal(shape)

    scores = draw_values(n_samples, pattern.shape[1])
    blocks = []
    for is_present in pattern:
        n_features = rng.choice([30, 60, 150, 500] if linked else [5, 20, 60, 150, 500])
        strengths = rng.uniform(0.8 if linked else 0, 2, len(is_present)) * is_present
        if trait == "steep spectra":
            strengths *= rng.permutation(np.geomspace(1, 10, len(is_present)))
        block = (scores * strengths) @ rng.standard_normal((len(is_present), n_features))
        block += rng.uniform(0.2, 1) * draw_values(n_samples, n_features)
        if trait == "a loud feature":
            block[:, 0] += (3 if linked else 30) * rng.standard_normal(n_samples)
        if trait == "uneven features":
            block *= np.exp(0.5 * rng.standard_normal(n_features))
        if trait == "uneven samples":
            block *= np.geomspace(1, 8, n_samples)[:, None]
        blocks.append(block)
    return Study(blocks, pattern)
