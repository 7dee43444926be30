"""What a saved model reveals about its training samples."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit

import mbgpu
from mbgpu import estimators, plot

pytestmark = pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
MULTIBLOCK = [name for name in estimators.__all__ if hasattr(getattr(mbgpu, name), "shared")]
SUPERVISED = ["BlockPLSDA", "BlockPLS", "CompositionalPLS"]
SAMPLE_COUNT = 23  # No other axis has a length from 20 to 23.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def make_blocks(rng, widths=(9, 9)):
    factors = rng.normal(size=(SAMPLE_COUNT, 2))
    names = [f"patient's {index}" for index in range(SAMPLE_COUNT)]
    return [
        pd.DataFrame(
            factors @ rng.normal(size=(2, width)) + 0.5 * rng.normal(size=(SAMPLE_COUNT, width)),
            names,
        ).add_prefix("f")
        for width in widths
    ]


def read_archive(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    return arrays.pop("description").tobytes().decode(), list(arrays.values())


def assert_no_sample_fields(path):
    description, arrays = read_archive(path)
    assert "patient" not in description
    assert not any(20 <= length <= SAMPLE_COUNT for array in arrays for length in array.shape)


def fit_model(name, blocks, y, **parameters):
    """Return the model, and the input of its `transform`."""
    if name == "CompositionalPLS":
        model = mbgpu.CompositionalPLS(compositional="none", **parameters)
        return model.fit(blocks[0], y), blocks[0]
    return getattr(mbgpu, name)(**parameters).fit(blocks, y), blocks


@pytest.mark.parametrize("samples", [{}, {"samples": None}, {"samples": False}])
@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("CompositionalPLS", None),
        *((name, axis) for name in MULTIBLOCK for axis in ("rows", "columns")),
    ],
)
def test_default_file_omits_names_and_scores(name, shared, samples, rng, path):
    x, y = make_blocks(rng)
    x.iloc[5] = y.iloc[5] = np.nan
    if shared is None:
        model = mbgpu.CompositionalPLS(2, compositional="none", cv=3).fit(x, y[2:])
        new_data = x[:5]
        kept = ["x_weights_", "y_loadings_", "coef_", "vip_"]
        omitted = ["x_scores_", "y_scores_"]
    else:
        model = getattr(mbgpu, name)(2, shared=shared).fit([x, y[2:]])
        new_data = [x[:5], None]
        kept = ["specific_" if shared == "rows" else "shared_", "explained_"]
        omitted = ["shared_" if shared == "rows" else "specific_"]
    mbgpu.save(model, path, **samples)
    assert "patient" in " ".join(model.notes_)
    assert_no_sample_fields(path)

    mbgpu.save(pickle.loads(pickle.dumps(mbgpu.load(path))), path)
    loaded = mbgpu.load(path)
    assert str(loaded.transform(new_data)) == str(model.transform(new_data))
    assert_frame_equal(loaded.summary(), model.summary())
    assert name in loaded._repr_html_()
    for attribute in kept:
        assert_allclose(getattr(loaded, attribute), getattr(model, attribute))
    for attribute in omitted:
        with pytest.raises(ValueError, match=r"saved without its training samples'.*samples=True"):
            getattr(loaded, attribute)
    assert len(plot.top_features(loaded, ax=Figure().subplots()).patches) == 9
    with pytest.raises(ValueError, match="saved without its training samples'"):
        plot.scores(loaded)


@pytest.mark.parametrize("name", ["BlockPLSDA", "BlockPLS"])
def test_supervised_file_holds_samples_only_on_request(name, rng, path):
    x, y = make_blocks(rng)
    model = getattr(mbgpu, name)(2, keep=[4, range(3, 5)]).fit([x, y[2:]], 1 * (x["f0"] > 0))
    mbgpu.save(model, path, samples=True)
    assert mbgpu.load(path).y_.equals(model.y_)
    assert_frame_equal(mbgpu.load(path).score_tables()[1], model.score_tables()[1])

    mbgpu.save(model, path)
    assert_no_sample_fields(path)
    loaded = mbgpu.load(path)
    assert_allclose(loaded.predict([None, y]), model.predict([None, y]))
    assert_frame_equal(loaded.markers(), model.markers())
    with pytest.raises(ValueError, match="without its training samples' labels or responses"):
        _ = loaded.y_
    with pytest.raises(ValueError, match="without its training samples' scores"):
        loaded.score_tables()


@pytest.mark.filterwarnings("ignore::mbgpu.RankWarning", "ignore::mbgpu.ConvergenceWarning")
@pytest.mark.parametrize("n_components", [2, 16], ids=["low-rank", "high-rank"])
@pytest.mark.parametrize("name", [*MULTIBLOCK, *SUPERVISED])
def test_default_file_does_not_depend_on_sample_order(name, n_components, rng, path):
    """A field that maps any value to a sample, under any shape, would change with their order."""
    blocks = make_blocks(rng, (40, 30))
    y = 1 * (blocks[0]["f0"] > 0)
    archives = []
    for order in (np.arange(SAMPLE_COUNT), rng.permutation(SAMPLE_COUNT)):
        reordered = [block.iloc[order] for block in blocks]
        model, new_data = fit_model(name, reordered, y.iloc[order], n_components=n_components)
        mbgpu.save(model, path)
        assert_no_sample_fields(path)
        assert_allclose(mbgpu.load(path).transform(new_data), model.transform(new_data), atol=1e-9)
        archives.append(read_archive(path)[1])
    if name in ("SCA", *SUPERVISED):  # The others' permutation tests and iterations use the order.
        for first, second in zip(*archives, strict=True):
            assert_allclose(np.abs(first), np.abs(second), atol=1e-4)


@pytest.mark.parametrize("name", SUPERVISED)
@pytest.mark.parametrize("cv_type", ["list", "predefined"])
def test_explicit_folds_are_omitted(name, cv_type, rng, path):
    blocks = make_blocks(rng)
    y = 1 * (blocks[0]["f0"] > 0)
    cv = PredefinedSplit(np.arange(SAMPLE_COUNT) % 12)
    cv = list(cv.split()) if cv_type == "list" else cv
    tuning = {} if name == "CompositionalPLS" else {"keep": "auto", "grid": [2, 4]}
    model, new_data = fit_model(name, blocks, y, cv=cv, **tuning)
    mbgpu.save(model, path)
    assert_no_sample_fields(path)
    loaded = mbgpu.load(path)
    assert_allclose(loaded.predict(new_data), model.predict(new_data))
    assert "left out" in repr(loaded)
    with pytest.raises(ValueError, match=r"without its training samples' folds\. Set cv"):
        clone(loaded).fit(new_data, y)
    mbgpu.save(model, path, samples=True)
    assert_allclose(mbgpu.load(path).fit(new_data, y).predict(new_data), model.predict(new_data))
    mbgpu.save(model.set_params(cv=KFold(3)), path)
    assert mbgpu.load(path).cv.n_splits == 3


@pytest.mark.parametrize(
    "names",
    [
        None,
        pd.Index([f"{'long ' * 12}patient {index}" for index in range(SAMPLE_COUNT)]),
        pd.Index([f"""patient "{index}", O'Neil\\""" for index in range(SAMPLE_COUNT)]),
        pd.date_range("1961-03-01", periods=SAMPLE_COUNT),
        pd.MultiIndex.from_product([["patient"], range(SAMPLE_COUNT)]),
        pd.Index([f"f{index}" for index in range(SAMPLE_COUNT)]),
    ],
    ids=["row-indices", "long", "quotes", "dates", "multi-index", "same-as-features"],
)
def test_notes_identify_no_sample(names, rng, path):
    x, y = make_blocks(rng)
    y.iloc[[3, 7]] = np.nan
    blocks = {
        key: block.to_numpy() if names is None else block.set_axis(names)
        for key, block in {"rna": x, "protein": y}.items()
    }
    mbgpu.save(mbgpu.BlockPLSDA().fit(blocks, np.arange(SAMPLE_COUNT) % 2), path)
    note = mbgpu.load(path).notes_[0]
    assert note.startswith("Block 'protein' lacks 2 sample(s)")
    assert note.split(": ")[1] in ("(names left out).", "rows (names left out), counting from 0.")


