"""Test and time mbgpu on every GPU backend that is installed, from a bare checkout.

The default parts run in this order, and stop after nine and a half minutes together:
  real       DISCO, GSVD, JADOC and PLS on public data, against their reference values
  agreement  every method against NumPy, in both precisions, sparse and streamed
  workloads  large fits, the most informative first: on PyTorch and its plain baselines, on the
             host's CPU, on CuPy and on JAX. If run alone, it has the full timeout for each of them.
The other parts each have the full timeout too:
  tests, float64, float32 (benchmarks; these need pytest-benchmark) and scaling

Each result is appended to OUT/check-BACKEND-DEVICE.jsonl as soon as it is available.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.journal import append_record  # noqa: E402

TIMEOUT_SECONDS = 570
TEST_TIMEOUT_SECONDS = 90  # For one test that is not a benchmark
# The time limits of the default parts, and of each backend's workloads. Unused time carries over.
CORRECTNESS_SECONDS = {"real": 70, "agreement": 110}
WORKLOAD_SECONDS = {"torch": 130, "numpy": 110, "cupy": 80, "jax": 70}
DEFAULT_PARTS = (*CORRECTNESS_SECONDS, "workloads")
OPTIONAL_PARTS = ("tests", "float64", "float32", "scaling")
TEST_PATHS = {
    "real": "tests/test_real_data.py",
    "agreement": "tests/backends/test_agreement.py",
    "tests": "tests",
    "workloads": "benchmarks/bench_workloads.py",
    "float64": "benchmarks/bench_gpu.py",
    "float32": "benchmarks/bench_gpu.py",
    "scaling": "benchmarks/bench_sizes.py",
}
STATUS_SCRIPT = (
    "import json, sys; from mbgpu._backends.diagnostics import get_backend_status; "
    "print(json.dumps(get_backend_status(sys.argv[1])))"
)


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}:{self.device}"


class CheckRunner:
    def __init__(self, options, scratch_directory):
        self.options = options
        self.scratch_directory = scratch_directory
        for wheel in options.wheels.glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(scratch_directory / "wheels")
        paths = [ROOT / "src", ROOT, scratch_directory / "wheels", os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's plugins may be broken.
            "MBGPU_SCRATCH": str(scratch_directory),
        }
        if options.data:
            self.environment["MBGPU_DATA"] = str(options.data.resolve())

    def run_python(self, arguments, deadline, **environment):
        """Return a subprocess's exit status and output. Kill its process tree at `deadline`."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self.environment | environment,
                stdout=output,
                stderr=output,
            )
            try:
                child.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                import psutil

                for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                child.wait()
            output.seek(0)
            return child.returncode, output.read()

    def get_journal_path(self, target):
        return self.options.out / f"check-{target.backend}-{target.device}.jsonl"

    def read_journal(self, target):
        path = self.get_journal_path(target)
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def remove_results(self, target, part):
        remaining_lines = [
            json.dumps(row) + "\n" for row in self.read_journal(target) if row["part"] != part
        ]
        self.get_journal_path(target).write_text("".join(remaining_lines))

    def detect_target(self, backend):
        """Return the backend's `Target`, or None. A subprocess queries it, as that may crash."""
        target = Target(backend, "cpu" if self.options.rehearse or backend == "numpy" else "cuda")
        _, output = self.run_python(["-c", STATUS_SCRIPT, backend], time.monotonic() + 60)
        statuses = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
        _, version, devices, hint = statuses[0] if statuses else (0, 0, {}, output[-600:])
        device_name = devices.get("cuda:0" if target.device == "cuda" else "cpu")
        status = f"{version} on {device_name}" if device_name else hint or "no such device"
        print(f"{backend}: {status}")
        if device_name:
            machine = {"part": "machine", "version": version, "card": device_name}
            machine |= {"cores": os.cpu_count(), "commit": self.options.commit}
            # A journal holds one commit on one machine.
            if machine not in self.read_journal(target):
                self.get_journal_path(target).write_text("")
                append_record(self.get_journal_path(target), machine)
        return target if device_name else None

    def run_worker(self, target, part, deadline):
        """Run pytest, and restart it after each crash until no test is left. Return its output."""
        claims_directory = self.scratch_directory / f"{target.backend}-{part}"
        is_benchmark = TEST_PATHS[part].startswith("bench")
        arguments = ["-m", "pytest", TEST_PATHS[part], "-q", "--tb=short"]
        arguments += ["-p", "benchmarks.journal", "-p", "no:cacheprovider"]
        arguments += ["--continue-on-collection-errors", f"--claims={claims_directory}"]
        arguments += [f"--journal={self.get_journal_path(target)}", f"--part={part}"]
        arguments += [f"--test-timeout={TIMEOUT_SECONDS if is_benchmark else TEST_TIMEOUT_SECONDS}"]
        if is_benchmark:
            arguments += ["-p", "pytest_benchmark.plugin"] * (part != "workloads")
            arguments += [f"--backend={target.backend}", f"--device={target.device}"]
            arguments += [f"--dtype={'float32' if part == 'float32' else 'float64'}"]
            arguments += ["-k", self.options.select]
            arguments += [f"--shrink={25 if self.options.rehearse else 1}"]
        else:
            arguments += ["-k", str(target)]
        thread_limits = (
            {} if is_benchmark else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        )
        output = ""
        claim_count = -1
        while time.monotonic() < deadline:
            previous_claim_count = claim_count
            claim_count = len(list(claims_directory.iterdir()))
            if claim_count <= previous_claim_count:  # The last run started no test.
                break
            crashed_tests = self.list_running_tests(claims_directory)
            output = self.run_python(arguments, deadline, **thread_limits)[1]
            if is_benchmark and time.monotonic() >= deadline:
                self.timed_out_tests = self.list_running_tests(claims_directory) - crashed_tests
            if not self.list_unreported_tests(target, part, include_started=False):
                break
        return output

    def list_running_tests(self, claims_directory):
        """Return the tests that have started and have no result, including crashed ones."""
        return {path.read_text() for path in claims_directory.iterdir()} - {""}

    def list_unreported_tests(self, target, part, *, include_started):
        claims_directory = self.scratch_directory / f"{target.backend}-{part}"
        test_list_path = claims_directory.with_suffix(".tests")
        names = (
            test_list_path.read_text().splitlines()
            if test_list_path.exists()
            else [TEST_PATHS[part]]
        )
        reported = {row["test"] for row in self.read_journal(target) if row["part"] == part}
        started = self.list_running_tests(claims_directory)
        return {
            name: name in started
            for name in names
            if name not in reported and (include_started or name not in started)
        }

    def run_part(self, targets, part, deadline):
        """Run `part` on all `targets` concurrently. Return whether nothing failed."""
        self.timed_out_tests = set()
        for target in targets:
            self.remove_results(target, part)
            (self.scratch_directory / f"{target.backend}-{part}").mkdir()
        is_parallel = part in ("agreement", "tests")
        jobs = targets * (min(max(os.cpu_count() // len(targets), 1), 4) if is_parallel else 1)
        with ThreadPoolExecutor(len(jobs)) as pool:
            outputs = list(pool.map(lambda target: self.run_worker(target, part, deadline), jobs))
        passed = [self.report_results(*pair, part) for pair in zip(targets, outputs, strict=False)]
        return all(passed)

    def report_results(self, target, output, part):
        unreported = self.list_unreported_tests(target, part, include_started=True)
        for name, has_started in unreported.items():
            outcome = "stopped" if has_started else "not reached"
            row = {"part": part, "test": name, "outcome": outcome}
            if name in self.timed_out_tests:
                row["outcome"] = "timed out"
            elif has_started or name == TEST_PATHS[part]:
                row["message"] = output[-2000:]
            append_record(self.get_journal_path(target), row)
        rows = [row for row in self.read_journal(target) if row["part"] == part]
        counts = Counter(row["outcome"] for row in rows)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        print(f"{part}, {target}: {summary}")
        for row in rows:
            if "case" in row:
                case = row["case"]
                measurements = [
                    f"{key} {value:.3g}" for key, value in case.items() if isinstance(value, float)
                ]
                print(f"  {case['name']}: {', '.join(measurements) or 'timed out'}")
            if "message" in row and (row["outcome"] != "skipped" or part == "real"):
                lines = row["message"].strip().splitlines() or [""]
                cause = next((line for line in lines if line.startswith("E ")), lines[-1])
                print(f"  {row['outcome']}: {row['test']}: {cause[:200]}")
        # The workloads are ordered by priority, so a timeout is not a failure.
        timeout_outcomes = {"not reached", "timed out"} if part == "workloads" else set()
        return counts.keys() <= {"passed", "skipped", *timeout_outcomes}


def describe_commit():
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return "unknown"


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backend", action="append", choices=list(WORKLOAD_SECONDS), help="default: all")
    add(
        "--part", action="append", choices=[*DEFAULT_PARTS, *OPTIONAL_PARTS], help="may be repeated"
    )
    add("--data", type=Path, help="the directory of reference data sets; default: $MBGPU_DATA")
    add("--wheels", type=Path, default=ROOT / "wheels", help="wheels that this host lacks")
    add("--rehearse", action="store_true", help="run the same steps on the CPU, at small sizes")
    add("--select", default="", help="time only the cases that this `pytest -k` expression matches")
    add("--commit", default=describe_commit(), help="recorded with the results; default: git's")
    add("--out", type=Path, help="default: benchmarks/results, or build/rehearsal")
    options = parser.parse_args()
    default = ROOT / ("build/rehearsal" if options.rehearse else "benchmarks/results")
    options.out = (options.out or default).resolve()
    return options


def main():
    sys.stdout.reconfigure(line_buffering=True)
    options = parse_options()
    start = time.monotonic()
    passed = []
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch_directory, ThreadPoolExecutor() as pool:
        runner = CheckRunner(options, Path(scratch_directory))
        backends = [name for name in WORKLOAD_SECONDS if name in (options.backend or [name])]
        all_targets = list(filter(None, pool.map(runner.detect_target, backends)))
        targets = [target for target in all_targets if target.backend != "numpy"]
        if not targets and backends != ["numpy"]:
            sys.exit("No GPU backend was found. --wheels adds packages; --rehearse uses the CPU.")
        parts = options.part or DEFAULT_PARTS
        deadline = start
        for part, seconds in CORRECTNESS_SECONDS.items():
            deadline += seconds
            if part in parts and targets:
                passed.append(runner.run_part(targets, part, deadline))
        if "workloads" in parts:
            deadline = (
                start
                + TIMEOUT_SECONDS
                - sum(WORKLOAD_SECONDS[target.backend] for target in all_targets)
            )
            for target in all_targets:  # Sequential, so that timings do not compete.
                deadline += WORKLOAD_SECONDS[target.backend]
                if len(parts) == 1:
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                passed.append(runner.run_part([target], "workloads", deadline))
        for part in filter(parts.__contains__, OPTIONAL_PARTS):
            passed += [
                runner.run_part([target], part, time.monotonic() + TIMEOUT_SECONDS)
                for target in targets
            ]
    print(f"{time.monotonic() - start:.0f} s. The results are in {options.out}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
