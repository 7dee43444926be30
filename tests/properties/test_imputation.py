"""The default imputation converges in every component, even for ill-conditioned data."""

import numpy as np
import pytest

import mbgpu
from mbgpu._preprocessing import imputation, pipeline
from mbgpu._solvers.incomplete import MaskedEntries
from tests.planted import congruence, gaussian, tolerance


def make_ill_conditioned_blocks(rng, kind, dtype):
    """Return complete blocks of a known rank, copies with missing entries, and that rank."""
    strengths = np.geomspace(1, tolerance(dtype, 1e-6, 1e-3) if kind == "fast decay" else 0.2, 4)
    scores = gaussian(rng, 60, 4) * strengths
    blocks = [scores @ gaussian(rng, 4, width) for width in (30, 20)]
    if kind == "dominant feature":
        blocks[0][:, 0] = 1e3 * gaussian(rng, 60)
    elif kind == "dominant block":
        blocks[0] = 1e4 * scores[:, :2] @ gaussian(rng, 2, 30)
    blocks = [block + 0.1 * strengths[-1] * gaussian(rng, *block.shape) for block in blocks]
    missing_fraction = rng.choice([0.02, 0.2])
    incomplete = [
        np.where(rng.uniform(size=block.shape) < missing_fraction, np.nan, block)
        for block in blocks
    ]
    return blocks, [block.astype(dtype) for block in incomplete], 4 + (kind == "dominant feature")


