import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mbgpu
from mbgpu.simulate import linked_blocks
from tests.planted import congruence, gaussian, read_table

ESTIMATOR_CLASSES = [
    mbgpu.SCA,
    mbgpu.DiscoSCA,
    mbgpu.GSVD,
    mbgpu.HOGSVD,
    mbgpu.SCAInd,
    mbgpu.CommonFactors,
]
PATTERN = [[1, 1, 0], [1, 0, 1]]


def frames(noise=0.1, n_samples=40, widths=(30, 20)):
    blocks = linked_blocks(n_samples, widths, PATTERN, noise)
    samples = [f"s{i}" for i in range(n_samples)]
    return {
        name: pd.DataFrame(block + 5, samples, [f"{name}{j}" for j in range(block.shape[1])])
        for name, block in zip(("rna", "atac"), blocks, strict=True)
    }


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_transform_of_training_data_matches_fitted_scores(estimator_class, shared, rng):
    blocks = [gaussian(rng, 25, 12) + 3 for _ in range(2 if estimator_class is mbgpu.GSVD else 3)]
    blocks[0] = np.exp(blocks[0]).round() if shared == "rows" else blocks[0]
    model = estimator_class(
        3, shared=shared, scale=True, compositional=[0] if shared == "rows" else []
    )
    scores = model.fit_transform(blocks)
    assert_allclose(scores, model.shared_ if shared == "rows" else model.specific_, atol=1e-9)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_inverse_transform_with_all_components_restores_blocks(estimator_class, shared, rng):
    blocks = {name: np.exp(gaussian(rng, 25, 4)) for name in "ab"}
    compositional = ["a"] if shared == "rows" else ["a", "b"]
    model = estimator_class(
        7 if shared == "rows" else 3,
        shared=shared,
        scale=shared == "rows",
        compositional=compositional,
    )
    rebuilt = model.inverse_transform(model.fit_transform(blocks))
    for name, block in blocks.items():
        assert_allclose(
            rebuilt[name],
            block / (block.sum(axis=1, keepdims=True) if name in compositional else 1),
        )


def test_preprocessing_matches_published_analysis(data):
    blocks = [read_table(data / "stategra_gbm" / f"{name}.csv") for name in ("mrna", "mirna")]
    model = mbgpu.DiscoSCA(6, scale=True).fit(blocks)
    assert_allclose(
        model.explained_[0, :4], [0.5474045, 0.1743694, 0.19867673, 0.07953539], atol=2e-5
    )
    assert model.ranking_.iloc[0, :3].tolist() == [2, 2, 2]


@pytest.mark.parametrize("estimator_class", [mbgpu.DiscoSCA, mbgpu.GSVD])
def test_results_use_input_backend(backend, estimator_class):
    tables = frames()
    expected = estimator_class(3, scale=True).fit(tables)
    if backend.name != "strict":
        moved = estimator_class(3, scale=True, backend=backend.name, device=backend.device).fit(
            tables
        )
        assert_frame_equal(moved.shared_, expected.shared_, atol=1e-8)
        assert_frame_equal(moved.transform(tables), expected.shared_, atol=1e-8)
    arrays = backend.put([table.to_numpy() for table in tables.values()])
    model = estimator_class(3, scale=True).fit(arrays)
    get = mbgpu.to_numpy if backend.name == "strict" else backend.get
    assert_allclose(get(model.transform(arrays)), expected.shared_, atol=1e-8)
    assert_allclose(get(model.specific_[1]), expected.specific_["atac"], atol=1e-8)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("form", ["anndata", "sparse", "mudata", "two levels", "sizes", "dask"])
