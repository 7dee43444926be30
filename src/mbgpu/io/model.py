"""Saved models: one .npz archive of arrays and a JSON description, with no pickle in it."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mbgpu._files import replace_file
from mbgpu.io.saved.encoding import decode, encode
from mbgpu.io.saved.migrations import migrate_record
from mbgpu.io.saved.samples import omit_samples
from mbgpu.io.saved.schema import ESTIMATOR_SCHEMAS, from_record, inspect_record, to_record

FORMAT_VERSION = 4


def _compute_digest(description: dict[str, Any], arrays: dict[str, Any]) -> str:
    """Hash the description and every array, so that any missing part is detected."""
    layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    text = json.dumps([description["estimator"], description["state"], layout], sort_keys=True)
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(np.ravel(arrays[name]).view(np.uint8).data)
    return digest.hexdigest()


def save(model: Any, path: str | os.PathLike[str], samples: bool | None = False) -> None:
    """Write a fitted estimator to one file. An existing file is replaced only by a complete one.

    Parameters
    ----------
    model : estimator
        Any fitted estimator of mbgpu, from any backend.
    path : str or Path
        The file is a NumPy .npz archive without pickle, whatever its name. An existing file keeps
        its permissions, and a symbolic link is followed.
    samples : bool
        Also write the training samples' names, scores, labels or responses, and folds. These
        reveal each sample's class and approximate data; `transform` and `predict` need none of
        them. In either case the file holds statistics by feature and class, such as means and
        loadings.

    Examples
    --------
    >>> import tempfile
    >>> import mbgpu
    >>> blocks = list(np.random.default_rng(0).normal(size=(2, 30, 8)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(mbgpu.SCA(2).fit(blocks), Path(directory) / "model.npz")
    ...     load(Path(directory) / "model.npz").transform(blocks).shape
    (30, 2)
    """
    if type(model) not in [schema.type for schema in ESTIMATOR_SCHEMAS.values()]:
        raise TypeError(f"Only mbgpu's estimators can be saved, not a {type(model).__name__}.")
    if not isinstance(samples, bool | np.bool_ | None):
        raise TypeError(f"samples must be True, False or None, not {samples!r}.")
    check_is_fitted(model)
    record = to_record(model)
    sample_data = inspect_record(record)
    if sample_data is not None and not samples:
        omit_samples(record, sample_data)
    arrays: dict[str, Any] = {}
    description = {
        "format": "mbgpu",
        "version": FORMAT_VERSION,
        "estimator": record.kind,
        "state": encode(record, arrays),
    }
    description["sha256"] = _compute_digest(description, arrays)
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with replace_file(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def _read_archive(file: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    with np.load(file, allow_pickle=False) as archive:
        unpacked_size = sum(member.file_size for member in archive.zip.infolist())
        if unpacked_size > 1e8 + 2 * os.fstat(file.fileno()).st_size:  # `save` does not compress.
            raise ValueError(f"It would unpack to {unpacked_size:,} bytes.")
        arrays = dict(archive)
    description = json.loads(arrays.pop("description").tobytes())
    if description["format"] != "mbgpu" or not description["version"] >= 1:
        raise ValueError("Its format is unknown.")
    return description, arrays


def _build_model(description: dict[str, Any], arrays: dict[str, Any]) -> Any:
    version = description["version"]
    if version >= 3 and description["sha256"] != _compute_digest(description, arrays):
        raise ValueError("Its contents do not match their checksum.")
    record = migrate_record(description["estimator"], decode(description["state"], arrays), version)
    inspect_record(record)
    return from_record(record)


def load(
    path: str | os.PathLike[str], *, backend: str | None = None, device: str | None = None
) -> Any:
    """Read an estimator that `save` wrote, in this or any earlier version.

    Parameters
    ----------
    path : str or Path
    backend, device : str, optional
        Where the estimator is to compute; by default, where its input is.

    Returns
    -------
    estimator
        Fitted, with the parameters that it was saved with.

    Raises
    ------
    ValueError
        If the file is damaged, or has a newer format.

    Examples
    --------
    >>> import tempfile
    >>> import mbgpu
    >>> blocks = list(np.random.default_rng(0).normal(size=(2, 30, 8)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(mbgpu.SCA(3, keep=4).fit(blocks), Path(directory) / "model.npz")
    ...     load(Path(directory) / "model.npz")
    SCA(keep=4, n_components=3)
    """
    with open(path, "rb") as file:
        try:
            description, arrays = _read_archive(file)
            if description["version"] <= FORMAT_VERSION:
                return _build_model(description, arrays).set_params(backend=backend, device=device)
        except Exception as error:  # NumPy, zipfile and JSON have no common type for damage.
            raise ValueError(
                f"{path} is damaged, or is not a model that mbgpu.save wrote."
            ) from error
    raise ValueError(
        f"{path} has format version {description['version']}, and this mbgpu reads up to "
        f"{FORMAT_VERSION}. Upgrade mbgpu."
    )
