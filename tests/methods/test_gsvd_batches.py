"""The GSVD in fixed shapes: batches, tracing, gradients and the programs that JAX compiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from tests.backend import Backend
from tests.gsvd_pairs import (
    DTYPES,
    compute_lapack_ratios,
    generate_lapack_pairs,
    skip_on_jax_unless,
)
from tests.planted import gaussian, orthonormal, with_spectrum
from tests.transforms import check_gradients, compilations

SHAPES = [(20, 15, 8), (5, 30, 8), (6, 7, 8), (4, 3, 20), (3, 2, 1), (0, 4, 3)]


def generate_test_batch(rng, shape, dtype):
    """Stack LAPACK's pairs with tied, graded, rank-deficient, zero and unequally scaled ones."""
    m, p, n = shape
    is_complex = "complex" in dtype
    pairs = list(generate_lapack_pairs(rng, shape, dtype))

    def generate_matrix(n_rows, n_columns):
        return gaussian(rng, n_rows, n_columns, complex_valued=is_complex)

    for possible_angles in ([0, 0.3, 0.6, np.pi / 2], [1e-13, 1e-6, 0.7, np.pi / 2 - 1e-9], [0.5]):
        for condition in (1, 1e3):
            angles = np.sort(rng.choice(possible_angles, n))
            right = with_spectrum(rng, n, n, np.geomspace(1, 1 / condition, n))
            left = [orthonormal(rng, max(n_rows, n), n, is_complex)[:n_rows] for n_rows in (m, p)]
            pairs.append((left[0] * np.cos(angles) @ right, left[1] * np.sin(angles) @ right))
    right = generate_matrix(5, n)
    pairs += [
        (generate_matrix(m, 3) @ right[:3], generate_matrix(p, 3) @ right[2:]),
        (generate_matrix(m, 1) @ right[:1], generate_matrix(p, n)),
        (np.zeros((m, n)), generate_matrix(p, n)),
        (1e-12 * generate_matrix(m, n), 1e12 * generate_matrix(p, n)),
        (np.eye(m, n), np.eye(p, n)[:, ::-1]),
    ]
    return [np.stack(blocks).astype(dtype) for blocks in zip(*pairs, strict=True)]


def assert_batch_is_accurate(a, b, result):
    for index, pair in enumerate(zip(a, b, strict=True)):
        fields = [field[index] for field in result]
        n_components = np.count_nonzero(fields[2] + fields[3])
        assert not any(field[..., n_components:].any() for field in fields)
        truncated = type(result)(*(field[..., :n_components] for field in fields))
        assert compute_lapack_ratios(*pair, truncated).max() < 20


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_batch_keeps_lapack_ratios(backend, rng, shape, dtype):
    a, b = generate_test_batch(rng, shape, dtype)
    result = backend.run(mbgpu.gsvd, a, b)
    assert result.v.shape == (len(a), shape[2], min(shape[2], shape[0] + shape[1]))
    assert_batch_is_accurate(a, b, result)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_low_rank_block_in_a_batch_is_as_accurate_as_alone(backend, rng, dtype):
    """The second pair pads the first one's rank-1 block, whose stack is ill-conditioned."""
    b = gaussian(rng, 2, 7, 8)
    row = gaussian(rng, 7) @ b[0] + 1e-3 * gaussian(rng, 8)
    a = np.stack([np.outer(gaussian(rng, 6), row), gaussian(rng, 6, 5) @ gaussian(rng, 5, 8)])
    a = a.astype(dtype)
    b = b.astype(dtype)
    assert_batch_is_accurate(a, b, backend.run(mbgpu.gsvd, a, b))


