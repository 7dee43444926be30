"""A converged `ajd` result is as accurate for low-variance sources as for high-variance ones."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import minimize

import mbgpu
from mbgpu.simulate import similar_matrices
from tests.diagonalization import (
    CRITERIA,
    DECAYING_VARIANCES,
    SPIKED_VARIANCES,
    compute_covariances,
    compute_leakage,
    generate_sample_covariances,
)
from tests.planted import commuting, congruence, gaussian, in_precision, orthonormal, with_spectrum

pytestmark = pytest.mark.slow


def compute_remaining_angle(matrices, result, weights=None):
    """Return the largest angle, in degrees, by which SciPy's BFGS moves a source of `result`.

    BFGS minimizes the documented loss, starting from `result.basis`.
    """
    assert result.convergence.converged
    basis = result.basis[:, : result.rank].astype(float)
    size = result.rank
    weights = np.ones(len(matrices)) if weights is None else weights
    initial_matrices = basis.T @ matrices @ basis
    weights = weights / weights.sum()
    identity = np.eye(size)

    def compute_loss_and_gradient(x):
        transformed = (unmixing := x.reshape(size, size)) @ initial_matrices @ unmixing.T
        if result.criterion == "logdet":
            diagonals = np.sum(transformed * identity, axis=2, keepdims=True)
            terms = identity * np.log(diagonals) / 2
            derivatives = identity / diagonals
        else:
            terms = (2 - identity) * transformed**2 / 4
            derivatives = (2 - identity) * transformed
        gradient = (
            np.tensordot(weights, derivatives @ unmixing @ initial_matrices, 1)
            - np.linalg.inv(unmixing).T
        )
        return weights @ terms.sum(axis=(1, 2)) - np.linalg.slogdet(unmixing)[1], gradient.ravel()

    unmixing = minimize(
        compute_loss_and_gradient, identity.ravel(), jac=True, method="BFGS", tol=1e-9
    ).x.reshape(size, size)
    return np.degrees(np.arcsin(np.sqrt(compute_leakage(unmixing.T, identity).max())))


@pytest.fixture(
    scope="module", params=[SPIKED_VARIANCES, DECAYING_VARIANCES], ids=["spiked", "decaying"]
)
def unequal_and_equal_cases(request):
    """The matrices and mixing for unequal variances, and the same draws for equal ones."""
    variance_sets = (request.param, np.ones(len(request.param)))
    return [
        generate_sample_covariances(np.random.default_rng(3), variances, 20, condition=2)
        for variances in variance_sets
    ]


@pytest.mark.parametrize("criterion", CRITERIA)
def test_source_accuracy_is_independent_of_source_variance(
    dtype, unequal_and_equal_cases, criterion
):
    (matrices, mixing), (equal_matrices, equal_mixing) = unequal_and_equal_cases
    result = mbgpu.ajd(matrices.astype(dtype), criterion=criterion)
    actual = compute_leakage(result.basis, mixing)
    assert (result.rank, result.convergence.converged) == (len(mixing), True)
    assert actual.max() < np.sin(np.radians(8)) ** 2
    expected = compute_leakage(mbgpu.ajd(equal_matrices, criterion=criterion).basis, equal_mixing)
    np.testing.assert_allclose(actual, expected, rtol=0.01 if dtype == np.float64 else 0.3)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_ajd_recovers_low_variance_sources_on_device_without_float64(rng, criterion):
    xp = pytest.importorskip("array_api_strict")
    matrices, mixing = generate_sample_covariances(rng, np.geomspace(1, 1e-4, 12))
    device_matrices = xp.asarray(matrices.astype("f4"), device=xp.Device("no_float64"))
    basis = mbgpu.to_numpy(mbgpu.ajd(device_matrices, None, criterion).basis)
    assert compute_leakage(basis, mixing).max() < 0.01


@pytest.mark.parametrize("seed", range(40))
def test_ajd_matches_bfgs_minimum_on_badly_scaled_data(seed):
    rng = np.random.default_rng(seed)

    def choose_randomly(*choices):
        return choices[rng.integers(len(choices))]

    size = choose_randomly(2, 3, 5, 9)
    n_matrices = choose_randomly(2, 3, 4, 9)
    dtype = choose_randomly("f4", "f8")
    variance_ratio = choose_randomly(1e2, 1e4 if dtype == "f4" else 1e9)
    variances = choose_randomly(
        np.geomspace(1, variance_ratio, size), variance_ratio ** rng.integers(2, size=size)
    )
    matrices, mixing = generate_sample_covariances(
        rng, variances, n_matrices, choose_randomly(30, 2000)
    )
    matrices -= choose_randomly(0, 1.2) * mixing @ mixing.T
    matrices *= (10 ** rng.uniform(-1, 1, (n_matrices, 1, 1))) ** choose_randomly(0, 1)
    matrices = in_precision(matrices, dtype)
    weights = choose_randomly(None, 10 ** rng.uniform(-1, 1, n_matrices))
    matrices = (matrices + matrices.mT) / 2
    result = mbgpu.ajd(matrices, weights, choose_randomly("auto", "offdiag"))
    assert result.rank == size
    assert compute_remaining_angle(matrices, result, weights) < 0.5


@pytest.mark.parametrize("criterion", CRITERIA)
def test_ajd_matches_bfgs_minimum_on_real_eeg(data, criterion):
    epochs = np.loadtxt(data / "eeg_blinks" / "eeg.csv", delimiter=",", skiprows=1)
    epochs = epochs.reshape(11, 128, 19)
    matrices = compute_covariances(epochs - epochs.mean(axis=1, keepdims=True))
    result = mbgpu.ajd(matrices, criterion=criterion)
    assert result.rank == 19
    assert compute_remaining_angle(matrices, result) < 0.5


def test_ajd_recovers_sources_among_indefinite_noise_directions(rng):
    """Iterating on U-WEDGE's equations, which minimize no loss, does not converge here."""
    mixing = gaussian(rng, 40, 40)
    noise = 0.01 * gaussian(rng, 10, 40, 40)
    matrices = (
        commuting(mixing[:, :6], gaussian(rng, 10, 6)) + mixing @ (noise + noise.mT) @ mixing.T
    )
    result = mbgpu.ajd(matrices)
    assert result.convergence.converged
    assert congruence(result.mixing, mixing[:, :6]).min() > 0.999


