from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mbgpu
from mbgpu.simulate import similar_matrices
from tests.cli.helpers import read_table, run_command
from tests.diagonalization import generate_sample_covariances
from tests.planted import commuting, gaussian


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ajd_reads_labelled_files_with_weights_and_null_space(rng):
    matrices = commuting(gaussian(rng, 5, 4), rng.uniform(1, 3, (3, 4)))
    names = list("vwxyz")
    for name, matrix in zip("abc", matrices, strict=True):
        pd.DataFrame(matrix, names, names).iloc[::-1].to_csv(f"{name}.csv")
    assert "joint rank of 4, not 5" in run_command("ajd a.csv b.csv c.csv --weights 1,2,5 --out r")
    mixing = read_table("r/mixing.csv")
    diagonals = read_table("r/diagonals.csv")
    assert (list(mixing.index), list(diagonals.index)) == (names, list("abc"))
    assert_allclose(commuting(mixing.to_numpy(), diagonals.to_numpy()), matrices, atol=1e-7)
    assert_allclose(read_table("r/basis.csv").T @ mixing, np.eye(5), atol=1e-7)
    assert_allclose(np.array([1, 2, 5]) @ diagonals.to_numpy()[:, :4], 8)
    assert "converged" in Path("r/report.html").read_text()
    assert "weights must hold 3" in run_command(
        "ajd a.csv b.csv c.csv --weights 1,2 --out s", exit_code=1
    )
    assert "--weights" in run_command("ajd a.csv --weights one --out s", exit_code=2)


@pytest.mark.parametrize("kind", ["oblique", "orthogonal", "unrelated", "two"])
def test_jadoc_adds_note_only_for_oblique_mixing(rng, monkeypatch, kind):
    monkeypatch.setattr("mbgpu.cli.run.Run.write_report", lambda *_: None)
    condition = 1 if kind == "orthogonal" else 5
    n_matrices = 2 if kind == "two" else 6
    matrices = generate_sample_covariances(
        rng, np.geomspace(1, 0.1, 8), n_matrices, condition=condition
    )[0]
    np.save("stack.npy", similar_matrices(6, 8, 0.5) if kind == "unrelated" else matrices)
    assert ("mbgpu ajd" in run_command("jadoc stack.npy --out r")) == (kind == "oblique")
    assert_allclose(read_table("r/basis.csv"), mbgpu.jadoc(np.load("stack.npy")).basis, atol=1e-8)
