"""Heat maps of associations, confusion matrices and clustered markers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, QuadMesh
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation
from scipy.cluster import hierarchy

from mbgpu._types import Array
from mbgpu._validation.arguments import check_count
from mbgpu.estimators.inspection import (
    format_percent,
    get_component_kinds,
    get_feature_weights,
    get_sample_scores,
)
from mbgpu.estimators.markers import sample_marker_values, select_top_features
from mbgpu.plot.samples import assign_sample_colors
from mbgpu.plot.style import (
    CONTINUOUS_COLORMAP,
    DARK_GREY,
    DIVERGING_COLORMAP,
    MAGNITUDE_COLORMAP,
    add_legend,
    apply_fallback_fonts,
    check_has_components,
    format_percent_tick,
    get_block_style,
    get_component,
    prepare_axes,
    shorten_label,
    wrap_label,
)

_MAX_ANNOTATED_SIZE = 12  # The most rows or columns of a heat map with text in its cells.


def draw_heatmap(ax: Axes, values: Any, **style: Any) -> QuadMesh:
    """Draw `values[i, j]` centred on (j, i), with the first row on top."""
    row_edges, column_edges = (np.arange(size + 1) - 0.5 for size in np.shape(values))
    ax.set(xlim=column_edges[[0, -1]], ylim=row_edges[[-1, 0]], xticks=[], yticks=[])
    return ax.pcolormesh(column_edges, row_edges, np.ma.masked_invalid(values), **style)


def draw_proportion_heatmap(
    ax: Axes, table: pd.DataFrame, colorbar_label: str, norm: Normalize, cell_texts: Any = None
) -> None:
    """Draw a `table` of proportions, annotated with `cell_texts` if it is small."""
    mesh = draw_heatmap(ax, table.to_numpy(float), cmap=MAGNITUDE_COLORMAP, norm=norm)
    ax.set_box_aspect(np.clip(len(table) / table.shape[1], 0.4, 1))
    colorbar_ax = ax.inset_axes((1.03, 0, 0.04, 1))
    ax.figure.colorbar(mesh, colorbar_ax, format=format_percent_tick, label=colorbar_label)
    ax.spines[:].set_visible(True)
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        step = math.ceil(len(names) / 24)
        format_label = wrap_label if len(names) <= 6 else shorten_label
        labels = [format_label(name, 20) for name in names[::step]]
        axis.set_ticks(range(0, len(names), step), labels)
    if sum(len(label.get_text()) + 2 for label in ax.get_xticklabels()) > 36:
        ax.tick_params("x", rotation=90)
    ax.tick_params(labelsize="small")
    if cell_texts is not None and max(table.shape) <= _MAX_ANNOTATED_SIZE:
        font_size = 9 if table.shape[1] <= 6 else 7
        for (row, column), text in np.ndenumerate(cell_texts):
            color = "white" if norm(table.iloc[row, column]) > 0.55 else DARK_GREY
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)
    apply_fallback_fonts(ax)


def associations(table: pd.DataFrame, *, level: float = 0.05, ax: Axes | None = None) -> Axes:
    """Plot the effect size of each variable on each component, with an asterisk if significant.

    Parameters
    ----------
    table : DataFrame
        From `mbgpu.associations`. The 12 variables and 12 components with the largest effects are
        plotted. The effect of the model's training target is in parentheses.
    level : float
        The significance level for the adjusted p-values.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> age = np.arange(20.0) ** 1.5
    >>> model = mbgpu.SCA(1).fit([np.c_[age, 2 * age], np.c_[3 * age]])
    >>> ax = associations(mbgpu.associations(model, pd.DataFrame({"age": age})))
    """
    if table.empty:
        raise ValueError("table is empty: there was no component, or no variable to test.")
    texts = table["effect"].map(format_percent) + np.where(table["adjusted p"] <= level, "*", "")
    table = table.assign(text=texts.where(table["p-value"].notna(), "(" + texts + ")"))
    variables, components = (
        table.groupby(key)["effect"].max().nlargest(_MAX_ANNOTATED_SIZE).index
        for key in ("variable", "component")
    )
    components = sorted(components, key=lambda name: int(name[1:]))
    effects, cell_texts = (
        table.pivot(index="variable", columns="component", values=key).loc[variables, components]
        for key in ("effect", "text")
    )
    ax = prepare_axes(ax)
    draw_proportion_heatmap(ax, effects, "effect", Normalize(0, 1), cell_texts)
    footnote = "; ( ) fitted to, so not tested" if table["p-value"].hasnans else ""
    ax.set_xlabel(f"component\n* adjusted p \u2264 {level:g}{footnote}")
    return ax


def confusion(table: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix of the held-out samples, shaded by row proportions.

    Parameters
    ----------
    table : DataFrame or Performance
        Counts of true classes (rows) by predicted ones, or the result of `BlockPLSDA.performance`.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> ax = confusion(pd.DataFrame([[9, 1], [2, 8]], ["ill", "well"], ["ill", "well"]))
    """
    counts = table if isinstance(table, pd.DataFrame) else table.confusion
    if counts is None:
        raise ValueError("table.confusion is None; only a classifier has a confusion matrix.")
    cell_texts = counts.map(
        lambda count: f"{count:.1f}".removesuffix(".0") if count < 100 else f"{count:.0f}"
    )
    proportions = counts.div(counts.sum(axis=1), axis=0)
    ax = prepare_axes(ax)
    draw_proportion_heatmap(ax, proportions, "share of the true class", Normalize(0, 1), cell_texts)
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def _draw_dendrogram(ax: Axes, rows: Array, *, leaves_on_y: bool) -> Array:
    """Draw the dendrogram of Ward's clustering of `rows`, and return their order as leaves."""
    ax.set_axis_off()
    if len(rows) < 2:
        return np.arange(len(rows))
    tree = hierarchy.dendrogram(hierarchy.ward(rows), no_plot=True)
    lines = np.dstack([np.array(tree["icoord"]) / 10 - 0.5, tree["dcoord"]])
    leaf_limits = (-0.5, len(rows) - 0.5)
    height_limits = (0, 1.02 * lines[..., 1].max() or 1)
    segments = lines[..., ::-1] if leaves_on_y else lines
    ax.add_collection(LineCollection(list(segments), colors=DARK_GREY, linewidths=0.5))
    if leaves_on_y:
        ax.set(xlim=height_limits[::-1], ylim=leaf_limits[::-1])
    else:
        ax.set(xlim=leaf_limits, ylim=height_limits)
    return np.array(tree["leaves"])


