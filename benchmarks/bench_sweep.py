"""Shapes, spectra and dtypes that nothing was tuned on, each compared with a peer."""

from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

import mbgpu
from benchmarks import checks, peers, workloads
from mbgpu.simulate import linked_blocks, linked_compositions, similar_matrices


@pytest.mark.parametrize(
    "shape",
    [
        (12, 9, 5, 1),
        (130, 70, 24, 1),
        (200_000, 100_000, 20, 1),
        (700, 700, 700, 1),
        (700, 700, 700, 1e6),
        (1_500, 1_500, 1_500, 1),
        (400, 400, 600, 1),
        (300, 5_000, 600, 1),
        (8_000, 8_000, 300, 1e10),
    ],
    ids=str,
)
def test_gsvd(case, shape):
    case.skip_if_ill_conditioned(shape[3])
    a, b = workloads.draw_gsvd_pair(*shape, seed=3)
    workloads.time_gsvd(case, "GSVD", "({:,} + {:,}) x {:,}, condition {:g}".format(*shape), a, b)
    if case.compares_peers:
        peers.time_easygsvd(case, a, b)


@pytest.mark.parametrize("kind", ["generic", "a tenth tied, a tenth deficient"])
def test_gsvd_batch(case, kind):
    """The error is the largest of LAPACK's test ratios."""
    rng = np.random.default_rng(3)
    a = rng.standard_normal((10_000, 20, 8))
    b = rng.standard_normal((10_000, 15, 8))
    if kind != "generic":
        a[::10] = np.linalg.qr(a[::10])[0] @ np.linalg.qr(b[::10])[1]
        a[1::10, :, 5:] = a[1::10, :, :3]
        b[1::10, :, 7] = b[1::10, :, 2]
    result = case.time("GSVD", f"10,000 pairs of (20 + 15) x 8, {kind}", mbgpu.gsvd, a, b)
    u1, u2, c, s, v = (
        checks.to_host_double(x) for x in (result.u1, result.u2, result.c, result.s, result.v)
    )
    ratios = []
    for block, u, values in ((a, u1, c[:, None]), (b, u2, s[:, None])):
        residual_norm, block_norm, orthonormality_error = (
            np.linalg.matrix_norm(x, ord=1)
            for x in ((u * values) @ v.mT - block, block, u.mT @ u - np.eye(8) * (values > 0))
        )
        ratios += [
            residual_norm / block_norm / block.shape[1],
            orthonormality_error / block.shape[1],
        ]
    case.check_error(np.max(ratios) / np.finfo(case.dtype).eps, 20)
    if case.compares_peers and (module := peers.import_optional("easygsvd")) and kind == "generic":
        case.time_peer("easygsvd, looped", lambda: list(map(module.gsvd, a, b)))
    if case.compares_peers and (lapack := peers.import_optional("gsvd4py")):
        case.time_peer(
            "LAPACK ggsvd3, looped", lambda: list(map(partial(lapack.gsvd, mode="econ"), a, b))
        )


def test_gsvd_for_tikhonov(case):
    points = np.linspace(0, 1, 500)
    a = np.exp(-0.5 * ((points[:, None] - points) / 0.03) ** 2)
    b = np.diff(np.eye(500), 2, axis=0)
    workloads.time_gsvd(case, "GSVD", "blur and second difference, 500 points", a, b)
    if case.compares_peers:
        peers.time_easygsvd(case, a, b)


def test_gsvd_values_alone(case):
    a, b = workloads.draw_gsvd_pair(20_000, 10_000, 500)
    values = case.time("GSVD", "values alone, (20,000 + 10,000) x 500", mbgpu.gsvdvals, a, b)
    case.check_error(
        np.abs(checks.to_host_double(values) / mbgpu.gsvd(a, b).values - 1).max(), 1e-12
    )


