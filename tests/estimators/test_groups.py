"""Repeated measurements of a subject are no evidence of a link."""

import numpy as np
import pandas as pd
import pytest

import mbgpu


def simulate_visits(seed, sizes, link=None, subject=1.0, widths=(60, 40)):
    """Each subject has a profile of its own in each block. A link is "between" or "within" them."""
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    factor = rng.normal(size=(len(groups), 1)) * (link is not None)
    factor = factor[groups] if link == "between" else factor
    return groups, [
        subject * rng.normal(size=(len(sizes), width))[groups]
        + factor * rng.normal(size=width)
        + 0.5 * rng.normal(size=(len(groups), width))
        for width in widths
    ]


def count_common_components(kind, blocks, groups=None, count=4):
    return np.sum(
        getattr(mbgpu, kind)(count).fit(blocks, groups=groups).summary()["kind"] == "common"
    )


@pytest.mark.parametrize("kind", ["DiscoSCA", "GSVD"])
@pytest.mark.parametrize("sizes", [[5] * 12, [1, 2, 3, 8] * 5])
def test_unrelated_blocks_with_repeated_measures_have_no_common_component(kind, sizes):
    draws = [simulate_visits(seed, sizes) for seed in range(6)]
    assert sum(count_common_components(kind, blocks) > 0 for _, blocks in draws) >= 4
    assert sum(count_common_components(kind, blocks, groups) for groups, blocks in draws) == 0


@pytest.mark.parametrize("link", ["between", "within"])
def test_true_link_is_detected_with_groups(link):
    for seed in range(4):
        groups, blocks = simulate_visits(seed, [2, 3, 4] * 8, link)
        assert count_common_components("DiscoSCA", blocks, groups) == 1


def test_auto_holds_out_entire_groups():
    groups, blocks = simulate_visits(0, [4] * 20, "between")
    assert mbgpu.SCA("auto").fit(blocks).n_components_ > 10
    assert mbgpu.SCA("auto").fit(blocks, groups=groups).n_components_ == 1


def test_groups_are_matched_by_name_and_require_shared_rows():
    groups, blocks = simulate_visits(0, [5] * 12)
    names = [f"s{k}" for k in range(60)]
    first, second = (pd.DataFrame(x, names) for x in blocks)
    shuffled = pd.Series(groups, names).sample(frac=1, random_state=0)
    assert count_common_components("DiscoSCA", [first, second[7:]], shuffled) == 0
    with pytest.raises(ValueError, match="groups are for shared rows"):
        mbgpu.SCA(shared="columns").fit([first, first], groups=groups)
