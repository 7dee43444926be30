"""The schema of a model file: each record's fields, their shapes, and which are per sample.

Record kinds and field names are the file format. Classes and attributes may be renamed freely.
"""

from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mbgpu import estimators
from mbgpu._model_selection.prediction import Predictor
from mbgpu._model_selection.search import SearchResult
from mbgpu._model_selection.targets import Target
from mbgpu._preprocessing.block_imputation import BlockRegression
from mbgpu._preprocessing.compositions import ZeroReplacement
from mbgpu._preprocessing.imputation import PPCAModel
from mbgpu._preprocessing.preprocessor import Preprocessor
from mbgpu._stats.component_tests import Links
from mbgpu._types import Convergence
from mbgpu.estimators.fitted_model import FittedBlock, FittedModel
from mbgpu.estimators.output import OutputFormat
from mbgpu.estimators.sobi import Separation
from mbgpu.estimators.supervised.fitted import SupervisedState
from mbgpu.methods.pls import PLSResult


class Record(SimpleNamespace):
    """The fields of one of `SCHEMAS`. An estimator's record has its `parameters` too."""

    __slots__ = ("kind",)

    def __init__(self, kind: str, /, **fields: Any) -> None:
        super().__init__(**fields)
        self.kind = kind


type Field = tuple[Record, str]


class SampleData(NamedTuple):
    """What an estimator's record reveals about its training samples."""

    name_fields: list[Field]
    other_fields: list[tuple[Field, str]]  # Each with a description, for error messages
    public_names: list[Any]  # Lists of block, feature and class names, which are always saved


class Schema(NamedTuple):
    """How one kind of record maps to a class. The functions apply to estimators."""

    type: Any
    attributes: dict[str, str]  # By field name
    # Raises unless the shapes are consistent; returns None if there are no per-sample fields.
    inspect: Callable[[Record], SampleData | None] = lambda record: None


def _check_shape(value: Any, *shape: int) -> None:
    if np.shape(value) != shape:
        raise ValueError(f"An array has shape {np.shape(value)}, expected {shape}.")


def _check_optional_shape(value: Any, *shape: int) -> None:
    if value is not None:
        _check_shape(value, *shape)


def _check_scores(scores: Any, samples: Any, n_components: int) -> None:
    _check_shape(scores, np.shape(scores if samples is None else samples)[0], n_components)


def _check_preprocessor(preprocessor: Record, features: Any) -> int:
    """Return the number of features that are kept."""
    kept_indices = preprocessor.parts and preprocessor.parts.kept
    n_kept = preprocessor.width if kept_indices is None else len(kept_indices)
    _check_optional_shape(features, preprocessor.width)
    _check_shape(preprocessor.means, n_kept)
    _check_shape(preprocessor.factors, n_kept)
    return n_kept


def _inspect_blocks(model: Record, n_components: int, shares_rows: bool) -> SampleData:
    """Inspect the fields of a `FittedModel`, and those that every multi-block estimator has."""
    blocks = model.blocks
    feature_counts = [_check_preprocessor(block.recipe, block.features) for block in blocks]
    for block, n_features in zip(blocks, feature_counts, strict=True):
        scores = model.shared_values if shares_rows else block.specific
        _check_scores(scores, block.samples, n_components)
        _check_shape(
            block.specific if shares_rows else model.shared_values, n_features, n_components
        )
        _check_optional_shape(block.weights, n_features, n_components)
    _check_shape(model.explained_values, len(blocks), n_components)
    _check_shape(model.score_gram, n_components, n_components)
    _check_shape(list(model.n_missing), len(blocks))
    _check_shape(list(model.n_zeros_replaced), len(blocks))
    if model.completion is not None:
        loadings = model.completion.loadings
        for matrix, n_features in zip(
            loadings, feature_counts[: None if shares_rows else 1], strict=True
        ):
            _check_shape(matrix, n_features, loadings[0].shape[1])
    if model.regressions is not None:
        for regression, n_features in zip(model.regressions, feature_counts, strict=True):
            _check_shape(regression.axes, n_features, len(regression.means))
    score_fields = (
        [(model, "shared_values")] if shares_rows else [(block, "specific") for block in blocks]
    )
    return SampleData(
        name_fields=[(block, "samples") for block in blocks],
        other_fields=[
            ((model, "present"), "names"),
            *((field, "scores") for field in score_fields),
        ],
        public_names=[[block.name for block in blocks], *(block.features for block in blocks)],
    )


def _inspect_decomposition(model: Record) -> SampleData:
    n_components = model.n_components
    n_blocks = len(model.blocks)
    sample_data = _inspect_blocks(model, n_components, model.parameters["shared"] == "rows")
    for name in ("angles", "distinctiveness"):
        _check_optional_shape(getattr(model, name, None), n_components)
    if (links := getattr(model, "links", None)) is not None:
        _check_shape(links.pattern, n_blocks, n_components)
        _check_shape(links.noise, n_components)
    if model.kind == "DiscoSCA":
        _check_shape(model.patterns, len(model.pattern_scores), n_blocks, n_components)
    sample_data.public_names.append(model.dropped)
    return sample_data


