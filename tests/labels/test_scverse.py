"""AnnData and MuData: layers, highly variable features, and results written back."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn.decomposition import PCA

import mbgpu
from tests.labels.libraries import frames

anndata = pytest.importorskip("anndata")
mudata = pytest.importorskip("mudata")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # MuData announces changes.
MARKED = np.array([True, False, True, True, False, True])


def marked(table):
    """The values are in a layer, and four features are highly variable."""
    data = anndata.AnnData(table**2, layers={"logs": sparse.csr_matrix(table)})
    data.var["highly_variable"] = MARKED
    return data


def test_layer_and_highly_variable_features_match_pca(tmp_path):
    a = frames()[0]
    marked(a).write_h5ad(tmp_path / "a.h5ad")
    data = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    model = mbgpu.SCA(2, weighting="none", layer="logs").fit(data)
    mbgpu.annotate(data, model)
    pca = PCA(2).fit(a.loc[:, MARKED])
    signs = np.sign(np.sum(pca.components_.T * data.varm["sca_loadings"][MARKED], axis=0))
    assert_allclose(data.obsm["X_sca"] * signs, pca.transform(a.loc[:, MARKED]), atol=1e-9)
    assert_allclose(data.varm["sca_loadings"][MARKED] * signs, pca.components_.T, atol=1e-9)
    assert not data.varm["sca_loadings"][~MARKED].any()
    assert "4 of 6 features" in data.uns["sca"]["notes"][0]
    assert_frame_equal(
        mbgpu.SCA(2, mask_var=None).fit(data).shared_, mbgpu.SCA(2).fit(a**2).shared_
    )
    data.file.close()


def test_new_samples_use_fitted_layer_and_features():
    a, b = frames()
    model = mbgpu.CompositionalPLS(2, compositional="none", layer="logs").fit(marked(a), b)
    expected = mbgpu.CompositionalPLS(2, compositional="none").fit(a.loc[:, MARKED], b)
    new = marked(a[:5])
    new.var["highly_variable"] = ~MARKED
    assert_frame_equal(model.predict(new), expected.predict(a[:5]))
    assert model.score(new, b[:5]) == pytest.approx(expected.score(a[:5], b[:5]))
    mbgpu.annotate(new, model)
    assert_allclose(new.obsm["X_pls"], expected.x_scores_[:5])


def test_anndata_is_split_before_feature_masking():
    a = frames()[0]
    model = mbgpu.SCA(2, layer="logs", block_sizes=(2, -1)).fit(marked(a))
    expected = mbgpu.SCA(2).fit([a[["a0"]], a[["a2", "a3", "a5"]]])
    assert_frame_equal(model.shared_, expected.shared_)
    assert_frame_equal(model.transform(marked(a)), expected.shared_)


def test_mudata_var_masks_features():
    a, b = frames()
    data = mudata.MuData({"a": anndata.AnnData(a), "b": anndata.AnnData(b)})
    data.var["highly_variable"] = [*MARKED, True, True, True, True]
    expected = mbgpu.SCA(2).fit([a.loc[:, MARKED], b]).shared_
    assert_frame_equal(mbgpu.SCA(2).fit(data).shared_, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "counts"}, "no layer 'counts'; its layers are: 'logs'"),
        ({"layer": {"A": "logs"}}, "no entry for block 'a'"),
        ({"mask_var": "chosen"}, "no column 'chosen' in its var"),
        ({"mask_var": [1, 2]}, "must be True for some of the 6 features"),
    ],
)
def test_unknown_layer_or_mask_raises(options, message):
    with pytest.raises(ValueError, match=message):
        mbgpu.SCA(2, **options).fit({"a": marked(frames()[0])})


@pytest.mark.parametrize("estimator_class", [mbgpu.DiscoSCA, mbgpu.GSVD])
def test_mudata_annotations_cover_all_samples_and_round_trip(estimator_class, tmp_path):
    a, b = frames()
    unused = anndata.AnnData(pd.DataFrame({"c0": [1.0, 2.0]}, ["s0", "other"]))
    data = mudata.MuData({"b": anndata.AnnData(b[:4:-1]), "c": unused, "a": marked(a)})
    model = estimator_class(3, layer={"a": "logs", "b": None}).fit({"a": data["a"], "b": data["b"]})
    mbgpu.annotate(data, model, "joint")
    data.write(tmp_path / "data.h5mu")
    data = mudata.read_h5mu(tmp_path / "data.h5mu")
    scores, loadings = model.tables(whiten=False)
    assert_allclose(data.obsm["X_joint"], scores.reindex(data.obs_names), atol=1e-8)
    assert_allclose(data["b"].obsm["X_joint"], scores[:4:-1], atol=1e-8)
    expected = pd.concat(loadings.values()).reindex(data.var_names, fill_value=0)
    assert_allclose(data.varm["joint_loadings"], expected)
    assert list(data.uns["joint"]["summary"]["kind"]) == list(model.summary()["kind"])


def test_annotate_writes_scores_for_shared_columns(tmp_path):
    a = frames()[0]
    groups = {"x": anndata.AnnData(a[:12]), "y": anndata.AnnData(a.iloc[12:, ::-1])}
    data = mudata.MuData(groups, axis=1)
    model = mbgpu.SCA(2, shared="columns").fit(data)
    mbgpu.annotate(data, model)
    loadings, scores = model.tables(whiten=False)
    assert_allclose(data.obsm["X_sca"], pd.concat(scores.values()).loc[data.obs_names], atol=1e-9)
    assert_allclose(data["y"].varm["sca_loadings"], loadings[::-1])
    assert_allclose(data.varm["sca_loadings"], loadings.loc[data.var_names])
    data["y"].write_h5ad(tmp_path / "y.h5ad")


def test_functions_accept_mudata():
    a, b = frames()
    data = mudata.MuData({"a": anndata.AnnData(a), "b": anndata.AnnData(b[::-1])})
    expected = mbgpu.sca([a.to_numpy(), b.to_numpy()], 2, shared="rows")
    assert_allclose(mbgpu.sca(data, 2, shared="rows").shared, expected.shared)


def test_annotate_supports_supervised_models_and_sobi(tmp_path):
    a, b = frames()
    data = mudata.MuData({"a": marked(a), "b": anndata.AnnData(b)})
    y = (a.iloc[:, 0] > a.iloc[:, 0].median()).astype(str)
    model = mbgpu.BlockPLSDA(2, keep=2, layer={"a": "logs", "b": None}).fit(data, y)
    mbgpu.annotate(data, model)
    assert_allclose(data.obsm["X_block_plsda"], model.score_tables()["all"].loc[data.obs_names])
    weights = data["a"].varm["block_plsda_loadings"]
    assert_allclose(weights[MARKED], model.weight_tables()["a"])
    assert not weights[~MARKED].any()
    mbgpu.annotate(data["b"], sobi := mbgpu.SOBI(2).fit(data["b"]))
    assert_allclose(data["b"].varm["sobi_loadings"], sobi.mixing_)
    assert_allclose(data["b"].obsm["X_sobi"], sobi.transform(b))
    data.write_h5mu(tmp_path / "data.h5mu")
