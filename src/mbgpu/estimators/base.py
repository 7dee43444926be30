"""The base classes: the path from an estimator's input to its fitted attributes.

`BaseBlockEstimator._fit` reads the input as tables, moves them to the compute device, aligns them
as an `AlignedDataset`, calls the subclass's `_fit_dataset`, and records what was done to the data.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from mbgpu._backends import entry_point
from mbgpu._preprocessing.dataset import AlignedDataset
from mbgpu._preprocessing.inputs import (
    LabeledBlock,
    as_tables,
    move_values_to_device,
    validate_tables,
)
from mbgpu._preprocessing.preprocessor import (
    PreprocessedBlock,
    PreprocessingConfig,
    Preprocessor,
    report_preprocessing,
)
from mbgpu._types import Callback
from mbgpu._validation.arguments import check_number
from mbgpu._validation.metadata import resolve_sample_argument
from mbgpu._validation.names import format_names
from mbgpu._validation.tables import Table
from mbgpu.estimators.fitted_model import FittedBlock, FittedModel
from mbgpu.estimators.output import PANDAS_OUTPUT, OutputFormat, make_component_names, progress_bar


def _split_docstring(docstring: str) -> dict[str, str]:
    """Return the sections of a NumPy docstring by heading; the summary's heading is empty."""
    parts = ["", *re.split(r"(\n\n\w+\n-+\n)", inspect.cleandoc(docstring))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _merge_docstrings(docstring: str, base_docstring: str) -> str:
    """Append the parameters and attributes of `base_docstring` to those of `docstring`."""
    sections = _split_docstring(docstring)
    merged = {"": sections.pop("")}
    for heading, text in _split_docstring(base_docstring).items():
        if "Parameters" in heading or "Attributes" in heading:
            merged[heading] = f"{sections.pop(heading, '')}\n{text}".lstrip()
    return "".join(heading + text for heading, text in (merged | sections).items())


class BaseTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A transformer to named components.

    Feature names derive from the fitted state, so a saved model needs no field for them.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _move_to_device(self, tables: Sequence[Table]) -> list[Any]:
        return move_values_to_device(tables, self.backend, self.device)

    def _run_on_device[Result](
        self, tables: Sequence[Table], action: Callable[[list[LabeledBlock]], Result], name: str
    ) -> Result:
        """Validate `tables` on the compute device, and call `action` under its backend's settings.

        `name` identifies the operation in memory and gradient errors.
        """

        def run(arrays: list[Any]) -> Result:
            return action(validate_tables(tables, arrays))

        run.__name__ = name
        return entry_point(run)(self._move_to_device(tables))

    @property
    def _component_names(self) -> pd.Index:
        return make_component_names(self.n_components_)

    def _get_input_feature_names(self) -> pd.Index | None:
        """Return the fitted features' names in the column order of `X`, or None if unnamed."""
        raise NotImplementedError

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """(features,): defined if every feature of `X` was used and has a string name."""
        check_is_fitted(self)
        names = self._get_input_feature_names()
        if (
            names is None
            or len(names) != self.n_features_in_
            or not all(isinstance(name, str) for name in names)
        ):
            raise AttributeError(
                f"{type(self).__name__} has no feature_names_in_: it was not fitted with a string "
                "name for every column of X."
            )
        return names.to_numpy(object, copy=True)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """The names of `transform`'s columns.

        Parameters
        ----------
        input_features : sequence of str, optional
            Only validated: it must have length `n_features_in_`, and equal `feature_names_in_` if
            that is defined.

        Returns
        -------
        (components,) array of str
            "C1", "C2", and so on.
        """
        check_is_fitted(self)
        if input_features is not None:  # This method is scikit-learn's public validation of it.
            OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return self._component_names.to_numpy(object)


class EstimatorInput(NamedTuple):
    """The arguments of `fit`, read but not yet moved to the device or aligned."""

    raw_blocks: Any  # As the user passed them
    tables: list[Table]
    input_format: str  # See `as_tables`.
    y: Any = None  # A per-sample target; None if there is none, or if it is one of `tables`
    groups: Any = None


class FitReport(NamedTuple):
    """What `_fit_dataset` contributes to `n_zeros_replaced_` and `notes_`."""

    fits: Sequence[PreprocessedBlock]
    selection_notes: Sequence[str] = ()  # These precede the notes on preprocessing,
    model_notes: Sequence[str] = ()  # and these follow them.


class BaseBlockEstimator(BaseTransformer):
    """The base of every estimator of one or more blocks."""

    def _check_parameters(self) -> None:
        """Validate the parameters that do not depend on the data."""

    def _read_tables(self, X: Any, y: Any, mask_var: Any) -> EstimatorInput:
        raise NotImplementedError

    def _build_configs(self, block_names: list[Any]) -> list[PreprocessingConfig]:
        """Translate the parameters to each block's preprocessing options."""
        raise NotImplementedError

    def _align_blocks(self, blocks: list[LabeledBlock]) -> AlignedDataset:
        raise NotImplementedError

    def _fit_dataset(
        self, inputs: EstimatorInput, dataset: AlignedDataset, callback: Callback | None
    ) -> FitReport:
        """Preprocess `dataset`, fit the method, and set the attributes that are specific to it."""
        raise NotImplementedError

    def _validate_min_prevalence(self) -> float:
        return check_number(
            "min_prevalence", self.min_prevalence, lambda value: 0 <= value <= 1, "from 0 to 1"
        )

    def _read_inputs(
        self, X: Any, y: Any = None, groups: Any = None, *, use_mask: bool = True
    ) -> EstimatorInput:
        """Validate the parameters, and read the arguments. `use_mask` applies `mask_var`."""
        requires_y = get_tags(self).target_tags.required
        if requires_y and y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        self._check_parameters()
        inputs = self._read_tables(
            X, y if requires_y else None, self.mask_var if use_mask else None
        )
        return inputs._replace(groups=resolve_sample_argument("groups", groups, X, inputs.tables))

    def _run_on_dataset[Result](
        self, inputs: EstimatorInput, action: Callable[[AlignedDataset, Callback | None], Result]
    ) -> Result:
        """Align `inputs` on the compute device, and call `action` with a progress callback."""
        configs = self._build_configs([table.name for table in inputs.tables])

        def run(blocks: list[LabeledBlock]) -> Result:
            dataset = replace(self._align_blocks(blocks), configs=configs)
            with progress_bar(self.progress) as callback:
                return action(dataset.attach_arguments(inputs.y, inputs.groups), callback)

        return self._run_on_device(inputs.tables, run, "fit")

    def _fit(self, X: Any, y: Any, groups: Any) -> Self:
        inputs = self._read_inputs(X, y, groups)

        def fit_and_report(dataset: AlignedDataset, callback: Callback | None) -> None:
            notes = [*dataset.notes, *dataset.report_missing_data()]
            report = self._fit_dataset(inputs, dataset, callback)
            notes += report.selection_notes
            self.n_zeros_replaced_: dict[Any, int] = {}
            for name, (table, _), fit in zip(
                self._get_display_names(), dataset.blocks, report.fits, strict=True
            ):
                self.n_zeros_replaced_[table.name] = fit.n_zeros
                notes += report_preprocessing(name, table.features, fit)
            self.notes_ = [*notes, *report.model_notes]
            self._store_dataset_attributes(inputs, dataset)

        self._run_on_dataset(inputs, fit_and_report)
        self.output_ = OutputFormat.from_inputs(inputs.tables, inputs.raw_blocks)
        return self

    def _store_dataset_attributes(self, inputs: EstimatorInput, dataset: AlignedDataset) -> None:
        """Set the attributes that describe the training data."""
        raise NotImplementedError

    # One view of any fitted estimator, for figures and reports

    def _get_display_names(self) -> list[Any]:
        """Return the names of the blocks."""
        raise NotImplementedError

    def _get_sample_scores(self) -> dict[Any, pd.DataFrame]:
        """Return the training scores: under "all", or by block if the columns are shared."""
        raise NotImplementedError

    def _get_block_scores(self, blocks: Any) -> tuple[dict[Any, pd.DataFrame], bool]:
        """Return each block's scores of the training samples, and whether they share a scale."""
        raise NotImplementedError

    def _get_feature_weights(self) -> dict[Any, pd.DataFrame]:
        """Return what ranks the features: the loadings or, of a predictive model, the weights."""
        raise NotImplementedError

    def _get_explained_ratios(self) -> pd.DataFrame:
        """Return the explained fractions, as components by blocks."""
        raise NotImplementedError

    def _get_component_kinds(self) -> NDArray[np.str_]:
        """Return each component's kind, or "" if the method does not classify components."""
        summary = self.summary()
        return np.array(summary.get("kind", [""] * len(summary)), str)

    def _match_training_blocks(self, blocks: Any) -> list[tuple[Table, Any, Preprocessor]]:
        """Return each of `blocks` as a table, with its fitted feature names and preprocessor."""
        raise NotImplementedError


@dataclass(frozen=True)
class ProjectedSamples:
    """A result for one set of new samples. Unlike a tuple, it is never converted to a backend."""

    dataset: AlignedDataset
    result: Any


class BaseMultiBlockEstimator(BaseBlockEstimator):
    """An estimator of any number of blocks, whose fitted state is the `FittedModel` `projection_`.

    A subclass inherits the parameters and attributes below into its docstring.

    Parameters
    ----------
    compositional : list of block names or positions, or True for all
        These blocks are taken as centred log-ratios, after their zeros are replaced.
    min_prevalence : float
        Drop the parts of a composition that occur in less than this fraction of the samples.
    block_sizes : list or dict of int
        The widths of the blocks in a single table. One may be -1, for the rest.
    layer : str, or dict by block
        The layer of an AnnData to use in place of X, in `fit` and for new samples.
    mask_var : str, dict by block, or None
        Use the features that this column of an AnnData's var marks; by default highly_variable,
        where there is one.
    backend, device : str
        Where to compute; by default, where the data are.
    progress : bool
        By default, a bar appears during long fits in terminals and notebooks.

    Attributes
    ----------
    block_names_ : list
    present_ : (blocks, samples) of bool, or None
        Which samples each block has. None if every block has all, or the columns are shared.
    n_zeros_replaced_, n_missing_ : dict of int by block
        The latter counts the missing cells of the samples that a block has.
    notes_ : list of str
        What was absent, dropped, replaced, imputed or chosen.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        base = next(base for base in cls.__mro__[1:] if issubclass(base, BaseMultiBlockEstimator))
        if cls.__doc__ and base.__doc__:
            cls.__doc__ = _merge_docstrings(cls.__doc__, base.__doc__)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.n_components is not None
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read_tables(self, X: Any, y: Any, mask_var: Any) -> EstimatorInput:
        tables, input_format = as_tables(X, self.block_sizes, layer=self.layer, mask_var=mask_var)
        return EstimatorInput(X, tables, input_format, resolve_sample_argument("y", y, X, tables))

    def _get_scaling_options(self) -> dict[str, bool]:
        """Return the `center`, `scale` and `equalize` of every block's `PreprocessingConfig`."""
        raise NotImplementedError

    def _build_configs(self, block_names: list[Any]) -> list[PreprocessingConfig]:
        min_prevalence = self._validate_min_prevalence()
        selected = self.compositional
        if selected is None or isinstance(selected, bool):
            selected = block_names if selected else []
        keys: list[Any] = [selected] if isinstance(selected, str | int) else list(selected)
        selected = [
            block_names[key] if key not in block_names and key in range(len(block_names)) else key
            for key in keys
        ]
        if unknown := [name for name in selected if name not in block_names]:
            raise ValueError(
                f"compositional names {format_names(unknown)}, but the blocks are "
                f"{format_names(block_names)}."
            )
        if min_prevalence and not selected:
            raise ValueError("min_prevalence applies to compositional blocks, and none is named.")
        options = self._get_scaling_options()
        return [
            PreprocessingConfig(name in selected, min_prevalence=min_prevalence, **options)
            for name in block_names
        ]

    def _store_dataset_attributes(self, inputs: EstimatorInput, dataset: AlignedDataset) -> None:
        self.form_ = inputs.input_format
        self.n_features_in_ = sum(table.values.shape[1] for table in inputs.tables)
        self.n_missing_ = self._key_by_block(int(counts.sum()) for counts in dataset.missing_counts)
        has_absent = dataset.shares_rows and not dataset.is_present.all()
        self.present_ = dataset.is_present if has_absent else None

    @property
    def _model(self) -> FittedModel:
        check_is_fitted(self)
        return self.projection_

    @property
    def blocks_(self) -> list[FittedBlock]:
        return self._model.blocks

    @property
    def block_names_(self) -> list[Any]:
        return [block.name for block in self.blocks_]

    @property
    def explained_(self) -> Any:
        index = pd.Index(self.block_names_, name="block")
        return self.output_.wrap_array(self._model.explained, index, self._component_names)

    def _key_by_block(self, values: Iterable[Any]) -> dict[Any, Any]:
        return dict(zip(self.block_names_, values, strict=True))

    def _get_input_feature_names(self) -> pd.Index | None:
        return self.projection_.get_input_feature_names(self.form_, self.block_sizes)

    def _project_new_samples(
        self, X: Any, action: Callable[[FittedModel, AlignedDataset, list[int]], Any]
    ) -> tuple[OutputFormat, list[int], list[ProjectedSamples]]:
        """Return the output format, the indices of the blocks in `X`, and the results of `action`.

        `action` gets each set of samples, with the indices of its blocks among the fitted ones.
        """
        model = self._model
        name = type(self).__name__
        tables, block_indices = model.match_tables(X, self.form_, self.layer, name)

        def project(blocks: list[LabeledBlock]) -> list[ProjectedSamples]:
            return [
                ProjectedSamples(dataset, action(model, dataset, indices))
                for dataset, indices in model.align_new_samples(blocks, block_indices, name)
            ]

        results = self._run_on_device(tables, project, "project")
        return OutputFormat.from_inputs(tables, X), block_indices, results

    def _get_display_names(self) -> list[Any]:
        return self.block_names_

    def _get_explained_ratios(self) -> pd.DataFrame:
        return PANDAS_OUTPUT.wrap_array(
            self._model.explained.T, self._component_names, self.block_names_
        )

    def _match_training_blocks(self, blocks: Any) -> list[tuple[Table, Any, Preprocessor]]:
        tables, indices = self._model.match_tables(blocks, self.form_, self.layer, "The model")
        if len(tables) < len(self.blocks_):
            raise ValueError(
                f"Pass all the blocks that were fitted: {format_names(self.block_names_)}."
            )
        return [
            (tables[index], block.features, block.preprocessor)
            for index, block in zip(np.argsort(indices), self.blocks_, strict=True)
        ]
