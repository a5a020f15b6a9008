"""What all estimators share: feature names, pickles, and lists of members."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import csc_array, issparse
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpuclust._stored import loaded, stored
from gpuclust.backends.arrays import to_host
from gpuclust.inputs.parameters import check_real
from gpuclust.inputs.tables import Table, read_table


class Clusterer(ClusterMixin, BaseEstimator):
    """Base of the estimators. `_stored` lists what their pickles hold."""

    _columns: list[str] | None = None

    @contextmanager
    def _fitting(self, X: Any, reset: bool = True) -> Iterator[Table]:
        """Read the rows to fit. A fit that fails or is interrupted leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            yield self._read(X, reset)
        except BaseException:
            self.__dict__ = before
            raise

    def _nan_policy(self) -> str | None:
        """Return what to do about missing cells, or None if the estimator has no such option."""
        return None

    def _read(self, X: Any, reset: bool) -> Table:
        """Read rows, and record their features or compare them with the recorded ones."""
        if not reset and not hasattr(self, "n_features_in_"):
            check_is_fitted(self)
        table = read_table(X, nan_policy=self._nan_policy())
        if table.columns is None and self._columns is None:
            # scikit-learn would find no names, and take longer over that than a small fit does over a step.
            if reset:
                self.n_features_in_, self._columns = table.values.shape[1], None
            if table.values.shape[1] == self.n_features_in_:
                return table
        names = None if reset else getattr(self, "feature_names_in_", None)
        if names is not None and table.columns is not None and set(table.columns) == set(names):
            for position, (given, fitted) in enumerate(zip(table.columns, names, strict=False)):
                if given != fitted:
                    raise ValueError(
                        "The feature names should match those that were passed during fit.\n"
                        "Feature names must be in the same order as they were in fit.\n"
                        f"Column {position} is {given!r}, but was {fitted!r}. "
                        "Pass X[model.feature_names_in_]."
                    )
        validate_data(self, table.values if table.columns is None else X, reset=reset, skip_check_array=True)
        # scikit-learn keeps only names that are strings, but years and wavelengths can be out of order too.
        if reset:
            self._columns = None if table.columns is None else list(map(str, table.columns))
        table.check_column_order(self._columns, "the fitted data")
        return table

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = getattr(self, "metric", None) != "correlation"
        tags.input_tags.allow_nan = self._nan_policy() == "omit"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return stored(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(loaded(state, [kind.__name__ for kind in type(self).__mro__]))


def members_above(memberships: Any, threshold: Any, names: Any = None) -> list[np.ndarray]:
    """Return, per column, the rows with a membership above `threshold`: strongest first, then by number."""
    threshold = check_real("threshold", threshold, 0, 1)
    if names is not None:
        names = to_host(names)
        if names.shape != memberships.shape[:1]:
            raise ValueError(
                f"names must have one entry a row ({memberships.shape[0]}); got shape {names.shape}."
            )
    if issparse(memberships):
        by_column = csc_array(memberships)
    else:
        dense = to_host(memberships)
        above = np.nonzero(dense > np.float64(threshold))
        by_column = csc_array((dense[above], above), shape=dense.shape)
    members = []
    for start, stop in zip(by_column.indptr[:-1], by_column.indptr[1:], strict=True):
        rows, strength = by_column.indices[start:stop], by_column.data[start:stop]
        strongest = np.lexsort((rows, -strength))[: np.count_nonzero(strength > np.float64(threshold))]
        members.append(rows[strongest].astype(np.intp) if names is None else names[rows[strongest]])
    return members
