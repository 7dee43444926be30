"""Joint approximate diagonalization under orthogonality constraints.

Find the unitary B that makes every D_k = B C_k B^H nearly diagonal, by minimizing one of

    "logdet"    1/2 mean_k sum_i log((1 - alpha) D_k[i, i] + alpha trace(C_k) / N)
    "offdiag"   mean_k sum_(i != j) |D_k[i, j]|**2

with steps B <- expm(t U) B for a skew-Hermitian U. The basis is B^H.

de Vlaming and Slob (2021), Joint approximate diagonalization under orthogonality constraints,
arXiv:2110.03235.
"""

import itertools
import math
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mbgpu._backends import entry_point, get_backend, get_namespace, is_traced, to_numpy
from mbgpu._backends.arrays import take, to_device
from mbgpu._backends.loop import run_solver
from mbgpu._backends.registry import map_leaves
from mbgpu._solvers.joint_diagonalization import jadoc_descent, jadoc_published
from mbgpu._solvers.joint_diagonalization.jadoc_problem import (
    MIN_WELL_CONDITIONED_ALPHA,
    NormalizedProblem,
    ReducedProblem,
    build_result,
    expand_basis,
    normalize_problem,
    reduce_problem,
)
from mbgpu._types import Array, Callback, Convergence, Progress, StaticString, warn_if_not_converged
from mbgpu._validation.arguments import check_choice, check_count, check_number, check_tolerance
from mbgpu._validation.labeled_arguments import align_rows_by_name, align_square_matrices_by_name
from mbgpu.methods.hermitian import (
    build_diagnostics,
    check_solver_memory,
    create_float64_prototype,
    format_matrix_name,
    normalize_matrices,
    validate_initial_basis,
    validate_matrices,
    validate_weights,
)

DEFAULT_TOL = 1e-3
# Below this size, a step's time is call overhead, which float32 arithmetic does not reduce.
MIN_FLOAT32_SIZE = 64
# Below this alpha, the weights of a row's pairs vary too much for the approximate model.
MIN_APPROXIMATION_ALPHA = 0.5

_run_solver = partial(run_solver, stage="jadoc", criterion="gradient")


class JadocResult(NamedTuple):
    """basis^H @ matrices[k] @ basis is nearly diag(diagonals[k]).

    Attributes
    ----------
    basis : (..., n, n)
        Unitary. Its columns are ordered by descending weighted sum of `diagonals**2`.
    diagonals : (..., k, n)
        The diagonals of the rotated matrices.
    convergence : Convergence
        `converged` means that every column satisfies `tol`, not that the loss is zero.
    criterion : "logdet" or "offdiag"
        It stays "auto" if a batch's problems selected different criteria, and under JAX tracing.
    residual : float, or (...) for a batch and under tracing
        The root mean square of the off-diagonal entries of all rotated matrices.
    """

    basis: Array
    diagonals: Array
    convergence: Convergence
    criterion: str
    residual: Any


class JadocOptions(NamedTuple):
    alpha: float
    criterion: str  # "auto", "logdet" or "offdiag"; or "published" for that method.
    rank: int | None
    tol: float
    max_iter: int
    callback: Callback | None


class _Solution(NamedTuple):
    basis: Array
    converged: Array
    n_iter: Array
    history: tuple[float, ...]


class _SolverOutput(NamedTuple):
    rotation: Array  # B, in the coordinates of the reduced problem.
    converged: Array
    n_iter: Array
    history: tuple[float, ...]


class _Phase(NamedTuple):
    exact: bool  # Whether the pairwise model is exact or approximate.
    use_float32: bool


def validate_options(
    *, alpha: Any, criterion: Any, method: Any, rank: Any, tol: Any, max_iter: Any, callback: Any
) -> JadocOptions:
    """Return the validated options of `jadoc`, with the defaults of `method` filled in."""
    check_choice("criterion", criterion, ("auto", "logdet", "offdiag"))
    check_choice("method", method, ("lbfgs", "published"))
    use_published = method == "published"
    if use_published and criterion == "offdiag":
        raise ValueError(
            "method='published' supports only criterion='logdet', got criterion='offdiag'. "
            "Use method='lbfgs'."
        )
    default_max_iter = 100 if use_published else 1000
    return JadocOptions(
        alpha=check_number("alpha", alpha, lambda x: 0 <= x < 1, "at least 0 and below 1"),
        criterion=method if use_published else criterion,
        rank=None if rank is None else check_count("rank", rank),
        tol=check_tolerance(tol, 1e-4 if use_published else DEFAULT_TOL),
        max_iter=default_max_iter if max_iter is None else check_count("max_iter", max_iter, 0),
        callback=callback,
    )


