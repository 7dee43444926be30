"""The `jadoc` and `ajd` commands, which read square matrices."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

import mbgpu
from mbgpu._validation.labeled_arguments import align_square_matrices_by_name
from mbgpu.cli.conclusions import describe_diagonalization
from mbgpu.cli.report import list_diagonalization_figures
from mbgpu.cli.run import REPORT_FILE_NAME, Run, start_run
from mbgpu.estimators.output import make_component_names, progress_bar

_OBLIQUE_CHECK_MAX_ITER = 8  # Enough for `ajd` to show a much better fit than `jadoc`'s.
_OBLIQUE_CHECK_MIN_ENTRIES = 20  # Fewer off-diagonal entries can be near zero by chance.


class _InputMatrices(NamedTuple):
    """The input matrices, with rows and columns aligned by name."""

    names: list[str]
    variable_names: pd.Index | None
    host_arrays: list[Any]
    device_arrays: list[Any]


def _read_matrices(run: Run) -> _InputMatrices:
    tables: dict[str, Any] = {}
    for name, block in run.inputs.tables.items():
        if getattr(block, "ndim", 2) == 3:
            tables |= {f"{name} {index}": matrix for index, matrix in enumerate(block)}
        else:
            tables[name] = block
    matrices, variable_names = align_square_matrices_by_name(list(tables.values()))
    host_arrays = list(map(np.asarray, matrices))
    device_arrays = [mbgpu.asarray(matrix, run.backend, run.device) for matrix in host_arrays]
    return _InputMatrices(list(tables), variable_names, host_arrays, device_arrays)


def _write_results(run: Run, matrices: _InputMatrices, result: Any, *fields: str) -> None:
    """Write the diagonals, the report and the `fields` of `result` with one row per variable."""
    columns = make_component_names(result.basis.shape[1])
    for field in fields:
        values = mbgpu.to_numpy(getattr(result, field))
        table = pd.DataFrame(values, matrices.variable_names, columns)
        run.write_table(table, f"{field}.csv", "variable")
    diagonals = pd.DataFrame(mbgpu.to_numpy(result.diagonals), matrices.names, columns)
    run.write_table(diagonals, "diagonals.csv", "matrix")
    iterations = f"{result.convergence.n_iter} iterations on the {result.criterion} loss"
    subtitle = f"Off-diagonal RMS {result.residual:.6g} after {iterations}"
    click.echo(subtitle)
    run.write_report(
        f"Joint diagonalization of {len(matrices.names)} matrices",
        subtitle,
        [("Diagonals", diagonals.iloc[:10].T)],
        list(list_diagonalization_figures(matrices.host_arrays, result)),
        describe_diagonalization(matrices.host_arrays, result),
    )


def _compute_rms_correlation(matrices: _InputMatrices, result: Any, rank: int) -> float:
    """Return the off-diagonal RMS after scaling each source to a mean variance of 1."""
    diagonals = np.abs(mbgpu.to_numpy(result.diagonals)[:, :rank], dtype=float)
    filters = mbgpu.to_numpy(result.basis)[:, :rank] / np.sqrt(diagonals.mean(axis=0))
    triangles = (np.triu(filters.conj().T @ matrix @ filters, 1) for matrix in matrices.host_arrays)
    sums_of_squares = [np.vdot(triangle, triangle).real for triangle in triangles]
    return float(np.sqrt(np.mean(sums_of_squares) * 2 / (rank * (rank - 1))))


def _note_oblique_mixing(run: Run, matrices: _InputMatrices, result: Any) -> None:
    """Add a note if a non-orthogonal basis fits much better than the orthogonal `result`."""
    with warnings.catch_warnings(action="ignore", category=mbgpu.ConvergenceWarning):
        oblique_result = mbgpu.ajd(matrices.device_arrays, max_iter=_OBLIQUE_CHECK_MAX_ITER)
    rank = oblique_result.rank
    # An oblique basis diagonalizes any two matrices, so only the others are informative.
    if (len(matrices.names) - 2) * rank * (rank - 1) < _OBLIQUE_CHECK_MIN_ENTRIES:
        return
    with np.errstate(all="ignore"):
        orthogonal_rms = _compute_rms_correlation(matrices, result, rank)
        oblique_rms = _compute_rms_correlation(matrices, oblique_result, rank)
    if orthogonal_rms > max(3 * oblique_rms, 0.01):
        run.add_notes(
            "These matrices are not mixed orthogonally: the RMS correlation between components is "
            f"{orthogonal_rms:.2g} in this basis, and {oblique_rms:.2g} in an oblique one. To "
            "separate sources, use mbgpu ajd."
        )


def run_jadoc(options: dict[str, Any]) -> None:
    with start_run(options, options["files"], "basis.csv", REPORT_FILE_NAME) as run:
        matrices = _read_matrices(run)
        parameters = run.get_specified_options(
            "alpha", "criterion", "method", "rank", "tol", "max_iter"
        )
        with progress_bar(None) as callback:
            result = mbgpu.jadoc(matrices.device_arrays, callback=callback, **parameters)
        # The check is too expensive relative to a low-rank solver, and must not fail the run.
        if options["method"] == "lbfgs" and not options["rank"]:
            with suppress(MemoryError, mbgpu.FactorizationError):
                _note_oblique_mixing(run, matrices, result)
        _write_results(run, matrices, result, "basis")


def run_ajd(options: dict[str, Any]) -> None:
    with start_run(options, options["files"], "basis.csv", "mixing.csv", REPORT_FILE_NAME) as run:
        matrices = _read_matrices(run)
        parameters = run.get_specified_options(
            "weights", "criterion", "drop_noise", "tol", "max_iter"
        )
        with progress_bar(None) as callback:
            result = mbgpu.ajd(matrices.device_arrays, callback=callback, **parameters)
        if result.rank < (n_variables := result.basis.shape[1]):
            run.add_notes(
                f"The matrices have a joint rank of {result.rank:,}, not {n_variables:,}. The "
                f"columns from C{result.rank + 1} on span their null space, and are not sources."
            )
        _write_results(run, matrices, result, "basis", "mixing")
