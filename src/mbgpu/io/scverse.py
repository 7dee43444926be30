"""Writing a model's results into AnnData and MuData objects, as scanpy and muon expect them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from mbgpu._types import Array
from mbgpu._validation.matching import find_feature_indices
from mbgpu._validation.names import find_name_indices, is_default_index
from mbgpu._validation.tables import Table
from mbgpu.estimators import SOBI, BlockPLS, BlockPLSDA, CompositionalPLS
from mbgpu.estimators.output import PANDAS_OUTPUT

_DEFAULT_KEYS = {
    "BlockPLS": "block_pls",
    "BlockPLSDA": "block_plsda",
    "CommonFactors": "common_factors",
    "CompositionalPLS": "pls",
    "DiscoSCA": "disco",
    "SCAInd": "sca_ind",
}


def _align_scores(scores: pd.DataFrame, data: Any) -> Array:
    """Return `scores` in the order of `data.obs_names`, with NaN for a sample that has none."""
    if scores.index.equals(data.obs_names):
        return scores.to_numpy()
    indices = find_name_indices(data.obs_names, scores.index)
    return np.where(indices[:, None] < 0, np.nan, scores.to_numpy()[indices])


def _align_loadings(loadings: pd.DataFrame, data: Any) -> Array:
    """Return `loadings` in the order of `data.var_names`. As in scanpy, unused features get 0."""
    fitted_names = None if is_default_index(loadings.index) else loadings.index
    values = loadings.to_numpy()
    table = Table("data", data, None, data.var_names)
    nonzero_rows = np.flatnonzero(values.any(axis=1))
    aligned = np.zeros((data.n_vars, values.shape[1]), values.dtype)
    if nonzero_rows.size:
        indices = find_feature_indices(table, fitted_names, len(values), "The model", nonzero_rows)
        aligned[nonzero_rows if indices is None else indices[nonzero_rows]] = values[nonzero_rows]
    return aligned


def _merge_modalities(arrays: dict[Any, Array], index_maps: Any, fill_value: float) -> Array:
    """Scatter the modalities' rows along a MuData's axis, given its `obsmap` or `varmap`."""
    prototype = next(iter(arrays.values()))
    row_count = len(next(iter(index_maps.values())))
    merged = np.full((row_count, prototype.shape[1]), fill_value, prototype.dtype)
    for name, array in arrays.items():
        indices = np.ravel(index_maps.get(name, [])).astype(int)  # 1-based; 0 means absent.
        if np.count_nonzero(indices) != len(array):
            raise ValueError(f"Modality {name!r} has changed; call the MuData's update() first.")
        merged[indices > 0] = array[indices[indices > 0] - 1]
    return merged


def _select_fitted_blocks(data: Any, model: Any) -> dict[Any, Any]:
    """Return the AnnData objects in `data` that are blocks of `model`, by block name."""
    fitted_names = model.block_names_
    if isinstance(data, list | tuple) and len(data) == len(fitted_names):
        data = dict(zip(fitted_names, data, strict=True))
    data = getattr(data, "mod", data)
    if not isinstance(data, Mapping):
        raise TypeError(
            "data must be an AnnData, a MuData, or a dict with an AnnData by block; got "
            f"{type(data).__name__}."
        )
    blocks = {name: data[name] for name in fitted_names if data.get(name) is not None}
    if not blocks:
        raise ValueError(f"The fitted blocks are {fitted_names}, but data has {list(data)}.")
    for name, block in blocks.items():
        if not hasattr(block, "obsm"):
            raise TypeError(f"data[{name!r}] must be an AnnData, got {type(block).__name__}.")
    return blocks


def _compute_annotations(data: Any, model: Any) -> list[tuple[Any, Array, Array]]:
    """Return each AnnData or MuData to annotate, with its aligned scores and loadings."""
    is_anndata = hasattr(data, "obsm") and not hasattr(data, "mod")
    if isinstance(model, CompositionalPLS | SOBI):
        if not is_anndata:
            raise TypeError(
                f"For {type(model).__name__}, data must be the AnnData of x; got "
                f"{type(data).__name__}."
            )
        if isinstance(model, SOBI):
            weights = pd.DataFrame(model.separation_.mixing, model.features_)
        else:
            weights = model._wrap_result_field("x_weights", PANDAS_OUTPUT)
        return [(data, _align_scores(model.transform(data), data), _align_loadings(weights, data))]
    if isinstance(model, BlockPLS | BlockPLSDA):
        loadings = model.weight_tables()
        transform = model.transform
        shares_rows = True
    else:
        loadings = model.loading_tables(whiten=False)
        transform = partial(model.transform, whiten=False)
        shares_rows = model.shared == "rows"
    if is_anndata:
        scores = _align_scores(transform(data), data)
        is_unnamed = any(is_default_index(table.index) for table in loadings.values())
        concatenated = pd.concat(loadings.values(), ignore_index=is_unnamed)
        return [(data, scores, _align_loadings(concatenated, data))]
    blocks = _select_fitted_blocks(data, model)
    transformed = transform(blocks)
    obsm = {
        name: _align_scores(transformed if shares_rows else transformed[name], block)
        for name, block in blocks.items()
    }
    varm = {
        name: _align_loadings(loadings[name if shares_rows else "all"], block)
        for name, block in blocks.items()
    }
    annotations = [(block, obsm[name], varm[name]) for name, block in blocks.items()]
    if hasattr(data, "mod"):
        if shares_rows:
            scores = _align_scores(transformed, data)
        else:
            scores = _merge_modalities(obsm, data.obsmap, np.nan)
        annotations.append((data, scores, _merge_modalities(varm, data.varmap, 0)))
    return annotations


def _describe_model(model: Any) -> dict[str, Any]:
    """Return the entry for `uns`, in types and keys that HDF5 and Zarr files can store."""
    parameters = {
        name: value if isinstance(value, str | int | float | np.generic) else repr(value)
        for name, value in model.get_params(False).items()
        if value is not None
    }
    return {
        "estimator": type(model).__name__,
        "params": parameters,
        "summary": model.summary().rename(columns=lambda name: name.replace("/", "_")),
        "notes": list(getattr(model, "notes_", ())),
    }


def annotate(data: Any, model: Any, key: str | None = None) -> None:
    """Write a fitted model's results for `data` into it, for scanpy and muon to use.

    Parameters
    ----------
    data : AnnData, MuData, or a dict or list of AnnData
        The training data or new samples; for `CompositionalPLS`, those of x. A MuData and each
        of its fitted modalities are written to.
    model : estimator
        Any fitted estimator of mbgpu.
    key : str, optional
        By default the method's name: "sca", "disco", "pls", "block_plsda", "sobi" and so on.

    Notes
    -----
    - `obsm["X_" + key]`: scores that carry their variance, as with `whiten=False`. For the PLS
      models and `SOBI`, those of `transform`.
    - `varm[key + "_loadings"]`: loadings, the PLS models' weights or SOBI's patterns; zero for
      unused features.
    - `uns[key]`: the "estimator", its "params", its "summary" and its "notes".

    Examples
    --------
    >>> import anndata, mbgpu
    >>> cells = anndata.AnnData(np.random.default_rng(0).normal(size=(30, 8)))
    >>> annotate(cells, mbgpu.SCA(2).fit(cells))
    >>> cells.obsm["X_sca"].shape, cells.varm["sca_loadings"].shape
    ((30, 2), (8, 2))
    """
    check_is_fitted(model)
    if not model.n_components_:
        raise ValueError(
            "annotate requires n_components_ >= 1, got 0: the model found only noise. Refit with "
            "an integer n_components."
        )
    key = key or _DEFAULT_KEYS.get(type(model).__name__, type(model).__name__.lower())
    for target, scores, loadings in _compute_annotations(data, model):
        target.obsm[f"X_{key}"] = scores
        target.varm[f"{key}_loadings"] = loadings
        target.uns[key] = _describe_model(model)
