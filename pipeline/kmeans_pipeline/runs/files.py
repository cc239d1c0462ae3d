"""Reads and writes the small files in a job's folder, including checkpoints and a run's log."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kmeans_dask
from kmeans_dask.errors import FormatError
from kmeans_dask.events import Listener
from kmeans_dask.io import atomic, filesystems, listing, runs


class Folder:
    """A folder on a file system or an object store. It need not exist yet.

    `timeout` limits each request to an object store, in seconds. By default the limit is
    `kmeans-dask.timeout` in Dask's configuration.
    """

    def __init__(self, location: str, timeout: float | None = None) -> None:
        self.location, self.is_local = location, not filesystems.is_url(location)
        self.fs, self.path = filesystems.filesystem(location, timeout)
        self.name = self.path.rpartition("/")[2]

    def of(self, name: str) -> str:
        """Return the full path or URL of the entry `name` in this folder."""
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        """Return the sorted names of this folder's entries. A missing folder has none."""
        try:
            return sorted(listing.names_in(self.fs, self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(f"{self.path}/{name}"))

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file, or an empty dict if the file is missing or damaged."""
        return runs.read_json(self.fs, f"{self.path}/{name}")

    def write(self, name: str, data: bytes | str) -> None:
        """Write a file atomically: a reader sees the old content or the new, even after a crash."""
        data = data.encode() if isinstance(data, str) else data
        if not self.is_local:  # One request is atomic, and keeps to this folder's own timeout.
            self.fs.pipe_file(f"{self.path}/{name}", data)
            return
        atomic.make_folder(self.path, parents=True)
        with atomic.new_file(f"{self.path}/{name}") as path:
            Path(path).write_bytes(data)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, to_json(values, indent=1) + "\n")

    def remove(self, name: str) -> None:
        """Remove a file or a whole subfolder, if it exists. A symbolic link is not followed."""
        path = f"{self.path}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if self.is_local and (Path(path).is_symlink() or not Path(path).is_dir()):
                Path(path).unlink()
            else:
                self.fs.rm(path, recursive=True)

    def remove_entries(self, names: list[str]) -> None:
        """Remove the named entries in order, and then this folder if that has emptied it."""
        for name in names:
            self.remove(name)
        if names and self.is_local and not self.names():
            self.fs.rmdir(self.path)


def to_json(values: Any, indent: int | None = None) -> str:
    """Return `values` as strict JSON. NumPy arrays become lists, and NaN and infinity null."""
    text = json.dumps(values, default=lambda array: array.tolist())
    # Python writes NaN and Infinity as bare words. Reading the text back turns those into None.
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


#: A fit works this many times as long as the last checkpoint took to write before it writes the
#: next one. Checkpoints therefore take about 4% of its time at most.
_WORK_PER_CHECKPOINT = 25
#: The name of a checkpoint file, or of the temporary file that a killed write leaves.
_CHECKPOINT_NAME = re.compile(r"\.?[0-9a-f]{12}-[ab]\.npz(\..*\.partial)?")


class Checkpoints:
    """The saved states of an unfinished fit, from which a later run with the same `key` resumes.

    Two files are written in turn, so that a damaged one loses only the latest iterations.
    """

    def __init__(self, job_folder: Folder, key: str) -> None:
        self._folder = Folder(job_folder.of("checkpoints"))
        self._names = [f"{key}-a.npz", f"{key}-b.npz"]  # The first of these files is written next.
        self._unsaved: kmeans_dask.FitState | None = None
        self._next_write_time = 0.0

    def newest(self, listener: Listener) -> "kmeans_dask.FitState | None":
        """Return the most advanced saved state, or None. A damaged file gives only a warning."""
        states = {}
        for name in set(self._names) & set(self._folder.names()):
            try:
                states[name] = kmeans_dask.load_state(self._folder.read(name))
            except FormatError as error:
                listener.warning(f"Ignoring the checkpoint {self._folder.of(name)}. {error}")
        if not states:
            return None
        name = max(states, key=lambda n: (states[n].start, states[n].current.iteration))
        self._names.sort(key=name.__eq__)  # The next write must not replace the newest file.
        return states[name]

    def offer(self, state: "kmeans_dask.FitState") -> None:
        """Take a fit's latest state, and save it unless the previous save was too recent.

        The first and the last state of each initialisation are always saved. `flush` saves a state
        that is still waiting.
        """
        self._unsaved = state
        is_first_or_last = state.current.finished or not state.current.iteration
        if is_first_or_last or time.monotonic() >= self._next_write_time:
            self.flush()

    def flush(self) -> None:
        """Save the latest offered state now, if it is not saved yet."""
        if self._unsaved is not None:
            began = time.monotonic()
            self._folder.write(self._names[0], kmeans_dask.dump_state(self._unsaved))
            self._names.reverse()
            self._unsaved, ended = None, time.monotonic()
            self._next_write_time = ended + _WORK_PER_CHECKPOINT * (ended - began)

    def clear(self) -> None:
        """Remove all of the job's checkpoints, including those with another key."""
        self._folder.remove_entries([*filter(_CHECKPOINT_NAME.fullmatch, self._folder.names())])


class Journal(Listener):
    """A listener that writes each message to the run's run.log, and passes it on to `listener`.

    It also collects the run's warnings and the time of each stage, for the manifest and the report.
    """

    def __init__(self, folder: Folder, listener: Listener) -> None:
        self.warnings: list[str] = []
        self.timings: dict[str, float] = {}
        self._folder, self._listener = folder, listener
        self._remote_log = bytearray()  #: The whole log, if the folder is on an object store.

    def record_progress(self, line: str) -> None:
        """Add a line from `watch` to run.log, and save the log if that is possible."""
        self.record("INFO", f"{line}.")
        self.try_flush()

    def notice(self, message: str) -> None:
        self.record("INFO", message)
        self._listener.notice(message)

    def warning(self, message: str) -> None:
        self.warnings.append(message)
        self.record("WARNING", message)
        self._listener.warning(message)

    def progress(self, message: str) -> None:
        self.record("INFO", message)
        self._listener.progress(message)

    def record(self, level: str, message: str) -> None:
        """Add a line to run.log, without showing it to the user."""
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        line = f"{timestamp} {level} {message}\n".encode(errors="backslashreplace")
        if not self._folder.is_local:
            self._remote_log += line
            return
        # The log must not stop the run. If the disk is full, writing the results will report it.
        with contextlib.suppress(OSError), Path(self._folder.path, "run.log").open("ab") as file:
            file.write(line)

    def flush(self) -> None:
        """Upload run.log if the run's folder is on an object store, which cannot append to a file.

        On a local disk this does nothing, because each line is written at once.
        """
        if self._remote_log:
            self._folder.write("run.log", bytes(self._remote_log))

    def try_flush(self) -> None:
        """Flush, and ignore a failure. The log must neither stop a run nor hide its error."""
        with contextlib.suppress(OSError):
            self.flush()

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce the stage `name`, time the `with` block, and then save the log."""
        self.progress(f"Stage: {name}")
        began = time.perf_counter()
        yield
        self.timings[name] = round(time.perf_counter() - began, 3)
        self.flush()
