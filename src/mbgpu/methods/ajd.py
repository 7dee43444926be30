"""Approximate joint diagonalization without an orthogonality constraint.

Find the invertible B that makes every D_k = B C_k B^H nearly diagonal. The basis is B^H.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from mbgpu._backends import entry_point, is_traced, to_numpy
from mbgpu._backends.arrays import to_device
from mbgpu._backends.loop import run_solver
from mbgpu._solvers.joint_diagonalization import ajd_descent
from mbgpu._solvers.joint_diagonalization.ajd_problem import build_result, normalize_problem
from mbgpu._types import Array, Callback, Convergence, warn_if_not_converged
from mbgpu._validation.arguments import check_choice, check_count, check_tolerance
from mbgpu._validation.labeled_arguments import align_square_matrices_by_name
from mbgpu.methods.hermitian import (
    build_diagnostics,
    check_solver_memory,
    create_float64_prototype,
    format_matrix_name,
    normalize_matrices,
    validate_matrices,
    validate_weights,
)


class AjdResult(NamedTuple):
    """`basis^H @ matrices[k] @ basis` is nearly `diag(diagonals[k])`.

    Attributes
    ----------
    basis : (..., n, n)
        The filters: the sources of a signal `x` are `basis^H @ x`. The sources that explain the
        largest proportion of the standardized channels come first.
    mixing : (..., n, n)
        The patterns, `inv(basis^H)`: column i is what source i adds to each channel.
    diagonals : (..., k, n)
        Each source's absolute values have a weighted mean of 1.
    convergence : Convergence
        `converged` means that every source satisfies `tol`. The history holds the loss minus the
        initial loss.
    criterion : "logdet" or "offdiag"
        It stays "auto" if a batch's problems selected different criteria, and under JAX tracing.
    residual : float, or (...) for a batch and under tracing
        The root mean square of the off-diagonal entries, over the matrices of positive weight.
    rank : int, or (...) for a batch and under tracing
        The number of sources: the dimension of the matrices' joint range. Any further columns of
        `basis` span their common null space.
    """

    basis: Array
    mixing: Array
    diagonals: Array
    convergence: Convergence
    criterion: str
    residual: Any
    rank: Any


@entry_point
def ajd(
    matrices: Any,
    weights: Any = None,
    criterion: Literal["auto", "logdet", "offdiag"] = "auto",
    *,
    drop_noise: bool = True,
    tol: float | None = None,
    max_iter: int | None = None,
    callback: Callback | None = None,
) -> AjdResult:
    """Find one basis, not necessarily orthogonal, that makes Hermitian matrices nearly diagonal.

    This inverts a linear mixing, `matrices[k] = mixing @ diag(diagonals[k]) @ mixing^H`. It needs
    no whitening, and the channels' units do not matter. With `D_k = basis^H @ matrices[k] @ basis`
    and weights `w_k` that sum to 1, it minimizes::

        "logdet"    1/2 sum_k w_k log det diag(D_k)               - log |det basis|
        "offdiag"   1/4 sum_k w_k (|D_k|**2 + |off(D_k)|**2)      - log |det basis|

    The first is Pham's criterion. In the second, `|.|**2` is the sum of squares and `off` sets
    the diagonal to zero. Its minimum is U-WEDGE's least-squares solution, to first order in the
    noise.

    Parameters
    ----------
    matrices : (..., k, n, n) array, or a list of k matrices
        Real symmetric or complex Hermitian. Leading axes hold separate problems. Labelled matrices
        are matched by name, and the rows of `basis` follow the first one's columns.
    weights : (k,), optional
        For sample covariances, their numbers of samples.
    criterion : "auto", "logdet" or "offdiag"
        "logdet" is the Gaussian likelihood of covariance matrices, and ignores each one's scale.
        "auto" selects it if every matrix is positive definite within their joint range, and
        otherwise "offdiag", which suits lagged covariances and cumulants. "offdiag" weights a
        matrix by its squared norm, up to 1000 times the total weight of the other matrices.
    drop_noise : bool
        Count as null space the weakest directions, below 1e-3 of the channels' variance, whose
        variance is equal in all covariances and zero in all lagged ones. Rounding a signal leaves
        such noise in its null space. Without lagged covariances, a single such direction is kept
        unless it is an average reference or at float32's rounding level. False keeps all of them.
    tol : float, optional
        Stop when each source's squared step is below `tol` (1e-6) of its squared standard error,
        however weak the source is, or is at rounding level.
    max_iter : int, optional
        1000 by default.
    callback : callable, optional
        Called with a `Progress` with the loss after each step.

    Returns
    -------
    AjdResult
        `basis`, `mixing`, `diagonals`, `convergence`, `criterion`, `residual` and `rank`.

    See Also
    --------
    jadoc : The same with an orthogonal basis.
    SOBI : Separates a time series by its lagged covariances.

    Notes
    -----
    Sources whose diagonals are proportional over the matrices are not identifiable. The rank is
    determined at the input's precision. For covariances that rounding has left slightly
    indefinite, that precision is inferred from their digits, such as those of float32 or a text
    file. A rounded null direction that neither this nor `drop_noise` detects becomes an additional
    source, and comes last.
    Under `jax.jit` and `jax.vmap`, invalid input gives NaN instead of an error. There are no
    gradients.

    References
    ----------
    Pham (2001), Joint approximate diagonalization of positive definite Hermitian matrices, SIAM
    Journal on Matrix Analysis and Applications 22(4), 1136-1152.

    Ablin, Cardoso and Gramfort (2019), Beyond Pham's algorithm for joint diagonalization,
    arXiv:1811.11433.

    Tichavsky and Yeredor (2009), Fast approximate joint diagonalization incorporating weight
    matrices, IEEE Transactions on Signal Processing 57(3), 878-891.

    Examples
    --------
    >>> mixing = np.array([[2.0, 1.0], [1.0, 3.0]])
    >>> matrices = [mixing @ np.diag(d) @ mixing.T for d in ([0.5, 1.5], [1.5, 0.5])]
    >>> ajd(matrices).mixing.round(6)
    array([[1., 2.],
           [3., 1.]])
    """
    check_choice("criterion", criterion, ("auto", "logdet", "offdiag"))
    tol = check_tolerance(tol, 1e-6)
    max_iter = 1000 if max_iter is None else check_count("max_iter", max_iter, 0)
    matrices, _ = align_square_matrices_by_name(matrices)
    matrices = validate_matrices(matrices, weights=weights)
    n_matrices = matrices.shape[-3]
    weights = validate_weights(weights, n_matrices)
    prototype = create_float64_prototype(matrices)
    check_solver_memory(matrices, 6 * n_matrices + 40, prototype)

    weights = weights if is_traced(weights) else to_device(weights, prototype)
    stack = normalize_matrices(matrices)
    normalized = normalize_problem(
        matrices, stack, weights, criterion=criterion, drop_noise=bool(drop_noise)
    )
    is_concrete = not is_traced(normalized.is_logdet)
    if is_concrete and criterion == "logdet":
        indefinite_indices = np.argwhere(to_numpy(normalized.is_indefinite))
        if len(indefinite_indices):
            raise ValueError(
                f"{format_matrix_name(indefinite_indices[0])} is not positive definite within the "
                "matrices' joint range, so criterion='logdet' has no minimum. "
                "Use criterion='offdiag'."
            )
    problem, state = ajd_descent.init(normalized, tol=tol, max_iter=max_iter)
    state, convergence = run_solver(
        ajd_descent.step,
        problem,
        state,
        # The solver enforces `max_iter` itself, then evaluates a final reference point.
        max_iter=max_iter + 1,
        stage="ajd",
        criterion="gradient",
        callback=callback and (lambda progress: callback(progress._replace(max_steps=max_iter))),
    )
    basis, mixing, diagonals, residual, rank = build_result(matrices, normalized, state.reference)
    convergence, criterion_name, residual = build_diagnostics(
        convergence._replace(converged=state.converged), criterion, normalized.is_logdet, residual
    )
    if is_concrete and matrices.ndim == 3:
        rank = int(to_numpy(rank))
    warn_if_not_converged(convergence, "ajd")
    return AjdResult(basis, mixing, diagonals, convergence, criterion_name, residual, rank)
