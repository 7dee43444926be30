"""The decomposition estimators. Each passes the preprocessed blocks to its method's function."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd

from mbgpu._backends import to_numpy
from mbgpu._backends.arrays import compute_column_norms, to_device
from mbgpu._blocks import Block, VStackBlock
from mbgpu._blocks.runner import LOCAL_RUNNER
from mbgpu._linalg.orthogonalization import solve_least_norm_weights
from mbgpu._preprocessing.pipeline import PreprocessedDataset
from mbgpu._stats.component_tests import (
    Links,
    classify_components,
    evaluate_pattern,
    find_dominant_block,
)
from mbgpu._types import Array, Callback, Convergence
from mbgpu._validation.arguments import check_number
from mbgpu._validation.labeled_arguments import align_rows_by_name
from mbgpu.estimators.fitted_model import Decomposition
from mbgpu.estimators.mixins import (
    ComponentTypeMixin,
    IterativeMixin,
    SparseLoadingsMixin,
    describe_components,
    sparsify_decomposition,
)
from mbgpu.methods.common_factors import common_factors
from mbgpu.methods.disco import disco, rotate_to_pattern
from mbgpu.methods.gsvd import gsvd
from mbgpu.methods.hogsvd import hogsvd
from mbgpu.methods.sca import sca
from mbgpu.methods.sca_ind import sca_ind


@dataclass(eq=False, repr=False)
class SCA(SparseLoadingsMixin):
    """Simultaneous component analysis: one set of components that fits all blocks best.

    For shared rows, with the blocks prepared as the parameters say::

        minimize  sum_k ||X_k - T P_k^T||^2   such that  T^T T = I

    For shared columns the blocks have one P, and each its own rows of T. See `mbgpu.sca`.

    With `keep`, most loadings are exactly zero, and the others are not shrunk. The scores stay
    orthonormal, so for shared rows each component's explained fraction is its own although the
    loadings overlap. The search starts from the dense components, and finds a local optimum.

    References
    ----------
    Van Deun, Smilde, van der Werf, Kiers and Van Mechelen (2009). A structured overview of
    simultaneous component based data integration. BMC Bioinformatics 10, 246.

    For `keep`, the USLPCA method of Adachi and Trendafilov (2016).

    Examples
    --------
    >>> blocks = {"a": [[1, 2], [2, 4], [4, 8]], "b": [[1], [2], [4]]}
    >>> SCA(1).fit(blocks).summary().round(3).to_dict("list")
    {'explained in a': [1.0], 'explained in b': [1.0]}
    >>> (SCA(1, keep=1).fit(blocks).specific_["a"] != 0).tolist()
    [[False], [True]]
    """

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        dense = Decomposition(
            *sca(data.blocks, n_components, shared=self.shared, callback=callback)
        )
        if self.keep is None:
            return dense
        return sparsify_decomposition(data, dense, self._resolve_keep(data, dense), callback)[0]


@dataclass(eq=False, repr=False)
class DiscoSCA(ComponentTypeMixin, SparseLoadingsMixin):
    """Components that are common to the blocks, or distinctive for one (DISCO-SCA).

    The components of `SCA` are rotated, which leaves their fit as it is::

        minimize over orthogonal B  sum of ||P_k b_j||^2, for each j that is absent from block k

    `summary()` gives each one's kind. See `mbgpu.disco`.

    Parameters
    ----------
    pattern : (blocks, components) of bool, optional
        True where a component is present. By default it is found from the data.
    threshold : float
        A common component also counts as absent from a block where its share is below this
        fraction of its largest share in any block.
    keep : int, or a dict or list by block, optional
        As in `SCA`, for the blocks that a component is in; in the others its loadings are zero.
        The kinds are judged on the sparse components. It needs shared rows.

    Attributes
    ----------
    pattern_ : (blocks, components) of bool
    ranking_ : DataFrame
        The chosen pattern and the closest calls, with each one's components counted by kind. With
        `keep`, only the chosen one.
    convergence_ : Convergence
        Of the rotation, or with `keep` of the sparse loadings.

    References
    ----------
    Van Deun et al. (2012). DISCO-SCA and properly applied GSVD as swinging methods to find common
    and distinctive processes. PLoS ONE 7(5), e37840.

    Examples
    --------
    >>> from mbgpu.simulate import linked_blocks
    >>> a, b = linked_blocks(60, [80, 50], [[1, 1, 0], [1, 0, 1]], noise=0.1)
    >>> model = DiscoSCA(3, keep=5).fit({"a": a, "b": b})
    >>> model.summary()["kind"].tolist()
    ['common', 'distinctive for a', 'distinctive for b']
    >>> np.count_nonzero(model.specific_["b"], axis=0).tolist()
    [5, 0, 5]
    """

    _: KW_ONLY
    pattern: Any = None
    threshold: float = 0.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.keep is not None and self.shared == "columns":
            raise ValueError(
                "DiscoSCA takes keep only for shared rows. With shared columns, its pattern is one "
                "of the scores, which sparse loadings would undo; SCA takes keep for both."
            )

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        names = data.dataset.block_names
        block_index = None if names == list(range(len(names))) else pd.Index(names)
        result = disco(
            data.blocks,
            n_components,
            shared=self.shared,
            pattern=align_rows_by_name("pattern", self.pattern, block_index),
            min_correlation=self.min_correlation,
            threshold=self.threshold,
            observed=self._get_observation_pattern(data),
            callback=callback,
        )
        self.patterns_ = [candidate.pattern for candidate in result.ranking]
        self.pattern_scores_ = [candidate.score for candidate in result.ranking]
        tests = result.noise, result.correlation, result.p_value
        self.links_ = Links(self.patterns_[0], *map(to_numpy, tests))
        self.convergence_ = result.convergence
        dense = Decomposition(result.shared, result.specific, result.explained)
        return dense if self.keep is None else self._sparsify(data, dense, callback)

    def _sparsify(
        self, data: PreprocessedDataset, decomposition: Decomposition, callback: Callback | None
    ) -> Decomposition:
        """Select features. That changes the components, so their pattern is tested again."""
        keep = self._resolve_keep(data, decomposition)
        pattern = self.links_.pattern
        while True:
            decomposition, self.convergence_ = sparsify_decomposition(
                data, decomposition, keep * pattern, callback
            )
            scores = to_device(decomposition.shared, data.blocks[0].prototype)
            statistics = self._compute_link_statistics(data, scores)
            if self.pattern is not None:
                untested = statistics._replace(links=[])
                links = evaluate_pattern(untested, statistics.components, pattern).links
                break
            links = classify_components(statistics, decomposition.explained, pattern)
            confirmed = links.pattern & pattern
            dominant = find_dominant_block(decomposition.explained) & pattern
            confirmed = np.where(confirmed.any(axis=0), confirmed, dominant)
            if np.array_equal(confirmed, pattern):
                break
            pattern = confirmed
        self.links_ = links._replace(pattern=pattern)
        self.patterns_ = [pattern]
        self.pattern_scores_ = [0.0]
        return decomposition

    def _refit(self, data: PreprocessedDataset) -> tuple[Array, list[Array]]:
        pattern = self.patterns_[0]
        is_noise = self.links_.noise & (pattern.sum(axis=0) == 1) & (self.pattern is None)
        order = np.argsort(is_noise, kind="stable")
        signal_loadings = self.projection_.get_loadings(0)[:, ~is_noise]
        shared, specific = rotate_to_pattern(
            data.blocks, pattern[:, order], signal_loadings, self.shared
        )
        if self.keep is None or shared.shape[1] < len(order):
            return shared, specific
        dense = Decomposition(shared, specific, None)
        keep = self._resolve_keep(data, dense) * pattern
        sparsified, _ = sparsify_decomposition(data, dense, keep[:, order], None)
        return sparsified.shared, sparsified.specific

    def _set_empty_attributes(self, n_blocks: int) -> None:
        super()._set_empty_attributes(n_blocks)
        self.patterns_ = [self.links_.pattern]
        self.pattern_scores_ = [0.0]
        self.convergence_ = Convergence(True, 0, "angle")

    @property
    def pattern_(self) -> Any:
        return self.output_.wrap_array(self.patterns_[0], self.block_names_, self._component_names)

    @property
    def ranking_(self) -> pd.DataFrame:
        counts = [
            Counter(describe_components(pattern, self.links_.noise, self.block_names_))
            for pattern in self.patterns_
        ]
        table = pd.DataFrame(counts, pd.RangeIndex(1, len(counts) + 1, name="rank"))
        return table.fillna(0).astype(int).assign(score=self.pattern_scores_)


@dataclass(eq=False, repr=False)
class GSVD(ComponentTypeMixin):
    """The generalized SVD of two blocks, or with `n_components` the adapted one.

    With the shared axis as the columns of the prepared blocks::

        a = u1 diag(c) v^T,    b = u2 diag(s) v^T,    c**2 + s**2 = 1

    `shared_` is v, and `specific_` holds `u1 * c` and `u2 * s`. See `mbgpu.gsvd`.

    Parameters
    ----------
    threshold : float
        Beyond this angular distance even a link counts as distinctive. pi / 4 is the most.

    Attributes
    ----------
    angular_distances_ : (components,)
        From pi / 4 (in the first block only) through 0 to -pi / 4 (in the second only).

    References
    ----------
    Alter, Brown and Botstein (2003). Generalized singular value decomposition for comparative
    analysis of genome-scale expression data sets of two different organisms. PNAS 100, 3351-3356.

    Van Deun et al. (2012). DISCO-SCA and properly applied GSVD as swinging methods to find common
    and distinctive processes. PLoS ONE 7(5), e37840.

    Examples
    --------
    >>> from mbgpu.simulate import linked_blocks
    >>> a, b = linked_blocks(60, [80, 50], [[1, 1, 0], [1, 0, 1]], noise=0.1)
    >>> model = GSVD(3).fit({"a": a, "b": b})
    >>> model.summary()["kind"].tolist()
    ['distinctive for a', 'common', 'distinctive for b']
    >>> np.sign(model.angular_distances_[::2]).tolist()
    [1.0, -1.0]
    """

    n_components: int | str | None = None
    _: KW_ONLY
    threshold: float = np.pi / 4

    _scale_in_shared = ("rows", "columns")

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        check_number(
            "threshold", self.threshold, lambda angle: 0 <= angle <= np.pi / 4, "from 0 to pi / 4"
        )
        if len(blocks := data.blocks) != 2:
            raise ValueError(f"GSVD takes two blocks, not {len(blocks)}. HOGSVD takes more.")
        a, b = (block.transposed() if self.shared == "rows" else block for block in blocks)
        result = gsvd(a, b, rank=n_components)
        angles = to_numpy(result.angular_distances)
        norms = to_numpy(compute_column_norms(result.v))
        explained = [
            (to_numpy(values) * norms / (block.norm or 1)) ** 2
            for values, block in zip((result.c, result.s), blocks, strict=True)
        ]
        specific = [result.u1 * result.c, result.u2 * result.s]
        decomposition = Decomposition(result.v, specific, np.stack(explained), imbalance=angles)
        self._classify_components(
            data, decomposition, np.stack([-angles, angles]) <= self.threshold
        )
        return decomposition

    @property
    def angular_distances_(self) -> Any:
        return self.output_.wrap_array(self._model.imbalance, self._component_names)

    def _get_summary_columns(self) -> dict[str, Array]:
        return {"angular distance": self._model.imbalance}


@dataclass(eq=False, repr=False)
class HOGSVD(ComponentTypeMixin):
    """The higher-order GSVD, for two or more blocks.

    With the shared axis as the columns of the prepared blocks::

        X_k = U_k diag(s_k) V^T

    `shared_` is V, and `specific_` holds each `U_k * s_k`. See `mbgpu.hogsvd`.

    Attributes
    ----------
    distinctiveness_ : (components,)
        From 0 (equally strong in all blocks) to 1 (in one only).

    References
    ----------
    Ponnapalli, Saunders, Van Loan and Alter (2011). A higher-order generalized singular value
    decomposition for comparison of global mRNA expression from multiple organisms. PLoS ONE 6(12),
    e28072.

    Examples
    --------
    >>> from mbgpu.simulate import linked_blocks
    >>> blocks = linked_blocks(60, [80, 50, 40], [[1, 1], [1, 0], [1, 0]], noise=0.1)
    >>> sorted(HOGSVD(2).fit(blocks).summary()["kind"])
    ['common', 'distinctive for 0']
    """

    n_components: int | str | None = None

    _scale_in_shared = ("rows", "columns")

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        result = hogsvd(data.blocks, n_components, shared=self.shared, callback=callback)
        decomposition = Decomposition(
            result.shared, result.specific, result.explained, imbalance=result.distinctiveness
        )
        self._classify_components(data, decomposition, np.ones(result.explained.shape, bool))
        return decomposition

    @property
    def distinctiveness_(self) -> Array:
        return self.output_._replace(is_labeled=False).wrap_array(self._model.imbalance)

    def _get_summary_columns(self) -> dict[str, Array]:
        return {"distinctiveness": self._model.imbalance}


def _solve_score_weights(block: Block, scores: Array) -> Array:
    """Return the least-norm weights that map `block` to `scores`, which are lazy on a cluster."""
    if block.runner is not LOCAL_RUNNER:
        scores = to_device(to_numpy(scores), block.prototype)
    return solve_least_norm_weights(block, scores)


@dataclass(eq=False, repr=False)
class SCAInd(IterativeMixin):
    """Simultaneous components that are uncorrelated within every block (SCA-IND).

    With the shared axis as the columns of the prepared blocks::

        minimize  sum_k ||X_k - U_k diag(d_k) V^T||^2   such that  U_k^T U_k = I

    `shared_` is V, and `specific_` holds each `U_k * d_k`. See `mbgpu.sca_ind`.

    References
    ----------
    Timmerman and Kiers (2003). Four simultaneous component models for the analysis of multivariate
    time series from more than one subject to model intraindividual and interindividual
    differences. Psychometrika 68(1), 105-121.

    Examples
    --------
    >>> sites = list(np.random.default_rng(0).normal(size=(3, 20, 5)))
    >>> first = SCAInd(2, shared="columns").fit(sites).specific_[0]
    >>> bool(abs(first[:, 0] @ first[:, 1]) < 1e-9)
    True
    """

    _: KW_ONLY
    tol: float | None = None
    max_iter: int = 10_000

    _scale_in_shared = ("rows", "columns")

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        decomposition = self._run_method(sca_ind, data.blocks, n_components, callback=callback)
        if self.shared == "rows" or len(data.blocks) <= 2:
            return decomposition
        # The scores are constrained, so least squares would not give them.
        weights = list(map(_solve_score_weights, data.blocks, decomposition.specific))
        return decomposition._replace(weights=weights)


@dataclass(eq=False, repr=False)
class CommonFactors(IterativeMixin):
    """Menke's common factors, or common loadings for shared rows.

    With the shared axis as the columns of the prepared blocks::

        X_k = specific_[k] @ shared_.T

    `shared_` is orthonormal, and diagonalizes all `X_k^T X_k` as nearly as can be. See
    `mbgpu.common_factors`.

    Parameters
    ----------
    alpha : float
        The regularization, as in `mbgpu.jadoc`.

    References
    ----------
    Menke (2024). Factors and loadings common to two or more datasets. Unpublished note.

    Examples
    --------
    >>> sites = list(np.random.default_rng(0).normal(size=(3, 20, 5)))
    >>> model = CommonFactors(shared="columns").fit(sites)
    >>> np.allclose(model.shared_.T @ model.shared_, np.eye(5))
    True
    """

    n_components: int | str | None = None
    _: KW_ONLY
    alpha: float = 0.9
    tol: float | None = None
    max_iter: int | None = None

    _scale_in_shared = ()

    def _decompose(
        self, data: PreprocessedDataset, n_components: Any, callback: Callback | None
    ) -> Decomposition:
        decomposition = self._run_method(
            common_factors, data.blocks, n_components, alpha=self.alpha, callback=callback
        )
        if self.shared == "columns":
            return decomposition
        # A subset of the components is not a least-squares fit.
        stack = VStackBlock([block.transposed() for block in data.blocks])
        weights = _solve_score_weights(stack.transposed(), decomposition.shared)
        return decomposition._replace(weights=stack.split(weights))
