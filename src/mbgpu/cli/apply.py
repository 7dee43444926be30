"""The `apply` command: scores and predictions for new samples, and their errors."""

from typing import Any

import click
import numpy as np
import pandas as pd

import mbgpu
from mbgpu._model_selection.targets import compute_column_units
from mbgpu._validation.names import (
    are_names_in,
    find_name_indices,
    find_near_matches,
    format_names,
    normalize_indexes,
)
from mbgpu.cli import targets
from mbgpu.cli.fit import MODEL_FILE_NAME
from mbgpu.cli.run import Run, start_run
from mbgpu.estimators.output import make_component_names
from mbgpu.io.read import get_axis_names
from mbgpu.io.results import build_file_names
from mbgpu.io.saved.samples import OmittedField


def _get_training_samples(run: Run, model: Any) -> pd.Index | None:
    """Return their names from the model or, if its file omits them, from the fit's tables."""
    if not isinstance(names := model.blocks_[0].samples, OmittedField):
        return names
    path = run.options["model"]
    if (table_path := (path if path.is_dir() else path.parent) / "held-out.csv").is_file():
        return pd.Index(pd.read_csv(table_path, usecols=[0], converters={0: str}).iloc[:, 0])
    run.add_notes(
        "The model file has no sample names, so overlap with the training samples was not checked. "
        "Errors on training samples are underestimates."
    )
    return None


