"""Checkpoints of a fit. Two files take turns, so that damage to one loses little."""

import re
import time

import kmeans_dask
from kmeans_dask import FitState, Listener
from kmeans_dask.errors import FormatError
from pipeline.runs.files import Folder

#: Work between checkpoints takes this many times as long as the last one did to write.
_WORK_PER_SAVE = 25
_OURS = re.compile(r"\.?[0-9a-f]{12}-[ab]\.npz(\..*\.partial)?")


class Checkpoints:
    """Only a run with the same `key` finds them."""

    def __init__(self, job_folder: Folder, key: str) -> None:
        self._folder = job_folder / "checkpoints"
        self._names = [f"{key}-a.npz", f"{key}-b.npz"]  # The next to be written comes first.
        self._unsaved: FitState | None = None
        self._due = 0.0

    def newest(self, listener: Listener) -> FitState | None:
        states = {}
        for name in set(self._names) & set(self._folder.names()):
            try:
                states[name] = kmeans_dask.load_state(self._folder.read(name))
            except FormatError as error:
                listener.warning(f"Passing over {self._folder.of(name)}. {error}")
        if not states:
            return None
        name = max(states, key=lambda n: (states[n].start, states[n].current.iteration))
        self._names.sort(key=name.__eq__)
        return states[name]

    def offer(self, state: FitState) -> None:
        self._unsaved = state
        if state.current.finished or not state.current.iteration or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._unsaved is not None:
            began = time.monotonic()
            self._folder.write(self._names[0], kmeans_dask.dump_state(self._unsaved))
            self._names.reverse()
            self._unsaved, ended = None, time.monotonic()
            self._due = ended + _WORK_PER_SAVE * (ended - began)

    def clear(self) -> None:
        """Remove this job's checkpoints, whatever their keys."""
        names = self._folder.names()
        for name in filter(_OURS.fullmatch, names):
            self._folder.remove(name)
        if names and self._folder.is_local and not self._folder.names():
            self._folder.fs.rmdir(self._folder.path)
