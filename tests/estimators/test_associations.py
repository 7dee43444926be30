import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mbgpu


def fitted(values, count=2):
    samples = [f"s{i}" for i in range(len(values))]
    return mbgpu.SCA(count).fit({"a": pd.DataFrame(values, samples)})


def test_associations_match_reference_p_values(rng):
    model = fitted(rng.normal(size=(40, 5)))
    scores = model.shared_
    metadata = pd.DataFrame({"site": rng.choice(list("abc"), 40)}, scores.index)
    metadata["age"] = rng.normal(size=40) - 5 * scores["C2"]
    metadata.iloc[:3, 1] = np.nan
    table = mbgpu.associations(model, metadata[::-1]).set_index(["component", "variable"])

    test = stats.kruskal(*(group for _, group in scores["C1"].groupby(metadata["site"])))
    assert_allclose(table.loc[("C1", "site"), "p-value"], test.pvalue)
    assert_allclose(table.loc[("C1", "site"), "effect"], max(0, (test.statistic - 2) / 37))
    rho = stats.spearmanr(scores["C2"][3:], metadata["age"][3:]).statistic
    assert table.index[0] == ("C2", "age")
    assert_allclose(table.iloc[0][["n", "correlation"]].astype(float), [37, rho])
    holm = np.maximum.accumulate(table["p-value"] * [4, 3, 2, 1]).clip(0, 1)
    assert_allclose(table["adjusted p"], holm)


def test_associations_omit_identifiers_and_constants(rng):
    metadata = {
        "barcode": [f"x{i}" for i in range(30)],
        "number": rng.permutation(30) + 100,
        "PatientID": rng.choice(10**6, 30, replace=False),
        "organ": "liver",
        "empty": np.nan,
        "lipid": rng.choice(10**6, 30, replace=False),
        "batch": np.arange(30) % 3,
        "treated": pd.array([True, False, None] * 10),
        "day": pd.date_range("2020-01-01", periods=30),
    }
    table = mbgpu.associations(fitted(rng.normal(size=(30, 4))), pd.DataFrame(metadata))
    assert set(table["variable"]) == {"lipid", "batch", "treated", "day"}


def test_associations_control_false_positives_with_outliers(rng):
    model = fitted(rng.standard_cauchy(size=(24, 6)), 3)
    kinds = [rng.lognormal(0, 3, (24, 40)), rng.choice(3, (24, 40), p=[0.8, 0.1, 0.1])]
    table = mbgpu.associations(model, pd.DataFrame(np.hstack(kinds)))
    assert np.mean(table["p-value"] < 0.05) < 0.08
    assert table["adjusted p"].min() > 0.05


def test_associations_test_repeated_measures_by_group(rng):
    subjects, visits = np.divmod(np.arange(120), 10)
    values = rng.normal(size=(12, 3))[subjects] + 0.1 * rng.normal(size=(120, 3))
    model = fitted(values + 0.03 * visits[:, None])
    metadata = pd.DataFrame(rng.normal(size=(12, 20))[subjects])
    assert np.mean(mbgpu.associations(model, metadata)["p-value"] < 0.05) > 0.3
    metadata = metadata.assign(subject=[f"p{k}" for k in subjects], visit=visits)
    table = mbgpu.associations(model, metadata, groups="subject")
    assert set(table[table["adjusted p"] < 0.05]["variable"]) == {"visit"}
    assert set(table["n"]) == {12, 120}
    assert "subject" not in set(table["variable"])


def test_associations_give_target_no_p_value(rng):
    x = rng.normal(size=(30, 200))
    y = rng.normal(size=30)
    model = mbgpu.CompositionalPLS(1, compositional="none").fit(x, y)
    metadata = pd.DataFrame({"dose": np.exp(y), "age": rng.normal(size=30)})
    table = mbgpu.associations(model, metadata, y=y).set_index("variable")
    assert table.loc["dose", "effect"] > 0.7
    assert table["p-value"].isna().to_dict() == {"age": False, "dose": True}
    assert table.loc["dose", "note"] == "the scores are fitted to it"


def test_metadata_without_matching_samples_raises(rng):
    with pytest.raises(ValueError, match="metadata has none of the samples"):
        mbgpu.associations(fitted(rng.normal(size=(9, 3))), pd.Series(1, ["a", "b"]))
