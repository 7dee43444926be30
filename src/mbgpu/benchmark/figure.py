"""The benchmark's figure: one row per series, one column per metric and one for the exponents."""

import string
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from mbgpu.benchmark.results import (
    FILE_STEM,
    MIN_EXPONENT_POINTS,
    ScalingSeries,
    aggregate_runs,
    fit_exponent,
    format_config,
    group_by_config,
    read_machine,
    read_runs,
    select_series,
)
from mbgpu.benchmark.sweep import SOLVERS, SolverConfig

type LineStyles = dict[SolverConfig, dict[str, Any]]

_METRIC_LABELS = {
    "seconds": "Time (s)",
    "seconds_per_step": "Time per step (s)",
    "steps": "Steps",
    "residual": "Off-diagonal RMS",
    "peak_mb": "Peak memory (MB)",
}
# From the colour-blind-safe Okabe-Ito palette.
_PALETTE = ["#0072B2", "#009E73", "#56B4E9", "#D55E00", "#CC79A7", "#E69F00"]
_SOLVER_COLORS = dict(zip(SOLVERS, _PALETTE, strict=True))
_SOLVER_MARKERS = dict(zip(SOLVERS, "osPD^v", strict=True))
_DASH_PATTERNS = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2))]
_RC_PARAMS: Any = {
    "font.size": 9,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "lines.markersize": 3.5,
}


def _assign_line_styles(configs: list[SolverConfig]) -> LineStyles:
    """Encode the solver by colour and marker, and backend, device and dtype by dash pattern."""
    dash_indices: dict[tuple[str, str, str], int] = {}
    styles: LineStyles = {}
    for config in configs:
        dash_key = (config.backend, config.device, config.dtype)
        dash_index = dash_indices.setdefault(dash_key, len(dash_indices))
        styles[config] = {
            "color": _SOLVER_COLORS[config.solver],
            "marker": _SOLVER_MARKERS[config.solver],
            "linestyle": _DASH_PATTERNS[dash_index % len(_DASH_PATTERNS)],
            "linewidth": 1.1,
        }
        if SOLVERS[config.solver].is_third_party:
            # Unfilled and larger, so that the markers do not hide a coinciding line.
            styles[config] |= {"markersize": 6, "fillstyle": "none"}
    return styles


