import io
import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import mbgpu
from mbgpu import plot
from mbgpu.io.saved.samples import OmittedField
from mbgpu.plot.style import get_block_style, get_group_style
from mbgpu.simulate import linked_blocks, linked_compositions, similar_matrices


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


@pytest.fixture(scope="module")
def tables():
    x, y = linked_compositions(30, [20_000, 12], 2)
    taxa = [
        f"d__Bacteria;p__Firmicutes;c__Clostridia;o__Lachnospirales;g__Genus_{j};s__"
        for j in range(20_000)
    ]
    samples = [f"s{i}" for i in range(30)]
    return pd.DataFrame(x, samples, taxa), pd.DataFrame(
        y, samples, [f"$\\bad{j}$" for j in range(12)]
    )


@pytest.fixture(scope="module")
def pls(tables):
    return mbgpu.CompositionalPLS(2, cv=3).fit(*tables)


@pytest.fixture(scope="module")
def gsvd(tables):
    return mbgpu.GSVD(3, compositional=[0, 1]).fit(tables)


def get_bar_heights(ax):
    return [bar.get_height() for container in ax.containers for bar in container]


def get_visible_labels(ax):
    """Return the visible labels, and assert that they overlap no other label or point."""
    ax.figure.draw_without_rendering()
    texts = [text for text in ax.texts if text.get_visible()]
    boxes = [text.get_window_extent() for text in texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    points = ax.transData.transform(
        np.vstack([collection.get_offsets() for collection in ax.collections])
    )
    assert sum(box.padded(2).count_contains(points) for box in boxes) == 0
    return [text.get_text() for text in texts]


def test_bar_heights_match_model_attributes(gsvd, ax):
    assert_allclose(
        get_bar_heights(plot.explained(gsvd, ax=ax)), gsvd.explained_.to_numpy().ravel()
    )
    ax.clear()
    assert_allclose(get_bar_heights(plot.angular_distances(gsvd, ax=ax)), gsvd.angular_distances_)


def test_scores_are_coloured_by_sample_name(gsvd, ax):
    labels = pd.Series({"s9": "b", "s2": "_a", "elsewhere": "c"})
    plot.scores(gsvd, (1, 3), color=labels, ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "_a",
        "b",
        "other or unknown",
    ]
    assert_allclose(ax.collections[0].get_offsets(), gsvd.shared_.loc[["s2"], ["C1", "C3"]])
    assert len(plot.scores(gsvd, color=np.arange(30.0), ax=ax).figure.axes) == 2


def test_top_features_show_last_rank_of_lineage(pls, ax):
    plot.top_features(pls, count=5, ax=ax)
    largest = pls.x_weights_["C1"].idxmax().split(";")[-2]
    assert ax.get_yticklabels()[-1].get_text() == largest


@pytest.mark.parametrize("draw", [plot.pls_loadings, plot.loadings])
def test_labels_do_not_overlap_among_20000_features(pls, ax, draw):
    draw(pls, ax=ax)
    assert len(get_visible_labels(ax)) >= 6


def test_q2_curve_matches_summary(pls, ax):
    assert_allclose(plot.q2(pls, ax=ax).lines[1].get_ydata(), pls.summary()["Q2 cumulative"])


def test_matrices_and_convergence_show_jadoc_result(ax):
    matrices = similar_matrices(3, 10, 0.95)
    result = mbgpu.jadoc(matrices)
    axes = plot.matrices(matrices, result, axes=Figure().subplots(2, 3))
    plotted = axes[1, 2].collections[0].get_array()
    assert_allclose(np.diag(plotted), result.diagonals[2] / np.linalg.norm(matrices[2]))
    axes = plot.matrices(matrices, result, max_cells=5, axes=Figure().subplots(2, 3))
    assert_allclose(
        axes[1, 2].collections[0].get_array()[0, 1], np.linalg.norm(plotted[:2, 2:4]) / 2
    )
    assert np.all(np.diff(plot.convergence(result, ax=ax).lines[0].get_ydata()) < 0)


def test_matrices_plot_is_scale_invariant_for_oblique_basis():
    matrices = similar_matrices(3, 6, 0.9)
    plotted = [
        plot.matrices(x, mbgpu.ajd(x), indices=[1], axes=Figure().subplots(2))[1, 0].collections[0]
        for x in (matrices, matrices * 1e9)
    ]
    assert_allclose(plotted[0].get_array(), plotted[1].get_array(), atol=1e-4)
    assert_allclose(plotted[0].get_clim(), plotted[1].get_clim())


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize(
    ("color", "message"),
    [
        (pd.Series(1, [f"other {i}" for i in range(30)]), "has none of the samples"),
        (pd.Series(1, ["s1", "s1"]), "duplicate sample names: 's1'"),
        ([1, 2], "2 values for 30 samples"),
        ("site", "pass the AnnData, MuData or table that has it as data="),
    ],
)
def test_mismatched_color_raises(gsvd, ax, color, message):
    with pytest.raises(ValueError, match=message):
        plot.scores(gsvd, color=color, ax=ax)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["site", "y:site", "batch"])
