"""The benchmarked solvers, and the timing of each solver configuration on each problem."""

import io
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import asarray, get_backend
from mbgpu._backends.diagnostics import limit_time, time_call, track_peak_memory
from mbgpu._backends.execution import use_xla_on_cpu
from mbgpu._types import Array
from mbgpu.methods.jadoc import MIN_FLOAT32_SIZE, jadoc
from mbgpu.simulate import similar_matrices

# Every run on these is warmed up, since new data may take a code path that is not compiled yet.
_JIT_BACKENDS = ("jax", "cupy")


# The fields of the next three records are the columns of the results table.
class SolverConfig(NamedTuple):
    solver: str
    backend: str
    device: str
    dtype: str


class Case(NamedTuple):
    size: int  # N
    matrices: int  # K
    similarity: float
    seed: int


class Measurement(NamedTuple):
    """A field has its default if the run was skipped or the solver does not report it."""

    step_precision: str = ""
    seconds: float = math.nan
    steps: float = math.nan
    seconds_per_step: float = math.nan  # The median, which excludes the setup.
    residual: float = math.nan
    peak_mb: float = math.nan  # Excluding the input.
    compile_seconds: float = math.nan  # The first call's time minus the second's.
    exceeded_seconds: float = math.nan  # The time limit, if the solver exceeded it.
    note: str = ""  # Why the run was skipped.


type Measurements = dict[tuple[SolverConfig, Case], Measurement]


class SolverOutput(NamedTuple):
    compute_residual: Callable[[], float]  # Deferred, so that it is not timed.
    step_timestamps: list[float]  # Empty if the solver does not report its steps.


def _solve_with_mbgpu(matrices: Array, **options: Any) -> SolverOutput:
    timestamps: list[float] = []
    result = jadoc(matrices, callback=lambda _: timestamps.append(time.perf_counter()), **options)
    return SolverOutput(lambda: result.residual, timestamps)


def _solve_low_rank(matrices: Array) -> SolverOutput:
    return _solve_with_mbgpu(matrices, rank=math.ceil(matrices.shape[1] / matrices.shape[0]))


def _compute_residual(matrices: Array, unmixing: Array) -> float:
    """Return the off-diagonal RMS after normalizing the rows of `unmixing`."""
    unmixing = unmixing / np.linalg.norm(unmixing, axis=1, keepdims=True)
    size = len(unmixing)
    total = sum(np.sum(np.triu(unmixing @ matrix @ unmixing.T, 1) ** 2) for matrix in matrices)
    return float(np.sqrt(2 * total / (len(matrices) * size * (size - 1))))


def _solve_with_reference_jadoc(matrices: Array) -> SolverOutput:
    timestamps = []

    class IterationLog(io.StringIO):
        def write(self, text: str) -> int:
            if text.startswith("ITER"):
                timestamps.append(time.perf_counter())
            return len(text)

    with redirect_stdout(IterationLog()), warnings.catch_warnings(action="ignore"):
        unmixing = import_module("jadoc").PerformJADOC(matrices)
    return SolverOutput(partial(_compute_residual, matrices, unmixing), timestamps)


def _solve_with_qndiag(matrices: Array) -> SolverOutput:
    with warnings.catch_warnings(action="ignore"):
        unmixing, history = import_module("qndiag").qndiag(matrices)
    timestamps = history["t_list"][: len(history["loss_list"])]
    return SolverOutput(partial(_compute_residual, matrices, unmixing), timestamps)


def _solve_with_pyriemann(matrices: Array) -> SolverOutput:
    with warnings.catch_warnings(action="ignore"):
        basis, _ = import_module("pyriemann.geometry.ajd").rjd(matrices)
    return SolverOutput(partial(_compute_residual, matrices, basis.T), [])


class Solver(NamedTuple):
    """A third-party solver has a `package`, and runs with its defaults on NumPy in float64."""

    title: str
    solve: Callable[[Array], SolverOutput]
    package: str | None = None

    @property
    def is_third_party(self) -> bool:
        return self.package is not None

    def is_installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None


SOLVERS = {
    "default": Solver("mbgpu", _solve_with_mbgpu),
    "published": Solver("mbgpu, published method", partial(_solve_with_mbgpu, method="published")),
    "low-rank": Solver("mbgpu, rank N / K", _solve_low_rank),
    "jadoc.py": Solver("jadoc.py", _solve_with_reference_jadoc, "jadoc"),
    "qndiag": Solver("qndiag, not orthogonal", _solve_with_qndiag, "qndiag"),
    "rjd": Solver("pyRiemann rjd", _solve_with_pyriemann, "pyriemann"),
}


def _get_step_precision(config: SolverConfig, size: int) -> str:
    """Return the precision of the steps, which may differ from that of the input and result."""
    if config.solver not in ("default", "low-rank"):
        return config.dtype
    return "float32 (float64 to finish if needed)" if size >= MIN_FLOAT32_SIZE else "float64"


