"""The output of common tools gives the samples' data, without annotations or summaries."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from mbgpu import DataWarning
from mbgpu.io.read import Choices, read_annotated, read_blocks, read_metadata

EXPECTED = pd.DataFrame([[1.0, 0, 5], [2, 4, 6]], ["S1", "S2"], ["f1", "f2", "f3"], float)


def format_table(header, row, preamble="", footer=""):
    """Return a table with tabs for `~`. The template `row` takes a feature's name and values."""
    rows = (row.format(name, *map(int, EXPECTED[name])) + "\n" for name in EXPECTED)
    return (preamble + header + "\n" + "".join(rows) + footer).replace("~", "\t")


# By tool, the file content and the name of one feature or sample annotation.
TOOL_OUTPUTS = {
    "cBioPortal": (
        format_table("Hugo_Symbol~Entrez_Gene_Id~S1~S2", "{}~7157~{}~{}"),
        "Entrez_Gene_Id",
    ),
    "featureCounts": (
        format_table(
            "Geneid~Chr~Start~End~Strand~Length~S1~S2",
            "{}~1;1;1;1~10;20;30;40~15;25;35;45~+;+;+;+~24~{}~{}",
            '# Program:featureCounts v2; Command:"featureCounts" "-a" "x.gtf"\n',
        ),
        "Length",
    ),
    "HTSeq": (
        format_table("gene~S1~S2", "{}~{}~{}", footer="__no_feature~9~9\n__ambiguous~1~1\n"),
        None,
    ),
    "STAR": (format_table("gene~S1~S2\nN_unmapped~9~9\nN_noFeature~1~1", "{}~{}~{}"), None),
    "Salmon": (format_table("gene_id~gene_name~S1~S2", "{}~TP53~{}~{}"), "gene_name"),
    "tximport": (
        format_table(
            "counts.S1,counts.S2,length.S1,length.S2,countsFromAbundance", "{},{},{},9,9,no"
        ),
        "length.S1",
    ),
    "GCT 1.2": (
        format_table("Name~Description~S1~S2", "{}~na x~{}~{}", "#1.2\n3~2\n"),
        "Description",
    ),
    "GCT 1.3": (format_table("id~q~S1~S2\ndose~na~hi~lo", "{}~7~{}~{}", "#1.3\n3~2~1~1\n"), "dose"),
    "GEO": (
        format_table(
            '"ID_REF"~"S1"~"S2"',
            '"{}"~{}~{}',
            '!Series_title~"a, b"\n\n!Sample_characteristics_ch1~"tissue: a"~"tissue: b"\n'
            "!series_matrix_table_begin\n",
            "!series_matrix_table_end\n",
        ),
        "tissue",
    ),
    "QIIME": (
        format_table(
            "#OTU ID~S1~S2~taxonomy", "{}~{}~{}~k__A; p__B", "# Constructed from biom file\n"
        ),
        "taxonomy",
    ),
    "ranks": (format_table("#OTU ID~S1~S2~Phylum~Class~Order~Genus", "{}~{}~{}~a~b~c~d"), "Genus"),
    "Bracken": (
        format_table(
            "name~taxonomy_id~taxonomy_lvl~S1_num~S1_frac~S2_num~S2_frac", "{}~5~S~{}~.1~{}~.2"
        ),
        "taxonomy_id",
    ),
    "MetaboAnalyst": (format_table("Sample,S1,S2\nLabel,0,1", "{},{},{}"), "Label"),
    "MZmine": (
        format_table(
            "row ID,row m/z,row retention time,S1 Peak area,S2 Peak area,", "{},99.5,3,{},{},"
        ),
        "row m/z",
    ),
    "XCMS": (
        format_table('"","mzmed","rtmed","npeaks","S1","S2"', '"{}",99.5,3,2,{},{}'),
        "npeaks",
    ),
    "MaxQuant": (
        format_table(
            "Protein IDs~Majority protein IDs~Intensity S1~LFQ intensity S1~LFQ intensity S2"
            "~Reverse~id",
            "{}~P1;P2~99~{}~{}~~7",
            footer="REV__P~P~1~1~1~+~8\n",
        ),
        "Majority protein IDs",
    ),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(text):
        (path := tmp_path / "x.txt").write_text(text)
        return path

    return write_file


@pytest.mark.parametrize("tool", TOOL_OUTPUTS)
def test_tool_output_gives_expected_table_and_annotation(write_file, tool):
    text, annotation = TOOL_OUTPUTS[tool]
    block = read_annotated(write_file(text), Choices(transpose=True))["x"]
    assert_frame_equal(block.table, EXPECTED)
    is_sample_annotation = annotation in ("dose", "tissue", "Label")
    if annotation:
        annotations = (block.samples if is_sample_annotation else block.features)[annotation]
        assert list(annotations.index) == list(EXPECTED.index if is_sample_annotation else EXPECTED)
    assert block.notes or tool.startswith("GCT")


@pytest.mark.parametrize(
    "text",
    [
        "label\tGroup\tnumOtus\tf1\tf2\tf3\t\n0.03\tS1\t3\t1\t0\t5\t\n0.03\tS2\t3\t2\t4\t6\t\n",
        "Sample,Label,f1,f2,f3\nS1,0,1,0,5\nS2,1,2,4,6\n",
    ],
)
def test_mothur_and_metaboanalyst_have_samples_in_rows(write_file, text):
    assert_frame_equal(read_annotated(write_file(text))["x"].table, EXPECTED)


def test_spectra_are_named_by_their_wavelengths(write_file):
    table = read_blocks(write_file("Wavelength (nm),a,b\n400.5,1,2\n402,3,4\n"), transpose=True)[
        "x"
    ]
    assert table.to_dict("list") == {"400.5": [1, 2], "402": [3, 4]}


def test_metaphlan_inner_clades_are_dropped(write_file):
    text = "#mpa\nclade_name\ta\tb\nk__B\t9\t9\nk__B|p__F\t4\t1\nk__B|p__P\t5\t8\nUNKNOWN\t1\t1\n"
    with pytest.warns(DataWarning, match="totals of others: 'k__B'"):
        assert read_blocks(write_file(text), transpose=True)["x"].sum(axis=1).tolist() == [10, 10]


@pytest.mark.parametrize(
    "text",
    [
        "Name\tLength\tEffectiveLength\tTPM\tNumReads\nt1\t9\t8\t1.5\t3\n",
        "N_unmapped\t9\t9\t9\nA1BG\t1\t0\t1\nTP53\t2\t1\t1\n",
        "#x\n#clade_name\tNCBI_tax_id\trelative_abundance\tadditional_species\nk__B\t2\t100\t\n",
    ],
)
def test_single_sample_table_raises(write_file, text):
    with pytest.raises(ValueError, match="table of one sample"):
        read_blocks(write_file(text), transpose=True)


def generate_expression(rng, scale, n_samples=8, n_features=150):
    means = rng.lognormal(4, 1.5, (n_features, 1)) * rng.lognormal(0, 0.7, n_samples)
    counts = rng.poisson(means * rng.gamma(4, 0.25, means.shape))
    values = {
        "counts": counts,
        "logs": np.log2(counts + 1),
        "scores": rng.normal(size=means.shape),
        "rare": rng.poisson(means / 200),
    }[scale]
    return pd.DataFrame(values).add_prefix("S").rename(index="g{}".format)


@pytest.mark.parametrize("scale", ["counts", "logs", "scores", "rare"])
@pytest.mark.parametrize("column", ["locus", "share", "my_id"])
def test_unknown_numeric_annotation_error_suggests_options(rng, write_file, scale, column):
    table = generate_expression(rng, scale)
    numbers = rng.uniform(0.3, 0.6, 150) if column == "share" else rng.permutation(50_000)[:150]
    path = write_file(table.assign(**{column: numbers})[[column, *table]].to_csv())
    with pytest.raises(ValueError, match=f"--annotations '{column}'.*--as-data '{column}'"):
        read_blocks(path, transpose=True)
    assert list(read_blocks(path, transpose=True, annotations=column)["x"].index) == list(table)
    assert len(read_blocks(path, transpose=True, as_data=column)["x"]) == 9


@pytest.mark.parametrize("scale", ["counts", "logs", "scores", "rare"])
@pytest.mark.parametrize("n_features", [6, 20, 150])
def test_samples_of_any_name_and_depth_are_not_outliers(rng, write_file, scale, n_features):
    for names in (list("abcdefgh"), ["Ann", *map("S{}".format, range(7))]) * 3:
        path = write_file(
            generate_expression(rng, scale, 8, n_features).set_axis(names, axis=1).to_csv()
        )
        assert list(read_blocks(path, transpose=True)["x"].index) == names


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("summary_in_columns", [False, True])
@pytest.mark.parametrize("names", [["Total"], ["Mean", "SD"], ["Median"], ["Max"], ["All sum"]])
def test_summary_error_suggests_options(rng, write_file, names, summary_in_columns, transpose):
    table = generate_expression(rng, "logs", 5, 6)
    functions = [
        {"Total": "sum", "All sum": "sum", "SD": "std"}.get(name, name.lower()) for name in names
    ]
    with_summaries = pd.concat([table, table.agg(functions).set_axis(names).round(2)])
    path = write_file((with_summaries.T if summary_in_columns else with_summaries).to_csv())
    with pytest.raises(ValueError, match=f"summarize.*--annotations '{','.join(names)}'"):
        read_blocks(path, transpose=transpose)
    actual = read_blocks(path, transpose=transpose, annotations=names)["x"]
    assert_frame_equal(actual if summary_in_columns == transpose else actual.T, table)
    assert read_blocks(path, transpose=transpose, as_data=names)["x"].size == with_summaries.size


def test_features_with_summary_or_annotation_names_are_data(write_file):
    text = "sample,Length,mean,a,MAX,SD\ns1,9,70,1,2,3\ns2,8,60,4,1,2\n"
    assert read_blocks(write_file(text))["x"].shape == (2, 5)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_annotations_and_columns_options_apply_to_each_table_format(tmp_path, suffix):
    table = EXPECTED.add_prefix("v ").assign(diet=["a", "b"], age=[3, 4]).reset_index(names="plot")
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
    getattr(table, f"to_{suffix}".replace("xlsx", "excel"))(
        path := tmp_path / f"x.{suffix}", index=False
    )
    with pytest.raises(ValueError, match=r"'diet'.*--annotations"):
        read_blocks(path)
    block = read_annotated(path, Choices(annotations=["diet", "a*"]))["x"]
    assert_frame_equal(block.table, EXPECTED.add_prefix("v "))
    assert block.samples.to_dict("list") == {"diet": ["a", "b"], "age": [3, 4]}
    assert_frame_equal(read_blocks(path, columns="v *")["x"], EXPECTED)
    assert list(read_blocks(path, columns="v*1", sample_names=False)["x"]) == ["v f1"]
    with pytest.raises(ValueError, match="no row or column 'agee'"):
        read_blocks(path, annotations=["diet", "agee"])


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("batch,sample,diet\n1,s1,a\n1,s2,b\n", None),
        (",sample,diet\n1,s1,a\n2,s2,b\n", None),
        ("tube,run,diet\nt1,s1,a\nt2,s2,b\n", ["s2", "s1"]),
        ("run,sample,diet\ns1,t1,a\ns2,t2,b\n", ["s2", "s1"]),
        ("#Who\tD\n#Who\tD\n#STRING\tSTRING\n#1\t1\nPATIENT_ID\tdiet\ns1\ta\ns2\tb\n", None),
    ],
)
def test_read_metadata_finds_sample_column(write_file, text, samples):
    assert read_metadata(write_file(text), samples)["diet"].to_dict() == {"s1": "a", "s2": "b"}


