"""Blocks of noise whose measured samples depend on y."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu


def mask_rows(values, is_measured):
    return np.where(is_measured[:, None], values, np.nan)


@pytest.mark.parametrize("rule", ["vote", "average"])
def test_block_with_one_class_has_no_error_and_no_weight(rng, rule):
    labels = np.arange(120) % 2
    complete, partial = rng.normal(size=(2, 120, 20))
    blocks = [complete, mask_rows(partial, labels == 0)]
    model = mbgpu.BlockPLSDA(rule=rule).fit(blocks, labels)
    assert model.vote_weights_[1] == 0
    assert "Block 1 has no weight: it lacks a class" in model.notes_[-1]
    assert_allclose(
        model.decision_function([complete, partial]),
        model.decision_function([complete, None]),
        atol=1e-6,
    )
    errors = model.performance(blocks, labels).errors
    assert errors[1].isna().all()
    assert_allclose(errors["all"], errors[0])


@pytest.mark.parametrize("rule", ["vote", "average"])
def test_noise_block_with_two_of_three_classes_is_not_below_chance(rng, rule):
    labels = np.arange(300) % 3
    blocks = [rng.normal(size=(300, 3)), mask_rows(rng.normal(size=(300, 60)), labels < 2)]
    performance = mbgpu.BlockPLSDA(rule=rule).performance(blocks, labels, n_repeats=1)
    assert (performance.errors > performance.chance - 0.07).all(axis=None)


def test_informative_block_is_charged_only_for_its_missing_class(rng):
    labels = np.arange(60) % 3
    partial = mask_rows(rng.normal(size=(60, 4)) + 9 * labels[:, None], labels < 2)
    model = mbgpu.BlockPLSDA().fit(blocks := [rng.normal(size=(60, 4)), partial], labels)
    assert model.vote_weights_[1] > 0
    assert_allclose(model.performance(blocks, labels, n_repeats=1).errors[1], 1 / 3)


@pytest.mark.parametrize("is_constant", [True, False])
def test_partial_noise_block_does_not_restrict_joint_regression(rng, is_constant):
    first, second, noise = rng.normal(size=(3, 200, 5))
    y = first[:, 0] + second[:, 0] + 0.3 * rng.normal(size=200)
    is_measured = y < -0.5
    y = np.maximum(y, -0.5) if is_constant else y
    blocks = [first, second, mask_rows(noise, is_measured)]
    model = mbgpu.BlockPLS(1, keep=1, n_repeats=1)
    expected = model.fit(blocks[:2], y).predict(blocks[:2])
    assert_allclose(model.fit(blocks, y).predict(blocks), expected, atol=1e-6)
    assert model.performance(blocks, y).errors[2].isna().all() == is_constant


def test_error_of_constant_held_out_response_is_undefined(rng):
    x = rng.normal(size=(20, 4))
    performance = mbgpu.BlockPLS().performance(x, x[:, 0], cv=[[3]])
    assert np.isnan([performance.error, performance.standard_error]).all()
