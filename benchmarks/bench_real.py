"""The public data sets of the tests, through the functions and through every command."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mbgpu
from benchmarks import peers, workloads

DATA_DIRECTORY = Path(os.environ.get("MBGPU_DATA", Path(__file__).parents[2] / "shared" / "data"))
pytestmark = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason="data not found; set MBGPU_DATA"
)

TUMOURS = [DATA_DIRECTORY / "stategra_gbm" / f"{name}.csv" for name in ("mrna", "mirna")]
SOILS = [DATA_DIRECTORY / "gemas" / f"{name}.csv" for name in ("elements", "texture")]
INFANTS = [
    DATA_DIRECTORY / "he_infants" / f"{name}.csv" for name in ("genera_counts", "metabolites")
]
MICE = [DATA_DIRECTORY / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid")]


def read_arrays(paths):
    return [pd.read_csv(path, index_col=0).to_numpy(float) for path in paths]


def compute_lagged_covariances():
    signal = pd.read_csv(DATA_DIRECTORY / "eeg_blinks" / "eeg.csv").to_numpy()
    signal = signal - signal.mean(axis=0)
    return np.stack([np.cov((signal[lag:] + signal[:-lag]).T) for lag in range(1, 33)])


@pytest.mark.parametrize("method", ["sca", "disco"])
def test_glioblastoma(case, method):
    blocks = [(x - x.mean(axis=0)) / x.std(axis=0) / x.size**0.5 for x in read_arrays(TUMOURS)]
    name = "glioblastoma, 169 x (600 + 300), R = 6"
    workloads.time_decomposition(case, method.upper(), name, getattr(mbgpu, method), blocks, 6)
    if case.compares_peers and method == "sca":
        peers.time_truncated_svds(case, blocks, 6, exact=True)
    elif case.compares_peers:
        peers.time_thin_svd(case, blocks)


def test_mice(case):
    a, b = (x.T for x in read_arrays(MICE))
    workloads.time_gsvd(case, "GSVD", "mice, (120 + 21) x 40", a, b)
    if case.compares_peers:
        peers.time_easygsvd(case, a, b)


def test_eeg(case):
    matrices = compute_lagged_covariances()
    peer_residual = peers.time_authors_jadoc(case, matrices) if case.compares_peers else None
    workloads.time_jadoc(case, "JADOC", "EEG, N = 19, K = 32", matrices, peer_residual)


@pytest.mark.parametrize(
    ("name", "paths", "n_components"), [("soils", SOILS, 2), ("infants", INFANTS, 5)]
)
def test_compositions(case, name, paths, n_components):
    x, y = read_arrays(paths)
    is_complete = np.isfinite(np.hstack([x, y])).all(axis=1)
    x = x[is_complete] + 0.5
    y = y[is_complete] + 0.5
    title = f"{name}, {len(x):,} x ({x.shape[1]}, {y.shape[1]}), {n_components} components"
    workloads.time_pls(case, "PLS", title, x, y, n_components)
    if case.compares_peers:
        peers.time_pls(case, x, y, n_components)


@pytest.mark.parametrize(
    "command",
    [
        "sca",
        "disco",
        "gsvd",
        "hogsvd",
        "sca-ind",
        "common-factors",
        "pls",
        "jadoc",
        "apply",
        "demo",
    ],
)
def test_command(case, tmp_path, command):
    if case.dtype != "float64":
        pytest.skip("commands read float64")

    def run_command(command, *arguments):
        device_options = ["--backend", case.backend, "--device", case.device]
        command_line = [sys.executable, "-m", "mbgpu", command, *device_options, *arguments]
        subprocess.run(command_line, check=True, capture_output=True)

    name = "glioblastoma"
    files = TUMOURS
    if command == "pls":
        name = "infants"
        files = INFANTS
    elif command == "jadoc":
        name = "EEG"
        files = [tmp_path / "eeg.npy"]
        np.save(files[0], compute_lagged_covariances())
    elif command == "apply":
        run_command("sca", *TUMOURS, "--out", tmp_path / "model")
        files = [tmp_path / "model", *TUMOURS]
    arguments = [*files, "--out", tmp_path / "out", "--force"]
    if command == "demo":
        name = "its own data"
        arguments = []
    case.benchmark.pedantic(run_command, (command, *arguments), rounds=2)
    case.record.update(group=f"`mbgpu {command}`", name=name)
