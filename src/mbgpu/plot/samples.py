"""Score plots of the samples."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from mbgpu._types import Array
from mbgpu._validation.metadata import align_sample_values, is_continuous
from mbgpu._validation.names import are_names_in, format_names
from mbgpu.estimators import CompositionalPLS
from mbgpu.estimators.inspection import get_block_scores, get_sample_scores, get_training_labels
from mbgpu.plot.scatter import get_point_style, label_points, subsample_points
from mbgpu.plot.style import (
    CONTINUOUS_COLORMAP,
    DARK_GREY,
    LIGHT_GREY,
    add_legend,
    apply_fallback_fonts,
    draw_zero_lines,
    format_axis_title,
    get_block_style,
    get_component,
    get_group_style,
    prepare_axes,
    shorten_label,
)

_MAX_COLORED_GROUPS = 16
_MAX_LABELED_SAMPLES = 300


class SampleColors(NamedTuple):
    """The colour encoding of the samples: by `continuous_values` if set, otherwise by group.

    `codes` index `groups` and `styles`. The code `len(groups)` marks all remaining samples.
    """

    codes: Array
    groups: list[Any]
    styles: list[dict[str, Any]]
    title: Any = None
    continuous_values: Array = None

    @property
    def legend_labels(self) -> list[Any]:
        if self.groups and (self.codes == len(self.groups)).any():
            return [*self.groups, "other or unknown"]
        return self.groups

    @property
    def norm(self) -> Normalize:
        values = self.continuous_values
        return Normalize(float(np.nanmin(values)), float(np.nanmax(values)))


def assign_sample_colors(
    model: Any, tables: dict[Any, pd.DataFrame], color: Any, data: Any
) -> SampleColors:
    """Resolve the `color` and `data` arguments of `scores` for the rows of the score `tables`."""
    if color is None:
        color = get_training_labels(model)
    if color is None:
        codes = np.repeat(np.arange(len(tables)), list(map(len, tables.values())))
        if len(tables) == 1:
            return SampleColors(codes, [], [{"color": DARK_GREY}])
        return SampleColors(codes, list(tables), list(map(get_block_style, range(len(tables)))))
    values = align_sample_values(color, data, [table.index for table in tables.values()], "color")
    if is_continuous(values):
        numbers = values.to_numpy(float, na_value=np.nan)
        codes = np.isnan(numbers).astype(int)
        return SampleColors(codes, [], [{"color": LIGHT_GREY}], values.name, numbers)
    counts = values.value_counts()
    groups = list(counts.index[counts > 0][:_MAX_COLORED_GROUPS])
    if isinstance(values.dtype, pd.CategoricalDtype):
        groups = [category for category in values.cat.categories if category in groups]
    else:
        groups.sort(key=lambda group: (isinstance(group, str), group))
    codes = pd.Index(groups, dtype=object).get_indexer(values.astype(object))
    styles = [*map(get_group_style, range(len(groups))), {"color": LIGHT_GREY}]
    return SampleColors(np.where(codes < 0, len(groups), codes), groups, styles, values.name)


def _build_ellipse(points: Array, coverage: float, color: str) -> Ellipse:
    """Return the ellipse with probability `coverage` under a Gaussian fitted to `points`."""
    variances, eigenvectors = np.linalg.eigh(np.cov(points.T))
    width, height = 2 * np.sqrt(-2 * np.log1p(-coverage) * variances.clip(0))
    angle = np.degrees(np.arctan2(eigenvectors[1, 0], eigenvectors[0, 0]))
    return Ellipse(
        points.mean(axis=0),
        width,
        height,
        angle=angle,
        fc=(color, 0.07),
        ec=color,
        lw=1,
        zorder=0.5,
    )


def _get_coordinates(table: pd.DataFrame, components: tuple[int, int]) -> Array:
    """Return (n_samples, 2) coordinates. With a single component, x is the sample index."""
    if table.shape[1] == 1:
        return np.column_stack([np.arange(len(table)), table])
    return np.column_stack([get_component(table, component) for component in components])


def _draw_samples(
    ax: Axes, points: Array, colors: SampleColors, ellipses: float, max_points: int | None
) -> list[Any]:
    """Draw `points`, and return the legend handles or the single mappable for a colour bar."""
    coverage = 0.95 if ellipses is True else ellipses
    if coverage and not 0 < coverage < 1:
        raise ValueError(f"ellipses must be a bool or a float in (0, 1), got {ellipses!r}.")
    indices = subsample_points(points, colors.codes, max_points)
    codes = colors.codes[indices]
    style = get_point_style(len(indices))
    draw_zero_lines(ax)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if colors.continuous_values is not None:
        ax.scatter(*points[indices[codes == 1]].T, color=LIGHT_GREY, **style)
        values = colors.continuous_values[indices]
        style |= {"c": values, "cmap": CONTINUOUS_COLORMAP, "norm": colors.norm}
        return [ax.scatter(*points[indices].T, **style)]
    handles = []
    for code, group_style in enumerate(colors.styles[: len(colors.legend_labels) or 1]):
        drawn_points = points[indices[codes == code]]
        is_group = code < len(colors.groups)
        z_offset = is_group + 1 / (2 + len(drawn_points))  # Small groups are drawn on top.
        handles.append(ax.scatter(*drawn_points.T, zorder=1 + z_offset, **style | group_style))
        group_points = points[(colors.codes == code) & np.isfinite(points).all(axis=1)]
        if coverage and len(group_points) > 3 and (is_group or not colors.groups):
            ax.add_patch(_build_ellipse(group_points, coverage, group_style["color"]))
    ax.autoscale_view()
    return handles


def _add_legend_or_colorbar(axes: list[Axes], handles: list[Any], colors: SampleColors) -> None:
    if colors.continuous_values is not None:
        title = "" if colors.title is None else shorten_label(colors.title)
        axes[-1].figure.colorbar(handles[0], ax=axes, label=title)
    elif colors.groups:
        add_legend(axes[-1], handles, colors.legend_labels, colors.title)


def _set_axis_titles(ax: Axes, model: Any, components: tuple[int, int], block: Any = None) -> None:
    if model.n_components_ == 1:
        ax.set(xlabel="sample", ylabel=format_axis_title(model, 1, block))
    else:
        xlabel, ylabel = (format_axis_title(model, component, block) for component in components)
        ax.set(xlabel=xlabel, ylabel=ylabel)


def _select_labeled_samples(labels: Any, sample_names: pd.Index, points: Array) -> Array:
    """Return the indices of the samples to label. A count selects by Mahalanobis distance."""
    if labels is False:
        return np.empty(0, int)
    is_finite = np.isfinite(points).all(axis=1)
    if not isinstance(labels, int | np.integer):
        requested_names = pd.Index([labels] if isinstance(labels, str) else labels)
        unknown_names = requested_names[~are_names_in(requested_names, sample_names)]
        if len(unknown_names):
            raise ValueError(
                f"labels contains unknown sample names: {format_names(unknown_names)}."
            )
        return np.flatnonzero(are_names_in(sample_names, requested_names) & is_finite)
    centered = points - points[is_finite].mean(axis=0)
    distances = np.sum(centered @ np.linalg.pinv(np.cov(points[is_finite].T)) * centered, axis=1)
    max_labels = _MAX_LABELED_SAMPLES if labels is True else labels
    return np.argsort(-distances)[: min(max_labels, is_finite.sum())]


def scores(
    model: Any,
    components: tuple[int, int] = (1, 2),
    *,
    color: Any = None,
    data: Any = None,
    ellipses: bool | float = False,
    labels: Any = False,
    max_points: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the samples' scores on two components, titled with their kind and explained variance.

    Parameters
    ----------
    model : estimator
        A fitted estimator. For PLS the scores are those of the first block, and for `BlockPLSDA`
        and `BlockPLS` the mean over the blocks.
    components : (int, int)
        1-based component numbers. A model's only component is plotted against the sample index.
    color : array-like or str, optional
        A label or a number for each sample; a Series is matched by sample name. Or the name of a
        column of `data`. By default a classifier's labels, or for shared columns the blocks.
    data : DataFrame, AnnData or MuData, optional
        The table with the column that `color` names.
    ellipses : bool or float
        For each group of four or more samples, draw the ellipse that has this probability under a
        normal distribution fitted to it. True means 0.95. It is no confidence region for the mean.
    labels : bool, int or list
        Label all samples (up to 300), this number of the most outlying ones, or the listed ones. A
        label that would overlap a point or another label is omitted.
    max_points : int, optional
        The maximum number of points; dense regions are subsampled. More than 5,000 points are
        rasterized in a vector file.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> model = mbgpu.DiscoSCA(2).fit(linked_blocks(40, [30, 20], [[1, 1], [1, 0]]))
    >>> ax = scores(model, color=["treated", "control"] * 20, ellipses=True, labels=3)
    """
    tables = get_sample_scores(model)
    table = pd.concat(tables.values())
    points = _get_coordinates(table, components)
    colors = assign_sample_colors(model, tables, color, data)
    label_indices = _select_labeled_samples(labels, table.index, points)
    ax = prepare_axes(ax)
    handles = _draw_samples(ax, points, colors, ellipses, max_points)
    _add_legend_or_colorbar([ax], handles, colors)
    _set_axis_titles(ax, model, components)
    if len(label_indices):
        ax.margins(0.12)
        names = list(table.index[label_indices])
        label_points(ax, points[label_indices], names, [DARK_GREY] * len(names), points)
    return apply_fallback_fonts(ax)


