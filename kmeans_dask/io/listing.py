"""Listing the files under a path, a folder or a glob.

fsspec's own walk does not follow linked folders, and passes over those that it cannot read.
Here a link is followed, and whatever cannot be listed is an error.

A digest of all the files under some paths, such as those of a saved model.
"""

import contextlib
import fnmatch
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kmeans_dask.errors import DataError, InputNotReadyError
from kmeans_dask.io.filesystems import (
    FileVersion,
    Location,
    absolute,
    filesystem,
    is_http,
    is_url,
    wait_for_new_times,
)
from kmeans_dask.io.manifest import Manifest, digest_files

#: What Spark, Hadoop and Arrow pass over. A name with = is a partition's folder.
_HIDDEN = re.compile(r"\..*|_[^=]*")
#: The name of one version of an Iceberg table's metadata.
ICEBERG_METADATA = re.compile(r"(?:v?(\d+))?.*\.metadata\.json")

#: By name, whether each entry of a folder is itself a folder.
_Entries = dict[str, bool]


class Listing(NamedTuple):
    root: str  #: The folder itself, the folder of a single file, or the fixed part of a glob.
    files: dict[str, FileVersion]  #: By their paths below the root, in natural order.


def list_input(location: str) -> Listing:
    """List the files that may hold an input's rows. Hidden ones are left out.

    It raises if they are part of a table format, or if their writer has not finished.
    """
    fs, path = filesystem(location)
    pattern = []
    if (details := _details(fs, path)) is None:
        parts = location.split("/")
        fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        root, pattern = "/".join(fixed) or "/", parts[len(fixed) :]
    elif details["type"] != "directory":
        root, _, name = location.rpartition("/")
        _check_folders_above(location)
        return _listing(root or "/", {name: FileVersion.of(details)})
    else:
        root = location
    files = {}
    if details or (pattern and _details(*filesystem(root))):
        _check_folders_above(root)
        files = dict(_InputWalk(root, pattern).files())
    if not files:
        raise DataError(
            f"{location} does not exist, or matches no file. Check the path. Names that start "
            "with _ or . are passed over."
        )
    return _listing(root, files)


def list_all(location: str) -> Listing:
    """List every file under a path, hidden ones too. A path that does not exist has none."""
    root, _, name = location.rpartition("/")
    if (details := _details(*filesystem(location))) is None:
        return Listing(location, {})
    if details["type"] != "directory":
        return Listing(root, {name: FileVersion.of(details)})
    return Listing(location, _in_order(dict(_Walk(location).files())))


def is_folder(location: str) -> bool:
    return (_details(*filesystem(location)) or {}).get("type") == "directory"


def names_in(fs: Any, path: str) -> set[str]:
    return {entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False)}


def _details(fs: Any, path: str) -> dict[str, Any] | None:
    """fsspec's details of a file or a folder, after any links. None if nothing is there."""
    try:
        if is_http(fs):  # To fsspec, a page that lists a folder is a file.
            return {"type": "directory"} if fs.isdir(path) else fs.info(path)
        if hasattr(fs, "inner"):
            return fs.info(path)
        status = Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ConnectionError:
        raise
    except OSError as error:
        raise _unreadable(fs.unstrip_protocol(path).removeprefix("file://"), error) from error
    kind = "directory" if Path(path).is_dir() else "file"
    return {"type": kind, "size": status.st_size, "mtime": status.st_mtime}


def _listing(root: str, files: dict[str, FileVersion]) -> Listing:
    wait_for_new_times(files.values())
    return Listing(root, _in_order(files))


def _in_order(files: dict[str, FileVersion]) -> dict[str, FileVersion]:
    return {path: files[path] for path in sorted(files, key=natural_order)}


def natural_order(path: str) -> tuple[list[Any], str]:
    """A key that sorts paths as text, except that a run of digits is one number."""
    pieces = re.split(r"([0-9]+)", path)
    # A text keeps a digit at its end, so that it compares with a longer one as the names do.
    key: list[Any] = [int(piece) if i % 2 else f"{piece}0" for i, piece in enumerate(pieces)]
    key[-1] = pieces[-1]
    return key, path


def _unreadable(location: str, error: OSError) -> DataError:
    return DataError(
        f"Cannot read or list {location}: {error.strerror or error}. Check the path, its "
        "permissions and any links in it. To leave it out, name the other files with a glob."
    )


