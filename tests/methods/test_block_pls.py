"""The block PLS solver: its fixed points, batches and backends."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from benchmarks.diablo_loop import draw_labeled_blocks, standardize_columns
from mbgpu._backends import entry_point, get_backend
from mbgpu._blocks import DenseBlock
from mbgpu.methods.block_pls import BlockPLSTask, ComponentFitter, compute_rotations


def make_task(blocks, labels, convert=np.asarray, design_weight=0.3, tol=1e-6):
    """Return a task whose test set is the last ten samples."""
    splits = [standardize_columns(block[:-10], block[-10:]) for block in blocks]
    design = np.pad(np.full((len(blocks),) * 2, design_weight), (0, 1), constant_values=1)
    np.fill_diagonal(design, 0)
    train_blocks = [DenseBlock(convert(train)) for train, _ in splits]
    test_blocks = [DenseBlock(convert(test)) for _, test in splits]
    (y,) = standardize_columns(np.eye(3)[labels[:-10]])
    return BlockPLSTask(train_blocks, test_blocks, [1e-12] * len(design), y, design, tol, 1000)


def test_components_are_fixed_points_of_deflated_blocks():
    task = make_task(*draw_labeled_blocks(50, [600, 12]), tol=1e-24)
    blocks = [block.array for block in task.blocks]
    y = task.y
    components = []
    for keep in np.array([[5, 3], [40, 12], [1, 7]]):
        component = ComponentFitter(task, components).fit_component(keep)
        components.append(component)
        inner_estimates = task.design @ component.scores
        for index, block in enumerate(blocks):
            products = inner_estimates[index] @ block
            threshold = np.sort([0, *np.abs(products)])[-keep[index] - 1]
            expected = np.sign(products) * np.maximum(np.abs(products) - threshold, 0)
            weights = component.weights[index]
            assert np.count_nonzero(weights) == keep[index]
            assert_allclose(weights, expected / np.linalg.norm(expected), atol=1e-9)
        y_weights = inner_estimates[-1] @ y
        assert_allclose(component.scores[-1], y @ y_weights / np.linalg.norm(y_weights), atol=1e-9)
        projectors = [np.outer(t, t) / (t @ t) for t in component.scores[:-1]]
        blocks = [x - projector @ x for x, projector in zip(blocks, projectors, strict=True)]
        y = y - np.mean(projectors, axis=0) @ y
    for index, (train, test) in enumerate(zip(task.blocks, task.test_blocks, strict=True)):
        rotations = compute_rotations(
            np.transpose([component.weights[index] for component in components]),
            np.transpose([component.loadings[index] for component in components]),
        )
        train_scores = [component.scores[index] for component in components]
        test_scores = [component.test_scores[index] for component in components]
        assert_allclose((train.array @ rotations).T, train_scores, atol=1e-10)
        assert_allclose((test.array @ rotations).T, test_scores, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_batch_matches_separate_fits_with_duplicate_features_at_any_budget(seed):
    blocks, labels = draw_labeled_blocks(45, [500, 15], seed=seed)
    task = make_task([np.hstack([x, -x]) for x in blocks], labels, design_weight=seed / 2)
    previous_components = [ComponentFitter(task, []).fit_component(np.array([6, 4]))]
    grid = np.array(list(itertools.product([1, 4, 19], [1, 9, 30])))
    expected = [ComponentFitter(task, previous_components).fit_component(keep) for keep in grid]
    for budget in (1e6, 1e8):
        with mbgpu.memory_budget(budget):
            batches = ComponentFitter(task, previous_components).iter_candidate_scores(grid, 10_000)
            train_scores, test_scores = map(np.concatenate, zip(*batches, strict=True))
        for train, test, component in zip(train_scores, test_scores, expected, strict=True):
            sign = np.sign(train[-1] @ component.scores[-1])
            assert_allclose(sign * train, component.scores, atol=1e-9)
            assert_allclose(sign * test, component.test_scores, atol=1e-9)


def test_batch_matches_numpy_on_every_backend(backend):
    blocks, labels = draw_labeled_blocks(30, [400])
    blocks = [np.hstack([x, x]) for x in blocks]
    grid = np.array([[1], [2], [3], [4]])

    @entry_point
    def compute_scores(prototype):
        task = make_task(blocks, labels, lambda x: get_backend(prototype).from_host(x, prototype))
        return next(ComponentFitter(task, []).iter_candidate_scores(grid, 0))[0]

    actual = compute_scores(backend.example)
    assert_allclose(np.abs(actual), np.abs(compute_scores(np.zeros(1))), atol=1e-9)