def _inspect_block_pls(model: Record) -> SampleData:
    state = model.supervision
    target = model.target
    n_blocks, n_components = state.keep.shape
    n_samples = np.shape(model.shared_values)[0]
    n_targets = len(target.names)
    sample_data = _inspect_blocks(model, n_components, True)
    feature_counts = [len(block.recipe.means) for block in model.blocks]
    _check_shape(feature_counts, n_blocks)
    _check_shape(target.values, n_samples, n_targets)
    _check_shape(state.scores, n_blocks, n_samples, n_components)
    for k, n_features in enumerate(feature_counts):
        _check_shape(state.weights[k], n_features, n_components)
        _check_shape(state.correlations[k], n_features, n_components)
        _check_optional_shape(state.highest and state.highest[k], n_features)
    _check_shape(state.rules.centroids, n_blocks, n_components, n_targets * target.is_class)
    _check_shape(state.rules.correlations, n_blocks, n_components)
    _check_shape(state.rules.means, n_targets)
    sample_data.other_fields.append(((state, "scores"), "scores"))
    sample_data.other_fields.append(((target, "values"), "labels or responses"))
    sample_data.public_names.append(target.names)
    return sample_data


def _inspect_pls(model: Record) -> SampleData:
    n_components = model.n_components
    result = vars(model.result)
    for side, preprocessor, features in zip("xy", model.recipes, model.features, strict=True):
        n_features = _check_preprocessor(preprocessor, features)
        _check_shape(result[f"{side}_weights"], n_features, n_components)
        _check_shape(result[f"{side}_loadings"], n_features, n_components)
        _check_shape(result[f"{side}_means"], n_features)
        _check_shape(result[f"r2{side}"], n_components)
    _check_scores(result["x_scores"], model.samples, n_components)
    _check_shape(result["y_scores"], *result["x_scores"].shape)
    _check_shape(result["covariances"], n_components)
    _check_shape(model.units, 2)
    _check_shape(list(model.n_zeros_replaced), 2)
    if model.errors is not None:
        _check_shape(model.errors[:n_components], n_components)
    return SampleData(
        name_fields=[(model, "samples"), *[(model, "dropped")] * (model.dropped != [])],
        other_fields=[((model.result, f"{side}_scores"), "scores") for side in "xy"],
        public_names=[["x", "y"], model.parameters["block_names"], *model.features],
    )


def _inspect_sobi(model: Record) -> None:
    n_components = model.n_components
    n_channels = model.n_features_in
    separation = model.separation
    _check_optional_shape(model.features, n_channels)
    _check_shape(separation.means, n_channels)
    _check_shape(separation.unmixing, n_channels, n_components)
    _check_shape(separation.mixing, n_channels, n_components)
    _check_shape(separation.autocorrelations, len(model.lags), n_components)
    _check_shape(separation.explained, n_components)


def _map_fields(attribute_names: str, **renamed: str) -> dict[str, str]:
    """Map fields to attributes. In `attribute_names` both are equal, up to a final underscore."""
    return {name.removesuffix("_"): name for name in attribute_names.split()} | renamed


def _map_multiblock_fields(attribute_names: str, **renamed: str) -> dict[str, str]:
    """The fields of a `FittedModel`, to which `renamed` applies, are among its estimator's."""
    model_fields = _map_fields(
        "blocks score_gram n_samples regressions",
        unit="scale_factor",
        completion="ppca",
        shared_values="shared",
        explained_values="explained",
        **renamed,
    )
    common = "n_features_in_ n_zeros_replaced_ notes_ form_ n_missing_ present_"
    nested = {field: f"projection_.{name}" for field, name in model_fields.items()}
    return _map_fields(f"{common} {attribute_names}", **nested)


def _define_decomposition(type: Any, attribute_names: str = "", **renamed: str) -> Schema:
    names = f"n_components_ dropped_ component_errors_ {attribute_names}"
    return Schema(type, _map_multiblock_fields(names, **renamed), _inspect_decomposition)


_BLOCK_PLS_FIELDS = _map_multiblock_fields("target_ supervision_")
ESTIMATOR_SCHEMAS = {
    "SCA": _define_decomposition(estimators.SCA),
    "DiscoSCA": _define_decomposition(
        estimators.DiscoSCA, "links_ patterns_ pattern_scores_ convergence_"
    ),
    "GSVD": _define_decomposition(estimators.GSVD, "links_", angles="imbalance"),
    "HOGSVD": _define_decomposition(estimators.HOGSVD, "links_", distinctiveness="imbalance"),
    "SCAInd": _define_decomposition(estimators.SCAInd, "convergence_ n_iter_"),
    "CommonFactors": _define_decomposition(estimators.CommonFactors, "convergence_ n_iter_"),
    "CompositionalPLS": Schema(
        estimators.CompositionalPLS,
        _map_fields(
            "n_components_ n_features_in_ n_zeros_replaced_ dropped_ notes_ result_ constraint_ "
            "samples_ features_ y_is_vector_",
            recipes="preprocessors_",
            errors="_errors",
            units="_scale_factors",
        ),
        _inspect_pls,
    ),
    "BlockPLSDA": Schema(estimators.BlockPLSDA, _BLOCK_PLS_FIELDS, _inspect_block_pls),
    "BlockPLS": Schema(estimators.BlockPLS, _BLOCK_PLS_FIELDS, _inspect_block_pls),
    "SOBI": Schema(
        estimators.SOBI,
        _map_fields(
            "n_components_ n_features_in_ features_ lags_ convergence_ n_iter_ separation_"
        ),
        _inspect_sobi,
    ),
}


