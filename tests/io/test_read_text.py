"""Delimited text in any dialect gives the same table, or an error that locates the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from mbgpu.io.read import read_blocks, read_metadata

CSV = "sample,a,b\ns1,1.5,-2\ns2,0.25,4\ns3,5,600\n"
CSV_BODY = CSV.partition("\n")[2]
TSV = CSV.replace(",", "\t")
EXPECTED = pd.DataFrame([[1.5, -2], [0.25, 4], [5, 600.0]], ["s1", "s2", "s3"], ["a", "b"])

DIALECTS = {
    "canonical": CSV,
    "semicolons": CSV.replace(",", ";").replace(".", ","),
    "semicolons and points": CSV.replace(",", ";"),
    "tabs": TSV,
    "tabs and decimal commas": TSV.replace(".", ","),
    "quoted decimal commas": CSV.replace("1.5", '"1,5"').replace("0.25", '"0,25"'),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": TSV.replace("\n", "\r\n").encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "title": "Results, May\n\n" + CSV,
    "padded titles": "Results,,\nYear,2024,\n,,\n" + CSV,
    "biom": "# Constructed from biom file\n" + TSV.replace("sample", "#OTU ID"),
    "comments": "# one, two, three\n" + CSV.replace("s2", "# checked, twice\ns2") + "# end,,\n",
    "sep hint": "sep=;\n" + CSV.replace(",", ";"),
    "write.csv": '"","a","b"\n' + CSV_BODY,
    "write.table": '"a" "b"\n' + CSV_BODY.replace(",", " "),
    "R header under a title": "Results\na,b\n" + CSV_BODY,
    "empty rows": "\n" + CSV.replace("s2", ",,\n\ns2") + ",,\n",
    "empty columns": CSV.replace("\n", ",,\n"),
    "delimiter after the data": "sample,a,b\n" + CSV_BODY.replace("\n", ",\n"),
    "indented": "".join(f",{line}\n" for line in CSV.splitlines()),
    "spaces": CSV.replace(",", " , "),
    "typographic minus": CSV.replace("-", "\u2212"),
    "no final newline": CSV.rstrip(),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="block.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def read_table(write_file):
    return lambda content, **options: read_blocks(write_file(content), **options)["block"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_blocks_gives_same_table_for_each_dialect(read_table, dialect):
    assert_frame_equal(read_table(DIALECTS[dialect]), EXPECTED, check_exact=True)


def test_read_blocks_accepts_gzip_and_upper_case_suffixes(write_file):
    blocks = read_blocks(write_file(gzip.compress(TSV.encode()), "my.block.TSV.GZ"))
    assert_frame_equal(blocks["my.block"], EXPECTED)


@pytest.mark.parametrize("names", [["001", "002", "010"], ["NA", "x", "nan"], ["#1", "#2", "1e3"]])
@pytest.mark.parametrize("heading", ["sample", "SampleID", ""])
def test_sample_names_are_read_as_strings(read_table, heading, names):
    table = read_table(f"{heading},a\n" + "".join(f"{name},{i}\n" for i, name in enumerate(names)))
    assert table["a"].to_dict() == dict(zip(names, [0, 1, 2], strict=True))


def test_read_blocks_keeps_missing_values_and_repeated_features(read_table):
    table = read_table("sample,g,g,h\ns1,NA,2,\ns2,3,NaN, NA\n")
    assert list(table.columns) == ["g", "g", "h"]
    np.testing.assert_array_equal(table, [[np.nan, 2, np.nan], [3, np.nan, np.nan]])


@pytest.mark.parametrize(
    ("text", "index", "columns", "values"),
    [
        ("1,6\n2,7\n", None, None, [[1, 6], [2, 7]]),
        ("1,2,\n,4,5\n6,7,8\n", None, None, [[1, 2, np.nan], [np.nan, 4, 5], [6, 7, 8]]),
        ("1,5;2\n3;4,5\n", None, None, [[1.5, 2], [3, 4.5]]),
        ("a,b\n1.5,2\n3,4\n", None, ["a", "b"], [[1.5, 2], [3, 4]]),
        ("a,b\n1,2\n1,4\n", None, ["a", "b"], [[1, 2], [1, 4]]),
        ("# a,b\n1.5,2\n3,4\n", None, ["a", "b"], [[1.5, 2], [3, 4]]),
        ("# a b\n1.5  2\n# note\n 3 4\n", None, ["a", "b"], [[1.5, 2], [3, 4]]),
        ('id, "a,b"\n"x\ny", 1\n5" z,2\n', ["x\ny", '5" z'], ["a,b"], [[1], [2]]),
        ("a,sample,b\n1.5,x,2\n3,y,4\n", ["x", "y"], ["a", "b"], [[1.5, 2], [3, 4]]),
        (",sample,b\n1,x,2\n2,y,4\n", ["x", "y"], ["b"], [[2], [4]]),
        ("a,b\n1.125,30\n7.000,30\n", None, ["a", "b"], [[1.125, 30], [7, 30]]),
        ("# my data\n1 2 3\n4 5 7\n", None, None, [[1, 2, 3], [4, 5, 7]]),
        ("y\n1\n2\n", None, ["y"], [[1], [2]]),
        ("s1,1,2\ns2,3,4\n", ["s1", "s2"], None, [[1, 2], [3, 4]]),
        ("id,400,402\n7,1,2\n8,3,4\n", ["7", "8"], ["400", "402"], [[1, 2], [3, 4]]),
        (",0,1\n0,1,2\n1,3,4\n", ["0", "1"], ["0", "1"], [[1, 2], [3, 4]]),
        ("plot,a\n01,1\n02,2\n", ["01", "02"], ["a"], [[1], [2]]),
        ("a,b\n1,5,6\n2,7,8\n", ["1", "2"], ["a", "b"], [[5, 6], [7, 8]]),
        ("taxon,a\nk;p;c,1\nk;p;d,2\n", ["k;p;c", "k;p;d"], ["a"], [[1], [2]]),
        ("a\n1\n2\n1.234\n2.345\n", None, ["a"], [[1], [2], [1.234], [2.345]]),
        ("a\n1.000\n2.000\nNA\n1.230\n2.345\n", None, ["a"], [1, 2, np.nan, 1.23, 2.345]),
        ("id;a\nx;1,234\ny;2,345\n", ["x", "y"], ["a"], [[1.234], [2.345]]),
    ],
)
def test_read_blocks_distinguishes_names_from_data(read_table, text, index, columns, values):
    expected = pd.DataFrame(values, index, columns, dtype=float)
    assert_frame_equal(read_table(text), expected, check_index_type=True, check_column_type=True)


def test_sample_names_option_resolves_ambiguous_first_column(read_table):
    text = "plot,a\n1,5\n2,6\n"
    with pytest.raises(ValueError, match=r"line 2, column 'plot'.*--sample-names.*--no-sample-"):
        read_table(text)
    assert read_table(text, sample_names=True).to_dict() == {"a": {"1": 5, "2": 6}}
    assert read_table(text, sample_names=False).to_dict("list") == {"plot": [1, 2], "a": [5, 6]}


def test_headerless_counts_are_data_unless_first_column_is_outlier(read_table, rng):
    counts = pd.DataFrame(rng.permutation(48).reshape(12, 4) + 100)
    assert_frame_equal(read_table(counts.to_csv(header=False, index=False)), counts.astype(float))
    for table in (counts.sort_values(0), counts * [50, 1, 1, 1], counts / [1, 8, 1, 1]):
        with pytest.raises(ValueError, match="may be names or data"):
            read_table(table.to_csv(header=False, index=False, float_format="%g"))


def test_header_option_resolves_ambiguous_first_row(read_table):
    text = "400,450,500\n0.5,0.25,2\n"
    assert list(read_table(text, header=True)) == ["400", "450", "500"]
    assert read_table(text, header=False).shape == (2, 3)


@pytest.mark.parametrize("chunk_length", [1, 7, 30])
def test_quoted_cells_may_span_chunks(write_file, monkeypatch, chunk_length):
    monkeypatch.setattr("mbgpu.io.formats.delimited._CHUNK_LENGTH", chunk_length)
    table = pd.DataFrame({"note": ['a,\n\n"b"', "é;\n,c", "d"]}, ["s1", "s2", "s3"])
    assert_frame_equal(read_metadata(write_file(table.to_csv(index_label="id"))), table)


def test_start_and_end_are_samples_unless_there_is_a_chromosome(read_table):
    table = read_table("gene,Start,Mid,End\ng,1,2,3\nh,4,5,7\n", transpose=True)
    assert list(table.index) == ["Start", "Mid", "End"]


def test_transposed_features_may_repeat_but_samples_may_not(read_table):
    table = read_table("gene,s1,s2\ng,1,2\ng,3,4\n", transpose=True)
    assert_frame_equal(table, pd.DataFrame([[1.0, 3.0], [2.0, 4.0]], ["s1", "s2"], ["g", "g"]))
    with pytest.raises(ValueError, match="repeated: 's1'"):
        read_table("gene,s1,s1\ng,1,2\nh,3,4\n", transpose=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CSV.replace("600", "6OO"), r"line 6 \(row 's3'\), column 'b': '6OO'"),
        (CSV.replace("600", "6_00"), "'6_00' is not a number"),
        (CSV.replace("600", "inf"), r"line 4 \(row 's3'\), column 'b': 'inf' is infinite"),
        (CSV.replace("600", "1e999"), "'1e999' is infinite"),
        (CSV.replace(",4", ""), r"line 3 \(row 's2'\), column 'b': the row ends"),
        (CSV.replace(",4", ",4,7"), r"line 3 \(row 's2'\), column 4: '7' lies outside"),
        (CSV.replace(",b", ""), r"line 2 \(row 's1'\), column 3: '-2' lies outside"),
        (CSV.replace(",a", ","), "line 2, column 2 has a value but no name"),
        (CSV.replace("s2", ""), "line 3, column 'sample': the row has no name"),
        (CSV.replace("s2", "s1"), "repeated: 's1'"),
        (CSV + "Total,6.75,602\n", r"line 5 \(row 'Total'\) seems to summarize"),
        (CSV + "s4,1,1\nGesamt,7.75,603\n", r"'Gesamt'\) seems to summarize"),
        ("sample,diet,a\ns1,milk,1\ns2,milk,2\n", "line 2 .* column 'diet'.*--metadata"),
        ("sample,a,b\nunit,mg,kg\n" + CSV_BODY, "line 2 .* 'mg' is not a number"),
        ("a,sample\n0.5,1\n0.7,2\n", "column 'sample' seems to hold sample names"),
        ("a,b\n1.5,1\n2.x,2\n3.5,3\n", "line 3, column 'a': '2.x' is not a number"),
        ("1,2x,3\n4,5,6\n", "line 1 .* column 2: '2x' is not a number"),
        ("id;a\nx;1,5\ny;2.5\n", "line 3 .* a different decimal separator than line 2"),
        ("id\ta\nx\t1,234\ny\t12\n", "line 2 .* '1,234' is ambiguous"),
        ("id;a\nx;1.234\ny;12\n", "line 2 .* '1.234' is ambiguous"),
        ("id,a\nw,1.128\nx,37\ny,5.720\nz,11\n", "line 2 .* '1.128' is ambiguous"),
        ("y\n1,5\n2,5\n", "line 2 has one cell more than the header"),
        ("nm,400,402\nx,1,2\ny,3,4\n", "line 1, column 1: 'nm' .* header or data"),
        ("0,1,2\n0.5,0.1,0.3\n", "line 1: .* header or data"),
        ("400,450,500\n390,520,13\n", "line 1: .* --header or --no-header"),
        ("101,7,55\n0.5,0.1,0.3\n0.2,0.4,0.6\n", "line 1: .* --header or --no-header"),
        ("plot,a\n1.1,5\n1.2,5\n2.1,7\n", "column 'plot'.* --sample-names"),
        (CSV.replace("s1", '"s1').replace("s3", '"s3'), "line 2: .* quotation marks"),
        ('id,a\n"x\ny",1\nz,o\n', "line 4 .* 'o' is not a number"),
        ("sample,a\n", "no data"),
        ("", "no table"),
        (CSV.replace("s1", "é").encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_read_blocks_error_gives_location(read_table, content, message):
    with pytest.raises(ValueError, match=rf"block\.csv: .*{message}"):
        read_table(content)


@pytest.mark.parametrize("shape", [(3000, 4), (8, 3500)])
@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}, {"encoding": "utf-16"}])
def test_large_tables_are_read_exactly_in_chunks(tmp_path, rng, monkeypatch, shape, dialect):
    frame = pd.DataFrame(rng.normal(size=shape)).rename(index="s, {}".format, columns="g{}".format)
    frame.iloc[-1, [0, -1]] = np.nan
    path = tmp_path / "block.csv"
    frame.to_csv(path, **dialect)
    monkeypatch.setattr("mbgpu.io.formats.delimited._CHUNK_LENGTH", 10_000)
    assert_frame_equal(read_blocks(path)["block"], frame, check_exact=True)
    frame.iloc[-1, 2] = np.inf
    frame.to_csv(path, **dialect)
    with pytest.raises(ValueError, match=rf"line {shape[0] + 1} .* column 'g2'"):
        read_blocks(path)


@pytest.mark.parametrize(
    "text",
    [
        "sample,diet,age,plot\n001,milk,1.5,01\nNA,NA,2,02\n",
        "Study\n\nmouse;diet;age;plot;\n001; milk ;1,5;01;\nNA;;2;02;\n",
        "#SampleID\tdiet\tage\tplot\n#q2:types\ta\tb\tc\n001\tmilk\t1.5\t01\nNA\t\t2\t02\n",
        "diet,age,plot\n001,milk,1.5,01\nNA,NA,2,02\n",
    ],
)
def test_read_metadata_infers_text_and_numeric_columns(write_file, text):
    columns = {"diet": ["milk", np.nan], "age": [1.5, 2], "plot": ["01", "02"]}
    assert_frame_equal(read_metadata(write_file(text)), pd.DataFrame(columns, ["001", "NA"]))


def test_read_metadata_accepts_single_column_with_r_header(write_file):
    table = read_metadata(write_file("group\nAnn,1.1\nBob,1.10\nCy,2\n"))
    assert table["group"].to_dict() == {"Ann": "1.1", "Bob": "1.10", "Cy": "2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,diet\ns1,a\ns1,b\n", "repeated: 's1'"),
        ('sample,diet\ns1,"a\ns2,b\n', "line 2: .* quotation marks"),
        ("sample,diet\ns1,a,b,c\ns2,a,b,c\ns3,a,b,c\n", "line 2 .* outside"),
    ],
)
def test_read_metadata_error_gives_location(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_metadata(write_file(text))


def test_reference_data_match_pandas(data):
    for path in data.glob("*/*.csv"):
        header = None if path.parent.name == "gsvd_reference" else 0
        expected = pd.read_csv(path, header=header, engine="pyarrow")  # Rounds correctly.
        if "sample" in expected:
            expected.index = expected.pop("sample").astype(str).to_numpy()
        if path.stem == "samples":
            assert_frame_equal(read_metadata(path), expected.where(expected.notna(), np.nan))
        else:
            assert_frame_equal(
                read_blocks(path)[path.stem], expected.astype(float), check_exact=True
            )


def test_late_empty_rows_are_skipped_but_na_rows_are_kept(tmp_path):
    path = tmp_path / "x.csv"
    rows = [f"{number}.5,2,3" for number in range(500)]
    path.write_text("\n".join(["a,b,c", *rows[:400], ",,", *rows[400:], ",,", ",,"]))
    assert read_blocks(path)["x"]["a"].tolist() == [number + 0.5 for number in range(500)]
    path.write_text("\n".join(["a,b,c", *rows, ",NA,NA", ",,"]))
    assert read_blocks(path)["x"].shape == (501, 3)


@pytest.mark.parametrize("delimiter", "\t;,")
@pytest.mark.parametrize("separators", [",.", ".,", " ,", "\u202f,", "'."])
@pytest.mark.parametrize("column_count", [1, 3])
def test_thousands_separators_are_removed_if_decimals_are_present(
    read_table, delimiter, separators, column_count
):
    values = [[1626.28, 2000, 12.5], [1234567.5, -3100.125, 7], [4000, 8200.5, 1.125]]
    expected = pd.DataFrame(values, ["s1", "s2", "s3"], list("abc")).iloc[:, :column_count]
    translation = str.maketrans(",.", separators)
    cells = expected.map(lambda value: f"{value:,.12g}".translate(translation))
    assert_frame_equal(read_table(cells.to_csv(sep=delimiter)), expected, check_exact=True)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,626,000", "2,500,100"], "'1,626,000' seems to have thousands separators"),
        (["1.626.000", "2.500"], "'1.626.000' seems to have thousands separators"),
        (["1,626.28", "1,5"], "a different decimal separator"),
        (["1,626.28", "1.626,28"], "a different decimal separator"),
        (["1,626.28", "1,62.28"], "'1,62.28' is not a number"),
    ],
)
@pytest.mark.parametrize("delimiter", "\t;")
def test_ambiguous_thousands_separators_raise(read_table, delimiter, cells, message):
    with pytest.raises(ValueError, match=f"column 'a': .*{message}|{message}.*column 'a'"):
        read_table(pd.DataFrame({"a": cells}, ["s1", "s2"]).to_csv(sep=delimiter))


def test_thousands_separator_in_later_chunk_does_not_misread_earlier_rows(read_table, monkeypatch):
    monkeypatch.setattr("mbgpu.io.formats.delimited._CHUNK_LENGTH", 8)
    assert read_table("id\ta\nx\t1,626.5\ny\t1,234\n")["a"].tolist() == [1626.5, 1234]
    with pytest.raises(ValueError, match="thousands separators"):
        read_table("id\ta\ny\t1,234\nx\t1,626.5\n")


def test_rows_of_long_cells_are_not_merged(rng, tmp_path):
    """Arrow scans a word at a time for row boundaries if the cells are long."""
    sample_names = [f"sample{index}" for index in range(300)]
    feature_names = [f"feature{index}" for index in range(300)]
    expected = pd.DataFrame(rng.normal(size=(300, 300)), sample_names, feature_names)
    expected.to_csv(tmp_path / "block.csv")
    actual = read_blocks(tmp_path / "block.csv")["block"]
    assert actual.index.tolist() == sample_names
    np.testing.assert_array_equal(actual, expected)
