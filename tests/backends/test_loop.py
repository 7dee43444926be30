"""The loop driver, on Heron's method for square roots."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mbgpu
from mbgpu._backends import entry_point, get_namespace
from mbgpu._backends.loop import run_cond, run_solver, run_while_loop


class RootState(NamedTuple):
    value: object
    loss: object
    done: object


def step(square, state):
    value = (state.value + square / state.value) / 2
    loss = get_namespace(square).abs(value**2 - square)
    return RootState(value, loss, loss < 1e-3)


@entry_point
def compute_root(square, max_iter=50, callback=None):
    initial_state = RootState(square, square, square < 0)
    options = {"max_iter": max_iter, "stage": "root", "criterion": "residual", "callback": callback}
    state, convergence = run_solver(step, square, initial_state, **options)
    return [state.value, convergence]


@pytest.mark.parametrize("has_callback", [False, True])
def test_compiled_and_eager_loops_take_the_same_steps(backend, has_callback):
    progress_reports = []
    value, convergence = backend.run(
        compute_root, np.array(9.0), callback=progress_reports.append if has_callback else None
    )
    assert convergence[:3] == (True, 4, "residual")
    assert_allclose(convergence.history, [9, 16, 2.56, 0.14173, 5.49e-4], rtol=1e-3)
    assert value == pytest.approx(3.0000915541)
    assert [progress.step for progress in progress_reports] == [1, 2, 3, 4] * has_callback
    assert backend.run(compute_root, np.array(9.0), max_iter=2)[1][:3] == (False, 2, "max_iter")


def test_batching_preserves_values_and_iteration_counts(backend):
    squares = np.array([[2.0, 9.0, 1e6]])
    values, convergence = backend.run(compute_root, squares)
    unbatched_results = [compute_root(np.array(square)) for square in squares[0]]
    assert_allclose(values[0], [value for value, _ in unbatched_results], rtol=1e-15)
    assert_array_equal(convergence.n_iter[0], [report.n_iter for _, report in unbatched_results])


def test_non_finite_loss_raises(backend):
    with pytest.raises(
        mbgpu.FactorizationError, match=r"root: the loss is not finite after 4 steps .*float64"
    ):
        backend.run(compute_root, np.array([4.0, 0.0]))


def test_solver_loop_and_control_flow_support_tracing():
    jax = pytest.importorskip("jax")
    values, convergence = jax.jit(jax.vmap(compute_root))(np.array([9.0, 1e4], np.float32))
    assert_allclose(values, [3, 100], rtol=1e-4)
    assert (convergence.criterion, convergence.n_iter.tolist()) == ("residual", [4, 10])

    def halve_repeatedly(x):
        return run_cond(
            x > 0, lambda: run_while_loop(lambda x: x > 1, lambda x: x / 2, x), lambda: x
        )

    assert jax.jit(halve_repeatedly)(6.0) == halve_repeatedly(np.float64(6)) == 0.75
    constant = jax.numpy.asarray(9.0)
    assert jax.jit(lambda: compute_root(constant)[0])() == pytest.approx(3, 1e-4)
