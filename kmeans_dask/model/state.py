"""The state that a running fit reports, and its conversion to and from checkpoint bytes.

Progress bars, `history_` and checkpoints all read these states. A checkpoint is an uncompressed
NumPy archive, whose CRC checksums reveal damage.
"""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import FormatError
from kmeans_dask.io.migrations import FORMAT_VERSION, check_version, upgrade_checkpoint
from kmeans_dask.model.assigners import Assigner, NearestCentre, Offsets, Tree

#: The history keeps the centres for plots, but only if they take at most 128 kB an iteration.
_MAX_VALUES_IN_HISTORY = 2**14
#: The prefix of the names under which the arrays of `SolverState.structure` are stored.
_STRUCTURE = "structure_"
#: Why a fit stopped: its name in metrics.json, and the end of the sentence "The fit stopped…".
STOP_REASONS = {
    "converged": "because no centre moved any more",
    "tol": "because the centres moved less than the tolerance, tol",
    "min_improvement": "because the inertia fell by less than min_improvement",
    "stalled": "because the inertia no longer fell",
    "max_iter": "at max_iter, while its centres still moved",
}


@dataclass(frozen=True, eq=False)
class Iteration:
    """The result of one iteration, and one entry of an estimator's `history_`."""

    iteration: int  #: The iteration's number, from 1.
    #: The inertia of this iteration's labels, about the new means or the old medians.
    inertia: float
    shift: float  #: The sum of the squared distances that the centres moved.
    centres: Array | None  #: The centres after the iteration, or None if they are large.


@dataclass(frozen=True, eq=False)
class SolverState:
    """A solver's progress from one initialisation. Its centres are in the transformed space."""

    initial: Array  #: The centres that the initialisation gave.
    centres: Array  #: The centres after the latest iteration.
    history: tuple[Iteration, ...] = ()  #: After `partial_fit`, only the latest iterations.
    finished: bool = False
    #: The tree or the offsets, as in `Assigner.structure`. A fitted model has them in its assigner.
    structure: dict[str, Array] = field(default_factory=dict)
    #: In a fit with momentum, the centres to which the next iteration assigns the rows.
    lookahead: Array | None = None
    #: The inertia at the initial centres, if the first iteration found it.
    initial_inertia: float = np.inf
    #: In the result of a fit, a key of `STOP_REASONS`. It is not stored.
    stop_reason: str | None = None

    @property
    def iteration(self) -> int:
        """The number of iterations that have been completed."""
        return self.history[-1].iteration if self.history else 0

    @property
    def assigner_type(self) -> type[Assigner]:
        """The type of assigner that labels rows for this state. Checkpoints do not name it."""
        structured = Tree if "n_probe" in self.structure else Offsets
        return structured if self.structure else NearestCentre

    def advance(self, centres: Array, inertia: float, shift: float) -> "SolverState":
        """Return the state after one more iteration, which gave these results.

        `shift` is the sum of the squared distances that the centres moved.
        """
        kept = centres if centres.size <= _MAX_VALUES_IN_HISTORY else None
        entry = Iteration(self.iteration + 1, inertia, shift, kept)
        return replace(self, centres=centres, history=(*self.history, entry))

    def history_after(self, change: Callable[[Array], Array]) -> tuple[Iteration, ...]:
        """Return the history with `change` applied to the centres of each iteration."""
        return tuple(
            entry if entry.centres is None else replace(entry, centres=change(entry.centres))
            for entry in self.history
        )

    def reordered(self, order: Array) -> "SolverState":
        """Return a copy of a fit's result in which cluster `order[i]` has the number i."""
        history = self.history_after(lambda centres: centres[order])
        initial, centres = self.initial[order], self.centres[order]
        return replace(self, initial=initial, centres=centres, history=history, structure={})

    def to_arrays(self) -> dict[str, Array]:
        """Return this state as the named arrays that models and checkpoints store."""
        path = [entry.centres for entry in self.history if entry.centres is not None]
        arrays = {"initial": self.initial, "centres": self.centres}
        arrays["history"] = np.array([(e.inertia, e.shift) for e in self.history]).reshape(-1, 2)
        arrays["path"] = np.array(path).reshape(-1, *self.centres.shape)
        arrays["finished"] = np.array(self.finished)
        arrays |= {_STRUCTURE + name: values for name, values in self.structure.items()}
        if self.iteration > len(self.history):
            arrays["iterations"] = np.array([entry.iteration for entry in self.history])
        if self.lookahead is not None:
            arrays["lookahead"] = self.lookahead
        if self.initial_inertia < np.inf:
            arrays["initial_inertia"] = np.array(self.initial_inertia)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "SolverState":
        """Rebuild a state from stored arrays, after `migrations` has added the optional ones."""
        path, numbers = arrays["path"], arrays["iterations"]
        history = tuple(
            Iteration(int(numbers[i]), float(inertia), float(shift), path[i] if len(path) else None)
            for i, (inertia, shift) in enumerate(arrays["history"])
        )
        finished, structure = bool(arrays["finished"]), _with_prefix(arrays, _STRUCTURE)
        later = arrays["lookahead"], float(arrays["initial_inertia"])
        return cls(arrays["initial"], arrays["centres"], history, finished, structure, *later)


