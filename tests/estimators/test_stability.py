import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mbgpu

STRENGTHS = np.array([[2, 1.2, 0], [2, 0, 1.2]])


def simulate_blocks(seed, n_samples=80):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, 3))
    loadings = [strengths[:, None] * rng.normal(size=(3, 30)) for strengths in STRENGTHS]
    return [scores @ matrix + rng.normal(size=(n_samples, 30)) for matrix in loadings], loadings


def get_interval_widths(stability):
    table = pd.concat(stability.loadings.values())
    return (table.xs("upper", axis=1, level=1) - table.xs("lower", axis=1, level=1)).mean()


def test_intervals_cover_true_loadings():
    covered = []
    for seed in range(8):
        blocks, loadings = simulate_blocks(seed)
        model = mbgpu.DiscoSCA(3, weighting="none").fit(blocks)
        table = pd.concat(model.bootstrap(blocks, 30).loadings.values())
        for name, true in zip(("C1", "C2", "C3"), np.hstack(loadings) * 79**0.5, strict=True):
            true = true * np.sign(true @ table[name, "estimate"])
            covered.append((table[name, "lower"] <= true) & (true <= table[name, "upper"]))
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("shared", ["rows", "columns"])
@pytest.mark.parametrize("kind", ["SCA", "DiscoSCA", "GSVD", "HOGSVD", "SCAInd", "CommonFactors"])
def test_intervals_contain_estimates_and_model_is_unchanged(kind, shared):
    blocks = [x if shared == "rows" else x.T for x in simulate_blocks(0, 40)[0]]
    model = getattr(mbgpu, kind)(3, shared=shared, whiten=kind != "SCA").fit(blocks)
    before = model.summary()
    result = model.bootstrap(blocks, 4)
    assert_frame_equal(model.summary(), before)
    assert result.components["median"].max() > 0.9
    for name, table in model.loading_tables().items():
        assert_allclose(result.loadings[name].xs("estimate", axis=1, level=1), table)
    assert np.all(get_interval_widths(result) > 0)


def test_noise_component_has_low_congruence():
    blocks = simulate_blocks(0)[0]
    result = mbgpu.DiscoSCA(4).fit(blocks).bootstrap(blocks, 20).components
    assert result["lower"].iloc[:3].min() > 0.9
    assert result["median"].iloc[3] < 0.8


def test_grouped_duplicates_count_once():
    blocks = [
        pd.DataFrame(np.repeat(x, 4, axis=0)).rename("s{}".format) for x in simulate_blocks(0)[0]
    ]
    groups = pd.Series(np.arange(320) // 4, blocks[0].index).sample(frac=1, random_state=0)
    model = mbgpu.DiscoSCA(3).fit(blocks)
    ratio = get_interval_widths(model.bootstrap(blocks, 30, groups=groups)) / get_interval_widths(
        model.bootstrap(blocks, 30)
    )
    assert_allclose(ratio, 2, rtol=0.3)
    with pytest.raises(ValueError, match="groups has no value for 's"):
        model.bootstrap(blocks, groups=groups.iloc[1:])
    with pytest.raises(TypeError, match=r"such as samples\[.donor.\]"):
        model.fit(blocks, groups="donor")


def test_intervals_match_across_backends_and_sparse_blocks(backend):
    blocks = simulate_blocks(0, 30)[0]
    expected = mbgpu.SCA(2).fit(blocks).bootstrap(blocks, 3).loadings[1]
    for inputs in (backend.put(blocks), [scipy.sparse.csr_array(x) for x in blocks]):
        assert_frame_equal(mbgpu.SCA(2).fit(inputs).bootstrap(inputs, 3).loadings[1], expected)


@pytest.mark.filterwarnings("ignore::mbgpu.DataWarning")
def test_bootstrap_supports_missing_data_and_dropped_parts():
    first, second = simulate_blocks(0)[0]
    second = np.exp(second / 3) * (np.arange(30) != 5)
    first[:20] = np.nan
    second[40, 0] = np.nan
    model = mbgpu.DiscoSCA(3, compositional=[1]).fit([first, second])
    result = model.bootstrap([first, second], 5)
    assert result.components["median"].min() > 0.85
    assert not result.loadings[1].loc[5].any()


def test_bootstrap_of_other_data_raises():
    model = mbgpu.SCA(2).fit(simulate_blocks(0)[0])
    with pytest.raises(ValueError, match="that the model was fitted to"):
        model.bootstrap(simulate_blocks(1)[0])
