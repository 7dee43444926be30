"""python -m benchmarks.simulated_device: what the GPU workloads cost the host, without a GPU."""

import json
import time
import warnings

import click
import pytest

from benchmarks import report
from benchmarks.device_workloads import create_workloads, move_to_device
from benchmarks.record import RESULTS
from tests.simulated import SimulatedDevice


def count_workload(workload, from_host):
    """Return the counts of one call. Host time is the wall time outside PyTorch's kernels."""
    arrays = workload.draw("torch", "cpu")
    if not from_host:
        arrays = [move_to_device(x, "torch", "cpu") for x in arrays]
    with pytest.MonkeyPatch.context() as monkeypatch, SimulatedDevice(monkeypatch) as device:
        start = time.perf_counter()
        if from_host:
            workload.call_from_host(arrays, "torch", "cpu")
        else:
            workload.call(*arrays)
        seconds = time.perf_counter() - start
    return {
        "name": workload.name,
        "launches": device.operations,
        "host_reads": len(device.reads),
        "uploaded_bytes": sum(device.uploads),
        "downloaded_bytes": sum(device.reads),
        "host_seconds": round(seconds - device.kernel_seconds, 3),
    }


@click.command()
@click.option(
    "--shrink",
    type=click.IntRange(1),
    default=4,
    help="Divide the sizes by this.",
    show_default=True,
)
@click.option("--select", default="", help="Only the workloads whose names contain this text.")
@click.option("--from-host", is_flag=True, help="Start from NumPy's and SciPy's arrays.")
@click.option("--record", is_flag=True, help="Replace the table in docs/measurements.md.")
def main(shrink, select, from_host, record):
    """Print launches, host reads, bytes each way and host time, with PyTorch's CPU as the GPU."""
    workloads = [workload for workload in create_workloads(shrink) if select in workload.name]
    if not workloads:
        raise click.UsageError(f"No workload's name contains {select!r}.")
    count_workload(create_workloads(shrink=1000)[0], from_host)  # Imports would count as host time.
    click.echo(report.format_counts([]))
    cases = []
    for workload in workloads:
        cases.append(count_workload(workload, from_host))
        click.echo(report.format_counts(cases).splitlines()[-1])
    if record:
        (RESULTS / "simulated-device.json").write_text(json.dumps(cases, indent=1) + "\n")
        report.regenerate_docs()


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main()
