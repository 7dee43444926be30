"""`whiten=False` gives scores that carry their variance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import mbgpu
from tests.estimators.test_multiblock import ESTIMATOR_CLASSES
from tests.planted import assert_same_up_to_sign, gaussian, tolerance


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_unwhitened_scores_match_pca(backend, dtype, rng, unit):
    blocks = [gaussian(rng, 30, 6) * [9, 5, 1, 1, 1, 1], gaussian(rng, 30, 4)]
    inputs = backend.put([(block * unit).astype(dtype) for block in blocks])
    model = mbgpu.SCA(2, weighting="none", whiten=False).fit(inputs)
    expected = PCA(2)
    expected = expected.fit_transform(np.hstack(blocks))
    for scores in map(mbgpu.to_numpy, (model.shared_, model.transform(inputs))):
        assert scores.dtype == dtype
        assert_same_up_to_sign(scores / unit, expected, tolerance(dtype))


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_whiten_changes_only_normalization(estimator_class, shared, rng):
    blocks = [1e80 * gaussian(rng, 20, 8) for _ in range(2)]
    plain, model = (
        estimator_class(3, shared=shared, weighting="none", whiten=whiten).fit(blocks)
        for whiten in (True, False)
    )
    loadings = np.vstack([*model.loading_tables().values()])
    assert_allclose(np.linalg.norm(loadings, axis=0), 1)
    scores = model.transform(blocks)
    assert_allclose(scores, model.shared_ if shared == "rows" else model.specific_, atol=1e70)
    assert_allclose(plain.transform(blocks, whiten=False), scores)
    assert_allclose(plain.tables(whiten=False)[0], model.shared_)
    assert_allclose(
        model.inverse_transform(scores), plain.inverse_transform(plain.transform(blocks))
    )


def test_unwhitened_clusters_are_robust_to_surplus_components(rng):
    groups = np.arange(300) % 4
    blocks = [
        0.6 * gaussian(rng, 4, width)[groups] + gaussian(rng, 300, width) for width in (60, 40)
    ]
    model = mbgpu.SCA(30).fit(blocks)
    whitened, kept = (
        adjusted_rand_score(groups, KMeans(4, n_init=3, random_state=0).fit_predict(scores))
        for scores in (model.transform(blocks), model.transform(blocks, whiten=False))
    )
    assert kept > 0.95
    assert whitened < 0.75
