"""Classification of components as common, distinctive or noise, from `LinkStatistics`.

1. Each link, and each remaining signal direction of a block, is assigned a component. The other
   components are noise. This gives the pattern: the (blocks, components) mask of presence.
2. Each component's correlations between its blocks are tested. A block is removed from a component
   if its correlation is not both strong and significant.

All arrays are on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mbgpu._stats.links import Link, LinkStatistics, is_linked, normalize_rows
from mbgpu._types import Array

# A unit direction belongs to a subspace if its squared projection exceeds these proportions.
_MIN_SIGNAL_PROPORTION = 0.25  # For links, or the signal of one block
_MIN_NUISANCE_PROPORTION = 0.7


class Links(NamedTuple):
    """The type of each component, and the test of its link.

    Attributes
    ----------
    pattern : (blocks, components) of bool
    noise : (components,) of bool
    correlation, p_value : (components,)
        For a common component, each of its blocks has a most correlated partner; these are the
        values of the weakest such pair. For a distinctive component, they are the values for the
        most correlated other block.
    """

    pattern: Array
    noise: Array
    correlation: Array
    p_value: Array


class LinkTestResult(NamedTuple):
    links: Links
    is_supported: Array  # (blocks, components): present, and linked to another block that is
    block_correlations: Array  # (blocks, components): the largest with a block that is present


class _ComponentType(NamedTuple):
    block_mask: Array  # (blocks,) of bool: where a component of this type is present
    directions: Array  # (basis, directions): span the components of this type


def find_dominant_block(explained: Array) -> Array:
    """Return the (blocks, components) mask of each component's largest entry in `explained`."""
    return np.arange(len(explained))[:, None] == np.argmax(explained, axis=0)


def _compute_link_direction(statistics: LinkStatistics, link: Link) -> Array:
    """Return the mean direction of a link's blocks, normalized and then projected on the basis."""
    tests = statistics.correlation_tests
    member_pairs = np.ix_(link.block_mask, link.block_mask)
    n_members = link.block_mask.sum()
    correlations = tests.correlate_directions(link.coefficients)[member_pairs]
    mean_correlation = correlations[tests.is_tested[member_pairs]].mean()
    squared_norm = n_members * (1 + (n_members - 1) * mean_correlation)
    total = np.einsum("kri,ki->r", statistics.candidate_directions, link.coefficients)
    return total / squared_norm**0.5


def _mark_noise(links: Links, is_noise: Array) -> Links:
    correlation = links.correlation * ~is_noise
    return Links(links.pattern, is_noise, correlation, np.where(is_noise, 1, links.p_value))


def _project_on_candidates(
    statistics: LinkStatistics, components: Array, pattern: Array, block_mask: Array
) -> Array:
    """Project the components whose column of `pattern` is `block_mask` on each block's candidates.

    The result has the shape (those components, blocks, directions). Components that are present in
    a superset of the blocks are projected out first: if the shared side carries the scale, a weak
    component is mostly a copy of those.
    """
    is_selected = np.all(block_mask == pattern.T, axis=1)
    superset_indices = np.flatnonzero(pattern[block_mask].all(axis=0) & ~is_selected)
    basis = np.linalg.qr(components[:, [*superset_indices, *np.flatnonzero(is_selected)]])[0]
    superset_coefficients, coefficients = np.split(
        statistics.candidate_directions.mT @ basis, [len(superset_indices)], axis=-1
    )
    superset_coefficients = superset_coefficients * block_mask[:, None, None]
    overlap = superset_coefficients @ (np.linalg.pinv(superset_coefficients, 0.1) @ coefficients)
    # If a component holds over half of a direction, the superset components have only a trace of
    # that direction, so it is not removed.
    is_removed = np.sum(overlap**2, axis=1, keepdims=True) < 0.5
    return (coefficients - overlap * is_removed).transpose(2, 0, 1)


def _substitute_link_coefficients(
    statistics: LinkStatistics, components: Array, block_mask: Array, coefficients: Array
) -> Array:
    """Replace the `coefficients` of those `components` that represent the links of `block_mask`.

    Such a component gets the combination of the links' coefficients that matches its direction.
    """
    links = [link for link in statistics.links if np.array_equal(link.block_mask, block_mask)]
    if not links:
        return coefficients
    directions = np.stack([_compute_link_direction(statistics, link) for link in links], axis=1)
    weights = components.T @ directions
    proportions = np.sum(weights**2, axis=1)
    represents_link = (np.argsort(np.argsort(-proportions)) < len(links)) | (proportions > 0.5)
    combinations = np.tensordot(weights, [link.coefficients for link in links], 1)
    return np.where(represents_link[:, None, None], combinations, coefficients)


