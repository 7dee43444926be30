"""The results table with one row per run, the machine's description, and summary statistics."""

import io
import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, get_type_hints

import cpuinfo
import numpy as np
import pandas as pd
import psutil
from scipy import stats
from threadpoolctl import threadpool_info

from mbgpu._backends.diagnostics import get_backend_status
from mbgpu._files import replace_file
from mbgpu.benchmark.sweep import SOLVERS, Case, Measurement, Measurements, SolverConfig

FILE_STEM = "jadoc-scaling"
MIN_EXPONENT_POINTS = 4  # With fewer, the confidence interval has at most one degree of freedom.
_COLUMNS = [*SolverConfig._fields, *Case._fields, *Measurement._fields]
_FLOAT_COLUMNS = [
    name
    for name, annotation in (get_type_hints(Case) | get_type_hints(Measurement)).items()
    if annotation is float and name != "steps"  # `steps` is written as an integer.
]
_DIMENSION_SYMBOLS = {"size": "N", "matrices": "K"}


def _describe_machine(configs: Sequence[SolverConfig]) -> dict[str, dict[str, str]]:
    """Return the hardware, thread counts and versions that `configs` run on."""
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} logical"
    cpu_name = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    hardware = {"cpu": f"{cpu_name} ({cores})"}
    versions = {"Python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("mbgpu", "numpy", "scipy")}
    for backend in dict.fromkeys(config.backend for config in configs):
        status = get_backend_status(backend)
        versions[backend] = str(status.version)
        devices = {config.device for config in configs if config.backend == backend} - {"cpu"}
        for device in sorted(devices):
            hardware[f"{backend} {device}"] = status.devices[device]
    packages = {SOLVERS[config.solver].package for config in configs}
    # The authors' jadoc.py is a single file without a version. It compiles its loops with Numba.
    packages = {"numba" if name == "jadoc" else name for name in packages}
    versions |= {name: metadata.version(name) for name in sorted(filter(None, packages))}
    threads = {pool["internal_api"]: str(pool["num_threads"]) for pool in threadpool_info()}
    return {"hardware": hardware, "threads": threads, "versions": versions}


def read_runs(directory: Path) -> pd.DataFrame:
    """Read the results table, ignoring a last line that an interruption truncated."""
    path = directory / f"{FILE_STEM}.csv"
    text = path.read_text(encoding="utf-8").rpartition("\n")[0]
    if text.partition("\n")[0].split(",") != _COLUMNS:
        raise ValueError(
            f"{path} has the columns of another program or version; pass --force or another --out."
        )
    # `similarity` identifies a run, and before pandas 3.1 `read_csv` does not round-trip floats.
    runs = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(_FLOAT_COLUMNS, object))
    runs = runs.astype(dict.fromkeys(_FLOAT_COLUMNS, float))
    text_defaults = {"step_precision": "", "note": ""}
    return runs.astype(dict.fromkeys(text_defaults, "string")).fillna(text_defaults)


def read_machine(directory: Path) -> dict[str, dict[str, str]]:
    return json.loads((directory / f"{FILE_STEM}.json").read_text(encoding="utf-8"))


def _format_csv(measurements: Measurements, header: bool) -> str:
    def round_value(value: object) -> object:
        return float(f"{value:.5g}") if isinstance(value, float) else value

    rows = [
        [*config, *case, *map(round_value, measurement)]
        for (config, case), measurement in measurements.items()
    ]
    runs = pd.DataFrame(rows, columns=_COLUMNS).astype({"steps": "Int64"})
    return runs.to_csv(index=False, header=header, lineterminator="\n")


def append_run(directory: Path, config: SolverConfig, case: Case, measurement: Measurement) -> None:
    with (directory / f"{FILE_STEM}.csv").open("a", encoding="utf-8") as file:
        file.write(_format_csv({(config, case): measurement}, header=False))


