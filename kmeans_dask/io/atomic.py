"""Atomic writing of files and folders, on a file system or an object store.

Every result is written as a draft under a temporary name, verified by its caller, synced to disk,
and then published under its real name. So a reader never sees half a result.
"""

import collections
import contextlib
import ctypes
import errno
import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kmeans_dask.backends.reference.arrays import ceil_div
from kmeans_dask.io.filesystems import absolute, filesystem, is_url
from kmeans_dask.settings import thread_pool

#: The name of a scratch folder. It identifies those that a killed process has left behind.
SCRATCH = re.compile(r"\.kmeans-dask-[0-9a-f]{12}\.partial")
#: The errors of a full disk, an exceeded quota and a limit on the size of a file.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: Copies or deletions that are in flight at once: the size of botocore's pool of connections.
_PARALLEL_REQUESTS = 10
#: Linux's constants for renameat2.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def scratch_name() -> str:
    """Return a new random name for a scratch folder."""
    return f".kmeans-dask-{uuid.uuid4().hex[:12]}.partial"


@contextlib.contextmanager
def new_file(location: str, sync: bool = True) -> Iterator[str]:
    """Yield a local path to write, and then publish that file atomically at `location`.

    The parent folder must exist. Two tasks may safely write the same file. A cache can pass
    `sync=False` to skip the sync to disk. Files in a scratch folder are never synced. The error for
    a full disk names the folder, which the errors of Python's and Arrow's `write` do not.
    """
    if is_url(location):
        with tempfile.TemporaryDirectory(prefix="kmeans-dask-") as folder:
            with new_file(local := f"{folder}/file", sync=False) as local_draft:
                yield local_draft
            fs, path = filesystem(location)
            fs.put_file(local, path)
        return
    draft = Path(location).with_name(f".{Path(location).name}.{uuid.uuid4().hex[:8]}.partial")
    draft.touch()
    try:
        yield os.fspath(draft)
        _publish_on_disk(draft, Path(location), sync)
    except OSError as error:
        if error.errno not in DISK_FULL or error.filename:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(draft.parent)) from error
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_output(location: str) -> Iterator[str]:
    """Yield a location at which workers can write a file or a folder, and then publish that.

    The draft's parent is a scratch folder for the caller's use. The caller must have checked that
    whatever is at `location` may be replaced. If the block raises, it is left unchanged.
    """
    parent, _, name = (location := absolute(location)).rpartition("/")
    drafts = f"{parent}/.{name}.kmeans-dask"
    make_folder(scratch := f"{drafts}/{scratch_name()}", parents=True)
    try:
        yield (draft := f"{scratch}/{name}")
        if is_url(location):
            _publish_on_object_store(draft, location)
        else:
            _publish_on_disk(Path(draft), Path(location), sync=True)
    except BaseException:
        remove_folder(scratch)
        if not is_url(location):
            with contextlib.suppress(OSError):
                Path(drafts).rmdir()
        raise
    remove_folder(drafts)  # This includes the drafts of earlier writes that were killed.


def _publish_on_disk(draft: Path, target: Path, sync: bool) -> None:
    """Rename a draft file or folder to `target`, and replace whatever is there.

    With `sync`, the content and the new name are flushed to disk, unless `target` lies in a scratch
    folder.
    """
    sync = sync and not SCRATCH.search(str(target))
    if sync:
        for path in [*draft.rglob("*"), draft]:
            sync_to_disk(path)
    if draft.is_dir() and target.exists():
        _exchange(draft, target)
    else:
        draft.replace(target)
    if sync:
        sync_to_disk(target.parent)