@pytest.mark.parametrize("kind", ["complex", "wide"])
def test_gsvd_beyond_easygsvd(case, kind):
    a, b = workloads.draw_gsvd_pair(*((1_000, 800, 150) if kind == "complex" else (60, 40, 1_500)))
    if kind == "complex":
        a = a + 1j * a[::-1]
        b = b + 1j * b[::-1]
    workloads.time_gsvd(case, "GSVD", f"{kind}, ({len(a):,} + {len(b):,}) x {a.shape[1]:,}", a, b)
    if case.compares_peers and (module := peers.import_optional("gsvd4py")):
        case.time_peer("LAPACK ggsvd3", lambda: module.gsvd(a, b, mode="econ"))


@pytest.mark.parametrize(
    ("shape", "n_components", "decay"),
    [
        ((20, 30), 2, 1),
        ((100_000, 200), 6, 0.5),
        ((3_000, 3_000), 10, 1),
        ((3_000, 3_000), 20, 0),
        ((400, 20_000), 20, 1),
        ((400, 20_000), 20, 4),
        ((3_000, 3_000), 20, 4),
    ],
    ids=str,
)
def test_sca(case, shape, n_components, decay):
    case.skip_if_ill_conditioned(n_components**decay)
    rng = np.random.default_rng(3)
    min_dimension = min(shape)
    scaled_rotation = (
        np.linalg.qr(rng.standard_normal((min_dimension, min_dimension)))[0]
        / np.arange(1, min_dimension + 1)[:, None] ** decay
    )
    concatenated = rng.standard_normal((max(shape), min_dimension)) @ scaled_rotation
    blocks = [
        x.copy() for x in np.hsplit(concatenated if shape[0] >= shape[1] else concatenated.T, 2)
    ]
    name = f"{shape[0]:,} x {shape[1]:,}, R = {n_components}, values falling as j^-{decay}"
    scores = case.time(
        "SCA", name, lambda *x: mbgpu.sca(x, n_components, shared="rows"), *blocks
    ).shared
    case.check_error(checks.compute_subspace_residual(blocks, scores), 1e-9)
    if case.compares_peers:
        peers.time_truncated_svds(case, blocks, n_components, exact=True)


