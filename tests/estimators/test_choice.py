"""`n_components="auto"` on noise, on planted ranks, and where it runs out of room."""

import numpy as np
import pytest

import mbgpu
from benchmarks.choice_rates import (
    NOISE_GENERATORS,
    TWO_BLOCK_PATTERN,
    draw_factor_blocks,
    selects_true_rank,
)
from tests.estimators.test_multiblock import ESTIMATOR_CLASSES


def select_n_components(blocks, **options):
    return mbgpu.SCA("auto", **options).fit(blocks).n_components_


@pytest.mark.parametrize("noise", NOISE_GENERATORS)
@pytest.mark.parametrize("strength", [0, 1.5])
def test_auto_recovers_true_rank_for_each_noise_type(noise, strength):
    case = {
        "n_samples": 60,
        "widths": (150, 80),
        "strengths": strength * TWO_BLOCK_PATTERN,
        "noise": noise,
    }
    assert selects_true_rank(5, 1, **case) >= 0.8


@pytest.mark.parametrize(("n_samples", "widths"), [(10, (300, 50)), (14, (8, 6)), (200, (6, 4))])
def test_auto_selects_zero_components_for_small_noise_blocks(n_samples, widths):
    case = {"n_samples": n_samples, "widths": widths, "strengths": 0 * TWO_BLOCK_PATTERN}
    assert selects_true_rank(20, 1, **case) >= 0.9


def test_auto_searches_beyond_twenty_components(rng):
    assert select_n_components(draw_factor_blocks(rng, 150, (100, 60), np.ones((2, 45)))) == 45


def test_auto_warns_at_search_limit(rng):
    blocks = draw_factor_blocks(rng, 20, (60, 40), [np.geomspace(1e6, 10, 18)] * 2)
    with pytest.warns(mbgpu.DataWarning, match="still falls at 10, the most that was tried"):
        assert select_n_components(blocks) == 10


@pytest.mark.parametrize("is_missing", [0, 0.05])
def test_auto_counts_weak_components_after_strong_ones(rng, is_missing):
    blocks = draw_factor_blocks(rng, 60, (40, 30), [np.geomspace(1e4, 1, 5)] * 2)
    assert (
        select_n_components(
            [np.where(rng.uniform(size=x.shape) < is_missing, np.nan, x) for x in blocks]
        )
        == 5
    )


def test_auto_is_robust_to_high_variance_feature(rng):
    blocks = draw_factor_blocks(rng, 60, (40, 30))
    blocks[0][:, 0] = 1e3 * rng.normal(size=60)
    assert select_n_components(blocks, weighting="none") == 4


def test_auto_ignores_constant_features(rng):
    blocks = [
        np.pad(x, [(0, 0), (0, 300)], constant_values=0.1)
        for x in draw_factor_blocks(rng, 60, (40, 30))
    ]
    assert select_n_components(blocks) == 3
    blocks[1][:15] = np.nan
    assert select_n_components(blocks) == 3


def test_auto_matches_across_backends(backend, dtype, rng):
    if backend.name == "jax":
        pytest.skip("each fold's shapes would be compiled anew")
    blocks = draw_factor_blocks(rng, 40, (30, 20))
    blocks[1][:10] = np.nan
    assert select_n_components(backend.put([block.astype(dtype) for block in blocks])) == 3


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_model_without_components_is_usable(estimator_class, shared, rng, tmp_path):
    blocks = list(rng.normal(size=(2, 30, 25)))
    blocks[0][0, 0] = blocks[1][3] = np.nan
    blocks[1] = blocks[1] if shared == "rows" else np.nan_to_num(blocks[1])
    mbgpu.save(estimator_class("auto", shared=shared).fit(blocks), tmp_path / "model.npz")
    model = mbgpu.load(tmp_path / "model.npz")
    assert "only noise" in " ".join(model.notes_)
    assert model.component_errors_[0] == 1
    assert model.summary().empty
    assert model.explained_.shape == (2, 0)
    assert all(table.shape == (25, 0) for table in model.loading_tables(whiten=False).values())
    assert np.shape(model.transform(blocks))[-2:] == (30, 0)
    assert model.score(blocks) == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_auto_finds_weak_components_in_heteroscedastic_noise(rng, axis):
    actual = []
    for _ in range(8):
        signal = 0.35 * rng.normal(size=(70, 3)) @ rng.normal(size=(3, 240))
        sizes = rng.lognormal(0, 0.6, 240) if axis else rng.lognormal(0, 0.35, (70, 1))
        actual.append(select_n_components(signal + sizes * rng.normal(size=(70, 240))))
    assert min(actual) >= 2
    assert np.median(actual) == 3


def test_auto_suggests_scaling_for_hidden_components(rng):
    block = 0.1 * rng.normal(size=(60, 2)) @ rng.normal(size=(2, 200))
    block += rng.normal(size=(60, 200)) * np.where(np.arange(200) < 150, 0.15, 5)
    model = mbgpu.SCA("auto").fit(block)
    assert (model.n_components_, select_n_components(block, scale=True)) == (0, 2)
    assert "scale=True" in model.notes_[-1]
