"""Rewrites the text between `<!-- name -->` and `<!-- end -->` in the manual from the results."""

import json
import re
from collections import defaultdict
from statistics import geometric_mean

from benchmarks.record import RESULTS, ROOT
from mbgpu.benchmark.results import format_exponents

# By a pattern for the start of "group: name"
TITLES = {
    "jadoc-reach": "JADOC, time to reach the peer's residual",
    "jadoc-default": "JADOC, default call, to a lower residual",
    "jadoc-published": 'JADOC, `method="published"`',
    "jadoc-offdiag": 'JADOC, `criterion="offdiag"`',
    "ajd-logdet": "`ajd`, positive matrices",
    "ajd-offdiag": "`ajd`, indefinite matrices",
    "gsvd-(tall|ill|square)": "GSVD, large",
    "gsvd-lapack": "GSVD",
    "disco": "DISCO with its test of links",
    "sca-": "SCA, dense",
    "cells: (sca|SCA)": "SCA, sparse single cells",
    "cells: (disco|Disco)": "DISCO, sparse single cells",
    "pls": "PLS, 10 components",
    "Tuning: .*fits$": "Tuning `BlockPLSDA`",
    "Tuning: .*per fit$": "Tuning `BlockPLSDA`",
}
HEADLINES = (
    "jadoc-default",
    "gsvd-(tall|ill|square)",
    "disco",
    "cells: (sca|SCA)",
    "pls",
    "Tuning: .*fits$",
)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _format_number(value):
    if value >= 20:
        return f"{value:,.0f}"
    if value >= 4:
        return f"{value:.1f}"
    return f"{value:.2g}" if value < 1 else f"{value:.2f}"


def _compute_speedup(case):
    return case["peer_seconds"] / case["seconds"]


_COLUMNS = {
    "Case": lambda case: case["name"],
    "ms": lambda case: _format_number(1e3 * case["seconds"]),
    "Peer": lambda case: case["peer"],
    "Peer ms": lambda case: _format_number(1e3 * case["peer_seconds"]),
    "Speed-up": lambda case: _format_number(_compute_speedup(case)),
    "Error": lambda case: f"{case['error']:.3g}",
    "Peer's error": lambda case: f"{case['peer_error']:.3g}",
    "Peak MB": lambda case: _format_number(case["peak_mb"]),
    "Over its function": lambda case: f"{case['overhead']:+.0%}",
    "Over NumPy": lambda case: _format_number(case["seconds"] / case["numpy"]),
    "With transfer, ms": lambda case: _format_number(1e3 * case["with_transfer"]),
    "Note": lambda case: case["note"],
}