def _correlate_component(
    statistics: LinkStatistics, block_mask: Array, coefficients: Array
) -> Array:
    """Return one component's (blocks, blocks) correlations, with zero rows outside `block_mask`.

    The column of a block outside `block_mask` is for that block's most correlated direction.
    """
    tests = statistics.correlation_tests
    candidate_correlations = np.einsum("ai,abij->abj", coefficients, tests.cross_correlations)
    max_correlations = np.linalg.norm(candidate_correlations, axis=-1)
    correlations = np.where(block_mask, tests.correlate_directions(coefficients), max_correlations)
    return correlations.clip(0, 1) * block_mask[:, None]


def evaluate_pattern(
    statistics: LinkStatistics,
    components: Array,
    pattern: Array,
    is_substantial: Array = np.False_,
) -> LinkTestResult:
    """Test the links that `pattern` claims for the (basis, components) directions `components`.

    A component without a significant link is noise if it is mostly nuisance. So is a distinctive
    one that has too little of its block's signal, unless the mask `is_substantial` exempts it.
    """
    tests = statistics.correlation_tests
    n_components = pattern.shape[1]
    components = components / np.linalg.norm(components, axis=0)
    is_supported = np.zeros(pattern.shape, bool)
    block_correlations = np.zeros(pattern.shape)
    correlation = np.zeros(n_components)
    p_value = np.ones(n_components)
    lacks_signal = np.zeros(n_components, bool)
    for block_mask in np.unique(pattern.T, axis=0):
        indices = np.flatnonzero(np.all(block_mask == pattern.T, axis=1))
        is_distinctive = block_mask.sum() == 1
        coefficients = _project_on_candidates(statistics, components, pattern, block_mask)
        is_signal = statistics.signal_directions[block_mask].any(axis=1)
        signal_proportions = np.sum(coefficients[:, block_mask] ** 2 * is_signal, axis=(1, 2))
        lacks_signal[indices] = is_distinctive & (signal_proportions <= _MIN_SIGNAL_PROPORTION)
        coefficients = _substitute_link_coefficients(
            statistics, components[:, indices], block_mask, coefficients
        )
        block_pairs = np.ix_(block_mask, block_mask | is_distinctive)
        for index, unit_coefficients in zip(indices, normalize_rows(coefficients), strict=True):
            correlations = _correlate_component(statistics, block_mask, unit_coefficients)
            correlation[index] = correlations[block_pairs].max(axis=1).min()
            p_value[index] = tests.compute_p_values(correlations)[block_pairs].min(axis=1).max()
            has_partner = is_linked(tests, correlations, statistics.min_correlation).any(axis=0)
            is_supported[:, index] = has_partner & block_mask
            block_correlations[:, index] = correlations.max(axis=0)
    nuisance_proportions = np.sum((components.T @ statistics.nuisance_directions) ** 2, axis=1)
    is_nuisance = nuisance_proportions > _MIN_NUISANCE_PROPORTION
    is_noise = (is_nuisance | (lacks_signal & ~is_substantial)) & ~is_supported.any(axis=0)
    links = _mark_noise(Links(pattern, is_noise, correlation, p_value), is_noise)
    return LinkTestResult(links, is_supported, block_correlations)


def prune_pattern(result: LinkTestResult, is_allowed: Array, explained: Array) -> Array:
    """Return the pattern of `result` without entries that are unsupported or not `is_allowed`.

    A component that would be left in no block stays in the one with its largest `explained`.
    """
    pattern = result.links.pattern
    pruned = pattern & (result.is_supported | result.links.noise) & is_allowed
    dominant_blocks = find_dominant_block(np.where(pattern, explained, -1))
    return np.where(pruned.any(axis=0), pruned, dominant_blocks)


def _list_component_types(statistics: LinkStatistics) -> list[tuple[list[_ComponentType], float]]:
    """Return the link, shared nuisance and distinctive types, in that order of precedence.

    Each list comes with the proportion of a component that one of its types must exceed.
    """
    directions_by_mask: dict[tuple[bool, ...], list[Array]] = {}
    for link in statistics.links:
        direction = _compute_link_direction(statistics, link)
        directions_by_mask.setdefault(tuple(link.block_mask), []).append(direction)
    link_types = [
        _ComponentType(np.array(block_mask), np.stack(directions, axis=1))
        for block_mask, directions in directions_by_mask.items()
    ]

    signals = statistics.signal_directions
    nuisance = statistics.nuisance_directions
    # The rotation separates nuisance directions that several blocks have from those of one block.
    rotation = np.linalg.svd(nuisance.T @ np.hstack(signals), full_matrices=False)[0]
    nuisance_types = []
    for direction in (nuisance @ rotation).T:
        proportions = np.sum((normalize_rows(direction) @ signals) ** 2, axis=1)
        block_mask = proportions > _MIN_NUISANCE_PROPORTION
        if block_mask.sum() > 1:
            nuisance_types.append(_ComponentType(block_mask, direction[:, None]))

    distinctive_types = list(map(_ComponentType, np.eye(len(signals), dtype=bool), signals))
    return [
        (link_types, _MIN_SIGNAL_PROPORTION),
        (nuisance_types, _MIN_NUISANCE_PROPORTION),
        (distinctive_types, _MIN_SIGNAL_PROPORTION),
    ]


