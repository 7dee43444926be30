"""Plots of the features' loadings and correlations."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from mbgpu._types import Array
from mbgpu.estimators.inspection import (
    get_feature_weights,
    get_pls_tables,
    has_target,
    is_supervised,
)
from mbgpu.estimators.markers import sample_marker_values, select_top_features
from mbgpu.plot.scatter import get_point_style, label_points, subsample_points
from mbgpu.plot.style import (
    DARK_GREY,
    GREY,
    LIGHT_GREY,
    add_legend,
    apply_fallback_fonts,
    draw_zero_lines,
    format_axis_title,
    format_component_title,
    get_block_style,
    get_component,
    prepare_axes,
    shorten_label,
)

_MAX_CORRELATION_SAMPLES = 5000


def _get_block_loadings(model: Any, block: Any, component: int) -> tuple[pd.Series, str, str]:
    """Return the loadings of `block` on `component`, their axis title and their colour."""
    tables = get_feature_weights(model)
    name = next(iter(tables)) if block is None else block
    if name not in tables:
        raise ValueError(f"block must be one of {', '.join(map(repr, tables))}, got {block!r}.")
    values = get_component(tables[name], component)
    quantity = "weight" if has_target(model) else "loading"
    title = format_component_title(model, component)
    if len(tables) == 1:
        return values, f"{quantity} on {title}", DARK_GREY
    color = get_block_style(list(tables).index(name))["color"]
    separator = "\n" if "(" in title else " "
    return values, f"{quantity} in {shorten_label(name, 24)}{separator}on {title}", color


def loadings(
    model: Any, component: int = 1, *, block: Any = None, n_labels: int = 8, ax: Axes | None = None
) -> Axes:
    """Plot one block's loadings against the feature index, and label the largest.

    Parameters
    ----------
    model : estimator
        A fitted estimator. For a supervised model, its weights are plotted.
    component : int
        The 1-based component number.
    block : optional
        A block's name; by default the first.
    n_labels : int
        The number of features to label. Labels that would overlap are omitted.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> model = mbgpu.SCA(2).fit(linked_blocks(40, [30, 20], [[1, 1], [1, 0]]))
    >>> ax = loadings(model, 1, block=1, n_labels=3)
    """
    values, title, color = _get_block_loadings(model, block, component)
    ax = prepare_axes(ax)
    points = np.column_stack([np.arange(len(values)), values])
    top_indices = select_top_features(values, n_labels)
    ax.scatter(*points.T, color=color, **get_point_style(len(points)))
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set(xlabel="feature", ylabel=title)
    ax.margins(y=0.2)
    names = list(values.index[top_indices])
    label_points(ax, points[top_indices], names, [DARK_GREY] * len(names), points)
    return apply_fallback_fonts(ax)


def top_features(
    model: Any, component: int = 1, *, block: Any = None, count: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot one block's largest loadings as bars in the block's colour.

    Parameters
    ----------
    model, component, block, ax
        As in `loadings`.
    count : int
        The maximum number of features. Those that a sparse model did not select are never shown.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> model = mbgpu.SCA(2).fit(linked_blocks(40, [30, 20], [[1, 1], [1, 0]]))
    >>> len(top_features(model, 1, count=5).patches)
    5
    """
    values, title, color = _get_block_loadings(model, block, component)
    ax = prepare_axes(ax)
    top_values = values.iloc[select_top_features(values, count)].sort_values()
    n_bars = len(top_values)
    ax.barh(np.arange(n_bars), top_values, min(0.7, n_bars / 10), color=color)
    ax.axvline(0, color=DARK_GREY, linewidth=0.6)
    ax.set_ylim(-0.7, n_bars - 0.3)
    ax.set_yticks(np.arange(n_bars), list(map(shorten_label, top_values.index)), fontsize=8)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.set_xlabel(title)
    if top_values.empty:
        ax.text(0.5, 0.5, "no feature of this block", ha="center", transform=ax.transAxes)
    return apply_fallback_fonts(ax)


def _select_labeled_features(points: Array, n_labels: int | None) -> Array:
    """Return the indices of the `points` farthest from the origin, alternating over 4 sectors."""
    if n_labels is None:
        n_labels = 12 if len(points) <= 30 else 8
    is_in_sector = np.round(np.arctan2(*points.T) / (np.pi / 2))[:, None] % 4 == np.arange(4)
    norms = np.hypot(*points.T)[:, None]
    return select_top_features(norms * is_in_sector * (norms > norms.max(initial=0) / 3), n_labels)


