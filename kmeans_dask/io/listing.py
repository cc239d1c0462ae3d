"""List the files under a path, a folder or a glob, and fingerprint them.

fsspec's own walk does not follow links to folders, and silently skips folders that it cannot read.
Both would lose rows. Here links are followed, and whatever cannot be listed is an error.
"""

import contextlib
import fnmatch
import functools
import glob
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kmeans_dask.errors import DataError, InputNotReadyError
from kmeans_dask.io import filesystems, manifest
from kmeans_dask.io.filesystems import FileVersion, Location, filesystem, is_http, is_url
from kmeans_dask.progress import tracked

#: The files that mark a folder as a Zarr array or group.
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
#: The name of one version of an Iceberg table's metadata.
ICEBERG_METADATA = re.compile(r"(?:v?(\d+))?.*\.metadata\.json")
#: The names that Spark, Hadoop and Arrow skip. A name with = is the folder of a Hive partition.
_HIDDEN = re.compile(r"\..*|_[^=]*")
#: The names of side files: files that lie beside data, and hold no rows in any format.
_SIDE_FILE = re.compile(
    r"""(?ix)
      (readme|licen[cs]e|copying|(md5|sha\d+|check)sums?)(\.txt)? | makefile | dockerfile
    | (?-i: NOTICE | CHANGELOG | CITATION | AUTHORS | VERSION | LICEN[CS]E-[A-Z]+(-[\d.]+)? )
    | (meta|metadata|schema|manifest|dataset_infos?|datapackage)\.json
    | .*\.(md|rst|pdf|html?|docx?|odt|rtf|pptx?|cff)         # documents
    | .*\.(png|jpe?g|gif|svg|qml)                            # pictures, and QGIS's styles
    | .*\.(py|ipynb|r|rmd|jl|sql|sh|ya?ml|toml|dvc)          # scripts and settings
    | .*\.(crc|md5|sha\d+)                                   # checksums
    | .*\.(done|ok|success) | done | success | .*_\$folder\$  # markers
    | thumbs\.db | desktop\.ini | ~\$.*                      # left by Windows and Office
    """
)
#: The URLs of stores that list a whole tree in one call.
_OBJECT_STORES = re.compile(r"(s3a?|gs|gcs|az|abfss?)://")

#: For each name in a folder, whether that entry is itself a folder.
_Entries = dict[str, bool]


class Listing(NamedTuple):
    """The files found under a path, with the version of each."""

    root: str  #: The folder itself, the folder of a single file, or the fixed part of a glob.
    files: dict[str, FileVersion]  #: By path relative to `root`, in natural order.


def list_input(location: str) -> Listing:
    """List the files that may hold an input's rows, without hidden files and side files.

    Raise if the files belong to a Delta, Iceberg or Hudi table, or their writer has not finished.
    """
    root, pattern, files = location, [], {}
    if not (details := _details(location)):
        parts = location.split("/")
        fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        root, pattern = "/".join(fixed) or "/", parts[len(fixed) :]
    if details and details["type"] != "directory":
        root, _, name = location.rpartition("/")
        _check_folders_above(location)
        files = {name: FileVersion.of(details)}
    elif details or (pattern and _details(root)):
        _check_folders_above(root)
        files = _Walk(root, pattern).files()
    if not files:
        raise DataError(
            f"{location} does not exist, or matches no file. Check the path. Names that start "
            "with _ or . are passed over, and so are side files such as README.md. To read those, "
            "spell out their first character or their ending in a glob."
        )
    filesystems.wait_for_new_times(files.values())
    return Listing(root or "/", files)


def names_explicitly(location: str, path: str) -> bool:
    """Return whether the path or glob `location` spells out the name or ending of file `path`.

    For example, *.log and a.log do so for the file a.log, and * does not.
    """
    pattern, file = location.rpartition("/")[2], PurePosixPath(path)
    spells_ending = bool(file.suffix) and file.suffix in pattern
    return file.name == pattern or (spells_ending and fnmatch.fnmatchcase(file.name, pattern))


