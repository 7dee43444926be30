"""A quick rehearsal of backends/check.py, on a host that lacks the optional packages."""

import argparse
import json
import os
import subprocess
import sys
import time
import zipfile

import pytest
from click.testing import CliRunner

from backends import check
from benchmarks import report
from tests.backend import OPTIONAL


def write_blocking_wheel(directory, names):
    """Write a wheel in which importing any of `names` raises `ModuleNotFoundError`."""
    with zipfile.ZipFile(directory / "absent-1-py3-none-any.whl", "w") as wheel:
        for name in names:
            wheel.writestr(f"{name}/__init__.py", f"raise ModuleNotFoundError(name={name!r})")
    return directory / "absent-1-py3-none-any.whl"


def read_outcomes(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return {row["test"].partition("::")[2]: row["outcome"] for row in rows if "test" in row}


def test_rehearsal_records_all_selected_results(tmp_path):
    pytest.importorskip("torch")
    write_blocking_wheel(tmp_path, {*OPTIONAL, "cupy"} - {"torch"})
    parts = ["--part", "real", "--part", "workloads", "--select", "gsvd", "--commit", "abc1234"]
    command = [sys.executable, check.__file__, "--rehearse", "--wheels", ".", "--out", ".", *parts]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "jax: not installed" in process.stdout
    assert len(read_outcomes(tmp_path / "check-torch-cpu.jsonl")) == 5 + 5
    assert list(read_outcomes(tmp_path / "check-numpy-cpu.jsonl").values()) == ["passed"] * 5

    (tmp_path / "check-torch-cpu.jsonl").rename(tmp_path / "check-torch-cuda.jsonl")
    description, _, header, _, *rows = report.format_gpu_results(tmp_path).splitlines()
    assert "at commit abc1234" in description
    assert header == "| Workload | PyTorch | NumPy | Plain PyTorch | Difference |"
    assert len(rows) == 5


def test_every_test_is_collected_without_the_optional_packages(tmp_path):
    paths = [str(write_blocking_wheel(tmp_path, OPTIONAL)), *sys.path]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-p", "no:cacheprovider"]
    process = subprocess.run(
        command, cwd=check.ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:]


def test_failure_crash_and_timeout_preserve_other_results(tmp_path, monkeypatch):
    (tmp_path / "test_faults.py").write_text(
        "import os, time, pytest\n"
        "pytestmark = pytest.mark.parametrize('target', ['numpy:cpu'])\n"
        "def test_fails(target): assert False\n"
        "def test_crashes(target): os._exit(9)\n"
        "def test_hangs(target): time.sleep(600)\n"
        "def test_passes(target): pass\n"
    )
    monkeypatch.setitem(check.TEST_PATHS, "real", str(tmp_path / "test_faults.py"))
    monkeypatch.setattr(check, "TEST_TIMEOUT_SECONDS", 3)
    options = argparse.Namespace(wheels=tmp_path, data=None, out=tmp_path, rehearse=True)
    target = check.Target("numpy", "cpu")
    assert not check.CheckRunner(options, tmp_path).run_part(
        [target], "real", time.monotonic() + 120
    )
    outcomes = read_outcomes(tmp_path / "check-numpy-cpu.jsonl")
    assert {name.partition("[")[0]: outcome for name, outcome in outcomes.items()} == {
        "test_fails": "failed",
        "test_crashes": "stopped",
        "test_hangs": "stopped",
        "test_passes": "passed",
    }


def test_simulated_device_command_prints_the_counts():
    pytest.importorskip("torch")
    from benchmarks.simulated_device import main

    options = ["--shrink", "100", "--select", "hogsvd", "--from-host"]
    header, _, row = CliRunner().invoke(main, options, catch_exceptions=False).output.splitlines()
    fields = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    input_megabytes = 3 * 1000 * 48 * 8 / 1e6
    assert input_megabytes <= float(fields["MB up"]) < 1.5 * input_megabytes
    assert 0 < int(fields["Host reads"]) < int(fields["Launches"]) < 300