def test_color_selects_obs_column(gsvd, tables, ax, name):
    anndata = pytest.importorskip("anndata")
    mudata = pytest.importorskip("mudata")
    y = anndata.AnnData(tables[1][::-1])
    categories = pd.Categorical(np.where(y.obs_names == "s4", "a", "b"), ["a", "b", "unused"])
    y.obs["site"] = categories
    data = mudata.MuData({"y": y})
    data.obs["batch"] = categories
    plot.scores(gsvd, color=name, data=data, ax=ax)
    assert get_legend_labels(ax) == ["a", "b"]
    assert_allclose(ax.collections[0].get_offsets(), gsvd.shared_.loc[["s4"], ["C1", "C2"]])
    with pytest.raises(ValueError, match="no column 'sight'; it has 'site'"):
        plot.scores(gsvd, color="sight", data=y, ax=ax)


@pytest.fixture
def japanese_font(tmp_path, monkeypatch):
    """Install a font that has a triangle for each of a few Japanese characters."""
    pen = TTGlyphPen(None)
    builder = FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((400, 700))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, "遺伝子群"), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Test Gothic", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "font.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    font_manager.fontManager.addfont(tmp_path / "font.ttf")


def test_japanese_names_use_fallback_font(japanese_font, rng):
    table = pd.DataFrame(rng.uniform(1, 2, (20, 4))).add_prefix("遺伝子")
    model = mbgpu.GSVD(2).fit(blocks := {"群1": table, "群2": table**3})
    colors = pd.Series(np.arange(20.0), name="群")
    for draw in (
        plot.explained,
        plot.angular_distances,
        plot.loadings,
        plot.top_features,
        lambda model, ax: plot.markers(model, blocks, color=colors, ax=ax),
        lambda model, ax: plot.scores(model, color=colors, ax=ax),
        lambda model, ax: plot.scores(model, color=["群1", "群2"] * 10, ax=ax),
        lambda _, ax: plot.pls_loadings(mbgpu.CompositionalPLS(2).fit(table, table**3), ax=ax),
    ):
        with warnings.catch_warnings(record=True, action="always") as missing_glyphs:
            draw(model, ax=Figure().subplots()).figure.savefig(io.BytesIO(), format="png")
        assert missing_glyphs == []


def test_noise_components_are_marked(ax):
    model = mbgpu.DiscoSCA(3).fit(linked_blocks(60, [40, 30], [[1, 1], [1, 0]], noise=0.3))
    assert model.summary()["kind"].tolist()[-1] == "noise"
    assert get_legend_labels(plot.explained(model, ax=ax))[-1] == "noise"
    assert ax.patches[-1].get_x() == 1.5
    plot.scores(model, (1, 3), ax=ax)
    first, second = model.explained_[:, 0]
    assert ax.get_xlabel() == f"C1 (common)\n{first:.0%} of 0, {second:.0%} of 1"
    assert ax.get_ylabel().startswith("C3 (noise)\n")


