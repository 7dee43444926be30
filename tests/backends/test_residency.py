"""Data stays on its device, with few host synchronizations. None of this needs a GPU."""

import numpy as np
import pytest

import mbgpu
from mbgpu._backends import entry_point
from mbgpu._solvers.optimize import search_golden_section
from mbgpu.simulate import similar_matrices
from tests.calls import CALLS
from tests.transforms import compilations

jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")


def to_backend(backend, arrays):
    return [mbgpu.asarray(x, backend) for x in arrays]


@pytest.mark.parametrize("name", CALLS)
def test_host_reads_are_small_relative_to_input(name, simulated):
    function, arrays = CALLS[name](0)
    tensors = to_backend("torch", arrays)
    with simulated:
        function(*tensors)
    assert max(simulated.reads) < max(x.nbytes for x in arrays) / 6


@pytest.mark.parametrize("name", CALLS)
def test_no_array_is_created_on_the_default_device(name):
    function, arrays = CALLS[name](0)
    tensors = to_backend("torch", arrays)
    expected = function(*tensors)
    with torch.device("meta"):
        torch.testing.assert_close(function(*tensors)[0], expected[0])


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize("method", ["lbfgs", "published"])
@pytest.mark.parametrize("size", [20, 70])
def test_jadoc_step_makes_at_most_two_host_reads(method, size, simulated):
    matrices = torch.asarray(similar_matrices(5, size, 0.5))
    read_counts = []
    with simulated:
        mbgpu.jadoc(
            matrices, method=method, callback=lambda _: read_counts.append(len(simulated.reads))
        )
    assert len(read_counts) > 8
    assert np.mean(np.diff(read_counts)) <= 2


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
def test_golden_section_and_rotation_steps_make_no_host_read(simulated):
    function, arrays = CALLS["rotate_to_target"](0)
    tensors = to_backend("torch", arrays)
    step_counts = []
    read_counts = []
    with simulated:
        search_golden_section(lambda x: (x - 0.3) ** 2, torch.zeros(1), 15)
        assert not simulated.reads
        for max_iter in (1, 100):
            step_counts.append(function(*tensors, max_iter=max_iter).convergence.n_iter)
            read_counts.append(len(simulated.reads))
    assert step_counts[1] > step_counts[0]
    assert read_counts[1] == 2 * read_counts[0]


@pytest.mark.parametrize("name", CALLS)
def test_jax_compiles_few_programs_and_only_on_first_call(name):
    jax.clear_caches()
    function, arrays = CALLS[name](0)
    arrays = to_backend("jax", arrays)
    with compilations() as first_programs:
        function(*arrays)
    with compilations() as second_programs:
        function(*to_backend("jax", CALLS[name](1)[1]))
    assert 0 < len(first_programs) <= 12, first_programs
    assert not second_programs


def test_jax_works_in_float64_at_full_precision_and_changes_no_setting():
    x = mbgpu.asarray(np.array([[1 + 1e-12]]), "jax")
    lower_for_cuda = entry_point(
        lambda x: jax.jit(lambda x: x @ x).trace(x).lower(lowering_platforms=("cuda",))
    )
    text = lower_for_cuda(x).as_text()
    assert "HIGHEST" in text
    assert "f64" in text
    assert mbgpu.to_numpy(mbgpu.jadoc([x]).diagonals) == 1 + 1e-12
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_default_matmul_precision is None


def test_torch_autocast_and_reduced_precision_are_suspended_for_the_call():
    matmul = torch.backends.mkldnn.matmul
    get_settings = entry_point(lambda x: ((x @ x).dtype, matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu"):
            assert get_settings(torch.ones(2, 2)) == (torch.float32, "ieee")
        assert matmul.fp32_precision == "bf16"
    finally:
        matmul.fp32_precision = "none"


@pytest.mark.parametrize("is_explicit", [False, True])
def test_torch_inherited_precision_stays_inherited(is_explicit):
    matmul = torch.backends.mkldnn.matmul
    try:
        with torch.backends.flags(fp32_precision="tf32"):
            matmul.fp32_precision = "tf32" if is_explicit else "none"
            assert entry_point(lambda x: matmul.fp32_precision)(torch.ones(1)) == "ieee"
            assert matmul.fp32_precision == "tf32"
        assert matmul.fp32_precision == ("tf32" if is_explicit else "none")
    finally:
        matmul.fp32_precision = "none"


def test_torch_gets_a_copy_of_a_read_only_host_array():
    values = np.broadcast_to(np.arange(3.0), (2, 3))
    tensor = mbgpu._backends.get_backend(torch.ones(1)).from_host(values, torch.ones(1))
    tensor += 1
    assert tensor.tolist() == [[1, 2, 3]] * 2
    assert values.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("name", CALLS)
def test_function_runs_on_device_without_float64(name):
    xp = pytest.importorskip("array_api_strict")
    function, arrays = CALLS[name](0)
    device = xp.Device("no_float64")
    result = function(*(xp.asarray(x.astype(np.float32), device=device) for x in arrays))[0]
    assert (result.dtype, result.device) == (xp.float32, device)
    expected = function(*arrays)[0]
    np.testing.assert_allclose(mbgpu.to_numpy(result), expected, atol=0.01 * np.abs(expected).max())


def test_integers_become_float32_on_device_without_float64():
    xp = pytest.importorskip("array_api_strict")
    counts = xp.eye(3, dtype=xp.int32, device=xp.Device("no_float64"))
    assert mbgpu.gsvd(counts, [[1, 2, 3]]).v.dtype == xp.float32