def describe_stop(state: SolverState) -> str:
    """Return a sentence that says why the fit that gave this result stopped."""
    iterations = f"{state.iteration} iteration{'s' * (state.iteration != 1)}"
    return f"The fit stopped after {iterations}, {STOP_REASONS[str(state.stop_reason)]}."


def _with_prefix(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """Return the arrays whose names begin with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class FitProvenance:
    """The settings and the data of the fit that made a state. Checkpoints store the field names."""

    seed: int
    max_iter: int
    facts: dict[str, str]  #: Settings and data digests that must match for a fit to resume.


@dataclass(frozen=True, eq=False)
class FitState:
    """A snapshot of a running fit, from which the fit can be resumed.

    `fit(callback=...)` passes these states to the callback, and `fit(resume=...)` takes one.
    `dump_state` and `load_state` convert a state to and from bytes.

    Attributes
    ----------
    start : int
        Which of the `n_init` initialisations is running, counted from 0.
    current : SolverState
        The progress from that initialisation: `iteration` (the number completed), `centres`,
        `initial` (the first centres), `history` and `finished`. The centres are in the space
        where distances are measured, which is after any scaling or kernel.
    best : SolverState or None, default=None
        The best result of the earlier initialisations, or None during the first.
    best_inertia : float, default=inf
        The inertia of `best`.
    origin : object or None, default=None
        The fit's seed and settings, and digests of its data, which `fit(resume=...)` checks.
        It is None in checkpoints from release 0.1.0.

    Examples
    --------
    >>> from kmeans_dask import KMeans
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> states = []
    >>> model = KMeans(2, init=[[0.0], [1.0]]).fit(X, callback=states.append)
    >>> [state.current.iteration for state in states]
    [0, 1, 2, 3]
    >>> model.fit(X, resume=states[1]).inertia_
    1.0
    """

    start: int
    current: SolverState
    best: SolverState | None = None
    best_inertia: float = float("inf")
    origin: FitProvenance | None = None


def dump_state(state: FitState) -> bytes:
    """Convert the state of a running fit to bytes, to be stored as a checkpoint.

    Parameters
    ----------
    state : FitState
        A state that `fit(callback=...)` passed to its callback.

    Returns
    -------
    bytes
        An uncompressed NumPy archive without pickled objects, which `load_state` reads.

    Examples
    --------
    >>> from pathlib import Path
    >>> from kmeans_dask import KMeans, dump_state
    >>> def save_checkpoint(state):
    ...     Path("checkpoint.npz").write_bytes(dump_state(state))
    >>> model = KMeans(2).fit([[0.0], [1.0], [10.0], [11.0]], callback=save_checkpoint)
    >>> Path("checkpoint.npz").exists()
    True
    """
    arrays: dict[str, Any] = {"format": FORMAT_VERSION, "start": state.start}
    arrays["best_inertia"] = state.best_inertia
    if state.origin:
        arrays["origin"] = json.dumps(asdict(state.origin))
    for name, solver_state in (("current", state.current), ("best", state.best)):
        if solver_state is not None:
            arrays |= {f"{name}.{key}": value for key, value in solver_state.to_arrays().items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


#: The errors that reading a damaged archive can raise.
_DAMAGE = zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, OSError, RuntimeError


def load_state(data: bytes) -> FitState:
    """Read the state of a fit from a checkpoint, to pass to `fit(resume=...)`.

    Parameters
    ----------
    data : bytes
        The result of `dump_state`, from this release or an earlier one.

    Returns
    -------
    FitState
        The state that was stored.

    Raises
    ------
    FormatError
        If the checkpoint is damaged, or comes from a newer release.

    Examples
    --------
    >>> from kmeans_dask import KMeans, dump_state, load_state
    >>> X = [[0.0], [1.0], [10.0], [11.0]]
    >>> checkpoints = []
    >>> model = KMeans(2).fit(X, callback=lambda state: checkpoints.append(dump_state(state)))
    >>> KMeans(2).fit(X, resume=load_state(checkpoints[0])).inertia_
    1.0
    """
    try:
        # Reading each file whole makes `zipfile` verify its checksum.
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        arrays = {name: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in files.items()}
        check_version(int(arrays["format"]), "The checkpoint")
        arrays = upgrade_checkpoint(arrays)
        start = int(arrays["start"])
        best = SolverState.from_arrays(_with_prefix(arrays, "best.")) if start else None
        current = SolverState.from_arrays(_with_prefix(arrays, "current."))
        fields = json.loads(str(arrays["origin"]))
        origin = None if fields is None else FitProvenance(**fields)
        return FitState(start, current, best, float(arrays["best_inertia"]), origin)
    except FormatError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"The checkpoint is damaged ({error}).") from error