def write_csr(group, values):
    matrix = scipy.sparse.csr_matrix(values)
    for key in ("data", "indices", "indptr"):
        group[key] = getattr(matrix, key)


@pytest.mark.parametrize("encoding", ["sparse", "dense", "hdf5", "qza"])
def test_biom_encodings_give_same_table_and_taxonomy(tmp_path, encoding):
    path = tmp_path / "x.biom"
    values = EXPECTED.T.to_numpy()
    if encoding in ("sparse", "dense"):
        entries = [[*map(int, index), values[tuple(index)]] for index in np.argwhere(values)]
        table = {
            "rows": [{"id": name, "metadata": {"taxonomy": ["k", name]}} for name in EXPECTED],
            "columns": [{"id": name, "metadata": None} for name in EXPECTED.index],
            "matrix_type": encoding,
            "data": entries if encoding == "sparse" else values.tolist(),
        }
        path.write_text(json.dumps(table))
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["sample/ids"] = list(EXPECTED.index)
            file["observation/ids"] = list(EXPECTED)
            file["observation/metadata/taxonomy"] = [["k", name, ""] for name in EXPECTED]
            file.create_group("sample/metadata")
            write_csr(file.create_group("observation/matrix"), values)
    if encoding == "qza":
        with zipfile.ZipFile(path := tmp_path / "x.qza", "w") as archive:
            archive.write(tmp_path / "x.biom", "uuid/data/feature-table.biom")
    block = read_annotated(path)["x"]
    matrix, samples, features = block.table
    assert_frame_equal(pd.DataFrame(matrix.toarray(), samples, features), EXPECTED)
    assert block.features["taxonomy"]["f2"] == "k; f2"