def test_ajd_recovers_sources_with_near_zero_variance_in_some_recordings(rng):
    mixing = gaussian(rng, 12, 12)
    stds = 10 ** rng.uniform(-4, 0, (8, 1, 12))
    result = mbgpu.ajd(mixing @ compute_covariances(gaussian(rng, 8, 100, 12) * stds) @ mixing.T)
    assert (result.criterion, result.convergence.converged) == ("logdet", True)
    assert compute_leakage(result.basis, mixing * stds.max(axis=0)).max() < 0.01


@pytest.mark.parametrize("criterion", CRITERIA)
def test_ajd_separates_nearly_proportional_diagonals_in_exact_matrices(rng, criterion):
    mixing = gaussian(rng, 24, 24)
    spectra = rng.uniform(0.5, 2, (2, 24))
    spectra[:, 1] = spectra[:, 0] * [1, 1.0003]
    spectra[:, -1] *= 1 if criterion == "logdet" else -1
    result = mbgpu.ajd(commuting(mixing, spectra))
    assert compute_leakage(result.basis, mixing).max() < 1e-5


@pytest.mark.parametrize("dominant_scale", [1e3, 1e4, 1e6, 1e12])
def test_ajd_recovers_mixing_with_one_dominant_matrix(rng, dominant_scale):
    mixing = gaussian(rng, 24, 24)
    spectra = gaussian(rng, 5, 24)
    spectra[0] *= dominant_scale
    assert compute_leakage(mbgpu.ajd(commuting(mixing, spectra)).basis, mixing).max() < 1e-6


def round_to_float32(x):
    return x.astype("f4").astype(float)


def create_text_rounding(number_format):
    return lambda x: np.char.mod(number_format, x).astype(float)


@pytest.fixture
def average_referenced(rng):
    """Epochs of 16 channels that sum to zero, and the mixing of their 15 sources."""
    mixing = with_spectrum(rng, 16, 15, np.geomspace(1, 5, 15))
    mixing -= mixing.mean(axis=0)
    return (gaussian(rng, 12, 500, 15) * rng.uniform(0.3, 2, (12, 1, 15))) @ mixing.T, mixing


