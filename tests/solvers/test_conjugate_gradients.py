import numpy as np
from numpy.testing import assert_allclose

from mbgpu._backends import entry_point
from mbgpu._solvers.conjugate_gradients import solve_truncated_cg


@entry_point
def solve_unpreconditioned(hessians, gradients):
    return solve_truncated_cg(
        lambda x: hessians @ x, lambda x: x, gradients, radius=1.0, max_iter=9
    )


def test_truncated_cg_stops_each_problem_of_batch_independently(backend):
    cases = [  # The diagonal of the Hessian, the gradient and the expected step
        ([2, 8], [1, 2], [-0.5, -0.25]),  # Within the radius
        ([1, 1], [4, -2], [-1, 0.5]),  # Truncated at the radius
        ([-1, -1], [0.1, 0.2], [-0.5, -1]),  # Negative curvature
        ([1, 1], [0, 0], [0, 0]),  # Already stationary
    ]
    diagonals, gradients, expected = np.array(cases).transpose(1, 0, 2)[..., None]
    steps = backend.run(solve_unpreconditioned, diagonals * np.eye(2), gradients)
    assert_allclose(steps, expected, atol=1e-12)
