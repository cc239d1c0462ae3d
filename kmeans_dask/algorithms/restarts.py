"""A whole fit: several starts, each descended, and the best one kept."""

from collections.abc import Callable, Iterator

from kmeans_dask.algorithms.geometry import Geometry, Outcome, Passes
from kmeans_dask.chunked.points import Points
from kmeans_dask.events import Descent, FitState
from kmeans_dask.numerics.arrays import Array


def best_of_starts(
    points: Points,
    geometry: Geometry,
    n_init: int,
    seed: Callable[[int], Array],
    descend: Callable[[Passes, FitState], Iterator[Descent]],
    report: Callable[[FitState], None],
    resume: FitState | None,
) -> tuple[Descent, Outcome]:
    """Every state that is reported can be given back as `resume`, for the same result."""
    best, inertia = (resume.best, resume.best_inertia) if resume else (None, float("inf"))
    outcome = None
    for start in range(resume.start if resume else 0, n_init):
        if resume and resume.start == start:
            state = resume
        else:
            initial = seed(start)
            state = FitState(start, Descent(initial, initial), best, inertia)
            report(state)
        passes = geometry.passes(points, state.current.centres)
        for descent in descend(passes, state):
            state = FitState(start, descent, best, inertia)
            report(state)
        found = passes.measure(state.current.centres, labels=points.in_memory)
        if best is None or found.inertia < inertia:
            best, inertia, outcome = state.current, found.inertia, found
    assert best is not None
    if outcome is None:  # The best start ended before the fit was resumed.
        outcome = geometry.passes(points, best.centres).measure(best.centres, points.in_memory)
    return best, outcome
