"""The functions match labelled arguments by name, as the estimators do."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.simulate import linked_compositions, similar_matrices
from tests.labels.libraries import LIBRARIES, frames


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_blocks_in_another_order_give_the_same_result(library, shared):
    a, b = frames()
    inputs = [a, b[::-1]] if shared == "rows" else [a.T, b[::-1].T]
    expected = mbgpu.sca([a.to_numpy(), b.to_numpy()], 2, shared="rows").explained
    actual = mbgpu.sca([LIBRARIES[library](table) for table in inputs], 2, shared=shared)
    assert_allclose(actual.explained, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: mbgpu.disco([a, b], 2, shared="rows").shared,
        lambda a, b: mbgpu.sca_ind({"a": a, "b": b}, 2, shared="rows").shared,
        lambda a, b: mbgpu.hogsvd([a, b], 2, shared="rows").shared,
        lambda a, b: mbgpu.common_factors([a, b], 2, shared="rows").shared,
        lambda a, b: mbgpu.gsvd(a.T, b.T, rank=3).v,
        lambda a, b: mbgpu.compositional_pls(np.exp(a), np.exp(b), 2).y_scores,
    ],
)
def test_results_follow_the_first_blocks_order(call):
    a, b = frames()
    assert_allclose(call(a, b[::-1]), call(a.to_numpy(), b.to_numpy()), atol=1e-9)
    with pytest.raises(ValueError, match=r"matched by name, and some lack the \w+\(s\) 's3'"):
        call(a, b.drop("s3"))
    with pytest.raises(ValueError, match="names in common"):
        call(a, b.rename(index="other {}".format))


def test_duplicate_names_are_accepted_only_in_identical_order():
    a, b = (table.iloc[[0, 0, 1, 2, 5]] for table in frames())
    expected = mbgpu.sca([a.to_numpy(), b.to_numpy()], 2, shared="rows")
    assert_allclose(mbgpu.sca([a, b], 2, shared="rows").shared, expected.shared)
    with pytest.raises(ValueError, match="duplicate sample names: 's0'"):
        mbgpu.sca([a, b[::-1]], 2, shared="rows")


def test_table_takes_backend_of_other_argument():
    torch = pytest.importorskip("torch")
    x, y = linked_compositions(20, [5, 4], 2)
    actual = mbgpu.compositional_pls(torch.asarray(x), pd.DataFrame(y, columns=list("abcd")), 1)
    assert_allclose(actual.r2y.numpy(), mbgpu.compositional_pls(x, y, 1).r2y)


def test_series_response_is_aligned_by_name():
    a, b = frames()
    expected = mbgpu.compositional_pls(a.to_numpy(), b["b0"].to_numpy(), 1, compositional="none")
    actual = mbgpu.compositional_pls(a, b["b0"][::-1], 1, compositional="none")
    assert_allclose(actual.r2y, expected.r2y)


@pytest.mark.filterwarnings("ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize("library", ["pandas", "polars", "xarray"])
def test_square_matrices_are_aligned_on_both_axes(library, rng):
    matrices = similar_matrices(3, 5, 0.9)
    names = list("abcde")
    first, *others = (pd.DataFrame(matrix, names, names) for matrix in matrices)
    inputs = [
        first[::-1],
        *(table.iloc[rng.permutation(5), rng.permutation(5)] for table in others),
    ]
    expected = mbgpu.jadoc(matrices)
    actual = mbgpu.jadoc([LIBRARIES[library](table) for table in inputs])
    assert_allclose(actual.basis, expected.basis, atol=1e-6)
    initial_basis = pd.DataFrame(expected.basis, names)[::-1]
    assert_allclose(
        mbgpu.jadoc(inputs, init=initial_basis, max_iter=1).basis,
        mbgpu.jadoc(matrices, init=expected.basis, max_iter=1).basis,
        atol=1e-9,
    )


def test_rotation_target_is_aligned_by_row_and_column(rng):
    matrix = frames()[1]
    weights = 1.0 * (matrix > 0)
    target = matrix * rng.normal(size=matrix.shape)
    expected = mbgpu.rotate_to_target(matrix.to_numpy(), weights.to_numpy(), target.to_numpy())
    actual = mbgpu.rotate_to_target(matrix, weights[::-1], target.iloc[:, ::-1])
    assert_allclose(actual.rotation, expected.rotation, atol=1e-7)
    weights, target = (table.add_prefix("rotated ") for table in (weights, target))
    actual = mbgpu.rotate_to_target(matrix, weights[::-1], target.iloc[:, ::-1])
    assert_allclose(actual.rotation, expected.rotation, atol=1e-7)


def test_array_input_imports_no_table_library():
    program = (
        "import sys, mbgpu; mbgpu.sca([[[1.0, 2]], [[3.0, 5]]], 1, shared='columns'); "
        "mbgpu.jadoc([[[1.0]]]); mbgpu.rotate_to_target([[1.0]], [[1.0]]); "
        "assert not {'pandas', 'narwhals'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