@pytest.mark.parametrize(
    ("scale", "round_values"),
    [
        (1, round_to_float32),
        (1e-10, round_to_float32),
        (1e-10, create_text_rounding("%.5e")),
        (1, create_text_rounding("%.10g")),
        (100, create_text_rounding("%.2f")),
    ],
)
def test_rounded_covariances_keep_rank_and_criterion(average_referenced, scale, round_values):
    matrices = compute_covariances(average_referenced[0]) * scale
    result = mbgpu.ajd(round_values(matrices))
    assert (result.criterion, result.rank) == ("logdet", 15)
    assert compute_leakage(result.basis[:, :15], mbgpu.ajd(matrices).mixing[:, :15]).max() < 1e-5


def test_rounded_covariances_keep_rank_on_each_backend(backend):
    mixing, spectra = np.split(np.random.default_rng(2).uniform(0.2, 2, (20, 15)), [16])
    result = backend.run(mbgpu.ajd, create_text_rounding("%.9g")(commuting(mixing, spectra)))
    assert (result.criterion, result.rank) == ("logdet", 15)


@pytest.mark.parametrize("shift", [0, 1.2])
@pytest.mark.parametrize("round_values", [round_to_float32, create_text_rounding("%.9f")])
def test_null_direction_of_rounded_signal_is_excluded(average_referenced, round_values, shift):
    def fit_epochs(epochs):
        matrices = compute_covariances(epochs)
        return mbgpu.ajd(matrices - shift * matrices.mean(axis=0))

    result = fit_epochs(round_values(average_referenced[0]))
    expected = fit_epochs(average_referenced[0])
    assert (result.criterion, result.rank) == (expected.criterion, 15)
    assert compute_leakage(result.basis[:, :15], expected.mixing[:, :15]).max() < 1e-6


@pytest.mark.parametrize(
    "round_values", [np.asarray, round_to_float32, create_text_rounding("%.8g")]
)
def test_weak_indefinite_source_is_not_classified_as_rounding(rng, round_values):
    mixing = orthonormal(rng, 6, 6)
    spectra = rng.uniform(0.5, 2, (6, 6))
    spectra[:, 0] *= [1e-5, -1e-5] * 3
    result = mbgpu.ajd(round_values(commuting(mixing, spectra)))
    assert (result.criterion, result.rank) == ("offdiag", 6)


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
def test_rank_includes_directions_absent_from_sketch():
    matrices = np.zeros((9, 10, 10))
    matrices[range(9), 0, range(1, 10)] = 1
    assert mbgpu.ajd(matrices + matrices.mT, max_iter=2).rank == 10


def test_loss_without_minimum_warns_of_nonconvergence():
    matrices = np.zeros((2, 3, 3))
    matrices[[0, 1], 0, [1, 2]] = 1
    with pytest.warns(mbgpu.ConvergenceWarning):
        assert np.isfinite(mbgpu.ajd(matrices + matrices.mT).basis).all()


def test_ajd_converges_for_covariances_without_common_basis():
    assert mbgpu.ajd(similar_matrices(5, 50, 0.5, 1)).convergence.converged


def test_ajd_matches_pyriemann_pham_algorithm(rng):
    module = pytest.importorskip("pyriemann.geometry.ajd")
    matrices = generate_sample_covariances(rng, np.ones(6), 8, 200)[0]
    weights = rng.uniform(1, 3, 8)
    unmixing = module.ajd_pham(matrices.copy(), eps=1e-14, n_iter_max=200, sample_weight=weights)[0]
    assert compute_leakage(unmixing.T, mbgpu.ajd(matrices, weights).mixing).max() < 1e-6


@pytest.mark.parametrize("criterion", CRITERIA)
def test_memory_estimate_bounds_peak_usage(rng, monkeypatch, criterion):
    matrices = generate_sample_covariances(rng, np.ones(60), 30, 600)[0].astype("f4")
    estimated_bytes = []
    monkeypatch.setattr(
        "mbgpu.methods.hermitian.check_memory_requirement",
        lambda n_values, prototype, _: estimated_bytes.append(n_values * prototype.itemsize),
    )
    tracemalloc.start()
    mbgpu.ajd(matrices, criterion=criterion)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert estimated_bytes[0] / 2 < peak < estimated_bytes[0]
