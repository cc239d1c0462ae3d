"""Paths and URLs, through fsspec."""

import functools
import os
import re
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from kmeans_dask.errors import SettingError
from kmeans_dask.locations.file_systems import RetryingFileSystem, in_time
from kmeans_dask.locations.retries import configured_timeout

Location = str | os.PathLike[str]

#: Each URL of a chain such as zip://a.csv::s3://bucket/a.zip. pathlib leaves only one slash.
_URL = re.compile(r"(?<![\w+])([\w+]{2,})://?(.*?)(?=::\w+:/|\Z)", re.DOTALL)
#: Schemes that name no host, so that all of the URL is a file's name.
_ARCHIVES = ("zip", "tar", "memory")
#: Schemes whose first part is a bucket or a container, which has no port.
_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
#: Schemes in which the word before an @ names a container or a user. Elsewhere it is a token.
_WITH_PLAIN_NAMES = ("az", "abfs", "abfss", "oci", "sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")
#: Outside HTTP, a ? is a wildcard unless a parameter such as `sig=` follows it.
_QUERY = r"\?([^?]*&)?[A-Za-z][\w.%-]*="


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


def is_path(text: str) -> bool:
    """Whether text that may name a member of a store is the path of another store."""
    stored = re.search(r"\.(zarr|npy|zip)(/|$)", text)
    return bool(stored) or "://" in text or text.startswith(("/", "./", "../", "~/"))


def absolute(location: Location) -> str:
    """A form that means the same on a worker with another working folder."""
    text = os.fspath(location)
    refuse_secrets(text)
    if is_url(text):
        return text.rstrip("/")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise SettingError(
            f"The path {text!a} cannot be written in {error.encoding}, the encoding of this "
            "locale. Set PYTHONUTF8=1, or use a UTF-8 locale."
        ) from None
    return str(LocalFileSystem._strip_protocol(text))


def refuse_secrets(text: str) -> None:
    """Raise if a URL in the text may hold a password, a token or a signature."""
    if any(_may_hold_secret(scheme.lower(), rest) for scheme, rest in _URL.findall(text)):
        raise SettingError(
            "A URL with a password, a token or a query may hold a secret, which would reach logs "
            "and saved files. Give the plain URL, and put credentials in the environment."
        )


def _may_hold_secret(scheme: str, rest: str) -> bool:
    if scheme in _ARCHIVES:
        return False
    authority, _, path = rest.partition("/")
    user, _, host = authority.rpartition("@")
    if ":" in user or (user and scheme not in _WITH_PLAIN_NAMES):
        return True
    # A password with a slash in it looks like a port, followed by a path with an @.
    is_port = scheme not in _BUCKETS and re.fullmatch(r"(\[.*\]|[^:]*)(:\d{1,5})?", host)
    if ":" in host and "@" in path and not is_port:
        return True
    return bool(re.search("[?#]" if scheme in ("http", "https") else _QUERY, rest))


def filesystem(location: Location, timeout: float | None = None) -> tuple[Any, str]:
    """The file system and the path in it. A remote one limits its waits, and tries again."""
    text = absolute(location)
    if not is_url(text):
        return LocalFileSystem(), text
    fs, path = _remote(text)
    return RetryingFileSystem(fs, text, timeout or configured_timeout()), path


def _remote(url: str, **async_options: Any) -> tuple[Any, str]:
    """Listings are never cached: other processes write too."""
    try:
        kind = fsspec.get_filesystem_class(re.split("::|://", url)[0])
        if kind.async_impl:
            return fsspec.core.url_to_fs(url, use_listings_cache=False, **async_options)
        # The others hand unknown options on to their clients, and connect at once.
        return in_time(functools.partial(fsspec.core.url_to_fs, url), url, configured_timeout())
    except (ImportError, ValueError) as error:
        raise SettingError(f"Cannot open {url}: {error}") from error


def zarr_store(location: Location, read_only: bool = True) -> Any:
    import zarr.storage
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    from kmeans_dask.locations.zarr_stores import RetryingStore

    text = absolute(location)
    if is_url(text):
        fs, path = _remote(text, asynchronous=True)
        fs = fs if fs.async_impl else AsyncFileSystemWrapper(fs, asynchronous=True)
        store = zarr.storage.FsspecStore(fs, read_only, path)
        return RetryingStore(store, text, configured_timeout())
    if text.lower().endswith(".zip") and read_only:
        return zarr.storage.ZipStore(text, mode="r")
    return zarr.storage.LocalStore(text, read_only=read_only)
