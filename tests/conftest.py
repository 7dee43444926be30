"""The `backend` fixture, which runs a test on every array library and device at hand."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.backend import PLACES, Backend

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("MBGPU_XLA_ON_CPU", "1")  # What a GPU would run
os.environ.setdefault("MPLBACKEND", "Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    import threadpoolctl

    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1)
    os.environ.setdefault(
        "JAX_DISABLE_MOST_OPTIMIZATIONS", "1"
    )  # Compiling takes most of the time.


QUICK_DIRECTORIES = ("src/", "tests/methods/", "tests/numerics/")


def pytest_addoption(parser):
    description = f"only {', '.join(QUICK_DIRECTORIES)}, without the tests marked slow"
    parser.addoption("--quick", action="store_true", help=description)


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.is_file():
        name = collection_path.relative_to(config.rootpath).as_posix()
        return None if name.startswith(QUICK_DIRECTORIES) else True


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("backend", "numpy:cpu") != "numpy:cpu":
            item.add_marker(pytest.mark.slow)
    if config.getoption("quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and not any(
        "backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ):
        chosen = os.environ.get("MBGPU_TEST_BACKENDS")
        metafunc.parametrize("backend", chosen.split(",") if chosen else PLACES, indirect=True)


@pytest.fixture
def backend(request):
    return Backend(request.param)


@pytest.fixture
def simulated(monkeypatch):
    """PyTorch's CPU, posing as a GPU. Within `with simulated:`, its transfers are counted."""
    pytest.importorskip("torch")
    from tests.simulated import SimulatedDevice

    return SimulatedDevice(monkeypatch)


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(20240)


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data sets, which the project does not ship."""
    folder = Path(
        os.environ.get("MBGPU_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
    )
    if not folder.is_dir():
        pytest.skip("no reference data; docs/data.md says how to obtain them")
    return folder
