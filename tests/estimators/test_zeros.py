"""Zeros create no false marker, and hide no true one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu import CompositionalPLS

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")


def simulate_markers(rng, trait, spread):
    """40 parts over many decades. The first is abundant, and the next five follow the trait."""
    levels = np.sort(rng.normal(0, 4, 40))[::-1]
    logs = levels + spread * rng.normal(size=(len(trait), 40))
    logs[:, 1:6] += 0.8 * spread * np.outer(trait, [1, -1, 1, -1, 1])
    return np.exp(logs)


def find_top_marker(x, y):
    return np.argmax(CompositionalPLS(1, compositional="x").fit(x, y).vip_)


@pytest.mark.parametrize("spread", [0.5, 1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_sporadic_zeros_of_abundant_part_are_not_a_marker(seed, spread):
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=60)
    x = simulate_markers(rng, trait, spread)
    x[:6, 0] = 0
    assert 1 <= find_top_marker(x, trait) <= 5


@pytest.mark.parametrize("lacking", [30, 48])
@pytest.mark.parametrize("spread", [0.5, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_part_absent_from_one_group_is_top_marker(seed, spread, lacking):
    rng = np.random.default_rng(seed)
    carriers = np.arange(60) >= lacking
    x = simulate_markers(rng, 2.0 * carriers, spread)
    x[:, 0] = carriers * x.sum(axis=1) * rng.uniform(0.08, 0.12, 60)
    counts = rng.multinomial(20_000, x / x.sum(axis=1, keepdims=True))
    assert find_top_marker(counts, 1.0 * carriers) == 0


@pytest.mark.parametrize("spread", [0.5, 1, 2])
def test_parts_censored_at_individual_limits_are_not_markers(rng, spread):
    for trait in rng.normal(size=(10, 60)):
        x = simulate_markers(rng, trait, spread)
        x[:, 10::3] *= x[:, 10::3] > np.median(x[:, 10::3], axis=0)
        assert 1 <= find_top_marker(x, trait) <= 5


def test_infant_data_distinguish_structural_and_censored_zeros(data):
    genera, metabolites, samples = (
        pd.read_csv(data / "he_infants" / f"{name}.csv", index_col=0).sort_index()
        for name in ("genera_counts", "metabolites", "samples")
    )
    metabolites = metabolites.copy().assign(trace=1e-5)
    weights = CompositionalPLS(1).fit(genera, metabolites).y_weights_["C1"]
    metabolites.loc[metabolites.index[samples["Age"] == 12][:6], "Acetate"] = 0
    actual = CompositionalPLS(1).fit(genera, metabolites).y_weights_["C1"]
    assert np.abs(actual - weights).max() < 0.05
    assert actual.abs().rank(ascending=False)["Acetate"] > 50

    older = (samples["Age"] > 4).astype(float)
    genera = genera.copy().assign(planted=older * np.round(genera.sum(axis=1) / 10))
    assert genera.columns[find_top_marker(genera, older)] == "planted"


def test_results_match_for_counts_percentages_and_proportions(backend, rng):
    counts = rng.poisson(simulate_markers(rng, rng.normal(size=30), 1) * rng.uniform(1, 9, (30, 1)))
    shares = counts / counts.sum(axis=1, keepdims=True)
    expected = mbgpu.SCA(2, compositional=True).fit([counts])
    for inputs in (shares, 100 * shares.astype("float32")):
        model = mbgpu.SCA(2, compositional=True).fit([backend.put(inputs)])
        assert_allclose(
            mbgpu.to_numpy(model.shared_), expected.shared_, atol=1e3 * np.finfo(inputs.dtype).eps
        )
    assert "Took block 0 as a composition, in centred log-ratios." in model.notes_
