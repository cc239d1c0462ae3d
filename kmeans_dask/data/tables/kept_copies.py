"""The converted copy of a text table, which serves again while it is whole and up to date."""

import hashlib
import json
import uuid
from typing import Any

from kmeans_dask import __version__
from kmeans_dask.data.copies import Copy, copies_in
from kmeans_dask.data.listing import list_all
from kmeans_dask.data.manifest import Manifest
from kmeans_dask.data.request import Request
from kmeans_dask.data.tables.columns import Layout
from kmeans_dask.data.tables.conversions import Conversion, convert
from kmeans_dask.data.versions import FORMAT_VERSION
from kmeans_dask.locations import absolute, filesystem
from kmeans_dask.locations.writing import make_folder, remove_folder

#: The file that says what a copy was made from, and what it holds. It is written last.
_RECORD = "copy.json"


def converted(manifest: Manifest, request: Request) -> tuple[Copy, Conversion]:
    """Find or make a copy. It replaces outdated copies of the same table with the same settings."""
    prefix = f"input-{_settings_digest(manifest, request)}-"
    folder = None if request.convert_in is None else absolute(request.convert_in)
    earlier = [f"{folder}/{name}" for name in copies_in(folder) if name.startswith(prefix)]
    copy = None
    try:
        with manifest.unchanged(content=not request.trusts_marks) as digest:
            origin = f"{digest} {__version__}"
            records = {location: _record_of(location) for location in earlier}
            for location, record in records.items():
                if record and [record["origin"], record["files"]] == [origin, _digest(location)]:
                    request.listener.notice("The table has not changed since it was converted.")
                    layout, likely_id, pieces = record["conversion"]
                    return Copy(location), Conversion(Layout(*layout), likely_id, pieces)
            if folder is not None and request.keep_copy:
                # A copy without a record may be one that another process is still writing.
                for location in filter(records.get, earlier):
                    remove_folder(location)
                copy = Copy(f"{folder}/{prefix}{uuid.uuid4().hex[:8]}")
            else:
                copy = Copy.temporary()
            make_folder(copy.location, parents=True)
            conversion = convert(manifest, copy.location, request)
        record = {"format": FORMAT_VERSION, "origin": origin, "conversion": conversion}
        fs, path = filesystem(f"{copy.location}/{_RECORD}")
        fs.pipe_file(path, json.dumps(record | {"files": _digest(copy.location)}).encode())
    except BaseException:
        if copy is not None:
            remove_folder(copy.location)
        raise
    return copy, conversion


def _settings_digest(manifest: Manifest, request: Request) -> str:
    settings = [manifest.name, request.columns, request.id_column, request.named, request.carry]
    settings += [request.dialect, request.categories, request.null_values]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def _digest(location: str) -> str:
    root, versions = list_all(location)
    versions.pop(_RECORD, None)
    return Manifest(location, "", root, side_files=versions).digest()


def _record_of(location: str) -> dict[str, Any] | None:
    fs, path = filesystem(f"{location}/{_RECORD}")
    try:
        return json.loads(fs.cat_file(path))
    except (FileNotFoundError, ValueError):
        return None
