"""The schema of stored models: what a pickled, fitted estimator holds beside its parameters.

Values are host arrays, plain Python values and public estimators, so a pickle names no private class.
Any change here needs a greater `FORMAT_VERSION`, and a step that upgrades the format before it.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpuclust.algorithms.flame.links import Links
from gpuclust.algorithms.flame.neighborhoods import Graph
from gpuclust.algorithms.flame.outliers import OutlierLimits
from gpuclust.algorithms.flame.solve import FlamePlan
from gpuclust.algorithms.kmeans.batches import Schedule, Summary
from gpuclust.backends.arrays import place_of, to_host
from gpuclust.backends.weighted_means import WeightedMeans

FORMAT_VERSION = 2

_SHARED = "labels_ backend_ n_features_in_ _columns"
_CENTERS = f"{_SHARED} cluster_centers_ center_history_ n_iter_ objective_ _center_weights _summary"
ATTRIBUTES = {
    "KMeans": f"{_CENTERS} inertia_",
    "FuzzyCMeans": f"{_CENTERS} m_ memberships_ objective_history_ _pulls",
    "FLAME": f"{_SHARED} memberships_ n_clusters_ n_neighbors_ support_indices_ outlier_indices_ density_ "
    "search_ _metric _rows _graph _links _coarse_graph _coarse_links _outlier_limits _plan",
    "BestK": f"{_SHARED} best_k_ best_estimator_ scores_ suggestions_ has_structure_ variance_shares_ index_ "
    "n_samples_searched_ n_features_searched_ rounded_columns_",
}
"""The fitted attributes. A model that was fitted on named columns also has ``feature_names_in_``."""

RECORDS: dict[str, tuple[type, str]] = {
    "_graph": (Graph, "rows distinct distances neighbors"),
    "_links": (Links, "left right distance"),
    "_coarse_graph": (Graph, "rows distinct distances neighbors"),
    "_coarse_links": (Links, "left right distance"),
    "_outlier_limits": (OutlierLimits, "count distance"),
    "_plan": (FlamePlan, "n_neighbors outlier_threshold by_distance tol power n_features"),
    "_summary": (Summary, "clusters parts owners schedule leads"),
    "clusters": (WeightedMeans, "means weights observed"),
    "parts": (WeightedMeans, "means weights observed"),
    "schedule": (Schedule, "batches rows error surplus cheapest_merge reviewed_weight"),
    "_pulls": (WeightedMeans, "means weights observed"),
}
"""Attributes and fields that are private objects or None. Each is stored as a dictionary of these fields."""


def stored(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes in the current format."""
    return {name: _plain(name, value) for name, value in attributes.items()} | {
        "_format_version": FORMAT_VERSION
    }


def _plain(name: str, value: Any) -> Any:
    if name in RECORDS and value is not None:
        return {field: _plain(field, getattr(value, field)) for field in RECORDS[name][1].split()}
    return value if place_of(value) == "host" else to_host(value)


def _restored(state: Mapping[str, Any]) -> dict[str, Any]:
    records = {name: value for name, value in state.items() if name in RECORDS and value is not None}
    return {**state, **{name: RECORDS[name][0](**_restored(value)) for name, value in records.items()}}


def _weights_of_format_1(state: Mapping[str, Any]) -> np.ndarray:
    """Return the centres' weights from what the rows left. Their own weights were not stored."""
    n, k = len(state["labels_"]), len(state["cluster_centers_"])
    weights = np.bincount(state["labels_"], minlength=k).astype(np.float64)
    if state.get("memberships_") is not None:
        weights = (state["memberships_"].astype(np.float64) ** state["m_"]).sum(axis=0)
    if state["metric"] == "cosine":  # the length of a mean of unit rows follows from their squared error
        error = state.get("inertia_", state["objective_"]) / (n if "inertia_" in state else weights.sum())
        weights *= np.clip(1 - error / 2, 0.01, 1)
    return weights


def _upgrade_format_1(state: dict[str, Any], kinds: Collection[str]) -> None:
    fitted = "n_features_in_" in state
    if "KMeans" in kinds:
        state |= {"effort": 1.0, "algorithm": "lloyd", "copy_x": True, "size_min": None, "size_max": None}
    if "CenterClusterer" in kinds:
        state["nan_policy"] = "raise"
        if fitted:
            state |= {"_center_weights": _weights_of_format_1(state), "_summary": None}
    if "FuzzyCMeans" in kinds and fitted:
        state["_pulls"] = None
    if "FLAME" in kinds:
        state["search"] = "exact"
        if fitted:  # without outlier limits, `predict` sets no new row aside
            state |= dict.fromkeys(("_coarse_graph", "_coarse_links", "_outlier_limits"))
            state["search_"] = "exact"
    if "BestK" in kinds and fitted:
        state |= {"n_features_searched_": state["n_features_in_"], "rounded_columns_": np.empty(0, np.intp)}


def loaded(state: dict[str, Any], kinds: Collection[str]) -> dict[str, Any]:
    """Return the attributes of an estimator that was stored in any format. `kinds` names its classes."""
    state = dict(state)
    if (version := state.pop("_format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"This model was stored in format {version}, but this gpuclust reads up to {FORMAT_VERSION}. "
            "Upgrade gpuclust."
        )
    if version < 2:
        _upgrade_format_1(state, kinds)
    return _restored(state)
