"""A limit on each wait for a store, and further attempts after failures that may pass.

What a store says of a file, by which a change shows without reading it.

A remote file system whose calls have a time limit, and are tried again.

Paths and URLs, through fsspec.
"""

import asyncio
import contextlib
import errno
import functools
import glob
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

from kmeans_dask import defaults
from kmeans_dask.errors import SettingError, StoreUnavailableError

T = TypeVar("T")

#: Seconds between attempts. They double, from about one round trip to what S3's clients use.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
#: Bytes a second. A transfer gets time for its size at this rate, which any sound link exceeds.
_SLOWEST_RATE = 2**20
#: A call that walks a whole tree sends many requests: at 60 s, this lists millions of keys on S3.
TREE_WAITS = 10
#: Request Timeout, Too Many Requests, and the server's own errors but for Not Implemented.
_PASSING_STATUSES = {408, 429, 500, *range(502, 600)}
_PASSING_ERRNOS = {errno.EBUSY, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
#: By module, the errors of broken connections and cut replies that are no built-in ones.
_PASSING_ERRORS = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "http.client": ("IncompleteRead",),
}
#: A certificate that is refused stays refused.
_LASTING_ERRORS = {"ssl": ("SSLCertVerificationError",), "botocore.exceptions": ("SSLError",)}


def configured_timeout() -> float:
    import dask.config
    from dask.utils import parse_timedelta

    return parse_timedelta(dask.config.get("kmeans-dask.timeout", defaults.TIMEOUT))


def transfer_seconds(n_bytes: int) -> float:
    return n_bytes / _SLOWEST_RATE


async def retried(
    call: Callable[[], Awaitable[T]], name: str, timeout: float, extra_seconds: float = 0
) -> T:
    """Try until failures have lasted `timeout`. One attempt may take that, and `extra_seconds`."""
    limit, pause, deadline = timeout + extra_seconds, _FIRST_PAUSE, None
    while True:
        try:
            async with asyncio.timeout(limit):
                return await call()
        except Exception as error:
            if (cause := _passing_cause(error)) is None:
                raise
            reason = _in_words(cause)
        # Raised apart from the client's error, which may not pickle on its way from a worker.
        deadline = deadline or time.monotonic() + timeout
        if (left := deadline - time.monotonic()) <= 0:
            raise StoreUnavailableError(
                f"{name} has been unavailable for {timeout:g} s ({reason}). Try again later. For "
                "a slow store, raise `compute.timeout`, or in a program `kmeans-dask.timeout` in "
                "Dask's configuration."
            )
        # Workers that failed together should not return together.
        await asyncio.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def _passing_cause(error: Exception) -> BaseException | None:
    """fsspec turns a client's errors into built-in ones, even a 503 into FileNotFoundError."""
    chain = list(_causes(error))
    if any(isinstance(cause, _loaded(_LASTING_ERRORS)) for cause in chain):
        return None
    return next(filter(_may_pass, chain), None)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, (ConnectionError, TimeoutError, *_loaded(_PASSING_ERRORS))):
        return True
    return _status(error) in _PASSING_STATUSES or getattr(error, "errno", 0) in _PASSING_ERRNOS


def _loaded(names: Mapping[str, tuple[str, ...]]) -> tuple[type, ...]:
    """A module that nobody has imported has raised nothing."""
    modules = names.keys() & sys.modules.keys()
    return tuple(getattr(sys.modules[module], name) for module in modules for name in names[module])


def _status(error: BaseException) -> int | None:
    """The HTTP status, where botocore, aiohttp, Google's and Azure's clients keep it."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _in_words(error: BaseException) -> str:
    """A client's own text can hold a signed URL."""
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if status := _status(error):
        return f"HTTP status {status}"
    return getattr(error, "strerror", None) or type(error).__name__


_TAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "Last-Modified", "updated", "last_modified")
#: A store's clock is taken to be within so many seconds of ours.
_CLOCK_SKEW = 600
#: A little over the tick of a clock that counts whole seconds.
_TICK_SECONDS = 1.05


