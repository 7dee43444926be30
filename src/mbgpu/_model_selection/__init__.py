"""Splits, selection of `n_components`, grid search and resampling."""
