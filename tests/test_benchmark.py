import json
import os
import time

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import mbgpu
from mbgpu.benchmark import figure, results, sweep
from mbgpu.cli import main
from mbgpu.cli.bench import _SOLVER_NAMES, _resolve_device_specs
from mbgpu.simulate import similar_matrices
from tests.transforms import compilations


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """Run the command without the figure and the CPU lookup, which take a second each."""
    monkeypatch.setattr(results.cpuinfo, "get_cpu_info", dict)
    monkeypatch.setattr(figure, "write_figure", lambda directory: None)

    def run_benchmark(options):
        arguments = ["bench", "jadoc", "--similarities", "0.5", "--out", str(tmp_path)]
        return CliRunner().invoke(main, arguments + options.split(), catch_exceptions=False)

    return run_benchmark


def test_rows_match_seeded_calls_and_figure_is_written(run_benchmark, tmp_path, monkeypatch):
    output = run_benchmark(
        "--sizes 6 8 --counts 2,3 --solvers default,published --replicates 2 --seed 5"
    )
    assert "No exponents" in output.output
    runs = results.read_runs(tmp_path)
    assert len(runs) == 16
    for solver, method in [("default", "lbfgs"), ("published", "published")]:
        row = runs[runs["solver"] == solver].iloc[-1]
        result = mbgpu.jadoc(similar_matrices(3, 8, 0.5, seed=6), method=method)
        assert row["residual"] == pytest.approx(result.residual, rel=1e-4)
        assert row["steps"] == result.convergence.n_iter
    assert (runs.groupby(["solver", "size", "matrices"])["peak_mb"].max() > 0).all()
    monkeypatch.undo()
    figure.write_figure(tmp_path)
    assert (tmp_path / "jadoc-scaling.pdf").read_bytes().startswith(b"%PDF")
    assert f"numpy {np.__version__}" in (tmp_path / "jadoc-scaling.svg").read_text("utf-8")


def test_jax_rows_are_computed_by_xla(run_benchmark, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.delenv("MBGPU_XLA_ON_CPU")
    jax.clear_caches()
    with compilations() as programs:
        assert (
            run_benchmark("--sizes 7 --solvers default --replicates 1 --backend jax").exit_code == 0
        )
    assert any("step" in program for program in programs), programs


def test_floats_round_trip_through_the_results_table(rng, tmp_path):
    config = sweep.SolverConfig("default", "numpy", "cpu", "float64")
    cases = [sweep.Case(4, 2, similarity, 0) for similarity in rng.uniform(size=20).tolist()]
    measurement = sweep.Measurement(seconds=0.1, residual=1.2345e-23)
    results.prepare_directory(tmp_path, [], [], time_limit=1, overwrite=True)
    for case in cases:
        results.append_run(tmp_path, config, case, measurement)
    runs = results.read_runs(tmp_path)
    assert runs["similarity"].tolist() == [case.similarity for case in cases]
    assert (runs["residual"] == measurement.residual).all()
    assert np.isnan(runs["peak_mb"]).all()


def test_interrupted_run_resumes_only_on_same_machine(run_benchmark, tmp_path):
    options = "--sizes 4,5 --solvers default --replicates 2"
    path = tmp_path / "jadoc-scaling.csv"
    run_benchmark(options)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:3]) + lines[3][:40])
    assert "Resuming after the 2 runs" in run_benchmark(options).output
    assert path.read_text().startswith("".join(lines[:3]))
    assert results.read_runs(tmp_path)["size"].tolist() == [4, 5, 4, 5]
    machine = results.read_machine(tmp_path)
    machine["versions"]["numpy"] = "1.0"
    path.with_suffix(".json").write_text(json.dumps(machine))
    assert "numpy was 1.0" in run_benchmark(options).output
    path.write_text("my,own\n1,2\n")
    assert "--force" in run_benchmark(options).output
    assert path.read_text() == "my,own\n1,2\n"
    assert run_benchmark(options + " --force").exit_code == 0


def test_second_run_into_same_output_directory_is_refused(run_benchmark, tmp_path, monkeypatch):
    options = "--sizes 4,5 --solvers default --replicates 1"
    append_row = results.append_run
    second_runs = []

    def append_and_start_second_run(*arguments):
        append_row(*arguments)
        second_runs.extend([run_benchmark(options), run_benchmark(f"{options} --force")])

    monkeypatch.setattr(results, "append_run", append_and_start_second_run)
    assert run_benchmark(options).exit_code == 0
    assert [result.exit_code for result in second_runs] == [1] * 4
    assert "Another mbgpu run is writing to" in second_runs[0].output
    assert results.read_runs(tmp_path)["size"].tolist() == [4, 5]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and links")
