"""The errors that only jobs raise, and the exit code and message for any error."""

import errno
from typing import Any

from kmeans_dask import errors


class JobError(Exception):
    """The error for a job file or a command-line flag that is not valid."""


class LockedError(Exception):
    """The error for a job whose lock is held by another run."""


class InputChangedError(Exception):
    """The error for an input that changed while a run was reading it."""


class ChecksFailedError(Exception):
    """The error for a run whose result is outside the bounds in the job's `evaluate.checks`."""


class Terminated(BaseException):
    """The exception raised on SIGTERM. Like KeyboardInterrupt, `except Exception` lets it pass."""


#: The exit code for each type of error, as docs/jobs.md lists them. The first match is used.
_EXIT_CODES: list[tuple[Any, int]] = [
    (KeyboardInterrupt, 130),
    (Terminated, 143),
    ((JobError, errors.SettingError, errors.MemoryLimitError), 2),
    ((errors.InputNotReadyError, errors.ClusterUnavailableError), 75),
    (errors.DataError, 3),
    (ChecksFailedError, 4),
    (errors.KMeansDaskError, 1),
    ((LockedError, InputChangedError, ConnectionError, TimeoutError), 75),
]


def describe(error: BaseException) -> tuple[int, str]:
    """Return the command's exit code for an error, and the message to show to the user."""
    # A signal that arrives inside a lock's own code comes out as a RuntimeError of that lock.
    if isinstance(error.__context__, KeyboardInterrupt | Terminated):
        return describe(error.__context__)
    # A reader may wrap a store's outage in a DataError. It must still exit 75, "try again".
    cause: BaseException | None = error
    while isinstance(cause, Exception):
        if isinstance(cause, errors.StoreUnavailableError):
            return 75, str(cause)
        cause = cause.__cause__
    for types, code in _EXIT_CODES:
        if isinstance(error, types):
            return code, str(error) or ("Timed out." if code == 75 else "Interrupted.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        where = f" ({error.filename})" if error.filename else ""
        remedy = "Free some space and run again. Earlier runs are unchanged."
        return 1, f"The disk is full: {error.strerror}{where}. {remedy}"
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        text = error.object[error.start : error.end]
        remedy = "Set PYTHONUTF8=1 or use a UTF-8 locale, here and on every worker."
        return 1, f"{text!a} cannot be written in {error.encoding}. {remedy}"
    if isinstance(error, OSError):
        return 1, str(error)
    return 1, f"Unexpected {type(error).__name__}: {error}. Run with --verbose for a traceback."
