"""Run one suite under pytest-benchmark, and extract the relevant fields of its JSON."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mbgpu._backends.diagnostics import measure_throughput
from mbgpu._backends.registry import load_backend, resolve_device

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PACKAGES = {"numpy", "scipy", "scikit-learn", "torch", "jax", "cupy-cuda12x", "cupy-cuda13x"}
PEERS = {
    "cca-zoo",
    "easygsvd",
    "gsvd4py",
    "ikpls",
    "mvlearn",
    "numba",
    "pandas",
    "pyriemann",
    "qndiag",
}


def _round_float(value):
    return float(f"{value:.4g}") if isinstance(value, float) else value


def run_suite(suite, backend, device, dtype, pytest_arguments):
    """Return the exit status, and the record of the cases that passed."""
    with tempfile.TemporaryDirectory() as directory:
        json_path = Path(directory) / "raw.json"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            f"benchmarks/bench_{suite}.py",
            *pytest_arguments,
        ]
        options = {
            "backend": backend,
            "device": device,
            "dtype": dtype,
            "benchmark-json": json_path,
        }
        command += [f"--{name}={value}" for name, value in options.items()]
        status = subprocess.run([*command, "--benchmark-quiet"], cwd=ROOT).returncode
        measurements = json.loads(json_path.read_text())
    adapter = load_backend(backend)
    hardware = adapter.list_devices()[resolve_device(adapter, device)]
    processor = f"{measurements['machine_info']['cpu'].get('brand_raw')}, {os.cpu_count()} cores"
    product_rate, copy_rate = measure_throughput(backend, device, dtype)
    installed = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in importlib.metadata.distributions()
    }
    return status, {
        "suite": suite,
        "backend": backend,
        "device": device,
        "dtype": dtype,
        "hardware": processor if device == "cpu" else f"{hardware}; {processor}",
        "versions": {name: installed[name] for name in sorted((PACKAGES | PEERS) & set(installed))},
        "product_gflops": round(product_rate / 1e9),
        "copy_gb_per_s": round(copy_rate / 1e9, 1),
        "cases": [
            {
                key: _round_float(value)
                for key, value in (case["extra_info"] | {"seconds": case["stats"]["min"]}).items()
            }
            for case in measurements["benchmarks"]
        ],
    }
