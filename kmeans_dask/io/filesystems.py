"""Paths and URLs, opened through fsspec with time limits and retries.

`filesystem` and `zarr_store` open a location. Every call to a remote store goes through `retried`.
`FileVersion` shows that a file has changed without reading it. URLs that may hold a secret are
refused, because paths reach logs and saved files. `GuardedFile` hands a file to a C library.
"""

import asyncio
import contextlib
import errno
import functools
import io
import os
import random
import re
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.asyn import get_loop, sync
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from kmeans_dask import defaults, settings
from kmeans_dask.errors import SettingError, StoreUnavailableError

T = TypeVar("T")

#: Seconds between attempts. The pause doubles, from about one round trip up to the longest pause
#: that S3's clients use.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
#: Bytes per second. A transfer gets extra time for its size at this rate, which any working link
#: exceeds.
_SLOWEST_RATE = 2**20
#: A call that walks a whole tree sends many requests, so it gets this many extra timeouts. With a
#: timeout of 60 s, that is enough to list millions of keys on S3.
TREE_WAITS = 10
#: HTTP statuses to retry: Request Timeout, Too Many Requests, and server errors other than Not
#: Implemented.
_TRANSIENT_STATUSES = {408, 429, 500, *range(502, 600)}
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
#: The exceptions that client libraries raise for broken connections and truncated replies, by
#: module.
_TRANSIENT_ERRORS = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "azure.core.exceptions": ("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "http.client": ("IncompleteRead",),
}
#: Exceptions that are never retried, by module. A refused certificate stays refused.
_PERMANENT_ERRORS = {"ssl": ("SSLCertVerificationError",), "botocore.exceptions": ("SSLError",)}


def configured_timeout() -> float:
    """Return the seconds to wait for a remote store: Dask's setting `kmeans-dask.timeout`."""
    from dask.utils import parse_timedelta

    return parse_timedelta(settings.setting("kmeans-dask.timeout", defaults.TIMEOUT))


def transfer_seconds(n_bytes: int) -> float:
    """Return the extra seconds that a transfer of `n_bytes` may take."""
    return n_bytes / _SLOWEST_RATE


async def retried(
    call: Callable[[], Awaitable[T]], name: str, timeout: float, extra_seconds: float = 0
) -> T:
    """Await `call()`, and repeat it after transient errors until they have lasted `timeout`.

    One attempt may take `timeout + extra_seconds`. When the time is up, raise
    `StoreUnavailableError`, whose message calls the store `name`.
    """
    limit, pause, deadline = timeout + extra_seconds, _FIRST_PAUSE, None
    while True:
        try:
            async with asyncio.timeout(limit):
                return await call()
        except Exception as error:
            if (cause := _transient_cause(error)) is None:
                # Google's and Azure's clients have their own errors for a refusal.
                if _status(error) in (401, 403) and "aiohttp" not in type(error).__module__:
                    raise PermissionError(errno.EACCES, _describe(error), name) from None
                raise
            reason = _describe(cause)
        # This is raised outside the `except` block, because the client library's exception may fail
        # to pickle on its way from a worker.
        deadline = deadline or time.monotonic() + timeout
        if (left := deadline - time.monotonic()) <= 0:
            raise StoreUnavailableError(
                f"{name} has been unavailable for {timeout:g} s ({reason}). Try again later. For "
                "a slow store, raise `compute.timeout`, or in a program `kmeans-dask.timeout` in "
                "Dask's configuration."
            )
        # Random jitter keeps workers that failed together from retrying together.
        await asyncio.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _transient_cause(error: BaseException | None) -> BaseException | None:
    """Return the transient error in an exception's chain of causes, or None if there is none.

    The causes matter because fsspec turns a client's errors into built-in ones, and even turns an
    HTTP 503 into FileNotFoundError.
    """
    transient, kinds = None, (ConnectionError, TimeoutError, *_loaded(_TRANSIENT_ERRORS))
    while error is not None:
        if isinstance(error, _loaded(_PERMANENT_ERRORS)):
            return None
        status, code = _status(error), getattr(error, "errno", 0)
        if isinstance(error, kinds) or status in _TRANSIENT_STATUSES or code in _TRANSIENT_ERRNOS:
            transient = error if transient is None else transient
        error = error.__cause__
    return transient