def generate_large_batch(rng, shape, dtype):
    """Return enough pairs that a GPU uses the factorizations in `_backends.batched`."""
    batches = [generate_test_batch(rng, shape, dtype) for _ in range(28)]
    return [np.concatenate(blocks) for blocks in zip(*batches, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_large_batch_keeps_lapack_ratios_on_simulated_device(
    simulated, monkeypatch, rng, shape, dtype
):
    # With 0, `eigh` is the portable Jacobi method too, as in a GSVD on CuPy.
    monkeypatch.setattr("mbgpu._backends.torch_backend.TorchBackend.max_batched_eigh_size", 0)
    a, b = generate_large_batch(rng, shape, dtype)
    assert_batch_is_accurate(a, b, Backend("torch:cpu").run(mbgpu.gsvd, a, b))


@pytest.mark.parametrize("backend", ["cupy:cuda", "torch:cuda", "jax:cuda"], indirect=True)
@pytest.mark.parametrize(("shape", "dtype"), [(SHAPES[2], "float64"), (SHAPES[3], "complex128")])
def test_large_batch_keeps_lapack_ratios_on_gpu(backend, rng, shape, dtype):
    a, b = generate_large_batch(rng, shape, dtype)
    assert_batch_is_accurate(a, b, backend.run(mbgpu.gsvd, a, b))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 15, 8), (4, 3, 20), (40, 36, 34)], ids=str)
def test_launch_count_does_not_grow_with_batch_size(simulated, rng, shape):
    launch_counts = []
    for batch_size in (272, 544):
        pair = [mbgpu.asarray(gaussian(rng, batch_size, m, shape[2]), "torch") for m in shape[:2]]
        simulated.operations = 0
        with simulated:
            mbgpu.gsvd(*pair)
        launch_counts.append(simulated.operations)
    assert launch_counts[1] < 1.2 * launch_counts[0]


@pytest.mark.slow
def test_traced_float32_batch_keeps_lapack_ratios(rng):
    jax = pytest.importorskip("jax")
    a, b = generate_test_batch(rng, SHAPES[2], "float32")
    assert_batch_is_accurate(a, b, jax.tree.map(np.asarray, jax.jit(jax.vmap(mbgpu.gsvd))(a, b)))


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("options", [{}, {"rank": 3}, {"rcond": 0.3}], ids=str)
def test_batch_matches_separate_calls(backend, rng, shape, options):
    skip_on_jax_unless(backend, shape == SHAPES[0])
    a = gaussian(rng, 2, 3, *shape[::2])
    b = gaussian(rng, 3, *shape[1:])
    a[1, 1] = a[1, 1, :, :3] @ b[1, :3]
    b[2] = b[2, :, :2] @ b[2, :2]

    def compute_outputs(a, b):
        result = mbgpu.gsvd(a, b, **options)
        return [*result, result.x(), mbgpu.gsvdvals(a, b, **options)]

    batch = backend.run(compute_outputs, a, b)
    for index in np.ndindex(2, 3):
        for batched, single in zip(batch, compute_outputs(a[index], b[index[1]]), strict=True):
            n_components = single.shape[-1]
            assert_allclose(batched[index][..., :n_components], single, atol=1e-9)
            assert not batched[index][..., n_components:].any()


def test_zero_pair_in_batch_has_no_components():
    result = mbgpu.gsvd([np.zeros((2, 2)), np.eye(2)], [[0, 0]])
    assert not any(x[0].any() for x in [*result, result.x()])
    assert result.c[1].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((3, 4, 2)), np.ones((2, 4, 2)), "do not broadcast"),
        (np.ones((3, 4, 2)), np.ones((3, 4, 5)), "same columns"),
        (np.ones((3, 4, 2)), np.ones(2), "their shapes are"),
        (np.ones((0, 4, 2)), np.ones((4, 2)), "have no entries"),
        (np.eye(2), [np.eye(2), [[1, np.nan], [0, 1]]], r"b\[1\] has nan at row 0, column 1"),
    ],
)
def test_invalid_batch_raises(a, b, message):
    with pytest.raises(ValueError, match=message):
        mbgpu.gsvd(a, b)


