"""Converted copies of tables: finding, making and removing them. Also other temporary files.

A copy is used again for as long as it is whole, and the table and the settings are unchanged.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kmeans_dask import __version__
from kmeans_dask.io import atomic, listing, migrations, runs
from kmeans_dask.io.filesystems import absolute, filesystem
from kmeans_dask.io.manifest import Manifest
from kmeans_dask.io.options import ReadOptions


def finalize_here(
    owner: object, function: Callable[..., Any], *arguments: Any
) -> Callable[[], Any]:
    """Call `function(*arguments)` when `owner` is garbage collected, but not in a forked child.

    It is `weakref.finalize` for temporary files, which a child shares and must not remove. Return
    the finalizer, which the caller can call to clean up sooner.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: function(*arguments) if os.getpid() == process else None)


#: The file that says what a copy was made from, and what it holds. It is written last.
_RECORD = "copy.json"
#: The name of a converted copy. Version 0.1.0 wrote Zarr groups, and may have left partial ones.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}(-[0-9a-f]{8}|\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?)")


@dataclass(frozen=True, eq=False)
class Copy:
    """A folder that holds a text table, such as a CSV file, converted to a binary form.

    Rows are read from this copy, so that the text is parsed only once.
    """

    location: str


def _copies_in(folder: str, prefix: str = "") -> list[str]:
    """Return the locations of a folder's converted copies whose names begin with `prefix`."""
    fs, path = filesystem(folder)
    names = filter(_COPIES.fullmatch, listing.names_in(fs, path)) if fs.exists(path) else ()
    return [f"{folder}/{name}" for name in names if name.startswith(prefix)]


def remove_other_copies(folder: str, keep: Copy | None) -> None:
    """Remove all converted copies of text tables from a folder, except `keep`.

    No other process may be using the folder.
    """
    for location in set(_copies_in(folder)) - {keep.location if keep else None}:
        atomic.remove_folder(location)


def find_or_convert(
    manifest: Manifest, options: ReadOptions, convert: Callable[[str], Any]
) -> tuple[Copy, Any]:
    """Return an up-to-date binary copy of a table, and the description of what it holds.

    If there is no such copy, `convert` writes one into the folder that it is given, and returns a
    description that JSON can store. A new copy that is kept replaces outdated copies of the same
    table that have the same settings.
    """
    settings = [manifest.name, options.columns, options.id_column, options.named, options.carry]
    settings += [options.dialect, options.categories, options.null_values]
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    prefix = f"input-{key}-"
    folder = None if options.convert_in is None else absolute(options.convert_in)
    earlier = [] if folder is None else _copies_in(folder, prefix)
    with contextlib.ExitStack() as on_failure:
        with manifest.unchanged(content=not options.trusts_marks) as digest:
            origin = f"{digest} {__version__}"
            records = {own: runs.read_json(*filesystem(f"{own}/{_RECORD}")) for own in earlier}
            for location, record in records.items():
                if record and [record["origin"], record["files"]] == [origin, _digest(location)]:
                    options.listener.notice("The table has not changed since it was converted.")
                    return Copy(location), record["conversion"]
            if folder is not None and options.keep_copy:
                # A copy without a record may be one that another process is still writing.
                for location in filter(records.get, earlier):
                    atomic.remove_folder(location)
                copy = Copy(f"{folder}/{prefix}{uuid.uuid4().hex[:8]}")
            else:  # A temporary folder lasts for as long as the object `copy`.
                temporary = tempfile.mkdtemp(prefix="kmeans-dask-")
                copy = Copy(f"{temporary}/input")
                finalize_here(copy, lambda: shutil.rmtree(temporary, ignore_errors=True))
            on_failure.callback(atomic.remove_folder, copy.location)
            record = {"origin": origin, "conversion": convert(copy.location)}
        record |= {"format": migrations.FORMAT_VERSION, "files": _digest(copy.location)}
        with atomic.new_file(f"{copy.location}/{_RECORD}", sync=False) as path:
            Path(path).write_bytes(json.dumps(record).encode())
        on_failure.pop_all()
    return copy, record["conversion"]


def _digest(location: str) -> str:
    """Return a digest of the names and versions of a copy's data files, to detect damage."""
    root, versions = listing.list_all(location)
    versions.pop(_RECORD, None)
    return Manifest(location, "", root, side_files=versions).digest()
