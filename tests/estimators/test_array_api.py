"""scikit-learn's own checks of estimators on other libraries' arrays."""

import pytest
from sklearn.utils._array_api import NamespaceAndDevice
from sklearn.utils.estimator_checks import check_array_api_input

import mbgpu
from tests.estimators.test_scikit_learn import TWO_BLOCKS

MODELS = [
    *(kind(2, block_sizes=(4, -1)) for kind in [mbgpu.SCA, *TWO_BLOCKS]),
    mbgpu.CompositionalPLS(compositional="none", constraint="x"),
    mbgpu.CompositionalPLS(compositional="x", cv=3),
    mbgpu.BlockPLSDA(keep=3, block_sizes=(4, -1)),
    mbgpu.BlockPLS(keep=3, block_sizes=(4, -1)),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize(
    ("namespace", "device", "dtype_name"),
    [
        ("numpy", None, "float64"),
        ("array_api_strict", "CPU_DEVICE", "float64"),
        ("array_api_strict", "device1", "float32"),
        ("torch", "cpu", "float64"),
        ("torch", "cpu", "float32"),
    ],
)
def test_results_preserve_namespace_device_and_dtype(model, namespace, device, dtype_name):
    check_array_api_input(
        type(model).__name__,
        model,
        NamespaceAndDevice(namespace, device),
        dtype_name=dtype_name,
        check_values=dtype_name == "float64",
    )