@entry_point
def jadoc(
    matrices: Any,
    alpha: float = 0.9,
    weights: Any = None,
    criterion: Literal["auto", "logdet", "offdiag"] = "auto",
    method: Literal["lbfgs", "published"] = "lbfgs",
    rank: int | None = None,
    init: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
) -> JadocResult:
    """Find one unitary basis that makes several Hermitian matrices as diagonal as possible.

    Parameters
    ----------
    matrices : (..., k, n, n) array, or a list of k matrices
        Leading axes hold separate problems. Labelled matrices are matched by name, and `basis`
        follows the first one's columns.
    alpha : float in [0, 1)
        Shrinks each matrix towards its mean eigenvalue in the "logdet" loss. With 0, and degrees
        of freedom as weights, this is Flury's common principal components.
    weights : (k,), optional
        The weights of the matrices in the loss; equal by default.
    criterion : "auto", "logdet" or "offdiag"
        "logdet" is de Vlaming and Slob's loss, for semidefinite matrices, and ignores each one's
        scale. "offdiag" is the off-diagonal sum of squares. "auto" selects it for clearly
        indefinite input: an eigenvalue below minus half the mean one, or less for a small `alpha`.
    method : "lbfgs" or "published"
        "published" reproduces the authors' iterates, with their truncation to rank ceil(n / k)
        and absolute eigenvalues, and leaves the columns in their order. "lbfgs" is faster and
        reaches a lower residual.
    rank : int, optional
        Truncate each matrix to this many eigenpairs. A step then costs n**2 * k * rank.
    init : (n, n) or (..., n, n), optional
        The initial basis.
    tol : float, optional
        Stop when each column's squared step angle is below `tol` (1e-3) of its squared standard
        error, however small its variance is. The bound is tighter for small problems, and up to 100
        times looser for poorly determined columns of large matrices. For "published", stop when the
        gradient's root mean square is below `tol` (1e-4).
    max_iter : int, optional
        1000 by default, and 100 for "published".
    callback : callable, optional
        Called with a `Progress` with the loss after each step.

    Returns
    -------
    JadocResult

    See Also
    --------
    ajd : For covariances of sources that are not mixed orthogonally, unless they are whitened.

    Notes
    -----
    The basis minimizes one of these, where ``D_k = basis^H @ matrices[k] @ basis``::

        "logdet"    1/2 mean_k sum_i log((1 - alpha) D_k[i, i] + alpha trace(D_k) / n)
        "offdiag"   mean_k sum_(i != j) |D_k[i, j]|**2

    Under `jax.jit` and `jax.vmap`, invalid input gives NaN instead of an error, and the default
    rank of "published" counts the matrices that are zero or have zero weight. There are no
    gradients.

    References
    ----------
    de Vlaming and Slob (2021), Joint approximate diagonalization under orthogonality constraints,
    arXiv:2110.03235.

    Examples
    --------
    >>> jadoc([[[2.0, 1.0], [1.0, 2.0]], [[5.0, -1.0], [-1.0, 5.0]]]).diagonals.round(12)
    array([[1., 3.],
           [6., 4.]])
    """
    options = validate_options(
        alpha=alpha,
        criterion=criterion,
        method=method,
        rank=rank,
        tol=tol,
        max_iter=max_iter,
        callback=callback,
    )
    matrices, names = align_square_matrices_by_name(matrices)
    matrices = validate_matrices(matrices, weights=weights, init=init)
    n_matrices, size, _ = matrices.shape[-3:]
    if options.rank is not None and options.rank > size:
        raise ValueError(f"rank must be at most the matrices' size, {size}, got {rank}.")
    if init is not None:
        init = validate_initial_basis(align_rows_by_name("init", init, names), matrices)
    weights = validate_weights(weights, n_matrices)
    result = diagonalize_matrices(matrices, weights, np.ones(n_matrices), init, options)
    warn_if_not_converged(result.convergence, "jadoc")
    return result


