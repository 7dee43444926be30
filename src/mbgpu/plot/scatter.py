"""Subsampling of scatter plots, and point labels that overlap neither points nor other labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.text import Annotation
from matplotlib.transforms import IdentityTransform
from scipy.spatial.distance import cdist

from mbgpu._types import Array
from mbgpu._validation.arguments import check_count
from mbgpu.estimators.markers import DISPLAY_SEED
from mbgpu.plot.style import shorten_label

_MAX_VECTOR_POINTS = 5000  # Larger scatter plots are rasterized.
_DENSITY_BINS_PER_AXIS = 40
# Candidate offsets of a label from its point. Distances are in typographic points.
_LABEL_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_LABEL_DIRECTIONS = np.column_stack([np.cos(_LABEL_ANGLES), np.sin(_LABEL_ANGLES)])
_LABEL_DISTANCES = (6, 12, 18, 26, 35, 45)


def subsample_points(points: Array, group_codes: Array, max_points: int | None) -> Array:
    """Return the sorted indices of at most `max_points` finite rows of `points`.

    Points are dropped from dense regions, so outliers and small groups are retained.
    """
    finite_indices = np.flatnonzero(np.isfinite(points).all(axis=1))
    if max_points is None or len(finite_indices) <= check_count("max_points", max_points):
        return finite_indices
    points = points[finite_indices]
    group_codes = group_codes[finite_indices]
    ranges = np.ptp(points, axis=0)
    normalized = (points - points.min(axis=0)) / np.where(ranges, ranges, 1)
    x_bins, y_bins = (normalized * _DENSITY_BINS_PER_AXIS).astype(int).T
    bins = x_bins * (_DENSITY_BINS_PER_AXIS + 1) + y_bins
    densities = np.minimum(np.bincount(bins)[bins], np.bincount(group_codes)[group_codes] / 10)
    sort_keys = densities * np.random.default_rng(DISPLAY_SEED).uniform(size=len(points))
    return finite_indices[np.sort(np.argpartition(sort_keys, max_points)[:max_points])]


def get_point_style(n_points: int, size_factor: float = 1) -> dict[str, Any]:
    """Return `Axes.scatter` arguments with a marker size that decreases with `n_points`."""
    size = size_factor * float(np.clip(250 / max(n_points, 1) ** 0.45, 2, 30))
    return {"s": size, "linewidths": 0, "alpha": 0.85, "rasterized": n_points > _MAX_VECTOR_POINTS}


def _sample_segments(start: Array, offsets: Array) -> Array:
    """Return (..., 20, 2) points on the segments from `start` to `start + offsets`."""
    return start + np.linspace(0, 1, 20)[:, None] * offsets[..., None, :]


def _overlaps_any(lower: Array, upper: Array, other_lower: Array, other_upper: Array) -> Array:
    """Return whether each box overlaps any other box. Equal corners represent a point."""
    overlaps = (lower[..., None, :] <= other_upper) & (upper[..., None, :] >= other_lower)
    return (overlaps[..., 0] & overlaps[..., 1]).any(axis=-1)


class _LabelPosition(NamedTuple):
    offset: Array  # From the labelled point to the anchor.
    anchor: Array  # On the boundary of the label's box, as fractions of its width and height.
    box: Array  # The lower and upper corners.


def _find_label_position(
    point: Array, label_size: Array, axes_box: Array, obstacles: Array, label_boxes: Array
) -> _LabelPosition | None:
    """Return the nearest position in `axes_box` that avoids `obstacles` and `label_boxes`.

    All coordinates are in typographic points, and a box is its lower and upper corners.
    """
    search_radius = label_size + _LABEL_DISTANCES[-1] + 5
    neighbors = obstacles[(np.abs(obstacles - point) < search_radius).all(axis=1)]
    is_adjacent = np.hypot(*(neighbors - point).T) < 7
    # Adjacent points make a label ambiguous without a leader line, so skip the shortest distance.
    distances = _LABEL_DISTANCES[int(is_adjacent.sum() > 1) :]
    outward_order = np.argsort(-_LABEL_DIRECTIONS @ (point - axes_box.mean(axis=0)), kind="stable")
    offsets = np.multiply.outer(distances, _LABEL_DIRECTIONS[outward_order]).reshape(-1, 2)
    anchors = (1 - np.sign(offsets.round(9))) / 2
    lower = point + offsets - anchors * label_size
    upper = lower + label_size
    leader_lines = _sample_segments(point, offsets)
    label_corners = label_boxes.transpose(1, 0, 2)
    candidates = np.flatnonzero(
        ((lower >= axes_box[0]) & (upper <= axes_box[1])).all(axis=1)
        & ~_overlaps_any(lower - (3, 1), upper + np.array([3, 1]), *label_corners)
        & ~_overlaps_any(lower - 4, upper + 4, neighbors, neighbors)
        & ~_overlaps_any(leader_lines, leader_lines, *label_corners).any(axis=1)
    )
    if not candidates.size:
        return None
    unobstructed = (
        index
        for index in candidates
        if not (cdist(leader_lines[index], neighbors[~is_adjacent]) < 3).any()
    )
    best = next(unobstructed, candidates[0])
    return _LabelPosition(offsets[best], anchors[best], np.array([lower[best], upper[best]]))


class _LabelLayout(Artist):
    """Positions labels at draw time, when the size of the axes is known."""

    zorder = 0  # Drawn before the labels.

    def __init__(self, ax: Axes, labels: list[Annotation], all_points: Array) -> None:
        super().__init__()
        self.ax = ax
        self.labels = labels
        self.all_points = all_points
        self.leader_lines = LineCollection([], linewidths=0.4, transform=IdentityTransform())
        self.leader_lines.set_figure(ax.figure)
        self.last_view: tuple[float, ...] = ()
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        view = (*self.ax.bbox.bounds, *self.ax.viewLim.bounds, self.ax.figure.dpi)
        if view != self.last_view:
            self.last_view = view
            self._position_labels(renderer)
        self.leader_lines.draw(renderer)

    def _position_labels(self, renderer: Any) -> None:
        ax = self.ax
        pixels_per_point = ax.figure.dpi / 72
        axes_box = ax.bbox.get_points() / pixels_per_point
        rounded_points = (ax.transData.transform(self.all_points) / pixels_per_point).round()
        obstacles = pd.DataFrame(rounded_points).drop_duplicates().to_numpy()
        label_boxes = np.empty((0, 2, 2))
        segments = []
        colors = []
        for label in self.labels:
            label.set_visible(True)
            point = ax.transData.transform(label.xy) / pixels_per_point
            label_size = np.divide(label.get_window_extent(renderer).size, pixels_per_point)
            position = _find_label_position(point, label_size, axes_box, obstacles, label_boxes)
            if position is None or not ax.bbox.contains(*point * pixels_per_point):
                label.set_visible(False)
                continue
            horizontal_index, vertical_index = (2 * position.anchor).astype(int)
            label.set(
                position=position.offset,
                ha=("left", "center", "right")[horizontal_index],
                va=("bottom", "center", "top")[vertical_index],
            )
            label_boxes = np.concatenate([label_boxes, [position.box]])
            if np.hypot(*position.offset) > 1.5 * _LABEL_DISTANCES[0]:
                segments.append(np.array([point, point + position.offset]) * pixels_per_point)
                colors.append(label.get_color())
                obstacles = np.vstack([obstacles, _sample_segments(point, position.offset)])
        self.leader_lines.set(segments=segments, color=colors)


def label_points(
    ax: Axes, points: Array, names: Sequence[Any], colors: Sequence[str], all_points: Array
) -> None:
    """Label `points` in order, at the nearest position that avoids labels and `all_points`.

    A label without such a position is hidden.
    """
    style: Any = {
        "textcoords": "offset points",
        "fontsize": 8,
        "in_layout": False,
        "bbox": {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0},  # Masks lines.
    }
    labels = [
        ax.annotate(shorten_label(name, 24), point, (0, 0), color=color, **style)
        for point, name, color in zip(points, names, colors, strict=True)
    ]
    ax.add_artist(_LabelLayout(ax, labels, all_points))
