"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mbgpu._backends.execution import get_compute_device_spec
from mbgpu._backends.registry import INSTALL_COMMANDS, resolve_device_spec

type Command = Callable[..., Any]

EXISTING_PATH = click.Path(exists=True, path_type=Path)


def select_device(backend: str | None, device: str | None) -> tuple[str, str]:
    """Resolve --backend and --device, and print the result."""
    backend, device = resolve_device_spec(backend, device)
    is_delegated = get_compute_device_spec(backend, device)[0] != backend
    suffix = " (computed by NumPy)" if is_delegated else ""
    click.echo(f"Backend {backend}, device {device}{suffix}")
    return backend, device


def _combine_options(*decorators: Any) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


device_options = _combine_options(
    click.option(
        "--backend",
        type=click.Choice(list(INSTALL_COMMANDS)),
        help="Array library.  [default: numpy]",
    ),
    click.option(
        "--device",
        help="cpu, cuda, cuda:1, or auto for a GPU if available.  [default: cpu]",
    ),
)
file_options = _combine_options(
    click.argument("files", nargs=-1, required=True, type=EXISTING_PATH),
    click.option(
        "--out",
        required=True,
        type=click.Path(file_okay=False, path_type=Path),
        help="Output directory.",
    ),
    click.option("--force", is_flag=True, help="Replace earlier results in the output directory."),
    click.option(
        "--transpose", multiple=True, metavar="FILE", help="This file has samples in columns."
    ),
    click.option(
        "--sample-names/--no-sample-names",
        default=None,
        help="Whether the first column contains sample names, if ambiguous.",
    ),
    click.option(
        "--header", multiple=True, metavar="FILE", help="This file's first row is a header."
    ),
    click.option(
        "--no-header", multiple=True, metavar="FILE", help="This file's first row is data."
    ),
    click.option(
        "--annotations",
        multiple=True,
        metavar="[FILE:]NAMES",
        help="Columns or rows that are not data, comma-separated, with * as a wildcard.",
    ),
    click.option(
        "--as-data",
        multiple=True,
        metavar="[FILE:]NAMES",
        help="Columns or rows to read as data, even if detected as annotations or totals.",
    ),
    click.option(
        "--columns",
        multiple=True,
        metavar="[FILE:]NAMES",
        help="Read only these columns as data, such as 'LFQ intensity *'.",
    ),
    click.option(
        "--long",
        multiple=True,
        metavar="[FILE:]SAMPLE,FEATURE,VALUE[,BLOCK]",
        help="The columns of a long-format table, which has one row per value.",
    ),
    click.option(
        "--sheets", multiple=True, metavar="[FILE:]NAMES", help="Read only these sheets as blocks."
    ),
)
compute_options = _combine_options(
    click.option(
        "--layer",
        multiple=True,
        metavar="[BLOCK:]NAME",
        help="Use this layer of AnnData and MuData instead of X.",
    ),
    device_options,
    click.option("--backed", is_flag=True, help="Leave .h5ad, .h5mu and Zarr data on disk."),
    click.option(
        "--memory",
        type=click.FloatRange(1),
        metavar="MB",
        help="Memory budget for chunks and working copies.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Compute on this Dask cluster."),
)
metadata_options = _combine_options(
    click.option(
        "--metadata", type=EXISTING_PATH, help="A table of metadata, indexed by sample name."
    ),
    click.option("--metadata-sheet", metavar="NAME", help="The sheet of --metadata, if ambiguous."),
)
_compositional_option = click.option(
    "--compositional", multiple=True, metavar="FILE", help="Transform this block to log-ratios."
)
_model_options = _combine_options(
    click.option(
        "--min-prevalence",
        type=click.FloatRange(0, 1),
        help="Drop a composition's parts that occur in less than this fraction of samples.",
    ),
    click.option(
        "--all-features", is_flag=True, help="Ignore var's highly_variable and use all features."
    ),
    metadata_options,
    click.option(
        "--color",
        metavar="COLUMN",
        help="The column of --metadata, obs or the annotations that colours the samples.",
    ),
    click.option(
        "--groups",
        metavar="COLUMN",
        help="The column of groups, such as subjects, that folds and tests do not split.",
    ),
    click.option(
        "--model-samples/--no-model-samples",
        default=False,
        help="Whether model.npz stores the samples' names, scores and labels.  [default: no]",
    ),
)
fit_options = _combine_options(
    click.option(
        "--components",
        type=click.IntRange(1),
        help="Number of components.  [default: by cross-validation]",
    ),
    click.option("--scale", is_flag=True, help="Scale each feature to unit variance."),
    _model_options,
    click.option(
        "--bootstrap",
        type=click.IntRange(2),
        metavar="N",
        help="Number of bootstrap resamples, for 95% intervals of the loadings or weights.",
    ),
)
supervised_options = _combine_options(
    click.option(
        "--components",
        type=click.IntRange(1),
        help="Number of components.  [default: the number of responses, or of classes minus one; "
        "from 2 to 10]",
    ),
    click.option(
        "--keep",
        multiple=True,
        metavar="[BLOCK:]N[,N...]",
        help="Features to select: one count, one per component, all or auto.  [default: auto]",
    ),
    click.option(
        "--design",
        type=click.FloatRange(0, 1),
        help="Weight of between-block covariance, relative to prediction.  [default: 0.1]",
    ),
    click.option(
        "--scale/--no-scale",
        default=True,
        help="Scale each feature to unit variance.  [default: scale]",
    ),
    click.option(
        "--folds",
        type=click.IntRange(2),
        default=5,
        show_default=True,
        help="Number of outer and of inner cross-validation folds.",
    ),
    click.option(
        "--repeats",
        type=click.IntRange(1),
        default=3,
        show_default=True,
        help="Number of cross-validation repeats.",
    ),
    click.option("--seed", type=click.IntRange(0), help="Random seed of the folds.  [default: 0]"),
    _compositional_option,
    _model_options,
    compute_options,
)


