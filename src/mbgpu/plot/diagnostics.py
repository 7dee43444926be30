"""Plots of explained variance, convergence and cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator

from mbgpu._backends import to_numpy
from mbgpu._types import Array
from mbgpu._validation.labeled_arguments import align_square_matrices_by_name
from mbgpu.estimators.inspection import get_block_names, get_component_kinds, get_explained_ratios
from mbgpu.plot.heatmaps import draw_heatmap, draw_proportion_heatmap
from mbgpu.plot.style import (
    CONTINUOUS_COLORMAP,
    DARK_GREY,
    GREY,
    LIGHT_GREY,
    MAGNITUDE_COLORMAP,
    add_legend,
    apply_fallback_fonts,
    draw_no_components_message,
    format_percent_tick,
    get_block_style,
    prepare_axes,
    shorten_label,
)

_NOISE_STYLE: Any = {"fill": False, "hatch": "//", "edgecolor": "#BBBBBB", "linewidth": 0}


def explained(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the proportion of each block's variance that each component explains.

    Up to ten components and 30 values are bars; more are a heat map. Noise components are hatched.

    Parameters
    ----------
    model : estimator
        A fitted estimator.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> ax = explained(mbgpu.DiscoSCA(2).fit(blocks))
    """
    ax = prepare_axes(ax)
    ratios = get_explained_ratios(model)
    is_noise = get_component_kinds(model) == "noise"
    if ratios.empty:
        draw_no_components_message(ax)
    elif len(ratios) > 10 or ratios.size > 30:
        # A square-root scale keeps low-variance components visible.
        norm = PowerNorm(0.5, 0, ratios.max(axis=None) or 1)
        draw_proportion_heatmap(ax, ratios.T, "variation explained", norm)
        ax.set_xlabel("component (hatched: noise)" if is_noise.any() else "component")
    else:
        labels = list(ratios.columns)
        bar_width = 0.8 / len(labels)
        left_edges = np.arange(len(ratios)) - 0.4
        handles: list[Any] = []
        for index, heights in enumerate(ratios.to_numpy().T):
            centers = left_edges + bar_width * (index + 0.5)
            color = get_block_style(index)["color"]
            handles.append(ax.bar(centers, heights, bar_width, color=color))
        ax.set_xticks(range(len(ratios)), ratios.index)
        ax.set(xlabel="component", ylabel="variation explained")
        ax.yaxis.set_major_formatter(format_percent_tick)
        if is_noise.any():
            handles.append(Patch(**_NOISE_STYLE))
            labels.append("noise")
        add_legend(ax, handles, labels)
    zorder = 1.1 if ax.collections else 0.9  # Above a heat map, below bars.
    for start, stop in np.flatnonzero(np.diff(np.r_[0, is_noise, 0])).reshape(-1, 2):
        ax.axvspan(start - 0.5, stop - 0.5, zorder=zorder, **_NOISE_STYLE)
    return apply_fallback_fonts(ax)


