"""A remote file system whose calls have a time limit, and are tried again."""

import asyncio
import contextlib
import functools
import glob
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fsspec.asyn import get_loop, sync
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from kmeans_dask.locations.retries import TREE_WAITS, retried, transfer_seconds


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