def test_resumed_run_keeps_mode_and_symbolic_link(run_benchmark, tmp_path):
    run_benchmark("--sizes 4 --solvers default --replicates 1")
    link = tmp_path / "jadoc-scaling.csv"
    target = link.rename(tmp_path / "archived.csv")
    target.chmod(0o600)
    link.symlink_to(target)
    run_benchmark("--sizes 4,5 --solvers default --replicates 1")
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert pd.read_csv(target)["size"].tolist() == [4, 5]


def test_timeouts_and_oversized_cases_are_skipped_with_note(run_benchmark, tmp_path, monkeypatch):
    def hang_on_large_input(matrices):
        while matrices.shape[-1] > 9:
            time.sleep(0.01)
        return sweep.SolverOutput(lambda: 1.0, [])

    monkeypatch.setitem(sweep.SOLVERS, "rjd", sweep.Solver("slow", hang_on_large_input, "numpy"))
    options = "--sizes 9,10,11,1000000 --counts 2 --solvers low-rank,rjd --replicates 1"
    run_benchmark(options + " --time-limit 0.2")
    notes = results.read_runs(tmp_path).set_index(["solver", "size"])["note"]
    assert notes["rjd"].tolist() == ["", *["over 0.2 s at N = 10, K = 2"] * 3]
    assert [note[:11] for note in notes["low-rank"]] == ["", "", "", "needs about"]
    assert "over 0.2" not in run_benchmark(options + " --time-limit 0.2").output
    run_benchmark("--sizes 3 --counts 2 --solvers rjd --replicates 1")
    assert (results.read_runs(tmp_path)["note"] != "").sum() == 4
    assert "over 0.3" in run_benchmark(options + " --time-limit 0.3").output


@pytest.mark.parametrize("name", ["qndiag", "rjd"])
def test_third_party_solvers_diagonalize_commuting_matrices(name):
    pytest.importorskip(sweep.SOLVERS[name].package)
    assert sweep.SOLVERS[name].solve(similar_matrices(3, 6, 1.0)).compute_residual() < 1e-5


def test_backends_are_paired_with_available_devices():
    assert tuple(sweep.SOLVERS) == _SOLVER_NAMES
    with pytest.raises(ValueError, match="cuda:99"):
        _resolve_device_specs(["numpy"], ["cpu", "cuda:99"])
    pytest.importorskip("torch")
    assert _resolve_device_specs(["numpy", "torch"], []) == [("numpy", "cpu"), ("torch", "cpu")]


def test_exponent_intervals_cover_true_power_law(rng):
    grid = pd.MultiIndex.from_product(
        [[10, 20, 40, 80, 160], [0.0, 0.5], range(3)], names=["size", "similarity", "seed"]
    ).to_frame(index=False)
    true_seconds = grid["size"] ** 3.0 * np.where(grid["similarity"], 10, 0.1)
    covered = []
    errors = []
    for _ in range(100):
        runs = grid.assign(note="", seconds=true_seconds * rng.lognormal(0, 0.1, len(grid)))
        points = results.aggregate_runs(runs, "size", "seconds")
        exponent = results.fit_exponent(runs, "size", "seconds")
        covered.append(abs(exponent.value - 3) < exponent.margin)
        errors.extend(np.log(points["high"] / points["mean"]))
    assert 0.88 < np.mean(covered) < 1
    # The variance between similarities does not contribute to the standard error.
    assert np.mean(np.square(errors)) == pytest.approx(0.1**2 / 6, rel=0.2)
    runs.loc[runs.index[[-1, -7]], "note"] = "skipped"
    assert results.fit_exponent(runs, "size", "seconds") is None


def test_skipped_size_is_excluded_from_series_and_reported_once():
    cases = [(size, count, seed) for size in (8, 16, 10**6) for count in (2, 4) for seed in (0, 1)]
    runs = pd.DataFrame(cases, columns=["size", "matrices", "seed"]).assign(
        solver="default", backend="numpy", device="cpu", dtype="float64", exceeded_seconds=np.nan
    )
    runs["note"] = [
        f"{row} GB are free" if size > 16 else "" for row, size in enumerate(runs["size"])
    ]
    along_size, along_count = results.select_series(runs)
    assert (along_size.fixed_label, along_count.fixed_label) == ("K = 4", "N = 16")
    assert set(along_size.runs["size"]) == {8, 16}
    assert figure._describe_skipped_runs(runs) == [
        "Skipped for mbgpu (numpy, cpu, float64): out of memory, first at N = 1000000, K = 2"
    ]
