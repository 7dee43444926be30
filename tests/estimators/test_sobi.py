import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from sklearn.utils.estimator_checks import parametrize_with_checks

import mbgpu
from tests.jacobi import compute_angles_in_degrees, compute_jacobi_basis
from tests.planted import congruence, gaussian, orthonormal, tolerance


def rhythms(rng, angles, length=4000, damping=0.95):
    """Noise through a resonator for each angular frequency, with unit variance."""
    filters = [[1, -2 * damping * np.cos(angle), damping**2] for angle in angles]
    sources = np.stack(
        [lfilter([1], coefficients, gaussian(rng, length)) for coefficients in filters], axis=1
    )
    return (sources - sources.mean(axis=0)) / sources.std(axis=0)


@pytest.fixture
def recording(rng):
    sources = rhythms(rng, np.linspace(0.1, 2, 5))
    return sources @ gaussian(rng, 5, 5) + [9, 0, -3, 1, 2], sources


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([mbgpu.SOBI()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_sources_are_recovered_and_invertible(backend, recording):
    x, planted = recording
    model = mbgpu.SOBI(lags=3).fit(backend.put(x))
    sources = backend.run(model.transform, x)
    assert congruence(sources, planted).min() > 0.995
    assert_allclose(sources.T @ sources / len(x), np.eye(5), atol=1e-10)
    assert_allclose(backend.run(model.inverse_transform, sources), x, atol=1e-10)
    mean, filters, mixing = backend.get([model.mean_, model.components_, model.mixing_])
    assert_allclose((x - mean) @ filters.T, sources, atol=1e-10)
    assert_allclose(filters @ mixing, np.eye(5), atol=1e-10)


def test_sobi_matches_whitening_and_jacobi_reference(recording):
    x = recording[0] - recording[0].mean(axis=0)
    lags = [1, 2, 7]
    white = np.linalg.qr(x)[0]
    lagged = np.stack([white[lag:].T @ white[:-lag] for lag in lags])
    expected = white @ compute_jacobi_basis(lagged + lagged.mT, np.eye(5), None, None, 40)
    model = mbgpu.SOBI(lags=lags, tol=1e-12)
    sources = model.fit_transform(x) / np.sqrt(len(x))
    assert compute_angles_in_degrees(sources, expected).max() < 1e-3
    assert_allclose(model.autocorrelations_[2], np.sum(sources[7:] * sources[:-7], axis=0))
    shares = np.mean(np.corrcoef(x.T, sources.T)[:5, 5:] ** 2, axis=0)
    assert_allclose(model.summary()["explained"], np.sort(shares)[::-1])


@pytest.mark.parametrize(
    "levels", [np.append(1e5, np.ones(11)), np.geomspace(1, 1e-5, 12)], ids=["dominant", "steep"]
)
def test_weak_sources_are_recovered_for_any_channel_units(rng, dtype, levels):
    planted = rhythms(rng, np.linspace(0.1, 3, 12))
    x = planted * np.sqrt(levels) @ gaussian(rng, 12, 12)
    units = np.geomspace(1e-13, 1e3, 12)
    sources, same = (mbgpu.SOBI().fit_transform(values.astype(dtype)) for values in (x, x * units))
    assert sources.dtype == dtype
    assert congruence(sources, planted).min() > 0.99
    assert congruence(same, sources).min() > 0.9999
    if dtype == np.float64:  # In float32, sources of nearly equal strength may swap places.
        assert_allclose(same, sources, atol=1e-6)


def test_default_lags_separate_slow_sources_from_sensor_noise(rng):
    planted = rhythms(rng, [0.02, 0.05, 0.08, 0.11], 20_000, 0.995)
    x = planted @ orthonormal(rng, 4) + 0.5 * gaussian(rng, 20_000, 4)
    model = mbgpu.SOBI()
    assert congruence(model.fit_transform(x), planted).min() > 0.88  # The noise allows 0.894.
    assert model.lags_[-1] == 128
    assert mbgpu.SOBI().fit(x[:130]).lags_ == [1, 2, 3, 4, 6]


def test_average_reference_and_flat_channel_reduce_rank(rng, dtype):
    planted = rhythms(rng, [0.2, 0.8, 1.5, 2.4])
    x = (planted @ gaussian(rng, 4, 5) + 30).astype(dtype)
    x = np.insert(x - x.mean(axis=1, keepdims=True), 2, 7, axis=1)
    with pytest.warns(mbgpu.RankWarning, match="only 4"):
        assert mbgpu.SOBI(6).fit(x).n_components_ == 4
    model = mbgpu.SOBI().fit(x)
    assert congruence(model.transform(x), planted).min() > 0.995
    assert_allclose(model.inverse_transform(model.transform(x)), x, atol=tolerance(dtype))


def test_n_components_keeps_leading_subspace(rng):
    planted = rhythms(rng, [0.2, 0.8, 1.5])
    x = planted @ gaussian(rng, 3, 20) + 0.1 * gaussian(rng, 4000, 20)
    assert congruence(mbgpu.SOBI(3).fit_transform(x), planted).min() > 0.995


def test_chunked_file_matches_in_memory_sources(rng, tmp_path):
    x = rhythms(rng, [0.2, 0.8, 1.5], 6000) @ gaussian(rng, 3, 3)
    np.save(tmp_path / "x.npy", x)
    model = mbgpu.SOBI(lags=[1, 5, 2000])
    with mbgpu.memory_budget(1e6):  # The longest lag spans more than a slab.
        sources = model.fit_transform(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert_allclose(sources, model.fit_transform(x), atol=1e-9)


def test_inverse_transform_matches_labels_and_removes_dropped_source(recording):
    table = pd.DataFrame(recording[0], np.arange(4000) / 128, list("abcde"))
    model = mbgpu.SOBI().fit(table)
    sources = model.transform(table[list("edcba")])
    pd.testing.assert_frame_equal(model.inverse_transform(sources.iloc[:, ::-1]), table)
    expected = table - np.outer(sources["C2"], model.mixing_["C2"])
    pd.testing.assert_frame_equal(model.inverse_transform(sources.drop(columns="C2")), expected)
    with pytest.raises(ValueError, match="lacks"):
        model.transform(table.drop(columns="c"))
    with pytest.raises(ValueError, match="expecting 5"):
        model.inverse_transform(sources.to_numpy()[:, :4])


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"lags": 0}, np.eye(4), "at least 1"),
        ({"lags": [1, 0]}, np.eye(4), "at least 1"),
        ({"lags": []}, np.eye(4), "at least one lag"),
        ({"lags": 10**12}, np.eye(4), "below X's 4 time points"),
        ({"lags": 0.5}, np.eye(4), "an integer"),
        ({}, np.eye(31, 3000), r"shape \(31, 3,000\).*\(time points, channels\).*X.T"),
        ({"n_components": 5, "lags": 100}, np.eye(31, 3000), "pass the transpose"),
        ({}, np.ones((5, 4, 100)), r"3 dimensions.*np.hstack\(X\).T"),
        ({}, [np.ones((4, 100)), np.ones((4, 90))], "Join the epochs"),
        ({}, np.ones((9, 2)), "Every channel of X is constant"),
        ({}, np.diag([1, np.nan, 1]), "X has nan at row 1, column 1"),
    ],
)
def test_invalid_input_raises(options, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mbgpu.SOBI(**options).fit(x)


def test_suggested_epoch_concatenation_restores_recording(recording):
    x = recording[0]
    epochs = x.reshape(8, 500, 5).mT
    model = mbgpu.SOBI().fit(x)
    for method in (model.transform, model.inverse_transform):
        with pytest.raises(ValueError, match="Join the epochs"):
            method(epochs)
    assert_allclose(mbgpu.SOBI().fit(np.hstack(epochs).T).mixing_, model.mixing_, atol=1e-9)


def test_real_eeg_has_19_sources_with_blinks_first(data):
    model = mbgpu.SOBI().fit(pd.read_csv(data / "eeg_blinks" / "eeg.csv"))
    assert (model.n_components_, model.convergence_.converged) == (19, True)
    blink = (model.mixing_**2).sum().idxmax()
    assert list(model.mixing_[blink].abs().nlargest(3).index) == ["Fp1", "Fp2", "F3"]


def test_default_lags_keep_blinks_in_one_source(data):
    eeg = pd.read_csv(data / "eeg_blinks" / "eeg.csv")
    assert (mbgpu.SOBI().fit(eeg).mixing_.loc["Fp1"] ** 2).max() > 0.88 * eeg["Fp1"].var()
