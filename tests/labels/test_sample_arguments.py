"""`y`, `groups` and `sample_weight` as dicts or `obs` columns, and lazy AnnData objects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse

import mbgpu

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # MuData announces changes.
SAMPLE_NAMES = [f"s{index}" for index in range(36)]


@pytest.fixture
def features(rng):
    return pd.DataFrame(rng.normal(size=(36, 6)), SAMPLE_NAMES).add_prefix("g")


@pytest.fixture
def obs(features, rng):
    columns = {
        "kind": pd.Categorical(np.where(features["g0"] > 0, "high", "low")),
        "age": features["g1"] + rng.normal(size=36),
        "donor": pd.Categorical([f"d{index // 3}" for index in range(36)]),
        "weight": rng.uniform(1, 5, 36),
    }
    return pd.DataFrame(columns, SAMPLE_NAMES)


@pytest.fixture
def adata(features, obs):
    anndata = pytest.importorskip("anndata")
    return anndata.AnnData(features, obs, layers={"counts": sparse.csr_matrix(features**2)})


def compute_results(x, get_argument):
    """Call each method that takes values by sample, with `get_argument(column_name)`."""
    kind, age, donor, weight = map(get_argument, ["kind", "age", "donor", "weight"])
    classifier = mbgpu.BlockPLSDA(n_repeats=1).fit(x, kind, donor)
    regressor = mbgpu.BlockPLS(n_repeats=1).fit(x, age)
    results = [
        classifier.decision_function(x),
        classifier.score(x, kind, weight),
        regressor.predict(x),
        regressor.score(x, age, weight),
        regressor.performance(x, age, donor).error,
        mbgpu.SCA().fit(x, groups=donor).bootstrap(x, 4, groups=donor).components,
    ]
    if not (isinstance(x, dict | list) or hasattr(x, "mod")):
        pls = mbgpu.CompositionalPLS(compositional="none").fit(x, age, donor)
        results += [
            pls.predict(x),
            pls.errors_,
            pls.score(x, age, weight),
            pls.permutation_test(x, age, 9, groups=donor).permuted,
            pls.bootstrap(x, age, 9, groups=donor).x_weights,
        ]
    return results


def assert_results_equal(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert np.shape(result) == np.shape(expected)
        assert_allclose(result, expected, atol=1e-10)


def test_dicts_are_matched_by_name(features, obs):
    results = compute_results(features, lambda name: obs[name][::-1].to_dict())
    assert_results_equal(results, compute_results(features, obs.get))
    model = mbgpu.SCA().fit(features)
    assert_frame_equal(
        mbgpu.associations(model, obs, y=obs["age"][::-1].to_dict(), groups=obs["donor"].to_dict()),
        mbgpu.associations(model, obs, y="age", groups="donor"),
    )


def test_dicts_are_matched_by_row_number_without_sample_names(features, obs):
    x = features.to_numpy()
    numbered = obs.reset_index(drop=True)
    results = compute_results(x, lambda name: numbered[name][::-1].to_dict())
    assert_results_equal(results, compute_results(x, numbered.get))


@pytest.mark.parametrize("container", ["AnnData", "MuData", "dict", "list"])
def test_strings_select_obs_columns(adata, obs, container):
    mudata = pytest.importorskip("mudata")
    builders = {
        "AnnData": lambda: adata,
        "MuData": lambda: mudata.MuData({"rna": adata}),
        "dict": lambda: {"table": adata.to_df()[::-1] ** 3, "rna": adata},
        "list": lambda: [adata],
    }
    x = builders[container]()
    assert_results_equal(compute_results(x, str), compute_results(x, obs.get))


def test_unusable_arguments_raise(features, obs):
    model = mbgpu.BlockPLS()
    with pytest.raises(TypeError, match="y='age' names a column of obs, but X has no AnnData"):
        model.fit(features, "age")
    with pytest.raises(ValueError, match="X has no sample names"):
        model.fit(features.to_numpy(), obs["age"].to_dict())
    with pytest.raises(ValueError, match="y has no value for 's0'"):
        model.fit(features, obs["age"][1:].to_dict())
    with pytest.raises(TypeError, match="pass a DataFrame"):
        model.fit(features, {"age": obs["age"]})
    with pytest.raises(TypeError, match="one value for each sample, got 3"):
        model.fit(features, 3)


def test_unknown_column_and_layer_errors_list_the_valid_names(adata):
    with pytest.raises(ValueError, match=r"X\.obs has no column 'type'; it has 'kind', 'age'"):
        mbgpu.BlockPLSDA().fit(adata, "type")
    with pytest.raises(ValueError, match=r"its layers are: 'counts'\. "):
        mbgpu.SCA(layer="logs").fit(adata)
    del adata.layers["counts"]
    with pytest.raises(ValueError, match=r"its layers are: none\. "):
        mbgpu.SCA(layer="logs").fit(adata)


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.parametrize("file_format", ["zarr", "h5ad"])
def test_lazy_anndata_matches_in_memory_result(adata, tmp_path, file_format):
    from anndata.experimental import read_lazy

    adata.var["highly_variable"] = [True, True, False, True, False, True]
    getattr(adata, f"write_{file_format}")(path := tmp_path / f"data.{file_format}")
    lazy = read_lazy(path)
    for layer in (None, "counts"):
        model, expected = (mbgpu.SCA(layer=layer).fit(data) for data in (lazy, adata))
        assert_frame_equal(model.shared_, expected.shared_)
        assert_frame_equal(model.specific_[0], expected.specific_[0])
        assert_frame_equal(model.transform(lazy), expected.shared_)
    expected_table = mbgpu.associations(expected, adata, groups="donor")
    for metadata in (lazy, lazy.obs):
        assert_frame_equal(mbgpu.associations(model, metadata, groups="donor"), expected_table)
    expected_predictions = mbgpu.BlockPLSDA().fit(adata, "kind").predict(adata).tolist()
    for y in ("kind", lazy.obs["kind"]):
        assert mbgpu.BlockPLSDA().fit(lazy, y).predict(lazy).tolist() == expected_predictions
    for data in (lazy, adata):
        mbgpu.annotate(data, model)
    assert_allclose(lazy.obsm["X_sca"], adata.obsm["X_sca"])
    assert_allclose(lazy.varm["sca_loadings"], adata.varm["sca_loadings"])