def _draw_features(
    ax: Axes, coordinates: dict[Any, pd.DataFrame], n_labels: int | None, max_points: int | None
) -> None:
    """Draw each block's (n_features, 2) `coordinates`. Label priority alternates over blocks."""
    n_features = sum(map(len, coordinates.values()))
    max_block_points = max_points and max(max_points // len(coordinates), 1)
    handles = []
    labels = []
    drawn_points = []
    for block_index, table in enumerate(coordinates.values()):
        points = table.to_numpy(float)
        top_indices = _select_labeled_features(points, n_labels)
        indices = subsample_points(points, np.zeros(len(points), int), max_block_points)
        indices = np.union1d(indices, top_indices)
        style = get_point_style(min(n_features, max_points or n_features), 0.7)
        style |= get_block_style(block_index)
        style["alpha"] = 0.5 if len(indices) > 200 else 0.9
        handles.append(ax.scatter(*points[indices].T, **style))
        drawn_points.append(points[indices])
        labels += [
            (rank, points[index], table.index[index], style["color"])
            for rank, index in enumerate(top_indices)
        ]
    draw_zero_lines(ax)
    if len(coordinates) > 1:
        layout = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
        add_legend(ax, handles, list(coordinates), ncols=min(len(coordinates), 3), **layout)
    if labels:
        _, positions, names, colors = zip(*sorted(labels, key=lambda label: label[0]), strict=True)
        label_points(ax, positions, names, colors, np.vstack(drawn_points))
    apply_fallback_fonts(ax)


def _select_components(table: pd.DataFrame, components: tuple[int, int]) -> pd.DataFrame:
    return pd.concat([get_component(table, component) for component in components], axis=1)


def _prepare_unit_axes(ax: Axes | None, model: Any, components: tuple[int, int]) -> Axes:
    """Return titled axes with equal aspect whose limits contain the unit circle."""
    ax = prepare_axes(ax)
    ticks: Array = np.linspace(-1, 1, 5)
    xlabel, ylabel = (format_axis_title(model, component) for component in components)
    ax.set(xlabel=xlabel, ylabel=ylabel, xticks=ticks, yticks=ticks)
    ax.set(xlim=(-1.6, 1.6), ylim=(-1.25, 1.25), aspect="equal")
    return ax


def pls_loadings(
    model: Any,
    components: tuple[int, int] = (1, 2),
    *,
    n_labels: int | None = None,
    max_points: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot both blocks' loadings on two components of a `CompositionalPLS`.

    Each block is divided by its largest loading norm, so compare directions and not lengths.

    Parameters
    ----------
    model : CompositionalPLS
        A fitted estimator.
    components : (int, int)
        1-based component numbers.
    n_labels : int, optional
        The number of longest loadings to label per block. Labels that would overlap are omitted.
    max_points : int, optional
        The approximate maximum number of points; dense regions are subsampled.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_compositions
    >>> ax = pls_loadings(mbgpu.CompositionalPLS(2).fit(*linked_compositions(30, [6, 5], 2)))
    """
    tables = get_pls_tables(model, "loadings")
    # Proportional to the norms of the x scores, which a saved model may omit.
    score_norms = np.sqrt(model.result_.r2x) / np.linalg.norm(next(iter(tables.values())), axis=0)
    coordinates = {}
    for name, table in tables.items():
        points = _select_components(table * score_norms, components)
        norms = np.linalg.norm(points, axis=1)
        coordinates[name] = points[norms > 0] / norms.max()  # Dropped parts have zero loadings.
    ax = _prepare_unit_axes(ax, model, components)
    _draw_features(ax, coordinates, n_labels, max_points)
    return ax


def correlation_circle(
    model: Any,
    blocks: Any = None,
    components: tuple[int, int] = (1, 2),
    *,
    count: int = 50,
    n_labels: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the features' correlations with two components.

    Features near the unit circle are well explained by the two components. Among those, adjacent
    features correlate positively, opposite ones negatively, and perpendicular ones weakly. The
    inner circle has radius 0.5. This interpretation requires uncorrelated components, which a GSVD
    or HO-GSVD does not guarantee.

    Parameters
    ----------
    model : estimator
        A fitted estimator.
    blocks : optional
        The training blocks; for `CompositionalPLS`, ``(x, y)``. At most 5,000 random samples are
        used. `BlockPLSDA` and `BlockPLS` do not require them: they store each block's correlations
        with that block's scores.
    components : (int, int)
        1-based component numbers.
    count : int
        The number of features per block: those with the largest loadings on either component.
        Those that a sparse model did not select are never shown.
    n_labels : int, optional
        The number of features to label per block. Labels that would overlap are omitted.
    ax : Axes, optional
        By default, a new figure.

    Returns
    -------
    Axes

    References
    ----------
    González, Lê Cao, Davis and Déjean (2012), Visualising associations between paired 'omics' data
    sets, BioData Mining 5, 19.

    Examples
    --------
    >>> import mbgpu
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(40, [30, 20], [[1, 1], [1, 0]])
    >>> ax = correlation_circle(mbgpu.DiscoSCA(2).fit(blocks), blocks, n_labels=2)
    """
    feature_indices = {
        name: select_top_features(_select_components(table, components), count)
        for name, table in get_feature_weights(model).items()
    }
    if is_supervised(model):
        tables = model.correlation_tables()
        correlations = {
            name: _select_components(tables[name].iloc[indices], components)
            for name, indices in feature_indices.items()
        }
    else:
        scores, tables, _ = sample_marker_values(
            model, blocks, feature_indices, _MAX_CORRELATION_SAMPLES
        )
        score_columns = [get_component(scores, component) for component in components]
        with np.errstate(invalid="ignore", divide="ignore"):  # A feature may be constant.
            correlations = {
                name: pd.concat(map(table.corrwith, score_columns), axis=1).fillna(0)
                for name, table in tables.items()
            }
    ax = _prepare_unit_axes(ax, model, components)
    for radius, color in ((1, GREY), (0.5, LIGHT_GREY)):
        ax.add_patch(Circle((0, 0), radius, fill=False, color=color, linewidth=0.8, zorder=0))
    ax.set(
        xlabel=f"correlation with {ax.get_xlabel()}", ylabel=f"correlation with {ax.get_ylabel()}"
    )
    _draw_features(ax, correlations, n_labels, None)
    return ax
