"""The generalized singular value decomposition (Paige and Saunders 1981).

    a = u1 diag(c) v^H,    b = u2 diag(s) v^H,    c**2 + s**2 = 1

1. Scale the blocks, and reduce them to Gram matrices or small factors.
2. Factorize the stack as Q R, and split Q by the CS decomposition (Van Loan 1985).
3. Sort the components, undo the scaling, and expand u1 and u2.

The adapted GSVD (Van Deun et al. 2012) first truncates the stack. Batches and traced calls skip the
reduction, and pass their dense arrays to the same solver.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mbgpu._backends import (
    check_memory_requirement,
    differentiable_entry_point,
    entry_point,
    get_backend,
    get_namespace,
    is_array,
    qr,
    requires_static_shapes,
    to_numpy,
)
from mbgpu._backends.arrays import (
    cast,
    convert_like,
    eye,
    move_to_host_if_small,
    to_device,
    to_host,
    zeros,
)
from mbgpu._blocks import Block, DenseBlock, validate_blocks
from mbgpu._blocks.jit import precompute_norms
from mbgpu._blocks.validation import check_same_length
from mbgpu._blocks.views import rescale_array
from mbgpu._linalg.gsvd_reduction import LinearMap, ReducedGSVDPair, generate_reductions
from mbgpu._linalg.gsvd_tolerances import RankTolerances, compute_rank_tolerances
from mbgpu._linalg.spectral import compute_column_signs
from mbgpu._solvers.gsvd.batched import compute_dense_gsvd, compute_dual_basis, rescale_spectrum
from mbgpu._solvers.gsvd.cosine_sine import ReducedGSVD
from mbgpu._solvers.gsvd.factors import BlockFactor, solve_gsvd_from_factors, solve_gsvd_from_grams
from mbgpu._solvers.gsvd.ties import canonicalize_gsvd
from mbgpu._types import Array, FactorizationError, warn_if_rank_deficient
from mbgpu._validation.arguments import (
    check_count,
    check_finite,
    check_number,
    find_first_true,
    is_labeled,
    validate_arrays,
)

# Larger Gram matrices are decomposed on the device, where `eigh` then repays its compilation.
_MAX_HOST_GRAM_SIZE = 500


class SquareGSVD(NamedTuple):
    """a = u1 @ s1 @ v^H and b = u2 @ s2 @ v^H, with square unitary `u1` and `u2`.

    Attributes
    ----------
    u1, u2 : (m, m) and (p, p)
        Unitary matrices.
    s1, s2 : (m, q) and (p, q)
        The cosines start at the top left of `s1`; the sines end at the bottom right of `s2`.
    v : (n, q)
        The shared directions.
    """

    u1: Array
    u2: Array
    s1: Array
    s2: Array
    v: Array


class GSVDResult(NamedTuple):
    """a = (u1 * c) @ v^H and b = (u2 * s) @ v^H, with q components by descending c / s.

    For a batch, each field has its leading axes. There and under JAX's tracing, q is the maximum
    that the shapes allow, and components beyond the rank come last and are zero in every field.

    Attributes
    ----------
    u1, u2 : (rows of a, q) and (rows of b, q)
        Orthonormal columns, except that a column is zero where its `c` (or `s`) is.
    c, s : (q,)
        Cosines and sines: c**2 + s**2 = 1.
    v : (columns, q)
        The shared directions, which carry the scale and are not orthogonal.
    values : (q,)
        The generalized singular values c / s, infinite where s is zero.
    angular_distances : (q,)
        atan(c / s) - pi / 4: pi / 4 if only in `a`, 0 if equally in both, -pi / 4 if only in `b`.
    """

    u1: Array
    u2: Array
    c: Array
    s: Array
    v: Array
    values: Array
    angular_distances: Array

    @differentiable_entry_point
    def x(self) -> Array:
        """The pseudoinverse of v^H, which diagonalizes both blocks. Each call recomputes it.

        Returns
        -------
        (..., columns, q) array
            The x with `a @ x = u1 * c` and `b @ x = u2 * s`.

        Examples
        --------
        The minimum-norm z that minimizes `|a z - y|**2 + (w |b z|)**2`, for any weight w:

        >>> g, y, w = gsvd(np.eye(2), [[1.0, -1.0]]), np.array([0.0, 3.0]), 1.0
        >>> g.x() @ (g.c / (g.c**2 + (w * g.s) ** 2) * (g.u1.T @ y))
        array([1., 2.])
        """
        return compute_dual_basis(self.v)

    @entry_point
    def square(self) -> SquareGSVD:
        """The same decomposition with `u1` and `u2` completed to square unitary matrices.

        Returns
        -------
        SquareGSVD
            Paige and Saunders' form. It takes memory of each block's row count squared.

        Examples
        --------
        >>> gsvd(np.eye(3, 2), np.eye(2)).square().u1.shape
        (3, 3)
        """
        if self.v.ndim > 2:
            raise ValueError(
                "square() requires the result for one pair, since ranks differ within a batch; "
                f"got batch shape {tuple(self.v.shape[:-2])}."
            )
        xp = get_namespace(self.v)
        n_rows_a = self.u1.shape[0]
        n_rows_b = self.u2.shape[0]
        check_memory_requirement(
            3 * (n_rows_a**2 + n_rows_b**2), self.v, "keep the compact form that gsvd returns"
        )
        c = to_host(self.c)
        s = to_host(self.s)
        rank = int(np.count_nonzero(c + s))
        basis_a = self.u1[:, : int(np.count_nonzero(c))]
        basis_b = self.u2[:, rank - int(np.count_nonzero(s)) : rank]
        return SquareGSVD(
            xp.concat([basis_a, _compute_orthogonal_complement(basis_a)], axis=1),
            xp.concat([_compute_orthogonal_complement(basis_b), basis_b], axis=1),
            to_device(np.eye(n_rows_a, rank) * c[:rank], self.v),
            to_device(np.eye(n_rows_b, rank, k=rank - n_rows_b) * s[:rank], self.v),
            self.v[:, :rank],
        )


def _compute_orthogonal_complement(basis: Array) -> Array:
    n_rows, n_columns = basis.shape
    return qr(basis, full=True)[0][:, n_columns:] if n_columns else eye(n_rows, basis)


@differentiable_entry_point
def gsvd(a: Any, b: Any, rank: int | None = None, *, rcond: float | None = None) -> GSVDResult:
    """The generalized SVD of two blocks with the same columns (Paige and Saunders 1981).

    ::

        a = u1 diag(c) v^H,    b = u2 diag(s) v^H,    c**2 + s**2 = 1

    Parameters
    ----------
    a, b : (..., m, n) and (..., p, n) arrays, real or complex, of any rank
        One of them may be zero, or have no rows. Leading axes are a batch, and broadcast.
    rank : int, optional
        Gives the adapted GSVD (Van Deun et al. 2012): that of the best rank-`rank` approximation
        of the stacked blocks, whose fit equals that of `sca`.
    rcond : float, optional
        A block's singular values up to `rcond` times its largest count as zero, which gives zeros
        in `c` or `s`. A direction in which both blocks are that small gives no component. Values
        below eps are raised to eps. By default only rounding errors count as zero: 4 to 32 eps
        times the block's Frobenius norm, by shape and dtype, and the residual column means of a
        centred wide block.

    Returns
    -------
    GSVDResult
        `a = (u1 * c) @ v^H` and `b = (u2 * s) @ v^H`. Its `x()` has `a @ x = u1 * c` and
        `b @ x = u2 * s`, and its `square()` gives the paper's form.

    Notes
    -----
    It works under `jax.jit` and `jax.vmap`, and has first derivatives at constant ranks. Vectors
    have none if two values tie, other than at zero or infinity.

    References
    ----------
    - Paige and Saunders (1981). Towards a generalized singular value decomposition.
      SIAM Journal on Numerical Analysis 18, 398-405.
    - Van Loan (1985). Computing the CS and the generalized singular value decompositions.
      Numerische Mathematik 46, 479-491.
    - Van Deun et al. (2012). DISCO-SCA and properly applied GSVD as swinging methods to find
      common and distinctive processes. PLoS ONE 7, e37840.

    Examples
    --------
    >>> result = gsvd([[3.0, 0.0], [0.0, 1.0]], [[4.0, 0.0], [0.0, 0.0]])
    >>> result.c, result.s
    (array([1. , 0.6]), array([0. , 0.8]))
    """
    return _compute_gsvd(a, b, rank, rcond, compute_vectors=True)


@differentiable_entry_point
def gsvdvals(a: Any, b: Any, rank: int | None = None, *, rcond: float | None = None) -> Array:
    """The generalized singular values alone: `gsvd(a, b, rank, rcond=rcond).values`.

    No singular vectors are formed, which saves their time and memory, and a pass over the blocks.

    Parameters
    ----------
    a, b : (..., m, n) and (..., p, n) arrays, real or complex, of any rank
        As for `gsvd`.
    rank : int, optional
        Gives the values of the best rank-`rank` approximation of the stacked blocks.
    rcond : float, optional
        A block's singular values up to `rcond` times its largest count as zero; see `gsvd`.

    Returns
    -------
    (..., q) array
        The ratios c / s. They descend, and are infinite where s is zero.

    References
    ----------
    Paige and Saunders (1981). Towards a generalized singular value decomposition.
    SIAM Journal on Numerical Analysis 18, 398-405.

    Examples
    --------
    >>> gsvdvals([[3.0, 0.0], [0.0, 1.0]], [[4.0, 0.0], [0.0, 0.0]])
    array([ inf, 0.75])
    """
    return _compute_gsvd(a, b, rank, rcond, compute_vectors=False).values


def _compute_gsvd(
    a: Any, b: Any, rank: int | None, rcond: float | None, *, compute_vectors: bool
) -> GSVDResult:
    """Validate the arguments and dispatch. Without `compute_vectors`, u1, u2 and v may be None."""
    if rank is not None:
        rank = check_count("rank", rank)
    if rcond is not None:
        rcond = check_number("rcond", rcond, lambda x: 0 <= x <= 0.99, "from 0 to 0.99")
    if max(_count_axes(a), _count_axes(b)) > 2:
        return _compute_array_gsvd(_validate_batch(a, b), rank, rcond)
    blocks = validate_blocks({"a": a, "b": b}, "columns", min_rows=0)
    shape = (blocks[0].shape[0] + blocks[1].shape[0], blocks[0].shape[1])
    if requires_static_shapes() and shape[0]:
        return _compute_array_gsvd([block.to_dense() for block in blocks], rank, rcond)
    if rank is None:
        check_memory_requirement(
            (compute_vectors * sum(shape) + 8 * min(shape)) * min(shape),
            blocks[0].prototype,
            "pass rank= for the adapted GSVD of the leading components",
        )
    precompute_norms(blocks)
    for name, block in zip("ab", blocks, strict=True):
        block.check_finite(name)
    if not any(block.norm for block in blocks):
        raise ValueError("a and b are both all zero, so the GSVD has no components.")
    return _compute_block_gsvd(blocks, rank, rcond, compute_vectors=compute_vectors)


def _compute_block_gsvd(
    blocks: Sequence[Block], rank: int | None, rcond: float | None, *, compute_vectors: bool
) -> GSVDResult:
    """Reduce, solve and expand one validated pair, using the first accurate reduction."""
    prototype = blocks[0].prototype
    shapes = [block.shape for block in blocks if block.norm]
    tolerances = compute_rank_tolerances(shapes, prototype, rcond)
    # A block without rows is replaced by one zero row, since some passes and solvers require one.
    nonempty_blocks = [
        block if block.shape[0] else DenseBlock(zeros((1, block.shape[1]), prototype))
        for block in blocks
    ]
    pairs, block_scales = generate_reductions(nonempty_blocks, rank, tolerances)
    pair, (result, row_maps) = next(
        (pair, solution)
        for pair in pairs
        if (solution := _solve_reduced_pair(pair, tolerances, compute_vectors=compute_vectors))
    )

    common_scale = max(block_scales)
    *spectrum, v_scales = rescale_spectrum(
        to_host(result.c)[0], to_host(result.s)[0], list(np.array(block_scales) / common_scale)
    )
    if not np.isfinite(v_scales).all():
        raise FactorizationError(
            f"The GSVD failed: c and s are not finite (dtype={prototype.dtype}). "
            "Try float64 data or another backend."
        )
    warn_if_rank_deficient(v_scales.size, rank)
    c, s, values, angular_distances = (to_device(field, prototype) for field in spectrum)
    if not compute_vectors:
        return GSVDResult(None, None, c, s, None, values, angular_distances)

    v = result.v
    for expand_columns in pair.column_maps:
        v = expand_columns(v)
    (v,) = move_to_host_if_small(v)
    signs = compute_column_signs(v)
    u1, u2 = (
        expand(u * convert_like(signs, u)) if block.shape[0] else zeros((0, c.shape[0]), prototype)
        for block, expand, u in zip(blocks, row_maps, (result.u1, result.u2), strict=True)
    )
    v = rescale_array(v * (signs * to_device(v_scales, v)), common_scale)
    return GSVDResult(u1, u2, c, s, convert_like(v, prototype), values, angular_distances)


def _solve_reduced_pair(
    pair: ReducedGSVDPair, tolerances: RankTolerances, *, compute_vectors: bool
) -> tuple[ReducedGSVD, Sequence[LinearMap]] | None:
    """Return the GSVD of `pair` and the maps that expand u1 and u2.

    Return None if `pair` has Gram matrices and they are not accurate enough.
    """
    operands = pair.operands
    if grams := pair.grams:
        if grams[0].shape[0] > _MAX_HOST_GRAM_SIZE:
            grams = [convert_like(matrix, operands[0].block.prototype) for matrix in grams]
        result, is_accurate = solve_gsvd_from_grams(
            grams,
            max(operand.scaling.rank_gap_tolerance for operand in operands),
            row_counts=tuple(operand.block.shape[0] for operand in operands),
            compute_vectors=compute_vectors,
        )
        if not to_numpy(is_accurate).all():
            return None
        if compute_vectors:
            result = canonicalize_gsvd(ReducedGSVD(*move_to_host_if_small(*result)), tolerances)
        return result, [operand.expand for operand in operands]
    factors = []
    row_maps = []
    for operand in operands:
        matrix, gram, is_full_rank, expand = operand.factorize()
        factors.append(
            BlockFactor(matrix, gram, is_full_rank, operand.scaling, operand.error_limit)
        )
        row_maps.append(expand)
    return canonicalize_gsvd(solve_gsvd_from_factors(factors), tolerances), row_maps


def _compute_array_gsvd(arrays: list[Array], rank: int | None, rcond: float | None) -> GSVDResult:
    """Return the GSVD of two dense `arrays` that are batched or require static shapes."""
    prototype = arrays[0]
    has_static_shapes = requires_static_shapes()
    n_entries = sum(math.prod(array.shape) for array in arrays)
    check_memory_requirement(12 * n_entries, prototype, "split the batch")
    if not has_static_shapes:
        arrays = move_to_host_if_small(*arrays)
    fields = compute_dense_gsvd(*arrays, rank=rank, rcond=rcond, differentiable=has_static_shapes)
    backend = get_backend(prototype)
    if get_backend(fields[0]) is not backend:
        fields = [backend.from_host(field, prototype) for field in fields]
    return GSVDResult(*fields)


def _count_axes(x: Any) -> int:
    """Return the number of axes of an array or of nested lists."""
    if isinstance(x, list | tuple) and x:
        return 1 + _count_axes(x[0])
    return len(getattr(x, "shape", ()))


def _stack_device_matrices(name: str, value: Any) -> Any:
    """Stack a list of non-NumPy matrices on their device. Return any other `value` unchanged."""
    matrices = value if isinstance(value, list | tuple) else []
    if not any(is_array(matrix) and not isinstance(matrix, np.ndarray) for matrix in matrices):
        return value
    arrays, dtype = validate_arrays(
        {f"{name}[{index}]": matrix for index, matrix in enumerate(matrices)}
    )
    if len(shapes := {tuple(array.shape) for array in arrays}) > 1:
        raise ValueError(f"The matrices in {name} must have one shape, not {sorted(shapes)}.")
    return get_namespace(arrays[0]).stack([cast(array, dtype) for array in arrays])


def _validate_batch(a: Any, b: Any) -> list[Array]:
    """Return `a` and `b` as finite arrays with the same dtype and batch axes."""
    items = [item for x in (a, b) for item in (x if isinstance(x, list | tuple) else [x])]
    if (n_labeled := sum(map(is_labeled, items))) > 1:
        raise TypeError(
            f"a and b contain {n_labeled} labelled tables, but the columns of a batch are not "
            "matched by name. Align the columns and pass plain arrays."
        )
    arrays, dtype = validate_arrays(
        {"a": _stack_device_matrices("a", a), "b": _stack_device_matrices("b", b)}
    )
    xp = get_namespace(arrays[0])
    shape_a, shape_b = (tuple(array.shape) for array in arrays)
    message = (
        f"a and b must be (..., m, n) and (..., p, n), but their shapes are {shape_a} and {shape_b}"
    )
    if min(len(shape_a), len(shape_b)) < 2:
        raise ValueError(f"{message}.")
    check_same_length({"a": shape_a[-2:], "b": shape_b[-2:]}, 1)
    try:
        batch_shape = np.broadcast_shapes(shape_a[:-2], shape_b[:-2])
    except ValueError:
        raise ValueError(f"{message}, whose leading axes do not broadcast.") from None
    if not math.prod((*batch_shape, shape_a[-2] + shape_b[-2], shape_a[-1])):
        raise ValueError(f"{message}, which have no entries.")
    checked_arrays = arrays if requires_static_shapes() else move_to_host_if_small(*arrays)
    for name, array in zip("ab", checked_arrays, strict=True):
        if index := find_first_true(~get_namespace(array).isfinite(array)):
            batch_index = index[:-2]
            check_finite(f"{name}{list(batch_index) or ''}", array[(*batch_index, ...)])
    return [
        xp.broadcast_to(cast(array, dtype), (*batch_shape, *array.shape[-2:])) for array in arrays
    ]
