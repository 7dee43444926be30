"""Totals, strata and other measures in vendors' tables are neither samples nor features."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from mbgpu.io.read import Choices, read_annotated

PROTEINS = pd.Index([f"P{number}" for number in range(30)], name="Majority protein IDs")


@pytest.fixture
def read_block(tmp_path):
    def read_block(content, **options):
        path = tmp_path / "x.tsv"
        path.write_text(content if isinstance(content, str) else content.to_csv(sep="\t"))
        return read_annotated(path, Choices(**{"transpose": True} | options))["x"]

    return read_block


@pytest.fixture
def make_intensities(rng):
    def make_intensities(names):
        means = rng.lognormal(12, 1.5, (len(PROTEINS), 1))
        values = means * rng.lognormal(0, 0.3, (len(PROTEINS), len(names)))
        return pd.DataFrame(values.round(), PROTEINS, names)

    return make_intensities


@pytest.mark.parametrize("columns", [[], ["Reporter intensity corrected *"]])
@pytest.mark.parametrize("has_channel_totals", [False, True])
def test_maxquant_tmt_gives_channels(read_block, make_intensities, has_channel_totals, columns):
    channels = make_intensities([f"{k} plex{plex}" for plex in "ABC" for k in range(1, 7)])
    table = pd.concat(
        [
            channels.add_prefix("Reporter intensity corrected "),
            (channels + 1).add_prefix("Reporter intensity "),
            (channels % 7).add_prefix("Reporter intensity count "),
        ],
        axis=1,
    )
    for plex in "ABC":
        table[f"Intensity plex{plex}"] = channels.filter(like=f"plex{plex}").sum(axis=1)
    for k in range(1, 7) if has_channel_totals else ():
        table[f"Reporter intensity corrected {k}"] = channels.filter(like=f"{k} ").sum(axis=1)
    assert_frame_equal(read_block(table, columns=columns).table, channels.T, check_names=False)
    uncorrected = read_block(table, columns=["Reporter intensity *"]).table
    assert_frame_equal(uncorrected, channels.T + 1, check_names=False)


def test_maxquant_tmt_without_experiments_gives_channels(read_block, make_intensities):
    channels = make_intensities(list("123"))
    table = channels.add_prefix("Reporter intensity corrected ").assign(Intensity=9)
    assert_frame_equal(read_block(table).table, channels.T, check_names=False)


@pytest.mark.parametrize(
    "names",
    [
        ["Reporter intensity 0 A", "Reporter intensity 1 A", "Intensity A"],
        ["Raw file", "Reporter intensity corrected 1", "Reporter intensity corrected 2"],
    ],
)
def test_uncertain_maxquant_layout_names_columns_option(read_block, make_intensities, names):
    with pytest.raises(ValueError, match="--columns"):
        read_block(make_intensities(names))


def test_maxquant_silac_error_suggests_working_columns(read_block, make_intensities):
    channels = make_intensities(["L a", "H a", "L b", "H b"])
    totals = {key: channels.filter(like=key).sum(axis=1) for key in "LHab"}
    table = channels.assign(**totals).add_prefix("Intensity ")
    with pytest.raises(ValueError, match=r"--columns 'Intensity L \*,Intensity H \*'"):
        read_block(table)
    with pytest.raises(ValueError, match="'Intensity L,Intensity H,Intensity a,Intensity b'"):
        read_block(table, columns=["Intensity *"])
    block = read_block(table, columns=["Intensity L *", "Intensity H *"])
    assert_frame_equal(block.table, channels.add_prefix("Intensity ").T, check_names=False)


@pytest.mark.parametrize("transpose", [True, False])
def test_subtotals_of_any_vendor_raise(read_block, make_intensities, transpose):
    parts = make_intensities(["WT_1___1", "WT_1___2", "WT_2___1", "WT_2___2"]).rename_axis("")
    table = parts.assign(WT_1=parts.iloc[:, :2].sum(axis=1))
    table = table if transpose else table.T
    with pytest.raises(ValueError, match=r"total of others.*--annotations 'WT_1'"):
        read_block(table, transpose=transpose)
    block = read_block(table, transpose=transpose, annotations=["WT_1"])
    assert_frame_equal(block.table, parts.T, check_names=False)
    assert len(read_block(table, transpose=transpose, as_data=["WT_1"]).table) == 5


def test_nested_sample_names_are_not_totals(read_block, make_intensities):
    samples = make_intensities(["WT", "WT 2", "WT 3"])
    block = read_block(samples.add_prefix("Intensity "))
    assert_frame_equal(block.table, samples.T, check_names=False)


@pytest.mark.parametrize(
    ("pattern", "other_headings"),
    [
        ("iBAQ *", ["iBAQ", "iBAQ peptides"]),
        ("* Intensity", ["a MaxLFQ Intensity", "b MaxLFQ Intensity", "a Unique Intensity"]),
        ("* Spectral Count", ["Combined Spectral Count", "a Total Spectral Count"]),
        ("* Total Spectral Count", ["Combined Total Spectral Count"]),
    ],
)
def test_columns_pattern_skips_other_measures(
    read_block, make_intensities, pattern, other_headings
):
    samples = make_intensities(list("abc"))
    table = samples.rename(columns=lambda name: pattern.replace("*", name))
    block = read_block(make_intensities(other_headings).join(table), columns=[pattern])
    assert_frame_equal(block.table, samples.T, check_names=False)


@pytest.mark.parametrize("name", ["Total", "rank"])
def test_error_suggests_heading_that_options_match(read_block, make_intensities, name):
    samples = make_intensities([f"S{number}" for number in range(6)])
    extra = samples.sum(axis=1) if name == "Total" else np.arange(30) % 7
    table = samples.assign(**{name: extra}).add_prefix("Area ")
    with pytest.raises(ValueError, match=f"--annotations 'Area {name}'.*--as-data 'Area {name}'"):
        read_block(table, columns=["Area *"])
    block = read_block(table, columns=["Area *"], annotations=[f"Area {name}"])
    assert_frame_equal(block.table, samples.T, check_names=False)
    assert len(read_block(table, columns=["Area *"], as_data=[f"Area {name}"]).table) == 7


def test_tmt_integrator_reference_is_an_annotation(read_block, make_intensities):
    table = make_intensities(["ReferenceIntensity", "a", "b"]).rename_axis("Index")
    assert list(read_block(table).table.index) == ["a", "b"]


def build_counts(rows):
    return pd.DataFrame(rows, ["a", "b"], dtype=float).T


HUMANN = build_counts(
    {
        "UNMAPPED": [90, 80],
        "UNINTEGRATED": [50, 40],
        "UNINTEGRATED|g__A.s__A_b": [30, 20],
        "PWY-1: glycolysis": [7, 9],
        "PWY-1: glycolysis|g__A.s__A_b": [4, 5],
        "PWY-1: glycolysis|unclassified": [2, 1],
        "PWY-2": [3, 1],
        "PWY-2|taxon": [3, 1],
        "PWY-3": [0, 2],
    }
)
METAPHLAN = build_counts(
    {"k__B": [9, 9], "k__B|p__F|c__C": [4, 1], "k__B|p__P": [5, 8], "k__B|p__P|c__G": [5, 8]}
)
HTSEQ = build_counts({"g1": [1, 2], "g2": [3, 5], "no_feature": [9, 8], "ambiguous": [7, 1]})
DEXSEQ = build_counts({"g:1": [1, 2], "g:2": [3, 5], "_empty": [9, 8], "X__no_feature": [7, 1]})


@pytest.mark.parametrize("layout", ["rows", "columns", "long", "biom"])
@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (HUMANN, ["PWY-1: glycolysis", "PWY-2", "PWY-3"]),
        (METAPHLAN, ["k__B|p__F|c__C", "k__B|p__P|c__G"]),
        (HTSEQ, ["g1", "g2"]),
        (DEXSEQ, ["g:1", "g:2"]),
    ],
    ids=["HUMAnN", "MetaPhlAn", "HTSeq", "DEXSeq"],
)
def test_aggregates_are_dropped_in_every_layout(tmp_path, read_block, table, expected, layout):
    if layout == "rows":
        block = read_block(table.rename_axis("# Pathway" if table is HUMANN else "feature"))
    elif layout == "columns":
        block = read_block(table.T.rename_axis("sample"), transpose=False)
    elif layout == "long":
        rows = table.stack().rename_axis(["f", "s"]).rename("v")
        block = read_block(rows, transpose=False, long=["s", "f", "v"])
    else:
        content = {
            "rows": [{"id": name} for name in table.index],
            "columns": [{"id": name} for name in table.columns],
            "matrix_type": "dense",
            "data": table.to_numpy().tolist(),
        }
        (tmp_path / "x.biom").write_text(json.dumps(content))
        block = read_annotated(tmp_path / "x.biom")["x"]
        matrix, samples, features = block.table
        block = block._replace(table=pd.DataFrame(matrix.toarray(), samples, features))
    assert_frame_equal(block.table, table.loc[expected].T)
    assert any(name in block.notes[0] for name in table.index.difference(expected))


def test_humann_strata_without_totals_are_features(read_block):
    strata = HUMANN.filter(like="|", axis=0)
    assert_frame_equal(read_block(strata).table, strata.iloc[1:].T)
    assert_frame_equal(read_block(HUMANN, as_data=["*|*", "UN*"]).table, HUMANN.T)


def test_lineage_without_rank_prefixes_raises_only_for_sums(read_block):
    table = build_counts({"Bacteria": [9, 7], "Bacteria|F": [4, 1], "Bacteria|P": [5, 6]})
    with pytest.raises(ValueError, match="--annotations 'Bacteria'"):
        read_block(table)
    assert_frame_equal(read_block(table + 1).table, table.T + 1)


def test_geo_keeps_every_characteristic(read_block):
    lines = [
        "!Sample_title~one~two",
        "!Sample_characteristics_ch1~tissue: liver~tissue: lung",
        "!Sample_characteristics_ch1~drug: x~age: 3",
        "!Sample_characteristics_ch1~drug: y~drug: z",
        "!Sample_characteristics_ch1~title: Dr~title: Ms",
        "!Sample_characteristics_ch2~tissue: pool~tissue: pool",
        "!Sample_characteristics_ch2~frozen~fresh",
        "!Sample_characteristics_ch2~male~female",
        "ID_REF~a~b",
        "g1~1~2",
        "g2~3~5",
    ]
    samples = read_block("\n".join(lines).replace("~", "\t")).samples
    assert samples.astype(object).fillna("").to_dict("list") == {
        "title": ["one", "two"],
        "tissue_ch1": ["liver", "lung"],
        "drug": ["x", "z"],
        "age": ["", 3],
        "drug_2": ["y", ""],
        "title_ch1": ["Dr", "Ms"],
        "tissue_ch2": ["pool", "pool"],
        "characteristics_ch2": ["frozen", "fresh"],
        "characteristics_ch2_2": ["male", "female"],
    }


def test_annotations_with_one_name_are_all_kept(read_block):
    text = "gene,Notes,Notes,a,b\ndose,,,1,2\ndose,,,3,4\ng1,x,y,1,2\ng2,v,w,3,5\n"
    block = read_block(text, annotations=["dose"])
    assert block.features.to_dict("list") == {"Notes": ["x", "v"], "Notes_2": ["y", "w"]}
    assert block.samples.to_dict("list") == {"dose": [1, 2], "dose_2": [3, 4]}


@pytest.mark.parametrize("sizes", ["3\t2", "2\t3"])
def test_gct_shape_must_match_its_header(read_block, sizes):
    text = "#1.2\n{}\nName\tDescription\ta\tb\ng1\tx\t1\t2\ng2\ty\t3\t5\n"
    assert_array_equal(read_block(text.format("2\t2")).table, [[1, 3], [2, 5]])
    with pytest.raises(ValueError, match="GCT header declares"):
        read_block(text.format(sizes))


@pytest.mark.parametrize("first_column", ["Reverse", "LFQ intensity a"])
def test_reordered_maxquant_table_keeps_ids(read_block, make_intensities, first_column):
    samples = make_intensities(list("ab"))
    table = samples.add_prefix("LFQ intensity ").assign(Reverse=["+"] + [""] * 29).reset_index()
    block = read_block(table.set_index(first_column))
    assert_frame_equal(block.table, samples[1:].T, check_names=False)


def test_humann_header_below_a_title_is_no_comment(read_block):
    table = HUMANN.loc[["PWY-2", "PWY-2|taxon", "PWY-3"]].rename_axis("# Pathway")
    block = read_block("Results\n\n" + table.to_csv(sep="\t"))
    assert_frame_equal(block.table, HUMANN.loc[["PWY-2", "PWY-3"]].T)


def test_feature_ids_may_follow_the_samples(read_block):
    block = read_block((HUMANN / 2).assign(Pathway=HUMANN.index).set_index("a"))
    assert_frame_equal(block.table, read_block(HUMANN / 2).table)
    assert list(block.table) == ["PWY-1: glycolysis", "PWY-2", "PWY-3"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("diluted 1:10~undiluted", {"characteristics_ch1": ["diluted 1:10", "undiluted"]}),
        ("ftp://a~ftp://b", {"characteristics_ch1": ["ftp://a", "ftp://b"]}),
        ("time:10:30~time: 11:00", {"time": ["10:30", "11:00"]}),
        ("cd4: low~cd4:high", {"cd4": ["low", "high"]}),
    ],
)
def test_geo_splits_characteristic_only_after_key(read_block, cells, expected):
    text = f"!Sample_characteristics_ch1~{cells}\nID_REF~a~b\ng1~1~2\ng2~3~5"
    assert read_block(text.replace("~", "\t")).samples.to_dict("list") == expected