def block_scores(
    model: Any,
    blocks: Any = None,
    components: tuple[int, int] = (1, 2),
    *,
    color: Any = None,
    data: Any = None,
    ellipses: bool | float = False,
    max_points: int | None = None,
    axes: Any = None,
) -> Any:
    """Plot the scores computed from each block separately, with one panel per block.

    Parameters
    ----------
    model : estimator
        A fitted estimator.
    blocks : optional
        The training blocks. Only unsupervised models with shared rows require them. Their panels
        sum to `scores` and share axis limits, so a block without a component has a narrow range.
    components, color, data, ellipses, max_points
        As in `scores`.
    axes : sequence of Axes, optional
        One for each block, or for the first few. By default, a new figure.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> block_scores(mbgpu.DiscoSCA(2).fit(blocks), blocks).shape
    (2,)
    """
    block_tables, has_common_scale = get_block_scores(model, blocks)
    sample_tables = get_sample_scores(model)
    block_points = [_get_coordinates(table, components) for table in block_tables.values()]
    colors = assign_sample_colors(model, sample_tables, color, data)
    n_blocks = len(block_tables)
    if axes is None:
        from matplotlib import pyplot

        n_rows = math.ceil(n_blocks / 4)
        n_columns = min(n_blocks, 4)
        figure = pyplot.figure(layout="constrained", figsize=(3.5 * n_columns + 1.3, 3.6 * n_rows))
        axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_blocks)]
    axes = np.ravel(axes)[:n_blocks]
    row_offset = 0
    for ax, name, points in zip(axes, block_tables, block_points, strict=False):
        if len(sample_tables) > 1:  # The blocks have different samples.
            padded_points = np.full((len(colors.codes), 2), np.nan)
            padded_points[row_offset : row_offset + len(points)] = points
            row_offset += len(points)
            points = padded_points
        handles = _draw_samples(prepare_axes(ax), points, colors, ellipses, max_points)
        _set_axis_titles(ax, model, components, name)
        if isinstance(model, CompositionalPLS) and ax is not axes[0]:
            # R2Y is explained by the x scores, so omit it from the panel of the y scores.
            ax.set(xlabel=ax.get_xlabel().split("\n")[0], ylabel=ax.get_ylabel().split("\n")[0])
        ax.set_title(shorten_label(name, 24))
        if has_common_scale and ax is not axes[0]:
            ax.sharex(axes[0])
            ax.sharey(axes[0])
            ax.autoscale()
    _add_legend_or_colorbar(list(axes), handles, colors)
    apply_fallback_fonts(axes[0])
    return axes