def _loaded(names: Mapping[str, tuple[str, ...]]) -> tuple[type, ...]:
    """Return the named exception classes, from those modules that are already imported.

    A module that is not imported cannot have raised an error, so nothing is imported here.
    """
    modules = names.keys() & sys.modules.keys()
    return tuple(getattr(sys.modules[module], name) for module in modules for name in names[module])


def _status(error: BaseException) -> int | None:
    """Return the HTTP status of an error of botocore, aiohttp, or Google's or Azure's client."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _describe(error: BaseException) -> str:
    """Describe a transient error briefly. Its own message is not used: it may hold a signed URL."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if status := _status(error):
        return f"HTTP status {status}"
    return getattr(error, "strerror", None) or type(error).__name__


#: The keys under which fsspec's file systems give a file's ETag and its modification time.
_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "Last-Modified", "updated", "last_modified")
#: The most seconds by which a store's clock is assumed to differ from this machine's.
_CLOCK_SKEW = 600
#: Seconds to wait until a clock that counts whole seconds has surely advanced.
_TICK_SECONDS = 1.05


class FileVersion(NamedTuple):
    """A file's size, ETag and modification time, which show a change without a read."""

    size: int | None = None
    tag: str = ""  #: The ETag, or "" if the store gives none.
    time: str = ""  #: The modification time as the store gives it, or "".
    #: Whether the time is in whole seconds, and so recent that a new write might get the same time.
    is_fresh: bool = False
    seconds: float = 0  #: The modification time as a Unix timestamp, or 0 if unknown.

    @classmethod
    def of(cls, details: Any) -> "FileVersion":
        """Return the version of a file, from the dict that fsspec's `info` gives for it.

        `is_fresh` is set for a recent time in whole seconds even if there is an ETag, because some
        servers, such as nginx, make the ETag from the time.
        """
        tag = next(filter(None, map(details.get, _TAGS)), "")
        written = next(filter(None, map(details.get, _TIMES)), "")
        seconds = _seconds(written)
        is_coarse = seconds.is_integer() and ("Last-Modified" in details or "mtime" in details)
        is_fresh = is_coarse and abs(time.time() - seconds) < _CLOCK_SKEW
        return cls(details.get("size"), str(tag).strip('"'), str(written), is_fresh, seconds)

    @classmethod
    def of_path(cls, path: str) -> "FileVersion | None":
        """Return the version of a local file, or None if there is no such file."""
        try:
            status = os.stat(path)  # noqa: PTH116  A Path costs more than the call.
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls.of({"size": status.st_size, "mtime": status.st_mtime})

    @property
    def mark(self) -> str:
        """The ETag, or else the modification time. It is "" if the store gives neither."""
        return self.tag or self.time


def wait_for_new_times(versions: Iterable[FileVersion]) -> None:
    """Wait until a further write to these files would get another modification time.

    Where times are whole seconds, two writes in one second get the same time, so the second write
    would go unnoticed. This sleeps for about a second if any file has such a time and it is recent.
    Otherwise it returns at once.
    """
    if any(version.is_fresh for version in versions):
        time.sleep(_TICK_SECONDS)


def _seconds(written: Any) -> float:
    """Convert an HTTP date, a datetime or a number to a Unix timestamp, or to 0 if unknown."""
    with contextlib.suppress(ValueError):
        written = parsedate_to_datetime(written) if isinstance(written, str) else written
        return written.timestamp() if isinstance(written, datetime) else float(written or 0)
    return 0.0


def is_http(fs: Any) -> bool:
    """Return whether a file system, wrapped or not, is fsspec's file system for web servers."""
    module = sys.modules.get("fsspec.implementations.http")  # Importing it needs aiohttp.
    return module is not None and isinstance(getattr(fs, "inner", fs), module.HTTPFileSystem)