def compute_max_angle_degrees(actual, expected):
    return np.degrees(np.arccos(min(congruence(actual.astype(float), expected).min(), 1)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["fast decay", "dominant feature", "dominant block"])
def test_default_tolerance_matches_zero_tolerance(kind, seed, dtype, monkeypatch):
    blocks, incomplete, rank = make_ill_conditioned_blocks(np.random.default_rng(seed), kind, dtype)
    model = mbgpu.SCA(rank, weighting="none")
    transformed = model.fit_transform(incomplete)
    actual = model.shared_
    monkeypatch.setattr(imputation, "_TOLERANCE", 0)
    expected = model.fit([block.astype(float) for block in incomplete]).shared_
    assert max(
        compute_max_angle_degrees(actual, expected),
        compute_max_angle_degrees(transformed, expected),
    ) < tolerance(dtype, 1e-3, 0.2)
    if kind != "dominant feature":  # No other feature predicts its missing values.
        assert compute_max_angle_degrees(actual, model.fit(blocks).shared_) < 5


@pytest.mark.filterwarnings("ignore::mbgpu.RankWarning")
@pytest.mark.parametrize("seed", range(6))
def test_excess_components_reconstruct_exact_low_rank_block(seed, dtype):
    rng = np.random.default_rng(seed)
    block = gaussian(rng, 50, 3) @ gaussian(rng, 3, 30)
    model = mbgpu.SCA(6).fit(
        np.where(rng.uniform(size=(50, 30)) < 0.1, np.nan, block).astype(dtype)
    )
    assert np.abs(model.inverse_transform(model.shared_) - block).max() < tolerance(dtype)


@pytest.mark.parametrize("seed", [3, 4, 7])
def test_float32_matches_float64_with_dominant_feature(seed):
    _, incomplete, rank = make_ill_conditioned_blocks(
        np.random.default_rng(seed), "dominant feature", np.float32
    )
    model = mbgpu.SCA(rank, weighting="none")
    actual = model.fit(incomplete).shared_
    assert (
        compute_max_angle_degrees(
            actual, model.fit([block.astype(float) for block in incomplete]).shared_
        )
        < 0.15
    )


@pytest.mark.parametrize("seed", [3, 6])
def test_float32_transform_matches_fit_with_dominant_block(seed):
    blocks, _, rank = make_ill_conditioned_blocks(
        np.random.default_rng(seed), "dominant block", np.float32
    )
    model = mbgpu.SCA(rank, weighting="none")
    scores = model.fit_transform([block.astype("float32") for block in blocks])
    assert compute_max_angle_degrees(scores, model.shared_.astype(float)) < 0.03


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize("scale", [False, True])
def test_counts_with_zeros_and_missing_entries_match_proportions(rng, shared, scale):
    scores = gaussian(rng, 40, 2)
    logs = [0.7 * scores @ gaussian(rng, 2, 15) + 0.2 * gaussian(rng, 40, 15) for _ in range(2)]
    counts = [np.floor(np.exp(values + rng.uniform(1, 4, (40, 1)))) for values in logs]
    counts[0][:, 0] *= shared == "rows"  # This part is all zero in one block.
    counts = [np.where(rng.uniform(size=block.shape) < 0.1, np.nan, block) for block in counts]
    proportions = [block / np.nansum(block, axis=1, keepdims=True) for block in counts]
    model = mbgpu.SCA(2, shared=shared, scale=scale, compositional=True)
    expected = np.array(model.fit_transform(proportions))
    np.testing.assert_allclose(model.fit_transform(counts), expected, atol=1e-5)
    fitted = model.shared_ if shared == "rows" else model.specific_
    np.testing.assert_allclose(fitted, expected, atol=1e-5)


def test_incomplete_constant_block_raises_alone_and_is_ignored_with_others(rng):
    constant_block = np.where(rng.uniform(size=(20, 6)) < 0.1, np.nan, 0.1)
    with pytest.raises(ValueError, match="Every feature is constant"):
        mbgpu.SCA(scale=True).fit(constant_block)
    block = gaussian(rng, 20, 5)
    actual, expected = (
        mbgpu.SCA(scale=True).fit(x).shared_ for x in ([block, constant_block], block)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize(
    "options", [{}, {"scale": True, "center": False}, {"compositional": [0, 1]}]
)
def test_sparse_missing_entries_match_dense_mask(rng, shared, options, monkeypatch):
    scores = gaussian(rng, 40, 2)
    blocks = [np.exp(scores @ gaussian(rng, 2, 20) / 4 + gaussian(rng, 40, 20) / 20) for _ in "ab"]
    blocks[0][rng.uniform(size=(40, 20)) < 0.05] = blocks[0][3, 1:] = np.nan
    model = mbgpu.SCA(2, shared=shared, **options)
    actual = model.fit(blocks).shared_
    monkeypatch.setattr(
        imputation, "create_missing_entries", lambda mask, *_: MaskedEntries(mask * 1.0)
    )
    np.testing.assert_allclose(actual, model.fit(blocks).shared_, atol=1e-9)


def test_noise_components_converge_within_60_iterations(rng, monkeypatch):
    block = gaussian(rng, 300, 2) @ gaussian(rng, 2, 400) + gaussian(rng, 300, 400)
    block[rng.uniform(size=block.shape) < 0.02] = np.nan
    monkeypatch.setattr(imputation, "_MAX_ITER", 60)
    model = mbgpu.SCA(5).fit(block)
    np.testing.assert_allclose(model.transform(block), model.shared_, atol=1e-4)


def test_imputation_converges_with_scaling_and_no_centering(rng):
    block = np.exp(gaussian(rng, 40, 2) @ gaussian(rng, 2, 20) / 4 + gaussian(rng, 40, 20) / 20)
    incomplete = np.where(rng.uniform(size=block.shape) < 0.3, np.nan, block)
    model = mbgpu.SCA(3, scale=True, center=False).fit(incomplete)
    assert np.abs(model.inverse_transform(model.shared_) - block).mean() < 0.1


@pytest.mark.parametrize(
    ("seed", "options"),
    [(28, {"center": False}), (30, {"center": False}), (25, {"compositional": True})],
)
def test_imputation_does_not_diverge_with_scaled_shared_columns(seed, options, monkeypatch):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(40, 2))
    loadings = rng.normal(size=(2, 20))
    complete, other_block = (
        np.exp(scores @ (rng.normal(size=(2, 20)) if seed % 2 else loadings) / 4)
        * np.exp(rng.normal(size=(40, 20)) / 20)
        for _ in range(2)
    )
    missing_mask = rng.random(complete.shape) < 0.3
    missing_mask[3] = np.arange(20) > 0
    impute = pipeline.fit_imputation
    results = []
    monkeypatch.setattr(
        pipeline, "fit_imputation", lambda *args: results.append(impute(*args)) or results[0]
    )
    mbgpu.SCA(4, shared="columns", scale=True, **options).fit(
        [np.where(missing_mask, np.nan, complete), other_block]
    )
    errors = (results[0][0][0].block.to_dense() - complete) / complete.std(axis=0)
    assert np.mean(errors[missing_mask] ** 2) ** 0.5 < (0.6 if "compositional" in options else 2)
