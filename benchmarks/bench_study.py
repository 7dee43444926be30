"""The estimators' overhead, and reading files."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import mbgpu
from benchmarks import workloads
from mbgpu._backends.diagnostics import time_call
from mbgpu.io.read import read_blocks
from mbgpu.simulate import linked_compositions

FUNCTIONS = {"DiscoSCA": "disco", "SCAInd": "sca_ind", "CommonFactors": "common_factors"}


@pytest.mark.parametrize("shape", [(500, 30_000, 20_000), (100_000, 150, 100)], ids=str)
@pytest.mark.parametrize(
    "name", ["SCA", "DiscoSCA", "GSVD", "HOGSVD", "SCAInd", "CommonFactors", "CompositionalPLS"]
)
def test_estimator_against_its_function(case, name, shape):
    estimator = getattr(mbgpu, name)(6)
    if name == "CompositionalPLS":
        blocks = preprocessed = linked_compositions(shape[0], shape[1:], 6)
        fit = estimator.fit
        function = partial(mbgpu.compositional_pls, n_components=6)
    else:
        blocks = [block + 5 for block in workloads.draw_omics_blocks(shape[0], shape[1:], 6)]
        preprocessed = [(x := block - block.mean(axis=0)) / np.linalg.norm(x) for block in blocks]
        method = getattr(mbgpu, FUNCTIONS.get(name, name.lower()))

        def fit(*blocks):
            return estimator.fit(blocks)

        def function(a, b):
            return method(a.T, b.T, 6) if name == "GSVD" else method([a, b], 6, shared="rows")

    title = "{}, {:,} x ({:,} + {:,})".format(name, *shape)
    assert case.time("estimator", title, fit, *blocks).n_components_ == 6
    # Alternate the calls, since the machine's speed drifts by more than the difference.
    estimator_inputs, function_inputs = (
        [case.to_device(array) for array in arrays] for arrays in (blocks, preprocessed)
    )
    times = [
        [
            time_call(lambda: fit(*estimator_inputs))[0],
            time_call(lambda: function(*function_inputs))[0],
        ]
        for _ in range(9)
    ]
    case.record["overhead"] = float(np.median(np.divide(*np.transpose(times)))) - 1


@pytest.mark.parametrize("task", ["auto", "missing", "transform", "score"])
def test_multiblock_tasks(case, task):
    blocks = workloads.draw_omics_blocks(300, [10_000, 8_000], 6)
    model = mbgpu.SCA("auto" if task == "auto" else 6).fit(blocks)
    if task == "missing":
        rng = np.random.default_rng(0)
        blocks = [np.where(rng.uniform(size=x.shape) < 0.05, np.nan, x) for x in blocks]
    call = getattr(model, task, model.fit)
    title = {"auto": 'n_components="auto"', "missing": "5% of cells missing"}.get(task, task)
    case.time("SCA, 300 x 18,000", title, lambda *x: call(x), *blocks)
    assert model.n_components_ == 6


@pytest.mark.parametrize("shape", [(500, 50_000), (200_000, 20)], ids=str)
def test_reading_a_csv(case, tmp_path, shape):
    if not case.compares_peers:
        pytest.skip("files are read by NumPy alone")
    values = np.random.default_rng(0).normal(size=shape).round(4)
    path = tmp_path / "x.csv"
    with path.open("w") as file:
        print("sample", *(f"g{column}" for column in range(shape[1])), sep=",", file=file)
        file.writelines(
            f"s{index},{','.join(map(str, row))}\n" for index, row in enumerate(values.tolist())
        )
    table = case.time("CSV", "{:,} x {:,}".format(*shape), lambda: read_blocks(path)["x"])
    case.check_error(np.abs(table.to_numpy() - values).max(), 1e-15)
    case.record.update(
        peer="pandas.read_csv", peer_seconds=time_call(lambda: pd.read_csv(path, index_col=0))[0]
    )