class _Walk:
    """A walk through all the files below a folder."""

    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")
        self.fs, path = filesystem(root)
        self._path = path.rstrip("/")
        self._is_local = not is_url(root)
        #: What a remote store has listed so far, by paths below the root. Folders end with /.
        self._remote_folders: dict[str, _Entries] = {}
        self._remote_files: dict[str, FileVersion] = {}

    def files(self) -> Iterator[tuple[str, FileVersion]]:
        return self._below("", {0}, ())

    def advance(self, places: set[int], name: str) -> set[int]:
        """The places in the glob that a name leads to. Without any, the name is left out."""
        return places

    def is_match(self, places: set[int]) -> bool:
        return True

    def check(self, folder: str, entries: _Entries, places: set[int]) -> None:
        """Raise if a folder's files must not be read."""

    def takes_all_below(self, places: set[int]) -> bool:
        """Whether the walk will enter every folder below this one."""
        return True

    def _below(
        self, folder: str, places: set[int], above: tuple[str, ...]
    ) -> Iterator[tuple[str, FileVersion]]:
        """`above` holds the real paths of the folders on the way here."""
        location = f"{self.root}/{folder}"
        real = os.path.realpath(location) if self._is_local else location
        if real in above:
            raise DataError(f"{location} is a link back to {real}, which makes a loop. Remove it.")
        try:
            entries = self._entries(folder, self.takes_all_below(places))
            self.check(location.rstrip("/"), entries, places)
            onward = {name: self.advance(places, name) for name in entries}
            for name, is_folder in entries.items():
                if not is_folder and onward[name] and self.is_match(onward[name]):
                    yield folder + name, self._version(folder + name)
        except ConnectionError:
            raise
        except OSError as error:
            raise _unreadable(error.filename or location, error) from error
        for name, is_folder in entries.items():
            if is_folder and onward[name]:
                yield from self._below(f"{folder}{name}/", onward[name], (*above, real))

    def _entries(self, folder: str, recursive: bool) -> _Entries:
        if self._is_local:
            with os.scandir(f"{self._path}/{folder}") as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        if folder not in self._remote_folders:
            self._fetch(folder, recursive)
        return self._remote_folders[folder]

    def _fetch(self, folder: str, recursive: bool) -> None:
        """An object store lists a whole tree at once, and any other store one folder."""
        path = f"{self._path}/{folder}"
        if recursive and _OBJECT_STORES.match(self.root):
            found = list(self.fs.find(path, detail=True).values())
        else:
            found, recursive = self.fs.ls(path, detail=True), False
        self._remote_folders[folder] = {}
        for details in found:
            if details.get("islink") or details["type"] == "link":
                details = self.fs.info(details["name"]) | {"name": details["name"]}
            below = self.fs._strip_protocol(details["name"]).removeprefix(path.rstrip("/"))
            *parents, name = below.strip("/").split("/")
            inside = folder
            for parent in parents:
                self._remote_folders[inside][parent] = True
                self._remote_folders.setdefault(inside := f"{inside}{parent}/", {})
            if details["type"] == "directory" or details["name"].endswith("/"):
                self._remote_folders[inside] |= {name: True} if name else {}
            elif name:
                self._remote_folders[inside].setdefault(name, False)
                self._remote_files[inside + name] = FileVersion.of(details)

    def _version(self, path: str) -> FileVersion:
        if self._is_local:
            return FileVersion.of_status(os.stat(f"{self._path}/{path}"))  # noqa: PTH116
        if is_http(self.fs):  # Its listings give no details.
            return FileVersion.of(self.fs.info(f"{self._path}/{path}"))
        return self._remote_files[path]


_OBJECT_STORES = re.compile(r"(s3a?|gs|gcs|az|abfss?)://")


class _InputWalk(_Walk):
    """A walk through the files that a glob matches, and through all below a folder that it matches.

    A place is the number of the glob's parts that the names so far have matched.
    """

    def __init__(self, root: str, pattern: list[str]) -> None:
        super().__init__(root)
        self._pattern = [*pattern, "**"]

    def _with_skips(self, places: set[int]) -> set[int]:
        """** also matches no name at all."""
        for place, part in enumerate(self._pattern):
            if place in places and part == "**":
                places = places | {place + 1}
        return places

    def advance(self, places: set[int], name: str) -> set[int]:
        onward, is_hidden = set(), _HIDDEN.fullmatch(name)
        for place in self._with_skips(places) - {len(self._pattern)}:
            part = self._pattern[place]
            # A glob can still ask for a hidden name, by spelling out its first character.
            if not is_hidden or part.startswith(("_", ".")):
                if part == "**":
                    onward.add(place)
                elif fnmatch.fnmatchcase(name, part):
                    onward.add(place + 1)
        return onward

    def is_match(self, places: set[int]) -> bool:
        return len(self._pattern) in self._with_skips(places)

    def takes_all_below(self, places: set[int]) -> bool:
        return any(self._pattern[place] == "**" for place in places)

    def check(self, folder: str, entries: _Entries, places: set[int]) -> None:
        _refuse_table(folder, entries.__contains__)
        if not self.advance(places, "_temporary"):
            _refuse_unfinished(folder, entries.__contains__)
        if not is_url(folder) and Path(folder).is_symlink():
            _check_folders_above(folder)


