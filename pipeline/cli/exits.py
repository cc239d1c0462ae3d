"""From errors and signals to one message and an exit code."""

import errno
import functools
import inspect
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click

from kmeans_dask import errors
from pipeline.cli.logs import showing_logs
from pipeline.errors import ChecksFailedError, InputChangedError, JobError, LockedError, Terminated

#: The first match counts.
_CODES: list[tuple[Any, int]] = [
    (KeyboardInterrupt, 130),
    (Terminated, 143),
    ((JobError, errors.SettingError, errors.MemoryLimitError), 2),
    (errors.DataError, 3),
    (ChecksFailedError, 4),
    ((LockedError, InputChangedError, errors.ClusterUnavailableError), 75),
    (errors.KMeansDaskError, 1),
    ((ConnectionError, TimeoutError), 75),
]


def describe(error: BaseException) -> tuple[int, str]:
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
    if isinstance(error, OSError):
        return 1, str(error)
    return 1, f"Unexpected {type(error).__name__}: {error}. Run with --verbose for a traceback."


def _terminate(*_: object) -> None:
    raise Terminated("Stopped by SIGTERM.")


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--verbose` and exit codes, and the `screen` if it has that parameter."""
    wants_screen = "screen" in inspect.signature(command).parameters

    @click.option("--verbose", "-v", is_flag=True, help="Show more, and tracebacks.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: Any) -> None:
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            with showing_logs(verbose, options.get("quiet", False)) as screen:
                command(**options, **({"screen": screen} if wants_screen else {}))
        except (click.ClickException, SystemExit, BrokenPipeError):
            raise
        except BaseException as error:
            if verbose:
                traceback.print_exc()
            code, message = describe(error)
            click.echo(f"Error: {message}", err=True)
            sys.exit(code)
        finally:
            signal.signal(signal.SIGTERM, before)

    return wrapper
