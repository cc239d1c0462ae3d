"""A folder on a file system or an object store.

Checkpoints of a fit. Two files take turns, so that damage to one loses little.
"""

import contextlib
import json
import math
import re
import time
from pathlib import Path
from typing import Any

import kmeans_dask
from kmeans_dask import FitState, Listener
from kmeans_dask.errors import FormatError
from kmeans_dask.io.atomic import make_folder, new_file
from kmeans_dask.io.filesystems import filesystem, is_url


class Folder:
    def __init__(self, location: str, timeout: float | None = None) -> None:
        """`timeout` limits each wait on an object store, in place of the configured limit."""
        self.location, self.is_local = location, not is_url(location)
        self.fs, self.path = filesystem(location, timeout)
        self.name = self.path.rpartition("/")[2]

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.of(name))

    def of(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        try:
            entries = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(f"{self.path}/{name}"))

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if it is absent or not JSON."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return found if isinstance(found := json.loads(self.read(name)), dict) else {}
        return {}

    def write(self, name: str, data: bytes | str) -> None:
        """A reader sees the old content or the new, also after a crash."""
        data = data.encode() if isinstance(data, str) else data
        if not self.is_local:  # One request, within this folder's own time limit.
            self.fs.pipe_file(f"{self.path}/{name}", data)
            return
        make_folder(self.path, parents=True)
        with new_file(f"{self.path}/{name}") as path:
            Path(path).write_bytes(data)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, to_json(values, indent=1) + "\n")

    def remove(self, name: str) -> None:
        path = f"{self.path}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if self.is_local and (Path(path).is_symlink() or not Path(path).is_dir()):
                Path(path).unlink()
            else:
                self.fs.rm(path, recursive=True)


def to_json(values: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(values), indent=indent)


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
