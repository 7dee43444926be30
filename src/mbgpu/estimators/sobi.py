"""The SOBI transformer."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from mbgpu._backends import forbid_gradients
from mbgpu._backends.arrays import get_host_dtype, to_device
from mbgpu._blocks import Block
from mbgpu._blocks.affine import AffineBlock, AxisTransform
from mbgpu._preprocessing.inputs import LabeledBlock, as_table
from mbgpu._preprocessing.preprocessor import PreprocessingConfig, fit_preprocessors
from mbgpu._types import Array, Callback
from mbgpu._validation.arguments import check_count
from mbgpu._validation.matching import find_feature_indices
from mbgpu._validation.tables import Table, orient_single_sample
from mbgpu.estimators.base import BaseTransformer
from mbgpu.estimators.output import OutputFormat, progress_bar
from mbgpu.methods.sobi import separate_sources, validate_lags


class Separation(NamedTuple):
    """sources = (X - means) @ unmixing, and X = sources @ mixing.T + means. All on the host."""

    means: Array  # (channels,)
    unmixing: Array  # (channels, sources)
    mixing: Array  # (channels, sources)
    autocorrelations: Array  # (lags, sources)
    explained: Array  # (sources,)


def _check_finite(labeled: LabeledBlock) -> Block:
    labeled.block.check_finite(str(labeled.table.name))
    return labeled.block


def _as_time_series(X: Any) -> Table:
    is_epoch_list = isinstance(X, list | tuple) and len(X) > 0 and np.ndim(X[0]) == 2
    if is_epoch_list or len(getattr(X, "shape", ())) == 3:
        raise ValueError(
            "X has 3 dimensions, but SOBI takes one matrix of shape (time points, channels). Join "
            "the epochs in time: np.hstack(X).T for (epochs, channels, time points), as in MNE, or "
            "np.vstack(X) for (epochs, time points, channels)."
        )
    return as_table("X", X)


@dataclass(eq=False, repr=False)
class SOBI(BaseTransformer):
    """Second-order blind identification: the sources that are mixed in a multichannel time series.

    `X` has a row for each time point, in order, and a column for each channel. The model is::

        X = sources @ mixing.T + mean

    with sources of unit variance that are uncorrelated at every lag. The channels are standardized,
    so their units do not matter, and whitened. `mbgpu.jadoc` then diagonalizes the lagged
    covariances. Sources can be told apart if their spectra differ; they may be Gaussian.

    Parameters
    ----------
    n_components : int, optional
        Separate only this many principal components of the standardized channels. By default there
        are as many sources as the data have rank, so one less than the channels of
        average-referenced EEG. Components that are white, and as weak as the rounding that the
        stored values show, do not count.
    lags : int or sequence of int, optional
        In time points; a number stands for all lags up to it. Given lags count equally. The
        default is 1, 2, 3, 4, 6, 8, 12, ... up to 128 or a twentieth of the series, which covers
        fast and slow sources alike, each weighted by the inverse of its misfit in a first solution.
    tol, max_iter : optional
        When the iteration stops, as in `mbgpu.jadoc`.
    backend, device : str, optional
        Where to compute; by default, where the data are.
    progress : bool, optional
        By default, a bar appears during long fits in terminals and notebooks.

    Attributes
    ----------
    n_components_ : int
    n_features_in_ : int
    lags_ : list of int
    convergence_ : Convergence
    n_iter_ : int

    See Also
    --------
    mbgpu.ajd : Separates by any set of covariance matrices, such as those of epochs.

    References
    ----------
    Belouchrani, Abed-Meraim, Cardoso and Moulines (1997), A blind source separation technique using
    second-order statistics, IEEE Transactions on Signal Processing 45(2), 434-444.

    Examples
    --------
    Two tones, of which the slower one is then removed:

    >>> import numpy as np
    >>> tones = np.sin(2 * np.pi * np.arange(1000)[:, None] / [100, 8])
    >>> X = tones @ np.array([[3.0, 1.0], [2.0, -1.0]]).T
    >>> model = SOBI().fit(X)
    >>> (model.mixing_ * 2**0.5).round(1)
    array([[ 3., -1.],
           [ 2.,  1.]])
    >>> cleaned = model.inverse_transform(model.transform(X) * [0, 1])
    >>> np.allclose(cleaned[:, 0], tones[:, 1], atol=0.05)
    True
    """

    n_components: int | None = None
    lags: Any = None
    _: KW_ONLY
    tol: float | None = None
    max_iter: int | None = None
    backend: str | None = None
    device: str | None = None
    progress: bool | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the sources.

        Parameters
        ----------
        X : (time points, channels) array or table
            With at least as many rows as columns. It may be on disk. Results are labelled
            if it is.
        y : ignored

        Returns
        -------
        self
        """
        if self.n_components is not None:
            check_count("n_components", self.n_components)
        table = _as_time_series(X)
        with progress_bar(self.progress) as callback:
            self._run_on_device([table], lambda blocks: self._fit_block(blocks[0], callback), "fit")
        self.features_ = table.features
        self.output_ = OutputFormat.from_inputs([table], X)
        return self

    def _fit_block(self, labeled: LabeledBlock, callback: Callback | None) -> None:
        n_times, n_channels = _check_finite(labeled).shape
        if 1 < n_times < n_channels:
            raise ValueError(
                f"X has shape ({n_times:,}, {n_channels:,}), but SOBI needs (time points, "
                "channels) with at least as many rows as columns. If the channels are in rows, "
                "pass the transpose, X.T. If there are more channels than time points, reduce "
                "them by PCA."
            )
        lags = validate_lags(self.lags, n_times)
        (fit,) = fit_preprocessors([labeled], [PreprocessingConfig(logratio=False, scale=True)])
        weight_lags = self.lags is None
        result = separate_sources(
            fit.centered.block,
            fit.centered.noise_norm,
            self.n_components,
            lags,
            weight_lags,
            tol=self.tol,
            max_iter=self.max_iter,
            callback=callback,
        )
        separation = Separation(
            means=fit.preprocessor.means,
            unmixing=result.unmixing * fit.preprocessor.factors[:, None],
            mixing=result.mixing * fit.preprocessor.inverse_factors[:, None],
            autocorrelations=result.autocorrelations,
            explained=result.explained,
        )
        dtype = get_host_dtype(labeled.block.prototype)
        self.separation_ = Separation(*(array.astype(dtype) for array in separation))
        self.n_components_ = separation.mixing.shape[1]
        self.n_features_in_ = n_channels
        self.lags_ = lags
        self.convergence_ = result.convergence
        self.n_iter_ = max(result.convergence.n_iter, 1)

    @property
    def _separation(self) -> Separation:
        check_is_fitted(self)
        return self.separation_

    @property
    def mean_(self) -> Any:
        """(channels,): the training data's means."""
        means = self._separation.means
        return self.output_.wrap_array(means, self.features_)

    @property
    def mixing_(self) -> Any:
        """(channels, sources): the patterns, or what each source adds to the channels."""
        mixing = self._separation.mixing
        return self.output_.wrap_array(mixing, self.features_, self._component_names)

    @property
    def components_(self) -> Any:
        """(sources, channels): the filters. The sources are `(X - mean_) @ components_.T`."""
        filters = self._separation.unmixing.T
        return self.output_.wrap_array(filters, self._component_names, self.features_)

    @property
    def autocorrelations_(self) -> Any:
        """(lags, sources). Sources whose columns are alike, or all near zero, remain mixed."""
        values = self._separation.autocorrelations
        index = pd.Index(self.lags_, name="lag")
        return self.output_.wrap_array(values, index, self._component_names)

    def summary(self) -> pd.DataFrame:
        """A row for each source, the strongest first.

        Returns
        -------
        DataFrame
            Its share of the standardized channels' variance, and its autocorrelation at the
            shortest lag.
        """
        columns = {
            "explained": self._separation.explained,
            f"autocorrelation at lag {self.lags_[0]}": self._separation.autocorrelations[0],
        }
        return pd.DataFrame(columns, self._component_names)

    def _get_input_feature_names(self) -> pd.Index | None:
        return self.features_

    def _wrap_like_input(self, values: Array, table: Table, X: Any, columns: Any) -> Any:
        """Convert `values` to the format of `X`, without a copy to the host if it has that type."""
        if type(values) is type(X) and not (self.backend or self.device):
            return values
        return OutputFormat.from_inputs([table], X).wrap_array(values, table.samples, columns)

    @forbid_gradients
    def transform(self, X: Any) -> Any:
        """The sources of a recording.

        Parameters
        ----------
        X : (time points, channels) array or table
            Labelled channels are matched by name.

        Returns
        -------
        (time points, sources)
        """
        separation = self._separation
        table = orient_single_sample(_as_time_series(X), self.features_, self.n_features_in_)
        order = find_feature_indices(table, self.features_, self.n_features_in_, "SOBI")

        def unmix(blocks: list[LabeledBlock]) -> Array:
            block = _check_finite(blocks[0].take_columns(order))
            columns = AxisTransform(to_device(separation.means, block.prototype))
            centered = AffineBlock(block, AxisTransform(), columns, implicit=False)
            return centered.expand(to_device(separation.unmixing, block.prototype))

        sources = self._run_on_device([table], unmix, "transform")
        return self._wrap_like_input(sources, table, X, self._component_names)

    @forbid_gradients
    def inverse_transform(self, X: Any) -> Any:
        """The channels that go with sources.

        Parameters
        ----------
        X : (time points, sources) array or table
            To remove a source, set its column to zero, or drop it from a labelled table.

        Returns
        -------
        (time points, channels)
            With `n_components` below the data's rank, without the other principal components.
        """
        mixing = self._separation.mixing
        names = self._component_names
        table = _as_time_series(X)
        if table.features is not None and table.features.isin(names).all():
            mixing = mixing[:, names.get_indexer(table.features)]
        else:  # Validates the number of columns
            unnamed = table._replace(features=None)
            find_feature_indices(unnamed, names, len(names), "inverse_transform")

        def mix(blocks: list[LabeledBlock]) -> Array:
            block = _check_finite(blocks[0])
            means = to_device(self.separation_.means, block.prototype)
            return block.expand(to_device(mixing.T, block.prototype)) + means

        channels = self._run_on_device([table], mix, "inverse_transform")
        return self._wrap_like_input(channels, table, X, self.features_)
