"""The self-contained HTML report, and its SVG figures."""

import base64
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from mbgpu import plot
from mbgpu._validation.metadata import is_continuous
from mbgpu.cli.conclusions import format_p_value
from mbgpu.estimators import CompositionalPLS
from mbgpu.estimators.inspection import (
    get_block_names,
    get_component_kinds,
    get_explained_ratios,
    get_feature_weights,
    get_sample_scores,
    has_target,
    is_supervised,
)

type TitledTable = tuple[str, pd.DataFrame]

_MAX_TABLE_ROWS = 40
_MAX_PLOTTED_BLOCKS = 4
_MAX_PLOTTED_POINTS = 2000
_MAX_NEGLIGIBLE_CORRELATION = 0.3  # Between the two components of a correlation circle.
_HALF_WIDTH_INCHES = 5.8
_FULL_WIDTH_INCHES = 11.8
_SVG_NAMESPACE = "http://www.w3.org/2000/svg"
_SVG_RC_PARAMS: Any = {"svg.fonttype": "none", "svg.hashsalt": "mbgpu", "text.usetex": False}


class FigureSpec(NamedTuple):
    caption: str
    draw: Callable[[Figure], Any]
    figsize: tuple[float, float] = (_HALF_WIDTH_INCHES, 4.0)


def _merge_mesh_cells(mesh: ElementTree.Element) -> None:
    """Replace a heat map's paths, one per cell, with one path per colour."""
    paths_by_style = defaultdict(list)
    for cell in mesh:
        x0, y0, _, _, x1, y1 = map(float, re.findall(r"-?[\d.]+", cell.attrib["d"])[:6])
        rectangle = f"M{x0:.1f} {y0:.1f}H{x1:.1f}V{y1:.1f}H{x0:.1f}z"
        paths_by_style[cell.get("style", "")].append(rectangle)
    mesh.clear()
    mesh.set("shape-rendering", "crispEdges")  # Antialiasing would leave gaps between the cells.
    for style, paths in paths_by_style.items():
        ElementTree.SubElement(mesh, f"{{{_SVG_NAMESPACE}}}path", style=style, d="".join(paths))


def _hoist_marker_style(group: ElementTree.Element) -> None:
    """Move the style attribute to `group` if its children are markers with the same style."""
    styles = {child.get("style") for child in group}
    if len(group) > 1 and len(styles) == 1 and all(child.tag.endswith("}use") for child in group):
        group.set("style", styles.pop() or "")
        for child in group:
            child.attrib.pop("style", None)


def render_svg(draw: Callable[[Figure], Any], figsize: tuple[float, float]) -> bytes:
    """Render a figure with `draw` as minified SVG, with text elements for its text."""
    buffer = io.BytesIO()
    # Matplotlib warns of glyphs that its fonts lack, but the browser renders the text.
    with matplotlib.rc_context(_SVG_RC_PARAMS), warnings.catch_warnings(action="ignore"):
        canvas: Any = FigureCanvasSVG(Figure(figsize=figsize, dpi=72, layout="constrained"))
        draw(canvas.figure)
        canvas.print_svg(buffer, metadata={"Date": None})  # `savefig` would draw it twice.
    root = ElementTree.fromstring(buffer.getvalue())
    root.set("text-rendering", "geometricPrecision")  # Text widths then scale linearly.
    for element in list(root.iter()):
        if element.get("id", "").startswith("QuadMesh"):
            _merge_mesh_cells(element)
        elif "style" not in element.attrib:
            _hoist_marker_style(element)
    for element in root.iter():
        element.tail = None
        for name in {"d", "x", "y"} & set(element.attrib):
            truncated = re.sub(r"(\.\d\d)\d+", r"\1", element.attrib[name])
            element.set(name, re.sub(r"\s*([A-Za-z])\s*", r"\1", truncated))
    ElementTree.register_namespace("", _SVG_NAMESPACE)
    return ElementTree.tostring(root, "utf-8")


def _format_column(column: pd.Series) -> pd.Series:
    formatter: Callable[[Any], str] = str
    if str(column.name).startswith("explained in "):
        formatter = "{:.1%}".format
    elif column.name in ("p-value", "adjusted p"):
        formatter = format_p_value
    elif column.dtype.kind == "f":
        formatter = ("{:z.3f}" if 0.01 <= float(column.abs().max()) < 1e5 else "{:.3g}").format
    return column.astype(object).map(formatter, na_action="ignore").where(column.notna(), "")