def _merge_machine(
    directory: Path, machine: dict[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Return the description in `directory` extended by `machine`. Raise if they conflict."""
    merged = read_machine(directory)
    for section, entries in machine.items():
        for name, value in entries.items():
            if (previous_value := merged[section].setdefault(name, value)) != value:
                raise ValueError(
                    f"The runs in {directory} had different {section}: {name} was "
                    f"{previous_value} and is now {value}. Pass --force or another --out."
                )
    return merged


def prepare_directory(
    directory: Path,
    configs: Sequence[SolverConfig],
    cases: Sequence[Case],
    time_limit: float,
    overwrite: bool,
) -> Measurements:
    """Prepare `directory` for `append_run`, and return the previous measurements that are kept.

    A skipped run among `configs` and `cases` is retried, unless it exceeded `time_limit`.
    """
    measurements: Measurements = {}
    machine = _describe_machine(configs)
    if not overwrite and (directory / f"{FILE_STEM}.csv").exists():
        for row in read_runs(directory).to_dict("records"):
            config = SolverConfig._make(row[name] for name in SolverConfig._fields)
            case = Case._make(row[name] for name in Case._fields)
            measurement = Measurement._make(row[name] for name in Measurement._fields)
            is_final = not measurement.note or measurement.exceeded_seconds >= time_limit
            if is_final or config not in configs or case not in cases:
                measurements[config, case] = measurement
        machine = _merge_machine(directory, machine)
    elif not overwrite and (existing_path := next(directory.glob(f"{FILE_STEM}.*"), None)):
        raise ValueError(
            f"{existing_path} exists without its table; pass --force or another --out."
        )
    directory.mkdir(parents=True, exist_ok=True)
    # The table first: old rows must never appear with the description of another machine.
    contents = {
        "csv": _format_csv(measurements, header=True),
        "json": json.dumps(machine, indent=1) + "\n",
    }
    for suffix, text in contents.items():
        with replace_file(directory / f"{FILE_STEM}.{suffix}") as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return measurements


class ScalingSeries(NamedTuple):
    """The runs in which one dimension varies and the other is fixed."""

    varied_column: str
    symbol: str  # Of the varied dimension: "N" or "K".
    fixed_label: str  # Such as "K = 10".
    runs: pd.DataFrame


class Exponent(NamedTuple):
    value: float
    margin: float  # The half-width of the 95% confidence interval.
    fitted_range: tuple[int, int]


def select_series(runs: pd.DataFrame) -> list[ScalingSeries]:
    """Return the series along N and along K, at the fixed value that has the most points.

    Ties select the largest value, where overhead matters least. Shapes that every solver skipped
    are excluded.
    """
    has_result = (runs["note"] == "").groupby([runs["size"], runs["matrices"]]).transform("any")
    if has_result.any():
        runs = runs[has_result]
    candidates = []
    for varied, fixed in [("size", "matrices"), ("matrices", "size")]:
        fixed_value = runs.groupby(fixed)[varied].nunique().iloc[::-1].idxmax()
        label = f"{_DIMENSION_SYMBOLS[fixed]} = {fixed_value}"
        selected = runs[runs[fixed] == fixed_value]
        candidates.append(ScalingSeries(varied, _DIMENSION_SYMBOLS[varied], label, selected))
    varying = [series for series in candidates if series.runs[series.varied_column].nunique() > 1]
    return varying or candidates[:1]


def group_by_config(runs: pd.DataFrame) -> list[tuple[SolverConfig, pd.DataFrame]]:
    groups = runs.groupby(list(SolverConfig._fields), sort=False)
    return [(SolverConfig(*key), config_runs) for key, config_runs in groups]


def format_config(config: SolverConfig) -> str:
    solver = SOLVERS[config.solver]
    if solver.is_third_party:
        return solver.title
    return f"{solver.title} ({config.backend}, {config.device}, {config.dtype})"


def aggregate_runs(runs: pd.DataFrame, varied_column: str, metric: str) -> pd.DataFrame:
    """Return the geometric "mean" of `metric` by `varied_column`, with "low" and "high" at 1 SE.

    Each seed's runs are first averaged over the similarities, so the standard error reflects only
    the variance between seeds. A value with a skipped run is omitted: the rest would be biased.
    """
    skipped_values = runs.loc[runs["note"] != "", varied_column]
    runs = runs[~runs[varied_column].isin(skipped_values) & (runs[metric] > 0)]
    keys = [runs[varied_column], runs["seed"]]
    by_seed = np.log(runs[metric]).groupby(keys).agg(["mean", "count"])
    log_values = by_seed["mean"][by_seed["count"] == by_seed["count"].max()].groupby(varied_column)
    mean = log_values.mean()
    sem = log_values.sem()
    return np.exp(pd.DataFrame({"mean": mean, "low": mean - sem, "high": mean + sem}))


def fit_exponent(runs: pd.DataFrame, varied_column: str, metric: str) -> Exponent | None:
    """Fit the log-log slope over the upper half of the points, where overhead matters least.

    At least `MIN_EXPONENT_POINTS` points are used. The confidence interval comes from the
    regression residuals, so both curvature and noise widen it.
    """
    means = aggregate_runs(runs, varied_column, metric)["mean"]
    if len(means) < MIN_EXPONENT_POINTS:
        return None
    means = means.iloc[-max(MIN_EXPONENT_POINTS, (len(means) + 1) // 2) :]
    regression = stats.linregress(np.log(means.index), np.log(means))
    margin = regression.stderr * stats.t.ppf(0.975, len(means) - 2)
    return Exponent(regression.slope, margin, (means.index[0], means.index[-1]))


def format_exponents(directory: Path) -> str:
    """Return the exponents of the runs in `directory` as a Markdown table."""
    metrics = {"seconds": "Time", "seconds_per_step": "Time per step", "peak_mb": "Peak memory"}
    rows = []
    for series in select_series(read_runs(directory)):
        for config, runs in group_by_config(series.runs):
            exponents = {name: fit_exponent(runs, series.varied_column, name) for name in metrics}
            if (time_exponent := exponents["seconds"]) is None:
                continue
            start, stop = time_exponent.fitted_range
            cells = [
                f"{exponent.value:.2f} +/- {exponent.margin:.2f}"
                if exponent and exponent.fitted_range == time_exponent.fitted_range
                else ""
                for exponent in exponents.values()
            ]
            range_label = f"{series.symbol} = {start:,} to {stop:,}, {series.fixed_label}"
            rows.append([format_config(config), range_label, *cells])
    if not rows:
        return f"No exponents: each requires {MIN_EXPONENT_POINTS} values of N or of K."
    lines = [["Exponent, with 95% interval", "Over", *metrics.values()], ["---"] * 5, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