class FileVersion(NamedTuple):
    size: int | None = None
    tag: str = ""  #: Its ETag.
    time: str = ""  #: When it was last written.
    #: Whether its time is in whole seconds, and so recent that a new write might get the same.
    is_fresh: bool = False
    seconds: float = 0  #: That time as a timestamp, or 0 if it is not known.

    @classmethod
    def of(cls, details: Any) -> "FileVersion":
        """From fsspec's details of a file. An ETag may be made of the time, as nginx's is."""
        tag = next(filter(None, map(details.get, _TAGS)), "")
        written = next(filter(None, map(details.get, _TIMES)), "")
        seconds = _seconds(written)
        is_coarse = seconds.is_integer() and ("Last-Modified" in details or "mtime" in details)
        is_fresh = is_coarse and abs(time.time() - seconds) < _CLOCK_SKEW
        return cls(details.get("size"), str(tag).strip('"'), str(written), is_fresh, seconds)

    @classmethod
    def of_status(cls, status: os.stat_result) -> "FileVersion":
        return cls.of({"size": status.st_size, "mtime": status.st_mtime})

    @classmethod
    def of_path(cls, path: str) -> "FileVersion | None":
        """The version of a local file, or None if there is no such file."""
        try:
            return cls.of_status(os.stat(path))  # noqa: PTH116  A Path costs more than the call.
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def mark(self) -> str:
        """Empty if only the content can tell."""
        return self.tag or self.time


def wait_for_new_times(versions: Iterable[FileVersion]) -> None:
    """Wait until a further write to these files would get another modification time.

    Where times are whole seconds, two writes in one second get the same. What is read after the
    wait is the last write with the listed time, or has a later time.
    """
    if any(version.is_fresh for version in versions):
        time.sleep(_TICK_SECONDS)


def _seconds(written: Any) -> float:
    if isinstance(written, str):
        try:
            written = parsedate_to_datetime(written)
        except ValueError:
            return 0.0
    return written.timestamp() if isinstance(written, datetime) else float(written or 0)


def is_http(fs: Any) -> bool:
    module = sys.modules.get("fsspec.implementations.http")  # Importing it needs aiohttp.
    return module is not None and isinstance(getattr(fs, "inner", fs), module.HTTPFileSystem)


