"""Colours, fonts, legends and axis titles that the figures share."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.text import Text

from mbgpu.estimators.inspection import (
    format_percent,
    get_component_kinds,
    get_explained_ratios,
    shorten_feature_name,
)

DARK_GREY = "#333333"
GREY = "#999999"
LIGHT_GREY = "#DDDDDD"
# Block colours are dark and sample group colours bright, so that the palettes are disjoint.
_BLOCK_COLORS = (
    "#1F3A6E",
    "#8C510A",
    "#01665E",
    "#7A1F5C",
    "#5B6B1F",
    "#000000",
    "#4B2991",
    "#7F1D1D",
)
# The colour-blind-safe Okabe-Ito palette comes first.
_GROUP_COLORS = (
    "#56B4E9",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#0072B2",
    "#D5C818",
    "#9C8CF0",
    "#8BC34A",
    "#FF8A80",
    "#26C6DA",
    "#E040FB",
    "#C9A27E",
    "#E91E63",
    "#80E0B0",
    "#7C93A8",
)
_MARKERS = "os^Dv"


def _build_colormap(name: str, missing_color: str) -> Colormap:
    """Sample colormap `name` at 41 levels; Matplotlib rasterizes colour bars of 50 or more."""
    return ListedColormap(colormaps[name](np.linspace(0, 1, 41))).with_extremes(bad=missing_color)


CONTINUOUS_COLORMAP = _build_colormap("viridis", LIGHT_GREY)
DIVERGING_COLORMAP = _build_colormap("RdBu_r", GREY)
MAGNITUDE_COLORMAP = _build_colormap("Purples", "white")


def _get_style(colors: Sequence[str], index: int) -> dict[str, Any]:
    marker = _MARKERS[(index + index // len(colors)) % len(_MARKERS)]
    return {"color": colors[index % len(colors)], "marker": marker}


def get_block_style(block_index: int) -> dict[str, Any]:
    return _get_style(_BLOCK_COLORS, block_index)


def get_group_style(group_index: int) -> dict[str, Any]:
    return _get_style(_GROUP_COLORS, group_index)


def prepare_axes(ax: Axes | None, figsize: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None, without top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained", figsize=figsize)[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def shorten_label(name: Any, max_length: int = 32) -> str:
    """Truncate `name` to `max_length` characters, and make it safe for mathtext and XML."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", shorten_feature_name(name))
    if re.search(r"[\u2e80-\ud7ff]", text):  # East Asian characters are twice as wide.
        max_length = max_length * 3 // 5
    if len(text) > max_length:
        suffix_length = max_length * 3 // 8
        text = f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"
    return text.replace("$", r"\$")


def wrap_label(name: Any, max_length: int) -> str:
    """Wrap `name` onto two lines of `max_length` characters if it fits; otherwise shorten it."""
    lines = textwrap.wrap(
        shorten_feature_name(name), max_length, break_long_words=False, break_on_hyphens=False
    )
    if len(lines) != 2 or max(map(len, lines)) > max_length:
        return shorten_label(name, max_length)
    return "\n".join(shorten_label(line, max_length) for line in lines)


def add_legend(
    ax: Axes, handles: Sequence[Any], labels: Sequence[Any], title: Any = None, **layout: Any
) -> None:
    """Add a legend, to the right of `ax` unless `layout` has other `Axes.legend` arguments."""
    is_compact = len(labels) >= 12
    format_label = shorten_label if is_compact else wrap_label
    layout = layout or {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(
        handles,
        [format_label(label, 24) for label in labels],
        title=None if title is None else shorten_label(title, 24),
        frameon=False,
        alignment="left",
        fontsize="small",
        handletextpad=0.4,
        labelspacing=0.2 if is_compact else 0.5,
        **layout,
    )
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):  # The plotted points may be small and transparent.
            handle.set(sizes=[25], alpha=1)


def check_has_components(table: pd.DataFrame) -> None:
    if table.shape[1] == 0:
        raise ValueError("Cannot plot a model with n_components_ = 0: it found only noise.")


def get_component(table: pd.DataFrame, component: int) -> pd.Series:
    """Return the column of `table` for the 1-based `component`."""
    check_has_components(table)
    if not 1 <= component <= table.shape[1]:
        raise ValueError(f"component must be between 1 and {table.shape[1]}, got {component}.")
    return table.iloc[:, component - 1]


def format_component_title(model: Any, component: int) -> str:
    """Return the name and kind of `component`, such as "C1 (common)"."""
    kind = re.sub(r"^common to .{25,}", "partly common", get_component_kinds(model)[component - 1])
    if not kind:
        return f"C{component}"
    return f"C{component} ({shorten_label(kind.replace('|', '/'), 36)})"


def format_axis_title(model: Any, component: int, block: Any = None) -> str:
    """Return the component's title above its explained variance ratio in `block`, or in all."""
    ratios = get_explained_ratios(model).iloc[component - 1]
    if block is not None:
        ratios = ratios[[block]]
    text = ", ".join(
        f"{format_percent(ratio)} of {shorten_label(name, 16)}" for name, ratio in ratios.items()
    )
    if len(text) > 48:
        text = f"{format_percent(ratios.min())} to {format_percent(ratios.max())} of each block"
    return f"{format_component_title(model, component)}\n{text}"


def format_percent_tick(proportion: float, _position: Any) -> str:
    return f"{100 * proportion:.3g}%"


def draw_zero_lines(ax: Axes) -> None:
    for draw_line in (ax.axhline, ax.axvline):
        draw_line(0, color=LIGHT_GREY, linewidth=0.8, zorder=0)


def draw_no_components_message(ax: Axes) -> None:
    ax.text(0.5, 0.5, "only noise: no components", ha="center", transform=ax.transAxes)
    ax.set_xticks([])


def _find_missing_characters(characters: set[str], font_path: Any) -> set[str]:
    font = font_manager.get_font(font_path)
    return {character for character in characters if not font.get_char_index(ord(character))}


def _select_font_families(texts: Iterable[str]) -> list[str]:
    """Return the default font families, then installed ones that cover the rest of `texts`."""
    families = list(rcParams["font.family"])
    characters = {character for text in texts for character in text if character.isprintable()}
    default_path = font_manager.findfont(font_manager.FontProperties())
    missing = _find_missing_characters(characters, default_path)
    # The "Last Resort" font has a placeholder glyph for every character.
    paths = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        if "lastresort" not in font.name.lower().replace(" ", "")
    }
    for name in sorted(paths, key=lambda name: ("Sans" not in name and "Gothic" not in name, name)):
        if not missing:
            break
        try:
            remaining = _find_missing_characters(missing, paths[name])
        except (OSError, RuntimeError):  # Removed since Matplotlib listed it, or not scalable.
            continue
        if remaining != missing:
            families.append(name)
        missing = remaining
    return families


def apply_fallback_fonts(ax: Axes) -> Axes:
    """Add fonts for characters in the figure that the default font lacks, such as Japanese."""
    texts = [text for text in ax.figure.findobj(Text) if not text.get_text().isascii()]
    families = _select_font_families(text.get_text() for text in texts)
    for text in texts:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    return ax