def test_model_without_components_draws_message_or_raises(rng):
    x, y = rng.normal(size=(2, 40, 8))
    gsvd = mbgpu.GSVD("auto").fit([x, y])
    pls = mbgpu.CompositionalPLS("auto", compositional="none").fit(x, y)
    assert gsvd.n_components_ == pls.n_components_ == 0
    for draw, model in [
        (plot.explained, gsvd),
        (plot.explained, pls),
        (plot.angular_distances, gsvd),
    ]:
        assert "only noise" in draw(model, ax=Figure().subplots()).texts[0].get_text()
    assert max(plot.q2(pls, ax=Figure().subplots()).lines[1].get_ydata()) < 0.05
    for draw, model in [
        *itertools.product([plot.scores, plot.loadings, plot.top_features], [gsvd, pls]),
        (plot.pls_loadings, pls),
    ]:
        with pytest.raises(ValueError, match="found only noise"):
            draw(model, ax=Figure().subplots())


@pytest.fixture(scope="module")
def disco_fit():
    """Block b has reversed samples and lacks five, and block a has missing values."""
    a, b = linked_blocks(60, [12, 9], [[1, 1, 1], [1, 1, 0]], noise=0.3)
    samples = [f"s{i}" for i in range(60)]
    a[3, :6] = np.nan
    blocks = {
        "a": pd.DataFrame(a, samples).add_prefix("a"),
        "b": pd.DataFrame(b, samples).add_prefix("b")[:4:-1],
    }
    return mbgpu.DiscoSCA(3).fit(blocks), blocks


def test_block_and_group_palettes_are_disjoint(disco_fit, ax):
    blocks, groups = (
        {to_hex(style(k)["color"]) for k in range(40)}
        for style in (get_block_style, get_group_style)
    )
    assert not blocks & groups
    assert len({tuple(get_group_style(k).values()) for k in range(16)}) == 16
    assert {
        to_hex(x.get_facecolor()) for x in plot.explained(disco_fit[0], ax=ax).patches
    } <= blocks
    plot.scores(disco_fit[0], color=["u", "v"] * 30, ax=ax)
    assert {to_hex(collection.get_facecolor()) for collection in ax.collections} <= groups


def test_ellipse_covers_requested_proportion(rng, ax):
    values = rng.normal(size=(4000, 2)) @ [[2, 1], [0, 1]]
    values[::2] = values[::2] @ [[1, -1], [0.2, 0.5]] + 3
    model = mbgpu.SCA(2).fit([values])
    plot.scores(model, color=["a", "b"] * 2000, ellipses=0.8, max_points=100, ax=ax)
    assert len(ax.patches) == 2
    for k, ellipse in enumerate(ax.patches):
        unit_circle_points = ellipse.get_patch_transform().inverted().transform(model.shared_[k::2])
        assert np.mean(np.hypot(*unit_circle_points.T) < 1) == pytest.approx(0.8, abs=0.025)


def test_subsampling_keeps_outliers_and_rare_groups(rng, ax):
    values = rng.normal(size=(50_000, 2)) * [2, 1]
    values[0] = 30
    values[1:4] = 0
    model = mbgpu.SCA(2).fit([values])
    is_rare = np.isin(np.arange(50_000), [1, 2, 3])
    majority_points, rare_points = (
        x.get_offsets()
        for x in plot.scores(model, color=is_rare, max_points=500, ax=ax).collections
    )
    assert (len(majority_points), len(rare_points)) == (497, 3)
    assert_allclose(majority_points[0], model.shared_[0])


def test_subsampling_is_uniform_for_data_simulated_from_seed_0(ax):
    values = np.random.default_rng(0).uniform(size=(20_000, 1))
    plotted = plot.scores(mbgpu.SCA(1).fit([values]), max_points=500, ax=ax).collections[0]
    bin_indices = (values[plotted.get_offsets()[:, 0].astype(int), 0] * 5).astype(int)
    assert np.bincount(bin_indices, minlength=5).min() > 70


def test_labels_option_selects_labelled_samples(disco_fit):
    def draw_labels(labels):
        return get_visible_labels(plot.scores(disco_fit[0], labels=labels, ax=Figure().subplots()))

    assert sorted(draw_labels(["s7", "s2"])) == ["s2", "s7"]
    assert len(draw_labels(4)) == 4
    assert len(draw_labels(True)) > 50
    with pytest.raises(ValueError, match="unknown sample names: 'S7'"):
        draw_labels(["S7"])