@pytest.mark.parametrize(("n_blocks", "n_components"), [(3, 6), (9, 6), (2, 20), (9, 20)])
def test_disco(case, n_blocks, n_components):
    pattern = np.random.default_rng(3).uniform(size=(n_blocks, n_components)) < 0.5
    pattern[0] |= ~pattern.any(axis=0)
    pattern[:, 0] = True
    blocks = linked_blocks(300, [18_000 // n_blocks] * n_blocks, pattern)
    result = workloads.time_decomposition(
        case,
        "DISCO",
        f"{n_blocks} blocks, 300 x 18,000, R = {n_components}",
        mbgpu.disco,
        blocks,
        n_components,
    )
    assert sorted(mbgpu.to_numpy(result.pattern).T.tolist()) == sorted(pattern.T.tolist())
    if case.compares_peers:
        peers.time_thin_svd(case, blocks)


@pytest.mark.parametrize(
    ("method", "n_components"),
    [("hogsvd", 6), ("hogsvd", None), ("sca_ind", 6), ("common_factors", 6)],
)
@pytest.mark.parametrize("shape", [(300, 6_000, 3), (20_000, 80, 3), (200, 1_000, 9)], ids=str)
def test_other_components(case, method, n_components, shape):
    n_samples, n_features, n_blocks = shape
    pattern = np.random.default_rng(3).uniform(size=(n_blocks, 6)) < 0.6
    pattern[0] |= ~pattern.any(axis=0)
    blocks = linked_blocks(n_samples, [n_features] * n_blocks, pattern)
    name = f"{n_blocks} blocks of {n_samples:,} x {n_features:,}, R = {n_components or 'all'}"
    function = getattr(mbgpu, method)
    result = case.time(method, name, lambda *x: function(x, n_components, shared="rows"), *blocks)
    case.check_error(
        checks.compute_least_squares_error(blocks, result), 1e-4 if method == "sca_ind" else 1e-10
    )
    if case.compares_peers and method != "common_factors":
        peers.time_thin_svd(case, blocks)
    elif case.compares_peers and n_samples < n_features:  # Otherwise its matrices would take 10 GB.
        peers.time_authors_jadoc(case, np.stack([block @ block.T for block in blocks]))
        case.record.pop("peer_error", None)


@pytest.mark.parametrize("shape", [(50_000, 6), (2_000, 20), (500, 50)], ids=str)
def test_rotate_to_target(case, shape):
    rng = np.random.default_rng(3)
    weights = 1.0 * (rng.uniform(size=shape) < 0.4)
    true_loadings = rng.standard_normal(shape) * (1.1 - weights)
    matrix = true_loadings @ np.linalg.qr(rng.standard_normal((shape[1],) * 2))[0]
    name = "{:,} x {}, 24 starts".format(*shape)
    result = case.time("rotate_to_target", name, mbgpu.rotate_to_target, matrix, weights)
    case.check_error(result.loss / np.sum((weights * true_loadings) ** 2), 1.001)
    if case.compares_peers:
        peers.time_majorization(case, matrix, weights, np.sum((weights * true_loadings) ** 2))


def test_log_ratios(case):
    x = linked_compositions(2_000, [5_000, 2], 4)[0]
    z = checks.clr(x)
    case.check_error(
        np.abs(checks.to_host_double(case.time("clr", "2,000 x 5,000", mbgpu.clr, x)) - z).max(),
        1e-13,
    )
    if case.compares_peers:
        case.time_peer("NumPy, in place", lambda: checks.clr(x))


def test_inverse_log_ratios(case):
    z = checks.clr(linked_compositions(2_000, [5_000, 2], 4)[0])
    proportions = checks.to_host_double(
        case.time("clr_inverse", "2,000 x 5,000", mbgpu.clr_inverse, z)
    )
    case.check_error(np.abs(proportions / softmax(z, axis=1) - 1).max(), 1e-13)
    if case.compares_peers:
        case.time_peer("SciPy's softmax", lambda: softmax(z, axis=1))


@pytest.mark.parametrize("kind", ["tiny", "200 matrices", "two matrices", "complex", "steep"])
def test_jadoc(case, kind):
    n_matrices, size = {"tiny": (3, 8), "200 matrices": (200, 64), "two matrices": (2, 400)}.get(
        kind, (6, 200)
    )
    matrices = similar_matrices(
        n_matrices, size, 0.98 if kind == "steep" else 0.6, 3, complex_valued=kind == "complex"
    )
    if kind == "steep":
        matrices = (matrices + 0.1 * np.eye(size)) / np.outer(*[np.arange(1, size + 1)] * 2)
    peer_residual = peers.time_authors_jadoc(case, matrices) if case.compares_peers else None
    workloads.time_jadoc(
        case,
        "JADOC",
        f"{kind}, N = {size}, K = {n_matrices}",
        matrices,
        peer_residual and peer_residual * 1.05,
    )


@pytest.mark.parametrize(
    ("shape", "n_components"),
    [
        ((30, 6, 5), 2),
        ((200_000, 30, 20), 5),
        ((1_500, 1_500, 1_500), 10),
        ((3_000, 8_000, 5), 4),
        ((200, 3_000, 400), 20),
    ],
    ids=str,
)
def test_pls(case, shape, n_components):
    x, y = linked_compositions(shape[0], shape[1:], 4, seed=3)
    workloads.time_pls(
        case,
        "PLS",
        "{:,} x ({:,}, {:,}), {} components".format(*shape, n_components),
        x,
        y,
        n_components,
    )
    if case.compares_peers:
        peers.time_pls(case, x, y, n_components)