def format_cases(cases, prefix=False):
    """Return a table with the columns that any of `cases` has."""

    def format_cell(column, case):
        try:
            return column(case)
        except KeyError:
            return ""

    if prefix:
        cases = [case | {"name": f"{case['group']}: {case['name']}"} for case in cases]
    columns = {
        name: [format_cell(column, case) for case in cases] for name, column in _COLUMNS.items()
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return format_table(list(columns), zip(*columns.values(), strict=True))


def _load_results(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def _format_summary(groups):
    suites = ["peers", "ajd", "cells", "peaks", "supervised"]
    cases = [
        case for name in suites for case in _load_results(f"{name}-numpy-cpu-float64")["cases"]
    ]
    rows = []
    for group in groups:
        compared = [
            case
            for case in cases
            if "peer" in case and re.match(group, f"{case['group']}: {case['name']}")
        ]
        if not compared:
            continue
        title = TITLES[group]
        ratios = [_compute_speedup(case) for case in compared]
        description = f"{title}; {compared[0]['name']}"
        ratio = f"**{_format_number(geometric_mean(ratios))}x**"
        if len(compared) > 1:
            description = f"{title}; {len(compared)} cases"
            ratio += f" ({_format_number(min(ratios))} to {_format_number(max(ratios))})"
        names = "; ".join(dict.fromkeys(case["peer"] for case in compared))
        rows.append([description, names, ratio])
    return format_table(["Work", "Fastest peer", "Speed-up"], rows)


def _format_machine():
    record = _load_results("peers-numpy-cpu-float64")
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    rates = f"{record['product_gflops']} GFLOP/s in float64, copying {record['copy_gb_per_s']} GB/s"
    return f"Measured on {record['hardware']} ({rates}), with {versions}."


def _format_scaling():
    return format_exponents(RESULTS / "scaling-numpy-cpu-float64")


def _format_rates():
    def format_peer_rate(case):
        return f"{case['peer_rate']:.0%} of {case['peer_runs']}" if "peer_rate" in case else ""

    rows = [
        [case["group"], case["name"], case["runs"], f"{case['rate']:.1%}", format_peer_rate(case)]
        for case in _load_results("rates-numpy-cpu-float64")["cases"]
    ]
    return format_table(["Question", "Data", "Runs", "Rate", "AJIVE"], rows)


def _load_journal(path):
    """Return the machine's record, and the passed cases of each part."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    (machine,) = (row for row in rows if row["part"] == "machine")
    cases_by_part = {}
    for row in rows:
        if row.get("outcome") == "passed" and "case" in row:
            cases_by_part.setdefault(row["part"], []).append(row["case"])
    return machine, cases_by_part


def _format_seconds(case, key="seconds"):
    if "exceeded_seconds" in case:
        return f"over {case['exceeded_seconds']}"
    return f"{case[key]:.3g}" if key in case else ""


def _format_device_seconds(case):
    keys = ("seconds", "from_host_seconds")
    return " / ".join(_format_seconds(case, key) for key in keys) if case else ""


def _format_workload(name, cases_by_backend):
    cases = defaultdict(dict, cases_by_backend)
    summaries = [case["summary"] for case in cases_by_backend.values() if "summary" in case]
    difference = (max(summaries) - min(summaries)) / max(summaries) if len(summaries) > 1 else None
    kernel_fraction = cases["torch"].get("kernel_share")
    return {
        "Workload": name,
        "PyTorch": _format_device_seconds(cases["torch"]),
        "Kernels": "" if kernel_fraction is None else f"{kernel_fraction:.0%}",
        "CuPy": _format_device_seconds(cases["cupy"]),
        "JAX": _format_device_seconds(cases["jax"]),
        "JAX, first call": _format_seconds(cases["jax"], "first_call"),
        "NumPy": _format_seconds(cases["numpy"]),
        "Plain PyTorch": _format_seconds(cases["torch"], "plain_seconds"),
        "rapids-singlecell": _format_seconds(cases["cupy"], "rapids_seconds"),
        "Difference": "" if difference is None else f"{difference:.0e}",
    }


def format_gpu_results(directory=RESULTS):
    """Format the journals of backends/check.py: the workloads, then the optional parts."""
    machines = []
    sections = []
    workloads = {}
    paths = [
        *sorted(directory.glob("check-*-cuda.jsonl")),
        *directory.glob("check-numpy-cpu.jsonl"),
    ]
    for path in paths:
        backend = path.stem.split("-")[1]
        machine, cases_by_part = _load_journal(path)
        title = "{backend} {version} on {card} ({cores} cores) at commit {commit}"
        machines.append(title.format(backend=backend, **machine))
        for case in cases_by_part.pop("workloads", []):
            workloads.setdefault(case["name"], {})[backend] = case
        for part, cases in cases_by_part.items():
            sections.append(f"### {backend}, {part}\n\n{format_cases(cases)}")
    if not workloads:
        return "\n\n".join(sections) or "No GPU has run this part yet."
    rows = [_format_workload(name, workloads[name]) for name in sorted(workloads)]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    workload_table = format_table(header, [[row[column] for column in header] for row in rows])
    return "\n\n".join([f"Measured with {'; '.join(machines)}.", workload_table, *sections])


def format_counts(cases):
    """Format the results of `benchmarks.simulated_device`."""
    rows = [
        [
            case["name"],
            f"{case['launches']:,}",
            f"{case['host_reads']:,}",
            f"{case['uploaded_bytes'] / 1e6:,.2f}",
            f"{case['downloaded_bytes'] / 1e6:,.2f}",
            f"{case['host_seconds']:.2f}",
        ]
        for case in cases
    ]
    return format_table(
        ["Workload", "Launches", "Host reads", "MB up", "MB down", "Host seconds"], rows
    )


SECTIONS = {
    "headline": lambda: _format_summary(HEADLINES),
    "summary": lambda: _format_summary(TITLES),
    "machine": _format_machine,
    "scaling": _format_scaling,
    "gpus": format_gpu_results,
    "simulated": lambda: format_counts(_load_results("simulated-device")),
    "rates": _format_rates,
}


def _format_section(match):
    name = match[1]
    try:
        text = (
            SECTIONS[name]()
            if name in SECTIONS
            else format_cases(_load_results(name)["cases"], prefix=True)
        )
    except FileNotFoundError:
        text = "Not measured."
    return f"<!-- {name} -->\n{text}\n<!-- end -->"


def regenerate_docs():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = re.sub(
            r"<!-- ([\w-]+) -->\n.*?<!-- end -->", _format_section, path.read_text(), flags=re.S
        )
        path.write_text(text)
