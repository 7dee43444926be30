"""Types, errors and warnings shared by every layer."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

# The array libraries share no static type.
type Array = Any
type Namespace = Any
type Shared = Literal["rows", "columns"]


class StaticString(str):
    """A string in a result that is static under JAX's transformations."""

    __slots__ = ()


class Convergence(NamedTuple):
    """The convergence status of an iterative solver.

    For a batch or under JAX's tracing, `converged` and `n_iter` are arrays, with no history.

    Attributes
    ----------
    converged : bool
    n_iter : int
    criterion : str
        The rule that stopped it, such as "loss", "gradient", "angle", "residual" or "max_iter".
    history : tuple of float
        The loss at the start and after each step, where one is tracked.
    """

    converged: Any
    n_iter: Any
    criterion: str
    history: tuple[float, ...] = ()


class Progress(NamedTuple):
    """The argument of a callback, after each step of a long iteration.

    Attributes
    ----------
    stage : str
        The name of the computation.
    step, max_steps : int
    value : float
        The loss, or the quantity that the stopping rule tests.
    """

    stage: str
    step: int
    max_steps: int
    value: float


type Callback = Callable[[Progress], object]


class ConvergenceWarning(UserWarning):
    """A solver reached its iteration limit before converging."""


class RankWarning(UserWarning):
    """The rank of the data is below the requested number of components."""


class DataWarning(UserWarning):
    """Samples, parts or scores were excluded."""


class FactorizationError(ArithmeticError):
    """The backend's eigenvalue, singular value or QR solver failed."""


class DeviceMemoryError(MemoryError):
    """The job does not fit in the device's memory."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    # Once `torch._dynamo` is imported, its wrapper lies between the caller and an entry point.
    dynamo_directories = getattr(sys.modules.get("torch._dynamo"), "__path__", [])
    directories = [Path(__file__).parent, *dynamo_directories]
    prefixes = tuple(f"{directory}{os.sep}" for directory in directories)
    warnings.warn(message, category, skip_file_prefixes=prefixes)


def warn_if_rank_deficient(n_available: int, n_requested: int | None, hint: str = "") -> None:
    if n_requested is not None and n_available < n_requested:
        warn(
            f"{n_requested} components were requested, but the data's numerical rank allows only "
            f"{n_available}; returning those.{hint}",
            RankWarning,
        )


def warn_if_not_converged(convergence: Convergence, name: str) -> None:
    """Do nothing under tracing, where callers must check `converged` themselves."""
    converged = convergence.converged
    if isinstance(converged, bool | np.generic | np.ndarray) and not np.all(converged):
        n_iter = np.max(convergence.n_iter)
        message = f"{name} did not converge in {n_iter} steps; raise max_iter or tol."
        warn(message, ConvergenceWarning)