def diagonalize_matrices(
    matrices: Array,
    weights: Array,
    scales: Array,
    initial_basis: Array | None,
    options: JadocOptions,
    target_ratios: Array = None,
) -> JadocResult:
    """Return `jadoc` of `matrices[k] * scales[k]`, with the diagonals and residual of `matrices`.

    If `matrices` are projections of larger matrices, `target_ratios` are the mean eigenvalues of
    the larger matrices divided by those of the projections.
    """
    *batch_shape, n_matrices, _, _ = matrices.shape
    prototype = create_float64_prototype(matrices)
    check_solver_memory(matrices, 3 * n_matrices + 35, prototype)

    stack = normalize_matrices(matrices)
    weights = weights if is_traced(weights) else to_device(weights, prototype)
    if target_ratios is None:
        target_ratios = np.ones(n_matrices)
    factors = to_device(np.stack([scales, target_ratios]), prototype)
    problem = normalize_problem(
        stack, weights, factors, alpha=options.alpha, criterion=options.criterion
    )
    matrix_indices = np.moveaxis(np.indices((*batch_shape, n_matrices)), 0, -1)
    solution = _solve_problem(problem, initial_basis, matrix_indices, options)

    use_published = options.criterion == "published"
    basis, diagonals, residual = build_result(
        solution.basis, problem, stack.scale_factors, sort_columns=not use_published
    )
    convergence = Convergence(
        solution.converged, solution.n_iter, StaticString("gradient"), solution.history
    )
    criterion = "logdet" if use_published else options.criterion
    convergence, criterion, residual = build_diagnostics(
        convergence, criterion, problem.is_logdet, residual
    )
    return JadocResult(basis, diagonals, convergence, criterion, residual)


def _solve_problem(
    problem: NormalizedProblem,
    initial_basis: Array | None,
    matrix_indices: Array,
    options: JadocOptions,
) -> _Solution:
    """Reduce `problem`, run the selected solver and return the basis in the input coordinates.

    Unless `problem` is traced, inactive matrices and the null space are removed, not just masked.
    `matrix_indices` holds each matrix's index in the input, for error messages.
    """
    n_matrices, size, _ = problem.matrices.shape[-3:]
    active_indices = None
    use_logdet = options.criterion != "offdiag"
    range_size = size if options.criterion in ("auto", "logdet") else None
    is_concrete = not is_traced(problem.is_logdet)
    if is_concrete:
        is_active = to_numpy(problem.weights) > 0
        in_range = to_numpy(problem.in_range)
        is_logdet = to_numpy(problem.is_logdet)
        is_indefinite = to_numpy(problem.is_indefinite)
        if options.criterion == "logdet" and is_indefinite.any():
            raise ValueError(
                f"{format_matrix_name(matrix_indices[is_indefinite][0])} has a negative "
                f"eigenvalue, even when shrunk by alpha={options.alpha:g}, so criterion='logdet' "
                "is undefined. Use criterion='offdiag'."
            )
        signatures = np.concat([is_active, in_range, is_logdet[..., None]], axis=-1)
        signatures = signatures.reshape(-1, n_matrices + size + 1)
        if (signatures != signatures[0]).any():
            return _solve_by_group(problem, initial_basis, matrix_indices, options, signatures)
        host_indices = np.flatnonzero(is_active.reshape(-1, n_matrices)[0])
        joint_rank = int(in_range.reshape(-1, size)[0].sum())
        range_size = joint_rank if joint_rank < size else None
        use_logdet = bool(is_logdet.all())
        if 0 < host_indices.size < n_matrices:
            n_matrices = host_indices.size
            matrix_indices = matrix_indices[..., host_indices, :]
            backend = get_backend(problem.matrices)
            active_indices = backend.from_host(host_indices.astype("i4"), problem.matrices)

    use_published = options.criterion == "published"
    rank = options.rank
    if use_published and rank is None:
        rank = math.ceil(size / n_matrices)
    effective_alpha = options.alpha if use_logdet else 1
    use_float32 = (
        not use_published
        and (range_size or size) >= MIN_FLOAT32_SIZE
        and effective_alpha >= MIN_WELL_CONDITIONED_ALPHA
    )
    reduced = reduce_problem(
        problem,
        initial_basis,
        active_indices,
        alpha=options.alpha,
        rank=rank,
        range_size=range_size,
        use_published=use_published,
        use_float32=use_float32,
    )
    if is_concrete and (is_singular := to_numpy(reduced.is_singular)).any():
        raise ValueError(
            f"{format_matrix_name(matrix_indices[is_singular][0])} is singular within the "
            f"matrices' joint range{f' after truncation to rank={rank}' if rank else ''}, so the "
            f"loss has no minimum at alpha={options.alpha:g}. Use alpha > 0, such as the default "
            "0.9."
        )

    if use_published:
        solution = _run_published(reduced, options)
    else:
        solution = _run_lbfgs_phases(reduced, options, effective_alpha, use_float32=use_float32)
    basis = expand_basis(
        reduced.initial_rotation, solution.rotation, solution.n_iter, problem, range_size=range_size
    )
    return _Solution(basis, solution.converged, solution.n_iter, solution.history)


