"""The commands that fit an estimator, and write its tables, the model and the report."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

import mbgpu
from mbgpu._preprocessing.inputs import as_table
from mbgpu._validation.names import find_name_indices
from mbgpu.cli import targets
from mbgpu.cli.conclusions import describe_fit
from mbgpu.cli.report import TitledTable, list_fit_figures
from mbgpu.cli.run import REPORT_FILE_NAME, Run, start_run
from mbgpu.estimators.inspection import is_supervised
from mbgpu.io.results import build_file_names

MODEL_FILE_NAME = "model.npz"
_MAX_DEFAULT_SUPERVISED_COMPONENTS = 10
# Options that are passed unchanged to the estimator parameter of the same name.
_DECOMPOSITION_OPTIONS = (
    "shared",
    "center",
    "scale",
    "weighting",
    "min_prevalence",
    "whiten",
    "threshold",
    "min_correlation",
    "alpha",
)
_PLS_OPTIONS = ("constraint", "compositional", "scale", "min_prevalence")
_BLOCK_PLS_OPTIONS = ("design", "rule", "scale", "seed", "min_prevalence")


class _FitResult(NamedTuple):
    """A fitted model, its training data and the command-specific content of its report."""

    model: Any
    blocks: dict[Any, Any]
    title: str
    subtitle: str
    tables: list[TitledTable]
    y: Any = None  # The target of a supervised model.
    evaluation: Any = None  # Its `performance`, or the permutation test of PLS.
    stability: pd.DataFrame | None = None


def _fit_and_report(
    options: dict[str, Any], fit: Callable[[Run], _FitResult], *expected_file_names: str
) -> None:
    """Call `fit`, which writes its specific tables; then write the summary, model and report."""
    input_paths = [*options["files"], *targets.find_target_files(options)]
    common_file_names = (MODEL_FILE_NAME, "summary.csv", REPORT_FILE_NAME)
    with start_run(options, input_paths, *common_file_names, *expected_file_names) as run:
        result = fit(run)
        run.write_table(result.model.summary(), "summary.csv", "component")
        model_path = run.staging_directory / MODEL_FILE_NAME
        mbgpu.save(result.model, model_path, samples=options["model_samples"])
        _report_fit(run, result)


def _report_fit(run: Run, result: _FitResult) -> None:
    """Test the components against the metadata, and write the report."""
    model = result.model
    color = run.inputs.get_color()
    groups = run.inputs.get_groups()
    metadata = run.inputs.metadata
    if getattr(model, "shared", None) == "columns" and run.options["metadata"] is None:
        # The blocks have different samples, even where their names or indices are equal.
        metadata = pd.concat(
            run.inputs.get_annotations("samples", scores.index, name)
            for name, scores in model.score_tables().items()
        )
        color = None if color is None else metadata[color.name]
    if is_supervised(model) and run.options["color"] is None:
        color = pd.DataFrame(result.y).iloc[:, 0]
    associations = pd.DataFrame()
    if not metadata.empty:
        target = result.blocks["y"] if isinstance(model, mbgpu.CompositionalPLS) else result.y
        associations = mbgpu.associations(model, metadata, groups=groups, y=target)
    tables = list(result.tables)
    if not associations.empty:
        table = associations.set_index("component")
        run.write_table(table, "associations.csv", "component")
        table = table.replace("", np.nan).dropna(axis=1, how="all")
        tables.insert(1, ("Associations of the components with the metadata", table))
    figures = list(list_fit_figures(model, result.blocks, color, associations, result.evaluation))
    conclusions = describe_fit(
        model,
        associations,
        y=result.y,
        groups=groups,
        evaluation=result.evaluation,
        stability=result.stability,
    )
    run.write_report(result.title, result.subtitle, tables, figures, conclusions)


def _fit_estimator(
    run: Run, class_name: str, *data: Any, groups: pd.Series | None, **parameters: Any
) -> Any:
    """Fit the estimator `class_name` to `data` on the run's device, and record its notes."""
    model = getattr(mbgpu, class_name)(backend=run.backend, device=run.device, **parameters)
    model.fit(*data, groups=groups)
    run.add_notes(*model.notes_)
    return model


