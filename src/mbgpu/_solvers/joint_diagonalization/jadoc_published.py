"""The iteration of de Vlaming and Slob's jadoc.py, reproduced step by step."""

import math
from typing import NamedTuple

from mbgpu._backends import get_namespace, jit_compile
from mbgpu._backends.arrays import (
    cast,
    clip_below,
    compute_row_dots,
    generate_gaussian_matrix,
    get_eps,
)
from mbgpu._backends.registry import map_leaves
from mbgpu._linalg.expm import create_geodesic
from mbgpu._linalg.spectral import estimate_spectral_norm
from mbgpu._solvers.joint_diagonalization.jadoc_loss import (
    Criterion,
    LowRankStack,
    compute_gradient,
    compute_hessian,
)
from mbgpu._solvers.joint_diagonalization.jadoc_problem import ReducedProblem
from mbgpu._solvers.joint_diagonalization.stacks import reshape_last_axes
from mbgpu._solvers.optimize import compute_inner_products, search_golden_section
from mbgpu._types import Array

_MIN_ITERATIONS = 10
_MIN_CURVATURE = 0.01
_N_LINE_SEARCH_ITERATIONS = 15


class Problem(NamedTuple):
    stack: LowRankStack
    criterion: Criterion
    tol: float
    random_vector: Array  # (n,): the start vector for estimating a generator's 2-norm.


class State(NamedTuple):
    rotation: Array  # (..., n, n): B
    products: Array  # (..., n, k, s): A
    diagonals: Array  # (..., n, k)
    generator: Array  # (..., n, n): U = -G / H
    n_iter: Array
    loss: Array
    done: Array


def _evaluate_state(problem: Problem, rotation: Array, n_iter: Array) -> State:
    size = rotation.shape[-1]
    products = problem.stack.multiply(rotation)
    terms = problem.criterion.evaluate_loss(problem.stack.compute_diagonals(products, rotation))
    gradient = compute_gradient(problem.stack, products, rotation, terms.derivatives)
    hessian = compute_hessian(problem.criterion, terms, damping_factor=terms.derivatives[..., :0])
    generator = gradient / -clip_below(hessian, _MIN_CURVATURE)
    threshold = problem.tol**2 * (size * (size - 1) or 1)
    done = (n_iter >= _MIN_ITERATIONS) & (compute_inner_products(gradient, gradient) < threshold)
    return State(rotation, products, terms.diagonals, generator, n_iter, terms.loss, done)


@jit_compile
def init(reduced: ReducedProblem, tol: float) -> tuple[Problem, State]:
    """Return the problem and its initial state. `reduced.stack` must be a `LowRankStack`."""
    rotation = reduced.initial_rotation
    xp = get_namespace(rotation)
    stack = LowRankStack._make(reduced.stack)
    criterion = map_leaves(lambda x: cast(x, stack.eigenvalues.dtype), reduced.criterion)
    random_vector = generate_gaussian_matrix(rotation.shape[-1:], rotation)
    problem = Problem(stack, criterion, tol, random_vector)
    n_iter = xp.zeros_like(criterion.n_active, dtype=xp.int32)
    return problem, _evaluate_state(problem, rotation, n_iter)


def _search_chord(problem: Problem, state: State, full_step: Array) -> Array:
    """Return the x that minimizes the loss along (1 - x) A + x full_step @ A.

    Each diagonal entry is quadratic in x along this chord.
    """
    xp = get_namespace(full_step)
    criterion = problem.criterion
    endpoint = full_step @ reshape_last_axes(state.products, 2, -1)
    endpoint = xp.reshape(endpoint, state.products.shape)
    weighted_endpoint = endpoint * problem.stack.eigenvalues
    linear_term = 2 * (compute_row_dots(weighted_endpoint, state.products) - state.diagonals)
    quadratic_term = compute_row_dots(weighted_endpoint, endpoint) - state.diagonals - linear_term

    def compute_losses(points: Array) -> Array:
        # phi has no linear term here: a point on the chord is no rotation, and changes the traces.
        x = points[..., None, None]
        diagonals = state.diagonals + x * (linear_term + x * quadratic_term)
        return criterion.sum_loss(xp.log(criterion.shrink_diagonals(diagonals)))

    return search_golden_section(compute_losses, state.loss, _N_LINE_SEARCH_ITERATIONS)[0]


def step(problem: Problem, state: State) -> State:
    xp = get_namespace(state.rotation)
    eps = get_eps(state.rotation)
    norm_bound = 1.2 * estimate_spectral_norm(state.generator, problem.random_vector)
    geodesic = create_geodesic(state.generator, norm_bound)
    step_size = xp.log1p(_search_chord(problem, state, geodesic(1.0, eps**0.5)) * (math.e - 1))
    rotation = geodesic(step_size, eps**0.62) @ state.rotation
    return _evaluate_state(problem, rotation, state.n_iter + 1)
