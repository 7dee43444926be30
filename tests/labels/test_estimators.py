"""The estimators take labels as people have them."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mbgpu
from tests.labels.libraries import LIBRARIES, frames


def pls(**options):
    return mbgpu.CompositionalPLS(2, **{"compositional": "none"} | options)


@pytest.mark.parametrize("library", LIBRARIES)
def test_rows_and_columns_are_matched_by_name_for_each_library(library):
    (a, b) = frames()
    convert = LIBRARIES[library]
    expected = mbgpu.SCA(2).fit([a, b]).shared_
    model = mbgpu.SCA(2).fit([convert(a), convert(b[::-1])])
    assert_frame_equal(model.shared_, expected, check_names=False)
    actual = model.transform([convert(a.iloc[:, ::-1]), convert(b.iloc[::-1, ::-1])])
    assert_frame_equal(actual, expected, check_names=False)
    actual = pls().fit(convert(a), convert(b[::-1])).predict(convert(a.iloc[:, ::-1]))
    assert_frame_equal(actual, pls().fit(a, b).predict(a), check_names=False)


@pytest.mark.parametrize("form", [str, float, "{:05}".format, "{:.1f}".format])
def test_sample_number_matches_its_text(form):
    a, b = (table.set_axis(range(101, 131)) for table in frames())
    actual = mbgpu.SCA(2).fit([a, b.rename(index=form)[::-1]])
    assert_frame_equal(actual.shared_, mbgpu.SCA(2).fit([a, b]).shared_)


def test_textually_different_samples_stay_distinct():
    a, b = (table.set_axis([f"1.{i}" for i in range(1, 31)]) for table in frames())
    with pytest.warns(mbgpu.DataWarning, match=r"2 samples not in both blocks: '1.1', '1.10'"):
        pls().fit(a.drop("1.10"), b.drop("1.1"))


@pytest.mark.parametrize("fitted", [float, np.float32, "{:.2f}".format])
@pytest.mark.parametrize("new", [float, "{:g}".format])
def test_wavelengths_match_as_numbers_and_as_text(fitted, new):
    (a, b) = frames()
    wavelengths = np.linspace(400, 401.5, 6) + 1e-13
    a, other = (a.set_axis(np.array([*map(form, wavelengths)]), axis=1) for form in (fitted, new))
    model = pls().fit(a, b)
    assert_frame_equal(model.predict(other.iloc[:, ::-1]), model.predict(a))


def test_transform_accepts_series_as_one_sample():
    a, b = frames()
    model = mbgpu.SCA(2).fit({"a": a, "b": b})
    complete = pd.concat({"a": a, "b": b}, axis=1)
    for new in (
        {"a": a.loc["s3"][::-1], "b": b.loc["s3"]},
        [a.loc["s3"], b.loc["s3"].astype(object)],
        a.join(b).loc["s3"][::-1],
        complete.loc["s3"],
    ):
        assert_frame_equal(model.transform(new), model.shared_.loc[["s3"]])
    assert_frame_equal(pls().fit(a, b).predict(a.loc["s3"]), pls().fit(a, b).predict(a[3:4]))


def test_series_is_column_for_single_feature_block():
    a, b = frames()
    model = mbgpu.SCA(2).fit([a, b["b0"]])
    assert_frame_equal(model.transform([a, b["b0"][::-1]]), model.shared_)
    assert_frame_equal(model.transform([a.loc["s3"], b.loc["s3", ["b0"]]]), model.shared_[3:4])


def test_numeric_object_and_text_columns_are_converted():
    a, b = frames()
    a.iloc[0, :2] = np.nan
    mixed = a.astype({"a0": object, "a1": object, "a2": str}).assign(a3=a["a3"].map(Decimal))
    mixed.iloc[0, :2] = [None, pd.NA]
    assert_frame_equal(mbgpu.SCA(2).fit([mixed, b]).shared_, mbgpu.SCA(2).fit([a, b]).shared_)
    with pytest.raises(ValueError, match=r"'id' of block 0 is text that looks like identifiers"):
        mbgpu.SCA(2).fit([a.assign(id=[str(i) for i in range(30)]), b])


@pytest.mark.parametrize(
    "names",
    [
        pd.Index(range(1, 30)),
        pd.Index(range(1, 31)),
        pd.Index(range(1, 30)).astype(str),
        pd.Index([1, 2, 4, 5, 9], name="sample"),
    ],
)
def test_default_index_is_not_matched_with_one_based_numbers(names):
    a, b = frames()
    blocks = [a.reset_index(drop=True), b[: len(names)].set_axis(names)]
    with pytest.raises(ValueError, match="has no names and is numbered 0 to 29"):
        mbgpu.SCA(2).fit(blocks)
    with pytest.raises(ValueError, match="has no names and is numbered 0 to 29"):
        mbgpu.sca(blocks, 2, shared="rows")


def test_subset_of_numbered_rows_is_matched_by_number():
    a, b = (table.reset_index(drop=True) for table in frames())
    rows = [29, 3, 17, 4, 8, 21]
    with pytest.warns(mbgpu.DataWarning, match="Dropped 24"):
        model = pls().fit(a, b.loc[rows])
    assert_allclose(model.r2y_, pls().fit(a.loc[rows], b.loc[rows]).r2y_)


@pytest.mark.parametrize("unname", [pd.DataFrame.to_numpy, lambda x: x.reset_index(drop=True)])
def test_unnamed_rows_are_paired_by_position_and_noted(unname):
    a, b = frames()
    for fit in (lambda *blocks: mbgpu.SCA(2).fit(blocks), lambda *blocks: pls().fit(*blocks)):
        model = fit(a, unname(b))
        expected = fit(a, b)
        assert_frame_equal(model.summary(), expected.summary())
        assert "paired by position" in " ".join(model.notes_)
        assert "position" not in " ".join(expected.notes_)


def test_new_table_may_omit_dropped_parts():
    a, b = (np.exp(table) for table in frames())
    rare = a.assign(a0=[1.0] + [0] * 29)
    with pytest.warns(mbgpu.DataWarning, match="too rare"):
        regression = pls(compositional="both", min_prevalence=0.5).fit(rare, b)
    with pytest.warns(mbgpu.DataWarning, match="too rare"):
        model = mbgpu.SCA(2, compositional=True, min_prevalence=0.5).fit([rare, b])
    new = rare.iloc[:, :0:-1]
    assert_frame_equal(regression.predict(new), regression.predict(rare))
    assert regression.score(new, b) == pytest.approx(regression.score(rare, b))
    assert_frame_equal(model.transform([new, b]), model.shared_)
    assert_frame_equal(model.transform(b.join(new)), model.shared_)
    with pytest.raises(ValueError, match=r"lacks features that were fitted: 'a1'\."):
        regression.predict(new.drop(columns="a1"))


def test_text_column_with_duplicates_is_not_used_as_names():
    polars = pytest.importorskip("polars")
    table = polars.DataFrame({"site": ["x", "x", "y"], "a": [1, 2, 4], "b": [3, 1, 1]})
    with pytest.raises(ValueError, match="'site' of block 0 is not numeric, and has duplicate"):
        mbgpu.SCA(1).fit([table])


def test_sample_number_column_is_not_a_feature():
    a, b = (table.set_axis(pd.Index(range(101, 131), name="sample_id")) for table in frames())
    plain = [a.reset_index(), b[::-1].reset_index()]
    model = mbgpu.SCA(2).fit([LIBRARIES["arrow"](table) for table in plain])
    assert_frame_equal(model.shared_, mbgpu.SCA(2).fit([a, b]).shared_)
    with pytest.raises(ValueError, match=r"'sample_id' of block 0 .* make it the index"):
        mbgpu.SCA(2).fit(plain)


def test_wavelengths_match_with_either_decimal_separator():
    table = frames()[1].set_axis([400.5, 401.0, 401.5, 402.0], axis=1)
    model = mbgpu.SCA(2).fit(table)
    new = table.rename(columns=lambda x: str(x).replace(".", ","))
    assert_frame_equal(model.transform(new.iloc[:, ::-1]), model.shared_)