def write_report(
    path: Path, tables: list[TitledTable], figures: list[FigureSpec], **variables: Any
) -> None:
    """Render the template report.html, with its remaining `variables`, to `path`."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["format_cells"] = lambda table: table.apply(_format_column)
    template = environment.from_string(
        (resources.files("mbgpu.cli") / "report.html").read_text("utf-8")
    )
    images = [
        (
            caption,
            base64.b64encode(render_svg(draw, figsize)).decode(),
            figsize[0] > _HALF_WIDTH_INCHES,
        )
        for caption, draw, figsize in figures
    ]
    html = template.render(tables=tables, figures=images, max_rows=_MAX_TABLE_ROWS, **variables)
    path.write_text(html, "utf-8")


def _define_figure(
    caption: str, plot_function: Callable[..., Any], *arguments: Any, **options: Any
) -> FigureSpec:
    """Return the specification of a figure that `plot_function` draws on its `ax` argument."""
    return FigureSpec(
        caption, lambda figure: plot_function(*arguments, ax=figure.subplots(), **options)
    )


def _select_top_components(model: Any, priorities: pd.Series, n_components: int) -> list[int]:
    """Return the 1-based components with the highest `priorities`; noise components rank last.

    A model with a target ignores `priorities` and uses the order of its components.
    """
    order = np.lexsort(
        [-priorities * (not has_target(model)), get_component_kinds(model) == "noise"]
    )
    return sorted(int(index) + 1 for index in order[:n_components])


def _select_comparison_components(model: Any) -> tuple[int, int]:
    """Return the two components on which to compare the blocks, preferring common ones."""
    is_common = np.char.startswith(get_component_kinds(model), "common")
    priorities = (get_explained_ratios(model) + 1e-3).prod(axis=1) + is_common
    components = _select_top_components(model, priorities, 2)
    return components[0], components[-1]


def _list_score_figures(
    model: Any, blocks: Any, color: Any, component_pairs: list[Any]
) -> Iterator[FigureSpec]:
    n_samples = sum(map(len, get_sample_scores(model).values()))
    has_few_groups = color is not None and not is_continuous(color) and color.nunique() <= 6
    options = {"color": color, "ellipses": has_few_groups and model.n_components_ > 1}

    def format_caption(subject: str, max_points: int) -> str:
        caption = f"Sample scores {subject}."
        if options["ellipses"]:
            caption += " Ellipses cover 95% of a normal distribution fitted to each group."
        if n_samples > max_points:
            caption += f" The {n_samples:,} points are subsampled in dense regions."
        if has_target(model):
            caption += " The scores are fitted to the target, so their relation is overstated."
        return caption

    for pair in component_pairs:
        names = " and ".join(f"C{component}" for component in dict.fromkeys(pair))
        caption = format_caption(f"on {names}", _MAX_PLOTTED_POINTS)
        yield _define_figure(
            caption, plot.scores, model, pair, max_points=_MAX_PLOTTED_POINTS, **options
        )

    n_blocks = len(get_block_names(model))
    n_panels = min(n_blocks, _MAX_PLOTTED_BLOCKS)
    max_points = _MAX_PLOTTED_POINTS // 2

    def draw_block_scores(figure: Figure) -> None:
        axes = figure.subplots(1, n_panels)
        pair = _select_comparison_components(model)
        plot.block_scores(model, blocks, pair, max_points=max_points, axes=axes, **options)

    if n_panels > 1:
        subject = f"each of the first {n_panels} blocks" if n_panels < n_blocks else "each block"
        caption = format_caption(f"from {subject} alone", max_points)
        yield FigureSpec(caption, draw_block_scores, (_FULL_WIDTH_INCHES, 4.0))


def _list_feature_figures(
    model: Any, blocks: Any, color: Any, top_components: list[int]
) -> Iterator[FigureSpec]:
    explained_ratios = get_explained_ratios(model)
    is_noise = get_component_kinds(model) == "noise"
    quantity = "weights" if has_target(model) else "loadings"
    if model.n_components_ > 1:
        pair = _select_comparison_components(model)
        caption = f"Correlations of the features that have the largest {quantity}."
        scores = pd.concat(
            table.iloc[:, np.subtract(pair, 1)] for table in get_sample_scores(model).values()
        )
        correlation = scores.corr().iloc[0, 1]
        if abs(correlation) > _MAX_NEGLIGIBLE_CORRELATION:
            caption += f" The two components correlate at {correlation:.2f}, so angles mislead."
        yield _define_figure(caption, plot.correlation_circle, model, blocks, pair, n_labels=6)
        if isinstance(model, CompositionalPLS):
            caption = "Loadings of both blocks, each block divided by its largest norm."
            yield _define_figure(caption, plot.pls_loadings, model, max_points=_MAX_PLOTTED_POINTS)
    tables = get_feature_weights(model)
    is_per_block = len(tables) > 1
    for name in list(tables)[:_MAX_PLOTTED_BLOCKS]:
        priorities = explained_ratios[name] if is_per_block else explained_ratios.sum(axis=1)
        for component in _select_top_components(model, priorities, 2):
            if is_noise[component - 1] or not tables[name].iloc[:, component - 1].any():
                continue
            caption = f"Largest {quantity} on C{component}{f' in {name}' if is_per_block else ''}."
            yield _define_figure(caption, plot.top_features, model, component, block=name)
    if components := [component for component in top_components if not is_noise[component - 1]]:
        caption = (
            f"The features with the largest {quantity}, standardized and clustered by Ward's "
            "method. They were selected on these samples."
        )
        heatmap = _define_figure(
            caption, plot.markers, model, blocks, components, color=color, max_samples=200
        )
        yield heatmap._replace(figsize=(_FULL_WIDTH_INCHES, 6.0))


def _list_convergence_figures(convergence: Any, result: Any) -> Iterator[FigureSpec]:
    if len(getattr(convergence, "history", ())) > 2:
        yield _define_figure("Convergence.", plot.convergence, result)


def list_fit_figures(
    model: Any, blocks: Any, color: Any, associations: pd.DataFrame, evaluation: Any
) -> Iterator[FigureSpec]:
    """Yield the figures of a fitted estimator. `evaluation` is as in `describe_fit`."""
    if isinstance(model, CompositionalPLS):
        yield _define_figure("Training R2Y and cross-validated Q2.", plot.q2, model)
    if not model.n_components_:
        return
    if is_supervised(model) and getattr(evaluation, "confusion", None) is not None:
        yield _define_figure("Cross-validated confusion matrix.", plot.confusion, evaluation)
    if getattr(model, "tuning_", None) is not None:
        caption = "The minimum error for each number of features. It is optimistically biased."
        yield _define_figure(caption, plot.tuning, model)
    yield _define_figure("Explained variance by block.", plot.explained, model)
    if hasattr(model, "angular_distances_"):
        caption = "Angular distances: the block that dominates each component."
        yield _define_figure(caption, plot.angular_distances, model)
    components = _select_top_components(model, get_explained_ratios(model).sum(axis=1), 6)
    # With an odd number of components, the last is paired with the first.
    pairs = zip(components[::2], components[1::2] + components[:1], strict=False)
    yield from _list_score_figures(model, blocks, color, list(map(sorted, pairs)))
    if not associations.empty:
        caption = "Associations of the components with the metadata."
        yield _define_figure(caption, plot.associations, associations)
    yield from _list_feature_figures(model, blocks, color, components)
    yield from _list_convergence_figures(getattr(model, "convergence_", None), model)


def list_diagonalization_figures(matrices: Any, result: Any) -> Iterator[FigureSpec]:
    """Yield the figures for the `result` of `jadoc` or `ajd`."""
    n_panels = min(len(matrices), 3)

    def draw_matrices(figure: Figure) -> None:
        axes = figure.subplots(2, n_panels)
        plot.matrices(matrices, result, indices=range(n_panels), max_cells=32, axes=axes)

    caption = "Absolute entries before and after, divided by the matrix norm; darker is larger."
    yield FigureSpec(caption, draw_matrices)
    yield from _list_convergence_figures(result.convergence, result)