def _draw_metric(ax: Axes, series: ScalingSeries, metric: str, styles: LineStyles) -> None:
    for config, runs in group_by_config(series.runs):
        points = aggregate_runs(runs, series.varied_column, metric)
        if points.empty:
            continue
        style = styles[config]
        ax.plot(points["mean"], **style)
        ax.vlines(points.index, points["low"], points["high"], color=style["color"], linewidth=0.9)
    xlabel = f"{series.symbol}, at {series.fixed_label}"
    ax.set(xscale="log", xlabel=xlabel, ylabel=_METRIC_LABELS[metric])
    if metric == "residual":  # A log scale cannot show the zero residual of an exact solution.
        ax.set_ylim(bottom=0)
    elif ax.lines:
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        if high < 100 * low:
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else "all"))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    ticks = sorted(series.runs[series.varied_column].unique())
    ticks = ticks[:: 1 + len(ticks) // 9]
    ax.set_xticks(ticks, map(str, ticks))
    ax.tick_params(axis="x", labelrotation=45)
    ax.xaxis.set_minor_locator(NullLocator())


def _draw_exponents(ax: Axes, series: ScalingSeries, styles: LineStyles) -> None:
    groups = group_by_config(series.runs)
    for metric_index, metric in enumerate(["seconds", "seconds_per_step"]):
        for index, (config, runs) in enumerate(groups):
            if exponent := fit_exponent(runs, series.varied_column, metric):
                x = metric_index + 0.7 * ((index + 0.5) / len(groups) - 0.5)
                bars = ax.errorbar(x, exponent.value, exponent.margin, **styles[config])[2]
                bars[0].set_linestyle(styles[config]["linestyle"])
    if not ax.lines:
        text = f"needs {MIN_EXPONENT_POINTS} points"
        ax.text(0.5, 0.5, text, ha="center", transform=ax.transAxes)
        ax.set_yticks([])
    ax.set(xlim=(-0.5, 1.5), ylabel=f"Exponent of {series.symbol}")
    ax.set_xticks([0, 1], ["time", "per step"])


def _format_legend_label(config: SolverConfig, runs: pd.DataFrame) -> str:
    min_sizes = runs[runs["note"] == ""].groupby("step_precision")["size"].min().sort_values()
    changes = [f"from N = {size} in {name}" for name, size in min_sizes.iloc[1:].items()]
    precisions = ", ".join([*min_sizes.index[:1], *changes])
    return format_config(config) + (f": steps in {precisions}" if precisions else ": skipped")


def _describe_skipped_runs(runs: pd.DataFrame) -> list[str]:
    """Return one sentence per reason, naming the configurations that it applies to."""
    titles_by_reason: dict[str, list[str]] = {}
    groups = group_by_config(runs)
    for config, config_runs in groups:
        skipped = config_runs[config_runs["note"] != ""].sort_values(["size", "matrices"])
        is_timeout = skipped["exceeded_seconds"].notna()
        reasons = list(skipped.loc[is_timeout, "note"].unique())
        if not is_timeout.all():
            size, n_matrices = skipped.loc[~is_timeout, ["size", "matrices"]].iloc[0]
            reasons.append(f"out of memory, first at N = {size}, K = {n_matrices}")
        for reason in reasons:
            titles_by_reason.setdefault(reason, []).append(format_config(config))
    return [
        f"Skipped for {'all' if len(titles) == len(groups) > 1 else '; '.join(titles)}: {reason}"
        for reason, titles in titles_by_reason.items()
    ]


def _format_caption(runs: pd.DataFrame, machine: dict[str, dict[str, str]]) -> str:
    def format_section(section: str) -> str:
        return ", ".join(f"{name} {value}" for name, value in machine[section].items())

    similarities, seeds = (
        ", ".join(map(str, sorted(runs[name].unique()))) for name in ("similarity", "seed")
    )
    sentences = [
        f"K simulated N x N matrices. Geometric means over similarity {similarities} and seed "
        f"{seeds}, with standard errors between seeds; memory is from one run",
        f"Exponents, with 95% intervals, are of the upper half of a curve or its last "
        f"{MIN_EXPONENT_POINTS} points",
        "Each solver has its default stopping rule and iteration limit",
        "Third-party solvers run on NumPy on the CPU",
        f"Hardware: {format_section('hardware').removeprefix('cpu ')}",
        f"Threads: {format_section('threads')}",
        f"Versions: {format_section('versions')}",
    ]
    for config, config_runs in group_by_config(runs):
        if (compile_seconds := config_runs["compile_seconds"].max()) > 1:
            sentences.append(
                f"Excluded for {format_config(config)}: up to {compile_seconds:.1f} s of "
                "first-call overhead"
            )
    return textwrap.fill(". ".join([*sentences, *_describe_skipped_runs(runs)]) + ".", 215)


def write_figure(directory: Path) -> None:
    """Plot the runs in `directory`, and save the figure there as PDF, SVG and PNG."""
    runs = read_runs(directory)
    caption = _format_caption(runs, read_machine(directory))
    all_series = select_series(runs)
    groups = group_by_config(runs)
    styles = _assign_line_styles([config for config, _ in groups])
    with mpl.rc_context(_RC_PARAMS):
        figure = Figure(figsize=(13, 1.6 + 2.9 * len(all_series)), layout="constrained")
        axes = figure.subplots(len(all_series), len(_METRIC_LABELS) + 1, squeeze=False)
        for series, row in zip(all_series, axes, strict=True):
            for metric, ax in zip(_METRIC_LABELS, row, strict=False):
                _draw_metric(ax, series, metric, styles)
            _draw_exponents(row[-1], series, styles)
        for letter, ax in zip(string.ascii_lowercase, axes.flat, strict=False):
            ax.set_title(letter, loc="left", fontweight="bold")
            ax.spines[["top", "right"]].set_visible(False)
            ax.grid(alpha=0.2)
        handles = [
            Line2D([], [], label=_format_legend_label(config, config_runs), **styles[config])
            for config, config_runs in groups
        ]
        figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
        figure.supxlabel(caption, x=0.01, ha="left", fontsize=8)
        for suffix in ("pdf", "svg", "png"):
            figure.savefig(directory / f"{FILE_STEM}.{suffix}", dpi=130)
