"""Results do not depend on the offset or the magnitude of a response."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu

X = np.random.default_rng(0).normal(size=(60, 8))
NOISE = np.random.default_rng(1).normal(size=60)
SIGNAL = X[:, 0] + X[:, 5] + 0.3 * np.random.default_rng(2).normal(size=60)
OFFSET = 1.7e9
REGRESSORS = pytest.mark.parametrize(
    "model",
    [mbgpu.BlockPLS(3), mbgpu.CompositionalPLS(3, compositional="none")],
    ids=["BlockPLS", "CompositionalPLS"],
)


@REGRESSORS
def test_predictions_keep_precision_of_y(model, backend, tmp_path):
    x = backend.put(X.astype(np.float32))
    expected = model.fit(X, 30 * SIGNAL).predict(X)
    predictions = backend.get(model.fit(x, backend.put(OFFSET + 30 * SIGNAL)).predict(x))
    assert predictions.dtype == np.float64
    assert_allclose(predictions - OFFSET, expected, atol=1e-3)
    mbgpu.save(model, tmp_path / "model.npz", samples=False)
    predictions = mbgpu.load(tmp_path / "model.npz").predict(X.astype(np.float32))
    assert_allclose(predictions - OFFSET, expected, atol=1e-3)


@REGRESSORS
@pytest.mark.parametrize("y_dtype", [np.float32, np.float64, np.int64])
def test_prediction_dtype_is_promoted_from_x_and_y(model, dtype, y_dtype, tmp_path):
    x = X.astype(dtype)
    y = (1000 + 30 * SIGNAL).astype(y_dtype)
    expected = model.fit(X, y.astype(float)).predict(X)
    mbgpu.save(model.fit(x, y), tmp_path / "model.npz", samples=False)
    for fitted in (model, mbgpu.load(tmp_path / "model.npz")):
        assert fitted.predict(x).dtype == np.promote_types(dtype, y_dtype)
        assert_allclose(fitted.predict(x), expected, rtol=1e-6)


def test_inverse_transform_keeps_precision_of_fitted_block():
    blocks = [X[:, :4].astype(np.float32), OFFSET + 30 * X[:, 4:]]
    model = mbgpu.SCA(8).fit(blocks)
    restored = model.inverse_transform(model.transform(blocks).astype(np.float32))
    assert_allclose(restored[1] - OFFSET, 30 * X[:, 4:], atol=1e-3)
    pls = mbgpu.CompositionalPLS(4, compositional="none").fit(blocks[1], blocks[0])
    restored = pls.inverse_transform(pls.transform(blocks[1]).astype(np.float32))
    assert_allclose(restored - OFFSET, 30 * X[:, 4:], atol=1e-3)


def compute_block_pls_results(y, factors, scale):
    blocks = [X[:, :4], X[:, 4:]]
    y = y * factors
    model = mbgpu.BlockPLS(1, keep="auto", grid=[1, 4], cv=3, n_repeats=1, scale=scale)
    performance = model.fit(blocks, y).performance(blocks, y, cv=3)
    return [
        model.predict(blocks) / factors,
        model.score(blocks, y),
        model.tuning_["error"],
        model.supervision_.predictor.is_significant,
        performance.error,
        performance.standard_error,
        performance.errors,
        performance.by_target,
    ]


def compute_pls_results(y, factors, scale):
    y = y * factors
    model = mbgpu.CompositionalPLS(compositional="none", cv=5, scale=scale).fit(X, y)
    return [
        model.predict(X) / factors,
        model.score(X, y),
        model.errors_,
        model.summary()[["R2Y", "Q2"]],
        model.permutation_test(X, y, 19).p_value,
        model.bootstrap(X, y, 10).x_weights,
    ]


@pytest.mark.parametrize("compute_results", [compute_block_pls_results, compute_pls_results])
@pytest.mark.parametrize(
    ("y", "factors", "scale"),
    [
        (NOISE, 1e-200, True),
        (SIGNAL, 1e200, True),
        (SIGNAL, 1e-200, False),
        (NOISE, 1e200, False),
        (np.column_stack([SIGNAL, NOISE]), np.array([1e200, 1.0]), True),
        (np.column_stack([SIGNAL, NOISE]), np.array([1e-200, 1.0]), True),
    ],
)
def test_results_are_invariant_to_response_magnitude(compute_results, y, factors, scale):
    expected_results = compute_results(y, 1.0, scale)
    for result, expected in zip(compute_results(y, factors, scale), expected_results, strict=True):
        assert_allclose(result, expected, rtol=1e-7, equal_nan=False)
