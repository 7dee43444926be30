"""The estimators are self-consistent, and match a reference preprocessing."""

import numpy as np
import pytest
from scipy import sparse

import mbgpu
from tests.planted import tolerance
from tests.properties.draws import Sampler, assert_close, compute_norm, to_double

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.RankWarning")
ESTIMATORS = ("SCA", "DiscoSCA", "GSVD", "HOGSVD", "SCAInd", "CommonFactors")


def draw_problem(sampler, name):
    """Return an estimator with random options, and blocks with individual scales."""
    shared = sampler.choose("rows", "columns")
    shared_size = sampler.draw_dimension(4, 40)
    shapes = [
        (shared_size, sampler.draw_dimension(4, 40))
        for _ in range(2 if name == "GSVD" else sampler.choose(2, 3))
    ]
    model = getattr(mbgpu, name)(
        sampler.draw_count(3),
        shared=shared,
        center=sampler.choose(True, True, False),
        scale=sampler.choose(False, True),
        weighting=sampler.choose("equal", "none"),
        compositional=sampler.choose([], [], [0] if shared == "rows" else list(range(len(shapes)))),
    )
    scale = sampler.draw_scale()
    blocks = []
    for index, shape in enumerate(shapes):
        shape = shape if shared == "rows" else shape[::-1]
        if index in model.compositional:
            (block,) = sampler.draw_compositions(shape[0], shape[1:])
        else:
            block = sampler.draw_matrix(*shape)
        block_scale = (
            sampler.draw_scale()
            if model.weighting == "equal"
            else scale * sampler.choose(1, 1, 1e-4)
        )
        blocks.append(sampler.cast(to_double(block) * block_scale))
    return model, blocks


def preprocess_reference(model, blocks):
    for index, block in enumerate(map(to_double, blocks)):
        if index in model.compositional:
            block = np.log(block) - np.log(block).mean(axis=1, keepdims=True)
        centered_norms = [
            compute_norm(column - column.mean()) if np.ptp(column) else np.inf for column in block.T
        ]
        block = block - block.mean(axis=0) * model.center
        if model.scale:
            block = block * (len(block) - 1) ** 0.5 / centered_norms
        yield block / compute_norm(block) if model.weighting == "equal" else block


def get_training_scores(model):
    return model.shared_ if model.shared == "rows" else np.vstack(model.specific_)


def stack_scores(scores):
    return np.vstack(scores) if isinstance(scores, list) else scores


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("name", ESTIMATORS)
def test_transform_reproduces_training_scores(name, seed):
    sampler = Sampler(seed, real=True)
    model, blocks = draw_problem(sampler, name)
    convert = sampler.choose(np.array, np.asfortranarray, sparse.csr_array, mbgpu.stream)
    inputs = [convert(block) for block in blocks]
    scores = stack_scores(model.fit(inputs).transform(inputs))
    assert scores.dtype == sampler.dtype
    assert_close(scores, get_training_scores(model), tolerance(sampler.dtype, 1e-8, 1e-3))


@pytest.mark.parametrize("seed", range(40))
def test_sca_minimizes_residual_of_reference_preprocessing(seed):
    sampler = Sampler(seed, real=True)
    model, blocks = draw_problem(sampler, "SCA")
    convert = sampler.choose(np.array, sparse.csr_array, sparse.csc_array, mbgpu.stream)
    model.fit([convert(block) for block in blocks])
    stacked = np.vstack(
        [
            block.T if model.shared == "rows" else block
            for block in preprocess_reference(model, blocks)
        ]
    )
    total_norm = compute_norm(stacked)
    tol = tolerance(sampler.dtype)
    min_residual = compute_norm(
        np.linalg.svd(stacked / total_norm, compute_uv=False)[model.n_components :]
    )
    residual = (
        compute_norm(to_double(np.vstack(model.specific_)) @ model.shared_.T - stacked) / total_norm
    )
    assert_close(residual, min_residual, tol, 1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ESTIMATORS)
def test_imputation_of_entries_and_blocks_is_scale_equivariant(name, seed):
    sampler = Sampler(seed, real=True)
    blocks = [block.T for block in sampler.draw_linked_blocks(2, 2)]
    scale = sampler.draw_scale()
    blocks[0][0, 0] = sampler.choose(np.nan, blocks[0][0, 0])
    options = {"scale": sampler.choose(False, True), "weighting": sampler.choose("equal", "none")}
    reconstructions = []
    for factor in (1, scale):
        inputs = [sampler.cast(to_double(block) * factor) for block in blocks]
        model = getattr(mbgpu, name)(2, **options).fit(inputs)
        imputed_blocks = model.inverse_transform(model.transform([inputs[0], None]))
        reconstructions.append(to_double(np.hstack(imputed_blocks)) / factor)
    assert_close(reconstructions[1], reconstructions[0], tolerance(sampler.dtype, 1e-6, 1e-2))


@pytest.mark.parametrize("seed", range(30))
def test_pls_scores_and_predictions_are_scale_equivariant(seed):
    sampler = Sampler(seed, real=True)
    compositional = sampler.choose("both", "x", "y", "none")
    tol = tolerance(sampler.dtype, 1e-8, 1e-3)
    blocks = sampler.draw_compositions(
        sampler.draw_dimension(9), [sampler.draw_dimension(4), sampler.draw_dimension(4)]
    )
    options = {"constraint": sampler.choose("both", "x"), "compositional": compositional, "cv": 3}
    options["scale"] = compositional != "both" and sampler.choose(False, True)
    unscaled_model = mbgpu.CompositionalPLS(2, **options).fit(*blocks)
    scales = [sampler.draw_scale(), sampler.draw_scale()]
    x, y = (
        sampler.cast(to_double(block) * scale) for block, scale in zip(blocks, scales, strict=True)
    )
    convert = sampler.choose(np.array, sparse.csr_array, mbgpu.stream)
    model = mbgpu.CompositionalPLS(2, **options).fit(convert(x), convert(y))
    assert_close(model.transform(convert(x)), model.x_scores_, tol)
    y_scale = 1 if compositional in ("both", "y") else scales[1]
    assert_close(to_double(model.predict(x)) / y_scale, unscaled_model.predict(blocks[0]), tol)
    assert_close(model.score(x, y), model.r2y_.sum(), tol, 1)
    columns = ["R2X", "R2Y", "Q2"]
    assert_close(
        model.summary()[columns].to_numpy(), unscaled_model.summary()[columns].to_numpy(), tol
    )