def test_labels_are_repositioned_after_resize(disco_fit, ax):
    before = get_visible_labels(plot.scores(disco_fit[0], labels=True, ax=ax))
    ax.figure.set_size_inches(2.5, 2.2)
    assert 5 < len(get_visible_labels(ax)) < len(before)


def test_explained_uses_heatmap_for_many_components(rng, ax):
    model = mbgpu.SCA(12).fit(list(rng.normal(size=(2, 30, 10))))
    assert_allclose(plot.explained(model, ax=ax).collections[0].get_array(), model.explained_)


def test_block_scores_match_transform_blocks(disco_fit):
    model, blocks = disco_fit
    axes = plot.block_scores(model, blocks, (1, 3), axes=Figure().subplots(1, 2))
    for ax, (name, block_scores) in zip(axes, model.transform_blocks(blocks).items(), strict=True):
        assert ax.get_title() == name
        assert_allclose(ax.collections[0].get_offsets(), block_scores[["C1", "C3"]].dropna())
    assert axes[0].get_ylim() == axes[1].get_ylim()
    with pytest.raises(ValueError, match="needs the blocks"):
        plot.block_scores(model)


def test_correlation_circle_matches_samples_by_name(disco_fit, ax):
    model, blocks = disco_fit
    plot.correlation_circle(model, blocks, (1, 3), ax=ax)
    for points, table in zip(ax.collections, blocks.values(), strict=True):
        expected = model.shared_[["C1", "C3"]].apply(table.corrwith)
        assert_allclose(np.sort(points.get_offsets(), axis=0), np.sort(expected, axis=0))
    assert len(get_visible_labels(ax)) >= 12


def test_correlation_circle_uses_log_ratios_for_compositions(ax):
    x, y = linked_compositions(30, [6, 5], 2)
    x = np.insert(x, 2, 0, axis=1)
    y = np.vstack([np.full(5, np.nan), y[1:]])
    with pytest.warns(mbgpu.DataWarning):
        model = mbgpu.CompositionalPLS(2).fit(x, y)
    plot.correlation_circle(model, (x, y), ax=ax)
    for points, table in zip(ax.collections, (np.delete(x, 2, axis=1), y), strict=True):
        expected = np.corrcoef(mbgpu.clr(table[1:]).T, model.x_scores_.T)[:-2, -2:]
        assert_allclose(np.sort(points.get_offsets(), axis=0), np.sort(expected, axis=0))


def test_markers_reorders_names_and_groups_with_clustering(rng, ax):
    labels = pd.Series(rng.permutation(["u", "v"] * 15), [f"s{i}" for i in range(30)])
    blocks = {k: pd.DataFrame(rng.normal(size=(30, 20)), labels.index).add_prefix(k) for k in "ab"}
    blocks["a"].loc[labels == "u", ["a3", "a5"]] += 20
    blocks["b"].loc[labels == "v", ["b1", "b7"]] += 20
    model = mbgpu.SCA(1).fit(blocks)
    heatmap_ax = plot.markers(model, blocks, count=4, color=labels[::-1], ax=ax)
    names = [label.get_text() for label in heatmap_ax.get_yticklabels()]
    assert sorted([sorted(names[:2]), sorted(names[2:])]) == [["a3", "a5"], ["b1", "b7"]]
    strips = [x.collections[0].get_array() for x in ax.child_axes if x.collections]
    (groups,) = (strip[0] for strip in strips if np.shape(strip) == (1, 30))
    assert np.count_nonzero(np.diff(groups)) == 1
    assert list(heatmap_ax.collections[0].get_array()[names.index("b1")] > 0) == list(groups == 1)