def _check_memory(config: SolverConfig, case: Case) -> None:
    """Raise MemoryError before allocating, since the system may kill the process instead."""
    matrix_bytes = 8 * case.size**2
    for backend, device, required_bytes in [
        (config.backend, config.device, (5 * case.matrices + 35) * matrix_bytes),
        ("numpy", "cpu", (2 * case.matrices + 3) * matrix_bytes),
    ]:
        prototype = asarray(np.ones(1), backend, device)
        free_bytes = get_backend(prototype).get_free_memory(prototype)
        if required_bytes > free_bytes:
            raise MemoryError(
                f"needs about {required_bytes / 1e9:,.1f} GB on {device}, where "
                f"{free_bytes / 1e9:,.1f} are free"
            )


@use_xla_on_cpu()
def _measure_run(
    config: SolverConfig, case: Case, matrices: Array, is_first_of_shape: bool, time_limit: float
) -> Measurement:
    """Time one run. The first of a shape also measures compilation time and peak memory."""
    solver = SOLVERS[config.solver]
    solve = partial(solver.solve, matrices)
    apply_timeout = partial(limit_time, time_limit) if solver.is_third_party else nullcontext
    compile_seconds = math.nan
    if is_first_of_shape and solver.is_third_party:
        # These solvers compile once for all sizes, so a small problem is sufficient.
        solve_small = partial(solver.solve, matrices[:, :8, :8].copy())
        compile_seconds = time_call(solve_small)[0] - time_call(solve_small)[0]
    elif is_first_of_shape or config.backend in _JIT_BACKENDS:
        compile_seconds = time_call(solve)[0]
    with apply_timeout():
        seconds, (compute_residual, timestamps) = time_call(solve)
    if not solver.is_third_party:
        compile_seconds -= seconds
    peak_bytes = math.nan
    # Tracking slows a call, so it has a separate run. PyTorch and JAX do not support it on the CPU.
    if is_first_of_shape and (config.backend == "numpy" or config.device != "cpu"):
        with (
            suppress(TimeoutError),
            track_peak_memory(config.backend, config.device) as peaks,
            apply_timeout(),
        ):
            solve()
        peak_bytes = peaks[0] if peaks else math.nan
    return Measurement(
        step_precision=_get_step_precision(config, case.size),
        seconds=seconds,
        steps=len(timestamps) or math.nan,
        seconds_per_step=float(np.median(np.diff(timestamps))) if len(timestamps) > 1 else math.nan,
        residual=compute_residual(),
        peak_mb=peak_bytes / 1e6,
        compile_seconds=float(np.maximum(compile_seconds, 0)),
    )


def _find_timeout(
    config: SolverConfig, case: Case, measurements: Measurements, time_limit: float
) -> Measurement | None:
    """Return a measurement in which `config` exceeded `time_limit` on a case up to this size."""
    for (other_config, other_case), measurement in measurements.items():
        is_no_larger = other_case.size <= case.size and other_case.matrices <= case.matrices
        if other_config == config and is_no_larger and measurement.exceeded_seconds >= time_limit:
            return measurement
    return None


def _make_matrix_loader(case: Case) -> Callable[[SolverConfig], Array]:
    """Return a function that simulates the matrices once, on its first caller's device."""
    host_matrices = None

    def load_matrices(config: SolverConfig) -> Array:
        nonlocal host_matrices
        _check_memory(config, case)
        if host_matrices is None:
            host_matrices = asarray(
                similar_matrices(
                    case.matrices,
                    case.size,
                    case.similarity,
                    case.seed,
                    backend=config.backend,
                    device=config.device,
                )
            )
        return asarray(host_matrices, config.backend, config.device, config.dtype)

    return load_matrices


def run_sweep(
    configs: Sequence[SolverConfig],
    cases: Sequence[Case],
    previous_measurements: Measurements,
    time_limit: float,
) -> Iterator[tuple[SolverConfig, Case, Measurement]]:
    """Yield the missing measurements. `time_limit` is in seconds per third-party run."""
    measurements = dict(previous_measurements)
    warmed_up = set()
    for case in cases:
        load_matrices = _make_matrix_loader(case)
        for config in configs:
            if (config, case) in measurements:
                continue
            shape_key = (config, case.size, case.matrices)
            try:
                measurement = _find_timeout(config, case, measurements, time_limit) or _measure_run(
                    config, case, load_matrices(config), shape_key not in warmed_up, time_limit
                )
                warmed_up.add(shape_key)
            except TimeoutError:
                note = f"over {time_limit:g} s at N = {case.size}, K = {case.matrices}"
                measurement = Measurement(exceeded_seconds=time_limit, note=note)
            except MemoryError as error:
                measurement = Measurement(note=str(error) or "out of memory")
            measurements[config, case] = measurement
            yield config, case, measurement