def details_of(fs: Any, path: str) -> dict[str, Any]:
    """Return fsspec's details of a file or folder, following links, or {} if it is absent."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return fs.info(path)
    return {}


class RetryingFileSystem(AbstractFileSystem):
    """A wrapper that gives a remote fsspec file system time limits and retries.

    `inner` is the file system of `url`. Files open only for reading: write with `put_file` or
    `pipe_file`.
    """

    cachable = False

    def __init__(self, inner: Any, url: str, timeout: float) -> None:
        super().__init__()
        self.inner, self.timeout = inner, timeout
        self.protocol, self.root_marker = inner.protocol, inner.root_marker
        self._strip_protocol = inner._strip_protocol
        path = inner._strip_protocol(url)
        # The part of the URL that fsspec strips from paths, such as sftp://host:22. Messages need
        # it back.
        self._prefix = url.removesuffix(path) if url.endswith(path) else None

    def unstrip_protocol(self, name: str) -> str:
        if self._prefix is None:
            return self.inner.unstrip_protocol(name)
        return self._prefix + self._strip_protocol(name)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        return self._call("ls", path, detail=detail, **options)

    def info(self, path: str, **options: Any) -> Any:
        return self._call("info", path, **options)

    # fsspec's own exists, isfile and isdir return False after any error, even an outage.
    def exists(self, path: str, **_: Any) -> bool:
        return bool(details_of(self, path))

    def isfile(self, path: str) -> bool:
        return details_of(self, path).get("type") == "file"

    def isdir(self, path: str) -> bool:
        if not is_http(self):
            return details_of(self, path).get("type") == "directory"
        with contextlib.suppress(FileNotFoundError):
            return self.info(path).get("mimetype") == "text/html" and bool(self.ls(path))
        return False

    def find(self, path: str, **options: Any) -> Any:
        if is_http(self):  # By default, the walk skips a folder whose connection breaks.
            options |= {"on_error": "raise"}
        found = []
        with contextlib.suppress(FileNotFoundError):
            found = self._call("find", path, extra=TREE_WAITS * self.timeout, **options)
        if options.get("detail") and isinstance(found, list):  # adlfs only names a single file.
            return {name: self.info(name) for name in found}
        return found

    def cat_file(self, path: str, start: Any = None, end: Any = None, **options: Any) -> bytes:
        extra = transfer_seconds(max(0, (end or 0) - (start or 0)))
        return self._call("cat_file", path, start=start, end=end, extra=extra, **options)

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        self._call("pipe_file", path, value, extra=transfer_seconds(len(value)), **options)

    def put_file(self, lpath: str, rpath: str, **options: Any) -> None:
        extra = transfer_seconds(Path(lpath).stat().st_size)
        self._call("put_file", lpath, rpath, name=rpath, extra=extra, **options)

    def cp_file(self, path1: str, path2: str, size: int = 0, **options: Any) -> None:
        self._call("cp_file", path1, path2, extra=transfer_seconds(size), **options)

        async def confirm() -> None:
            if (await self.inner._info(path2))["size"] != size:
                raise ConnectionError(errno.EBUSY, "a copy has not finished")

        if "az" in self.protocol:  # Azure may answer before it has made the copy.
            self.retried(confirm, path2, 0)

    def rm_file(self, path: str) -> None:
        self._call("rm_file", path)

    def rm(self, path: str, recursive: bool = False, **options: Any) -> None:
        self._call("rm", path, recursive=recursive, extra=TREE_WAITS * self.timeout, **options)

    def _open(self, path: str, mode: str = "rb", block_size: Any = None, **_: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"{self.unstrip_protocol(path)} opens only for reading.")
        if not is_http(self):
            return AbstractBufferedFile(self, path, mode, block_size or self.inner.blocksize)
        file = call_with_retries(functools.partial(self.inner.open, path), path, self.timeout)
        # A file of unknown size can only be streamed, and aiohttp ends that after five minutes.
        return _HttpFile(self, file) if file.size else file

    def _call(self, method: str, *args: Any, name: str = "", extra: float = 0, **more: Any) -> Any:
        """Call the wrapped file system's `method(*args, **more)`, with retries.

        `name` is the path that errors name, by default the first argument. Each attempt may take
        `extra` seconds more than the timeout. The method's coroutine is preferred, because it can
        be cancelled when the time is up. A blocking call can only be left running in its thread.
        """
        self.inner.invalidate_cache()  # Other processes may have changed the store.
        coroutine = self.inner.async_impl and getattr(self.inner, f"_{method}", None)
        call = coroutine or functools.partial(_in_daemon_thread, getattr(self.inner, method))
        return self.retried(lambda: call(*args, **more), name or args[0], extra)

    def retried(self, call: Callable[[], Any], path: str, extra: float) -> Any:
        """Run an async call with retries, and wait for its result.

        `path` names the file in errors. Each attempt may take `extra` seconds more than the
        timeout.
        """
        return sync(get_loop(), retried, call, self.unstrip_protocol(path), self.timeout, extra)


class _HttpFile(AbstractBufferedFile):
    """A file on a web server, each byte range of which is fetched with retries.

    It reads through fsspec's own HTTP file, which notices a server that ignores ranges.
    """

    def __init__(self, fs: RetryingFileSystem, file: Any) -> None:
        self._file = file
        super().__init__(fs, file.path, size=file.size, cache_type="bytes")

    def _fetch_range(self, start: int, end: int) -> bytes:
        fetch = functools.partial(self._file.async_fetch_range, start, end)
        return self.fs.retried(fetch, self.path, transfer_seconds(end - start))


def call_with_retries(call: Callable[[], Any], name: str, timeout: float) -> Any:
    """Return the result of a blocking call to a remote store, with a time limit and retries.

    `timeout` is the seconds that one attempt may take, and also how long failures are retried.
    `name` is the store's name in errors.
    """
    return sync(get_loop(), retried, functools.partial(_in_daemon_thread, call), name, timeout)


async def _in_daemon_thread(call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Await the blocking `call(*args, **options)`, which runs in a new daemon thread.

    asyncio's own thread pool is not used, because the process would wait at exit for a stuck
    thread.
    """
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call(*args, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)


