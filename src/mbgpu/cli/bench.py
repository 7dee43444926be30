"""`mbgpu bench`."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from mbgpu._backends.registry import INSTALL_COMMANDS, resolve_device_spec
from mbgpu._files import lock_directory

_DEFAULT_SIZES = (100, 200, 300, 400, 500)
_DEFAULT_COUNTS = (2, 4, 8, 16, 32)
_SOLVER_NAMES = ("default", "published", "low-rank", "jadoc.py", "qndiag", "rjd")


def _make_list_parser(item_type: "click.ParamType[Any]") -> Callable[..., list[Any]]:
    def parse_list(context: click.Context, option: click.Parameter, text: str | None) -> list[Any]:
        tokens = (text or "").replace(",", " ").split()
        return list(dict.fromkeys(item_type.convert(token, option, context) for token in tokens))

    return parse_list


class _ListCommand(click.Command):
    """Accepts `--sizes 100 200` as well as `--sizes 100,200`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        merged_args: list[str] = []
        for token in args:
            if token[:1].isdigit() and merged_args[-2:-1] in (
                ["--sizes"],
                ["--counts"],
                ["--similarities"],
            ):
                merged_args[-1] += f",{token}"
            else:
                merged_args.append(token)
        return super().parse_args(ctx, merged_args)


@click.group()
def bench() -> None:
    """Measure speed on this machine."""


def _resolve_device_specs(
    backends: Sequence[str | None], devices: Sequence[str | None]
) -> list[tuple[str, str]]:
    """Return the available (backend, device) pairs. Raise if a name is in none of them."""
    specs = {}
    errors = {}
    for pair in itertools.product(backends or [None], devices or [None]):
        try:
            specs[pair] = resolve_device_spec(*pair)
        except ValueError as error:
            errors[pair] = error
    usable_backends = {backend for backend, _ in specs}
    usable_devices = {device for _, device in specs}
    for (backend, device), pair_error in errors.items():
        if backend not in usable_backends or device not in usable_devices:
            raise pair_error
    return list(dict.fromkeys(specs.values()))


def _format_progress_row(config: Any, case: Any, measurement: Any) -> str:
    row = (
        f"{config.solver:10}{config.backend + ' ' + config.device:13}{case.size:6}"
        f"{case.matrices:5}{case.similarity:12}{case.seed:6}"
    )
    if measurement.note:
        return f"{row}  skipped: {measurement.note}"
    steps = "" if math.isnan(measurement.steps) else measurement.steps
    return f"{row}{steps:7}{measurement.seconds:10.3f}{measurement.residual:10.5f}"


@bench.command(cls=_ListCommand)
@click.option("--sizes", callback=_make_list_parser(click.IntRange(2)), help="Values of N.")
@click.option("--counts", callback=_make_list_parser(click.IntRange(2)), help="Values of K.")
@click.option(
    "--similarities",
    default="0,0.25,0.5,0.75",
    show_default=True,
    callback=_make_list_parser(click.FloatRange(0, 1, max_open=True)),
    help="Similarity of the matrices' eigenvectors.",
)
@click.option(
    "--solvers",
    callback=_make_list_parser(click.Choice(_SOLVER_NAMES)),
    help=f"Any of {', '.join(_SOLVER_NAMES)}.  [default: the first two, and each installed "
    "third-party solver]",
)
@click.option(
    "--replicates",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Number of seeds per case.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="The first seed."
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=30,
    show_default=True,
    help="Timeout in seconds for a third-party solver, which then skips larger cases.",
)
@click.option(
    "--backend",
    "backends",
    callback=_make_list_parser(click.Choice(list(INSTALL_COMMANDS))),
    help=f"Any of {', '.join(INSTALL_COMMANDS)}.  [default: numpy]",
)
@click.option(
    "--device",
    "devices",
    callback=_make_list_parser(click.STRING),
    help="Such as cpu,cuda, or auto for a GPU if available.  [default: cpu]",
)
@click.option(
    "--dtype",
    type=click.Choice(["float64", "float32"]),
    default="float64",
    show_default=True,
    help="Precision of mbgpu's input and result. The table gives the steps' precision.",
)
@click.option(
    "--out", "output_directory", type=click.Path(file_okay=False, path_type=Path), default="."
)
@click.option("--force", is_flag=True, help="Replace earlier results instead of resuming.")
def jadoc(
    sizes: list[int],
    counts: list[int],
    similarities: list[float],
    solvers: list[str],
    replicates: int,
    seed: int,
    time_limit: float,
    backends: list[str],
    devices: list[str],
    dtype: str,
    output_directory: Path,
    force: bool,
) -> None:
    """Sweep the size N and number K of matrices; write jadoc-scaling.csv and a figure.

    By default N runs from 100 to 500 at K = 10, and K from 2 to 32 at N = 256, as in de Vlaming
    and Slob (2021). --sizes alone keeps K = 10, --counts alone N = 256, and both give their grid.

    Each row is written when its run ends. Another call with the same --out adds the missing
    rows, and plots all rows.

    Example: mbgpu bench jadoc --sizes 100,200,400,800 --backend numpy,torch --device cpu,cuda
    """
    from mbgpu.benchmark import figure, results
    from mbgpu.benchmark.sweep import SOLVERS, Case, SolverConfig, run_sweep

    for name in solvers:
        if not SOLVERS[name].is_installed():
            raise click.UsageError(f"{name} requires the module {SOLVERS[name].package}.")
    if not similarities:
        raise click.UsageError("--similarities requires at least one value.")
    specs = [(*spec, dtype) for spec in _resolve_device_specs(backends, devices)]
    if not solvers:
        solvers = [name for name in SOLVERS if name != "low-rank" and SOLVERS[name].is_installed()]
    configs = [
        SolverConfig(name, *spec)
        for name in solvers
        for spec in ([("numpy", "cpu", "float64")] if SOLVERS[name].is_third_party else specs)
    ]
    shapes = list(itertools.product(sorted(sizes) or [256], sorted(counts) or [10]))
    if not sizes and not counts:
        shapes = [(size, 10) for size in _DEFAULT_SIZES]
        shapes += [(256, count) for count in _DEFAULT_COUNTS]
    # The seed varies slowest, so that drift in speed affects the error bars, not the exponents.
    cases = [
        Case(*shape, similarity, replicate_seed)
        for replicate_seed in range(seed, seed + replicates)
        for shape in shapes
        for similarity in similarities
    ]
    lock = lock_directory(output_directory, f".{results.FILE_STEM}.lock")
    click.get_current_context().with_resource(lock)
    previous = results.prepare_directory(
        output_directory, configs, cases, time_limit, overwrite=force
    )
    if previous:
        click.echo(
            f"Resuming after the {len(previous)} runs in {output_directory}; --force restarts."
        )
    click.echo(f"{'solver':10}{'on':13}     N    K  similarity  seed  steps  time (s)  residual")
    for config, case, measurement in run_sweep(configs, cases, previous, time_limit):
        results.append_run(output_directory, config, case, measurement)
        click.echo(_format_progress_row(config, case, measurement))
    figure.write_figure(output_directory)
    click.echo(f"\n{results.format_exponents(output_directory)}\n")
    stem = output_directory / results.FILE_STEM
    click.echo(f"Wrote {stem}.csv, .json (the machine), .pdf, .svg and .png")
