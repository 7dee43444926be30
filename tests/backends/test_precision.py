"""Backend settings, the accuracy of long float32 sums, and device selection."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import mbgpu
from mbgpu._backends import entry_point, get_backend, svd
from mbgpu.simulate import linked_blocks, linked_compositions
from tests.backend import Backend
from tests.calls import CALLS
from tests.planted import orthonormality_error


@pytest.mark.parametrize(("source", "target"), [("torch", "jax"), ("jax", "torch")])
def test_target_backend_settings_apply_to_input_of_another_backend(source, target):
    pytest.importorskip(target)
    blocks = linked_compositions(40, [12, 9], 2)
    to_source_backend = Backend(f"{source}:cpu").put
    actual = mbgpu.SCA(2, backend=target).fit(to_source_backend(blocks))
    expected = mbgpu.SCA(2).fit(blocks)
    assert_allclose(mbgpu.to_numpy(actual.shared_), expected.shared_, atol=1e-13)
    assert_allclose(
        mbgpu.to_numpy(actual.transform(to_source_backend(blocks))), expected.shared_, atol=1e-13
    )
    assert actual.score(to_source_backend(blocks)) == pytest.approx(
        expected.score(blocks), abs=1e-13
    )
    actual = mbgpu.CompositionalPLS(2, backend=target).fit(*to_source_backend(blocks))
    expected = mbgpu.CompositionalPLS(2).fit(*blocks).predict(blocks[0])
    assert_allclose(
        mbgpu.to_numpy(actual.predict(to_source_backend(blocks[0]))), expected, atol=1e-13
    )


def generate_tall_blocks():
    return [(x + 1).astype(np.float32) for x in linked_blocks(10**6, [2, 2], [[1, 1], [1, 0]])]


def check_long_sums(run):
    a, b = generate_tall_blocks()
    float64_blocks = a.astype(float), b.astype(float)
    for shared, blocks in (("rows", [a, b]), ("columns", [a.T.copy(), b.T.copy()])):
        actual = run(mbgpu.sca, blocks, 3, shared=shared)
        expected = mbgpu.sca([x.astype(float) for x in blocks], 3, shared=shared)
        assert_allclose(actual.explained, expected.explained, atol=2e-5)
    assert orthonormality_error(run(mbgpu.gsvd, a, b).u1.astype(float)) < 3e-5
    actual = run(mbgpu.compositional_pls, a, b, 1, compositional="none")
    expected = mbgpu.compositional_pls(*float64_blocks, 1, compositional="none")
    assert_allclose(actual.x_means, expected.x_means, rtol=1e-5)
    assert_allclose(actual.covariances, expected.covariances, rtol=3e-5)
    assert_allclose(actual.r2x, expected.r2x, rtol=3e-5)


def test_float32_sums_are_accurate_over_a_million_rows(backend):
    check_long_sums(backend.run)


def test_float32_sums_are_accurate_with_sequential_products(simulated):
    simulated.sum_sequentially = True
    with simulated:
        check_long_sums(Backend("torch:cpu").run)


def test_sparse_float32_sums_are_accurate_over_a_million_rows(backend):
    if backend.name == "strict":
        pytest.skip("array-api-strict is not a backend= choice")
    blocks = [np.maximum(x, 0) for x in generate_tall_blocks()]
    model = mbgpu.SCA(2, scale=True, backend=backend.name, device=backend.device)
    actual = model.fit([scipy.sparse.csr_array(x) for x in blocks])
    expected = mbgpu.SCA(2, scale=True).fit([x.astype(float) for x in blocks])
    assert_allclose(actual.explained_, expected.explained_, atol=5e-5)


@pytest.mark.parametrize(
    "backend", ["jax:cpu:1", "cupy:cuda:1", "torch:cuda:1", "jax:cuda:1"], indirect=True
)
def test_second_device_matches_numpy(backend):
    for name in ("gsvd", "jadoc", "pls"):
        function, arrays = CALLS[name](0)
        assert_allclose(backend.run(function, *arrays)[0], function(*arrays)[0], atol=1e-5)
    blocks = CALLS["disco"](0)[1]
    expected = mbgpu.DiscoSCA(3).fit(blocks).shared_
    model = mbgpu.DiscoSCA(3).fit(backend.put(blocks))
    assert_allclose(backend.get(model.transform(backend.put(blocks))), expected, atol=1e-9)
    model = mbgpu.DiscoSCA(3, backend=backend.name, device=backend.device)
    assert_allclose(
        model.fit(list(map(scipy.sparse.csr_array, blocks))).shared_, expected, atol=1e-9
    )


def test_mps_device_raises_with_hint():
    for backend in (None, "numpy"):
        with pytest.raises(ValueError, match=r'mps\) is not supported.*device="cpu"'):
            mbgpu.SCA(1, backend=backend, device="mps").fit([np.eye(3)])
    torch = pytest.importorskip("torch")
    with torch._subclasses.FakeTensorMode():
        x = torch.empty((3, 3), device="mps")
    with pytest.raises(ValueError, match=r"mps\) is not supported"):
        mbgpu.gsvd(x, x)


def test_jax_on_cuda_avoids_jacobi_solvers_and_uses_cusparse(monkeypatch):
    jax = pytest.importorskip("jax")
    x = mbgpu.asarray(np.eye(100), "jax")
    adapter = get_backend(x)
    indices = mbgpu.asarray(np.arange(101, dtype=np.int32), "jax")
    monkeypatch.setattr(type(adapter), "is_on_cpu", lambda *_: False)

    @entry_point
    def lower_for_cuda(function, x):
        return jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).as_text()

    assert "cusolver_gesvd_ffi" in lower_for_cuda(lambda x: adapter.svd(x, False), x)
    assert "algorithm = 1 : ui8" in lower_for_cuda(
        adapter.eigh, x[:8, :8]
    )  # 0 would choose Jacobi.
    assert_allclose(entry_point(svd)(x)[1], 1)

    def multiply_sparse(x):
        return adapter.build_csr_matmat(x[0], indices[:-1], indices, x.shape)(x)

    # Without JAX's CUDA plugin this primitive, which always takes cuSPARSE, cannot be lowered.
    assert "csr_matmat" in entry_point(lambda x: str(jax.make_jaxpr(multiply_sparse)(x)))(x)
