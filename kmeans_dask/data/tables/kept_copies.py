"""A converted table serves again for as long as it is whole and true."""

import hashlib
import json
import re
import uuid

from kmeans_dask import __version__
from kmeans_dask.data.copies import Copy
from kmeans_dask.data.fingerprints import files_under
from kmeans_dask.data.listing import Snapshot, names_in
from kmeans_dask.data.request import Request
from kmeans_dask.data.tables.columns import Layout
from kmeans_dask.data.tables.conversions import Conversion, convert
from kmeans_dask.data.versions import FORMAT_VERSION
from kmeans_dask.locations import absolute, filesystem
from kmeans_dask.locations.file_versions import FileVersion
from kmeans_dask.locations.writing import make_folder, remove_folder

#: A copy. Those of 0.1.0 are Zarr groups, of which a kill may have left drafts.
_COPIES = re.compile(r"\.?input-[0-9a-f]{12}(-[0-9a-f]{8}|\.zarr(\.[0-9a-f]{8}\.partial(\.old)?)?)")
#: What a copy was made from, and what it holds. It is written last.
_RECORD = "copy.json"


def converted(snapshot: Snapshot, request: Request) -> tuple[Copy, Conversion]:
    """A new copy in `request.convert_in` replaces the older ones there."""
    origin = _origin_of(snapshot, request)
    earlier = [] if request.convert_in is None else _copies_in(absolute(request.convert_in))
    for location in earlier:
        if conversion := _whole_copy(location, origin):
            request.listener.notice("The table has not changed since it was converted.")
            return Copy(location), conversion
    if request.convert_in is not None and request.keep_copy:
        for location in earlier:
            remove_folder(location)
        copy = Copy(f"{absolute(request.convert_in)}/input-{origin[:12]}-{uuid.uuid4().hex[:8]}")
    else:
        copy = Copy.temporary()
    make_folder(copy.location, parents=True)
    try:
        with snapshot.unchanged():
            conversion = convert(snapshot.files, copy.location, request)
        record = {"format": FORMAT_VERSION, "origin": origin, "conversion": conversion}
        fs, path = filesystem(f"{copy.location}/{_RECORD}")
        fs.pipe_file(path, json.dumps(record | {"files": _versions(copy.location)}).encode())
    except BaseException:
        remove_folder(copy.location)
        raise
    return copy, conversion


def _origin_of(snapshot: Snapshot, request: Request) -> str:
    settings = [request.columns, request.id_column, request.named, request.carry, request.dialect]
    settings += [request.categories, request.null_values]
    origin = [snapshot.files, snapshot.content or snapshot.stamp, settings, __version__]
    return hashlib.sha256(json.dumps(origin, sort_keys=True).encode()).hexdigest()


def _copies_in(folder: str) -> list[str]:
    fs, path = filesystem(folder)
    names = names_in(fs, path) if fs.exists(path) else ()
    return [f"{folder}/{name}" for name in names if _COPIES.fullmatch(name)]


def _versions(location: str) -> dict[str, str]:
    files = {name: FileVersion.of(details) for name, details in files_under(location).items()}
    return {name: f"{file.size} {file.mark}" for name, file in files.items() if name != _RECORD}


def _whole_copy(location: str, origin: str) -> Conversion | None:
    fs, path = filesystem(f"{location}/{_RECORD}")
    try:
        record = json.loads(fs.cat_file(path))
    except (FileNotFoundError, ValueError):
        return None
    if record["origin"] != origin or record["files"] != _versions(location):
        return None
    layout, likely_id, pieces = record["conversion"]
    return Conversion(Layout(*layout), likely_id, pieces)