def angular_distances(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each GSVD component's angular distance, which shows the block that dominates it.

    Parameters
    ----------
    model
        A fitted `GSVD`, or the result of `mbgpu.gsvd`.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> ax = angular_distances(mbgpu.GSVD(2).fit(blocks))
    """
    ax = prepare_axes(ax)
    is_estimator = hasattr(model, "projection_")
    angles = to_numpy(model.projection_.imbalance if is_estimator else model.angular_distances)
    first_name, second_name = model.block_names_ if is_estimator else "ab"
    threshold = model.threshold if is_estimator else np.pi / 8
    is_in_first, is_in_second = (
        model.links_.pattern if is_estimator else (angles >= -threshold, angles <= threshold)
    )
    first_color, second_color = (get_block_style(index)["color"] for index in range(2))
    conditions = [is_estimator and model.links_.noise, is_in_first & is_in_second, is_in_first]
    colors = np.select(conditions, [LIGHT_GREY, GREY, first_color], second_color)
    ax.bar(np.arange(1, len(angles) + 1), angles, 0.8 if len(angles) < 60 else 1.0, color=colors)
    labels = {
        GREY: "in both",
        first_color: f"in {first_name}",
        second_color: f"in {second_name}",
        LIGHT_GREY: "noise",
    }
    labels = {color: label for color, label in labels.items() if color in colors}
    add_legend(ax, [Patch(color=color) for color in labels], list(labels.values()))
    if threshold < np.pi / 4:
        ax.hlines([-threshold, threshold], 0.5, len(angles) + 0.5, GREY, "dotted")
    ax.set_yticks(
        np.pi / 8 * np.arange(-2, 3),
        [
            f"only {shorten_label(second_name, 14)}\n\u2212π/4",
            "\u2212π/8",
            "equal",
            "π/8",
            f"only {shorten_label(first_name, 14)}\nπ/4",
        ],
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="component", ylabel="angular distance")
    if not angles.size:
        draw_no_components_message(ax)
    return apply_fallback_fonts(ax)


def _downsample_magnitudes(matrix: Array, max_tiles: int) -> Array:
    """Return the RMS of `matrix` over its Frobenius norm, in up to `max_tiles` tiles per axis."""
    magnitudes = np.abs(matrix)
    magnitudes = magnitudes / (magnitudes.max() or 1)  # The norm must not overflow.
    magnitudes = magnitudes / (np.linalg.norm(magnitudes) or 1)
    edges = np.linspace(0, len(matrix), min(max_tiles, len(matrix)) + 1).astype(int)
    tile_sums = np.add.reduceat(np.add.reduceat(magnitudes**2, edges[:-1]), edges[:-1], axis=1)
    return np.sqrt(tile_sums / np.outer(np.diff(edges), np.diff(edges)))


def matrices(
    given: Any,
    result: Any,
    *,
    indices: Sequence[int] | None = None,
    max_cells: int = 100,
    axes: Any = None,
) -> Any:
    """Plot the matrices' absolute entries before (top) and after (bottom) joint diagonalization.

    Each matrix is divided by its Frobenius norm, so that a non-orthogonal basis is comparable. A
    pair shares one colour scale, which ends at twice the 99th percentile of the off-diagonal
    magnitudes before diagonalization.

    Parameters
    ----------
    given : (K, N, N) array, or list
        The input matrices.
    result
        The result of `mbgpu.jadoc` or `mbgpu.ajd`.
    indices : list of int, optional
        0-based indices of the matrices to plot; by default the first four.
    max_cells : int
        A larger matrix is downsampled to the root mean squares of this many tiles per axis.
    axes : (2, len(indices)) Axes, optional
        By default, a new figure.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import similar_matrices
    >>> covariances = similar_matrices(3, 8, 0.95)
    >>> matrices(covariances, mbgpu.jadoc(covariances)).shape
    (2, 3)
    """
    input_matrices = align_square_matrices_by_name(given)[0]
    indices = indices or range(min(len(input_matrices), 4))
    basis = to_numpy(result.basis)
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(
            2, len(indices), layout="constrained", figsize=(2.3 * len(indices) + 0.5, 4.4)
        )[1]
    axes = np.reshape(axes, (2, -1))
    for column, index in zip(axes.T, indices, strict=True):
        matrix = to_numpy(input_matrices[index])
        before = _downsample_magnitudes(matrix, max_cells)
        after = _downsample_magnitudes(basis.conj().T @ matrix @ basis, max_cells)
        scale = np.quantile(before - np.diag(np.diag(before)), 0.99) or before.max() or 1
        for ax, magnitudes, stage in zip(column, (before, after), ("before", "after"), strict=True):
            draw_heatmap(ax, magnitudes, cmap=MAGNITUDE_COLORMAP, vmin=0, vmax=2 * scale)
            ax.set_aspect("equal")
            ax.set_title(f"matrix {index}, {stage}", fontsize="medium")
    return axes


def convergence(result: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the loss minus its final value against the iteration.

    Parameters
    ----------
    result
        The result of an iterative method, or a fitted estimator that uses one.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import similar_matrices
    >>> ax = convergence(mbgpu.jadoc(similar_matrices(3, 8, 0.95)))
    """
    ax = prepare_axes(ax)
    record = getattr(result, "convergence", None) or result.convergence_
    excess_loss = np.array(record.history) - min(record.history, default=0)
    if excess_loss.any():
        iterations = np.flatnonzero(excess_loss)
        ax.semilogy(iterations, excess_loss[excess_loss > 0], ".-", color=DARK_GREY)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    status = "converged" if record.converged else "not converged"
    ax.set(xlabel=f"step ({status} after {record.n_iter})", ylabel="loss above its final value")
    return ax


def q2(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot a PLS model's cumulative R2Y and cross-validated Q2 against the number of components.

    Parameters
    ----------
    model : CompositionalPLS
        Fitted with cross-validation.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_compositions
    >>> ax = q2(mbgpu.CompositionalPLS(2, cv=3).fit(*linked_compositions(30, [6, 5], 2)))
    """
    if model.errors_ is None:
        raise ValueError("Q2 requires cross-validation, but errors_ is None. Refit with cv=10.")
    ax = prepare_axes(ax)
    r2_values = np.cumsum(model.result_.r2y)
    # The error is constant beyond the rank of the data.
    rank = 1 + np.flatnonzero(np.diff(model.errors_, prepend=np.inf))[-1]
    q2_values = 1 - model.errors_[: max(rank, len(r2_values))]
    lines = [
        ax.plot(np.arange(1, len(values) + 1), values, style, color=color)[0]
        for values, style, color in ((r2_values, "s--", GREY), (q2_values, "o-", DARK_GREY))
    ]
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    y_name = shorten_label(get_block_names(model)[1])
    ax.set(xlabel="components", ylabel=f"share of {y_name}, cumulative")
    add_legend(ax, lines, ["R2Y, fitted", "Q2, held out"])
    return apply_fallback_fonts(ax)


def tuning(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the cross-validated error of each `keep` candidate, and circle the selected ones.

    There is one curve per component. The minimum of these errors is optimistically biased;
    `performance` gives a nested estimate.

    Parameters
    ----------
    model : BlockPLSDA or BlockPLS
        Fitted with ``keep="auto"``.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> model = mbgpu.BlockPLSDA(1, keep="auto", grid=[2, 10], n_repeats=1)
    >>> ax = tuning(model.fit(blocks, blocks[0][:, 0] > 0))
    """
    table = getattr(model, "tuning_", None)
    if table is None:
        raise ValueError('model has no tuning_ table. Fit a supervised model with keep="auto".')
    ax = prepare_axes(ax)
    table = table.assign(total=table.filter(regex="^keep in ").sum(axis=1))
    lines = {}
    for index, (name, rows) in enumerate(table.groupby("component", sort=False)):
        color = CONTINUOUS_COLORMAP(0.8 * index / max(model.n_components_ - 1, 1))
        min_errors = rows.groupby("total")["error"].min()
        (lines[name],) = ax.plot(min_errors, ".-", color=color, linewidth=1)
        selected = rows[rows["chosen"]]
        selection_marker = ax.scatter(
            selected["total"], selected["error"], 110, "none", edgecolors=DARK_GREY, zorder=3
        )
    metric = "balanced error" if hasattr(model, "classes_") else "1 \u2212 Q2"
    ax.set(xscale="log", xlabel="features kept in all blocks", ylabel=f"{metric} in tuning")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set(major_formatter="{x:,.0f}", minor_formatter="")
    add_legend(ax, [*lines.values(), selection_marker], [*lines, "chosen"])
    return ax
