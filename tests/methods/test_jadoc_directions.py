"""A converged JADOC result is as accurate in low-variance directions as in high-variance ones."""

import tracemalloc

import numpy as np
import pytest

import mbgpu
from tests.diagonalization import (
    DECAYING_VARIANCES,
    SPIKED_VARIANCES,
    compute_covariances,
    generate_recordings,
)
from tests.jacobi import compute_angles_in_degrees, compute_jacobi_basis
from tests.planted import commuting, gaussian, in_precision, orthonormal

pytestmark = pytest.mark.slow


def compute_remaining_angle(matrices, result, alpha=0.9, weights=None, sweeps=40):
    """Return the largest angle, in degrees, by which Jacobi sweeps rotate a basis column."""
    assert result.convergence.converged
    alpha = alpha if result.criterion == "logdet" else None
    return compute_angles_in_degrees(
        result.basis, compute_jacobi_basis(matrices, result.basis, alpha, weights, sweeps)
    ).max()


@pytest.fixture(
    scope="module", params=[SPIKED_VARIANCES, DECAYING_VARIANCES], ids=["spiked", "decaying"]
)
def recordings_case(request):
    samples, mixing = generate_recordings(np.random.default_rng(3), request.param)
    return samples, compute_covariances(samples), mixing


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
def test_jadoc_recovers_all_sources(backend, dtype, recordings_case, criterion):
    _, matrices, mixing = recordings_case
    result = backend.run(mbgpu.jadoc, matrices.astype(dtype), criterion=criterion)
    assert result.basis.dtype == dtype
    assert compute_angles_in_degrees(result.basis, mixing).max() < 8


@pytest.mark.parametrize("options", [{}, {"criterion": "offdiag"}, {"alpha": 0}], ids=str)
def test_jadoc_recovers_all_sources_on_device_without_float64(recordings_case, options):
    _, matrices, mixing = recordings_case
    array_api_strict = pytest.importorskip("array_api_strict")
    device = array_api_strict.Device("no_float64")
    result = mbgpu.jadoc(array_api_strict.asarray(matrices.astype("f4"), device=device), **options)
    assert compute_angles_in_degrees(mbgpu.to_numpy(result.basis), mixing).max() < 8


def test_common_factors_recovers_all_sources(dtype, recordings_case):
    samples, _, mixing = recordings_case
    result = mbgpu.common_factors(list(samples.astype(dtype)), shared="columns")
    assert compute_angles_in_degrees(result.shared, mixing).max() < 8


@pytest.mark.parametrize("options", [{}, {"criterion": "offdiag"}, {"alpha": 0}], ids=str)
def test_jadoc_matches_jacobi_sweeps_on_real_eeg(data, dtype, options):
    (path,) = (data / "eeg_blinks").glob("*.csv*")
    epochs = np.loadtxt(path, delimiter=",", skiprows=1).reshape(11, 128, 19)
    matrices = compute_covariances(epochs - epochs.mean(axis=1, keepdims=True)).astype(dtype)
    result = mbgpu.jadoc(matrices, **options)
    assert compute_remaining_angle(matrices, result, options.get("alpha", 0.9), sweeps=200) < 0.5


@pytest.mark.parametrize("seed", range(1000, 1080))
def test_jadoc_matches_jacobi_sweeps_on_badly_scaled_data(seed):
    rng = np.random.default_rng(seed)

    def choose_randomly(*choices):
        return choices[rng.integers(len(choices))]

    size = choose_randomly(2, 3, 5, 9, 16, 24)
    n_matrices = choose_randomly(1, 2, 2, 4, 9)
    dtype = choose_randomly("f4", "f8")
    variance_ratio = choose_randomly(1e2, 1e5 if dtype == "f4" else 1e9)
    variances = choose_randomly(
        np.geomspace(1, variance_ratio, size),
        np.append(variance_ratio ** np.array([1, 0.9, 0.5]), np.ones(size))[:size],
        variance_ratio ** rng.integers(2, size=size),
    )
    samples, mixing = generate_recordings(
        rng, variances, n_matrices, 2000, complex_valued=choose_randomly(False, False, True)
    )
    if choose_randomly(False, False, True):  # Scale the variables instead of the sources.
        samples = (samples @ mixing / np.sqrt(variances)) @ mixing * np.sqrt(variances)
    matrices = compute_covariances(samples) * (
        10 ** rng.uniform(-1, 1, (n_matrices, 1, 1))
    ) ** choose_randomly(0, 1, 3)
    matrices = in_precision((matrices + matrices.conj().mT) / 2, dtype)
    alpha = choose_randomly(0.9, 0.9, 0.2, 0)
    weights = choose_randomly(None, 10 ** rng.uniform(-1, 1, n_matrices))
    options = choose_randomly({}, {}, {"init": np.eye(size, dtype=dtype)}, {"rank": size})
    result = mbgpu.jadoc(matrices, alpha, weights, choose_randomly("auto", "offdiag"), **options)
    assert compute_remaining_angle(matrices, result, alpha, weights) < 1


@pytest.mark.parametrize("options", [{}, {"criterion": "offdiag"}, {"rank": 70}], ids=str)
def test_float64_phase_refines_directions_below_float32_resolution(rng, options):
    variances = np.append([1e9, 1e6], np.ones(68))
    matrices = compute_covariances(generate_recordings(rng, variances, 6, complex_valued=True)[0])
    assert compute_remaining_angle(matrices, mbgpu.jadoc(matrices, **options), sweeps=4) < 0.3


