"""Rounding a rank-deficient signal adds no source, and a real weak source is kept."""

import numpy as np
import pytest
from click.testing import CliRunner

import mbgpu
from mbgpu.cli import main
from tests.estimators.test_sobi import rhythms
from tests.planted import congruence

EPOCH_COUNT = 20


def subtract_reference(x):
    return x - x.mean(axis=1, keepdims=True)


ROUNDINGS = {
    "float32": lambda x: subtract_reference(x).astype("f4").astype(float),
    "float32-in-volts": lambda x: subtract_reference(x).astype("f4").astype(float) * 1e-6,
    "float32-arithmetic": lambda x: subtract_reference((x + 300).astype("f4")).astype(float),
    "0.1-microvolt": lambda x: subtract_reference(x).round(1),
    "converter-steps": lambda x: np.round(subtract_reference(x) / 0.0977) * 0.0977e-6,
    "before-and-after": lambda x: subtract_reference(x.round(1)).round(1),
}


def compute_epoch_covariances(x, epoch_count=EPOCH_COUNT):
    epochs = x.reshape(epoch_count, -1, x.shape[1])
    epochs = epochs - epochs.mean(axis=1, keepdims=True)
    return epochs.mT @ epochs / epochs.shape[1]


def compute_lagged_covariances(x, first_lag):
    x = x - x.mean(axis=0)
    matrices = np.stack([x[lag:].T @ x[: len(x) - lag] for lag in range(first_lag, 11)])
    return (matrices + matrices.mT) / (2 * len(x))


def separate_sources(method, x, epoch_count=EPOCH_COUNT):
    """Return the filters, of shape (channels, sources)."""
    if method == "SOBI":
        return mbgpu.SOBI().fit(x).components_.T
    if method == "ajd-epochs":
        result = mbgpu.ajd(compute_epoch_covariances(x, epoch_count))
    else:
        result = mbgpu.ajd(compute_lagged_covariances(x, first_lag=int(method[-1])))
    return result.basis[:, : result.rank]


def compute_sources(x, filters):
    return (x - x.mean(axis=0)) @ filters


parametrize_methods = pytest.mark.parametrize(
    "method", ["SOBI", "ajd-epochs", "ajd-lags-from-0", "ajd-lags-from-1"]
)


@pytest.fixture
def sources(rng):
    """Twelve sources that differ in spectrum, and in their variance by epoch."""
    amplitudes = np.repeat(rng.uniform(0.3, 2, (EPOCH_COUNT, 12)), 500, axis=0)
    sources = rhythms(rng, np.linspace(0.1, 2.8, 12), len(amplitudes)) * amplitudes
    return sources - sources.mean(axis=0)


@pytest.fixture
def recording(rng, sources):
    """Twelve channels of the first 11 sources, in microvolts."""
    return 6 * sources[:, :11] @ rng.normal(size=(11, 12))


@parametrize_methods
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounded_average_reference_has_11_sources(method, rounding, recording, sources):
    x = ROUNDINGS[rounding](recording)
    filters = separate_sources(method, x)
    assert filters.shape == (12, 11)
    assert congruence(compute_sources(x, filters), sources[:, :11]).min() > 0.99
    assert np.abs(filters).max() * x.std() < 100


@pytest.mark.parametrize("method", ["SOBI", "ajd-epochs", "ajd-lags-from-0"])
def test_several_rounded_null_directions_are_dropped(method, rng, sources):
    x = (6 * sources[:, :9] @ rng.normal(size=(9, 12))).round(1)
    filters = separate_sources(method, x)
    assert filters.shape == (12, 9)
    assert congruence(compute_sources(x, filters), sources[:, :9]).min() > 0.99


@pytest.mark.parametrize("digit_count", [4, 6])
def test_sobi_recognizes_rounding_to_significant_digits(digit_count, recording):
    x = np.char.mod(f"%.{digit_count}g", subtract_reference(recording)).astype(float)
    with pytest.warns(mbgpu.RankWarning, match="only 11"):
        assert mbgpu.SOBI(12).fit(x).n_components_ == 11


@parametrize_methods
@pytest.mark.parametrize(("amplitude", "decimals"), [(1e-3, 15), (0.1, 1)])
def test_weak_source_in_the_null_direction_is_kept(method, amplitude, decimals, recording, sources):
    x = (subtract_reference(recording) + amplitude * sources[:, 11:]).round(decimals)
    filters = separate_sources(method, x)
    assert filters.shape == (12, 12)
    assert congruence(compute_sources(x, filters), sources).min() > 0.99


@pytest.mark.parametrize(("amplitude", "is_white"), [(1e-8, False), (1e-3, True)])
def test_sobi_keeps_weak_source_of_unrounded_data(amplitude, is_white, rng, recording, sources):
    source = rng.normal(size=(len(sources), 1)) if is_white else sources[:, 11:]
    x = subtract_reference(recording) + amplitude * source
    assert congruence(mbgpu.SOBI().fit_transform(x), source).min() > 0.99


