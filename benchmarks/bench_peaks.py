"""The single cells of `bench_cells` with 40,000 chromatin peaks."""

import pytest

from benchmarks.bench_cells import compare_with_arpack


@pytest.mark.parametrize("method", ["sca", "SCA", "DiscoSCA"])
def test_genes_and_peaks(case, method):
    compare_with_arpack(case, "peaks", method)
