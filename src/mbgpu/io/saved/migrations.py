"""Records of earlier format versions, brought up to date one version at a time.

A new field gets the value with which an old model acts as it did.
"""

from typing import Any

import numpy as np

from mbgpu._preprocessing.block_imputation import fit_regressions_without_data
from mbgpu._stats.links import MIN_CORRELATION
from mbgpu.io.saved.schema import Record, to_record


def _build_record(kind: str, state: dict[str, Any]) -> Record:
    """Versions 1 and 2 hold one dict of the parameters and attributes."""
    del state["backend"], state["device"]
    output = state.pop("home_")
    del output.backend, output.device
    fitted = {key.strip("_"): value for key, value in state.items() if key != key.strip("_")}
    parameters = {key: value for key, value in state.items() if key == key.strip("_")}
    return Record(kind, parameters=parameters, labelled=output.labelled, **fitted)


def _migrate_1_to_2(model: Record) -> None:
    if model.kind == "CompositionalPLS":
        model.units = (1.0, 1.0)
    else:
        model.unit = 1.0


def _build_untested_links(pattern: Any) -> Record:
    noise = np.zeros(pattern.shape[1], bool)
    return Record("Links", pattern=pattern, noise=noise, correlation=None, p_value=None)


def _migrate_2_to_3(model: Record) -> None:
    parameters = model.parameters
    parameters.update(layer=None, mask_var=None)
    if model.kind == "CompositionalPLS":
        model.constraint = parameters["constraint"]
        return
    parameters["whiten"] = True
    shares_rows = parameters["shared"] == "rows"
    specific, squares = zip(
        *((block.specific, block.squares) for block in model.blocks), strict=True
    )
    scores = model.shared_values if shares_rows else np.vstack(specific)
    model.score_gram = (scores.T @ scores).astype(float)
    model.n_samples = len(scores)
    model.regressions = (
        to_record(fit_regressions_without_data(scores, specific, squares)) if shares_rows else None
    )
    model.present = None
    for block in model.blocks:
        block.imputer = None
    if model.kind == "DiscoSCA":
        model.links = _build_untested_links(model.patterns[0])
    elif model.kind == "GSVD":
        model.links = _build_untested_links(model.angles * [[-1], [1]] <= parameters["threshold"])
    elif model.kind == "HOGSVD":
        model.links = None
    if hasattr(model, "links"):
        parameters["min_correlation"] = MIN_CORRELATION


def _migrate_3_to_4(model: Record) -> None:
    if model.kind in ("SCA", "DiscoSCA"):
        model.parameters["keep"] = None
    elif model.kind == "CompositionalPLS":
        model.parameters["block_names"] = ("x", "y")


def migrate_record(kind: str, state: Any, version: int) -> Record:
    model = _build_record(kind, state) if version < 3 else state
    for step in (_migrate_1_to_2, _migrate_2_to_3, _migrate_3_to_4)[version - 1 :]:
        step(model)
    return model