def _flatten_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(list(map(" ".join, table.columns)), axis=1)


def _parse_pattern(text: str, n_blocks: int) -> list[list[bool]]:
    rows = text.replace(",", " ").split()
    if len(rows) != n_blocks or len(set(map(len, rows))) != 1 or set("".join(rows)) - set("01"):
        raise click.UsageError(
            "--pattern requires one equally long string of 0s and 1s per block, such as "
            f"1110,1101; got {text!r} for {n_blocks} block(s)."
        )
    return [[digit == "1" for digit in row] for row in rows]


def _fit_decomposition(class_name: str, method_name: str, run: Run) -> _FitResult:
    options = run.options
    inputs = run.inputs
    groups = inputs.get_groups()
    selection = inputs.get_selection(list(inputs.tables))
    blocks = inputs.distribute_tables(inputs.tables, **selection)
    parameters = run.get_specified_options(*_DECOMPOSITION_OPTIONS) | selection
    n_components = None if options.get("full") else options["components"] or "auto"
    if options.get("keep"):
        parameters["keep"] = inputs.parse_keep()
    if options.get("pattern"):
        parameters["pattern"] = _parse_pattern(options["pattern"], len(blocks))
        n_components = options["components"] or len(parameters["pattern"][0])
    model = _fit_estimator(
        run,
        class_name,
        blocks,
        groups=groups,
        n_components=n_components,
        compositional=inputs.resolve_block_names(options["compositional"]),
        **parameters,
    )

    shared, specific = model.tables()
    shared_axis = "sample" if model.shared == "rows" else "feature"
    specific_axis = "feature" if model.shared == "rows" else "sample"
    run.write_table(shared, "shared.csv", shared_axis)
    run.write_block_tables("specific", specific, specific_axis)
    explained = pd.DataFrame(model.projection_.explained, model.block_names_, shared.columns)
    run.write_table(explained, "explained.csv", "block")
    tables = [("Components", model.summary())]
    stability = None
    if options["bootstrap"] and model.n_components_:
        stability, intervals = model.bootstrap(blocks, options["bootstrap"], groups=groups)
        run.write_table(stability, "stability.csv", "component")
        intervals = {name: _flatten_columns(table) for name, table in intervals.items()}
        run.write_block_tables("intervals", intervals, "feature")
        tables.append(("Bootstrap congruence of the loadings", stability))
    if hasattr(model, "patterns_") and model.n_components_:
        tables.append(("The selected pattern and the closest alternatives", model.ranking_))
    if model.component_errors_ is not None:
        errors = model.component_errors_.to_frame()
        tables.append(("Cross-validated error by number of components", errors))
    block_sizes = " + ".join(f"{len(table):,}" for table in specific.values())
    title = f"{method_name} of {', '.join(blocks)}"
    subtitle = f"{len(shared):,} shared {shared_axis}s; {block_sizes} {specific_axis}s"
    return _FitResult(model, blocks, title, subtitle, tables, stability=stability)


def run_decomposition(class_name: str, method_name: str, options: dict[str, Any]) -> None:
    """Run the command of an unsupervised estimator. `method_name` is for the report's title."""
    if options.get("full") and options["components"]:
        raise click.UsageError("--full and --components are mutually exclusive.")
    if options.get("full") and options["bootstrap"]:
        raise click.UsageError("--bootstrap requires fewer components than --full returns.")
    if options["groups"] and options["shared"] == "columns":
        raise click.UsageError(
            "--groups requires --shared rows; with --shared columns, pass the group means."
        )
    fit = partial(_fit_decomposition, class_name, method_name)
    _fit_and_report(options, fit, "shared.csv", "explained.csv")


