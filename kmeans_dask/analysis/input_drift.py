"""How far an input's columns and its cost per row lie from those that a model was fitted on."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from kmeans_dask.algorithms.gaps import expect_gaps, gap_shares
from kmeans_dask.algorithms.outcomes import SumCosts
from kmeans_dask.algorithms.profile import Profiling, profile
from kmeans_dask.data.source import places_of
from kmeans_dask.errors import DataError
from kmeans_dask.estimators.base import model_of, open_like_fit
from kmeans_dask.estimators.clusterer import Clusterer
from kmeans_dask.exact.arrays import Array
from kmeans_dask.model.model import Baseline, Model

#: Columns that are reported, the most shifted first.
_MOST_LISTED = 10
#: A mean of equal values is off by less than this share of their size, as is a sum of shares.
_ROUNDING = 2.0**-40
#: The least standard deviation of a category's column: that of one which a tenth of the rows have.
#: A rarer one's own would make a few rows look like a large shift.
LEAST_SHARE_SPREAD = 0.3
_NO_COLUMNS = "the model holds no means and spreads of its fit, as one of 0.1.0 or from centres"
_NO_COST = "the model has met no rows, or they had no cost"


class _SumCostsOnce(SumCosts):
    reusable = True

    @property
    def key(self) -> Hashable:
        return self.assigner.digest


def expect_input_drift(points: Any, model: Clusterer, *, with_inertia: bool = True) -> None:
    """Inside `with points`, let the next read of the model's rows serve `measure_input_drift`."""
    fitted = model_of(model)
    with open_like_fit(model, points).view() as raw:
        view = raw.through(*fitted.steps)
        view.encoded.expect(Profiling.of(view))
        expect_gaps(view)
        if with_inertia:
            view.expect(_SumCostsOnce(fitted.assigner))


def measure_input_drift(
    model: Clusterer, X: Any, *, inertia: float | None = None
) -> dict[str, Any]:
    """X beside the rows of the model's fit, as `input_drift` in metrics.json.

    `feature_drift` is the largest shift of a column's mean or spread, in the fit's standard
    deviations, and `inertia_ratio` the cost per row over the fit's. A figure that cannot be
    measured is None, with its reason in `reasons`. `inertia` is that of X, if it is known.
    """
    fitted = model_of(model)
    with open_like_fit(model, X).view() as raw:
        view = raw.through(*fitted.steps)
        view.encoded.expect(Profiling.of(view))
        expect_gaps(view)
        if inertia is None:
            inertia = float(view.run(_SumCostsOnce(fitted.assigner)).inertia)
        moments, n_rows = profile(view.encoded).weighted, profile(view.encoded).n_rows
        gaps = gap_shares(view)
    now = Baseline(moments.mean, np.sqrt(moments.variance), inertia / moments.weight, gaps)
    return _compared(now, inertia / n_rows, fitted)


def compare_fits(model: Clusterer, earlier: Clusterer) -> dict[str, Any]:
    """As `measure_input_drift`, between the fits of two models with the same features."""
    ours, theirs = model_of(model), model_of(earlier)
    if (now := ours.record.baseline) is None:
        return _compared(Baseline(np.empty(0), np.empty(0), np.nan), _cost_per_row(ours), theirs)
    named = replace(theirs, feature_names=theirs.feature_names or ours.feature_names)
    ours = replace(ours, feature_names=ours.feature_names or theirs.feature_names)
    if ours.n_features != theirs.n_features or set(ours.input_names) != set(named.input_names):
        raise DataError(f"The earlier model has other features: {theirs.input_names[:20]}.")
    means, spreads = named.in_columns(np.array([now.means, now.spreads]), ours.column_names)
    order = places_of(named.input_names, ours.input_names, "The model")
    gaps = None if now.gaps is None else now.gaps[order]
    return _compared(Baseline(means, spreads, now.cost, gaps), _cost_per_row(ours), named)


def _cost_per_row(model: Model) -> float:
    return float(model.record.inertia / max(model.record.sizes.sum(), 1))


def _compared(now: Baseline, cost_per_row: float, model: Model) -> dict[str, Any]:
    before = model.record.baseline
    # Without a baseline the fit's total weight is not known, so both costs are by the row.
    cost, earlier = (now.cost, before.cost) if before else (cost_per_row, _cost_per_row(model))
    ratio = cost / earlier if earlier > 0 and np.isfinite(cost) else None
    found: dict[str, Any] = {
        "feature_drift": None,
        "inertia_ratio": ratio,
        "columns": [],
        "unseen": {},
        "reasons": {"inertia_ratio": _NO_COST} if ratio is None else {},
    }
    if before is None or not len(now.means):
        found["reasons"]["feature_drift"] = _NO_COLUMNS
        return found
    found["unseen"] = _unseen_shares(now.means, model)
    names, are_shares = list(model.column_names), model.are_shares
    if now.gaps is not None and before.gaps is not None:
        names += [f"the share of gaps in {name}" for name in model.input_names]
        are_shares = np.append(are_shares, np.ones(model.n_features, bool))
        now, before = _with_gaps(now, now.gaps), _with_gaps(before, before.gaps)
    shifts = _shifts(now, before, are_shares)
    found["columns"] = [
        {
            "name": names[j],
            "shift": float(shifts[j]) if np.isfinite(shifts[j]) else None,
            "is_share": bool(are_shares[j]),
            "mean": float(now.means[j]),
            "spread": float(now.spreads[j]),
            "fitted_mean": float(before.means[j]),
            "fitted_spread": float(before.spreads[j]),
        }
        for j in np.argsort(-shifts, kind="stable")[:_MOST_LISTED].tolist()
    ]
    worst = found["columns"][0]
    if worst["shift"] is None:
        found["reasons"]["feature_drift"] = (
            f"{worst['name']} has changed, and did not vary in the fit"
        )
    return found | {"feature_drift": worst["shift"]}


def _with_gaps(rows: Baseline, gaps: Array) -> Baseline:
    """As further columns, which are 1 where there was a gap."""
    spreads = np.append(rows.spreads, np.sqrt(gaps * (1 - gaps)))
    return rows._replace(means=np.append(rows.means, gaps), spreads=spreads)


def _shifts(now: Baseline, before: Baseline, are_shares: Array) -> Array:
    """Infinite for a change in a column that was constant. A share's spread says nothing more."""
    in_spread = np.where(are_shares, 0, np.abs(now.spreads - before.spreads))
    changes = np.maximum(np.abs(now.means - before.means), in_spread)
    units = np.maximum(before.spreads, are_shares * LEAST_SHARE_SPREAD)
    has_changed = changes > _ROUNDING * np.abs(before.means)
    with np.errstate(divide="ignore", over="ignore"):
        return np.divide(changes, units, out=np.zeros(len(changes)), where=has_changed)


def _unseen_shares(means: Array, model: Model) -> dict[str, float]:
    """By column, the share of rows whose category is none of the model's."""
    if (encoding := model.encoding) is None:
        return {}
    known = np.bincount(encoding.origins, means)[encoding.categorical]
    pairs = zip(model.categories, (1 - known).tolist(), strict=True)
    return {name: share for name, share in pairs if share > _ROUNDING}
