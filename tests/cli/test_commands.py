import json
import os
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.cli import main
from mbgpu.simulate import linked_blocks, linked_compositions, similar_matrices
from tests.cli.helpers import read_table, run_command

pytestmark = pytest.mark.filterwarnings("default::mbgpu.DataWarning")
SAMPLES = [f"{number:03}" for number in range(40)]


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def skip_figure_rendering(request, monkeypatch):
    """Rendering dominates a command's run time, and test_report.py covers it."""
    if "with_figures" not in request.fixturenames:
        monkeypatch.setattr("mbgpu.cli.report.render_svg", lambda *_: b"")


@pytest.fixture
def with_figures():
    """Enable figure rendering for the requesting test."""


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = linked_blocks(40, [30, 20], [[1, 1, 0], [1, 0, 1]], noise=0.1)
    tables = {
        name: pd.DataFrame(x, SAMPLES).add_prefix(name)
        for name, x in zip("ab", arrays, strict=True)
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv")
    return tables


@pytest.mark.parametrize(
    ("command", "estimator"),
    [
        ("gsvd", "GSVD"),
        ("sca", "SCA"),
        ("disco", "DiscoSCA"),
        ("sca-ind", "SCAInd"),
        ("hogsvd", "HOGSVD"),
        ("common-factors", "CommonFactors"),
    ],
)
def test_decomposition_command_matches_estimator(blocks, command, estimator):
    output = run_command(f"{command} a.csv b.csv --out r")
    assert "Backend numpy, device cpu" in output
    assert "Chose 3 component" in output
    model = getattr(mbgpu, estimator)(3).fit(blocks)
    assert list(read_table("r/shared.csv").index) == SAMPLES
    assert_allclose(read_table("r/shared.csv"), model.shared_, atol=1e-6)
    assert_allclose(read_table("r/specific-b.csv"), model.specific_["b"], atol=1e-6)
    assert_allclose(read_table("r/explained.csv").loc[["a", "b"]], model.explained_, atol=1e-6)
    blocks["a"].iloc[::-1].T.to_csv("new.tsv", sep="\t")
    run_command("apply r/model.npz b.csv new.tsv --transpose new.tsv --out n")
    assert_allclose(read_table("n/scores.csv"), model.shared_, atol=1e-6)


@pytest.mark.parametrize("command", sorted(set(main.commands) - {"info", "bench"}))
def test_help_contains_example(command):
    assert f"Example: mbgpu {command}" in run_command(f"{command} --help")


def test_disco_accepts_shared_columns_and_pattern(blocks):
    run_command(
        "disco a.csv b.csv --transpose a --transpose b --shared columns --pattern 110,101 --out r"
    )
    assert read_table("r/summary.csv")["kind"].tolist() == [
        "common",
        "distinctive for a",
        "distinctive for b",
    ]
    run_command("apply r b.csv --transpose b.csv --out n")
    assert_allclose(read_table("n/scores-b.csv"), read_table("r/specific-b.csv"), atol=1e-9)


def test_keep_applies_globally_or_per_block(blocks):
    run_command("sca a.csv b.csv --components 2 --keep 3 --keep b.csv:4,2 --bootstrap 3 --out r")
    counts = [
        np.count_nonzero(read_table(f"r/specific-{name}.csv"), axis=0).tolist() for name in "ab"
    ]
    assert counts == [[3, 3], [4, 2]]
    assert read_table("r/intervals-b.csv")["C1 frequency"].sum() == pytest.approx(4)
    run_command("apply r a.csv b.csv --out n")
    assert_allclose(read_table("n/scores.csv"), read_table("r/shared.csv"), atol=1e-9)
    assert "--keep requires positive integers" in run_command(
        "disco a.csv b.csv --keep a:0 --out e", 2
    )
    assert "which block" in run_command("disco a.csv b.csv --keep 3 --keep 4 --out e", 2)


def test_pls_with_groups_matches_estimator(blocks):
    x, y = (
        pd.DataFrame(values, SAMPLES).add_prefix("p")
        for values in linked_compositions(40, [9, 6], 2)
    )
    groups = pd.Series(np.arange(40) // 4, SAMPLES, name="Plot")
    for name, table in (("x", x), ("y", y), ("meta", groups[::-1])):
        table.to_csv(f"{name}.csv")
    run_command(
        "pls x.csv y.csv --metadata meta.csv --groups plot --folds 5 --bootstrap 20 --out r"
    )
    model = mbgpu.CompositionalPLS("auto", cv=5).fit(x, y, groups)
    assert_allclose(read_table("r/summary.csv"), model.summary())
    assert_allclose(
        read_table("r/intervals-y.csv"), model.bootstrap(x, y, 20, groups=groups).y_weights
    )
    run_command("apply r/model.npz x.csv --out n")
    assert_allclose(read_table("n/predictions.csv"), model.predict(x))


def test_disco_component_types_and_stability_match_estimator(blocks):
    output = run_command(
        "disco a.csv b.csv --components 3 --min-correlation 0.8 --bootstrap 5 --out r"
    )
    assert all(text in output for text in ("common", "p-value", "resamples"))
    model = mbgpu.DiscoSCA(3, min_correlation=0.8).fit(blocks)
    assert_allclose(read_table("r/summary.csv")["p-value"], model.summary()["p-value"])
    stability, loadings = model.bootstrap(blocks, 5)
    assert_allclose(read_table("r/stability.csv"), stability)
    assert_allclose(
        read_table("r/intervals-b.csv")["C1 lower"], loadings["b"]["C1", "lower"], atol=1e-9
    )


def test_torch_backend_matches_numpy(blocks):
    pytest.importorskip("torch")
    run_command("sca a.csv b.csv --components 2 --backend torch --out r")
    assert_allclose(read_table("r/shared.csv"), mbgpu.SCA(2).fit(blocks).shared_, atol=1e-9)


def test_jadoc_reads_stacked_array_or_labelled_files(blocks):
    matrices = similar_matrices(2, 5, 0.9)
    names = list("vwxyz")
    np.save("stack.npy", matrices)
    pd.DataFrame(matrices[0], names, names).to_csv("one.csv")
    pd.DataFrame(matrices[1], names, names).iloc[::-1, [1, 0, 2, 3, 4]].to_csv("two.csv")
    run_command("jadoc stack.npy --out r")
    run_command("jadoc one.csv two.csv --out n")
    for directory in "rn":
        assert_allclose(
            read_table(f"{directory}/basis.csv"), mbgpu.jadoc(matrices).basis, atol=1e-8
        )


def test_names_are_escaped_in_html_and_csv(blocks):
    script_name = "<script>alert(1)</script>"
    blocks["a"].rename(
        columns={"a0": "=1+1", "a1": "$\\x$", "a2": "a;=1+1"}, index={"000": script_name}
    ).to_csv("<b>a.csv")
    run_command("disco <b>a.csv b.csv --components 3 --out r")
    page = Path("r/report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert read_table("r/specific-_b_a.csv").index[0] == "'=1+1"
    assert '\n"a;=1+1",' in Path("r/specific-_b_a.csv").read_text()


def test_results_are_overwritten_only_with_force(blocks):
    run_command("sca a.csv b.csv --components 2 --out .")
    before = snapshot_files()
    assert "--force" in run_command("sca a.csv --components 1 --out .", exit_code=1)
    assert "is an input" in run_command(
        "sca shared.csv --components 1 --out . --force", exit_code=1
    )
    assert snapshot_files() == before
    run_command("sca a.csv --components 1 --out . --force")
    assert set(before) - set(snapshot_files()) == {Path("specific-b.csv")}
    assert read_table("shared.csv").shape == (40, 1)


@pytest.mark.parametrize("output_directory", ["r", "new/deep"])
@pytest.mark.parametrize("stage", ["reporting", "moving"])
def test_interrupted_run_leaves_output_directory_unchanged(
    blocks, monkeypatch, output_directory, stage
):
    run_command("sca a.csv b.csv --components 2 --out r")
    before = snapshot_files()
    replace = os.replace
    calls = []

    def raise_interrupt(*arguments, **options):
        calls.append(None)
        if stage == "reporting" or len(calls) == 5:
            raise KeyboardInterrupt
        replace(*arguments)

    is_moving = stage == "moving" and output_directory == "r"
    stage = "moving" if is_moving else "reporting"
    monkeypatch.setattr(
        "os.replace" if is_moving else "mbgpu.cli.run.write_report", raise_interrupt
    )
    run_command(f"sca a.csv b.csv --components 1 --out {output_directory} --force", exit_code=1)
    assert snapshot_files() == before


@pytest.mark.parametrize("manifest", [{"files": ["notes.txt", "run.json"]}, ["notes.txt"], None])
def test_force_keeps_files_that_mbgpu_did_not_write(blocks, manifest):
    Path("r").mkdir()
    Path("r/notes.txt").write_text("mine")
    Path("r/run.json" if manifest else "r/specific-a.csv").write_text(json.dumps(manifest))
    before = snapshot_files()
    assert "did not write" in run_command("sca a.csv --components 1 --out r --force", exit_code=1)
    assert snapshot_files() == before


@pytest.mark.parametrize("name", ["summary.csv", "run.json"])
def test_force_keeps_edited_result(blocks, name):
    run_command("sca a.csv b.csv --components 1 --out r")
    path = Path("r") / name
    path.write_text(path.read_text().replace("a", "A", 1))
    before = snapshot_files()
    assert f"{name} exists" in run_command("sca a.csv --components 1 --out r --force", exit_code=1)
    assert snapshot_files() == before


def remove_manifest_fields(*keys):
    manifest = json.loads(Path("r/run.json").read_text())
    Path("r/run.json").write_text(json.dumps({k: manifest[k] for k in manifest if k not in keys}))


def test_force_keeps_results_whose_manifest_has_no_digests(blocks):
    run_command("sca a.csv b.csv --components 1 --out r")
    remove_manifest_fields("sha256", "checksum")
    Path("r/specific-b.csv").write_text("edited")
    before = snapshot_files()
    assert "has no SHA-256 digests" in run_command(
        "sca a.csv --components 1 --out r --force", exit_code=1
    )
    assert snapshot_files() == before


def test_force_replaces_results_whose_manifest_has_digests_but_no_checksum(blocks):
    run_command("sca a.csv b.csv --components 1 --out r")
    remove_manifest_fields("checksum")
    run_command("sca a.csv --components 1 --out r --force")
    assert not Path("r/specific-b.csv").exists()


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and links")
def test_force_keeps_modes_and_symbolic_links(blocks):
    run_command("sca a.csv b.csv --components 2 --out r")
    for path in Path("r").iterdir():
        path.chmod(0o600)
    Path("r").chmod(0o750)
    Path("link").symlink_to("r")
    run_command("sca a.csv b.csv --components 1 --out link --force")
    assert read_table("r/shared.csv").shape == (40, 1)
    assert {path.stat().st_mode & 0o777 for path in Path("r").iterdir()} == {0o600}
    assert Path("r").stat().st_mode & 0o777 == 0o750
    assert Path("link").is_symlink()
    Path("r/model.npz").rename("archived.npz")
    Path("r/model.npz").symlink_to("../archived.npz")
    assert "model.npz exists" in run_command(
        "sca a.csv --components 1 --out r --force", exit_code=1
    )
    assert Path("r/model.npz").is_symlink()


def test_second_command_into_same_output_directory_is_refused(blocks, monkeypatch):
    outputs = []

    def run_second_command(*_, **__):
        outputs.append(run_command("gsvd a.csv b.csv --out r --force", exit_code=1))

    monkeypatch.setattr("mbgpu.cli.run.write_report", run_second_command)
    run_command("sca a.csv b.csv --components 2 --out r")
    assert "Another mbgpu run is writing to" in outputs[0]
    assert type(mbgpu.load("r/model.npz")) is mbgpu.SCA
    assert not list(Path("r").glob(".*"))


@pytest.mark.parametrize(
    "command",
    [
        "disco a.csv b.csv --components 2",
        "pls a.csv b.csv --components 2 --compositional none",
        "block-plsda a.csv b.csv --labels y.csv --keep 3 --repeats 1",
        "block-pls a.csv b.csv --response y.csv --keep 3 --repeats 1",
    ],
)
def test_model_file_names_samples_only_with_model_samples(blocks, command):
    blocks["b"][1:].to_csv("b.csv")  # A note then names sample 000.
    pd.Series([0, 1] * 20, SAMPLES, name="y").to_csv("y.csv")
    run_command(f"{command} --out default")
    run_command(f"{command} --model-samples --out samples")
    for directory, expected in [("default", False), ("samples", True)]:
        with np.load(f"{directory}/model.npz") as archive:
            description = archive["description"].tobytes().decode()
            assert ('"017"' in description, "'000'" in description) == (expected, expected)
            assert any({39, 40} & set(archive[key].shape) for key in archive) == expected


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "wait_seconds"),
    [(signal.SIGINT, 1, 0), (signal.SIGTERM, 143, 60), (signal.SIGHUP, 129, 0)],
)
def test_swallowed_interrupt_is_raised_again(
    blocks, monkeypatch, signal_number, exit_code, wait_seconds
):
    if signal.getsignal(signal_number) is signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored")

    def swallow_interrupt(*arguments, **options):
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            signal.raise_signal(signal_number)
        for _ in range(wait_seconds * 100):
            time.sleep(0.01)
        finished.append(None)

    before = snapshot_files()
    finished = []
    monkeypatch.setattr("mbgpu.cli.run.write_report", swallow_interrupt)
    run_command("sca a.csv --components 1 --out r", exit_code)
    assert snapshot_files() == before
    assert not (wait_seconds and finished)


def test_invalid_number_gives_single_error_message(blocks):
    Path("c.csv").write_text("id,u,v\nk,1,2\nl,3,4o\nm,5,6\n")
    output = run_command("sca c.csv --components 1 --out r", exit_code=1)
    (message,) = output.splitlines()[1:]
    assert all(text in message for text in ("c.csv", "4o", "'v'", "'l'"))
    assert not Path("r").exists()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_scheduler_and_backed_files_match_in_memory_fit(blocks):
    anndata, distributed = map(pytest.importorskip, ["anndata", "distributed"])

    anndata.AnnData(blocks["a"]).write_h5ad("a.h5ad")
    np.save("b.npy", blocks["b"].T)
    command = "sca a.h5ad b.npy --transpose b.npy --backed --memory 2 --components 2"
    run_command(f"{command} --out r")
    with distributed.LocalCluster(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as cluster:
        run_command(f"{command} --scheduler {cluster.scheduler_address} --out n")
    for directory in "rn":
        assert_allclose(
            read_table(f"{directory}/shared.csv"), mbgpu.SCA(2).fit(blocks).shared_, atol=1e-9
        )


def test_commands_reproduce_reference_studies(data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    run_command(
        f"disco stategra_gbm/mrna.csv stategra_gbm/mirna.csv "
        f"--components 6 --scale --out {tmp_path}/d"
    )
    assert_allclose(
        read_table(tmp_path / "d" / "explained.csv")["C1"], [0.5474045, 0.6189477], atol=2e-5
    )
    assert "Dropped 25 samples" in run_command(
        f"pls gemas/texture.csv gemas/elements.csv --out {tmp_path}/p"
    )
    assert "Dropped 25 samples" in (tmp_path / "p" / "report.html").read_text()


def test_annotations_are_excluded_from_data_and_copied_to_results(blocks):
    for name, table in blocks.items():
        transposed = table.T.rename_axis("Hugo_Symbol")
        transposed.insert(0, "Entrez_Gene_Id", np.arange(len(transposed)) * 997)
        transposed.assign(**({"pathway": "=p"} if name == "a" else {})).to_csv(f"{name}.csv")
    assert "--transpose it" in run_command("sca b.csv --components 1 --out n")
    command = "sca a.csv b.csv --transpose a --transpose b --components 2 --out r"
    assert "No file has a row or column 'q'" in run_command(
        f"{command} --annotations pathway,q", exit_code=1
    )
    assert "'Entrez_Gene_Id' as annotations" in run_command(f"{command} --annotations a.csv:path*")
    assert_allclose(read_table("r/shared.csv"), mbgpu.SCA(2).fit(blocks).shared_, atol=1e-9)
    annotated = read_table("r/annotated-specific-a.csv")
    assert annotated.loc["a2", ["Entrez_Gene_Id", "pathway"]].tolist() == [2 * 997, "'=p"]
    assert_allclose(annotated[["C1", "C2"]], read_table("r/specific-a.csv"))
    assert "as annotations" in Path("r/report.html").read_text()


def test_unnamed_rows_are_paired_by_position_or_rejected(blocks):
    blocks["a"].to_csv("a.csv", index=False)
    assert "paired by position" in run_command("sca a.csv b.csv --components 2 --out r")
    assert_allclose(read_table("r/shared.csv"), mbgpu.SCA(2).fit(blocks).shared_, atol=1e-9)
    pd.Series(np.arange(40), np.arange(1, 41), name="dose").to_csv("meta.csv")
    assert "no names" in run_command("sca a.csv --metadata meta.csv --out n", exit_code=1)
    blocks["a"].assign(row=np.arange(40)).to_csv("a.csv", index=False)
    blocks["b"].set_axis(range(1, 41)).to_csv("b.csv")
    run_command("sca a.csv b.csv --annotations row --components 2 --out s")
    assert read_table("s/annotated-shared.csv")["row"].tolist() == list(range(40))
    blocks["b"][1:].set_axis(range(1, 40)).to_csv("b.csv")
    assert "no names" in run_command("sca a.csv b.csv --components 2 --out n", exit_code=1)


def test_apply_matches_numeric_feature_names_in_header(blocks):
    spectra = blocks["a"].set_axis(np.arange(400.0, 430), axis=1)
    model = mbgpu.SCA(2).fit({"nir": spectra, "b": blocks["b"]})
    mbgpu.save(model, "model.npz")
    spectra.rename(columns=int).iloc[:, ::-1].to_csv("new.csv", index=False)
    assert "--header" in run_command("apply model.npz new.csv --out n", exit_code=1)
    run_command("apply model.npz new.csv --header new.csv --out n")
    assert_allclose(read_table("n/scores.csv"), model.transform({"nir": spectra}), atol=1e-9)


def test_layer_highly_variable_and_obs_are_used(blocks, monkeypatch, with_figures):
    with warnings.catch_warnings(action="ignore"):
        anndata, mudata = map(pytest.importorskip, ["anndata", "mudata"])
        a, b = (anndata.AnnData(table) for table in blocks.values())
        a.layers["good"] = a.X
        a.X = a.X[::-1].copy()
        a.var["highly_variable"] = np.arange(30) < 12
        modalities = mudata.MuData({"a": a, "b": b})
        modalities.obs["site"] = ["u", "v"] * 20
        modalities.write("x.h5mu")
    colors = []
    monkeypatch.setattr("mbgpu.plot.scores", lambda *_, color, **__: colors.append(color))
    command = "sca x.h5mu --components 2 --color site --force --out r --layer"
    assert "'b' has no layer 'good'" in run_command(f"{command} good", exit_code=1)
    assert "--all-features uses all" in run_command(f"{command} a:good")
    model = mbgpu.SCA(2).fit({"a": blocks["a"].iloc[:, :12], "b": blocks["b"]})
    assert_allclose(read_table("r/shared.csv"), model.shared_, atol=1e-9)
    assert colors[0]["001"] == read_table("r/annotated-shared.csv")["site"]["001"] == "v"
    run_command("apply r x.h5mu --out n")
    assert_allclose(read_table("n/scores.csv"), model.shared_, atol=1e-9)
    run_command(f"{command} a:good --all-features")
    assert len(read_table("r/specific-a.csv")) == 30


@pytest.mark.parametrize("command", ["disco", "pls --compositional none"])
def test_noise_only_data_gives_empty_summary(blocks, rng, command):
    for name in "ab":
        pd.DataFrame(rng.normal(size=(40, 12)), SAMPLES).add_prefix(name).to_csv(f"{name}.csv")
    assert "noise" in run_command(f"{command} a.csv b.csv --out r")
    assert read_table("r/summary.csv").empty
    assert "noise" in Path("r/report.html").read_text()


def test_missing_samples_no_whiten_and_no_model_samples_match_estimator(blocks):
    blocks["b"] = blocks["b"][3:]
    blocks["b"].to_csv("b.csv")
    output = run_command("sca a.csv b.csv --components 2 --no-whiten --no-model-samples --out r")
    assert "'000', '001', '002'" in output
    expected = mbgpu.SCA(2, whiten=False).fit(blocks).shared_
    assert_allclose(read_table("r/shared.csv"), expected, atol=1e-9)
    with pytest.raises((ValueError, AttributeError), match="samples"):
        mbgpu.load("r/model.npz").tables()


def test_compositional_option_matches_exactly_one_file(blocks):
    np.exp(blocks["b"]).to_csv("a.rare.csv")
    output = run_command("sca a.csv a.rare.csv --compositional a.rare.csv --components 2 --out r")
    assert "log-ratios" in output
    assert "log-ratios" in Path("r/report.html").read_text()
    assert mbgpu.load("r/model.npz").compositional == ["a.rare"]


def test_apply_returns_sources_of_saved_sobi_model(blocks):
    model = mbgpu.SOBI(3).fit(blocks["b"])
    mbgpu.save(model, "sobi.npz", samples=False)
    run_command("apply sobi.npz b.csv --out n")
    assert_allclose(read_table("n/scores.csv"), model.transform(blocks["b"]), atol=1e-9)
    assert "one block" in run_command("apply sobi.npz a.csv b.csv --out e", 1)