@pytest.mark.parametrize("degrees", [10, 45])
def test_jadoc_separates_single_mixed_pair_in_large_problem(rng, degrees):
    """At 45 degrees the pair is at a saddle point, where the gradient is zero."""
    noise = 1e-3 * gaussian(rng, 3, 298, 298)
    matrices = np.zeros((3, 300, 300))
    matrices[:, 2:, 2:] = commuting(np.eye(298), rng.uniform(1, 9, (3, 298))) + noise + noise.mT
    initial_basis = mbgpu.jadoc(matrices, criterion="offdiag", init=np.eye(300)).basis
    cosine = np.cos(np.radians(degrees))
    sine = np.sin(np.radians(degrees))
    pair_rotation = np.array([[cosine, -sine], [sine, cosine]])
    matrices[:, :2, :2] = commuting(pair_rotation, 1e-4 * rng.uniform(1, 9, (3, 2)))
    result = mbgpu.jadoc(matrices, criterion="offdiag", init=initial_basis)
    assert compute_angles_in_degrees(result.basis, np.eye(300, 2) @ pair_rotation).max() < 1


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
def test_jadoc_recovers_repeated_eigenspaces_with_dominant_eigenvalue(rng, dtype, criterion):
    basis = orthonormal(rng, 13)
    spectra = np.repeat(rng.uniform(1, 3, (3, 4)) * [1e4, 1, 1, 1], [1, 4, 4, 4], axis=1)
    matrices = commuting(basis, spectra).astype(dtype)
    actual_basis = mbgpu.jadoc(matrices, criterion=criterion, init=np.eye(13, dtype=dtype)).basis
    eigenspace_proportions = np.add.reduceat((basis.T @ actual_basis) ** 2, [0, 1, 5, 9])
    assert eigenspace_proportions.max(axis=0).min() > 1 - 1e-5


@pytest.mark.parametrize("alpha", [0, 0.9])
def test_float32_average_reference_is_solved_in_joint_range(backend, rng, alpha):
    samples = generate_recordings(rng, np.geomspace(1, 1e-4, 12), 5, 1000)[0].astype(np.float32)
    samples -= samples.mean(axis=2, keepdims=True)
    result = backend.run(mbgpu.jadoc, compute_covariances(samples), alpha=alpha)
    np.testing.assert_allclose(result.basis[:, -1], 12**-0.5, atol=1e-3)
    samples = samples.astype(float)
    float64_matrices = compute_covariances(samples - samples.mean(axis=2, keepdims=True))
    assert (
        compute_angles_in_degrees(
            result.basis, mbgpu.jadoc(float64_matrices, alpha=alpha).basis
        ).max()
        < 0.5
    )


@pytest.mark.parametrize("criterion", ["auto", "logdet"])
def test_relationship_matrices_with_missing_genotypes_select_logdet(backend, dtype, rng, criterion):
    frequencies = rng.uniform(0.1, 0.5, (4, 1, 400))
    genotypes = rng.binomial(2, frequencies, (4, 12, 400)).astype(float)
    genotypes = (genotypes - genotypes.mean(axis=1, keepdims=True)) / np.sqrt(frequencies)
    is_observed = (rng.uniform(size=genotypes.shape) > 0.002).astype(float)
    matrices = (
        (genotypes * is_observed) @ (genotypes * is_observed).mT / (is_observed @ is_observed.mT)
    )
    assert np.linalg.eigvalsh(matrices).min() < -1e-4
    result = backend.run(mbgpu.jadoc, matrices.astype(dtype), criterion=criterion)
    assert result.criterion == "logdet"
    assert compute_remaining_angle(matrices, result) < 1


def test_logdet_is_accepted_if_shrunk_matrices_are_definite(rng):
    basis = orthonormal(rng, 12)
    spectra = rng.uniform(1, 3, (3, 12))
    spectra[1, 0] = -4
    matrices = commuting(basis, spectra)
    assert mbgpu.jadoc(matrices).criterion == "offdiag"
    assert mbgpu.jadoc(matrices, criterion="logdet", init=np.eye(12)).residual < 1e-13
    with pytest.raises(ValueError, match=r"matrices\[1\] has a negative eigenvalue"):
        mbgpu.jadoc(matrices, alpha=0.5, criterion="logdet")


@pytest.mark.parametrize("criterion", ["logdet", "offdiag"])
def test_identifiable_sources_converge_among_white_noise_directions(rng, criterion):
    """The tolerance is relaxed for the 132 directions of white noise, and for no others."""
    mixing = orthonormal(rng, 140)
    variances = np.ones((5, 1, 140))
    variances[..., :8] = rng.uniform(0.3, 3, (5, 1, 8))
    matrices = compute_covariances(gaussian(rng, 5, 5000, 140) * np.sqrt(variances) @ mixing.T)
    actual_basis = mbgpu.jadoc(matrices, criterion=criterion).basis
    sources = actual_basis[:, np.argmax(np.abs(mixing[:, :8].T @ actual_basis), axis=1)]
    refined_basis = compute_jacobi_basis(
        matrices, actual_basis, 0.9 if criterion == "logdet" else None, sweeps=1
    )
    assert compute_angles_in_degrees(refined_basis, sources).max() < 0.3


def test_memory_estimate_covers_float64_copy_of_float32_input(rng, monkeypatch):
    variances = np.append(1e5, np.ones(199))
    matrices = compute_covariances(generate_recordings(rng, variances, 40, 2000)[0]).astype("f4")
    estimated_bytes = []
    monkeypatch.setattr(
        "mbgpu.methods.hermitian.check_memory_requirement",
        lambda n_values, prototype, _: estimated_bytes.append(n_values * prototype.itemsize),
    )
    tracemalloc.start()
    mbgpu.jadoc(matrices, alpha=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4 * matrices.nbytes < peak < estimated_bytes[0]