def _align_predictions(run: Run, model: Any, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """Return `y_true` and `y_pred` for the samples that have both."""
    row_indices = find_name_indices(y_pred.index, y_true.index)
    y_true = y_true.reset_index(drop=True).reindex(row_indices).set_axis(y_pred.index)
    is_complete = pd.concat([y_true, y_pred], axis=1).notna().all(axis=1)
    if not is_complete.any():
        raise ValueError("No sample has both data and a true value.")
    if not is_complete.all():
        run.add_notes(
            f"The errors exclude {(~is_complete).sum():,} sample(s) without a true value or data."
        )
    training_samples = _get_training_samples(run, model)
    if training_samples is not None:
        n_overlapping = are_names_in(y_true.index[is_complete], training_samples).sum()
        if n_overlapping:
            run.add_notes(
                f"{n_overlapping:,} of these {is_complete.sum():,} samples have the name of a "
                "training sample. If they are the same, the errors are underestimated; the fit's "
                "errors.csv has cross-validated ones."
            )
    return y_true[is_complete], y_pred[is_complete]


def _evaluate_classification(run: Run, model: Any, y_pred: pd.Series) -> None:
    classes = pd.Index(model.classes_)
    y_true = targets.read_test_labels(run.inputs, classes)
    y_true, y_pred = _align_predictions(run, model, y_true.astype(object), y_pred.astype(object))
    true_classes = [name for name in dict.fromkeys([*classes, *y_true]) if name in set(y_true)]
    counts = pd.Series(list(zip(y_true, y_pred, strict=True))).value_counts().to_dict()
    rows = [[counts.get((true, predicted), 0) for predicted in classes] for true in true_classes]
    confusion = pd.DataFrame(rows, pd.Index(true_classes, name="true class"), classes)
    class_sizes = confusion.sum(axis=1)
    correct_counts = [counts.get((name, name), 0) for name in true_classes]
    errors = pd.DataFrame({"samples": class_sizes, "error": 1 - correct_counts / class_sizes})
    run.write_table(confusion, "confusion.csv", "true class")
    run.write_table(errors, "errors.csv", "class")
    click.echo(f"\n{confusion}\n\nMean error of the classes: {errors['error'].mean():.1%}")


def _evaluate_regression(run: Run, model: Any, y_pred: pd.DataFrame) -> None:
    y_true = targets.read_responses(run.inputs)
    if y_true.shape[1] == y_pred.shape[1] == 1:
        y_true = y_true.set_axis(y_pred.columns, axis=1)
    fitted_keys, keys = normalize_indexes([y_pred.columns, y_true.columns])
    fitted_names = dict(zip(fitted_keys, y_pred.columns, strict=True))
    y_true = y_true.set_axis(list(map(fitted_names.get, keys, y_true.columns)), axis=1)
    if not (names := [name for name in y_pred if name in y_true]):
        raise ValueError(
            f"The fitted responses are {format_names(y_pred.columns)}, but --response has "
            f"{format_names(y_true.columns)}."
        )
    y_true, y_pred = _align_predictions(run, model, y_true[names], y_pred[names])
    scales = compute_column_units(np.vstack([y_true, y_pred]))
    scaled_mse = (((y_true - y_pred) / scales) ** 2).mean()
    variances = ((y_true - y_true.iloc[0]) / scales).var(ddof=0)
    errors = pd.DataFrame(
        {"RMSE": scales * scaled_mse**0.5, "R2": 1 - scaled_mse / variances.where(variances > 0)}
    )
    run.write_table(errors, "errors.csv", "response")
    click.echo(f"\n{errors.to_string(float_format='{:.4g}'.format)}\n")


def _write_predictions(run: Run, model: Any, blocks: dict[Any, Any]) -> None:
    """Write per-block scores and predictions, and the errors if true values are specified."""
    if missing_names := [name for name in model.block_names_ if name not in blocks]:
        run.add_notes(f"Predicted without the block(s) {format_names(missing_names)}.")
    columns = model.get_feature_names_out()
    scores = {
        name: pd.DataFrame(values).set_axis(columns, axis=1)
        for name, values in model.transform_blocks(blocks).items()
    }
    run.write_block_tables("scores", scores, "sample")
    if isinstance(model, mbgpu.BlockPLSDA):
        labels = pd.Series(model.predict(blocks), name="predicted")
        votes = model.votes(blocks)[list(scores)].add_prefix("vote of ").set_axis(labels.index)
        run.write_table(pd.concat([labels, votes], axis=1), "predictions.csv", "sample")
        if run.options["labels"]:
            _evaluate_classification(run, model, labels)
    else:
        responses = pd.DataFrame(model.predict(blocks)).set_axis(model.target_.names, axis=1)
        run.write_table(responses, "predictions.csv", "sample")
        if run.options["response"]:
            _evaluate_regression(run, model, responses)


def _has_fitted_features(
    fitted_block: Any, features: pd.Index | None, *, allow_near_matches: bool
) -> bool:
    """Return whether `features` includes all those that `fitted_block` uses."""
    if features is None or fitted_block.features is None:
        return False
    kept_indices = fitted_block.preprocessor.kept_indices
    selector = ~fitted_block.is_unselected if kept_indices is None else kept_indices
    used_names = fitted_block.features[selector]
    used_keys, keys = normalize_indexes([used_names, features], parse_numbers=True)
    missing_names = used_names[~used_keys.isin(keys)].unique()
    matches = find_near_matches(missing_names, features) if allow_near_matches else []
    return len(used_names) > 0 and len(matches) == len(missing_names)


def _match_by_features(fitted_blocks: dict[str, Any], features: pd.Index | None) -> list[str]:
    """Return the keys of the `fitted_blocks` whose features are all in `features`."""
    # After a near match, the model raises an error that shows how the spellings differ.
    for allow_near_matches in (False, True):
        keys = [
            key
            for key, block in fitted_blocks.items()
            if _has_fitted_features(block, features, allow_near_matches=allow_near_matches)
        ]
        if keys:
            break
    return keys


def _match_fitted_blocks(
    model: Any, blocks: dict[str, Any], specified_names: tuple[str, ...]
) -> list[Any]:
    """Return the fitted name of each of `blocks`: by --block, by name, or by feature names."""
    fitted_blocks = {str(block.name): block for block in model.blocks_}
    valid_names = ", ".join(fitted_blocks)
    if specified_names and (
        len(specified_names) != len(blocks) or set(specified_names) - set(fitted_blocks)
    ):
        raise click.UsageError(f"Specify --block once for each file, from: {valid_names}.")
    names: list[Any] = []
    for index, (name, block) in enumerate(blocks.items()):
        if specified_names:
            keys = [specified_names[index]]
        elif name in fitted_blocks:
            keys = [name]
        else:
            keys = _match_by_features(fitted_blocks, get_axis_names(block, "features"))
        if len(keys) != 1 or fitted_blocks[keys[0]].name in names:
            raise ValueError(
                f"Cannot match {name!r} to a unique fitted block. "
                f"Specify it with --block, from: {valid_names}."
            )
        names.append(fitted_blocks[keys[0]].name)
    return names


def _apply_sobi(run: Run, model: Any) -> None:
    (channels,) = run.inputs.distribute_tables(run.inputs.tables).values()
    sources = pd.DataFrame(model.transform(channels))
    run.write_table(sources.set_axis(model.get_feature_names_out(), axis=1), "scores.csv", "sample")


def _apply_block_model(run: Run, model: Any) -> None:
    inputs = run.inputs
    is_pls = isinstance(model, mbgpu.CompositionalPLS)
    names = ["x"] if is_pls else _match_fitted_blocks(model, inputs.tables, run.options["block"])
    if run.options["layer"]:
        model.layer = dict(zip(names, inputs.parse_layers().values(), strict=True))
    blocks = dict(zip(names, inputs.tables.values(), strict=True))
    blocks = inputs.distribute_tables(blocks, layer=model.layer)
    if is_pls:
        scores, predictions = model.transform_and_predict(blocks["x"])
        run.write_table(pd.DataFrame(predictions), "predictions.csv", "sample")
    else:
        scores = model.transform(blocks)
    if isinstance(model, mbgpu.BlockPLSDA | mbgpu.BlockPLS):
        _write_predictions(run, model, blocks)
    scores_by_file = {"scores.csv": scores}
    if isinstance(scores, dict):  # The blocks have different samples.
        scores_by_file = dict(
            zip(build_file_names("scores", list(scores)), scores.values(), strict=True)
        )
    annotation_sources = [[name] for name in inputs.tables] if len(scores_by_file) > 1 else [[]]
    columns = make_component_names(model.n_components_)
    for file_name, block_names in zip(scores_by_file, annotation_sources, strict=True):
        table = pd.DataFrame(scores_by_file[file_name]).set_axis(columns, axis=1)
        run.write_table(table, file_name, "sample", *block_names)


def run_apply(options: dict[str, Any]) -> None:
    path = options["model"] / MODEL_FILE_NAME if options["model"].is_dir() else options["model"]
    with start_run(options, [path, *options["files"], *targets.find_target_files(options)]) as run:
        model = mbgpu.load(path, backend=run.backend, device=run.device)
        class_name = type(model).__name__
        for option, model_class in [("labels", mbgpu.BlockPLSDA), ("response", mbgpu.BlockPLS)]:
            if options[option] and not isinstance(model, model_class):
                raise click.UsageError(
                    f"--{option} requires a {model_class.__name__} model, got a {class_name}."
                )
        n_blocks = len(run.inputs.tables)
        if isinstance(model, mbgpu.CompositionalPLS | mbgpu.SOBI) and n_blocks != 1:
            raise ValueError(f"A {class_name} model is applied to one block, x; got {n_blocks}.")
        if isinstance(model, mbgpu.SOBI):
            _apply_sobi(run, model)
        else:
            _apply_block_model(run, model)
