"""Paths and URLs, through fsspec."""

import os
import re
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from kmeans_dask.errors import SettingError

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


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
