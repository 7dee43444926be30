"""JADOC's batches, JAX transformations, and counts of device operations and reads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from mbgpu.simulate import similar_matrices
from tests.calls import CALLS
from tests.jacobi import compute_angles_in_degrees
from tests.planted import gaussian, orthonormal
from tests.transforms import check_tracing


def generate_heterogeneous_problems(rng, size=7, complex_valued=False):
    """Return six problems: definite, indefinite, low-rank, with a zero matrix, tiny and zero."""
    problems = np.stack(
        [similar_matrices(3, size, 0.97, seed, complex_valued=complex_valued) for seed in range(6)]
    )
    problems += 0.1 * np.eye(size)
    problems[1] -= 2 * np.eye(size)
    range_basis = orthonormal(rng, size, size - 2, complex_valued)
    problems[2] = range_basis @ problems[2, :, 2:, 2:] @ range_basis.conj().T
    problems[3, 1] = 0
    problems[4] *= 1e-20
    problems[5] = 0
    return problems


def assert_equals_separate_calls(result, problems, atol, n_columns=None, **options):
    """Return each call's `n_iter`. Only `n_columns` are compared: null columns are arbitrary."""
    n_iter = np.zeros(problems.shape[:-3], int)
    for index in np.ndindex(n_iter.shape):
        expected = mbgpu.jadoc(problems[index], **options)
        scale = np.abs(problems[index]).max()
        assert_allclose(result.diagonals[index], expected.diagonals, rtol=0, atol=atol * scale)
        assert_allclose(
            result.basis[index][:, :n_columns], expected.basis[:, :n_columns], atol=atol
        )
        assert_allclose(result.residual[index], expected.residual, rtol=0, atol=atol * scale)
        assert result.convergence.converged[index] == expected.convergence.converged
        n_iter[index] = expected.convergence.n_iter
    return n_iter


@pytest.mark.parametrize("method", ["lbfgs", "published"])
def test_batch_matches_separate_calls(backend, method):
    problems = np.stack([similar_matrices(3, 6, 0.97, seed) for seed in range(4)])
    problems = problems.reshape(2, 2, 3, 6, 6)
    result = backend.run(mbgpu.jadoc, problems, method=method, weights=[1, 2, 3])
    n_iter = assert_equals_separate_calls(result, problems, 1e-7, method=method, weights=[1, 2, 3])
    assert_array_equal(result.convergence.n_iter, n_iter)
    assert result.criterion == "logdet"


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"criterion": "offdiag"}, {"alpha": 0}, {"rank": 4}, {"max_iter": 9}],
    ids=str,
)
@pytest.mark.parametrize("size", [7, 66])
def test_heterogeneous_batch_matches_separate_calls(rng, size, options):
    problems = generate_heterogeneous_problems(rng, size, complex_valued=size == 7)[
        [0, 1, 2, 3, 4, 5, 2]
    ]
    options = {"tol": 1e-3 if size == 7 else 1} | options
    result = mbgpu.jadoc(problems, **options)
    n_iter = assert_equals_separate_calls(result, problems, 1e-9, size - 2, **options)
    assert_array_equal(result.convergence.n_iter, n_iter)
    assert result.criterion == options.get("criterion", "auto")


def test_batch_accepts_one_init_per_problem(rng):
    problems = generate_heterogeneous_problems(rng)[:3]
    cold_result = mbgpu.jadoc(list(problems))
    warm_result = mbgpu.jadoc(problems, init=cold_result.basis)
    assert_array_equal(warm_result.convergence.n_iter, 0)
    assert_allclose(warm_result.basis, cold_result.basis, atol=1e-12)


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        ((0, 1, np.nan), {}, r"matrices\[1, 2\] has nan at row 0, column 1"),
        ((0, 1, 1), {}, r"matrices\[1, 2\] is not symmetric: entry \(0, 1\)"),
        ((0, 0, -9), {"criterion": "logdet"}, r"matrices\[1, 2\] has a negative eigenvalue"),
        ((0, 0, 0), {"alpha": 0}, r"matrices\[1, 2\] is singular"),
        ((0, 0, 1), {"init": np.ones((3, 2, 2))}, r"shape \(2, 2\) or \(2, 2, 2\)"),
    ],
)
def test_errors_name_the_batch_index(entry, options, message):
    problems = np.tile(np.eye(2), (2, 3, 1, 1))
    problems[1, 0] = 0
    problems[1, 2, *entry[:2]] = entry[2]
    with pytest.raises(ValueError, match=message):
        mbgpu.jadoc(problems, **options)


@pytest.mark.slow
def test_published_method_supports_tracing():
    def compute_basis(matrices):
        return mbgpu.jadoc(matrices, method="published").basis

    check_tracing(compute_basis, similar_matrices(3, 6, 0.9))


@pytest.mark.slow
def test_traced_batch_matches_eager_calls_and_gives_nan_for_invalid_input(rng):
    jax = pytest.importorskip("jax")
    problems = generate_heterogeneous_problems(rng)
    with_invalid_problem = np.concatenate([problems, problems[:1] + np.eye(7, k=1)])
    with jax.enable_x64(True):
        solve = jax.vmap(lambda x, weights: mbgpu.jadoc(x, 0, weights, tol=0), (0, None))
        result = jax.tree.map(
            np.asarray, jax.jit(solve)(with_invalid_problem, np.array([1.0, 2, 3]))
        )
    assert (result.criterion, result.convergence.criterion) == ("auto", "gradient")
    assert_equals_separate_calls(result, problems, 1e-7, 5, alpha=0, weights=[1, 2, 3], tol=0)
    assert np.isnan(result.basis[-1]).all()
    assert not result.convergence.converged[-1]


@pytest.mark.slow
def test_traced_float32_call_recovers_low_variance_sources(rng):
    jax = pytest.importorskip("jax")
    mixing = orthonormal(rng, 64, 63)
    variances = np.geomspace(1, 1e-3, 63) * rng.uniform(0.5, 2, (6, 1, 63))
    samples = gaussian(rng, 6, 5000, 63) * np.sqrt(variances) @ mixing.T
    result = jax.jit(mbgpu.jadoc)(samples.mT @ samples)
    assert (result.basis.dtype, result.convergence.converged) == (np.float32, True)
    assert compute_angles_in_degrees(np.asarray(result.basis), mixing).max() < 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limits"), [("jadoc", (1030, 37)), ("common_factors", (2500, 63))]
)
def test_device_operations_and_reads_outside_loops_are_bounded(simulated, name, limits):
    large_call = mbgpu.jadoc, [similar_matrices(10, 256, 0.9)]
    function, arrays = large_call if name == "jadoc" else CALLS[name](0)
    arrays = [mbgpu.asarray(x, "torch") for x in arrays]
    with simulated:
        function(*arrays)
    assert simulated.operations - simulated.in_loops["operations"] <= limits[0]
    assert len(simulated.reads) - simulated.in_loops["reads"] <= limits[1]
