"""Opening input for an estimator, with the read options that its settings or its model imply."""

from dataclasses import replace
from typing import Any, get_args

from kmeans_dask import defaults
from kmeans_dask.engine.points import Points, open_points
from kmeans_dask.engine.row_results import PerRow, map_rows
from kmeans_dask.errors import DataError, SettingError
from kmeans_dask.estimators import checks
from kmeans_dask.estimators.base import Estimator, model_of
from kmeans_dask.io import formats


def open_for_fit(estimator: Estimator[Any], X: Any, sample_weight: Any = None) -> Points:
    """Open the input of a fit, with the read options that the estimator's settings imply."""
    prepare = checks.preparation(estimator.prepare)
    categories = tuple(key for key in prepare.one_hot or () if isinstance(key, str))
    return _open(estimator, X, sample_weight, categories, keep_gaps=prepare.impute != "none")


def open_like_fit(
    estimator: Estimator[Any], X: Any, sample_weight: Any = None, **options: Any
) -> Points:
    """Open new input for a fitted estimator, with the read options that its fit used.

    Named columns are matched to the fit's by name. Raise `DataError` if the features differ.
    `options` go to `open_points`, unless `X` is open already.
    """
    # Edited centres do not matter here, and looking for edits takes as long as a small `predict`.
    model = getattr(estimator, "_model", None) or model_of(estimator)
    names, (nodata, null_values) = model.feature_names, model.markers
    options |= {"columns": names, "nodata": nodata, "null_values": null_values}
    categories = model.categories if names else ()
    points = _open(estimator, X, sample_weight, categories, keep_gaps=model.imputes, **options)
    if estimator.prepare:
        points.source.require_dense("A model with `prepare`")
    if points.n_features != model.n_features:
        dims = " If they lie along other dimensions, set `feature_dim`." * (len(points.shape) > 1)
        raise DataError(
            f"{points.source.name} has {points.n_features} features, but "
            f"{type(estimator).__name__} is expecting {model.n_features} features as input.{dims}"
        )
    if names and points.feature_names not in (None, names):
        raise DataError(
            f"{points.source.name} has the columns {list(points.feature_names or ())}, but the "
            f"model was fitted on {list(names)}. Select those with `columns`."
        )
    return points


def map_like_fit(estimator: Estimator[Any], X: Any, result: PerRow) -> Any:
    """Return the value that `result` gives each row of `X`, after the model's transforms."""
    return map_rows(open_like_fit(estimator, X), estimator._model.transforms, result)


def _open(
    estimator: Estimator[Any], X: Any, weights: Any, categories: tuple[str, ...], **options: Any
) -> Points:
    """Open `X` with these options of `open_points`. If it is open, check that it suits them."""
    if not isinstance(X, Points):
        if options.get("null_values") and not formats.format_of(X).is_table:
            del options["null_values"]  # Only a table has text, and other formats refuse this.
        options |= {"positional": True, "missing": estimator.missing}
        points = open_points(X, weights=weights, categories=categories, **options)
    elif weights is not None:
        raise SettingError("X comes from open_points: give the weights there, as `weights`.")
    elif others := [name for name in X.dataset.categories if name not in categories]:
        raise SettingError(
            f"X was opened with the categories {others}, which are not numbers. Give the "
            "estimator `prepare=Prepare(one_hot=...)` with them, or leave them out."
        )
    elif (nodata := options.get("nodata")) is not None and X.dataset.markers.nodata is None:
        raise SettingError(
            f"The model was fitted with nodata={nodata}, and X was opened without it. Give "
            "open_points that `nodata`, or `nodata=math.nan` if no value of X means missing."
        )
    else:
        missing = checks.one_of("missing", estimator.missing, get_args(defaults.Missing))
        skips, imputes = missing == "skip" or X.dataset.skip_missing, options["keep_gaps"]
        points = X
        if (skips, imputes) != (X.dataset.skip_missing, X.dataset.keep_gaps):
            # The caches and statistics of X are for another set of rows, so they cannot be shared.
            points = Points(replace(X.dataset, skip_missing=skips, keep_gaps=imputes), X.listener)
    if setting := estimator._dense_only_setting():
        points.source.require_dense(setting)
    return points
