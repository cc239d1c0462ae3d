"""Making a job's estimator, or loading its saved model, and fitting it with checkpoints."""

import dataclasses
from typing import Any

import kmeans_dask
from kmeans_dask import FitState, Points, defaults
from kmeans_dask.errors import DataError, FormatError, SettingError
from kmeans_dask.estimators import base, kmeans
from kmeans_dask.model.state import describe_stop
from kmeans_dask.solvers.fit import auto_min_improvement
from kmeans_pipeline.config.schema import Job
from kmeans_pipeline.errors import JobError
from kmeans_pipeline.runs.files import Checkpoints
from kmeans_pipeline.runs.history import History
from kmeans_pipeline.stages.load import categories_of, preparation_of

#: The estimator for each value of `model.algorithm`.
_ESTIMATORS: dict[str, type] = {"lloyd": kmeans.KMeans, "minibatch": kmeans.MiniBatchKMeans}
_ESTIMATORS |= {"hierarchical": kmeans.HierarchicalKMeans, "balanced": kmeans.BalancedKMeans}
#: A column that has shifted by so many standard deviations may be in other units. One outlier can
#: do that too, so the previous centres are given up only if this fraction of rows changes cluster.
_LARGE_SHIFT, _MANY_CHANGED = 0.5, 0.1


def estimator_for(job: Job) -> Any:
    """Return the unfitted estimator that the job describes.

    If k is still to be chosen, `n_clusters` is a placeholder: the largest of a list of candidates,
    or 1 for `auto`.
    """
    model, kernel = job.model, job.features.nystroem
    estimator = kmeans_dask.KernelKMeans() if kernel else _ESTIMATORS[model.algorithm]()
    settings = model.model_dump() | (kernel.model_dump() if kernel else {})
    settings["n_clusters"] = max(model.candidates, default=1)
    settings["init"] = "auto" if model.init == "previous" else model.init
    settings |= {"scale": job.features.scale, "prepare": preparation_of(job)}
    settings |= {"missing": job.input.missing, "random_state": job.seed}
    taken = settings.keys() & estimator.get_params()  # The other keys are for other algorithms.
    return estimator.set_params(**{name: settings[name] for name in taken})


def choose(job: Job, model: Any, points: Points) -> dict[str, Any] | None:
    """Choose k if the job's `n_clusters` is `auto` or a list, and set it on `model`.

    Return the `Choice` as a dict for metrics.json, or None if the job gives one number.
    """
    if isinstance(job.model.n_clusters, int):
        return None
    choice = kmeans_dask.choose_k(points, job.model.candidates or None, estimator=model)
    # Where the choice is not clear, the library has given the reason as a warning.
    k, reason = choice.n_clusters, f" {choice.reason}" if choice.is_clear else ""
    points.listener.notice(f"Chose {k} clusters, with clarity {choice.clarity}.{reason}")
    model.set_params(n_clusters=k)
    return dataclasses.asdict(choice)


def saved_clusterer(location: str) -> Any:
    """Load a clustering model from its own path, from a run folder or from a job's folder."""
    model = kmeans_dask.load_model(location)
    if not hasattr(model, "predict"):
        raise JobError(f"{location} holds features, and no clusters. Give a clustering model.")
    return model


def labelling_model(job: Job) -> Any:
    """Load the saved model of `model.path`, or return None if the job fits its own.

    Raise JobError if the model does not support the job's `output.n_nearest`, `curate.duplicates`
    or checks on drift.
    """
    if not (path := job.model.path):
        return None
    model, n = saved_clusterer(path), job.output.n_nearest
    if n > (k := len(model.cluster_centers_)):
        raise JobError(f"output.n_nearest is {n}, but {path} has only {k} clusters. Lower it.")
    for key in job.curate.searches if isinstance(model, kmeans_dask.KernelKMeans) else ():
        raise JobError(f"{path} has a kernel, which brings distinct rows together. Remove {key}.")
    compares_centres = {"drift", "share_drift", "changed_share"} & set(job.evaluate.checks)
    if job.output.incremental and compares_centres and getattr(model, "metric", 0) == "manhattan":
        remedy = "Check feature_drift instead, or remove output.incremental."
        raise JobError(f"The drift of the medians in {path} needs every row. {remedy}")
    return model