def _draw_color_strip(ax: Axes, codes: Array, styles: Sequence[dict[str, Any]]) -> list[Patch]:
    """Draw `codes` in the colours of `styles`, and return the legend handles."""
    colors = [style["color"] for style in styles]
    draw_heatmap(ax, codes, cmap=ListedColormap(colors), vmin=-0.5, vmax=len(colors) - 0.5)
    ax.set_axis_off()
    return [Patch(color=color) for color in colors]


def _get_masked_loadings(
    model: Any, block_name: Any, table: pd.DataFrame, components: Sequence[int]
) -> Array:
    """Return the loadings on `components`, with zeros for those that are absent from the block."""
    loadings = np.column_stack([get_component(table, component) for component in components])
    links = getattr(model, "links_", None)
    if links is None or model.shared == "columns":
        return loadings
    block_index = model.block_names_.index(block_name)
    return loadings * links.pattern[block_index, np.subtract(components, 1)]


def _add_colorbar(ax: Axes, mesh: QuadMesh, left: float, label: str, **style: Any) -> None:
    colorbar_ax = ax.inset_axes((left, 0.05, 0.22, 0.025))
    colorbar = ax.figure.colorbar(mesh, cax=colorbar_ax, orientation="horizontal", **style)
    colorbar.set_label(label, size=8)
    colorbar_ax.tick_params(labelsize=7)


def _add_marker_legends(ax: Axes, heatmap_ax: Axes, legends: list[Any]) -> None:
    """Add up to two (handles, labels, title) `legends` to the right of the feature names."""
    apply_fallback_fonts(ax)
    label_width = max(label.get_window_extent().width for label in heatmap_ax.get_yticklabels())
    shift = ScaledTranslation(label_width / ax.figure.dpi + 0.1, 0, ax.figure.dpi_scale_trans)
    for parent, legend, corner in zip((ax, heatmap_ax), legends, ("upper", "lower"), strict=False):
        add_legend(
            parent,
            *legend,
            loc=f"{corner} left",
            bbox_to_anchor=(1, corner == "upper"),
            bbox_transform=ax.transAxes + shift,
        )


