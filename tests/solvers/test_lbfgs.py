import numpy as np
from numpy.testing import assert_allclose

from mbgpu._backends import entry_point
from mbgpu._solvers.optimize import (
    add_correction_pair,
    clear_memory,
    compute_quasi_newton_direction,
    create_memory,
)
from tests.planted import gaussian


def test_lbfgs_direction_matches_dense_bfgs_updates(backend, rng):
    """A history of three drops the first of four pairs. The third has negative curvature."""
    steps = gaussian(rng, 4, 2, 3, 2)
    gradient = gaussian(rng, 2, 3, 2)
    gradient_changes = (
        steps * rng.uniform(1, 2, steps.shape) * np.reshape([1, 1, -1, 1], (4, 1, 1, 1))
    )

    @entry_point
    def compute_directions(steps, gradient_changes, gradient):
        memory = create_memory(gradient, 3)
        for index in range(4):
            memory = add_correction_pair(memory, steps[index, ...], gradient_changes[index, ...])
        return [
            compute_quasi_newton_direction(pairs, gradient, lambda x: x / 2)
            for pairs in (memory, clear_memory(memory))
        ]

    direction, cleared_direction = backend.run(
        compute_directions, steps, gradient_changes, gradient
    )
    assert_allclose(cleared_direction, -gradient / 2)
    for problem in range(2):
        inverse_hessian = np.eye(6) / 2
        for s, y in zip(
            *(x[1::2, problem].reshape(2, 6) for x in (steps, gradient_changes)), strict=True
        ):
            left = np.eye(6) - np.outer(s, y) / (s @ y)
            inverse_hessian = left @ inverse_hessian @ left.T + np.outer(s, s) / (s @ y)
        assert_allclose(direction[problem].ravel(), -inverse_hessian @ gradient[problem].ravel())
