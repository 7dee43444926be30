"""What a subclass of `BaseDecomposition` gets: its target, block scores and documentation."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mbgpu
from mbgpu.estimators.fitted_model import Decomposition
from mbgpu.estimators.multiblock import BaseDecomposition
from tests.estimators.test_multiblock import ESTIMATOR_CLASSES, frames


@dataclass(eq=False, repr=False)
class Supervised(BaseDecomposition):
    """One component, whose weights are each feature's covariance with y."""

    shared: ClassVar[str] = "rows"

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _decompose(self, data, n_components, callback):
        y = (data.dataset.y == "treated")[:, None] * 1.0
        weights = [block.rmatmat(y) for block in data.blocks]
        scores = sum(x.matmat(w) for x, w in zip(data.blocks, weights, strict=True))
        loadings = [block.rmatmat(scores) / np.sum(scores**2) for block in data.blocks]
        return Decomposition(scores, loadings, np.zeros((len(weights), 1)), weights)


def make_labels(tables):
    return (tables["rna"].iloc[:, 0] > 5).map({True: "treated", False: "control"})


def test_target_is_aligned_with_samples():
    y = make_labels(tables := frames())
    rna = tables["rna"]
    centred = rna - rna.mean()
    expected = centred @ (centred.T @ (y == "treated").astype(float)) / np.sum(centred.values**2)
    for inputs in (y[::-1], y.to_numpy(), list(y), y.reset_index(drop=True)):
        model = Supervised(1).fit(tables | {"atac": tables["atac"][:4:-1]}, inputs)
        assert_allclose(
            Supervised(1).fit(tables, inputs).transform_blocks(tables)["rna"]["C1"], expected
        )
        assert model.shared_.index.equals(rna.index)
    assert "shared" not in model.get_params()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: None, "requires y"),
        (lambda y: y.drop("s3"), "no value for 's3'"),
        (lambda y: y.to_numpy()[1:], "39 values for 40 samples"),
    ],
)
def test_invalid_target_raises(change, message):
    with pytest.raises(ValueError, match=message):
        Supervised(1).fit(tables := frames(), change(make_labels(tables)))


def test_unsupervised_fit_ignores_y():
    assert_frame_equal(mbgpu.SCA().fit(frames(), [1]).shared_, mbgpu.SCA().fit(frames()).shared_)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("whiten", [True, False])
def test_block_scores_sum_to_shared_scores(estimator_class, whiten):
    model = estimator_class(3, whiten=whiten).fit(tables := frames())
    assert_frame_equal(sum(model.transform_blocks(tables).values()), model.shared_)
    parts = model.transform_blocks({"atac": tables["atac"][2:], "rna": tables["rna"]})
    assert parts["atac"].index[parts["atac"].isna().any(axis=1)].tolist() == ["s0", "s1"]
    alone = model.transform_blocks({"rna": tables["rna"]})
    assert_frame_equal(parts["rna"].loc[alone["rna"].index], alone["rna"])


def test_block_scores_match_specific_for_shared_columns():
    tables = {name: table.T for name, table in frames().items()}
    model = mbgpu.SCA(3, shared="columns").fit(tables)
    assert_frame_equal(pd.concat(model.transform_blocks(tables)), pd.concat(model.specific_))


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_docstring_lists_every_parameter_once(estimator_class):
    section = re.search(r"Parameters\n-+\n(.*?)\n\n", estimator_class.__doc__, re.DOTALL)[1]
    entries = [line.partition(" :")[0] for line in section.splitlines() if line[0] != " "]
    assert sorted(", ".join(entries).split(", ")) == sorted(estimator_class().get_params())
    assert "\nnotes_" in estimator_class.__doc__