def test_notes_keep_feature_names(rng, path):
    x, y = (np.exp(block) for block in make_blocks(rng))
    model = mbgpu.SCA(2, compositional=True).fit({"otu": x.assign(f3=0), "lipid": y})
    mbgpu.save(model, path)
    assert "Dropped 1 part too rare in block 'otu': 'f3'." in mbgpu.load(path).notes_


@pytest.mark.parametrize("name", ["BlockPLSDA", "DiscoSCA"])
def test_nutrimouse_labels_are_recoverable_only_with_samples(name, data, path):
    blocks = {
        key: pd.read_csv(data / "nutrimouse" / f"{key}.csv", index_col=0)
        for key in ("gene", "lipid")
    }
    genotype = pd.read_csv(data / "nutrimouse" / "samples.csv", index_col=0)["genotype"]
    model = getattr(mbgpu, name)(5).fit(blocks, genotype)
    mbgpu.save(model, path, samples=True)
    scores = mbgpu.load(path).score_tables()["all"]
    match_counts = (scores > scores.median()).eq(genotype == genotype.iloc[0], axis=0).sum()
    assert match_counts.isin([0, 40]).any()
    mbgpu.save(model, path)
    description, arrays = read_archive(path)
    assert not any(40 in array.shape for array in arrays)
    assert not any(f'"{sample}"' in description for sample in genotype.index)