def table_format_at(folder: str, has: Callable[[str], bool] | None = None) -> str | None:
    """The table format whose root this folder is: delta, iceberg, hudi or None.

    `has` says whether the folder has an entry of some name. By default the store is asked.
    """
    fs, path = filesystem(folder)
    has = has or (lambda name: fs.exists(f"{path}/{name}"))
    if has("_delta_log"):
        return "delta"
    if has(".hoodie"):
        return "hudi"
    if has("metadata") and fs.isdir(metadata := f"{path}/metadata"):
        return "iceberg" if any(map(ICEBERG_METADATA.fullmatch, names_in(fs, metadata))) else None
    return None


def _refuse_table(folder: str, has: Callable[[str], bool]) -> None:
    if not any(map(has, ("_delta_log", ".hoodie", "metadata"))):
        return
    if (kind := table_format_at(folder, has)) == "hudi":
        raise DataError(
            f"{folder} is a Hudi table. Its files also hold deleted and outdated rows, and "
            "kmeans-dask cannot read its timeline. Export the table as plain Parquet."
        )
    if kind:
        raise DataError(
            f"{folder} is a table in the format {kind}, whose files also hold deleted rows, so "
            f"they cannot be read as plain files. Give {folder} itself as the path, without "
            "another `format`."
        )


def _refuse_unfinished(folder: str, has: Callable[[str], bool]) -> None:
    if has("_temporary") and not has("_SUCCESS") and list_all(f"{folder}/_temporary").files:
        raise InputNotReadyError(
            f"{folder} has files in _temporary/ and no _SUCCESS, so its writer has not finished. "
            "Try again later. If the writer failed, write the data again."
        )


def _check_folders_above(location: str) -> None:
    """Raise if a path lies inside a table, or is a partition of unfinished output."""
    if is_http(filesystem(location)[0]):
        return  # A web server need not list its folders, and may answer any path with a page.
    location = location if is_url(location) else os.path.realpath(location)
    is_partition = True
    while True:
        location, _, name = location.rpartition("/")
        if not location or location.endswith("/"):  # The top of a file system, or of a URL.
            return
        fs, path = filesystem(location)
        is_partition = is_partition and "=" in name

        def has(entry: str, fs: Any = fs, path: str = path) -> bool:
            return fs.exists(f"{path}/{entry}")

        # The right to read one object or one prefix need not include the right to look above it.
        with contextlib.suppress(PermissionError):
            _refuse_table(location, has)
            if is_partition:
                _refuse_unfinished(location, has)


#: The files by which a Zarr array or group is known.
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def fingerprint_files(
    locations: Iterable[Location], content: bool = False, extra: object = None
) -> str:
    """A digest of `extra`, and of each file's name, size and ETag or modification time.

    It covers the bytes instead with `content`, and wherever a store gives neither ETag nor time.
    """
    digests = [_digest_of(absolute(location), content) for location in locations]
    return digest_files((), str, content, (extra, digests))


def _digest_of(location: str, content: bool) -> str:
    fs, path = filesystem(location)
    if is_http(fs) and any(fs.exists(f"{path}/{mark}") for mark in ZARR_MARKS):
        return _fingerprint_zarr(location, content)
    root, versions = list_all(location)
    wait_for_new_times(versions.values())
    return Manifest(location, "", root, side_files=versions).digest(content)


def _fingerprint_zarr(location: str, content: bool) -> str:
    """A web server need not list a store's files, but its metadata names them."""
    from kmeans_dask.io.zarr.chunks import digest_of_array
    from kmeans_dask.io.zarr.groups import arrays_in, open_node

    node = open_node(location)
    if hasattr(node, "shape"):
        return digest_of_array(node, content)
    if "kmeans_dask" in node.attrs:  # Our own groups name their members.
        arrays = [node[name] for name in json.loads(node.attrs["kmeans_dask"])["members"]]
    elif not (arrays := list(arrays_in(node).values())):
        raise DataError(f"Cannot list the arrays in {location}. Name each by its own path.")
    digests = [digest_of_array(array, content) for array in arrays]
    return json.dumps([dict(node.attrs), digests], sort_keys=True)
