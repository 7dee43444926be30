"""Plots of fitted models. Each function draws on `ax`, or on a new figure, and returns the axes."""

from mbgpu.plot.diagnostics import angular_distances, convergence, explained, matrices, q2, tuning
from mbgpu.plot.features import correlation_circle, loadings, pls_loadings, top_features
from mbgpu.plot.heatmaps import associations, confusion, markers
from mbgpu.plot.samples import block_scores, scores

__all__ = [
    "angular_distances",
    "associations",
    "block_scores",
    "confusion",
    "convergence",
    "correlation_circle",
    "explained",
    "loadings",
    "markers",
    "matrices",
    "pls_loadings",
    "q2",
    "scores",
    "top_features",
    "tuning",
]