def has_same_features(model: Any, points: Points) -> bool:
    """Return whether a fitted model takes the columns of `points`, in whatever order."""
    if not hasattr(model, "feature_names_in_"):
        return model.n_features_in_ == points.n_features
    theirs = set(model.feature_names_in_)
    has_same_categories = set(categories_of(model.prepare)) == set(points.dataset.categories)
    return has_same_categories and theirs == set(points.feature_names or ())


def previous_model(history: History, points: Points) -> Any:
    """Return the model whose cluster numbers this run keeps, or None if there is none to use."""
    path = history.job.model.previous
    if path == "none" or (path == "latest" and history.latest() is None):
        return None
    try:
        model = saved_clusterer(history.folder.location if path == "latest" else path)
    except FormatError as error:
        remedy = "To number the clusters afresh, set model.previous: none."
        raise FormatError(f"{error} {remedy}") from error
    if has_same_features(model, points):
        return model
    if path != "latest":
        problem = f"model.previous: {path} was fitted on other features than {points.source.name}"
        remedy = "Select the same `columns`, or set it to none."
        raise DataError(f"{problem} has, so its cluster numbers cannot be kept. {remedy}")
    points.listener.warning("The previous run had other features, so cluster numbers start afresh.")
    return None


def warm_start(model: Any, previous: Any, points: Points) -> None:
    """Set the `init` of the unfitted `model` to the centres of `previous`, and its `n_init` to 1.

    `model` is left unchanged, with a notice, if `previous` is None, has another number of clusters,
    or has centres from which `points` has moved far away.
    """
    notice = points.listener.notice
    if previous is None or len(previous.cluster_centers_) != model.n_clusters:
        notice(f"No previous run has {model.n_clusters} clusters, so the start is `auto`.")
        return
    if _fits_no_longer(previous, points):
        notice("The previous centres do not fit the shifted input, so the start is `auto`.")
        return
    centres = getattr(previous, "representatives_", previous.cluster_centers_)
    if model.prepare and model.prepare.one_hot:  # This input may have other categories.
        import pandas

        centres = pandas.DataFrame(centres, columns=previous.center_names_)
    elif points.feature_names and hasattr(previous, "feature_names_in_"):
        places = {name: place for place, name in enumerate(previous.feature_names_in_)}
        centres = centres[:, [places[name] for name in points.feature_names]]
    if model.n_init > 1:
        notice("n_init has no effect in this run, since the previous centres are given.")
    model.set_params(init=centres, n_init=1)
    if model.min_improvement == "auto" and model.tol == defaults.TOL:
        least = auto_min_improvement(points.n_rows, points.n_features, model.n_clusters)
        model.set_params(min_improvement=least)


def _fits_no_longer(previous: Any, points: Points) -> bool:
    """Return whether the input has moved far from the previous centres, as when units change.

    A fit from such centres would merge some groups and split others.
    """
    try:
        # Given an inertia, `measure_input_drift` needs only column statistics. The fit reuses them.
        columns = kmeans_dask.measure_input_drift(previous, points, inertia=0)["columns"]
        if all(c["shift"] is not None and c["shift"] < _LARGE_SHIFT for c in columns):
            return False
        return bool(kmeans_dask.measure_drift(previous, points)["changed_share"] > _MANY_CHANGED)
    except (DataError, SettingError):  # The previous model's `prepare` cannot take these rows.
        return False


def fit(model: Any, points: Points, checkpoints: Checkpoints) -> int | None:
    """Fit the model. Return the iteration of the checkpoint that it resumed from, or None."""
    listener = points.listener

    def observe(state: FitState) -> None:
        checkpoints.offer(state)
        start = f"Initialisation {state.start + 1}, iteration" if model.n_init > 1 else "Iteration"
        if state.current.history:
            entry = state.current.history[-1]
            figures = f"inertia {entry.inertia:.8g}, shift {entry.shift:.3g}"
            listener.progress(f"{start} {entry.iteration}: {figures}")

    if resume := checkpoints.newest(listener):
        listener.notice(f"Resuming from iteration {resume.current.iteration}.")
        try:
            model.fit(points, callback=observe, resume=resume)
        except FormatError as error:
            listener.warning(f"Passing over the checkpoint, and starting afresh. {error}")
            checkpoints.clear()
            resume = None
    if resume is None:
        model.fit(points, callback=observe)
    listener.notice(describe_stop(base.model_of(model).record.solver_state))
    return resume.current.iteration if resume else None
