"""The files behind an input, to tell whether it has changed without reading it."""

import hashlib
from collections.abc import Iterable
from typing import Any

from kmeans_dask.locations import filesystem


def files_under(location: str) -> dict[str, dict[str, Any]]:
    """Details of each file, by its path below `location`. A single file has the path ""."""
    fs, path = filesystem(location)
    found = fs.find(path, detail=True)
    linked = [name for name, details in found.items() if details.get("islink")]
    for name in linked:  # A link's own time says nothing about what it points to.
        del found[name]
        real = fs.info(name)["destination"]
        target = real if real.startswith("/") else f"{name.rpartition('/')[0]}/{real}"
        found |= {f"{name}/{key}".rstrip("/"): d for key, d in files_under(target).items()}
    return {name.removeprefix(path).lstrip("/"): details for name, details in found.items()}


def fingerprint_files(locations: Iterable[str], content: bool = False, extra: object = None) -> str:
    """Covers each file's name, size and ETag or modification time; or its bytes."""
    total = hashlib.sha256(repr(extra).encode())
    for location in locations:
        fs, path = filesystem(location)
        for name, details in sorted(files_under(location).items()):
            if content:
                with fs.open(f"{path}/{name}".rstrip("/")) as file:
                    version = hashlib.file_digest(file, "sha256").hexdigest()
            else:
                marks = ("ETag", "etag", "mtime", "LastModified", "updated", "last_modified")
                version = next((details[mark] for mark in marks if details.get(mark)), "")
            total.update(repr((name, details["size"], str(version))).encode())
    return total.hexdigest()
