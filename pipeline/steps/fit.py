"""Fitting the job's model."""

import dataclasses
from typing import Any

import kmeans_dask
from kmeans_dask import FitState, Listener, Points
from kmeans_dask.errors import FormatError
from pipeline.config.schema import Job
from pipeline.events import RunListener
from pipeline.runs.checkpoints import Checkpoints
from pipeline.runs.history import History, find_model


def estimator_for(job: Job) -> Any:
    """Where k is yet to be chosen, it has the largest candidate."""
    model, kernel = job.model, job.features.nystroem
    k = max(model.n_clusters) if isinstance(model.n_clusters, list) else model.n_clusters
    settings: dict[str, Any] = model.model_dump(include={"n_init", "max_iter", "tol"}) | {
        "n_clusters": 1 if k == "auto" else k,
        "init": "auto" if model.init == "previous" else model.init,
        "scale": job.features.scale,
        "missing": job.input.missing,
        "random_state": job.seed,
    }
    if kernel:
        return kmeans_dask.KernelKMeans(**settings, **kernel.model_dump())
    if model.algorithm == "minibatch":
        settings["batch_size"] = model.batch_size
        return kmeans_dask.MiniBatchKMeans(**settings, metric=model.metric)
    return kmeans_dask.KMeans(**settings, metric=model.metric)


def choose(job: Job, model: Any, points: Points, listener: Listener) -> dict[str, Any] | None:
    """Set the model's k, if the job leaves it open."""
    wanted = job.model.n_clusters
    if isinstance(wanted, int):
        return None
    candidates = wanted if isinstance(wanted, list) else None
    choice = kmeans_dask.choose_k(points, candidates, estimator=model)
    listener.notice(f"Chose {choice.n_clusters} clusters, by the {choice.criterion}.")
    model.set_params(n_clusters=choice.n_clusters)
    return dataclasses.asdict(choice)


def previous_model(job: Job, history: History, points: Points, listener: Listener) -> Any:
    """The model that this run continues, if there is one and it has the same features."""
    latest, path = history.latest(), job.model.previous
    if job.model.path or path == "none" or (path == "latest" and latest is None):
        return None
    try:
        model = kmeans_dask.load_model(
            find_model(history.folder.location if path == "latest" else path)
        )
    except FormatError as error:
        raise FormatError(
            f"{error} To number the clusters afresh, set model.previous: none."
        ) from error
    theirs = set(getattr(model, "feature_names_in_", range(model.n_features_in_)))
    if theirs == set(points.feature_names or range(points.n_features)):
        return model
    listener.warning("The previous run had other features, so cluster numbers start afresh.")
    return None


def warm_start(model: Any, previous: Any, points: Points, listener: Listener) -> None:
    if previous is None or len(previous.cluster_centers_) != model.n_clusters:
        listener.notice(f"No previous run has {model.n_clusters} clusters, so the start is `auto`.")
        return
    centres = getattr(previous, "representatives_", previous.cluster_centers_)
    if points.feature_names:
        places = {name: place for place, name in enumerate(previous.feature_names_in_)}
        centres = centres[:, [places[name] for name in points.feature_names]]
    model.set_params(init=centres)


def fit(
    model: Any,
    points: Points,
    checkpoints: Checkpoints,
    resume: FitState | None,
    listener: RunListener,
) -> None:
    def observe(state: FitState) -> None:
        checkpoints.offer(state)
        start = f"Start {state.start + 1}, iteration" if model.n_init > 1 else "Iteration"
        if state.current.history:
            entry = state.current.history[-1]
            figures = f"inertia {entry.inertia:.8g}, shift {entry.shift:.3g}"
            listener.progress(f"{start} {entry.iteration}: {figures}")

    if resume:
        listener.notice(f"Resuming from iteration {resume.current.iteration}.")
    model.fit(points, callback=observe, resume=resume)
    if model.n_iter_ == model.max_iter and model.history_[-1].shift > 0:
        listener.notice(f"The fit stopped at max_iter, {model.max_iter} iterations.")
