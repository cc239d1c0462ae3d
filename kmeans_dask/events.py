"""What a fit reports as it runs. Progress bars, history and checkpoints all read these."""

from dataclasses import dataclass

from kmeans_dask.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Iteration:
    """One entry of `history_`."""

    iteration: int
    inertia: float  #: Of this iteration's assignment, about the centres that it led to.
    shift: float  #: The sum of the centres' squared moves.
    centres: Array | None  #: Left out when they are large.


@dataclass(frozen=True, eq=False)
class Descent:
    """One start's path so far."""

    initial: Array
    centres: Array
    history: tuple[Iteration, ...] = ()
    finished: bool = False

    @property
    def iteration(self) -> int:
        return len(self.history)

    def advance(self, centres: Array, inertia: float, shift: float, finished: bool) -> "Descent":
        kept = centres if centres.size <= _MOST_VALUES_IN_HISTORY else None
        entry = Iteration(self.iteration + 1, inertia, shift, kept)
        return Descent(self.initial, centres, (*self.history, entry), finished)


_MOST_VALUES_IN_HISTORY = 2**14


@dataclass(frozen=True, eq=False)
class FitState:
    """All that a fit needs to go on. `fit(callback=)` receives these; `fit(resume=)` takes one."""

    start: int  #: Which of the `n_init` starts is running, from 0.
    current: Descent
    best: Descent | None = None  #: The best of the earlier starts.
    best_inertia: float = float("inf")
