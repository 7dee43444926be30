"""Validation of arguments, and alignment of labelled input. Only the alignment imports pandas."""
