"""Fitting the job's model."""

import logging
from typing import Any

import kmeans_dask
from kmeans_dask import FitState, Points
from pipeline.config.schema import Job
from pipeline.runs.checkpoints import Checkpoints

log = logging.getLogger("kmeans_dask")


def estimator_for(job: Job) -> Any:
    model = job.model
    return kmeans_dask.KMeans(
        model.n_clusters,
        init=model.init,
        n_init=model.n_init,
        max_iter=model.max_iter,
        tol=model.tol,
        metric=model.metric,
        scale=job.features.scale,
        missing=job.input.missing,
        random_state=job.seed,
    )


def fit(model: Any, points: Points, checkpoints: Checkpoints, resume: FitState | None) -> None:
    def observe(state: FitState) -> None:
        checkpoints.offer(state)
        start = f"Start {state.start + 1}, iteration" if model.n_init > 1 else "Iteration"
        if state.current.history:
            entry, extra = state.current.history[-1], {"progress": True}
            message = "%s %d: inertia %.8g, shift %.3g"
            log.info(message, start, entry.iteration, entry.inertia, entry.shift, extra=extra)

    if resume:
        log.info("Resuming from iteration %d.", resume.current.iteration)
    model.fit(points, callback=observe, resume=resume)
    if model.n_iter_ == model.max_iter and model.history_[-1].shift > 0:
        log.info("The fit stopped at max_iter, %d iterations.", model.max_iter)