def test_sobi_keeps_trigger_channel(rng, recording):
    trigger = rng.random((len(recording), 1)) < 0.01
    assert mbgpu.SOBI().fit(np.hstack([recording[:, :5].round(1), trigger])).n_components_ == 6


def test_ajd_keeps_weak_slow_source_whose_lagged_variances_are_all_positive(rng, recording):
    source = rhythms(rng, [0.05], len(recording))
    x = subtract_reference(recording) + 0.01 * source
    assert separate_sources("ajd-lags-from-0", x).shape == (12, 12)


def test_ajd_keeps_weakest_axis_of_ill_conditioned_mixing(rng):
    for _ in range(20):
        variances = rng.uniform(0.5, 2, (EPOCH_COUNT, 1, 40))
        epochs = rng.normal(size=(EPOCH_COUNT, 300, 40)) * variances**0.5
        matrices = compute_epoch_covariances(np.vstack(epochs) @ rng.normal(size=(40, 40)))
        with pytest.warns(mbgpu.ConvergenceWarning):
            assert mbgpu.ajd(matrices, max_iter=1).rank == 40


def test_ajd_estimates_rank_per_batch_problem(backend, recording, sources):
    x = subtract_reference(recording)
    signals = [x.round(1), x + 0.01 * sources[:, 11:]]
    batch = [compute_epoch_covariances(signal, 10) for signal in signals]
    batch += [compute_lagged_covariances(signal, 1) for signal in signals]
    assert backend.run(mbgpu.ajd, np.stack(batch)).rank.tolist() == [11, 12, 11, 12]


def test_sobi_drops_rounding_noise_on_each_backend(backend, dtype, recording):
    x = subtract_reference(recording).round(1).astype(dtype)
    assert mbgpu.SOBI().fit(backend.put(x)).n_components_ == 11


@pytest.mark.parametrize(("option", "is_dropped"), [("", True), ("--no-drop-noise", False)])
def test_ajd_command_reports_joint_rank(option, is_dropped, recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mbgpu.cli.report.render_svg", lambda *_: b"")
    np.save("matrices.npy", compute_epoch_covariances(subtract_reference(recording).round(1)))
    result = CliRunner().invoke(main, f"ajd matrices.npy --out r {option}".split())
    assert result.exit_code == 0
    assert ("joint rank of 11, not 12" in result.output) == is_dropped


@pytest.fixture
def eeg(data):
    return np.loadtxt(data / "eeg_blinks" / "eeg.csv", delimiter=",", skiprows=1)


@parametrize_methods
@pytest.mark.parametrize("rounding", ["float32", "0.1-microvolt", "before-and-after"])
def test_rounding_real_eeg_keeps_its_18_sources(method, rounding, eeg):
    exact = subtract_reference(eeg)
    expected = compute_sources(exact, separate_sources(method, exact, 11))
    rounded = ROUNDINGS[rounding](eeg)
    filters = separate_sources(method, rounded, 11)
    assert filters.shape == (19, 18)
    assert congruence(compute_sources(rounded, filters), expected).min() > 0.99


@parametrize_methods
def test_real_eeg_without_average_reference_keeps_19_sources(method, eeg):
    assert separate_sources(method, eeg.round(1), 11).shape == (19, 19)


def test_orthogonal_bases_of_real_eeg_are_unchanged_by_rounding(eeg):
    def compute_bases(x):
        factors = mbgpu.common_factors(list(x.reshape(11, -1, 19)), 18, shared="columns")
        return mbgpu.jadoc(compute_epoch_covariances(x, 11)).basis, factors.shared

    exact = subtract_reference(eeg)
    for actual, expected in zip(compute_bases(exact.round(1)), compute_bases(exact), strict=True):
        assert congruence(actual, expected).min() > 0.999


@pytest.mark.parametrize("amplitude", [0.1, 1e-3])
def test_ajd_keeps_weak_stationary_source_in_epoch_covariances(amplitude, rng, recording):
    line_noise = np.sin(0.4 * np.pi * np.arange(len(recording)))[:, None]
    x = recording + amplitude * line_noise * rng.normal(size=12)
    filters = separate_sources("ajd-epochs", x)
    assert filters.shape == (12, 12)
    assert congruence(compute_sources(x, filters), line_noise).min() > 0.99


@pytest.mark.parametrize("method", ["ajd-epochs", "ajd-lags-from-0", "ajd-lags-from-1"])
def test_ajd_drops_reference_axis_of_channel_subset(method, rng, sources):
    x = 6 * sources[:, :11] @ rng.normal(size=(11, 12))
    x[:, :10] = subtract_reference(x[:, :10])
    assert separate_sources(method, x.round(1)).shape == (12, 11)


def test_single_rounded_null_direction_preserves_sources_of_epochs(recording, sources):
    assert separate_sources("ajd-epochs", recording.astype("f4").astype(float)).shape == (12, 11)
    x = recording.round(1)
    filters = separate_sources("ajd-epochs", x)[:, :11]
    assert congruence(compute_sources(x, filters), sources[:, :11]).min() > 0.99
