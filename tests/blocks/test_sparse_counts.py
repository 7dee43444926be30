"""Large sparse counts are measured and centred without being made dense."""

import numpy as np
import pytest
import scipy.sparse

from mbgpu._blocks import Block, validate_linked_blocks
from mbgpu._linalg.centering import center_block


def create_sparse_block(x):
    return validate_linked_blocks([scipy.sparse.csr_array(x)], "columns")[0]


@pytest.mark.parametrize("n_entries", [5, 4096, 10_001])
def test_sparse_norm_includes_every_entry(n_entries):
    x = (np.arange(40_000) < n_entries).reshape(200, 200).astype("float32")
    assert create_sparse_block(x).norm == pytest.approx(n_entries**0.5, 1e-6)


def test_centering_does_not_treat_tied_counts_as_constant(rng, monkeypatch):
    x = rng.poisson(0.1, (20_000, 10)).astype("float32")
    x[:, 0] = np.tile([1, 1, 0, 2], 5000)
    x[-1, 0] += 1
    monkeypatch.delattr(Block, "compute_moments")
    means = center_block(create_sparse_block(x), "x", logratio=False, store_logratios=False).means
    np.testing.assert_allclose(means, x.mean(axis=0, dtype=float), 1e-6)
