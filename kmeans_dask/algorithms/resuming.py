"""Whether a state belongs to a fit, so that the fit may go on from it."""

import numpy as np

from kmeans_dask.algorithms.profile import profile
from kmeans_dask.algorithms.sampling import Draw, draw
from kmeans_dask.errors import FormatError
from kmeans_dask.exact.sparse import arrays_of
from kmeans_dask.model.progress import FitState
from kmeans_dask.runtime.steps import digest_of, digests
from kmeans_dask.runtime.view import View

#: Moments notice a changed value, but not values that have changed places. A few rows do.
_WITNESS_ROWS = 64
#: Facts that are digests, which would tell a reader nothing, and the words for a difference.
_DIFFERENCES = {
    "init": "another init",
    "rows": "other data",
    "steps": "other data, or another scale, metric or kernel",
    "moments": "other data",
}


def witness_draw(raw: View) -> Draw:
    """Expect it before the first read, and it needs none of its own."""
    return Draw.uniform(raw, _WITNESS_ROWS, seed=0, reusable=True)


def data_facts(view: View) -> dict[str, str]:
    """Digests of the rows and their steps. Neither the chunks nor the rows' type changes them."""
    moments, witnesses = profile(view).weighted, draw(view.raw, witness_draw(view.raw))
    values = (array.astype(np.float64) for array in arrays_of(witnesses.rows))
    return {
        "rows": digest_of(witnesses.indices.tolist(), *values),
        "steps": digest_of(*digests(view.steps)),
        "moments": digest_of(view.n_rows, moments.weight, moments.mean, moments.squares),
    }


def check_facts(theirs: dict[str, str], ours: dict[str, str]) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            plain = f"{name}={theirs.get(name)}, and this one has {name}={value}"
            raise foreign_state(f"a fit with {_DIFFERENCES.get(name, plain)}")


def check_centres(state: FitState, k: int, width: int) -> None:
    """This is all that can be asked of a state that has no origin."""
    for descent in filter(None, (state.current, state.best)):
        for centres in (descent.initial, descent.centres):
            if centres.shape != (k, width):
                raise foreign_state(f"a fit with centres of shape {centres.shape}, not {k, width}")
            if not np.isfinite(centres).all():
                raise foreign_state("a fit whose centres are not finite")


def foreign_state(source: str) -> FormatError:
    return FormatError(
        f"The state to resume comes from {source}. "
        "Use that fit's data and settings, or start afresh without `resume`."
    )