def _exchange(draft: Path, target: Path) -> None:
    """Replace a folder by a draft, which a plain rename cannot do. Linux swaps them in one step."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    earlier = Path(f"{draft.parent}.earlier")  # macOS and NFS need two steps.
    try:
        target.rename(earlier)
        draft.rename(target)
    finally:
        if not target.exists():
            earlier.rename(target)


def sync_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # CIFS and some FUSE mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _publish_on_object_store(draft: str, location: str) -> None:
    """Copy a draft file or folder to `location`, so that an earlier Zarr group stays readable.

    Only one object can be replaced at a time. The new chunks have other keys than the earlier ones
    (see `new_group`), so they go first. Each array's zarr.json follows, and the group's comes last.
    Until the earlier files are deleted, a marker file says that kmeans-dask has not finished
    writing the folder.
    """
    (fs, target), source = filesystem(location), filesystem(draft)[1]
    sizes = file_sizes(draft)

    def copy(name: str) -> None:
        paths = f"{source}/{name}".rstrip("/"), f"{target}/{name}".rstrip("/")
        fs.cp_file(*paths, size=sizes[name])

    def delete(name: str) -> None:
        fs.rm_file(f"{target}/{name}")

    if not sizes:
        raise FileNotFoundError(f"{draft} was removed before it was published. Try again.")
    if "" in sizes:  # A single file.
        copy("")
        return
    earlier, marker = file_sizes(location).keys(), _marker_of(location)
    members = sorted({name.partition("/")[0] for name in (*sizes, *earlier, marker)})
    metadata = {name for name in sizes if name.endswith("zarr.json")}
    try:
        fs.pipe_file(f"{target}/{marker}", json.dumps(members).encode())
        in_parallel(copy, sizes.keys() - metadata)
    except BaseException:
        with contextlib.suppress(OSError):  # If this fails too, the next write cleans up.
            in_parallel(delete, sizes.keys() - earlier)
            in_parallel(delete, {marker} - earlier)
        raise
    in_parallel(copy, metadata - {"zarr.json"})
    in_parallel(copy, metadata & {"zarr.json"})
    in_parallel(delete, earlier - {*sizes, marker})
    delete(marker)
    # Azure's hierarchical stores have real folders, and would keep the marker's.
    remove_folder(f"{location}/{marker}".rpartition("/")[0])


def in_parallel(request: Callable[[str], Any], names: Iterable[str]) -> list[Any]:
    """Return the result of `request` for each name, in their sorted order, from many threads."""
    with thread_pool(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, sorted(names)))


def _marker_of(location: str) -> str:
    """Return the relative path of the marker that says a folder's publication is unfinished.

    It looks like a damaged partition file, so that other programs refuse an unfinished table.
    """
    return f"unfinished/kmeans-dask{Path(location).suffix}"


def unfinished_members(location: str) -> set[str]:
    """Return the names of the entries that belong to an unfinished write of a remote folder.

    They come from the marker file that kmeans-dask keeps in the folder while it copies a result
    there, and cover the old result and the new one. The set is empty if there is no marker, or the
    folder is local.
    """
    fs, path = filesystem(location)
    marker = f"{path}/{_marker_of(location)}"
    return set(json.loads(fs.cat_file(marker))) if is_url(location) and fs.isfile(marker) else set()


def file_sizes(location: str) -> dict[str, int]:
    """Return the size of each file, by its path below `location`. A single file has the path ""."""
    fs, path = filesystem(location)
    found = fs.find(path, detail=True).items()
    return {name.removeprefix(path).lstrip("/"): details["size"] for name, details in found}


def lacks_chunks(group: str) -> bool:
    """Return whether a Zarr group that kmeans-dask wrote has lost a chunk or array metadata.

    Such groups store every chunk, so it is enough to count the files.
    """
    fs, path = filesystem(group)
    names = file_sizes(group)
    n_files = collections.Counter(name.partition("/")[0] for name in names if "/" in name)

    def is_whole(array: str) -> bool:
        if f"{array}/zarr.json" not in names:
            return False
        metadata: Any = json.loads(fs.cat_file(f"{path}/{array}/zarr.json"))
        sides = metadata["shape"], metadata["chunk_grid"]["configuration"]["chunk_shape"]
        return n_files[array] > math.prod(map(ceil_div, *sides))

    return not all(in_parallel(is_whole, n_files))


def make_folder(location: str, parents: bool = False) -> None:
    """Create a local folder if it is absent. An object store needs no folders."""
    if not is_url(location):
        Path(location).mkdir(parents=parents, exist_ok=True)


def remove_folder(location: str) -> None:
    """Remove a folder that kmeans-dask made, with all its content. Errors are ignored."""
    fs, path = filesystem(location)
    with contextlib.suppress(OSError):
        fs.rm(path, recursive=True)


def prove_writable(location: str) -> None:
    """Raise unless this process can see an existing folder, and can write in it."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise FileNotFoundError(f"{location} does not exist there")
    trial = f"{path}/.{uuid.uuid4().hex}.trial"
    fs.pipe_file(trial, b"")
    fs.rm_file(trial)
