"""PLS's tests, intervals and choice of components, with a link and without one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from benchmarks import pls_rates
from mbgpu import CompositionalPLS
from mbgpu.simulate import linked_compositions
from tests.planted import gaussian

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")


@pytest.mark.parametrize("widths", [(12, 9), (200, 120)], ids=str)
def test_permutation_test_separates_related_and_unrelated_blocks(widths):
    x, y = linked_compositions(40, widths, 2)
    related = CompositionalPLS().permutation_test(x, y, 99)
    assert_allclose(related.covariance, mbgpu.compositional_pls(x, y, 1).covariances[0])
    assert related.p_value == 0.01
    order = np.argsort(np.random.default_rng(0).uniform(size=40))
    assert_allclose(related.permuted[0], mbgpu.compositional_pls(x, y[order], 1).covariances[0])
    assert (
        CompositionalPLS()
        .permutation_test(x, linked_compositions(40, widths, 2, seed=5)[1], 99)
        .p_value
        > 0.05
    )


@pytest.mark.parametrize("shape", [(70, 90, 80), (150, 50, 60), (60, 3, 100)], ids=str)
def test_permuted_covariances_match_cross_products(backend, dtype, rng, shape):
    if backend.name == "jax" and (dtype == "float32" or shape[0] < 100):
        pytest.skip("one case of each route is enough to compile")
    x, y = (gaussian(rng, shape[0], width) + 3 for width in shape[1:])
    model = CompositionalPLS(compositional="none")
    draws = np.random.default_rng(0)
    actual = model.permutation_test(*backend.put([x.astype(dtype), y.astype(dtype)]), 9)
    crosses = [(x - x.mean(axis=0)).T @ y[draws.uniform(size=len(y)).argsort()] for _ in range(9)]
    expected = np.linalg.norm(crosses, 2, axis=(1, 2)) / (len(y) - 1)
    assert_allclose(actual.permuted, expected, 1e-4 if dtype == "float32" else 1e-8)


def test_permutations_converge_to_first_covariance_in_float32():
    rng = np.random.default_rng(49)
    draws = np.random.default_rng(0)
    x, y = (rng.normal(size=(100, width)).astype("float32") for width in (60, 50))
    result = CompositionalPLS(compositional="none").permutation_test(x, y, 49)
    crosses = [(x - x.mean(axis=0)).T @ y[draws.uniform(size=100).argsort()] for _ in range(49)]
    assert_allclose(result.permuted, np.linalg.norm(crosses, 2, axis=(1, 2)) / 99, 1e-4)


@pytest.mark.parametrize("width", [5, 60])
def test_equivalent_permutations_tie_in_every_batch(dtype, rng, width):
    x, y = (gaussian(rng, 120, n_features).astype(dtype) for n_features in (70, width))
    x[1] = x[0]
    groups = np.maximum(np.arange(120), 1)
    groups[3] = 2
    y[3] = y[2]
    model = CompositionalPLS(compositional="none")
    assert model.permutation_test(x, y, 140, groups=groups).p_value == 1


def test_within_group_permutation_preserves_group_effects(rng):
    blocks = (np.repeat(block, 4, axis=0) for block in linked_compositions(10, [12, 9], 2))
    x, y = (block * rng.lognormal(0, 0.1, block.shape) for block in blocks)
    assert CompositionalPLS().permutation_test(x, y, 99).p_value == 0.01
    assert CompositionalPLS().permutation_test(x, y, 99, groups=np.arange(40) // 4).p_value > 0.05


def test_group_level_response_is_tested_on_group_means(rng):
    x, y, groups = pls_rates.draw_repeated_visits(rng, 0.3)
    means = pd.DataFrame(np.column_stack([mbgpu.clr(x), y])).groupby(groups).mean().to_numpy()
    actual = CompositionalPLS(compositional="x").permutation_test(x, y, 99, groups=groups)
    expected = CompositionalPLS(compositional="none").permutation_test(
        means[:, :-1], means[:, -1], 99
    )
    assert_allclose(actual.permuted, expected.permuted)
    assert_allclose(actual[:2], expected[:2])
    assert pls_rates.rejects_subjects(60) <= 0.1
    assert pls_rates.rejects_subjects(10, effect=0.6) == 1


@pytest.mark.parametrize("options", [{}, {"visits": 4}, {"added": 1}], ids=str)
def test_correlated_depths_are_not_significant(options):
    options |= {"widths": (40, 20), "n_samples": 120}
    assert pls_rates.rejects_counts(30 if "visits" in options else 150, **options) <= 0.1
    assert pls_rates.rejects_counts(5, link=0.5, **options) == 1


@pytest.mark.parametrize("options", [{"added": 0.5}, {"longest": 10}], ids=str)
def test_correlated_depths_are_not_significant_after_pseudocount_or_length_scaling(options):
    assert pls_rates.rejects_overdispersed(30, **options) <= 0.1
    assert pls_rates.rejects_overdispersed(5, link=0.8, **options) == 1


def simulate_dilution(rng, link):
    """Two panels of concentrations, diluted alike and cut off at one detection limit."""
    dilution, factor = rng.normal(size=(2, 80, 1))
    for width in (16, 12):
        logs = dilution + link * factor * rng.normal(size=width)
        x = np.exp(logs + gaussian(rng, 80, width) + 1.5 * rng.normal(size=width))
        yield x * (x >= np.minimum(0.3, x.max(axis=1, keepdims=True)))


@pytest.mark.parametrize(
    ("link", "runs", "min_count", "max_count"), [(0, 60, 0, 0.1), (1, 5, 1, 1)]
)
def test_common_dilution_is_not_significant(rng, link, runs, min_count, max_count):
    tests = [
        CompositionalPLS().permutation_test(*simulate_dilution(rng, link), 39) for _ in range(runs)
    ]
    assert min_count <= np.mean([test.p_value <= 0.05 for test in tests]) <= max_count


def test_constant_minor_part_is_not_a_detection_limit(rng):
    group = np.arange(80) % 2
    x = np.exp(np.linspace(-3, 3, 20) + np.linspace(0.1, 1, 20) * gaussian(rng, 80, 20))
    x[::2, 14:] = 0
    model = CompositionalPLS(1, compositional="x", cv=2).fit(x, group)
    assert not any("depth" in note for note in model.notes_)


def test_depth_estimate_matches_for_counts_and_proportions(backend, rng):
    counts = pls_rates.draw_sequencing_counts(rng, 40, (30, 20))
    groups = np.arange(40) // 4
    shares = [(block / block.sum(axis=1, keepdims=True)).astype("float32") for block in counts]
    actual, expected = (
        CompositionalPLS().permutation_test(*blocks, 5, groups=groups)
        for blocks in (backend.put(shares), counts)
    )
    assert_allclose(actual.permuted, expected.permuted, 1e-4)


@pytest.mark.parametrize("width", [30, 100])
@pytest.mark.parametrize("seed", range(6))
def test_structural_zeros_are_not_attributed_to_depth(seed, width):
    rng = np.random.default_rng(seed)
    group = np.arange(40) % 2
    x = np.exp(gaussian(rng, width) + 0.7 * gaussian(rng, 40, width))
    x[::2, ::2] = 0
    model = CompositionalPLS(1, compositional="x", cv=2).fit(x, group)
    assert model.permutation_test(x, group, 39).p_value == 0.025
    assert not any("depth" in note for note in model.notes_)


def test_fatty_acid_zeros_are_not_attributed_to_depth(data):
    x, y = (
        pd.read_csv(data / "nutrimouse" / f"{name}.csv", index_col=0) for name in ("lipid", "gene")
    )
    model = CompositionalPLS(4, compositional="x", cv=5).fit(x, y)
    assert not any("depth" in note for note in model.notes_)


def test_q2_excludes_depth_effects(rng):
    blocks = pls_rates.draw_sequencing_counts(rng, 400, (300, 200), depth_correlation=1)
    model = CompositionalPLS(1, cv=5).fit(*blocks)
    assert model.summary()["Q2 cumulative"].iloc[0] < 0
    assert any("follow sequencing depth" in note for note in model.notes_)
    assert pls_rates.finds_components_in_counts(3, n_samples=300) == 0
    assert pls_rates.finds_components_in_counts(3, link=0.4) == 1


@pytest.mark.parametrize("widths", [(12, 9), (200, 120)], ids=str)
def test_bootstrap_intervals_match_aligned_refits(widths):
    x, y = linked_compositions(40, widths, 2)
    model = CompositionalPLS(2).fit(x, y)
    intervals = model.bootstrap(x, y, 30, level=0.8).x_weights
    refits = []
    for draw in np.random.default_rng(0).multinomial(40, np.full(40, 1 / 40), 30):
        refit = mbgpu.compositional_pls(np.repeat(x, draw, axis=0), np.repeat(y, draw, axis=0), 2)
        agreement = model.x_weights_.T @ refit.x_weights + model.y_weights_.T @ refit.y_weights
        match = int(np.abs(agreement).trace() < np.abs(agreement[::-1]).trace())
        refits.append(refit.x_weights[:, match] * np.sign(agreement[0, match]))
    assert_allclose(intervals["C1", "estimate"], model.x_weights_[:, 0])
    limits = np.quantile(refits, [0.1, 0.9], axis=0)
    stretched = limits / np.sqrt(2 * np.mean(refits @ model.x_weights_[:, 0]) ** 2 - 1)
    assert_allclose(intervals["C1", "lower"], np.minimum(limits, stretched)[0])
    assert_allclose(intervals["C1", "upper"], np.maximum(limits, stretched)[1])


def test_bootstrap_intervals_cover_weights_of_wide_block():
    assert pls_rates.covers_weights(4, n_samples=60, width=300) > 0.9
    assert pls_rates.covers_weights(4, n_samples=60, width=300, zero=True) > 0.92


@pytest.mark.parametrize("count", [3, 14])
def test_auto_recovers_true_rank(count):
    blocks = linked_compositions(200, [40, 30], count, noise=0.1)
    assert CompositionalPLS("auto").fit(*blocks).n_components_ == count


@pytest.mark.parametrize("compositional", ["none", "y"])
def test_auto_selects_fifth_factor(rng, compositional):
    factors = gaussian(rng, 100, 5)
    x = factors * np.geomspace(1, 0.02, 5) @ gaussian(rng, 5, 40) + 1e-3 * gaussian(rng, 100, 40)
    y = factors[:, 4] + 0.1 * gaussian(rng, 100)
    y = y if compositional == "none" else np.exp(np.outer(y, [1, -1]))
    model = CompositionalPLS("auto", compositional=compositional).fit(x, y)
    assert model.n_components_ == 5
    assert model.score(x, y) > 0.98


def test_auto_searches_past_error_plateau(rng, dtype):
    factors = gaussian(rng, 100, 14)
    x = factors * np.geomspace(1, 1e-4, 14) @ gaussian(rng, 14, 60) + 1e-5 * gaussian(rng, 100, 60)
    y = factors[:, [0, 5, 13]] + 0.05 * gaussian(rng, 100, 3)
    model = CompositionalPLS("auto", compositional="none").fit(x.astype(dtype), y.astype(dtype))
    assert model.n_components_ == 14


@pytest.mark.parametrize(("widths", "count"), [((50, 1), 0), ((50, 10), 0), ((50, 10), 1)])
def test_auto_ignores_chance_gains_in_19_samples(widths, count):
    assert pls_rates.selects_true_rank(20, n_samples=19, widths=widths, count=count) >= 0.85


def test_auto_detects_predictable_rare_class(rng):
    rare = 1.0 * (np.arange(40) < 2)
    x = np.outer(rare, gaussian(rng, 30)) + 0.1 * gaussian(rng, 40, 30)
    assert CompositionalPLS("auto", compositional="none", cv="loo").fit(x, rare).n_components_ == 1


def test_model_without_components_predicts_mean(backend, rng, tmp_path):
    if backend.name == "jax":
        pytest.skip("compiling every fold takes too long")
    x = np.exp(gaussian(rng, 30, 3))
    y = np.exp(gaussian(rng, 30, 12))
    model = CompositionalPLS("auto", cv=2).fit(*backend.put([x, y]))
    assert model.n_components_ == len(model.summary()) == 0
    assert "only noise" in model.notes_[0]
    assert model.transform(backend.put(x)).shape == model.x_scores_.shape == (30, 0)
    assert not any(mbgpu.to_numpy(values).any() for values in (model.vip_, model.coef_))
    assert abs(model.score(*backend.put([x, y]))) < 1e-12
    restored = mbgpu.to_numpy(model.inverse_transform(model.transform(backend.put(x))))
    assert_allclose(mbgpu.clr(restored), np.tile(mbgpu.clr(x).mean(axis=0), (30, 1)))
    mbgpu.save(model, tmp_path / "model")
    predicted = mbgpu.load(tmp_path / "model").predict(x)
    assert_allclose(mbgpu.clr(predicted), np.tile(mbgpu.clr(y).mean(axis=0), (30, 1)))
    with pytest.raises(ValueError, match="only noise"):
        model.bootstrap(x, y)
