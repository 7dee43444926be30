"""How often each method reads a streamed block: the table in docs/large-data.md."""

import numpy as np
import pytest

import mbgpu


class PassCountingArray:
    chunks = None

    def __init__(self, values):
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype
        self.pass_count = 0

    def __getitem__(self, key):
        self.pass_count += self.values[key].size / self.values.size
        return self.values[key]


def bind_three_blocks(method, n_components=3):
    return lambda a, b: method([a, b, a.values[::-1]], n_components, shared="rows")


# The numbers of passes when the blocks' shared axis is the short one, and when it is the long one.
EXPECTED_PASSES = {
    "gsvd": (lambda a, b: mbgpu.gsvd(a, b), 3, 3),
    "adapted gsvd": (lambda a, b: mbgpu.gsvd(a, b, 3), 3, 4),
    "sca": (bind_three_blocks(mbgpu.sca), 3, 4),
    "disco": (bind_three_blocks(mbgpu.disco), 6, 6),
    "hogsvd": (bind_three_blocks(mbgpu.hogsvd), 3, 4),
    "sca_ind": (bind_three_blocks(mbgpu.sca_ind), 3, 3),
    "common_factors": (bind_three_blocks(mbgpu.common_factors), 3, 4),
    "pls": (lambda x, y: mbgpu.compositional_pls(x, y, 3), 3, 4),
    "SCA": (lambda *x: mbgpu.SCA(3).fit(x), 5, 6),
    "scaled SCA": (lambda *x: mbgpu.SCA(3, scale=True).fit(x), 6, 7),
    "compositional SCA": (lambda *x: mbgpu.SCA(3, compositional=True).fit(x), 6, 7),
}


@pytest.mark.parametrize("name", EXPECTED_PASSES)
@pytest.mark.parametrize("is_shared_axis_long", [False, True])
def test_pass_count_matches_documentation(rng, name, is_shared_axis_long):
    call, *expected = EXPECTED_PASSES[name]
    n_rows, n_columns = (
        (10_000, 20) if is_shared_axis_long != (name in ("gsvd", "adapted gsvd")) else (20, 10_000)
    )
    blocks = [PassCountingArray(values) for values in rng.uniform(0.01, 1, (2, n_rows, n_columns))]
    with mbgpu.memory_budget(1e6):
        call(*blocks)
    assert np.round(blocks[1].pass_count, 2) == expected[is_shared_axis_long]
