"""`feature_names_in_` and `get_feature_names_out`, as scikit-learn specifies them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import mbgpu
from tests.estimators.test_scikit_learn import TWO_BLOCKS
from tests.io import saved_models

ESTIMATORS = [
    mbgpu.SCA(2),
    mbgpu.SCA(2, shared="columns"),
    *(estimator_class(2, block_sizes=(1, -1)) for estimator_class in TWO_BLOCKS),
    mbgpu.CompositionalPLS(2, compositional="none", constraint="x"),
    mbgpu.BlockPLS(1, block_sizes=(1, -1)),
    mbgpu.BlockPLSDA(1, block_sizes=(1, -1)),
    mbgpu.SOBI(2),
]
FEATURE_NAMES = list("fbdace")

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")


@pytest.fixture(params=ESTIMATORS, ids=repr)
def estimator(request):
    return clone(request.param)


@pytest.fixture
def X(rng):
    return pd.DataFrame(rng.normal(size=(60, 6)).cumsum(axis=0), columns=FEATURE_NAMES)


@pytest.fixture
def y(estimator, X):
    return X["a"] > X["a"].median() if is_classifier(estimator) else X["a"] + X["f"]


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_scikit_learn_feature_name_checks_pass(estimator, check):
    check(type(estimator).__name__, estimator)


def test_column_names_are_consistent_up_to_the_column_order(estimator):
    """The check's first invalid input is reordered columns, which mbgpu matches by name."""
    with pytest.raises(AssertionError, match=r"^(predict|transform) did not raise$"):
        estimator_checks.check_dataframe_column_names_consistency("estimator", estimator)


def test_new_columns_are_matched_to_feature_names_in(estimator, X, y):
    estimator.fit(X, y)
    assert estimator.feature_names_in_.tolist() == FEATURE_NAMES
    assert_frame_equal(estimator.transform(X.iloc[:, ::-1]), estimator.transform(X))
    with pytest.raises(ValueError, match="lacks features that were fitted"):
        estimator.transform(X.add_prefix("other_"))


def test_feature_names_in_follows_the_last_fit(estimator, X, y):
    assert not hasattr(estimator, "feature_names_in_")
    for unnamed in (X.to_numpy(), X.set_axis(range(10, 16), axis=1)):
        assert hasattr(estimator.fit(X, y), "feature_names_in_")
        assert not hasattr(estimator.fit(unnamed, y), "feature_names_in_")


def test_mutating_feature_names_in_does_not_change_the_model(estimator, X, y):
    estimator.fit(X.set_axis(pd.Index(FEATURE_NAMES, dtype=object), axis=1), y)
    estimator.feature_names_in_[0] = "other"
    assert estimator.feature_names_in_.tolist() == FEATURE_NAMES


def test_pipeline_set_output_names_the_components(estimator, X, y):
    expected = make_pipeline(StandardScaler(), clone(estimator)).fit_transform(X, y)
    pipeline = make_pipeline(StandardScaler(), estimator).set_output(transform="pandas")
    scores = pipeline.fit_transform(X, y)
    expected_names = ["C1", "C2"][: estimator.n_components]
    assert scores.columns.tolist() == pipeline.get_feature_names_out().tolist() == expected_names
    assert pipeline[-1].feature_names_in_.tolist() == FEATURE_NAMES
    assert_allclose(scores, expected, atol=1e-8)


def test_feature_names_in_concatenates_blocks_with_shared_rows(X):
    blocks = {"first": X.iloc[:, :2], "second": X.iloc[:, 2:]}
    assert mbgpu.SCA(2).fit(blocks).feature_names_in_.tolist() == FEATURE_NAMES
    blocks["second"] = blocks["second"].to_numpy()
    assert not hasattr(mbgpu.SCA(2).fit(blocks), "feature_names_in_")


def test_blocks_with_shared_columns_have_no_feature_names_in(X):
    assert not hasattr(mbgpu.SCA(2, shared="columns").fit([X[:30], X[30:]]), "feature_names_in_")


def test_multiindex_columns_work_in_a_column_transformer(X):
    X = pd.concat({"first": X.iloc[:, :2], "second": X.iloc[:, 2:]}, axis=1)
    transformer = make_column_transformer((mbgpu.SCA(2), slice(None))).fit(X)
    assert transformer.get_feature_names_out().tolist() == ["sca__C1", "sca__C2"]


def test_masked_features_leave_feature_names_in_undefined(X):
    data = pytest.importorskip("anndata").AnnData(X.rename(index=str))
    assert mbgpu.SCA(2).fit(data).feature_names_in_.tolist() == FEATURE_NAMES
    data.var["highly_variable"] = np.arange(6) > 1
    assert not hasattr(mbgpu.SCA(2).fit(data), "feature_names_in_")


@pytest.mark.parametrize(
    "path",
    sorted(saved_models.FOLDER.glob("version*/*.npz")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_loaded_models_validate_feature_names(path):
    model = mbgpu.load(path)
    expected = list("abcde" if path.stem in ("CompositionalPLS", "SOBI") else "abcdefghi")
    assert model.feature_names_in_.tolist() == expected
    assert len(model.get_feature_names_out(expected)) == model.n_components_
    with pytest.raises(ValueError, match="input_features is not equal to feature_names_in_"):
        model.get_feature_names_out(expected[::-1])