def markers(
    model: Any,
    blocks: Any,
    components: Sequence[int] | None = None,
    *,
    count: int = 30,
    color: Any = None,
    data: Any = None,
    max_samples: int = 500,
    ax: Axes | None = None,
) -> Axes:
    """Plot a heat map of the features with the largest loadings, clustering both axes.

    Each feature is preprocessed as in the fit and then standardized. The dendrograms use Ward's
    method on Euclidean distances. Missing values are grey, and are imputed by the mean for the
    clustering. The features were selected on the same samples, so the clusters are no evidence of
    predictive performance.

    Parameters
    ----------
    model : estimator
        A fitted estimator.
    blocks
        The training blocks; for `CompositionalPLS`, ``(x, y)``.
    components : list of int, optional
        1-based component numbers. By default the first six that are not noise.
    count : int
        The approximate number of features, divided equally among the blocks: those with the largest
        loadings on each component. Those that a sparse model did not select are never shown.
    color, data
        As in `scores`, for a colour strip above the samples.
    max_samples : int
        The maximum number of samples; a random subset is shown if there are more.
    ax : Axes, optional
        The axes that contain all panels. By default, a new figure.

    Returns
    -------
    Axes
        The inset axes of the heat map.

    References
    ----------
    Ward (1963), Journal of the American Statistical Association 58, 236-244.

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> len(markers(mbgpu.SCA(2).fit(blocks), blocks, count=10).get_yticklabels())
    10
    """
    loadings = get_feature_weights(model)
    scores = get_sample_scores(model)
    check_has_components(next(iter(loadings.values())))
    if components is None:
        components = list(1 + np.flatnonzero(get_component_kinds(model) != "noise")[:6]) or [1]
    count_per_block = math.ceil(check_count("count", count) / len(loadings))
    feature_indices = {
        name: select_top_features(
            _get_masked_loadings(model, name, table, components), count_per_block
        )
        for name, table in loadings.items()
    }
    max_samples = check_count("max_samples", max_samples)
    _, block_tables, sample_indices = sample_marker_values(
        model, blocks, feature_indices, max_samples
    )
    table = pd.concat(block_tables.values(), axis=1)
    z_scores = ((table - table.mean()) / table.std().replace(0, 1)).to_numpy().T
    colors = assign_sample_colors(model, scores, color, data)

    ax = prepare_axes(ax, (8, 2 + 0.14 * len(z_scores)))
    ax.set_axis_off()
    heatmap_ax = ax.inset_axes((0.125, 0.1, 0.875, 0.765))
    row_order = _draw_dendrogram(
        ax.inset_axes((0, 0.1, 0.1, 0.765)), np.nan_to_num(z_scores), leaves_on_y=True
    )
    column_order = _draw_dendrogram(
        ax.inset_axes((0.125, 0.9, 0.875, 0.1)), np.nan_to_num(z_scores.T), leaves_on_y=False
    )
    z_scores = z_scores[np.ix_(row_order, column_order)]
    mesh = draw_heatmap(heatmap_ax, z_scores, cmap=DIVERGING_COLORMAP, vmin=-2.5, vmax=2.5)
    feature_labels = [shorten_label(name, 24) for name in table.columns[row_order]]
    heatmap_ax.yaxis.tick_right()
    heatmap_ax.set_yticks(range(len(row_order)), feature_labels, fontsize=7)
    heatmap_ax.tick_params(length=0)
    heatmap_ax.spines[:].set_visible(False)
    n_samples = len(colors.codes)
    total_text = f" of {n_samples:,}" if len(sample_indices) < n_samples else ""
    heatmap_ax.set_xlabel(f"{len(sample_indices):,}{total_text} samples", loc="right")
    _add_colorbar(ax, mesh, 0.125, "standard deviations", extend="both")

    legends = []
    sample_order = sample_indices[column_order]
    strip_ax = ax.inset_axes((0.125, 0.87, 0.875, 0.027))
    strip_ax.set_axis_off()
    if colors.continuous_values is not None:
        values = colors.continuous_values[None, sample_order]
        mesh = draw_heatmap(strip_ax, values, cmap=CONTINUOUS_COLORMAP, norm=colors.norm)
        title = "" if colors.title is None else shorten_label(colors.title, 24)
        _add_colorbar(ax, mesh, 0.42, title)
    elif colors.groups:
        handles = _draw_color_strip(strip_ax, colors.codes[None, sample_order], colors.styles)
        legends.append((handles[: len(colors.legend_labels)], colors.legend_labels, colors.title))
    if len(block_tables) > 1:
        feature_counts = [block_table.shape[1] for block_table in block_tables.values()]
        block_codes = np.repeat(range(len(block_tables)), feature_counts)
        styles = list(map(get_block_style, range(len(block_tables))))
        strip_ax = ax.inset_axes((0.103, 0.1, 0.018, 0.765))
        handles = _draw_color_strip(strip_ax, block_codes[row_order, None], styles)
        legends.append((handles, list(block_tables), "block"))
    _add_marker_legends(ax, heatmap_ax, legends)
    apply_fallback_fonts(ax)
    return heatmap_ax