def test_plots_support_shared_columns(rng, ax):
    blocks = {"a": rng.normal(size=(20, 6)), "b": rng.normal(size=(30, 6)) * np.arange(1, 7)}
    model = mbgpu.SCA(2, shared="columns", weighting="none").fit(blocks)
    axes = plot.block_scores(model, color=np.arange(50) % 2, axes=Figure().subplots(1, 2))
    assert_allclose(axes[1].collections[1].get_offsets(), model.specific_["b"][1::2])
    values = np.vstack([block - block.mean(axis=0) for block in blocks.values()])
    expected = np.corrcoef(values.T, np.vstack(list(model.specific_.values())).T)[:-2, -2:]
    points = plot.correlation_circle(model, blocks, ax=ax).collections[0].get_offsets()
    assert_allclose(np.sort(points, axis=0), np.sort(expected, axis=0))


def test_confusion_is_normalized_by_true_class(ax):
    plot.confusion(pd.DataFrame([[9, 1], [0.5, 1.5]], ["a", "b"], ["a", "b"]), ax=ax)
    assert_allclose(ax.collections[0].get_array(), [[0.9, 0.1], [0.25, 0.75]])
    assert [text.get_text() for text in ax.texts] == ["9", "1", "0.5", "1.5"]


def test_scores_of_file_with_scores_but_no_labels_have_no_legend(rng, tmp_path, ax):
    """Default files of format version 4 may hold scores without labels."""
    model = mbgpu.BlockPLSDA().fit(list(rng.normal(size=(2, 30, 20))), np.arange(30) % 2)
    model.target_ = model.target_._replace(values=OmittedField((30, 2), "labels or responses"))
    mbgpu.save(model, tmp_path / "m.npz", samples=True)
    assert plot.scores(mbgpu.load(tmp_path / "m.npz"), ax=ax).get_legend() is None
    assert len(ax.collections[0].get_offsets()) == 30


@pytest.mark.parametrize("draw", [plot.explained, plot.scores, plot.block_scores, plot.loadings])
def test_result_instead_of_estimator_raises_type_error(rng, draw):
    result = mbgpu.sca(list(rng.normal(size=(2, 9, 4))), 2, shared="rows")
    with pytest.raises(TypeError, match=f"estimator, not a {type(result).__name__}"):
        draw(result, **{"axes" if draw is plot.block_scores else "ax": Figure().subplots()})


def test_classifier_legend_title_is_label_name(rng, ax):
    labels = pd.Series(["ill", "well"] * 10, name="state")
    model = mbgpu.BlockPLSDA().fit(rng.normal(size=(20, 6)), labels)
    assert plot.scores(model, ax=ax).get_legend().get_title().get_text() == "state"


def test_long_class_names_are_wrapped_not_truncated(ax):
    names = ["Experimental infant formula", "Experimental follow-on formula"]
    plot.confusion(pd.DataFrame(np.eye(2), names, names), ax=ax)
    assert [label.get_text().replace("\n", " ") for label in ax.get_yticklabels()] == names


def test_classifier_plots_show_labels_and_only_selected_features(disco_fit):
    blocks = disco_fit[1]
    labels = (blocks["a"]["a8"] > 0).map({True: "high", False: "low"}).rename("level")
    model = mbgpu.BlockPLSDA(2, keep="auto", grid=[2, 3], n_repeats=1).fit(blocks, labels)
    markers = model.markers()
    ax = plot.scores(model, ax=Figure().subplots())
    assert get_legend_labels(ax) == ["high", "low"]
    axes = plot.block_scores(model, axes=Figure().subplots(1, 2))
    low = model.score_tables()["b"][labels == "low"].dropna()
    assert_allclose(axes[1].collections[1].get_offsets(), low)
    bars = plot.top_features(model, 1, block="b", ax=Figure().subplots())
    assert len(bars.patches) == model.keep_["b"][0]
    circle = plot.correlation_circle(model, ax=Figure().subplots())
    assert sum(len(x.get_offsets()) for x in circle.collections) == markers["feature"].nunique()
    names = plot.markers(model, blocks, ax=Figure().subplots()).get_yticklabels()
    assert {label.get_text() for label in names} == set(markers["feature"])
    selected_point = plot.tuning(model, ax=Figure().subplots()).collections[1].get_offsets()[0]
    assert selected_point[0] == model.keep_["a"][1] + model.keep_["b"][1]
    table = mbgpu.associations(model, labels)
    assert table["p-value"].isna().all()
    assert plot.associations(table, ax=Figure().subplots()).texts[0].get_text().startswith("(")