Location = str | os.PathLike[str]

#: The scheme and the rest of each URL in a chain such as zip://a.csv::s3://bucket/a.zip. One slash
#: is enough, because pathlib drops the second.
_URL = re.compile(r"(?<![\w+])([\w+]{2,})://?(.*?)(?=::\w+:/|\Z)", re.DOTALL)
#: Schemes that name no host, so that all of the URL is a file's name.
_ARCHIVES = ("zip", "tar", "memory")
#: The extra that each object store needs, by scheme. A URL's first part is a bucket, with no port.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_EXTRAS |= dict.fromkeys(("az", "abfs", "abfss"), "azure")
#: Schemes in which the word before an @ names a container or a user. Elsewhere it is a token.
_WITH_PLAIN_NAMES = ("az", "abfs", "abfss", "oci", "sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")
#: Outside HTTP, a ? is a wildcard unless a parameter such as `sig=` follows it.
_QUERY = r"\?([^?]*&)?[A-Za-z][\w.%-]*="


def is_url(location: Location) -> bool:
    """Return whether a location is a URL other than file://."""
    return "://" in os.fspath(location) and not os.fspath(location).startswith("file://")


def is_path(text: str) -> bool:
    """Return whether a setting such as `weights` is a path, and not the name of a column."""
    stored = re.search(r"\.(zarr|npy|zip)(/|$)", text)
    return bool(stored) or "://" in text or text.startswith(("/", "./", "../", "~/"))


def absolute(location: Location) -> str:
    """Return an absolute path or URL, which means the same on a worker in another working folder.

    Raise if the location may hold a secret, or cannot be encoded in this locale.
    """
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
    """Return whether the URL scheme://rest has a password, a token or a query."""
    if scheme in _ARCHIVES:
        return False
    authority, _, path = rest.partition("/")
    user, _, host = authority.rpartition("@")
    if ":" in user or (user and scheme not in _WITH_PLAIN_NAMES):
        return True
    # A password with a slash in it looks like a port, followed by a path with an @.
    is_port = scheme not in _EXTRAS and re.fullmatch(r"(\[.*\]|[^:]*)(:\d{1,5})?", host)
    if ":" in host and "@" in path and not is_port:
        return True
    return bool(re.search("[?#]" if scheme in ("http", "https") else _QUERY, rest))


