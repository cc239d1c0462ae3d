"""`RetryingStore`: a Zarr store with time limits and retries, which also reports ETags."""

import asyncio
import copy
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from kmeans_dask.errors import SettingError
from kmeans_dask.io.filesystems import TREE_WAITS, FileVersion, is_http, retried, transfer_seconds

T = TypeVar("T")

#: Requests to a web server before a 404 is believed. Proxies give stray ones, and Zarr would read
#: those as fill values or as absent attributes.
_ASKS_BEFORE_ABSENT = 2
#: Azure cannot send the last bytes of a file, where a shard has its index, without their offset.
#: Nor can the emulator on which Google's store is tested.
_WITHOUT_SUFFIXES = ("az:", "abfs:", "abfss:", "gs:", "gcs:")

#: The value of a key, or None if there is no such key, and its version if a web server sent that.
Reply = tuple[Any, FileVersion | None]


class RetryingStore(Store):
    """A wrapper that gives another Zarr store time limits and retries.

    `name` is the path or URL of the store's root, without credentials. This is not a subclass of
    Zarr's `WrapperStore`, which would forward methods that later versions add without any retry.
    """

    supports_writes = property(lambda self: self._inner.supports_writes)
    supports_deletes = property(lambda self: self._inner.supports_deletes)
    supports_listing = property(lambda self: self._inner.supports_listing)

    def __init__(self, inner: Any, name: str, timeout: float) -> None:
        super().__init__(read_only=inner.read_only)
        self.name = name
        self.timeout = timeout
        self.value_bytes = 0  #: The expected bytes of a value. Larger reads get more time.
        self.is_http = isinstance(inner, FsspecStore) and is_http(inner.fs)
        self.is_remote = not isinstance(inner, LocalStore | MemoryStore | ZipStore)
        self._inner = inner
        self._process = os.getpid()

    @property
    def inner(self) -> Any:
        """The wrapped store. A forked child gets a copy, so as not to share sockets or files."""
        if self._process != os.getpid():
            store = self._inner
            is_remote = isinstance(store, FsspecStore)
            if is_remote or (isinstance(store, ZipStore) and store.read_only):
                self._inner = copy.deepcopy(store)
            self._process = os.getpid()
        return self._inner

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._inner, ZipStore) and not self._inner.read_only:
            # Unpickling it would empty the file.
            raise SettingError(f"{self.name} is open for writing. Close it, and pass its path.")
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=os.getpid())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RetryingStore) and self._inner == other._inner

    def __repr__(self) -> str:
        return self.name

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.inner.with_read_only(read_only), self.name, self.timeout)

    async def retried(self, call: Callable[[], Awaitable[T]], key: str, extra: float = 0) -> T:
        """Await `call()`, and retry it after transient errors.

        `key` names the store's entry in errors. Each attempt may take `extra` seconds more than the
        timeout.
        """
        return await retried(call, f"{self.name}/{key}".rstrip("/"), self.timeout, extra)

    async def fetch(self, key: str, prototype: Any, byte_range: Any = None) -> Reply:
        """Read a key's value, or a byte range of it, into a buffer of Zarr's `prototype`."""
        extra = transfer_seconds(self.value_bytes)
        if self.is_http:
            body, version = await self._ask("GET", key, byte_range, extra)
            return None if body is None else prototype.buffer.from_bytes(body), version
        if isinstance(byte_range, SuffixByteRequest) and self.name.startswith(_WITHOUT_SUFFIXES):
            if not (version := await self.version(key)):
                return None, None
            size = version.size or 0
            byte_range = RangeByteRequest(max(size - byte_range.suffix, 0), size)
        value = await self.retried(lambda: self.inner.get(key, prototype, byte_range), key, extra)
        return value, None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return (await self.fetch(key, prototype, byte_range))[0]

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def version(self, key: str) -> FileVersion | None:
        """Return a key's size and ETag or modification time, or None if there is no such key."""
        if self.is_http:
            return (await self._ask("HEAD", key))[1]
        if isinstance(store := self.inner, LocalStore):
            return FileVersion.of_path(f"{store.root}/{key}")
        if not isinstance(store, FsspecStore):
            if not await self.retried(lambda: store.exists(key), key):
                return None
            is_zipped = isinstance(store, ZipStore)
            return FileVersion.of_path(str(store.path)) if is_zipped else FileVersion()
        try:
            details = await self.retried(lambda: store.fs._info(self.path_of(key)), key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return FileVersion.of(details) if details["type"] != "directory" else None

    def path_of(self, key: str) -> str:
        """Return a key's path in the file system of a wrapped `FsspecStore`."""
        return f"{self.inner.path.rstrip('/')}/{key}" if self.inner.path else key

    async def exists(self, key: str) -> bool:
        return await self.version(key) is not None

    async def set(self, key: str, value: Any) -> None:
        await self.retried(lambda: self.inner.set(key, value), key, transfer_seconds(len(value)))

    async def delete(self, key: str) -> None:
        await self.retried(lambda: self.inner.delete(key), key)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self.inner.list_prefix, prefix, TREE_WAITS * self.timeout)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self.inner.list_dir, prefix, 0)

    async def _listed(self, listing: Any, prefix: str, extra: float) -> AsyncIterator[str]:
        """Yield the keys from `listing(prefix)`. The whole listing is retried, so no key repeats.

        Each attempt may take `extra` seconds more than the timeout. A web server that forbids
        listings gives no keys.
        """

        async def whole() -> Iterable[str]:
            try:
                return [key async for key in listing(prefix)]
            except Exception as error:
                # The server forbids listings.
                if self.is_http and getattr(error, "status", None) == 403:
                    return []
                raise

        for key in await self.retried(whole, prefix, extra):
            yield key

    async def _ask(self, method: str, key: str, part: Any = None, extra: float = 0) -> Reply:
        """Send an HTTP request with retries. The key is absent if it repeatedly gets a 404.

        `part` is one of Zarr's byte range requests, or None for the whole value. Each attempt may
        take `extra` seconds more than the timeout.
        """
        for _ in range(_ASKS_BEFORE_ABSENT):
            if reply := await self.retried(lambda: self._request(method, key, part), key, extra):
                return reply
        return None, None

    async def _request(self, method: str, key: str, part: Any) -> Reply | None:
        """Send one HTTP request for a key. Return None for a 404.

        `part` is one of Zarr's byte range requests, or None for the whole value. fsspec's own read
        is not used, because it drops the ETag, and mistakes a whole file for the range that it
        asked for.
        """
        fs = self.inner.fs
        # A server that compresses a reply gives it another size and ETag.
        headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if (wanted := _range_slice(part)).start is not None:
            last = "" if wanted.stop is None else wanted.stop - 1
            span = wanted.start if wanted.start < 0 else f"{wanted.start}-{last}"
            headers["Range"] = f"bytes={span}"
        options = fs.kwargs | {"headers": headers}
        session, url = await fs.set_session(), fs.encode_url(self.path_of(key))
        async with session.request(method, url, **options) as response:
            if response.status == 404:
                return None
            # The server allows only GET.
            if method == "HEAD" and response.status in (403, 405, 501):
                return await self._request("GET", key, None)
            if not response.ok and response.status != 416:  # A range past the end is empty.
                error = OSError(f"{self.name}/{key} answers with HTTP status {response.status}")
                vars(error)["status"] = response.status  # `retried` decides by this attribute.
                raise error
            body = await response.read() if response.ok else b""
        if response.status != 200:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
        elif method == "HEAD":
            is_packed = response.headers.get("Content-Encoding", "identity") != "identity"
            size = "" if is_packed else response.headers.get("Content-Length", "")
        else:
            size, body = str(len(body)), body[wanted]
        details = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
        return body, FileVersion.of(details | {"size": int(size) if size.isdigit() else None})


def _range_slice(part: Any) -> slice:
    """Convert one of Zarr's byte range requests, or None, to a slice."""
    if part is None:
        return slice(None)
    if isinstance(part, RangeByteRequest):
        return slice(part.start, part.end)
    return slice(part.offset if isinstance(part, OffsetByteRequest) else -part.suffix, None)
