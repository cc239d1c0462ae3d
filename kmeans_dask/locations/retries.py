"""A limit on each wait for a store, and further attempts after failures that may pass."""

import asyncio
import errno
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TypeVar

from kmeans_dask import defaults
from kmeans_dask.errors import StoreUnavailableError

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