def _define_part(type: Any, attribute_names: str, **renamed: str) -> Schema:
    return Schema(type, _map_fields(attribute_names, **renamed))


SCHEMAS = ESTIMATOR_SCHEMAS | {
    "FittedBlock": _define_part(
        FittedBlock,
        "name samples features specific weights imputer",
        recipe="preprocessor",
        squares="sum_of_squares",
    ),
    "Recipe": _define_part(
        Preprocessor, "means factors", width="n_features", parts="zero_replacement"
    ),
    "Parts": _define_part(ZeroReplacement, "", kept="kept_indices", substitute="proportions"),
    "Completion": _define_part(PPCAModel, "loadings", noise="noise_variance"),
    "Regression": _define_part(
        BlockRegression, "axes means grams", spreads="stds", cross="cross_products"
    ),
    "Links": _define_part(Links, "pattern noise correlation p_value"),
    "Convergence": _define_part(Convergence, "converged n_iter criterion history"),
    "Target": _define_part(Target, "names is_class is_vector values"),
    "Supervision": _define_part(
        SupervisedState,
        "scores weights correlations keep n_iter",
        highest="top_classes",
        rules="predictor",
        tuning="search_result",
    ),
    "Rules": _define_part(
        Predictor,
        "centroids correlations means",
        own="block_moments",
        joint="joint_moments",
        telling="is_significant",
    ),
    "Tuning": _define_part(SearchResult, "grid errors frequencies"),
    "Separation": _define_part(Separation, "means unmixing mixing autocorrelations explained"),
    "PLSResult": _define_part(
        PLSResult,
        "x_weights y_weights x_scores y_scores covariances r2x r2y x_loadings y_loadings x_means "
        "y_means",
    ),
}
_KINDS_BY_TYPE = {schema.type: kind for kind, schema in SCHEMAS.items()}


def inspect_record(model: Record) -> SampleData | None:
    """Check the shapes in an estimator's record, and return its per-sample fields, if any."""
    return ESTIMATOR_SCHEMAS[model.kind].inspect(model)


def _get_saved_parameters(model: Any) -> dict[str, Any]:
    """Omit `backend` and `device`, since a model must load without the device that fitted it."""
    parameters = model.get_params(deep=False)
    return {name: parameters[name] for name in parameters if name not in ("backend", "device")}


def to_record(value: Any) -> Any:
    """Convert a model, or a part of one, by replacing each of mbgpu's objects with a `Record`."""
    if type(value) in (list, tuple):
        return type(value)(map(to_record, value))
    if (kind := _KINDS_BY_TYPE.get(type(value))) is None:
        return value
    attributes = SCHEMAS[kind].attributes
    fields = {field: to_record(attrgetter(name)(value)) for field, name in attributes.items()}
    if kind in ESTIMATOR_SCHEMAS:
        fields["parameters"] = _get_saved_parameters(value)
        fields["labelled"] = value.output_.is_labeled
    return Record(kind, **fields)


def _check_field_names(kind: str, actual: Any, expected: Any) -> None:
    if differing := set(actual) ^ set(expected):
        raise ValueError(f"{kind} has missing or unexpected fields: {sorted(differing)}.")


def from_record(value: Any) -> Any:
    """Invert `to_record`. Each record must have exactly the fields of its schema."""
    if type(value) in (list, tuple):
        return type(value)(map(from_record, value))
    if not isinstance(value, Record):
        return value
    schema = SCHEMAS[value.kind]
    is_estimator = value.kind in ESTIMATOR_SCHEMAS
    extra_fields = ["parameters", "labelled"] if is_estimator else []
    _check_field_names(value.kind, vars(value), [*schema.attributes, *extra_fields])
    attributes = {
        name: from_record(getattr(value, field)) for field, name in schema.attributes.items()
    }
    if not is_estimator:
        return schema.type(**attributes)
    _check_field_names(value.kind, value.parameters, _get_saved_parameters(schema.type()))
    model = schema.type(**value.parameters)
    if nested := [name for name in attributes if name.startswith("projection_.")]:
        fields = {name.removeprefix("projection_."): attributes.pop(name) for name in nested}
        shares_rows = value.parameters.get("shared") != "columns"
        attributes["projection_"] = FittedModel(shares_rows, **fields)
    vars(model).update(attributes, output_=OutputFormat(value.labelled, "numpy", "cpu"))
    return model
