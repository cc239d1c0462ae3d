"""The manifest of an input: the files that it consists of, and the version of each.

An input is listed once, by `formats.manifest_of`. Reading, skipping an unchanged run, resuming and
incremental runs all use that manifest, so they agree about the rows. `StoredFile` checks at each
read that a file still has its listed version. `import_extra` imports a format's optional package.
"""

import contextlib
import functools
import hashlib
import importlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from kmeans_dask.backends.reference.arrays import Array
from kmeans_dask.errors import DataError, InputNotReadyError, KMeansDaskError, SettingError
from kmeans_dask.io import filesystems
from kmeans_dask.io.filesystems import FileVersion, Location, absolute, filesystem, is_http, is_url
from kmeans_dask.progress import tracked

#: Bytes to fetch beyond each read of a remote file. It is small, because the readers of Parquet,
#: HDF5 and TIFF ask for the ranges that they need.
_READ_AHEAD = 2**16


class StoredFile:
    """An input file that raises if it is read after it has changed or gone.

    `kind` is the name of its format in error messages. `version` is its version in a manifest, and
    by default is looked up now. If `trust_marks` is False, the file's ETag and modification time
    may change, and only its size is checked.
    """

    def __init__(
        self, location: str, kind: str, trust_marks: bool = True, version: FileVersion | None = None
    ) -> None:
        self.name, self.kind = location if version else absolute(location), kind
        self.is_remote, self._trust_marks = is_url(self.name), trust_marks
        if (version := version or self._version_now()) is None:
            raise DataError(f"{self.name} does not exist. Check the path.")
        self.version = version
        self.size: int = version.size or 0

    def _version_now(self) -> FileVersion | None:
        """Return the file's current version, or None if the file does not exist."""
        if not self.is_remote:
            return FileVersion.of_path(self.name)
        details = filesystems.details_of(*filesystem(self.name))
        return FileVersion.of(details) if details else None

    @property
    def is_on_the_web(self) -> bool:
        """Whether the file is on a web server, which may ignore requests for byte ranges."""
        return self.is_remote and is_http(filesystem(self.name)[0])

    def confirm(self) -> None:
        """Raise if the file has changed or gone since it was opened.

        The size is always compared. The ETag or modification time is compared too, unless this
        object was created with `trust_marks=False`.
        """
        if (version := self._version_now()) is None:
            raise DataError(
                f"{self.name} has gone since it was opened: it was moved or removed, or this "
                "process cannot see it. Restore it, or open it where it is now."
            )
        has_new_mark = self._trust_marks and version.mark != self.version.mark
        if has_new_mark or version.size != self.version.size:
            raise DataError(
                f"{self.name} has changed since it was opened. Open it again when it is complete."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap a library's read of the file, and check afterwards that the file has not changed.

        Any error of the library becomes a `DataError` or an `InputNotReadyError` that names the
        file.
        """
        try:
            yield
        except (MemoryError, KMeansDaskError):
            raise
        except BlockingIOError as error:  # HDF5 locks a file that is open for writing.
            raise InputNotReadyError(
                f"{self.name} is locked by another process that is writing it. Try again when "
                "that process has closed it."
            ) from error
        except PermissionError as error:
            raise DataError(f"Cannot read {self.name}: {error}. Check its permissions.") from error
        except Exception as error:  # Each library has its own exception classes.
            self.confirm()
            reason = str(error.__cause__ or error).strip().rstrip(".")[:300]
            advice = (
                "If it is damaged or cut short, restore or rewrite it. If it is of another kind, "
                "set `format`."
                if Path(self.name).suffix
                else "Its name has no ending, so it was taken to be data. If it is not, move it "
                "away, or name the files to read with a glob. If it is, restore or rewrite it."
            )
            message = f"Cannot read {self.name} as {self.kind}: {reason}. {advice}"
            raise DataError(message) from error
        self.confirm()

    def open(self) -> Any:
        """Open the file for reading bytes."""
        fs, path = filesystem(self.name)
        return fs.open(path, block_size=_READ_AHEAD) if self.is_remote else Path(path).open("rb")

    @contextlib.contextmanager
    def for_library(self) -> Iterator[Any]:
        """Yield what a library such as h5py can open: a local path, or an open remote file.

        As in `reading`, an error in the block becomes one that names the file, and the file is
        checked for changes afterwards.
        """
        with self.reading(), contextlib.ExitStack() as stack:
            yield stack.enter_context(self.open()) if self.is_remote else self.name

    def read(self, start: int, stop: int) -> bytes:
        """Return the file's bytes from offset `start` up to `stop`."""
        with self.open() as file:
            file.seek(start)
            return file.read(stop - start)


def import_extra(module: str, extra: str, location: Location) -> Any:
    """Import an optional package. If it is missing, raise an error that names the pip extra.

    `extra` is the extra of kmeans-dask that installs `module`. `location` is the file or the
    feature that needs it, for the message.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = filesystems.how_to_install(extra)
        raise SettingError(f"{location} needs the package {module}. {remedy}") from error


#: How Hive, Spark and Arrow write a null partition value in a folder's name.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
#: A partition value that is read as an integer: it fits in 64 bits, and prints back unchanged. So
#: "09" stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class ManifestEntry(NamedTuple):
    """One data file of an input."""

    path: str  #: Relative to the manifest's root. A file that lies elsewhere has its full path.
    version: FileVersion
    partition: Mapping[str, Any]  #: The value of each partition column.
    n_rows: int | None = None  #: Deleted rows included. None if only the file can tell.
    deletions: bytes = b""  #: The rows that a table has deleted, from `pack_deletions`.
    #: By row group, how many rows `where` chooses, and a checksum of which. None until counted.
    chosen: tuple[tuple[int, int], ...] | None = None
    #: For a piece of a converted table: the original file, and the piece's first row in that.
    origin: tuple[str, int] | None = None

    def deleted_rows(self) -> Array | None:
        """Return a boolean mask of the file's deleted rows, or None if no row is deleted."""
        if not self.deletions:
            return None
        bits = np.frombuffer(zlib.decompress(self.deletions), np.uint8)
        return np.unpackbits(bits, count=self.n_rows).astype(bool)


def pack_deletions(positions: Array) -> bytes:
    """Return the positions of a file's deleted rows as a compressed bitmap, to send to workers."""
    if not len(positions):
        return b""
    mask = np.zeros(positions.max() + 1, bool)
    mask[positions] = True
    return zlib.compress(np.packbits(mask).tobytes())


class TableColumn(NamedTuple):
    """A column of a Delta or Iceberg table, and how to find it in a data file."""

    name: str
    type: Any  #: An Arrow type.
    field_id: int | None  #: Parquet's id of the column, if the table matches columns by id.
    stored_names: tuple[str, ...]  #: Its possible names in a file, if ids do not decide.
    default: Any = None  #: Its value in files that were written before it was added.


class Snapshot(NamedTuple):
    """One version of a Delta or Iceberg table, with its schema. Its data files never change."""

    version: int
    columns: tuple[TableColumn, ...]


@dataclass(frozen=True, eq=False)
class Manifest:
    """The data files of an input, in the order of their rows.

    It can be passed where a path is expected: `os.fspath` and `str` give its `name`. The manifest
    of a Zarr store has no files, because each array has its own `ChunkManifest`.
    """

    name: str  #: The absolute path, URL or glob that was listed.
    format: str
    root: str = ""
    files: tuple[ManifestEntry, ...] = ()
    #: The Arrow type of each partition column that comes from the names of folders.
    partition_types: Mapping[str, str] = field(default_factory=dict)
    #: Files that hold no rows but change their values, such as a raster's mask.
    side_files: Mapping[str, FileVersion] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    #: A function that lists the same input again, or None if the list of files cannot change.
    relist: Callable[[], "Manifest"] | None = None
    #: A `Condition`: the part of `where` that the files' partition values do not decide.
    condition: Any = None
    stores: tuple[str, ...] = ()  #: The locations of several Zarr stores that form one input.

    @classmethod
    def of_files(
        cls, name: str, format: str, versions: Mapping[str, FileVersion], root: str = ""
    ) -> Self:
        """Return the manifest of listed files, with Hive partition values from their paths.

        `name` is the path or glob that was listed. `versions` gives each file's version by its
        path, which is relative to `root`. A partition column is of integers if its value is an
        integer or null for every file.
        """
        manifest = cls(name, format, root)
        folders = (manifest.location_of(path).rpartition("/")[0] for path in versions)
        partitions: list[dict[str, Any]] = [dict(_partition_values(folder)) for folder in folders]
        types = {}
        for key in dict.fromkeys(key for partition in partitions for key in partition):
            with_value = [partition for partition in partitions if partition.get(key) is not None]
            is_integer = all(_INTEGER.fullmatch(partition[key]) for partition in with_value)
            types[key] = "int64" if is_integer else "string"
            for partition in with_value if is_integer else ():
                partition[key] = int(partition[key])
        files = tuple(map(ManifestEntry, versions, versions.values(), partitions))
        return replace(manifest, files=files, partition_types=types)

    @classmethod
    def of_paths(cls, name: str, format: str, paths: Sequence[str]) -> Self:
        """Return the manifest of the given files, whose versions are looked up now.

        `name` is the input's name. Hive partition values in the paths are ignored.
        """
        files = (ManifestEntry(path, StoredFile(path, format).version, {}) for path in paths)
        return cls(name, format, files=tuple(files))

    @classmethod
    def joined(cls, manifests: Sequence["Manifest"]) -> "Manifest":
        """Return one manifest with the files of several manifests of one format, in order."""
        first = manifests[0]
        if len(manifests) == 1:
            return first
        name = ", ".join(manifest.name for manifest in manifests)
        for other in manifests:
            if other.format != first.format or other.snapshot:
                raise DataError(
                    f"{other} is {other.format}, and cannot be joined with the rest of {name}. "
                    "Give files of one format, or one Delta or Iceberg table."
                )
        located = [(m.location_of(f.path), f.version) for m in manifests for f in m.files]
        typed = cls.of_files(name, first.format, dict(located))
        entries = {entry.path: entry for entry in typed.files}
        files = tuple(entries[path] for path, _ in located)  # The caller notices any repeat.
        return replace(typed, files=files, stores=tuple(m.name for m in manifests if not m.files))

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__

    def location_of(self, path: str) -> str:
        """Return the full path or URL of a file that the manifest lists as `path`."""
        is_full = not self.root or path.startswith("/") or "://" in path
        return path if is_full else f"{self.root.rstrip('/')}/{path}"

    @property
    def locations(self) -> list[str]:
        """The full path or URL of each data file."""
        return [self.location_of(entry.path) for entry in self.files]

    @property
    def is_counted(self) -> bool:
        """Whether each file's `chosen` says which of its rows meet the condition."""
        return any(entry.chosen for entry in self.files)

    def stored_files(self, kind: str, trust_marks: bool = True) -> list[StoredFile]:
        """Return the data files as objects that raise if a file has changed since it was listed.

        `kind` names the format in errors. If `trust_marks` is False, or the input is a Delta or
        Iceberg table, reads check only a file's size, and not its ETag or modification time.
        """
        trust_marks &= self.snapshot is None  # A table's log records only sizes.
        listed = zip(self.locations, self.files, strict=True)
        return [StoredFile(name, kind, trust_marks, entry.version) for name, entry in listed]

    def single_file(self, kind: str, trust_marks: bool) -> StoredFile:
        """Return the input's one data file, or raise if it has several.

        `kind` names the format in errors. If `trust_marks` is False, reads check only the file's
        size, and not its ETag or modification time.
        """
        first, *others = self.stored_files(kind, trust_marks)
        if others:
            raise DataError(
                f"{self} names {len(others) + 1} files, and the format {self.format} takes one. "
                "Name it, or join them into one file or a Zarr store."
            )
        return first

    def only(self, entry: ManifestEntry) -> "Manifest":
        """Return the manifest of one file. Its columns keep the types of the whole input."""
        return replace(self, name=self.location_of(entry.path), files=(entry,), relist=None)

    def current(self) -> "Manifest":
        """List the input's files again, and return the new manifest.

        If the list cannot change, as for one version of a Delta or Iceberg table, return this
        manifest.
        """
        return self.relist() if self.relist and not self.snapshot else self

    def digest(self, content: bool = False) -> str:
        """Return a digest of everything that decides the input's rows.

        With `content`, it covers the files' bytes instead of their sizes and ETags or times.
        """
        versions = {entry.path: entry.version for entry in self.files} | dict(self.side_files)
        if self.snapshot and not content:
            versions = {path: own._replace(tag="immutable") for path, own in versions.items()}
        rows = [(entry.partition, entry.deletions, entry.chosen) for entry in self.files]
        condition = None if self.is_counted else self.condition
        columns = self.partition_types, self.snapshot and self.snapshot.columns
        return digest_files(versions.items(), self._hash_file, content, (rows, columns, condition))

    def _hash_file(self, path: str) -> str:
        """Return the SHA-256 digest of a listed file's bytes."""
        fs, inner_path = filesystem(location := self.location_of(path))
        with StoredFile(location, "a file").reading(), fs.open(inner_path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextlib.contextmanager
    def unchanged(self, content: bool = False) -> Iterator[str]:
        """Yield the input's digest, and raise at the end of the block if the input has changed.

        With `content`, the files' bytes are compared, instead of their sizes and ETags or times.
        """
        before = self.digest(content)

        def confirm() -> None:
            if self.current().digest(content) != before:
                raise InputNotReadyError(
                    f"{self.name} changed while it was being read. Try again when it is complete."
                )

        try:
            yield before
        except DataError:
            confirm()  # A file that is being written can look damaged.
            raise
        confirm()


@functools.lru_cache(1)  # The files of one folder follow one another.
def _partition_values(folder: str) -> dict[str, str | None]:
    """Return the Hive partition values in a folder's path, such as day=2026-01-01/."""
    pairs = (name.partition("=") for name in folder.split("/") if "=" in name)
    return {unquote(key): None if v == _NULL_PARTITION else unquote(v) for key, _, v in pairs}


#: The name and the version of each of some files.
_Versions = Iterable[tuple[str, FileVersion]]


def digest_files(
    versions: _Versions, hash_content: Callable[[str], str], content: bool, extra: object = None
) -> str:
    """Return a digest of `extra`, and of each file's name, size, and ETag or modification time.

    A file's bytes are hashed instead, by `hash_content(name)`, if `content` is True or the store
    gives neither an ETag nor a time.
    """
    total = hashlib.sha256(repr(extra).encode())
    for name, version in tracked(versions, "Fingerprinting", None, "files"):
        by_content = content or not version.mark
        state = hash_content(name) if by_content else (version.size, version.mark)
        total.update(repr((name, state)).encode())
    return total.hexdigest()
