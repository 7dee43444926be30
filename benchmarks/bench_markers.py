"""Sparse loadings, `BlockPLS` and their commands, at a typical size and 10 times it per axis."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import mbgpu
from mbgpu.cli import main

SIZES = pytest.mark.parametrize(
    ("n_samples", "n_features"), [(150, 500), (1_500, 500), (150, 5_000)]
)
KEEP = 20


def draw_marker_blocks(n_samples, n_features):
    """Return two blocks whose first `KEEP` features have a common factor, and that factor."""
    rng = np.random.default_rng(7)
    factor = rng.standard_normal(n_samples)
    blocks = rng.standard_normal((2, n_samples, n_features))
    blocks[:, :, :KEEP] += 1.5 * factor[:, None]
    return list(blocks), factor


def format_shape(n_samples, n_features):
    return f"{n_samples:,} x ({n_features:,} + {n_features:,})"


@SIZES
@pytest.mark.parametrize("name", ["SCA", "DiscoSCA", "BlockPLS"])
def test_estimator(case, name, n_samples, n_features):
    """The error is the fraction of the true features that the first component misses."""
    blocks, factor = draw_marker_blocks(n_samples, n_features)
    model = getattr(mbgpu, name)(2, keep=KEEP)
    y = factor if name == "BlockPLS" else None
    case.time(
        f"{name}(keep={KEEP})",
        format_shape(n_samples, n_features),
        lambda *x: model.fit(x, y),
        *blocks,
    )
    tables = model.loading_tables() if y is None else model.weight_tables()
    case.check_error(np.mean([table["C1"].iloc[:KEEP] == 0 for table in tables.values()]), 0)


@SIZES
@pytest.mark.parametrize("command", ["disco", "block-plsda", "block-pls"])
def test_command(case, tmp_path, command, n_samples, n_features):
    """Time one run from CSV files to the report, excluding Python's startup."""
    blocks, factor = draw_marker_blocks(n_samples, n_features)
    names = [f"s{x}" for x in range(n_samples)]
    tables = {name: pd.DataFrame(x).add_prefix(name) for name, x in zip("ab", blocks, strict=True)}
    tables["samples"] = pd.DataFrame({"level": factor, "kind": np.where(factor > 0, "up", "down")})
    for name, table in tables.items():
        table.round(4).set_axis(names).to_csv(tmp_path / f"{name}.csv")
    target = {"block-plsda": ["--labels", "kind"], "block-pls": ["--response", "level"]}
    arguments = [command, tmp_path / "a.csv", tmp_path / "b.csv", *target.get(command, [])]
    arguments += ["--metadata", tmp_path / "samples.csv", "--components", 2, "--keep", KEEP]
    arguments += ["--backend", case.backend, "--device", case.device, "--out", tmp_path / "out"]
    result = case.benchmark.pedantic(CliRunner().invoke, (main, list(map(str, arguments))))
    case.record.update(
        group=f"`mbgpu {command} --keep {KEEP}`", name=format_shape(n_samples, n_features)
    )
    assert result.exit_code == 0, result.output
