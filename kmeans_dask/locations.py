"""Paths and URLs, through fsspec."""

import os
import re
import uuid
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from kmeans_dask.errors import DataError, SettingError

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


def is_path(text: str) -> bool:
    """Whether text that may name a member of a store is the path of another store."""
    stored = re.search(r"\.(zarr|npy|zip)(/|$)", text)
    return bool(stored) or "://" in text or text.startswith(("/", "./", "../", "~/"))


def absolute(location: Location) -> str:
    """A form that means the same on a worker with another working folder."""
    text = os.fspath(location)
    if not is_url(text):
        return str(LocalFileSystem._strip_protocol(text))
    if re.match(r"[^/]*//[^/@]*:[^/@]*@", text) or re.match(r"https?://[^?]*\?", text):
        raise SettingError(
            "A URL with a password or a query may hold a secret, which would reach logs and saved "
            "files. Give the plain URL, and put credentials in the environment."
        )
    return text.rstrip("/")


def filesystem(location: Location) -> tuple[Any, str]:
    """The file system and the path in it. Listings are never cached: other processes write too."""
    if not is_url(location):
        return LocalFileSystem(), absolute(location)
    try:
        return fsspec.core.url_to_fs(absolute(location), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise SettingError(f"Cannot open {location}: {error}") from error


def zarr_store(location: Location, read_only: bool = True) -> Any:
    import zarr.storage

    text = absolute(location)
    if is_url(text):
        filesystem(text)
        options = {"use_listings_cache": False}
        return zarr.storage.FsspecStore.from_url(text, options, read_only=read_only)
    if text.lower().endswith(".zip") and read_only:
        return zarr.storage.ZipStore(text, mode="r")
    return zarr.storage.LocalStore(text, read_only=read_only)


def expand(pattern: Location) -> list[str]:
    """The files that a path or a glob names, in order. A folder stands for its Parquet files."""
    fs, path = filesystem(pattern)
    if fs.isdir(path):
        found = [name for name in fs.find(path) if name.endswith((".parquet", ".pq"))]
    else:
        found = [path] if fs.exists(path) else fs.glob(path)
    if not found:
        raise DataError(f"{absolute(pattern)} does not exist, or matches no file. Check the path.")
    return [fs.unstrip_protocol(name) if is_url(pattern) else name for name in sorted(found)]


def prove_writable(location: str) -> None:
    """Raise unless this process sees the same folder as the one that made it, and can write."""
    fs, path = filesystem(location)
    if not fs.exists(path):
        raise FileNotFoundError(f"{location} does not exist there")
    trial = f"{path}/.{uuid.uuid4().hex}.trial"
    fs.pipe_file(trial, b"")
    fs.rm_file(trial)