def _solve_by_group(
    problem: NormalizedProblem,
    initial_basis: Array | None,
    matrix_indices: Array,
    options: JadocOptions,
    signatures: Array,
) -> _Solution:
    """Solve a batch in groups of equal `signatures`, whose reduced problems have equal shapes."""
    xp = get_namespace(problem.matrices)
    batch_shape = tuple(problem.is_logdet.shape)
    group_labels = np.unique(signatures, axis=0, return_inverse=True)[1].ravel()

    def select_problems(indices: Array, x: Array) -> Array:
        if x is None:
            return x
        flattened = get_namespace(x).reshape(x, (-1, *x.shape[len(batch_shape) :]))
        return take(flattened, indices, axis=0)

    solutions = []
    for label in range(group_labels.max() + 1):
        select_group = partial(select_problems, np.flatnonzero(group_labels == label))
        solutions.append(
            _solve_problem(
                map_leaves(select_group, problem),
                select_group(initial_basis),
                select_group(matrix_indices),
                options,
            )
        )
    order = np.argsort(np.argsort(group_labels, kind="stable"))

    def merge_groups(arrays: list[Array]) -> Array:
        merged = take(xp.concat(arrays), order, axis=0)
        return xp.reshape(merged, (*batch_shape, *merged.shape[1:]))

    return _Solution(
        basis=merge_groups([solution.basis for solution in solutions]),
        converged=merge_groups([solution.converged for solution in solutions]),
        n_iter=merge_groups([solution.n_iter for solution in solutions]),
        history=(),
    )


def _run_published(reduced: ReducedProblem, options: JadocOptions) -> _SolverOutput:
    problem, state = jadoc_published.init(reduced, options.tol)
    state, convergence = _run_solver(
        jadoc_published.step, problem, state, max_iter=options.max_iter, callback=options.callback
    )
    return _SolverOutput(state.rotation, state.done, state.n_iter, convergence.history)


def _run_lbfgs_phases(
    reduced: ReducedProblem, options: JadocOptions, effective_alpha: float, *, use_float32: bool
) -> _SolverOutput:
    """Run the default solver's phases until no problem needs refinement.

    With `use_float32`, float32 phases with the approximate and then the exact model come first. The
    float64 phase resolves what their rounding errors mask.
    """
    rotation = reduced.initial_rotation
    phases = []
    if use_float32 and effective_alpha >= MIN_APPROXIMATION_ALPHA:
        phases.append(_Phase(exact=False, use_float32=True))
    if use_float32 and get_backend(rotation).has_float64(rotation):
        phases.append(_Phase(exact=True, use_float32=True))
    phases.append(_Phase(exact=True, use_float32=False))
    step_numbers = itertools.count(1)
    callback = options.callback

    def report_progress(progress: Progress) -> object:
        progress = progress._replace(step=next(step_numbers), max_steps=options.max_iter)
        return callback and callback(progress)

    state: Any = None
    history: tuple[float, ...] = ()
    for phase in phases:
        stack = reduced.float32_stack if phase.use_float32 else reduced.stack
        problem = jadoc_descent.Problem(
            stack, reduced.criterion, reduced.rounding_scales, options.tol, options.max_iter
        )
        problem, state = jadoc_descent.init(
            rotation, problem, state, exact=phase.exact, use_float32=phase.use_float32
        )
        state, convergence = _run_solver(
            jadoc_descent.step_with_exact_model
            if phase.exact
            else jadoc_descent.step_with_approximate_model,
            problem,
            state,
            max_iter=options.max_iter + 1,  # The solver enforces `max_iter` over all phases.
            callback=callback and report_progress,
        )
        history = (*history[:-1], *convergence.history)
        if not (is_traced(state.needs_refinement) or to_numpy(state.needs_refinement).any()):
            break
    return _SolverOutput(state.rotation, state.converged, state.n_iter, history)
