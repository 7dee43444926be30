"""SCA under JAX's tracing, and its gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import get_namespace
from tests.planted import gaussian, with_spectrum
from tests.transforms import check_gradients, check_tracing

pytestmark = pytest.mark.slow

jax = pytest.importorskip("jax")
torch = pytest.importorskip("torch")


def create_sca_function(n_components, shared):
    def compute_outputs(*blocks):
        result = mbgpu.sca(list(blocks), n_components, shared=shared)
        return get_namespace(result.shared).concat(
            [result.shared, *result.specific, result.explained]
        )

    return compute_outputs


def split_into_blocks(matrix, shared):
    return np.array_split(matrix, 2, axis=int(shared == "rows"))


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_traced_sca_matches_eager(rng, shared):
    check_tracing(create_sca_function(3, shared), *split_into_blocks(gaussian(rng, 8, 13), shared))


@pytest.mark.parametrize(
    ("shape", "rank", "shared"),
    [((12, 5), 5, "rows"), ((6, 20), 6, "columns"), ((7, 16), 3, "rows"), ((14, 9), 4, "columns")],
    ids=str,
)
def test_gradients_match_finite_differences(rng, shape, rank, shared):
    matrix = with_spectrum(rng, *shape, np.geomspace(3, 0.3, rank))
    check_gradients(create_sca_function(3, shared), *split_into_blocks(matrix, shared))


def test_components_beyond_rank_are_zero_with_finite_gradients(rng):
    blocks = [
        *split_into_blocks(with_spectrum(rng, 4, 9, [3, 1]) * 1e-25, "rows"),
        np.zeros((4, 2)),
    ]
    compute_outputs = create_sca_function(6, "rows")
    outputs, compute_vjp = jax.vjp(jax.jit(compute_outputs), *blocks)
    assert_allclose(outputs[:, :2], create_sca_function(2, "rows")(*blocks), rtol=1e-3)
    assert outputs.shape[1] == 6
    assert not outputs[:, 2:].any()
    assert all(np.isfinite(x).all() for x in compute_vjp(np.ones_like(outputs)))


def test_complex_gradients_match_finite_differences(rng):
    blocks = [torch.tensor(gaussian(rng, n_rows, 4, complex_valued=True)) for n_rows in (3, 2)]
    inputs = [x.requires_grad_() for x in blocks]
    assert torch.autograd.gradcheck(create_sca_function(2, "columns"), inputs, fast_mode=True)


def test_tied_components_have_no_gradient(rng):
    block = torch.tensor(with_spectrum(rng, 7, 5, [3, 2, 2, 1]), requires_grad=True)
    create_sca_function(1, "rows")(block).sum().backward()
    with pytest.raises(FloatingPointError, match="tie"):
        create_sca_function(2, "rows")(block).sum().backward()