def make_label_options(*, required: bool) -> Callable[[Command], Command]:
    return _combine_options(
        click.option(
            "--labels",
            required=required,
            metavar="COLUMN|FILE",
            help="The true classes: a column of --metadata, obs or a block, or a file of them.",
        ),
        click.option("--exact-labels", is_flag=True, help="Treat labels as case-sensitive."),
    )


def make_response_option(*, required: bool) -> Callable[[Command], Command]:
    return click.option(
        "--response",
        multiple=True,
        required=required,
        metavar="COLUMN|FILE",
        help="The true values: a column of --metadata, obs or a block, or a file of them.",
    )


decomposition_options = _combine_options(
    file_options,
    fit_options,
    click.option(
        "--shared",
        type=click.Choice(["rows", "columns"]),
        default="rows",
        show_default=True,
        help="Whether the blocks have the same samples or the same features.",
    ),
    click.option(
        "--center/--no-center",
        default=True,
        help="Center each feature to mean zero.  [default: center]",
    ),
    click.option(
        "--weighting",
        type=click.Choice(["equal", "none"]),
        default="equal",
        show_default=True,
        help="equal scales the blocks to the same sum of squares.",
    ),
    _compositional_option,
    click.option(
        "--whiten/--no-whiten",
        default=None,
        help="--no-whiten retains the scores' variance, which suits clustering.",
    ),
    compute_options,
)
alpha_option = click.option(
    "--alpha", type=float, help="Shrinkage towards the mean eigenvalue.  [default: 0.9]"
)
min_correlation_option = click.option(
    "--min-correlation",
    type=click.FloatRange(0, 1),
    help="Minimum between-block correlation of a common component's scores.  [default: 0.7]",
)
full_option = click.option("--full", is_flag=True, help="Return all components.")
keep_option = click.option(
    "--keep",
    multiple=True,
    metavar="[BLOCK:]N[,N...]",
    help="Features with a nonzero loading: one count, or one per component.  [default: all]",
)
diagonalization_options = _combine_options(
    click.option(
        "--criterion",
        type=click.Choice(["auto", "logdet", "offdiag"]),
        default="auto",
        show_default=True,
    ),
    click.option("--tol", type=float, help="Convergence tolerance; smaller is more accurate."),
    click.option("--max-iter", type=click.IntRange(0), help="Maximum number of iterations."),
    device_options,
)


def _parse_floats(text: str) -> list[float]:
    return [float(token) for token in text.split(",")]


weights_option = click.option(
    "--weights",
    type=_parse_floats,
    metavar="W,W,...",
    help="One weight per matrix, such as its number of samples.  [default: equal]",
)
