import numpy as np
import pandas as pd
import pytest

from mbgpu._validation.matching import align_tables, check_overlap
from mbgpu._validation.tables import read_table


def create_tables(*sample_names):
    return [
        read_table(index, pd.DataFrame(np.ones((len(names), 2)), list(names)))
        for index, names in enumerate(sample_names)
    ]


def test_outer_join_keeps_names_in_order_of_first_appearance():
    alignment = align_tables(create_tables("cab", "bde", "ec"), 0, outer=True)
    assert list(alignment.labels) == list("cabde")
    assert [list(indices) for indices in alignment.positions] == [
        [0, 1, 2, -1, -1],
        [-1, -1, 0, 1, 2],
        [1, -1, -1, -1, 0],
    ]
    assert alignment.dropped == []


def align_and_check_overlap(*sample_names):
    tables = create_tables(*sample_names)
    check_overlap(tables, np.array(align_tables(tables, 0, outer=True).positions) >= 0)


def test_check_overlap_requires_blocks_connected_by_samples():
    align_and_check_overlap(range(1, 31), range(50, 80), range(25, 55))
    with pytest.raises(ValueError, match="0 and 1 have values for 30 and 30 samples, but only 2"):
        align_and_check_overlap(range(1, 31), range(29, 59))
    with pytest.raises(ValueError, match=r"no sample names in common.*2 has 'x'"):
        align_and_check_overlap("abc", "bca", "xyz")


def test_normalized_names_match_unless_one_block_has_both():
    alignment = align_tables(
        create_tables(["Mü 1", "b", "1.10"], ["b ", "1.1", "Mu\u0308\u00a01"]), 0
    )
    assert (list(alignment.labels), alignment.dropped) == (["Mü 1", "b"], ["1.10", "1.1"])
    assert list(align_tables(create_tables(["a", "a "], ["a ", "a"]), 0).positions[1]) == [1, 0]


@pytest.mark.parametrize(
    ("sample_names", "message"),
    [
        (("0123", "1234"), "off by one"),
        (("0123", "123"), "off by one"),
        ((["a", "b", None], [None, "a"]), "without a name"),
    ],
)
def test_accidentally_matching_names_raise(sample_names, message):
    with pytest.raises(ValueError, match=message):
        align_tables(create_tables(*sample_names), 0)
