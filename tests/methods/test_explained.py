"""A block's explained fractions add up to its fit, whether or not the terms are orthogonal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.methods.components import split_fit
from tests.planted import gaussian, in_precision, tolerance
from tests.properties.draws import compute_norm, orient_blocks, to_double


def generate_oblique_blocks(rng, complex_valued=False):
    """Return blocks with unequal norms and correlated components. Block 0 lacks the last one."""

    def generate_correlated_columns(n_rows):
        return gaussian(rng, n_rows, 4, complex_valued=complex_valued) @ (np.eye(4) + 0.7)

    shared = generate_correlated_columns(11) * [1, 0.7, 0.4, 0.2]
    block_weights = [[1, 1, 1, 0], [0.3, 1, 3, 2], [5, 1, 9, 20]]
    return [
        (generate_correlated_columns(14) * x) @ shared.T + 0.3 * gaussian(rng, 14, 11)
        for x in block_weights
    ]


def compute_expected_fits(blocks, shared, specific):
    pairs = zip(blocks, specific, strict=True)
    return [
        1 - (compute_norm(x - to_double(factor) @ shared.T) / compute_norm(x)) ** 2
        for x, factor in pairs
    ]


@pytest.mark.parametrize("method", ["sca", "disco", "hogsvd", "sca_ind", "common_factors"])
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_explained_fractions_sum_to_block_fit(dtype, rng, method, shared):
    blocks = [block.astype(dtype) for block in generate_oblique_blocks(rng)]
    result = getattr(mbgpu, method)(orient_blocks(blocks, shared), 3, shared=shared)
    assert result.explained.min() >= 0
    expected = compute_expected_fits(blocks, *result[:2])
    assert_allclose(result.explained.sum(axis=1), expected, atol=tolerance(dtype, 1e-6, 1e-4))


@pytest.mark.parametrize("complex_valued", [False, True])
def test_full_rank_hogsvd_fractions_sum_to_one(backend, dtype, rng, complex_valued):
    blocks = [in_precision(block, dtype) for block in generate_oblique_blocks(rng, complex_valued)]
    result = backend.run(mbgpu.hogsvd, blocks, shared="columns")
    assert_allclose(result.explained.sum(axis=1), 1, atol=tolerance(dtype))


@pytest.mark.parametrize("n_components", [3, None])
def test_gsvd_fractions_sum_to_block_fit(rng, n_components):
    blocks = generate_oblique_blocks(rng)[:2]
    model = mbgpu.GSVD(n_components, shared="columns", center=False, weighting="none").fit(blocks)
    assert_allclose(
        model.explained_.sum(axis=1), compute_expected_fits(blocks, model.shared_, model.specific_)
    )


def test_split_fit_divides_overlap_between_oblique_terms_only():
    terms = np.array([[2, 0, 0], [1, 1, 0], [0, 0, 3], [0, 0, 0]])
    assert_allclose(split_fit(terms @ terms.T), [4 + 4 * 4 / 6, 2 + 4 * 2 / 6, 9, 0])
    assert_allclose(split_fit(terms @ terms.T, 0.5).sum(), 0.5)


def test_split_fit_is_nonnegative_for_cancelling_terms():
    terms = np.array([[-1, -1], [1.5, 0], [0, 1.5]])
    assert_allclose(split_fit(terms @ terms.T), [0, 0.25, 0.25])
