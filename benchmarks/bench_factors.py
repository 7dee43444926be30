"""A few common factors of large blocks, compared with the full basis; and a small fit."""

import numpy as np
import pytest

import mbgpu
from mbgpu._backends.diagnostics import time_call
from mbgpu.simulate import linked_blocks

PATTERN = np.array([[1, 1, 1, 0, 1], [1, 1, 0, 1, 0], [1, 0, 1, 0, 0]])


@pytest.mark.parametrize(
    ("n_samples", "n_signals"), [(200, 5), (2_000, 5), (2_000, 3), (20_000, 5)], ids=str
)
def test_five_common_factors(case, n_samples, n_signals):
    """The error is the largest angle, in degrees, from the full basis's signal factors."""
    blocks = linked_blocks(n_samples, [1_500, 800, 400], PATTERN[:, :n_signals], seed=7)
    name = f"5 components, {n_signals} planted, {n_samples:,} x 2,700"
    truncated = case.time(
        "common_factors", name, lambda *x: mbgpu.common_factors(x, 5, shared="rows"), *blocks
    )
    assert truncated.convergence.converged
    if case.compares_peers and (n_samples, n_signals) == (2_000, 5):
        seconds, full = time_call(lambda: mbgpu.common_factors(blocks, shared="rows"))
        case.record.update(peer="the whole basis", peer_seconds=seconds)
        cosines = np.abs(np.sum(truncated.shared * full.shared[:, :5], axis=0))
        case.check_error(np.degrees(np.arccos(min(cosines.min(), 1))), 0.5)


def test_a_small_fit(case):
    blocks = linked_blocks(60, [6_000, 4_000], PATTERN[:2, :4], seed=7)
    fit = mbgpu.CommonFactors(4).fit
    model = case.time("CommonFactors", "60 x 10,000, R = 4", lambda *x: fit(x), *blocks)
    assert model.convergence_.converged
