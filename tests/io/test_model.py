import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.model_selection import RepeatedKFold

import mbgpu
from mbgpu.io.model import FORMAT_VERSION
from mbgpu.io.saved.schema import SCHEMAS, from_record, to_record
from tests.io.saved_models import (
    FOLDER,
    NAMES,
    fitted,
    new_samples,
    other_kinds,
    outputs,
    results,
    tables,
)

VERSION_1 = FOLDER / "version1"
CURRENT_SCA = FOLDER / f"version{FORMAT_VERSION}" / "SCA.npz"


@pytest.mark.parametrize("name", NAMES)
def test_loaded_model_matches_across_backends(backend, name, tmp_path):
    if backend.name == "strict" or (
        backend.name == "jax" and name not in ("GSVD", "CompositionalPLS")
    ):
        pytest.skip("not a backend= choice, or covered by two estimators")
    model, new = fitted(name, backend=backend.name, device=backend.device)
    mbgpu.save(model, tmp_path / "model")
    loaded = mbgpu.load(tmp_path / "model", backend="torch" if backend.name == "numpy" else None)
    assert_frame_equal(loaded.transform(new), model.transform(new), atol=1e-9)
    assert_frame_equal(loaded.summary(), model.summary())
    assert vars(loaded).keys() == vars(model).keys()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


SAVED = sorted(FOLDER.glob("version*/*.npz"))


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


def test_current_version_has_fixture_for_every_estimator():
    current = {path.stem for path in SAVED if path.parent.name == f"version{FORMAT_VERSION}"}
    assert current == set(NAMES)


@each_of(SAVED)
def test_saved_fixtures_load_and_reproduce_results(path, tmp_path):
    expected = json.loads(path.with_name("results.json").read_text())[path.stem]
    loaded = mbgpu.load(path)
    assert vars(loaded).keys() >= vars(fitted(path.stem)[0]).keys()
    mbgpu.save(loaded, tmp_path / "again", samples=True)
    for model in (loaded, mbgpu.load(tmp_path / "again")):
        actual = results(model)
        for key, values in expected.items():
            if key in ("notes", "kind"):
                assert actual[key] == values
            else:
                assert_allclose(actual[key], values, atol=1e-6, err_msg=key)


@each_of(SAVED)
def test_default_save_of_older_file_removes_its_samples(path, tmp_path):
    original = mbgpu.load(path)
    mbgpu.save(original, tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as archive:
        assert b"003" not in re.findall(rb"['\"](\d+)", archive["description"].tobytes())
        assert not any(12 in archive[name].shape for name in archive)
    data = new_samples(path.stem)
    assert_frame_equal(mbgpu.load(tmp_path / "model.npz").transform(data), original.transform(data))


@pytest.mark.parametrize("name", other_kinds())
def test_released_model_variants_reproduce_results(name):
    directory = FOLDER / "version2" / "kinds"
    (_, _, data) = other_kinds()[name]
    expected = json.loads((directory / "outputs.json").read_text())[name]
    assert_allclose(outputs(mbgpu.load(directory / f"{name}.npz"), data[0]), expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_record_covers_every_attribute(name):
    model = fitted(name)[0]
    assert vars(from_record(to_record(model))).keys() == vars(model).keys()
    for kind, attributes, _ in SCHEMAS.values():
        assert set(getattr(kind, "_fields", ())) <= set(attributes.values())


def damaged(path):
    """The file's contents with each key removed, and each array or list of names shortened."""
    with np.load(path) as archive:
        arrays = dict(archive)
    description = json.loads(arrays.pop("description").tobytes())
    for name, array in arrays.items():
        yield description, {key: item for key, item in arrays.items() if key != name}
        for axis in np.flatnonzero(array.shape):
            yield description, arrays | {name: np.delete(array, -1, axis)}

    def with_less(value, parent=None):
        if isinstance(value, dict) and parent != "KFold":  # Those keys vary with scikit-learn.
            for key, item in value.items():
                yield {other: value[other] for other in value if other != key}
                yield from (value | {key: less} for less in with_less(item, key))
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if parent == "dict":
                    yield value[:index] + value[index + 1 :]
                if parent == "index" and index == 0:
                    yield [item[:-1], *value[1:]]
                yield from ([*value[:index], less, *value[index + 1 :]] for less in with_less(item))

    yield from ((less, arrays) for less in with_less(description))


@each_of([path for path in SAVED if path.parent.name == "version2" or path == CURRENT_SCA])
def test_load_rejects_missing_key_or_truncated_array(path, tmp_path):
    for description, arrays in damaged(path):
        text = np.frombuffer(json.dumps(description).encode(), np.uint8)
        np.savez(tmp_path / "model.npz", description=text, **arrays)
        with pytest.raises(ValueError, match="is damaged"):
            mbgpu.load(tmp_path / "model.npz")


def test_load_rejects_decompression_bomb(tmp_path):
    with np.load(VERSION_1 / "SCA.npz") as archive:
        np.savez_compressed(tmp_path / "model.npz", **archive, more=np.zeros(2**27, bool))
    with pytest.raises(ValueError, match="is damaged"):
        mbgpu.load(tmp_path / "model.npz")


def test_corrupted_file_raises_or_loads_unchanged(tmp_path, rng):
    complete = (VERSION_1 / "GSVD.npz").read_bytes()
    (_, new) = fitted("GSVD")
    expected = mbgpu.load(VERSION_1 / "GSVD.npz").transform(new)
    refusals = []
    flipped = [
        complete[:index] + bytes([complete[index] ^ 0x55]) + complete[index + 1 :]
        for index in rng.integers(len(complete), size=150)
    ]
    plain = io.BytesIO()
    np.save(plain, np.ones(3))
    for content in [b"", b"a,b\n1,2\n", plain.getvalue(), complete[:-40], *flipped]:
        (tmp_path / "model").write_bytes(content)
        try:
            assert_frame_equal(mbgpu.load(tmp_path / "model").transform(new), expected)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 80
    assert all("is damaged" in message for message in refusals)


def test_newer_format_version_raises(tmp_path):
    description = json.dumps({"format": "mbgpu", "version": FORMAT_VERSION + 1}).encode()
    np.savez(tmp_path / "model.npz", description=np.frombuffer(description, np.uint8))
    with pytest.raises(ValueError, match=rf"version {FORMAT_VERSION + 1}.*Upgrade"):
        mbgpu.load(tmp_path / "model.npz")


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-03-25", periods=12, tz="Europe/Amsterdam"),
        pd.period_range("2024-01", periods=12, freq="M"),
        pd.timedelta_range("1 day", periods=12),
        pd.Index(pd.date_range("2024-01-01", periods=12).date),
        pd.MultiIndex.from_product([["a", "b"], range(6)], names=["site", "visit"]),
    ],
)
def test_labels_and_splitters_round_trip(index, tmp_path):
    x, y = (table.set_axis(index) + 1 for table in tables())
    model = mbgpu.CompositionalPLS(cv=RepeatedKFold(n_splits=2, n_repeats=2)).fit(x, y)
    mbgpu.save(model, tmp_path / "model", samples=True)
    loaded = mbgpu.load(tmp_path / "model")
    assert_frame_equal(loaded.x_scores_, model.x_scores_, check_freq=False)
    assert repr(loaded) == repr(model)
