import numpy as np
import pytest
from numpy.testing import assert_allclose

import mbgpu
from tests.calls import CALLS

A = np.arange(1.0, 13).reshape(4, 3) ** 2
B = np.arange(1.0, 7).reshape(2, 3)


def replace_entry(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def to_read_only_strided(x):
    view = np.repeat(x[::-1], 2, axis=-1)[::-1, ..., ::2]
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "convert",
    [
        to_read_only_strided,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: pytest.importorskip("torch").tensor(x, requires_grad=True),
    ],
    ids=["strided", "fortran", "list", "requires_grad"],
)
def test_every_layout_gives_the_same_result(name, convert):
    function, arrays = CALLS[name](0)
    assert_allclose(
        mbgpu.to_numpy(function(*map(convert, arrays))[0]), function(*arrays)[0], atol=1e-7
    )


@pytest.mark.parametrize("name", CALLS)
def test_integer_counts_become_float64(backend, name):
    function, arrays = CALLS[name](0)
    counts = [np.ceil(x * 1000).astype(np.int32) for x in arrays]
    result = backend.run(function, *counts)[0]
    assert result.dtype == np.float64
    assert_allclose(result, function(*(1.0 * x for x in counts))[0], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (mbgpu.gsvd, (A, replace_entry(B, (1, 2), np.inf)), {}, "b has inf at row 1, column 2"),
        (mbgpu.gsvd, (A, B.T), {}, "a has 3 and b has 2. Is b transposed"),
        (mbgpu.gsvd, (A, B[0]), {}, r"b must be a matrix.*\(3,\)"),
        (mbgpu.gsvd, (A, B[:, :0]), {}, "at least one row"),
        (mbgpu.gsvd, (0 * A, 0 * B), {}, "all zero"),
        (mbgpu.gsvd, (A, B), {"rank": 0}, "rank must be at least 1"),
        (mbgpu.sca, ([A, B], 2), {"shared": "rows"}, "do have the same number of columns"),
        (mbgpu.sca, ([A, B], 2), {"shared": "cols"}, "shared must be one of 'rows', 'columns'"),
        (mbgpu.sca, ([A, B], 2.5), {"shared": "columns"}, "n_components must be an integer"),
        (mbgpu.sca, (A, 2), {"shared": "rows"}, "blocks must be a list"),
        (
            mbgpu.sca,
            ([A, replace_entry(A, (3, 0), np.nan)], 2),
            {"shared": "rows"},
            r"blocks\[1\] has nan at row 3, column 0",
        ),
        (mbgpu.disco, ([A], 2), {"shared": "rows"}, "at least 2"),
        (mbgpu.disco, ([A, A * 1j], 2), {"shared": "rows"}, r"blocks\[1\] is complex"),
        (mbgpu.disco, ([A, A], 2), {"shared": "rows", "pattern": np.eye(3)}, r"\(2, 2\)"),
        (
            mbgpu.disco,
            ([A, A], 2),
            {"shared": "rows", "pattern": [[1, 0], [1, 0]]},
            "component 1 out",
        ),
        (mbgpu.rotate_to_target, (A, B), {}, "weights must have the shape of matrix"),
        (mbgpu.rotate_to_target, (A, -A), {}, "weights is negative at row 0, column 0"),
        (mbgpu.jadoc, (A,), {}, r"shape \(K, N, N\)"),
        (mbgpu.jadoc, ([np.eye(2), np.eye(3)],), {}, r"matrices\[1\] has shape \(3, 3\)"),
        (
            mbgpu.jadoc,
            ([np.eye(3), 1e-20 * A[:3]],),
            {},
            r"matrices\[1\] is not symmetric: entry \(0, 2\)",
        ),
        (mbgpu.jadoc, ([np.eye(2), np.diag([1, np.nan])],), {}, r"matrices\[1\] has nan at row 1"),
        (mbgpu.jadoc, ([-np.eye(2)],), {"criterion": "logdet"}, "negative eigenvalue"),
        (mbgpu.jadoc, ([np.eye(2)],), {"alpha": 1}, "alpha must be at least 0 and below 1"),
        (mbgpu.jadoc, ([np.eye(2)],), {"weights": [-1]}, "not negative"),
        (mbgpu.jadoc, ([np.eye(2)],), {"init": np.ones((2, 2))}, "orthonormal"),
        (mbgpu.jadoc, ([np.eye(2)],), {"rank": 3}, "rank must be at most"),
        (mbgpu.compositional_pls, (A, B, 1), {}, "same rows"),
        (mbgpu.compositional_pls, (A, A[:, 0], 1), {}, "y has one column.*compositional="),
        (mbgpu.compositional_pls, (A[:1], A[:1], 1), {}, "two samples"),
    ],
)
def test_invalid_input_raises_same_error_on_every_backend(
    backend, function, arguments, options, message
):
    with pytest.raises((ValueError, TypeError), match=message):
        backend.run(function, *arguments, **options)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2, 3], [4]], "b must be a rectangular table"),
        ([["1", "x", "3"]], "b must hold numbers"),
        (np.ma.masked_greater(B, 5), "b has masked entries"),
    ],
)
def test_invalid_array_error_names_the_argument(value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mbgpu.gsvd(A, value)


def test_mixed_backends_error_names_both():
    with pytest.raises(
        TypeError, match=r"a is a numpy array on cpu, but b is a torch.*mbgpu.asarray"
    ):
        mbgpu.gsvd(A, pytest.importorskip("torch").asarray(B))
