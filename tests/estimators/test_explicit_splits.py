"""`cv` as a list of splits, in every estimator that takes it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold, PredefinedSplit

import mbgpu

X = np.random.default_rng(0).normal(size=(30, 6))
Y = X[:, 0] + np.random.default_rng(1).normal(size=30)
FOLD_NUMBERS = np.arange(30) % 3
TEST_INDICES = [np.flatnonzero(number == FOLD_NUMBERS) for number in range(3)]


def compute_pls_errors(cv, groups=None):
    return mbgpu.CompositionalPLS(compositional="none", cv=cv).fit(X, Y, groups).errors_


def compute_tuning_errors(cv, groups=None):
    return mbgpu.BlockPLS(1, keep="auto", cv=cv).fit(X, Y, groups).tuning_["error"]


def compute_performance_errors(cv, groups=None):
    return mbgpu.BlockPLSDA(1).performance(X, Y > 0, groups, cv=cv).errors


pytestmark = pytest.mark.parametrize(
    "compute_errors", [compute_pls_errors, compute_tuning_errors, compute_performance_errors]
)


def test_test_indices_match_train_test_pairs(compute_errors):
    expected = compute_errors(list(PredefinedSplit(FOLD_NUMBERS).split()))
    for cv in [
        TEST_INDICES,
        np.array(TEST_INDICES),
        [indices.tolist() for indices in TEST_INDICES],
        [number == FOLD_NUMBERS for number in range(3)],
        [range(number, 30, 3) for number in range(3)],
    ]:
        assert_allclose(compute_errors(cv), expected)


def test_two_test_indices_are_not_a_train_test_pair(compute_errors):
    cv = [[index, index + 15] for index in range(15)]
    assert_allclose(compute_errors(cv), compute_errors(PredefinedSplit(np.arange(30) % 15)))


@pytest.mark.parametrize(
    ("cv", "error_type", "message"),
    [
        ([0, 1, 2], TypeError, r"cv\[0\] is the scalar 0.*cv=\[indices\].*PredefinedSplit"),
        ([[1, 2], [3, 30]], ValueError, r"cv\[1\] has the row index 30, but there are 30"),
        ([["s1", "s2", "s3"]], TypeError, "integer row indices"),
        ([range(30)], ValueError, "without training samples"),
        ([(range(20), range(15, 30))], ValueError, "a sample among both"),
        ([], ValueError, "holds out no sample"),
        (2.5, TypeError, "number of folds"),
        (0, ValueError, "at least 2"),
    ],
)
def test_invalid_cv_raises(compute_errors, cv, error_type, message):
    with pytest.raises(error_type, match=message):
        compute_errors(cv)


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize("cv", [TEST_INDICES, KFold(4)])
def test_splitting_a_group_raises(compute_errors, cv):
    with pytest.raises(ValueError, match="a group among both"):
        compute_errors(cv, np.arange(30) // 5)