def refuse_repeats(locations: Iterable[str]) -> None:
    """Raise if two paths lead to one file, whose rows would then count twice."""
    real_folder = functools.cache(os.path.realpath)  # Resolving every file's whole path is slow.
    seen: dict[str, str] = {}
    for location in locations:
        folder, _, name = location.rpartition("/")
        real = location if is_url(location) else f"{real_folder(folder or '/')}/{name}"
        if os.path.islink(real):  # noqa: PTH114  A Path costs more than the call.
            real = os.path.realpath(real)
        if real in seen:
            raise DataError(
                f"{seen[real]} and {location} are the same file, so its rows would count twice. "
                "Remove the link or the repeated path, or name the files to read with a glob."
            )
        seen[real] = location


def list_all(location: str) -> Listing:
    """List every file under a path, hidden ones too. A path that does not exist has no files."""
    root, _, name = location.rpartition("/")
    if (details := _details(location)) and details["type"] != "directory":
        return Listing(root, {name: FileVersion.of(details)})
    return Listing(location, _Walk(location, None).files() if details else {})


def is_folder(location: str) -> bool:
    """Return whether a path or URL is a folder, or a link to one."""
    return _details(location).get("type") == "directory"


def names_in(fs: Any, path: str) -> set[str]:
    """Return the names of the files and folders directly inside a folder."""
    return {entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False)}


def _details(location: str) -> dict[str, Any]:
    """Return fsspec's details of a file or folder, following links, or {} if it is absent."""
    fs, path = filesystem(location)
    with _naming_errors(location):
        if is_http(fs) and fs.isdir(path):  # To fsspec, a page that lists a folder is a file.
            return {"type": "directory"}
        return filesystems.details_of(fs, path)


def natural_order(path: str) -> tuple[list[Any], str]:
    """Return a key that sorts paths as text, except that a run of digits sorts as one number."""
    pieces = re.split(r"([0-9]+)", path)
    # Each piece of text keeps a digit at its end, so that "a1" and "a-1" sort as they do as text.
    key: list[Any] = [int(piece) if i % 2 else f"{piece}0" for i, piece in enumerate(pieces)]
    key[-1] = pieces[-1]
    return key, path


@contextlib.contextmanager
def _naming_errors(location: str) -> Iterator[None]:
    """Turn a failure to read or list `location`, or something in it, into a `DataError`."""
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise DataError(
            f"Cannot read or list {error.filename or location}: {error.strerror or error}. Check "
            "the path, its permissions and any links in it. To leave it out, name the other files "
            "with a glob."
        ) from error


