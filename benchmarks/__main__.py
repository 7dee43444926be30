"""python -m benchmarks: run a suite, write its JSON, and regenerate the tables in docs/."""

import json
import subprocess
import sys
from pathlib import Path

import click

from benchmarks import report
from benchmarks.record import RESULTS, ROOT, run_suite

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))
SUITES.remove("workloads")  # backends/check.py runs it.


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--suite", "suites", multiple=True, type=click.Choice([*SUITES, "scaling", "none"]))
@click.option("--backend", default="numpy")
@click.option("--device", default="cpu")
@click.option("--dtype", default="float64")
@click.option(
    "--out", type=click.Path(path_type=Path), help="Write JSON here and do not update docs/."
)
@click.argument("extra", nargs=-1, type=click.UNPROCESSED)
def main(suites, backend, device, dtype, out, extra):
    """Run the peers and scaling suites, or those named. EXTRA goes to pytest, as in `-k gsvd`."""
    exit_status = 0
    for suite in suites or ("peers", "scaling"):
        name = f"{suite}-{backend}-{device.partition(':')[0]}-{dtype}"
        if suite == "scaling":
            command = [sys.executable, "-m", "mbgpu", "bench", "jadoc", "--force", "--dtype", dtype]
            options = ["--backend", backend, "--device", device, "--out", out or RESULTS / name]
            subprocess.run([*command, *options, *extra], cwd=ROOT, check=True)
        elif suite != "none":
            status, record = run_suite(suite, backend, device, dtype, extra)
            click.echo(report.format_cases(record["cases"]))
            exit_status = exit_status or status
            if out or not (extra or status):  # A partial run must not replace a complete one.
                (out or RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    if out is None:
        report.regenerate_docs()
    sys.exit(exit_status)


main()
