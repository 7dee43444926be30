"""How often the conclusions are right, on data whose truth is known."""

import importlib.util
from functools import partial

import numpy as np
import pytest

import mbgpu
from benchmarks import choice_rates, link_rates, pls_rates
from benchmarks.bench_real import DATA_DIRECTORY, INFANTS, MICE, SOILS, TUMOURS, read_arrays
from benchmarks.link_rates import create_simulated_case, has_common_component, is_exact_pattern
from benchmarks.studies import TRAITS

FIRST_SEED = 1000  # The rules were developed on lower ones.
PEER_RUNS = 15
FALSE_COMMON = ("A false common component", has_common_component, (0, 0.05))
EXACT = ("The exact pattern", is_exact_pattern, (0.9, 1))


def record_rate(case, group, name, compute_rate, n_runs, limits):
    """Record `compute_rate(n_runs, seed)`, and fail if it is outside `limits`."""
    rate = case.benchmark.pedantic(compute_rate, (n_runs, FIRST_SEED), rounds=1)
    case.record.update(group=group, name=name, runs=n_runs, rate=rate, limits=list(limits))
    assert limits[0] <= rate <= limits[1]


def record_pattern_rate(case, criterion, name, study, n_runs=60, *, peer=True, **options):
    """Record how often the predicate of `criterion` holds, for mbgpu and for AJIVE."""
    group, predicate, limits = criterion

    def compute_rate(n_runs, first_seed, method=link_rates.fit_pattern):
        studies = ((seed, study(seed)) for seed in range(first_seed, first_seed + n_runs))
        return float(np.mean([predicate(x, method(x, seed, **options)) for seed, x in studies]))

    if peer and importlib.util.find_spec("mvlearn"):
        peer_rate = compute_rate(PEER_RUNS, FIRST_SEED, link_rates.fit_ajive_pattern)
        case.record.update(peer="AJIVE", peer_rate=peer_rate, peer_runs=PEER_RUNS)
    record_rate(case, group, name, compute_rate, n_runs, limits)


both_criteria = pytest.mark.parametrize("criterion", [FALSE_COMMON, EXACT], ids=["false", "exact"])


@pytest.mark.parametrize("trait", TRAITS)
@both_criteria
def test_shared_rows(case, criterion, trait):
    record_pattern_rate(
        case,
        criterion,
        f"shared rows, {trait}",
        create_simulated_case(trait, linked=criterion is EXACT),
    )


@both_criteria
def test_shared_columns(case, criterion):
    study = create_simulated_case(None, linked=criterion is EXACT)
    record_pattern_rate(
        case, criterion, "shared columns, all of those", study, 150, peer=False, shared="columns"
    )


@pytest.mark.parametrize("scattered", [False, True])
@both_criteria
def test_incomplete_blocks(case, criterion, scattered):
    name = "a fifth of the cells missing" if scattered else "no sample has all three blocks"
    study = link_rates.create_incomplete_case(linked=criterion is EXACT, scattered=scattered)
    record_pattern_rate(case, criterion, name, study, 20 if scattered else 60, peer=False)


def test_correlated_scores(case):
    record_pattern_rate(
        case, FALSE_COMMON, "scores that correlate at 0.5", link_rates.draw_correlated_scores
    )


def test_depths(case):
    name = "counts with zeros and correlated depths"
    record_pattern_rate(
        case, FALSE_COMMON, name, link_rates.draw_depth_correlated_counts, compositional=True
    )


def test_gsvd(case):
    name = "`GSVD()` of noise"
    options = {"estimator_class": mbgpu.GSVD, "n_components": None}
    record_pattern_rate(case, FALSE_COMMON, name, link_rates.draw_pure_noise, peer=False, **options)


def test_hogsvd(case):
    study = create_simulated_case(None, linked=False)
    record_pattern_rate(
        case, FALSE_COMMON, "`HOGSVD`, simulated", study, peer=False, estimator_class=mbgpu.HOGSVD
    )


@pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="data not found; set MBGPU_DATA")
@pytest.mark.parametrize(
    ("name", "paths", "n_components", "options"),
    [
        ("mice", MICE, 4, {"scale": True}),
        ("glioblastoma", TUMOURS, 6, {"scale": True}),
        ("infants", INFANTS, 4, {"compositional": True}),
        ("soils", SOILS, 2, {"compositional": True}),
    ],
)
def test_shuffled(case, name, paths, n_components, options):
    study = link_rates.create_shuffled_case(read_arrays(paths), n_components)
    record_pattern_rate(case, FALSE_COMMON, f"{name}, shuffled", study, 100, **options)


@pytest.mark.parametrize("n_features", [30, 300])
def test_bootstrap(case, n_features):
    name = f"95% interval covers a loading: 60 x ({n_features} + {n_features})"
    compute_rate = partial(link_rates.compute_loading_coverage, n_features=n_features)
    record_rate(case, "DISCO's bootstrap", name, compute_rate, 10, (0.92, 1))


@pytest.mark.parametrize("name", choice_rates.RATES)
def test_choices(case, name):
    compute_rate, limits = choice_rates.RATES[name]
    record_rate(case, "How many, and absent blocks", name, compute_rate, 30, limits)


@pytest.mark.parametrize("name", pls_rates.RATES)
def test_pls(case, name):
    compute_rate, limits = pls_rates.RATES[name]
    n_runs = 20 if "covers" in name else 300 if limits[0] == 0 else 60
    record_rate(case, "PLS", name, compute_rate, n_runs, limits)