def test_fit_matches_across_input_containers(form):
    tables = frames()
    expected = mbgpu.DiscoSCA(3, scale=True).fit(tables)
    options = {}
    anndata = pytest.importorskip("anndata")
    inputs = {name: anndata.AnnData(table) for name, table in tables.items()}
    if form == "sparse":
        for adata in inputs.values():
            adata.X = scipy.sparse.csc_matrix(adata.X)
    elif form == "mudata":
        inputs = pytest.importorskip("mudata").MuData(inputs)
    elif form == "two levels":
        inputs = pd.concat(tables, axis=1)
    elif form == "sizes":
        inputs = pd.concat(tables.values(), axis=1)
        options = {"block_sizes": {"rna": 30, "atac": -1}}
    elif form == "dask":
        inputs = {
            name: pytest.importorskip("dask.array").from_array(table.to_numpy(), chunks=15)
            for name, table in tables.items()
        }
    model = mbgpu.DiscoSCA(3, scale=True, **options).fit(inputs)
    assert_frame_equal(model.summary(), expected.summary())
    assert_allclose(model.specific_["atac"], expected.specific_["atac"], atol=1e-9)
    assert_allclose(model.transform(inputs), expected.shared_, atol=1e-9)


def test_samples_and_features_are_matched_by_name():
    tables = frames()
    expected = mbgpu.DiscoSCA(3).fit(tables)
    model = mbgpu.DiscoSCA(3).fit(tables | {"atac": tables["atac"].iloc[::-1]})
    assert_frame_equal(model.shared_, expected.shared_)
    reordered = {name: table.iloc[:, ::-1] for name, table in reversed(tables.items())}
    assert_frame_equal(model.transform(reordered), model.shared_)
    assert model.summary()["kind"].tolist() == [
        "common",
        "distinctive for rna",
        "distinctive for atac",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.rename(index={"s1": "s0"}), "'atac' has duplicate sample names: 's0'"),
        (
            lambda table: table.rename(index="other {}".format),
            "no sample names in common.*'other s0'",
        ),
        (lambda table: table.T, "no sample names in common.*transposed"),
        (lambda table: table.assign(site="x"), "Column 'site' of block 'atac' is not numeric"),
        (lambda table: table.assign(gap=np.nan), "'gap' of block 'atac' is missing"),
        (lambda table: table.assign(big=np.inf), "infinite.*sample 's0', feature 'big'"),
        (lambda table: table.to_numpy()[1:], "'rna' has 40 and block 'atac' has 39"),
    ],
)
def test_invalid_tables_raise(change, message):
    tables = frames()
    with pytest.raises(ValueError, match=message):
        mbgpu.SCA().fit(tables | {"atac": change(tables["atac"])})


@pytest.mark.parametrize("value", [0, 0.1, 1e9])
def test_constant_feature_does_not_affect_fit(value):
    tables = frames()
    expected = mbgpu.DiscoSCA(3, scale=True).fit(tables)
    tables["rna"]["flat"] = value
    model = mbgpu.DiscoSCA(3, scale=True).fit(tables)
    assert_frame_equal(model.transform(tables), expected.shared_)
    assert not model.specific_["rna"].loc["flat"].any()
    assert_allclose(model.inverse_transform(model.shared_)["rna"]["flat"], value)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("change", [lambda x: x + 1e6, lambda x: x * 1e120, lambda x: x * 1e-120])
def test_large_means_and_scales_preserve_accuracy(scale, change):
    tables = frames()
    changed = tables | {"rna": change(tables["rna"])}
    expected = mbgpu.SCA(3, scale=scale).fit(tables).shared_
    assert_allclose(mbgpu.SCA(3, scale=scale).fit_transform(changed), expected, atol=1e-9)


def test_distinctive_scores_of_absent_block_are_near_zero():
    tables = frames(n_samples=600)
    model = mbgpu.DiscoSCA(3).fit({name: table[:500] for name, table in tables.items()})
    new = {name: table[500:] for name, table in tables.items()}
    complete = model.transform(new)
    partial = model.transform({"rna": new["rna"]})
    assert complete.corrwith(partial)[["C1", "C2"]].min() > 0.97
    assert partial["C3"].std() < 0.3 * complete["C3"].std()
    assert_frame_equal(model.transform([new["rna"], None]), partial)
    assert_allclose(model.transform(new | {"atac": new["atac"] * np.nan}), partial, atol=1e-7)