class RetryingFileSystem(AbstractFileSystem):
    """It wraps the file system of `url`. Files open only for reading."""

    cachable = False

    def __init__(self, inner: Any, url: str, timeout: float) -> None:
        super().__init__()
        self.inner = inner
        self.protocol = inner.protocol
        self.root_marker = inner.root_marker
        self.timeout = timeout
        self._strip_protocol = inner._strip_protocol
        path = inner._strip_protocol(url)
        # Where the host and port are options of the file system, its paths lack them.
        self._prefix = url.removesuffix(path) if url.endswith(path) else None

    def unstrip_protocol(self, name: str) -> str:
        if self._prefix is None:
            return self.inner.unstrip_protocol(name)
        return self._prefix + self._strip_protocol(name)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        return self._call("ls", path, detail=detail, **options)

    def info(self, path: str, **options: Any) -> Any:
        return self._call("info", path, **options)

    # fsspec's own forms of the next three answer False after any error.
    def exists(self, path: str, **_: Any) -> bool:
        return self._type_of(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type_of(path) == "file"

    def isdir(self, path: str) -> bool:
        if not is_http(self):
            return self._type_of(path) == "directory"
        with contextlib.suppress(FileNotFoundError):
            return self.info(path).get("mimetype") == "text/html" and bool(self.ls(path))
        return False

    def _type_of(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def find(self, path: str, **options: Any) -> Any:
        return self._walking("find", path, options)

    def glob(self, path: str, **options: Any) -> Any:
        if glob.has_magic(path):
            return self._walking("glob", path, options)
        found = {self._strip_protocol(path): self.info(path)} if self.exists(path) else {}
        return found if options.get("detail") else list(found)

    def _walking(self, method: str, path: str, options: dict[str, Any]) -> Any:
        if is_http(self):  # Its walk would pass over a folder whose connection breaks.
            options |= {"on_error": "raise"}
        try:
            return self._call(method, path, extra=self._tree_seconds, **options)
        except FileNotFoundError:
            return {} if options.get("detail") else []

    def cat_file(self, path: str, start: Any = None, end: Any = None, **options: Any) -> bytes:
        extra = transfer_seconds(max(0, (end or 0) - (start or 0)))
        return self._call("cat_file", path, start=start, end=end, extra=extra, **options)

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        self._call("pipe_file", path, value, extra=transfer_seconds(len(value)), **options)

    def put_file(self, lpath: str, rpath: str, **options: Any) -> None:
        extra = transfer_seconds(Path(lpath).stat().st_size)
        self.retried(self._bound("put_file", lpath, rpath, **options), rpath, extra)

    def cp_file(self, path1: str, path2: str, size: int = 0, **options: Any) -> None:
        self._call("cp_file", path1, path2, extra=transfer_seconds(size), **options)

    def rm_file(self, path: str) -> None:
        self._call("rm_file", path)

    def rm(self, path: str, recursive: bool = False, **options: Any) -> None:
        self._call("rm", path, recursive=recursive, extra=self._tree_seconds, **options)

    def _open(self, path: str, mode: str = "rb", block_size: Any = None, **_: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"{self.unstrip_protocol(path)} opens only for reading.")
        if not is_http(self):
            return AbstractBufferedFile(self, path, mode, block_size or self.inner.blocksize)
        file = in_time(functools.partial(self.inner.open, path), path, self.timeout)
        # Without a size there is only a stream, which aiohttp ends after five minutes.
        return _HttpFile(self, file) if file.size else file

    @property
    def _tree_seconds(self) -> float:
        return TREE_WAITS * self.timeout

    def _call(self, method: str, path: str, *more: Any, extra: float = 0, **options: Any) -> Any:
        return self.retried(self._bound(method, path, *more, **options), path, extra)

    def _bound(self, method: str, *arguments: Any, **options: Any) -> Callable[[], Any]:
        """The call as one to await. A coroutine can be cancelled, and a thread only left behind."""
        self.inner.invalidate_cache()  # Other processes write too.
        if self.inner.async_impl and (coroutine := getattr(self.inner, f"_{method}", None)):
            return functools.partial(coroutine, *arguments, **options)
        blocking = functools.partial(getattr(self.inner, method), *arguments, **options)
        return functools.partial(_in_daemon_thread, blocking)

    def retried(self, call: Callable[[], Any], path: str, extra: float) -> Any:
        return sync(get_loop(), retried, call, self.unstrip_protocol(path), self.timeout, extra)


class _HttpFile(AbstractBufferedFile):
    """It reads through fsspec's own file, which notices a server that ignores ranges."""

    def __init__(self, fs: RetryingFileSystem, file: Any) -> None:
        self._file = file
        super().__init__(fs, file.path, size=file.size, cache_type="bytes")

    def _fetch_range(self, start: int, end: int) -> bytes:
        fetch = functools.partial(self._file.async_fetch_range, start, end)
        return self.fs.retried(fetch, self.path, transfer_seconds(end - start))


def in_time(call: Callable[[], Any], name: str, timeout: float) -> Any:
    """The result of a blocking call to a store."""
    return sync(get_loop(), retried, functools.partial(_in_daemon_thread, call), name, timeout)


async def _in_daemon_thread(call: Callable[[], Any]) -> Any:
    """The process would wait at its exit for a stuck thread of asyncio's own pool."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)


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

    from kmeans_dask.io.zarr.store import RetryingStore

    text = absolute(location)
    if is_url(text):
        fs, path = _remote(text, asynchronous=True)
        fs = fs if fs.async_impl else AsyncFileSystemWrapper(fs, asynchronous=True)
        store = zarr.storage.FsspecStore(fs, read_only, path)
        return RetryingStore(store, text, configured_timeout())
    if text.lower().endswith(".zip") and read_only:
        return zarr.storage.ZipStore(text, mode="r")
    return zarr.storage.LocalStore(text, read_only=read_only)
