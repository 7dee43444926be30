"""Factorizations that raise `FactorizationError`, whether the backend raises or returns NaN.

The check is a host read, so solvers call the `Backend` methods and leave it to the loop driver.
"""

from collections.abc import Callable
from typing import Any

from mbgpu._backends.execution import jit_compile
from mbgpu._backends.registry import get_backend
from mbgpu._types import Array, FactorizationError


@jit_compile
def _are_finite(factors: tuple[Array, ...]) -> Array:
    xp = get_backend(factors[0]).xp
    return xp.isfinite(sum(xp.sum(factor) for factor in factors))


def _run_checked(name: str, solver: Callable[[Array], Any], x: Array) -> Any:
    backend = get_backend(x)
    cause = None
    try:
        factors = tuple(solver(x))
        if backend.is_traced(x) or bool(_are_finite(factors)):
            return factors
    except backend.solver_errors as error:
        cause = error
    raise FactorizationError(
        f"{backend.name}'s {name} failed on a matrix of shape {tuple(x.shape)}. "
        "Try float64 data or another backend."
    ) from cause


def eigh(x: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of Hermitian matrices, in descending order."""
    values, vectors = _run_checked("eigh", get_backend(x).eigh, -x)
    return -values, vectors


def eigvalsh(x: Array) -> Array:
    """Return the eigenvalues of Hermitian matrices, in descending order."""
    return -_run_checked("eigvalsh", lambda x: [get_backend(x).eigvalsh(x)], -x)[0]


def svdvals(x: Array) -> Array:
    return _run_checked("svdvals", lambda x: [get_backend(x).xp.linalg.svdvals(x)], x)[0]


def svd(x: Array, *, full: bool = False) -> tuple[Array, Array, Array]:
    return _run_checked("svd", lambda x: get_backend(x).svd(x, full), x)


def qr(x: Array, *, full: bool = False) -> tuple[Array, Array]:
    xp = get_backend(x).xp
    return _run_checked("qr", lambda x: xp.linalg.qr(x, mode="complete" if full else "reduced"), x)


def cholesky(x: Array) -> Array | None:
    """Return the lower factors, or None unless every matrix is positive definite."""
    backend = get_backend(x)
    xp = backend.xp
    factor = backend.cholesky(x)
    return factor if bool(xp.all(xp.isfinite(xp.linalg.diagonal(factor)))) else None
