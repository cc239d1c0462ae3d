"""Writing files and folders, on a file system or an object store."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from kmeans_dask.locations import filesystem, is_url


@contextlib.contextmanager
def new_file(location: str) -> Iterator[str]:
    """A path to fill. The file appears whole, also if two tasks write it. Its folder must exist."""
    if is_url(location):
        with tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder:
            yield (local := f"{folder}/file")
            fs, path = filesystem(location)
            fs.put_file(local, path)
        return
    draft = Path(location).with_name(f".{uuid.uuid4().hex[:8]}.partial")
    draft.touch()
    try:
        yield os.fspath(draft)
        draft.replace(location)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(location: str, parents: bool = False) -> None:
    if not is_url(location):
        Path(location).mkdir(parents=parents, exist_ok=True)


def remove_folder(location: str) -> None:
    """One that we made."""
    fs, path = filesystem(location)
    with contextlib.suppress(OSError):
        fs.rm(path, recursive=True)


def prove_writable(location: str) -> None:
    """Raise unless this process sees the same folder as the one that made it, and can write."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise FileNotFoundError(f"{location} does not exist there")
    trial = f"{path}/.{uuid.uuid4().hex}.trial"
    fs.pipe_file(trial, b"")
    fs.rm_file(trial)


#: A folder for work in progress. One that a kill has left can be known by this.
SCRATCH = re.compile(r"\.kmeans-dask-[0-9a-f]{12}\.partial")


def scratch_name() -> str:
    return f".kmeans-dask-{uuid.uuid4().hex[:12]}.partial"