def _assign_directions(
    statistics: LinkStatistics, propose_directions: Callable[[_ComponentType, Array], Array]
) -> tuple[list[Array], list[int], Array]:
    """Greedily assign orthogonal directions to the component types that explain most of them.

    `propose_directions(component_type, projector)` returns unit directions as rows, in the range
    of the projector on the unassigned subspace. Return the block mask of each assigned direction,
    its index among those rows, and the final projector.
    """
    projector = np.eye(len(statistics.components))
    block_masks = []
    row_indices = []
    for component_types, min_proportion in _list_component_types(statistics):
        while component_types:
            proposals = [
                propose_directions(component_type, projector) for component_type in component_types
            ]
            proportions = [
                np.sum((directions @ component_type.directions) ** 2, axis=1)
                for directions, component_type in zip(proposals, component_types, strict=True)
            ]
            type_index = int(np.argmax([values.max() for values in proportions]))
            row_index = int(np.argmax(proportions[type_index]))
            if proportions[type_index][row_index] <= min_proportion:
                break
            block_masks.append(component_types[type_index].block_mask)
            row_indices.append(row_index)
            direction = proposals[type_index][row_index]
            projector -= np.outer(direction, direction)
    return block_masks, row_indices, projector


def infer_pattern(statistics: LinkStatistics, grams: Array) -> tuple[Array, Array]:
    """Return the pattern for orthonormal components that are yet to be rotated.

    Also return the unassigned directions, which are noise. They are the last columns of the
    pattern, each in the block whose (components, components) matrix in `grams` has most of it.
    """

    def propose_best_direction(component_type: _ComponentType, projector: Array) -> Array:
        left = np.linalg.svd(projector @ component_type.directions, full_matrices=False)[0]
        return normalize_rows(left[:, :1].T @ projector)

    block_masks, _, projector = _assign_directions(statistics, propose_best_direction)
    unassigned = np.linalg.eigh(projector)[1][:, len(block_masks) :]
    unassigned = unassigned @ np.linalg.eigh(unassigned.T @ grams.sum(axis=0) @ unassigned)[1]
    dominant_blocks = find_dominant_block(np.sum(unassigned * (grams @ unassigned), axis=1))
    return np.column_stack([*block_masks, dominant_blocks]), unassigned


def classify_components(statistics: LinkStatistics, explained: Array, is_allowed: Array) -> Links:
    """Classify `statistics.components` without rotating them.

    `explained` and `is_allowed` have the shape (blocks, components). A common component is present
    only in blocks where `is_allowed` is True.
    """
    n_blocks, n_components = explained.shape
    dominant_blocks = find_dominant_block(explained)

    def propose_components(component_type: _ComponentType, projector: Array) -> Array:
        block_mask = component_type.block_mask
        is_eligible = dominant_blocks[block_mask].any(axis=0) | (block_mask.sum() > 1)
        return normalize_rows(statistics.components.T @ projector) * is_eligible[:, None]

    block_masks, assigned_indices, _ = _assign_directions(statistics, propose_components)
    # Components that are not orthogonal can split one signal direction between them.
    substantial_blocks = explained > statistics.min_explained_ratios[:, None] / 2
    is_substantial = substantial_blocks.any(axis=0)
    pattern = np.where(is_substantial, substantial_blocks, dominant_blocks)
    pattern[:, assigned_indices] = np.array(block_masks, bool).reshape(-1, n_blocks).T

    order = [*assigned_indices, *np.setdiff1d(np.arange(n_components), assigned_indices)]
    pattern = pattern[:, order]
    is_substantial = is_substantial[order]
    while True:
        result = evaluate_pattern(
            statistics, statistics.components[:, order], pattern, is_substantial
        )
        pruned = prune_pattern(result, is_allowed[:, order], explained[:, order])
        if np.array_equal(pruned, pattern):
            break
        pattern = pruned
    is_unassigned = np.arange(n_components) >= len(assigned_indices)
    links = _mark_noise(result.links, result.links.noise | (is_unassigned & ~is_substantial))
    return Links(*(field[..., np.argsort(order)] for field in links))
