"""Results are invariant to scale, order and storage if the components are well separated."""

import numpy as np
import pytest
from scipy import sparse

import mbgpu
from tests.planted import tolerance
from tests.properties.draws import Sampler, assert_close, orient_blocks, to_double

N_COMPONENTS = 3
REAL_METHODS = ("disco", "sca_ind", "compositional_pls")
METHODS = ("gsvd", "adapted gsvd", "sca", "hogsvd", "common_factors", *REAL_METHODS)


class Case:
    """Random blocks with shared columns, and the method `name` that decomposes them."""

    def __init__(self, name, seed):
        self.name = name
        self.sampler = Sampler(seed, real=name in REAL_METHODS)
        sampler = self.sampler
        self.shared = sampler.choose("rows", "columns")
        if name == "compositional_pls":
            self.shared = "rows"
            part_counts = [sampler.draw_dimension(6), sampler.draw_dimension(6)]
            self.blocks = [
                block.T
                for block in sampler.draw_compositions(sampler.draw_dimension(6), part_counts)
            ]
        elif name in ("gsvd", "adapted gsvd"):
            self.shared = "columns"
            self.blocks = sampler.draw_linked_blocks(2, N_COMPONENTS)
        else:
            self.blocks = sampler.draw_linked_blocks(sampler.choose(2, 3), N_COMPONENTS)
        # JADOC's default tolerance is above rounding error.
        is_iterative = name == "common_factors"
        self.tol = tolerance(sampler.dtype, 1e-3 if is_iterative else 1e-8, 1e-2)

    def compute_terms(self, blocks, convert=lambda x: x):
        """Return each block's rank-one terms as (component, row, column). Signs cancel in them."""
        inputs = [convert(block) for block in orient_blocks(blocks, self.shared)]
        if self.name == "compositional_pls":
            result = mbgpu.compositional_pls(*inputs, N_COMPONENTS)
            shared = result.x_scores
            specific = [result.x_weights, result.y_weights]
        elif self.name in ("gsvd", "adapted gsvd"):
            result = mbgpu.gsvd(*inputs, rank=None if self.name == "gsvd" else N_COMPONENTS)
            u1, u2, c, s, v = map(
                mbgpu.to_numpy, (result.u1, result.u2, result.c, result.s, result.v)
            )
            shared = v.conj()
            specific = [u1 * c, u2 * s]
        else:
            shared, specific, *_ = getattr(mbgpu, self.name)(
                inputs, N_COMPONENTS, shared=self.shared
            )
        shared, *specific = (to_double(mbgpu.to_numpy(matrix)) for matrix in (shared, *specific))
        return [np.einsum("ih,jh->hij", matrix, shared) for matrix in specific]

    def assert_terms_match(self, actual, *, ordered=True):
        actual, expected = (
            np.concatenate(x, axis=1) for x in (actual, self.compute_terms(self.blocks))
        )
        if not ordered:
            actual, expected = (
                x[np.argsort(np.linalg.norm(x, axis=(1, 2)))] for x in (actual, expected)
            )
        assert_close(actual, expected, self.tol)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", METHODS)
def test_result_is_invariant_to_common_scale(name, seed):
    case = Case(name, seed)
    scale = case.sampler.draw_scale()
    actual = case.compute_terms(
        [case.sampler.cast(to_double(block) * scale) for block in case.blocks]
    )
    case.assert_terms_match(
        [terms / (1 if name == "compositional_pls" else scale) for terms in actual]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", METHODS)
def test_result_is_invariant_to_row_and_column_order(name, seed):
    case = Case(name, seed)
    permute = case.sampler.rng.permutation
    column_order = permute(case.blocks[0].shape[1])
    row_orders = [permute(len(x)) for x in case.blocks]
    actual = case.compute_terms(
        [x[order][:, column_order] for x, order in zip(case.blocks, row_orders, strict=True)]
    )
    case.assert_terms_match(
        [
            x[:, np.argsort(order)][..., np.argsort(column_order)]
            for x, order in zip(actual, row_orders, strict=True)
        ]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", METHODS[:-1])
def test_result_is_invariant_to_block_order(name, seed):
    case = Case(name, seed)
    case.assert_terms_match(case.compute_terms(case.blocks[::-1])[::-1], ordered=False)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", METHODS)
def test_result_is_invariant_to_storage_formats(name, seed):
    da = pytest.importorskip("dask.array")
    case = Case(name, seed)
    sampler = case.sampler

    def to_dask(x):
        return da.from_array(x, chunks=[max(sampler.draw_count(n), n // 3) for n in x.shape])

    converters = [np.asfortranarray, sparse.csr_array, sparse.csc_matrix, sparse.coo_array]
    with mbgpu.memory_budget(sampler.choose(2**20, 1e8)):
        actual = case.compute_terms(
            case.blocks, lambda x: sampler.choose(*converters, mbgpu.stream, to_dask)(x)
        )
    case.assert_terms_match(actual)


@pytest.mark.parametrize("name", ["adapted gsvd", "disco", "common_factors", "compositional_pls"])
def test_backends_match_numpy_at_extreme_scales(backend, name):
    case = Case(name, 1)
    for scale in (1e-150, 1e150) if case.sampler.is_double else (1e-24, 1e24):
        actual = case.compute_terms(
            [case.sampler.cast(to_double(block) * scale) for block in case.blocks], backend.put
        )
        case.assert_terms_match(
            [terms / (1 if name == "compositional_pls" else scale) for terms in actual]
        )