def filesystem(location: Location, timeout: float | None = None) -> tuple[Any, str]:
    """Return a location's fsspec file system, and its path in that file system.

    A remote file system retries failed calls for `timeout` seconds. None means Dask's setting
    `kmeans-dask.timeout`.
    """
    text = absolute(location)
    if not is_url(text):
        return LocalFileSystem(), text
    fs, path = _remote(text)
    return RetryingFileSystem(fs, text, timeout or configured_timeout()), path


def how_to_install(extra: str) -> str:
    """Return the remedy for a missing optional package. kmeans-dask is on no package index."""
    return (
        f"Install the extra `{extra}` of kmeans-dask, here and on any workers: run "
        f"`pip install '.[{extra}]'` in a clone of kmeans-dask."
    )


def _remote(url: str, **async_options: Any) -> tuple[Any, str]:
    """Return fsspec's own file system for a URL, and the path there.

    Listings are never cached, because other processes may change the store.
    """
    try:
        kind = fsspec.get_filesystem_class(re.split("::|://", url)[0])
        if kind.async_impl:
            return fsspec.core.url_to_fs(url, use_listings_cache=False, **async_options)
        # Blocking file systems pass unknown options on to their clients, and connect at once.
        return call_with_retries(lambda: fsspec.core.url_to_fs(url), url, configured_timeout())
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(url.partition(":")[0]) if isinstance(error, ImportError) else None
        remedy = f" {how_to_install(extra)}" if extra else ""
        raise SettingError(f"Cannot open {url}: {str(error).rstrip('.')}.{remedy}") from error


def zarr_store(location: Location, read_only: bool = True) -> Any:
    """Return the Zarr store at a folder, a zip file or a URL. A remote one retries calls."""
    import zarr.storage
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    from kmeans_dask.io.zarr.chunks import RetryingStore

    text = absolute(location)
    if is_url(text):
        # An asynchronous instance of adlfs prints a traceback when the process ends.
        is_azure = _EXTRAS.get(text.partition(":")[0]) == "azure"
        fs, path = _remote(text) if is_azure else _remote(text, asynchronous=True)
        if is_azure or not fs.async_impl:
            fs = AsyncFileSystemWrapper(fs, asynchronous=True)
        store = zarr.storage.FsspecStore(fs, read_only, path)
        return RetryingStore(store, text, configured_timeout())
    if text.lower().endswith(".zip") and read_only:
        return zarr.storage.ZipStore(text, mode="r")
    return zarr.storage.LocalStore(text, read_only=read_only)


@contextlib.contextmanager
def deferred_errors() -> Iterator[list[Exception]]:
    """Yield a list for errors, and raise its first error at the end of the block.

    That error replaces any exception from the block, which it probably caused.
    """
    errors: list[Exception] = []
    try:
        yield errors
    finally:
        if errors:
            raise errors[0]


class GuardedFile(io.RawIOBase):
    """A wrapper of an open, unbuffered file that appends errors to a list and raises none.

    It is for GDAL and HDF5, which do not report a failed read or write reliably. GDAL passes over a
    side file that it cannot read, and rasterio over a write that fails at closing. HDF5 crashes the
    process after a failed write. `deferred_errors` raises the error when the library has finished.

    It equals only itself. rasterio keeps its open files in a dictionary, and crashes if two are
    equal, as two fsspec files of one path are.
    """

    def __init__(self, file: Any, errors: list[Exception]) -> None:
        self._file, self._errors = file, errors

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the wrapped file. If it fails, record the error and return 0."""
        try:
            return getattr(self._file, method)(*arguments)
        except Exception as error:  # Each file system has its own exception classes.
            self._errors.append(error)
            return 0

    def readinto(self, buffer: Any) -> int:
        return self._call("readinto", buffer)

    def write(self, data: Any) -> int:
        """Write all the bytes. After an error, only seek past them, and still report success."""
        left = whole = memoryview(data).cast("B")
        while left and not self._errors:
            left = left[self._call("write", left) :]
        self.seek(len(left), io.SEEK_CUR)
        return len(whole)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._call("seek", offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._call("truncate", size)

    def close(self) -> None:
        self._call("close")
        super().close()
