"""Tests of components, rank estimation and permutation tests."""
