"""Alignment, scaling, zero replacement and imputation of blocks."""