def _fit_pls(run: Run) -> _FitResult:
    options = run.options
    inputs = run.inputs
    if (n_blocks := len(inputs.tables)) != 2:
        raise ValueError(f"pls requires two blocks, x and y, but the files contain {n_blocks}.")
    block_names = dict(zip("xy", inputs.tables, strict=True))
    selection = inputs.get_selection("xy")
    groups = inputs.get_groups()
    blocks = {role: inputs.tables[name] for role, name in block_names.items()}
    blocks = inputs.distribute_tables(blocks, **selection)
    x, y = blocks.values()
    model = _fit_estimator(
        run,
        "CompositionalPLS",
        x,
        y,
        groups=groups,
        n_components=options["components"] or "auto",
        cv=options["folds"],
        block_names=tuple(block_names.values()),
        **run.get_specified_options(*_PLS_OPTIONS) | selection,
    )
    permutation_test = None
    if options["permutations"]:
        permutation_test = model.permutation_test(x, y, options["permutations"], groups=groups)
    if options["bootstrap"] and model.n_components_:
        intervals = model.bootstrap(x, y, options["bootstrap"], groups=groups)
        interval_files = build_file_names("intervals", list(block_names))
        for table, file_name, name in zip(intervals, interval_files, inputs.tables, strict=True):
            run.write_table(_flatten_columns(table), file_name, "feature", name)

    model_tables = model.tables()
    for key, table in model_tables.items():  # Such as "x_scores" or "y_weights".
        if "scores" in key:
            run.write_table(table, f"{key}.csv", "sample")
        else:
            run.write_table(table, f"{key}.csv", "feature", block_names[key[0]])
    vip = pd.DataFrame({"VIP": np.asarray(model.vip_)}, model_tables["x_weights"].index)
    run.write_table(vip, "vip.csv", "feature", block_names["x"])
    tables = [("Components", model.summary())]
    if model.n_components_:
        tables.append(("Features of x with the largest VIP", vip.nlargest(15, "VIP")))
    title = f"PLS of {block_names['y']} on {block_names['x']}"
    subtitle = f"{len(model_tables['x_scores']):,} samples"
    return _FitResult(model, blocks, title, subtitle, tables, evaluation=permutation_test)


def run_pls(options: dict[str, Any]) -> None:
    _fit_and_report(options, _fit_pls, "vip.csv")


def _parse_block_pls_keep(run: Run) -> Any:
    """Return the `keep` parameter from --keep, which here also accepts "auto" and "all"."""
    values = [text.strip().casefold() for text in run.options["keep"]]
    if values in ([], ["auto"]):
        return "auto"
    return None if values == ["all"] else run.inputs.parse_keep()


def _infer_n_components(keep: Any, y: pd.Series | pd.DataFrame) -> int:
    """Return the length of a per-component `keep`, or else the dimension of `y`, at least 2."""
    for counts in keep.values() if isinstance(keep, dict) else ():
        if isinstance(counts, list):
            return len(counts)
    n_dimensions = y.nunique() - 1 if isinstance(y, pd.Series) else y.shape[1]
    return min(max(n_dimensions, 2), _MAX_DEFAULT_SUPERVISED_COMPONENTS)


def _build_marker_table(model: Any, performance: Any) -> pd.DataFrame:
    """Return the markers with the frequencies of `performance`, which exist for any `keep`."""
    markers = model.markers().assign(frequency=0.0)
    for block_name, frequencies in performance.frequencies.items():
        is_in_block = markers["block"] == block_name
        by_name = frequencies.groupby(level=0, sort=False).max()  # Names may be duplicated.
        feature_names = markers.loc[is_in_block, "feature"]
        markers.loc[is_in_block, "frequency"] = by_name[feature_names].to_numpy()
    return markers.set_index("feature")


