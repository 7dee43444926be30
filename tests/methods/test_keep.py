import numpy as np
import pytest

from mbgpu._validation.keep import validate_keep


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, [[30, 30], [8, 8]]),
        (10, [[10, 10], [8, 8]]),
        ([3, 4], [[3, 3], [4, 4]]),
        (np.array([[3, 4], [5, 6]]), [[3, 4], [5, 6]]),
        ({"rna": [8, None], "protein": 2}, [[8, 30], [2, 2]]),
        ({1: 2}, [[30, 30], [2, 2]]),
    ],
)
def test_validate_keep_expands_every_form_by_block_and_component(keep, expected):
    assert validate_keep(keep, ["rna", "protein"], [30, 8], 2).tolist() == expected


def test_validate_keep_reads_list_by_component_for_single_block():
    assert validate_keep([3, 4], [0], [9], 2).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (0, "at least 1"),
        (0.5, "an integer"),
        ("all", "an integer"),
        ([1, 2, 3], "3 entries for 2 blocks"),
        ({"rna": [1]}, "1 numbers for block 'rna'"),
        ({"dna": 1}, "unknown block name 'dna'"),
    ],
)
def test_validate_keep_rejects_invalid_values(keep, message):
    with pytest.raises((TypeError, ValueError), match=message):
        validate_keep(keep, ["rna", "protein"], [30, 8], 2)
