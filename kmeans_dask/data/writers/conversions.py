"""The Zarr copy through which a table is read."""

import hashlib
import json
import re
from typing import Any

from kmeans_dask import __version__
from kmeans_dask.data.copies import Copy
from kmeans_dask.data.fingerprints import fingerprint_files
from kmeans_dask.data.request import Request
from kmeans_dask.data.writers.groups import is_group_of, names_in
from kmeans_dask.data.writers.ingest import CONVERTED_TABLE, ingest
from kmeans_dask.locations import Location, absolute, expand, filesystem

#: A copy, and the drafts of one that a kill may leave.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?")


def converted(table: Location, request: Request) -> Copy:
    """A copy in `request.convert_in` is used for as long as it is true, and replaces older ones."""
    files = expand(table)
    settings: dict[str, Any] = {"columns": request.columns, "id_column": request.id_column}
    settings |= request.named | request.dialect
    if request.convert_in is not None:
        copy = Copy(f"{absolute(request.convert_in)}/{_name_for(files, settings, request)}")
        if is_group_of(copy.location, CONVERTED_TABLE):
            request.listener.notice("The table has not changed since it was converted.")
            return copy
    if request.convert_in is not None and request.keep_copy:
        _remove_copies(request.convert_in)
    else:
        copy = Copy.temporary()
    ingest(files, copy.location, listener=request.listener, **settings)
    return copy


def _name_for(files: list[str], settings: dict[str, Any], request: Request) -> str:
    state = fingerprint_files(files, request.fingerprint == "content")
    origin = json.dumps([files, state, settings, __version__], sort_keys=True)
    return f"input-{hashlib.sha256(origin.encode()).hexdigest()[:12]}.zarr"


def _remove_copies(folder: str) -> None:
    fs, path = filesystem(folder)
    for name in filter(_COPIES.fullmatch, names_in(fs, path) if fs.exists(path) else ()):
        fs.rm(f"{path}/{name}", recursive=True)
