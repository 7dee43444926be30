"""Scales, constant features and sample counts that must not change an estimator's result."""

import numpy as np
import pytest
import scipy.sparse

import mbgpu
from tests.planted import tolerance
from tests.properties.draws import Sampler, assert_close


def to_zarr(x):
    return pytest.importorskip("zarr").array(x)


def make_related_blocks(rng, n_samples=40):
    x = rng.normal(size=(n_samples, 3)) @ rng.normal(size=(3, 6))
    x += 0.3 * rng.normal(size=x.shape)
    return x, x[:, :4] + rng.normal(size=(n_samples, 4))


def make_count_blocks(rng):
    """Return sequencing counts of a typical depth, and a block of smaller counts."""
    return [
        rng.poisson(rng.gamma(1, scale, shape))
        for scale, shape in [(5000, (200, 500)), (50, (200, 30))]
    ]


def test_unweighted_sca_of_float32_counts_matches_float64(rng):
    blocks = make_count_blocks(rng)
    float32_model = mbgpu.SCA(2, weighting="none").fit(
        [block.astype("float32") for block in blocks]
    )
    float64_model = mbgpu.SCA(2, weighting="none").fit(blocks)
    assert_close(float32_model.explained_, float64_model.explained_, 1e-3)
    assert_close(float32_model.specific_[0], float64_model.specific_[0], 1e-3)


def test_pls_estimator_reports_noncompositional_blocks_in_input_scale(rng):
    x, y = (block.astype("float32") for block in make_count_blocks(rng))
    model = mbgpu.CompositionalPLS(2, compositional="none").fit(x, y)
    result = mbgpu.compositional_pls(x, y, 2, compositional="none")
    assert_close(model.covariances_, result.covariances, 2e-4)
    assert_close(model.x_scores_, result.x_scores, 2e-4)
    assert_close(model.y_loadings_, result.y_loadings, 2e-4)


def test_scaling_ignores_constant_feature_with_many_samples(backend, rng, dtype):
    x = rng.normal(size=(100_000, 3)).astype(dtype)
    padded = np.insert(x, 3, 0.1, axis=1)
    model = mbgpu.SCA(2, scale=True).fit([backend.put(padded)])
    assert not mbgpu.to_numpy(model.specific_[0])[3].any()


def test_scaling_without_centering_ignores_constant_feature(rng):
    padded = np.insert(make_related_blocks(rng)[0], 6, 1000, axis=1)
    assert not mbgpu.SCA(2, center=False, scale=True).fit([padded]).specific_[0][6].any()


@pytest.mark.parametrize(("dtype", "constant"), [("float32", 1e6), ("float64", 1.7e15)])
def test_large_constant_feature_leaves_explained_ratios_unchanged(rng, dtype, constant):
    x, y = (block.astype(dtype) for block in make_related_blocks(rng))
    actual = mbgpu.SCA(2).fit([np.insert(x, 6, constant, axis=1), y])
    assert_close(actual.explained_, mbgpu.SCA(2).fit([x, y]).explained_, tolerance(dtype))


@pytest.mark.parametrize("seed", range(10))
def test_scaling_is_invariant_to_feature_scales(seed):
    sampler = Sampler(seed, real=True)
    x = make_related_blocks(sampler.rng)[0]
    scales = [sampler.draw_scale() ** 0.25 for _ in x.T]
    actual = mbgpu.SCA(2, scale=True).fit([sampler.cast(x * scales)])
    assert_close(
        actual.shared_, mbgpu.SCA(2, scale=True).fit([x]).shared_, tolerance(sampler.dtype)
    )


@pytest.mark.parametrize(
    ("dtype", "other_scale", "tiny_scale"),
    [
        ("float32", 1, 1e-21),
        ("float32", 1, 1e-24),
        ("float32", 1, 1e-33),
        ("float32", 1e20, 1e-4),
        ("float64", 1, 1e-170),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, to_zarr])
def test_scaling_preserves_tiny_feature(rng, dtype, other_scale, tiny_scale, convert):
    x, y = make_related_blocks(rng)
    x = np.insert(x, [6, 6], [0, 3], axis=1)
    scaled = convert((x * np.where(np.arange(8) % 7, other_scale, tiny_scale)).astype(dtype))
    model, expected = (mbgpu.SCA(2, scale=True).fit([block]) for block in (scaled, x))
    assert_close(model.specific_[0], expected.specific_[0], tolerance(dtype))
    assert_close(model.transform([scaled]), expected.shared_, tolerance(dtype))
    pls = mbgpu.CompositionalPLS(2, compositional="none", scale=True)
    actual = pls.fit(scaled, y.astype(dtype)).predict(scaled)
    assert_close(actual, pls.fit(x, y).predict(x), tolerance(dtype))


def test_scaling_preserves_tiny_feature_on_every_backend(backend, rng):
    x = make_related_blocks(rng)[0]
    model = mbgpu.SCA(2, scale=True).fit([backend.put((x * [1e-24, *[1] * 5]).astype("float32"))])
    assert_close(mbgpu.to_numpy(model.shared_), mbgpu.SCA(2, scale=True).fit([x]).shared_, 1e-4)


@pytest.mark.parametrize("part_counts", [[8], [10, 8], [30, 12]])
def test_auto_n_components_excludes_closure_effects(part_counts):
    blocks = Sampler(1, real=True).draw_compositions(100, part_counts, n_factors=2)
    assert mbgpu.SCA("auto", compositional=True).fit(blocks).n_components_ == 2


def test_imputation_converges_in_part_that_is_otherwise_zero():
    first, second = np.split(Sampler(1, real=True).draw_compositions(40, [8])[0], 2)
    first[:, 0] = 0
    first[0, 0] = np.nan
    model = mbgpu.SCA(2, shared="columns", compositional=True).fit([first, second])
    assert_close(model.transform([first, second])[0], model.specific_[0], 1e-5)


@pytest.mark.parametrize("n_samples", [600, 5000])
def test_constant_feature_adds_no_pls_component(backend, rng, dtype, n_samples):
    x = rng.normal(size=(n_samples, 2))
    y = np.exp(x @ rng.normal(size=(2, 4)) + rng.normal(size=(n_samples, 4)))
    padded = np.insert(x, 0, 7.1, axis=1).astype(dtype)
    with pytest.warns(mbgpu.RankWarning, match="only 2"):
        actual = backend.run(mbgpu.compositional_pls, padded, y.astype(dtype), 3, "x", "y")
    assert_close(actual.r2y, mbgpu.compositional_pls(x, y, 2, "x", "y").r2y, tolerance(dtype))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e25), ("float32", 1e-25), ("float64", 1e160)]
)
def test_score_is_scale_invariant(rng, dtype, scale):
    x = make_related_blocks(rng)[0]
    actual, expected = (mbgpu.SCA(2).fit([z]).score([z]) for z in ((x * scale).astype(dtype), x))
    assert_close(actual, expected, tolerance(dtype))


@pytest.mark.parametrize("name", ["SCA", "GSVD", "HOGSVD", "CommonFactors"])
@pytest.mark.parametrize("mean", [100, 1e6])
def test_rounding_error_of_large_means_adds_no_component(rng, name, mean):
    blocks = [rng.normal(mean, size=(40, width)) for width in (300, 200)]
    with pytest.warns(mbgpu.RankWarning, match="only 39"):
        getattr(mbgpu, name)(40).fit(blocks)
    assert name == "SCA" or getattr(mbgpu, name)(None).fit(blocks).n_components_ == 39