class _Walk:
    """A walk through the files that a glob matches, and all files below a folder that it matches.

    `pattern` is the glob below `root`, split at each slash. If it is None, the walk takes every
    file, also hidden ones and side files, and checks no folder. A *state* is the number of the
    glob's parts that a path has matched so far. Because of **, a path can be in several states.
    """

    def __init__(self, root: str, pattern: list[str] | None) -> None:
        self.root = root.rstrip("/")
        self.fs, path = filesystem(root)
        self._path = path.rstrip("/")
        self._is_local, self._is_input = not is_url(root), pattern is not None
        self._pattern = [*(pattern or ()), "**"]
        self._glob = "/".join(pattern or ())
        #: What a remote store has listed so far, by path below the root. Folders end with /.
        self._remote_folders: dict[str, _Entries] = {}
        self._remote_files: dict[str, FileVersion] = {}

    def files(self) -> dict[str, FileVersion]:
        """Return the version of each file, by path below the root, in natural order."""
        found = tracked(self._below("", {0}, ()), "Listing", None, "files")
        return dict(sorted(found, key=lambda file: natural_order(file[0])))

    def _with_skips(self, states: set[int]) -> set[int]:
        """Return `states` with the further states that are reached when ** matches no name.

        A state is the number of the glob's parts that a path has matched.
        """
        for state, part in enumerate(self._pattern):
            if state in states and part == "**":
                states = states | {state + 1}
        return states

    def _advance(self, states: set[int], name: str) -> set[int]:
        """Match the next name of a path against the glob, and return the new states.

        A state is the number of the glob's parts that the path has matched. An empty result means
        that the file or folder is skipped.
        """
        onward, is_hidden = set(), self._is_input and _HIDDEN.fullmatch(name)
        for state in self._with_skips(states) - {len(self._pattern)}:
            part = self._pattern[state]
            # A glob can still ask for a hidden name, by spelling out its first character.
            is_allowed = not is_hidden or part.startswith(("_", "."))
            if is_allowed and (part == "**" or fnmatch.fnmatchcase(name, part)):
                onward.add(state if part == "**" else state + 1)
        return onward

    def _takes(self, name: str, states: set[int], entries: _Entries) -> bool:
        """Return whether a file matches the whole glob, and is not skipped as a side file.

        `states` says how many of the glob's parts the path has matched, including `name`. `entries`
        are those of the file's folder.
        """
        if len(self._pattern) not in self._with_skips(states):
            return False
        # Text data also ends in .asc or .sig, so a signature must have its signed file beside it.
        signed, _, ending = name.rpartition(".")
        is_signature = ending.lower() in ("asc", "sig") and entries.get(signed) is False
        is_side_file = self._is_input and (is_signature or _SIDE_FILE.fullmatch(name))
        return not is_side_file or names_explicitly(self._glob, name)

    def _below(
        self, folder: str, states: set[int], above: tuple[str, ...]
    ) -> Iterator[tuple[str, FileVersion]]:
        """Yield the path and version of each matching file in a folder and its subfolders.

        Paths are relative to the root. `states` says how many of the glob's parts the folder has
        matched. `above` holds the real paths of its parent folders, to detect a loop of links.
        """
        location = f"{self.root}/{folder}"
        real = os.path.realpath(location) if self._is_local else location
        if real in above:
            raise DataError(f"{location} is a link back to {real}, which makes a loop. Remove it.")
        with _naming_errors(location):
            entries = self._entries(folder, any(self._pattern[state] == "**" for state in states))
            if self._is_input:
                # Unfinished output is allowed if the glob itself asks for _temporary.
                must_be_finished = not self._advance(states, "_temporary")
                _check_folder(location.rstrip("/"), entries.__contains__, must_be_finished)
                if self._is_local and Path(location).is_symlink():
                    _check_folders_above(location)
            onward = {name: self._advance(states, name) for name in entries}
            for name, is_folder in entries.items():
                if not is_folder and self._takes(name, onward[name], entries):
                    yield folder + name, self._version(folder + name)
        for name, is_folder in entries.items():
            if is_folder and onward[name]:
                yield from self._below(f"{folder}{name}/", onward[name], (*above, real))

    def _entries(self, folder: str, recursive: bool) -> _Entries:
        """Return a folder's entries. Those of a remote one are cached, with their versions.

        `recursive` says that all its subfolders will be needed. An object store then lists them in
        the same call.
        """
        path = f"{self._path}/{folder}"
        if self._is_local:
            with os.scandir(path) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        if folder in self._remote_folders:
            return self._remote_folders[folder]
        at_once = recursive and _OBJECT_STORES.match(self.root)
        found = self.fs.find(path, detail=True).values() if at_once else self.fs.ls(path)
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
        return self._remote_folders[folder]

    def _version(self, path: str) -> FileVersion:
        """Return the version of a listed file, by its path below the root."""
        if not self._is_local and not is_http(self.fs):
            return self._remote_files[path]
        # A web server's listing gives no sizes or times. `info` also raises for a broken link.
        local = FileVersion.of_path(f"{self._path}/{path}") if self._is_local else None
        return local or FileVersion.of(self.fs.info(f"{self._path}/{path}"))


def _has(folder: str, name: str) -> bool:
    """Ask the file system whether a folder has an entry of this name."""
    fs, path = filesystem(folder)
    return fs.exists(f"{path}/{name}")


def is_iceberg_metadata(path: Location) -> bool:
    """Return whether a path names one of an Iceberg table's metadata files, not its folder."""
    return bool(ICEBERG_METADATA.fullmatch(str(path)))


def table_format_at(folder: str, has: Callable[[str], bool] | None = None) -> str | None:
    """Return "delta", "iceberg" or "hudi" if the folder is the root of such a table, else None.

    `has` says whether the folder has an entry of a given name. By default the file system is asked.
    """
    has = has or functools.partial(_has, folder)
    if has("_delta_log"):
        return "delta"
    if has(".hoodie"):
        return "hudi"
    if has("metadata"):
        fs, path = filesystem(folder)
        names = names_in(fs, f"{path}/metadata") if fs.isdir(f"{path}/metadata") else ()
        return "iceberg" if any(map(ICEBERG_METADATA.fullmatch, names)) else None
    return None