@pytest.mark.parametrize("compositional", [False, True])
@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_missing_entries_of_low_rank_blocks_are_recovered(backend, rng, shared, compositional):
    if backend.name != "numpy" and (shared, compositional) != ("rows", True):
        pytest.skip("one case is enough beyond NumPy")
    blocks = linked_blocks(40, [30, 30], PATTERN, noise=0)
    blocks = [block.T for block in blocks] if shared == "columns" else blocks
    blocks = [mbgpu.clr_inverse(block) for block in blocks] if compositional else blocks
    incomplete = [np.where(rng.uniform(size=block.shape) < 0.1, np.nan, block) for block in blocks]
    model = mbgpu.DiscoSCA(3, shared=shared, compositional=[0, 1] * compositional).fit(
        backend.put(incomplete)
    )
    scores = model.transform(incomplete)
    fitted = model.tables()
    assert_allclose(scores, fitted[0] if shared == "rows" else list(fitted[1].values()), atol=1e-5)
    assert_allclose(model.inverse_transform(scores), blocks, atol=1e-3)
    assert model.n_missing_[0] == np.isnan(incomplete[0]).sum()


def test_components_are_robust_to_missing_entries(rng):
    tables = frames(noise=0.4)
    incomplete = {
        name: table.mask(rng.uniform(size=table.shape) < 0.2) for name, table in tables.items()
    }
    actual, expected = (
        mbgpu.DiscoSCA(3).fit(data).shared_.to_numpy() for data in (incomplete, tables)
    )
    assert congruence(actual, expected).min() > 0.97


@pytest.mark.parametrize("shape", [(60, (30, 20)), (40, (900, 500)), (800, (15, 12))], ids=str)
@pytest.mark.parametrize("is_missing", [0, 0.05])
def test_auto_recovers_true_rank(rng, shape, is_missing):
    tables = {
        name: x.mask(rng.uniform(size=x.shape) < is_missing)
        for name, x in frames(0.4, *shape).items()
    }
    assert mbgpu.SCA("auto").fit(tables).n_components_ == 3
    assert (
        mbgpu.SCA("auto", shared="columns").fit([x.T for x in tables.values()]).n_components_ == 3
    )


def test_gsvd_classifies_components():
    kinds = mbgpu.GSVD(3).fit(frames()).summary()["kind"]
    assert kinds.tolist() == ["distinctive for rna", "common", "distinctive for atac"]


def test_progress_bar_appears_only_on_request(capsys):
    mbgpu.CommonFactors(2).fit(frames())
    assert capsys.readouterr().err == ""
    mbgpu.CommonFactors(2, progress=True).fit(frames())
    assert "jadoc" in capsys.readouterr().err


def test_default_index_matches_permuted_or_subset_numbers():
    first, second = (pd.DataFrame(table.to_numpy()) for table in frames().values())
    model = mbgpu.SCA().fit([first, second])
    assert_allclose(
        mbgpu.SCA().fit([first, second.sample(frac=1, random_state=0)]).shared_, model.shared_
    )
    assert_allclose(model.transform([first.iloc[:, ::-1], second]), model.shared_)
    assert mbgpu.SCA().fit([first, second.drop(3)]).notes_[0].endswith("'3'.")
    with pytest.raises(ValueError, match="numbered 0 to 29"):
        mbgpu.SCA().fit([first[:30], second[10:]])


def test_inverse_transform_matches_blocks_and_components_by_name():
    table = frames()["rna"]
    model = mbgpu.SCA(3, shared="columns").fit([table, table + 100])
    absent, scores = model.transform([None, table + 100])
    rebuilt = model.inverse_transform([absent, scores[["C3", "C1", "C2"]]])
    assert_frame_equal(rebuilt[1], model.inverse_transform(model.specific_)[1])
    with pytest.raises(ValueError, match="in a dict"):
        model.inverse_transform(scores)


@pytest.mark.parametrize(("flag", "names"), [(True, [0, 1]), (False, [])])
def test_compositional_accepts_booleans(flag, names):
    blocks = [np.exp(table) for table in frames().values()]
    actual, expected = (
        mbgpu.SCA(compositional=option).fit(blocks).shared_ for option in (flag, names)
    )
    assert_frame_equal(actual, expected)
