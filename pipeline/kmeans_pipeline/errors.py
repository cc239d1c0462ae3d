"""The application's own ways to stop, and the exit code of every error."""

import errno
from typing import Any

from kmeans_dask import errors


class JobError(Exception):
    """A job file or a flag cannot be used."""


class LockedError(Exception):
    """Another run of the job is under way."""


class InputChangedError(Exception):
    """The input changed while the run was reading it."""


class ChecksFailedError(Exception):
    """The result lies outside the bounds that the job sets."""


class Terminated(BaseException):
    """SIGTERM arrived. Like KeyboardInterrupt, no ordinary handler should swallow it."""


#: The first match counts.
_CODES: list[tuple[Any, int]] = [
    (KeyboardInterrupt, 130),
    (Terminated, 143),
    ((JobError, errors.SettingError, errors.MemoryLimitError), 2),
    (errors.InputNotReadyError, 75),
    (errors.DataError, 3),
    (ChecksFailedError, 4),
    ((LockedError, InputChangedError, errors.ClusterUnavailableError), 75),
    (errors.KMeansDaskError, 1),
    ((ConnectionError, TimeoutError), 75),
]


def describe(error: BaseException) -> tuple[int, str]:
    """The exit code and the message."""
    cause: BaseException | None = error
    while isinstance(cause, Exception):  # Whoever met an outage may have taken it for bad data.
        if isinstance(cause, errors.StoreUnavailableError):
            return 75, str(cause)
        cause = cause.__cause__
    for kinds, code in _CODES:
        if isinstance(error, kinds):
            return code, str(error) or ("Timed out." if code == 75 else "Interrupted.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        where = f" ({error.filename})" if error.filename else ""
        return 1, (
            f"The disk is full: {error.strerror}{where}. Free some space and run again. "
            "Earlier runs are unchanged."
        )
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        return 1, (
            f"{error.object[error.start : error.end]!a} cannot be written in {error.encoding}. "
            "Set PYTHONUTF8=1 or use a UTF-8 locale, here and on every worker."
        )
    if isinstance(error, OSError):
        return 1, str(error)
    return 1, f"Unexpected {type(error).__name__}: {error}. Run with --verbose for a traceback."