def _check_folder(folder: str, has: Callable[[str], bool], must_be_finished: bool) -> None:
    """Raise if a folder is the root of a Delta, Iceberg or Hudi table.

    With `must_be_finished`, also raise if Spark or Hadoop has begun to write it, and has not
    finished. `has(name)` says whether the folder has an entry of that name.
    """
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
    is_unfinished = must_be_finished and has("_temporary") and not has("_SUCCESS")
    if is_unfinished and list_all(f"{folder}/_temporary").files:
        raise InputNotReadyError(
            f"{folder} has files in _temporary/ and no _SUCCESS, so its writer has not finished. "
            "Try again later. If the writer failed, write the data again."
        )


def _check_folders_above(location: str) -> None:
    """Raise if a path lies inside a Delta, Iceberg or Hudi table.

    Also raise if it is a Hive partition of a folder that Spark or Hadoop is still writing. Paths on
    a web server are not checked.
    """
    if is_http(filesystem(location)[0]):
        return  # A web server need not list its folders, and may answer any path with a page.
    location = location if is_url(location) else os.path.realpath(location)
    is_partition = True
    # The loop ends at the top of a file system, or of a URL.
    while (parent := location.rpartition("/")[0]) and not parent.endswith("/"):
        is_partition = is_partition and "=" in location.removeprefix(parent)
        # The right to read one object or one prefix need not include the right to look above it.
        with contextlib.suppress(PermissionError):
            _check_folder(parent, functools.partial(_has, parent), is_partition)
        location = parent


def fingerprint_files(
    locations: Iterable[Location], content: bool = False, extra: object = None
) -> str:
    """Return a digest that changes when any file under the given paths changes.

    Parameters
    ----------
    locations : iterable of str or path-like
        Files or folders, as paths or URLs. A path that does not exist counts as having no files.
    content : bool, default=False
        If True, hash the bytes of every file. If False, use each file's name, size, and ETag or
        modification time, and hash its bytes only if the store gives neither an ETag nor a time.
    extra : object, default=None
        Any further value to include in the digest, through its ``repr``.

    Returns
    -------
    str
        A SHA-256 digest, as 64 hexadecimal digits.

    Examples
    --------
    >>> from pathlib import Path
    >>> from kmeans_dask import fingerprint_files
    >>> _ = Path("a.csv").write_text("1,2")
    >>> before = fingerprint_files(["a.csv"], content=True)
    >>> _ = Path("a.csv").write_text("3,4")
    >>> fingerprint_files(["a.csv"], content=True) == before
    False
    """
    digests = [_digest_of(filesystems.absolute(location), content) for location in locations]
    return manifest.digest_files((), str, content, (extra, digests))


def _digest_of(location: str, content: bool) -> str:
    """Return the digest of all files under one path or URL.

    With `content`, their bytes are hashed, instead of their sizes and ETags or times.
    """
    if is_http(filesystem(location)[0]) and any(_has(location, mark) for mark in ZARR_MARKS):
        return _fingerprint_zarr(location, content)
    root, versions = list_all(location)
    filesystems.wait_for_new_times(versions.values())
    return manifest.Manifest(location, "", root, side_files=versions).digest(content)


def _fingerprint_zarr(location: str, content: bool) -> str:
    """Return a text that changes when a Zarr store on a web server changes.

    The chunks are found through the metadata, because a server may not list its files. With
    `content`, their bytes are hashed, instead of their sizes and ETags or times.
    """
    from kmeans_dask.io.zarr import chunks, groups

    node = groups.open_node(location)
    if hasattr(node, "shape"):
        return chunks.digest_of_array(node, content)
    if "kmeans_dask" in node.attrs:  # A group that kmeans-dask wrote lists its arrays.
        arrays = [node[name] for name in json.loads(node.attrs["kmeans_dask"])["members"]]
    elif not (arrays := list(groups.arrays_in(node).values())):
        raise DataError(f"Cannot list the arrays in {location}. Name each by its own path.")
    digests = [chunks.digest_of_array(array, content) for array in arrays]
    return json.dumps([dict(node.attrs), digests], sort_keys=True)
