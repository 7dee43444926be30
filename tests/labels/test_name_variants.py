"""Names and labels that are spelled in more than one way."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import mbgpu
from mbgpu._validation.matching import align_tables
from mbgpu._validation.names import encode_labels, find_name_indices, match_labels, unify_labels
from mbgpu._validation.tables import read_table
from tests.labels.test_matching import create_tables

SAMPLE_NAMES = [f"ko-{index}" if index < 16 else f"s\u00e9{index}" for index in range(40)]
R_NAMES = [name.replace("-", ".") for name in SAMPLE_NAMES]
DECOMPOSED_NAMES = [unicodedata.normalize("NFD", name) for name in SAMPLE_NAMES]
LABELS = pd.Series(["a", "b"] * 20, SAMPLE_NAMES, name="kind")
GROUPS = pd.Series([f"subject {index // 4}" for index in range(40)], SAMPLE_NAMES)


@pytest.fixture
def blocks(rng):
    effect = 4.0 * (LABELS == "a").to_numpy()[:, None]
    return {
        name: pd.DataFrame(rng.normal(size=(40, 5)) + effect, SAMPLE_NAMES).add_prefix(name)
        for name in ("rna", "lipid")
    }


def add_trailing_spaces(labels):
    return labels.where(np.arange(len(labels)) % 3 > 0, labels + " ")


@pytest.mark.parametrize(
    ("left", "right", "difference"),
    [
        ("ko-1", "ko.1", "the characters that R's make.names"),
        ("12 h", "X12.h", "the characters that R's make.names"),
        ("7", "X7", "the characters that R's make.names"),
        ("CD4+", "CD4.", "the characters that R's make.names"),
        ("ko-1", "ko_1", "separators"),
        ("007", "7", "leading zeros"),
        ("KO1", "ko1", "letter case"),
    ],
)
def test_align_reports_near_matches(left, right, difference):
    for first, second in [(left, right), (right, left)]:
        with pytest.raises(ValueError, match="nearly match") as error:
            align_tables(create_tables(["a", "b", first], ["b", second, "a"]), 0, outer=True)
        expected = f"{first!r} in block 0 and {second!r} in block 1 differ only in {difference}"
        assert expected in str(error.value)


@pytest.mark.parametrize(
    ("left", "right", "expected_count"),
    [(["d1+"], ["d1-"], 3), (["ko-1", "ko.1"], ["ko.1"], 3), (["s1"], ["\ufeffs1\u200b"], 2)],
)
def test_align_accepts_unambiguous_names(left, right, expected_count):
    assert (
        len(align_tables(create_tables(["a", *left], ["a", *right]), 0, outer=True).labels)
        == expected_count
    )


def test_r_sample_names_raise_in_every_entry_point(blocks):
    rna = blocks["rna"]
    renamed = blocks["lipid"].set_axis(R_NAMES)
    labels = LABELS.set_axis(R_NAMES)
    pls = mbgpu.CompositionalPLS(compositional="none")
    for call in [
        lambda: mbgpu.SCA().fit([rna, renamed]),
        lambda: mbgpu.SCA().fit(blocks, groups=labels),
        lambda: mbgpu.SCA().fit(blocks).transform([rna, renamed]),
        lambda: mbgpu.SCA(shared="columns").fit([rna.T, renamed.T]),
        lambda: mbgpu.sca([rna, renamed], 2, shared="rows"),
        lambda: mbgpu.BlockPLSDA().fit(blocks, labels),
        lambda: pls.fit(rna, renamed),
        lambda: pls.fit(rna, blocks["lipid"], labels),
        lambda: mbgpu.associations(mbgpu.SCA().fit(blocks), labels),
    ]:
        with pytest.raises(ValueError, match=r"16 \w+ name\(s\) nearly match: 'ko-0' .* 'ko\.0' "):
            call()


def test_shared_features_that_differ_in_case_are_distinct(blocks):
    tables = [blocks["rna"].rename(columns={"rna0": name}) for name in ("dl", "Dl")]
    with pytest.warns(mbgpu.DataWarning, match="Dropped 2 features"):
        model = mbgpu.SCA(shared="columns").fit(tables)
    assert "'dl' in block 0 and 'Dl' in block 1 differ only in letter case" in model.notes_[0]


def test_missing_feature_error_shows_case_difference(blocks):
    rna = blocks["rna"].rename(columns={"rna0": "valine"})
    for model in [
        mbgpu.SCA().fit(rna),
        mbgpu.BlockPLSDA().fit(rna, LABELS),
        mbgpu.CompositionalPLS(compositional="none").fit(rna, blocks["lipid"]),
    ]:
        with pytest.raises(ValueError, match=r"'valine' in the model and 'Valine' .* letter case"):
            model.transform(rna.rename(columns={"valine": "Valine"}))


@pytest.mark.parametrize("convert", [pd.Series, pd.Categorical, list, lambda y: y.to_numpy(str)])
def test_labels_with_trailing_spaces_are_one_class(blocks, convert):
    labels = convert(add_trailing_spaces(LABELS))
    model = mbgpu.BlockPLSDA().fit(blocks, labels)
    assert model.classes_.tolist() == ["a", "b"]
    assert_series_equal(model.predict(blocks), LABELS, check_names=False)
    assert model.score(blocks, labels) == 1


def test_label_with_one_spelling_is_returned_unchanged(blocks):
    model = mbgpu.BlockPLSDA().fit(blocks, LABELS + " ")
    assert model.predict(blocks).tolist() == (LABELS + " ").tolist()
    assert model.score(blocks, LABELS) == 1


def test_blank_labels_and_groups_are_missing(blocks):
    labels = LABELS.mask(LABELS.index == "ko-3", " ")
    with pytest.raises(ValueError, match="y has no value for 'ko-3'"):
        mbgpu.BlockPLSDA().fit(blocks, labels)
    with pytest.raises(ValueError, match="groups has no value for 'ko-3'"):
        mbgpu.CompositionalPLS(compositional="none").fit(*blocks.values(), labels)


def test_label_helpers_normalize_consistently():
    assert encode_labels(np.array(["b ", 1, None, "1.0", "b", ""], object)).tolist() == [
        0,
        1,
        -1,
        1,
        0,
        -1,
    ]
    assert match_labels(np.array(["a ", "a", "c"], object), pd.Index(["a", "a "])).tolist() == [
        1,
        0,
        -1,
    ]
    levels = ["low", "high ", "high"]
    unified = unify_labels(pd.Series(pd.Categorical(levels, levels, ordered=True)))
    assert unified.tolist() == ["low", "high", "high"]
    assert unified.dtype == pd.CategoricalDtype(["low", "high"], ordered=True)


def test_groups_with_trailing_spaces_are_one_group(blocks):
    decomposition = mbgpu.SCA().fit(blocks)
    pls = mbgpu.CompositionalPLS(compositional="none")
    for compute in [
        lambda groups: (
            mbgpu.BlockPLS().performance(blocks, blocks["rna"]["rna0"] ** 2, groups).errors
        ),
        lambda groups: decomposition.bootstrap(blocks, 5, groups=groups).components,
        lambda groups: pls.fit(*blocks.values(), groups).errors_,
        lambda groups: mbgpu.associations(decomposition, LABELS, groups=groups)["p-value"],
    ]:
        assert_allclose(compute(add_trailing_spaces(GROUPS)), compute(GROUPS))


def test_associations_normalize_names_and_levels(blocks):
    model = mbgpu.SCA().fit(blocks)
    metadata = add_trailing_spaces(LABELS).set_axis(DECOMPOSED_NAMES)
    assert_frame_equal(mbgpu.associations(model, metadata), mbgpu.associations(model, LABELS))
    tables = [blocks["rna"], blocks["rna"].set_axis(DECOMPOSED_NAMES) ** 2]
    model = mbgpu.SCA(shared="columns").fit(tables)
    assert set(mbgpu.associations(model, LABELS)["n"]) == {80}


def test_associations_recognize_target_in_other_letter_case(blocks):
    metadata = LABELS.where(np.arange(40) % 3 > 0, LABELS.str.upper())
    table = mbgpu.associations(mbgpu.BlockPLSDA().fit(blocks, LABELS), metadata)
    assert table["p-value"].isna().tolist() == [True, True]


@pytest.mark.parametrize("dtype", ["category", float])
def test_fractional_doses_are_classes(rng, dtype, tmp_path):
    doses = pd.Series([0, 0.5, 2.5] * 10, dtype=dtype)
    x = rng.normal(size=(30, 3)) + 20 * np.eye(3)[np.arange(30) % 3]
    mbgpu.save(mbgpu.BlockPLSDA().fit(x, doses), tmp_path / "model.npz", samples=False)
    model = mbgpu.load(tmp_path / "model.npz")
    assert model.classes_.tolist() == [0, 0.5, 2.5]
    assert model.predict(x).tolist() == doses.tolist()
    assert model.score(x, doses) == model.score(x, ["0", "0.5", "2.5"] * 10) == 1
    assert model.performance(x, doses, n_repeats=1).error == 0


def test_many_fractional_levels_are_classes_only_if_categorical(rng):
    x = rng.normal(size=(36, 5))
    doses = np.arange(36) % 12 / 4
    assert len(mbgpu.BlockPLSDA().fit(x, pd.Categorical(doses)).classes_) == 12
    with pytest.raises(ValueError, match=r"12 distinct values .* use BlockPLS"):
        mbgpu.BlockPLSDA().fit(x, doses)


@pytest.mark.parametrize("fitted_type", [str, int, float])
@pytest.mark.parametrize("scored_type", [str, int, float])
def test_score_matches_numbers_with_text(blocks, fitted_type, scored_type):
    numbers = LABELS.map({"a": 1, "b": 2})
    model = mbgpu.BlockPLSDA().fit(blocks, numbers.astype(fitted_type))
    assert model.score(blocks, numbers.astype(scored_type)) == 1
    assert model.score(blocks, (3 - numbers).astype(scored_type)) == 0


def test_score_matches_response_names_after_normalization(blocks):
    y = blocks["lipid"].iloc[:, :2].set_axis(["\u00e2ge", "mass"], axis=1) * [1, 100]
    model = mbgpu.BlockPLS().fit(blocks["rna"], y)
    renamed = y.set_axis(["a\u0302ge", "mass "], axis=1).iloc[:, ::-1]
    assert model.score(blocks["rna"], renamed) == model.score(blocks["rna"], y)
    with pytest.raises(ValueError, match="'mass' in the model and 'Mass' in y"):
        model.score(blocks["rna"], renamed.rename(columns={"mass ": "Mass"}))


def test_case_sensitive_sample_names_are_distinct():
    shared_names = ["0aB", "0Ab", "0cd"]
    left = pd.Index([*shared_names, "1xY"])
    right = pd.Index([*shared_names, "1Xy"])
    tables = [
        read_table(name, pd.DataFrame({"x": 1.0}, index))
        for name, index in [("left", left), ("right", right)]
    ]
    alignment = align_tables(tables, 0, outer=True)
    assert list(alignment.labels) == [*shared_names, "1xY", "1Xy"]
    assert alignment.notes[0].startswith("Treated as different samples: '1xY'")
    assert find_name_indices(left, right).tolist() == [0, 1, 2, -1]
    with pytest.raises(ValueError, match="separators"):
        find_name_indices(left.append(pd.Index(["a_1"])), right.append(pd.Index(["a-1"])))


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
@pytest.mark.parametrize("is_categorical", [False, True])
def test_score_matches_fractional_classes_across_precisions(blocks, dtypes, is_categorical):
    doses = LABELS.map({"a": 0.1, "b": 0.5})
    fitted_labels, labels = (doses.astype(dtype) for dtype in dtypes)
    model = mbgpu.BlockPLSDA(1).fit(blocks, fitted_labels)
    assert model.score(blocks, labels.astype("category") if is_categorical else labels) == 1


def test_score_does_not_pair_response_with_another_fitted_one(blocks):
    y = blocks["rna"].iloc[:, :2].set_axis(["u", "v"], axis=1)
    model = mbgpu.BlockPLS(1).fit(blocks, y)
    with pytest.raises(ValueError, match=r"lacks the fitted response\(s\) 'u'; it has 'v', 'w'"):
        model.score(blocks, y[["v", "u"]].rename(columns={"u": "w"}))
    assert model.score(blocks, y.rename(columns={"u": "w"})) == model.score(blocks, y)
