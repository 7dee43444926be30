import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import mbgpu
from mbgpu.simulate import linked_blocks, linked_compositions

TWO_BLOCKS = [mbgpu.DiscoSCA, mbgpu.GSVD, mbgpu.HOGSVD, mbgpu.SCAInd, mbgpu.CommonFactors]


def not_applicable(estimator):
    if isinstance(estimator, mbgpu.CompositionalPLS):
        return {"check_estimators_nan_inf": "incomplete samples are dropped, as documented"}
    return {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        mbgpu.SCA(),
        *(estimator_class(2, block_sizes=(1, -1)) for estimator_class in TWO_BLOCKS),
        mbgpu.CompositionalPLS(compositional="none", constraint="x"),
    ],
    expected_failed_checks=not_applicable,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    table = np.hstack(linked_blocks(120, [20, 10], [[1, 1, 0], [1, 0, 1]], noise=0.1))
    labels = mbgpu.SCA(3, block_sizes=(20, 10)).fit_transform(table)[:, 2] > 0
    pipeline = make_pipeline(mbgpu.DiscoSCA(block_sizes=(20, 10)), LinearDiscriminantAnalysis())
    search = GridSearchCV(pipeline, {"discosca__n_components": [1, 3]}, cv=3).fit(table, labels)
    assert search.best_params_ == {"discosca__n_components": 3}
    assert search.best_score_ > 0.9


def test_grid_search_clone_and_pickle_of_pls():
    x, y = linked_compositions(90, [12, 9], 3, noise=0.1)
    best = (
        GridSearchCV(mbgpu.CompositionalPLS(), {"n_components": [1, 3]}, cv=3)
        .fit(x, y)
        .best_estimator_
    )
    assert best.n_components == 3
    for copy in (pickle.loads(pickle.dumps(best)), clone(best).fit(x, y)):
        assert_allclose(copy.predict(x), best.predict(x))