@pytest.mark.parametrize("name", ["run", "run.h5"])
def test_each_10x_feature_type_is_a_block(tmp_path, name):
    types = ["Gene Expression", "Antibody Capture", "Gene Expression"]
    features = pd.DataFrame({"id": list("xyz"), "name": EXPECTED.columns, "feature_type": types})
    if name == "run":
        (tmp_path / name).mkdir()
        scipy.io.mmwrite(tmp_path / "run/matrix.mtx", scipy.sparse.coo_array(EXPECTED.T))
        features.to_csv(tmp_path / "run/features.tsv", sep="\t", header=False, index=False)
        (tmp_path / "run/barcodes.tsv").write_text("S1\nS2\n")
    else:
        with pytest.importorskip("h5py").File(tmp_path / name, "w") as file:
            write_csr(file.create_group("matrix"), EXPECTED)
            file["matrix/barcodes"] = EXPECTED.index.to_numpy().astype("S")
            for key, cells in features.items():
                file[f"matrix/features/{key}"] = cells.to_numpy().astype("S")
    blocks = read_annotated(tmp_path / name)
    assert list(blocks) == ["run-Gene Expression", "run-Antibody Capture"]
    for block, names in zip(blocks.values(), (["f1", "f3"], ["f2"]), strict=True):
        assert list(block.table.var_names) == names
        assert_array_equal(block.table.X.toarray(), EXPECTED[names])
    assert block.features["id"].tolist() == ["y"]