def _write_performance(
    run: Run, performance: Any, y: pd.Series | pd.DataFrame
) -> list[TitledTable]:
    """Write the cross-validated errors and predictions, and return the tables for the report."""
    errors = performance.errors
    block_errors = pd.DataFrame({"error": errors.mean(), "SD over repeats": errors.std()})
    run.write_table(block_errors, "errors-by-block.csv", "block")
    target_errors = performance.by_target.to_frame()
    predictions = performance.predictions
    if performance.confusion is None:
        run.write_table(target_errors, "errors.csv", "response")
        columns = [f"{name}, repeat {repeat}" for repeat, name in predictions]
        predictions = predictions.set_axis(columns, axis=1)
        tables = [("Cross-validated 1 - Q2 by response", target_errors)]
    else:
        target_errors.insert(0, "samples", y.value_counts())
        run.write_table(target_errors, "errors.csv", "class")
        run.write_table(performance.confusion, "confusion.csv", "true class")
        predictions = predictions.add_prefix("repeat ")
        tables = [
            ("Cross-validated error by class", target_errors),
            ("Cross-validated confusion matrix, with true classes in rows", performance.confusion),
        ]
    row_indices = find_name_indices(y.index, predictions.index)
    predictions = predictions.reset_index(drop=True).reindex(row_indices).set_axis(y.index)
    run.write_table(pd.concat([y, predictions], axis=1), "held-out.csv", "sample")
    return [*tables, ("Cross-validated error of all blocks, and of each alone", block_errors)]


def _fit_block_pls(class_name: str, method_name: str, run: Run) -> _FitResult:
    options = run.options
    inputs = run.inputs
    y = (
        targets.read_labels(inputs)
        if class_name == "BlockPLSDA"
        else targets.read_responses(inputs)
    )
    target_table = pd.DataFrame(y)
    targets.check_target_leakage(inputs, target_table)
    groups = inputs.get_groups()
    keep = _parse_block_pls_keep(run)
    selection = inputs.get_selection(list(inputs.tables))
    if groups is None:
        targets.note_repeated_measurements(inputs, target_table)
    input_tables = [as_table(name, table, **selection) for name, table in inputs.tables.items()]
    input_tables = targets.drop_unlabeled_samples(inputs, input_tables, y.index)
    blocks = inputs.distribute_tables({table.name: table for table in input_tables})
    model = _fit_estimator(
        run,
        class_name,
        blocks,
        y,
        groups=groups,
        n_components=options["components"] or _infer_n_components(keep, y),
        keep=keep,
        cv=options["folds"],
        n_repeats=options["repeats"],
        compositional=inputs.resolve_block_names(options["compositional"]),
        **run.get_specified_options(*_BLOCK_PLS_OPTIONS) | selection,
    )
    performance = model.performance(blocks, y, groups, cv=options["folds"])

    tables = _write_performance(run, performance, y)
    markers = _build_marker_table(model, performance)
    _, *block_scores = model.score_tables().items()  # The first is the mean over the blocks.
    run.write_table(markers, "markers.csv", "marker")
    run.write_table(model.transform(blocks), "scores.csv", "sample")
    run.write_block_tables("scores", dict(block_scores), "sample")
    run.write_block_tables("weights", model.weight_tables(), "feature")
    if model.tuning_ is not None:
        run.write_table(model.tuning_.set_index("component"), "tuning.csv", "component")
    markers = markers.sort_values("frequency", ascending=False, kind="stable")
    tables += [("Markers by selection frequency", markers), ("Components", model.summary())]
    target_names = ", ".join(map(str, target_table.columns[:5]))
    feature_counts = " + ".join(f"{block.preprocessor.n_features:,}" for block in model.blocks_)
    title = f"{method_name} of {target_names} on {', '.join(blocks)}"
    subtitle = f"{len(y):,} samples; {feature_counts} features"
    return _FitResult(model, blocks, title, subtitle, tables, y=y, evaluation=performance)


def run_block_pls(class_name: str, method_name: str, options: dict[str, Any]) -> None:
    """Run the command of `BlockPLSDA` or `BlockPLS`. `method_name` is for the report's title."""
    fit = partial(_fit_block_pls, class_name, method_name)
    _fit_and_report(options, fit, "markers.csv", "errors.csv", "scores.csv")