def test_labelled_tables_are_not_paired_by_position():
    table = pytest.importorskip("pandas").DataFrame(np.eye(2), columns=["x", "y"])
    with pytest.raises(TypeError, match="not matched by name"):
        mbgpu.gsvd([table, table], table[["y", "x"]])


def test_square_form_of_batch_raises():
    with pytest.raises(ValueError, match="one pair"):
        mbgpu.gsvd(np.ones((2, 2, 2)), np.eye(2)).square()


def compute_flattened_gsvd(a, b, **options):
    result = mbgpu.gsvd(a, b, **options)
    xp = mbgpu._backends.get_namespace(result.v)
    fields = [*result[:5], result.angular_distances, result.x()]
    return xp.concat([xp.reshape(x, (-1,)) for x in fields])


def check_torch_gradients(function, *arrays):
    """Check PyTorch only: JAX uses the same formulas, and takes seconds to compile each case."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_adapted_gsvd_gradients_match_finite_differences(rng):
    check_gradients(
        lambda a, b: compute_flattened_gsvd(a, b, rank=4), gaussian(rng, 2, 9), gaussian(rng, 5, 9)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "rank"), [((9, 7, 4), None), ((3, 2, 7), None), ((8, 5, 6), 4)], ids=str
)
def test_gradients_of_all_fields_match_finite_differences(rng, shape, rank):
    pair = (gaussian(rng, n_rows, shape[2]) for n_rows in shape[:2])
    check_torch_gradients(lambda a, b: compute_flattened_gsvd(a, b, rank=rank), *pair)


@pytest.mark.slow
def test_complex_batch_gradients_match_finite_differences(rng):
    a, b = (gaussian(rng, *shape, complex_valued=True) for shape in ((2, 2, 4), (5, 4)))
    check_torch_gradients(compute_flattened_gsvd, a, b)


@pytest.mark.slow
def test_rank_deficient_gradients_match_finite_differences(rng):
    def compute_leading_terms(left_a, left_b, right):
        result = mbgpu.gsvd(left_a @ right[:3], left_b @ right[1:])
        return result.v[:, :4] * result.c[:4]

    check_torch_gradients(
        compute_leading_terms, gaussian(rng, 8, 3), gaussian(rng, 7, 3), gaussian(rng, 4, 6)
    )


@pytest.mark.slow
def test_tied_values_have_gradients_and_their_vectors_have_none(rng):
    a = gaussian(rng, 6, 3)
    check_torch_gradients(lambda a, b: (mbgpu.gsvdvals(a, b) ** 2).sum(), a, 2 * a)
    torch = pytest.importorskip("torch")
    result = mbgpu.gsvd(torch.tensor(a, requires_grad=True), torch.tensor(2 * a))
    with pytest.raises(FloatingPointError, match="no gradient"):
        result.u1.sum().backward()


ROUTES = {
    "tall": (900, 700, 20, 1),
    "ill-conditioned": (900, 700, 20, 1e12),
    "square": (150, 150, 150, 1),
    "short": (8, 900, 20, 1e9),
    "wide": (12, 10, 3000, 1e9),
    "centred": (900, 700, 20, 1e9),
    "adapted": (900, 700, 20, 1),
    "batch": (20, 15, 8, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_first_jax_call_compiles_few_programs(rng, route):
    jax = pytest.importorskip("jax")
    *row_counts, n_columns, condition = ROUTES[route]
    n_components = min(n_columns, sum(row_counts))
    right = with_spectrum(
        rng, n_components, n_columns, np.geomspace(1, 1 / condition, n_components)
    )
    right -= (route == "centred") * right.mean(axis=1, keepdims=True)
    batch_shape = [3] * (route == "batch")
    pair = [
        mbgpu.asarray(gaussian(rng, *batch_shape, m, n_components) @ right, "jax")
        for m in row_counts
    ]
    jax.clear_caches()
    with compilations() as programs:
        mbgpu.gsvd(*pair, rank=3 if route == "adapted" else None)
    assert len(programs) <= 12, programs
