"""What a fit reports as it runs. Progress bars, history and checkpoints all read these.

A fit's state as bytes: an uncompressed NumPy archive, whose CRCs expose damage.
"""

import dataclasses
import io
import json
import zipfile
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import FormatError
from kmeans_dask.io.versions import FORMAT_VERSION, check_version

#: Centres are kept for plots, up to 128 kB an iteration.
_MOST_VALUES_IN_HISTORY = 2**14
#: Begins the stored names of a structure's arrays.
_STRUCTURE = "structure_"


@dataclass(frozen=True, eq=False)
class Iteration:
    """One entry of `history_`."""

    iteration: int
    inertia: float  #: Of this iteration's assignment, about the new means or the old medians.
    shift: float  #: The sum of the centres' squared moves.
    centres: Array | None  #: Left out when they are large.


@dataclass(frozen=True, eq=False)
class SolverState:
    """One start's path so far."""

    initial: Array
    centres: Array
    history: tuple[Iteration, ...] = ()  #: After `partial_fit`, only the latest iterations.
    finished: bool = False
    #: What the assigner has besides the centres. In a fitted model, the assigner alone holds it.
    structure: dict[str, Array] = field(default_factory=dict)

    @property
    def iteration(self) -> int:
        return self.history[-1].iteration if self.history else 0

    def advance(
        self, centres: Array, inertia: float, shift: float, finished: bool
    ) -> "SolverState":
        kept = centres if centres.size <= _MOST_VALUES_IN_HISTORY else None
        entry = Iteration(self.iteration + 1, inertia, shift, kept)
        return SolverState(self.initial, centres, (*self.history, entry), finished, self.structure)

    def reordered(self, order: Array) -> "SolverState":
        history = tuple(
            entry if entry.centres is None else replace(entry, centres=entry.centres[order])
            for entry in self.history
        )
        return SolverState(self.initial[order], self.centres[order], history, self.finished)

    def to_arrays(self) -> dict[str, Array]:
        path = [entry.centres for entry in self.history if entry.centres is not None]
        arrays = {
            "initial": self.initial,
            "centres": self.centres,
            "history": np.array([(e.inertia, e.shift) for e in self.history]).reshape(-1, 2),
            "path": np.array(path).reshape(-1, *self.centres.shape),
            "finished": np.array(self.finished),
        } | {_STRUCTURE + name: values for name, values in self.structure.items()}
        if self.iteration > len(self.history):
            arrays["iterations"] = np.array([entry.iteration for entry in self.history])
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "SolverState":
        path = arrays["path"]
        numbers = arrays.get("iterations", range(1, len(arrays["history"]) + 1))
        history = tuple(
            Iteration(int(numbers[i]), float(inertia), float(shift), path[i] if len(path) else None)
            for i, (inertia, shift) in enumerate(arrays["history"])
        )
        structure = {
            name.removeprefix(_STRUCTURE): values
            for name, values in arrays.items()
            if name.startswith(_STRUCTURE)
        }
        finished = bool(arrays.get("finished", 1))
        return cls(arrays["initial"], arrays["centres"], history, finished, structure)


@dataclass(frozen=True)
class Origin:
    """What a state was made from."""

    seed: int
    max_iter: int
    facts: dict[str, str]  #: Settings and digests, which a fit must share to go on from the state.


@dataclass(frozen=True, eq=False)
class FitState:
    """All that a fit needs to go on. `fit(callback=)` receives these; `fit(resume=)` takes one."""

    start: int  #: Which of the `n_init` starts is running, from 0.
    current: SolverState
    best: SolverState | None = None  #: The best of the earlier starts.
    best_inertia: float = float("inf")
    origin: Origin | None = None  #: States of release 0.1.0 have none.


_DAMAGE = zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, OSError, RuntimeError


def dump_state(state: FitState) -> bytes:
    """A state from `fit(callback=)` as bytes to store, which `load_state` reads."""
    arrays: dict[str, Any] = {"format": FORMAT_VERSION, "start": state.start}
    arrays["best_inertia"] = state.best_inertia
    if state.origin:
        arrays["origin"] = json.dumps(dataclasses.asdict(state.origin))
    for name, solver_state in (("current", state.current), ("best", state.best)):
        if solver_state is not None:
            arrays |= {f"{name}.{key}": value for key, value in solver_state.to_arrays().items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def load_state(data: bytes) -> FitState:
    """The state for `fit(resume=)`, from the bytes of `dump_state`. Damage raises `FormatError`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        arrays = {name: np.load(io.BytesIO(raw), allow_pickle=False) for name, raw in files.items()}
        check_version(int(arrays["format"]), "The checkpoint")
        parts: dict[str, dict[str, Any]] = {}
        for name, array in arrays.items():
            owner, _, key = name.rpartition(".")
            parts.setdefault(owner, {})[key] = array
        start = int(arrays["start"])
        best = SolverState.from_arrays(parts["best"]) if start else None
        current = SolverState.from_arrays(parts["current"])
        origin = Origin(**json.loads(str(arrays["origin"]))) if "origin" in arrays else None
        return FitState(start, current, best, float(arrays["best_inertia"]), origin)
    except FormatError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"The checkpoint is damaged ({error}).") from error
